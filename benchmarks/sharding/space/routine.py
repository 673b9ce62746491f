"""Programs that XLA's partitioner already handles well, so that a region can only do harm.

Each is a function of a field, which it may overwrite, and returns the next field first.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.sharding import Mesh, NamedSharding

_TILES = P("x", "y")
_ROWS = P(("x", "y"))
_TRIPS = 20


@dataclass(frozen=True)
class Routine:
    """A program, with the shape and the sharding of its field."""

    function: Callable[[Array], Any]
    shape: tuple[int, ...] = (2048, 1024)
    spec: P = _TILES

    def jitted(self) -> Any:
        """Return the jitted function, which donates its argument."""
        # A new function object, so that no cache of JAX's serves it.
        return jax.jit(lambda u: self.function(u), donate_argnums=0)

    def field(self, mesh: Mesh) -> Array:
        """Return a random field, placed on the mesh."""
        values = np.random.default_rng(0).standard_normal(self.shape, np.float32)
        return jax.device_put(values, NamedSharding(mesh, self.spec))


def _heat(u: Array) -> Array:
    """Advance the periodic heat equation by one step."""
    neighbours = sum(jnp.roll(u, by, axis) for axis in range(u.ndim) for by in (1, -1))
    return u + 0.1 * (neighbours - 2 * u.ndim * u)


def _looped(step: Callable[[Array, Array], Array]) -> Callable[[Array], Array]:
    """Return a loop over a step, which takes the trip's index and the field."""
    return lambda u: lax.fori_loop(0, _TRIPS, step, u)


def _insulated(u: Array) -> Array:
    """Copy the rows and columns next to the edges onto the edges, so that no heat flows out."""
    u = u.at[0].set(u[1])
    u = u.at[-1].set(u[-2])
    u = u.at[:, 0].set(u[:, 1])
    return u.at[:, -1].set(u[:, -2])


def _fixed_walls(_: Array, u: Array) -> Array:
    """Take a heat step, and then reset the four edges to constants."""
    return _heat(u).at[0].set(1).at[-1].set(0).at[:, 0].set(0).at[:, -1].set(0)


def _inflow_and_outflow(i: Array, u: Array) -> Array:
    """Take an advection step, with a signal at the first row and an extrapolation at the last."""
    u = u - 0.4 * (u - jnp.roll(u, 1, 0))
    return u.at[0].set(jnp.sin(0.1 * i)).at[-1].set(2 * u[-2] - u[-3])


def _sponge(_: Array, u: Array) -> Array:
    """Take a heat step, and then damp eight rows at each end."""
    return _heat(u).at[:8].multiply(0.9).at[-8:].multiply(0.9)


def _point_source(i: Array, u: Array) -> Array:
    """Take a heat step, and then add a signal at one point."""
    return _heat(u).at[700, 300].add(jnp.sin(0.3 * i))


def _three_sources(i: Array, u: Array) -> Array:
    """Take a heat step, and then add a signal at three points by one scatter."""
    return _heat(u).at[np.array([5, 900, 2000]), np.array([7, 512, 100])].add(jnp.cos(0.3 * i))


def _moving_row(i: Array, u: Array) -> Array:
    """Overwrite a row whose index is known only at run time."""
    return lax.dynamic_update_slice_in_dim(0.99 * u, jnp.ones((1, u.shape[1])), 97 * i, 0)


def _probed(probe: Callable[[Array], Array]) -> Callable[[Array], Any]:
    """Return a loop of heat steps that records `probe` of the field in each."""
    return lambda u: lax.scan(lambda u, _: (_heat(u), probe(u)), u, length=_TRIPS)


def _noisy(impl: str) -> Callable[[Array], Array]:
    """Return a loop of heat steps that add noise from this kind of random key."""

    def step(i: Array, u: Array) -> Array:
        return _heat(u) + 0.01 * jax.random.normal(jax.random.fold_in(jax.random.key(0, impl=impl), i), u.shape)

    return lambda u: lax.fori_loop(0, 3, step, u)


def _cycle(_: Array, u: Array) -> Array:
    """Smooth on a grid of half the size, as multigrid does."""
    coarse = jax.image.resize(u, [size // 2 for size in u.shape], "linear")
    return 0.5 * u + 0.5 * jax.image.resize(_heat(coarse), u.shape, "linear")


ROUTINES = {
    "insulated_edges": Routine(_looped(lambda _, u: _insulated(_heat(u)))),
    "insulated_box": Routine(_looped(lambda _, u: _insulated(_heat(u))), (128, 128, 64)),
    "fixed_walls": Routine(_looped(_fixed_walls)),
    "inflow_and_outflow": Routine(_looped(_inflow_and_outflow), spec=_ROWS),
    "sponge_layers": Routine(_looped(_sponge), spec=_ROWS),
    "point_source": Routine(_looped(_point_source)),
    "three_sources": Routine(_looped(_three_sources)),
    "point_probe": Routine(_probed(lambda u: u[1500, 20])),
    "line_probe": Routine(_probed(lambda u: u[1000])),
    "energy_probe": Routine(_probed(lambda u: jnp.square(u).mean())),
    "threefry_noise": Routine(_noisy("threefry2x32")),
    "rbg_noise": Routine(_noisy("rbg")),
    "one_cell": Routine(lambda u: u.at[5, 7].add(1)),
    "one_patch": Routine(lambda u: u.at[508:516, 100:108].set(2)),
    "four_edges": Routine(_insulated),
    "row_in_a_loop": Routine(_looped(lambda i, u: u.at[0].set(u[1] / 2 + i)), spec=_ROWS),
    "moving_row": Routine(_looped(_moving_row), spec=_ROWS),
    "tiny_heat": Routine(_looped(lambda _, u: _heat(u)), (64, 64)),
    "tiny_multigrid": Routine(_looped(_cycle), (64, 64)),
}
