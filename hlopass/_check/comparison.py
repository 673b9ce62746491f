"""Measuring the stock module and the rewritten one against a reference."""

from __future__ import annotations

import math
import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

from hlopass._check.census import Census
from hlopass._check.execute import Job, Loaded
from hlopass._check.probe import crashes
from hlopass._check.reference import cpu_seconds, may_abort, without_library
from hlopass._check.unshard import unsharded
from hlopass._diagnostics import briefly
from hlopass._table import Table
from hlopass.passes.conv.targets import target_for

_TIMING_SECONDS = 0.5
_MOST_TIMED_RUNS = 20
_QUIET_SECONDS = 10


@dataclass(frozen=True)
class Subject:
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
    compiled: Census | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None


@dataclass(frozen=True, repr=False)
class Comparison(Table):
    """True if the rewritten program ran and agrees with the reference."""

    stock: Outcome
    rewritten: Outcome
    reference: str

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
        return summary


def compare(subject: Subject) -> Comparison:
    platform = subject.platform
    stock, rewritten = Job.of(subject.stock, platform), Job.of(subject.rewritten, platform)
    module = unsharded(subject.stock) if stock.device_count > 1 else subject.stock
    whole, runner = Job.of(module, platform), _Runner(subject)
    suspects = [job for job in (stock, whole) if job != rewritten and may_abort(module, platform, job.device_count)]
    runner.problems |= crashes([stock, rewritten, whole], suspects)
    reference, expected = _reference(subject, runner, module)

    results = {job: runner.outputs(job) for job in (stock, rewritten)}
    seconds = runner.times([job for job in results if results[job] is not None]) if subject.is_timed else {}

    def outcome(job: Job) -> Outcome:
        if (actual := results[job]) is None:
            return Outcome(problem=runner.problems[job])
        error, problem = (
            (None, "ran, with nothing to compare") if expected is None else _judge(subject, actual, expected)
        )
        return Outcome(error, seconds.get(job), runner.loaded[job].memory, problem)

    return Comparison(outcome(stock), outcome(rewritten), reference)


def _reference(subject: Subject, runner: _Runner, whole: ir.Module) -> tuple[str, list[np.ndarray] | None]:
    """The first way of running stock that works: in words, and its outputs."""
    platform = subject.platform
    if platform == "cpu":
        _announce(whole)
    if (expected := runner.outputs(Job.of(whole, platform))) is not None:
        return f"stock on {platform}, unsharded", expected
    if platform == "cpu":
        return "none, as stock does not run even unsharded", None
    if (expected := runner.outputs(runner.tried(Job.of(without_library(whole, platform), platform)))) is not None:
        return f"stock on {platform}, unsharded, with loop nests where it has no library routine", expected
    try:
        _announce(whole := unsharded(subject.stock_for_cpu()))
    except (ValueError, NotImplementedError) as error:
        return f"none, as stock runs neither on {platform} nor on cpu: {briefly(error)}", None
    expected = runner.outputs(runner.tried(Job.of(whole, "cpu")))
    return "none, as stock does not run even unsharded" if expected is None else "stock on cpu, unsharded", expected


def _announce(module: ir.Module) -> None:
    if (seconds := cpu_seconds(module)) > _QUIET_SECONDS:
        print(f"hlopass: the reference runs on CPU, where one core needs about {seconds:.0f} s for it", file=sys.stderr)


class _Runner:
    """Runs each job that is safe to run, compiled once, and notes why the others fail."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.problems: dict[Job, str] = {}
        self.loaded: dict[Job, Loaded] = {}
        self._outputs: dict[Job, list[np.ndarray]] = {}
        results = ir.SymbolTable(subject.stock.operation)["main"].type.results
        self._shapes = [kind.shape if isinstance(kind, ir.RankedTensorType) else None for kind in results]

    def tried(self, job: Job) -> Job:
        if job not in self.problems:
            self.problems |= crashes([job])
        return job

    def outputs(self, job: Job) -> list[np.ndarray] | None:
        if job not in self.problems and job not in self._outputs:
            try:
                self.loaded[job] = Loaded(job.compile(self.subject.host_callbacks), self.subject.inputs)
                self._outputs[job] = self.loaded[job].outputs(self._shapes)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                self.problems[job] = f"cannot run: {briefly(error)}"
        return self._outputs.get(job)

    def times(self, jobs: Sequence[Job]) -> dict[Job, float]:
        """Median seconds. The jobs take turns, so that a busy machine slows them alike."""
        samples: dict[Job, list[float]] = {job: [] for job in jobs}
        for _ in range(_MOST_TIMED_RUNS):
            for job in jobs:
                samples[job].append(self.loaded[job].run()[1])
            if sum(map(sum, samples.values())) > _TIMING_SECONDS:
                break
        return {job: statistics.median(times) for job, times in samples.items()}


def _judge(subject: Subject, actual: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> tuple[float, str | None]:
    """The largest error of any output, and what is wrong if one is too large."""
    errors = [relative_error(*pair) for pair in zip(actual, expected, strict=True)]
    wrong = [index for index, error in enumerate(errors) if error > _tolerance(expected[index].dtype, subject.platform)]
    if not wrong:
        return max(errors, default=0.0), None
    worst = max(wrong, key=errors.__getitem__)
    others = f", and so do {len(wrong) - 1} more" if len(wrong) > 1 else ""
    return max(errors), f"WRONG: {subject.output_names[worst]} differs from the reference{others}"


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest expected magnitude. Infinite if they differ in where they are finite."""
    if np.array_equal(actual, expected):
        return 0.0
    wide = np.complex128 if jnp.iscomplexobj(expected) else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(actual), finite):
        return math.inf
    difference = np.max(np.abs(actual[finite] - expected[finite]), initial=0.0)
    scale = np.max(np.abs(expected[finite]), initial=0.0) or 1.0
    # Large integers that differ may round to one float.
    return max(float(difference / scale), math.ulp(0.0))


def _tolerance(dtype: np.dtype, platform: str) -> float:
    """Half of the digits may be lost to another order of summation. Integers are exact."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    precision = jnp.finfo(dtype)
    # By default, accelerators multiply float32 with no more bits than a narrow type has.
    if precision.bits == 32:
        precision = jnp.finfo(target_for(platform).default_precision)
    return math.sqrt(precision.eps)
