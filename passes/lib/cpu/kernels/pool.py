"""The pooling kernels: `reduce_window`, and `select_and_scatter`, which is the gradient of a max or min pool.

`window-select-form` calls them. A `select_and_scatter` becomes two kernels: `WindowSelectKernel` records which tap each
window selects, and `WindowScatterKernel` gives each input the gradients of the windows that selected it. Each output of
either is written once, so tasks never conflict.

All three have one `Window` for each dimension of the tensor, and share these loops:

    for each patch of the task:             up to 64 rows of 64 blocks
      for each row:                         an index of the second-last dimension
        for each block:                     4 vectors along the last dimension
          for each tap that reads the input:
            update the block's vectors
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from hlopass.dialect_utils.conv.convolution import Window, Windows, is_trivial
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, Value, Values, delinearize, index_max, index_min
from hlopass.passes.lib.cpu.codegen.expression import combine
from hlopass.passes.lib.cpu.codegen.footprint import TapRange, WindowFootprint
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels import common
from hlopass.passes.lib.cpu.runtime.description import Kernel

# The largest stride along the last dimension. A vector of outputs is gathered from this many loads.
MAX_LANE_STRIDE = 4
_BLOCK_VECTORS = 4
# A patch has at most this many rows, and this many blocks in each row.
_PATCH_SIZE = 64
# Fewer features than this do not fill the widest vector.
_MIN_FEATURES = 16
# LLVM writes the constants of every float type with the bits of a double.
_NAN = "0x7FF8000000000000"


def collapse_windows(windows: Windows, *, may_flatten: bool) -> Windows:
    """Return equivalent windows in the form that the kernels need: two or more, of which the last suits vectors.

    Neighbouring dimensions that have no window are merged into one. If `may_flatten`, a few trailing features are also
    merged into the windowed dimension before them: 3 taps over 100 positions with 2 features become 3 taps, dilated
    by 2, over 200 elements.
    """
    # `Window(1, 1)` is a dimension of size 1 with no window. One gives the first dimension a neighbour to merge with,
    # and a second is put in front afterwards, so that there are always two.
    merged = [Window(1, 1)]
    for window in windows:
        if is_trivial(window) and is_trivial(merged[-1]):
            merged[-1] = Window(merged[-1].size * window.size, 1)
        elif not is_trivial(window) or window.size > 1:
            merged.append(window)
    *outer, rows, last = [Window(1, 1), *merged]

    has_few_features = is_trivial(last) and last.size < _MIN_FEATURES
    # `outer` is empty if no dimension has a window. Flattening would then leave only one dimension.
    if may_flatten and has_few_features and rows.stride == rows.input_dilation == 1 and outer:
        # A few features fill no vector, but the features of several positions do.
        features = last.size
        flat = Window(
            rows.size * features,
            rows.taps,
            low=rows.low * features,
            high=rows.high * features,
            kernel_dilation=rows.kernel_dilation * features,
        )
        return *outer, flat
    if last.stride <= MAX_LANE_STRIDE and last.input_dilation == 1:
        return *outer, rows, last
    # Vectors cannot run along the last dimension, so they get one of size 1.
    return *outer, rows, last, Window(1, 1)


class _OutputBlock(NamedTuple):
    """A few vectors of consecutive outputs along the last dimension, which are computed together."""

    vectors: VectorBuilder
    origin: Sequence[Index]
    """The index of the first output along each dimension."""
    taps: Sequence[TapRange]
    """The taps to visit along each dimension but the last."""
    lane_counts: Sequence[int]
    """For each vector, how many of its lanes are outputs."""


class _WindowLoops:
    """The loops that the pooling kernels share. A subclass says which windows to loop over, and computes one block."""

    dtype: str
    bits: int
    accepts_16_bit: ClassVar[bool] = True

    @property
    @abstractmethod
    def loop_windows(self) -> Windows:
        """Return the windows that slide over the kernel's operands, and whose outputs are its result."""

    @abstractmethod
    def _compute_block(self, block: _OutputBlock, operands: Sequence[Value]) -> Values:
        """Emit the code for one block of the result, and return its vectors."""

    @property
    def flops(self) -> int:
        """Return about how many taps are visited, over all outputs."""
        return math.prod(window.output * ceil_div(window.taps, window.input_dilation) for window in self.loop_windows)

    @property
    def tasks(self) -> int:
        """Return the number of tasks, each of which does whole patches."""
        return common.task_count(self.flops, math.prod(self._patch_grid().values()))

    def _lanes(self) -> int:
        """Return the number of outputs in a vector."""
        return common.choose_lanes(self.dtype, self.bits, self.loop_windows[-1].output)

    def _patch_grid(self) -> dict[str, int]:
        """Return the number of patches along each dimension. A patch has one index of all but the last two."""
        *outer, rows, columns = (window.output for window in self.loop_windows)
        sizes = *outer, ceil_div(rows, _PATCH_SIZE), ceil_div(columns, _PATCH_SIZE * _BLOCK_VECTORS * self._lanes())
        return {str(axis): size for axis, size in enumerate(sizes)}

    def _taps(self, axis: int, output: Index) -> TapRange:
        """Return the taps that one output visits along `axis`: those that read the input."""
        window = self.loop_windows[axis]
        return WindowFootprint(window).taps(output, rows=1, first_tap=0, end_tap=window.taps)

    def _emit_loops(self, code: CodeBuilder, operand_count: int) -> None:
        """Emit the loops over the task's patches, rows and blocks, and store each block."""
        vectors = VectorBuilder(code, self.dtype, self._lanes())
        *operands, y = map(code.buffer, range(operand_count + 1))
        grid = self._patch_grid()
        shape = [window.output for window in self.loop_windows]
        block_width = _BLOCK_VECTORS * vectors.lanes
        remainder = shape[-1] % block_width
        full_blocks_end = shape[-1] - remainder

        def emit_block(origin: Sequence[Index], taps: Sequence[TapRange], width: int) -> None:
            lane_counts = [min(vectors.lanes, width - offset) for offset in range(0, width, vectors.lanes)]
            target = vectors.at(y, _linearize(origin, shape))
            values = self._compute_block(_OutputBlock(vectors, origin, taps, lane_counts), operands)
            for index, value in enumerate(values):
                vectors.store(value, vectors.at(target, index * vectors.lanes), vectors.mask(0, lane_counts[index]))

        def emit_patch(patch: Index) -> None:
            *outer, patch_row, patch_column = delinearize(patch, grid).values()
            outer_taps = [self._taps(axis, output) for axis, output in enumerate(outer)]

            def emit_row(row: Index) -> None:
                taps = [*outer_taps, self._taps(len(outer), row)]
                start = patch_column * _PATCH_SIZE * block_width
                stop = index_min(start + _PATCH_SIZE * block_width, full_blocks_end)
                code.for_each(
                    start, stop, lambda column: emit_block((*outer, row, column), taps, block_width), block_width
                )
                # The narrower block that ends a row belongs to the one patch that reaches past the full blocks.
                if remainder:
                    is_last_patch = start + _PATCH_SIZE * block_width > full_blocks_end
                    code.when(is_last_patch, lambda: emit_block((*outer, row, full_blocks_end), taps, remainder))

            code.for_each(patch_row * _PATCH_SIZE, index_min((patch_row + 1) * _PATCH_SIZE, shape[-2]), emit_row)

        code.for_each(*common.task_range(code, math.prod(grid.values()), self.tasks), emit_patch)

    def _loop_over_taps(
        self, block: _OutputBlock, body: Callable[[list[Index], list[Index], Values], Values], values: Values
    ) -> Values:
        """Emit `values = body(inputs, taps, values)` for each of a block's taps, in row-major order.

        `inputs` and `taps` have an index for each dimension but the last, which the body must handle itself.
        """

        def loop_over_next_axis(inputs: list[Index], taps: list[Index], values: Values) -> Values:
            axis = len(inputs)
            if axis == len(block.taps):
                return body(inputs, taps, values)
            tap_range = block.taps[axis]
            footprint = WindowFootprint(self.loop_windows[axis])

            def trip(step: Index, values: Values) -> Values:
                input_index = tap_range.input + step * footprint.input_step
                tap = tap_range.tap + step * footprint.tap_step
                return loop_over_next_axis([*inputs, input_index], [*taps, tap], values)

            return block.vectors.code.loop(tap_range.start, tap_range.stop, trip, values)

        return loop_over_next_axis([], [], values)

    def _load_block(self, block: _OutputBlock, operand: Value, inputs: Sequence[Index]) -> Values:
        """Load the elements of an operand that one tap gives a block, if the last dimension has no window."""
        vectors = block.vectors
        start = self._pointer(block, operand, [*inputs, block.origin[-1]])
        return [
            vectors.load(vectors.at(start, index * vectors.lanes), vectors.mask(0, count))
            for index, count in enumerate(block.lane_counts)
        ]

    def _pointer(self, block: _OutputBlock, operand: Value, inputs: Sequence[Index]) -> Value:
        """Return a pointer to the element of an operand at the indices `inputs`."""
        return block.vectors.at(operand, _linearize(inputs, [window.size for window in self.loop_windows]))


def _linearize(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    """Return the offset of an element in a row-major array."""
    return sum(index * math.prod(shape[axis + 1 :]) for axis, index in enumerate(indices))


def _input_and_output_sizes(windows: Windows) -> tuple[int, int]:
    """Return the number of elements in a pool's input, and in its output."""
    return math.prod(window.size for window in windows), math.prod(window.output for window in windows)


class _ForwardPool(_WindowLoops):
    """A kernel that reads a pool's input, and writes one value for each of its outputs."""

    windows: tuple[Window, ...]

    @property
    def loop_windows(self) -> Windows:
        """Return the pool's own windows."""
        return self.windows

    @property
    def elements(self) -> list[int]:
        """Return the sizes of the input and the result."""
        return list(_input_and_output_sizes(self.windows))

    def generate(self, code: CodeBuilder) -> None:
        """Emit the shared loops, for one operand."""
        self._emit_loops(code, operand_count=1)


@dataclass(frozen=True)
class ReduceWindowKernel(_ForwardPool, Kernel):
    """Computes a `reduce_window` whose initial value is the identity of `reducer`."""

    reducer: str
    """The name of the StableHLO op that combines two elements, such as `add` or `maximum`."""
    windows: tuple[Window, ...]
    """The windows as `collapse_windows` gives them."""

    def _compute_block(self, block: _OutputBlock, operands: Sequence[Value]) -> Values:
        """Reduce the windows of one block. Only a block that reads padding along the lanes takes masked loads."""
        vectors = block.vectors
        code = vectors.code
        window = self.windows[-1]
        footprint = WindowFootprint(window)
        # A minimum takes half the instructions of a maximum, so a maximum is computed as -min(-x).
        is_negated = self.reducer == "maximum"
        reducer = "minimum" if is_negated else self.reducer
        identity = common.reducer_identity(vectors, reducer)
        first_input = block.origin[-1] * window.stride - window.low

        def maybe_negate(value: Value) -> Value:
            return code.emit(vectors.type, f"fneg {value}") if is_negated else value

        def reduce(*, reads_padding: bool) -> Values:
            def load(inputs: list[Index], count: int) -> Value:
                """Load one tap for `count` outputs. The lanes that fall on padding get the identity."""
                # This is the half-open range of the lanes that read the input. The footprint calls them rows.
                valid = footprint.rows_in_bounds(inputs[-1], count) if reads_padding else (0, count)
                masks = vectors.strided_masks(window.stride, count, *valid)
                pointer = self._pointer(block, operands[0], inputs)
                value = maybe_negate(vectors.load_strided(pointer, window.stride, count, masks))
                # A masked load gives zeros, which already are the identity of a sum.
                mask = vectors.mask(*valid) if reads_padding and self.reducer != "add" else None
                return vectors.select(mask, value, identity) if mask else value

            def reduce_last_axis(inputs: list[Index], _: list[Index], totals: Values) -> Values:
                def add_tap(tap: Index, totals: Values) -> Values:
                    start = first_input + tap * window.kernel_dilation
                    updated = []
                    for index, count in enumerate(block.lane_counts):
                        value = load([*inputs, start + index * vectors.lanes * window.stride], count)
                        updated.append(combine(vectors, reducer, totals[index], value))
                    return updated

                return code.loop(0, window.taps, add_tap, totals)

            totals = self._loop_over_taps(block, reduce_last_axis, [identity] * len(block.lane_counts))
            return [maybe_negate(total) for total in totals]

        if not footprint.is_padded:
            return reduce(reads_padding=False)
        # These count the places by which the block's windows reach into the padding at each end, if they are positive.
        before_start = -first_input
        past_end = first_input + (sum(block.lane_counts) - 1) * window.stride + window.span - window.size
        overhangs = index_max(before_start, past_end) > 0
        return code.branch(overhangs, lambda: reduce(reads_padding=True), lambda: reduce(reads_padding=False))


@dataclass(frozen=True)
class WindowSelectKernel(_ForwardPool, Kernel):
    """Finds the tap that each window of a `select_and_scatter` selects. Of equal values, the first one wins.

    The result holds the tap's row-major index in the window, as a float. The last dimension must have no window.
    """

    reducer: str
    """`maximum` or `minimum`."""
    windows: tuple[Window, ...]
    reads_padding: bool
    """Whether the padding holds the reducer's identity, and can be selected. Otherwise it is skipped."""

    def _taps(self, axis: int, output: Index) -> TapRange:
        """Return the taps that one output visits along `axis`, which are all of them if padding can be selected."""
        taps = super()._taps(axis, output)
        return taps._replace(start=0, stop=self.windows[axis].taps) if self.reads_padding else taps

    def _compute_block(self, block: _OutputBlock, operands: Sequence[Value]) -> Values:
        """Select a tap for each output of one block. The loop carries the best values, and then their taps."""
        vectors = block.vectors
        count = len(block.lane_counts)
        predicate = "oge" if self.reducer == "maximum" else "ole"

        def visit_tap(inputs: list[Index], taps: list[Index], carried: Values) -> Values:
            best_values = carried[:count]
            best_taps = carried[count:]
            # This is positive if the tap falls on padding along any dimension.
            overhang: Index = 0
            for index, window in zip(inputs, self.windows[:-1], strict=True):
                if self.reads_padding and WindowFootprint(window).is_padded:
                    overhang = index_max(overhang, index_max(-index, index + 1 - window.size))
            values = vectors.code.branch(
                overhang > 0,
                lambda: [common.reducer_identity(vectors, self.reducer)] * count,
                lambda: self._load_block(block, operands[0], inputs),
            )
            this_tap = vectors.from_index(_linearize(taps, [window.taps for window in self.windows[:-1]]))
            keeps = [vectors.compare(predicate, best, value) for best, value in zip(best_values, values, strict=True)]
            new_values = [vectors.select(keeps[index], best_values[index], values[index]) for index in range(count)]
            new_taps = [vectors.select(keeps[index], best_taps[index], this_tap) for index in range(count)]
            return new_values + new_taps

        # A comparison with a NaN is false, so the first tap always replaces this.
        nan = vectors.splat(Value(vectors.scalar, _NAN))
        carried = self._loop_over_taps(block, visit_tap, [nan] * (2 * count))
        best_taps = carried[count:]
        return best_taps


@dataclass(frozen=True)
class WindowScatterKernel(_WindowLoops, Kernel):
    """Computes the gradient of a pool's input, from the result of a `WindowSelectKernel` and the output's gradient."""

    reducer: str
    """The pool's reducer. The code does not depend on it."""
    windows: tuple[Window, ...]
    """The pool's windows."""

    @property
    def loop_windows(self) -> Windows:
        """Return the transposed windows, in which each input of the pool sees the outputs whose windows contain it.

        As in a transposed convolution, the stride becomes an input dilation, and the taps run backwards.
        """
        transposed = []
        for window in self.windows:
            unpadded = Window(window.output, window.taps, input_dilation=window.stride)
            transposed.append(replace(unpadded, low=window.taps - 1 - window.low).with_output(window.size))
        return tuple(transposed)

    @property
    def elements(self) -> list[int]:
        """Return the sizes of the selected taps, the output's gradient and the result."""
        inputs, outputs = _input_and_output_sizes(self.windows)
        return [outputs, outputs, inputs]

    def generate(self, code: CodeBuilder) -> None:
        """Emit the shared loops, for two operands."""
        self._emit_loops(code, operand_count=2)

    def _compute_block(self, block: _OutputBlock, operands: Sequence[Value]) -> Values:
        """Add up, for one block of the pool's inputs, the gradients of the windows that selected them."""
        vectors = block.vectors
        selected_taps_buffer, gradient_buffer = operands
        window_shape = [window.taps for window in self.windows[:-1]]

        def visit_window(outputs: list[Index], taps: list[Index], totals: Values) -> Values:
            # The transposed taps run backwards, so count from the end to get the pool's own tap.
            this_tap = vectors.from_index(math.prod(window_shape) - 1 - _linearize(taps, window_shape))
            selected_taps = self._load_block(block, selected_taps_buffer, outputs)
            gradients = self._load_block(block, gradient_buffer, outputs)
            updated = []
            for total, selected, gradient in zip(totals, selected_taps, gradients, strict=True):
                received = vectors.select(vectors.compare("oeq", selected, this_tap), gradient, vectors.zero)
                updated.append(vectors.apply("fadd", total, received))
            return updated

        return self._loop_over_taps(block, visit_window, [vectors.zero] * len(block.lane_counts))
