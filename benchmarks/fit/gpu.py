"""Fit the GPU cost model to the times in the repository and in any files of `benchmarks.gpu`.

    python -m benchmarks.fit.gpu [FILE.jsonl ...]    # Writes passes/lib/targets/gpu/weights.json.

It also prints how well the model then ranks the forms of each op.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Iterable
from pathlib import Path

from benchmarks.fit import records
from benchmarks.fit.least_squares import Counts, Ranking, expected_seconds, fit, total, write_weights
from benchmarks.fit.records import Contest, Entry
from benchmarks.gpu.reference import is_wrong
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.targets.gpu import cost
from hlopass.passes.lib.targets.gpu.target import Cuda

# Nanoseconds that no fit may go under. They are also the cost of work that no measurement holds.
FLOORS = {
    # The measured 359 TFLOP/s of a large matrix product, and an H200's 4.8 TB/s.
    **dict.fromkeys(("dot", "convolution"), 2 / 359e3),
    **dict.fromkeys(("read elements", "moved elements"), 4 / 4.8e3),
    # The data sheet's 67 TFLOP/s without TF32. Integers of 32 bits have half of those units.
    "full precision products": 2 / 67e3,
    "integer products": 4 / 67e3,
    "kernels": 3e3,
    # The shortest time that was measured for any op, which is a launch and a wait for it.
    "host waits": 80e3,
}


def contests(more: Iterable[Path] = ()) -> list[Contest]:
    """Read the repository's times and those in `more`. Only entries that have forms and right values are kept."""
    found = records.merged(records.read([*sorted(records.FOLDER.glob("gpu*.jsonl")), *more]))
    if others := {contest.platform for contest in found} - {None, "cuda"}:
        raise SystemExit(f"error: the model is CUDA's, and some of these times are of forms for {others.pop()}")

    def counts(contest: Contest, entry: Entry) -> bool:
        return (
            bool(entry.forms)
            and not entry.problem
            and not is_wrong(entry.error or 0, contest.tasks[0].result_type.bits)
        )

    kept = (dataclasses.replace(c, entries=tuple(entry for entry in c.entries if counts(c, entry))) for c in found)
    return [contest for contest in kept if contest.entries]


@functools.cache
def counts_of(contest: Contest, entry: Entry) -> Counts:
    """Return the cost model's counts for all ops of an entry, and one for the overhead of the timed call."""
    cuda = Cuda()

    def arithmetic(task: Task, form: Form) -> Arithmetic:
        found = cuda.arithmetic(task, form)
        return found if contest.has_default_precision else dataclasses.replace(found, precision=task.precision)

    parts = (
        cost.form_counts(task, form, arithmetic(task, form), cuda.matrix_types)
        if form
        else cost.stock_counts(task, cuda.matrix_types)
        for task, form in zip(contest.tasks, entry.forms, strict=True)
    )
    return total([*itertools.chain(*parts), ("call", 1)])


def fitted(found: Iterable[Contest]) -> Counts:
    """Return the weights that fit these times, none of them under its floor."""
    rows = [(counts_of(contest, entry), entry.seconds) for contest in found for entry in contest.entries]
    least = {name: 0.0 for counts, _ in rows for name in counts} | FLOORS
    return {name: float(f"{floor:.4g}") for name, floor in least.items()} | fit(*zip(*rows, strict=True), FLOORS)


def held_out(found: list[Contest]) -> Ranking:
    """Rank the entries of each contest by weights that are fitted to all the other contests."""
    weights = {contest: fitted(other for other in found if other is not contest) for contest in found}
    return Ranking.of(found, lambda contest, entry: expected_seconds(counts_of(contest, entry), weights[contest]))


def main() -> None:
    """Fit the weights, print the measured and the predicted times, and write the weights."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="*")
    found = contests(parser.parse_args().files)
    weights = fitted(found)

    def expected(contest: Contest, entry: Entry) -> float:
        return expected_seconds(counts_of(contest, entry), weights)

    print("| Contest | Entry | Measured, ms | Model, ms |\n|---|---|--:|--:|")
    for contest in found:
        for entry in sorted(contest.entries, key=lambda entry: entry.seconds):
            print(
                f"| {contest.name} | {entry.name} | {entry.seconds * 1e3:.2f} | {expected(contest, entry) * 1e3:.2f} |"
            )
    print(
        f"\nFitted to all: {Ranking.of(found, expected)}.\nEach contest left out of the fit in turn: {held_out(found)}."
    )
    write_weights(cost.WEIGHTS, {name: weight for name, weight in weights.items() if name != "call"})


if __name__ == "__main__":
    main()
