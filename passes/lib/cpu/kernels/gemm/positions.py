"""Build the tables that tell an implicit GEMM where its rows are. This runs in NumPy, while the code is generated.

Each row is one output position of one example. It has a *tap mask*, with a bit for each tap at which it reads the input
and not padding or a hole. With 3 taps and a padding of 1, the first position has `0b110`, the last `0b011`, and the
others `0b111`. A tile multiplies by every tap that any of its rows uses, so rows with similar masks are put together.
Padding and holes then cost almost nothing, and a tile may span the image rows and the examples of small images.

A *tile* is a few rows, usually 6, whose sums are held in registers together, and a *chunk* is the tiles of one
task. With an input dilation, the taps that fall on holes repeat every few outputs, and the outputs at the same place in
that cycle are a *phase* (`codegen/footprint.py`). The rows of a chunk are all of one phase, so the chunk never packs
the weights of its holes' taps. `__init__.py` shows the whole loop nest.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import NamedTuple

import numpy as np

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.codegen.footprint import WindowFootprint
from hlopass.passes.lib.cpu.kernels.gemm.microkernel import GemmBlocking

# A tap mask must fit a signed 64-bit integer.
MAX_TAPS = 63
# The columns of `PositionTables.rows`.
ROW_INPUT, ROW_RESULT, ROW_TAP_MASK = range(3)
# The columns of `tap_offsets`.
TAP_INPUT, TAP_WEIGHTS = range(2)
# With up to this many rows, the tiles' heights are chosen to waste the fewest products. With more, tiles are full.
_MAX_OPTIMISED_ROWS = 400


class PositionTables(NamedTuple):
    """The rows of a layer, sorted into chunks and tiles. The generated code reads these arrays as they are."""

    rows: np.ndarray
    """For each row: the offset of its window in the input, its offset in the result, and its tap mask."""
    tile_starts: np.ndarray
    """The first row of each tile, followed by the number of rows."""
    tile_masks: np.ndarray
    """For each tile, the union of its rows' tap masks."""
    chunk_starts: np.ndarray
    """The first tile of each chunk, followed by the number of tiles."""

    def heights(self, tile_rows: int) -> list[int]:
        """Return the heights of tile that need code. Of 6 rows, those are 5, 6 or both.

        A shorter tile runs at the next height, and repeats its last row. Among many rows, that wastes next to nothing.
        """
        if len(self.rows) > _MAX_OPTIMISED_ROWS:
            return [tile_rows]
        return sorted({max(height, tile_rows - 1) for height in np.diff(self.tile_starts).tolist()})


def tap_offsets(problem: Problem) -> np.ndarray:
    """Return, for each tap in row-major order, its offset from a row's window in the input, and that of its weights."""
    input_strides, weight_strides, _ = problem.strides
    windows = problem.conv.windows
    offsets = []
    for taps in itertools.product(*(range(window.taps) for window in windows)):
        input_offset = weight_offset = 0
        for dimension, (tap, window) in enumerate(zip(taps, windows, strict=True)):
            # `_list_rows` rounds a window's start down to an input, and this distance is rounded up, so their sum is
            # exact for a tap that misses the holes. With an input dilation of 2, a window that starts at 3 has its
            # tap 1 at 4, which is input 2: 3 / 2 rounds down to 1, and 1 / 2 up to 1.
            distance = ceil_div(tap * window.kernel_dilation, window.input_dilation)
            stored_tap = window.taps - 1 - tap if window.reversed else tap
            input_offset += distance * input_strides[f"i{dimension}"]
            weight_offset += stored_tap * weight_strides[f"w{dimension}"]
        offsets.append((input_offset, weight_offset))
    return np.array(offsets)


def phase_sizes(problem: Problem, examples: int) -> list[int]:
    """Return the number of rows in each phase, for so many examples. Phases of several dimensions are row-major."""
    sizes_by_dimension = []
    for window in problem.conv.windows:
        footprint = WindowFootprint(window)
        sizes = [len(range(phase, window.output, footprint.period)) for phase in range(footprint.phases)]
        sizes_by_dimension.append(sizes)
    return [examples * math.prod(sizes) for sizes in itertools.product(*sizes_by_dimension)]


def layer_task_grid(blocking: GemmBlocking, examples: int) -> dict[str, int]:
    """Return the size of each axis of the grid of a layer's tasks.

    The tables cover `examples` examples, and serve each such part of the batch in turn. A task computes one part, one
    chunk of its rows, and one group of the output features.
    """
    chunks = sum(_chunk_count(rows, blocking) for rows in phase_sizes(blocking.problem, examples))
    return {"examples": blocking.problem.conv.batch // examples, "chunk": chunks, "group": blocking.group_count}


def position_tables(blocking: GemmBlocking, examples: int) -> PositionTables:
    """Return the tables for the first `examples` of the batch."""
    problem = blocking.problem
    rows, phases = _list_rows(problem, examples)

    # Split each phase into chunks. Chunks that start near each other read the same input, so they become neighbours.
    # A phase or a chunk is an array of row indices here, in ascending order.
    phase_ends = np.cumsum(phase_sizes(problem, examples))
    by_phase = np.split(np.argsort(phases, kind="stable"), phase_ends[:-1])
    chunks = [chunk for phase in by_phase for chunk in _split_into_chunks(phase, blocking)]
    chunks.sort(key=lambda chunk: chunk[0])

    # Within a chunk, put rows with similar masks next to each other.
    ranks = _similarity_ranks(rows[:, ROW_TAP_MASK])
    rows = rows[np.concatenate([chunk[np.argsort(ranks[chunk], kind="stable")] for chunk in chunks])]
    masks = rows[:, ROW_TAP_MASK]

    chunk_edges = np.cumsum([0, *map(len, chunks)])
    starts_by_chunk = []
    for start, end in itertools.pairwise(chunk_edges.tolist()):
        if len(rows) <= _MAX_OPTIMISED_ROWS:
            starts_by_chunk.append(np.add(start, _cheapest_tiling(masks[start:end].tolist(), blocking)))
        else:
            starts_by_chunk.append(np.arange(start, end, blocking.tile_rows))
    tile_starts = np.concatenate(starts_by_chunk)
    return PositionTables(
        rows=rows,
        tile_starts=np.append(tile_starts, len(rows)),
        tile_masks=np.bitwise_or.reduceat(masks, tile_starts),
        chunk_starts=np.searchsorted(tile_starts, chunk_edges),
    )


def _list_rows(problem: Problem, examples: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the entries of `PositionTables.rows` in their natural order, and the phase of each row."""
    input_strides, _, result_strides = problem.strides
    input_offsets: np.ndarray = np.arange(examples) * input_strides["n"]
    result_offsets: np.ndarray = np.arange(examples) * result_strides["n"]
    masks = np.ones(examples, np.int64)
    phases: np.ndarray = np.zeros(examples, np.int64)
    outer_taps = 1
    # Each spatial dimension adds an axis to all four arrays.
    for dimension, window in enumerate(problem.conv.windows):
        outputs = np.arange(window.output)
        starts = outputs * window.stride - window.low
        input_offsets = np.add.outer(input_offsets, starts // window.input_dilation * input_strides[f"i{dimension}"])
        result_offsets = np.add.outer(result_offsets, outputs * result_strides[f"o{dimension}"])

        taps = np.arange(window.taps)
        inputs, holes = np.divmod(starts[:, None] + taps * window.kernel_dilation, window.input_dilation)
        reads_input = (holes == 0) & (inputs >= 0) & (inputs < window.size)
        # The product packs each output's booleans into an integer, with tap `t` at bit `t`.
        own_masks = reads_input @ (1 << taps)
        # Each set bit of the mask so far becomes a copy of this dimension's mask. With 3 taps, 0b110 is spaced out to
        # 0b001_001_000, and its product with 0b011 is 0b011_011_000.
        spaced_masks = sum((masks >> bit & 1) << (bit * window.taps) for bit in range(outer_taps))
        masks = np.multiply.outer(spaced_masks, own_masks)
        outer_taps *= window.taps

        footprint = WindowFootprint(window)
        phases = np.add.outer(phases * footprint.phases, outputs % footprint.period)
    return np.stack([input_offsets.ravel(), result_offsets.ravel(), masks.ravel()], 1), phases.ravel()


def _chunk_count(rows: int, blocking: GemmBlocking) -> int:
    """Return the number of chunks for a phase of so many rows.

    A chunk's rows fit in `tiles_per_chunk - 1` full tiles. The spare tile lets `_cheapest_tiling` use tiles of 5 rows.
    """
    return ceil_div(rows, (blocking.tiles_per_chunk - 1) * blocking.tile_rows)


def _split_into_chunks(rows: np.ndarray, blocking: GemmBlocking) -> list[np.ndarray]:
    """Split the row indices of one phase into chunks of nearly equal size, at multiples of a tile's rows."""
    count = _chunk_count(len(rows), blocking)
    tiles = ceil_div(len(rows), blocking.tile_rows)
    # The first tile of each chunk but the first.
    first_tiles = np.arange(1, count) * tiles // count
    return np.split(rows, first_tiles * blocking.tile_rows)


def _similarity_ranks(masks: np.ndarray) -> np.ndarray:
    """Return a sort key for each row, such that rows with similar tap masks sort next to each other.

    The distinct masks are chained greedily, each followed by the one that differs from it in the fewest bits. So an
    image's corner comes next to one of its edges.
    """
    distinct, index_in_distinct = np.unique(masks, return_inverse=True)
    remaining = distinct.tolist()
    chain: list[int] = []
    while remaining:
        previous = chain[-1] if chain else 0
        chain.append(min(remaining, key=lambda mask: (mask ^ previous).bit_count()))
        remaining.remove(chain[-1])
    # `distinct` is sorted, so sorting the chain tells where in the chain each distinct mask is.
    place_in_chain = np.argsort(chain)
    return place_in_chain[index_in_distinct]


def _cheapest_tiling(masks: list[int], blocking: GemmBlocking) -> list[int]:
    """Split rows with these tap masks into a chunk's tiles, of 6 rows or one fewer, and return their first rows.

    A tile costs its height times the number of taps that any of its rows uses. Dynamic programming keeps the total low.
    The last tile may have fewer rows, and costs as much as one of 5.
    """
    # For each number of leading rows that tiles can cover: the lowest cost, and the first rows of those tiles.
    best: dict[int, tuple[int, list[int]]] = {0: (0, [])}
    for first in range(len(masks)):
        if first not in best:
            continue
        cost_so_far, starts = best[first]
        for height in (blocking.tile_rows, blocking.tile_rows - 1):
            end = min(first + height, len(masks))
            cost = cost_so_far + height * functools.reduce(operator.or_, masks[first:end]).bit_count()
            # The tiles so far, this one, and full tiles for the remaining rows must be within the limit.
            fits = len(starts) + 1 + ceil_div(len(masks) - end, blocking.tile_rows) <= blocking.tiles_per_chunk
            if fits and (end not in best or cost < best[end][0]):
                best[end] = cost, [*starts, first]
    return best[len(masks)][1]
