"""Check and time hlopass on this machine's GPU or TPU, beside stock JAX and PyTorch.

    python -m benchmarks.gpu

Whole training steps come first: the example's 4-D network, the 4-D layers, the networks and the other layers. Single
ops and the forms that tuning would try follow, for as long as time remains. `benchmarks.fit.gpu` reads the file that it
writes. It needs no internet. With no accelerator it runs on CPU, at smaller sizes. The networks need Flax.

The exit status is 1 if a value of hlopass's is wrong, if one of its jobs fails, or if none of them was run.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import functools
import importlib.util
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import jax

from benchmarks.fit import records
from benchmarks.fit.records import Contest, Entry
from benchmarks.gpu.jobs import PYTORCH, BenchmarkHost, Job, jobs, workloads
from benchmarks.gpu.report import Results, describe, report
from benchmarks.harness.workers import JobFailed, OutOfTime, Worker
from hlopass.passes.lib.manager.options import PLATFORMS


def run(todo: Sequence[Job], file: TextIO, job_seconds: float | None, deadline: float | None) -> None:
    """Run the jobs in order, and write each one's entry to `file` as soon as it is known.

    A job that the deadline or Ctrl-C cuts short gets no entry, so `--resume` runs it again.
    """
    workers: dict[bool, Worker] = collections.defaultdict(Worker)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        for number, job in enumerate(todo, 1):
            limit = job_seconds and job_seconds * job.patience
            left = deadline and deadline - time.monotonic()
            is_last = left is not None and (limit is None or left < limit)
            if is_last and left <= 0:
                return
            print(
                f"{number} of {len(todo)}: {job.contest.name}, {describe(job)}", end=": ", file=sys.stderr, flush=True
            )
            # PyTorch brings its own cuDNN, so it has a process of its own.
            worker = workers[job.system == PYTORCH]
            stack.callback(worker.close)
            try:
                seconds, compile_seconds, (error, is_wrong) = worker.run(job.measure, left if is_last else limit)
                problem = "not checked, as its reference did not run" if error is None else None
                problem = f"WRONG: off by {error:.1e}" if is_wrong else problem
                entry = Entry(job.system, job.forms, seconds, compile_seconds, error, problem)
            except JobFailed as failure:
                if is_last and isinstance(failure, OutOfTime):
                    print("time is up", file=sys.stderr)
                    return
                entry = Entry(job.system, job.forms, None, problem=str(failure))
            print(entry.problem or f"{entry.seconds * 1e3:.3f} ms", file=sys.stderr)
            records.write(file, dataclasses.replace(job.contest, entries=(entry,)))


def results_of(todo: Sequence[Job], contests: Iterator[Contest]) -> Results:
    """Pair each job with its last entry among the recorded contests, or with None if it has none."""
    entries = {
        (contest.name, contest.source, contest.platform, entry.name, entry.forms): entry
        for contest in contests
        for entry in contest.entries
    }
    keys = ((job.contest.name, job.contest.source, job.contest.platform, job.system, job.forms) for job in todo)
    return list(zip(todo, map(entries.get, keys), strict=True))


def pending(results: Results) -> list[Job]:
    """Return the jobs that have no entry yet, and the jobs that compute their references."""
    unfinished = {job.contest.name for job, entry in results if entry is None}
    return [
        job
        for job, entry in results
        if entry is None or (job.contest.name in unfinished and getattr(job.measure, "is_reference", False))
    ]


def has_failed(results: Results) -> bool:
    """Tell whether a job of hlopass's failed or was wrong, or none ran.

    A baseline's failure does not count, and nor does a time whose values could not be checked because of one.
    """
    entries = [entry for job, entry in results if job.is_hlopass and entry]
    return not entries or any(entry.problem and (entry.seconds is None or entry.error is not None) for entry in entries)


def _machine(platform: str | None, seconds: float) -> BenchmarkHost:
    """Ask a worker process what device there is, so that this process never opens it."""
    with contextlib.closing(Worker()) as worker:
        try:
            return worker.run(functools.partial(BenchmarkHost.here, platform), seconds)
        except JobFailed as failure:
            raise SystemExit(f"error: JAX cannot open its device: {failure}") from None


def _positive(text: str) -> float:
    """Parse a time limit of the command line."""
    if not 0 < (number := float(text)) <= 1e4:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0 and up to 10000")
    return number


def main() -> None:
    """Run the jobs that the command line selects, print the report, and set the exit status."""
    start = time.monotonic()
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="run only the workloads whose names hold one of these words")
    parser.add_argument("-o", dest="output", type=Path, default=Path("gpu-times.jsonl"), help="a new file")
    parser.add_argument("--resume", action="store_true", help="add to the file the jobs that it lacks")
    parser.add_argument("--minutes", type=_positive, default=9, help="for the whole run (default: 9)")
    parser.add_argument("--job-seconds", type=_positive, default=150, help="for one job, five times that if it tunes")
    parser.add_argument("--platform", choices=PLATFORMS, help="whose forms to run, if not the device's")
    args = parser.parse_args()
    # Only the workers open the device. PyTorch shares a GPU with JAX, and a TPU serves one process.
    jax.config.update("jax_platforms", "cpu")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    for package, part in (("flax", "networks are"), ("torch", "PyTorch column is")):
        if not importlib.util.find_spec(package):
            print(f"The {part} left out, as {package} is not installed.", file=sys.stderr)

    machine = _machine(args.platform, args.job_seconds)
    with tempfile.TemporaryDirectory() as folder:
        known = workloads(machine.platform == "cpu", Path(folder))
        works = {name: work for name, work in known.items() if any(word in name for word in args.names or [""])}
        if not works:
            parser.error(f"no workload has such a name: {', '.join(known)}")
        try:
            file = args.output.open("a" if args.resume else "x", encoding="utf-8")
        except OSError as error:
            hint = "; --resume adds to it" if args.output.is_file() else ""
            parser.error(f"cannot make {args.output}: {error.strerror}{hint}")
        todo = jobs(machine, works)
        with file:
            run(
                pending(results_of(todo, records.read([args.output]))),
                file,
                args.job_seconds,
                start + 60 * args.minutes,
            )
    results = results_of(todo, records.read([args.output]))
    print(f"{report(results)}\n\nThe times are in {args.output}.")
    raise SystemExit(int(has_failed(results)))


if __name__ == "__main__":
    main()
