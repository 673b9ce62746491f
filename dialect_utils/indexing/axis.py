"""Which elements of a source each element of a result adds up, along one axis."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class AffinePiece:
    """Elements `start` to `stop` of the result read the source from `source` on, forwards or backwards."""

    start: int
    stop: int
    source: int
    step: int = 1

    def source_of(self, index: int) -> int:
        return self.source + (index - self.start) * self.step

    def within(self, start: int, stop: int) -> AffinePiece:
        start = max(start, self.start)
        return AffinePiece(start, min(stop, self.stop), self.source_of(start), self.step)


@dataclass(frozen=True)
class AxisMap:
    """An element that no stretch holds is zero."""

    size: int
    stretches: tuple[AffinePiece, ...]

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def identity(size: int) -> AxisMap:
        return AxisMap.of(size, [AffinePiece(0, size, 0)])

    @staticmethod
    def of(size: int, stretches: Iterable[AffinePiece]) -> AxisMap:
        """Without what lies outside, and in one order, so that axes that were made alike are equal."""
        inside = (stretch.within(0, size) for stretch in stretches)
        kept = (
            replace(stretch, step=1) if stretch.stop == stretch.start + 1 else stretch
            for stretch in inside
            if stretch.start < stretch.stop
        )
        return AxisMap(size, tuple(sorted(kept, key=operator.attrgetter("start", "stop", "source", "step"))))

    def moved(self, by: int, size: int) -> AxisMap:
        """A pad or a slice."""
        return AxisMap.of(
            size, (replace(stretch, start=stretch.start + by, stop=stretch.stop + by) for stretch in self.stretches)
        )

    def reversed(self) -> AxisMap:
        size = self.size
        turned = (
            AffinePiece(size - stretch.stop, size - stretch.start, stretch.source_of(stretch.stop - 1), -stretch.step)
            for stretch in self.stretches
        )
        return AxisMap.of(size, turned)

    def repeated(self, count: int) -> AxisMap:
        """Of an axis of size 1."""
        return AxisMap.of(count, (stretch for by in range(count) for stretch in self.moved(by, count).stretches))

    def summed(self) -> AxisMap:
        return AxisMap.of(1, (stretch for by in range(self.size) for stretch in self.moved(-by, 1).stretches))

    def __add__(self, other: AxisMap) -> AxisMap:
        return AxisMap.of(self.size, self.stretches + other.stretches)

    def pieces(self) -> Iterator[list[AffinePiece]]:
        """For each range of the result in which no stretch starts or stops, the parts of the stretches in it."""
        edges = sorted({0, self.size, *(edge for stretch in self.stretches for edge in (stretch.start, stretch.stop))})
        for start, stop in itertools.pairwise(edges):
            yield [stretch.within(start, stop) for stretch in self.stretches if stretch.start <= start < stretch.stop]
