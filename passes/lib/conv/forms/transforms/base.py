"""What every move states."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.problem.task import Convolve, Problem
from hlopass.passes.lib.conv.problem.work import Sweep, Work, run_length


class Transform(ABC):
    """`str` of a move describes it to the user, and names it in the tuning file."""

    @abstractmethod
    def inner(self, problem: Problem) -> Problem:
        """What is left to compute."""

    @abstractmethod
    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: Convolve) -> NamedTensor:
        """The result of `problem`, given a way to compute the inner one."""

    @abstractmethod
    def work(self, problem: Problem) -> list[Work]:
        """The data movement."""

    @property
    def adds_results(self) -> bool:
        """Whether the inner results are partial sums."""
        return False

    def trips(self, problem: Problem) -> int:
        """How often the inner problem is computed."""
        return 1

    def adds_zeros(self, problem: Problem) -> bool:
        """Whether the move multiplies real inputs by zeros of its own, which would spread a NaN."""
        return False


def after_moves(
    moves: Sequence[Transform],
    problem: Problem,
    finish: Callable[[Problem, NamedTensor, NamedTensor], NamedTensor],
    sum_type: DType,
) -> Convolve:
    """Computes `problem` by the moves, and by `finish` what they leave."""

    def build(x: NamedTensor, kernel: NamedTensor) -> NamedTensor:
        if not moves:
            return finish(problem, x, kernel)
        return moves[0].build(problem, x, kernel, after_moves(moves[1:], moves[0].inner(problem), finish, sum_type))

    return Convolve(build, sum_type)


def copy_of(problem: Problem, order: tuple[str, ...]) -> Sweep:
    elements = problem.count(order)
    return Sweep("copy", elements, run_length(problem.sizes, order), elements)
