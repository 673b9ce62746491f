"""The transform that computes a convolution one tile at a time, in a `while` loop.

It bounds the size of the temporaries: for the memory limit, for a cache, or for a library's index type.
`forms/loop_tiling.py` chooses the axes and the sizes.

A *tile* here is the part of one axis that a trip covers. Axes have the names of `problem/task.py`: `n`, `g`, `c` and
`f`, and `i0`, `w0` and `o0` for the inputs, taps and outputs of spatial dimension 0. So `axis[0]` is the kind of an
axis, and `axis[1:]` its dimension, which is empty unless it is spatial. The kinds `c` and `w` are summed over.

With an input dilation, a tile's *phase* is where its first window starts among the holes. All trips run the same
convolution, so all tiles must have the same phase.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.ir.dtypes import index_type
from hlopass.dialect_utils.tensor.control import build_counted_loop
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.sizes import ceil_div, round_up
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.transforms.base import Transform
from hlopass.passes.lib.conv.problem.task import AXIS_WORDS, InnerConvolution, Order, Problem
from hlopass.passes.lib.conv.problem.work import MemoryPass, Work, run_length, transpose_work

# A tile whose contiguous rows are shorter than two cache lines wastes most of what it loads.
_MIN_ROW_LENGTH = 32


def best_tile_size(problem: Problem, axis: str, max_size: int) -> int | None:
    """Return the best tile size of at most about `max_size`, or None if the axis cannot be split into several tiles.

    A divisor of the axis is preferred, unless it is at most half of the limit. For 100 outputs and a limit of 30 the
    size is 25. For 101 it is 26, and the last of four tiles overlaps the one before. An axis that is summed over
    always gets a divisor.
    """
    total = problem.sizes[axis]
    # The search counts in units of the alignment.
    unit = _tile_alignment(problem, axis)
    units = ceil_div(total, unit)
    max_units = max(max_size // unit, 1)
    divisors = (d for low in range(1, math.isqrt(units) + 1) if units % low == 0 for d in (low, units // low))
    divisor = max(d for d in divisors if d <= max_units)
    if axis[0] in "cw":
        # Tiles whose results are added up must not overlap, so only a divisor will do.
        return divisor * unit if divisor < units and total % unit == 0 else None
    # Without a large divisor, take the fewest tiles that fit the limit, and make them as small as possible.
    fewest_tiles = ceil_div(units, max_units)
    size = divisor if 2 * divisor > max_units else ceil_div(units, fewest_tiles)
    return size * unit if size < units else None


def _tile_alignment(problem: Problem, axis: str) -> int:
    """Return what a tile size must be a multiple of, so that all tiles meet the input's holes at the same phase."""
    if len(axis) == 1:
        return 1
    window = problem.conv.windows[int(axis[1:])]
    step = window.stride if axis[0] == "o" else window.kernel_dilation
    return window.input_dilation // math.gcd(step, window.input_dilation)


@dataclass(frozen=True)
class TileLoop(Transform):
    """A loop over tiles of `size` elements of `axis`, which is any named axis but the input positions.

    The input features and the taps are reduced, so the results of their tiles are added up. The result of any other
    tile is written into its place. If the size does not divide such an axis, the last tile overlaps the one before.

    Tiles of one tap give the simple sum of shifted convolutions, which needs no more memory than its result.
    """

    axis: str
    size: int

    def __str__(self) -> str:
        verb = "sum" if self.adds_results else "loop"
        where = f" of dim {self._dimension}" if self._is_spatial else ""
        return f"{verb} over the {AXIS_WORDS[self.axis[0]]}{where}, tile size {self.size}"

    @property
    def adds_results(self) -> bool:
        """Whether the axis is a reduced one."""
        return self.axis[0] in "cw"

    def trips(self, problem: Problem) -> int:
        """Return the number of tiles."""
        return ceil_div(problem.sizes[self.axis], self.size)

    def inner(self, problem: Problem) -> Problem:
        """Return the problem of one tile."""
        problem = Problem(problem.conv, *(self._order_in_loop(problem, order) for order in problem.orders))
        if not self._is_spatial:
            return problem.resized(self.axis, self.size)
        return problem.with_window(self._dimension, self._tile_window(problem, self.size))

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: InnerConvolution) -> NamedTensor:
        """Build a loop that slices the operands, convolves the slices, and updates the result that it carries."""
        axis = self.axis
        inner = self.inner(problem)
        x = x.arrange(inner.input_order)
        kernel = kernel.arrange(inner.kernel_order)
        # The axis along which the input is sliced, and how far its slice moves in each trip.
        x_axis = axis
        x_step = self.size
        if self._is_spatial:
            window = problem.conv.windows[self._dimension]
            x_axis = f"i{self._dimension}"
            dilated_step = self.size * (window.kernel_dilation if self.adds_results else window.stride)
            x_step = dilated_step // window.input_dilation
            # The input is padded once, before the loop, so that every tile has the same window.
            # The padding counts in dilated positions, and this view in the input's own. Its dilation is 1.
            first_input = -window.low // window.input_dilation
            x = x.view({x_axis: (first_input, self._padded_input_size(problem), 1)})
        result_shape = problem.shape(inner.result_order)
        if not self.adds_results:
            result_shape[axis] = self._aligned_size(problem)

        def body(index: Tensor, carry: Tensor) -> Tensor:
            def start(stride: int) -> Tensor:
                return index if stride == 1 else index * Tensor.full((), stride, index.element_type)

            y = convolve(
                x.dynamic_slice(x_axis, start(x_step), inner.sizes[x_axis]) if x_axis in x.sizes else x,
                kernel.dynamic_slice(axis, start(self.size), self.size) if axis in kernel.sizes else kernel,
            )
            total = NamedTensor(carry, result_shape)
            total = total + y if self.adds_results else total.dynamic_update(axis, start(self.size), y)
            next_carry, _ = total.physical()
            return next_carry

        zeros = NamedTensor.zeros(result_shape, convolve.sum_type.to_ir())
        trips = self.trips(problem)
        # The last tile may end past its axis. XLA clamps its start, but the counter must hold the unclamped value.
        lengths = x.size(x_axis), kernel.size(axis), zeros.size(axis)
        counter_type = index_type(trips * max(x_step, self.size), *lengths)
        y = NamedTensor(build_counted_loop(trips, counter_type, zeros.source, body), result_shape)
        return y if self.adds_results else y.slice({axis: range(problem.sizes[axis])})

    def work(self, problem: Problem) -> list[Work]:
        """Return the work before and after the loop, and that of its slices and updates in all trips together."""
        inner = self.inner(problem)
        trips = self.trips(problem)
        work: list[Work] = []
        for before, after in zip(problem.orders, inner.orders, strict=True):
            work += transpose_work(problem.sizes, before, after)
            # Each trip copies a tile of each tensor that has the axis, and always updates the result.
            if self._tiled_axis_in(after) or before is problem.result_order:
                elements = inner.count(after)
                row_length = run_length(inner.sizes, after)
                work.append(MemoryPass("piece", elements * trips, row_length, temporary_elements=elements))
        # The result starts as zeros. If it has spare outputs to slice off, it is a temporary too.
        result = problem.count(problem.result_order)
        has_spare_outputs = not self.adds_results and self._aligned_size(problem) != problem.sizes[self.axis]
        work.append(
            MemoryPass("fill", result, row_length=result, temporary_elements=result if has_spare_outputs else 0)
        )
        if self._is_spatial:
            window = problem.conv.windows[self._dimension]
            padded_size = self._padded_input_size(problem)
            if (window.low, window.size) != (0, padded_size):
                elements = problem.count(problem.input_order) // window.size * padded_size
                row_length = run_length(problem.sizes, problem.input_order)
                work.append(MemoryPass("copy", elements, row_length, temporary_elements=elements))
        return work

    @property
    def _is_spatial(self) -> bool:
        """Whether the axis is the taps or the outputs of a spatial dimension."""
        return len(self.axis) > 1

    @property
    def _dimension(self) -> int:
        """The spatial dimension of the axis, which must have one."""
        return int(self.axis[1:])

    def _tiled_axis_in(self, order: Order) -> str | None:
        """Return the axis along which the loop slices a tensor of this order, or None if it does not slice it."""
        # The input has neither taps nor outputs, and is sliced along its positions in the same dimension.
        return next((name for name in (self.axis, f"i{self.axis[1:]}") if name in order), None)

    def _order_in_loop(self, problem: Problem, order: Order) -> Order:
        """Return `order`, with the tiled axis moved outermost if a tile would otherwise consist of short rows."""
        name = self._tiled_axis_in(order)
        if not name or self.size * problem.count(order[order.index(name) + 1 :]) >= _MIN_ROW_LENGTH:
            return order
        return name, *(other for other in order if other != name)

    def _aligned_size(self, problem: Problem) -> int:
        """Return the size of the axis, rounded up so that the last tile has the phase of the first."""
        return round_up(problem.sizes[self.axis], _tile_alignment(problem, self.axis))

    def _tile_window(self, problem: Problem, count: int) -> Window:
        """Return the window for `count` taps or outputs, on just the range of the padded input that it reads.

        With 3 taps and a stride of 2, a tile of 4 outputs reads 9 inputs.
        """
        window = problem.conv.windows[self._dimension]
        dilation = window.input_dilation
        taps = count if self.adds_results else window.taps
        output = window.output if self.adds_results else count
        # The padding is now part of the input. Only the offset of the window among the holes is left.
        # With a dilation of 3, a padding of 1 becomes one more input, and the window starts 2 positions after that.
        offset = -window.low % dilation
        window = replace(window, taps=taps, low=-offset)
        # This is the last position of the dilated input that the tile reads.
        last = (output - 1) * window.stride + window.span - 1 - window.low
        return replace(window, size=last // dilation + 1).with_output(output)

    def _padded_input_size(self, problem: Problem) -> int:
        """Return the number of inputs, padding included, that all tiles together read."""
        return self._tile_window(problem, self._aligned_size(problem)).size
