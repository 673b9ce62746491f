"""Measure how the time and memory of a layer's training step grow at ten times the batch.

taskset -c 0 python -m benchmarks.cpu.scaling
"""

from __future__ import annotations

import dataclasses
import functools
import statistics
from collections.abc import Callable

import jax

from benchmarks.harness.timing import compiled, peak_bytes, settle_allocator, shortest_times
from benchmarks.programs.layer import LAYERS


def repeated(step: Callable[[], object]) -> None:
    """Run a step ten times."""
    for _ in range(10):
        jax.block_until_ready(step())


def main() -> None:
    """Print a row for each layer of the benchmark."""
    settle_allocator()
    print("| Layer | Step, ms | At 10 times the batch | Time grows | Peak memory grows | Temporaries / default limit |")
    print("|---" * 6 + "|")
    growths = []
    for name, small in LAYERS.items():
        steps = {}
        memory = {}
        for factor in (1, 10):
            layer = dataclasses.replace(small, batch=factor * small.batch)
            arguments = layer.arguments()
            executable, _ = compiled(layer.step, arguments, strict=True)
            steps[factor] = functools.partial(executable, *arguments)
            memory[factor] = peak_bytes(executable)
        # Ten small steps make one sample. The shortest of many short runs would dodge more noise than a long one can.
        times = shortest_times({1: functools.partial(repeated, steps[1]), 10: steps[10]}, 1.5, rounds=10)
        times[1] /= 10
        limit = max(8 * sum(argument.nbytes for argument in arguments), 64 << 20)
        share = executable.memory_analysis().temp_size_in_bytes / limit
        growths.append(times[10] / times[1])
        cells = f"{times[1] * 1e3:.1f} | {times[10] * 1e3:.0f} | {growths[-1]:.1f} | {memory[10] / memory[1]:.1f}"
        print(f"| `{name}` | {cells} | {share:.2f} |", flush=True)
    print(f"\nTime grows {statistics.geometric_mean(growths):.1f} times in the geometric mean.")


if __name__ == "__main__":
    main()
