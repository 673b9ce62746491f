"""The moves that fold a spatial dimension into the features, with pads, slices and reshapes alone.

The dimension stays, shorter by the tile, so the op keeps its rank.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.sizes import ceil_div, size_after_dilation
from hlopass.passes.lib.conv.forms.lowerings.band import BandedWindow, band
from hlopass.passes.lib.conv.forms.transforms.base import Transform, copy_of
from hlopass.passes.lib.conv.problem.task import Convolve, Problem
from hlopass.passes.lib.conv.problem.work import Sweep, Work


def layer_window(window: Window) -> Window:
    """The window of the layer whose kernel gradient has `window`: taps and outputs change places."""
    turned = replace(window, taps=window.output, stride=window.kernel_dilation, kernel_dilation=window.stride)
    return turned.with_output(window.taps)


@dataclass(frozen=True)
class _Blocks:
    """A band whose input is cut into blocks. A tile of outputs reads `taps` blocks, and the next tile one block on.

    The band has a row for each output of a tile. Each is the row above, moved on by the layer's stride.
    """

    band: BandedWindow

    @property
    def block(self) -> int:
        return self.band.new.stride if self.band.new.output > 1 else self.band.new.taps

    @property
    def taps(self) -> int:
        return ceil_div(self.band.new.taps, self.block)

    @property
    def window(self) -> Window:
        return Window(self.band.new.output + self.taps - 1, self.taps)

    @property
    def row(self) -> int:
        """The length of a row, with a place for each hole of the input."""
        return size_after_dilation(self.taps * self.block, self.band.old.input_dilation)

    @property
    def sweep(self) -> range:
        """The places of the dilated kernel that some row holds."""
        start = self.band.kernel_unfolding(0).start
        return range(start - (self.band.tile - 1) * self.band.old.stride, start + self.row)

    def input(self, x: NamedTensor, axis: str, into: str) -> NamedTensor:
        x = x.view({axis: (-self.band.new.low, self.window.size * self.block, 1)})
        return x.split(axis, {axis: self.window.size, "phase": self.block}).merge(("phase", into), into)

    def spread(self, kernel: NamedTensor, axis: str) -> NamedTensor:
        """The band, with the axes `row` and `phase`. A product with zeros would turn an infinite tap to NaN."""
        old = self.band.old
        rows = kernel.view({axis: (self.sweep.start, len(self.sweep), old.kernel_dilation)})
        for count, more in self._doublings():
            shift, length = more * old.stride, rows.size(axis) - more * old.stride
            lower = rows.slice({"row": range(count - more, count), axis: range(length)})
            rows = NamedTensor.concatenate([rows.slice({axis: range(shift, shift + length)}), lower], "row")
        rows = rows.slice({axis: range(0, self.row, old.input_dilation)})
        return rows.split(axis, {axis: self.taps, "phase": self.block})

    def collect(self, rows: NamedTensor, axis: str) -> NamedTensor:
        """The transpose of `spread`: each tap is the sum of a diagonal, and all else is cut away."""
        old = self.band.old
        rows = rows.merge((axis, "phase"), axis).view({axis: (0, self.row, old.input_dilation)})
        for count, more in reversed(list(self._doublings())):
            shift, length = more * old.stride, rows.size(axis) + more * old.stride
            upper = rows.view({"row": (0, count, 1), axis: (-shift, length, 1)})
            lower = rows.slice({"row": range(count, count + more)})
            rows = upper + lower.view({"row": (more - count, count, 1), axis: (0, length, 1)})
        taps = rows.without("row").view({axis: (-self.sweep.start, old.span, 1)})
        return taps.slice({axis: range(0, old.span, old.kernel_dilation)})

    def work(self, others: int) -> Sweep:
        """Of `spread` or `collect`, where the tensor has `others` elements for each tap."""
        elements = others * self.band.tile * self.taps * self.block
        return Sweep("copy", elements, self.block, elements + 2 * others * self.band.tile * len(self.sweep))

    def _doublings(self) -> Iterator[tuple[int, int]]:
        """How many rows there are, and how many the step adds."""
        count = 1
        while count < self.band.tile:
            yield count, min(count, self.band.tile - count)
            count *= 2


@dataclass(frozen=True)
class Banded(Transform):
    """`tile` outputs join the output features, and a block of inputs the input features, under a banded kernel."""

    dimension: int
    tile: int

    def __str__(self) -> str:
        return f"band of {self.tile} on {self.dimension}"

    def inner(self, problem: Problem) -> Problem:
        conv, blocks = problem.conv, self._blocks(problem)
        problem = problem.with_window(self.dimension, blocks.window)
        return problem.changed(inputs=conv.inputs * blocks.block, outputs=conv.outputs * blocks.band.tile)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: Convolve) -> NamedTensor:
        blocks, d = self._blocks(problem), self.dimension
        kernel = blocks.spread(kernel, f"w{d}").merge(("phase", "c"), "c").merge(("row", "f"), "f")
        y = convolve(blocks.input(x, f"i{d}", "c"), kernel)
        return blocks.band.join(y.split("f", {f"b{d}": blocks.band.tile, "f": problem.conv.outputs}), d)

    def work(self, problem: Problem) -> list[Work]:
        inner, others = self.inner(problem), problem.count(problem.kernel_order) // problem.sizes[f"w{self.dimension}"]
        copies = copy_of(inner, inner.input_order), copy_of(inner, inner.result_order)
        return [*copies, self._blocks(problem).work(others)]

    def adds_zeros(self, problem: Problem) -> bool:
        return True

    def _blocks(self, problem: Problem) -> _Blocks:
        return _Blocks(band(problem.conv.windows[self.dimension], self.tile))


@dataclass(frozen=True)
class CrossedBand(Transform):
    """The kernel gradient of a banded layer: each input of a block against each of `tile` taps, then the diagonals."""

    dimension: int
    tile: int

    def __str__(self) -> str:
        return f"crossed band of {self.tile} on {self.dimension}"

    @property
    def adds_results(self) -> bool:
        return True

    def inner(self, problem: Problem) -> Problem:
        conv, blocks = problem.conv, self._blocks(problem)
        problem = problem.with_window(self.dimension, layer_window(blocks.window))
        return problem.changed(batch=conv.batch * blocks.block, outputs=conv.outputs * blocks.band.tile)

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, convolve: Convolve) -> NamedTensor:
        conv, blocks = problem.conv, self._blocks(problem)
        i, w, o = (f"{letter}{self.dimension}" for letter in "iwo")
        tiles, tile = blocks.window.output, blocks.band.tile
        kernel = kernel.view({w: (-blocks.band.skip, tiles * tile, 1)}).split(w, {w: tiles, "row": tile})
        y = convolve(blocks.input(x, i, "n"), kernel.merge(("row", "f"), "f"))
        y = y.split("n", {"phase": blocks.block, "n": conv.batch}).split("f", {"row": tile, "f": conv.outputs})
        return blocks.collect(y, o)

    def work(self, problem: Problem) -> list[Work]:
        inner, others = self.inner(problem), problem.count(problem.result_order) // problem.sizes[f"o{self.dimension}"]
        copies = copy_of(inner, inner.input_order), copy_of(inner, inner.kernel_order)
        return [*copies, self._blocks(problem).work(others)]

    def adds_zeros(self, problem: Problem) -> bool:
        blocks = self._blocks(problem)
        return blocks.window.output * blocks.band.tile != blocks.band.old.output

    def _blocks(self, problem: Problem) -> _Blocks:
        return _Blocks(band(layer_window(problem.conv.windows[self.dimension]), self.tile))
