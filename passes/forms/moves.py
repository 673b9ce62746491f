"""Moves: each turns a problem into a simpler one, and some data movement around it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from hlopass.dialect_utils._convolution import Window
from hlopass.dialect_utils._named import Named
from hlopass.passes.forms.problem import Convolve, Problem
from hlopass.passes.forms.work import Sweep, Work, run_length


class Move(ABC):
    """`str` of a move describes it to the user, and names it in the tuning file."""

    @abstractmethod
    def inner(self, problem: Problem) -> Problem:
        """What is left to compute."""

    @abstractmethod
    def build(self, problem: Problem, x: Named, kernel: Named, convolve: Convolve) -> Named:
        """The result of `problem`, given a way to compute the inner one."""

    @abstractmethod
    def work(self, problem: Problem) -> list[Work]:
        """The data movement."""

    @property
    def adds_results(self) -> bool:
        """Whether the inner results are partial sums."""
        return False

    def trips(self, problem: Problem) -> int:
        """How often the inner problem is computed."""
        return 1

    def adds_zeros(self, problem: Problem) -> bool:
        """Whether the move multiplies real inputs by zeros of its own, which would spread a NaN."""
        return False


def copy_of(problem: Problem, order: tuple[str, ...]) -> Sweep:
    elements = problem.count(order)
    return Sweep("copy", elements, run_length(problem.sizes, order), elements)


@dataclass(frozen=True)
class Unreverse(Move):
    """A reversed window is a plain one on a reversed kernel."""

    def __str__(self) -> str:
        return "reverse the kernel"

    def inner(self, problem: Problem) -> Problem:
        windows = tuple(replace(window, reversed=False) for window in problem.conv.windows)
        return Problem(replace(problem.conv, windows=windows), *problem.orders)

    def build(self, problem: Problem, x: Named, kernel: Named, convolve: Convolve) -> Named:
        return convolve(x, kernel.reverse(f"w{d}" for d, w in enumerate(problem.conv.windows) if w.reversed))

    def work(self, problem: Problem) -> list[Work]:
        return [copy_of(problem, problem.kernel_order)]


@dataclass(frozen=True)
class BlockDiagonal(Move):
    """Every `count` groups become one, under a kernel that is zero off its diagonal blocks."""

    count: int

    def __str__(self) -> str:
        return f"block-diagonal in {self.count}s"

    def inner(self, problem: Problem) -> Problem:
        conv, count = problem.conv, self.count
        return problem.changed(groups=conv.groups // count, inputs=conv.inputs * count, outputs=conv.outputs * count)

    def build(self, problem: Problem, x: Named, kernel: Named, convolve: Convolve) -> Named:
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
class CrossGroups(Move):
    """Every `count` groups become one, each input against each kernel, and the matching results are kept.

    This is the kernel gradient of a block-diagonal form. The other results are cut away, so no NaN spreads.
    """

    count: int

    def __str__(self) -> str:
        return f"groups crossed in {self.count}s"

    def inner(self, problem: Problem) -> Problem:
        conv, count = problem.conv, self.count
        return problem.changed(groups=conv.groups // count, batch=conv.batch * count, outputs=conv.outputs * count)

    def build(self, problem: Problem, x: Named, kernel: Named, convolve: Convolve) -> Named:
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


@dataclass(frozen=True)
class Phases(Move):
    """Makes a strided or a dilated window dense.

    The phases of a stride join the input features. Those of a kernel dilation join the batch.
    """

    dimension: int

    def __str__(self) -> str:
        return f"phases of dimension {self.dimension}"

    @staticmethod
    def applies(window: Window) -> bool:
        return window.input_dilation == 1 and (window.stride > 1) != (window.kernel_dilation > 1)

    def inner(self, problem: Problem) -> Problem:
        conv, window = problem.conv, problem.conv.windows[self.dimension]
        taps, output = -(-window.taps // window.stride), -(-window.output // window.kernel_dilation)
        problem = problem.with_window(self.dimension, Window(output + taps - 1, taps))
        return problem.changed(inputs=conv.inputs * window.stride, batch=conv.batch * window.kernel_dilation)

    def build(self, problem: Problem, x: Named, kernel: Named, convolve: Convolve) -> Named:
        window, dense = problem.conv.windows[self.dimension], self.inner(problem).conv.windows[self.dimension]
        i, w, o = (f"{letter}{self.dimension}" for letter in "iwo")
        phases = window.stride * window.kernel_dilation
        x = x.view({i: (-window.low, dense.size * phases, 1)}).split(i, {i: dense.size, "phase": phases})
        if window.stride > 1:
            kernel = kernel.view({w: (0, dense.taps * phases, 1)}).split(w, {w: dense.taps, "phase": phases})
            return convolve(x.merge(("c", "phase"), "c"), kernel.merge(("c", "phase"), "c"))
        y = convolve(x.merge(("n", "phase"), "n"), kernel).split("n", {"n": problem.conv.batch, "phase": phases})
        return y.merge((o, "phase"), o).slice({o: range(window.output)})

    def work(self, problem: Problem) -> list[Work]:
        inner = self.inner(problem)
        strided = problem.conv.windows[self.dimension].stride > 1
        return [
            copy_of(inner, inner.input_order),
            copy_of(inner, inner.kernel_order if strided else inner.result_order),
        ]

    def adds_zeros(self, problem: Problem) -> bool:
        window = problem.conv.windows[self.dimension]
        return window.taps % window.stride != 0
