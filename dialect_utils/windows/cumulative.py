"""The forms of a running sum, product, maximum or minimum."""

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
    axis: int
    is_backwards: bool

    @staticmethod
    def of(windows: Windows) -> CumulativeReduction | None:
        long = [axis for axis, window in enumerate(windows) if not is_trivial(window)]
        found = (CumulativeReduction(long[0], is_backwards) for is_backwards in (False, True) if len(long) == 1)
        return next(
            (running for running in found if running.window(windows[running.axis].size) == windows[running.axis]), None
        )

    def window(self, size: int) -> Window:
        return Window(size, size, 1, *((0, size - 1) if self.is_backwards else (size - 1, 0)))

    def as_op(self, x: Tensor, reducer: str) -> Tensor:
        """As `cumsum` spells it, which XLA turns into a tree of short windows."""
        return build_reduce_window(x, reducer, windows_along_axis(x, self.axis, self.window(x.shape[self.axis])))

    def build_unplanned(self, x: Tensor, reducer: str) -> Tensor:
        """`as_op`, for a later pass to give a form."""
        y = self.as_op(x, reducer)
        del y.value.owner.attributes[PLANNED]
        return y

    def sizes(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """Before its axis, along it, and after it."""
        return math.prod(shape[: self.axis]), shape[self.axis], math.prod(shape[self.axis + 1 :])

    def combine_across_shards(self, y: Tensor, reducer: str, devices: MeshContext, axes: Axes, shard: Tensor) -> Tensor:
        """Completes `y`, which ran along one shard, with the total of each shard before it. `shard` is its index."""
        axis, count = self.axis, count_shards(axes)
        end = 0 if self.is_backwards else y.shape[axis] - 1
        total, others = y.slice({axis: range(end, end + 1)}), range(y.rank)
        shape = (*y.shape[:axis], count, *y.shape[axis + 1 :])
        places = Tensor.iota(shape, axis, ir.IntegerType.get_signless(32))
        number = shard.reshape(()).broadcast(shape, ())
        # Each shard puts its total in its own place, among zeros.
        placed = select(
            compare("EQ", places, number), total.broadcast(shape, others), Tensor.full(shape, 0, y.element_type)
        )
        is_before = compare("GT" if self.is_backwards else "LT", places, number)
        before = select(is_before, devices.all_reduce(placed, axes), identity_tensor(reducer, shape, y.element_type))
        start = build_reduce_window(before, reducer, windows_along_axis(before, axis, Window(count, count)))
        return apply_reducer(reducer, start.broadcast(y.shape, others), y)
