"""What the passes ask of a convolution kernel, whether it is a direct convolution, an implicit GEMM or depthwise.

The passes that fuse a convolution with its neighbours use this, and so need not know the kernels' classes.
"""

from __future__ import annotations

import typing
from dataclasses import replace

from jax.extend.mlir import ir

from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.conv.problem.work import Counts
from hlopass.passes.lib.cpu.kernels.cost_weights import weights_for
from hlopass.passes.lib.cpu.kernels.depthwise import estimate as depthwise_estimate
from hlopass.passes.lib.cpu.kernels.depthwise.kernel import DepthwiseGradientKernel, DepthwiseKernel
from hlopass.passes.lib.cpu.kernels.depthwise.tiling import plan_tiling, staged
from hlopass.passes.lib.cpu.kernels.direct import estimate as direct_estimate
from hlopass.passes.lib.cpu.kernels.direct.kernel import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.fused_ops import Prologue
from hlopass.passes.lib.cpu.kernels.gemm import estimate as gemm_estimate
from hlopass.passes.lib.cpu.kernels.gemm.blocking import plan_gemm_kernel
from hlopass.passes.lib.cpu.kernels.gemm.gradient import GemmGradientKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.runtime.description import calls_of

# These go through their result by rows of features, and so can apply any epilogue (`fused_rows.py`).
RowKernel = GemmConvKernel | DepthwiseKernel
# These compute the gradient of a layer's weights, and take no epilogue.
GradientKernel = GemmGradientKernel | DepthwiseGradientKernel
ConvKernel = DirectConvKernel | RowKernel | GradientKernel


def conv_kernel_calls(module: ir.Module) -> list[tuple[ir.OpView, ConvKernel]]:
    """Return each `custom_call` in the module that runs a convolution kernel, with that kernel."""
    return calls_of(module, *typing.get_args(ConvKernel))


def plain_conv_calls(module: ir.Module) -> list[tuple[ir.OpView, ConvKernel]]:
    """Return those of `conv_kernel_calls` that have no prologue, and store one full-size result."""

    def is_plain(kernel: ConvKernel) -> bool:
        has_sums = isinstance(kernel, RowKernel) and kernel.epilogue.sums > 0
        has_prologue = not isinstance(kernel, DirectConvKernel) and not kernel.prologue.is_empty
        return kernel.result_count == 1 and not has_sums and not has_prologue

    return [(op, kernel) for op, kernel in conv_kernel_calls(module) if is_plain(kernel)]


def problem_of(kernel: ConvKernel) -> Problem:
    """Return the convolution that a kernel computes, with its tensors laid out as the kernel reads and writes them."""
    if isinstance(kernel, DirectConvKernel):
        return kernel.schedule.problem
    if isinstance(kernel, DepthwiseKernel | DepthwiseGradientKernel):
        return kernel.tiling.problem
    return kernel.blocking.problem


def run_counts(kernel: ConvKernel) -> Counts:
    """Return the counts of a kernel's work for the cost model. Its prologue and its epilogue are not counted."""
    if isinstance(kernel, DirectConvKernel):
        return direct_estimate.run_counts(kernel.schedule, Machine.for_width(kernel.bits), _element_bytes(kernel))
    if isinstance(kernel, DepthwiseKernel | DepthwiseGradientKernel):
        return depthwise_estimate.run_counts(kernel.tiling, _element_bytes(kernel))
    return gemm_estimate.run_counts(kernel)


def estimated_seconds(kernel: ConvKernel) -> float:
    """Estimate how long a kernel's convolution takes on one core."""
    return weights_for(kernel.bits).seconds(run_counts(kernel))


def as_host(kernel: ConvKernel) -> RowKernel | GradientKernel | None:
    """Return a kernel that has the same buffers and results, and could take in a norm. Return None if there is none.

    That is the kernel itself, unless it is a direct convolution.
    """
    if not isinstance(kernel, DirectConvKernel):
        return kernel
    problem = kernel.schedule.problem
    parts = kernel.schedule.parts
    machine = Machine.for_width(kernel.bits)
    host: RowKernel | GradientKernel | None = None
    if tiling := plan_tiling(problem, machine, _element_bytes(kernel)):
        if tiling.is_gradient:
            # Its bands are its parts, and fewer than planned would make the sums longer.
            tiling = replace(tiling, bands=parts) if parts >= tiling.bands else tiling
        host = (DepthwiseGradientKernel if tiling.is_gradient else DepthwiseKernel)(kernel.dtype, kernel.bits, tiling)
    elif kernel.dtype == "f32":
        host = plan_gemm_kernel(problem, machine, operand_dtype="")
    if isinstance(host, GemmGradientKernel):
        host = replace(host, parts=parts)
    if isinstance(host, RowKernel):
        broadcasts = kernel.epilogue.broadcasts
        follows = all(broadcast.follows_rows(host.sums_shape[-1]) for broadcast in broadcasts)
        host = replace(host, epilogue=kernel.epilogue) if follows else None
    return host if host is not None and problem_of(host) == problem and host.elements == kernel.elements else None


def with_prologue(kernel: ConvKernel, prologue: Prologue) -> RowKernel | GradientKernel | None:
    """Return the kernel with a prologue, or None if it cannot apply one, or has one already."""
    if isinstance(kernel, DirectConvKernel) or not kernel.prologue.is_empty:
        return None
    if isinstance(kernel, GemmConvKernel | GemmGradientKernel):
        return replace(kernel, prologue=prologue) if kernel.takes_prologue else None
    tiling = staged(kernel.tiling, _element_bytes(kernel))
    return None if tiling is None else replace(kernel, tiling=tiling, prologue=prologue)


def _element_bytes(kernel: ConvKernel) -> int:
    """Return the size of the type that a kernel computes in."""
    return int(kernel.dtype[1:]) // 8
