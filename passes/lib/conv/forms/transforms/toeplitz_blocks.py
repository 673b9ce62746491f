"""The transforms that fold a spatial dimension into the features, with pads, slices and reshapes alone.

They make the Toeplitz blocks of `lowerings/toeplitz.py` without im2col. That suits a TPU, whose compiler turns a gather
into a loop. The input is split into blocks that join the input features, and the blocks of outputs join the output
features. The dimension stays, shorter by the block size, so the op keeps its rank.

With the taps (a, b, c) and blocks of 2, the new op has 2 taps, each a matrix of 2 input and 2 output features:

              tap 0   tap 1
    row 0     a b     c 0
    row 1     0 a     b c

The temporary axis `row` is an output's place in its block, and `phase` is an input's place in its block.

`x.view({axis: (start, length, dilation)})` dilates an axis and takes `length` places of it from `start`, with zeros
wherever `x` has no element. So a negative `start` pads in front.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.sizes import ceil_div, size_after_dilation
from hlopass.passes.lib.conv.forms.lowerings.toeplitz import ToeplitzWindow, toeplitz_window
from hlopass.passes.lib.conv.forms.transforms.base import Transform, copy_of
from hlopass.passes.lib.conv.problem.task import InnerConvolution, Problem
from hlopass.passes.lib.conv.problem.work import MemoryPass, Work


def layer_window(window: Window) -> Window:
    """Return the window of the layer whose kernel gradient has `window`, and the other way round.

    The taps and the outputs change places, and so do the stride and the kernel dilation.
    """
    turned = replace(window, taps=window.output, stride=window.kernel_dilation, kernel_dilation=window.stride)
    return turned.with_output(window.taps)


@dataclass(frozen=True)
class _BlockedToeplitz:
    """A Toeplitz window whose input is split into blocks too.

    A block of outputs reads `taps` input blocks, and the next block of outputs starts one input block later. The
    Toeplitz matrix has a row for each output of a block. Each row is the one above, shifted by the layer's stride.
    """

    toeplitz: ToeplitzWindow
    """Its `old` is the layer's window. Its `new` has one output for each block of outputs, and reads single inputs."""

    @property
    def input_block(self) -> int:
        """The number of inputs in a block. If there is only one block of outputs, it is all that they read."""
        new = self.toeplitz.new
        return new.stride if new.output > 1 else new.taps

    @property
    def output_block(self) -> int:
        """The number of outputs in a block."""
        return self.toeplitz.block_size

    @property
    def taps(self) -> int:
        """The number of input blocks that a block of outputs reads."""
        return ceil_div(self.toeplitz.new.taps, self.input_block)

    @property
    def window(self) -> Window:
        """The new op's window, which slides over blocks with no stride, padding or dilation."""
        return Window(self.toeplitz.new.output + self.taps - 1, self.taps)

    @property
    def row_length(self) -> int:
        """The length of a row of the matrix, with a place for each hole of the input."""
        return size_after_dilation(self.taps * self.input_block, self.toeplitz.old.input_dilation)

    @property
    def kernel_range(self) -> range:
        """The positions in the dilated kernel that some row holds. Those outside the kernel are zeros."""
        # Row 0 starts here, and each later row a stride earlier. The dimension only names axes, so any will do.
        start = self.toeplitz.kernel_unfolding(dimension=0).start
        return range(start - (self.output_block - 1) * self.toeplitz.old.stride, start + self.row_length)

    def split_input(self, x: NamedTensor, axis: str, into: str) -> NamedTensor:
        """Pad the input to whole blocks along `axis`, and merge the positions within a block into the axis `into`."""
        x = x.view({axis: (-self.toeplitz.new.low, self.window.size * self.input_block, 1)})
        return x.split(axis, {axis: self.window.size, "phase": self.input_block}).merge(("phase", into), into)

    def expand_kernel(self, kernel: NamedTensor, axis: str) -> NamedTensor:
        """Build the Toeplitz matrix from the taps along `axis`. It has the new axes `row` and `phase`.

        The rows are made from one long row, by doubling: each step appends shifted copies of the rows so far. A product
        with a matrix of zeros and ones would be simpler, but would turn an infinite tap into NaNs.

        In the module's example, the long row is `0 a b c 0`. One step cuts the front off it, which leaves row 0,
        `a b c 0`, and appends a copy with the end cut off, which is row 1, `0 a b c`.
        """
        old = self.toeplitz.old
        rows = kernel.view({axis: (self.kernel_range.start, len(self.kernel_range), old.kernel_dilation)})
        for count, added in self._doublings():
            shift = added * old.stride
            length = rows.size(axis) - shift
            # Each new row is the one `added` rows above it, shifted right. All rows become shorter by that shift.
            lower = rows.slice({"row": range(count - added, count), axis: range(length)})
            upper = rows.slice({axis: range(shift, shift + length)})
            rows = NamedTensor.concatenate([upper, lower], "row")
        # Only the columns that meet real inputs are kept.
        rows = rows.slice({axis: range(0, self.row_length, old.input_dilation)})
        return rows.split(axis, {axis: self.taps, "phase": self.input_block})

    def sum_diagonals(self, rows: NamedTensor, axis: str) -> NamedTensor:
        """Build the transpose of `expand_kernel`: each tap is the sum of one diagonal, and the rest is sliced off."""
        old = self.toeplitz.old
        rows = rows.merge((axis, "phase"), axis).view({axis: (0, self.row_length, old.input_dilation)})
        for count, added in reversed(list(self._doublings())):
            shift = added * old.stride
            length = rows.size(axis) + shift
            # Undo one doubling: pad the older rows in front and the added ones at the end, and add each of the added
            # rows to the row that it was copied from.
            upper = rows.view({"row": (0, count, 1), axis: (-shift, length, 1)})
            lower = rows.slice({"row": range(count, count + added)})
            rows = upper + lower.view({"row": (added - count, count, 1), axis: (0, length, 1)})
        # One long row is left, which covers `kernel_range`. Take the dilated kernel from it, and then drop the holes.
        taps = rows.without("row").view({axis: (-self.kernel_range.start, old.span, 1)})
        return taps.slice({axis: range(0, old.span, old.kernel_dilation)})

    def matrix_work(self, elements_per_tap: int) -> MemoryPass:
        """Return the work of `expand_kernel` or of `sum_diagonals`, if each tap has `elements_per_tap` weights."""
        rows = elements_per_tap * self.output_block
        elements = rows * self.taps * self.input_block
        # The number of rows doubles in each step, so all steps together hold about twice the rows of the last.
        temporary_elements = elements + 2 * rows * len(self.kernel_range)
        return MemoryPass("copy", elements, row_length=self.input_block, temporary_elements=temporary_elements)

    def _doublings(self) -> Iterator[tuple[int, int]]:
        """Yield, for each step, how many rows there are and how many it adds. Six rows take (1, 1), (2, 2), (4, 2)."""
        count = 1
        while count < self.output_block:
            yield count, min(count, self.output_block - count)
            count *= 2


@dataclass(frozen=True)
class ToeplitzBlocks(Transform):
    """Moves `block_size` outputs into the output features, and a block of inputs into the input features."""

    dimension: int
    block_size: int

    def __str__(self) -> str:
        return f"Toeplitz blocks of {self.block_size} on dim {self.dimension}"

    def inner(self, problem: Problem) -> Problem:
        """Return the problem over blocks, which has more features on both sides."""
        conv = problem.conv
        blocks = self._blocks(problem)
        problem = problem.with_window(self.dimension, blocks.window)
        return problem.changed(inputs=conv.inputs * blocks.input_block, outputs=conv.outputs * blocks.output_block)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: InnerConvolution) -> NamedTensor:
        """Build the Toeplitz kernel, convolve the blocked input with it, and merge the blocks back into the outputs."""
        blocks = self._blocks(problem)
        d = self.dimension
        kernel = blocks.expand_kernel(kernel, f"w{d}").merge(("phase", "c"), "c").merge(("row", "f"), "f")
        y = convolve(blocks.split_input(x, f"i{d}", "c"), kernel)
        # `join` expects the axis that is called `row` here under the name `b<d>`.
        return blocks.toeplitz.join(y.split("f", {f"b{d}": blocks.output_block, "f": problem.conv.outputs}), d)

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of copying the input and the result, and of building the Toeplitz kernel."""
        inner = self.inner(problem)
        elements_per_tap = problem.count(problem.kernel_order) // problem.sizes[f"w{self.dimension}"]
        copies = copy_of(inner, inner.input_order), copy_of(inner, inner.result_order)
        return [*copies, self._blocks(problem).matrix_work(elements_per_tap)]

    def adds_zeros(self, problem: Problem) -> bool:
        """Return True, since the Toeplitz matrix is zero outside its band."""
        return True

    def _blocks(self, problem: Problem) -> _BlockedToeplitz:
        """Return the blocks of the op's window."""
        return _BlockedToeplitz(toeplitz_window(problem.conv.windows[self.dimension], self.block_size))


@dataclass(frozen=True)
class ToeplitzGradient(Transform):
    """Computes a kernel gradient as that of the same layer in Toeplitz blocks.

    The inner op gives the gradient of the whole Toeplitz matrix: each input of a block meets each of `block_size`
    cotangents. A tap's gradient is then the sum of its diagonal.
    """

    dimension: int
    block_size: int

    def __str__(self) -> str:
        return f"gradient of Toeplitz blocks of {self.block_size} on dim {self.dimension}"

    @property
    def adds_results(self) -> bool:
        """True, since the diagonals are summed."""
        return True

    def inner(self, problem: Problem) -> Problem:
        """Return the kernel gradient of the blocked layer, whose input features are this op's batch."""
        conv = problem.conv
        blocks = self._blocks(problem)
        problem = problem.with_window(self.dimension, layer_window(blocks.window))
        return problem.changed(batch=conv.batch * blocks.input_block, outputs=conv.outputs * blocks.output_block)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: InnerConvolution) -> NamedTensor:
        """Split the input and the cotangent, which is `kernel`, into blocks, convolve them, and sum the diagonals."""
        conv = problem.conv
        blocks = self._blocks(problem)
        inputs, taps, outputs = (f"{kind}{self.dimension}" for kind in "iwo")
        count = blocks.window.output
        size = blocks.output_block
        # The first block starts `skip` outputs before the layer's first real one, so the cotangent gets zeros there.
        kernel = kernel.view({taps: (-blocks.toeplitz.skip, count * size, 1)}).split(taps, {taps: count, "row": size})
        y = convolve(blocks.split_input(x, inputs, "n"), kernel.merge(("row", "f"), "f"))
        y = y.split("n", {"phase": blocks.input_block, "n": conv.batch}).split("f", {"row": size, "f": conv.outputs})
        return blocks.sum_diagonals(y, outputs)

    def work(self, problem: Problem) -> list[Work]:
        """Return the work of copying both operands, and of summing the diagonals."""
        inner = self.inner(problem)
        elements_per_tap = problem.count(problem.result_order) // problem.sizes[f"o{self.dimension}"]
        copies = copy_of(inner, inner.input_order), copy_of(inner, inner.kernel_order)
        return [*copies, self._blocks(problem).matrix_work(elements_per_tap)]

    def adds_zeros(self, problem: Problem) -> bool:
        """Return whether the cotangent must be padded with zeros to whole blocks."""
        blocks = self._blocks(problem)
        return blocks.window.output * blocks.output_block != blocks.toeplitz.old.output

    def _blocks(self, problem: Problem) -> _BlockedToeplitz:
        """Return the blocks of the layer's window, which is not this op's own."""
        return _BlockedToeplitz(toeplitz_window(layer_window(problem.conv.windows[self.dimension]), self.block_size))
