"""What hlopass does to programs with no convolution: taskset -c 0 python -m benchmarks.ordinary

A program whose module is unchanged is the same program, and is not timed. Each other one is compiled in a process of
its own, so that its time to compile includes loading LLVM.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

import hlopass
from benchmarks.ordinary import inference, learning, physics  # noqa: F401
from benchmarks.ordinary.catalogue import PROGRAMS
from benchmarks.timing import compiled, is_rewritten, settle_allocator, shortest_times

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the programs whose names hold one of these words")
    words, changed, unchanged = parser.parse_args().names or [""], {}, {}
    print(f"JAX {jax.__version__}. Each cell: stock JAX / hlopass.\n")
    print("| Program | Time, ms | Gain | Temporary MiB | Compile, s | Harm |\n|---|---|--:|---|---|---|")
    for name in (name for name in PROGRAMS if any(word in name for word in words)):
        if not is_rewritten(*(made := PROGRAMS[name]()), strict=True):
            unchanged[name] = lowering_seconds(*made)
            continue
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            changed[name] = found = pool.submit(measure, name).result()
        times, memory, compiling = (
            " / ".join(f"{figure * unit:.{digits}f}" for figure in pair)
            for pair, unit, digits in zip(found, (1e3, 2**-20, 1), (2, 1, 2), strict=True)
        )
        cells = name, times, f"{found.gain:.2f}", memory, compiling, ", ".join(found.harms())
        print(f"| {' | '.join(cells)} |", flush=True)
    print()
    if unchanged:
        print(f"- {len(unchanged)} are unchanged. The passes add at most {max(unchanged.values()):.3f} s to lowering.")
    if gains := [found.gain for found in changed.values()]:
        mean, harmed = statistics.geometric_mean(gains), sum(bool(found.harms()) for found in changed.values())
        print(f"- {len(gains)} are rewritten: {mean:.2f} times as fast, and {min(gains):.2f} at least.")
        print(f"- {harmed} are harmed.")


if __name__ == "__main__":
    main()
