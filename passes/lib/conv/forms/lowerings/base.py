"""What a form ends in: ops that the platform runs well."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.problem.task import Precision, Problem
from hlopass.passes.lib.conv.problem.work import Work


@dataclass(frozen=True)
class Arithmetic:
    """Products take operands of `operand_type`, and are added up in `sum_type`."""

    operand_type: DType
    sum_type: DType
    precision: Precision

    @property
    def precision_config(self) -> ir.Attribute | None:
        return precision_config(self.precision)


def precision_config(precision: Precision) -> ir.Attribute | None:
    """Builds the attribute of that name."""
    return None if precision is None else ir.ArrayAttr.get(list(map(stablehlo.PrecisionAttr.get, precision)))


class BaseLowering(ABC):
    """`str` of an ending describes it to the user, and names it in the tuning file."""

    groups_outermost: ClassVar[bool] = False
    """Whether it moves the groups outermost, where they are the cheapest axis to cut."""
    multiplies_matrices: ClassVar[bool] = False
    """Whether its products run on a matrix unit, which takes narrow operands and adds them up in a wide type."""
    is_cut_for_caches: ClassVar[bool] = True
    """Whether a loop around it may gain by keeping its temporaries in a cache."""
    rounds_sums: ClassVar[bool] = False
    """Whether it gives its sums in the operands' type, though it takes them in a wider one."""

    counts_conversions: ClassVar[bool] = False
    """Whether its `work` has the conversions of narrow operands and results, as it may not need them."""

    @property
    def adds_results(self) -> bool:
        """Whether the results of its products are partial sums."""
        return False

    @property
    def needs_whole_kernel(self) -> bool:
        """Whether it names elements of the kernel, so that no loop may cut the kernel's features or taps."""
        return False

    @abstractmethod
    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """The result, in the sum's type and in any order of axes."""

    @abstractmethod
    def work(self, problem: Problem) -> list[Work]:
        """All that it takes, the way to the result's order of axes included."""

    def adds_zeros(self, problem: Problem) -> bool:
        """Whether the ending multiplies real inputs by zeros of its own, which would spread a NaN."""
        return False


@dataclass(frozen=True)
class Zeros(BaseLowering):
    """For a convolution of empty tensors, or of nothing but padding."""

    def __str__(self) -> str:
        return "zeros, as no input is read"

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        return NamedTensor.zeros(problem.shape(problem.result_order), arithmetic.sum_type.to_ir())

    def work(self, problem: Problem) -> list[Work]:
        return []
