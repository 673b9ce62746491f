"""Reading slices, reversals, concatenations, pads and their sums, also through calls, as one `Axis` for each axis."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.indexing.axis import Axis
from hlopass.dialect_utils.ir.call_graph import CallGraph, Calls
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import has_static_shape, is_op, is_plain, reducer
from hlopass.dialect_utils.ir.reshapes import keeps_elements

MOVES = stablehlo.SliceOp, stablehlo.ReverseOp, stablehlo.ConcatenateOp, stablehlo.PadOp, stablehlo.AddOp, func.CallOp
# The gradient of a reflected pad is about eight ops deep for each axis.
_MOST_DEPTH = 64
# A periodic pad has three, and one with the edge has one for each element that it adds.
_MOST_STRETCHES = 9


class Moved(NamedTuple):
    """A value, as a function of `source`, which is reached by `calls`."""

    source: ir.Value
    calls: Calls
    axes: tuple[Axis, ...]


class Movements:
    def __init__(self, module: ir.Module) -> None:
        self._graph = CallGraph(module)
        self.constants = Constants(self._graph)

    def of(self, value: ir.Value) -> Moved:
        """Of a value with a static shape. At worst, its source is the value itself."""
        known: dict[tuple[ir.Value, Calls], Moved] = {}

        def read(value: ir.Value, calls: Calls, depth: int) -> Moved:
            if (value, calls) not in known:
                whole = Moved(value, calls, tuple(map(Axis.identity, value.type.shape)))
                operands = self._operands(value, calls) if depth < _MOST_DEPTH else []
                moved = [read(*own, depth + 1) for own in operands]
                axes = self._axes(value, [own.axes for own in moved]) if len({own[:2] for own in moved}) == 1 else None
                # A source inside a function is out of the caller's reach.
                is_reached = not is_op(value.owner, func.CallOp) or all(len(own.calls) <= len(calls) for own in moved)
                is_simple = (
                    axes is not None and is_reached and all(len(own.stretches) <= _MOST_STRETCHES for own in axes)
                )
                known[value, calls] = whole if axes is None or not is_simple else moved[0]._replace(axes=axes)
            return known[value, calls]

        return read(value, (), 0)

    def _operands(self, value: ir.Value, calls: Calls) -> list[tuple[ir.Value, Calls]]:
        op = value.owner
        if isinstance(op, ir.Block):
            return [(calls[-1].operands[ir.BlockArgument(value).arg_number], calls[:-1])] if calls else []
        if source := self._repeated_or_summed(value):
            return [(source[0], calls)]
        if keeps_elements(op, self.constants):
            while keeps_elements(op := op.operands[0].owner, self.constants):
                if op.operands[0].type == value.type:
                    return [(op.operands[0], calls)]
        if not is_op(op := value.owner, *MOVES) or not all(map(has_static_shape, (*op.operands, *op.results))):
            return []
        if not len(op.operands) or not is_plain(op):
            return []
        if isinstance(op, func.CallOp):
            if (callee := self._graph.functions.get(op.callee.value)) is None or callee.is_external:
                return []
            *_, terminator = callee.entry_block.operations
            return [(terminator.operands[ir.OpResult(value).result_number], (*calls, op))]
        if isinstance(op, stablehlo.PadOp):
            is_zero = not any(op.interior_padding) and self.constants.uniform(op.padding_value) == 0
            return [(op.operand, calls)] * is_zero
        return [(own, calls) for own in op.operands]

    def _repeated_or_summed(self, value: ir.Value) -> tuple[ir.Value, int] | None:
        """The source and the axis of a `repeat` of one element, or of its gradient, as in padding with the edge."""
        if not keeps_elements(value.owner, self.constants):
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
            if self.constants.uniform(op.operands[1]) != 0 or not keeps_elements(inner, self.constants):
                return None
            source, kept = inner.operands[0], [axis for axis in range(len(wide)) if axis not in list(op.dimensions)]
            long, short = source, value
        else:
            return None
        # The two tensors differ only along one axis. `wide` is the longer one's shape, but for axes of size 1.
        shape = list(long.type.shape)
        pairs = zip(*([axis for axis, size in enumerate(own) if size != 1] for own in (shape, wide)), strict=True)
        match [axis for axis, other in pairs if other not in kept]:
            case [axis] if list(short.type.shape) == [*shape[:axis], 1, *shape[axis + 1 :]]:
                return (source, axis) if source.type.element_type == value.type.element_type else None
        return None

    def _axes(self, value: ir.Value, operands: list[tuple[Axis, ...]]) -> tuple[Axis, ...] | None:
        op, first, shape = value.owner, operands[0], value.type.shape
        if isinstance(op, stablehlo.SliceOp):
            starts = (-start for start in op.start_indices)
            return tuple(map(Axis.moved, first, starts, shape)) if set(op.strides) == {1} else None
        if isinstance(op, stablehlo.PadOp):
            return tuple(map(Axis.moved, first, op.edge_padding_low, shape))
        if isinstance(op, stablehlo.ReverseOp):
            return tuple(own.reversed() if axis in list(op.dimensions) else own for axis, own in enumerate(first))
        if found := self._repeated_or_summed(value):
            axis = found[1]
            if max(shape[axis], first[axis].size) > _MOST_STRETCHES:
                return None
            own = first[axis].summed() if shape[axis] == 1 else first[axis].repeated(shape[axis])
            return (*first[:axis], own, *first[axis + 1 :])
        if not is_op(op, stablehlo.ConcatenateOp, stablehlo.AddOp):
            return first
        apart = [axis for axis, each in enumerate(zip(*operands, strict=True)) if len(set(each)) > 1]
        along = op.dimension.value if isinstance(op, stablehlo.ConcatenateOp) else min(apart, default=None)
        if along is None or not set(apart) <= {along}:
            return None
        parts = [own[along] for own in operands]
        if isinstance(op, stablehlo.ConcatenateOp):
            starts = itertools.accumulate((own.size for own in parts), initial=0)  # type: ignore[assignment]
            parts = [own.moved(start, shape[along]) for own, start in zip(parts, starts, strict=False)]
        joined = functools.reduce(operator.add, parts)
        return (*first[:along], joined, *first[along + 1 :])
