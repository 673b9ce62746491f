"""A rough cost model of a TPU, from the data sheet of a v5e. It only selects and orders the forms that are timed."""

from __future__ import annotations

import math
from collections.abc import Iterable

from hlopass.dialect_utils.tensor.sizes import round_up
from hlopass.passes.lib.conv.forms.form import Stage
from hlopass.passes.lib.conv.problem.task import Precision, Task
from hlopass.passes.lib.conv.problem.work import ConvWork, MemoryPass, Work
from hlopass.passes.lib.conv.weights import UnknownWorkError

# The side of the matrix unit. Fewer features take as long as this many.
MATRIX_UNIT_SIZE = 128
# The data sheet's 197 TFLOP/s in bfloat16, as multiply-adds.
_PRODUCTS_PER_SECOND = 197e12 / 2
# Its memory bandwidth of 819 GB/s, in elements of 4 bytes.
_ELEMENTS_PER_SECOND = 819e9 / 4
# For each precision, how many passes of bfloat16 a product of float32 takes.
_PASSES = {"DEFAULT": 1, "HIGH": 3, "HIGHEST": 6}
# The kinds of memory pass that a TPU's forms may have.
_MOVING = "copy", "transpose", "shuffle", "piece", "fill", "scan"


def seconds(stages: Iterable[Stage], task: Task, precision: Precision) -> float:
    """Return the time of `stages`, whose products have this precision."""
    passes = max(_PASSES[level] for level in precision) if precision and task.operand_type.name == "f32" else 1
    is_gradient = task.problem.is_kernel_gradient
    return sum(stage.times * _item_seconds(item, is_gradient, passes) for stage in stages for item in stage.work)


def _item_seconds(item: Work, is_kernel_gradient: bool, passes: int) -> float:
    """Return the time of one item of work, whose products take `passes` passes of the matrix unit."""
    if isinstance(item, MemoryPass) and item.kind in _MOVING:
        return 2 * item.elements / _ELEMENTS_PER_SECOND
    if not isinstance(item, ConvWork):
        raise UnknownWorkError(f"the TPU's cost model has no estimate for {item}")
    conv = item.conv
    # In a kernel gradient, the layer's input features and its batch have changed places.
    inputs, examples = (conv.batch, conv.inputs) if is_kernel_gradient else (conv.inputs, conv.batch)
    # Each time that a tap meets a real input position, a matrix of weights is multiplied by a vector of features.
    meetings = examples * conv.groups * math.prod(w.output * w.taps / w.input_dilation for w in conv.windows)
    elements = sum(map(math.prod, (conv.input_shape, conv.kernel_shape, conv.result_shape)))
    products = meetings * round_up(inputs, MATRIX_UNIT_SIZE) * round_up(conv.outputs, MATRIX_UNIT_SIZE)
    return passes * products / _PRODUCTS_PER_SECOND + elements / _ELEMENTS_PER_SECOND
