"""Read a tree of slices, pads, reverses, concatenations and sums of one tensor as one `AxisMap` for each axis.

`jnp.pad` with a mode such as "wrap", "reflect" or "edge" lowers to such a tree, inside a function of its own, and so
does its gradient. `conv-fuse-padding` uses `MovementReader` to replace the whole tree by one kernel. The space
partitioner uses `join_axis_maps` and `match_repeat_or_sum` for the same ops.

An `AxisMap` (`axis_map.py`) says which source indices each result index reads. It consists of *pieces*: ranges of
result indices that read consecutive source indices. Pieces that overlap are added, and an index in no piece is zero.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.indexing.axis_map import AxisMap
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import has_static_shape, is_op, is_safe_to_replace, match_reducer
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes

# The ops that such a tree is made of, apart from those of `match_repeat_or_sum`.
DATA_MOVEMENT_OPS = (
    stablehlo.SliceOp,
    stablehlo.ReverseOp,
    stablehlo.ConcatenateOp,
    stablehlo.PadOp,
    stablehlo.AddOp,
    func.CallOp,
)
# The most pieces that a map may have along one axis. A periodic pad needs three. Padding with the edge needs one, and
# another for each element that it adds.
_MAX_PIECES = 9


class MovedValue(NamedTuple):
    """A value, described as the elements of `source` moved independently along each axis."""

    source: Cursor
    axes: tuple[AxisMap, ...]


class MovementReader:
    """A reader of data movement in one module. It caches its answers, so the module must not change while in use."""

    def __init__(self, module: ir.Module) -> None:
        self.constants = Constants(CallGraph(module))
        self._cache: dict[Cursor, MovedValue] = {}

    def read(self, value: ir.Value) -> MovedValue:
        """Describe a statically shaped value in terms of the earliest source from which it is only moved.

        If the value's own op does more than move data, the source is the value itself, with identity maps.
        """
        root = Cursor(self.constants.graph, value)
        # A chain of residual sums is deeper than Python's stack, so this post-order walk has its own. Each cursor is
        # popped first with None, to push its operands, and then with the list of those, once they have been read.
        pending: list[tuple[Cursor, list[Cursor] | None]] = [(root, None)]
        while pending:
            cursor, operands = pending.pop()
            if operands is not None:
                self._cache[cursor] = self._compose(cursor, [self._cache[operand] for operand in operands])
            elif cursor not in self._cache:
                operands = self._operands(cursor)
                pending.append((cursor, operands))
                pending += [(operand, None) for operand in operands]
        return self._cache[root]

    def _operands(self, cursor: Cursor) -> list[Cursor]:
        """Return the values whose elements are moved to make this one, or none if it is not made by moving data."""
        value = cursor.value
        op = cursor.op
        if op is None:
            return _across_call(cursor)
        if repeat := match_repeat_or_sum(value, self.constants):
            source, _ = repeat
            return [cursor.at(source)]
        if (source := self._before_cancelling_reshapes(op)) is not None:
            return [cursor.at(source)]

        if not is_op(op, *DATA_MOVEMENT_OPS) or not all(map(has_static_shape, (*op.operands, *op.results))):
            return []
        if not len(op.operands) or not is_safe_to_replace(op):
            return []
        if isinstance(op, func.CallOp):
            return _across_call(cursor)
        if isinstance(op, stablehlo.PadOp):
            # A map can express only zeros, and only at the edges.
            is_zero_pad = not any(op.interior_padding) and self.constants.uniform(cursor.at(op.padding_value)) == 0
            return [cursor.at(op.operand)] if is_zero_pad else []
        return cursor.operands

    def _before_cancelling_reshapes(self, last: ir.OpView) -> ir.Value | None:
        """Return the input of two or more ops, up to `last`, that add and remove unit axes to no net effect."""
        if not only_changes_unit_axes(last, self.constants):
            return None
        op = last.operands[0].owner
        while only_changes_unit_axes(op, self.constants):
            if op.operands[0].type == last.results[0].type:
                return op.operands[0]
            op = op.operands[0].owner
        return None

    def _compose(self, cursor: Cursor, operands: list[MovedValue]) -> MovedValue:
        """Describe a value, given the descriptions of its `_operands`. If that fails, it becomes a source itself."""
        if len({operand.source for operand in operands}) == 1:
            source = operands[0].source
            axes = self._apply_op(cursor.value, [operand.axes for operand in operands])
            # The result of a call cannot be rebuilt from a value that exists only inside the callee.
            is_inside_callee = is_op(cursor.value.owner, func.CallOp) and len(source.calls) > len(cursor.calls)
            if axes is not None and not is_inside_callee and all(len(axis.pieces) <= _MAX_PIECES for axis in axes):
                return MovedValue(source, axes)
        return MovedValue(cursor, tuple(map(AxisMap.identity, cursor.value.type.shape)))

    def _apply_op(self, value: ir.Value, operands: list[tuple[AxisMap, ...]]) -> tuple[AxisMap, ...] | None:
        """Return the maps of `value`, given those of its `_operands`, or None if maps cannot express its op."""
        op = value.owner
        shape = value.type.shape
        maps = operands[0]
        if isinstance(op, stablehlo.SliceOp):
            if set(op.strides) != {1}:
                return None
            offsets = [-start for start in op.start_indices]
            return tuple(map(AxisMap.shifted, maps, offsets, shape))
        if isinstance(op, stablehlo.PadOp):
            return tuple(map(AxisMap.shifted, maps, op.edge_padding_low, shape))
        if isinstance(op, stablehlo.ReverseOp):
            reversed_axes = list(op.dimensions)
            return tuple(each.reversed() if axis in reversed_axes else each for axis, each in enumerate(maps))
        if repeat := match_repeat_or_sum(value, self.constants):
            _, axis = repeat
            # Each repeated or summed element takes a piece, so a long axis is refused before those are made.
            if max(shape[axis], maps[axis].size) > _MAX_PIECES:
                return None
            changed = maps[axis].summed() if shape[axis] == 1 else maps[axis].repeated(shape[axis])
            return (*maps[:axis], changed, *maps[axis + 1 :])
        if is_op(op, stablehlo.ConcatenateOp):
            return join_axis_maps(operands, op.dimension.value)
        if is_op(op, stablehlo.AddOp):
            return join_axis_maps(operands, concatenated=None)
        # A call, a function's argument and reshapes that cancel all forward their operand as it is.
        return maps


def _across_call(cursor: Cursor) -> list[Cursor]:
    """Return the value that a call's result or an entered callee's argument forwards, as a list of one or none."""
    source = cursor.through_call()
    return [] if source is None else [source]


def join_axis_maps(operands: Sequence[tuple[AxisMap, ...]], concatenated: int | None) -> tuple[AxisMap, ...] | None:
    """Return the maps of the concatenation, or of the sum, of tensors that are all moved from one source.

    `concatenated` is the axis of a concatenation, or None for a sum. The operands of a concatenation must have equal
    maps along all other axes. Those of a sum must differ along exactly one axis, so `x + x` does not qualify.
    Otherwise return None.
    """
    differing_axes = [axis for axis, maps in enumerate(zip(*operands, strict=True)) if len(set(maps)) > 1]
    joined_axis = min(differing_axes, default=None) if concatenated is None else concatenated
    if joined_axis is None or not set(differing_axes) <= {joined_axis}:
        return None
    parts = [maps[joined_axis] for maps in operands]
    if concatenated is not None:
        # A concatenation is the sum of its parts, each padded with zeros to the full size.
        *starts, size = itertools.accumulate((part.size for part in parts), initial=0)
        parts = [part.shifted(start, size) for part, start in zip(parts, starts, strict=True)]
    shared = operands[0]
    return (*shared[:joined_axis], functools.reduce(operator.add, parts), *shared[joined_axis + 1 :])


def match_repeat_or_sum(value: ir.Value, constants: Constants) -> tuple[ir.Value, int] | None:
    """Match a `jnp.repeat` of an axis of size 1, or its gradient, and return the source and the axis. Or return None.

    Padding with the edge has these. For three copies along axis 1, they are:

        repeat:    4x1x5  --broadcast-->  4x1x3x5  --reshape-->  4x3x5
        gradient:  4x3x5  --reshape-->    4x1x3x5  --sum-->      4x5    --reshape-->  4x1x5
    """
    if not only_changes_unit_axes(value.owner, constants):
        return None
    op = value.owner.operands[0].owner
    # `long` and `short` are the source and the result, by their size along the axis. `middle_shape` is the shape in
    # the middle of the diagram, and `shared_axes` are those of its axes that are not repeated or summed.
    if _is_ordered_broadcast(op):
        source = op.operand
        short = source
        long = value
        middle_shape = op.result.type.shape
        shared_axes = [axis for axis, size in zip(op.broadcast_dimensions, source.type.shape, strict=True) if size != 1]
    elif _is_sum(op, constants) and only_changes_unit_axes(op.operands[0].owner, constants):
        source = op.operands[0].owner.operands[0]
        long = source
        short = value
        middle_shape = op.operands[0].type.shape
        shared_axes = [axis for axis in range(len(middle_shape)) if axis not in list(op.dimensions)]
    else:
        return None

    # The long shape and the middle shape differ only in axes of size 1, so their other axes correspond in order.
    long_shape = list(long.type.shape)
    pairs = zip(_non_unit_axes(long_shape), _non_unit_axes(middle_shape), strict=True)
    repeated_axes = [axis for axis, middle_axis in pairs if middle_axis not in shared_axes]
    if len(repeated_axes) != 1 or source.type.element_type != value.type.element_type:
        return None
    (axis,) = repeated_axes
    return (source, axis) if list(short.type.shape) == [*long_shape[:axis], 1, *long_shape[axis + 1 :]] else None


def _is_ordered_broadcast(op: ir.OpView | ir.Block) -> bool:
    """Return whether `op` is a broadcast that may be replaced, and that does not also transpose."""
    if not is_op(op, stablehlo.BroadcastInDimOp) or not is_safe_to_replace(op):
        return False
    return list(op.broadcast_dimensions) == sorted(op.broadcast_dimensions)


def _is_sum(op: ir.OpView | ir.Block, constants: Constants) -> bool:
    """Return whether `op` is a reduce that may be replaced, and that adds up one operand starting from zero."""
    if not is_op(op, stablehlo.ReduceOp) or not is_safe_to_replace(op) or len(op.results) != 1:
        return False
    _, initial_value = op.operands
    return match_reducer(op) == "stablehlo.add" and constants.uniform(initial_value) == 0


def _non_unit_axes(shape: Sequence[int]) -> list[int]:
    """Return the axes whose size is not 1."""
    return [axis for axis, size in enumerate(shape) if size != 1]
