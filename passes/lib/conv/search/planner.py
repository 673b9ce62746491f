"""Ranking the forms of a task by their expected time. `choice.py` then decides whether to use the best.

A *task* is all that the planner knows of one convolution (`problem/task.py`), and a form's *temporaries* are the
intermediate tensors that it stores. The search has three steps:

1. Cost every candidate form roughly, as if its temporaries fitted into a cache.
2. For the best few, the *finalists*, add tile loops for the caches and for the memory limit, and cost each variant.
3. Give the forms that need a NaN guard a *fallback*: the form that runs instead if the input is not finite.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hlopass.passes.lib.conv.forms.form import Form, needs_guard
from hlopass.passes.lib.conv.forms.loop_tiling import tile_to_fit
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.search.tuning.stored_names import stored_name
from hlopass.passes.lib.conv.target import Target

# How many forms are tiled and costed again.
_FINALISTS = 6
# How many more are, among those that need no guard, if some finalist needs one.
_UNGUARDED_FINALISTS = 2
# A guard's fallback seldom runs, so it is ranked as if it ran once: the time to compile it counts in full.
_FALLBACK_RUNS = 1
# Among fallbacks with less temporary memory than this, the cheapest is taken. Otherwise the smallest is.
_SMALL_FALLBACK_BYTES = 8 << 20
# The next three only bound the search, and are not measured: each variant that they admit is costed.
# A form is tiled for a cache if its temporaries are this many times too large.
_MIN_CACHE_EXCESS = 1.5
# A loop is added for a cache only if it leaves at most this fraction of a trip's temporaries.
_CACHE_SHRINK = 0.7
# To meet the memory limit, almost any loop is worth adding.
_LIMIT_SHRINK = 0.95


@dataclass(frozen=True)
class FormPlan:
    """A form, with the fields of its `FormCost` and an estimate of its temporary memory."""

    form: Form
    seconds: float
    compile_seconds: float
    memory_pressure_seconds: float
    temporary_bytes: int

    def cost(self, runs: int) -> float:
        """Return the seconds by which plans are ranked: those of one run, with its share of the compile time."""
        return self.seconds + self.memory_pressure_seconds + self.compile_seconds / runs

    def guarded_by(self, fallback: FormPlan) -> FormPlan:
        """Return the plan with a NaN guard. Both forms are compiled, but only one runs, so they share their memory."""
        return replace(
            self,
            form=replace(self.form, fallback=fallback.form),
            compile_seconds=self.compile_seconds + fallback.compile_seconds,
            temporary_bytes=max(self.temporary_bytes, fallback.temporary_bytes),
        )


@functools.lru_cache(maxsize=4096)
def best_plans(task: Task, target: Target, *, trusted: bool = True, words: str = "") -> tuple[FormPlan, ...]:
    """Return the best plans within the memory limit, best first. If none is within it, return just the smallest.

    With `trusted`, only forms that the target trusts without tuning count, and there may be none. With `words`, only
    forms count whose description or stored name contains that text.
    """

    def is_wanted(form: Form) -> bool:
        is_named = words in str(form) or words in stored_name(form)
        return is_named and (not trusted or target.trusts(task, form))

    forms = [form for form in target.forms(task, only_likely=trusted) if target.admits(task, form)]
    rough = [plan_for(task, target, form, with_memory=False) for form in forms]
    wanted = [plan for plan in rough if is_wanted(plan.form)]
    found = _finalists(task, target, wanted, _FINALISTS, task.runs)
    if any(needs_guard(plan.form, task) for plan in found):
        fallback = _best_fallback(task, target, rough)
        found = [plan.guarded_by(fallback) if needs_guard(plan.form, task) else plan for plan in found]
        # A fallback adds compile time and memory, so a form that needs none may now be the best.
        unguarded = [plan for plan in wanted if not needs_guard(plan.form, task)]
        found += _finalists(task, target, unguarded, _UNGUARDED_FINALISTS, task.runs)
    return tuple(_ranked(task, found, task.runs))


def plan_for(task: Task, target: Target, form: Form, *, with_memory: bool = True) -> FormPlan:
    """Cost one form. Its memory is estimated as if all its temporaries were live at once.

    Without `with_memory`, the cost is the rough one of step 1, as if the temporaries fitted into a cache.
    """
    temporary_bytes = sum(stage.temporary_elements for stage in form.stages(task)) * task.sum_type.bytes
    return FormPlan(form, *target.form_cost(task, form, with_memory), temporary_bytes)


def _best_fallback(task: Task, target: Target, rough: list[FormPlan]) -> FormPlan:
    """Return the plan for a NaN guard to fall back on: one of `rough` or of the target's, which adds no zeros."""
    options = [plan for plan in rough if not needs_guard(plan.form, task)]
    options += [plan_for(task, target, form, with_memory=False) for form in target.fallbacks(task)]
    # The fallback's buffers are allocated on every run, so they must be small.
    tighter = replace(task, memory_limit=task.memory_limit // target.fallback_memory_divisor)
    finalists = _finalists(tighter, target, options, min_count=1, runs=_FALLBACK_RUNS)
    # All small plans tie here, and `min` then takes the first of them, which is the cheapest.
    return min(finalists, key=lambda plan: max(plan.temporary_bytes, _SMALL_FALLBACK_BYTES))


def _finalists(task: Task, target: Target, rough: list[FormPlan], min_count: int, runs: int) -> list[FormPlan]:
    """Return the ranked variants of the best `min_count` forms, and of more until one fits the memory limit."""
    found: list[FormPlan] = []
    for count, plan in enumerate(sorted(rough, key=lambda plan: plan.cost(runs)), 1):
        found += _variants(task, target, plan.form)
        if count >= min_count and any(plan.temporary_bytes <= task.memory_limit for plan in found):
            break
    return _ranked(task, found, runs)


@functools.lru_cache(maxsize=64)
def _variants(task: Task, target: Target, form: Form) -> list[FormPlan]:
    """Return the plans of `form` as it is, tiled for each cache that it overflows, and tiled for the memory limit."""
    untiled = plan_for(task, target, form)
    cache_sizes = target.cache_tile_bytes(task) if form.lowering.is_tiled_for_caches else ()
    tiled = [
        plan_for(task, target, tile_to_fit(form, task, size, _CACHE_SHRINK))
        for size in cache_sizes
        if untiled.temporary_bytes > _MIN_CACHE_EXCESS * size
    ]
    if untiled.temporary_bytes > task.memory_limit:
        tiled += _tiled_for_limit(task, target, form)
    return [untiled, *(plan for plan in tiled if target.admits(task, plan.form))]


def _tiled_for_limit(task: Task, target: Target, form: Form) -> Iterator[FormPlan]:
    """Yield plans of `form` with ever smaller tiles, until one is within the memory limit or three have been tried."""
    # The loops' own buffers count too, so a tile may have to be much smaller than the limit.
    for divisor in (1, 2, 8):
        plan = plan_for(task, target, tile_to_fit(form, task, max(task.memory_limit // divisor, 1), _LIMIT_SHRINK))
        yield plan
        if plan.temporary_bytes <= task.memory_limit:
            return


def _ranked(task: Task, found: list[FormPlan], runs: int) -> list[FormPlan]:
    """Return the distinct plans within the memory limit, cheapest first, or else the one with the least memory."""
    fitting = [plan for plan in dict.fromkeys(found) if plan.temporary_bytes <= task.memory_limit]
    if fitting:
        return sorted(fitting, key=lambda plan: plan.cost(runs))
    return sorted(found, key=lambda plan: plan.temporary_bytes)[:1]
