"""Comparing the stock module and the rewritten one for a device that the machine lacks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from jax.extend.mlir import ir

from hlopass._check.child import ChildFailure
from hlopass._check.comparison import Comparison, Outcome
from hlopass._check.devices import OfflineDevice
from hlopass._check.execute import CompileJob
from hlopass._check.hlo_stats import CompiledStats
from hlopass._check.profile import Labelled
from hlopass._check.traffic import Traffic, listed


@dataclass(frozen=True, repr=False)
class CompiledComparison(Comparison):
    """True if the rewritten program compiles, and its values, if they were checked, are right."""

    device: str = ""

    _HEADER = ("", "stock", "hlopass")

    def _cells(self) -> list[Sequence[str]]:
        rows: dict[str, Callable[[CompiledStats], str]] = {
            "temporary memory": lambda census: f"{census.memory / 2**20:.2f} MiB",
            "kernels launched": lambda census: str(census.kernels),
            "routines": lambda census: listed(census.routines),
            "collectives in loops": lambda census: listed(census.collectives_in_loops),
            "other collectives": lambda census: listed(census.collectives),
        }
        sides = self.stock, self.rewritten
        return [
            ("compiles", *("yes" if side.compiled else "no" for side in sides)),
            *((name, *(cell(side.compiled) if side.compiled else "" for side in sides)) for name, cell in rows.items()),
            ("error on CPU", *("" if side.error is None else f"{side.error:.1e}" for side in sides)),
        ]

    def _summary(self) -> str:
        problems = [("stock", self.stock.problem), ("hlopass", self.rewritten.problem)]
        lines = [f"{name}: {problem}" for name, problem in problems if problem]
        return "\n".join(
            [
                *lines,
                *self._differences(),
                f"Compiled for {self.device}, and not run there. Reference: {self.reference}.",
                *self._tables(),
            ]
        )


def compare_compiled(
    device: OfflineDevice, stock: ir.Module, rewritten: ir.Module, values: Comparison
) -> CompiledComparison:
    """`values` is the comparison of the same two programs on CPU."""
    sides = Labelled(stock), Labelled(rewritten)
    jobs = [CompileJob.from_module(side.module, device.platform) for side in sides]
    results = device.compile(jobs)

    def outcome(job: CompileJob, labelled: Labelled, on_cpu: Outcome) -> Outcome:
        if isinstance(result := results[job], ChildFailure):
            return Outcome(
                on_cpu.error, problem=result.message if result.is_fatal else f"cannot compile: {result.message}"
            )
        problem = on_cpu.problem and f"on CPU, {on_cpu.problem}"
        traffic = Traffic.of(result.transfers, labelled)
        return replace(on_cpu, seconds=None, memory=result.memory, problem=problem, compiled=result, traffic=traffic)

    outcomes = map(outcome, jobs, sides, (values.stock, values.rewritten))
    return CompiledComparison(next(outcomes), next(outcomes), values.reference, device=device.name)


def unchecked(reason: str) -> Comparison:
    return Comparison(Outcome(), Outcome(), f"none, so the values are not checked: {reason}")
