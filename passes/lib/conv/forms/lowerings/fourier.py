"""The ending that multiplies spectra. Every output then depends on every input, so it needs `fast_math`."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.conv.problem.work import Sweep, Work, rearrangement


def _length(window: Window) -> int:
    """A quick transform's length at which nothing wraps round into an output."""
    needed = window.with_output(window.output).padded
    odd_parts = (3**threes * 5**fives for threes, fives in itertools.product(range(4), range(3)))
    return min(odd << max(1, (-(-needed // odd) - 1).bit_length()) for odd in odd_parts)


@dataclass(frozen=True)
class Fourier(BaseLowering):
    """For one to three dimensions of floats or complex numbers."""

    groups_outermost = True

    def __str__(self) -> str:
        return "FFT"

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        windows, sum_type = problem.conv.windows, arithmetic.sum_type.to_ir()
        lengths = {f"o{d}": _length(window) for d, window in enumerate(windows)}
        is_real = arithmetic.sum_type.kind == "float"

        def transform(operand: NamedTensor, kind: str) -> NamedTensor:
            outer = [name for name in operand.sizes if name not in lengths]
            tensor = operand.flatten([outer, *([name] for name in lengths)])
            result = Tensor(stablehlo.fft(tensor.value, stablehlo.FftTypeAttr.get(kind), list(lengths.values())))
            sizes = {name: operand.size(name) for name in outer} | dict(zip(lengths, result.shape[1:], strict=True))
            return NamedTensor(result, sizes)

        def spectrum(operand: NamedTensor, letter: str, starts: list[int], dilations: list[int]) -> NamedTensor:
            operand = operand.convert(sum_type).rename({f"{letter}{name[1:]}": name for name in lengths})
            spans = dict(zip(lengths, zip(starts, lengths.values(), dilations, strict=True), strict=True))
            return transform(operand.view(spans), "RFFT" if is_real else "FFT")

        x = spectrum(x, "i", [-w.low for w in windows], [w.input_dilation for w in windows])
        kernel = kernel.reverse(f"w{d}" for d in range(len(windows)))
        kernel = spectrum(kernel, "w", [0] * len(windows), [w.kernel_dilation for w in windows])
        shape = problem.shape("cngf") | {name: x.size(name) for name in lengths}
        y = transform((x.broadcast(shape) * kernel.broadcast(shape)).sum(["c"]), "IRFFT" if is_real else "IFFT")
        firsts = [window.span - 1 for window in windows]
        return y.slice(
            {
                n: range(at, at + w.output * w.stride, w.stride)
                for n, at, w in zip(lengths, firsts, windows, strict=True)
            }
        )

    def work(self, problem: Problem) -> list[Work]:
        lengths = [_length(window) for window in problem.conv.windows]
        points, spatial = math.prod(lengths), range(problem.conv.rank)
        work: list[Work] = []
        for order, outer, letter in zip(problem.orders, ("ngc", "gcf", "ngf"), "iwo", strict=True):
            elements = problem.count(outer) * points
            work += rearrangement(problem.sizes, order, [*outer, *(f"{letter}{d}" for d in spatial)])
            work.append(Sweep("fft", elements * points.bit_length(), lengths[-1], 3 * elements))
        products = problem.count("cngf") * points
        return [*work, Sweep("reduce", 2 * products, lengths[-1], 2 * products)]
