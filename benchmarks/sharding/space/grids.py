"""The ops that read neighbouring elements of a grid, in two versions with the same methods.

`GlobalOps` is what a user writes in plain `jnp`. `ShardOps` is what an expert writes inside a `shard_map`. The programs
of the benchmark take one or the other. Tensors have their channels last.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MESH_AXES = "x", "y"


def trim(x: Array, axis: int, low: int, high: int) -> Array:
    """Remove `low` elements from the start of an axis, and `high` from its end."""
    return lax.slice_in_dim(x, low, x.shape[axis] - high, axis=axis)


def convolve(x: Array, kernel: Array, padding: str = "VALID") -> Array:
    """Apply a convolution of any rank, with no stride."""
    space = tuple(range(1, x.ndim - 1))
    data = (0, x.ndim - 1, *space)
    weights = (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2))
    numbers = lax.ConvDimensionNumbers(data, weights, data)
    return lax.conv_general_dilated(x, kernel, (1,) * len(space), padding, dimension_numbers=numbers)


def _window(x: Array, size: int) -> tuple[int, ...]:
    """Return a pool's window that has this size along each spatial dimension."""
    return 1, *[size] * (x.ndim - 2), 1


class GlobalOps:
    """The ops on global arrays, with no thought of sharding."""

    def pad(self, x: Array, axes: Sequence[int], low: int, high: int, mode: str) -> Array:
        """Pad some axes, in one of the modes of `jnp.pad`."""
        return jnp.pad(x, [(low, high) if axis in axes else (0, 0) for axis in range(x.ndim)], mode)

    def layer(self, x: Array, kernel: Array, mode: str) -> Array:
        """Apply a convolution that keeps the size, with this mode of padding."""
        if mode == "constant":
            return convolve(x, kernel, "SAME")
        return convolve(self.pad(x, range(1, x.ndim - 1), 1, 1, mode), kernel)

    def halved(self, x: Array, taps: int) -> Array:
        """Halve each spatial dimension by a max pool."""
        return lax.reduce_window(x, -np.inf, lax.max, _window(x, taps), _window(x, 2), "SAME")

    def doubled(self, x: Array, axes: Sequence[int], method: str) -> Array:
        """Double some axes, by "repeat" or by a method of `jax.image.resize`."""
        if method != "repeat":
            return jax.image.resize(x, [size * (1 + (axis in axes)) for axis, size in enumerate(x.shape)], method)
        for axis in axes:
            x = x.repeat(2, axis)
        return x

    def mean(self, x: Array, axes: Sequence[int] | None = None) -> Array:
        """Average over some axes and keep them, or over all axes to a scalar."""
        return x.mean(axes, keepdims=axes is not None)


@dataclass(frozen=True)
class ShardOps(GlobalOps):
    """The same ops on one shard of an array that is sharded as `spec` says, with explicit halo exchanges."""

    spec: jax.P

    def pad(self, x: Array, axes: Sequence[int], low: int, high: int, mode: str) -> Array:
        """Extend the shard with its neighbours' edges. The first and last shards pad as `mode` says, unless
        that wraps.
        """
        for axis in axes:
            alone = super().pad(x, [axis], low, high, mode)
            if not (name := [*self.spec, *[None] * x.ndim][axis]):
                x = alone
                continue
            count = lax.axis_size(name)
            size = x.shape[axis]
            parts = [x]
            for width, turn, end in ((low, 1, 0), (high, -1, count - 1)):
                if width:
                    ends = (size - width, 0) if turn > 0 else (0, size - width)
                    strip = lax.ppermute(trim(x, axis, *ends), name, [(i, (i + turn) % count) for i in range(count)])
                    if mode != "wrap":
                        edge = trim(alone, axis, 0, size + high) if turn > 0 else trim(alone, axis, low + size, 0)
                        strip = jnp.where(lax.axis_index(name) == end, edge, strip)
                    parts = [strip, *parts] if turn > 0 else [*parts, strip]
            x = jnp.concatenate(parts, axis)
        return x

    def layer(self, x: Array, kernel: Array, mode: str) -> Array:
        return convolve(self.pad(x, range(1, x.ndim - 1), *[len(kernel) // 2] * 2, mode), kernel)

    def halved(self, x: Array, taps: int) -> Array:
        x = self.pad(x, range(1, x.ndim - 1), 0, 1, "edge") if taps > 2 else x
        return lax.reduce_window(x, -np.inf, lax.max, _window(x, taps), _window(x, 2), "VALID")

    def doubled(self, x: Array, axes: Sequence[int], method: str) -> Array:
        if method != "linear":
            return super().doubled(x, axes, "repeat")
        for axis in axes:
            wide = self.pad(x, [axis], 1, 1, "edge")
            phases = [(3 * x + trim(wide, axis, *ends)) / 4 for ends in ((0, 2), (2, 0))]
            x = lax.collapse(jnp.stack(phases, axis + 1), axis, axis + 2)
        return x

    def mean(self, x: Array, axes: Sequence[int] | None = None) -> Array:
        return lax.pmean(super().mean(x, axes), MESH_AXES)
