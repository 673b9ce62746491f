"""The move that computes a convolution a piece at a time, in a loop."""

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
from hlopass.passes.lib.conv.problem.task import AXIS_WORDS, Convolve, Order, Problem
from hlopass.passes.lib.conv.problem.work import Sweep, Work, rearrangement, run_length

# A piece that is cut into runs shorter than two cache lines wastes most of what it loads.
_SHORTEST_RUN = 32


def chunk_size(problem: Problem, axis: str, most: int) -> int | None:
    """The best size, of about `most` at most, for the pieces of an axis. None if it cannot be cut."""
    total, unit = problem.sizes[axis], _period(problem, axis)
    most = max(most // unit, 1)
    units = ceil_div(total, unit)
    divisors = (d for low in range(1, math.isqrt(units) + 1) if units % low == 0 for d in (low, units // low))
    divisor = max(d for d in divisors if d <= most)
    if axis[0] in "cw":
        # Pieces that are added up must not overlap.
        return divisor * unit if divisor < units and total % unit == 0 else None
    size = divisor if 2 * divisor > most else ceil_div(units, ceil_div(units, most))
    return size * unit if size < units else None


def _period(problem: Problem, axis: str) -> int:
    """Pieces of a multiple of this size all meet the input's dilation at the same phase."""
    if len(axis) == 1:
        return 1
    window = problem.conv.windows[int(axis[1:])]
    step = window.stride if axis[0] == "o" else window.kernel_dilation
    return window.input_dilation // math.gcd(step, window.input_dilation)


@dataclass(frozen=True)
class Chunks(Transform):
    """Cuts `axis` into pieces of `size`. Pieces of the input features or the taps are added; others are placed.

    Pieces of one tap are the plain sum of shifted convolutions, which needs no more memory than its result.
    If the size does not divide an axis of the result, the last piece overlaps the one before.
    """

    axis: str
    size: int

    def __str__(self) -> str:
        where = f" of dimension {self.axis[1:]}" if self.axis[1:] else ""
        return f"{'sum' if self.adds_results else 'loop'} over the {AXIS_WORDS[self.axis[0]]}{where} in {self.size}s"

    def trips(self, problem: Problem) -> int:
        return ceil_div(problem.sizes[self.axis], self.size)

    def inner(self, problem: Problem) -> Problem:
        problem = Problem(problem.conv, *(self._outside(problem, order) for order in problem.orders))
        if not self._is_spatial:
            return problem.resized(self.axis, self.size)
        return problem.with_window(int(self.axis[1:]), self._window(problem, self.size))

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: Convolve) -> NamedTensor:
        axis, inner = self.axis, self.inner(problem)
        x, kernel = x.arrange(inner.input_order), kernel.arrange(inner.kernel_order)
        x_axis, x_step, result_shape = axis, self.size, problem.shape(inner.result_order)
        if self._is_spatial:
            window, x_axis = problem.conv.windows[int(axis[1:])], f"i{axis[1:]}"
            x_step = (
                self.size * (window.kernel_dilation if self.adds_results else window.stride) // window.input_dilation
            )
            x = x.view({x_axis: (-window.low // window.input_dilation, self._input_length(problem), 1)})
        if not self.adds_results:
            result_shape[axis] = self._whole(problem)

        def step(index: Tensor, carry: Tensor) -> Tensor:
            def start(stride: int) -> Tensor:
                return index if stride == 1 else index * Tensor.full((), stride, index.element_type)

            y = convolve(
                x.dynamic_slice(x_axis, start(x_step), inner.sizes[x_axis]) if x_axis in x.sizes else x,
                kernel.dynamic_slice(axis, start(self.size), self.size) if axis in kernel.sizes else kernel,
            )
            total = NamedTensor(carry, result_shape)
            return (total + y if self.adds_results else total.dynamic_update(axis, start(self.size), y)).physical()[0]

        zeros = NamedTensor.zeros(result_shape, convolve.sum_type.to_ir())
        # The last start may lie past its axis, and is moved back only once it has been computed.
        trips, lengths = self.trips(problem), (x.size(x_axis), kernel.size(axis), zeros.size(axis))
        counter = index_type(trips * max(x_step, self.size), *lengths)
        y = NamedTensor(build_counted_loop(trips, counter, zeros.source, step), result_shape)
        return y if self.adds_results else y.slice({axis: range(problem.sizes[axis])})

    def work(self, problem: Problem) -> list[Work]:
        inner, trips, work = self.inner(problem), self.trips(problem), []
        for before, after in zip(problem.orders, inner.orders, strict=True):
            work += rearrangement(problem.sizes, before, after)
            # The pieces of each tensor that is cut, or the running sum.
            if self._axis_in(after) or before is problem.result_order:
                elements = inner.count(after)
                work.append(Sweep("piece", elements * trips, run_length(inner.sizes, after), elements))
        result = problem.count(problem.result_order)
        too_long = not self.adds_results and self._whole(problem) != problem.sizes[self.axis]
        work.append(Sweep("fill", result, result, result * too_long))
        if self._is_spatial:
            window, length = problem.conv.windows[int(self.axis[1:])], self._input_length(problem)
            if (window.low, window.size) != (0, length):
                elements = problem.count(problem.input_order) // window.size * length
                work.append(Sweep("copy", elements, run_length(problem.sizes, problem.input_order), elements))
        return work

    @property
    def adds_results(self) -> bool:
        return self.axis[0] in "cw"

    @property
    def _is_spatial(self) -> bool:
        return len(self.axis) > 1

    def _axis_in(self, order: Order) -> str | None:
        return next((name for name in (self.axis, f"i{self.axis[1:]}") if name in order), None)

    def _outside(self, problem: Problem, order: Order) -> Order:
        """`order`, with the axis outermost if its pieces would otherwise be cut into short runs."""
        name = self._axis_in(order)
        if not name or self.size * problem.count(order[order.index(name) + 1 :]) >= _SHORTEST_RUN:
            return order
        return name, *(other for other in order if other != name)

    def _whole(self, problem: Problem) -> int:
        period = _period(problem, self.axis)
        return round_up(problem.sizes[self.axis], period)

    def _window(self, problem: Problem, count: int) -> Window:
        """The window for `count` taps or outputs, on just the stretch of padded input that it reads."""
        window = problem.conv.windows[int(self.axis[1:])]
        dilation, output = window.input_dilation, window.output if self.adds_results else count
        window = replace(window, taps=count if self.adds_results else window.taps, low=-(-window.low % dilation))
        last = (output - 1) * window.stride + window.span - 1 - window.low
        return replace(window, size=last // dilation + 1).with_output(output)

    def _input_length(self, problem: Problem) -> int:
        return self._window(problem, self._whole(problem)).size
