"""Which taps of a window meet the input, for one output or a tile of them. Padding and holes are never visited."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, cast

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import Index, ceiling, choose, least, most


class Taps(NamedTuple):
    """Step `j`, from `start` to `stop`, meets tap `tap + j * tap_step` and input `input + j * input_step`."""

    tap: Index
    input: Index
    start: Index
    stop: Index


class Reach:
    """The outputs of a tile lie `period` apart, so that they meet the same taps, at inputs `row_step` apart."""

    def __init__(self, window: Window) -> None:
        self.window = w = window
        self._common = math.gcd(w.kernel_dilation, w.input_dilation)
        self.tap_step, self.input_step = w.input_dilation // self._common, w.kernel_dilation // self._common
        self.period, self.is_padded = w.input_dilation // math.gcd(w.stride, w.input_dilation), max(w.low, w.high) > 0
        self.row_step = self.period * w.stride // w.input_dilation
        self.phases, self.length = min(self.period, w.output), ceil_div(w.output, self.period)

    def count(self, output: Index, rows: int) -> Index:
        """How many of the `rows` outputs from `output` on exist."""
        if self.window.output % (rows * self.period) == 0:
            return rows
        return least(rows, ceiling(self.window.output - output, self.period))

    def taps(self, output: Index, rows: Index, first: Index, end: Index) -> Taps:
        """The taps from `first` to `end` that some of `rows` outputs, from `output` on, may meet."""
        w = self.window
        position = output * w.stride - w.low
        tap = first
        if self.tap_step > 1:
            tap += (-position // self._common * pow(self.input_step, -1, self.tap_step) - first) % self.tap_step
        count = ceiling(end - tap, self.tap_step)
        if self._common > 1:
            count = least(count, (1 - position % self._common) * w.taps)
        at = (position + tap * w.kernel_dilation) // w.input_dilation
        start = most(0, ceiling(-(at + (rows - 1) * self.row_step), self.input_step)) if w.low > 0 else 0
        return Taps(tap, at, start, least(count, (w.size - 1 - at) // self.input_step + 1) if w.high > 0 else count)

    def rows(self, at: Index, rows: Index) -> tuple[Index, Index]:
        """The range of the tile's rows that read the input, if the first row is at input `at`."""
        return most(0, ceiling(-at, self.row_step)), least(rows, (self.window.size - 1 - at) // self.row_step + 1)

    def run(self, taps: Taps, step: Index, rows: Index) -> tuple[Index, Index, Index]:
        """The range of rows that read the input at this step, and the next step at which that may change."""
        at = taps.input + step * self.input_step
        first, end = self.rows(at, rows)
        leaves = (self.window.size - 1 - at - (end - 1) * self.row_step) // self.input_step + 1
        enters = choose(first > 0, ceiling(-(at + (first - 1) * self.row_step), self.input_step), leaves)
        return first, end, least(taps.stop, step + least(enters, leaves))


@functools.lru_cache(maxsize=4096)
def row_ranges(window: Window, rows: int) -> frozenset[tuple[int, int]]:
    """Every range of rows that `Reach.run` gives for tiles of this size, but for the empty ones."""
    reach, found = Reach(window), set()
    for phase in range(reach.phases):
        outputs = range(phase, window.output, rows * reach.period)
        # Between two tiles that read no padding, no tile does.
        for side in (outputs, reversed(outputs)):
            for output in side:
                count = reach.count(output, rows)
                taps = reach.taps(output, count, 0, window.taps)
                step, runs = taps.start, []
                while step < taps.stop:
                    *run, step = reach.run(taps, step, count)
                    runs.append(tuple(run))
                found.update(runs)
                position = output * window.stride - window.low
                last = position + (rows - 1) * reach.period * window.stride + window.span - 1
                if count == rows and position >= 0 and last <= (window.size - 1) * window.input_dilation:
                    break
    return frozenset((first, end) for first, end in found if first < end)  # type: ignore[misc,operator]


class Patterns(NamedTuple):
    """The pairs of (step, row) that read the input, for each kind of tile.

    Between the `first` tiles and the `last` ones, all tiles of a phase are alike.
    """

    pairs: dict[int, tuple[tuple[int, int], ...]]
    first: int
    last: int
    tiles: int
    phases: int

    def kind(self, tile: Index, phase: Index) -> Index:
        if self.first + self.last < self.tiles:
            tile = least(tile, self.first) + most(0, tile - (self.tiles - self.last - 1))
        return tile * self.phases + phase


@functools.lru_cache(maxsize=4096)
def patterns(window: Window, rows: int) -> Patterns:
    reach = Reach(window)
    tiles, apart = ceil_div(reach.length, rows), rows * reach.period * window.stride
    # The last tile may also be short.
    first, last = ceil_div(max(window.low, 0), apart), ceil_div(max(window.high, 0), apart) + 1
    found = Patterns({}, first, last, tiles, reach.phases)
    for tile in {*range(min(first + 1, tiles)), *range(max(tiles - last, 0), tiles)}:
        for phase in range(reach.phases):
            output = tile * rows * reach.period + phase
            count = reach.count(output, rows)
            taps = reach.taps(output, count, 0, window.taps)
            ranges = {j: reach.rows(taps.input + j * reach.input_step, count) for j in _range(taps.start, taps.stop)}
            pairs = tuple((step, row) for step, bounds in ranges.items() for row in _range(*bounds))
            found.pairs[cast(int, found.kind(tile, phase))] = pairs
    return found


def _range(start: Index, stop: Index) -> range:
    return range(cast(int, start), cast(int, stop))


@functools.lru_cache(maxsize=4096)
def meetings(window: Window) -> float:
    """How many pairs of an output and a tap read the input. For a long output it is estimated from a sample."""
    reach, output = Reach(window), window.output
    sample = range(output) if output <= 256 else [(index * output // 256 + index) % output for index in range(256)]
    spans = (reach.taps(position, 1, 0, window.taps) for position in sample)
    return sum(len(_range(taps.start, taps.stop)) for taps in spans) * output / len(sample)


def flops_of(conv: Convolution) -> int:
    """Of the taps that meet the input."""
    return round(2 * conv.batch * conv.groups * conv.inputs * conv.outputs * math.prod(map(meetings, conv.windows)))
