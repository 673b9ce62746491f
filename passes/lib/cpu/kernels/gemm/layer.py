"""The implicit GEMM kernel of a layer's output, or of its input's gradient. `layer_task.py` writes its code.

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

from hlopass.passes.lib.cpu.codegen.code import CodeBuilder
from hlopass.passes.lib.cpu.codegen.footprint import convolution_flops
from hlopass.passes.lib.cpu.kernels.direct.epilogue import Epilogue, OperandBroadcast
from hlopass.passes.lib.cpu.kernels.gemm.layer_task import LayerTask, ZeroSkippingLayerTask
from hlopass.passes.lib.cpu.kernels.gemm.microkernel import GemmBlocking
from hlopass.passes.lib.cpu.kernels.gemm.positions import TAP_WEIGHTS, layer_task_grid, tap_offsets
from hlopass.passes.lib.cpu.kernels.gemm.reduction import ReductionSplit
from hlopass.passes.lib.cpu.runtime.description import Kernel


@dataclass(frozen=True)
class GemmConvKernel(Kernel):
    """Computes `blocking.problem`, whose input has its features innermost, and applies `epilogue` to the sums."""

    blocking: GemmBlocking
    examples: int
    """How many examples the tables of positions cover. It divides the batch, and the tables are reused for the rest."""
    is_packed: bool = False
    """Whether the weights were packed at compile time, and so arrive as `pack_weights` returns them."""
    epilogue: Epilogue = field(default_factory=Epilogue)

    accepts_16_bit = True

    @property
    def elements(self) -> list[int]:
        """Return the sizes of the input, the weights, the epilogue's operands and the result."""
        problem = self.blocking.problem
        x, weights, y = map(problem.count, problem.orders)
        if self.is_packed:
            # The features in which the last panel overlaps the one before are stored twice.
            weights = weights // problem.conv.outputs * self.blocking.panel_count * self.blocking.panel_width
        return [x, weights, *(broadcast.count for broadcast in self.epilogue.broadcasts), y]

    @property
    def flops(self) -> int:
        """Return the convolution's flops, without the epilogue's."""
        return convolution_flops(self.blocking.problem.conv)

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

    def suits(self, broadcast: OperandBroadcast) -> bool:
        """Return whether the epilogue can read an operand that is broadcast like this.

        For each row, the operand must have either a value for every output feature, or one value for them all.
        """
        if broadcast.count == 1:
            return True
        # Element `i` of the result uses element `i // repeats % count` of the operand. So the operand either advances
        # with the result for `count` elements, or stays the same for `repeats` of them. Such a run must be whole rows.
        run_length = broadcast.count if broadcast.repeats == 1 else broadcast.repeats
        return run_length % self.blocking.problem.conv.outputs == 0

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
        task_class = ZeroSkippingLayerTask if self.blocking.skips_zeros else LayerTask
        task_class(code, self.blocking, self.examples, self.epilogue, is_packed=self.is_packed).emit()
