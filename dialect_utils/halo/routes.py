"""Along one dimension: from which shard each cell that a reader wants comes, and in which permute. It has no IR."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hlopass.dialect_utils.indexing.axis import AffinePiece, AxisMap
from hlopass.dialect_utils.tiling.ranges import RequiredRange, TileRange, overlap

# Past these, a table of indices makes less code than slices and selections do.
_MOST_KINDS, _MOST_SEGMENTS = 8, 40
OWN = -1


class RoutePiece(NamedTuple):
    """The reader's cells `at` add those that a shard holds from `offset` on, forwards or backwards."""

    at: range
    sender: int
    offset: int
    step: int

    @property
    def sent(self) -> range:
        return range(first := min(self.offset, self.offset + (len(self.at) - 1) * self.step), first + len(self.at))


@dataclass(frozen=True, eq=False)
class HaloRoute:
    """Equal routes are one object. A cell that matters and that no run has is zero."""

    held: TileRange
    size: int
    runs: tuple[tuple[RoutePiece, ...], ...]
    """For each shard."""
    matters: tuple[range, ...]

    @functools.cached_property
    def is_remote(self) -> bool:
        return any(run.sender != shard for shard, runs in enumerate(self.runs) for run in runs)

    @property
    def shrinks(self) -> bool:
        return self.size <= self.held.size


_one_route = functools.lru_cache(maxsize=1024)(HaloRoute)


@functools.lru_cache(maxsize=1024)
def route_for(held: TileRange, is_partial: bool, indices: AxisMap, want: RequiredRange) -> HaloRoute:
    """For a reader that sees a tensor through `indices`. A cell of a partial tensor is the sum of all its copies."""

    def sources(shard: int, cells: range) -> Iterator[tuple[int, range]]:
        if is_partial:
            yield from ((sender, overlap(cells, held.cells(sender))) for sender in held.holders(cells))
            return
        yield shard, (kept := overlap(cells, held.cells(shard)))
        for rest in (range(cells.start, kept.start), range(kept.stop, cells.stop)) if kept else (cells,):
            yield from ((sender, overlap(rest, held.owned(sender))) for sender in held.holders(rest))

    def runs(shard: int) -> Iterator[RoutePiece]:
        counted, origin = want.counted(shard), want.span.cells(shard).start
        for part in _parts(indices, counted, want.span.period):
            part = _nearest_copy(part, held, shard)
            ends = part.source, part.source_of(part.stop - 1)
            for sender, cells in sources(shard, range(min(ends), max(ends) + 1)):
                if cells:
                    first = cells[:: part.step][0]
                    at = part.start + abs(first - part.source) - origin
                    yield RoutePiece(range(at, at + len(cells)), sender, first - held.cells(sender).start, part.step)

    def matters(shard: int) -> range:
        counted, origin = want.counted(shard), want.span.cells(shard).start
        return range(want.span.size) if want.is_filled else range(counted.start - origin, counted.stop - origin)

    shards = range(held.shards)
    return _one_route(held, want.span.size, tuple(tuple(runs(shard)) for shard in shards), tuple(map(matters, shards)))


def _parts(indices: AxisMap, cells: range, period: int) -> Iterator[AffinePiece]:
    shifts = range(cells.start // period * period, cells.stop, period) if period else [0]
    for shift, stretch in itertools.product(shifts, indices.stretches):
        part = replace(stretch, start=stretch.start + shift, stop=stretch.stop + shift).within(cells.start, cells.stop)
        if part.start < part.stop:
            yield part


def _nearest_copy(part: AffinePiece, held: TileRange, shard: int) -> AffinePiece:
    """On a ring, a shard may hold the same cells a whole turn away."""
    if held.period:
        turned = replace(part, source=part.source + round((part.start - part.source) / held.period) * held.period)
        if all(cell in held.cells(shard) for cell in (turned.source, turned.source_of(part.stop - 1))):
            return turned
    return part


@dataclass(eq=False)
class Strip:
    """One permute. Each sender cuts `width` cells out of what it holds."""

    width: int
    start: int
    """For a sender whose cells lie within that."""
    is_before: bool
    distance: int
    senders: dict[int, int] = field(default_factory=dict)
    """By receiver."""
    starts: dict[int, int] = field(default_factory=dict)
    """By sender."""


@functools.lru_cache(maxsize=1024)
def strips_for(routes: tuple[HaloRoute, ...]) -> list[Strip]:
    """All that the routes need of other shards, each cell once, in the order in which it usually lies."""
    held, needed = routes[0].held, defaultdict[tuple[int, int], list[range]](list)
    for each in routes:
        for receiver, run in ((shard, run) for shard, runs in enumerate(each.runs) for run in runs):
            needed[receiver, run.sender] += [run.sent] * (run.sender != receiver)
    # Pairs that lie alike go together, so that most shards run the same code.
    alike: dict[tuple[range, int], dict[int, int]] = defaultdict(dict)
    for (receiver, sender), ranges in needed.items():
        for cells in _united(ranges):
            distance = (sender - receiver + held.shards // 2) % held.shards - held.shards // 2
            alike[cells, distance][receiver] = sender
    strips: list[Strip] = []
    for (cells, distance), senders in sorted(alike.items(), key=lambda item: (-len(item[0][0]), -len(item[1]))):
        free = [
            s for s in strips if s.senders.keys().isdisjoint(senders) and s.starts.keys().isdisjoint(senders.values())
        ]
        fitting = [s for s in free if s.start <= cells.start and cells.stop <= s.start + s.width]
        if not free:
            off_centre = cells.start + cells.stop - held.size
            strips.append(Strip(len(cells), cells.start, off_centre > 0 if off_centre else distance < 0, distance))
        strip = (fitting or free or strips[-1:])[0]
        start = strip.start if fitting else min(cells.start, held.size - strip.width)
        strip.senders |= senders
        strip.starts |= dict.fromkeys(senders.values(), start)
    return sorted(strips, key=lambda strip: (not strip.is_before, strip.distance))


def _united(ranges: list[range]) -> list[range]:
    found: list[range] = []
    for cells in sorted(ranges, key=lambda cells: cells.start):
        if found and cells.start <= found[-1].stop:
            found[-1] = range(found[-1].start, max(found[-1].stop, cells.stop))
        else:
            found.append(cells)
    return found


class SourceSlice(NamedTuple):
    """The cells of a strip, by its number, or of the shard's `OWN`, from `offset` on."""

    piece: int
    offset: int
    step: int

    def later(self, cells: int) -> SourceSlice:
        return SourceSlice(self.piece, self.offset + cells * self.step, self.step)


class Segment(NamedTuple):
    """Some neighbouring cells of a reader. Each choice is a sum, for some shards. The first is for all others too."""

    size: int
    choices: dict[tuple[SourceSlice, ...], list[int]]


def terms_of(found: HaloRoute, strips: tuple[Strip, ...], shard: int) -> tuple[tuple[range, SourceSlice], ...]:
    def term(run: RoutePiece) -> SourceSlice:
        if run.sender == shard:
            return SourceSlice(OWN, run.offset, run.step)
        return next(
            SourceSlice(number, run.offset - strip.starts[run.sender], run.step)
            for number, strip in enumerate(strips)
            if strip.senders.get(shard) == run.sender
            and 0 <= run.sent.start - strip.starts[run.sender] <= strip.width - len(run.at)
        )

    return tuple((run.at, term(run)) for run in found.runs[shard])


@functools.lru_cache(maxsize=1024)
def segments_of(found: HaloRoute, strips: tuple[Strip, ...]) -> list[Segment] | None:
    """None if the shards are too unlike."""
    kinds = defaultdict[tuple[tuple[tuple[range, SourceSlice], ...], range, frozenset[int]], list[int]](list)
    for shard, matters in enumerate(found.matters):
        # A strip with no sender holds zeros.
        silent = frozenset(number for number, strip in enumerate(strips) if shard not in strip.senders)
        kinds[terms_of(found, strips, shard), matters, silent] += [shard]
    ranges = [cells for terms, matters, _ in kinds for cells in (matters, *(at for at, _ in terms)) if cells]
    edges = sorted({0, found.size, *(edge for cells in ranges for edge in (cells.start, cells.stop))})
    if len(kinds) > _MOST_KINDS or len(edges) > _MOST_SEGMENTS:
        return None
    segments = []
    for start, stop in itertools.pairwise(edges):
        sums = [
            (tuple(sorted(_at(term, start - at.start, stop - start) for at, term in terms if start in at)), *rest)
            for (terms, matters, silent), shards in kinds.items()
            if start in matters
            for rest in [(silent, shards)]
        ]
        choices: dict[tuple[SourceSlice, ...], list[int]] = {}
        for terms, silent, shards in sorted(sums, key=lambda each: (-len(each[0]), -len(each[2]))):
            serving = (choice for choice in choices if tuple(t for t in choice if t.piece not in silent) == terms)
            choices.setdefault(next(serving, terms), []).extend(shards)
        segments.append(Segment(stop - start, choices))
    return segments


def _at(term: SourceSlice, skipped: int, size: int) -> SourceSlice:
    """One cell has no direction."""
    return term.later(skipped)._replace(step=term.step if size > 1 else 1)
