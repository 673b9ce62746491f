"""Im2col and col2im: the shapes of a product lowering, and the data movement before and after its product.

The lowerings of `products.py` compute a convolution with one *product*: a matmul, a library convolution, or a multiply
and reduce. They give each spatial dimension a *strategy*, written as one character:

    k  keep     the dimension stays a dimension of a convolution
    i  im2col   shifted copies of the input are stacked, so that the taps join the input features
    o  col2im   the taps join the output features, and the products are then shifted and added

A dimension may first be put into *Toeplitz blocks* (see `toeplitz.py`): a wider window computes a block of neighbouring
outputs at once, as extra output features. The axis `b0`, `b1`, ... then counts the outputs within a block, and `o0`,
`o1`, ... counts the blocks. A block size of 0 means no blocks.

For example, take a 10x10 input with 4 features, a 3x3 window and 5 output features. With the strategies "io", the
product has 8 * 10 rows (o0, i1), a depth of 3 * 4 (w0, c), and 3 * 5 columns (w1, f). Col2im then adds three shifted
slices of it, which turns (i1, w1) into the 8 outputs o1.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.unfold import UnfoldedAxis, Unfolding, unfold
from hlopass.passes.lib.conv.forms.lowerings.toeplitz import toeplitz_window
from hlopass.passes.lib.conv.problem.task import Order, Problem
from hlopass.passes.lib.conv.problem.work import MemoryPass, Work, innermost, run_length, transpose_work


def describe_strategies(strategies: str, block_sizes: Sequence[int]) -> str:
    """Return words for a remark, such as `im2col on dims 0,1; Toeplitz blocks of 16 on dim 1`. They may be empty."""
    blocks = "x".join(str(size) for size in block_sizes if size)
    dimensions = {
        "im2col": [d for d, strategy in enumerate(strategies) if strategy == "i"],
        "col2im": [d for d, strategy in enumerate(strategies) if strategy == "o"],
        f"Toeplitz blocks of {blocks}": [d for d, size in enumerate(block_sizes) if size],
    }
    return "; ".join(
        f"{step} on {'dim' if len(dims) == 1 else 'dims'} {','.join(map(str, dims))}"
        for step, dims in dimensions.items()
        if dims
    )


class ProductGeometry:
    """A problem under given strategies and block sizes. It builds the data movement, and lists its work."""

    def __init__(self, problem: Problem, strategies: str, block_sizes: Sequence[int]) -> None:
        self.problem = problem
        # For each dimension that has blocks, its `old` window and the `new` one that computes a block at a time.
        self.toeplitz = {d: toeplitz_window(problem.conv.windows[d], n) for d, n in enumerate(block_sizes) if n}
        # The windows and the axes' sizes once the Toeplitz blocks are applied.
        self.windows = list(problem.conv.windows)
        self.sizes = dict(problem.sizes)
        for d, blocked in self.toeplitz.items():
            self.windows[d] = blocked.new
            self.sizes |= {f"w{d}": blocked.new.taps, f"o{d}": blocked.new.output, f"b{d}": blocked.block_size}
        self.kept_dims = [d for d, strategy in enumerate(strategies) if strategy == "k"]
        self.im2col_dims = [d for d, strategy in enumerate(strategies) if strategy == "i"]
        self.col2im_dims = [d for d, strategy in enumerate(strategies) if strategy == "o"]
        # The axes that join the batch: the outputs of im2col dimensions, and the inputs of col2im dimensions.
        self.rows = tuple(f"o{d}" if code == "i" else f"i{d}" for d, code in enumerate(strategies) if code != "k")
        # The axes that join the input features.
        self.im2col_taps = tuple(f"w{d}" for d in self.im2col_dims)
        # The axes that join the output features.
        self.columns = (*(f"w{d}" for d in self.col2im_dims), *(f"b{d}" for d in self.toeplitz))

    @property
    def adds_zeros(self) -> bool:
        """Whether Toeplitz blocks put zeros into the kernel."""
        return any(blocked.adds_zeros for blocked in self.toeplitz.values())

    def count(self, order: Sequence[str]) -> int:
        """Return the number of elements of a tensor with these axes."""
        return math.prod([self.sizes[name] for name in order])

    def shape(self, order: Sequence[str]) -> dict[str, int]:
        """Return the size of each of these axes, in their order."""
        return {name: self.sizes[name] for name in order}

    def build_input(self, x: NamedTensor, order: Order) -> NamedTensor:
        """Apply im2col to the input, and arrange its axes in `order`."""
        return unfold(x, self._input_unfoldings(), order)

    def build_kernel(self, kernel: NamedTensor, order: Order) -> NamedTensor:
        """Expand the kernel into its Toeplitz blocks, and arrange its axes in `order`."""
        return unfold(kernel, self._kernel_unfoldings(), order)

    def build_result(self, products: NamedTensor) -> NamedTensor:
        """Turn the product's result into the convolution's: apply col2im, and merge the blocks into the outputs."""
        y = products
        for d in self.col2im_dims:
            y = self._col2im(y, d)
        y = y.arrange(self._blocked_result_order())
        for d, blocked in self.toeplitz.items():
            y = blocked.join(y, d)
        return y

    def operand_work(self, input_order: Order, kernel_order: Order) -> list[Work]:
        """Return the work of `build_input` and `build_kernel` with these orders."""
        problem = self.problem
        return [
            *self._unfold_work(problem.input_order, self._input_unfoldings(), input_order),
            *self._unfold_work(problem.kernel_order, self._kernel_unfoldings(), kernel_order),
        ]

    def result_work(self, order: Order) -> list[Work]:
        """Return the work of `build_result`, for products whose axes are in `order`."""
        work: list[Work] = []
        for d in self.col2im_dims:
            # If the taps are innermost, a slice of one tap cannot be read a row at a time.
            row_length = 1 if innermost(self.sizes, order) == f"w{d}" else run_length(self.sizes, order)
            order = tuple(f"o{d}" if name == f"i{d}" else name for name in order if name != f"w{d}")
            elements = self.count(order)
            taps = self.sizes[f"w{d}"]
            # The sum takes a buffer, and so does each of its terms if there are several.
            buffers = 1 + taps if taps > 1 else 1
            work.append(
                MemoryPass("fold", elements * taps, row_length, temporary_elements=elements * buffers, terms=taps)
            )
        work += transpose_work(self.sizes, order, self._blocked_result_order())
        if any(blocked.block_size * blocked.new.output != blocked.old.output for blocked in self.toeplitz.values()):
            # The blocks hold spare outputs, which a slice drops.
            elements = self.count(order)
            row_length = run_length(self.problem.sizes, self.problem.result_order)
            work.append(MemoryPass("copy", elements, row_length, elements))
        return work

    def _blocked_result_order(self) -> Order:
        """Return the result's order with each block axis just inside its outputs, so that a reshape merges the two."""
        with_block_axis = {f"o{d}": (f"o{d}", f"b{d}") for d in self.toeplitz}
        return tuple(part for name in self.problem.result_order for part in with_block_axis.get(name, (name,)))

    def _input_unfoldings(self) -> list[Unfolding]:
        """Return, for each im2col dimension, the unfolding of the input's positions into outputs and taps."""
        unfoldings = []
        for d in self.im2col_dims:
            window = self.windows[d]
            along_outputs = UnfoldedAxis(f"o{d}", self.sizes[f"o{d}"], window.stride)
            along_taps = UnfoldedAxis(f"w{d}", window.taps, window.kernel_dilation)
            unfoldings.append(Unfolding(f"i{d}", -window.low, along_outputs, along_taps, window.input_dilation))
        return unfoldings

    def _kernel_unfoldings(self) -> list[Unfolding]:
        """Return the unfolding of the kernel's taps for each dimension that has Toeplitz blocks."""
        return [blocked.kernel_unfolding(d) for d, blocked in self.toeplitz.items()]

    def _col2im(self, products: NamedTensor, d: int) -> NamedTensor:
        """Add up the products of dimension `d`, in which every input position has met every tap.

        With no stride, padding or dilation, `y[o]` is the sum over `t` of `products[o + t, t]`. In general, tap
        `t` of output `o` is at position `o * stride + t * kernel_dilation - low` of the dilated input.
        """
        window = self.windows[d]
        positions = f"i{d}"
        taps = f"w{d}"
        # This is the span of positions that one tap reads, from the first output to the last.
        length = (window.output - 1) * window.stride + 1
        # Build any pending reshape now, so that the slices of all taps share it.
        products = products.reshaped()
        # For each tap, `view` dilates the positions and takes (start, length) of them, with zeros for the padding. The
        # last slice then keeps one position for each output.
        terms = (
            products.slice({taps: range(tap, tap + 1)})
            .view({positions: (tap * window.kernel_dilation - window.low, length, window.input_dilation)})
            .slice({positions: range(0, length, window.stride)})
            for tap in range(window.taps)
        )
        return functools.reduce(operator.add, terms).without(taps).rename({positions: f"o{d}"})

    def _unfold_work(self, before: Order, unfoldings: list[Unfolding], after: Order) -> list[Work]:
        """Return the work of `unfold`, from a tensor in the order `before` to one in the order `after`.

        Each unfolding replaces one axis by two, such as the input's positions by outputs and taps.
        """
        old_sizes = self.problem.sizes
        source_elements = self.problem.count(before)
        work: list[Work] = []

        # First the source is padded, sliced or dilated to just the range that the unfoldings read. That range begins at
        # `start - backwards`, so there is nothing to do if it begins at 0 and covers the whole, undilated axis.
        if any(u.start - u.backwards != 0 or u.length != old_sizes[u.axis] or u.dilation > 1 for u in unfoldings):
            padded = old_sizes | {u.axis: u.length for u in unfoldings}
            source_elements = math.prod([padded[name] for name in before])
            kind = "dilate" if any(u.dilation > 1 for u in unfoldings) else "copy"
            work.append(MemoryPass(kind, source_elements, run_length(padded, before), source_elements))

        # If the windows neither overlap nor leave gaps, a reshape into (outer, inner) axes and a transpose do the rest.
        if all(u.as_reshape() for u in unfoldings):
            split = {u.axis: [new_axis.name for new_axis in u.as_reshape() or ()] for u in unfoldings}
            reshaped = [part for name in before for part in split.get(name, [name])]
            return work + transpose_work(self.sizes, reshaped, after)

        # Otherwise a gather copies rows along the new innermost axis.
        last = innermost(self.sizes, after) or ""
        row_length = self.sizes[last]
        rows_are_contiguous = last == innermost(old_sizes, before)
        for u in unfoldings:
            for new_axis in (u.first, u.second):
                if new_axis.name == last:
                    # A row that runs backwards is gathered one element at a time.
                    row_length = row_length if new_axis.step > 0 else 1
                    rows_are_contiguous = u.axis == innermost(old_sizes, before) and abs(new_axis.step) == 1
        # The gather copies contiguous slices, so `unfold` first transposes a source in which the rows are scattered.
        if not rows_are_contiguous and row_length > 1:
            work.append(MemoryPass("transpose", source_elements, row_length, source_elements))
        elements = self.count(after)
        return [*work, MemoryPass("gather", elements, row_length, elements)]
