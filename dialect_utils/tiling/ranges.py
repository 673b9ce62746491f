"""Which cells of a dimension each shard holds, and which an op reads. These are frozen values, with no IR."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from hlopass.dialect_utils.sharding.mesh import Axes, count_shards
from hlopass.dialect_utils.tensor.sizes import ceil_div


@dataclass(frozen=True, slots=True)
class TileRange:
    """Shard `i` along `axes` has `size` cells from `step * i + low` on. Those outside the tensor hold anything."""

    axes: Axes
    step: int
    low: int
    size: int
    period: int = 0
    """If it is not 0, it is the tensor's length, and a cell outside holds the one that lies so far away."""

    @staticmethod
    def even(axes: Axes, length: int) -> TileRange:
        """XLA's own shares. With no axes, that is the whole dimension."""
        step = ceil_div(length, count_shards(axes))
        return TileRange(axes, step, 0, step)

    @property
    def shards(self) -> int:
        return count_shards(self.axes)

    def cells(self, shard: int) -> range:
        return range(start := self.step * shard + self.low, start + self.size)

    def owned(self, shard: int) -> range:
        """Its cells, without those that the next shard has too."""
        return self.cells(shard)[: None if shard == self.shards - 1 else self.step]

    def around(self, cells: range) -> TileRange:
        """Returns the narrowest part of this span that still has `cells` on each shard that has them now.

        With shards of 8, the cells 10 and 11 lie on shard 1, at its places 2 and 3. So each shard keeps those places.
        """
        if self.period:
            return self
        starts = (self.cells(shard).start for shard in self.holders(cells))
        places = hull([overlap(range(cells.start - start, cells.stop - start), range(self.size)) for start in starts])
        return replace(self, low=self.low + places.start, size=max(len(places), 1))

    def holders(self, cells: range) -> range:
        first = ceil_div(cells.start - self.low - self.size + 1, self.step)
        return range(max(first, 0), min(ceil_div(cells.stop - self.low, self.step), self.shards))


@dataclass(frozen=True, slots=True)
class DimSharding:
    """Where a dimension's cells lie without moving: shard `i` has those from about `step * i + low` on."""

    axes: Axes
    step: int
    low: int = 0

    @staticmethod
    def even(axes: Axes, length: int) -> DimSharding | None:
        return DimSharding(axes, ceil_div(length, count_shards(axes))) if axes else None

    @property
    def length(self) -> int:
        return self.step * count_shards(self.axes)

    def fitted(self, length: int) -> DimSharding:
        """Moved as little as it takes for its shards to lie over a dimension of this length."""
        slack = length - self.length
        return replace(self, low=_clamp(self.low, min(slack, 0), max(slack, 0)))

    def cover(self, cells: range) -> TileRange:
        """The narrowest span with this step that has all of `cells`, as near to this cut as may be."""
        last = self.length - self.step
        size = max(self.step, len(cells) - last)
        low = _clamp(self.low, cells.stop - last - size, cells.start)
        shard = _clamp((cells[len(cells) // 2] - low) // self.step, 0, count_shards(self.axes) - 1)
        start = self.step * shard + low
        if 2 * len(cells) <= self.step or (start <= cells.start and cells.stop <= start + self.step):
            return TileRange(self.axes, self.step, cells.start - self.step * shard, len(cells))
        return TileRange(self.axes, self.step, low, size)


class IndexMap(NamedTuple):
    """Index `i` of an op's loop touches a tensor from `(times * i + first) / over` to `(times * i + last) / over`."""

    times: int = 1
    first: int = 0
    last: int = 0
    over: int = 1

    @staticmethod
    def blocks(size: int) -> IndexMap:
        return IndexMap(size, 0, size - 1)

    @property
    def period(self) -> int:
        """The loop's step must be a multiple of this, for all shards to run one program."""
        return self.over // math.gcd(self.times, self.over)

    def cells(self, indices: range) -> range:
        start = ceil_div(indices.start * self.times + self.first, self.over)
        return range(start, (indices[-1] * self.times + self.last) // self.over + 1)

    def indices(self, cells: range) -> range:
        """Those that touch any of `cells`."""
        start = ceil_div(cells.start * self.over - self.last, self.times)
        return range(start, ((cells.stop - 1) * self.over - self.first) // self.times + 1)

    def span(self, loop: TileRange) -> TileRange:
        cells = self.cells(loop.cells(0))
        return TileRange(loop.axes, loop.step * self.times // self.over, cells.start, max(len(cells), 1), loop.period)

    def cut(self, loop: DimSharding) -> DimSharding:
        return DimSharding(
            loop.axes, loop.step * self.times // self.over, (loop.low * self.times + self._middle) // self.over
        )

    def loop(self, cut: DimSharding) -> DimSharding:
        """The cut of the loop that reads a tensor where it lies."""
        low = (cut.low * self.over - self._middle + (self.times - 1) // 2) // self.times
        return DimSharding(cut.axes, ceil_div(cut.step * self.over, self.times), low)

    @property
    def _middle(self) -> int:
        return (self.first + self.last - self.times + 1) // 2


class RequiredRange(NamedTuple):
    """What a reader asks of one dimension: a span, of which only the `live` cells must be right."""

    span: TileRange
    live: range
    is_once: bool = False
    """Whether a cell counts only on the shard that owns it."""
    is_filled: bool = False
    """Whether each cell that does not count must hold the reader's fill."""

    @staticmethod
    def all(span: TileRange, length: int) -> RequiredRange:
        return RequiredRange(span, range(length))

    @staticmethod
    def whole(length: int) -> RequiredRange:
        return RequiredRange(TileRange((), length, 0, length), range(length))

    def counted(self, shard: int) -> range:
        if self.span.period:
            return self.span.cells(shard)
        return overlap(self.live, self.span.owned(shard) if self.is_once else self.span.cells(shard))


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def hull(ranges: list[range]) -> range:
    found = list(filter(None, ranges))
    return range(min(each.start for each in found), max(each.stop for each in found)) if found else range(0)


def _clamp(number: int, least: int, most: int) -> int:
    return max(least, min(number, most))
