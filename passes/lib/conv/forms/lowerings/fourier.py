"""The base lowering that multiplies the spectra of the input and the kernel, for very long filters.

Every output then depends on every input, in its rounding and if one is NaN, so this lowering needs `fast_math`.

Axes have the planner's names: `n` is the batch, `g` the groups, and `c` and `f` a group's input and output features.
`i0`, `w0` and `o0` are the input positions, the taps and the output positions of spatial dimension 0.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.conv.problem.work import MemoryPass, Work, transpose_work


def _fft_length(window: Window) -> int:
    """Return a fast FFT length at which nothing wraps round into an output.

    It is even, and its only other prime factors are 3 and 5. A padded input of 130 elements gets the length 144.
    """
    # This is the length of the padded input, up to the last element that any output reads.
    needed = window.with_output(window.output).padded
    odd_parts = (3**threes * 5**fives for threes, fives in itertools.product(range(4), range(3)))
    lengths = []
    for odd in odd_parts:
        # Multiply by the least power of two that gives enough, and at least by 2.
        doublings = max(1, (ceil_div(needed, odd) - 1).bit_length())
        lengths.append(odd << doublings)
    return min(lengths)


@dataclass(frozen=True)
class Fourier(BaseLowering):
    """A convolution by FFTs, for one to three dimensions of floats or complex numbers."""

    groups_outermost = True

    def __str__(self) -> str:
        return "FFT"

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """Build the FFTs of both operands, their product summed over the input features, and its inverse FFT."""
        windows = problem.conv.windows
        sum_type = arithmetic.sum_type.to_ir()
        lengths = {f"o{d}": _fft_length(window) for d, window in enumerate(windows)}
        is_real = arithmetic.sum_type.kind == "float"

        def fft(operand: NamedTensor, kind: str) -> NamedTensor:
            """Apply an FFT of this kind to the spatial axes."""
            # All other axes are merged into one leading dimension.
            outer = [name for name in operand.sizes if name not in lengths]
            tensor = operand.flatten([outer, *([name] for name in lengths)])
            result = Tensor(stablehlo.fft(tensor.value, stablehlo.FftTypeAttr.get(kind), list(lengths.values())))
            sizes = {name: operand.size(name) for name in outer} | dict(zip(lengths, result.shape[1:], strict=True))
            return NamedTensor(result, sizes)

        def spectrum(operand: NamedTensor, axis_kind: str, starts: list[int], dilations: list[int]) -> NamedTensor:
            """Dilate the operand's spatial axes, pad or crop them to the FFT's lengths, and transform them.

            `axis_kind` is "i" for the input and "w" for the kernel. Their axes are renamed to `o0`, `o1` and so on, so
            that the two spectra line up. `starts` has the first position to take of each dilated axis, and a negative
            one pads with zeros.
            """
            operand = operand.convert(sum_type).rename({f"{axis_kind}{d}": f"o{d}" for d in range(len(windows))})
            spans = dict(zip(lengths, zip(starts, lengths.values(), dilations, strict=True), strict=True))
            return fft(operand.view(spans), "RFFT" if is_real else "FFT")

        x = spectrum(x, "i", starts=[-w.low for w in windows], dilations=[w.input_dilation for w in windows])
        # The op is a correlation, and a product of spectra is a true convolution, so the kernel is reversed.
        kernel = kernel.reverse(f"w{d}" for d in range(len(windows)))
        kernel = spectrum(kernel, "w", starts=[0] * len(windows), dilations=[w.kernel_dilation for w in windows])
        shape = problem.shape("cngf") | {name: x.size(name) for name in lengths}
        y = fft((x.broadcast(shape) * kernel.broadcast(shape)).sum(["c"]), "IRFFT" if is_real else "IFFT")
        # Output 0 is where the whole window first overlaps the padded input. A stride just skips results.
        outputs = {}
        for name, window in zip(lengths, windows, strict=True):
            first = window.span - 1
            outputs[name] = range(first, first + window.output * window.stride, window.stride)
        return y.slice(outputs)

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of the three FFTs and of the complex products between them."""
        lengths = [_fft_length(window) for window in problem.conv.windows]
        points = math.prod(lengths)
        spatial = range(problem.conv.rank)
        work: list[Work] = []
        # The input, the kernel and the result each take a transpose and an FFT.
        for order, outer, axis_kind in zip(problem.orders, ("ngc", "gcf", "ngf"), "iwo", strict=True):
            elements = problem.count(outer) * points
            work += transpose_work(problem.sizes, order, [*outer, *(f"{axis_kind}{d}" for d in spatial)])
            n_log_n = elements * points.bit_length()
            work.append(MemoryPass("fft", n_log_n, row_length=lengths[-1], temporary_elements=3 * elements))
        products = problem.count("cngf") * points
        return [*work, MemoryPass("reduce", 2 * products, row_length=lengths[-1], temporary_elements=2 * products)]
