"""The interface of a base lowering: the last part of a form, which emits ops that the platform runs well.

A new lowering needs `build`, `work`, a `__str__` for remarks, and a stored name in `search/tuning/stored_names.py`.
"""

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
    """How a lowering multiplies: its products take operands of `operand_type`, and are accumulated in `sum_type`."""

    operand_type: DType
    sum_type: DType
    precision: Precision

    @property
    def precision_config(self) -> ir.Attribute | None:
        """The `precision_config` attribute for the lowering's products."""
        return precision_config(self.precision)


def precision_config(precision: Precision) -> ir.Attribute | None:
    """Build the `precision_config` attribute of a convolution or a `dot_general`. None gives no attribute."""
    return None if precision is None else ir.ArrayAttr.get(list(map(stablehlo.PrecisionAttr.get, precision)))


class BaseLowering(ABC):
    """A way to compute a problem directly. Subclasses are frozen dataclasses, and `str` describes one in remarks."""

    groups_outermost: ClassVar[bool] = False
    """Whether the lowering puts the groups outermost, which makes them the cheapest axis to tile."""
    multiplies_matrices: ClassVar[bool] = False
    """Whether its products run on a matrix unit, which takes 16-bit operands and accumulates in a wider dtype."""
    is_tiled_for_caches: ClassVar[bool] = True
    """Whether a tile loop around it may gain by keeping its temporaries in a cache."""
    rounds_sums: ClassVar[bool] = False
    """Whether it rounds its sums to the operands' dtype, though it accumulates them in a wider one."""

    counts_conversions: ClassVar[bool] = False
    """Whether `work` itself counts the conversions of 16-bit operands and results, since it may not need them.

    Otherwise `Form.stages` adds them.
    """

    @property
    def adds_results(self) -> bool:
        """Whether its products give partial sums, which later ops add up."""
        return False

    @property
    def needs_whole_kernel(self) -> bool:
        """Whether it refers to elements of the kernel by index, so that no loop may tile the features or the taps."""
        return False

    @abstractmethod
    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """Build the problem's result, in `arithmetic.sum_type` and with its axes in any order."""

    @abstractmethod
    def work(self, problem: Problem) -> list[Work]:
        """Return all the work of `build`, including the transpose to the result's order of axes."""

    def adds_zeros(self, problem: Problem) -> bool:
        """Return whether the lowering multiplies real inputs by zeros of its own, which would spread a NaN."""
        return False


@dataclass(frozen=True)
class Zeros(BaseLowering):
    """A constant zero result, for a convolution of empty tensors or of nothing but padding."""

    def __str__(self) -> str:
        return "zeros, as no input is read"

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """Build the constant."""
        return NamedTensor.zeros(problem.shape(problem.result_order), arithmetic.sum_type.to_ir())

    def work(self, problem: Problem) -> list[Work]:
        """Return no work."""
        return []
