"""Endings in one product of an unfolded input and a banded kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout, build_convolution
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.forms.lowerings.geometry import Geometry, describe
from hlopass.passes.lib.conv.problem.task import Order, Problem
from hlopass.passes.lib.conv.problem.work import Conv, Dot, Sweep, Work, innermost, run_length

# On a convolution that the planner made, so that it is not planned again.
PLANNED = "hlopass.planned"
_INNERMOST = {"c": "features", "w": "taps", "n": "batch", "o": "outputs", "g": "groups"}


def crop(x: NamedTensor, windows: Mapping[int, Window]) -> NamedTensor:
    """The input for `Window.cropped`. Given negative padding, XLA:CPU of JAX 0.10 can read outside its input."""
    cropped = {d: window.cropped() for d, window in windows.items()}
    return x.view({f"i{d}": (first, window.size, 1) for d, (first, window) in cropped.items()})


class _Axes(NamedTuple):
    """The named axes in each dimension of a product's operands and result."""

    x: list[Order]
    kernel: list[Order]
    y: list[Order]

    @property
    def orders(self) -> list[Order]:
        return [sum(axes, ()) for axes in self]


@dataclass(frozen=True)
class Product(BaseLowering):
    """`letters` and `tiles` are those of `Geometry`. `minor` is the kind of axis that the input has innermost."""

    letters: str
    tiles: tuple[int, ...]
    minor: str = "c"

    @property
    def adds_results(self) -> bool:
        return "o" in self.letters

    def adds_zeros(self, problem: Problem) -> bool:
        return self.geometry(problem).adds_zeros

    def geometry(self, problem: Problem) -> Geometry:
        return Geometry(problem, self.letters, self.tiles)

    def _describe(self, what: str) -> str:
        moves = describe(self.letters, self.tiles)
        return what + f" ({moves})" * bool(moves) + f", {_INNERMOST[self.minor]} innermost" * (self.minor != "c")

    def _depth(self, geometry: Geometry) -> Order:
        return (*geometry.taps_in, "c") if self.minor == "c" else ("c", *geometry.taps_in)


@dataclass(frozen=True)
class LibraryConvolution(Product):
    """A channels-last convolution over the kept dimensions."""

    batch_grouped: bool = False
    multiplies_matrices = True
    # Asked for a wider result, cuDNN still rounds it to the operands' type.
    rounds_sums = True

    def __str__(self) -> str:
        return self._describe(f"{self.letters.count('k')}-D convolution")

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        geometry = self.geometry(problem)
        axes, conv = self._axes(geometry), self._convolution(geometry)
        x_order, kernel_order, y_order = axes.orders
        x = crop(x, {d: geometry.windows[d] for d in geometry.kept})
        x = geometry.input(x.convert(arithmetic.operand_type.to_ir()), x_order)
        kernel = geometry.kernel(kernel.convert(x.element_type), kernel_order)
        y = build_convolution(
            conv,
            replace(Layout.channels_last(conv.rank), batch_grouped=self.batch_grouped),
            x.flatten(axes.x),
            kernel.flatten(axes.kernel),
            x.element_type if self.rounds_sums else arithmetic.sum_type.to_ir(),
            arithmetic.precision_config,
        )
        y.value.owner.attributes[PLANNED] = ir.UnitAttr.get()
        return geometry.result(NamedTensor(y.convert(arithmetic.sum_type.to_ir()), geometry.shape(y_order)))

    def work(self, problem: Problem) -> list[Work]:
        geometry = self.geometry(problem)
        x_order, kernel_order, y_order = self._axes(geometry).orders
        conv = self._convolution(geometry)
        # XLA:CPU swaps operands that are the wrong way round, and in a loop or a branch it then misses its library.
        product = Conv(conv, self.batch_grouped, all(window.taps <= window.size for window in conv.windows))
        return [*geometry.operand_work(x_order, kernel_order), product, *geometry.result_work(y_order)]

    def convolution(self, problem: Problem) -> Convolution:
        """The op that it builds."""
        return self._convolution(self.geometry(problem))

    def _axes(self, geometry: Geometry) -> _Axes:
        batch, depth = ("n", *geometry.rows), self._depth(geometry)
        features = ("g", *geometry.columns, "f") if self.minor == "c" else ("g", "f", *geometry.columns)
        positions, taps, outputs = ([(f"{letter}{d}",) for d in geometry.kept] for letter in "iwo")
        x = [("g", *batch), *positions, depth] if self.batch_grouped else [batch, *positions, ("g", *depth)]
        return _Axes(x, [*taps, depth, features], [batch, *outputs, features])

    def _convolution(self, geometry: Geometry) -> Convolution:
        windows = tuple(geometry.windows[d].cropped()[1] for d in geometry.kept)
        batch, inputs = geometry.count(("n", *geometry.rows)), geometry.count(self._depth(geometry))
        return Convolution(windows, batch, geometry.sizes["g"], inputs, geometry.count((*geometry.columns, "f")))


@dataclass(frozen=True)
class WideConvolution(LibraryConvolution):
    """For a compiler that gives the sums of narrow operands in their wide type."""

    rounds_sums = False


@dataclass(frozen=True)
class MatrixProduct(Product):
    """One `dot_general`, with the groups as its batch. If `flipped`, the kernel has its depth innermost."""

    flipped: bool = False
    multiplies_matrices = groups_outermost = True

    def __str__(self) -> str:
        return self._describe("matrix product") + ", kernel transposed" * self.flipped

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        geometry = self.geometry(problem)
        axes, depth = self._axes(geometry), self._depth(geometry)
        x_order, kernel_order, y_order = axes.orders
        x = geometry.input(x.convert(arithmetic.operand_type.to_ir()), x_order)
        kernel = geometry.kernel(kernel.convert(x.element_type), kernel_order)
        first = 0 if problem.conv.groups > 1 else 1
        operands = [(x, axes.x[first:]), (kernel, axes.kernel[first:])]
        (left, left_axes), (right, right_axes) = operands if self.minor in "cw" else operands[::-1]
        numbers = stablehlo.DotDimensionNumbers.get(
            [0][first:], [0][first:], [left_axes.index(depth)], [right_axes.index(depth)]
        )
        result = ir.RankedTensorType.get([geometry.count(a) for a in axes.y[first:]], arithmetic.sum_type.to_ir())
        y = stablehlo.dot_general(
            result,
            left.flatten(left_axes).value,
            right.flatten(right_axes).value,
            numbers,
            precision_config=arithmetic.precision_config,
        )
        return geometry.result(NamedTensor(Tensor(y), geometry.shape(y_order)))

    def work(self, problem: Problem) -> list[Work]:
        geometry = self.geometry(problem)
        axes, depth = self._axes(geometry), self._depth(geometry)
        x_order, kernel_order, y_order = axes.orders
        left, right = (axes.x, axes.kernel) if self.minor in "cw" else (axes.kernel, axes.x)
        groups, rows, columns = map(geometry.count, axes.y)
        product = Dot(groups, rows, geometry.count(depth), columns, left[1] == depth, right[2] == depth)
        return [*geometry.operand_work(x_order, kernel_order), product, *geometry.result_work(y_order)]

    def _axes(self, geometry: Geometry) -> _Axes:
        groups, depth, columns = ("g",), self._depth(geometry), (*geometry.columns, "f")
        rows = (*geometry.rows, "n") if self.minor == "n" else ("n", *geometry.rows)
        kernel = [groups, columns, depth] if self.flipped else [groups, depth, columns]
        if self.minor in "cw":
            return _Axes([groups, rows, depth], kernel, [groups, rows, columns])
        return _Axes([groups, depth, rows], kernel, [groups, columns, rows])


@dataclass(frozen=True)
class Reduction(Product):
    """Elementwise products, then a sum. The groups can stay innermost, where a matrix product has to move them."""

    def __str__(self) -> str:
        return self._describe("multiply and reduce")

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        geometry = self.geometry(problem)
        x_order, kernel_order, order = self._orders(geometry)
        x = geometry.input(x.convert(arithmetic.sum_type.to_ir()), x_order)
        kernel = geometry.kernel(kernel.convert(x.element_type), kernel_order)
        shape = geometry.shape(order)
        return geometry.result((x.broadcast(shape) * kernel.broadcast(shape)).sum(self._depth(geometry)))

    def work(self, problem: Problem) -> list[Work]:
        geometry = self.geometry(problem)
        x_order, kernel_order, order = self._orders(geometry)
        elements, run = geometry.count(order), run_length(geometry.sizes, order)
        depth = self._depth(geometry)
        along_rows = innermost(geometry.sizes, order) in depth
        y_order = tuple(name for name in order if name not in depth)
        return [
            # XLA unfolds the input and multiplies in one loop.
            *(item for item in geometry.operand_work(x_order, kernel_order) if item[0] != "gather"),
            Sweep("reduce rows" if along_rows else "reduce", elements, run, elements + geometry.count(y_order)),
            *geometry.result_work(y_order),
        ]

    def _orders(self, geometry: Geometry) -> tuple[Order, Order, Order]:
        free, depth = ("f", *geometry.columns), self._depth(geometry)
        inner = {"g": ("n", *geometry.rows, *depth, "g"), "w": ("g", "n", *geometry.rows, *depth)}[self.minor]
        return inner, (*free, *(name for name in inner if name == "g" or name in depth)), (*free, *inner)
