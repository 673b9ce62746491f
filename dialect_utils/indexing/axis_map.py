"""Describe, along one axis, which elements of a source tensor each element of a result reads.

Slices, pads, reverses, concatenations and sums of one tensor all compose into a single `AxisMap` for each axis.
`data_movement.py` and the space partitioner build these maps. The halo exchange and the CPU's pad kernel carry them
out. Everything here is arithmetic on frozen values, with no IR.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class AffinePiece:
    """A range of result indices that read consecutive source indices, forwards or backwards.

    `AffinePiece(start=2, stop=5, source=7, step=-1)` says that the results 2, 3 and 4 read the sources 7, 6 and 5.
    """

    start: int
    """The first result index."""
    stop: int
    """The result index after the last."""
    source: int
    """The source index that the result index `start` reads."""
    step: int = 1
    """The direction in which the source is read: 1 or -1."""

    def source_of(self, index: int) -> int:
        """Return the source index that the result `index` reads."""
        return self.source + (index - self.start) * self.step

    def within(self, start: int, stop: int) -> AffinePiece:
        """Return the part of this piece in the result range `start:stop`. If there is none, start >= stop in it."""
        start = max(start, self.start)
        return AffinePiece(start, min(stop, self.stop), self.source_of(start), self.step)


@dataclass(frozen=True)
class AxisMap:
    """A piecewise affine map from the indices of a result to those of its source, along one axis.

    A result element is the sum of what the pieces that cover it read, so one that no piece covers is zero. Pieces
    overlap in gradients. For example, padding 4 elements periodically by 1 gives `x3 x0 x1 x2 x3 x0`, which is:

        AxisMap(6, (AffinePiece(0, 1, source=3), AffinePiece(1, 5, source=0), AffinePiece(5, 6, source=0)))
    """

    size: int
    """The length of the result's axis."""
    pieces: tuple[AffinePiece, ...]

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def identity(size: int) -> AxisMap:
        """Return the map in which each index reads itself."""
        return AxisMap.from_pieces(size, [AffinePiece(0, size, 0)])

    @staticmethod
    def from_pieces(size: int, pieces: Iterable[AffinePiece]) -> AxisMap:
        """Make a map in normal form, so that two maps that were built from the same pieces compare equal.

        The pieces are clipped to the axis and sorted, and empty ones are dropped. Adjacent pieces are not merged.
        """
        kept = []
        for piece in pieces:
            clipped = piece.within(0, size)
            length = clipped.stop - clipped.start
            if length == 1:
                # A single element has no direction.
                kept.append(replace(clipped, step=1))
            elif length > 1:
                kept.append(clipped)
        return AxisMap(size, tuple(sorted(kept, key=operator.attrgetter("start", "stop", "source", "step"))))

    def shifted(self, offset: int, size: int) -> AxisMap:
        """Return the map after the result is moved up by `offset`, and then cropped or padded with zeros to `size`.

        A pad has its low padding as the offset. The slice `[2:5]` is `shifted(-2, 3)`.
        """
        moved = (replace(piece, start=piece.start + offset, stop=piece.stop + offset) for piece in self.pieces)
        return AxisMap.from_pieces(size, moved)

    def reversed(self) -> AxisMap:
        """Return the map after the result is reversed."""
        mirrored = (
            AffinePiece(self.size - piece.stop, self.size - piece.start, piece.source_of(piece.stop - 1), -piece.step)
            for piece in self.pieces
        )
        return AxisMap.from_pieces(self.size, mirrored)

    def repeated(self, count: int) -> AxisMap:
        """Return the map after the result, which must have size 1, is repeated `count` times."""
        copies = (piece for index in range(count) for piece in self.shifted(index, count).pieces)
        return AxisMap.from_pieces(count, copies)

    def summed(self) -> AxisMap:
        """Return the map after the result is summed to size 1, which is the gradient of `repeated`."""
        terms = (piece for index in range(self.size) for piece in self.shifted(-index, 1).pieces)
        return AxisMap.from_pieces(1, terms)

    def __add__(self, other: AxisMap) -> AxisMap:
        """Return the map of the sum of two results that have the same source and size."""
        return AxisMap.from_pieces(self.size, self.pieces + other.pieces)

    def segments(self) -> Iterator[list[AffinePiece]]:
        """Split the result wherever a piece starts or stops, and yield for each segment the pieces clipped to it.

        With size 6 and pieces on 0:4 and 3:5, the segments 0:3, 3:4, 4:5 and 5:6 have one, two, one and no pieces.
        """
        edges = sorted({0, self.size, *(edge for piece in self.pieces for edge in (piece.start, piece.stop))})
        for start, stop in itertools.pairwise(edges):
            yield [piece.within(start, stop) for piece in self.pieces if piece.start <= start < piece.stop]
