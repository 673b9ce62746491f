"""How a depthwise convolution is divided into tasks, lines and tiles. The package's docstring defines those."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.conv.problem.work import innermost
from hlopass.passes.lib.cpu.codegen.footprint import WindowFootprint, tile_patterns
from hlopass.passes.lib.cpu.machine import Machine

# The rows of a tile that are tried. With 16 registers, 8 rows leave room for 7 taps and the input.
_TILE_ROWS = 8, 7
# The most multiply-adds in a kernel's code, and the most entries in its tables.
_MAX_EMITTED_PRODUCTS = 600
_MAX_TABLE_ENTRIES = 1 << 19
# The most taps along the last dimension, which are unrolled, and in the whole window, which is on the stack.
_MAX_LINE_TAPS = 15
_MAX_TAPS = 400
# The bytes of a position in one block. Long runs are the quickest to stream from memory. But a window with many taps
# is bound by its loads, and gains more if its inputs stay in the L1 cache.
_BLOCK_BYTES = 1024
_MANY_TAPS = 16
_BLOCK_BYTES_WITH_MANY_TAPS = 256
# The lines of input that an output line reads should stay in the L2 cache until the next one.
_LINES_BYTES = 256 << 10
_MIN_BLOCK_BYTES = 128
# The staged lines of a block take at most this much of the stack.
_MAX_STAGED_BYTES = 400 << 10
# The float32 elements of a line and of one way of the L1 cache, and the number of its ways that the input may fill.
_LINE_ELEMENTS = 16
_CACHE_WAY_ELEMENTS = 1024
_CACHE_WAYS = 7
_TARGET_TASKS = 16
# A task should have so many multiply-adds, and a band so many lines for each one that it shares with the next.
_MIN_TASK_PRODUCTS = 1 << 20
_MIN_LINES_PER_HALO = 6
# A band has at most this many tiles, whose sums are added up in turn. That keeps a long sum accurate.
_MAX_BAND_TILES = 256

# The (step, row) pairs that a tile multiplies, as `codegen/footprint.py` defines them.
Pairs = tuple[tuple[int, int], ...]


class TileKind(NamedTuple):
    """What the tiles that share one piece of code have in common."""

    rows: int
    pairs: Pairs


class AxisStrides(NamedTuple):
    """The distance between neighbours along one axis, in the layer's input, its weights and its output."""

    x: int
    weights: int
    y: int


@dataclass(frozen=True)
class DepthwiseTiling:
    """A depthwise convolution, with the sizes of its kernel's loops."""

    problem: Problem
    is_gradient: bool
    """Whether it is the gradient of a layer's weights, which JAX states with the roles of the axes exchanged."""
    lanes: int
    tile_rows: int
    block_channels: int
    bands: int
    """The number of bands in each example or, for a gradient, in the whole batch."""
    is_staged: bool = False
    """Whether each line of the input is first copied to the stack, where it stays while output lines read it."""

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        """The layer's windows. In its gradient, the taps and the outputs are exchanged, and so are their steps."""
        windows = self.problem.conv.windows
        return tuple(map(_exchanged, windows)) if self.is_gradient else windows

    @property
    def examples(self) -> int:
        """The layer's batch."""
        return self.problem.conv.inputs if self.is_gradient else self.problem.conv.batch

    @property
    def channels(self) -> int:
        """The layer's number of channels."""
        return self.problem.conv.groups

    @property
    def blocks(self) -> int:
        """The number of blocks of channels."""
        return ceil_div(self.channels, self.block_channels)

    @property
    def example_strides(self) -> AxisStrides:
        """The strides along the batch."""
        x, second, result = self.problem.strides
        return AxisStrides(x["c"], 0, second["c"]) if self.is_gradient else AxisStrides(x["n"], 0, result["n"])

    def strides(self, dimension: int) -> AxisStrides:
        """Return the strides along a spatial dimension. That of the weights counts taps, and not elements."""
        x, second, result = (
            strides[f"{kind}{dimension}"] for strides, kind in zip(self.problem.strides, "iwo", strict=True)
        )
        weights, y = (result, second) if self.is_gradient else (second, result)
        return AxisStrides(x, weights // self.channels, y)

    @property
    def stack_pitch(self) -> int:
        """The distance between two positions or taps of a block on the stack. It is an odd number of cache lines."""
        return (ceil_div(self.block_channels, _LINE_ELEMENTS) | 1) * _LINE_ELEMENTS

    @property
    def slot_counts(self) -> list[int]:
        """For each outer dimension, how many inputs a window spans. So many lines are staged at a time."""
        spans = ((window.taps - 1) * window.kernel_dilation // window.input_dilation + 1 for window in self.windows)
        return [min(span, window.size) for span, window in zip(spans, self.windows, strict=True)][:-1]

    @property
    def staged_elements(self) -> int:
        """The size of all staged lines together."""
        return math.prod(self.slot_counts) * self.windows[-1].size * self.stack_pitch

    @property
    def tile_span(self) -> int:
        """The number of positions of one input line that a full tile reads."""
        footprint = self.footprint
        steps = ceil_div(footprint.window.taps, footprint.tap_step)
        span = (self.tile_rows - 1) * footprint.row_step + (steps - 1) * footprint.input_step + 1
        return min(span, self.tile_rows * steps, footprint.window.size)

    @property
    def collides(self) -> bool:
        """Whether one vector of a tile's inputs overfills the sets of the L1 cache that it falls into.

        With 512 channels, all positions fall into two sets, and the kernel is up to four times as slow.
        """
        sets = _CACHE_WAY_ELEMENTS // math.gcd(self.strides(len(self.windows) - 1).x, _CACHE_WAY_ELEMENTS)
        return self.tile_span * math.prod(self.slot_counts) > _CACHE_WAYS * sets

    @cached_property
    def footprint(self) -> WindowFootprint:
        """The footprint of the last dimension's window."""
        return WindowFootprint(self.windows[-1])

    @property
    def line_count(self) -> int:
        """The number of lines in one example."""
        return math.prod(window.output for window in self.windows[:-1])

    @cached_property
    def tile_outputs(self) -> list[int]:
        """The first output of each tile of a line. With an input dilation, a tile's rows are a period apart."""
        period = self.footprint.period
        outputs = self.windows[-1].output
        starts = range(0, outputs, self.tile_rows * period)
        return [start + phase for start in starts for phase in range(period) if start + phase < outputs]

    def tile_kind(self, output: int) -> TileKind:
        """Return the kind of the tile that starts at `output`."""
        period = self.footprint.period
        patterns = tile_patterns(self.windows[-1], self.tile_rows)
        pairs = patterns.pairs[cast(int, patterns.kind(output // (self.tile_rows * period), output % period))]
        return TileKind(cast(int, self.footprint.existing_rows(output, self.tile_rows)), pairs)

    @cached_property
    def kinds(self) -> list[TileKind]:
        """The kinds of tile that occur, each of which gets code of its own."""
        return sorted(set(map(self.tile_kind, self.tile_outputs)))

    @property
    def emitted_products(self) -> int:
        """The number of multiply-adds in the code."""
        return sum(len(kind.pairs) for kind in self.kinds)

    @property
    def prefetch_distances(self) -> AxisStrides:
        """How far ahead the input and the output are prefetched: by one line or, if there is only one, by two tiles."""
        if len(self.windows) > 1:
            return self.strides(len(self.windows) - 2)
        x, _, y = self.strides(0)
        rows = 2 * self.tile_rows
        return AxisStrides(rows * self.footprint.row_step * x, 0, rows * self.footprint.period * y)

    def upcoming_inputs(self) -> np.ndarray:
        """Return the offsets of the inputs that a tile prefetches, from its first input at its last outer tap."""
        lines = WindowFootprint(self.windows[-2]).row_step if len(self.windows) > 1 else 1
        positions = np.arange(self.tile_rows * self.footprint.row_step) * self.strides(len(self.windows) - 1).x
        return np.add.outer(np.arange(1, lines + 1) * self.prefetch_distances.x, positions).ravel()

    def tile_table(self) -> np.ndarray:
        """Return for each tile of a line its index in `kinds`, its rows, its first input, and two offsets.

        Those are the offsets of its first tap in the weights on the stack, and of its first row in the output.
        """
        strides = self.strides(len(self.windows) - 1)
        window = self.windows[-1]
        entries = []
        for output in self.tile_outputs:
            kind = self.tile_kind(output)
            tap, first_input, *_ = cast(tuple[int, ...], self.footprint.taps(output, kind.rows, 0, window.taps))
            stored_tap = window.taps - 1 - tap if window.reversed else tap
            offsets = first_input, stored_tap * strides.weights * self.stack_pitch, output * strides.y
            entries.append((self.kinds.index(kind), kind.rows, *offsets))
        return np.array(entries)

    def line_tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the offset of each line in the output, and the lines' lists of the outer taps that read the input.

        The second array has the start of each line's list, and then the end of the last. The third is all the lists,
        where a tap is its offset in the input, its offset in the weights on the stack, and the slot of its staged line.
        """
        y_offsets = np.zeros(1, np.int64)
        # These have an axis for the lines and one for the outer taps.
        x_offsets = weight_offsets = slots = np.zeros((1, 1), np.int64)
        reads_input = np.ones((1, 1), bool)

        def extend(combine: np.ufunc, table: np.ndarray, inner: np.ndarray) -> np.ndarray:
            return combine(table[:, None, :, None], inner[None, :, None, :]).reshape(len(y_offsets), -1)

        for dimension, window in enumerate(self.windows[:-1]):
            strides = self.strides(dimension)
            outputs = np.arange(window.output)
            taps = np.arange(window.taps)
            positions = np.add.outer(outputs * window.stride - window.low, taps * window.kernel_dilation)
            inputs, holes = np.divmod(positions, window.input_dilation)
            stored_taps = np.broadcast_to(taps[::-1] if window.reversed else taps, inputs.shape)
            y_offsets = np.add.outer(y_offsets, outputs * strides.y).ravel()
            x_offsets = extend(np.add, x_offsets, inputs * strides.x)
            weight_offsets = extend(np.add, weight_offsets, stored_taps * strides.weights * self.stack_pitch)
            slots = extend(np.add, slots * self.slot_counts[dimension], inputs % self.slot_counts[dimension])
            reads_input = extend(np.logical_and, reads_input, (holes == 0) & (inputs >= 0) & (inputs < window.size))
        starts = np.append(0, np.cumsum(reads_input.sum(1)))
        # A tap before all lists keeps a look at the last tap of an empty list inside the table.
        return (
            y_offsets,
            starts + 1,
            np.vstack([(0, 0, 0), np.stack([x_offsets, weight_offsets, slots], -1)[reads_input]]),
        )


def _exchanged(window: Window) -> Window:
    """Return the window of the layer whose weights have a gradient with this window."""
    layer = replace(window, taps=window.output, stride=window.kernel_dilation, kernel_dilation=window.stride)
    # The padding at the high end is just what makes as many outputs as the gradient has taps.
    extent = (window.taps - 1) * layer.stride + (layer.taps - 1) * layer.kernel_dilation + 1
    return replace(layer, high=extent - window.low - ((window.size - 1) * window.input_dilation + 1))


@functools.lru_cache(maxsize=4096)
def plan_tiling(problem: Problem, machine: Machine, element_bytes: int) -> DepthwiseTiling | None:
    """Return a tiling for a depthwise convolution with whole vectors of channels innermost, or None for any other.

    The weights, or their gradient, may come in any layout. The tiling's problem has their channels innermost too.
    """
    conv = problem.conv
    is_gradient = conv.batch == 1 and (conv.inputs > 1 or problem.is_kernel_gradient)
    lanes = math.gcd(conv.groups, machine.bits // 8 // element_bytes)
    is_depthwise = conv.outputs == 1 and (is_gradient or conv.inputs == 1)
    if not is_depthwise or lanes * element_bytes < 16 or not conv.rank or 0 in problem.sizes.values():
        return None
    orders = list(problem.orders)
    weights_role = 2 if is_gradient else 1
    if innermost(problem.sizes, orders[weights_role]) != "g":
        orders[weights_role] = (*(axis for axis in orders[weights_role] if axis not in "gf"), "g", "f")
    if any(innermost(problem.sizes, order) != "g" for order in orders):
        return None
    if is_gradient and any(window.reversed for window in conv.windows):
        return None

    whole = DepthwiseTiling(Problem(conv, *orders), is_gradient, lanes, _TILE_ROWS[0], conv.groups, bands=1)
    *outer_windows, window = whole.windows
    outer_taps = math.prod(outer.taps for outer in outer_windows)
    if max(whole.line_count * outer_taps, window.output) > _MAX_TABLE_ENTRIES:
        return None
    if window.taps > _MAX_LINE_TAPS or outer_taps * window.taps > _MAX_TAPS:
        return None
    # Take the fewest tiles, and of those the fewest kinds.
    tiling = min(
        (replace(whole, tile_rows=rows) for rows in _TILE_ROWS),
        key=lambda each: (len(each.tile_outputs) * (1 + 0.1 * len(each.kinds)), each.tile_rows),
    )
    if tiling.emitted_products > _MAX_EMITTED_PRODUCTS:
        return None
    tiling = _with_bands(_with_blocks(tiling, outer_taps, element_bytes))
    return (staged(tiling, element_bytes) or tiling) if tiling.collides else tiling


def staged(tiling: DepthwiseTiling, element_bytes: int) -> DepthwiseTiling | None:
    """Return the tiling with its input staged, or None if the lines are too long, or if bands would split them."""
    lines = tiling.line_count * (tiling.examples if tiling.is_gradient else 1)
    fits = tiling.staged_elements * element_bytes <= _MAX_STAGED_BYTES and tiling.bands <= lines
    return replace(tiling, is_staged=True) if fits else None


def _with_blocks(tiling: DepthwiseTiling, outer_taps: int, element_bytes: int) -> DepthwiseTiling:
    """Split the channels evenly into the fewest blocks that fit the caches."""
    window = tiling.windows[-1]
    block_bytes = _BLOCK_BYTES if outer_taps * window.taps < _MANY_TAPS else _BLOCK_BYTES_WITH_MANY_TAPS
    line_elements = outer_taps * window.size if outer_taps > 1 else 1
    most_bytes = max(min(block_bytes, _LINES_BYTES // line_elements), _MIN_BLOCK_BYTES)
    blocks = ceil_div(tiling.channels * element_bytes, most_bytes)
    # Blocks of four vectors suit the epilogue, and are whole cache lines.
    multiple = 4 * tiling.lanes
    return replace(tiling, block_channels=min(ceil_div(tiling.channels, blocks * multiple) * multiple, tiling.channels))


def _with_bands(tiling: DepthwiseTiling) -> DepthwiseTiling:
    """Split the positions into enough bands for the threads, and for the accuracy of sums."""
    conv = tiling.problem.conv
    examples = tiling.examples if tiling.is_gradient else 1
    lines = examples * tiling.line_count
    tiles = lines * len(tiling.tile_outputs)
    products = conv.batch * conv.inputs * conv.groups * math.prod(each.taps * each.output for each in conv.windows)
    tasks = min(_TARGET_TASKS, products // _MIN_TASK_PRODUCTS)
    bands = ceil_div(tasks, tiling.blocks * tiling.examples // examples)
    if len(tiling.windows) > 1:
        bands = min(bands, lines // (_MIN_LINES_PER_HALO * max(tiling.windows[-2].taps // 2, 1)))
    return replace(tiling, bands=min(max(bands, ceil_div(tiles, _MAX_BAND_TILES)), tiles))
