"""Ordinary programs from statistics: estimators, fits and samplers. Each function returns a program and its
arguments.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.cpu.ordinary.catalogue import Program, normal, program


@program(small=(200,), large=(6000,))
def weighted_density_estimate(count: int) -> Program:
    def density(samples: jax.Array, weights: jax.Array, grid: jax.Array) -> jax.Array:
        return (weights[:, None] * jnp.exp(-0.5 * (samples[:, None] - grid) ** 2)).sum(0)

    return density, (normal(count), jnp.ones(count), jnp.linspace(-3, 3, count))


@program(float32=("float32",), bfloat16=("bfloat16",))
def column_moments(dtype: str) -> Program:
    def moments(x: jax.Array) -> Any:
        z = (x - x.mean(0)) / x.std(0)
        return z.var(0), (z**3).mean(0), (z * z * z * z).mean(0)

    return moments, (normal(100000, 32, dtype=dtype),)


@program()
def weighted_column_means() -> Program:
    return lambda x, weights: jnp.average(jnp.abs(x), 0, weights), (normal(50000, 100), jnp.exp(normal(50000)))


@program()
def correlations() -> Program:
    return lambda x: jnp.corrcoef(x, rowvar=False), (normal(40000, 48),)


@program()
def k_means() -> Program:
    def fit(x: jax.Array) -> jax.Array:
        def step(_: int, centres: jax.Array) -> jax.Array:
            members = jax.nn.one_hot(jnp.argmin(jnp.square(centres).sum(1) - 2 * x @ centres.T, 1), 32)
            return members.T @ x / (members.sum(0)[:, None] + 1)

        return lax.fori_loop(0, 5, step, x[:32])

    return fit, (normal(40000, 16),)


@program()
def gaussian_mixture() -> Program:
    def fit(x: jax.Array) -> jax.Array:
        def step(_: int, means: jax.Array) -> jax.Array:
            shares = jax.nn.softmax(-jnp.square(x[:, None] - means).sum(-1))
            return (shares[..., None] * x[:, None]).sum(0) / shares.sum(0)[:, None]

        return lax.fori_loop(0, 5, step, x[:12])

    return fit, (normal(10000, 8),)


@program()
def sinkhorn() -> Program:
    def plan(costs: jax.Array) -> Any:
        kernel = jnp.exp(-jnp.square(costs))
        ones = jnp.ones(len(costs))
        return lax.fori_loop(0, 30, lambda _, u: 1 / (kernel * (1 / (u[:, None] * kernel).sum(0))).sum(1), ones)

    return plan, (normal(600, 600),)


@program()
def gaussian_process_likelihood() -> Program:
    def likelihood(scales: jax.Array, x: jax.Array) -> jax.Array:
        factor = jnp.linalg.cholesky(jnp.exp(-jnp.square((x[:, None] - x) * scales).sum(-1)) + jnp.eye(len(x)))
        return jnp.square(jax.scipy.linalg.solve_triangular(factor, x[:, 0], lower=True)).sum()

    return jax.grad(likelihood), (jnp.ones(10), normal(400, 10))


@program()
def bootstrap() -> Program:
    def spread(x: jax.Array, key: jax.Array) -> jax.Array:
        return x[jax.random.randint(key, (2000, 500), 0, len(x))].var(0).std()

    return spread, (normal(2000), jax.random.key(0))


@program(float32=("float32",), bfloat16=("bfloat16",))
def rolling_statistics(dtype: str) -> Program:
    def scores(prices: jax.Array) -> jax.Array:
        def mean(x: jax.Array) -> jax.Array:
            return lax.reduce_window(x, 0.0, lax.add, (20, 1), (1, 1), "SAME") / 20

        return (prices - mean(prices)) * lax.rsqrt(mean(prices * prices) + 1) / lax.cummax(jnp.abs(prices))

    return scores, (normal(5000, 100, dtype=dtype),)


@program(pairs=(1 << 20, 2), triples=(1 << 19, 3), classes=(50000, 10), vocabulary=(64, 32000))
def inverse_transform_sampler(rows: int, classes: int) -> Program:
    def sample(chances: jax.Array, draws: jax.Array) -> jax.Array:
        return (jnp.cumsum(chances, 1) < draws[:, None]).sum(1)

    return sample, (jax.nn.softmax(normal(rows, classes)), jnp.linspace(0, 1, rows))


@program()
def shares_of_pairs() -> Program:
    return lambda x: jnp.cumsum(x, 1), (normal(1 << 20, 2),)


@program()
def pairwise_running_maxima() -> Program:
    return lambda x, y: lax.cummax(x[:, None] * y, 1)[:, ::64].sum(), (normal(2000), normal(2001))


@program()
def nearest_in_windows() -> Program:
    def nearest(x: jax.Array, y: jax.Array) -> jax.Array:
        return lax.reduce_window(jnp.abs(x[:, None] - y), jnp.inf, lax.min, (4, 4), (4, 4), "VALID")

    return nearest, (normal(3000), normal(3004))


@program()
def option_pricing() -> Program:
    def price(key: jax.Array) -> jax.Array:
        paths = jnp.exp(jnp.cumsum(0.01 * jax.random.normal(key, (8000, 128)), 1))
        return jnp.maximum(paths.mean(1) - 1, 0).mean()

    return price, (jax.random.key(0),)


@program(small=(64, 8, 300), large=(5000, 32, 10))
def hamiltonian_sampler(rows: int, features: int, draws: int) -> Program:
    def sample(x: jax.Array, key: jax.Array) -> jax.Array:
        force = jax.grad(lambda weights: jax.nn.log_sigmoid((x * weights).sum(1)).sum() - weights @ weights)

        def leap(_: int, state: Any) -> Any:
            return (moved := state[0] + 0.01 * state[1]), state[1] + 0.01 * force(moved)

        def draw(weights: jax.Array, key: jax.Array) -> Any:
            return lax.fori_loop(0, 10, leap, (weights, jax.random.normal(key, weights.shape)))[0], weights

        return lax.scan(draw, x[0], jax.random.split(key, draws))[1]

    return sample, (normal(rows, features), jax.random.key(0))


@program()
def stein_variational_descent() -> Program:
    def step(_: int, x: jax.Array) -> jax.Array:
        apart = x[:, None] - x
        kernel = jnp.exp(-jnp.square(apart).sum(-1, keepdims=True) / 8)
        return x - 0.1 * (kernel * (x[:, None] + apart / 4)).mean(0)

    return lambda x: lax.fori_loop(0, 5, step, x), (normal(300, 16),)


@program()
def stick_breaking_sampler() -> Program:
    def step(x: jax.Array, noise: jax.Array) -> Any:
        shares = jax.nn.sigmoid(x)
        return 0.9 * x + noise * shares * jnp.cumprod(1 - shares), x[0]

    return lambda x, noise: lax.scan(step, x, noise)[1], (normal(12), normal(30000))
