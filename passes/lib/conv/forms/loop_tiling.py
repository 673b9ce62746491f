"""Adding tile loops to a form, until it is within a limit.

The planner does so for the memory limit and for a CPU's caches, and the GPU target for the limit on a tensor's size.
`transforms/tile_loop.py` has the loop itself. This module chooses its axes and its tile sizes.
`problem/task.py` explains the names of the axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.transforms.tile_loop import TileLoop, best_tile_size
from hlopass.passes.lib.conv.problem.task import Problem, Task
from hlopass.passes.lib.conv.problem.work import ConvWork, DotWork, Work

# A tensor that a library cannot index must shrink, so almost any loop is worth adding.
_INDEXING_SHRINK = 0.95


def tile_to_fit(form: Form, task: Task, max_bytes: int, shrink: float) -> Form:
    """Add loops until the base lowering's temporaries take at most `max_bytes` in one trip, or no loop helps.

    A loop that does not meet the limit is added only if it leaves at most the fraction `shrink` of those bytes.
    """

    def temporary_bytes(form: Form) -> int:
        lowering_stage = form.stages(task)[-1]
        return lowering_stage.temporary_elements * task.sum_type.bytes

    return _tile(form, task, temporary_bytes, max_bytes, shrink)


def tile_for_indexing(form: Form, task: Task, max_elements: int) -> Form:
    """Add loops if the form would hand a library a tensor of more elements than the library can index."""

    def largest(form: Form) -> int:
        lowering_stage = form.stages(task)[-1]
        return max(map(_largest_index, lowering_stage.work), default=0)

    return _tile(form, task, largest, max_elements, _INDEXING_SHRINK)


def _largest_index(item: Work) -> int:
    """Return the largest count that a library must hold in 32 bits: a tensor for cuDNN, and a dimension for cuBLAS."""
    if isinstance(item, ConvWork):
        return max(map(math.prod, (item.conv.input_shape, item.conv.kernel_shape, item.conv.result_shape)))
    return max(item.batch, item.rows, item.depth, item.columns) if isinstance(item, DotWork) else 0


def _tile(form: Form, task: Task, measure: Callable[[Form], int], limit: int, shrink: float) -> Form:
    """Add loops greedily, one axis after another, until `measure(form)` is within the limit or no axis is left.

    A loop is kept if it meets the limit, or leaves at most the fraction `shrink` of the measure.
    """
    problem = form.last_problem(task.problem)
    needed = measure(form)
    for axis in _axes_to_tile(form, problem, task):
        if needed <= limit:
            break
        # Guess that the measure is proportional to the axis: at four times the limit, take a quarter of it.
        size = best_tile_size(problem, axis, problem.sizes[axis] * limit // needed)
        if not size:
            continue
        loop = TileLoop(axis, size)
        tiled = form.then(loop)
        still_needed = measure(tiled)
        if still_needed <= max(shrink * needed, limit):
            form = tiled
            problem = loop.inner(problem)
            needed = still_needed
    return form


def _axes_to_tile(form: Form, problem: Problem, task: Task) -> list[str]:
    """Return the axes that may be tiled, in the order to try them: first those that make the tensors large."""
    outputs = [f"o{d}" for d in range(problem.conv.rank)]
    taps = [f"w{d}" for d in range(problem.conv.rank)]
    axes = ["c", *taps, "n", *outputs] if problem.conv.is_kernel_gradient else ["n", *outputs, "c", *taps]
    groups_outermost = form.lowering.groups_outermost or problem.input_order[0] == "g"
    axes = ["g", *axes, "f"] if groups_outermost else [*axes, "g", "f"]
    if form.lowering.needs_whole_kernel:
        # That leaves the batch, the groups and the output positions.
        axes = [axis for axis in axes if axis[0] in "ngo"]
    # A loop over taps or outputs also slices the input along that dimension: `w1` and `o1` slice `i1`. For other
    # axes the second name is a bare "i", which matches nothing. No sharded axis may be sliced.
    return [axis for axis in axes if not {axis, f"i{axis[1:]}"} & task.sharded]
