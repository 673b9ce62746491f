"""The index arithmetic of halos, against the cells themselves. Nothing here builds IR."""

import itertools

import numpy as np
import pytest

from hlopass.dialect_utils.halo.routes import route_for, strips_for
from hlopass.dialect_utils.indexing.axis import AxisMap as Indices
from hlopass.dialect_utils.sharding.mesh import Axis
from hlopass.dialect_utils.tiling.ranges import DimSharding, IndexMap, RequiredRange, TileRange
from hlopass.dialect_utils.tiling.windows import tap_segments


def axes(shards):
    return (Axis("a", 1, shards),)


def drawn_spans(seed, count=200):
    rng = np.random.default_rng(seed)
    for _ in range(count):
        shards, step, low, more = (int(rng.integers(*bounds)) for bounds in ((2, 7), (1, 7), (-3, 3), (0, 4)))
        start = int(rng.integers(step * shards))
        yield TileRange(axes(shards), step, low, step + more), range(start, start + int(rng.integers(1, 9)))


def test_the_holders_of_some_cells_are_the_shards_that_have_one():
    for span, cells in drawn_spans(0):
        assert list(span.holders(cells)) == [s for s in range(span.shards) if set(span.cells(s)) & set(cells)]


def test_each_cell_has_one_owner():
    for span, _ in drawn_spans(1):
        owned = [cell for shard in range(span.shards) for cell in span.owned(shard)]
        assert owned == list(range(span.low, span.cells(span.shards - 1).stop))


def test_the_part_of_a_span_around_some_cells_keeps_them_on_each_shard():
    assert TileRange(axes(4), 8, 0, 8).around(range(10, 12)) == TileRange(axes(4), 8, 2, 2)
    for span, cells in drawn_spans(2):
        for shard in range(span.shards):
            assert set(span.cells(shard)) & set(cells) <= set(span.around(cells).cells(shard)) <= set(span.cells(shard))


def test_a_cut_covers_any_cells():
    for span, cells in drawn_spans(3):
        cover = DimSharding(span.axes, span.step, span.low).cover(cells)
        assert set(cells) <= {cell for shard in range(cover.shards) for cell in cover.cells(shard)}


@pytest.mark.parametrize(("times", "first", "taps"), list(itertools.product([1, 2, 3], [-2, 0, 1], [1, 2, 4])))
def test_a_link_finds_the_cells_of_some_indices_and_the_indices_of_some_cells(times, first, taps):
    link, some = IndexMap(times, first, first + taps - 1), range(3, 8)

    def touched(index):
        return set(range(times * index + first, times * index + first + taps))

    cells = set().union(*map(touched, some))
    assert link.cells(some) == range(min(cells), max(cells) + 1)
    assert list(link.indices(some)) == [index for index in range(-9, 20) if touched(index) & set(some)]


@pytest.mark.parametrize(("length", "shards"), list(itertools.product([3, 9, 16, 30, 43], [2, 4, 8])))
def test_the_segments_of_uneven_taps_count_each_tap_once(length, shards):
    segments = tap_segments(RequiredRange(TileRange.even(axes(shards), length), range(length), is_once=True))
    taps = [tap for segment, holders in segments.items() for shard in holders for tap in segment.cells(shard)]
    assert sorted(taps) == list(range(length)) and len(segments) <= 2


@pytest.mark.parametrize("is_periodic", [False, True])
@pytest.mark.parametrize(
    ("shards", "step", "before", "after"), list(itertools.product([2, 5], [1, 4], [0, 1, 6], [0, 2]))
)
def test_a_route_brings_each_wanted_cell_and_its_strips_carry_all_that_is_remote(
    shards, step, before, after, is_periodic
):
    length = shards * step
    held, wide = (
        TileRange.even(axes(shards), length),
        TileRange(axes(shards), step, -before, before + step + after, length * is_periodic),
    )
    route = route_for(held, False, Indices.identity(length), RequiredRange.all(wide, length))
    strips = strips_for((route,))
    for shard, runs in enumerate(route.runs):
        brought = {at: held.cells(run.sender)[run.offset + run.step * n] for run in runs for n, at in enumerate(run.at)}
        wanted = {at: cell % length for at, cell in enumerate(wide.cells(shard)) if is_periodic or 0 <= cell < length}
        assert brought == wanted
        for run in (run for run in runs if run.sender != shard):
            starts = [
                (strip.starts[run.sender], strip.width) for strip in strips if strip.senders.get(shard) == run.sender
            ]
            assert set(run.sent) <= {cell for start, width in starts for cell in range(start, start + width)}
