"""Measure the page faults and the resident memory of a process that trains a network.

    taskset -c 0 python -m benchmarks.cpu.memory

Each setting has a process of its own, as the allocator's state depends on what ran before.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

from benchmarks.cpu.networks import programs
from benchmarks.harness.timing import compiled, shortest_times
from benchmarks.programs.architectures import NETWORKS

SETTINGS: dict[str, dict[str, Any]] = {
    "stock JAX": {},
    "huge_pages=False": {"huge_pages": False},
    "default": {"strict": True},
}
STEPS = 4
REST_SECONDS = 0.5


def resident(field: str) -> float:
    """Return a field of this process's memory status, such as "VmRSS", in MiB."""
    lines = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines() if line[:2] == "Vm")
    return int(lines[field].split()[0]) / 1024


def measure(name: str, options: dict[str, Any]) -> tuple[float, ...]:
    """Return a step's milliseconds and page faults, and the peak and resting MiB beyond those before the first step."""
    step, _, arguments = programs(NETWORKS[name])
    run = functools.partial(compiled(step, arguments, **options)[0], *arguments)
    time.sleep(REST_SECONDS)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
    before = resident("VmRSS")
    seconds = shortest_times({name: run}, 1)[name]
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(STEPS):
        jax.block_until_ready(run())
    faults = (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults) / STEPS
    time.sleep(REST_SECONDS)
    return seconds * 1e3, faults, resident("VmHWM") - before, resident("VmRSS") - before


def main() -> None:
    """Print a row for each network that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the networks whose names hold one of these words")
    words = parser.parse_args().names or [""]
    print(f"Each cell: {' / '.join(SETTINGS)}.\n")
    print("| Network | Step, ms | Faults in a step | Peak MiB | Resting MiB |\n" + "|---" * 5 + "|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in (name for name in NETWORKS if any(word in name for word in words)):
            rows = [pool.submit(measure, name, options).result() for options in SETTINGS.values()]
            cells = (" / ".join(f"{figure:.0f}" for figure in column) for column in zip(*rows, strict=True))
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
