"""Measuring the stock module and the rewritten one against a reference."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

from hlopass._check.execute import Job, Loaded
from hlopass._check.probe import crashes
from hlopass._check.unshard import unsharded
from hlopass._table import Table
from hlopass.passes.conv.targets import target_for

_TIMING_SECONDS = 0.5
_MOST_TIMED_RUNS = 20


@dataclass(frozen=True)
class Subject:
    stock: ir.Module
    rewritten: ir.Module
    stock_for_cpu: Callable[[], ir.Module]
    platform: str
    inputs: Sequence[np.ndarray]
    output_names: Sequence[str]
    host_callbacks: Sequence[Any] = ()


@dataclass(frozen=True)
class Outcome:
    """One side of a comparison. A figure is None where it could not be measured, and `problem` says why."""

    error: float | None = None
    seconds: float | None = None
    memory: int | None = None
    problem: str | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None


@dataclass(frozen=True, repr=False)
class Comparison(Table):
    """True if the rewritten program ran and agrees with the reference."""

    stock: Outcome
    rewritten: Outcome
    reference: str

    _HEADER = ("", "error", "time", "temporary memory", "verdict")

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
    stock, rewritten = Job.of(subject.stock, subject.platform), Job.of(subject.rewritten, subject.platform)
    whole = Job.of(unsharded(subject.stock), subject.platform) if stock.device_count > 1 else stock
    runner = _Runner(subject, [stock, rewritten, whole])

    reference, expected = f"stock on {subject.platform}, unsharded", runner.outputs(whole)
    if expected is None and subject.platform != "cpu":
        whole = Job.of(unsharded(subject.stock_for_cpu()), "cpu")
        runner.problems |= crashes([whole])
        reference, expected = "stock on cpu, unsharded", runner.outputs(whole)
    if expected is None:
        reference = "none, as stock does not run even unsharded"

    results = {job: runner.outputs(job) for job in (stock, rewritten)}
    seconds = runner.times([job for job in results if results[job] is not None])

    def outcome(job: Job) -> Outcome:
        if (actual := results[job]) is None:
            return Outcome(problem=runner.problems[job])
        error, problem = (
            (None, "ran, with nothing to compare") if expected is None else _judge(subject, actual, expected)
        )
        return Outcome(error, seconds[job], runner.loaded[job].memory, problem)

    return Comparison(outcome(stock), outcome(rewritten), reference)


class _Runner:
    """Runs each job that is safe to run, compiled once, and notes why the others fail."""

    def __init__(self, subject: Subject, jobs: Sequence[Job]) -> None:
        self.subject = subject
        self.problems = crashes(jobs)
        self.loaded: dict[Job, Loaded] = {}
        self._outputs: dict[Job, list[np.ndarray]] = {}
        results = ir.SymbolTable(subject.stock.operation)["main"].type.results
        self._shapes = [kind.shape if isinstance(kind, ir.RankedTensorType) else None for kind in results]

    def outputs(self, job: Job) -> list[np.ndarray] | None:
        if job not in self.problems and job not in self._outputs:
            try:
                self.loaded[job] = Loaded(job.compile(self.subject.host_callbacks), self.subject.inputs)
                self._outputs[job] = self.loaded[job].outputs(self._shapes)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                first_line = str(error).partition("\n")[0]
                self.problems[job] = f"cannot run: {first_line[:300]}"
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
