"""Fits the estimate of a generated kernel's time to nests of layers drawn at random.

    python -m benchmarks.fit.kernels measure times.jsonl --seed 1 --minutes 5    # on one core
    python -m benchmarks.fit.kernels fit [times.jsonl ...]    # writes passes/lib/cpu/kernels/direct/weights.json

With no file, it fits to those in `measurements/`. A line holds the nests of one problem, each as the fields of its
kernel, its seconds and the seconds that it took to compile. Set HLOPASS_VECTOR_BITS to measure narrower vectors.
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
from hlopass.passes.lib.cpu.codegen.code import Code
from hlopass.passes.lib.cpu.kernels.direct import estimate, search
from hlopass.passes.lib.cpu.kernels.direct.emit import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.direct.schedule import Schedule
from hlopass.passes.lib.cpu.machine import Compiled, Machine, host
from hlopass.passes.lib.cpu.runtime.stored_names import from_json, to_json

NESTS_EACH = 6
# No fit may make a multiply-add quicker than two in a cycle at 4 GHz, or a load of single lanes cheap.
FLOORS = {"step: bound, wide": 0.125, "step: bound, narrow": 0.11, "step: loads lane by lane": 0.5}
ALL_TASKS = """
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


def timed(kernel: DirectConvKernel, seconds: float = 0.02) -> tuple[float, float]:
    """The shortest run, on this thread, and the time to compile."""
    start = time.perf_counter()
    kernel.generate(code := Code())
    compiled = Compiled(f"{code}{ALL_TASKS}", kernel.bits)
    compiling = time.perf_counter() - start
    run = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(compiled.address("all"))
    buffers = [np.ones(count + 16, np.float32) for count in kernel.elements]
    pointers = (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data + -buffer.ctypes.data % 64 for buffer in buffers))
    times: list[float] = []
    while len(times) < 2 or (sum(times) < seconds and len(times) < 20):
        start = time.perf_counter()
        run(kernel.tasks, pointers)
        times.append(time.perf_counter() - start)
    compiled.close()
    return min(times), compiling


def rivals(rng: np.random.Generator, machine: Machine) -> list[Schedule]:
    """For one op: the best nest of each kind of vector, and others that are not hopeless."""
    start = FormPrefix.unreversed(draw_task(rng).problem).without_trivial_dimensions(lambda drop, _: drop.into == "g")
    problem = search.merged(start.problem)
    found = [
        nest
        for vector in search.vector_axes(problem)
        for layout in search.layouts(problem, vector, search.lanes_for(problem, vector, machine, 4))
        for nest in search.nests(layout, vector, machine, 4)
    ]
    seconds = {nest: estimate.seconds(nest, machine, 4) for nest in found}
    ranked = sorted((nest for nest in seconds if seconds[nest] < 3 * min(seconds.values())), key=seconds.__getitem__)
    leaders = reversed({nest.vector: nest for nest in reversed(ranked)}.values())
    return list(dict.fromkeys([ranked[0], *leaders, *rng.permutation(ranked)]))[:NESTS_EACH]


def measure(path: Path, seed: int, minutes: float) -> None:
    rng, machine, deadline = np.random.default_rng(seed), host(), time.time() + 60 * minutes
    with path.open("a", encoding="utf-8") as file:
        while time.time() < deadline:
            kernels = [DirectConvKernel("f32", machine.bits, nest) for nest in rivals(rng, machine)]
            rows = [(kernel, *(float(f"{t:.3g}") for t in timed(kernel))) for kernel in kernels]
            print(json.dumps(rows, separators=(",", ":"), default=to_json), file=file, flush=True)


def contests(paths: list[Path]) -> Iterator[Contest]:
    """An entry's one form is a kernel."""
    for path in paths or sorted(records.FOLDER.glob("kernels*.jsonl")):
        for number, line in enumerate(path.read_text("utf-8-sig").splitlines()):
            rows = [(from_json(DirectConvKernel, fields), *times) for fields, *times in json.loads(line)]
            entries = (
                Entry(f"{kernel.bits} bits, along {kernel.schedule.vector[0]}", (kernel,), *times)
                for kernel, *times in rows
            )
            yield Contest(str(number), path.name, (), tuple(entries))


def counts_of(entry: Entry) -> dict[str, float]:
    (kernel,) = entry.forms
    return total(estimate.counts(kernel.schedule, Machine(kernel.bits, 32 if kernel.bits == 512 else 16), 4))


def refit(found: list[Contest]) -> None:
    counts = {entry: counts_of(entry) for contest in found for entry in contest.entries}

    def fitted(entries: list[Entry]) -> dict[str, float]:
        return {"call": 0} | fit([counts[entry] for entry in entries], [entry.seconds for entry in entries], FLOORS)

    half = fitted([entry for contest in found[::2] for entry in contest.entries])
    unseen = [entry for contest in found[1::2] for entry in contest.entries]
    report([(entry.name, expected_seconds(counts[entry], half) / entry.seconds) for entry in unseen])
    ranking = Ranking.of(found[1::2], lambda _, kernel: expected_seconds(counts[kernel], half))
    print(f"\nFitted to the other half: {ranking}.")
    compiling = [(total(estimate.compile_counts(entry.forms[0].schedule)), entry.compile_seconds) for entry in counts]
    write_weights(estimate.WEIGHTS, FLOORS | fitted(list(counts)) | fit(*zip(*compiling, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["measure", "fit"])
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=5)
    args = parser.parse_args()
    if args.action == "fit":
        refit(list(contests(args.files)))
    elif len(args.files) == 1:
        measure(args.files[0], args.seed, args.minutes)
    else:
        parser.error("measure adds to one file")


if __name__ == "__main__":
    main()
