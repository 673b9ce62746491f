"""Where a constant is made, when a gradient's loop reads it from what an earlier loop has kept."""

from __future__ import annotations

from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import has_static_shape, is_op
from hlopass.dialect_utils.loops.affine import Affine
from hlopass.dialect_utils.loops.loop import Loop


class Unknown(Exception):
    """A value is not known to be a constant of the kind that was asked for."""


def origin_of(cursor: Cursor) -> Cursor:
    """Through calls, what loops carry unchanged, and the rows that they stack. It holds only for a constant."""
    first, *others = list(cursor.origins(loops=True)) or [cursor]
    if others:
        raise Unknown
    if not _is_reshape(first) or not is_op((row := origin_of(first.operands[0])).value.owner, stablehlo.DynamicSliceOp):
        return first
    stack, shape = origin_of(row.operands[0]), first.value.type.shape
    if not is_op(stack.value.owner, stablehlo.WhileOp) or stack.value.type.shape[1:] != shape:
        return first
    if row.value.type.shape != [1, *shape] or (written := _each_row(stack)) is None or not _is_reshape(written):
        return first
    return origin_of(written.operands[0]) if written.operands[0].value.type == first.value.type else first


def _is_reshape(cursor: Cursor) -> bool:
    """Whether it adds or removes a first axis of size 1."""
    op = cursor.op
    if op is None or not is_op(op, stablehlo.ReshapeOp, stablehlo.BroadcastInDimOp) or not has_static_shape(op.operand):
        return False
    before, after = op.operand.type.shape, op.result.type.shape
    if is_op(op, stablehlo.BroadcastInDimOp):
        return after == [1, *before] and list(op.broadcast_dimensions) == list(range(1, len(after)))
    return after == [1, *before] or before == [1, *after]


def _each_row(stack: Cursor) -> Cursor | None:
    """What a loop writes to each row of this result, if it writes to them all."""
    loop = Loop(stack.value.owner)
    carry = loop.carries[stack.value.result_number]
    write = origin_of(stack.at(loop.following(carry)))
    if not is_op(write.value.owner, stablehlo.DynamicUpdateSliceOp):
        return None
    buffer, update, index, *_ = map(origin_of, write.operands)
    count, *shape = stack.value.type.shape
    if buffer.value != carry or update.value.type.shape != [1, *shape] or loop.trips != count:
        return None
    return update if count == 1 or loop.index(index.value) in (Affine(0, 1), Affine(count - 1, -1)) else None
