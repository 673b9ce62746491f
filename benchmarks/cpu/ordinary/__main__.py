"""Check that hlopass does not harm ordinary programs, which it was not designed for.

    taskset -c 0 python -m benchmarks.cpu.ordinary

A program whose module is unchanged is the same program, and is not timed. Each other one is compiled in a process of
its own, so that its time to compile includes loading LLVM.
"""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import jax

from benchmarks.cpu.ordinary.catalogue import PROGRAMS
from benchmarks.cpu.ordinary.measures import lowering_seconds, measure
from benchmarks.harness.timing import is_rewritten


def main() -> None:
    """Print a row for each program that hlopass rewrites, and then a summary."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the programs whose names hold one of these words")
    words = parser.parse_args().names or [""]
    changed = {}
    unchanged = {}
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
        mean = statistics.geometric_mean(gains)
        harmed = sum(bool(found.harms()) for found in changed.values())
        print(f"- {len(gains)} are rewritten: {mean:.2f} times as fast, and {min(gains):.2f} at least.")
        print(f"- {harmed} are harmed.")


if __name__ == "__main__":
    main()
