"""A loop under `vmap`, which goes on while any lane does, and keeps the lanes that have finished as they are."""

from __future__ import annotations

import functools

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import has_effect, is_op, match_reducer
from hlopass.dialect_utils.loops.affine import Affine, evaluate
from hlopass.dialect_utils.loops.loop import Loop, position, unannotated

_MOST_DEPTH = 100


def tested_lanes(op: ir.OpView) -> ir.Value | None:
    """The predicates of which a loop's condition asks whether any holds."""
    *_, end = op.cond.blocks[0].operations
    test = unannotated(end.operands[0]).owner
    if not is_op(test, stablehlo.ReduceOp) or len(test.results) != 1 or match_reducer(test) != "stablehlo.or":
        return None
    return test.operands[0] if evaluate(test.operands[1], None, lambda _: None) == Affine(0) else None


def masked_lanes(op: ir.OpView) -> ir.Value | None:
    """`tested_lanes`, if the body selects each carry's old value wherever the same predicate does not hold."""
    loop = Loop(op)
    if (lanes := tested_lanes(op)) is None:
        return None

    @functools.cache
    def is_same(tested: ir.Value, computed: ir.Value, depth: int = 0) -> bool:
        tested, computed = unannotated(tested), unannotated(computed)
        first, second = tested.owner, computed.owner
        if tested == computed or tested.type != computed.type or depth > _MOST_DEPTH:
            return bool(tested == computed)
        if isinstance(first, ir.Block) or isinstance(second, ir.Block):
            return (first, second) == (loop.condition, loop.body) and position(tested) == position(computed)
        if _description(first) is None or _description(first) != _description(second):
            return False
        return all(is_same(*pair, depth + 1) for pair in zip(first.operands, second.operands, strict=True))

    def is_masked(carry: ir.Value) -> bool:
        choice = unannotated(loop.following(carry)).owner
        if not is_op(choice, stablehlo.SelectOp) or unannotated(choice.on_false) != carry:
            return False
        mask = unannotated(choice.pred)
        while not is_same(lanes, mask) and is_op(mask.owner, stablehlo.BroadcastInDimOp):
            mask = unannotated(mask.owner.operand)
        return is_same(lanes, mask)

    return lanes if all(loop.is_unchanged(carry) or is_masked(carry) for carry in loop.carries) else None


def _description(op: ir.OpView) -> tuple[object, ...] | None:
    """Equal for two ops that give the same result from the same operands."""
    if has_effect(op) or len(op.results) != 1 or (len(op.regions) and not is_op(op, stablehlo.ReduceOp)):
        return None
    if is_op(op, stablehlo.ConstantOp):
        # The bindings cannot read every constant's attribute.
        return (op.get_asm(use_local_scope=True).partition("=")[2],)
    body = match_reducer(op) if len(op.regions) else ""
    attributes = {name: op.attributes[name] for name in op.attributes}
    return None if body is None else (op.operation.name, len(op.operands), body, attributes)
