"""The base lowering that computes a convolution with a generated implicit GEMM kernel.

Such a kernel packs its operands into panels, as a BLAS does, and suits ungrouped layers with many features or with
16-bit floats. This file tells the convolution planner what it costs, and builds its call. The kernels, and the choice
of their blocking, are in `passes/lib/cpu/kernels/gemm/`.

In `build` and `_constant_weights`, `kernel` is the convolution's second operand, and the generated kernel is `call`.
The `inner` problem is the one that the generated kernel sees, with its own layouts and perhaps merged dimensions.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import F32
from hlopass.dialect_utils.ir.ops import is_op, is_safe_to_replace
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.conv.problem.work import Work
from hlopass.passes.lib.cpu.kernels.direct.search import merge_dimensions
from hlopass.passes.lib.cpu.kernels.gemm import blocking
from hlopass.passes.lib.cpu.kernels.gemm.blocking import GemmKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.targets.cpu.direct_lowering import DirectConvolution
from hlopass.passes.lib.targets.cpu.kernel_calls import absorb_reverse, build_kernel_call, layout_work, unmerge_order
from hlopass.passes.lib.targets.cpu.kernel_choice import beats_direct, kernel_work


@dataclass(frozen=True)
class ImplicitGemm(BaseLowering):
    """An implicit GEMM kernel. If tiling leaves too few features for one, a direct convolution stands in."""

    machine: Machine
    narrow: str
    """The operands' type if it is a 16-bit float, and otherwise empty."""
    skips_zeros: bool = False
    """Whether the kernel skips the zeros of its input, such as a ReLU leaves."""

    counts_conversions = True
    is_tiled_for_caches = False

    def __str__(self) -> str:
        return "generated kernel, implicit GEMM" + (", skipping the input's zeros" if self.skips_zeros else "")

    def kernel(self, problem: Problem) -> GemmKernel | None:
        """Return the kernel for a problem, or None if the implicit GEMM cannot take it."""
        return _gemm_kernel(problem, self.machine, self.narrow, self.skips_zeros)

    def is_best(self, problem: Problem) -> bool:
        """Tell whether the kernel is to be preferred to every direct convolution."""
        if (kernel := self.kernel(problem)) is None:
            return False
        if self.skips_zeros:
            return blocking.is_worth_skipping(kernel)
        return blocking.suits_16_bit(kernel) if self.narrow else beats_direct(kernel, problem, self._direct)

    def rearranges(self, problem: Problem) -> bool:
        """Tell whether the kernel needs an operand or its result transposed."""
        return (kernel := self.kernel(problem)) is not None and bool(
            layout_work(merge_dimensions(problem), kernel.blocking.problem)
        )

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of the kernel and of the transposes around it."""
        if (kernel := self.kernel(problem)) is None:
            return self._direct.work(problem)
        return kernel_work(problem, kernel)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """Build the call of the kernel. Constant weights are packed now, so that no run has to."""
        if (call := self.kernel(problem)) is None:
            return self._direct.build(problem, x, kernel, arithmetic)
        inner, kernel = absorb_reverse(problem, call.blocking.problem, kernel)
        call = replace(call, blocking=replace(call.blocking, problem=inner))
        if not isinstance(call, GemmConvKernel):
            # This is a kernel gradient, whose second operand is not weights.
            return build_kernel_call(call, problem, inner, [x, kernel], call.parts)
        kernel = NamedTensor(Tensor(_before_rounding(kernel.source.value)), kernel.sizes)
        # Panels that are packed while compiling are read as they are, so they hold float32, unrounded.
        if not self.narrow and (weights := _constant_weights(kernel, problem, inner)) is not None:
            call = replace(call, is_packed=True)
            return build_kernel_call(call, problem, inner, [x, Tensor.constant(call.pack_weights(weights))], parts=1)
        return build_kernel_call(call, problem, inner, [x, kernel], parts=1)

    @property
    def _direct(self) -> DirectConvolution:
        """The direct convolution that stands in, which vectorises along the output features."""
        return DirectConvolution(self.machine, F32, "f", self.narrow)


@functools.lru_cache(maxsize=4096)
def _gemm_kernel(problem: Problem, machine: Machine, narrow: str, skips_zeros: bool) -> GemmKernel | None:
    """Choose a kernel's blocking. The planner asks for it many times, so it is cached."""
    return blocking.plan_gemm_kernel(merge_dimensions(problem), machine, narrow, skips_zeros)


def _before_rounding(weights: ir.Value) -> ir.Value:
    """Look through a conversion of float32 weights to 16 bits, since the kernel rounds them itself as it packs them."""
    op = weights.owner
    is_rounded = (
        is_op(op, stablehlo.ConvertOp) and is_safe_to_replace(op) and str(op.operand.type.element_type) == "f32"
    )
    return op.operand if is_rounded else weights


def _constant_weights(kernel: NamedTensor, problem: Problem, inner: Problem) -> np.ndarray | None:
    """Return the weights in the axis order of `inner` if they are a constant, or else None.

    A constant with another user is not taken, since the program would then hold the weights twice.
    """
    op = kernel.source.value.owner
    if not is_op(op, stablehlo.ConstantOp) or len(list(op.result.uses)) > 1:
        return None
    if not isinstance(op.value, ir.DenseElementsAttr) or op.value.is_splat:
        return None
    names = list(kernel.sizes)
    order = unmerge_order(inner.kernel_order, problem)
    weights = np.asarray(op.value).reshape(list(kernel.sizes.values()))
    # An axis that `order` lacks goes last.
    places = [order.index(name) if name in order else len(order) for name in names]
    return weights.transpose(sorted(range(len(names)), key=lambda axis: places[axis]))
