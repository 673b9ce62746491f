"""The move that takes the reversal out of a window."""

from __future__ import annotations

from dataclasses import dataclass, replace

from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.forms.transforms.base import Transform, copy_of
from hlopass.passes.lib.conv.problem.task import Convolve, Problem
from hlopass.passes.lib.conv.problem.work import Work


@dataclass(frozen=True)
class Unreverse(Transform):
    """A reversed window is a plain one on a reversed kernel."""

    def __str__(self) -> str:
        return "reverse the kernel"

    def inner(self, problem: Problem) -> Problem:
        windows = tuple(replace(window, reversed=False) for window in problem.conv.windows)
        return Problem(replace(problem.conv, windows=windows), *problem.orders)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: Convolve) -> NamedTensor:
        return convolve(x, kernel.reverse(f"w{d}" for d, w in enumerate(problem.conv.windows) if w.reversed))

    def work(self, problem: Problem) -> list[Work]:
        return [copy_of(problem, problem.kernel_order)]
