"""The expected time of a form, and of the op as it is."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Sequence
from importlib import resources

from hlopass.dialect_utils._convolution_op import Layout
from hlopass.dialect_utils._numbers import NumberType
from hlopass.passes.forms import cost_cpu, cost_gpu
from hlopass.passes.forms.form import Stage
from hlopass.passes.forms.platforms import is_gpu
from hlopass.passes.forms.problem import Problem, Task
from hlopass.passes.forms.work import Conv, Work, rearrangement


def form_counts(task: Task, stages: Sequence[Stage], with_memory: bool = True) -> Iterable[tuple[str, float]]:
    return _counts(task, stages, task.sum_type, with_memory)


def stock_counts(task: Task) -> Iterable[tuple[str, float]]:
    problem = task.as_written or task.problem
    layout, library = problem.layout(), Layout.channels_last(problem.conv.rank)
    is_channels_last = (layout.input, layout.kernel, layout.result) == (library.input, library.kernel, library.result)
    # XLA:CPU moves an op into its library's layout only in the entry computation.
    work: list[Work] = [Conv(problem.conv, layout.batch_grouped, is_channels_last or not task.in_loop)]
    if not is_gpu(task.platform) and not task.in_loop:
        for own, wanted in zip(problem.orders, Problem.of(problem.conv, library).orders, strict=True):
            work += rearrangement(problem.sizes, own, wanted)
    number = task.sum_type
    if task.operand_type.kind == "integer":
        number = task.operand_type if (task.operand_type.name, task.result_type.name) == ("i8", "i32") else _ANY_INTEGER
    return _counts(task, [Stage(1, work)], number, with_memory=False)


def compile_seconds(task: Task, stages: Sequence[Stage]) -> float:
    """Known for CPU only."""
    return seconds(task, cost_cpu.compile_counts(stages)) if task.platform == "cpu" else 0.0


def seconds(task: Task, counts: Iterable[tuple[str, float]]) -> float:
    weights = _weights("gpu" if is_gpu(task.platform) else "cpu")
    return 1e-9 * sum(weights.get(name, 0.0) * count for name, count in counts)


_ANY_INTEGER = NumberType("integer", "integer", 32)


def _counts(task: Task, stages: Sequence[Stage], number: NumberType, with_memory: bool) -> Iterable[tuple[str, float]]:
    if is_gpu(task.platform):
        return cost_gpu.counts(stages, task.operand_type if task.operand_type.kind == "float" else number)
    return cost_cpu.counts(stages, number, with_memory)


@functools.cache
def _weights(model: str) -> dict[str, float]:
    """Nanoseconds for each count."""
    return json.loads(resources.files(__package__).joinpath(f"weights_{model}.json").read_text("utf-8"))
