"""The cost model of XLA:CPU, with which the planner ranks a convolution's forms and compares them with the op as it is.

A form lists its work: passes over memory, matmuls and library convolutions. This file turns each item into named
*counts*, such as its multiply-adds or its rows. The time is the sum of the counts, each times its weight in
`weights.json`. `benchmarks/fit/cpu.py` fits those weights to times from an AMD EPYC with AVX2, and the names of the
counts are that file's keys. A generated kernel brings its own estimate.

A `Stage` is the work of one part of a form, which the loops around that part repeat `times` times. The items of work
are defined in `passes/lib/conv/problem/work.py`. XLA's *libraries* for convolutions are YNNPACK ("ynn") and Eigen.
"""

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
from hlopass.passes.lib.conv.problem.work import ConvWork, Counts, DotWork, KernelWork, MemoryPass, Work, transpose_work
from hlopass.passes.lib.conv.weights import Weights
from hlopass.passes.lib.cpu.storage import MMAP_THRESHOLD_BYTES, suits_library

WEIGHTS = Weights(__package__)
# About where a stage's temporaries outgrow the second and the third level of cache.
_CACHE_BYTES = 1 << 19, 1 << 23
# The name of XLA's fallback for a convolution that none of its libraries takes.
_LOOP_NEST = "loop nest"
# Stands for the integer types that no library takes.
_ANY_INTEGER = DType("integer", "integer", 32)


def seconds(stages: Sequence[Stage], dtype: DType, with_memory: bool = True) -> float:
    """Return the expected time of a form's stages, computed in `dtype`.

    Without `with_memory`, the temporaries are taken to fit into a cache.
    """
    generated = sum(
        stage.times * item.seconds for stage in stages for item in stage.work if isinstance(item, KernelWork)
    )
    return generated + WEIGHTS.seconds(counts(stages, dtype, with_memory))


def compile_seconds(stages: Sequence[Stage]) -> float:
    """Return the expected time to compile a form's stages."""
    generated = sum(item.compile_seconds for stage in stages for item in stage.work if isinstance(item, KernelWork))
    return generated + WEIGHTS.seconds(compile_counts(stages))


def counts(stages: Sequence[Stage], dtype: DType, with_memory: bool = True) -> Counts:
    """Yield the counts of a form's stages, computed in `dtype`. A name may come several times."""
    # The weights are for float32. Wider types scale with their size, and complex and wide integer products count twice.
    width = max(dtype.bytes, 4) / 4
    for stage in stages:
        for item in stage.work:
            if isinstance(item, KernelWork):
                continue
            if isinstance(item, MemoryPass):
                counted = _memory_pass_counts(item)
                scale = width
            else:
                counted = _dot_counts(item) if isinstance(item, DotWork) else _convolution_counts(item, dtype)
                scale = width * (2 if dtype.kind == "complex" or dtype.name.endswith(("i32", "i64")) else 1)
            for name, count in counted:
                yield name, count * scale * stage.times
        yield "overhead: steps", stage.times * len(stage.work)
        if with_memory:
            # This rises smoothly from almost nothing, for temporaries that fit a cache, to all their bytes.
            kept = stage.temporary_elements * dtype.bytes
            for level, size in enumerate(_CACHE_BYTES, start=2):
                yield f"overhead: bytes past level {level}", stage.times * kept * kept / (kept + 4 * size)
    if with_memory:
        total = sum(stage.temporary_elements for stage in stages) * dtype.bytes
        if total > MMAP_THRESHOLD_BYTES:
            # The share of the bytes that count rises from none at the threshold to all at twice the threshold.
            yield "fresh bytes", total * min(1, total / MMAP_THRESHOLD_BYTES - 1)


def stock_counts(task: Task) -> Counts:
    """Yield the counts of the op as it is written, with the transposes into the library's channels-last layout.

    XLA adds no such transposes in a loop or a branch.
    """
    problem = task.as_written or task.problem
    work: list[Work] = [_stock_op(task)]
    if not task.in_loop:
        library = Problem.from_layout(problem.conv, Layout.channels_last(problem.conv.rank))
        for order, wanted in zip(problem.orders, library.orders, strict=True):
            work += transpose_work(problem.sizes, order, wanted)
    return counts([Stage(times=1, work=work)], _stock_dtype(task), with_memory=False)


def is_loop_nest(task: Task) -> bool:
    """Tell whether none of XLA's libraries takes the op as it is written, so that it runs as a plain loop nest."""
    return any(name.startswith(_LOOP_NEST) for name, _ in _convolution_counts(_stock_op(task), _stock_dtype(task)))


def _stock_op(task: Task) -> ConvWork:
    """Return the op as it is written, as an item of work."""
    problem = task.as_written or task.problem
    layout = problem.layout()
    is_channels_last = replace(layout, batch_grouped=False) == Layout.channels_last(problem.conv.rank)
    # XLA moves an op into its library's layout only in the entry computation.
    return ConvWork(problem.conv, layout.batch_grouped, in_library_layout=is_channels_last or not task.in_loop)


def _stock_dtype(task: Task) -> DType:
    """Return the type by which XLA picks the op's implementation.

    The only integer op that its library takes has int8 operands and an int32 result.
    """
    if task.operand_type.kind != "integer":
        return task.sum_type
    return task.operand_type if (task.operand_type.name, task.result_type.name) == ("i8", "i32") else _ANY_INTEGER


def compile_counts(stages: Sequence[Stage]) -> Counts:
    """Yield the counts that predict the time to compile the stages: their ops, and the terms that are written out."""
    for stage in stages:
        for item in (item for item in stage.work if not isinstance(item, KernelWork)):
            kind, terms = (item.kind, item.terms) if isinstance(item, MemoryPass) else ("product", 1)
            yield f"compile {kind}", 1
            yield f"compile {kind}: more terms", terms - 1


def _memory_pass_counts(memory_pass: MemoryPass) -> Counts:
    """Yield the counts of one pass over a tensor."""
    rows = memory_pass.elements / memory_pass.row_length
    yield memory_pass.kind, memory_pass.elements
    yield f"{memory_pass.kind}: rows", rows
    yield f"{memory_pass.kind}: terms", memory_pass.terms
    # LLVM often gives up vectorising a long sum. The weight is fitted to this ramp, from 24 terms to 72.
    yield f"{memory_pass.kind}: long sums", memory_pass.elements * min(1, max(0, memory_pass.terms - 24) / 48)
    yield f"{memory_pass.kind}: left over from vectors", rows * (memory_pass.row_length % 8)


def _dot_counts(dot: DotWork) -> Counts:
    """Yield the counts of a matmul. XLA has separate code for a matrix times a vector."""
    batch, rows, depth, columns = dot.batch, dot.rows, dot.depth, dot.columns
    if rows == 1 or columns == 1:
        # The sum runs along the matrix's contiguous rows, or else across them.
        along_rows = not dot.left_transposed if columns == 1 else dot.right_transposed
        kind = "matrix-vector along rows" if along_rows else "matrix-vector"
        yield kind, batch * rows * depth * columns
        yield f"{kind}: rows", batch * (rows * columns if along_rows else depth)
        yield "matrix-vector: products", batch
        return
    kind = "dot transposed" if dot.left_transposed else "dot"
    right = "right transposed" if dot.right_transposed else "right"
    # The multiply-adds, as they are and rounded up to two likely register tiles. The fit decides which one matters.
    yield kind, batch * rows * depth * columns
    yield f"{kind}: in tiles of 8", batch * rows * depth * round_up(columns, 8)
    yield f"{kind}: in tiles of 16", batch * round_up(rows, 6) * depth * round_up(columns, 16)
    # Packing the operands, writing the result, and starting each product.
    yield f"{kind}: left", batch * rows * depth
    yield f"{kind}: {right}", batch * depth * columns
    yield f"{kind}: result", batch * rows * columns
    yield f"{kind}: result rows", batch * rows
    yield f"{kind}: products", batch


def simplified_kind(conv: Convolution) -> Literal["dot", "fill"] | None:
    """Return what XLA's algebraic simplifier makes of a pointwise convolution, or None if it stays a convolution.

    "dot" is a matmul, and "fill" is an elementwise product.
    """
    if not all(w.taps == 1 and w.output == w.size and w.input_dilation == 1 for w in conv.windows):
        return None
    if conv.groups == 1 and conv.inputs > 1:
        return "dot"
    # Nothing is summed if each group has one input feature. XLA simplifies that only for an op without groups, or for
    # a 1-D op with one output feature in each group.
    return "fill" if conv.inputs == conv.groups == 1 or conv.inputs == conv.outputs == conv.rank == 1 else None


def _convolution_counts(op: ConvWork, dtype: DType) -> Counts:
    """Yield the counts of a `stablehlo.convolution`, named after the implementation that XLA picks for it."""
    conv = _without_batch_groups(op.conv) if op.batch_grouped else op.conv
    if simpler := simplified_kind(conv):
        rows = conv.batch * math.prod(window.size for window in conv.windows)
        if simpler == "dot":
            yield from _dot_counts(
                DotWork(1, rows, conv.inputs, conv.outputs, left_transposed=False, right_transposed=False)
            )
        else:
            yield "fill", rows * conv.groups * conv.outputs
        return
    kind = _xla_implementation(conv, dtype, in_library_layout=op.in_library_layout)
    windows = conv.windows
    if conv.groups == 1 and math.prod(w.taps for w in windows) > math.prod(w.size for w in windows):
        # XLA makes the smaller operand the kernel. The batch and the output features then change places too.
        windows = tuple(Window(size=w.taps, taps=w.size).with_output(w.output) for w in windows)
        conv = replace(conv, windows=windows, batch=conv.outputs, outputs=conv.batch)
        if not kind.startswith(_LOOP_NEST):
            kind = "swapped 3-D" if conv.rank == 3 else "swapped"
            if op.batch_grouped:
                kind += " for batch groups"
    elif conv.rank > op.conv.rank and kind.startswith("eigen"):
        # The expansion of batch groups has added a spatial dimension.
        kind = f"eigen {max(conv.rank, 2)}-D for batch groups"
    # One implementation multiplies each input by the whole kernel and scatters the products, so its work follows the
    # input's positions. All others follow the output's.
    scatters = kind.startswith("scattering")
    positions = conv.batch * conv.groups * math.prod(w.size if scatters else w.output for w in windows)
    # A visit is one tap at one position. With all input features, the visits are the elements of the im2col patches.
    visits = positions * math.prod(window.taps for window in windows)
    patches = visits * conv.inputs
    yield kind, patches * conv.outputs
    yield f"{kind}: in tiles", patches * round_up(conv.outputs, 16 if kind.startswith("ynn") else 4)
    yield f"{kind}: patches", patches
    if kind.startswith("ynn") and conv.is_kernel_gradient:
        # YNNPACK then holds all the patches of a group at once, at 4 bytes for each element.
        yield "ynn: fresh patches", patches * (4 * patches / conv.groups > MMAP_THRESHOLD_BYTES)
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


def _xla_implementation(conv: Convolution, dtype: DType, *, in_library_layout: bool) -> str:
    """Return the name of the implementation that XLA picks: YNNPACK, Eigen or a plain loop nest.

    The name also has the traits that change its speed. "with holes" is an input dilation, and "long" is a kernel
    gradient. "scattering" multiplies each real input by the whole kernel, and so skips the holes.
    """
    windows = conv.windows
    holes = any(window.input_dilation > 1 for window in windows)
    grouped = " grouped" if conv.groups > 1 else ""
    long = " long" if conv.is_kernel_gradient else ""
    loop_nest = f"{_LOOP_NEST} with holes" if holes else _LOOP_NEST
    if not in_library_layout or not 1 <= conv.rank <= 3 or any(window.reversed for window in windows):
        return loop_nest
    if suits_library(conv) and dtype.name in ("f32", "f64", "i8", "complex<f32>", "complex<f64>"):
        return f"ynn{grouped}{long}"
    if dtype.name not in ("f32", "complex<f32>"):
        return loop_nest
    if conv.rank == 3:
        return "eigen 3-D" + (f" with holes{long}" if holes else "")
    if holes and conv.groups == 1 and all(window.stride == 1 for window in windows):
        return f"scattering{long}"
    return f"eigen with holes{long}" if holes else f"eigen{grouped}{long}"


def _without_batch_groups(conv: Convolution) -> Convolution:
    """Return the convolution into which XLA expands batch groups.

    It has no groups. If each group has one batch element and one output feature, it computes all pairs of groups.
    Otherwise the groups become one more spatial dimension, along which output `i` reads only input `i` and tap `i`.
    """
    groups = conv.groups
    if conv.batch == conv.outputs == 1:
        return replace(conv, batch=groups, groups=1, outputs=groups)
    parallel = Window(size=groups, taps=groups, stride=max(1, groups - 1), input_dilation=groups)
    return replace(conv, windows=(*conv.windows, parallel), groups=1)
