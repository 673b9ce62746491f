"""The cost model of XLA:CPU: a time is a weighted sum of counts. `benchmarks/fit/cpu.py` fits the weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.sizes import round_up
from hlopass.passes.lib.conv.forms.form import Stage
from hlopass.passes.lib.conv.problem.task import Problem, Task
from hlopass.passes.lib.conv.problem.work import Conv, Counts, Dot, Generated, Sweep, Work, rearrangement
from hlopass.passes.lib.conv.weights import Weights
from hlopass.passes.lib.cpu.storage import suits_library

WEIGHTS = Weights(__package__)
# The C library maps fresh pages for a larger buffer on every call, and each one faults.
_REUSED_BYTES = 32 << 20
# About where a step's temporaries outgrow the second and the third level of cache.
_CACHE_BYTES = 1 << 19, 1 << 23
_LOOP_NEST = "loop nest"
_ANY_INTEGER = DType("integer", "integer", 32)


def seconds(stages: Sequence[Stage], number: DType, with_memory: bool = True) -> float:
    generated = sum(
        stage.times * item.seconds for stage in stages for item in stage.work if isinstance(item, Generated)
    )
    return generated + WEIGHTS.seconds(counts(stages, number, with_memory))


def compile_seconds(stages: Sequence[Stage]) -> float:
    generated = sum(item.compile_seconds for stage in stages for item in stage.work if isinstance(item, Generated))
    return generated + WEIGHTS.seconds(compile_counts(stages))


def counts(stages: Sequence[Stage], number: DType, with_memory: bool = True) -> Counts:
    """What the stages consist of. `number` is the type that they compute in."""
    width = max(number.bytes, 4) / 4
    for stage in stages:
        for item in stage.work:
            if isinstance(item, Generated):
                continue
            if isinstance(item, Sweep):
                counted, scale = _sweep(item), width
            else:
                counted = _dot(item) if isinstance(item, Dot) else _convolution(item, number)
                scale = width * (2 if number.kind == "complex" or number.name.endswith(("i32", "i64")) else 1)
            for name, count in counted:
                yield name, count * scale * stage.times
        yield "overhead: steps", stage.times * len(stage.work)
        if with_memory:
            kept = stage.kept * number.bytes
            for level, size in enumerate(_CACHE_BYTES, 2):
                yield f"overhead: bytes past level {level}", stage.times * kept * kept / (kept + 4 * size)
    if with_memory and (total := sum(stage.kept for stage in stages) * number.bytes) > _REUSED_BYTES:
        yield "fresh bytes", total * min(1, total / _REUSED_BYTES - 1)


def stock_counts(task: Task) -> Counts:
    """What the op consists of as it is."""
    problem = task.as_written or task.problem
    work: list[Work] = [_stock_op(task)]
    if not task.in_loop:
        library = Problem.of(problem.conv, Layout.channels_last(problem.conv.rank))
        for order, wanted in zip(problem.orders, library.orders, strict=True):
            work += rearrangement(problem.sizes, order, wanted)
    return counts([Stage(1, work)], _stock_number(task), with_memory=False)


def is_loop_nest(task: Task) -> bool:
    """Whether the op, as it is, misses XLA's libraries."""
    return any(name.startswith(_LOOP_NEST) for name, _ in _convolution(_stock_op(task), _stock_number(task)))


def _stock_op(task: Task) -> Conv:
    problem = task.as_written or task.problem
    layout = problem.layout()
    is_channels_last = replace(layout, batch_grouped=False) == Layout.channels_last(problem.conv.rank)
    # XLA moves an op into its library's layout only in the entry computation.
    return Conv(problem.conv, layout.batch_grouped, is_channels_last or not task.in_loop)


def _stock_number(task: Task) -> DType:
    if task.operand_type.kind != "integer":
        return task.sum_type
    return task.operand_type if (task.operand_type.name, task.result_type.name) == ("i8", "i32") else _ANY_INTEGER


def compile_counts(stages: Sequence[Stage]) -> Counts:
    """What the time to compile the stages consists of."""
    for stage in stages:
        for item in (item for item in stage.work if not isinstance(item, Generated)):
            kind, terms = (item.kind, item.terms) if isinstance(item, Sweep) else ("product", 1)
            yield f"compile {kind}", 1
            yield f"compile {kind}: more terms", terms - 1


def _sweep(sweep: Sweep) -> Counts:
    rows = sweep.elements / sweep.run
    yield sweep.kind, sweep.elements
    yield f"{sweep.kind}: rows", rows
    yield f"{sweep.kind}: terms", sweep.terms
    # LLVM often gives up vectorising a long sum. The weight is fitted to this ramp, from 24 terms to 72.
    yield f"{sweep.kind}: long sums", sweep.elements * min(1, max(0, sweep.terms - 24) / 48)
    yield f"{sweep.kind}: left over from vectors", rows * (sweep.run % 8)


def _dot(dot: Dot) -> Counts:
    batch, rows, depth, columns = dot[:4]
    if rows == 1 or columns == 1:
        along_rows = not dot.left_transposed if columns == 1 else dot.right_transposed
        kind = "matrix-vector" + " along rows" * along_rows
        yield kind, batch * rows * depth * columns
        yield f"{kind}: rows", batch * (rows * columns if along_rows else depth)
        yield "matrix-vector: products", batch
        return
    kind = "dot" + " transposed" * dot.left_transposed
    yield kind, batch * rows * depth * columns
    yield f"{kind}: in tiles of 8", batch * rows * depth * round_up(columns, 8)
    yield f"{kind}: in tiles of 16", batch * round_up(rows, 6) * depth * round_up(columns, 16)
    yield f"{kind}: left", batch * rows * depth
    yield f"{kind}: right{' transposed' * dot.right_transposed}", batch * depth * columns
    yield f"{kind}: result", batch * rows * columns
    yield f"{kind}: result rows", batch * rows
    yield f"{kind}: products", batch


def simplified(conv: Convolution) -> Literal["dot", "fill"] | None:
    """XLA makes some pointwise convolutions a matrix product, and some a plain product."""
    if not all(w.taps == 1 and w.output == w.size and w.input_dilation == 1 for w in conv.windows):
        return None
    if conv.groups == 1 and conv.inputs > 1:
        return "dot"
    return "fill" if conv.inputs == conv.groups == 1 or conv.inputs == conv.outputs == conv.rank == 1 else None


def _convolution(op: Conv, number: DType) -> Counts:
    conv = _without_batch_groups(op.conv) if op.batch_grouped else op.conv
    if simpler := simplified(conv):
        rows = conv.batch * math.prod(window.size for window in conv.windows)
        if simpler == "dot":
            yield from _dot(Dot(1, rows, conv.inputs, conv.outputs, False, False))
        else:
            yield "fill", rows * conv.groups * conv.outputs
        return
    kind, windows = _route(conv, op.in_library_layout, number), conv.windows
    if conv.groups == 1 and math.prod(w.taps for w in windows) > math.prod(w.size for w in windows):
        # XLA makes the smaller operand the kernel.
        windows = tuple(Window(w.taps, w.size).with_output(w.output) for w in windows)
        conv = replace(conv, windows=windows, batch=conv.outputs, outputs=conv.batch)
        if not kind.startswith(_LOOP_NEST):
            kind = "swapped" + " 3-D" * (conv.rank == 3) + " for batch groups" * op.batch_grouped
    elif conv.rank > op.conv.rank and kind.startswith("eigen"):
        kind = f"eigen {max(conv.rank, 2)}-D for batch groups"
    # One route multiplies each input by the whole kernel, and then scatters.
    scatters = kind.startswith("scattering")
    positions = conv.batch * conv.groups * math.prod(w.size if scatters else w.output for w in windows)
    visits = positions * math.prod(window.taps for window in windows)
    patches = visits * conv.inputs
    yield kind, patches * conv.outputs
    yield f"{kind}: in tiles", patches * round_up(conv.outputs, 16 if kind.startswith("ynn") else 4)
    yield f"{kind}: patches", patches
    if kind.startswith("ynn") and conv.is_kernel_gradient:
        # YNNPACK then holds all the patches of a group at once.
        yield "ynn: fresh patches", patches * (4 * patches / conv.groups > _REUSED_BYTES)
    yield f"{kind}: ragged patches", patches * (conv.inputs % 8 != 0)
    yield f"{kind}: taps", visits
    yield f"{kind}: taps apart", visits * any(window.kernel_dilation > 1 for window in windows)
    yield f"{kind}: taps of one feature", visits * (conv.inputs == 1)
    yield f"{kind}: taps of each output", visits * conv.outputs
    yield f"{kind}: rows of taps", visits / (windows[-1].taps if windows else 1)
    yield f"{kind}: positions", positions
    yield f"{kind}: input", math.prod(conv.input_shape)
    yield f"{kind}: kernel", math.prod(conv.kernel_shape)
    yield f"{kind}: result", math.prod(conv.result_shape)


def _route(conv: Convolution, in_library_layout: bool, number: DType) -> str:
    """Which of its implementations XLA picks: YNNPACK, Eigen, or a plain loop nest."""
    windows = conv.windows
    holes = any(window.input_dilation > 1 for window in windows)
    grouped, long = " grouped" * (conv.groups > 1), " long" * conv.is_kernel_gradient
    loop_nest = _LOOP_NEST + " with holes" * holes
    if not in_library_layout or not 1 <= conv.rank <= 3 or any(window.reversed for window in windows):
        return loop_nest
    if suits_library(conv) and number.name in ("f32", "f64", "i8", "complex<f32>", "complex<f64>"):
        return f"ynn{grouped}{long}"
    if number.name not in ("f32", "complex<f32>"):
        return loop_nest
    if conv.rank == 3:
        return "eigen 3-D" + (f" with holes{long}" if holes else "")
    if holes and conv.groups == 1 and all(window.stride == 1 for window in windows):
        return f"scattering{long}"
    return f"eigen with holes{long}" if holes else f"eigen{grouped}{long}"


def _without_batch_groups(conv: Convolution) -> Convolution:
    """XLA turns batch groups into one dense convolution, or into one more spatial dimension."""
    groups = conv.groups
    if conv.batch == conv.outputs == 1:
        return replace(conv, batch=groups, groups=1, outputs=groups)
    parallel = Window(groups, groups, max(1, groups - 1), input_dilation=groups)
    return replace(conv, windows=(*conv.windows, parallel), groups=1)
