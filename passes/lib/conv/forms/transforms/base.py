"""The interface of a transform: a step of a form that turns a convolution into a simpler one, its *inner* problem.

A new transform needs `inner`, `build`, `work`, a `__str__` for remarks, and a stored name in
`search/tuning/stored_names.py`. It works on `NamedTensor` tensors, whose axes are named as in `problem/task.py`, so one
`build` serves every layout. A `Problem`, from the same file, is a convolution with the order of each tensor's axes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.problem.task import InnerConvolution, Problem
from hlopass.passes.lib.conv.problem.work import MemoryPass, Work, run_length


class Transform(ABC):
    """One step of a form. Subclasses are frozen dataclasses, and `str` describes one in remarks."""

    @abstractmethod
    def inner(self, problem: Problem) -> Problem:
        """Return the simpler problem that is left to compute."""

    @abstractmethod
    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: InnerConvolution) -> NamedTensor:
        """Build the result of `problem`, calling `convolve` to build that of the inner problem."""

    @abstractmethod
    def work(self, problem: Problem) -> list[Work]:
        """Return the work of the data movement that `build` adds, without that of the inner problem."""

    @property
    def adds_results(self) -> bool:
        """Whether the inner results are partial sums, which the transform adds up."""
        return False

    def trips(self, problem: Problem) -> int:
        """Return how many times the inner problem is computed."""
        return 1

    def adds_zeros(self, problem: Problem) -> bool:
        """Return whether the transform multiplies real inputs by zeros of its own, which would spread a NaN."""
        return False


def apply_transforms(
    transforms: Sequence[Transform],
    problem: Problem,
    build_last: Callable[[Problem, NamedTensor, NamedTensor], NamedTensor],
    sum_type: DType,
) -> InnerConvolution:
    """Return a function of the input and the kernel that builds `problem` through the transforms, outermost first.

    `build_last` builds the problem that the last transform leaves, with a result of the dtype `sum_type`.
    """

    def build(x: NamedTensor, kernel: NamedTensor) -> NamedTensor:
        if not transforms:
            return build_last(problem, x, kernel)
        first, *others = transforms
        return first.build(problem, x, kernel, apply_transforms(others, first.inner(problem), build_last, sum_type))

    return InnerConvolution(build, sum_type)


def copy_of(problem: Problem, order: tuple[str, ...]) -> MemoryPass:
    """Return the work of copying one of the problem's tensors, the one with this order of axes."""
    elements = problem.count(order)
    return MemoryPass("copy", elements, row_length=run_length(problem.sizes, order), temporary_elements=elements)
