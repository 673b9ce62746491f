"""Checks and times the benchmark's layers on this machine's GPU, op by op. It needs only JAX, and ends in five minutes.

    python -m benchmarks.gpu

First every op runs as stock JAX and as hlopass's default, then in PyTorch if that is installed, and then in the other
forms that tuning would try, for as long as time remains. `benchmarks.fit_gpu` reads the file that it writes.
With no GPU it runs on CPU, with smaller layers.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import backend
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

from benchmarks import records
from benchmarks.draws import tasks_of
from benchmarks.layer import GPU_LAYERS, LAYERS, OPS, Layer
from benchmarks.records import Contest, Entry
from benchmarks.timing import shortest_times
from hlopass._check.reference import without_library
from hlopass._diagnostics import briefly, describe_crash
from hlopass.passes.conv.forms.form import Form
from hlopass.passes.conv.problem.task import Task
from hlopass.passes.conv.search.choice import by_model, forms_to_time
from hlopass.passes.conv.search.tuning.module import Executable, module_text, operand_shapes
from hlopass.passes.conv.targets import target_for
from hlopass.passes.conv.targets.target import Target

STOCK, DEFAULT, TUNED, PYTORCH = COLUMNS = "stock", "default", "tuned", "PyTorch"
_SECONDS_EACH = 0.05


def is_wrong(contest: Contest, entry: Entry) -> bool:
    """The operands are small whole numbers, so only a library's FFT, or a narrow result, rounds at all."""
    return entry.error is not None and not entry.error <= (2e-2 if contest.tasks[0].result_type.bits < 32 else 1e-3)


def _whole_numbers(shapes: list[Any], dtype: str) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.integers(-1, 2, shape, np.int8)).astype(dtype) for shape in shapes]


@jax.jit
def _error(y: jax.Array, expected: jax.Array) -> jax.Array:
    return jnp.abs(y.astype(np.float32) - expected).max() / jnp.maximum(jnp.abs(expected).max(), 1)


def _timed_forms(task: Task, target: Target, dtype: str, forms: list[tuple[str, Form | None]]) -> Iterator[Entry]:
    """The reference is the op itself: as a loop nest, where the library cannot take it."""
    device, operands = jax.devices()[0], _whole_numbers(operand_shapes(task), dtype)
    module = without_library(ir.Module.parse(module_text(task, target, None), make_ir_context()), target.platform)
    reference = Executable(str(module), device)
    expected = reference(*operands)
    for name, form in forms:
        is_reference = form is None and not target.must_change(task)
        executable = reference if is_reference else Executable(module_text(task, target, form), device)
        error = float(_error(executable(*operands), expected))
        yield Entry(name, (form,), executable.seconds(*operands, _SECONDS_EACH), error=error)


def _timed_in_pytorch(layer: Layer) -> list[float]:
    """Each op in the better of two memory layouts."""
    from benchmarks.pytorch import TorchLayer

    arguments = _whole_numbers([like.shape for like in layer.shapes()], layer.dtype)
    device = "cpu" if jax.default_backend() == "cpu" else "cuda"
    layouts = [
        shortest_times(TorchLayer(layer, arguments, device, last).ops(), _SECONDS_EACH) for last in (False, True)
    ]
    return [min(times[op] for times in layouts) for op in OPS]


def _measure(column: str, name: str, target: Target) -> Iterator[Contest]:
    layer = (LAYERS if jax.default_backend() == "cpu" else GPU_LAYERS).get(name)
    if layer is None:
        return
    rival = _timed_in_pytorch(layer) if column == PYTORCH else []
    for index, task in enumerate(tasks_of(layer, target.platform)):
        default = by_model(task, target).form
        if column == DEFAULT:
            runs = not target.must_change(task) or target.platform == "cpu"
            forms = [(STOCK, None)] * runs + [(DEFAULT, default)] * bool(default)
        else:
            forms = [(TUNED, form) for form in forms_to_time(task, target) if form != default]
        entries = [Entry(PYTORCH, (), rival[index])] if rival else _timed_forms(task, target, layer.dtype, forms)
        source = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"
        yield Contest(f"{name} {OPS[index]}", source, (task,), tuple(entries))


def _work(jobs: list[tuple[str, str]], started: Any, path: Path, platform: str | None) -> None:
    found = next(name for name, client in backend.backends().items() if client is jax.devices()[0].client)
    with path.open("a", encoding="utf-8") as file:
        for column, name in jobs[started.value :]:
            started.value += 1
            print(f"{started.value} of {len(jobs)}: {name}, {column}", file=sys.stderr)
            try:
                for contest in _measure(column, name, target_for(platform or found)):
                    records.write(file, contest)
            except (RuntimeError, ValueError, MemoryError) as error:
                print(f"  failed: {briefly(error)}", file=sys.stderr)


def _run(jobs: list[tuple[str, str]], path: Path, platform: str | None, seconds: float) -> None:
    """In a child process, which can be ended on time, and replaced if XLA aborts."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + seconds
    started = context.Value("i", 0)
    while (before := started.value) < len(jobs):
        child = context.Process(target=_work, args=(jobs, started, path, platform))
        child.start()
        child.join(deadline - time.monotonic())
        if child.exitcode is None:
            child.kill()
            print(
                f"Time is up, with {len(jobs) - max(started.value - 1, 0)} of {len(jobs)} jobs left.", file=sys.stderr
            )
            return
        if child.exitcode:
            print(f"  the process {describe_crash(child.exitcode)}", file=sys.stderr)
        if started.value == before:
            return


def _times(contest: Contest) -> dict[str, float]:
    """An op that the default leaves alone has stock's time, and tuning takes the best of all that it tries."""
    times = {entry.name: entry.seconds for entry in contest.entries}
    ours = [entry.seconds for entry in contest.entries if entry.forms]
    if STOCK in times:
        times.setdefault(DEFAULT, times[STOCK])
    return times | ({TUNED: min(ours)} if TUNED in times else {})


def _report(contests: list[Contest]) -> None:
    print(f"\n{contests[0].source}. Times are in ms.\n\n| Op | {' | '.join(COLUMNS)} | Values |\n|---{'|--:' * 4}|---|")
    for contest in contests:
        times, wrong = _times(contest), [str(entry.forms[0]) for entry in contest.entries if is_wrong(contest, entry)]
        cells = (f"{times[column] * 1e3:.3f}" if column in times else "-" for column in COLUMNS)
        print(f"| {contest.name} | {' | '.join(cells)} | {'WRONG: ' + ', '.join(wrong) if wrong else 'right'} |")
    print("\nTraining steps, each the sum of its three ops:\n")
    layers = itertools.groupby(contests, key=lambda contest: contest.name.split()[0])
    steps = {name: [_times(contest) for contest in own] for name, own in layers}
    for title, is_4d in (("4-D layers", True), ("Other layers", False)):
        for baseline in (STOCK, PYTORCH):
            gains = {
                name: sum(op[baseline] for op in ops) / sum(op[DEFAULT] for op in ops)
                for name, ops in steps.items()
                if (GPU_LAYERS[name].rank == 4) == is_4d and sum({baseline, DEFAULT} <= set(op) for op in ops) == 3
            }
            if gains:
                mean, worst = statistics.geometric_mean(gains.values()), min(gains, key=gains.__getitem__)
                print(f"- {title} ({len(gains)}): {mean:.2f} times as fast as {baseline}; {worst} {gains[worst]:.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the layers whose names hold one of these words")
    parser.add_argument("-o", dest="output", type=Path, default=Path("gpu-times.jsonl"), help="a new file")
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--platform", choices=["cpu", "cuda", "rocm"], help="whose forms to run, if not the device's")
    args = parser.parse_args()
    names = [name for name in GPU_LAYERS if not args.names or any(word in name for word in args.names)]
    if not names:
        parser.error(f"no layer has such a name: {', '.join(GPU_LAYERS)}")
    try:
        args.output.touch(exist_ok=False)
    except OSError as error:
        parser.error(f"cannot make {args.output}: {error.strerror}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
    columns = [DEFAULT, *[PYTORCH] * bool(importlib.util.find_spec("torch")), TUNED]
    # The last seconds are for starting and for the report.
    _run(list(itertools.product(columns, names)), args.output, args.platform, 60 * args.minutes - 5)
    if not (contests := records.merged(records.read([args.output]))):
        raise SystemExit("Nothing was measured.")
    _report(contests)
    print(f"\nThe times are in {args.output}.")
    raise SystemExit(any(is_wrong(contest, entry) for contest in contests for entry in contest.entries))


if __name__ == "__main__":
    main()
