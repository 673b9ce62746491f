"""Writing a tile's sums to the result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import Condition, Index, Value, Values, least
from hlopass.passes.lib.cpu.codegen.vectors import Vectors
from hlopass.passes.lib.cpu.kernels.direct.schedule import RESULT, Schedule

# So many vectors go through a long epilogue together.
_INTERLEAVED = 4


def stores_vectors(nest: Schedule) -> bool:
    offsets = nest.lane_offsets(RESULT, min(nest.per_column, nest.length(nest.columns)))
    return (
        not nest.adds_lanes
        and offsets == tuple(range(len(offsets)))
        and (nest.columns[0] != "o" or nest.reach(nest.columns).period == 1)
    )


def stores_narrow(nest: Schedule) -> bool:
    """Whether its result may have a narrow type. It must not hold a sum between two blocks."""
    return math.prod(nest.block_grid.values()) == 1 and nest.has_whole_vectors(RESULT)


def totals_in_a_row(nest: Schedule) -> int:
    """How many sums of lanes are stored side by side, or 0 if they are too few to be added up together."""
    if not nest.adds_lanes or (nest.width > 1 and nest.step(RESULT, "f") != 1):
        return 0
    count = nest.width * (nest.row_count if nest.step(RESULT, nest.rows) == nest.width == nest.length("f") else 1)
    return count if count >= 4 else 0


def store_tile(
    nest: Schedule,
    vectors: Vectors,
    sums: list[Values],
    y: Value,
    origin: Mapping[str, Index],
    rows: Index,
    width: int,
    is_first: Condition,
    finish: Callable[[Value, Index, int, Value | None], Value] | None = None,
    is_long: bool = False,
) -> None:
    """Unless they are of the first block, the sums are added to what the result holds.

    `finish` gives what to store for a vector of sums, from its row, its first column and its mask. If it `is_long`,
    it is written once for a few rows, in a loop.
    """
    code, is_vector = vectors.code, stores_vectors(nest)
    y = vectors.at(y, sum(index * nest.strides[RESULT][name] for name, index in origin.items()))
    row_step, column_step = nest.step(RESULT, nest.rows), nest.step(RESULT, nest.columns)

    def added(value: Value, pointer: Value, mask: Value | None) -> Value:
        if is_first is True:
            return value
        old = vectors.load(pointer, mask) if value.type == vectors.type else vectors.load_scalar(pointer)
        total = vectors.apply("fadd", value, old)
        return total if is_first is False else vectors.select(is_first, value, total)

    def put(value: Value, pointer: Value, mask: Value | None = None) -> None:
        vectors.store(added(value, pointer, mask), pointer, mask)

    def place(row: Index, column: int) -> Value:
        return vectors.at(y, row * row_step + column * nest.per_column * column_step)

    def finished(value: Value, row: Index, column: int) -> tuple[Value, Value, Value | None]:
        first, pointer = column * nest.per_column, place(row, column)
        mask = vectors.mask(0, len(nest.lane_offsets(RESULT, min(nest.per_column, width - first))))
        total = added(value, pointer, mask)
        return finish(total, row, first, mask) if finish else total, pointer, mask

    def spill() -> Callable[[Index, Index], Value]:
        """Where a row's lane then is."""
        start, pitch = code.scratch(vectors.scalar, len(sums) * len(sums[0]) * nest.lanes), len(sums[0]) * nest.lanes
        for index, value in enumerate(value for values in sums for value in values):
            vectors.store(value, vectors.at(start, index * nest.lanes))
        return lambda row, lane: vectors.at(start, row * pitch + lane)

    def from_row(row: int) -> None:
        for column, value in enumerate(sums[row]):
            if is_vector:
                vectors.store(*finished(value, row, column))
            else:
                put(vectors.total(value), place(row, column))
        if row + 1 < len(sums):
            code.when(row + 1 < surely or rows > row + 1, functools.partial(from_row, row + 1))

    if totals := totals_in_a_row(nest):
        # All of a tile's results lie side by side, or those of each row do.
        flat, each = [value for row in sums for value in row], totals if width == nest.width else width
        for row in range(0, len(sums), each // width):
            for first in range(0, each, nest.lanes):
                group = flat[row * width + first : row * width + min(first + nest.lanes, each)]
                there = least(len(group), (rows - row) * width - first)
                put(vectors.totals(group), vectors.at(y, row * row_step + first), vectors.mask(0, there))
        return
    if is_long:
        spilled, columns = spill(), range(len(sums[0]))
        each = ceil_div(len(sums), ceil_div(len(sums), max(1, _INTERLEAVED // len(columns))))

        def reloaded(row: Index, column: int) -> tuple[Value, Value, Value | None]:
            return finished(vectors.load(spilled(row, column * nest.lanes)), row, column)

        def some(first: Index) -> None:
            places = [least(first + row, rows - 1) for row in range(each)]
            for stored in code.interleaved(
                [functools.partial(reloaded, row, column) for row in places for column in columns]
            ):
                vectors.store(*stored)

        code.each(0, rows, some, each)
        return
    if is_vector or nest.adds_lanes:
        surely = _fewest_rows(nest)
        code.when(surely > 0 or rows > 0, lambda: from_row(0))
        return
    # The lanes lie apart in the result, so they go one by one, by way of the stack.
    spilled = spill()
    lanes = nest.reach(nest.columns).count(origin[nest.columns], nest.width) if nest.columns[0] == "o" else width

    def element(row: Index, lane: Index) -> None:
        value = vectors.load_scalar(spilled(row, lane))
        put(value, vectors.at(y, row * row_step + lane * column_step))

    def of_lane(lane: Index) -> None:
        surely = _fewest_rows(nest)
        for row in range(surely):
            element(row, lane)
        code.each(surely, rows, lambda row: element(row, lane))

    code.each(0, lanes, of_lane)


def _fewest_rows(nest: Schedule) -> int:
    """The rows that every tile has. The last tile of a short phase may have none."""
    size, count = nest.problem.sizes[nest.rows], nest.row_count
    shortest = size // nest.reach(nest.rows).phases if nest.rows[0] == "o" else size
    return shortest - (nest.length(nest.rows) - 1) // count * count
