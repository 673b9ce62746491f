"""Ranking the forms of a task by their expected time."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hlopass.passes.forms.candidates import candidates, in_chunks
from hlopass.passes.forms.cost import form_counts, seconds
from hlopass.passes.forms.form import Form, needs_guard
from hlopass.passes.forms.problem import Task

# How many forms are cut into chunks and priced again.
_FINALISTS = 6
# On CPU, steps of about these sizes stay in a cache.
_CPU_STEP_BYTES = 2 << 20, 12 << 20


@dataclass(frozen=True)
class Plan:
    form: Form
    seconds: float
    temporary_bytes: int


@functools.lru_cache(maxsize=4096)
def plans(task: Task) -> tuple[Plan, ...]:
    """The best forms within the memory limit, fastest first. If none is within it, just the leanest."""
    forms = sorted(candidates(task), key=lambda form: seconds(task, form_counts(task, form.stages(task), False)))
    found = _best(task, forms)
    if not any(needs_guard(plan.form, task) for plan in found):
        return found
    exact = _best(task, [form for form in forms if not needs_guard(form, task)], finalists=2)
    fallback = exact[0]
    found = tuple(
        Plan(
            replace(plan.form, fallback=fallback.form),
            plan.seconds,
            max(plan.temporary_bytes, fallback.temporary_bytes),
        )
        if needs_guard(plan.form, task)
        else plan
        for plan in found
    )
    return _within_limit(task, list(dict.fromkeys(found + exact)))


def price(task: Task, form: Form) -> Plan:
    stages = form.stages(task)
    kept = sum(stage.kept for stage in stages) * task.sum_type.bytes
    return Plan(form, seconds(task, form_counts(task, stages)), kept)


def _best(task: Task, forms: list[Form], finalists: int = _FINALISTS) -> tuple[Plan, ...]:
    found: list[Plan] = []
    for count, form in enumerate(forms, 1):
        found += _variants(task, form)
        if count >= finalists and any(plan.temporary_bytes <= task.memory_limit for plan in found):
            break
    return _within_limit(task, list(dict.fromkeys(found)))


def _variants(task: Task, form: Form) -> Iterator[Plan]:
    """`form` whole, and in chunks of each useful size."""
    yield (whole := price(task, form))
    if task.platform == "cpu" and not task.sharded:
        for most in _CPU_STEP_BYTES:
            if whole.temporary_bytes > 2 * most:
                yield price(task, in_chunks(form, task, most, shrinks=0.7))
    if whole.temporary_bytes > task.memory_limit:
        for share in (1, 4):
            lean = price(task, in_chunks(form, task, max(task.memory_limit // share, 1), shrinks=0.95))
            yield lean
            if lean.temporary_bytes <= task.memory_limit:
                break


def _within_limit(task: Task, found: list[Plan]) -> tuple[Plan, ...]:
    fitting = [plan for plan in found if plan.temporary_bytes <= task.memory_limit]
    return tuple(sorted(fitting, key=lambda plan: plan.seconds)) or (min(found, key=lambda plan: plan.temporary_bytes),)
