"""Ranking the forms of a task by their expected time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from hlopass.passes.lib.conv.forms.cutting import in_chunks
from hlopass.passes.lib.conv.forms.form import Form, needs_guard
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.target import Target

# How many forms are cut into chunks and priced again.
_FINALISTS = 6
# A guard's fallback seldom runs, so the time to compile it counts in full.
_FALLBACK_RUNS = 1
# Among fallbacks with less temporary memory than this, the cheapest is taken.
_LEAN_BYTES = 8 << 20
# These only bound the search, and are not measured: each variant that they admit is priced.
# A form is cut for a cache if it is this many times too large, and while a cut leaves at most this share of a step.
_OVERSIZE, _CACHE_SHRINK = 1.5, 0.7
# To meet the memory limit, almost any cut is worth making.
_LIMIT_SHRINK = 0.95


@dataclass(frozen=True)
class Plan:
    form: Form
    seconds: float
    compile_seconds: float
    crowding: float
    temporary_bytes: int

    def cost(self, runs: int) -> float:
        return self.seconds + self.crowding + self.compile_seconds / runs

    def guarded_by(self, fallback: Plan) -> Plan:
        return replace(
            self,
            form=replace(self.form, fallback=fallback.form),
            compile_seconds=self.compile_seconds + fallback.compile_seconds,
            temporary_bytes=max(self.temporary_bytes, fallback.temporary_bytes),
        )


@functools.lru_cache(maxsize=4096)
def plans(task: Task, target: Target, trusted: bool = True, words: str = "") -> tuple[Plan, ...]:
    """The best forms within the memory limit, best first. If none is within it, just the leanest.

    If `trusted`, they are only those that the target trusts, which may be none. Their names hold `words`.
    """

    def cost(plan: Plan) -> float:
        return plan.cost(task.runs)

    forms = [form for form in target.forms(task, only_likely=trusted) if target.admits(task, form)]
    rough = [price(task, target, form, with_memory=False) for form in forms]
    exact = [plan for plan in rough if not needs_guard(plan.form, task)]
    wanted = [plan for plan in rough if words in str(plan.form) and (not trusted or target.trusts(task, plan.form))]
    found = _finalists(task, target, wanted, _FINALISTS, cost)
    if any(needs_guard(plan.form, task) for plan in found):
        spare = [price(task, target, form, with_memory=False) for form in target.fallbacks(task)]
        # The fallback's buffers are allocated on every run, so it must be lean.
        lean = replace(task, memory_limit=task.memory_limit // target.fallback_share)
        fallbacks = _finalists(lean, target, exact + spare, 1, lambda plan: plan.cost(_FALLBACK_RUNS))
        fallback = min(fallbacks, key=lambda plan: max(plan.temporary_bytes, _LEAN_BYTES))
        found = [plan.guarded_by(fallback) if needs_guard(plan.form, task) else plan for plan in found]
        found += _finalists(task, target, [plan for plan in wanted if not needs_guard(plan.form, task)], 2, cost)
    return tuple(_ranked(task, found, cost))


def price(task: Task, target: Target, form: Form, with_memory: bool = True) -> Plan:
    kept = sum(stage.kept for stage in form.stages(task)) * task.sum_type.bytes
    return Plan(form, *target.price(task, form, with_memory), kept)


def _finalists(task: Task, target: Target, rough: list[Plan], least: int, cost: Callable[[Plan], float]) -> list[Plan]:
    found: list[Plan] = []
    for count, plan in enumerate(sorted(rough, key=cost), 1):
        found += _variants(task, target, plan.form)
        if count >= least and any(plan.temporary_bytes <= task.memory_limit for plan in found):
            break
    return _ranked(task, found, cost)


@functools.lru_cache(maxsize=64)
def _variants(task: Task, target: Target, form: Form) -> list[Plan]:
    """`form` whole, and in chunks of each useful size."""
    whole = price(task, target, form)
    sizes = target.step_bytes(task) if form.ending.is_cut_for_caches else ()
    steps = [most for most in sizes if whole.temporary_bytes > _OVERSIZE * most]
    found = [price(task, target, in_chunks(form, task, most, _CACHE_SHRINK)) for most in steps]
    found += _within_limit(task, target, form) if whole.temporary_bytes > task.memory_limit else ()
    return [whole, *(plan for plan in found if target.admits(task, plan.form))]


def _within_limit(task: Task, target: Target, form: Form) -> Iterator[Plan]:
    # The loops' own buffers count too, so a step may have to be much smaller than the limit.
    for share in (1, 2, 8):
        yield (lean := price(task, target, in_chunks(form, task, max(task.memory_limit // share, 1), _LIMIT_SHRINK)))
        if lean.temporary_bytes <= task.memory_limit:
            return


def _ranked(task: Task, found: list[Plan], cost: Callable[[Plan], float]) -> list[Plan]:
    fitting = [plan for plan in dict.fromkeys(found) if plan.temporary_bytes <= task.memory_limit]
    return sorted(fitting, key=cost) or sorted(found, key=lambda plan: plan.temporary_bytes)[:1]
