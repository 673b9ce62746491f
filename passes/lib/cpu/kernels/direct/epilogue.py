"""Emit a direct convolution's epilogue: the elementwise ops that it applies to the sums before it stores them.

`kernels/fused_ops.py` defines an `Epilogue`. A direct convolution takes only those that have one full-size result.

A *tile* is the block of results that is held in registers. Its rows run along one axis of the result, and its columns
along another. Axes have names: `g` is the groups, `f` the output features, and `o0` the output positions of spatial
dimension 0. `schedule.py` has the rest.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping, Sequence

from hlopass.passes.lib.cpu.codegen.code import Index, Value
from hlopass.passes.lib.cpu.codegen.expression import evaluate
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels.direct.schedule import RESULT, Schedule
from hlopass.passes.lib.cpu.kernels.direct.store import stores_vectors
from hlopass.passes.lib.cpu.kernels.fused_ops import Epilogue, OperandBroadcast


def can_load_operand(schedule: Schedule, broadcast: OperandBroadcast) -> bool:
    """Tell whether a direct convolution can load an operand of its epilogue.

    The operand must consist of adjacent, whole axes of the result. For each vector of results, it must have either
    consecutive elements, or one element for all lanes.
    """
    problem = schedule.problem
    sizes = problem.shape(problem.result_order)
    # These are the strides of the result's axes, and its size: {1, 5, 40, 80} for the shape (2, 8, 5).
    axis_boundaries = {1, *itertools.accumulate(reversed(sizes.values()), operator.mul)}
    has_whole_axes = {broadcast.repeats, broadcast.repeats * broadcast.count} <= axis_boundaries
    # A vector along the groups runs over the features of each group too.
    vector_extent = problem.count(["g", "f"] if schedule.vector_axis == "g" else [schedule.vector_axis])
    is_same_in_all_lanes = broadcast.count == 1 or broadcast.repeats >= vector_extent
    is_consecutive = broadcast.repeats == 1 and broadcast.count >= vector_extent
    return has_whole_axes and broadcast.features == 1 and (is_same_in_all_lanes or is_consecutive)


def _operand_stride(schedule: Schedule, broadcast: OperandBroadcast, axis: str) -> int:
    """Return an operand's stride along an axis of the result, which is 0 if it is broadcast along that axis."""
    result_stride = schedule.strides[RESULT][axis]
    has_axis = broadcast.repeats <= result_stride < broadcast.repeats * broadcast.count
    return result_stride // broadcast.repeats if has_axis else 0


def takes_epilogue(schedule: Schedule) -> bool:
    """Tell whether a direct convolution can apply an epilogue: it must store complete sums, as vectors."""
    # With several parts, the reduction is split between tasks, each of which stores only a partial sum.
    return schedule.parts == 1 and stores_vectors(schedule)


class TileEpilogue:
    """Emits the epilogue for one tile of a direct convolution."""

    def __init__(
        self,
        epilogue: Epilogue,
        schedule: Schedule,
        vectors: VectorBuilder,
        buffers: Sequence[Value],
        origin: Mapping[str, Index],
        width: int,
    ) -> None:
        """Emit a pointer into each of `buffers`, the epilogue's operands, for the tile that starts at `origin`.

        `origin` has an index for each axis of the result, and `width` is the number of the tile's columns.
        """
        self._epilogue = epilogue
        self._schedule = schedule
        self._vectors = vectors
        self._width = width
        self._tile_starts = [
            vectors.at(
                buffer, sum(index * _operand_stride(schedule, broadcast, axis) for axis, index in origin.items())
            )
            for buffer, broadcast in zip(buffers, epilogue.broadcasts, strict=True)
        ]

    @property
    def is_long(self) -> bool:
        """Whether the code is too long to repeat for each vector of the tile, and so should be emitted in a loop."""
        return self._epilogue.graph.has_transcendentals

    def prefetch(self, row_count: Index) -> None:
        """Prefetch the tile's part of each full-size operand, which then arrives while the sums are computed."""
        schedule = self._schedule
        full_size = schedule.problem.count(schedule.problem.result_order)
        operands = [index for index, broadcast in enumerate(self._epilogue.broadcasts) if broadcast.count == full_size]

        def prefetch_row(row: Index) -> None:
            for operand in operands:
                self._vectors.prefetch(self._pointer(operand, row, 0), len(schedule.lane_offsets(RESULT, self._width)))

        if operands:
            self._vectors.code.for_each(0, row_count, prefetch_row)

    def finish(self, sums: Value, row: Index, column: int, mask: Value | None) -> Value:
        """Apply the epilogue to the vector of sums at a row and a column of the tile, and return what to store."""
        vectors = self._vectors

        def load_input(index: int) -> Value:
            if index == 0:
                return sums
            # The graph's inputs after the sums are the epilogue's operands.
            operand = index - 1
            pointer = self._pointer(operand, row, column)
            broadcast = self._epilogue.broadcasts[operand]
            # `can_load_operand` has ensured that an operand is either consecutive or the same in all lanes.
            is_consecutive = broadcast.repeats == 1 and broadcast.count > 1
            return vectors.load(pointer, mask) if is_consecutive else vectors.broadcast(pointer)

        return evaluate(vectors, self._epilogue.graph, load_input)

    def _pointer(self, operand: int, row: Index, column: int) -> Value:
        """Return a pointer to the element of an operand that belongs to a row and a column of the tile."""
        schedule = self._schedule
        broadcast = self._epilogue.broadcasts[operand]
        row_step = _operand_stride(schedule, broadcast, schedule.row_axis)
        if schedule.row_axis.startswith("o"):
            # The rows are output positions. With holes in the input, only every `period`-th output uses the same taps,
            # and a tile has only such outputs. Without holes, the period is 1.
            row_step *= schedule.footprint(schedule.row_axis).period
        offset = row * row_step + column * _operand_stride(schedule, broadcast, schedule.column_axis)
        return self._vectors.at(self._tile_starts[operand], offset)
