"""The output positions of a layer as a table, in tiles whose rows mostly meet the same taps.

So padding and the holes of a dilation cost almost nothing, and a tile may span the rows and examples of small images.
The rows of a chunk are of one *phase*: they meet the same holes. So a chunk needs only some of the weights.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.codegen.reach import Reach
from hlopass.passes.lib.cpu.kernels.gemm.product import ROWS

# A row has a bit for each.
MOST_TAPS = 63
# Up to this many rows, the tiles' heights are chosen to waste the least.
_FEW_ROWS = 400


class PositionTiles(NamedTuple):
    rows: np.ndarray
    """For each position: where its input and its result start, and the bits of the taps that it meets."""
    firsts: np.ndarray
    """The first row of each tile, and at last the number of rows."""
    taps: np.ndarray
    """The bits of the taps that any row of each tile meets."""
    chunks: np.ndarray
    """The first tile of each chunk, and at last the number of tiles."""

    @property
    def heights(self) -> list[int]:
        """A last tile may have fewer rows than the least of these. It repeats its last row."""
        return sorted({max(height, ROWS - 1) for height in np.unique(np.diff(self.firsts)).tolist()})


def tap_offsets(problem: Problem) -> np.ndarray:
    """For each tap, how far it reads from a row's start in the input, and where it starts in the kernel."""
    (x, kernel, _), windows, found = problem.strides, problem.conv.windows, []
    for taps in itertools.product(*(range(window.taps) for window in windows)):
        each = list(enumerate(zip(taps, windows, strict=True)))
        read = sum(ceil_div(tap * w.kernel_dilation, w.input_dilation) * x[f"i{d}"] for d, (tap, w) in each)
        found.append((read, sum((w.taps - 1 - tap if w.reversed else tap) * kernel[f"w{d}"] for d, (tap, w) in each)))
    return np.array(found)


def phase_sizes(problem: Problem, examples: int) -> list[int]:
    """How many rows each has."""
    reaches = map(Reach, problem.conv.windows)
    sizes = ([len(range(first, r.window.output, r.period)) for first in range(r.phases)] for r in reaches)
    return [examples * math.prod(of_dimensions) for of_dimensions in itertools.product(*sizes)]


def chunk_count(rows: int, tiles: int) -> int:
    """Of one phase. One of a chunk's `tiles` is spare, for uneven heights."""
    return ceil_div(rows, (tiles - 1) * ROWS)


def tiles_of(problem: Problem, examples: int, tiles: int) -> PositionTiles:
    """For the first `examples`, in chunks of at most so many `tiles`."""
    x, _, y = problem.strides
    reads, writes = np.arange(examples) * x["n"], np.arange(examples) * y["n"]
    taps, phases = np.ones(examples, np.int64), np.zeros(examples, np.int64)
    for d, w in enumerate(problem.conv.windows):
        starts = np.arange(w.output) * w.stride - w.low
        places, holes = np.divmod(starts[:, None] + np.arange(w.taps) * w.kernel_dilation, w.input_dilation)
        met = ((holes == 0) & (places >= 0) & (places < w.size)) @ (1 << np.arange(w.taps))
        before = math.prod(window.taps for window in problem.conv.windows[:d])
        spread = sum((taps >> bit & 1) << (bit * w.taps) for bit in range(before))
        reads = np.add.outer(reads, starts // w.input_dilation * x[f"i{d}"]).ravel()
        writes = np.add.outer(writes, np.arange(w.output) * y[f"o{d}"]).ravel()
        taps = np.multiply.outer(spread, met).ravel()
        reach = Reach(w)
        phases = np.add.outer(phases * reach.phases, np.arange(w.output) % reach.period).ravel()
    ranks, by_phase = _ranks(taps), np.argsort(phases, kind="stable")
    of_phases = np.split(by_phase, np.cumsum(phase_sizes(problem, examples))[:-1])
    # Chunks that lie near each other read the same input.
    chunks = sorted((chunk for rows in of_phases for chunk in _chunks(rows, tiles)), key=lambda chunk: chunk[0])
    order = np.concatenate([chunk[np.argsort(ranks[chunk], kind="stable")] for chunk in chunks])
    taps, edges = taps[order], np.cumsum([0, *map(len, chunks)])

    def firsts_of(start: int, end: int) -> np.ndarray:
        return (
            np.add(start, _cheapest(taps[start:end].tolist(), tiles))
            if len(taps) <= _FEW_ROWS
            else np.arange(start, end, ROWS)
        )

    firsts = np.concatenate(list(itertools.starmap(firsts_of, itertools.pairwise(edges.tolist()))))
    rows, met = np.stack([reads[order], writes[order], taps], 1), np.bitwise_or.reduceat(taps, firsts)
    return PositionTiles(rows, np.append(firsts, len(taps)), met, np.searchsorted(firsts, edges))


def _chunks(rows: np.ndarray, tiles: int) -> list[np.ndarray]:
    count = chunk_count(len(rows), tiles)
    return np.split(rows, np.arange(1, count) * ceil_div(len(rows), ROWS) // count * ROWS)


def _ranks(taps: np.ndarray) -> np.ndarray:
    """An order of the kinds of row in which each is like the one before, as an image's corner is like its edge."""
    kinds, kind_of = np.unique(taps, return_inverse=True)
    left, order = kinds.tolist(), list[int]()
    while left:
        last = order[-1] if order else 0
        order.append(min(left, key=lambda kind: (kind ^ last).bit_count()))
        left.remove(order[-1])
    return np.argsort(order)[kind_of]


def _cheapest(taps: list[int], most: int) -> list[int]:
    """The first rows of at most so many tiles, of the two heights, that take the fewest products."""
    # For each number of rows that are covered, the products and the tiles' first rows.
    best: dict[int, tuple[int, list[int]]] = {0: (0, [])}
    for first in range(len(taps)):
        for height in (ROWS, ROWS - 1) if first in best else ():
            products, firsts = best[first]
            end = min(first + height, len(taps))
            products += height * functools.reduce(int.__or__, taps[first:end]).bit_count()
            fits = len(firsts) + 1 + ceil_div(len(taps) - end, ROWS) <= most
            if fits and (end not in best or products < best[end][0]):
                best[end] = products, [*firsts, first]
    return best[len(taps)][1]
