"""Giving all readers of a tensor the cells that they want, with one exchange between them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jax.extend.mlir import ir

from hlopass.dialect_utils.halo.routes import (
    OWN,
    HaloRoute,
    Segment,
    SourceSlice,
    Strip,
    route_for,
    segments_of,
    strips_for,
    terms_of,
)
from hlopass.dialect_utils.halo.shards import CurrentShard, dynamic_slice, take
from hlopass.dialect_utils.indexing.axis import AxisMap
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import RequiredRange, TileRange


class _ExchangeBuffer(NamedTuple):
    """A shard's own cells and the strips that it has received, side by side along one axis."""

    strips: tuple[Strip, ...] = ()
    starts: Mapping[int, int] = {OWN: 0}


@dataclass(frozen=True)
class HaloConsumer:
    key: Hashable
    location: ir.Location
    routes: Mapping[int, HaloRoute]
    """For each axis that it is yet to be given."""
    pools: Mapping[int, _ExchangeBuffer] = field(default_factory=dict)

    def needs(self, axis: int) -> bool:
        """Whether it waits for cells of other shards along `axis`."""
        return axis in self.routes and axis not in self.pools and self.routes[axis].is_remote


def serve(x: Tensor, readers: Sequence[HaloConsumer], shards: CurrentShard) -> dict[Hashable, Tensor]:
    """One axis is exchanged after the other, so corners come along, but only if some reader needs two axes."""
    served, waiting = {}, []
    for reader in readers:
        if any(map(reader.needs, reader.routes)):
            waiting.append(reader)
        else:
            with reader.location:
                served[reader.key] = _finish(x, reader, shards)
    if not waiting:
        return served
    # Along an axis on which the readers agree, they are served at once. What shrinks goes first, so that less is sent.
    first = waiting[0]
    agreed = [
        axis
        for axis, route in first.routes.items()
        if (route.is_remote or route.shrinks) and all(r.routes[axis] is route and axis not in r.pools for r in waiting)
    ]
    if agreed:
        axis = min(agreed, key=first.needs)
        with first.location:
            strips, received = _receive(x, axis, [first.routes[axis]], shards)
            x = _assemble({n: (piece, 0) for n, piece in received.items()}, axis, first.routes[axis], strips, shards)
        rest = [replace(r, routes={a: route for a, route in r.routes.items() if a != axis}) for r in waiting]
        return served | serve(x, rest, shards)

    axis = next(filter(first.needs, first.routes))
    users = [reader for reader in waiting if reader.needs(axis)]
    with first.location:
        strips, received = _receive(x, axis, [reader.routes[axis] for reader in users], shards)
        starts = np.cumsum([0, *(piece.shape[axis] for piece in received.values())]).tolist()
        pool, pooled = _ExchangeBuffer(strips, dict(zip(received, starts, strict=False))), list(received.values())
        wide = Tensor.concatenate(pooled, axis)
    if any(reader.needs(other) for reader in users for other in reader.routes if other != axis):
        users = waiting
    served |= serve(wide, [replace(reader, pools={**reader.pools, axis: pool}) for reader in users], shards)
    return served | serve(x, [reader for reader in waiting if reader.key not in served], shards)


def reshard_dimension(x: Tensor, axis: int, held: TileRange, wanted: TileRange, shards: CurrentShard) -> Tensor:
    """For one reader, along one axis. What lies outside the shards is zero."""
    length = held.step * held.shards
    found = route_for(held, False, AxisMap.identity(length), RequiredRange(wanted, range(length), is_filled=True))
    return serve(x, [HaloConsumer(None, ir.Location.current, {axis: found})], shards)[None]


def _finish(x: Tensor, reader: HaloConsumer, shards: CurrentShard) -> Tensor:
    for axis, route in sorted(reader.routes.items(), key=lambda item: item[1].size / x.shape[item[0]]):
        strips, starts = reader.pools.get(axis, _ExchangeBuffer())
        x = _assemble({number: (x, start) for number, start in starts.items()}, axis, route, strips, shards)
    return x


def _receive(
    x: Tensor, axis: int, routes: list[HaloRoute], shards: CurrentShard
) -> tuple[tuple[Strip, ...], dict[int, Tensor]]:
    """The strips, and by their numbers what they bring, with `x` in its place among them."""
    strips, held = tuple(strips_for(tuple(dict.fromkeys(routes)))), routes[0].held
    received = []
    for number, strip in enumerate(strips):
        if set(strip.starts.values()) == {strip.start}:
            sent = x.slice({axis: range(strip.start, strip.start + strip.width)})
        else:
            starts = np.array([strip.starts.get(shard, 0) for shard in range(held.shards)])
            sent = dynamic_slice(x, axis, shards.lookup(held.axes, starts), strip.width)
        received.append((number, shards.devices.permute(sent, held.axes, strip.senders)))
    received.insert(sum(strip.is_before for strip in strips), (OWN, x))
    return strips, dict(received)


# By its number, the tensor that holds a piece, and where it starts there.
_Pieces = Mapping[int, tuple[Tensor, int]]


def _assemble(pieces: _Pieces, axis: int, route: HaloRoute, strips: tuple[Strip, ...], shards: CurrentShard) -> Tensor:
    if (segments := segments_of(route, strips)) is None:
        return _gathered(pieces, axis, route, strips, shards)
    like, segments = pieces[OWN][0], _joined(segments, pieces)

    def added(terms: tuple[SourceSlice, ...], size: int) -> Tensor:
        parts = []
        for piece, offset, step in terms:
            source, start = pieces[piece]
            first = start + min(offset, offset + (size - 1) * step)
            parts.append(source.slice({axis: range(first, first + size)}).reverse([axis] * (step < 0)))
        if parts:
            return functools.reduce(operator.add, parts)
        return Tensor.full([*like.shape[:axis], size, *like.shape[axis + 1 :]], 0, like.element_type)

    def built(segment: Segment) -> Tensor:
        usual, *others = segment.choices or [()]
        x = added(usual, segment.size)
        for terms in others:
            x = shards.choose(route.held.axes, segment.choices[terms], added(terms, segment.size), x)
        return x

    if not (filled := [number for number, segment in enumerate(segments) if any(segment.choices)]):
        return added((), route.size)
    before, after = (sum(s.size for s in part) for part in (segments[: filled[0]], segments[filled[-1] + 1 :]))
    x = Tensor.concatenate(list(map(built, segments[filled[0] : filled[-1] + 1])), axis)
    return x.pad({axis: (before, after, 0)})


def _joined(segments: list[Segment], pieces: _Pieces) -> list[Segment]:
    """With one segment for neighbours that are the same slices on all shards."""

    def places(segment: Segment, skipped: int) -> list[tuple[Tensor, int, int]] | None:
        if len(segment.choices) != 1:
            return None
        terms = (term.later(skipped) for term in next(iter(segment.choices)))
        return [(pieces[piece][0], pieces[piece][1] + offset, step) for piece, offset, step in terms]

    found = segments[:1]
    for segment in segments[1:]:
        if (start := places(segment, 0)) is not None and start == places(found[-1], found[-1].size):
            found[-1] = Segment(found[-1].size + segment.size, found[-1].choices)
        else:
            found.append(segment)
    return found


def _gathered(pieces: _Pieces, axis: int, route: HaloRoute, strips: tuple[Strip, ...], shards: CurrentShard) -> Tensor:
    """By a table of indices for each term of a cell's sum. Index 0 is a zero."""
    sources = list(dict.fromkeys(source for source, _ in pieces.values()))
    origins = dict(zip(sources, np.cumsum([1, *(source.shape[axis] for source in sources)]), strict=False))
    tables: list[np.ndarray] = []
    for shard in range(route.held.shards):
        for at, (piece, offset, step) in terms_of(route, strips, shard):
            if (table := next((t for t in tables if not t[shard, at.start : at.stop].any()), None)) is None:
                tables.append(table := np.zeros((route.held.shards, route.size), np.int32))
            source, start = pieces[piece]
            table[shard, at.start : at.stop] = origins[source] + start + offset + step * np.arange(len(at))
    x = Tensor.concatenate(sources, axis).pad({axis: (1, 0, 0)})

    def taken(table: np.ndarray) -> Tensor:
        return take(x, axis, shards.lookup(route.held.axes, table) if route.held.axes else Tensor.constant(table[0]))

    return functools.reduce(operator.add, map(taken, tables or [np.zeros((route.held.shards, route.size), np.int32)]))
