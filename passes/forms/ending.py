"""What a form ends in: ops that the platform runs well."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from jax.extend.mlir import ir

from hlopass.dialect_utils._named import Named
from hlopass.dialect_utils._numbers import NumberType
from hlopass.passes.forms.problem import Problem
from hlopass.passes.forms.work import Work


@dataclass(frozen=True)
class Arithmetic:
    """Products take operands of `operand_type`, and are added up in `sum_type`."""

    operand_type: NumberType
    sum_type: NumberType
    precision: ir.Attribute | None


class Ending(ABC):
    """`str` of an ending describes it to the user, and names it in the tuning file."""

    @abstractmethod
    def build(self, problem: Problem, x: Named, kernel: Named, arithmetic: Arithmetic) -> Named:
        """The result, in the sum's type and in any order of axes."""

    @abstractmethod
    def work(self, problem: Problem) -> list[Work]:
        """All that it takes, the way to the result's order of axes included."""

    def adds_zeros(self, problem: Problem) -> bool:
        """Whether the ending multiplies real inputs by zeros of its own, which would spread a NaN."""
        return False


@dataclass(frozen=True)
class Zeros(Ending):
    """For a convolution of empty tensors, or of nothing but padding."""

    def __str__(self) -> str:
        return "zeros, as no input is read"

    def build(self, problem: Problem, x: Named, kernel: Named, arithmetic: Arithmetic) -> Named:
        return Named.zeros(problem.shape(problem.result_order), arithmetic.sum_type.to_ir())

    def work(self, problem: Problem) -> list[Work]:
        return []
