"""How small tensors lie in a whole one, and how a sweep cuts that into an outer axis, rows and columns."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from hlopass.dialect_utils.tensor.sizes import round_up
from hlopass.passes.lib.cpu.fusion.broadcasts import Pattern
from hlopass.passes.lib.cpu.kernels.loop_fusion import MOST_COLUMNS

_LEAST_COLUMNS, _USUAL_COLUMNS, _LANES = 8, 1024, 32


class Piece(NamedTuple):
    """A factor of one of a sweep's axes."""

    axis: str
    size: int
    is_kept: bool


class LoopShape(NamedTuple):
    outer: int
    rows: int
    columns: int

    def pieces(self, pattern: Pattern) -> list[Piece] | None:
        """Outermost first. None if the pattern's axes and the sweep's have no factors in common."""
        ends = {"c": self.columns, "r": self.rows * self.columns, "o": math.prod(self)}
        edges = list(itertools.pairwise(sorted({1, *ends.values(), *itertools.chain(*pattern)})))
        if any(high % low for low, high in edges):
            return None
        return [
            Piece(next(axis for axis in ends if high <= ends[axis]), high // low, any(a <= low < b for a, b in pattern))
            for low, high in reversed(edges)
        ]

    def axes(self, pattern: Pattern) -> str:
        """Those along which it varies."""
        return "".join(dict.fromkeys(piece.axis for piece in self.pieces(pattern) or () if piece.is_kept))


@functools.lru_cache(maxsize=1024)
def best_cut(count: int, operands: frozenset[Pattern], sums: frozenset[Pattern]) -> LoopShape | None:
    """Each small tensor must be the same in all rows, or in all columns."""
    patterns = operands | sums
    edges = {1, count, *(edge for pattern in patterns for pair in pattern for edge in pair)}
    lengths = edges | {_longer(low, high) for low, high in itertools.pairwise(sorted(edges)) if high % low == 0}
    cuts = [
        LoopShape(count // end, end // columns, columns)
        for columns, end in itertools.product(sorted(lengths), sorted(edges))
        if _LEAST_COLUMNS <= columns <= MOST_COLUMNS and end % columns == 0
    ]

    def is_possible(cut: LoopShape) -> bool:
        return all(cut.pieces(pattern) and "rc" not in cut.axes(pattern) for pattern in patterns)

    def waste(cut: LoopShape) -> float:
        """As a share of a pass over one tensor."""
        sizes = dict(zip("orc", cut, strict=True))
        spread = (math.prod(sizes[axis] for axis in cut.axes(pattern)) for pattern in operands)
        # XLA spreads out an operand that lacks some factors of its axes, and finishes the sums.
        small = sum(size for size, pattern in zip(spread, operands, strict=True) if size > _size(pattern))
        small += sum(cut.outer * (8 * cut.rows if "r" in cut.axes(pattern) else cut.columns) for pattern in sums)
        return 8 * small / count + (round_up(cut.columns, _LANES) + _LANES) / cut.columns

    return min(filter(is_possible, cuts), key=waste, default=None)


def _size(pattern: Pattern) -> int:
    return math.prod(high // low for low, high in pattern)


def _longer(low: int, high: int) -> int:
    """A length of a row between two edges, of whole vectors if possible."""
    lengths = [low * factor for factor in range(1, max(_USUAL_COLUMNS // low, 1) + 1) if high % (low * factor) == 0]
    return max(lengths, key=lambda length: length / (round_up(length, _LANES) + _LANES))
