"""The cost model of XLA:GPU: a time is a weighted sum of counts. `benchmarks/fit/gpu.py` fits the weights."""

from __future__ import annotations

import math
from collections.abc import Collection

from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.sizes import round_up
from hlopass.passes.lib.conv.forms.form import Form, Stage, needs_guard
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic
from hlopass.passes.lib.conv.forms.lowerings.shifts import ShiftedSum
from hlopass.passes.lib.conv.problem.task import Precision, Task
from hlopass.passes.lib.conv.problem.work import Conv, Counts, Dot, Generated, Sweep
from hlopass.passes.lib.conv.weights import UnpricedWorkError, Weights
from hlopass.passes.lib.targets.gpu.routes import CudnnRoutine, route

WEIGHTS = Weights(__package__)
_ARITHMETIC = {"multiply": "multiply-adds", "stencil": "multiply-adds", "strided": "multiply-adds"}
_ARITHMETIC |= {"reduce": "reduced products", "reduce rows": "reduced products", "fft": "reduced products"}
_MOVING = "copy", "dilate", "transpose", "shuffle", "gather", "fold", "piece", "fill", "scan"


def form_counts(task: Task, form: Form, arithmetic: Arithmetic, matrix_types: Collection[str]) -> Counts:
    *stages, last = form.stages(task)
    for stage in (*stages, _fused(last) if isinstance(form.ending, ShiftedSum) else last):
        for item in stage.work:
            if isinstance(item, Generated):
                raise UnpricedWorkError("a GPU cannot run a kernel that is generated for the CPU")
            counted = _sweep(item) if isinstance(item, Sweep) else _dot(item) if isinstance(item, Dot) else _conv(item)
            for name, count in _typed(counted, arithmetic.operand_type, arithmetic.precision, matrix_types):
                yield name, count * stage.times
        # The host takes part in each trip of a loop.
        yield "kernels", stage.times * len(stage.work)
    # The host reads a conditional's predicate back, and so waits for all that came before.
    yield "host waits", needs_guard(form, task)


def stock_counts(task: Task, matrix_types: Collection[str]) -> Counts:
    problem = task.as_written or task.problem
    # XLA converts the operands to a wider result's type.
    number = max(task.operand_type, task.result_type, key=lambda number: (number.bits, number.kind == "float"))
    counted = _conv(Conv(problem.conv, problem.layout().batch_grouped), task.reversed_kernel)
    yield from _typed(counted, number, task.precision, matrix_types)
    yield "kernels", 1
    if number != task.operand_type:
        yield "moved elements", 1.5 * (problem.count(problem.input_order) + problem.count(problem.kernel_order))


def _fused(stage: Stage) -> Stage:
    """XLA pads, multiplies and stores a shifted sum in one kernel, which waits for memory or for arithmetic."""
    sweeps = [item for item in stage.work if isinstance(item, Sweep)]
    moved = sum(sweep.elements for sweep in sweeps if sweep.kind in ("copy", "fill"))
    return Stage(
        stage.times,
        [
            sweep._replace(elements=max(sweep.elements, moved)) if sweep.kind in _ARITHMETIC else sweep
            for sweep in sweeps
            if sweep.kind not in ("copy", "fill")
        ],
    )


def _typed(counts: Counts, number: DType, precision: Precision, matrix_types: Collection[str]) -> Counts:
    """Counts are of float32, whose products run on the matrix units as TF32. Other types scale them."""
    on_matrix_units = number.name in matrix_types and (number.bits == 16 or "HIGHEST" not in (precision or ()))
    for name, count in counts:
        yield name, count * max(number.bytes, 2) / 4
        if name in ("dot", "convolution") and not on_matrix_units:
            yield "integer products" if number.kind == "integer" else "full precision products", count


def _sweep(sweep: Sweep) -> Counts:
    yield "moved elements" if sweep.kind in _MOVING else _ARITHMETIC.get(sweep.kind, sweep.kind), sweep.elements
    if sweep.kind in ("gather", "fold"):
        # Neighbouring threads then read far apart.
        yield f"moved elements: {sweep.kind} in short rows", sweep.elements * (sweep.run < 16)


def _dot(dot: Dot) -> Counts:
    batch, rows, depth, columns = dot[:4]
    yield "dot", batch * round_up(rows, 32) * round_up(depth, 8) * round_up(columns, 32)
    yield "read elements", batch * (rows * depth + depth * columns + rows * columns)


def _conv(op: Conv, reversed_kernel: bool = False) -> Counts:
    conv, taken = op.conv, route(op.conv, op.batch_grouped, reversed_kernel)
    pairs = conv.groups * math.prod(w.output * w.taps for w in conv.windows)
    products, holes = pairs * conv.batch * conv.inputs * conv.outputs, math.prod(w.input_dilation for w in conv.windows)
    is_gradient = taken in (CudnnRoutine.BACKWARD_FILTER, CudnnRoutine.LONG_WINDOW)
    yield "read elements", sum(map(math.prod, (conv.input_shape, conv.kernel_shape, conv.result_shape)))
    if taken is CudnnRoutine.LOOP_NEST:
        yield "loop nest", products
    elif taken is CudnnRoutine.LONG_WINDOW or (is_gradient and conv.groups > 1 and conv.batch == 1):
        # The outputs are too few to fill the device, and each walks the whole window.
        kind = "long window" if taken is CudnnRoutine.LONG_WINDOW else "depthwise kernel gradient"
        depth = conv.inputs * math.prod(window.taps for window in conv.windows)
        yield f"{kind}: depth", depth
        yield f"{kind}: depth of each tap", depth * math.prod(window.output for window in conv.windows)
        yield "convolution", products
    elif conv.groups > 1 and conv.inputs == 1 and not is_gradient:
        yield f"depthwise: {'1-D' if conv.rank == 1 else 'products'}", products
        yield "depthwise: strided input", math.prod(conv.input_shape) * any(w.stride > 1 for w in conv.windows)
    else:
        # As cuDNN sees it: the two sides' features, and how many positions and taps meet.
        kind = ("3-D" if conv.rank == 3 else "2-D") + " kernel gradient" * is_gradient
        inputs, examples = (conv.batch, conv.inputs) if is_gradient else (conv.inputs, conv.batch)
        meetings = examples * pairs / holes
        yield "convolution", meetings * round_up(inputs, 8) * round_up(conv.outputs, 8)
        yield f"{kind}: in tiles", meetings * round_up(inputs, 4) * round_up(conv.outputs, 64)
        yield f"{kind}: meetings", meetings
        yield "convolution: in groups", meetings * inputs * conv.outputs * (conv.groups > 1)
        if holes > 1 and taken is CudnnRoutine.FORWARD:
            yield "convolution: result with holes", math.prod(conv.result_shape)
