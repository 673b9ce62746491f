"""Shifted copies of a tensor, as one op.

One `stablehlo.gather` of long slices runs at the speed of a copy. A concatenation of the same slices was 2 to 4 times
slower on CPU and took 10 times as long to compile, because XLA makes a kernel for each slice.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import index_type
from hlopass.dialect_utils.tensor.named import Named
from hlopass.dialect_utils.tensor.sizes import rounded
from hlopass.dialect_utils.tensor.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Walk:
    """A new axis, whose index `j` moves `j * step` along the old one."""

    name: str
    count: int
    step: int


@dataclass(frozen=True, slots=True)
class Unfolding:
    """Turns one axis into two: element (a, b) is at `start + a * first.step + b * second.step` of the dilated axis.

    Positions outside it, or in the holes of its dilation, give zero. Only `second` may walk backwards.
    """

    axis: str
    start: int
    first: Walk
    second: Walk
    dilation: int = 1

    @property
    def backwards(self) -> int:
        return max(0, -self.second.step) * (self.second.count - 1)

    @property
    def length(self) -> int:
        return 1 + sum(abs(walk.step) * (walk.count - 1) for walk in (self.first, self.second))

    def as_reshape(self) -> tuple[Walk, Walk] | None:
        """The walks, outermost first, if no element is read twice, so that slices and a reshape will do."""
        for outer, inner in ((self.first, self.second), (self.second, self.first)):
            if outer.count == 1 or (inner.count > 1 and inner.step > 0 and outer.step == inner.count * inner.step):
                return outer, inner
        return None

    def sliced_and_indexed(self, innermost: str | None) -> tuple[Walk, Walk]:
        """The walk that a gather copies as slices, and the one that it indexes. Only a slice can be vectorised."""
        if self.second.step < 0 or self.first.name == innermost:
            return self.first, self.second
        if self.second.name == innermost or self.second.count > self.first.count:
            return self.second, self.first
        return self.first, self.second


def unfold(x: Named, unfoldings: Sequence[Unfolding], order: Sequence[str]) -> Named:
    """Applies the unfoldings, and arranges the result in `order`."""
    sizes = {**x.sizes, **{walk.name: walk.count for u in unfoldings for walk in (u.first, u.second)}}
    innermost = next((name for name in reversed(order) if sizes.get(name, 1) > 1), None)
    gathered = {u: u.sliced_and_indexed(innermost) for u in unfoldings if not u.as_reshape()}
    spans = {}
    for u in unfoldings:
        multiple = gathered[u][0].step if u in gathered else 1
        spans[u.axis] = u.start - u.backwards, rounded(u.length, multiple), u.dilation
    x = x.view(spans)
    for u in unfoldings:
        if walks := u.as_reshape():
            outer, inner = walks
            x = x.slice({u.axis: range(0, u.length, abs(inner.step))}).reverse([u.axis] if inner.step < 0 else [])
            x = x.split(u.axis, {outer.name: outer.count, inner.name: inner.count})
    if not gathered:
        return x.arrange(order)
    return _gather(x, gathered, {name: sizes.get(name, 1) for name in order}, innermost)


def _gather(
    x: Named, gathered: Mapping[Unfolding, tuple[Walk, Walk]], sizes: Mapping[str, int], innermost: str | None
) -> Named:
    # A slice has stride 1, so a longer step is split off as a phase, which is indexed.
    phases = {sliced.name: f"{sliced.name} phase" for sliced, _ in gathered.values() if sliced.step > 1}
    for u, (sliced, _) in gathered.items():
        x = x.split(u.axis, {sliced.name: x.size(u.axis) // sliced.step, f"{sliced.name} phase": sliced.step})
    indexed_names = {indexed.name for _, indexed in gathered.values()}
    source_order = []
    for name in sizes:
        if name in phases:
            source_order += [phases[name], name] if name == innermost else [name, phases[name]]
        elif name not in indexed_names:
            source_order.append(name)
    source, names = x.arrange(source_order).physical()

    grid = {name: size for name, size in sizes.items() if name in indexed_names}
    # A position counts along the axis as it was before its phases were split off.
    lengths = (x.size(sliced.name) * sliced.step for sliced, _ in gathered.values())
    shape, integer = [*grid.values(), 1], index_type(*lengths, *source.shape, math.prod(grid.values()))
    starts = {}
    for u, (sliced, indexed) in gathered.items():
        position = Tensor.iota(shape, list(grid).index(indexed.name), integer)
        if indexed.step != 1:
            position = position * Tensor.full(shape, indexed.step, integer)
        if u.backwards:
            position = position + Tensor.full(shape, u.backwards, integer)
        starts[sliced.name] = position
        if sliced.step > 1:
            step = Tensor.full(shape, sliced.step, integer).value
            starts[sliced.name] = Tensor(stablehlo.divide(position.value, step))
            starts[phases[sliced.name]] = Tensor(stablehlo.remainder(position.value, step))

    long = [name for name, size in sizes.items() if size > 1]
    result = source.gather(
        Tensor.concatenate(list(starts.values()), len(grid)),
        indexed_axes=[names.index(name) for name in starts],
        slice_sizes=[sizes.get(name, 1) for name in names],
        slice_axes=[axis for axis, name in enumerate(long) if name not in grid],
    )
    return Named(result, sizes)
