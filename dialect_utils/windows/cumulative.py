"""Cumulative sums, products, maxima and minima, also called running totals.

JAX lowers `cumsum` of `n` elements to a `reduce_window` with `n` taps and `n - 1` elements of padding in front, so that
output `i` covers the inputs up to `i`. This file recognises and builds that pattern, for `window-select-form`, and
completes it across the shards of a sharded axis, for `space-partition`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.mlir import ir

from hlopass.dialect_utils.conv.convolution import Window, Windows, is_trivial
from hlopass.dialect_utils.sharding.manual_region import MeshContext
from hlopass.dialect_utils.sharding.mesh import Axes, count_shards
from hlopass.dialect_utils.tensor.control import compare, select
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.windows.build import PLANNED, build_reduce_window, windows_along_axis
from hlopass.dialect_utils.windows.reducers import apply_reducer, identity_tensor


class CumulativeReduction(NamedTuple):
    """The axis and the direction of a cumulative reduction."""

    axis: int
    is_backwards: bool
    """Whether output `i` covers the inputs from `i` to the end, as with `reverse=True`."""

    @staticmethod
    def match(windows: Windows) -> CumulativeReduction | None:
        """Return the cumulative reduction that `windows` amount to, or None if they are any other windows."""
        axes = [axis for axis, window in enumerate(windows) if not is_trivial(window)]
        if len(axes) != 1:
            return None
        window = windows[axes[0]]
        for is_backwards in (False, True):
            candidate = CumulativeReduction(axes[0], is_backwards)
            if candidate.window(window.size) == window:
                return candidate
        return None

    def window(self, size: int) -> Window:
        """Return the window that computes this reduction along an axis of `size` elements."""
        if self.is_backwards:
            return Window(size, taps=size, high=size - 1)
        return Window(size, taps=size, low=size - 1)

    def build(self, x: Tensor, reducer: str) -> Tensor:
        """Build the `reduce_window` that JAX would. XLA turns a long one into a tree of short windows.

        The op is marked as `PLANNED`, which keeps `window-select-form` from rewriting it.
        """
        return build_reduce_window(x, reducer, windows_along_axis(x, self.axis, self.window(x.shape[self.axis])))

    def build_unplanned(self, x: Tensor, reducer: str) -> Tensor:
        """Build the same op without the mark, so that `window-select-form` can still choose a form for it."""
        y = self.build(x, reducer)
        del y.value.owner.attributes[PLANNED]
        return y

    def collapsed_shape(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """Collapse `shape` to the sizes before, along and after the axis: (2, 3, 4, 5) with axis 2 gives (6, 4, 5)."""
        return math.prod(shape[: self.axis]), shape[self.axis], math.prod(shape[self.axis + 1 :])

    def combine_across_shards(self, y: Tensor, reducer: str, devices: MeshContext, axes: Axes, shard: Tensor) -> Tensor:
        """Complete `y`, the cumulative reduction of one shard alone, with the totals of all shards before that one.

        This is built inside a manual region. The axis is sharded along `axes`, and `shard` is this device's index
        along them. If three shards have the running sums `[1, 3]`, `[3, 7]` and `[5, 11]`, their totals are 3, 7 and
        11. The last shard adds 3 + 7, and returns `[15, 21]`.
        """
        axis = self.axis
        shard_count = count_shards(axes)
        all_dimensions = range(y.rank)
        end = 0 if self.is_backwards else y.shape[axis] - 1
        total = y.slice({axis: range(end, end + 1)})

        # Each shard puts its total in its own slot, among zeros. Summing over the shards gives each of them all totals.
        shape = (*y.shape[:axis], shard_count, *y.shape[axis + 1 :])
        slots = Tensor.iota(shape, axis, ir.IntegerType.get_signless(32))
        own_slot = shard.reshape(()).broadcast(shape, ())
        is_own = compare("EQ", slots, own_slot)
        own_total = select(is_own, total.broadcast(shape, all_dimensions), Tensor.full(shape, 0, y.element_type))
        is_earlier = compare("GT" if self.is_backwards else "LT", slots, own_slot)
        totals = devices.all_reduce(own_total, axes)

        # Reduce the totals of the earlier shards to one value, and apply that to every element.
        earlier = select(is_earlier, totals, identity_tensor(reducer, shape, y.element_type))
        all_slots = windows_along_axis(earlier, axis, Window(shard_count, taps=shard_count))
        offset = build_reduce_window(earlier, reducer, all_slots)
        return apply_reducer(reducer, offset.broadcast(y.shape, all_dimensions), y)
