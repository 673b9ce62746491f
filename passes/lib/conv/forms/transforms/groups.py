"""The moves that merge narrow groups into wider ones."""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.forms.transforms.base import Transform
from hlopass.passes.lib.conv.problem.task import Convolve, Problem
from hlopass.passes.lib.conv.problem.work import Sweep, Work


@dataclass(frozen=True)
class BlockDiagonal(Transform):
    """Every `count` groups become one, under a kernel that is zero off its diagonal blocks."""

    count: int

    def __str__(self) -> str:
        return f"block-diagonal in {self.count}s"

    def inner(self, problem: Problem) -> Problem:
        conv, count = problem.conv, self.count
        return problem.changed(groups=conv.groups // count, inputs=conv.inputs * count, outputs=conv.outputs * count)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: Convolve) -> NamedTensor:
        count = self.count
        groups = {"g": problem.conv.groups // count, "member": count}
        kernel = kernel.split("g", groups).view({"member": (0, count * count, count + 1)})
        kernel = kernel.split("member", {"row": count, "member": count})
        y = convolve(
            x.split("g", groups).merge(("member", "c"), "c"),
            kernel.merge(("row", "c"), "c").merge(("member", "f"), "f"),
        )
        return y.split("f", {"member": count, "f": problem.conv.outputs}).merge(("g", "member"), "g")

    def work(self, problem: Problem) -> list[Work]:
        elements = problem.count(problem.kernel_order) * self.count
        return [Sweep("transpose", elements, self.count, 2 * elements)]

    def adds_zeros(self, problem: Problem) -> bool:
        return True


@dataclass(frozen=True)
class CrossGroups(Transform):
    """Every `count` groups become one, each input against each kernel, and the matching results are kept.

    This is the kernel gradient of a block-diagonal form. The other results are cut away, so no NaN spreads.
    """

    count: int

    def __str__(self) -> str:
        return f"groups crossed in {self.count}s"

    def inner(self, problem: Problem) -> Problem:
        conv, count = problem.conv, self.count
        return problem.changed(groups=conv.groups // count, batch=conv.batch * count, outputs=conv.outputs * count)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: Convolve) -> NamedTensor:
        conv, count = problem.conv, self.count
        groups = {"g": conv.groups // count, "member": count}
        y = convolve(
            x.split("g", groups).merge(("member", "n"), "n"), kernel.split("g", groups).merge(("member", "f"), "f")
        )
        y = y.split("n", {"row": count, "n": conv.batch}).split("f", {"member": count, "f": conv.outputs})
        y = y.merge(("row", "member"), "member").slice({"member": range(0, count * count, count + 1)})
        return y.merge(("g", "member"), "g")

    def work(self, problem: Problem) -> list[Work]:
        elements = problem.count(problem.result_order)
        return [Sweep("transpose", elements, 1, elements * (self.count + 1))]
