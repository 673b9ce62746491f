"""The move that exchanges the input and the kernel."""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.forms.transforms.base import Transform, copy_of
from hlopass.passes.lib.conv.problem.task import Convolve, Problem
from hlopass.passes.lib.conv.problem.work import Work


@dataclass(frozen=True)
class Swap(Transform):
    """The input slides over the kernel, which gives the outputs backwards. The two dilations change places.

    The kernel gradient of a transposed layer so becomes that of a strided one.
    """

    def __str__(self) -> str:
        return "operands swapped"

    def inner(self, problem: Problem) -> Problem:
        conv, names = problem.conv, _names(problem)
        swapped = Convolution(
            tuple(map(Window.swapped, conv.windows)), conv.outputs, conv.groups, conv.inputs, conv.batch
        )
        orders = problem.kernel_order, problem.input_order, problem.result_order
        return Problem(swapped, *(tuple(names.get(name, name) for name in order) for order in orders))

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: Convolve) -> NamedTensor:
        names = _names(problem)
        y = convolve(kernel.rename(names), x.rename(names)).rename(names)
        return y.reverse(f"o{d}" for d in range(problem.conv.rank))

    def work(self, problem: Problem) -> list[Work]:
        return [copy_of(problem, problem.result_order)]

    def adds_zeros(self, problem: Problem) -> bool:
        # The input now meets the padding and the holes of the kernel.
        return any(max(w.low, w.high) > 0 or w.input_dilation > 1 for w in map(Window.swapped, problem.conv.windows))


def _names(problem: Problem) -> dict[str, str]:
    pairs = [("n", "f"), *((f"i{d}", f"w{d}") for d in range(problem.conv.rank))]
    return dict(pairs) | {second: first for first, second in pairs}
