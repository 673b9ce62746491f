"""Ten programs on a sharded grid, for a mesh of 4 by 2 devices: U-Nets, decoders and solvers.

Each model is a function of the ops of `grids.py`, a list of weights and a field, so one text serves both for plain
`jnp` and for the hand-written `shard_map`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.sharding import Mesh, NamedSharding

from benchmarks.sharding.space.grids import MESH_AXES, GlobalOps, ShardOps, convolve, trim

USUAL_MESH = 4, 2
Model = Callable[[GlobalOps, list[Array], Array], Any]


@dataclass(frozen=True)
class GridProgram:
    """A model, with the shapes of its kernels, and the shape and sharding of its field."""

    model: Model
    kernels: list[tuple[int, ...]]
    shape: tuple[int, ...]
    spec: P
    is_trained: bool = False

    def run(self, grid: GlobalOps, weights: list[Array], x: Array) -> Any:
        """Return the model's output or, if it is trained, its loss and the gradients of its weights."""
        if not self.is_trained:
            return self.model(grid, weights, x)
        return jax.value_and_grad(lambda weights: grid.mean(jnp.square(self.model(grid, weights, x))))(weights)

    def plain(self, mesh: Mesh | None = None) -> Any:
        """Return the jitted program in plain `jnp`. Given a mesh, it states `out_shardings` as the hand form does."""
        results = None if mesh is None else NamedSharding(mesh, self._result_spec)
        return jax.jit(functools.partial(self.run, GlobalOps()), out_shardings=results)

    def by_hand(self, mesh: Mesh) -> Any:
        """Return the jitted `shard_map`."""
        local = functools.partial(self.run, ShardOps(self.spec))
        return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=(P(), self.spec), out_specs=self._result_spec))

    @property
    def _result_spec(self) -> P:
        """The sharding of the results: a loss and gradients are replicated, and a field stays sharded."""
        return P() if self.is_trained else self.spec

    def shapes(self, mesh: Mesh) -> tuple[Any, Any]:
        """Return the abstract weights and field. On a larger mesh the field is larger, so that each shard is
        the same.
        """
        growth = {name: mesh.shape[name] // usual for name, usual in zip(MESH_AXES, USUAL_MESH, strict=True)}
        specs = [*self.spec, *[None] * (len(self.shape) - len(self.spec))]
        shape = [
            n * math.prod(map(growth.get, jax.tree.leaves(axes))) for n, axes in zip(self.shape, specs, strict=True)
        ]

        def like(shape: Any, spec: P) -> Any:
            return jax.ShapeDtypeStruct(shape, np.float32, sharding=NamedSharding(mesh, spec))

        return [like(kernel, P()) for kernel in self.kernels], like(shape, self.spec)

    def arguments(self, mesh: Mesh) -> Any:
        """Return random weights and a random field, placed on the mesh."""
        rng = np.random.default_rng(0)

        def draw(like: Any, scale: float) -> Array:
            return jax.device_put(scale * rng.standard_normal(like.shape, np.float32), like.sharding)

        kernels, x = self.shapes(mesh)
        return [draw(kernel, math.prod(kernel.shape[:-1]) ** -0.5) for kernel in kernels], draw(x, 1)


def mesh_of(shape: tuple[int, int] = USUAL_MESH) -> Mesh:
    """Return a mesh of this shape over the first devices."""
    return Mesh(np.reshape(jax.devices()[: math.prod(shape)], shape), MESH_AXES)


def _normed(grid: GlobalOps, x: Array) -> Array:
    """Apply a group norm with four groups."""
    grouped = x.reshape(*x.shape[:-1], 4, -1)
    axes = (*range(1, x.ndim - 1), x.ndim)
    deviation = grouped - grid.mean(grouped, axes)
    return (deviation * lax.rsqrt(grid.mean(jnp.square(deviation), axes) + 1e-5)).reshape(x.shape)


def _unet(shape: tuple[int, ...], spec: P, mode: str, taps: int, method: str) -> GridProgram:
    """Return the training of a U-Net of three levels, with this `mode` of padding, pool size and `method` of
    doubling.
    """

    def model(grid: GlobalOps, weights: list[Array], x: Array) -> Array:
        kernels = iter(weights)
        space = range(1, x.ndim - 1)
        levels = [jax.nn.silu(_normed(grid, grid.layer(x, next(kernels), mode)))]
        for _ in range(2):
            levels.append(jax.nn.silu(grid.layer(grid.halved(levels[-1], taps), next(kernels), mode)))
        x = levels.pop()
        while levels:
            x = grid.layer(jnp.concatenate([levels.pop(), grid.doubled(x, space, method)], -1), next(kernels), mode)
            x = jax.nn.silu(x) if levels else x
        return x

    features = (4, 16), (16, 16), (16, 16), (32, 16), (32, 4)
    return GridProgram(model, [(3,) * (len(shape) - 2) + pair for pair in features], shape, spec, is_trained=True)


def _decoder(grid: GlobalOps, weights: list[Array], x: Array) -> Array:
    """Decode a video with causal convolutions, in which no frame reads a later one."""
    for kernel in weights:
        is_last = kernel is weights[-1]
        x = grid.pad(x if is_last else _normed(grid, x), (2, 3), 1, 1, "edge")
        x = convolve(jnp.concatenate([x[:, :1]] * 2 + [x], 1), kernel)
        x = x if is_last else grid.doubled(jax.nn.silu(x), (2, 3), "nearest")
    return x


def _globe(grid: GlobalOps, weights: list[Array], x: Array) -> Array:
    """Apply residual layers on a sphere's grid, which is periodic in longitude and reflected in latitude."""
    for kernel in weights:
        x += jnp.tanh(convolve(grid.pad(grid.pad(x, [2], 2, 2, "wrap"), [1], 2, 2, "reflect"), kernel))
    return x


def _burgers(grid: GlobalOps, _: list[Array], u: Array) -> Array:
    """Advance Burgers' equation by 20 steps, with fourth-order differences."""

    def step(_: Array, u: Array) -> Array:
        spread = -4 * u
        slope = 0
        for axis in range(2):
            if isinstance(grid, ShardOps):
                wide = grid.pad(u, [axis], 2, 2, "wrap")
                at = {by: trim(wide, axis, 2 + by, 2 - by) for by in (-2, -1, 1, 2)}
            else:
                at = {by: jnp.roll(u, -by, axis) for by in (-2, -1, 1, 2)}
            spread = spread + at[1] + at[-1]
            slope = slope + (8 * (at[1] - at[-1]) - at[2] + at[-2]) / 12
        return u + 0.01 * (spread - u * slope)

    return lax.fori_loop(0, 20, step, u)


def _jacobi(grid: GlobalOps, _: list[Array], u: Array) -> Array:
    """Compute the gradient of ten Jacobi iterations over the interior of a box."""

    def iteration(_: Array, u: Array) -> Array:
        if not isinstance(grid, ShardOps):
            return u.at[1:-1, 1:-1].set((u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 4)
        total = 0
        is_inside = True
        for axis, name in enumerate(MESH_AXES):
            wide = grid.pad(u, [axis], 1, 1, "constant")
            size = u.shape[axis]
            indices = lax.broadcasted_iota(np.int32, u.shape, axis) + size * lax.axis_index(name)
            total += trim(wide, axis, 0, 2) + trim(wide, axis, 2, 0)
            is_inside &= (indices > 0) & (indices < size * lax.axis_size(name) - 1)
        return jnp.where(is_inside, total / 4, u)

    return jax.grad(lambda u: grid.mean(jnp.square(lax.fori_loop(0, 10, iteration, u))))(u)


def _finite_volumes(grid: GlobalOps, _: list[Array], u: Array) -> Array:
    """Advance a 3-D finite-volume scheme with a slope limiter and periodic ghost cells by ten steps."""

    def step(_: Array, u: Array) -> Array:
        # An expert sees that the last ghost cell is never read.
        spare = int(not isinstance(grid, ShardOps))
        for axis in range(3):
            wide = grid.pad(u, [axis], 2, 1 + spare, "wrap")
            jumps = jnp.diff(wide, axis=axis)
            bound = abs(trim(jumps, axis, 1, 0))
            faces = trim(wide, axis, 1, 1) + jnp.clip(trim(jumps, axis, 0, 1), -bound, bound) / 2
            u -= 0.2 * trim(jnp.diff(faces, axis=axis), axis, 0, spare)
        return u

    return lax.fori_loop(0, 10, step, u)


def _lattice(grid: GlobalOps, weights: list[Array], x: Array) -> Array:
    """Apply periodic 4-D convolutions."""
    return functools.reduce(lambda x, kernel: jnp.tanh(grid.layer(x, kernel, "wrap")), weights, x)


_IMAGE = (1, 256, 256, 4)
_TILES = P(None, "x", "y")
_DECODING = [(3, 3, 3, *pair) for pair in ((16, 16), (16, 8), (8, 3))]
PROGRAMS = {
    "unet_zero_padded": _unet(_IMAGE, _TILES, "constant", 2, "repeat"),
    "unet_on_a_torus": _unet(_IMAGE, _TILES, "wrap", 3, "nearest"),
    "unet_reflected_bilinear": _unet(_IMAGE, P(None, MESH_AXES), "reflect", 2, "linear"),
    "unet_3d_trilinear": _unet((1, 64, 32, 16, 4), _TILES, "constant", 2, "linear"),
    "video_decoder": GridProgram(_decoder, _DECODING, (1, 5, 64, 32, 16), P(None, None, "x", "y")),
    "globe": GridProgram(_globe, [(5, 5, 8, 8)] * 3, (2, 91, 256, 8), P("y", None, "x"), is_trained=True),
    "rolled_stencil": GridProgram(_burgers, [], (512, 512), P("x", "y")),
    "sliced_stencil": GridProgram(_jacobi, [], (512, 512), P("x", "y")),
    "ghost_cells": GridProgram(_finite_volumes, [], (96, 64, 48), P("x", "y")),
    "lattice_4d": GridProgram(_lattice, [(3, 3, 3, 3, 4, 4)] * 2, (1, 32, 16, 6, 6, 4), _TILES, is_trained=True),
}
