"""The cost model of XLA:GPU: a time is a weighted sum of counts. `benchmarks/fit_gpu.py` fits the weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.ir.numbers import NumberType
from hlopass.dialect_utils.tensor.sizes import rounded
from hlopass.passes.conv.forms.form import Form, Stage
from hlopass.passes.conv.problem.task import Task
from hlopass.passes.conv.problem.work import Conv, Counts, Dot, Sweep
from hlopass.passes.conv.targets.target import LIBRARY_RANK
from hlopass.passes.conv.targets.weights import Weights

WEIGHTS = Weights(__package__)
_ARITHMETIC = {"multiply": "multiply-adds", "stencil": "multiply-adds", "strided": "multiply-adds"}
_ARITHMETIC |= {"reduce": "reduced products", "reduce rows": "reduced products", "fft": "reduced products"}
_MOVING = "copy", "dilate", "transpose", "shuffle", "gather", "fold", "piece", "fill", "scan"


def has_measured_gain(task: Task) -> bool:
    """Whether the op is of a kind that some form was measured to speed up."""
    conv = task.problem.conv
    if any(window.parallel() for window in conv.windows):
        return True
    if task.operand_type.name not in ("f32", "bf16", "f16") or not conv.rank:
        return False
    windows, gradient = conv.windows, conv.is_kernel_gradient
    features = (conv.batch if gradient else conv.inputs), conv.outputs
    if conv.groups > 1:
        is_wide = math.prod(min(window.taps, window.output) for window in windows) >= 25
        return features == (1, 1) and is_wide and (gradient or conv.rank == 1)
    if gradient and any(window.stride > 1 or window.input_dilation > 1 for window in windows):
        return True  # That of a dilated or a transposed layer.
    if any(window.input_dilation > 1 for window in windows):
        return all(window.taps % window.input_dilation == 0 for window in windows)
    return conv.rank > 1 and min(features) == 1 and max(features) <= 16


def counts(stages: Sequence[Stage], number: NumberType) -> Counts:
    """What the stages consist of. `number` is the type of the operands."""
    width = max(number.bytes, 2) / 4
    for stage in stages:
        for item in stage.work:
            own = _sweep(item) if isinstance(item, Sweep) else _dot(item) if isinstance(item, Dot) else _conv(item)
            for name, count in own:
                yield name, count * width * stage.times
        # The host takes part in each trip of a loop.
        yield "kernels", stage.times * len(stage.work)


def form_counts(task: Task, form: Form) -> Counts:
    return counts(form.stages(task), task.operand_type if task.operand_type.kind == "float" else task.sum_type)


def stock_counts(task: Task) -> Counts:
    problem = task.as_written or task.problem
    number = task.operand_type if task.operand_type.kind == "float" else task.sum_type
    return counts([Stage(1, [Conv(problem.conv, problem.layout().batch_grouped)])], number)


def _sweep(sweep: Sweep) -> Counts:
    yield "moved elements" if sweep.kind in _MOVING else _ARITHMETIC.get(sweep.kind, sweep.kind), sweep.elements
    if sweep.kind in ("gather", "fold"):
        # Neighbouring threads then read far apart.
        yield f"{sweep.kind} in short rows", sweep.elements * (sweep.run < 16)


def _dot(dot: Dot) -> Counts:
    batch, rows, depth, columns = dot[:4]
    yield "dot", batch * rounded(rows, 32) * rounded(depth, 8) * rounded(columns, 32)
    yield "read elements", batch * (rows * depth + depth * columns + rows * columns)


def _conv(op: Conv) -> Counts:
    conv = op.conv
    kind = _route(conv)
    pairs = conv.groups * math.prod(w.output * w.taps for w in conv.windows)
    yield "read elements", sum(map(math.prod, (conv.input_shape, conv.kernel_shape, conv.result_shape)))
    if kind == "long window":
        # The outputs are too few to fill the device, and each walks the whole window.
        depth = conv.inputs * math.prod(window.taps for window in conv.windows)
        holes = any(window.input_dilation > 1 for window in conv.windows)
        yield f"{kind}: depth{' in groups' * (conv.groups > 1)}{' with holes' * (holes and conv.rank < 3)}", depth
        yield f"{kind}: depth of each tap", depth * math.prod(window.output for window in conv.windows)
        yield "convolution", pairs * conv.batch * conv.inputs * conv.outputs
        return
    if kind in ("loop nest", "depthwise", "depthwise 1-D"):
        yield kind, pairs * conv.batch * conv.inputs * conv.outputs
        return
    # As cuDNN sees it: the two sides' features, and how many positions and taps meet.
    inputs, examples = (conv.batch, conv.inputs) if conv.is_kernel_gradient else (conv.inputs, conv.batch)
    meetings = examples * pairs / math.prod(window.input_dilation for window in conv.windows)
    yield "convolution", meetings * rounded(inputs, 8) * rounded(conv.outputs, 8)
    yield f"{kind}: in tiles", meetings * rounded(inputs, 4) * rounded(conv.outputs, 64)
    yield f"{kind}: meetings", meetings
    yield "in groups", meetings * inputs * conv.outputs * (conv.groups > 1)
    if any(window.input_dilation > 1 for window in conv.windows):
        yield "transposed: result", math.prod(conv.result_shape)


def _route(conv: Convolution) -> str:
    if conv.rank > LIBRARY_RANK:
        return "loop nest"
    if conv.is_kernel_gradient:
        # XLA hands cuDNN a kernel gradient as such only if it is plain. Any other runs as a forward convolution.
        plain = all(window.stride == window.input_dilation == 1 for window in conv.windows)
        if not plain or (conv.groups > 1 and conv.batch == 1):
            return "long window"
    elif conv.groups > 1 and conv.inputs == 1:
        return "depthwise" + " 1-D" * (conv.rank == 1)
    return ("3-D" if conv.rank == 3 else "2-D") + " kernel gradient" * conv.is_kernel_gradient
