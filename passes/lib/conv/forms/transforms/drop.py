"""The move that removes a spatial dimension which does no work."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.forms.transforms.base import Transform, copy_of
from hlopass.passes.lib.conv.problem.task import AXIS_WORDS, Convolve, Order, Problem
from hlopass.passes.lib.conv.problem.work import Work, rearrangement


def _hits(count: int, step: int, offset: int, dilation: int, size: int) -> tuple[range, range]:
    """The `j < count` for which `offset + j * step` is an element of a dilated axis, and those elements."""
    period = dilation // math.gcd(step, dilation)
    first, last = max(0, -(offset // step)), min(count - 1, ((size - 1) * dilation - offset) // step)
    for start in range(first, min(first + period, last + 1)):
        if (offset + start * step) % dilation == 0:
            indices, element = range(start, last + 1, period), (offset + start * step) // dilation
            stride = period * step // dilation
            return indices, range(element, element + len(indices) * stride, stride)
    return range(0), range(0)


def _pairs(window: Window) -> tuple[str, range, range] | None:
    """If two of a window's three indices move in step, the axis that they join and their values."""
    w = window
    if w.output == 1:
        return "c", *_hits(w.taps, w.kernel_dilation, -w.low, w.input_dilation, w.size)  # taps, inputs
    if w.taps == 1:
        return "n", *_hits(w.output, w.stride, -w.low, w.input_dilation, w.size)  # outputs, inputs
    if w.size == 1:
        return "f", *_hits(w.output, w.stride, w.span - 1 - w.low, w.kernel_dilation, w.taps)  # outputs, taps backwards
    if w.parallel():
        return "g", range(w.size), range(w.size)
    return None


def is_all_zeros(problem: Problem) -> bool:
    """Whether a tensor is empty, or some dimension plainly reads nothing but padding."""
    pairs = (_pairs(window) for window in problem.conv.windows)
    return 0 in problem.sizes.values() or any(pair and not pair[1] for pair in pairs)


def trivial_dimensions(problem: Problem) -> list[Drop]:
    """A drop for each dimension that allows one. The last comes first, so the others keep their numbers."""
    pairs = [(d, _pairs(window)) for d, window in enumerate(problem.conv.windows)]
    return [Drop(d, *pair) for d, pair in reversed(pairs) if pair]


@dataclass(frozen=True)
class Drop(Transform):
    """A dimension with one output, one tap or one input, or a parallel one, joins the axis `into`."""

    dimension: int
    into: str
    indices: range
    partners: range

    def __str__(self) -> str:
        fate = "is dropped" if len(self.indices) == 1 else f"joins the {AXIS_WORDS[self.into]}"
        return f"dimension {self.dimension} {fate}"

    def inner(self, problem: Problem) -> Problem:
        conv, d = problem.resized(self.into, problem.sizes[self.into] * len(self.indices)).conv, self.dimension
        conv = replace(conv, windows=conv.windows[:d] + conv.windows[d + 1 :])
        names = self._renumbering(problem)
        orders = (tuple(names.get(name, name) for name in order if name[1:] != str(d)) for order in problem.orders)
        return Problem(conv, *orders)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: Convolve) -> NamedTensor:
        window, into = problem.conv.windows[self.dimension], self.into
        i, w, o = (f"{letter}{self.dimension}" for letter in "iwo")
        if into == "g":
            input_backwards, kernel_backwards = window.parallel() or (False, False)
        else:
            input_backwards, kernel_backwards = False, window.reversed != (into == "f")
        x, kernel = x.reverse([i] * input_backwards), kernel.reverse([w] * kernel_backwards)
        if into in "cn":
            x = x.slice({i: self.partners})
        if into in "cf":
            kernel = kernel.slice({w: self.indices if into == "c" else self.partners})

        names = self._renumbering(problem)
        x_parts, kernel_parts, result_parts = self._parts(problem)
        x = x.merge(x_parts, into) if x_parts else x.without(i)
        kernel = kernel.merge(kernel_parts, into) if kernel_parts else kernel.without(w)
        y = convolve(x.rename(names), kernel.rename(names)).rename({new: old for old, new in names.items()})
        if not result_parts:
            return y
        y = y.split(into, {name: problem.sizes[into] if name == into else len(self.indices) for name in result_parts})
        return y.view({o: (-self.indices[0], window.output, self.indices.step)})

    def work(self, problem: Problem) -> list[Work]:
        window, work = problem.conv.windows[self.dimension], []
        inner = self.inner(problem)
        names = [f"{letter}{self.dimension}" for letter in "iwo"]
        for name, order, inner_order, parts in zip(
            names, problem.orders, inner.orders, self._parts(problem), strict=True
        ):
            if parts:
                merged = [p for axis in order if axis != name for p in (parts if axis == self.into else [axis])]
                moved = rearrangement({**problem.sizes, name: len(self.indices)}, order, merged)
                cut = problem.sizes[name] != len(self.indices) or (window.reversed and name[0] == "w")
                work += moved or [copy_of(inner, inner_order)] * cut
        return work

    def _parts(self, problem: Problem) -> tuple[Order, Order, Order]:
        """The axes that merge in each tensor, in the order of the one that would cost most to transpose.

        One tensor may lack the axis `into`. The dimension has size 1 there, and nothing merges.
        """
        names = [f"{letter}{self.dimension}" for letter in "iwo"]
        name, order = (names[2], problem.result_order) if self.into == "f" else (names[0], problem.input_order)
        outside = order.index(name) < order.index(self.into)
        x, kernel, y = (
            ((name, self.into) if outside else (self.into, name)) if self.into in order else ()
            for name, order in zip(names, problem.orders, strict=True)
        )
        return x, kernel, y

    def _renumbering(self, problem: Problem) -> dict[str, str]:
        later = range(self.dimension + 1, problem.conv.rank)
        return {f"{letter}{d}": f"{letter}{d - 1}" for d in later for letter in "iwo"}
