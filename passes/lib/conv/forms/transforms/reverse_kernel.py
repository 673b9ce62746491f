"""The transform that takes `window_reversal` out of an op.

Every candidate form of such an op starts with it, so that the later steps need not handle reversed windows.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.forms.transforms.base import Transform, copy_of
from hlopass.passes.lib.conv.problem.task import InnerConvolution, Problem
from hlopass.passes.lib.conv.problem.work import Work


@dataclass(frozen=True)
class ReverseKernel(Transform):
    """Replaces each reversed window by a forward one on a reversed kernel."""

    def __str__(self) -> str:
        return "reverse the kernel"

    def inner(self, problem: Problem) -> Problem:
        """Return the problem with no reversed window."""
        windows = tuple(replace(window, reversed=False) for window in problem.conv.windows)
        return Problem(replace(problem.conv, windows=windows), *problem.orders)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: InnerConvolution) -> NamedTensor:
        """Reverse the kernel along the reversed dimensions, and convolve."""
        return convolve(x, kernel.reverse(f"w{d}" for d, w in enumerate(problem.conv.windows) if w.reversed))

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of copying the kernel."""
        return [copy_of(problem, problem.kernel_order)]
