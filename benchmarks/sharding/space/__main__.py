"""Measure programs whose grid is sharded, beside stock JAX and a hand-written `shard_map`.

    python -m benchmarks.sharding.space

They run on 8 CPU devices. Stock JAX and hlopass get plain `jnp`, and the `shard_map` gets hlopass's kernels too. A
second table has the programs that XLA already handles well, none of which may take a tenth longer with hlopass.
"""

from __future__ import annotations

import argparse
import functools
import math
import statistics
import time
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

import hlopass
from benchmarks.harness.timing import settle_allocator, shortest_times
from benchmarks.sharding.space.programs import PROGRAMS, USUAL_MESH, GridProgram, mesh_of
from benchmarks.sharding.space.routine import ROUTINES
from hlopass._check.child import ChildFailure
from hlopass._check.devices import device_named
from hlopass._check.execute import CompileJob
from hlopass._check.hlo_stats import transfers_of
from hlopass._check.traffic import sum_transfers

MESHES = USUAL_MESH, (8, 8), (16, 16)


def _lowered(program: GridProgram, platform: str) -> list[Any]:
    """Lower a program three ways: in stock JAX, with hlopass, and written by hand."""
    mesh = mesh_of()
    found = []
    for function, switch in ((program.plain(mesh), False), (program.plain(mesh), True), (program.by_hand(mesh), True)):
        with hlopass.enable(strict=True) if switch else hlopass.disable():
            found.append(function.trace(*program.shapes(mesh)).lower(lowering_platforms=(platform,)))
    return found


def _traffic(executable: Any) -> tuple[int, Any]:
    """Return the bytes that one device receives in a run, and the number of collectives of each kind."""
    return sum_transfers(transfers_of(executable.runtime_executable()))


def _row(name: str, columns: Iterable[tuple[Sequence[Any], str]]) -> None:
    """Print a row of a table. Each column is some figures and their format."""
    cells = (" / ".join("-" if x is None else format(x, style) for x in column) for column, style in columns)
    print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


def _summary(figures: dict[str, list[Sequence[Any]]]) -> None:
    """Print the geometric mean and the worst case of each kind of figure, over that of the hand-written form."""
    print()
    for title, rows in figures.items():
        ours, stock = ([row[side] / row[2] for row in rows if row[side]] for side in (1, 0))
        ratios = (f"{statistics.geometric_mean(each):.2f}, and {max(each):.2f} at worst" for each in (ours, stock))
        print("- {} over the hand form's: hlopass {}; stock {}.".format(title, *ratios))


def _timed(names: list[str]) -> None:
    """Check and time the named programs, and print their table."""
    print("Each cell: stock JAX / hlopass / by hand.\n")
    print("| Program | KiB received | Collectives | Time, ms | Temporary KiB |\n" + "|---" * 5 + "|")
    figures: dict[str, list[Any]] = {"Bytes": [], "Time": [], "Memory": []}
    for name in names:
        executables = [lowered.compile() for lowered in _lowered(PROGRAMS[name], "cpu")]
        runs = [functools.partial(executable, *PROGRAMS[name].arguments(mesh_of())) for executable in executables]
        for ours, by_hand in zip(*(jax.tree.leaves(run()) for run in runs[1:]), strict=True):
            np.testing.assert_allclose(ours, by_hand, atol=1e-4 * np.abs(by_hand).max())
        sizes, counts = zip(*map(_traffic, executables), strict=True)
        received = [size / 1024 for size in sizes]
        times = list(shortest_times(dict(enumerate(runs)), 0.7).values())
        memory = [executable.memory_analysis().temp_size_in_bytes / 1024 for executable in executables]
        launched = [count.total() for count in counts]
        milliseconds = [1e3 * taken for taken in times]
        _row(name, [(received, ",.0f"), (launched, "d"), (milliseconds, ".0f"), (memory, ",.0f")])
        for rows, row in zip(figures.values(), (received, times, memory), strict=True):
            rows.append(row)
    _summary(figures)


def _timed_routines(names: list[str]) -> None:
    """Check and time the named programs that XLA already handles well, and print their table."""
    print("\nEach cell: stock JAX / hlopass. A program that hlopass leaves as it is shows the noise.\n")
    print("| Program | Rewritten | KiB received | Temporary KiB | Time, ms | Over stock's |\n" + "|---" * 6 + "|")
    ratios = []
    for name in names:
        routine = ROUTINES[name]
        lowered = []
        for switch in (hlopass.disable, functools.partial(hlopass.enable, strict=True)):
            with switch():
                lowered.append(routine.jitted().lower(routine.field(mesh_of())))
        executables = [each.compile() for each in lowered]
        for stock, ours in zip(*(jax.tree.leaves(run(routine.field(mesh_of()))) for run in executables), strict=True):
            np.testing.assert_allclose(ours, stock, atol=1e-5 * np.abs(stock).max())
        fields = [routine.field(mesh_of())]

        def advance(executable: Any, fields: list[jax.Array] = fields) -> jax.Array:
            # Each run is given the field of the last, which it overwrites.
            fields[0] = jax.tree.leaves(executable(fields[0]))[0]
            return fields[0]

        runs = {str(side): functools.partial(advance, executable) for side, executable in enumerate(executables)}
        times = [1e3 * taken for taken in shortest_times(runs, 2, rounds=10).values()]
        ratios.append(times[1] / times[0])
        is_rewritten = "yes" if lowered[0].as_text() != lowered[1].as_text() else "no"
        received = [_traffic(executable)[0] / 1024 for executable in executables]
        memory = [executable.memory_analysis().temp_size_in_bytes / 1024 for executable in executables]
        _row(name, [([is_rewritten], "s"), (received, ",.0f"), (memory, ",.0f"), (times, ".2f"), (ratios[-1:], ".2f")])
    print(f"\n- Time over stock's: {statistics.geometric_mean(ratios):.2f}, and {max(ratios):.2f} at worst.")


def _compiled_for(names: list[str], device_name: str) -> None:
    """Compile the named programs for an accelerator, without running them, and print their bytes and memory."""
    device = device_named(device_name)
    figures = dict[str, list[Any]](Bytes=[], Memory=[])
    print("Each cell: stock JAX / hlopass / by hand.\n\n| Program | KiB received | Temporary KiB |\n|---|---|---|")
    for name in names:
        jobs = [
            CompileJob.from_module(each.compiler_ir(), device.platform)
            for each in _lowered(PROGRAMS[name], device.platform)
        ]
        results = device.compile(jobs)
        found = [None if isinstance(results[job], ChildFailure) else results[job] for job in jobs]
        figures["Bytes"].append([census and sum_transfers(census.transfers)[0] / 1024 for census in found])
        figures["Memory"].append([census and census.memory / 1024 for census in found])
        _row(name, [(rows[-1], ",.0f") for rows in figures.values()])
    _summary(figures)


def _scaled(names: list[str]) -> None:
    """Compile the named programs for larger and larger meshes, with the same shard, and print what grows."""
    print(f"Each cell: {' / '.join(str(math.prod(shape)) for shape in MESHES)} devices, with the same shard.\n")
    print("| Program | KiB received | Temporary KiB | The pass, s |\n|---|---|---|---|")
    for name in names:
        rows = []
        for shape in MESHES:
            program = PROGRAMS[name]
            seconds = []
            for passes in ("", "space-partition", "default"):
                with hlopass.enable(passes=passes, strict=True):
                    traced = program.plain(mesh_of(shape)).trace(*program.shapes(mesh_of(shape)))
                    start = time.process_time()
                    lowered = traced.lower()
                    seconds.append(time.process_time() - start)
            memory = (executable := lowered.compile()).memory_analysis().temp_size_in_bytes
            rows.append((_traffic(executable)[0] / 1024, memory / 1024, seconds[1] - seconds[0]))
        _row(name, zip(zip(*rows, strict=True), (",.0f", ",.0f", ".2f"), strict=True))


def main() -> None:
    """Print the tables that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the programs whose names hold one of these words")
    parser.add_argument("--compile-for", metavar="DEVICE", help="compile for such devices, and run nothing")
    parser.add_argument("--scale", action="store_true", help="compile for more and more devices, and run nothing")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", math.prod(MESHES[-1 if args.scale else 0]))
    settle_allocator()
    words = args.names or [""]
    names, routines = (
        [name for name in known if any(word in name for word in words)] for known in (PROGRAMS, ROUTINES)
    )
    if args.compile_for:
        _compiled_for(names, args.compile_for)
    elif args.scale:
        _scaled(names)
    else:
        if names:
            _timed(names)
        if routines:
            _timed_routines(routines)


if __name__ == "__main__":
    main()
