"""One shard's part of a window, when its outputs or its taps are cut."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.halo.shards import CurrentShard
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import IndexMap, RequiredRange, TileRange


def input_footprint(window: Window, of_taps: bool = False) -> IndexMap:
    """From an output, or from a tap, to the inputs that it reads."""
    step, extent = (window.stride, window.span - 1)
    if of_taps:
        step, extent = window.kernel_dilation, (window.output - 1) * window.stride
    return IndexMap(step, -window.low, extent - window.low, window.input_dilation)


def local_window(window: Window, loop: TileRange, of_taps: bool = False) -> Window:
    """For the outputs or the taps of `loop`, on the inputs that they reach."""
    cells = (link := input_footprint(window, of_taps)).span(loop)
    local = replace(window, size=cells.size, low=cells.low * link.over - loop.low * link.times - link.first)
    return replace(local, taps=loop.size).with_output(window.output) if of_taps else local.with_output(loop.size)


class TiledTaps(NamedTuple):
    """A dimension of a convolution along which each shard has some of the taps, and the inputs that they reach."""

    window: Window
    taps: RequiredRange
    input_axis: int
    kernel_axis: int


def tap_segments(taps: RequiredRange) -> dict[TileRange, list[int]]:
    """Splits a shard's taps into runs that each count whole or not at all, and gives the shards on which each counts.

    With 30 taps in 4 shards of 8, the places 0 to 5 count on all shards, and the places 6 and 7 on the first three.
    """
    span, shards = taps.span, range(taps.span.shards)
    starts = [span.cells(shard).start for shard in shards]
    counted = [range(taps.counted(s).start - starts[s], taps.counted(s).stop - starts[s]) for s in shards]
    edges = sorted({edge for places in counted if places for edge in (places.start, places.stop)})
    return {
        replace(span, low=span.low + start, size=stop - start): holders
        for start, stop in itertools.pairwise(edges)
        if (holders := [shard for shard in shards if start in counted[shard]])
    }


def convolve_tiled_taps(
    x: Tensor,
    kernel: Tensor,
    cut: Mapping[int, TiledTaps],
    convolve: Callable[[Tensor, Tensor, dict[int, Window]], Tensor],
    shards: CurrentShard,
) -> Tensor:
    """Builds a shard's part of the sum over the taps. `convolve` gets the local window of each dimension of `cut`.

    An uneven shard has places that hold no tap. A zero there would not do: it would meet real inputs, and 0 * NaN is
    NaN. So each segment of taps is a convolution of its own, whose result a shard drops if it does not count there.
    """
    terms = []
    for segments in itertools.product(*(tap_segments(dimension.taps).items() for dimension in cut.values())):
        inputs, taps, windows = {}, {}, {}
        for (index, dimension), (segment, _) in zip(cut.items(), segments, strict=True):
            link, whole = input_footprint(dimension.window, of_taps=True), dimension.taps.span
            reached, first = link.span(segment), link.span(whole).low
            inputs[dimension.input_axis] = range(reached.low - first, reached.low - first + reached.size)
            taps[dimension.kernel_axis] = range(segment.low - whole.low, segment.low - whole.low + segment.size)
            windows[index] = local_window(dimension.window, segment, of_taps=True)
        # A segment that meets only the holes of a dilation may start past the shard's last input.
        beyond = {axis: (0, max(cells.stop - x.shape[axis], 0), 0) for axis, cells in inputs.items()}
        term = convolve(x.pad(beyond).slice(inputs), kernel.slice(taps), windows)
        for segment, holders in segments:
            if len(holders) < segment.shards:
                term = shards.choose(segment.axes, holders, term, Tensor.full(term.shape, 0, term.element_type))
        terms.append(term)
    return functools.reduce(operator.add, terms)
