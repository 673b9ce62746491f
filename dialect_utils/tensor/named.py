"""Tensors whose axes have names, so that a rewrite need not know the layout."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.tensor.sizes import ceil_div, dilated
from hlopass.dialect_utils.tensor.tensor import Tensor


@dataclass(frozen=True)
class Named:
    """The elements of `source`, seen with the axes of `sizes`, outermost first.

    An axis that is not named has size 1. Reshapes are put off until an op needs them, so a chain of them is one op.
    """

    source: Tensor
    sizes: Mapping[str, int]

    @staticmethod
    def zeros(sizes: Mapping[str, int], element_type: ir.Type) -> Named:
        return Named(Tensor.full(list(_long(sizes).values()), 0, element_type), sizes)

    @staticmethod
    def stack(parts: Sequence[Named], name: str, order: Sequence[str]) -> Named:
        """Joins equal tensors along a new axis, whose place among theirs is the one that it has in `order`."""
        if len(parts) == 1:
            return parts[0]
        axes = [axis for axis in order if axis == name or axis in parts[0].sizes]
        return Named.concatenate([part.arrange(axes) for part in parts], name)

    @staticmethod
    def concatenate(parts: Sequence[Named], name: str) -> Named:
        """Joins tensors along an axis. If the first does not have it, it comes outermost."""
        order = list(parts[0].sizes if name in parts[0].sizes else (name, *parts[0].sizes))
        pieces = [part.arrange(order).physical([name]) for part in parts]
        joined = Tensor.concatenate([tensor for tensor, _ in pieces], pieces[0][1].index(name))
        return Named(joined, {axis: parts[0].size(axis) for axis in order} | {name: sum(p.size(name) for p in parts)})

    @property
    def element_type(self) -> ir.Type:
        return self.source.element_type

    def size(self, name: str) -> int:
        return self.sizes.get(name, 1)

    def physical(self, keep: Collection[str] = ()) -> tuple[Tensor, list[str]]:
        """The tensor and its axes' names. Axes of size 1 are left out, but for those in `keep`."""
        sizes = _long(self.sizes, keep)
        return self.source.reshape(list(sizes.values())), list(sizes)

    def reshaped(self) -> Named:
        """The same, with any pending reshape built now, so that many slices can share it."""
        return Named(self.physical()[0], self.sizes)

    def flatten(self, axes: Iterable[Sequence[str]]) -> Tensor:
        """A plain tensor, each of whose axes is a group of named ones."""
        groups = list(axes)
        arranged = self.arrange([name for group in groups for name in group])
        return arranged.source.reshape([math.prod(map(self.size, group)) for group in groups])

    def arrange(self, order: Iterable[str]) -> Named:
        sizes = {name: self.size(name) for name in order}
        if list(_long(sizes)) == list(_long(self.sizes)):
            return Named(self.source, sizes)
        tensor, names = self.physical()
        return Named(tensor.transpose([names.index(name) for name in _long(sizes)]), sizes)

    def without(self, name: str) -> Named:
        """Forgets an axis of size 1."""
        return self.arrange(other for other in self.sizes if other != name)

    def rename(self, names: Mapping[str, str]) -> Named:
        return Named(self.source, {names.get(name, name): size for name, size in self.sizes.items()})

    def split(self, name: str, parts: Mapping[str, int]) -> Named:
        sizes: dict[str, int] = {} if name in self.sizes else dict(parts)
        for other, size in self.sizes.items():
            sizes.update(parts if other == name else {other: size})
        return Named(self.source, sizes)

    def merge(self, parts: Sequence[str], into: str) -> Named:
        """Makes one axis of `parts`, outermost first. It takes the name and the place of `into`, one of them."""
        names = [name for name in {**self.sizes, into: 1} if name == into or name not in parts]
        arranged = self.arrange(part for name in names for part in (parts if name == into else [name]))
        merged = math.prod(map(self.size, parts))
        return Named(arranged.source, {name: merged if name == into else self.size(name) for name in names})

    def slice(self, ranges: Mapping[str, range]) -> Named:
        ranges = {name: kept for name, kept in ranges.items() if len(kept) != self.size(name)}
        if not ranges:
            return self
        tensor, names = self.physical()
        sliced = tensor.slice({names.index(name): kept for name, kept in ranges.items()})
        return Named(sliced, {**self.sizes, **{name: len(kept) for name, kept in ranges.items()}})

    def view(self, spans: Mapping[str, tuple[int, int, int]]) -> Named:
        """For each (start, length, dilation): that stretch of the dilated axis, with zeros where it has no element."""
        sizes = {**self.sizes, **{name: length for name, (_, length, _) in spans.items()}}
        ranges, widths = {}, {}
        for name, (start, length, dilation) in spans.items():
            kept = range(max(0, ceil_div(start, dilation)), min(self.size(name), (start + length - 1) // dilation + 1))
            if not kept:
                return Named.zeros(sizes, self.element_type)
            low = kept[0] * dilation - start
            ranges[name] = kept
            if length != len(kept):
                widths[name] = low, length - low - dilated(len(kept), dilation), dilation - 1 if len(kept) > 1 else 0
        cut = self.slice(ranges)
        if not widths:
            return cut
        tensor, names = cut.physical(widths)
        return Named(tensor.pad({names.index(name): width for name, width in widths.items()}), sizes)

    def reverse(self, axes: Iterable[str]) -> Named:
        flipped = [name for name in axes if self.size(name) > 1]
        if not flipped:
            return self
        tensor, names = self.physical()
        return Named(tensor.reverse([names.index(name) for name in flipped]), self.sizes)

    def convert(self, element_type: ir.Type) -> Named:
        return Named(self.source.convert(element_type), self.sizes)

    def broadcast(self, sizes: Mapping[str, int]) -> Named:
        tensor, names = self.arrange(sizes).physical()
        target = _long(sizes)
        return Named(tensor.broadcast(list(target.values()), [list(target).index(name) for name in names]), sizes)

    def sum(self, axes: Collection[str]) -> Named:
        tensor, names = self.physical()
        total = tensor.sum([axis for axis, name in enumerate(names) if name in axes])
        return Named(total, {name: size for name, size in self.sizes.items() if name not in axes})

    def dynamic_slice(self, name: str, start: Tensor, length: int) -> Named:
        """`length` elements along an axis. As in XLA, a `start` too near the end is moved back."""
        tensor, names = self.physical([name])
        sizes = {**self.sizes, name: length}
        return Named(
            Tensor(stablehlo.dynamic_slice(tensor.value, _starts(names, name, start), [sizes[n] for n in names])), sizes
        )

    def dynamic_update(self, name: str, start: Tensor, update: Named) -> Named:
        tensor, names = self.physical([name])
        piece = update.flatten([n] for n in names)
        value = stablehlo.dynamic_update_slice(tensor.value, piece.value, _starts(names, name, start))
        return Named(Tensor(value), self.sizes)

    def __add__(self, other: Named) -> Named:
        return Named(self.physical()[0] + other.arrange(self.sizes).physical()[0], self.sizes)

    def __mul__(self, other: Named) -> Named:
        return Named(self.physical()[0] * other.arrange(self.sizes).physical()[0], self.sizes)


def _long(sizes: Mapping[str, int], keep: Collection[str] = ()) -> dict[str, int]:
    return {name: size for name, size in sizes.items() if size != 1 or name in keep} | {
        name: 1 for name in keep if name not in sizes
    }


def _starts(names: Sequence[str], name: str, start: Tensor) -> list[ir.Value]:
    zero = Tensor.full((), 0, start.element_type)
    return [(start if other == name else zero).value for other in names]
