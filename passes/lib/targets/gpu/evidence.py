"""The kinds of op for which a form was measured to be faster than stock, and the routes that those forms took.

The times are in benchmarks/fit/measurements/gpu*.jsonl. The cost model then decides within these bounds.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.products import LibraryConvolution, MatrixProduct, Reduction
from hlopass.passes.lib.conv.forms.lowerings.shifts import ShiftedSum
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.targets.gpu.routes import CudnnRoutine, stock_route

# Depthwise layers gained with 31 and 49 taps, and lost with 9.
_WIDE = 25
# Layers with one feature on one side gained with 1 and with 16 on the other.
_FEW_FEATURES = 16


def measured_forms(task: Task) -> Callable[[Form], bool] | None:
    """The test of a form, or None if no form is known to gain."""
    conv, route = task.problem.conv, stock_route(task)
    windows, is_gradient = conv.windows, conv.is_kernel_gradient
    if any(window.parallel() for window in windows):
        return _ends_in(LibraryConvolution, MatrixProduct)
    if task.operand_type.name not in ("f32", "bf16", "f16") or not conv.rank:
        return None
    features = (conv.batch if is_gradient else conv.inputs), conv.outputs
    is_depthwise = conv.groups > 1 and features == (1, 1)
    has_holes = any(window.input_dilation > 1 for window in windows)
    if route is CudnnRoutine.LONG_WINDOW:
        return _ends_in(LibraryConvolution, MatrixProduct, *[Reduction] * is_depthwise)
    if has_holes:
        is_even = all(window.taps % window.input_dilation == 0 for window in windows)
        if route is not CudnnRoutine.FORWARD or conv.groups > 1 or is_gradient or not is_even:
            return None
        return lambda form: _ends_in(LibraryConvolution, MatrixProduct)(form) and not form.adds_zeros(task.problem)
    if is_depthwise:
        is_wide = math.prod(min(window.taps, window.output) for window in windows) >= _WIDE
        if is_wide and is_gradient and conv.rank <= 2:
            return lambda form: _ends_in(Reduction)(form) or (_ends_in(LibraryConvolution)(form) and bool(form.moves))
        if is_wide and conv.rank == 1:
            return _ends_in(MatrixProduct, ShiftedSum)
        is_strided = conv.rank == 2 and all(window.stride > 1 for window in windows)
        return _ends_in(ShiftedSum) if is_strided and not is_wide and not is_gradient else None
    if conv.groups == 1 and conv.rank > 1 and min(features) == 1 and max(features) <= _FEW_FEATURES:
        return lambda form: isinstance(form.ending, LibraryConvolution) and any(form.ending.tiles)
    return None


def is_measured_for_high_rank(form: Form) -> bool:
    """Only forms that end in cuDNN were timed, and for every 4-D layer the fastest kept two dimensions."""
    if isinstance(form.ending, LibraryConvolution):
        return form.ending.letters.count("k") <= 2 or len(form.ending.letters) > 4
    return not isinstance(form.ending, MatrixProduct | Reduction)


def _ends_in(*endings: type) -> Callable[[Form], bool]:
    return lambda form: isinstance(form.ending, endings)
