"""One tile of a sliding window, such as a convolution's or a pool's.

A window has two iteration dimensions, its outputs and its taps, and either may be tiled. Usually it is the outputs. The
taps are tiled when the convolution's kernel is long and its result short, as in the gradient of a kernel. Each tile
then computes a partial sum for all outputs, and the caller adds the tiles up.

A tile's *footprint* is the range of inputs that it reads. A position of a tile is *live* if it holds a tap that this
tile must add, and *dead* if not, as past the end of the kernel. `ranges.py` has the types for both.

The sharding rules and the pass `conv-partition-parallel-dims` both build their tiles with these functions.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.current_tile import CurrentTile
from hlopass.dialect_utils.tiling.ranges import IndexMap, RequiredRange, TileRange


def input_footprint(window: Window, of_taps: bool = False) -> IndexMap:
    """Return the map from an output to the inputs that it reads or, with `of_taps`, from a tap to those that it meets.

    With 3 taps, a stride of 2 and a padding of 1, output `i` reads the inputs `2 * i - 1`, `2 * i` and `2 * i + 1`.
    """
    # `extent` is the distance, in the dilated input, from the first position that one output or tap meets to the last.
    if of_taps:
        stride = window.kernel_dilation
        extent = (window.output - 1) * window.stride
    else:
        stride = window.stride
        extent = window.span - 1
    return IndexMap(stride=stride, first=-window.low, last=extent - window.low, divisor=window.input_dilation)


def local_window(window: Window, tiles: TileRange, of_taps: bool = False) -> Window:
    """Return the window that computes one tile from just the inputs in that tile's footprint.

    `tiles` splits the outputs or, with `of_taps`, the taps. For 3 taps with a padding of 1, a tile of 8 outputs has a
    window on 10 inputs with no padding: what was padding is now part of the input tile.
    """
    footprint = input_footprint(window, of_taps=of_taps)
    inputs = footprint.tensor_tiles(tiles)
    # In a dilated input, a tile's first tap may fall on a hole. The holes before its first input become padding.
    # Both positions below count in the dilated input.
    first_input = inputs.low * footprint.divisor
    first_read = tiles.low * footprint.stride + footprint.first
    local = replace(window, size=inputs.size, low=first_input - first_read)
    if of_taps:
        return replace(local, taps=tiles.size).with_output(window.output)
    return local.with_output(tiles.size)


class TiledTaps(NamedTuple):
    """A spatial dimension of a convolution along which each tile has some taps, and the inputs that they meet."""

    window: Window
    """The window of the whole convolution."""
    taps: RequiredRange
    """The tiles of the taps, and which of their positions are live."""
    input_axis: int
    """The number of this dimension in the input."""
    kernel_axis: int
    """The number of this dimension in the convolution's kernel."""


def tap_segments(taps: RequiredRange) -> dict[TileRange, list[int]]:
    """Split a tile's taps into segments, and map each segment to the tiles in which it is live.

    In any one tile, a segment is all live or all dead. One that is dead in every tile is left out. With 30 taps in 4
    tiles of 8, the positions `0:6` are live in all tiles, and `6:8` only in the first three.
    """
    live = [taps.live_positions(tile) for tile in range(taps.tiles.count)]
    edges = sorted({edge for positions in live if positions for edge in (positions.start, positions.stop)})
    segments = {}
    for start, stop in itertools.pairwise(edges):
        if live_tiles := [tile for tile, positions in enumerate(live) if start in positions]:
            segments[replace(taps.tiles, low=taps.tiles.low + start, size=stop - start)] = live_tiles
    return segments


def convolve_tiled_taps(
    x: Tensor,
    kernel: Tensor,
    tiled: Mapping[int, TiledTaps],
    convolve: Callable[[Tensor, Tensor, dict[int, Window]], Tensor],
    current: CurrentTile,
) -> Tensor:
    """Build the current tile's partial sum over the taps of a convolution.

    `x` and `kernel` are the operands' tiles. `tiled` has the spatial dimensions whose taps are tiled, by index, and may
    be empty. `convolve(x, kernel, windows)` builds one convolution, given the local window of each such dimension.

    If the tiles do not divide the taps, some positions of a tile hold no tap. A zero there would not do: it would meet
    real inputs, and 0 * NaN is NaN. So each segment of taps is a convolution of its own, and a tile in which that
    segment is dead discards the result.
    """
    terms = []
    for segments in itertools.product(*(tap_segments(dimension.taps).items() for dimension in tiled.values())):
        # Slice this segment's taps, and the inputs that they meet, out of the two tiles.
        input_slices = {}
        kernel_slices = {}
        windows = {}
        for (index, dimension), (segment, _) in zip(tiled.items(), segments, strict=True):
            footprint = input_footprint(dimension.window, of_taps=True)
            inputs = footprint.tensor_tiles(segment)
            first_input = inputs.low - footprint.tensor_tiles(dimension.taps.tiles).low
            first_tap = segment.low - dimension.taps.tiles.low
            input_slices[dimension.input_axis] = range(first_input, first_input + inputs.size)
            kernel_slices[dimension.kernel_axis] = range(first_tap, first_tap + segment.size)
            windows[index] = local_window(dimension.window, segment, of_taps=True)
        # A segment that meets only the holes of a dilation may start past the tile's last input. The tile is then
        # padded at its end, just so that the slice is in bounds.
        padding = {dim: (0, max(kept.stop - x.shape[dim], 0), 0) for dim, kept in input_slices.items()}
        term = convolve(x.pad(padding).slice(input_slices), kernel.slice(kernel_slices), windows)
        for segment, live_tiles in segments:
            if len(live_tiles) < segment.count:
                term = current.choose(segment.axes, live_tiles, term, Tensor.full(term.shape, 0, term.element_type))
        terms.append(term)
    return functools.reduce(operator.add, terms)
