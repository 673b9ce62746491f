"""Fit the cost model of the convolution kernels to their measured times on randomly drawn layers.

    python -m benchmarks.fit.kernels measure times.jsonl --seed 1 --minutes 5    # on one core
    python -m benchmarks.fit.kernels fit [times.jsonl ...]    # writes passes/lib/cpu/kernels/weights-*.json

With no file, `fit` uses those in `measurements/`. A line of a file holds several kernels for one convolution. Each is
its fields, its running time and its compile time in seconds, and its stored kind unless it is a direct convolution. Set
HLOPASS_VECTOR_BITS to measure narrower vectors.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import statistics
import time
import typing
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.fit import records
from benchmarks.fit.cpu import draw_task
from benchmarks.fit.least_squares import Ranking, expected_seconds, fit, report, total, write_weights
from benchmarks.fit.records import Contest, Entry
from benchmarks.programs.draws import draw_network_layer, tasks_of
from hlopass.dialect_utils.ir.dtypes import F32
from hlopass.passes.lib.conv.forms.candidates import FormPrefix
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder
from hlopass.passes.lib.cpu.kernels.convolutions import ConvKernel, run_counts
from hlopass.passes.lib.cpu.kernels.cost_weights import NARROW_WEIGHTS, WIDE_WEIGHTS
from hlopass.passes.lib.cpu.kernels.direct import estimate, search
from hlopass.passes.lib.cpu.kernels.direct.kernel import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.direct.schedule import Schedule
from hlopass.passes.lib.cpu.machine import CompiledCode, Machine, host
from hlopass.passes.lib.cpu.runtime.stored_names import STORED, from_json, to_json
from hlopass.passes.lib.targets.cpu.depthwise_lowering import DepthwiseConvolution
from hlopass.passes.lib.targets.cpu.gemm_lowering import ImplicitGemm

KINDS = {STORED[kind.__name__].name: kind for kind in typing.get_args(ConvKernel)}
# This share of the layers is like those of large networks, and the rest are of any kind.
NETWORK_SHARE = 0.7
# A kernel within this factor of its contest's fastest has this weight in the fit.
NEAR_FASTEST = 1.3
NEAR_WEIGHT = 3
SCHEDULES_PER_PROBLEM = 6
F32_BYTES = 4
# Lower bounds in nanoseconds. No fit may make multiply-adds quicker than two per cycle at 4 GHz, or make loading a
# vector lane by lane cheap, or loads that collide in the cache, which the planned kernels seldom have.
MIN_WEIGHTS = {
    "step: bound, wide": 0.125,
    "step: bound, narrow": 0.11,
    "step: loads lane by lane": 0.5,
    "depthwise: colliding loads": 0.5,
}
# LLVM IR that runs all of a kernel's tasks in order, so that no time in Python is measured between them.
RUN_ALL_TASKS = """
define void @all(i64 %tasks, ptr %buffers, ptr %parameters) {
start:
  br label %next
next:
  %task = phi i64 [0, %start], [%after, %next]
  call void @task(i64 %task, ptr %buffers, ptr %parameters)
  %after = add i64 %task, 1
  %more = icmp slt i64 %after, %tasks
  br i1 %more, label %next, label %done
done:
  ret void
}
"""


def time_kernel(kernel: ConvKernel, seconds: float = 0.02) -> tuple[float, float]:
    """Return the shortest time of a run on this thread, and the time to compile.

    The kernel runs between 2 and 20 times, until the runs have taken `seconds` together.
    """
    start = time.perf_counter()
    code = CodeBuilder()
    kernel.generate(code)
    compiled = CompiledCode(f"{code}{RUN_ALL_TASKS}", kernel.bits)
    parameters = code.arguments()
    subroutines = [CompiledCode(text, kernel.bits) for text in parameters.texts]
    compile_seconds = time.perf_counter() - start
    address = parameters.link([subroutine.address("task") for subroutine in subroutines])

    run = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(compiled.address("all"))
    # Each buffer has 64 bytes to spare, so that it can start at a cache line.
    buffers = [np.ones(count + 16, np.float32) for count in kernel.elements]
    pointers = (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data + -buffer.ctypes.data % 64 for buffer in buffers))
    tasks = kernel.tasks
    times: list[float] = []
    while len(times) < 2 or (sum(times) < seconds and len(times) < 20):
        start = time.perf_counter()
        run(tasks, pointers, address)
        times.append(time.perf_counter() - start)
    for function in (compiled, *subroutines):
        function.close()
    return min(times), compile_seconds


def draw_kernels(rng: np.random.Generator, machine: Machine) -> list[ConvKernel]:
    """Draw one convolution, and return a few direct convolutions for it, and any other kernel that can compute it."""
    task = tasks_of(draw_network_layer(rng))[rng.integers(3)] if rng.random() < NETWORK_SHARE else draw_task(rng)
    problem = FormPrefix.unreversed(task.problem).without_trivial_dimensions(lambda drop, _: drop.into == "g").problem
    schedules = draw_schedules(rng, search.merge_dimensions(problem), machine)
    others = ImplicitGemm(machine, narrow="").kernel(problem), DepthwiseConvolution(machine, F32).kernel(problem)
    return [*(DirectConvKernel("f32", machine.bits, schedule) for schedule in schedules), *filter(None, others)]


def draw_schedules(rng: np.random.Generator, problem: Problem, machine: Machine) -> list[Schedule]:
    """Return a few schedules for a convolution, all estimated at under three times the best.

    The best comes first, then two of those near it, then the best for each vector axis. Random others fill the list.
    """
    seconds = {}
    for axis in search.vector_axes(problem):
        for layout in search.candidate_layouts(problem, axis, search.lanes_for(problem, axis, machine, F32_BYTES)):
            for schedule in search.candidate_schedules(layout, axis, machine, F32_BYTES):
                seconds[schedule] = estimate.seconds(schedule, machine, F32_BYTES)
    limit = 3 * min(seconds.values())
    ranked = sorted((schedule for schedule in seconds if seconds[schedule] < limit), key=seconds.__getitem__)
    # Going from the slowest to the fastest leaves the fastest of each axis in the dictionary.
    best_by_axis = {schedule.vector_axis: schedule for schedule in reversed(ranked)}
    distinct = dict.fromkeys(
        [ranked[0], *rng.permutation(ranked[:16])[:2], *reversed(best_by_axis.values()), *rng.permutation(ranked)]
    )
    return list(distinct)[:SCHEDULES_PER_PROBLEM]


def measure(path: Path, seed: int, minutes: float) -> None:
    """Time drawn convolutions for so many minutes, and append a line for each to the file."""
    rng = np.random.default_rng(seed)
    machine = host()
    deadline = time.time() + 60 * minutes
    with path.open("a", encoding="utf-8") as file:
        while time.time() < deadline:
            rows = []
            for kernel in draw_kernels(rng, machine):
                kind = [] if isinstance(kernel, DirectConvKernel) else [STORED[type(kernel).__name__].name]
                rows.append((kernel, *(float(f"{seconds:.3g}") for seconds in time_kernel(kernel)), *kind))
            print(json.dumps(rows, separators=(",", ":"), default=to_json), file=file, flush=True)


def read_contests(paths: list[Path]) -> Iterator[Contest]:
    """Yield each line of the files, or of the stored measurements, as a contest. An entry's only form is its kernel."""
    for path in paths or sorted(records.FOLDER.glob("kernels*.jsonl")):
        for index, line in enumerate(path.read_text("utf-8-sig").splitlines()):
            entries = []
            for fields, seconds, compile_seconds, *kind in json.loads(line):
                kernel = from_json(KINDS[kind[0]] if kind else DirectConvKernel, fields)
                family = type(kernel).__name__ if kind else f"direct along {kernel.schedule.vector_axis[0]}"
                entries.append(Entry(f"{kernel.bits} bits, {family}", (kernel,), seconds, compile_seconds))
            yield Contest(str(index), path.name, (), tuple(entries))


def counts_of(entry: Entry) -> dict[str, float]:
    """Return the cost model's counts for the running time of an entry's kernel."""
    return total(run_counts(entry.forms[0]))


def fit_running_times(found: list[Contest]) -> dict[str, float]:
    """Return the weights of running times that fit some contests.

    First report how well a fit to every other contest predicts the rest, which it has not seen.
    """
    counts = {entry: counts_of(entry) for contest in found for entry in contest.entries}

    def fitted(contests: list[Contest]) -> dict[str, float]:
        entries = []
        for contest in contests:
            # What matters is to tell the fast kernels apart, so those count several times.
            limit = NEAR_FASTEST * min(entry.seconds for entry in contest.entries)
            entries += [entry for entry in contest.entries for _ in range(NEAR_WEIGHT if entry.seconds < limit else 1)]
        weights = fit([counts[entry] for entry in entries], [entry.seconds for entry in entries], MIN_WEIGHTS)
        return {"call": 0} | MIN_WEIGHTS | weights

    half = fitted(found[::2])
    unseen = found[1::2]
    ratios = [
        (entry.name, expected_seconds(counts[entry], half) / entry.seconds) for each in unseen for entry in each.entries
    ]
    report(ratios)
    for source in sorted({contest.source for contest in unseen}):
        of_source = [contest for contest in unseen if contest.source == source]
        print(f"\n{source}: {Ranking.of(of_source, lambda _, entry: expected_seconds(counts[entry], half))}.\n")
    return fitted(found)


def refit(found: list[Contest]) -> None:
    """Fit the weights for CPUs with 512-bit vectors and for the others, and write their two files.

    A kind of work that was never timed with 512 bits gets the other CPUs' weight, scaled as the fastest direct
    convolutions' times are.
    """
    wide_contests = [contest for contest in found if contest.entries[0].forms[0].bits == 512]
    narrow = fit_running_times([contest for contest in found if contest.entries[0].forms[0].bits < 512])
    wide = fit_running_times(wide_contests)
    fastest = [min(contest.entries, key=lambda entry: entry.seconds) for contest in wide_contests]
    as_narrow = {name.replace("narrow", "wide"): weight for name, weight in narrow.items() if "wide" not in name}
    scale = statistics.median(
        entry.seconds / expected_seconds(counts_of(entry), narrow | as_narrow) for entry in fastest
    )
    timed_kinds = {name.partition(":")[0] for entry in fastest for name in counts_of(entry)}
    untimed = {
        name: float(f"{scale * weight:.4g}")
        for name, weight in narrow.items()
        if name.partition(":")[0] not in timed_kinds
    }
    write_weights(WIDE_WEIGHTS, wide | untimed)

    direct = [entry for contest in found for entry in contest.entries if isinstance(entry.forms[0], DirectConvKernel)]
    compile_counts = [total(estimate.compile_counts(entry.forms[0].schedule)) for entry in direct]
    write_weights(NARROW_WEIGHTS, narrow | fit(compile_counts, [entry.compile_seconds for entry in direct]))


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
