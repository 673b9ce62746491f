"""The base lowerings to one product: a library convolution, a matmul, or a multiply and reduce.

All three have the same steps, which `geometry.py` builds: im2col on the input, Toeplitz blocks in the kernel, the
product, and col2im on its result. They differ in the product, and in how they group the named axes into its dimensions.

The axes are `n` (batch), `g` (groups), `c` and `f` (input and output features), and for spatial dimension 0, `i0`, `w0`
and `o0` (input positions, taps and output positions). *Im2col* stacks shifted copies of the input, so that the taps
join the input features. With *col2im* the taps join the output features, and the results are then shifted and added.
*Toeplitz blocks* widen the window to compute several neighbouring outputs at once, as extra output features.

The *depth* is the axes that the product contracts. `geometry.rows` are the spatial axes that join the batch, and
`geometry.columns` are those that join the output features.
"""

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
from hlopass.passes.lib.conv.forms.lowerings.geometry import ProductGeometry, describe_strategies
from hlopass.passes.lib.conv.problem.task import AXIS_WORDS, Order, Problem
from hlopass.passes.lib.conv.problem.work import ConvWork, DotWork, MemoryPass, Work, innermost, run_length

# This attribute marks a convolution that the planner made, so that it is not planned again.
PLANNED = "hlopass.planned"


def crop_input(x: NamedTensor, windows: Mapping[int, Window]) -> NamedTensor:
    """Slice off what the windows' negative padding removes, to get the input that `Window.cropped` expects.

    `windows` maps spatial dimensions to their windows. Given negative padding, XLA:CPU of JAX 0.10 can read outside its
    input, so no op that is built here has any.
    """
    cropped = {d: window.cropped() for d, window in windows.items()}
    # Each span is (start, length, dilation).
    return x.view({f"i{d}": (first, window.size, 1) for d, (first, window) in cropped.items()})


class _ProductAxes(NamedTuple):
    """The named axes that make up each dimension of a product's input, kernel and result."""

    x: list[Order]
    kernel: list[Order]
    y: list[Order]

    @property
    def orders(self) -> list[Order]:
        """The axis order of each of the three tensors."""
        return [sum(axes, ()) for axes in self]


@dataclass(frozen=True)
class ProductLowering(BaseLowering):
    """What the lowerings to one product share."""

    strategies: str
    """For each spatial dimension, "k" to keep it, "i" for im2col, or "o" for col2im."""
    block_sizes: tuple[int, ...]
    """For each spatial dimension, the size of its Toeplitz blocks, or 0 for none."""
    minor: str = "c"
    """The kind of axis that is innermost in the product's input: "c", "w", "n", "o" or "g"."""

    @property
    def adds_results(self) -> bool:
        """Whether col2im adds up the product's results."""
        return "o" in self.strategies

    def adds_zeros(self, problem: Problem) -> bool:
        """Return whether Toeplitz blocks put zeros into the kernel."""
        return self.geometry(problem).adds_zeros

    def geometry(self, problem: Problem) -> ProductGeometry:
        """Return the shapes and the data movement of this lowering on a problem."""
        return ProductGeometry(problem, self.strategies, self.block_sizes)

    def _describe(self, product: str) -> str:
        """Return the words for a remark, given the name of the product."""
        words = product
        if steps := describe_strategies(self.strategies, self.block_sizes):
            words += f" ({steps})"
        if self.minor != "c":
            words += f", {AXIS_WORDS[self.minor]} innermost"
        return words

    def _depth(self, geometry: ProductGeometry) -> Order:
        """Return the contracted axes: the input features and the taps of im2col, in the order that `minor` asks for."""
        return (*geometry.im2col_taps, "c") if self.minor == "c" else ("c", *geometry.im2col_taps)


@dataclass(frozen=True)
class LibraryConvolution(ProductLowering):
    """A channels-last convolution over the kept dimensions, which the platform's library runs."""

    batch_grouped: bool = False
    """Whether the new op has its groups in the batch, and not in the features."""
    multiplies_matrices = True
    # Asked for a wider result, cuDNN still rounds it to the operands' type.
    rounds_sums = True

    def __str__(self) -> str:
        return self._describe(f"{self.strategies.count('k')}-D convolution")

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """Build the data movement and the convolution, and mark the convolution as planned."""
        geometry = self.geometry(problem)
        axes = self._axes(geometry)
        conv = self._convolution(geometry)
        x_order, kernel_order, y_order = axes.orders
        x = crop_input(x, {d: geometry.windows[d] for d in geometry.kept_dims})
        x = geometry.build_input(x.convert(arithmetic.operand_type.to_ir()), x_order)
        kernel = geometry.build_kernel(kernel.convert(x.element_type), kernel_order)
        y = build_convolution(
            conv,
            replace(Layout.channels_last(conv.rank), batch_grouped=self.batch_grouped),
            x.flatten(axes.x),
            kernel.flatten(axes.kernel),
            x.element_type if self.rounds_sums else arithmetic.sum_type.to_ir(),
            arithmetic.precision_config,
        )
        y.value.owner.attributes[PLANNED] = ir.UnitAttr.get()
        return geometry.build_result(NamedTensor(y.convert(arithmetic.sum_type.to_ir()), geometry.shape(y_order)))

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of the data movement and of the convolution."""
        geometry = self.geometry(problem)
        x_order, kernel_order, y_order = self._axes(geometry).orders
        conv = self._convolution(geometry)
        # XLA:CPU swaps operands if the kernel is the larger, and in a loop or a branch it then misses its library.
        in_library_layout = all(window.taps <= window.size for window in conv.windows)
        product = ConvWork(conv, self.batch_grouped, in_library_layout)
        return [*geometry.operand_work(x_order, kernel_order), product, *geometry.result_work(y_order)]

    def convolution(self, problem: Problem) -> Convolution:
        """Return the convolution that `build` emits for this problem."""
        return self._convolution(self.geometry(problem))

    def _axes(self, geometry: ProductGeometry) -> _ProductAxes:
        """Return the named axes of each dimension of the new op, which are (batch, *spatial, features)."""
        batch = ("n", *geometry.rows)
        depth = self._depth(geometry)
        features = ("g", *geometry.columns, "f") if self.minor == "c" else ("g", "f", *geometry.columns)
        positions, taps, outputs = ([(f"{kind}{d}",) for d in geometry.kept_dims] for kind in "iwo")
        x = [("g", *batch), *positions, depth] if self.batch_grouped else [batch, *positions, ("g", *depth)]
        return _ProductAxes(x, [*taps, depth, features], [batch, *outputs, features])

    def _convolution(self, geometry: ProductGeometry) -> Convolution:
        """Return the new op's windows, without negative padding, and its sizes."""
        crops = [geometry.windows[d].cropped() for d in geometry.kept_dims]
        windows = tuple(window for _, window in crops)
        batch = geometry.count(("n", *geometry.rows))
        inputs = geometry.count(self._depth(geometry))
        return Convolution(windows, batch, geometry.sizes["g"], inputs, geometry.count((*geometry.columns, "f")))


@dataclass(frozen=True)
class WideConvolution(LibraryConvolution):
    """A library convolution for a compiler that returns the sums of 16-bit operands unrounded, as a TPU's does."""

    rounds_sums = False


@dataclass(frozen=True)
class Matmul(ProductLowering):
    """One `dot_general`, with the groups as its batch dimension. No spatial dimension is kept."""

    transposes_kernel: bool = False
    """Whether the kernel has its contracted axes innermost, and not its output features."""
    multiplies_matrices = True
    groups_outermost = True

    def __str__(self) -> str:
        return self._describe("matmul") + (", kernel transposed" if self.transposes_kernel else "")

    @property
    def _input_is_left(self) -> bool:
        """Whether the input is the left operand. It is so if its innermost axis is a contracted one."""
        return self.minor in "cw"

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """Build the data movement and the `dot_general`."""
        geometry = self.geometry(problem)
        axes = self._axes(geometry)
        depth = self._depth(geometry)
        x_order, kernel_order, y_order = axes.orders
        x = geometry.build_input(x.convert(arithmetic.operand_type.to_ir()), x_order)
        kernel = geometry.build_kernel(kernel.convert(x.element_type), kernel_order)
        # With one group, the leading dimension is left out, and the op has no batch dimension.
        batch_dims = [0] if problem.conv.groups > 1 else []
        x_axes, kernel_axes, y_axes = axes if batch_dims else (dimensions[1:] for dimensions in axes)
        operands = [(x, x_axes), (kernel, kernel_axes)]
        (left, left_axes), (right, right_axes) = operands if self._input_is_left else operands[::-1]
        numbers = stablehlo.DotDimensionNumbers.get(
            batch_dims, batch_dims, [left_axes.index(depth)], [right_axes.index(depth)]
        )
        result = ir.RankedTensorType.get([geometry.count(names) for names in y_axes], arithmetic.sum_type.to_ir())
        y = stablehlo.dot_general(
            result,
            left.flatten(left_axes).value,
            right.flatten(right_axes).value,
            numbers,
            precision_config=arithmetic.precision_config,
        )
        return geometry.build_result(NamedTensor(Tensor(y), geometry.shape(y_order)))

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of the data movement and of the `dot_general`."""
        geometry = self.geometry(problem)
        axes = self._axes(geometry)
        depth = self._depth(geometry)
        x_order, kernel_order, y_order = axes.orders
        left, right = (axes.x, axes.kernel) if self._input_is_left else (axes.kernel, axes.x)
        groups, rows, columns = map(geometry.count, axes.y)
        # Unless they are transposed, the operands are (groups, rows, depth) and (groups, depth, columns).
        product = DotWork(
            groups,
            rows,
            geometry.count(depth),
            columns,
            left_transposed=left[1] == depth,
            right_transposed=right[2] == depth,
        )
        return [*geometry.operand_work(x_order, kernel_order), product, *geometry.result_work(y_order)]

    def _axes(self, geometry: ProductGeometry) -> _ProductAxes:
        """Return the named axes of each of the three dimensions of the operands and the result. The groups come
        first.
        """
        groups = ("g",)
        depth = self._depth(geometry)
        columns = (*geometry.columns, "f")
        rows = (*geometry.rows, "n") if self.minor == "n" else ("n", *geometry.rows)
        kernel = [groups, columns, depth] if self.transposes_kernel else [groups, depth, columns]
        if self._input_is_left:
            return _ProductAxes([groups, rows, depth], kernel, [groups, rows, columns])
        return _ProductAxes([groups, depth, rows], kernel, [groups, columns, rows])


@dataclass(frozen=True)
class MultiplyReduce(ProductLowering):
    """Elementwise products and then a reduce, for a kernel gradient with very few features in each group.

    The groups can stay innermost here, where a matmul would have to transpose them outwards. `minor` is "g" or "w".
    """

    def __str__(self) -> str:
        return self._describe("multiply and reduce")

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """Build im2col, broadcast both operands to all axes, multiply them, and sum over the depth."""
        geometry = self.geometry(problem)
        x_order, kernel_order, order = self._orders(geometry)
        x = geometry.build_input(x.convert(arithmetic.sum_type.to_ir()), x_order)
        kernel = geometry.build_kernel(kernel.convert(x.element_type), kernel_order)
        shape = geometry.shape(order)
        return geometry.build_result((x.broadcast(shape) * kernel.broadcast(shape)).sum(self._depth(geometry)))

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of the data movement and of the fused multiply and reduce."""
        geometry = self.geometry(problem)
        x_order, kernel_order, order = self._orders(geometry)
        elements = geometry.count(order)
        row_length = run_length(geometry.sizes, order)
        depth = self._depth(geometry)
        along_rows = innermost(geometry.sizes, order) in depth
        y_order = tuple(name for name in order if name not in depth)
        operand_work = geometry.operand_work(x_order, kernel_order)
        kind = "reduce rows" if along_rows else "reduce"
        return [
            # XLA fuses the gather of im2col into the loop that multiplies, so the gather is not counted.
            *(item for item in operand_work if not (isinstance(item, MemoryPass) and item.kind == "gather")),
            MemoryPass(kind, elements, row_length, temporary_elements=elements + geometry.count(y_order)),
            *geometry.result_work(y_order),
        ]

    def _orders(self, geometry: ProductGeometry) -> tuple[Order, Order, Order]:
        """Return the axis orders of the input, of the kernel, and of their products before the sum."""
        features = ("f", *geometry.columns)
        depth = self._depth(geometry)
        rows = ("n", *geometry.rows)
        x_order = {"g": (*rows, *depth, "g"), "w": ("g", *rows, *depth)}[self.minor]
        kernel_order = (*features, *(name for name in x_order if name == "g" or name in depth))
        return x_order, kernel_order, (*features, *x_order)
