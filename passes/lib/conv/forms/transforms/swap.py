"""The transform that exchanges the input and the kernel.

It turns the kernel gradient of a transposed layer into that of a strided one, for which cuDNN has a routine.

Axes are named as in `problem/task.py`: `n` is the batch and `f` the output features, and `i0`, `w0` and `o0` are the
input positions, the taps and the output positions of spatial dimension 0.
"""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.forms.transforms.base import Transform, copy_of
from hlopass.passes.lib.conv.problem.task import InnerConvolution, Problem
from hlopass.passes.lib.conv.problem.work import Work


@dataclass(frozen=True)
class SwapOperands(Transform):
    """Slides the input over the kernel, which gives the same outputs backwards.

    The two dilations change places, and so do the batch and the output features.
    """

    def __str__(self) -> str:
        return "operands swapped"

    def inner(self, problem: Problem) -> Problem:
        """Return the problem whose input is this one's kernel, and whose kernel is this one's input."""
        conv = problem.conv
        names = _swapped_names(problem)
        # `inputs` and `outputs` count the features of a group.
        swapped = Convolution(
            tuple(map(Window.swapped, conv.windows)),
            batch=conv.outputs,
            groups=conv.groups,
            inputs=conv.inputs,
            outputs=conv.batch,
        )

        def renamed(order: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(names.get(name, name) for name in order)

        return Problem(
            swapped,
            input_order=renamed(problem.kernel_order),
            kernel_order=renamed(problem.input_order),
            result_order=renamed(problem.result_order),
        )

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: InnerConvolution) -> NamedTensor:
        """Convolve the operands the other way round, and reverse the result."""
        names = _swapped_names(problem)
        y = convolve(kernel.rename(names), x.rename(names)).rename(names)
        return y.reverse(f"o{d}" for d in range(problem.conv.rank))

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of reversing the result."""
        return [copy_of(problem, problem.result_order)]

    def adds_zeros(self, problem: Problem) -> bool:
        """Return whether the old kernel now has padding or holes, by which the real inputs are multiplied."""
        return any(max(w.low, w.high) > 0 or w.input_dilation > 1 for w in map(Window.swapped, problem.conv.windows))


def _swapped_names(problem: Problem) -> dict[str, str]:
    """Return the renaming that exchanges `n` with `f`, and each `i` with its `w`. It is its own inverse."""
    pairs = [("n", "f"), *((f"i{d}", f"w{d}") for d in range(problem.conv.rank))]
    return dict(pairs) | {second: first for first, second in pairs}
