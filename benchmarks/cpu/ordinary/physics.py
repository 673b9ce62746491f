"""Ordinary programs from physics: solvers, particles and filters. Each function returns a program and its arguments."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.ode import odeint

from benchmarks.cpu.ordinary.catalogue import Program, normal, program


def _lorenz(u: jax.Array, _: Any = None) -> jax.Array:
    return jnp.stack([10 * (u[1] - u[0]), u[0] * (28 - u[2]) - u[1], u[0] * u[1] - 8 / 3 * u[2]])


@program(one=(1, 50000), ensemble=(4096, 200))
def runge_kutta(members: int, steps: int) -> Program:
    tableau = jnp.diag(jnp.array([0.5, 0.5, 1]), -1)
    weights = jnp.array([1, 2, 2, 1]) / 6

    def step(_: int, u: jax.Array) -> jax.Array:
        slopes = jnp.zeros((4, *u.shape))
        for stage in range(4):
            slopes = slopes.at[stage].set(_lorenz(u + 0.005 * (tableau[stage][:, None, None] * slopes).sum(0)))
        return u + 0.005 * (weights[:, None, None] * slopes).sum(0)

    return lambda u: lax.fori_loop(0, steps, step, u), (normal(3, members),)


@program()
def adaptive_solver_with_gradient() -> Program:
    return jax.grad(lambda u: odeint(_lorenz, u, jnp.linspace(0, 2, 50)).sum()), (normal(3, 16),)


@program()
def coupled_oscillators() -> Program:
    def run(phases: jax.Array, coupling: jax.Array) -> jax.Array:
        return lax.fori_loop(0, 500, lambda _, u: u + 1e-3 * (coupling * jnp.sin(u[:, None] - u)).sum(0), phases)

    return run, (normal(128), normal(128, 128))


@program()
def chain_of_pendulums() -> Program:
    def step(_: int, state: Any) -> Any:
        angles, speeds = state
        return angles + 1e-3 * speeds, speeds - 1e-3 * jnp.cumsum(jnp.sin(jnp.cumsum(angles))[::-1])[::-1]

    return lambda angles: lax.fori_loop(0, 50000, step, (angles, 0 * angles)), (normal(6),)


@program(float32=("float32",), bfloat16=("bfloat16",))
def heat_equation(dtype: str) -> Program:
    def step(_: int, u: jax.Array) -> jax.Array:
        return 0.6 * u + 0.1 * sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))

    return lambda u: lax.fori_loop(0, 50, step, u), (normal(256, 256, dtype=dtype),)


@program(small=(16, 5000), large=(512, 20))
def game_of_life(size: int, steps: int) -> Program:
    def step(_: int, cells: jax.Array) -> jax.Array:
        around = lax.reduce_window(cells, 0.0, lax.add, (3, 3), (1, 1), "SAME")
        return ((around == 3) | (around * cells == 4)).astype(cells.dtype)

    return lambda cells: lax.fori_loop(0, steps, step, cells), ((normal(size, size) > 0).astype("float32"),)


@program(small=(8, 10000), large=(1024, 3))
def gravity(bodies: int, steps: int) -> Program:
    def run(places: jax.Array, masses: jax.Array) -> Any:
        def step(_: int, state: Any) -> Any:
            apart = state[0][:, None] - state[0]
            pull = (masses[:, None, None] * apart * (jnp.square(apart).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(0)
            return state[0] + 1e-3 * state[1], state[1] + 1e-3 * pull

        return lax.fori_loop(0, steps, step, (places, 0 * places))

    return run, (normal(bodies, 3), jnp.ones(bodies))


@program()
def lennard_jones_forces() -> Program:
    def energy(x: jax.Array, y: jax.Array) -> jax.Array:
        inverse = 1 / (jnp.square(x[:, None] - x) + jnp.square(y[:, None] - y) + 0.5)
        return (inverse**6 - inverse**3).sum()

    return jax.grad(energy, (0, 1)), (normal(1500, scale=9), normal(1500, scale=7)[::-1])


@program()
def smoothed_particle_density() -> Program:
    def density(places: jax.Array, masses: jax.Array) -> jax.Array:
        return (masses[:, None] * jnp.maximum(1 - jnp.square(places[:, None] - places).sum(-1), 0) ** 3).sum(0)

    return density, (normal(2000, 2), jnp.ones(2000))


@program()
def kalman_filter() -> Program:
    def run(motion: jax.Array, seen: jax.Array) -> jax.Array:
        def step(state: Any, y: jax.Array) -> Any:
            mean = motion @ state[0]
            spread = motion @ state[1] @ motion.T + jnp.eye(4)
            gain = spread[:, 0] / (spread[0, 0] + 1)
            return (mean + gain * (y - mean[0]), spread - jnp.outer(gain, spread[0])), mean

        return lax.scan(step, (jnp.zeros(4), jnp.eye(4)), seen)[1]

    return run, (normal(4, 4, scale=0.3), normal(20000))


@program(small=(16, 20000), large=(20000, 30))
def particle_filter(particles: int, steps: int) -> Program:
    def run(x: jax.Array, seen: jax.Array) -> jax.Array:
        def step(x: jax.Array, y: jax.Array) -> Any:
            weights = jax.nn.softmax(-jnp.square((x := jnp.sin(3 * x) + 0.5 * x) - y))
            x = x[jnp.searchsorted(jnp.cumsum(weights), (jnp.arange(particles) + 0.5) / particles)]
            return x, x.mean()

        return lax.scan(step, x, seen)[1]

    return run, (normal(particles), normal(steps))


@program(small=(8, 30000), large=(256, 300))
def hidden_markov_filter(states: int, steps: int) -> Program:
    def run(transitions: jax.Array, likelihoods: jax.Array) -> jax.Array:
        def step(belief: jax.Array, likelihood: jax.Array) -> Any:
            belief = (belief[:, None] * transitions).sum(0) * likelihood
            return belief / belief.sum(), belief.sum()

        return lax.scan(step, likelihoods[0], likelihoods)[1]

    return run, (jnp.exp(normal(states, states)), jnp.exp(normal(steps, states)))


@program()
def adaptive_filter_bank() -> Program:
    def run(taps: jax.Array, signal: jax.Array) -> jax.Array:
        def step(state: jax.Array, sample: jax.Array) -> Any:
            return jnp.tanh((taps * state).sum(0) * 0.01 + sample), state[0]

        return lax.scan(step, taps[0], signal)[1]

    return run, (normal(64, 8), normal(50000))


@program()
def smoothing_in_a_long_scan() -> Program:
    def step(_: int, x: jax.Array) -> jax.Array:
        return 0.3 * lax.reduce_window(x, 0.0, lax.add, (3,), (1,), "SAME") + 1

    return lambda x: lax.fori_loop(0, 100000, step, x), (normal(16),)


@program()
def spectral_solver() -> Program:
    def step(_: int, u: jax.Array) -> jax.Array:
        waves = jnp.fft.rfftfreq(len(u))
        return jnp.fft.irfft(jnp.exp(-(waves**2)) * jnp.fft.rfft(u) - 0.01j * waves * jnp.fft.rfft(u * u))

    return lambda u: lax.fori_loop(0, 200, step, u), (normal(1024),)
