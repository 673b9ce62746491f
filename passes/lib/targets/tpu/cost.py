"""A rough price on a TPU, from the data sheet of a v5e. It only picks and orders the forms that are timed."""

from __future__ import annotations

import math
from collections.abc import Iterable

from hlopass.dialect_utils.tensor.sizes import round_up
from hlopass.passes.lib.conv.forms.form import Stage
from hlopass.passes.lib.conv.problem.task import Precision, Task
from hlopass.passes.lib.conv.problem.work import Conv, Sweep, Work
from hlopass.passes.lib.conv.weights import UnpricedWorkError

# The side of the matrix unit. Fewer features take as long as this many.
LANES = 128
_PRODUCTS_A_SECOND, _ELEMENTS_A_SECOND = 197e12 / 2, 819e9 / 4
# A product of float32 takes this many passes of bfloat16, by its precision.
_PASSES = {"DEFAULT": 1, "HIGH": 3, "HIGHEST": 6}
_MOVING = "copy", "transpose", "shuffle", "piece", "fill", "scan"


def seconds(stages: Iterable[Stage], task: Task, precision: Precision) -> float:
    """Returns the time of `stages`, whose products have this precision."""
    passes = max(_PASSES[level] for level in precision) if precision and task.operand_type.name == "f32" else 1
    is_gradient = task.problem.is_kernel_gradient
    return sum(stage.times * _seconds(item, is_gradient, passes) for stage in stages for item in stage.work)


def _seconds(item: Work, is_kernel_gradient: bool, passes: int) -> float:
    if isinstance(item, Sweep) and item.kind in _MOVING:
        return 2 * item.elements / _ELEMENTS_A_SECOND
    if not isinstance(item, Conv):
        raise UnpricedWorkError(f"a TPU has no price for {item}")
    conv = item.conv
    inputs, examples = (conv.batch, conv.inputs) if is_kernel_gradient else (conv.inputs, conv.batch)
    meetings = examples * conv.groups * math.prod(w.output * w.taps / w.input_dilation for w in conv.windows)
    elements = sum(map(math.prod, (conv.input_shape, conv.kernel_shape, conv.result_shape)))
    products = meetings * round_up(inputs, LANES) * round_up(conv.outputs, LANES)
    return passes * products / _PRODUCTS_A_SECOND + elements / _ELEMENTS_A_SECOND
