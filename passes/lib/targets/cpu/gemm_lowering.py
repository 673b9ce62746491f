"""The ending that calls a kernel of packed panels, for a wide dense layer or one of narrow floats."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import F32
from hlopass.dialect_utils.ir.ops import is_op, is_plain
from hlopass.dialect_utils.tensor.named import Named
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.conv.problem.work import Generated, Sweep, Work
from hlopass.passes.lib.cpu.kernels.direct.search import merge_dimensions
from hlopass.passes.lib.cpu.kernels.gemm import blocking
from hlopass.passes.lib.cpu.kernels.gemm.blocking import GemmKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import CALL_SECONDS
from hlopass.passes.lib.targets.cpu.direct_lowering import (
    GeneratedKernel,
    absorb_reverse,
    build_kernel,
    transposes,
    unmerged,
)


@dataclass(frozen=True)
class PackedPanels(BaseLowering):
    """If a loop around it leaves too few features, a nest stands in."""

    machine: Machine
    narrow: str
    """The type of the operands, unless that is float32."""
    skips_zeros: bool = False

    counts_conversions = True
    is_cut_for_caches = False

    def __str__(self) -> str:
        return "generated kernel, packed panels" + ", skipping the input's zeros" * self.skips_zeros

    def kernel(self, problem: Problem) -> GemmKernel | None:
        return _kernel(problem, self.machine, self.narrow, self.skips_zeros)

    def is_best(self, problem: Problem) -> bool:
        return (kernel := self.kernel(problem)) is not None and blocking.beats_direct(kernel)

    def rearranges(self, problem: Problem) -> bool:
        return (kernel := self.kernel(problem)) is not None and bool(
            transposes(merge_dimensions(problem), kernel.blocking.problem)
        )

    def work(self, problem: Problem) -> list[Work]:
        if (kernel := self.kernel(problem)) is None:
            return self._nest.work(problem)
        count = problem.count(problem.result_order)
        parts = kernel.elements[-1] * (kernel.elements[-1] > count)
        generated = Generated(CALL_SECONDS + blocking.seconds(kernel), blocking.COMPILE_SECONDS, parts)
        return [
            *transposes(merge_dimensions(problem), kernel.blocking.problem),
            generated,
            *[Sweep("copy", parts, count)] * bool(parts),
        ]

    def build(self, problem: Problem, x: Named, kernel: Named, arithmetic: Arithmetic) -> Named:
        if (call := self.kernel(problem)) is None:
            return self._nest.build(problem, x, kernel, arithmetic)
        inner, kernel = absorb_reverse(problem, call.blocking.problem, kernel)
        call = replace(call, blocking=replace(call.blocking, problem=inner))
        if not isinstance(call, GemmConvKernel):
            return build_kernel(call, problem, inner, [x, kernel], call.parts)
        kernel = Named(Tensor(_before_rounding(kernel.source.value)), kernel.sizes)
        # Panels that are packed while compiling are read as they are, so they hold float32, unrounded.
        if not self.narrow and (weights := _constant(kernel, problem, inner)) is not None:
            call = replace(call, is_packed=True)
            return build_kernel(call, problem, inner, [x, Tensor.constant(call.pack_weights(weights))], 1)
        return build_kernel(call, problem, inner, [x, kernel], 1)

    @property
    def _nest(self) -> GeneratedKernel:
        return GeneratedKernel(self.machine, F32, "f", self.narrow)


@functools.lru_cache(maxsize=4096)
def _kernel(problem: Problem, machine: Machine, narrow: str, skips_zeros: bool) -> GemmKernel | None:
    return blocking.plan_gemm_kernel(merge_dimensions(problem), machine, narrow, skips_zeros)


def _before_rounding(weights: ir.Value) -> ir.Value:
    """The kernel rounds float32 weights as it packs them."""
    op = weights.owner
    is_rounded = is_op(op, stablehlo.ConvertOp) and is_plain(op) and str(op.operand.type.element_type) == "f32"
    return op.operand if is_rounded else weights


def _constant(kernel: Named, problem: Problem, inner: Problem) -> np.ndarray | None:
    """The weights as `inner` orders them, if they are a constant that nothing else reads, and so is not held twice."""
    op = kernel.source.value.owner
    if not is_op(op, stablehlo.ConstantOp) or len(list(op.result.uses)) > 1:
        return None
    if not isinstance(op.value, ir.DenseElementsAttr) or op.value.is_splat:
        return None
    names, order = list(kernel.sizes), unmerged(inner.kernel_order, problem)
    weights = np.asarray(op.value).reshape(list(kernel.sizes.values()))
    return weights.transpose(sorted(range(len(names)), key=lambda axis: (*order, names[axis]).index(names[axis])))
