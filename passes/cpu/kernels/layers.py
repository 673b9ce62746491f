"""What the passes ask of a convolution's kernel, whichever kind it is."""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.passes.conv.problem.task import Problem
from hlopass.passes.cpu.kernels.conv.emit import Convolve
from hlopass.passes.cpu.kernels.dense.gradient import DenseGradient
from hlopass.passes.cpu.kernels.dense.layer import DenseLayer
from hlopass.passes.cpu.runtime.description import calls_of

Layer = Convolve | DenseLayer | DenseGradient


def layer_calls(module: ir.Module) -> list[tuple[ir.OpView, Layer]]:
    return calls_of(module, Convolve, DenseLayer, DenseGradient)  # type: ignore[return-value]


def problem_of(kernel: Layer) -> Problem:
    return kernel.nest.problem if isinstance(kernel, Convolve) else kernel.blocks.problem
