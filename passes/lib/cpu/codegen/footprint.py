"""Work out which taps of a window read the input, so that kernels never visit padding or the holes of a dilation.

Everything here is about one spatial dimension. The convolution and pooling kernels use it to bound their loops, and
the cost models to count their work. The formulas take an `Index`, so they give a number for a known position, and emit
code for one that is known only at run time.

A *tile* is a few outputs that are computed together, and each of them is a *row* of the tile. With an input dilation,
neighbouring outputs use different taps, and the pattern repeats every `period` outputs. The outputs that are equal
modulo the period form a *phase*. The rows of a tile are all of one phase, so that they use the same taps.

For example, take 3 taps on the input `a b c`, dilated by 2 and padded by 1 on each side: `. a . b . c .`

    output 0 sees  . a .    tap 1 reads input 0
    output 1 sees  a . b    taps 0 and 2 read inputs 0 and 1
    output 2 sees  . b .    tap 1 reads input 1

The period is 2. Within one output the useful taps are 2 apart (`tap_step`), and their inputs 1 apart (`input_step`).
Outputs 0 and 2 are neighbouring rows of a tile, and their inputs are 1 apart (`row_step`).
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, cast

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import Index, index_ceil_div, index_max, index_min, index_select

# `count_input_reads` looks at no more outputs than this.
_MAX_SAMPLES = 256


class TapRange(NamedTuple):
    """The taps that a tile must visit, as a loop over *steps*.

    Step `j`, for `start <= j < stop`, uses tap `tap + j * tap_step`. The tile's first row then reads the input at
    `input + j * input_step`.
    """

    tap: Index
    input: Index
    start: Index
    stop: Index


class RowRun(NamedTuple):
    """Consecutive steps during which the same rows of a tile read the input, while the others read padding."""

    first_row: Index
    end_row: Index
    end_step: Index
    """The step after the run, at which the rows may change."""


class WindowFootprint:
    """The inputs and taps that the outputs of one window use. The module's docstring has an example."""

    def __init__(self, window: Window) -> None:
        self.window = window
        self._dilation_gcd = math.gcd(window.kernel_dilation, window.input_dilation)
        self.tap_step = window.input_dilation // self._dilation_gcd
        """The distance between two taps of one output that both miss the holes."""
        self.input_step = window.kernel_dilation // self._dilation_gcd
        """The distance between the inputs that two such taps read."""
        self.period = window.input_dilation // math.gcd(window.stride, window.input_dilation)
        """The distance between two outputs that use the same taps. It is 1 without an input dilation."""
        self.row_step = self.period * window.stride // window.input_dilation
        """The distance between the inputs that two such outputs read with the same tap."""
        self.phases = min(self.period, window.output)
        self.phase_length = ceil_div(window.output, self.period)
        """The number of outputs in the longest phase."""
        self.is_padded = max(window.low, window.high) > 0

    def existing_rows(self, output: Index, rows: int) -> Index:
        """Return how many rows exist in a tile of `rows` rows that starts at `output`. A last tile may be short."""
        if self.window.output % (rows * self.period) == 0:
            return rows
        return index_min(rows, index_ceil_div(self.window.output - output, self.period))

    def taps(self, output: Index, rows: Index, first_tap: Index, end_tap: Index) -> TapRange:
        """Return the taps in `range(first_tap, end_tap)` that a tile of `rows` rows, starting at `output`, must visit.

        With 3 taps and a padding of 1, output 0 alone has `TapRange(tap=0, input=-1, start=1, stop=3)`. A tile of
        outputs 0 and 1 starts at step 0, because its second row reads the input there.
        """
        window = self.window
        # This is where tap 0 falls in the dilated input.
        position = output * window.stride - window.low

        # Find the first tap that misses the holes, by solving
        # position + tap * kernel_dilation = 0 (mod input_dilation).
        # Divided by the gcd, that is position / gcd + tap * input_step = 0 (mod tap_step), where `input_step` has a
        # modular inverse.
        tap = first_tap
        if self.tap_step > 1:
            solution = -position // self._dilation_gcd * pow(self.input_step, -1, self.tap_step)
            tap += (solution - first_tap) % self.tap_step
        steps = index_ceil_div(end_tap - tap, self.tap_step)
        if self._dilation_gcd > 1:
            # There is no solution unless the gcd divides the position. This bound is then zero or less.
            steps = index_min(steps, (1 - position % self._dilation_gcd) * window.taps)
        first_input = (position + tap * window.kernel_dilation) // window.input_dilation

        # Skip the steps before the last row leaves the low padding, and after the first row enters the high padding.
        start: Index = 0
        if window.low > 0:
            start = index_max(0, index_ceil_div(-(first_input + (rows - 1) * self.row_step), self.input_step))
        if window.high > 0:
            steps = index_min(steps, (window.size - 1 - first_input) // self.input_step + 1)
        return TapRange(tap, first_input, start, steps)

    def rows_in_bounds(self, first_input: Index, rows: Index) -> tuple[Index, Index]:
        """Return the range of a tile's rows that read the input, if its first row reads index `first_input`.

        With 4 inputs and a `row_step` of 1, six rows from input -1 on give `(1, 5)`.
        """
        first = index_max(0, index_ceil_div(-first_input, self.row_step))
        end = index_min(rows, (self.window.size - 1 - first_input) // self.row_step + 1)
        return first, end

    def run_from(self, taps: TapRange, step: Index, rows: Index) -> RowRun:
        """Return the run that starts at `step`, for a tile of `rows` rows that visits `taps`."""
        first_input = taps.input + step * self.input_step
        first, end = self.rows_in_bounds(first_input, rows)
        # The run ends when its last row passes the end of the input, or when the row before its first enters the input.
        # These count the steps until each happens. If no row is before the first, only the exit can end the run.
        until_exit = (self.window.size - 1 - first_input - (end - 1) * self.row_step) // self.input_step + 1
        has_row_before = first > 0
        until_entry = index_ceil_div(-(first_input + (first - 1) * self.row_step), self.input_step)
        until_entry = index_select(has_row_before, until_entry, until_exit)
        return RowRun(first, end, index_min(taps.stop, step + index_min(until_entry, until_exit)))


@functools.lru_cache(maxsize=4096)
def row_ranges(window: Window, rows: int) -> frozenset[tuple[int, int]]:
    """Return every non-empty range of rows that occurs in a `RowRun`, if the outputs are split into tiles of `rows`.

    With 8 outputs, 3 taps and a padding of 1, tiles of 4 rows have `{(1, 4), (0, 4), (0, 3)}`.
    """
    footprint = WindowFootprint(window)
    ranges = set()
    for phase in range(footprint.phases):
        tile_starts = range(phase, window.output, rows * footprint.period)
        # Walk inwards from each end. Between two full tiles that read no padding, no tile does.
        for from_one_end in (tile_starts, reversed(tile_starts)):
            for output in from_one_end:
                count = footprint.existing_rows(output, rows)
                taps = footprint.taps(output, count, 0, window.taps)
                step = taps.start
                while step < taps.stop:
                    first, end, step = footprint.run_from(taps, step, count)
                    if first < end:
                        ranges.add((cast(int, first), cast(int, end)))
                # These are the first and the last position of the dilated input that a full tile's windows cover.
                position = output * window.stride - window.low
                last_position = position + (rows - 1) * footprint.period * window.stride + window.span - 1
                if count == rows and position >= 0 and last_position <= (window.size - 1) * window.input_dilation:
                    break
    return frozenset(ranges)


class TilePatterns(NamedTuple):
    """The (step, row) pairs that read the input, for each *kind* of tile. Kernels with unrolled taps switch on this.

    Each tile near an end of the dimension is a kind of its own. All tiles of one phase between those are of one kind.
    """

    pairs: dict[int, tuple[tuple[int, int], ...]]
    """The pairs of each `kind`."""
    leading: int
    """How many tiles at the start may read padding."""
    trailing: int
    """How many tiles at the end may read padding, or be short."""
    tiles: int
    """The number of tiles in the longest phase."""
    phases: int

    def kind(self, tile: Index, phase: Index) -> Index:
        """Return the key in `pairs` of the tile that has the index `tile` within its phase.

        With one phase of 6 tiles, of which 1 is leading and 2 are trailing, the kinds are 0, 1, 1, 1, 2, 3.
        """
        if self.leading + self.trailing < self.tiles:
            # All interior tiles get the number of the first one, and the trailing tiles count on from there.
            last_interior = self.tiles - self.trailing - 1
            tile = index_min(tile, self.leading) + index_max(0, tile - last_interior)
        return tile * self.phases + phase


@functools.lru_cache(maxsize=4096)
def tile_patterns(window: Window, rows: int) -> TilePatterns:
    """Return the patterns that occur if the outputs are split into tiles of `rows`."""
    footprint = WindowFootprint(window)
    tiles = ceil_div(footprint.phase_length, rows)
    tile_distance = rows * footprint.period * window.stride
    leading = ceil_div(max(window.low, 0), tile_distance)
    # One more, because the last tile may be short.
    trailing = ceil_div(max(window.high, 0), tile_distance) + 1
    patterns = TilePatterns({}, leading, trailing, tiles, footprint.phases)
    # Visit the tiles at both ends, and one interior tile, which stands for the rest.
    for tile in {*range(min(leading + 1, tiles)), *range(max(tiles - trailing, 0), tiles)}:
        for phase in range(footprint.phases):
            output = tile * rows * footprint.period + phase
            count = footprint.existing_rows(output, rows)
            taps = footprint.taps(output, count, 0, window.taps)
            pairs = tuple(
                (step, row)
                for step in _known_range(taps.start, taps.stop)
                for row in _known_range(*footprint.rows_in_bounds(taps.input + step * footprint.input_step, count))
            )
            patterns.pairs[cast(int, patterns.kind(tile, phase))] = pairs
    return patterns


def _known_range(start: Index, stop: Index) -> range:
    """Return the range between two indices that were computed from Python integers alone."""
    return range(cast(int, start), cast(int, stop))


@functools.lru_cache(maxsize=4096)
def count_input_reads(window: Window) -> float:
    """Count the (output, tap) pairs that read the input, and not padding or a hole.

    With 8 outputs, 3 taps and a padding of 1, there are 22. For many outputs, the count is estimated from a sample.
    """
    footprint = WindowFootprint(window)
    outputs = window.output
    if outputs <= _MAX_SAMPLES:
        sample = list(range(outputs))
    else:
        # Adding `index` lengthens the spacing by 1, which spreads the samples over the phases if the even spacing is a
        # multiple of the period. If the longer spacing is such a multiple instead, they may all fall into one phase.
        sample = [(index * outputs // _MAX_SAMPLES + index) % outputs for index in range(_MAX_SAMPLES)]
    tap_ranges = (footprint.taps(output, 1, 0, window.taps) for output in sample)
    return sum(len(_known_range(taps.start, taps.stop)) for taps in tap_ranges) * outputs / len(sample)


def convolution_flops(conv: Convolution) -> int:
    """Return a convolution's flops, counting only the taps that read the input."""
    reads = math.prod(map(count_input_reads, conv.windows))
    return round(2 * conv.batch * conv.groups * conv.inputs * conv.outputs * reads)
