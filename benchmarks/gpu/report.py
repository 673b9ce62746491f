"""The report of the accelerator benchmark, as tables in Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.fit.records import Entry
from benchmarks.gpu.jobs import DEFAULT, FAST_MATH, HLOPASS, PYTORCH, STOCK, TUNED, Job
from benchmarks.gpu.measures import LayerWork

# Every job, with its entry if the run came to it.
Results = Sequence[tuple[Job, Entry | None]]
Times = Mapping[str, Mapping[str, float | None]]


def report(results: Results) -> str:
    """Return the tables of training steps and of single ops, the jobs that went wrong, and how many were not run."""
    steps = _times([(job, entry) for job, entry in results if not job.forms])
    ops = _times([(job, entry) for job, entry in results if job.forms])
    lines = [f"{results[0][0].contest.source}. Times are in ms."]
    if steps:
        lines += _table("Training step", steps, [STOCK, HLOPASS, FAST_MATH, PYTORCH])
        lines += ["", *_means(results, steps)]
    if ops:
        lines += _table("Op", {name: _with_choices(times) for name, times in ops.items()}, [STOCK, DEFAULT, TUNED])
    if troubled := [(job, entry) for job, entry in results if entry and entry.problem]:
        lines += ["", "| Job | System | What went wrong |", "|---|---|---|"]
        lines += [
            f"| {job.contest.name} | {describe(job)} | {entry.problem.replace('|', '/')} |" for job, entry in troubled
        ]
    if left := [job for job, entry in results if entry is None]:
        first = f"{left[0].contest.name}, {describe(left[0])}"
        lines += ["", f"{len(left)} of {len(results)} jobs were not reached, from {first} on: --resume runs them."]
    return "\n".join(lines)


def describe(job: Job) -> str:
    """Return a job's system, with its form if it has one."""
    return job.system + "".join(f": {form}" for form in job.forms if form)


def _times(results: Results) -> Times:
    """Return each system's best time in each contest that was begun. None means that all its jobs went wrong."""
    found: dict[str, dict[str, float | None]] = {}
    for job, entry in results:
        if entry is not None:
            times = found.setdefault(job.contest.name, {})
            both = times.get(job.system), None if entry.problem else entry.seconds
            times[job.system] = min(filter(None, both), default=None)
    # An op that the default leaves alone has stock's time.
    rewritten = {job.contest.name for job, _ in results if job.system == DEFAULT}
    return {
        name: times | ({DEFAULT: times[STOCK]} if STOCK in times and name not in rewritten else {})
        for name, times in found.items()
    }


def _with_choices(times: Mapping[str, float | None]) -> Mapping[str, float | None]:
    """Give tuning the best time of all that it tries, which includes stock's op and the default form."""
    return {**times, TUNED: min(filter(None, times.values()))} if times.get(TUNED) else times


def _table(title: str, rows: Times, columns: list[str]) -> list[str]:
    """Return the lines of a table of milliseconds."""

    def cell(times: Mapping[str, float | None], column: str) -> str:
        return "-" if column not in times else f"{seconds * 1e3:.3f}" if (seconds := times[column]) else "failed"

    lines = ["", f"| {title} | {' | '.join(columns)} |", f"|---{'|--:' * len(columns)}|"]
    return lines + [
        f"| {name} | {' | '.join(cell(times, column) for column in columns)} |" for name, times in rows.items()
    ]


def _means(results: Results, steps: Times) -> Iterator[str]:
    """Yield hlopass's mean and worst speed over each baseline, for each kind of workload."""
    kinds: dict[str, list[str]] = {}
    for job, _ in results:
        if job.system == HLOPASS:
            work = job.measure.work
            kind = ("4-D " if work.rank > 3 else "Other ") + ("layers" if isinstance(work, LayerWork) else "networks")
            kinds.setdefault(kind, []).append(job.contest.name)
    for kind, names in kinds.items():
        for baseline in dict.fromkeys(job.system for job, _ in results if not job.forms and not job.is_hlopass):
            pairs = {name: [steps.get(name, {}).get(system) for system in (baseline, HLOPASS)] for name in names}
            if gains := {name: pair[0] / pair[1] for name, pair in pairs.items() if all(pair)}:
                mean = statistics.geometric_mean(gains.values())
                worst = min(gains, key=gains.__getitem__)
                yield (
                    f"- {kind}, {len(gains)} of {len(names)}: {mean:.2f} times as fast as {baseline}; "
                    f"the worst is {worst}, {gains[worst]:.2f}."
                )
