"""Build the sliding windows of a tensor, as im2col needs them, with at most one gather.

To *unfold* an axis is to replace it by two, such as the output position and the tap of a convolution. The base
lowerings that turn a convolution into a matrix product call `unfold`, for the patches of the input and for banded
kernels.

One `stablehlo.gather` of long slices runs at the speed of a copy. A concatenation of the same slices was 2 to 4 times
slower on CPU and took 10 times as long to compile, because XLA makes a kernel for each slice.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import index_type
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.sizes import round_up
from hlopass.dialect_utils.tensor.tensor import Tensor


@dataclass(frozen=True, slots=True)
class UnfoldedAxis:
    """One of the two axes that an unfolding makes: `count` indices that are `step` apart on the old axis."""

    name: str
    count: int
    step: int


@dataclass(frozen=True, slots=True)
class Unfolding:
    """The replacement of one axis by two, `first` and `second`.

    Element (a, b) of the result is at position `start + a * first.step + b * second.step` of the old axis, after that
    is dilated. A position outside the axis, or in a hole of its dilation, gives zero.

    For a convolution with 3 taps, stride 2 and padding 1 on `a b c d`, `start` is -1, `first` has 2 outputs with step
    2, and `second` has 3 taps with step 1. The result has the rows `0 a b` and `b c d`.
    """

    axis: str
    """The name of the old axis."""
    start: int
    first: UnfoldedAxis
    second: UnfoldedAxis
    """Only this axis may have a negative step."""
    dilation: int = 1

    @property
    def backwards(self) -> int:
        """How far before `start` the lowest position is. That is 0 unless `second` has a negative step."""
        return max(0, -self.second.step) * (self.second.count - 1)

    @property
    def length(self) -> int:
        """The length of the span from the lowest position that is read to the highest."""
        return 1 + sum(abs(new_axis.step) * (new_axis.count - 1) for new_axis in (self.first, self.second))

    def as_reshape(self) -> tuple[UnfoldedAxis, UnfoldedAxis] | None:
        """Return the two new axes as (outer, inner) if a strided slice and a reshape can unfold them, or else None.

        They can if one has a single index, or if the windows follow each other with no overlap and no gap, as with 2
        taps at stride 2.
        """
        for outer, inner in ((self.first, self.second), (self.second, self.first)):
            is_back_to_back = inner.count > 1 and inner.step > 0 and outer.step == inner.count * inner.step
            if outer.count == 1 or is_back_to_back:
                return outer, inner
        return None

    def sliced_and_indexed(self, innermost: str | None) -> tuple[UnfoldedAxis, UnfoldedAxis]:
        """Choose the new axis that a gather copies as slices, and the one that it indexes, and return them in that
        order.

        Only a slice is vectorised, so the sliced axis is the result's `innermost` one if possible, and otherwise the
        longer. An axis with a negative step cannot be sliced.
        """
        if self.second.step < 0 or self.first.name == innermost:
            return self.first, self.second
        if self.second.name == innermost or self.second.count > self.first.count:
            return self.second, self.first
        return self.first, self.second


def unfold(x: NamedTensor, unfoldings: Sequence[Unfolding], order: Sequence[str]) -> NamedTensor:
    """Apply the unfoldings, each to its own axis of `x`, and return the result with its axes in `order`."""
    sizes = dict(x.sizes)
    for unfolding in unfoldings:
        for new_axis in (unfolding.first, unfolding.second):
            sizes[new_axis.name] = new_axis.count
    # As everywhere in a `NamedTensor`, a name in `order` that the tensor lacks is an axis of size 1.
    innermost = next((name for name in reversed(order) if sizes.get(name, 1) > 1), None)
    gathered = {each: each.sliced_and_indexed(innermost) for each in unfoldings if not each.as_reshape()}

    # Slice, dilate and pad each axis to the span that is read, so that every position is in bounds from here on.
    spans = {}
    for unfolding in unfoldings:
        length = unfolding.length
        if unfolding in gathered:
            # `_gather` reshapes the axis to `(length / step, step)`, so the step must divide the length.
            sliced, _ = gathered[unfolding]
            length = round_up(length, sliced.step)
        spans[unfolding.axis] = (unfolding.start - unfolding.backwards, length, unfolding.dilation)
    x = x.view(spans)

    # Make the unfoldings that need no gather. In each, the positions that are read are `abs(inner.step)` apart.
    for unfolding in unfoldings:
        if new_axes := unfolding.as_reshape():
            outer, inner = new_axes
            x = x.slice({unfolding.axis: range(0, unfolding.length, abs(inner.step))})
            if inner.step < 0:
                x = x.reverse([unfolding.axis])
            x = x.split(unfolding.axis, {outer.name: outer.count, inner.name: inner.count})
    if not gathered:
        return x.arrange(order)
    return _gather(x, gathered, {name: sizes.get(name, 1) for name in order}, innermost)


def _gather(
    x: NamedTensor,
    gathered: Mapping[Unfolding, tuple[UnfoldedAxis, UnfoldedAxis]],
    sizes: Mapping[str, int],
    innermost: str | None,
) -> NamedTensor:
    """Build one gather for all the unfoldings that need one. Its result has the axes `sizes`.

    `gathered` gives each unfolding's sliced axis and indexed axis. The slices of a gather have stride 1, so an axis
    that is sliced with step `s` is first split into `s` *phases*: position `p` becomes element `p // s` of phase
    `p % s`. With step 2, the positions 3, 5 and 7 are then the consecutive elements 1, 2 and 3 of phase 1.
    """
    for unfolding, (sliced, _) in gathered.items():
        parts = {sliced.name: x.size(unfolding.axis) // sliced.step, _phase_axis(sliced.name): sliced.step}
        x = x.split(unfolding.axis, parts)

    # Lay the source out like the result. If a strided axis is innermost, its phase goes outside it, to keep each slice
    # contiguous. Otherwise the phase stays inside, where it already is.
    strided_names = {sliced.name for sliced, _ in gathered.values() if sliced.step > 1}
    indexed_names = {indexed.name for _, indexed in gathered.values()}
    source_order = []
    for name in sizes:
        if name in strided_names:
            source_order += [_phase_axis(name), name] if name == innermost else [name, _phase_axis(name)]
        elif name not in indexed_names:
            source_order.append(name)
    source, source_names = x.arrange(source_order).physical()

    # The gather takes one slice for each point of the grid of indexed axes.
    grid = {name: size for name, size in sizes.items() if name in indexed_names}
    # A position counts along the axis as it was before its phases were split off.
    unsplit_lengths = (x.size(sliced.name) * sliced.step for sliced, _ in gathered.values())
    integer_type = index_type(*unsplit_lengths, *source.shape, math.prod(grid.values()))
    starts = _build_slice_starts(gathered, grid, integer_type)

    # The gather's tensors have no axes of size 1. A phase axis is not in `sizes`, so a slice takes just one phase.
    result_names = [name for name, size in sizes.items() if size > 1]
    index_vector_axis = len(grid)
    result = source.gather(
        Tensor.concatenate(list(starts.values()), index_vector_axis),
        indexed_axes=[source_names.index(name) for name in starts],
        slice_sizes=[sizes.get(name, 1) for name in source_names],
        slice_axes=[axis for axis, name in enumerate(result_names) if name not in grid],
    )
    return NamedTensor(result, sizes)


def _build_slice_starts(
    gathered: Mapping[Unfolding, tuple[UnfoldedAxis, UnfoldedAxis]], grid: Mapping[str, int], integer_type: ir.Type
) -> dict[str, Tensor]:
    """Build, for each sliced axis and each phase axis of the source, where the slice of each grid point starts.

    Each tensor has the grid's axes and a last one of size 1, along which they are joined into index vectors.
    """
    shape = [*grid.values(), 1]
    starts = {}
    for unfolding, (sliced, indexed) in gathered.items():
        position = Tensor.iota(shape, list(grid).index(indexed.name), integer_type)
        if indexed.step != 1:
            position = position * Tensor.full(shape, indexed.step, integer_type)
        if unfolding.backwards:
            # The source begins at the lowest position, and an axis with a negative step counts down towards that.
            position = position + Tensor.full(shape, unfolding.backwards, integer_type)
        if sliced.step > 1:
            step = Tensor.full(shape, sliced.step, integer_type)
            starts[sliced.name] = position / step
            starts[_phase_axis(sliced.name)] = Tensor(stablehlo.remainder(position.value, step.value))
        else:
            starts[sliced.name] = position
    return starts


def _phase_axis(name: str) -> str:
    """Return the name of the axis that counts the phases of the sliced axis `name`."""
    return f"{name} phase"
