"""Choosing the loops that bring a form within a limit."""

from __future__ import annotations

import math
from collections.abc import Callable

from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.transforms.chunks import Chunks, chunk_size
from hlopass.passes.lib.conv.problem.task import Problem, Task
from hlopass.passes.lib.conv.problem.work import Conv, Dot, Work


def in_chunks(form: Form, task: Task, most_bytes: int, shrinks: float) -> Form:
    """`form`, in loops, until a step's temporaries take `most_bytes`, or no cut `shrinks` them to that share."""
    return _cut(form, task, lambda form: form.stages(task)[-1].kept * task.sum_type.bytes, most_bytes, shrinks)


def indexable(form: Form, task: Task, most_elements: int) -> Form:
    """`form`, in chunks if it would hand a library a tensor of more elements than that can index."""

    def largest(form: Form) -> int:
        return max(map(_largest_index, form.stages(task)[-1].work), default=0)

    return _cut(form, task, largest, most_elements, 0.95)


def _largest_index(item: Work) -> int:
    """cuDNN counts the elements of a tensor in 32 bits, and cuBLAS only each dimension."""
    if isinstance(item, Conv):
        return max(map(math.prod, (item.conv.input_shape, item.conv.kernel_shape, item.conv.result_shape)))
    return max(item[:4]) if isinstance(item, Dot) else 0


def _cut(form: Form, task: Task, measure: Callable[[Form], int], most: int, shrinks: float) -> Form:
    problem = form.last_problem(task.problem)
    needed = measure(form)
    for axis in _axes_to_cut(form, problem, task):
        if needed <= most:
            break
        if size := chunk_size(problem, axis, problem.sizes[axis] * most // needed):
            cut = form.then(chunks := Chunks(axis, size))
            if (after := measure(cut)) <= max(shrinks * needed, most):
                form, problem, needed = cut, chunks.inner(problem), after
    return form


def _axes_to_cut(form: Form, problem: Problem, task: Task) -> list[str]:
    """Outermost first, and first those that make the tensors large."""
    outputs, taps = ([f"{letter}{d}" for d in range(problem.conv.rank)] for letter in "ow")
    axes = ["c", *taps, "n", *outputs] if problem.conv.is_kernel_gradient else ["n", *outputs, "c", *taps]
    groups_outermost = form.ending.groups_outermost or problem.input_order[0] == "g"
    axes = ["g", *axes, "f"] if groups_outermost else [*axes, "g", "f"]
    if form.ending.needs_whole_kernel:
        axes = [axis for axis in axes if axis[0] in "ngo"]
    return [axis for axis in axes if not {axis, f"i{axis[1:]}"} & task.sharded]
