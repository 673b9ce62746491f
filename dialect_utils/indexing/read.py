"""Reading slices, reversals, concatenations, pads and their sums, through calls, as one `AxisMap` for each axis."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.indexing.axis import AxisMap
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import has_static_shape, is_op, is_plain, reducer
from hlopass.dialect_utils.ir.reshapes import keeps_elements

MOVES = stablehlo.SliceOp, stablehlo.ReverseOp, stablehlo.ConcatenateOp, stablehlo.PadOp, stablehlo.AddOp, func.CallOp
# A periodic pad has three, and one with the edge has one for each element that it adds.
_MOST_STRETCHES = 9


class Moved(NamedTuple):
    """A value, as a function of `source`."""

    source: Cursor
    axes: tuple[AxisMap, ...]


class Movements:
    """It reads each value once, so the module must not change while it is in use."""

    def __init__(self, module: ir.Module) -> None:
        self.constants = Constants(CallGraph(module))
        self._known: dict[Cursor, Moved] = {}

    def of(self, value: ir.Value) -> Moved:
        """Of a value with a static shape. At worst, its source is the value itself."""
        # A chain of residual sums is deeper than Python's stack.
        pending: list[tuple[Cursor, list[Cursor] | None]] = [(root := Cursor(self.constants.graph, value), None)]
        while pending:
            cursor, operands = pending.pop()
            if operands is not None:
                self._known[cursor] = self._joined(cursor, [self._known[operand] for operand in operands])
            elif cursor not in self._known:
                operands = self._operands(cursor)
                pending += [(cursor, operands), *((operand, None) for operand in operands)]
        return self._known[root]

    def _joined(self, cursor: Cursor, operands: list[Moved]) -> Moved:
        if len({moved.source for moved in operands}) == 1:
            source, axes = operands[0].source, self._axes(cursor.value, [moved.axes for moved in operands])
            # A source inside a function is out of the caller's reach.
            is_reached = not is_op(cursor.value.owner, func.CallOp) or len(source.calls) <= len(cursor.calls)
            if axes is not None and is_reached and all(len(axis.stretches) <= _MOST_STRETCHES for axis in axes):
                return Moved(source, axes)
        return Moved(cursor, tuple(map(AxisMap.identity, cursor.value.type.shape)))

    def _operands(self, cursor: Cursor) -> list[Cursor]:
        value, op = cursor.value, cursor.op
        if op is None:
            return list(filter(None, [cursor.back()]))
        if source := repeated_or_summed(value, self.constants):
            return [cursor.at(source[0])]
        if keeps_elements(op, self.constants):
            while keeps_elements(op := op.operands[0].owner, self.constants):
                if op.operands[0].type == value.type:
                    return [cursor.at(op.operands[0])]
        if not is_op(op := value.owner, *MOVES) or not all(map(has_static_shape, (*op.operands, *op.results))):
            return []
        if not len(op.operands) or not is_plain(op):
            return []
        if isinstance(op, func.CallOp):
            return list(filter(None, [cursor.back()]))
        if isinstance(op, stablehlo.PadOp):
            is_zero = not any(op.interior_padding) and self.constants.uniform(cursor.at(op.padding_value)) == 0
            return [cursor.at(op.operand)] * is_zero
        return cursor.operands

    def _axes(self, value: ir.Value, operands: list[tuple[AxisMap, ...]]) -> tuple[AxisMap, ...] | None:
        op, first, shape = value.owner, operands[0], value.type.shape
        if isinstance(op, stablehlo.SliceOp):
            starts = (-start for start in op.start_indices)
            return tuple(map(AxisMap.moved, first, starts, shape)) if set(op.strides) == {1} else None
        if isinstance(op, stablehlo.PadOp):
            return tuple(map(AxisMap.moved, first, op.edge_padding_low, shape))
        if isinstance(op, stablehlo.ReverseOp):
            return tuple(
                indices.reversed() if axis in list(op.dimensions) else indices for axis, indices in enumerate(first)
            )
        if found := repeated_or_summed(value, self.constants):
            axis = found[1]
            if max(shape[axis], first[axis].size) > _MOST_STRETCHES:
                return None
            changed = first[axis].summed() if shape[axis] == 1 else first[axis].repeated(shape[axis])
            return (*first[:axis], changed, *first[axis + 1 :])
        if not is_op(op, stablehlo.ConcatenateOp, stablehlo.AddOp):
            return first
        return joined(operands, op.dimension.value if isinstance(op, stablehlo.ConcatenateOp) else None)


def joined(operands: Sequence[tuple[AxisMap, ...]], concatenated: int | None) -> tuple[AxisMap, ...] | None:
    """The concatenation along an axis, or with None the sum, of tensors of one source that differ along one axis."""
    apart = [axis for axis, each in enumerate(zip(*operands, strict=True)) if len(set(each)) > 1]
    along = min(apart, default=None) if concatenated is None else concatenated
    if along is None or not set(apart) <= {along}:
        return None
    parts = [axes[along] for axes in operands]
    if concatenated is not None:
        starts = list(itertools.accumulate((part.size for part in parts), initial=0))
        parts = [part.moved(start, starts[-1]) for part, start in zip(parts, starts, strict=False)]
    return (*operands[0][:along], functools.reduce(operator.add, parts), *operands[0][along + 1 :])


def repeated_or_summed(value: ir.Value, constants: Constants) -> tuple[ir.Value, int] | None:
    """The source and the axis of a `repeat` of one element, or of its gradient, as in padding with the edge."""
    if not keeps_elements(value.owner, constants):
        return None
    op = value.owner.operands[0].owner
    if (
        is_op(op, stablehlo.BroadcastInDimOp)
        and is_plain(op)
        and list(op.broadcast_dimensions) == sorted(op.broadcast_dimensions)
    ):
        source, wide = op.operand, op.result.type.shape
        kept = [axis for axis, size in zip(op.broadcast_dimensions, source.type.shape, strict=True) if size != 1]
        long, short = value, source
    elif is_op(op, stablehlo.ReduceOp) and is_plain(op) and len(op.results) == 1 and reducer(op) == "stablehlo.add":
        wide, inner = op.operands[0].type.shape, op.operands[0].owner
        if constants.uniform(op.operands[1]) != 0 or not keeps_elements(inner, constants):
            return None
        source, kept = inner.operands[0], [axis for axis in range(len(wide)) if axis not in list(op.dimensions)]
        long, short = source, value
    else:
        return None
    # The two tensors differ only along one axis. `wide` is the longer one's shape, but for axes of size 1.
    shape = list(long.type.shape)
    pairs = zip(*([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (shape, wide)), strict=True)
    match [axis for axis, other in pairs if other not in kept]:
        case [axis] if list(short.type.shape) == [*shape[:axis], 1, *shape[axis + 1 :]]:
            return (source, axis) if source.type.element_type == value.type.element_type else None
    return None
