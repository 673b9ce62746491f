"""What the passes ask of a convolution's kernel, whichever kind it is."""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.kernels.direct.emit import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.gemm.gradient import GemmGradientKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.runtime.description import calls_of

Layer = DirectConvKernel | GemmConvKernel | GemmGradientKernel


def layer_calls(module: ir.Module) -> list[tuple[ir.OpView, Layer]]:
    return calls_of(module, DirectConvKernel, GemmConvKernel, GemmGradientKernel)  # type: ignore[return-value]


def problem_of(kernel: Layer) -> Problem:
    return kernel.schedule.problem if isinstance(kernel, DirectConvKernel) else kernel.blocks.problem
