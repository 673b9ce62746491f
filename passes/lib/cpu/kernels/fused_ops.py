"""The elementwise ops that a convolution's kernel takes in, as frozen values.

An *epilogue* is applied to the sums before they are stored, and a *prologue* to the input as it is loaded. Their other
operands, such as a bias or a norm's means, are further buffers of the kernel. `conv-fuse-elementwise` and
`norm-generate-kernel` build them. `fused_rows.py` and `direct/epilogue.py` write their code.

A kernel's buffers are its input, its weights, the prologue's operands, the epilogue's operands, and its results.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass, field

from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.codegen.footprint import convolution_flops
from hlopass.passes.lib.cpu.elementwise import IDENTITY, ElementwiseGraph


@dataclass(frozen=True)
class OperandBroadcast:
    """How an operand is broadcast: element `i` of the full-size tensor uses its row `i // repeats % count`.

    For a tensor of shape (2, 8, 5), `(repeats, count)` is (1, 5) for a bias along the last axis, (40, 2) for one value
    at each index of the first axis, (1, 1) for a scalar, and (1, 80) for a full-size operand, such as a residual.
    """

    repeats: int
    """How many consecutive elements of the full-size tensor use the same row of the operand."""
    count: int
    """The number of rows of the operand."""
    features: int = 1
    """The length of a row. If it is not 1, a row has a value for each index of the tensor's last axis.

    So (40, 2, 5) has one for each index of the first and the last axis, as the gates of a squeeze-and-excite block do.
    """

    @property
    def size(self) -> int:
        """The number of elements of the operand."""
        return self.count * self.features

    def follows_rows(self, features: int) -> bool:
        """Tell whether, for each row of so many features, the operand has a value for every one, or one for all."""
        # The operand either advances with the tensor for `count` elements, or stays for `repeats` of them. Such a run
        # must be whole rows.
        run_length = self.count if self.repeats == 1 else self.repeats
        return self.size == 1 or (run_length % features == 0 and self.features in (1, features))


@dataclass(frozen=True)
class Epilogue:
    """What a convolution's kernel computes from its sums. The default is empty: the sums are stored as they are."""

    graph: ElementwiseGraph = field(default_factory=ElementwiseGraph)
    """Input 0 is the convolution, and input `i + 1` is the epilogue's operand `i`. Each output gives one result."""
    broadcasts: tuple[OperandBroadcast, ...] = ()
    """How each of the epilogue's operands is broadcast to the convolution's result."""
    sums: int = 0
    """How many of the outputs, the last ones, are not stored but added up for each feature, as a norm needs them.

    Such a result has a row of partial sums for each part of the positions, and the caller adds those up.
    """

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to apply."""
        return not self.graph.outputs

    @property
    def graph_or_identity(self) -> ElementwiseGraph:
        """The graph from the inputs to the results, also for an empty epilogue."""
        return IDENTITY if self.is_empty else self.graph

    @property
    def result_count(self) -> int:
        """The number of results of a kernel with this epilogue, which is 1 if it is empty."""
        return len(self.graph_or_identity.outputs)

    def elements(self, full_size: int, partial_sums: int) -> list[int]:
        """Return the size of each operand, and then of each result, given those of the two kinds of result."""
        stored = self.result_count - self.sums
        return [*(broadcast.size for broadcast in self.broadcasts), *[full_size] * stored, *[partial_sums] * self.sums]

    def in_place(self, full_size: int, first_operand: int) -> tuple[list[int], list[int]]:
        """Return `Kernel.in_place` for a kernel that applies the epilogue to each element exactly once."""
        operands = enumerate(self.broadcasts, first_operand)
        stored = range(len(self.graph.outputs) - self.sums)
        return [index for index, broadcast in operands if broadcast == OperandBroadcast(1, full_size)], list(stored)


@dataclass(frozen=True)
class Prologue:
    """What a convolution's kernel computes from its first buffer, and convolves in its place. The default is empty."""

    graph: ElementwiseGraph = field(default_factory=ElementwiseGraph)
    """Input 0 is that buffer, and input `i + 1` is the prologue's operand `i`. It has one output."""
    broadcasts: tuple[OperandBroadcast, ...] = ()
    """How each of the prologue's operands is broadcast to the convolution's input."""

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to apply."""
        return not self.graph.outputs

    @property
    def elements(self) -> list[int]:
        """The size of each operand."""
        return [broadcast.size for broadcast in self.broadcasts]


class FusedLayer:
    """A mixin that describes the buffers of a layer's kernel that takes both a prologue and an epilogue.

    It overrides the properties of `Kernel` that have the same names.
    """

    epilogue: Epilogue
    prologue: Prologue

    @property
    @abstractmethod
    def problem(self) -> Problem:
        """The convolution, with its tensors laid out as the kernel reads and writes them."""

    @property
    @abstractmethod
    def sums_shape(self) -> tuple[int, int, int]:
        """The shape of the epilogue's partial sums, whose last axis has the features."""

    @property
    def weight_elements(self) -> int:
        """The size of the buffer of the weights."""
        return self.problem.count(self.problem.kernel_order)

    @property
    def elements(self) -> list[int]:
        """The sizes of the input, the weights, the prologue's and the epilogue's operands, and the results."""
        x, _, y = map(self.problem.count, self.problem.orders)
        later = [*self.prologue.elements, *self.epilogue.elements(y, math.prod(self.sums_shape))]
        return [x, self.weight_elements, *later]

    @property
    def result_count(self) -> int:
        """The number of the epilogue's results."""
        return self.epilogue.result_count

    @property
    def in_place(self) -> tuple[list[int], list[int]]:
        """A result may overwrite a full-size operand of the epilogue, such as a residual."""
        return self.epilogue.in_place(self.problem.count(self.problem.result_order), 2 + len(self.prologue.broadcasts))

    @property
    def flops(self) -> int:
        """The convolution's flops, without the prologue's and the epilogue's."""
        return convolution_flops(self.problem.conv)
