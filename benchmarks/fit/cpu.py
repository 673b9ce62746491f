"""Fit the CPU cost model to random layers, none of which is a layer of the benchmarks.

    python -m benchmarks.fit.cpu measure times.jsonl --seed 1 --minutes 10    # On one core, for each JAX version.
    python -m benchmarks.fit.cpu check [times.jsonl ...]  # Compares the present weights with those times.
    python -m benchmarks.fit.cpu fit [times.jsonl ...]    # Writes passes/lib/targets/cpu/weights.json.

With no file, `check` and `fit` read those in `measurements/`. The forms that are measured are drawn from those that the
present model ranks well, so a second round sharpens it.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import time
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from benchmarks.fit import records
from benchmarks.fit.least_squares import Counts, Ranking, fit, report, total, write_weights
from benchmarks.harness.timing import settle_allocator
from benchmarks.programs.draws import draw_layer, tasks_of
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.loop_tiling import tile_to_fit
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.search.planner import best_plans, plan_for
from hlopass.passes.lib.conv.search.tuning.module import Executable, module_text, operand_shapes
from hlopass.passes.lib.targets import target_for
from hlopass.passes.lib.targets.cpu import cost

CPU = target_for("cpu")
# The shares of plain layers, ensembles and per-example gradients among the draws.
MIX = 0.7, 0.15, 0.15
# A form that is expected to take longer is not timed.
LONGEST_SECONDS = 0.4
# For each element of the sum that a guard takes, which is measured apart: `jnp.sum` of 3.6 million floats.
SCAN_NANOSECONDS = 0.14
# Few draws are large enough to show this count: it is 4 bytes of fresh pages, which fault at 0.7 ns a byte.
FLOORS = {"ynn: fresh patches": 2.8}


def draw_task(rng: np.random.Generator) -> Task:
    """Draw one op of a layer's training step. Some are under `vmap`, as in an ensemble or in per-example gradients."""
    layer = draw_layer(rng)
    kind = rng.choice(["plain", "ensemble", "examples"], p=MIX)
    if kind == "plain" or layer.batch == 1:
        return tasks_of(layer)[rng.choice(3, p=(0.3, 0.3, 0.4))]
    if kind == "examples":
        return tasks_of(dataclasses.replace(layer, batch=1), mapped=(layer.batch, 0, layer.batch))[2]
    members = int(rng.integers(2, layer.batch + 1))
    return tasks_of(dataclasses.replace(layer, batch=layer.batch // members), mapped=(members,) * 3)[rng.integers(3)]


def forms_to_measure(rng: np.random.Generator, task: Task) -> list[Form | None]:
    """Pick what to time: the op as it is (None), the model's favourite, a close rival, and one other plausible form."""
    best = best_plans(task, CPU)
    others = [plan_for(task, CPU, tile_to_fit(form, task, 8 << 20, 0.7)) for form in CPU.forms(task)]
    others = [plan for plan in others if plan.seconds < 4 * best[0].seconds and plan.temporary_bytes < 3e8]
    # Each kind of base lowering gets its turn, though matrix products are by far the most.
    kind = rng.choice(sorted({type(plan.form.lowering).__name__ for plan in others}) or [""])
    others = [plan for plan in others if type(plan.form.lowering).__name__ == kind]
    drawn = [best[0], *(group[rng.integers(len(group))] for group in (best, others) if group)]
    forms = [dataclasses.replace(plan.form, fallback=None) for plan in drawn if plan.seconds < LONGEST_SECONDS]
    stock = [None] if CPU.stock_seconds(task) < LONGEST_SECONDS else []
    return [*stock, *dict.fromkeys(forms)]


def measure(path: Path, seed: int, minutes: float) -> None:
    """Time random ops and their forms for so many minutes, and append each op's times to a file."""
    rng = np.random.default_rng(seed)
    device = jax.devices("cpu")[0]
    deadline = time.time() + 60 * minutes
    settle_allocator()
    with path.open("a", encoding="utf-8") as file:
        for number in itertools.takewhile(lambda _: time.time() < deadline, itertools.count()):
            task = draw_task(rng)
            # With fast_math there is no guard to compile, and the FFT is among the forms.
            task = dataclasses.replace(task, in_loop=rng.random() < 0.1, fast_math=True, precision=None)
            x, kernel = (jax.device_put(rng.random(shape, np.float32)) for shape in operand_shapes(task))
            entries = []
            for form in forms_to_measure(rng, task):
                text = module_text(task, CPU, form)
                start = time.perf_counter()
                executable = Executable(text, device)
                compiling = time.perf_counter() - start
                name = type(form.lowering).__name__ if form else "stock"
                entries.append(records.Entry(name, (form,), executable.seconds(x, kernel, 0.04), compiling))
            records.write(file, records.Contest(f"{seed}.{number}", f"JAX {jax.__version__}", (task,), tuple(entries)))


def counts_of(task: Task, form: Form | None) -> Counts:
    """Return the cost model's counts for a form, or for the op as it is, and one for the overhead of the timed call."""
    return total([*(cost.counts(form.stages(task), task.sum_type) if form else cost.stock_counts(task)), ("call", 1)])


def contests(paths: Sequence[Path] = ()) -> list[records.Contest]:
    """Read the times in these files, or else those in the repository."""
    return list(records.read(paths or sorted(records.FOLDER.glob("cpu*.jsonl"))))


def expected(contest: records.Contest, entry: records.Entry) -> float:
    """Return the time that the present weights predict for an entry."""
    return cost.WEIGHTS.seconds(
        item for item in counts_of(contest.tasks[0], entry.forms[0]).items() if item[0] != "call"
    )


def check(found: list[records.Contest]) -> None:
    """Print how well the present weights predict and rank the times."""
    report([(entry.name, expected(contest, entry) / entry.seconds) for contest in found for entry in contest.entries])
    print(f"\n{Ranking.of(found, expected)}.")


def refit(found: list[records.Contest]) -> None:
    """Fit the weights of running and of compiling to the times, and write them."""
    rows = [(c.tasks[0], e.forms[0], e.seconds, e.compile_seconds) for c in found for e in c.entries]
    weights = fit([counts_of(task, form) for task, form, _, _ in rows], [row[2] for row in rows], FLOORS)
    weights["scan"] = SCAN_NANOSECONDS
    built = [(total(cost.compile_counts(form.stages(task))), seconds) for task, form, _, seconds in rows if form]
    weights |= fit(*zip(*built, strict=True))
    weights["compile scan"] = 2 * weights["compile copy"]
    del weights["call"]
    write_weights(cost.WEIGHTS, weights)


def main() -> None:
    """Run the action that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["measure", "check", "fit"])
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=10)
    args = parser.parse_args()
    if args.action == "measure":
        if len(args.files) != 1:
            parser.error("measure adds to one file")
        measure(args.files[0], args.seed, args.minutes)
    else:
        (check if args.action == "check" else refit)(contests(args.files))


if __name__ == "__main__":
    main()
