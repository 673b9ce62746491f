"""Building the halo exchange of one tensor, which all its consumers share.

`exchange_halos` takes a device's shard and, for each consumer, the routes that `routes.py` has planned. It builds the
collective permutes, and returns each consumer's tile. For `roll(x, 1)` and `roll(x, -1)` with shards of 8, it builds:

    before = collective_permute(x[7:8])
    after = collective_permute(x[0:1])
    widened = concatenate(before, x, after)
    tiles = widened[0:8], widened[2:10]

`routes.py` defines the terms in full. A *route* says, along one dimension, which shards hold the elements of a
consumer's tile. A *strip* is one collective permute, such as `before`. A *buffer* is what one strip brings, or the
shard itself. A *segment* is a run of the tile's positions, which each shard computes as one sum of slices of buffers.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from jax.extend.mlir import ir

from hlopass.dialect_utils.halo.routes import (
    OWN_SHARD,
    HaloRoute,
    Segment,
    SliceSum,
    Strip,
    locate_sources,
    plan_route,
    plan_segments,
    plan_strips,
)
from hlopass.dialect_utils.halo.shards import CurrentShard
from hlopass.dialect_utils.indexing.axis_map import AxisMap
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.current_tile import dynamic_slice, take
from hlopass.dialect_utils.tiling.ranges import RequiredRange, TileRange


class _WidenedLayout(NamedTuple):
    """The layout of a dimension along which a shard has been concatenated with the strips that it received.

    The default describes a dimension with no strips.
    """

    strips: tuple[Strip, ...] = ()
    starts: Mapping[int, int] = {OWN_SHARD: 0}
    """The position at which each buffer starts, by the index of its strip or `OWN_SHARD`."""


class _BufferPlace(NamedTuple):
    """Where to find a received strip, or the shard's own elements: in `tensor`, from position `start` on."""

    tensor: Tensor
    start: int


# The place of each buffer, by the index of its strip or `OWN_SHARD`.
_BufferPlaces = Mapping[int, _BufferPlace]


@dataclass(frozen=True)
class HaloConsumer:
    """One consumer of a sharded tensor."""

    key: Hashable
    """The key under which `exchange_halos` returns this consumer's tile."""
    location: ir.Location
    """The location of the ops that are built for this consumer."""
    routes: Mapping[int, HaloRoute]
    """The route for each dimension along which the tile has yet to be assembled. Others are taken as they are.

    All consumers in one exchange must have routes for the same dimensions.
    """
    widened: Mapping[int, _WidenedLayout] = field(default_factory=dict)
    """The dimensions along which the strips have already arrived. Only `exchange_halos` sets this."""

    def waiting_dims(self) -> list[int]:
        """Return the dimensions along which this consumer still waits for elements of other shards."""
        return [dim for dim, route in self.routes.items() if dim not in self.widened and route.is_remote]


def exchange_halos(x: Tensor, consumers: Sequence[HaloConsumer], shard: CurrentShard) -> dict[Hashable, Tensor]:
    """Build the tile of each consumer of the shard `x`, and return the tiles by the consumers' keys.

    Each call exchanges along one dimension, and recurses for the rest. A later exchange may send what an earlier one
    brought, which is how corners reach a diagonal neighbour. That is done only if a consumer needs both dimensions.
    """
    tiles = {}
    waiting = []
    for consumer in consumers:
        if consumer.waiting_dims():
            waiting.append(consumer)
        else:
            with consumer.location:
                tiles[consumer.key] = _assemble_tile(x, consumer, shard)
    if not waiting:
        return tiles
    dim = _dim_with_common_route(waiting)
    if dim is not None:
        return tiles | _exchange_common_route(x, dim, waiting, shard)
    return tiles | _exchange_different_routes(x, waiting, shard)


def reshard_dimension(x: Tensor, axis: int, held: TileRange, wanted: TileRange, shard: CurrentShard) -> Tensor:
    """Build the exchange that turns the tiles `held` of `x` into the tiles `wanted`, along the dimension `axis`.

    This is the short form of `exchange_halos`, for one consumer. An element outside the shards becomes zero.
    """
    length = held.step * held.count
    required = RequiredRange(wanted, range(length), needs_fill=True)
    route = plan_route(held, AxisMap.identity(length), required, is_partial=False)
    return exchange_halos(x, [HaloConsumer(None, ir.Location.current, {axis: route})], shard)[None]


def _dim_with_common_route(consumers: Sequence[HaloConsumer]) -> int | None:
    """Return a dimension along which all consumers have the same route and which is worth doing now, or None.

    A route is worth doing now if it communicates, or if it does not enlarge the tile. One that does not communicate
    comes first, so that less is sent afterwards. Equal routes are one object, so they are compared by identity.
    """
    first = consumers[0]
    common = [
        dim
        for dim, route in first.routes.items()
        if (route.is_remote or route.shrinks)
        and all(consumer.routes[dim] is route and dim not in consumer.widened for consumer in consumers)
    ]
    local = [dim for dim in common if not first.routes[dim].is_remote]
    return next(iter(local or common), None)


def _exchange_common_route(
    x: Tensor, dim: int, consumers: Sequence[HaloConsumer], shard: CurrentShard
) -> dict[Hashable, Tensor]:
    """Exchange and assemble `dim` just once, as all consumers have the same route there. Then do the rest."""
    route = consumers[0].routes[dim]
    with consumers[0].location:
        strips, buffers = _permute_strips(x, dim, [route], shard)
        places = {index: _BufferPlace(buffer, 0) for index, buffer in buffers.items()}
        x = _assemble_dim(places, dim, route, strips, shard)
    remaining = [
        replace(consumer, routes={other: each for other, each in consumer.routes.items() if other != dim})
        for consumer in consumers
    ]
    return exchange_halos(x, remaining, shard)


def _exchange_different_routes(
    x: Tensor, consumers: Sequence[HaloConsumer], shard: CurrentShard
) -> dict[Hashable, Tensor]:
    """Widen `x` along one dimension with the strips for all consumers, who later slice it. Then do the rest."""
    first = consumers[0]
    dim = first.waiting_dims()[0]
    users: Sequence[HaloConsumer] = [consumer for consumer in consumers if dim in consumer.waiting_dims()]
    with first.location:
        strips, buffers = _permute_strips(x, dim, [consumer.routes[dim] for consumer in users], shard)
        starts = np.cumsum([0, *(buffer.shape[dim] for buffer in buffers.values())]).tolist()
        layout = _WidenedLayout(strips, dict(zip(buffers, starts, strict=False)))
        widened = Tensor.concatenate(list(buffers.values()), dim)
    # If some consumer needs corners, the next exchange must send slices of the widened tensor. Then all consumers
    # share that exchange. Otherwise, those that do not need this dimension exchange the smaller slices of `x`.
    if any(len(consumer.waiting_dims()) > 1 for consumer in users):
        users = consumers
    users = [replace(consumer, widened={**consumer.widened, dim: layout}) for consumer in users]
    tiles = exchange_halos(widened, users, shard)
    return tiles | exchange_halos(x, [consumer for consumer in consumers if consumer.key not in tiles], shard)


def _assemble_tile(x: Tensor, consumer: HaloConsumer, shard: CurrentShard) -> Tensor:
    """Build the tile of a consumer whose remote elements are all in `x`. The dimension that shrinks most goes first."""
    for dim, route in sorted(consumer.routes.items(), key=lambda item: item[1].size / x.shape[item[0]]):
        layout = consumer.widened.get(dim, _WidenedLayout())
        places = {index: _BufferPlace(x, start) for index, start in layout.starts.items()}
        x = _assemble_dim(places, dim, route, layout.strips, shard)
    return x


def _permute_strips(
    x: Tensor, dim: int, routes: list[HaloRoute], shard: CurrentShard
) -> tuple[tuple[Strip, ...], dict[int, Tensor]]:
    """Build the collective permutes that `routes` need along `dim`.

    Return the strips, and the buffer that each fills, by its index. `x` itself is among the buffers as `OWN_SHARD`,
    between the strips that belong before it and those that belong after it.
    """
    strips = tuple(plan_strips(tuple(dict.fromkeys(routes))))
    held = routes[0].held
    buffers = []
    for index, strip in enumerate(strips):
        is_same_slice_for_all_senders = set(strip.starts.values()) == {strip.start}
        if is_same_slice_for_all_senders:
            sent = x.slice({dim: range(strip.start, strip.start + strip.width)})
        else:
            # A shard that sends nothing runs the slice too, so it needs some valid start.
            starts = np.array([strip.starts.get(sender, 0) for sender in range(held.count)])
            sent = dynamic_slice(x, dim, shard.lookup(held.axes, starts), strip.width)
        buffers.append((index, shard.devices.permute(sent, held.axes, strip.senders)))
    # `plan_strips` lists the strips that belong before the shard first.
    count_before = sum(strip.is_before for strip in strips)
    buffers.insert(count_before, (OWN_SHARD, x))
    return strips, dict(buffers)


def _assemble_dim(
    places: _BufferPlaces, dim: int, route: HaloRoute, strips: tuple[Strip, ...], shard: CurrentShard
) -> Tensor:
    """Build a consumer's tile along `dim` from the buffers, as a concatenation of the route's segments."""
    segments = plan_segments(route, strips)
    if segments is None:
        # The shards differ so much that slices and selects would make too much code.
        return _assemble_by_table(places, dim, route, strips, shard)
    segments = _merge_segments(segments, places)
    own = places[OWN_SHARD].tensor

    def build_sum(terms: SliceSum, size: int) -> Tensor:
        """Build the sum of some slices of `size` positions. The sum of no terms is zeros."""
        parts = []
        for term in terms:
            place = places[term.buffer]
            # A term with a step of -1 is read backwards from its offset, so its slice ends there.
            first = place.start + min(term.offset, term.offset + (size - 1) * term.step)
            part = place.tensor.slice({dim: range(first, first + size)})
            parts.append(part.reverse([dim]) if term.step < 0 else part)
        if parts:
            return functools.reduce(operator.add, parts)
        return Tensor.full([*own.shape[:dim], size, *own.shape[dim + 1 :]], 0, own.element_type)

    def build_segment(segment: Segment) -> Tensor:
        """Build each sum that some shard needs for this segment, and select the current shard's."""
        # A segment that no shard needs has no choices, and becomes zeros.
        usual, *others = segment.choices or [()]
        x = build_sum(usual, segment.size)
        for terms in others:
            x = shard.choose(route.held.axes, segment.choices[terms], build_sum(terms, segment.size), x)
        return x

    # The segments at the two ends that are zero on all shards become a pad. Their choices, if any, have no terms.
    nonzero = [index for index, segment in enumerate(segments) if any(segment.choices)]
    if not nonzero:
        return build_sum((), route.size)
    start = nonzero[0]
    stop = nonzero[-1] + 1
    before = sum(segment.size for segment in segments[:start])
    after = sum(segment.size for segment in segments[stop:])
    x = Tensor.concatenate([build_segment(segment) for segment in segments[start:stop]], dim)
    return x.pad({dim: (before, after, 0)})


def _merge_segments(segments: list[Segment], places: _BufferPlaces) -> list[Segment]:
    """Merge each segment into the one before it if, on all shards, it just continues the same slices.

    In a widened tensor, a strip and the shard's own elements are adjacent, so one slice can cover both.
    """

    def read_positions(segment: Segment, skipped: int) -> list[tuple[Tensor, int, int]] | None:
        """Return each term's tensor, position and step after `skipped` positions, or None if the shards differ."""
        if len(segment.choices) != 1:
            return None
        (terms,) = segment.choices
        advanced = (term.advanced(skipped) for term in terms)
        return [(places[term.buffer].tensor, places[term.buffer].start + term.offset, term.step) for term in advanced]

    merged = segments[:1]
    for segment in segments[1:]:
        previous = merged[-1]
        start = read_positions(segment, 0)
        if start is not None and start == read_positions(previous, previous.size):
            merged[-1] = Segment(previous.size + segment.size, previous.choices)
        else:
            merged.append(segment)
    return merged


def _assemble_by_table(
    places: _BufferPlaces, dim: int, route: HaloRoute, strips: tuple[Strip, ...], shard: CurrentShard
) -> Tensor:
    """Build a consumer's tile along `dim` with gathers, for a route that differs too much between the shards.

    All buffers are concatenated after one zero. A constant table gives, for each shard and position, the index to read
    from that, so an entry of 0 reads zero. If a position is a sum, each of its terms is in a table of its own.
    """
    tensors = list(dict.fromkeys(place.tensor for place in places.values()))
    tensor_starts = dict(zip(tensors, np.cumsum([1, *(tensor.shape[dim] for tensor in tensors)]), strict=False))
    table_shape = route.held.count, route.size
    tables = [np.zeros(table_shape, np.int32)]
    for receiver in range(route.held.count):
        for positions, source in locate_sources(route, strips, receiver):
            entries = receiver, slice(positions.start, positions.stop)
            # Use the first table that has no term at these positions yet.
            table = next((table for table in tables if not table[entries].any()), None)
            if table is None:
                table = np.zeros(table_shape, np.int32)
                tables.append(table)
            place = places[source.buffer]
            first = tensor_starts[place.tensor] + place.start + source.offset
            table[entries] = first + source.step * np.arange(len(positions))
    x = Tensor.concatenate(tensors, dim).pad({dim: (1, 0, 0)})

    def gather(table: np.ndarray) -> Tensor:
        # If no mesh axis shards this dimension, the table has just one row.
        indices = shard.lookup(route.held.axes, table) if route.held.axes else Tensor.constant(table[0])
        return take(x, dim, indices)

    return functools.reduce(operator.add, map(gather, tables))
