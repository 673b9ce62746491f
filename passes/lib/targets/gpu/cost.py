"""The cost model of XLA:GPU, in which a time is a weighted sum of counts.

This module turns a form or an op into counts, such as "moved elements" or "kernels" (launches). Their names are the
keys of `weights.json`, which `benchmarks/fit/gpu.py` fits to measured times. `matrix_types` are always the names of the
dtypes that the GPU's matrix units multiply.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.sizes import round_up
from hlopass.passes.lib.conv.forms.form import Form, Stage, needs_guard
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic
from hlopass.passes.lib.conv.forms.lowerings.shifts import ShiftedSum
from hlopass.passes.lib.conv.problem.task import Precision, Task
from hlopass.passes.lib.conv.problem.work import ConvWork, Counts, DotWork, KernelWork, MemoryPass, Work
from hlopass.passes.lib.conv.weights import UnknownWorkError, Weights
from hlopass.passes.lib.targets.gpu.cudnn_routines import CudnnRoutine, cudnn_routine

WEIGHTS = Weights(__package__)
# For each kind of memory pass that computes, the weight under which its elements are counted.
_ARITHMETIC_WEIGHTS = {
    "multiply": "multiply-adds",
    "stencil": "multiply-adds",
    "strided": "multiply-adds",
    "reduce": "reduced products",
    "reduce rows": "reduced products",
    "fft": "reduced products",
}
# The kinds of memory pass that only move data.
_MOVING = "copy", "dilate", "transpose", "shuffle", "gather", "fold", "piece", "fill", "scan"


def form_counts(task: Task, form: Form, arithmetic: Arithmetic, matrix_types: Collection[str]) -> Counts:
    """Yield the counts of a form that computes in this arithmetic."""
    stages = form.stages(task)
    if isinstance(form.lowering, ShiftedSum):
        # The last stage is the base lowering's.
        stages[-1] = _fuse_shifted_sum(stages[-1])
    for stage in stages:
        for item in stage.work:
            counts = _for_dtype(_item_counts(item), arithmetic.operand_type, arithmetic.precision, matrix_types)
            for name, count in counts:
                yield name, count * stage.times
        # Each item of work counts as one launch, in each trip of the loops around it.
        yield "kernels", stage.times * len(stage.work)
    # The host reads a conditional's predicate back, and so waits for all that came before.
    yield "host waits", needs_guard(form, task)


def stock_counts(task: Task, matrix_types: Collection[str]) -> Counts:
    """Yield the counts of the op as it is written."""
    problem = task.as_written or task.problem
    # XLA converts the operands to a wider result's type.
    dtype = max(task.operand_type, task.result_type, key=lambda dtype: (dtype.bits, dtype.kind == "float"))
    counts = _conv_counts(ConvWork(problem.conv, problem.layout().batch_grouped), reversed_kernel=task.reversed_kernel)
    yield from _for_dtype(counts, dtype, task.precision, matrix_types)
    yield "kernels", 1
    if dtype != task.operand_type:
        yield "moved elements", 1.5 * (problem.count(problem.input_order) + problem.count(problem.kernel_order))


def _item_counts(item: Work) -> Counts:
    """Return the counts of one item of work, as if it were in float32."""
    if isinstance(item, KernelWork):
        raise UnknownWorkError("a GPU cannot run a kernel that is generated for the CPU")
    if isinstance(item, MemoryPass):
        return _memory_pass_counts(item)
    return _dot_counts(item) if isinstance(item, DotWork) else _conv_counts(item)


def _fuse_shifted_sum(stage: Stage) -> Stage:
    """Return the stage of a shifted sum as XLA runs it, with the pad, the multiply-adds and the store in one kernel.

    That kernel waits for memory or for arithmetic, so it counts as the larger of the two.
    """
    passes = [item for item in stage.work if isinstance(item, MemoryPass)]
    moved = sum(item.elements for item in passes if item.kind in ("copy", "fill"))
    work: list[Work] = []
    for item in passes:
        if item.kind in _ARITHMETIC_WEIGHTS:
            work.append(item._replace(elements=max(item.elements, moved)))
        elif item.kind not in ("copy", "fill"):
            work.append(item)
    return Stage(stage.times, work)


def _for_dtype(counts: Counts, dtype: DType, precision: Precision, matrix_types: Collection[str]) -> Counts:
    """Adjust counts to a dtype and a precision.

    The weights are for float32 whose products run on the matrix units, as TF32. Other dtypes scale the counts by their
    size, which counts as at least 2 bytes, and products that miss the matrix units are charged again.
    """
    on_matrix_units = dtype.name in matrix_types and (dtype.bits == 16 or "HIGHEST" not in (precision or ()))
    for name, count in counts:
        yield name, count * max(dtype.bytes, 2) / 4
        if name in ("dot", "convolution") and not on_matrix_units:
            yield "integer products" if dtype.kind == "integer" else "full precision products", count


def _memory_pass_counts(item: MemoryPass) -> Counts:
    """Yield the counts of a pass over memory. An unknown kind keeps its name, so that `Weights` refuses it."""
    name = "moved elements" if item.kind in _MOVING else _ARITHMETIC_WEIGHTS.get(item.kind, item.kind)
    yield name, item.elements
    if item.kind in ("gather", "fold"):
        # In short rows, neighbouring threads read far apart.
        yield f"moved elements: {item.kind} in short rows", item.elements if item.row_length < 16 else 0


def _dot_counts(dot: DotWork) -> Counts:
    """Yield the counts of a matmul, whose sizes are rounded up to whole tiles."""
    batch, rows, depth, columns = dot.batch, dot.rows, dot.depth, dot.columns
    yield "dot", batch * round_up(rows, 32) * round_up(depth, 8) * round_up(columns, 32)
    yield "read elements", batch * (rows * depth + depth * columns + rows * columns)


def _conv_counts(op: ConvWork, *, reversed_kernel: bool = False) -> Counts:
    """Yield the counts of a convolution, which depend on the cuDNN routine that XLA will give it."""
    conv = op.conv
    routine = cudnn_routine(conv, op.batch_grouped, reversed_kernel)
    is_gradient = routine in (CudnnRoutine.BACKWARD_FILTER, CudnnRoutine.LONG_WINDOW)
    # The pairs of an output position and a tap, in all groups.
    pairs = conv.groups * math.prod(w.output * w.taps for w in conv.windows)
    products = pairs * conv.batch * conv.inputs * conv.outputs
    yield "read elements", sum(map(math.prod, (conv.input_shape, conv.kernel_shape, conv.result_shape)))
    if routine is CudnnRoutine.LOOP_NEST:
        yield "loop nest", products
    elif routine is CudnnRoutine.LONG_WINDOW or (is_gradient and conv.groups > 1 and conv.batch == 1):
        # The outputs are too few to fill the device, and each walks the whole window, so its length sets the time.
        kind = "long window" if routine is CudnnRoutine.LONG_WINDOW else "depthwise kernel gradient"
        depth = conv.inputs * math.prod(window.taps for window in conv.windows)
        yield f"{kind}: depth", depth
        yield f"{kind}: depth of each tap", depth * math.prod(window.output for window in conv.windows)
        yield "convolution", products
    elif conv.groups > 1 and conv.inputs == 1 and not is_gradient:
        is_strided = any(window.stride > 1 for window in conv.windows)
        yield "depthwise: 1-D" if conv.rank == 1 else "depthwise: products", products
        yield "depthwise: strided input", math.prod(conv.input_shape) if is_strided else 0
    else:
        # cuDNN sees a layer. Each time that a tap meets a real input position, it multiplies a matrix of weights by a
        # vector of features, with both sides rounded up to its tiles.
        kind = "3-D" if conv.rank == 3 else "2-D"
        if is_gradient:
            kind += " kernel gradient"
        # In a kernel gradient, the op's batch is the layer's input features, and its input features are the examples.
        inputs, examples = (conv.batch, conv.inputs) if is_gradient else (conv.inputs, conv.batch)
        dilation = math.prod(window.input_dilation for window in conv.windows)
        # A meeting is one such product of a matrix and a vector. A tap that falls on a hole makes none.
        meetings = examples * pairs / dilation
        yield "convolution", meetings * round_up(inputs, 8) * round_up(conv.outputs, 8)
        yield f"{kind}: in tiles", meetings * round_up(inputs, 4) * round_up(conv.outputs, 64)
        yield f"{kind}: meetings", meetings
        yield "convolution: in groups", meetings * inputs * conv.outputs if conv.groups > 1 else 0
        if dilation > 1 and routine is CudnnRoutine.FORWARD:
            yield "convolution: result with holes", math.prod(conv.result_shape)
