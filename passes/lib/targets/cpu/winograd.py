"""The base lowering by Winograd's minimal filtering, which computes a 3x3 layer with up to 4 times fewer
multiplications.

It changes rounding by more than the order of a sum, so the CPU target offers it only with `fast_math`. There are three
steps, each a generated kernel:

1. Tiles of the input, and the taps, are transformed into values at some *points*, by a small matrix along each
   dimension.
2. At each point the two are multiplied and summed over the features. That is a convolution with one group for each
   point.
3. The inverse transform turns the sums into a tile of outputs.

With 3 taps and 6 points, a tile of 6 inputs gives 6 - 3 + 1 = 4 outputs, for 6 multiplications in place of 12. In a
kernel gradient the outputs are few and the taps many, so the two swap roles. Below, the *short* side is the one that is
not tiled, and the *long* side is the one that is.

`passes/lib/conv/problem/task.py` explains the names of the axes, and `passes/lib/cpu/kernels/winograd.py` generates the
transforms.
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
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.problem.task import Order, Problem
from hlopass.passes.lib.conv.problem.work import KernelWork, Work, transpose_work
from hlopass.passes.lib.cpu.kernels.winograd import WinogradTiling, WinogradTransformKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.targets.cpu.direct_lowering import BYTE_SECONDS, direct_lowerings
from hlopass.passes.lib.targets.cpu.kernel_calls import reversed_taps, with_reversed

# The interpolation points for each tile size, apart from the point at infinity. They are exact in binary, and near the
# points that give the least error.
_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5)}
# With fewer features, the transforms cost more than the multiplications that they save.
_MIN_FEATURES = 16
# The time to transform one vector of points along one dimension.
_VECTOR_SECONDS = 2e-9
# The time to compile a transform, for each point of a tile.
_COMPILE_SECONDS = 8e-4


class _TransformedTensor(NamedTuple):
    """The input, the kernel or the result, with the kernel that transforms it."""

    order: Order
    """The order of axes in which the transform reads or writes the untransformed tensor."""
    transform: WinogradTransformKernel


@dataclass(frozen=True)
class Winograd(BaseLowering):
    """Winograd's algorithm along the last one or two spatial dimensions."""

    machine: Machine
    dtype: DType
    points: tuple[int, ...]
    """The number of points along each of those dimensions."""
    is_gradient: bool
    """Whether the op is a kernel gradient. This is fixed here, since the shapes of one tile of a loop may not
    show it.
    """

    is_tiled_for_caches = False

    def __str__(self) -> str:
        return f"Winograd's algorithm at {'x'.join(map(str, self.points))} points, in generated kernels"

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of the inner convolution, of the three transforms, and of any transposes around them."""
        inner, parts = self._decompose(problem)
        work = next(direct_lowerings(inner, self.machine, self.dtype)).work(inner)
        for order, (wanted, transform) in zip(problem.orders, parts, strict=True):
            elements = transform.elements
            lanes = self.machine.bits // 8 // self.dtype.bytes
            # The tensor of points is the operand of an inverse transform, and the result of a forward one.
            point_elements = elements[0] if transform.is_backward else elements[1]
            vectors = point_elements / lanes * len(self.points)
            seconds = sum(elements) * self.dtype.bytes * BYTE_SECONDS + vectors * _VECTOR_SECONDS
            work.append(KernelWork(seconds, _COMPILE_SECONDS * math.prod(self.points), point_elements))
            work += transpose_work(problem.sizes, order, wanted)
        return work

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """Build the transforms of both operands, the convolution at the points, and the inverse transform."""
        problem, kernel = self._reading_backwards(problem, kernel)
        inner, (*operand_parts, result_part) = self._decompose(problem)
        operands = []
        for tensor, part, order in zip((x, kernel), operand_parts, inner.orders, strict=False):
            source = tensor.convert(self.dtype.to_ir()).arrange(part.order).source
            operands.append(NamedTensor(part.transform.call([source], [inner.count(order)]), inner.shape(order)))
        lowering = next(direct_lowerings(inner, self.machine, self.dtype))
        products = lowering.build(inner, operands[0], operands[1], arithmetic).arrange(inner.result_order).source
        sizes = problem.shape(result_part.order)
        shape = [size for size in sizes.values() if size > 1]
        return NamedTensor(result_part.transform.call([products], shape), sizes)

    def _reading_backwards(self, problem: Problem, kernel: NamedTensor) -> tuple[Problem, NamedTensor]:
        """Skip a `reverse` of the kernel, such as an input gradient has, by reversing the matrix that transforms it."""
        flipped = reversed_taps(problem, kernel)
        rank = problem.conv.rank
        tiled = {f"w{d}" for d in range(rank - len(self.points), rank)}
        # Only the short side's matrix can be reversed, and in a kernel gradient the taps are the long side.
        if self.is_gradient or not flipped or not flipped <= tiled:
            return problem, kernel
        return with_reversed(problem, flipped), NamedTensor(Tensor(kernel.source.value.owner.operand), kernel.sizes)

    def _decompose(self, problem: Problem) -> tuple[Problem, list[_TransformedTensor]]:
        """Return the inner convolution, and the transforms of the input, the kernel and the result.

        The inner convolution has one group for each point, and its last spatial dimension runs over the tiles.
        """
        conv = problem.conv
        is_gradient = self.is_gradient
        # The first `kept` spatial dimensions are not transformed, and stay dimensions of the inner convolution.
        kept = conv.rank - len(self.points)
        # For each transformed dimension, this has the tilings of the input, the kernel and the result.
        tilings = list(map(functools.partial(_tilings, is_gradient), conv.windows[kept:], self.points))
        # The batch, which a kernel gradient adds up, is outermost. Features are innermost.
        batch = "c" if is_gradient else "n"
        # The tiles of all transformed dimensions become one dimension. If no kept dimension lies between the batch and
        # the tiles, the batch joins it too, and the inner convolution's own batch is 1.
        tiles = math.prod(input_tiling.tiles for input_tiling, _, _ in tilings) * (1 if kept else problem.sizes[batch])
        # A layer treats each tile alone, with one tap. A kernel gradient sums over the tiles, with a tap for each.
        windows = *conv.windows[:kept], Window(tiles, tiles if is_gradient else 1)
        orders = []
        parts = []
        # `letter` begins the names of a tensor's spatial axes, and `of_tensor` has its tiling along each dimension.
        for order, letter, of_tensor in zip(problem.orders, "iwo", zip(*tilings, strict=True), strict=True):
            outer = tuple(f"{letter}{d}" for d in range(kept))
            if batch in order:
                outer = (batch, *outer)
            features = tuple(name for name in order if name in "ncf" and name != batch)
            orders.append(("g", *outer, f"{letter}{kept}", *features))
            transform = WinogradTransformKernel(
                self.dtype.name,
                self.machine.bits,
                batch=problem.count(outer),
                tilings=of_tensor,
                features=problem.count(features),
                is_backward=letter == "o",
            )
            parts.append(
                _TransformedTensor(
                    ("g", *outer, *(f"{letter}{d}" for d in range(kept, conv.rank)), *features), transform
                )
            )
        inner = Problem(replace(conv, windows=windows, groups=math.prod(self.points)), *orders)
        return inner if kept else inner.resized(batch, 1), parts


def winograd_lowerings(problem: Problem, machine: Machine, dtype: DType) -> Iterator[Winograd]:
    """Yield the variants that are worth estimating for a problem, or none if the algorithm does not suit it."""
    conv = problem.conv
    features = conv.batch if problem.is_kernel_gradient else conv.inputs, conv.outputs
    if conv.groups > 1 or min(features) < _MIN_FEATURES:
        return
    # List the possible numbers of points for each of the last two dimensions, innermost first. A dimension needs no
    # stride or dilation, and a short side of 3 to 5.
    choices = []
    for w in reversed(conv.windows[-2:]):
        short = w.output if problem.is_kernel_gradient else w.taps
        if w.stride == w.input_dilation == w.kernel_dilation == 1 and 2 < short < max(_POINTS):
            choices.append([points for points in _POINTS if short < points])
        else:
            break
    # Along one dimension, only the largest tile is tried. Along two, both get the same number of points.
    for count in range(1, len(choices) + 1):
        for points in itertools.product(*choices[:count]):
            if points == (max(_POINTS),) or (count > 1 and len(set(points)) == 1):
                yield Winograd(machine, dtype, points, problem.is_kernel_gradient)


@functools.lru_cache(maxsize=256)
def _tilings(is_gradient: bool, window: Window, points: int) -> tuple[WinogradTiling, ...]:
    """Return the tiles and the matrices of the input, the kernel and the result along one dimension.

    This is the Toom-Cook product of polynomials, transposed. The matrices of the short and the long side evaluate a
    polynomial at the points, and the input's is the transpose of the one that interpolates from the points.
    """
    short, long = (window.output, window.taps) if is_gradient else (window.taps, window.output)
    # This many elements of the long side make a tile, and the input's tiles start as far apart.
    step = points - short + 1
    tiles = ceil_div(long, step)

    def evaluation(terms: int) -> np.ndarray:
        """Return the matrix that evaluates a polynomial of so many terms at the points. Its last row is for
        infinity.
        """
        return np.vstack([np.vander(_POINTS[points], terms, increasing=True), np.eye(terms)[-1]])

    interpolation = np.linalg.inv(evaluation(points)).T
    # Entries that are zero but for the inversion's rounding become exactly zero.
    interpolation[abs(interpolation) < 1e-9] = 0
    # Each row of the input's matrix is divided by its last nonzero entry. The resulting 1 saves a multiplication, and
    # the same row of the short side's matrix is multiplied to make up for it.
    scales = np.array([row[np.flatnonzero(row)[-1]] for row in interpolation])[:, None]

    def tiling(size: int, tiles: int, low: int, matrix: np.ndarray) -> WinogradTiling:
        return WinogradTiling(size, tiles, step, low, tuple(map(tuple, matrix.tolist())))

    short_matrix = evaluation(short) * scales
    if window.reversed:
        short_matrix = short_matrix[:, ::-1]
    input_tiling = tiling(window.size, tiles=tiles, low=window.low, matrix=interpolation / scales)
    short_tiling = tiling(short, tiles=1, low=0, matrix=short_matrix)
    long_tiling = tiling(long, tiles=tiles, low=0, matrix=evaluation(step))
    return (input_tiling, long_tiling, short_tiling) if is_gradient else (input_tiling, short_tiling, long_tiling)
