"""Ranking the forms of a task by their expected time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from hlopass.passes.forms.candidates import candidates
from hlopass.passes.forms.cost import compile_seconds, form_counts, seconds
from hlopass.passes.forms.cutting import in_chunks
from hlopass.passes.forms.form import Form, needs_guard
from hlopass.passes.forms.platforms import LIBRARY_RANK
from hlopass.passes.forms.problem import Task
from hlopass.passes.forms.products import LibraryConvolution

# How many forms are cut into chunks and priced again.
_FINALISTS = 6
# On CPU, steps of about these sizes stay in a cache.
_CPU_STEP_BYTES = 2 << 20, 8 << 20
# The cost model knows ops that ran alone. In a program, all temporaries share one allocation, and past 32 MiB each
# run faults its pages in at a measured 0.7 ns a byte. A form is charged a share of that.
_CROWDING = 2e-10
# The time to compile is spread over this many runs, and that of a guard's fallback, which seldom runs, over one.
_RUNS, _FALLBACK_RUNS = 250, 1


@dataclass(frozen=True)
class Plan:
    form: Form
    seconds: float
    compile_seconds: float
    temporary_bytes: int
    crowding: float = 0.0
    """The seconds that its temporaries are expected to cost the program around it."""

    def cost(self, runs: int = _RUNS) -> float:
        return self.seconds + self.crowding + self.compile_seconds / runs

    def guarded_by(self, fallback: Plan) -> Plan:
        return replace(
            self,
            form=replace(self.form, fallback=fallback.form),
            compile_seconds=self.compile_seconds + fallback.compile_seconds,
            temporary_bytes=max(self.temporary_bytes, fallback.temporary_bytes),
        )


@functools.lru_cache(maxsize=4096)
def plans(task: Task) -> tuple[Plan, ...]:
    """The best forms within the memory limit, best first. If none is within it, just the leanest."""
    rough = [price(task, form, with_memory=False) for form in candidates(task)]
    guarded = {plan.form for plan in rough if needs_guard(plan.form, task)}
    exact = [plan for plan in rough if plan.form not in guarded]
    found = _finalists(task, rough, _FINALISTS, Plan.cost)
    if any(needs_guard(plan.form, task) for plan in found):
        # The fallback's buffers are allocated on every run, so it must be lean.
        fallbacks = _finalists(task, exact + _as_it_is(task), 1, lambda plan: plan.cost(_FALLBACK_RUNS))
        fallback = min(fallbacks, key=lambda plan: max(plan.temporary_bytes, _CPU_STEP_BYTES[-1]))
        found = [plan.guarded_by(fallback) if needs_guard(plan.form, task) else plan for plan in found]
        found += _finalists(task, exact, 2, Plan.cost)
    return tuple(_ranked(task, found, Plan.cost))


def price(task: Task, form: Form, with_memory: bool = True) -> Plan:
    """Without `with_memory`, as if the form's temporaries fitted into a cache, as they may once it is cut up."""
    stages = form.stages(task)
    kept = sum(stage.kept for stage in stages) * task.sum_type.bytes
    crowding = max(0, kept - _CPU_STEP_BYTES[-1]) * _CROWDING * (with_memory and task.platform == "cpu")
    expected = seconds(task, form_counts(task, stages, with_memory))
    return Plan(form, expected, compile_seconds(task, stages), kept, crowding)


def _as_it_is(task: Task) -> list[Plan]:
    """The op itself, in the library's layout: on CPU, the fallback that is quickest to compile."""
    conv = task.problem.conv
    if task.platform != "cpu" or conv.rank > LIBRARY_RANK or any(window.reversed for window in conv.windows):
        return []
    return [price(task, Form((), LibraryConvolution("k" * conv.rank, (0,) * conv.rank)), with_memory=False)]


def _finalists(task: Task, rough: list[Plan], least: int, cost: Callable[[Plan], float]) -> list[Plan]:
    found: list[Plan] = []
    for count, plan in enumerate(sorted(rough, key=cost), 1):
        found += _variants(task, plan.form)
        if count >= least and any(plan.temporary_bytes <= task.memory_limit for plan in found):
            break
    return _ranked(task, found, cost)


@functools.lru_cache(maxsize=64)
def _variants(task: Task, form: Form) -> list[Plan]:
    """`form` whole, and in chunks of each useful size."""
    whole = price(task, form)
    steps = _CPU_STEP_BYTES if task.platform == "cpu" and not task.sharded else ()
    found = [price(task, in_chunks(form, task, most, 0.7)) for most in steps if whole.temporary_bytes > 1.5 * most]
    return [whole, *found, *(_within_limit(task, form) if whole.temporary_bytes > task.memory_limit else ())]


def _within_limit(task: Task, form: Form) -> Iterator[Plan]:
    # The loops' own buffers count too, so a step may have to be much smaller than the limit.
    for share in (1, 2, 8):
        yield (lean := price(task, in_chunks(form, task, max(task.memory_limit // share, 1), 0.95)))
        if lean.temporary_bytes <= task.memory_limit:
            return


def _ranked(task: Task, found: list[Plan], cost: Callable[[Plan], float]) -> list[Plan]:
    fitting = [plan for plan in dict.fromkeys(found) if plan.temporary_bytes <= task.memory_limit]
    return sorted(fitting, key=cost) or [min(found, key=lambda plan: plan.temporary_bytes)]
