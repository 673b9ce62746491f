"""`NamedTensor`, a tensor whose axes have names, so that a rewrite can be written once for every layout.

The forms of a convolution build their IR with it. A form asks to slice the axis "f", say, wherever that axis is, and a
transpose is built only when some op needs a particular order.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.tensor.sizes import ceil_div, size_after_dilation
from hlopass.dialect_utils.tensor.tensor import Tensor


@dataclass(frozen=True)
class NamedTensor:
    """A tensor with named axes. Like those of `Tensor`, its methods build ops at the current insertion point.

    Any axis that is not named counts as having size 1, so axes of size 1 can be named, dropped and moved for free.
    Reshapes are put off until another op needs them, so a chain of them becomes one op.
    """

    source: Tensor
    """The elements in row-major order. Its own shape may differ from `sizes`, while a reshape is pending."""
    sizes: Mapping[str, int]
    """The size of each axis, outermost first."""

    @staticmethod
    def zeros(sizes: Mapping[str, int], element_type: ir.Type) -> NamedTensor:
        """Build a tensor of zeros with the given axes."""
        return NamedTensor(Tensor.full(list(_without_unit_axes(sizes).values()), 0, element_type), sizes)

    @staticmethod
    def stack(parts: Sequence[NamedTensor], name: str, order: Sequence[str]) -> NamedTensor:
        """Join tensors of equal sizes along the new axis `name`, and arrange the result's axes as they are in `order`.

        A single part is returned as it is.
        """
        if len(parts) == 1:
            return parts[0]
        axes = [axis for axis in order if axis == name or axis in parts[0].sizes]
        return NamedTensor.concatenate([part.arrange(axes) for part in parts], name)

    @staticmethod
    def concatenate(parts: Sequence[NamedTensor], name: str) -> NamedTensor:
        """Join tensors along the axis `name`, in the first one's layout. If it lacks that axis, it goes outermost."""
        first = parts[0]
        order = list(first.sizes) if name in first.sizes else [name, *first.sizes]
        tensors, axis_names = zip(*(part.arrange(order).physical(keep=[name]) for part in parts), strict=True)
        joined = Tensor.concatenate(tensors, axis_names[0].index(name))
        sizes = {axis: first.size(axis) for axis in order}
        sizes[name] = sum(part.size(name) for part in parts)
        return NamedTensor(joined, sizes)

    @property
    def element_type(self) -> ir.Type:
        """The MLIR type of one element."""
        return self.source.element_type

    def size(self, name: str) -> int:
        """Return the size of an axis, which is 1 if the tensor does not name it."""
        return self.sizes.get(name, 1)

    def physical(self, keep: Collection[str] = ()) -> tuple[Tensor, list[str]]:
        """Build any pending reshape, and return the resulting `Tensor` with the names of its axes.

        Axes of size 1 are left out, except for those in `keep`. Sizes {"n": 1, "h": 8, "f": 3} give an 8x3 tensor and
        the names ["h", "f"].
        """
        sizes = _without_unit_axes(self.sizes, keep)
        return self.source.reshape(list(sizes.values())), list(sizes)

    def reshaped(self) -> NamedTensor:
        """Return the same tensor with any pending reshape built now, so that many later slices can share that op."""
        return NamedTensor(self.physical()[0], self.sizes)

    def flatten(self, axes: Iterable[Sequence[str]]) -> Tensor:
        """Return a `Tensor` with one axis for each group of names.

        For example, `[["n", "h"], ["f"]]` gives a matrix of `n * h` rows and `f` columns.
        """
        groups = list(axes)
        arranged = self.arrange([name for group in groups for name in group])
        return arranged.source.reshape([math.prod(map(self.size, group)) for group in groups])

    def arrange(self, order: Iterable[str]) -> NamedTensor:
        """Put the axes in `order`, which must name every axis whose size is not 1.

        A transpose is built only if those axes change order.
        """
        sizes = {name: self.size(name) for name in order}
        if list(_without_unit_axes(sizes)) == list(_without_unit_axes(self.sizes)):
            return NamedTensor(self.source, sizes)
        tensor, names = self.physical()
        return NamedTensor(tensor.transpose([names.index(name) for name in _without_unit_axes(sizes)]), sizes)

    def without(self, name: str) -> NamedTensor:
        """Drop the name of an axis of size 1."""
        return self.arrange(other for other in self.sizes if other != name)

    def rename(self, names: Mapping[str, str]) -> NamedTensor:
        """Rename the axes that are keys of `names`. This builds no op."""
        return NamedTensor(self.source, {names.get(name, name): size for name, size in self.sizes.items()})

    def split(self, name: str, parts: Mapping[str, int]) -> NamedTensor:
        """Split an axis into `parts`, which are listed outermost first. This builds no op.

        Splitting "f" of {"h": 8, "f": 6} into {"g": 2, "c": 3} gives {"h": 8, "g": 2, "c": 3}.
        """
        # An axis that has no name yet has size 1, and its parts go outermost.
        sizes: dict[str, int] = {} if name in self.sizes else dict(parts)
        for other, size in self.sizes.items():
            sizes.update(parts if other == name else {other: size})
        return NamedTensor(self.source, sizes)

    def merge(self, parts: Sequence[str], into: str) -> NamedTensor:
        """Merge the axes `parts`, outermost first, into one. It takes the name and the place of `into`, one of the
        parts.

        Merging ["g", "c"] of {"g": 2, "h": 8, "c": 3} into "c" transposes the tensor, and gives {"h": 8, "c": 6}.
        """
        # An axis `into` that has no name yet, and so has size 1, goes last.
        old_names = list(self.sizes) if into in self.sizes else [*self.sizes, into]
        new_names = [name for name in old_names if name == into or name not in parts]
        position = new_names.index(into)
        arranged = self.arrange([*new_names[:position], *parts, *new_names[position + 1 :]])
        sizes = {name: self.size(name) for name in new_names}
        sizes[into] = math.prod(map(self.size, parts))
        return NamedTensor(arranged.source, sizes)

    def slice(self, ranges: Mapping[str, range]) -> NamedTensor:
        """Keep the indices `ranges[name]`, an ascending range, along each listed axis."""
        ranges = {name: kept for name, kept in ranges.items() if len(kept) != self.size(name)}
        if not ranges:
            return self
        tensor, names = self.physical()
        sliced = tensor.slice({names.index(name): kept for name, kept in ranges.items()})
        return NamedTensor(sliced, {**self.sizes, **{name: len(kept) for name, kept in ranges.items()}})

    def view(self, spans: Mapping[str, tuple[int, int, int]]) -> NamedTensor:
        """Dilate each listed axis and take a span of it, with zeros wherever it has no element. This is a slice and a
        pad.

        `spans[name]` is `(start, length, dilation)`, where `start` counts along the dilated axis and may be negative.
        For the elements `a b c`, `(-1, 5, 2)` dilates them to `a 0 b 0 c`, and gives `0 a 0 b 0`.
        """
        sizes = {**self.sizes, **{name: length for name, (_, length, _) in spans.items()}}
        ranges = {}
        widths = {}
        for name, (start, length, dilation) in spans.items():
            # These are the elements whose dilated positions fall within the span.
            first = ceil_div(start, dilation)
            last = (start + length - 1) // dilation
            kept = range(max(0, first), min(self.size(name), last + 1))
            if not kept:
                return NamedTensor.zeros(sizes, self.element_type)
            ranges[name] = kept
            if length != len(kept):
                low = kept[0] * dilation - start
                high = length - low - size_after_dilation(len(kept), dilation)
                interior = dilation - 1 if len(kept) > 1 else 0
                widths[name] = (low, high, interior)
        sliced = self.slice(ranges)
        if not widths:
            return sliced
        tensor, names = sliced.physical(keep=widths)
        return NamedTensor(tensor.pad({names.index(name): width for name, width in widths.items()}), sizes)

    def reverse(self, axes: Iterable[str]) -> NamedTensor:
        """Reverse the order of the elements along each of the axes."""
        flipped = [name for name in axes if self.size(name) > 1]
        if not flipped:
            return self
        tensor, names = self.physical()
        return NamedTensor(tensor.reverse([names.index(name) for name in flipped]), self.sizes)

    def convert(self, element_type: ir.Type) -> NamedTensor:
        """Convert the elements to another type."""
        return NamedTensor(self.source.convert(element_type), self.sizes)

    def broadcast(self, sizes: Mapping[str, int]) -> NamedTensor:
        """Arrange the axes as in `sizes`, and repeat the tensor along those of them that it lacks."""
        tensor, names = self.arrange(sizes).physical()
        target = _without_unit_axes(sizes)
        return NamedTensor(tensor.broadcast(list(target.values()), [list(target).index(name) for name in names]), sizes)

    def sum(self, axes: Collection[str]) -> NamedTensor:
        """Sum over the axes, which the result no longer has."""
        tensor, names = self.physical()
        total = tensor.sum([axis for axis, name in enumerate(names) if name in axes])
        return NamedTensor(total, {name: size for name, size in self.sizes.items() if name not in axes})

    def dynamic_slice(self, name: str, start: Tensor, length: int) -> NamedTensor:
        """Take `length` elements along an axis, from the scalar `start` on. XLA clamps `start` so that the
        slice fits.
        """
        tensor, names = self.physical(keep=[name])
        sizes = {**self.sizes, name: length}
        slice_sizes = [sizes[axis] for axis in names]
        value = stablehlo.dynamic_slice(tensor.value, _start_indices(names, name, start), slice_sizes)
        return NamedTensor(Tensor(value), sizes)

    def dynamic_update(self, name: str, start: Tensor, update: NamedTensor) -> NamedTensor:
        """Overwrite the elements from the scalar `start` on, along one axis, with `update`, which may be in any
        layout.
        """
        tensor, names = self.physical(keep=[name])
        piece = update.flatten([axis] for axis in names)
        value = stablehlo.dynamic_update_slice(tensor.value, piece.value, _start_indices(names, name, start))
        return NamedTensor(Tensor(value), self.sizes)

    def __add__(self, other: NamedTensor) -> NamedTensor:
        """Add a tensor that has the same axes, in any order. The result has this tensor's layout."""
        return NamedTensor(self.physical()[0] + other.arrange(self.sizes).physical()[0], self.sizes)

    def __mul__(self, other: NamedTensor) -> NamedTensor:
        """Multiply by a tensor that has the same axes, in any order. The result has this tensor's layout."""
        return NamedTensor(self.physical()[0] * other.arrange(self.sizes).physical()[0], self.sizes)


def _without_unit_axes(sizes: Mapping[str, int], keep: Collection[str] = ()) -> dict[str, int]:
    """Drop the axes of size 1, except those in `keep`. A name in `keep` that `sizes` lacks is added last, with
    size 1.
    """
    kept = {name: size for name, size in sizes.items() if size != 1 or name in keep}
    added = {name: 1 for name in keep if name not in sizes}
    return kept | added


def _start_indices(names: Sequence[str], name: str, start: Tensor) -> list[ir.Value]:
    """Build the start indices of a dynamic slice or update: `start` for the axis `name`, and zero for the other
    `names`.
    """
    zero = Tensor.full((), 0, start.element_type)
    return [(start if other == name else zero).value for other in names]
