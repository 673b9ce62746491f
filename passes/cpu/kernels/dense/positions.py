"""The output positions of a layer as a table, in tiles whose rows mostly meet the same taps.

So padding and the holes of a dilation cost almost nothing, and a tile may span the rows and examples of small images.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.conv.problem.task import Problem
from hlopass.passes.cpu.kernels.dense.product import ROWS

# A row has a bit for each.
MOST_TAPS = 63
# Up to this many rows, the tiles' heights are chosen to waste the least.
_FEW_ROWS = 400


class Tiles(NamedTuple):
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


def chunk_count(rows: int, tiles: int) -> int:
    """One of a chunk's `tiles` is spare, for uneven heights."""
    return ceil_div(rows, (tiles - 1) * ROWS)


def tiles_of(problem: Problem, examples: int, tiles: int) -> Tiles:
    """For the first `examples`, in chunks of at most so many `tiles`."""
    x, _, y = problem.strides
    reads, writes = np.arange(examples) * x["n"], np.arange(examples) * y["n"]
    taps = np.ones(examples, np.int64)
    for d, w in enumerate(problem.conv.windows):
        starts = np.arange(w.output) * w.stride - w.low
        places, holes = np.divmod(starts[:, None] + np.arange(w.taps) * w.kernel_dilation, w.input_dilation)
        met = ((holes == 0) & (places >= 0) & (places < w.size)) @ (1 << np.arange(w.taps))
        before = math.prod(window.taps for window in problem.conv.windows[:d])
        spread = sum((taps >> bit & 1) << (bit * w.taps) for bit in range(before))
        reads = np.add.outer(reads, starts // w.input_dilation * x[f"i{d}"]).ravel()
        writes = np.add.outer(writes, np.arange(w.output) * y[f"o{d}"]).ravel()
        taps = np.multiply.outer(spread, met).ravel()
    count = chunk_count(len(taps), tiles)
    edges = np.minimum(np.arange(count + 1) * ceil_div(len(taps), ROWS) // count * ROWS, len(taps))
    order = np.lexsort((_ranks(taps), np.repeat(np.arange(count), np.diff(edges))))
    taps = taps[order]
    if len(taps) <= _FEW_ROWS:
        cuts = [[a + at for at in _cheapest(taps[a:b].tolist(), tiles)] for a, b in itertools.pairwise(edges.tolist())]
        firsts = np.concatenate(cuts)
    else:
        firsts = np.arange(0, len(taps), ROWS)
    rows, met = np.stack([reads[order], writes[order], taps], 1), np.bitwise_or.reduceat(taps, firsts)
    return Tiles(rows, np.append(firsts, len(taps)), met, np.searchsorted(firsts, edges))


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
