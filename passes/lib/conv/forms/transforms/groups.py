"""The transforms that merge small groups into larger ones.

A group of few features fills neither a vector nor a matrix unit. Merging `count` groups takes `count` times as many
multiplications, but runs them much faster.

The axis `g` is the groups, `n` the batch, and `c` and `f` the input and output features of a group. The temporary axis
`member` is an old group's place in the new one. Where members are paired, `row` is the member of the input, and
`member` that of the output.
"""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.forms.transforms.base import Transform
from hlopass.passes.lib.conv.problem.task import InnerConvolution, Problem
from hlopass.passes.lib.conv.problem.work import MemoryPass, Work


@dataclass(frozen=True)
class BlockDiagonal(Transform):
    """Merges every `count` groups into one, under a kernel that is zero outside its diagonal blocks.

    With a count of 8, an op of 32 groups of 4 features becomes one of 4 groups of 32 features.
    """

    count: int

    def __str__(self) -> str:
        return f"block-diagonal kernel of {self.count} groups"

    def inner(self, problem: Problem) -> Problem:
        """Return the problem with fewer groups, and more features in each."""
        conv = problem.conv
        count = self.count
        return problem.changed(groups=conv.groups // count, inputs=conv.inputs * count, outputs=conv.outputs * count)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: InnerConvolution) -> NamedTensor:
        """Build the block-diagonal kernel, and regroup the features of the input and of the result."""
        count = self.count
        groups = {"g": problem.conv.groups // count, "member": count}
        # Interior padding puts the members `count + 1` apart, which is the diagonal of a `count` by `count` matrix.
        # `view` takes (start, length, dilation).
        kernel = kernel.split("g", groups).view({"member": (0, count * count, count + 1)})
        kernel = kernel.split("member", {"row": count, "member": count})
        y = convolve(
            x.split("g", groups).merge(("member", "c"), "c"),
            kernel.merge(("row", "c"), "c").merge(("member", "f"), "f"),
        )
        return y.split("f", {"member": count, "f": problem.conv.outputs}).merge(("g", "member"), "g")

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of building the block-diagonal kernel."""
        elements = problem.count(problem.kernel_order) * self.count
        return [MemoryPass("transpose", elements, row_length=self.count, temporary_elements=2 * elements)]

    def adds_zeros(self, problem: Problem) -> bool:
        """Return True, since each input meets the zeros of the other merged groups."""
        return True


@dataclass(frozen=True)
class BlockDiagonalGradient(Transform):
    """Computes a kernel gradient as that of a `BlockDiagonal` layer, and keeps its diagonal blocks.

    In a kernel gradient, the op's kernel is the layer's cotangent, and its batch holds the layer's input features.
    Within `count` merged groups, each group's input meets each group's cotangent. The results of unlike groups are
    sliced off, and not multiplied by zero, so no NaN spreads.
    """

    count: int

    def __str__(self) -> str:
        return f"gradient of a block-diagonal kernel of {self.count} groups"

    def inner(self, problem: Problem) -> Problem:
        """Return the problem with fewer groups. The batch grows, since it holds the layer's input features."""
        conv = problem.conv
        count = self.count
        return problem.changed(groups=conv.groups // count, batch=conv.batch * count, outputs=conv.outputs * count)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: InnerConvolution) -> NamedTensor:
        """Convolve all pairs of merged groups, and slice out the pairs of a group with itself."""
        conv = problem.conv
        count = self.count
        groups = {"g": conv.groups // count, "member": count}
        y = convolve(
            x.split("g", groups).merge(("member", "n"), "n"), kernel.split("g", groups).merge(("member", "f"), "f")
        )
        y = y.split("n", {"row": count, "n": conv.batch}).split("f", {"member": count, "f": conv.outputs})
        # In the flattened matrix of all pairs, every `count + 1`-th entry is on the diagonal.
        y = y.merge(("row", "member"), "member").slice({"member": range(0, count * count, count + 1)})
        return y.merge(("g", "member"), "g")

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of slicing out the diagonal blocks."""
        elements = problem.count(problem.result_order)
        return [MemoryPass("transpose", elements, row_length=1, temporary_elements=elements * (self.count + 1))]
