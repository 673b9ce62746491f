"""Write the accumulators of a direct convolution's tile to the result.

How that is done depends on what the lanes hold, and on the result's layout:

- Lanes that are consecutive elements of the result are stored as vectors. Only these can have an epilogue.
- Lanes that are partial sums of one element are added up, for several accumulators at once if possible.
- Lanes that are scattered in the result go through the stack, and are stored one by one.

The search and the cost model use the predicates here to learn which way a schedule takes.

`schedule.py` draws the loop nest. A *tile* is a piece of the result, in rows and columns, that is held in registers,
and a *strip* is all tiles with the same columns. The reduction is split into *blocks*, and a tile is stored after each.
The first letter of an axis's name is its kind: `f` is the output features, and `o` the output positions of a dimension.
With an input dilation, a tile takes only every `period`-th position, and the positions that are equal modulo the period
form a *phase* (`codegen/footprint.py`). A *short* phase has one position less than the longest. An *epilogue* is the
elementwise ops that are applied to the finished sums.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import Condition, Index, Value, Values, index_min
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels.direct.schedule import RESULT, Schedule

# This many vectors go through a long epilogue together, so that their dependency chains overlap.
_INTERLEAVED_VECTORS = 4
# Fewer accumulators than this have their lanes added up separately.
_MIN_ADJACENT_SUMS = 4

# Applies an epilogue. It takes a vector of sums, its row, its first column and its mask, and gives what to store.
_Finish = Callable[[Value, Index, int, Value | None], Value]


def stores_vectors(schedule: Schedule) -> bool:
    """Return whether the lanes of an accumulator are consecutive elements of the result."""
    column_axis = schedule.column_axis
    # With a period, the columns are positions of one phase, and those are not neighbours.
    if schedule.reduces_lanes or (column_axis[0] == "o" and schedule.footprint(column_axis).period > 1):
        return False
    offsets = schedule.lane_offsets(RESULT, min(schedule.columns_per_register, schedule.length(column_axis)))
    return offsets == tuple(range(len(offsets)))


def can_store_16_bit(schedule: Schedule) -> bool:
    """Return whether the result may hold 16-bit floats. With several blocks, partial sums would be rounded in it."""
    return schedule.block_count == 1 and schedule.has_whole_vectors(RESULT)


def adjacent_lane_sums(schedule: Schedule) -> int:
    """Return how many accumulators reduce to consecutive elements of the result, and so can be reduced together.

    That is a row of the tile, or the whole tile if its rows follow each other in memory. Return 0 if there are too few
    to gain anything, or if the schedule does not add up lanes at all.
    """
    # If lanes are added up, the columns run along `f`, and each accumulator gives one column.
    width = schedule.tile_width
    if not schedule.reduces_lanes or (width > 1 and schedule.step(RESULT, "f") != 1):
        return 0
    rows_are_adjacent = schedule.step(RESULT, schedule.row_axis) == width == schedule.length("f")
    count = width * schedule.row_count if rows_are_adjacent else width
    return count if count >= _MIN_ADJACENT_SUMS else 0


class _PendingStore(NamedTuple):
    """The arguments of a `VectorBuilder.store` that has not been emitted yet."""

    value: Value
    pointer: Value
    mask: Value | None


@dataclass(frozen=True)
class TileStore:
    """Emits the stores of one tile."""

    schedule: Schedule
    vectors: VectorBuilder
    sums: list[Values]
    """The accumulators of each row."""
    origin: Mapping[str, Index]
    """The result's indices of the tile's first element."""
    rows: Index
    """How many of the rows are inside the result. This may be known only at run time."""
    width: int
    """How many columns the tile's strip has. The last strip may have fewer than `schedule.tile_width`."""
    is_first: Condition
    """Whether the sums are of the task's first block. Otherwise they are added to what the result holds."""

    def emit(self, result: Value, finish: _Finish | None = None, *, is_long: bool = False) -> None:
        """Store the tile into the buffer `result`, after applying the epilogue `finish`, if there is one.

        An epilogue that `is_long` is emitted in a loop over the rows, and not once for every accumulator.
        """
        schedule = self.schedule
        offset = sum(index * schedule.strides[RESULT][axis] for axis, index in self.origin.items())
        corner = self.vectors.at(result, offset)
        if adjacent_lane_sums(schedule):
            self._store_adjacent_lane_sums(corner)
        elif is_long:
            self._store_in_loop(corner, finish)
        elif stores_vectors(schedule) or schedule.reduces_lanes:
            self._store_rows_from(0, corner, finish)
        else:
            self._store_lane_by_lane(corner)

    def _store_rows_from(self, row: int, corner: Value, finish: _Finish | None) -> None:
        """Store `row` and the rows after it, straight from their registers, and stop at the first that is missing."""

        def store_row() -> None:
            for register, value in enumerate(self.sums[row]):
                if self.schedule.reduces_lanes:
                    self._accumulate(self.vectors.sum_lanes(value), self._pointer(corner, row, register))
                else:
                    self.vectors.store(*self._finish_vector(value, corner, row, register, finish))
            if row + 1 < len(self.sums):
                self._store_rows_from(row + 1, corner, finish)

        self.vectors.code.when(row < self._guaranteed_rows or self.rows > row, store_row)

    def _store_adjacent_lane_sums(self, corner: Value) -> None:
        """Add up the lanes of up to `lanes` accumulators at a time, and store their totals as one vector."""
        schedule = self.schedule
        vectors = self.vectors
        width = self.width
        flat = [value for row in self.sums for value in row]
        # A run is the totals that are consecutive in the result: those of the whole tile, or those of one row. In a
        # narrower last strip, it is always one row.
        run_length = adjacent_lane_sums(schedule) if width == schedule.tile_width else width
        for row in range(0, len(self.sums), run_length // width):
            run = flat[row * width : row * width + run_length]
            for first in range(0, run_length, schedule.lanes):
                group = run[first : first + schedule.lanes]
                # Rows past `self.rows` are masked out. This count is zero or negative if the group has no others.
                existing = index_min(len(group), (self.rows - row) * width - first)
                totals = vectors.sum_lanes_of_each(group)
                pointer = vectors.at(corner, row * self._row_step + first)
                self._accumulate(totals, pointer, vectors.mask(0, existing))

    def _store_in_loop(self, corner: Value, finish: _Finish | None) -> None:
        """Spill the accumulators, and then finish and store a few rows in each trip of a loop."""
        vectors = self.vectors
        spilled = self._spill()
        registers = range(len(self.sums[0]))
        max_rows_per_trip = max(1, _INTERLEAVED_VECTORS // len(registers))
        # Spread the rows evenly over the fewest trips: 6 rows, at most 4 at a time, take two trips of 3.
        trips = ceil_div(len(self.sums), max_rows_per_trip)
        rows_per_trip = ceil_div(len(self.sums), trips)

        def reload_and_finish(row: Index, register: int) -> _PendingStore:
            value = vectors.load(spilled(row, register * vectors.lanes))
            return self._finish_vector(value, corner, row, register, finish)

        def trip(first_row: Index) -> None:
            # Rows past the end repeat the last one. That is harmless, because all loads come before all stores.
            rows = [index_min(first_row + row, self.rows - 1) for row in range(rows_per_trip)]
            bodies = [functools.partial(reload_and_finish, row, register) for row in rows for register in registers]
            for pending in vectors.code.interleaved(bodies):
                vectors.store(*pending)

        vectors.code.for_each(0, self.rows, trip, step=rows_per_trip)

    def _store_lane_by_lane(self, corner: Value) -> None:
        """Spill the accumulators, and then copy each element to its own place in the result."""
        schedule = self.schedule
        vectors = self.vectors
        column_axis = schedule.column_axis
        column_step = schedule.step(RESULT, column_axis)
        spilled = self._spill()
        columns: Index = self.width
        if column_axis[0] == "o":
            # A short phase may have fewer outputs than the strip's width. The footprint calls any outputs "rows".
            columns = schedule.footprint(column_axis).existing_rows(self.origin[column_axis], schedule.tile_width)

        def store_element(row: Index, column: Index) -> None:
            value = vectors.load_scalar(spilled(row, column))
            self._accumulate(value, vectors.at(corner, row * self._row_step + column * column_step))

        def store_column(column: Index) -> None:
            for row in range(self._guaranteed_rows):
                store_element(row, column)
            vectors.code.for_each(self._guaranteed_rows, self.rows, lambda row: store_element(row, column))

        vectors.code.for_each(0, columns, store_column)

    def _finish_vector(
        self, value: Value, corner: Value, row: Index, register: int, finish: _Finish | None
    ) -> _PendingStore:
        """Add the earlier blocks' sums to one accumulator, apply the epilogue, and return the store to make."""
        per_register = self.schedule.columns_per_register
        first_column = register * per_register
        pointer = self._pointer(corner, row, register)
        # Along the groups, one column takes a lane for each output feature, so columns and lanes can differ in number.
        used_lanes = len(self.schedule.lane_offsets(RESULT, min(per_register, self.width - first_column)))
        mask = self.vectors.mask(0, used_lanes)
        total = self._add_earlier_blocks(value, pointer, mask)
        if finish:
            total = finish(total, row, first_column, mask)
        return _PendingStore(total, pointer, mask)

    def _accumulate(self, value: Value, pointer: Value, mask: Value | None = None) -> None:
        """Store a vector or a scalar, or add it to the result if this is not the first block."""
        self.vectors.store(self._add_earlier_blocks(value, pointer, mask), pointer, mask)

    def _add_earlier_blocks(self, value: Value, pointer: Value, mask: Value | None) -> Value:
        """Return a vector or a scalar plus what the result holds at `pointer`, unless this is the first block."""
        vectors = self.vectors
        if self.is_first is True:
            return value
        earlier = vectors.load(pointer, mask) if value.type == vectors.type else vectors.load_scalar(pointer)
        total = vectors.apply("fadd", value, earlier)
        return total if self.is_first is False else vectors.select(self.is_first, value, total)

    def _pointer(self, corner: Value, row: Index, register: int) -> Value:
        """Return the place in the result of one accumulator. `corner` is that of the tile's first."""
        register_step = self.schedule.columns_per_register * self.schedule.step(RESULT, self.schedule.column_axis)
        return self.vectors.at(corner, row * self._row_step + register * register_step)

    def _spill(self) -> Callable[[Index, Index], Value]:
        """Store all accumulators on the stack, and return a function that gives the address of a row's lane."""
        vectors = self.vectors
        row_pitch = len(self.sums[0]) * vectors.lanes
        start = vectors.code.alloca(vectors.scalar, len(self.sums) * row_pitch)
        for index, value in enumerate(value for row in self.sums for value in row):
            vectors.store(value, vectors.at(start, index * vectors.lanes))
        return lambda row, lane: vectors.at(start, row * row_pitch + lane)

    @property
    def _row_step(self) -> int:
        """Return the distance between two rows in the result."""
        return self.schedule.step(RESULT, self.schedule.row_axis)

    @property
    def _guaranteed_rows(self) -> int:
        """Return how many rows every tile has, which need no test. The last tile of a short phase may have none."""
        schedule = self.schedule
        axis = schedule.row_axis
        shortest_phase = schedule.problem.sizes[axis]
        if axis[0] == "o":
            shortest_phase //= schedule.footprint(axis).phases
        last_tile_start = (schedule.length(axis) - 1) // schedule.row_count * schedule.row_count
        return shortest_phase - last_tile_start
