"""Measuring one ordinary program in stock JAX and with hlopass, and judging whether it is harmed."""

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

# A program may take this many times stock's time.
MAX_TIME_RATIO = 1.1
# With less than a clear gain, its memory and its time to compile are limited too.
CLEAR_GAIN = 1.15
MAX_MEMORY_RATIO = 1.5
MAX_EXTRA_COMPILE_SECONDS = 0.3


class ProgramFigures(NamedTuple):
    """The figures of one program. Each field holds stock's figure and then hlopass's."""

    seconds: tuple[float, ...]
    memory: tuple[int, ...]
    compile_seconds: tuple[float, ...]

    @property
    def gain(self) -> float:
        """How many times as fast hlopass is."""
        return self.seconds[0] / self.seconds[1]

    def harms(self) -> list[str]:
        """List the ways in which hlopass makes the program worse."""
        costs = {
            "larger": self.memory[1] > MAX_MEMORY_RATIO * self.memory[0],
            "slower to compile": self.compile_seconds[1] > self.compile_seconds[0] + MAX_EXTRA_COMPILE_SECONDS,
        }
        unpaid = [name for name, is_high in costs.items() if is_high and self.gain < CLEAR_GAIN]
        return ["slower", *unpaid] if 1 / self.gain > MAX_TIME_RATIO else unpaid


def lowering_seconds(function: Any, arguments: Any) -> float:
    """Return the time that the passes add to a program's lowering."""
    times = []
    for switch in (hlopass.disable, hlopass.enable) * 2:
        traced = jax.jit(lambda *args: function(*args)).trace(*arguments)
        with switch():
            start = time.perf_counter()
            traced.lower()
            times.append(time.perf_counter() - start)
    return min(times[1::2]) - min(times[::2])


def measure(name: str) -> ProgramFigures:
    """Compile, compare and time the program of this name. It prints a line if the results differ."""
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
    return ProgramFigures(tuple(shortest_times(runs, 0.6, rounds=6).values()), memory, compile_seconds)
