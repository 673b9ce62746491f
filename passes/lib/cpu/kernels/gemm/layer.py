"""The kernel of a wide layer's output, or of its input's gradient. The input has its features innermost."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from hlopass.passes.lib.cpu.codegen.code import Code
from hlopass.passes.lib.cpu.codegen.reach import flops_of
from hlopass.passes.lib.cpu.kernels.direct.epilogue import Epilogue, OperandBroadcast
from hlopass.passes.lib.cpu.kernels.gemm.layer_task import LayerTask, SkippingTask, Sum
from hlopass.passes.lib.cpu.kernels.gemm.positions import chunk_count, phase_sizes, tap_offsets
from hlopass.passes.lib.cpu.kernels.gemm.product import GemmBlocking
from hlopass.passes.lib.cpu.runtime.description import Kernel


@dataclass(frozen=True)
class GemmConvKernel(Kernel):
    blocks: GemmBlocking
    examples: int
    """How many the table of positions covers. It serves again for the next so many."""
    is_packed: bool = False
    """Whether the kernel comes as `packed` gives it."""
    epilogue: Epilogue = field(default_factory=Epilogue)

    accepts_16_bit = True

    @property
    def elements(self) -> list[int]:
        blocks, problem = self.blocks, self.blocks.problem
        x, kernel, y = map(problem.count, problem.orders)
        kernel = kernel // problem.conv.outputs * blocks.all_panels * blocks.width if self.is_packed else kernel
        return [x, kernel, *(broadcast.count for broadcast in self.epilogue.broadcasts), y]

    @property
    def flops(self) -> int:
        return flops_of(self.blocks.problem.conv)

    @property
    def tasks(self) -> int:
        return math.prod(self.task_grid.values())

    @property
    def task_grid(self) -> dict[str, int]:
        blocks = self.blocks
        chunks = sum(chunk_count(rows, blocks.tiles) for rows in phase_sizes(blocks.problem, self.examples))
        return {"examples": blocks.problem.conv.batch // self.examples, "chunk": chunks, "group": blocks.groups}

    @property
    def mean_depth(self) -> float:
        """How many terms a block of the sum has."""
        taps, tap_blocks, features, cuts = cast(tuple[int, ...], Sum.of(self.blocks))
        return taps * features / (tap_blocks * cuts)

    def suits(self, broadcast: OperandBroadcast) -> bool:
        """Whether an epilogue's operand has all of a row's features, or one value for them all."""
        features = self.blocks.problem.conv.outputs
        return (
            broadcast.count == 1 or (broadcast.count if broadcast.repeats == 1 else broadcast.repeats) % features == 0
        )

    def packed(self, kernel: np.ndarray) -> np.ndarray:
        """The panels of a kernel, each with all of its taps and input features."""
        blocks, strides = self.blocks, self.blocks.problem.strides[1]
        rows = np.add.outer(tap_offsets(blocks.problem)[:, 1], np.arange(blocks.problem.conv.inputs) * strides["c"])
        firsts = np.minimum(np.arange(blocks.all_panels) * blocks.width, blocks.problem.conv.outputs - blocks.width)
        columns = np.add.outer(firsts, np.arange(blocks.width))
        return kernel.ravel()[rows.reshape(-1, 1) + columns[:, None] * strides["f"]]

    def generate(self, code: Code) -> None:
        (SkippingTask if self.blocks.skips_zeros else LayerTask)(self, code).emit()
