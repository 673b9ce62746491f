"""The base lowering that computes a depthwise convolution with its own generated kernels.

This file tells the convolution planner what they cost, and builds their calls. The kernels, and the choice of their
tiling, are in `passes/lib/cpu/kernels/depthwise/`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.conv.problem.work import Work
from hlopass.passes.lib.cpu.kernels.depthwise.kernel import DepthwiseGradientKernel, DepthwiseKernel
from hlopass.passes.lib.cpu.kernels.depthwise.tiling import plan_tiling
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.targets.cpu.direct_lowering import DirectConvolution
from hlopass.passes.lib.targets.cpu.kernel_calls import absorb_reverse, build_kernel_call
from hlopass.passes.lib.targets.cpu.kernel_choice import beats_direct, kernel_work


@dataclass(frozen=True)
class DepthwiseConvolution(BaseLowering):
    """A depthwise kernel. If tiling leaves a problem that it cannot take, a direct convolution stands in."""

    machine: Machine
    dtype: DType
    """The type that the kernel computes in."""
    narrow: str = ""
    """The operands' type if it is a 16-bit float, and otherwise empty."""

    counts_conversions = True
    is_tiled_for_caches = False

    def __str__(self) -> str:
        return "generated kernel, depthwise"

    def kernel(self, problem: Problem) -> DepthwiseKernel | DepthwiseGradientKernel | None:
        """Return the kernel for a problem, or None if it is not depthwise with its channels innermost."""
        tiling = plan_tiling(problem, self.machine, self.dtype.bytes)
        if tiling is None:
            return None
        kind = DepthwiseGradientKernel if tiling.is_gradient else DepthwiseKernel
        return kind(self.dtype.name, self.machine.bits, tiling)

    def is_best(self, problem: Problem) -> bool:
        """Tell whether the kernel is to be preferred to every direct convolution."""
        return (kernel := self.kernel(problem)) is not None and beats_direct(kernel, problem, self._direct)

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of the kernel, and of any transpose of the weights."""
        kernel = self.kernel(problem)
        return self._direct.work(problem) if kernel is None else kernel_work(problem, kernel)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """Build the call of the kernel. `kernel` is the convolution's second operand."""
        if (call := self.kernel(problem)) is None:
            return self._direct.build(problem, x, kernel, arithmetic)
        tiling = call.tiling
        if tiling.is_gradient:
            return build_kernel_call(call, problem, tiling.problem, [x, kernel], tiling.bands)
        inner, kernel = absorb_reverse(problem, tiling.problem, kernel)
        call = replace(call, tiling=replace(tiling, problem=inner))
        return build_kernel_call(call, problem, inner, [x, kernel], parts=1)

    @property
    def _direct(self) -> DirectConvolution:
        """The direct convolution that stands in, which vectorises along the groups."""
        return DirectConvolution(self.machine, self.dtype, "g", self.narrow)
