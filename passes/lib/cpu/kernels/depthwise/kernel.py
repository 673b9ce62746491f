"""The kernels of a depthwise layer and of its weights' gradient. The package's docstring draws their loops."""

from __future__ import annotations

from dataclasses import dataclass, field

from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder
from hlopass.passes.lib.cpu.codegen.footprint import convolution_flops
from hlopass.passes.lib.cpu.kernels.depthwise.task import OutputTask, WeightGradientTask
from hlopass.passes.lib.cpu.kernels.depthwise.tiling import DepthwiseTiling
from hlopass.passes.lib.cpu.kernels.fused_ops import Epilogue, FusedLayer, Prologue
from hlopass.passes.lib.cpu.runtime.description import Kernel


@dataclass(frozen=True)
class DepthwiseKernel(FusedLayer, Kernel):
    """Computes a depthwise layer's output or its input's gradient, and applies `epilogue` to the sums."""

    tiling: DepthwiseTiling
    epilogue: Epilogue = field(default_factory=Epilogue)
    prologue: Prologue = field(default_factory=Prologue)
    """Only a staged input may have one."""

    accepts_16_bit = True

    @property
    def problem(self) -> Problem:
        """Return the convolution that the tiling is for."""
        return self.tiling.problem

    @property
    def sums_shape(self) -> tuple[int, int, int]:
        """Return the shape of the epilogue's partial sums: by example, by band, and by channel."""
        return self.tiling.examples, self.tiling.bands, self.tiling.channels

    @property
    def tasks(self) -> int:
        """Return the number of tasks: one for each band of each example, and each block."""
        return self.tiling.examples * self.tiling.bands * self.tiling.blocks

    def generate(self, code: CodeBuilder) -> None:
        """Emit the code of one task."""
        OutputTask(code, self.dtype, self.tiling, self.prologue, self.epilogue).emit()


@dataclass(frozen=True)
class DepthwiseGradientKernel(Kernel):
    """Computes the gradient of a depthwise layer's weights. The caller adds up the bands' partial results."""

    tiling: DepthwiseTiling
    prologue: Prologue = field(default_factory=Prologue)
    """It is applied to the layer's input, which must then be staged."""

    accepts_16_bit = True

    @property
    def elements(self) -> list[int]:
        """Return the sizes of the layer's input, the cotangent, the prologue's operands, and all partial results."""
        x, cotangent, gradient = map(self.tiling.problem.count, self.tiling.problem.orders)
        return [x, cotangent, *self.prologue.elements, gradient * self.tiling.bands]

    @property
    def flops(self) -> int:
        """Return the convolution's flops."""
        return convolution_flops(self.tiling.problem.conv)

    @property
    def tasks(self) -> int:
        """Return the number of tasks: one for each band and block."""
        return self.tiling.bands * self.tiling.blocks

    def generate(self, code: CodeBuilder) -> None:
        """Emit the code of one task."""
        WeightGradientTask(code, self.dtype, self.tiling, self.prologue).emit()
