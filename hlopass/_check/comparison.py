"""Measuring the stock module and the rewritten one against a reference."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

from hlopass._check.accuracy import Difference, Precise, absolute_error, judge
from hlopass._check.execute import CompileJob, LoadedProgram
from hlopass._check.hlo_stats import CompiledStats
from hlopass._check.profile import HotSpots, Labelled, hot_spots
from hlopass._check.reference import cpu_seconds, may_abort, without_library
from hlopass._check.traffic import Traffic, TrafficTable
from hlopass._check.trial_compile import find_crashes
from hlopass._check.unshard import unsharded
from hlopass._check.widen import widened
from hlopass._diagnostics import summarize_error
from hlopass._report import Table

_TIMING_SECONDS = 0.5
_MOST_TIMED_RUNS = 20
_QUIET_SECONDS = 10
# One run's rounding noise may happen to be small, and among many scalar outputs even a few runs' may. So before an
# output is called wrong, stock runs again, up to this often or for this long. The first few runs have no time limit.
_LEAST_NUDGED_RUNS, _MOST_NUDGED_RUNS, _NUDGING_SECONDS = 3, 31, 30


@dataclass(frozen=True)
class ComparisonInput:
    stock: ir.Module
    rewritten: ir.Module
    stock_for_cpu: Callable[[], ir.Module]
    platform: str
    inputs: Sequence[np.ndarray]
    output_names: Sequence[str]
    host_callbacks: Sequence[Any] = ()
    is_timed: bool = True


@dataclass(frozen=True)
class Outcome:
    """One side of a comparison. A figure is None where it could not be measured, and `problem` says why."""

    error: float | None = None
    seconds: float | None = None
    memory: int | None = None
    problem: str | None = None
    compiled: CompiledStats | None = None
    differences: tuple[Difference, ...] = ()
    traffic: Traffic | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None


@dataclass(frozen=True, repr=False)
class Comparison(Table):
    """True if the rewritten program ran and agrees with the reference."""

    stock: Outcome
    rewritten: Outcome
    reference: str
    hot_spots: HotSpots | None = None

    _HEADER: ClassVar[Sequence[str]] = ("", "error", "time", "temporary memory", "verdict")

    @property
    def ok(self) -> bool:
        return self.rewritten.ok

    def __bool__(self) -> bool:
        return self.ok

    def _cells(self) -> list[Sequence[str]]:
        return [
            (
                name,
                "" if outcome.error is None else f"{outcome.error:.1e}",
                "" if outcome.seconds is None else f"{outcome.seconds * 1e3:.3f} ms",
                "" if outcome.memory is None else f"{outcome.memory / 2**20:.2f} MiB",
                outcome.problem or "ok",
            )
            for name, outcome in [("stock", self.stock), ("hlopass", self.rewritten)]
        ]

    def _summary(self) -> str:
        summary = f"Reference: {self.reference}."
        if self.stock.seconds and self.rewritten.seconds:
            summary += f" hlopass runs at {self.stock.seconds / self.rewritten.seconds:.2f}x the speed of stock."
        return "\n".join([summary, *self._differences(), *self._tables()])

    def _tables(self) -> list[str]:
        tables = TrafficTable((self.stock.traffic, self.rewritten.traffic)), self.hot_spots
        return [f"\n{table}" for table in tables if table]

    def _differences(self) -> list[str]:
        sides = ("stock", self.stock), ("hlopass", self.rewritten)
        return [f"{name}: {difference}" for name, outcome in sides for difference in outcome.differences]


def compare(subject: ComparisonInput) -> Comparison:
    platform, runner = subject.platform, _Runner(subject)
    sides = [Labelled(module) for module in (subject.stock, subject.rewritten)]
    stock, rewritten = (CompileJob.from_module(side.module, platform) for side in sides)
    module = unsharded(subject.stock) if stock.device_count > 1 else sides[0].module
    whole = CompileJob.from_module(module, platform)
    suspects = [job for job in (stock, whole) if job != rewritten and may_abort(module, platform, job.device_count)]
    with _progress("trying whether XLA aborts"):
        runner.problems |= find_crashes([stock, rewritten, whole], suspects)
    with _progress("running the reference"):
        reference = _reference(subject, runner, module)
    with _progress("compiling and running both programs"):
        results = {job: runner.outputs(job) for job in (stock, rewritten)}
    is_timed = subject.is_timed and any(result is not None for result in results.values())
    with _progress("timing"):
        seconds = runner.times([job for job in results if results[job] is not None]) if is_timed else {}
        labelled = dict(zip((stock, rewritten), sides, strict=True))
        spent = {job: labelled[job].time_spent(runner.loaded[job]) for job in seconds}
    precise = functools.cache(lambda: _precise(subject, runner, reference))

    def outcome(job: CompileJob) -> Outcome:
        if (actual := results[job]) is None:
            return Outcome(problem=runner.problems[job])
        measured = Outcome(None, seconds.get(job), runner.loaded[job].memory, "ran, with nothing to compare")
        measured = replace(measured, traffic=Traffic.of(runner.loaded[job].transfers(), labelled[job]))
        if reference.outputs is None:
            return measured
        error, differences = judge(subject.output_names, actual, reference.outputs, platform, precise)
        wrong = [difference.name for difference in differences if difference.is_wrong]
        others = f", and so do {len(wrong) - 1} more" if len(wrong) > 1 else ""
        problem = f"WRONG: {wrong[0]} differs from the reference{others}" if wrong else None
        return replace(measured, error=error, problem=problem, differences=tuple(differences))

    spots = hot_spots(spent.get(stock, {}), spent.get(rewritten, {}))
    return Comparison(outcome(stock), outcome(rewritten), reference.words, spots)


@contextlib.contextmanager
def _progress(what: str) -> Iterator[None]:
    timer = threading.Timer(_QUIET_SECONDS, lambda: print(f"hlopass: {what} ...", file=sys.stderr))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class _Reference(NamedTuple):
    words: str
    outputs: list[np.ndarray] | None = None
    module: ir.Module | None = None
    platform: str = "cpu"


def _reference(subject: ComparisonInput, runner: _Runner, whole: ir.Module) -> _Reference:
    """The first way of running stock that works."""

    def run(words: str, module: ir.Module, platform: str) -> _Reference | None:
        if platform == "cpu":
            _announce(module)
        job = CompileJob.from_module(module, platform)
        outputs = runner.outputs(job if module is whole else runner.tried(job))
        return None if outputs is None else _Reference(f"stock on {platform}, {words}", outputs, module, platform)

    platform, nothing = subject.platform, _Reference("none, as stock does not run even unsharded")
    if (found := run("unsharded", whole, platform)) or platform == "cpu":
        return found or nothing
    if found := run(
        "unsharded, with loop nests where it has no library routine", without_library(whole, platform), platform
    ):
        return found
    try:
        on_cpu = unsharded(subject.stock_for_cpu())
    except (ValueError, NotImplementedError) as error:
        return _Reference(f"none, as stock runs neither on {platform} nor on cpu: {summarize_error(error)}")
    return run("unsharded", on_cpu, "cpu") or nothing


def _precise(subject: ComparisonInput, runner: _Runner, reference: _Reference) -> Precise | None:
    """None if the program does not run in float64."""
    if reference.module is None or reference.outputs is None:
        return None
    rng, floats = np.random.default_rng(0), [jnp.issubdtype(array.dtype, jnp.inexact) for array in subject.inputs]

    def changed(change: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
        return [
            np.asarray(change(array)) if is_float else array
            for array, is_float in zip(subject.inputs, floats, strict=True)
        ]

    def nudged(array: np.ndarray) -> np.ndarray:
        return (array * (1 + float(jnp.finfo(array.dtype).eps) * rng.integers(-1, 2, array.shape))).astype(array.dtype)

    with _progress("running the reference in float64"):
        wide = _Runner(
            replace(subject, inputs=changed(lambda array: array.astype(complex if array.dtype.kind == "c" else float)))
        )
        exact = wide.outputs(wide.tried(CompileJob.from_module(widened(reference.module), reference.platform)))
    if not exact:
        return None
    stock = runner.loaded[CompileJob.from_module(reference.module, reference.platform)]
    errors = list(map(absolute_error, reference.outputs, exact))
    times: list[float] = []

    def noise(index: int, enough: float) -> float:
        # No noise explains an error that is not finite.
        while len(times) < _LEAST_NUDGED_RUNS or (
            errors[index] < enough < math.inf and len(times) < _MOST_NUDGED_RUNS and sum(times) < _NUDGING_SECONDS
        ):
            start = time.perf_counter()
            outputs = stock.on(changed(nudged)).outputs(runner.shapes)
            errors[:] = map(max, errors, map(absolute_error, outputs, exact))
            times.append(time.perf_counter() - start)
        return errors[index]

    return Precise(exact, noise)


def _announce(module: ir.Module) -> None:
    if (seconds := cpu_seconds(module)) > _QUIET_SECONDS:
        print(f"hlopass: the reference runs on CPU, where one core needs about {seconds:.0f} s for it", file=sys.stderr)


class _Runner:
    """Runs each job that is safe to run, compiled once, and notes why the others fail."""

    def __init__(self, subject: ComparisonInput) -> None:
        self.subject = subject
        self.problems: dict[CompileJob, str] = {}
        self.loaded: dict[CompileJob, LoadedProgram] = {}
        self._outputs: dict[CompileJob, list[np.ndarray]] = {}
        results = ir.SymbolTable(subject.stock.operation)["main"].type.results
        self.shapes = [kind.shape if isinstance(kind, ir.RankedTensorType) else None for kind in results]

    def tried(self, job: CompileJob) -> CompileJob:
        if job not in self.problems:
            self.problems |= find_crashes([job])
        return job

    def outputs(self, job: CompileJob) -> list[np.ndarray] | None:
        if job not in self.problems and job not in self._outputs:
            try:
                self.loaded[job] = LoadedProgram(job.compile(self.subject.host_callbacks), self.subject.inputs)
                self._outputs[job] = self.loaded[job].outputs(self.shapes)
            except (jax.errors.JaxRuntimeError, ValueError, ir.MLIRError) as error:
                self.problems[job] = f"cannot run: {summarize_error(error)}"
        return self._outputs.get(job)

    def times(self, jobs: Sequence[CompileJob]) -> dict[CompileJob, float]:
        """Median seconds. The jobs take turns, so that a busy machine slows them alike."""
        samples: dict[CompileJob, list[float]] = {job: [] for job in jobs}
        for _ in range(_MOST_TIMED_RUNS):
            for job in jobs:
                samples[job].append(self.loaded[job].run()[1])
            if sum(map(sum, samples.values())) > _TIMING_SECONDS:
                break
        return {job: statistics.median(times) for job, times in samples.items()}
