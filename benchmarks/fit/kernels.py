"""Fit the direct convolution's cost model to the measured times of schedules for randomly drawn layers.

    python -m benchmarks.fit.kernels measure times.jsonl --seed 1 --minutes 5    # on one core
    python -m benchmarks.fit.kernels fit [times.jsonl ...]    # writes passes/lib/cpu/kernels/direct/weights.json

With no file, `fit` uses those in `measurements/`. A line of a file holds several schedules for one convolution, each as
the fields of its kernel, its running time and its compile time, in seconds. Set HLOPASS_VECTOR_BITS to measure narrower
vectors.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.fit import records
from benchmarks.fit.cpu import draw_task
from benchmarks.fit.least_squares import Ranking, expected_seconds, fit, report, total, write_weights
from benchmarks.fit.records import Contest, Entry
from hlopass.passes.lib.conv.forms.candidates import FormPrefix
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder
from hlopass.passes.lib.cpu.kernels.direct import estimate, search
from hlopass.passes.lib.cpu.kernels.direct.kernel import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.direct.schedule import Schedule
from hlopass.passes.lib.cpu.machine import CompiledCode, Machine, host
from hlopass.passes.lib.cpu.runtime.stored_names import from_json, to_json

SCHEDULES_PER_PROBLEM = 6
F32_BYTES = 4
# Lower bounds in nanoseconds. No fit may make multiply-adds quicker than two per cycle at 4 GHz, or make loading a
# vector lane by lane cheap.
MIN_WEIGHTS = {"step: bound, wide": 0.125, "step: bound, narrow": 0.11, "step: loads lane by lane": 0.5}
# LLVM IR that runs all of a kernel's tasks in order, so that no time in Python is measured between them.
RUN_ALL_TASKS = """
define void @all(i64 %tasks, ptr %buffers) {
start:
  br label %next
next:
  %task = phi i64 [0, %start], [%after, %next]
  call void @task(i64 %task, ptr %buffers, ptr null)
  %after = add i64 %task, 1
  %more = icmp slt i64 %after, %tasks
  br i1 %more, label %next, label %done
done:
  ret void
}
"""


def time_kernel(kernel: DirectConvKernel, seconds: float = 0.02) -> tuple[float, float]:
    """Return the shortest time of a run on this thread, and the time to compile.

    The kernel runs between 2 and 20 times, until the runs have taken `seconds` together.
    """
    start = time.perf_counter()
    code = CodeBuilder()
    kernel.generate(code)
    compiled = CompiledCode(f"{code}{RUN_ALL_TASKS}", kernel.bits)
    compile_seconds = time.perf_counter() - start

    run = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(compiled.address("all"))
    # Each buffer has 64 bytes to spare, so that it can start at a cache line.
    buffers = [np.ones(count + 16, np.float32) for count in kernel.elements]
    pointers = (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data + -buffer.ctypes.data % 64 for buffer in buffers))
    times: list[float] = []
    while len(times) < 2 or (sum(times) < seconds and len(times) < 20):
        start = time.perf_counter()
        run(kernel.tasks, pointers)
        times.append(time.perf_counter() - start)
    compiled.close()
    return min(times), compile_seconds


def draw_schedules(rng: np.random.Generator, machine: Machine) -> list[Schedule]:
    """Draw one convolution, and return a few schedules for it, all estimated at under three times the best.

    The best schedule for each vector axis comes first, and random others fill the list.
    """
    start = FormPrefix.unreversed(draw_task(rng).problem).without_trivial_dimensions(lambda drop, _: drop.into == "g")
    problem = search.merge_dimensions(start.problem)
    seconds = {}
    for axis in search.vector_axes(problem):
        for layout in search.candidate_layouts(problem, axis, search.lanes_for(problem, axis, machine, F32_BYTES)):
            for schedule in search.candidate_schedules(layout, axis, machine, F32_BYTES):
                seconds[schedule] = estimate.seconds(schedule, machine, F32_BYTES)
    limit = 3 * min(seconds.values())
    ranked = sorted((schedule for schedule in seconds if seconds[schedule] < limit), key=seconds.__getitem__)
    # Going from the slowest to the fastest leaves the fastest of each axis in the dictionary.
    best_by_axis = {schedule.vector_axis: schedule for schedule in reversed(ranked)}
    distinct = dict.fromkeys([ranked[0], *reversed(best_by_axis.values()), *rng.permutation(ranked)])
    return list(distinct)[:SCHEDULES_PER_PROBLEM]


def measure(path: Path, seed: int, minutes: float) -> None:
    """Time drawn convolutions for so many minutes, and append a line for each to the file."""
    rng = np.random.default_rng(seed)
    machine = host()
    deadline = time.time() + 60 * minutes
    with path.open("a", encoding="utf-8") as file:
        while time.time() < deadline:
            kernels = [DirectConvKernel("f32", machine.bits, schedule) for schedule in draw_schedules(rng, machine)]
            rows = [(kernel, *(float(f"{seconds:.3g}") for seconds in time_kernel(kernel))) for kernel in kernels]
            print(json.dumps(rows, separators=(",", ":"), default=to_json), file=file, flush=True)


def read_contests(paths: list[Path]) -> Iterator[Contest]:
    """Yield each line of the files, or of the stored measurements, as a contest. An entry's only form is its kernel."""
    for path in paths or sorted(records.FOLDER.glob("kernels*.jsonl")):
        for index, line in enumerate(path.read_text("utf-8-sig").splitlines()):
            entries = []
            for fields, *times in json.loads(line):
                kernel = from_json(DirectConvKernel, fields)
                entries.append(Entry(f"{kernel.bits} bits, along {kernel.schedule.vector_axis[0]}", (kernel,), *times))
            yield Contest(str(index), path.name, (), tuple(entries))


def counts_of(entry: Entry) -> dict[str, float]:
    """Return the cost model's counts for the running time of an entry's kernel."""
    (kernel,) = entry.forms
    machine = Machine(kernel.bits, 32 if kernel.bits == 512 else 16)
    return total(estimate.run_counts(kernel.schedule, machine, F32_BYTES))


def refit(found: list[Contest]) -> None:
    """Fit the weights of running and compile times to all the contests, and write them to `weights.json`.

    First report how well a fit to every other contest predicts the rest, which it has not seen.
    """
    counts = {entry: counts_of(entry) for contest in found for entry in contest.entries}

    def fitted(entries: list[Entry]) -> dict[str, float]:
        return {"call": 0} | fit(
            [counts[entry] for entry in entries], [entry.seconds for entry in entries], MIN_WEIGHTS
        )

    half = fitted([entry for contest in found[::2] for entry in contest.entries])
    unseen = [entry for contest in found[1::2] for entry in contest.entries]
    report([(entry.name, expected_seconds(counts[entry], half) / entry.seconds) for entry in unseen])
    ranking = Ranking.of(found[1::2], lambda _, kernel: expected_seconds(counts[kernel], half))
    print(f"\nFitted to the other half: {ranking}.")
    compiling = [(total(estimate.compile_counts(entry.forms[0].schedule)), entry.compile_seconds) for entry in counts]
    write_weights(estimate.WEIGHTS, MIN_WEIGHTS | fitted(list(counts)) | fit(*zip(*compiling, strict=True)))


def main() -> None:
    """Run the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["measure", "fit"])
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=5)
    args = parser.parse_args()
    if args.action == "fit":
        refit(list(read_contests(args.files)))
    elif len(args.files) == 1:
        measure(args.files[0], args.seed, args.minutes)
    else:
        parser.error("measure adds to one file")


if __name__ == "__main__":
    main()
