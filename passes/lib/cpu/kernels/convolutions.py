"""Find the convolution kernels in a module, whether they are direct convolutions or implicit GEMMs.

The passes that fuse a convolution with its neighbours use this, and so need not know the kernels' classes.
"""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.kernels.direct.kernel import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.gemm.gradient import GemmGradientKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.runtime.description import calls_of

ConvKernel = DirectConvKernel | GemmConvKernel | GemmGradientKernel


def conv_kernel_calls(module: ir.Module) -> list[tuple[ir.OpView, ConvKernel]]:
    """Return each `custom_call` in the module that runs a convolution kernel, with that kernel."""
    return calls_of(module, DirectConvKernel, GemmConvKernel, GemmGradientKernel)  # type: ignore[return-value]


def problem_of(kernel: ConvKernel) -> Problem:
    """Return the convolution that a kernel computes, with its tensors laid out as the kernel reads and writes them."""
    return kernel.schedule.problem if isinstance(kernel, DirectConvKernel) else kernel.blocking.problem
