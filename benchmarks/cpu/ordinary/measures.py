"""One program, in stock JAX and with hlopass."""

from __future__ import annotations

import functools
import time
from typing import Any, NamedTuple

import jax
import numpy as np

import hlopass
from benchmarks.cpu.ordinary import classifiers, inference, learning, physics  # noqa: F401
from benchmarks.cpu.ordinary.catalogue import PROGRAMS
from benchmarks.harness.timing import compiled, settle_allocator, shortest_times

CLEAR_GAIN, MOST_TIME, MOST_MEMORY, MOST_COMPILE_SECONDS = 1.15, 1.1, 1.5, 0.3


class Measured(NamedTuple):
    """Each pair is stock's and hlopass's."""

    seconds: tuple[float, ...]
    memory: tuple[int, ...]
    compile_seconds: tuple[float, ...]

    @property
    def gain(self) -> float:
        return self.seconds[0] / self.seconds[1]

    def harms(self) -> list[str]:
        costs = {
            "larger": self.memory[1] > MOST_MEMORY * self.memory[0],
            "slower to compile": self.compile_seconds[1] > self.compile_seconds[0] + MOST_COMPILE_SECONDS,
        }
        unpaid = [name for name, is_high in costs.items() if is_high and self.gain < CLEAR_GAIN]
        return ["slower"] * (1 / self.gain > MOST_TIME) + unpaid


def lowering_seconds(function: Any, arguments: Any) -> float:
    """What the passes add."""
    times = []
    for switch in (hlopass.disable, hlopass.enable) * 2:
        traced = jax.jit(lambda *args: function(*args)).trace(*arguments)
        with switch():
            start = time.perf_counter()
            traced.lower()
            times.append(time.perf_counter() - start)
    return min(times[1::2]) - min(times[::2])


def measure(name: str) -> Measured:
    settle_allocator()
    function, arguments = PROGRAMS[name]()
    compiled(function, arguments)
    executables, compile_seconds = zip(
        compiled(function, arguments), compiled(function, arguments, strict=True), strict=True
    )
    stock, ours = (
        np.concatenate([np.ravel(np.float32(leaf)) for leaf in jax.tree.leaves(run(*arguments))]) for run in executables
    )
    if not np.linalg.norm(ours - stock) <= 0.05 * np.linalg.norm(stock):
        print(f"{name}: the results differ by {np.linalg.norm(ours - stock) / np.linalg.norm(stock):.1e}")
    runs = {str(index): functools.partial(run, *arguments) for index, run in enumerate(executables)}
    memory = tuple(run.memory_analysis().temp_size_in_bytes for run in executables)
    return Measured(tuple(shortest_times(runs, 0.6, rounds=6).values()), memory, compile_seconds)
