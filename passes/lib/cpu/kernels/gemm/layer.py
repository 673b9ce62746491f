"""The implicit GEMM kernel of a layer's output, or of its input's gradient. Its tasks write its code.

In the matrix product, the *rows* are the output positions of all examples, and the *columns* are the output features.
The *terms* of each sum are the taps times the input features, and are split into *blocks*. A *tile* is the few rows
whose sums are in registers, and a *panel* is the packed weights of a few vectors of columns. The package's docstring
has the loop nest.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder
from hlopass.passes.lib.cpu.kernels.fused_ops import Epilogue, FusedLayer, Prologue
from hlopass.passes.lib.cpu.kernels.gemm.dense_task import DenseLayerTask
from hlopass.passes.lib.cpu.kernels.gemm.layer_task import LayerPlan
from hlopass.passes.lib.cpu.kernels.gemm.microkernel import GemmBlocking
from hlopass.passes.lib.cpu.kernels.gemm.positions import TAP_WEIGHTS, layer_task_grid, tap_offsets
from hlopass.passes.lib.cpu.kernels.gemm.reduction import ReductionSplit
from hlopass.passes.lib.cpu.kernels.gemm.skipping_task import ZeroSkippingLayerTask
from hlopass.passes.lib.cpu.runtime.description import Kernel


@dataclass(frozen=True)
class GemmConvKernel(FusedLayer, Kernel):
    """Computes `blocking.problem`, whose input has its features innermost, and applies `epilogue` to the sums."""

    blocking: GemmBlocking
    examples: int
    """How many examples the tables of positions cover. It divides the batch, and the tables are reused for the rest."""
    is_packed: bool = False
    """Whether the weights were packed at compile time, and so arrive as `pack_weights` returns them."""
    epilogue: Epilogue = field(default_factory=Epilogue)
    prologue: Prologue = field(default_factory=Prologue)
    """Only a layer that `takes_prologue` may have one."""

    accepts_16_bit = True

    @property
    def problem(self) -> Problem:
        """Return the convolution that the blocking is for."""
        return self.blocking.problem

    @property
    def weight_elements(self) -> int:
        """Return the size of the weights. If they are packed, the features where two panels overlap count twice."""
        weights = super().weight_elements
        if not self.is_packed:
            return weights
        return weights // self.problem.conv.outputs * self.blocking.panel_count * self.blocking.panel_width

    @property
    def sums_shape(self) -> tuple[int, int, int]:
        """Return the shape of the epilogue's partial sums: by range of `examples`, by chunk, and by feature."""
        grid = self.task_grid
        return grid["examples"], grid["chunk"], self.blocking.problem.conv.outputs

    @property
    def takes_prologue(self) -> bool:
        """Return whether the layer is pointwise and in float32. It would evaluate a prologue for each tap."""
        windows = self.blocking.problem.conv.windows
        is_pointwise = all(w.taps == w.input_dilation == 1 and w.low == 0 and w.high <= 0 for w in windows)
        return is_pointwise and not self.blocking.operand_dtype

    @property
    def tasks(self) -> int:
        """Return the number of tasks in `task_grid`."""
        return math.prod(self.task_grid.values())

    @property
    def task_grid(self) -> dict[str, int]:
        """Return the grid of the tasks: by range of `examples`, by chunk of tiles, and by group of panels."""
        return layer_task_grid(self.blocking, self.examples)

    @property
    def mean_depth(self) -> float:
        """Return the mean number of terms in a block."""
        taps, tap_blocks, features, feature_blocks = cast(tuple[int, ...], ReductionSplit.plan(self.blocking))
        return taps * features / (tap_blocks * feature_blocks)

    def pack_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return constant weights as panels, in the shape `(panels, taps * input features, panel_width)`."""
        blocking = self.blocking
        conv = blocking.problem.conv
        _, weight_strides, _ = blocking.problem.strides
        # The offset in the flat weights of each term, by tap and input feature, for column 0.
        term_offsets = np.add.outer(
            tap_offsets(blocking.problem)[:, TAP_WEIGHTS], np.arange(conv.inputs) * weight_strides["c"]
        )
        width = blocking.panel_width
        # The last panel is moved back to end at the last column, so it may overlap the one before.
        first_columns = np.minimum(np.arange(blocking.panel_count) * width, conv.outputs - width)
        columns = np.add.outer(first_columns, np.arange(width))
        # The shapes (terms, 1) and (panels, 1, width) broadcast to (panels, terms, width).
        offsets = term_offsets.reshape(-1, 1) + columns[:, None] * weight_strides["f"]
        return weights.ravel()[offsets]

    def generate(self, code: CodeBuilder) -> None:
        """Emit the code of one task."""
        task_class = ZeroSkippingLayerTask if self.blocking.skips_zeros else DenseLayerTask
        task_class(code, LayerPlan(self.blocking, self.examples, self.is_packed, self.epilogue, self.prologue)).emit()
