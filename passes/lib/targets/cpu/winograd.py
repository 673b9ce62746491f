"""Winograd's minimal filtering, which `fast_math` allows: a 3x3 layer with up to four times fewer multiplications.

Along a dimension, a tile of the input is evaluated at some points, and so are the taps. The products at each point,
added over the features, are a convolution with one group for each point, and the outputs are interpolated from them.
A kernel gradient swaps the parts of the taps and the outputs.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.named import Named
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.problem.task import Order, Problem
from hlopass.passes.lib.conv.problem.work import Generated, Work, rearrangement
from hlopass.passes.lib.cpu.kernels.winograd import WinogradTiling, WinogradTransformKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.targets.cpu.direct_lowering import BYTE_SECONDS, kernel_endings, reversed_taps, with_reversed

# With infinity. They are exact in binary, and near the points that give the least error.
_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
_LEAST_FEATURES = 16
# For each vector of points and each dimension; and to compile a kernel, for each point.
_VECTOR_SECONDS, _COMPILE_SECONDS = 2e-9, 8e-4


class _Part(NamedTuple):
    """One of the three tensors."""

    order: Order
    """In which its transform has it."""
    transform: WinogradTransformKernel


@dataclass(frozen=True)
class Winograd(BaseLowering):
    machine: Machine
    dtype: DType
    points: tuple[int, ...]
    """For each of the last dimensions."""
    is_gradient: bool
    """Whether the outputs are few and the taps many, which a loop's step may no longer show."""

    is_cut_for_caches = False

    def __str__(self) -> str:
        return f"Winograd's algorithm at {'x'.join(map(str, self.points))} points, in generated kernels"

    def work(self, problem: Problem) -> list[Work]:
        inner, parts = self._planned(problem)
        work = next(kernel_endings(inner, self.machine, self.dtype)).work(inner)
        for order, (wanted, transform) in zip(problem.orders, parts, strict=True):
            elements, lanes = transform.elements, self.machine.bits // 8 // self.dtype.bytes
            vectors = elements[not transform.is_backward] / lanes * len(self.points)
            seconds = sum(elements) * self.dtype.bytes * BYTE_SECONDS + vectors * _VECTOR_SECONDS
            work.append(
                Generated(seconds, _COMPILE_SECONDS * math.prod(self.points), elements[not transform.is_backward])
            )
            work += rearrangement(problem.sizes, order, wanted)
        return work

    def build(self, problem: Problem, x: Named, kernel: Named, arithmetic: Arithmetic) -> Named:
        problem, kernel = self._reading_backwards(problem, kernel)
        inner, (*parts, last) = self._planned(problem)
        operands = []
        for tensor, part, order in zip((x, kernel), parts, inner.orders, strict=False):
            source = tensor.convert(self.dtype.to_ir()).arrange(part.order).source
            operands.append(Named(part.transform.call([source], [inner.count(order)]), inner.shape(order)))
        ending = next(kernel_endings(inner, self.machine, self.dtype))
        products = ending.build(inner, operands[0], operands[1], arithmetic).arrange(inner.result_order).source
        sizes = problem.shape(last.order)
        return Named(last.transform.call([products], [size for size in sizes.values() if size > 1]), sizes)

    def _reading_backwards(self, problem: Problem, kernel: Named) -> tuple[Problem, Named]:
        """An input gradient's kernel is reversed first. Its transform can read it backwards instead."""
        flipped, rank = reversed_taps(problem, kernel), problem.conv.rank
        tiled = {f"w{d}" for d in range(rank - len(self.points), rank)}
        if self.is_gradient or not flipped or not flipped <= tiled:
            return problem, kernel
        return with_reversed(problem, flipped), Named(Tensor(kernel.source.value.owner.operand), kernel.sizes)

    def _planned(self, problem: Problem) -> tuple[Problem, list[_Part]]:
        """The convolution at the points, whose last dimension runs along the tiles, and the three transforms."""
        conv, is_gradient, kept = problem.conv, self.is_gradient, problem.conv.rank - len(self.points)
        tilings = list(map(functools.partial(_tilings, is_gradient), conv.windows[kept:], self.points))
        # The batch, which a kernel gradient adds up, is outermost. Features are innermost.
        batch = "c" if is_gradient else "n"
        tiles = math.prod(of_dimension[0].tiles for of_dimension in tilings) * (1 if kept else problem.sizes[batch])
        windows = *conv.windows[:kept], Window(tiles, tiles if is_gradient else 1)
        orders, parts = [], []
        for order, letter, of_tensor in zip(problem.orders, "iwo", zip(*tilings, strict=True), strict=True):
            outer = (*[batch] * (batch in order), *(f"{letter}{d}" for d in range(kept)))
            features = tuple(name for name in order if name in "ncf" and name != batch)
            orders.append(("g", *outer, f"{letter}{kept}", *features))
            transform = WinogradTransformKernel(
                self.dtype.name,
                self.machine.bits,
                problem.count(outer),
                of_tensor,
                problem.count(features),
                letter == "o",
            )
            parts.append(_Part(("g", *outer, *(f"{letter}{d}" for d in range(kept, conv.rank)), *features), transform))
        inner = Problem(replace(conv, windows=windows, groups=math.prod(self.points)), *orders)
        return inner if kept else inner.resized(batch, 1), parts


def winograd_endings(problem: Problem, machine: Machine, number: DType) -> Iterator[Winograd]:
    conv = problem.conv
    features = conv.batch if problem.is_kernel_gradient else conv.inputs, conv.outputs
    if conv.groups > 1 or min(features) < _LEAST_FEATURES:
        return
    choices = []
    for w in reversed(conv.windows[-2:]):
        short = w.output if problem.is_kernel_gradient else w.taps
        if w.stride == w.input_dilation == w.kernel_dilation == 1 and 2 < short < max(_POINTS):
            choices.append([points for points in _POINTS if short < points])
        else:
            break
    for count in range(1, len(choices) + 1):
        for points in itertools.product(*choices[:count]):
            if points == (max(_POINTS),) or (count > 1 and len(set(points)) == 1):
                yield Winograd(machine, number, points, problem.is_kernel_gradient)


@functools.lru_cache(maxsize=256)
def _tilings(is_gradient: bool, window: Window, points: int) -> tuple[WinogradTiling, ...]:
    """Of the input, the kernel and the result."""
    short, long = (window.output, window.taps) if is_gradient else (window.taps, window.output)
    step = points - short + 1
    tiles = ceil_div(long, step)

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(_POINTS[points], terms, increasing=True), np.eye(terms)[-1]])

    # The input's rows are scaled to hold a 1, which saves a multiplication, and the short side makes up for that.
    interpolation = np.linalg.inv(evaluation(points)).T
    interpolation[abs(interpolation) < 1e-9] = 0
    scales = np.array([row[np.flatnonzero(row)[-1]] for row in interpolation])[:, None]

    def tiling(size: int, tiles: int, low: int, matrix: np.ndarray, is_reversed: bool = False) -> WinogradTiling:
        return WinogradTiling(
            size, tiles, step, low, tuple(map(tuple, matrix[:, :: -1 if is_reversed else 1].tolist()))
        )

    sides = tiling(short, 1, 0, evaluation(short) * scales, window.reversed), tiling(long, tiles, 0, evaluation(step))
    return tiling(window.size, tiles, window.low, interpolation / scales), *sides[:: -1 if is_gradient else 1]
