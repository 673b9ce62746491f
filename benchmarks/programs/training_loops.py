"""The loops of training and of solvers, under plain `jit` and as an expert's `shard_map`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P, lax
from jax.sharding import NamedSharding

from benchmarks.sharding.space.grids import MESH_AXES, GlobalOps, ShardOps, trim
from benchmarks.sharding.space.programs import mesh_of

ALL = MESH_AXES
TRIPS = 12


@dataclass(frozen=True)
class Case:
    """One loop, written both for plain `jit` and as the body of a `shard_map`."""

    name: str
    plain: Callable[..., Any]
    """The function on global arrays."""
    local: Callable[..., Any]
    """The same function on shards, with the collectives that an expert would write."""
    arrays: tuple[Any, ...]
    inputs: tuple[P, ...]
    outputs: Any
    sums: int
    """The number of all-reduces and reduce-scatters that one run needs."""

    def arguments(self) -> list[Any]:
        """Return the arrays, sharded over the mesh."""
        pairs = zip(self.arrays, self.inputs, strict=True)
        return [jax.device_put(array, NamedSharding(mesh_of(), spec)) for array, spec in pairs]

    def by_hand(self) -> Any:
        """Return the jitted `shard_map` of `local`."""
        mapped = jax.shard_map(
            self.local, mesh=mesh_of(), in_specs=self.inputs, out_specs=self.outputs, check_vma=False
        )
        return jax.jit(mapped)


def _perceptron(weights: list[Array], x: Array) -> Array:
    """Compute the loss of an MLP."""
    return jnp.square(functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x)).mean()


def _bag_of_words(table: Array, tokens: Array) -> Array:
    """Compute the loss of a sum of embeddings."""
    return jnp.square(jnp.tanh(table[tokens].sum(1))).mean()


def _accumulate(loss: Any, weights: Any, batches: Array, each: Any = lambda x: x, kept: Any = lambda x: x) -> Any:
    """Add up the gradients of all microbatches in a `scan`. `each` is applied to each gradient, and `kept` to
    the sum.
    """

    def term(batch: Array) -> Any:
        return jax.tree.map(each, jax.grad(loss)(weights, batch))

    def add(total: Any, batch: Array) -> tuple[Any, None]:
        return kept(jax.tree.map(jnp.add, total, term(batch))), None

    return lax.scan(add, jax.tree.map(jnp.zeros_like, jax.eval_shape(term, batches[0])), batches)[0]


def _in_shares(loss: Any, spec: P) -> Callable[..., Any]:
    """Return gradient accumulation for plain `jit`, with the running sum constrained to `spec`."""
    kept = functools.partial(lax.with_sharding_constraint, shardings=NamedSharding(mesh_of(), spec))
    return functools.partial(_accumulate, loss, kept=kept)


def _shares_by_hand(weights: list[Array], batches: Array) -> Any:
    """Accumulate local gradients, and then reduce-scatter them once."""
    return [lax.psum_scatter(total, ALL, tiled=True) / 8 for total in _accumulate(_perceptron, weights, batches)]


def _replicas_by_hand(shares: list[Array], batches: Array) -> Any:
    """Accumulate gradients for weights that are sharded over "x" and replicated over "y", with one sum over "y"."""
    weights = [lax.all_gather(share, "x", tiled=True) for share in shares]
    totals = _accumulate(_perceptron, weights, batches, each=lambda term: lax.psum_scatter(term, "x", tiled=True))
    return [total / 8 for total in lax.psum(totals, "y")]


def _rollout(grid: GlobalOps, kernel: Array, u: Array) -> Any:
    """Compute the loss and the gradient of a residual convolution that is applied many times."""

    def loss(kernel: Array) -> Array:
        def step(_: Array, u: Array) -> Array:
            return u + jnp.tanh(grid.layer(u, kernel, "constant")) / 8

        return jnp.square(lax.fori_loop(0, TRIPS, step, u)).mean()

    results = jax.value_and_grad(loss)(kernel)
    return lax.pmean(results, ALL) if isinstance(grid, ShardOps) else results


def _probed(grid: GlobalOps, u: Array) -> Any:
    """Run a diffusion, and record one element and one row's mean in each step."""
    rows = u.shape[0]

    def row(u: Array, number: int) -> Array:
        if not isinstance(grid, ShardOps):
            return u[number]
        return jnp.where(lax.axis_index(ALL) == number // rows, u[number % rows], 0)

    def step(u: Array, _: None) -> tuple[Array, Any]:
        wide = grid.pad(u, [0], 1, 1, "wrap")
        u = (trim(wide, 0, 2, 0) + trim(wide, 0, 0, 2) + 2 * u) / 4
        return u, (row(u, 77)[5], row(u, 130).mean())

    u, probes = lax.scan(step, u, length=30)
    return u, lax.psum(probes, ALL) if isinstance(grid, ShardOps) else probes


@jax.vmap
def _cube_roots(cubes: Array) -> Array:
    """Find cube roots by Newton's method, in a `while_loop` under `vmap` whose rows are independent."""
    return lax.while_loop(lambda x: abs(x**3 - cubes).max() > 1e-3, lambda x: (2 * x + cubes / x**2) / 3, cubes)


def cases(scale: int = 1) -> Iterator[Case]:
    """Yield the loops, with their widths multiplied by `scale`."""
    rng = np.random.default_rng(0)
    tiles = P(None, *ALL)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def kernel(*shape: int) -> np.ndarray:
        return normal(*shape) / math.sqrt(math.prod(shape[:-1]))

    narrow = 96 * scale
    wide = 160 * scale
    arrays = [kernel(narrow, wide), kernel(wide, narrow)], normal(TRIPS, 64, narrow)
    yield Case(
        "sharded_optimiser", _in_shares(_perceptron, P(ALL)), _shares_by_hand, arrays, (P(), P(None, ALL)), P(ALL), 2
    )
    forms = _in_shares(_perceptron, P("x")), _replicas_by_hand
    yield Case("replicas_of_shards", *forms, arrays, (P("x"), P(None, ALL)), P("x"), 2 * TRIPS + 2)
    arrays = normal(300, 32 * scale), rng.integers(300, size=(TRIPS, 256, 24), dtype=np.int32)
    forms = _in_shares(_bag_of_words, P()), lambda *local: lax.pmean(_accumulate(_bag_of_words, *local), ALL)
    yield Case("embedding", *forms, arrays, (P(), P(None, ALL)), P(), 1)
    forms = (functools.partial(_rollout, grid) for grid in (GlobalOps(), ShardOps(tiles)))
    yield Case("emulator_rollout", *forms, (kernel(5, 5, 12, 12), normal(1, 96, 48 * scale, 12)), (P(), tiles), P(), 2)
    forms = (functools.partial(_probed, grid) for grid in (GlobalOps(), ShardOps(P(ALL))))
    yield Case("solver_with_probes", *forms, (normal(256, 64 * scale),), (P(ALL),), (P(ALL), P()), 1)
    yield Case(
        "independent_solves",
        _cube_roots,
        _cube_roots,
        (1 + 9 * abs(normal(128, 8 * scale)).clip(max=4),),
        (P(ALL),),
        P(ALL),
        0,
    )
