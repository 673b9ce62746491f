"""The index arithmetic of tiles and halos, checked against explicit sets of elements. Nothing here builds IR."""

import itertools

import numpy as np
import pytest

from hlopass.dialect_utils.halo.routes import plan_route, plan_strips
from hlopass.dialect_utils.indexing.axis_map import AxisMap
from hlopass.dialect_utils.sharding.mesh import Axis
from hlopass.dialect_utils.tiling.ranges import DimSharding, IndexMap, RequiredRange, TileRange
from hlopass.dialect_utils.tiling.windows import tap_segments


def axes(count):
    """Return one axis that counts `count` tiles."""
    return (Axis("a", 1, count),)


def random_tiles(seed, draws=200):
    """Yield random tiles, which may overlap, each with a random range of elements."""
    rng = np.random.default_rng(seed)
    for _ in range(draws):
        count, step, low, overlap = (int(rng.integers(*bounds)) for bounds in ((2, 7), (1, 7), (-3, 3), (0, 4)))
        start = int(rng.integers(step * count))
        yield TileRange(axes(count), step, low, step + overlap), range(start, start + int(rng.integers(1, 9)))


def test_the_tiles_holding_some_elements_are_those_that_have_one():
    for tiles, elements in random_tiles(0):
        expected = [tile for tile in range(tiles.count) if set(tiles.elements(tile)) & set(elements)]
        assert list(tiles.tiles_holding(elements)) == expected


def test_each_element_has_one_owner():
    for tiles, _ in random_tiles(1):
        owned = [element for tile in range(tiles.count) for element in tiles.owned(tile)]
        assert owned == list(range(tiles.low, tiles.elements(tiles.count - 1).stop))


def test_narrowed_tiles_keep_the_given_elements_in_each_tile():
    assert TileRange(axes(4), 8, 0, 8).narrowed_to(range(10, 12)) == TileRange(axes(4), 8, 2, 2)
    for tiles, elements in random_tiles(2):
        for tile in range(tiles.count):
            before = set(tiles.elements(tile))
            assert before & set(elements) <= set(tiles.narrowed_to(elements).elements(tile)) <= before


def test_a_sharding_covers_any_elements():
    for tiles, elements in random_tiles(3):
        cover = DimSharding(tiles.axes, tiles.step, tiles.low).tiles_covering(elements)
        assert set(elements) <= {element for tile in range(cover.count) for element in cover.elements(tile)}


@pytest.mark.parametrize(
    ("elements", "low", "size"), [(range(32), 0, 8), (range(34), 0, 10), (range(10, 12), 2, 2)], ids=str
)
def test_covering_tiles_are_as_narrow_as_possible(elements, low, size):
    assert DimSharding(axes(4), 8).tiles_covering(elements) == TileRange(axes(4), 8, low, size)


@pytest.mark.parametrize(("stride", "first", "taps"), list(itertools.product([1, 2, 3], [-2, 0, 1], [1, 2, 4])))
def test_an_index_map_relates_iterations_and_elements_in_both_directions(stride, first, taps):
    index_map = IndexMap(stride, first, first + taps - 1)
    some = range(3, 8)

    def touched(iteration):
        return set(range(stride * iteration + first, stride * iteration + first + taps))

    elements = set().union(*map(touched, some))
    assert index_map.elements(some) == range(min(elements), max(elements) + 1)
    assert list(index_map.iterations(some)) == [each for each in range(-9, 20) if touched(each) & set(some)]


@pytest.mark.parametrize(("length", "count"), list(itertools.product([3, 9, 16, 30, 43], [2, 4, 8])))
def test_the_segments_of_uneven_taps_count_each_tap_once(length, count):
    segments = tap_segments(RequiredRange(TileRange.even(axes(count), length), range(length), owner_only=True))
    taps = [tap for segment, live_tiles in segments.items() for tile in live_tiles for tap in segment.elements(tile)]
    assert sorted(taps) == list(range(length)) and len(segments) <= 2


@pytest.mark.parametrize("is_periodic", [False, True])
@pytest.mark.parametrize(
    ("count", "step", "before", "after"), list(itertools.product([2, 5], [1, 4], [0, 1, 6], [0, 2]))
)
def test_a_route_brings_each_required_element_and_its_strips_carry_all_that_is_remote(
    count, step, before, after, is_periodic
):
    length = count * step
    held = TileRange.even(axes(count), length)
    wide = TileRange(axes(count), step, -before, before + step + after, length if is_periodic else 0)
    route = plan_route(held, AxisMap.identity(length), RequiredRange.all_live(wide, length), is_partial=False)
    strips = plan_strips((route,))
    for shard, pieces in enumerate(route.pieces):
        brought = {
            position: held.elements(piece.sender)[piece.offset + piece.step * index]
            for piece in pieces
            for index, position in enumerate(piece.positions)
        }
        required = {
            position: element % length
            for position, element in enumerate(wide.elements(shard))
            if is_periodic or 0 <= element < length
        }
        assert brought == required
        for piece in pieces:
            if piece.sender != shard:
                received = set()
                for strip in strips:
                    if strip.senders.get(shard) == piece.sender:
                        received.update(range(strip.starts[piece.sender], strip.starts[piece.sender] + strip.width))
                assert set(piece.sender_positions) <= received
