"""The move that makes a strided or a dilated window dense."""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.conv.forms.transforms.base import Transform, copy_of
from hlopass.passes.lib.conv.problem.task import Convolve, Problem
from hlopass.passes.lib.conv.problem.work import Work


@dataclass(frozen=True)
class Phases(Transform):
    """Makes a strided or a dilated window dense.

    The phases of a stride join the input features. Those of a kernel dilation join the batch.
    """

    dimension: int

    def __str__(self) -> str:
        return f"phases of dimension {self.dimension}"

    @staticmethod
    def applies(window: Window) -> bool:
        return window.input_dilation == 1 and (window.stride > 1) != (window.kernel_dilation > 1)

    def inner(self, problem: Problem) -> Problem:
        conv, window = problem.conv, problem.conv.windows[self.dimension]
        taps, output = ceil_div(window.taps, window.stride), ceil_div(window.output, window.kernel_dilation)
        problem = problem.with_window(self.dimension, Window(output + taps - 1, taps))
        return problem.changed(inputs=conv.inputs * window.stride, batch=conv.batch * window.kernel_dilation)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: Convolve) -> NamedTensor:
        window, dense = problem.conv.windows[self.dimension], self.inner(problem).conv.windows[self.dimension]
        i, w, o = (f"{letter}{self.dimension}" for letter in "iwo")
        phases = window.stride * window.kernel_dilation
        x = x.view({i: (-window.low, dense.size * phases, 1)}).split(i, {i: dense.size, "phase": phases})
        if window.stride > 1:
            kernel = kernel.view({w: (0, dense.taps * phases, 1)}).split(w, {w: dense.taps, "phase": phases})
            return convolve(x.merge(("c", "phase"), "c"), kernel.merge(("c", "phase"), "c"))
        y = convolve(x.merge(("n", "phase"), "n"), kernel).split("n", {"n": problem.conv.batch, "phase": phases})
        return y.merge((o, "phase"), o).slice({o: range(window.output)})

    def work(self, problem: Problem) -> list[Work]:
        inner = self.inner(problem)
        strided = problem.conv.windows[self.dimension].stride > 1
        return [
            copy_of(inner, inner.input_order),
            copy_of(inner, inner.kernel_order if strided else inner.result_order),
        ]

    def adds_zeros(self, problem: Problem) -> bool:
        window = problem.conv.windows[self.dimension]
        return window.taps % window.stride != 0
