"""Plan an implicit GEMM: which convolutions can have one, its block sizes, whether it beats a direct one, and its cost.

`targets/cpu/gemm_lowering.py` calls this. Unlike a direct convolution's schedule, the blocking is not searched for: it
follows from the thresholds below, which were measured on a core with AVX2.

There are two kinds of kernel. In a *layer's*, the *rows* of the product are the output positions of all examples, the
*columns* are the output features, and the *terms* of each sum are the taps times the input features. A *gradient's*
computes the gradient of a layer's weights, and its rows are `conv.batch`, which is the layer's input features.

A *tile* is `TILE_ROWS` rows, a *panel* is a few vectors of columns, and a *block* is a run of terms. A task computes a
*chunk* of tiles by a *group* of panels. A *word* is one 32-bit lane of a packed operand, which holds one float32 term
or a *pair* of bfloat16 terms. The package's docstring shows the loops, `microkernel.py` explains the *slots*,
`positions.py` the *tables* and *phases*, and `layer_task.py` how rows are *staged*.
"""

from __future__ import annotations

import math
from dataclasses import replace

from hlopass.dialect_utils.tensor.sizes import ceil_div, round_up
from hlopass.passes.lib.conv.problem.task import Order, Problem
from hlopass.passes.lib.conv.problem.work import innermost
from hlopass.passes.lib.cpu.codegen.footprint import convolution_flops
from hlopass.passes.lib.cpu.kernels.direct import estimate
from hlopass.passes.lib.cpu.kernels.gemm.gradient import PACKING_LANES, GemmGradientKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.kernels.gemm.microkernel import TILE_ROWS, GemmBlocking
from hlopass.passes.lib.cpu.kernels.gemm.positions import MAX_TAPS, phase_sizes
from hlopass.passes.lib.cpu.kernels.gemm.skipping import SKIPPING_DEPTH, SKIPPING_VECTORS
from hlopass.passes.lib.cpu.machine import Machine

GemmKernel = GemmConvKernel | GemmGradientKernel

# The block sizes. A panel stays in the L1 cache, or streams from L2. A task's slots and packed rows stay in L2. All
# three together take about 500 KiB of the stack at most.
_MAX_PANEL_WORDS = 256
_MAX_PANEL_BYTES = 32 << 10
_MAX_LAYER_TILES = 34
_MAX_GRADIENT_TILES = 22
# The columns of a task. If its rows are staged or packed, they should serve more columns, to repay the copy.
_TASK_COLUMNS = 128
_PACKED_TASK_COLUMNS = 256
_MIN_TASK_COLUMNS = 64
# The number of tasks to aim for, if each then has enough work.
_TARGET_TASKS = 16
_MIN_TASK_FLOPS = 4e6
# The tables of positions cover at least this many rows, if the batch has them. At the maximum they take 16 MiB.
_MIN_TABLE_ROWS = 1536
_MAX_TABLE_ROWS = 1 << 19

# When a direct convolution is as fast. Smaller weights stay in the L1 cache, where it needs no packing. Its tiles also
# start and end sooner, so for sums of fewer than `_MIN_TERMS` terms it keeps up with four times the weights.
_MIN_WEIGHTS = 1 << 13
_MIN_TERMS = 128
_MIN_ROWS = 16
# A gradient over several dimensions needs so many features on its smaller side, and on its larger.
_MIN_GRADIENT_FEATURES = 64, 128
# A gradient over one dimension, or none, needs so many vectors of features on both sides.
_MIN_GRADIENT_VECTORS = 4
# The factor by which overlapping panels and short tiles may multiply the work. More is allowed for 16-bit operands,
# which XLA would have to convert for a direct convolution.
_MAX_WASTE = 1.1
_MAX_16_BIT_WASTE = 1.4
# Skipping zeros pays with at least so many columns, rows, and terms in a block.
_MIN_SKIPPING_COLUMNS = 128
_MIN_SKIPPING_ROWS = 32
_MIN_SKIPPING_TERMS = 48

# The cost model. This is the time to generate and compile one kernel.
COMPILE_SECONDS = 0.04
# A tile's time over that of its multiply-adds alone.
_TILE_OVERHEAD = 1.1
# The share of that time which remains with bfloat16 pairs, and with skipping if half of the inputs are zero.
_PAIRS_FACTOR = 0.55
_SKIPPING_FACTOR = 0.8
# The time to pack one element, and to read or write one element of a buffer.
_PACK_SECONDS = 1e-10
_MOVE_SECONDS = 2e-11


def plan_gemm_kernel(
    problem: Problem, machine: Machine, operand_dtype: str, skips_zeros: bool = False
) -> GemmKernel | None:
    """Return an implicit GEMM kernel for `problem`, or None if neither kind can compute it.

    `operand_dtype` is `bf16` or `f16`, or empty for float32. The kernel's own problem has the features of each tensor
    innermost, so the caller must transpose any tensor whose order differs.
    """
    conv = problem.conv
    lanes = machine.bits // 32
    # The widths of a tile, in vectors, that fit the registers and that the output features fill.
    register_widths = (4, 3, 2) if machine.registers == 32 else (2,)
    widths = [count for count in register_widths if count * lanes <= conv.outputs]
    if conv.groups > 1 or not widths or not convolution_flops(conv):
        return None
    # Take the width in vectors whose last panel overlaps the least, with a small bonus for wider tiles.
    vectors_per_row = min(widths, key=lambda count: round_up(conv.outputs, count * lanes) * (1 + 0.2 / count))

    is_gradient = _suits_gradient_kernel(problem)
    # A layer's words pair up neighbouring input features, so it needs an even number that fills a vector of words.
    can_pair_terms = is_gradient or (conv.inputs % 2 == 0 and conv.inputs >= 2 * lanes)
    has_pairs = operand_dtype == "bf16" and machine.has_pairs and can_pair_terms
    # A panel has this many words for each of its columns, and a word has 4 bytes.
    panel_words = min(_MAX_PANEL_WORDS, _MAX_PANEL_BYTES // (4 * vectors_per_row * lanes))
    # The sizes of a chunk and of a group are placeholders, until the tasks are planned below.
    blocking = GemmBlocking(
        _with_features_innermost(problem, is_gradient=is_gradient),
        lanes,
        vectors_per_row,
        tiles_per_chunk=1,
        panels_per_group=1,
        depth=2 * panel_words if has_pairs else panel_words,
        operand_dtype=operand_dtype,
        has_pairs=has_pairs,
    )
    if skips_zeros:
        # If a layer's features are not whole vectors, its last block could have more terms than a mask has bits.
        has_ragged_features = not is_gradient and conv.inputs % lanes != 0
        if conv.outputs < SKIPPING_VECTORS * lanes or has_pairs or has_ragged_features:
            return None
        blocking = replace(blocking, vectors_per_row=SKIPPING_VECTORS, depth=SKIPPING_DEPTH, skips_zeros=True)

    if is_gradient:
        return _plan_gradient_tasks(blocking, machine) if conv.batch >= PACKING_LANES else None
    taps = math.prod(window.taps for window in conv.windows)
    table_rows = _table_examples(problem) * _output_positions(problem) // conv.batch
    if conv.inputs < lanes or taps > MAX_TAPS or table_rows > _MAX_TABLE_ROWS:
        return None
    return _plan_layer_tasks(blocking, machine)


def beats_direct(kernel: GemmKernel) -> bool:
    """Return whether the kernel is faster than every direct convolution, provided that no tensor is transposed."""
    blocking = kernel.blocking
    problem = blocking.problem
    conv = problem.conv
    is_gradient = isinstance(kernel, GemmGradientKernel)
    if _waste(kernel) > (_MAX_16_BIT_WASTE if blocking.operand_dtype else _MAX_WASTE):
        return False
    if not is_gradient and _output_positions(problem) < _MIN_ROWS:
        return False
    if blocking.skips_zeros:
        return _is_worth_skipping(kernel)

    # In a gradient, the convolution's batch is the layer's input features.
    fewest_features = min(conv.batch, conv.outputs) if is_gradient else conv.outputs
    if blocking.operand_dtype:
        # An input is converted again for each tap, and only many features make up for that.
        taps = math.prod(window.output if is_gradient else window.taps for window in conv.windows)
        return blocking.has_pairs or taps == 1 or fewest_features >= _MIN_TASK_COLUMNS
    if is_gradient:
        if conv.rank <= 1:
            return fewest_features >= _MIN_GRADIENT_VECTORS * blocking.lanes
        # Over several dimensions, a direct convolution uses each of its panels for many taps, so it is harder to beat.
        min_smaller, min_larger = _MIN_GRADIENT_FEATURES
        return fewest_features >= min_smaller and max(conv.batch, conv.outputs) >= min_larger
    weights = problem.count(problem.kernel_order)
    has_long_sums = weights >= _MIN_TERMS * conv.outputs
    return weights >= (_MIN_WEIGHTS if has_long_sums else 4 * _MIN_WEIGHTS)


def seconds(kernel: GemmKernel) -> float:
    """Estimate how long the kernel runs on one core, on the same scale as the direct convolution's cost model."""
    blocking = kernel.blocking
    problem = blocking.problem
    conv = problem.conv
    # With no vector axis, the estimate takes all lanes to be full.
    ideal_seconds = estimate.min_seconds(problem, vector_axis="", lanes=blocking.lanes, element_bytes=4)
    product_seconds = ideal_seconds * _waste(kernel) * _TILE_OVERHEAD
    if blocking.has_pairs:
        product_seconds *= _PAIRS_FACTOR
    elif blocking.skips_zeros:
        product_seconds *= _SKIPPING_FACTOR

    chunks = kernel.task_grid["chunk"]
    if isinstance(kernel, GemmGradientKernel):
        # Each chunk packs all the columns, and each group all the rows.
        terms = convolution_flops(conv) / 2 / conv.batch / conv.outputs
        packed_elements = terms * (chunks * conv.outputs + blocking.group_count * conv.batch)
    else:
        # Each chunk packs the weights that its phase uses.
        _, weights, *_ = kernel.elements
        phases = len(phase_sizes(problem, examples=1))
        packed_elements = weights * chunks * kernel.task_grid["examples"] / phases
    return product_seconds + packed_elements * _PACK_SECONDS + sum(kernel.elements) * _MOVE_SECONDS


def _suits_gradient_kernel(problem: Problem) -> bool:
    """Return whether the convolution looks like the gradient of a layer's weights, by its layout and its windows."""
    input_innermost = innermost(problem.sizes, problem.input_order)
    if input_innermost == "c":
        return False
    has_few_outputs = math.prod(window.output for window in problem.conv.windows) <= MAX_TAPS
    return problem.is_kernel_gradient or (input_innermost == "n" and has_few_outputs)


def _with_features_innermost(problem: Problem, *, is_gradient: bool) -> Problem:
    """Return `problem` in the nearest layout that a GEMM kernel can take."""
    input_order, weight_order, result_order = problem.orders
    # A layer's kernel can also pack weights that have the input features innermost, by transposing them.
    if is_gradient or innermost(problem.sizes, weight_order) != "c":
        weight_order = _move_innermost(weight_order, "f")
    input_order = _move_innermost(input_order, "n" if is_gradient else "c")
    return Problem(problem.conv, input_order, weight_order, _move_innermost(result_order, "f"))


def _move_innermost(order: Order, axis: str) -> Order:
    """Move an axis to the end of an order. If `g` stands just before it, they are one dimension, and move together."""
    moved = ("g", axis) if order[order.index(axis) - 1] == "g" else (axis,)
    return (*(other for other in order if other not in moved), *moved)


def _is_worth_skipping(kernel: GemmKernel) -> bool:
    """Return whether skipping zeros pays. It has been timed only with 256-bit vectors, so no other width uses it."""
    problem = kernel.blocking.problem
    if isinstance(kernel, GemmGradientKernel):
        rows = problem.conv.batch
        terms = problem.count(problem.kernel_order) / problem.conv.outputs
    else:
        rows = _output_positions(problem)
        terms = kernel.mean_depth
    return (
        kernel.bits == 256
        and problem.conv.outputs >= _MIN_SKIPPING_COLUMNS
        and rows >= _MIN_SKIPPING_ROWS
        and terms >= _MIN_SKIPPING_TERMS
    )


def _waste(kernel: GemmKernel) -> float:
    """Return the work that the kernel does over the work that is needed. Panels of 16 on 40 columns make it 1.2."""
    blocking = kernel.blocking
    conv = blocking.problem.conv
    if isinstance(kernel, GemmGradientKernel):
        rows = conv.batch
        computed_rows = round_up(rows, TILE_ROWS)
    else:
        # A layer's tiles may also be one row shorter.
        rows = _output_positions(blocking.problem)
        computed_rows = min(round_up(rows, TILE_ROWS), round_up(rows, TILE_ROWS - 1))
    return blocking.panel_count * blocking.panel_width / conv.outputs * computed_rows / rows


def _output_positions(problem: Problem) -> int:
    """Return the number of output positions in the whole batch, which are the rows of a layer's product."""
    return problem.conv.batch * math.prod(window.output for window in problem.conv.windows)


def _table_examples(problem: Problem) -> int:
    """Return how many examples the tables of positions cover: a divisor of the batch that gives enough rows.

    It is the smallest such divisor below 8 times the examples that are needed, or the whole batch if there is none.
    """
    batch = problem.conv.batch
    fewest = ceil_div(_MIN_TABLE_ROWS * batch, _output_positions(problem))
    return next((count for count in range(fewest, min(batch, 8 * fewest)) if batch % count == 0), batch)


def _target_tasks(blocking: GemmBlocking) -> int:
    """Return the number of tasks that the convolution has enough work for."""
    return max(1, min(_TARGET_TASKS, int(convolution_flops(blocking.problem.conv) / _MIN_TASK_FLOPS)))


def _plan_layer_tasks(blocking: GemmBlocking, machine: Machine) -> GemmConvKernel:
    """Choose the chunks and groups of a layer's kernel. They start large, and shrink while there are too few tasks."""
    examples = _table_examples(blocking.problem)
    table_rows = examples * _output_positions(blocking.problem) // blocking.problem.conv.batch
    is_staged = blocking.skips_zeros or (blocking.operand_dtype and not blocking.has_pairs)
    columns = _PACKED_TASK_COLUMNS if is_staged else _TASK_COLUMNS
    min_columns = 2 * _MIN_TASK_COLUMNS if blocking.skips_zeros else _MIN_TASK_COLUMNS
    tiles = min(_MAX_LAYER_TILES, ceil_div(table_rows, TILE_ROWS) + 1)
    target_tasks = _target_tasks(blocking)

    def kernel_with(columns: int, tiles: int) -> GemmConvKernel:
        panels = min(max(1, columns // blocking.panel_width), blocking.panel_count)
        sized = replace(blocking, tiles_per_chunk=tiles, panels_per_group=panels)
        return GemmConvKernel("f32", machine.bits, sized, examples)

    while kernel_with(columns, tiles).tasks < target_tasks // 2 and columns > min_columns:
        columns //= 2
    # Every chunk packs the weights again, so chunks shrink only if the tasks are still far too few.
    while kernel_with(columns, tiles).tasks < target_tasks // 4 and tiles > _MAX_LAYER_TILES // 3:
        tiles = tiles // 2 + 1
    return kernel_with(columns, tiles)


def _plan_gradient_tasks(blocking: GemmBlocking, machine: Machine) -> GemmGradientKernel:
    """Choose the chunks and groups of a gradient's kernel, and split its terms into parts if tasks are too few."""
    problem = blocking.problem
    tiles = ceil_div(problem.conv.batch, TILE_ROWS)
    max_tiles = 2 * _MAX_GRADIENT_TILES if blocking.skips_zeros else _MAX_GRADIENT_TILES
    # Take the fewest chunks that keep to the maximum, and spread the tiles evenly over them.
    chunks = ceil_div(tiles, max_tiles)
    blocking = replace(
        blocking,
        tiles_per_chunk=ceil_div(tiles, chunks),
        panels_per_group=min(_PACKED_TASK_COLUMNS // blocking.panel_width, blocking.panel_count),
    )
    kernel = GemmGradientKernel("f32", machine.bits, blocking)
    # Each part writes a whole result, so parts suit only a result that is much smaller than the operands.
    x, cotangent, gradient = map(problem.count, problem.orders)
    parts = min(ceil_div(_target_tasks(blocking), kernel.tasks), (x + cotangent) // (8 * gradient))
    return replace(kernel, parts=max(1, parts))
