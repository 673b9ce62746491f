"""The shape arithmetic of moving a tensor's features last, on frozen values with no IR.

In row-major order, the features of a channels-first tensor lie between some outer and some inner elements. That is its
`FeatureSpan`, which no reshape changes. A `MovedView` says what becomes of each axis of one particular shape. An axis
that holds both features and positions is split into *factors*. For a group norm of a 2 x 12 x 5 x 7 tensor:

    shape as written    span          shape with the features last
    2 x 12 x 5 x 7      (2, 12, 35)   2 x 5 x 7 x 12
    2 x 3 x 140         (2, 12, 35)   2 x 35 x 3 x 4
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class FeatureSpan(NamedTuple):
    """A tensor as three axes in row-major order. Moving its features last swaps the second and the third."""

    outer: int
    features: int
    inner: int


class ViewFactor(NamedTuple):
    """An axis, or a factor of one, that holds either only features or none."""

    size: int
    is_feature: bool


@dataclass(frozen=True)
class MovedView:
    """A tensor's axes as they are written, each with its factors. In the moved tensor, each factor is an axis."""

    axes: tuple[tuple[ViewFactor, ...], ...]

    @functools.cached_property
    def order(self) -> list[tuple[int, int]]:
        """For each moved axis, the axis that it comes from, and its index among the factors of that."""
        places = [(axis, index) for axis, factors in enumerate(self.axes) for index in range(len(factors))]
        return sorted(places, key=lambda place: self.axes[place[0]][place[1]].is_feature)

    @functools.cached_property
    def shape(self) -> list[int]:
        """The shape of the moved tensor."""
        return [self.axes[axis][index].size for axis, index in self.order]

    @functools.cached_property
    def _runs(self) -> list[ViewFactor]:
        """The factors, with neighbours of one kind merged, and without those of size 1."""
        factors = (factor for factors in self.axes for factor in factors if factor.size > 1)
        runs = itertools.groupby(factors, key=lambda factor: factor.is_feature)
        return [ViewFactor(math.prod(factor.size for factor in run), is_feature) for is_feature, run in runs]

    @property
    def has_adjacent_features(self) -> bool:
        """Whether no other factor stands between two that hold features. Only then does a span describe the move."""
        return sum(run.is_feature for run in self._runs) <= 1

    @functools.cached_property
    def features(self) -> FeatureSpan | None:
        """The span of the features, or None if there are none."""
        place = next((index for index, run in enumerate(self._runs) if run.is_feature), None)
        if place is None:
            return None
        sizes = [run.size for run in self._runs]
        return FeatureSpan(math.prod(sizes[:place]), sizes[place], math.prod(sizes[place + 1 :]))

    @functools.cached_property
    def span(self) -> FeatureSpan | None:
        """The span that moves, or None if no element does, because there are no features or they are last already."""
        return self.features if self.features and self.features.inner > 1 else None

    @functools.cached_property
    def split_axes(self) -> frozenset[int]:
        """The axes that have several factors."""
        return frozenset(axis for axis, factors in enumerate(self.axes) if len(factors) > 1)

    def position(self, axis: int) -> int:
        """Return the moved axis that an axis with a single factor becomes."""
        return self.order.index((axis, 0))

    def positions(self, axes: Collection[int]) -> list[int]:
        """Return all the moved axes that come from any of `axes`, in ascending order."""
        return [position for position, (axis, _) in enumerate(self.order) if axis in axes]

    def permuted(self, entries: Iterable[int]) -> list[int]:
        """Turn a list with an entry for each axis into one for each moved axis. Factors repeat their axis's entry."""
        listed = list(entries)
        return [listed[axis] for axis, _ in self.order]

    def keeps_order_of(self, axes: Collection[int]) -> bool:
        """Tell whether a row-major walk over just these axes meets the elements in the same order once moved."""
        places = [(axis, index) for axis, index in self.order if axis in axes and self.axes[axis][index].size > 1]
        return places == sorted(places)


def unmoved_view(shape: Sequence[int]) -> MovedView:
    """Return the view that leaves a tensor as it is written."""
    return MovedView(tuple((ViewFactor(size, is_feature=False),) for size in shape))


@functools.lru_cache(maxsize=4096)
def view_of(shape: tuple[int, ...], span: FeatureSpan) -> MovedView | None:
    """Return the view of `shape` that moves `span` last, or None if the span's ends do not divide the axes evenly.

    The shape 4 x 6 has no view for the span (1, 3, 8), as 6 does not divide 8.
    """
    # The features are the strides from `low` up to `high`, counted in elements.
    low = span.inner
    high = low * span.features
    axes = []
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        cuts = [stride * size, *(cut for cut in (high, low) if stride < cut < stride * size), stride]
        if any(upper % lower for upper, lower in itertools.pairwise(cuts)):
            return None
        pairs = itertools.pairwise(cuts)
        axes.append(tuple(ViewFactor(upper // lower, low <= lower < upper <= high) for upper, lower in pairs))
    return MovedView(tuple(axes))


@functools.lru_cache(maxsize=4096)
def follow_view(
    known: MovedView, known_dims: tuple[int, ...], shape: tuple[int, ...], dims: tuple[int, ...]
) -> MovedView:
    """Return the view of one tensor of an op, given the `known` view of another.

    `known_dims` and `dims` number the axes of the two, and axes with equal numbers correspond. They may differ in size
    only if the known one has a single factor. An axis that corresponds to none holds no features.
    """
    factors_of = dict(zip(known_dims, known.axes, strict=True))
    axes = []
    for dim, size in zip(dims, shape, strict=True):
        factors = factors_of.get(dim, (ViewFactor(size, is_feature=False),))
        axes.append(factors if len(factors) > 1 else (factors[0]._replace(size=size),))
    return MovedView(tuple(axes))


def span_of_axis(shape: Sequence[int], axis: int) -> FeatureSpan | None:
    """Return the span of one axis, or None if moving that axis last moves no element."""
    span = FeatureSpan(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))
    return span if span.outer and span.features > 1 and span.inner > 1 else None


def moves_elements(permutation: Sequence[int], result_shape: Sequence[int]) -> bool:
    """Tell whether a transpose is more than a reshape."""
    long_axes = [axis for axis, size in zip(permutation, result_shape, strict=True) if size > 1]
    return long_axes != sorted(long_axes)
