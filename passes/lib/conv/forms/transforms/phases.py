"""The transform that removes a window's stride or its kernel dilation: a polyphase decomposition.

The GPU target offers it, since cuDNN is slow on the kernel gradient of a dilated layer.

Axes have the planner's names: `n` is the batch and `c` the input features, and `i0`, `w0` and `o0` are the input
positions, the taps and the output positions of spatial dimension 0.
"""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.conv.forms.transforms.base import Transform, copy_of
from hlopass.passes.lib.conv.problem.task import InnerConvolution, Problem
from hlopass.passes.lib.conv.problem.work import Work


@dataclass(frozen=True)
class SplitPhases(Transform):
    """Splits the input of one dimension into its *phases*: for a stride of 2, the even and the odd positions.

    The phases of a stride join the input features (space-to-depth). A window of 4 taps and stride 2 so becomes one of 2
    taps on twice the features. The phases of a kernel dilation join the batch (space-to-batch), because each output
    reads only one phase.
    """

    dimension: int

    def __str__(self) -> str:
        return f"polyphase split of dim {self.dimension}"

    @staticmethod
    def applies(window: Window) -> bool:
        """Return whether the window has a stride or a kernel dilation, but not both, and no input dilation."""
        return window.input_dilation == 1 and (window.stride > 1) != (window.kernel_dilation > 1)

    def inner(self, problem: Problem) -> Problem:
        """Return the problem whose window has no stride, dilation or padding on this dimension."""
        conv = problem.conv
        window = conv.windows[self.dimension]
        taps = ceil_div(window.taps, window.stride)
        output = ceil_div(window.output, window.kernel_dilation)
        problem = problem.with_window(self.dimension, Window(size=output + taps - 1, taps=taps))
        return problem.changed(inputs=conv.inputs * window.stride, batch=conv.batch * window.kernel_dilation)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: InnerConvolution) -> NamedTensor:
        """Pad the input and split it into phases. Split the kernel likewise for a stride, or interleave the result for
        a dilation.
        """
        window = problem.conv.windows[self.dimension]
        new = self.inner(problem).conv.windows[self.dimension]
        inputs, taps, outputs = f"i{self.dimension}", f"w{self.dimension}", f"o{self.dimension}"
        # One of the two factors is 1.
        phases = window.stride * window.kernel_dilation
        # `view` takes (start, length, dilation), and has zeros outside the tensor. This applies the window's padding,
        # and pads or crops the end to give all phases the same size.
        x = x.view({inputs: (-window.low, new.size * phases, 1)}).split(inputs, {inputs: new.size, "phase": phases})
        if window.stride > 1:
            kernel = kernel.view({taps: (0, new.taps * phases, 1)}).split(taps, {taps: new.taps, "phase": phases})
            return convolve(x.merge(("c", "phase"), "c"), kernel.merge(("c", "phase"), "c"))
        y = convolve(x.merge(("n", "phase"), "n"), kernel).split("n", {"n": problem.conv.batch, "phase": phases})
        # The number of outputs was rounded up to a multiple of the phases, so the extra ones are sliced off.
        return y.merge((outputs, "phase"), outputs).slice({outputs: range(window.output)})

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of copying the input, and either the kernel or the result."""
        inner = self.inner(problem)
        strided = problem.conv.windows[self.dimension].stride > 1
        return [
            copy_of(inner, inner.input_order),
            copy_of(inner, inner.kernel_order if strided else inner.result_order),
        ]

    def adds_zeros(self, problem: Problem) -> bool:
        """Return whether the kernel must be padded with zeros to a multiple of the stride."""
        window = problem.conv.windows[self.dimension]
        return window.taps % window.stride != 0
