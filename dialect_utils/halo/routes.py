"""Planning a halo exchange along one dimension. This file builds no IR; `exchange.py` builds what it plans.

The plan has three steps. The example is `roll(x, 1)` for 32 elements on 4 shards.

1. `plan_route` finds the shard that supplies each element that one consumer requires: a `HaloRoute`. Each shard takes
   its position 0 from position 7 of the shard before it, and its positions 1 to 7 from its own positions 0 to 6.
2. `plan_strips` packs the remote elements of all consumers into few collective permutes. Each is a `Strip`. Here there
   is one, in which every shard sends its position 7 to the next shard.
3. `plan_segments` says how to put the consumer's tile together, in one program for all shards: as a concatenation of
   `Segment`s. Here these are the strip, and then 7 of the shard's own elements.

An *element* is an index in the whole tensor, and a *position* is an index in one shard's buffer. A *consumer* is an op
that reads the tensor, and its *tile* is the part that it needs on one shard. Shards may overlap, but each element has
one *owner*. `tiling/ranges.py` has the types that describe tiles.

All three steps are cached, because the layers of a network ask for the same exchanges again and again.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hlopass.dialect_utils.indexing.axis_map import AffinePiece, AxisMap
from hlopass.dialect_utils.tiling.ranges import RequiredRange, TileRange, intersect, source_range

# With more kinds of shard than this, or more segment boundaries, a gather through a table of indices makes less code
# than slices and selects do.
_MAX_SHARD_KINDS = 8
_MAX_SEGMENT_EDGES = 40
# Buffers are named by the index of the strip that fills them. This stands for the shard's own buffer.
OWN_SHARD = -1


class RoutePiece(NamedTuple):
    """Consecutive positions of a consumer's tile, and the consecutive positions of one shard that are added to them."""

    positions: range
    """The positions in the consumer's tile."""
    sender: int
    """The shard that holds the elements. It may be the receiving shard itself."""
    offset: int
    """The position in the sender's buffer that goes to `positions[0]`."""
    step: int
    """1 if the sender's buffer is read forwards from `offset`, and -1 if it is read backwards."""

    @property
    def sender_positions(self) -> range:
        """The positions of the sender's buffer that are read, in rising order."""
        first = min(self.offset, self.offset + (len(self.positions) - 1) * self.step)
        return range(first, first + len(self.positions))


@dataclass(frozen=True, eq=False)
class HaloRoute:
    """Where each shard gets the elements of one consumer's tile from, along one dimension.

    A position is the sum of all pieces that cover it, and so zero if none does. Routes are compared by identity, which
    is fast. `plan_route` returns the same object for equal routes.
    """

    held: TileRange
    """The elements that the shards hold before the exchange."""
    size: int
    """The size of the consumer's tile."""
    pieces: tuple[tuple[RoutePiece, ...], ...]
    """The pieces of the tile, for each receiving shard."""
    defined: tuple[range, ...]
    """The positions that must be correct, for each receiving shard. The others may hold anything."""

    @functools.cached_property
    def is_remote(self) -> bool:
        """Whether any shard needs an element of another shard."""
        return any(piece.sender != shard for shard, pieces in enumerate(self.pieces) for piece in pieces)

    @functools.cached_property
    def largest_foreign_tile(self) -> int:
        """The most elements that a shard receives for a tile that has none of its own elements, or 0.

        This tells a halo from a move of whole shards. With shards of 8, it is 0 for `roll(x, 1)` and 8 for `x[::-1]`.
        """
        foreign = (pieces for shard, pieces in enumerate(self.pieces) if all(each.sender != shard for each in pieces))
        return max((sum(len(piece.positions) for piece in pieces) for pieces in foreign), default=0)

    @property
    def shrinks(self) -> bool:
        """Whether the consumer's tile is at most as large as what a shard holds."""
        return self.size <= self.held.size


# This constructor returns the existing object if an equal route was made recently.
_interned_route = functools.lru_cache(maxsize=1024)(HaloRoute)


@functools.lru_cache(maxsize=1024)
def plan_route(held: TileRange, axis_map: AxisMap, required: RequiredRange, *, is_partial: bool) -> HaloRoute:
    """Return the route that gives a consumer the `required` tiles, when the shards hold the elements `held`.

    The consumer sees the tensor through `axis_map`, such as a slice or a roll, and `required` counts in the indices of
    that view. With `is_partial`, the shards hold partial sums: an element's value is the sum of all its copies.
    """

    def pieces_for(shard: int) -> Iterator[RoutePiece]:
        tile_start = required.tiles.elements(shard).start
        for part in _map_parts(axis_map, required.live_in(shard), required.tiles.period):
            part = _prefer_local_copy(part, held, shard)
            for sender, elements in _senders(held, shard, source_range(part), is_partial=is_partial):
                if elements:
                    first_read = elements[0] if part.step > 0 else elements[-1]
                    # Each step away from the part's first source, in either direction, is one step on in the view.
                    position = part.start + abs(first_read - part.source) - tile_start
                    offset = first_read - held.elements(sender).start
                    yield RoutePiece(range(position, position + len(elements)), sender, offset, part.step)

    def defined_on(shard: int) -> range:
        # A position that is defined and that no piece covers is zero, so the exchange can supply a fill of zeros.
        return range(required.tiles.size) if required.needs_fill else required.live_positions(shard)

    shards = range(held.count)
    pieces = tuple(tuple(pieces_for(shard)) for shard in shards)
    return _interned_route(held, required.tiles.size, pieces, tuple(map(defined_on, shards)))


def _senders(held: TileRange, receiver: int, elements: range, *, is_partial: bool) -> Iterator[tuple[int, range]]:
    """Yield each shard that supplies some of `elements` to `receiver`, and which ones. A range may be empty."""
    if is_partial:
        # Every copy is a term of the sum.
        for sender in held.tiles_holding(elements):
            yield sender, intersect(elements, held.elements(sender))
        return
    # The receiver uses its own copy where it has one. Each other element comes from its owner.
    local = intersect(elements, held.elements(receiver))
    yield receiver, local
    missing = [range(elements.start, local.start), range(local.stop, elements.stop)] if local else [elements]
    for remote in missing:
        for sender in held.tiles_holding(remote):
            yield sender, intersect(remote, held.owned(sender))


def _map_parts(axis_map: AxisMap, indices: range, period: int) -> Iterator[AffinePiece]:
    """Yield the parts of `axis_map` that fall within `indices`. With a `period`, the map repeats at that distance."""
    shifts = range(indices.start // period * period, indices.stop, period) if period else [0]
    for shift, piece in itertools.product(shifts, axis_map.pieces):
        shifted = replace(piece, start=piece.start + shift, stop=piece.stop + shift)
        part = shifted.within(indices.start, indices.stop)
        if part.start < part.stop:
            yield part


def _prefer_local_copy(part: AffinePiece, held: TileRange, shard: int) -> AffinePiece:
    """Return `part` with its source shifted by whole periods, if `shard` itself holds the elements there.

    If 32 elements wrap around and shard 0 holds -2 to 9, then it has element 31 already, as its element -1.
    """
    if held.period:
        # Of all copies of the source, try the one that is nearest to where the consumer wants it.
        periods = round((part.start - part.source) / held.period)
        shifted = replace(part, source=part.source + periods * held.period)
        local = held.elements(shard)
        if shifted.source in local and shifted.source_of(part.stop - 1) in local:
            return shifted
    return part


@dataclass(eq=False)
class Strip:
    """One collective permute. Each sender slices `width` positions out of its buffer, and sends them to one shard."""

    width: int
    start: int
    """The usual position at which the slice starts. `starts` has the exact one for each sender."""
    is_before: bool
    """Whether what arrives usually belongs before the receiver's own elements, and not after them."""
    distance: int
    """The usual `sender - receiver`, measured the short way round the ring of shards."""
    senders: dict[int, int] = field(default_factory=dict)
    """The sender of each receiver. A shard that is not a key receives zeros."""
    starts: dict[int, int] = field(default_factory=dict)
    """The position at which each sender's slice starts."""

    def has_room_for(self, senders: dict[int, int]) -> bool:
        """Return whether these pairs of a receiver and a sender can join. A shard sends once and receives once."""
        return self.senders.keys().isdisjoint(senders) and self.starts.keys().isdisjoint(senders.values())

    def contains(self, positions: range) -> bool:
        """Return whether the usual slice has all of `positions`."""
        return self.start <= positions.start and positions.stop <= self.start + self.width


@functools.lru_cache(maxsize=1024)
def plan_strips(routes: tuple[HaloRoute, ...]) -> list[Strip]:
    """Return the permutes that bring all remote elements of `routes`, which are routes of one tensor and dimension.

    An element that several routes need is sent only once. The strips are sorted as their elements usually lie in the
    tensor. So when they are concatenated around the shard's own buffer, most consumers need just one slice of that.
    """

    def widest_first(transfer: tuple[tuple[range, int], dict[int, int]]) -> tuple[int, int]:
        (positions, _), senders = transfer
        return -len(positions), -len(senders)

    held = routes[0].held
    transfers = _group_transfers(routes)
    strips: list[Strip] = []
    # The widest transfers go first and fix the widths of the strips. Narrower ones join a strip that has room.
    for (positions, distance), senders in sorted(transfers.items(), key=widest_first):
        with_room = [strip for strip in strips if strip.has_room_for(senders)]
        containing = [strip for strip in with_room if strip.contains(positions)]
        if containing:
            strip = containing[0]
            start = strip.start
        else:
            if with_room:
                strip = with_room[0]
            else:
                # The upper end of a sender's buffer comes before the receiver's elements, and the lower end after them.
                # Positions that are exactly central come before them if the sender does.
                off_centre = positions.start + positions.stop - held.size
                is_before = off_centre > 0 if off_centre else distance < 0
                strip = Strip(len(positions), positions.start, is_before, distance)
                strips.append(strip)
            # The strip may be wider than these positions, and its slice must still end within the buffer.
            start = min(positions.start, held.size - strip.width)
        strip.senders |= senders
        strip.starts |= dict.fromkeys(senders.values(), start)
    return sorted(strips, key=lambda strip: (not strip.is_before, strip.distance))


def _group_transfers(routes: tuple[HaloRoute, ...]) -> dict[tuple[range, int], dict[int, int]]:
    """Group the transfers between shards that can share a permute, so that most shards run the same code.

    A key has the positions that are sent, and the distance from the receiver to the sender on the ring of shards. Its
    value gives the sender of each receiver. For `roll(x, 1)` on 4 shards of 8, the only key is `(range(7, 8), -1)`.
    """
    needed: dict[tuple[int, int], list[range]] = defaultdict(list)
    for route in routes:
        for receiver, pieces in enumerate(route.pieces):
            for piece in pieces:
                if piece.sender != receiver:
                    needed[receiver, piece.sender].append(piece.sender_positions)
    count = routes[0].held.count
    transfers: dict[tuple[range, int], dict[int, int]] = defaultdict(dict)
    for (receiver, sender), ranges in needed.items():
        # Go the short way round the ring. On 4 shards, the distances are -2, -1, 0 and 1.
        distance = (sender - receiver + count // 2) % count - count // 2
        for positions in _merge_ranges(ranges):
            transfers[positions, distance][receiver] = sender
    return transfers


def _merge_ranges(ranges: list[range]) -> list[range]:
    """Return the union of `ranges`, sorted, with those that overlap or touch merged into one."""
    merged: list[range] = []
    for each in sorted(ranges, key=lambda each: each.start):
        if merged and each.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, each.stop))
        else:
            merged.append(each)
    return merged


class SourceSlice(NamedTuple):
    """A place to read from after the permutes: consecutive positions of a received strip or of the shard itself."""

    buffer: int
    """The index of a strip, or `OWN_SHARD`."""
    offset: int
    """The first position that is read."""
    step: int
    """1 to read forwards from `offset`, and -1 to read backwards."""

    def advanced(self, count: int) -> SourceSlice:
        """Return the slice that is left after `count` positions have been read."""
        return SourceSlice(self.buffer, self.offset + count * self.step, self.step)


# Slices whose sum gives some positions of a consumer's tile. With no slices, those positions are zero.
SliceSum = tuple[SourceSlice, ...]


class Segment(NamedTuple):
    """Consecutive positions of a consumer's tile, which each shard computes in one way."""

    size: int
    choices: dict[SliceSum, list[int]]
    """The ways to compute the segment, each with the shards that need it. The first also serves all other shards."""


class _ShardKind(NamedTuple):
    """All that decides how a shard assembles its tile. Usually the first, the last and the inner shards differ."""

    sources: tuple[tuple[range, SourceSlice], ...]
    defined: range
    zero_strips: frozenset[int]
    """The strips in which this shard has no sender, and so receives zeros."""


def locate_sources(route: HaloRoute, strips: tuple[Strip, ...], shard: int) -> tuple[tuple[range, SourceSlice], ...]:
    """Return, for each piece of the tile of `shard`, its positions and where to read them after the permutes."""

    def locate(piece: RoutePiece) -> SourceSlice:
        if piece.sender == shard:
            return SourceSlice(OWN_SHARD, piece.offset, piece.step)
        for index, strip in enumerate(strips):
            if strip.senders.get(shard) == piece.sender:
                start = strip.starts[piece.sender]
                # One sender may fill several strips, so check that this one's slice has the whole piece.
                if 0 <= piece.sender_positions.start - start <= strip.width - len(piece.positions):
                    return SourceSlice(index, piece.offset - start, piece.step)
        raise AssertionError("the strips were not planned for this route")

    return tuple((piece.positions, locate(piece)) for piece in route.pieces[shard])


@functools.lru_cache(maxsize=1024)
def plan_segments(route: HaloRoute, strips: tuple[Strip, ...]) -> list[Segment] | None:
    """Split the consumer's tile into segments, within which no shard changes its sources.

    Return None if the shards differ so much that slices and selects would make too much code.
    """
    kinds: dict[_ShardKind, list[int]] = defaultdict(list)
    for shard, defined in enumerate(route.defined):
        zero_strips = frozenset(index for index, strip in enumerate(strips) if shard not in strip.senders)
        kinds[_ShardKind(locate_sources(route, strips, shard), defined, zero_strips)].append(shard)
    edges = {0, route.size}
    for kind in kinds:
        for positions in (kind.defined, *(positions for positions, _ in kind.sources)):
            if positions:
                edges.update((positions.start, positions.stop))
    if len(kinds) > _MAX_SHARD_KINDS or len(edges) > _MAX_SEGMENT_EDGES:
        return None
    return [_plan_segment(kinds, start, stop) for start, stop in itertools.pairwise(sorted(edges))]


def _plan_segment(kinds: dict[_ShardKind, list[int]], start: int, stop: int) -> Segment:
    """Return the segment of the positions `range(start, stop)`, with few choices, as each extra one costs a select.

    A shard can use another's sum if the extra terms are zeros for it. In a convolution with zero padding, shard 0 has
    no left neighbour. It can still read the left strip like all others, because it receives zeros there.
    """
    sums: dict[_ShardKind, SliceSum] = {}
    for kind in kinds:
        if start in kind.defined:
            terms = (
                _slice_for_segment(source, start - positions.start, stop - start)
                for positions, source in kind.sources
                if start in positions
            )
            sums[kind] = tuple(sorted(terms))
    choices: dict[SliceSum, list[int]] = {}
    # The longest sums go first, so that shorter ones can reuse them. Among equals, the most common one goes first.
    for kind in sorted(sums, key=lambda kind: (-len(sums[kind]), -len(kinds[kind]))):
        usable = (
            choice
            for choice in choices
            if tuple(term for term in choice if term.buffer not in kind.zero_strips) == sums[kind]
        )
        choices.setdefault(next(usable, sums[kind]), []).extend(kinds[kind])
    return Segment(stop - start, choices)


def _slice_for_segment(source: SourceSlice, skipped: int, size: int) -> SourceSlice:
    """Return the part of `source` for a segment of `size` positions that starts `skipped` positions into it.

    A single position has no direction. It always gets the step 1, so that equal slices compare equal.
    """
    return source.advanced(skipped)._replace(step=source.step if size > 1 else 1)
