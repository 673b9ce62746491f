"""Plan an implicit GEMM: which convolutions can have one, and its block sizes.

`targets/cpu/gemm_lowering.py` calls this. Unlike a direct convolution's schedule, the blocking is not searched for: it
follows from the thresholds below, which were measured on a core with AVX2.

There are two kinds of kernel. In a *layer's*, the *rows* of the product are the output positions of all examples, the
*columns* are the output features, and the *terms* of each sum are the taps times the input features. A *gradient's*
computes the gradient of a layer's weights, and its rows are `conv.batch`, which is the layer's input features.

A *tile* is a few rows, a *panel* is a few vectors of columns, and a *block* is a run of terms. A task computes a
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
from hlopass.passes.lib.cpu.kernels.gemm.estimate import waste
from hlopass.passes.lib.cpu.kernels.gemm.gradient import PACKING_LANES, GemmGradientKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.kernels.gemm.microkernel import TILE_ROWS, GemmBlocking
from hlopass.passes.lib.cpu.kernels.gemm.positions import MAX_TAPS
from hlopass.passes.lib.cpu.kernels.gemm.reduction import ReductionSplit, axis_outside_taps
from hlopass.passes.lib.cpu.kernels.gemm.skipping import SKIPPING_DEPTH, SKIPPING_VECTORS
from hlopass.passes.lib.cpu.machine import Machine

GemmKernel = GemmConvKernel | GemmGradientKernel

# The block sizes. A task's packed operands and slots stay in the L2 cache, and take under 900 KiB of the stack.
_MAX_PANEL_WORDS = 256
_MAX_PANEL_BYTES = 32 << 10
_MAX_LAYER_TILES = 67
_MAX_SKIPPING_TILES = 34
_MAX_GRADIENT_TILES = 44
# A layer's task packs this many words at a time, so it has 64 columns if its blocks are full.
_PACKED_WORDS = 1 << 15
_MAX_TASK_COLUMNS = 1024
_MIN_TASK_COLUMNS = 64
# The columns of a task whose rows are staged or packed a chunk at a time. They repay that copy.
_PACKED_TASK_COLUMNS = 256
_WIDE_TASK_COLUMNS = 512
# The number of tasks to aim for, if each then has enough work.
_TARGET_TASKS = 16
_MIN_TASK_FLOPS = 4e6
# The tables of positions cover at least this many rows, if the batch has them. At the maximum they take 16 MiB.
_MIN_TABLE_ROWS = 1536
_MAX_TABLE_ROWS = 1 << 19
# Each part of a gradient should have this many terms, to repay writing and adding its partial result.
_MIN_PART_TERMS = 1024

# Kernels that skip zeros or convert 16-bit floats are chosen by rule. They need so many rows, and allow overlapping
# panels and short tiles to multiply the work by these factors. XLA would have to convert for a direct convolution.
_MIN_ROWS = 16
_MAX_SKIPPING_WASTE = 1.1
_MAX_16_BIT_WASTE = 1.4
# Skipping zeros pays with at least so many columns, rows, and terms in a block.
_MIN_SKIPPING_COLUMNS = 64
_MIN_SKIPPING_ROWS = 32
_MIN_SKIPPING_TERMS = 48


def plan_gemm_kernel(
    problem: Problem, machine: Machine, operand_dtype: str, skips_zeros: bool = False
) -> GemmKernel | None:
    """Return an implicit GEMM kernel for `problem`, or None if neither kind can compute it.

    `operand_dtype` is `bf16` or `f16`, or empty for float32. The kernel's own problem has the features of each tensor
    innermost, so the caller must transpose any tensor whose order differs.
    """
    conv = problem.conv
    lanes = machine.bits // 32
    is_gradient = _suits_gradient_kernel(problem)
    shape = _tile_shape(conv.outputs, machine, has_fixed_rows=is_gradient or skips_zeros)
    if conv.groups > 1 or shape is None or not convolution_flops(conv):
        return None
    tile_rows, vectors_per_row = shape

    # A layer's words pair up neighbouring input features, so it needs an even number that fills a vector of words.
    can_pair_terms = is_gradient or (conv.inputs % 2 == 0 and conv.inputs >= 2 * lanes)
    has_pairs = operand_dtype == "bf16" and machine.has_pairs and can_pair_terms
    # A panel has this many words for each of its columns, and a word has 4 bytes.
    panel_words = min(_MAX_PANEL_WORDS, _MAX_PANEL_BYTES // (4 * vectors_per_row * lanes))
    if not (is_gradient or operand_dtype):
        # These panels stream from the L2 cache, so they may be longer.
        panel_words *= 2
    # The sizes of a chunk and of a group are placeholders, until the tasks are planned below.
    blocking = GemmBlocking(
        _with_features_innermost(problem, is_gradient=is_gradient, sorts_taps=not (skips_zeros or operand_dtype)),
        lanes,
        vectors_per_row,
        tiles_per_chunk=1,
        panels_per_group=1,
        depth=2 * panel_words if has_pairs else panel_words,
        operand_dtype=operand_dtype,
        has_pairs=has_pairs,
        tile_rows=tile_rows,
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


def _tile_shape(columns: int, machine: Machine, *, has_fixed_rows: bool) -> tuple[int, int] | None:
    """Return the rows of a tile and its width in vectors, or None if the columns fill no tile.

    Of the shapes that fit the registers, it is the one whose last panel overlaps the least, and that loads the least.
    """
    lanes = machine.bits // 32
    if machine.registers == 32:
        shapes = [(TILE_ROWS, width) for width in (4, 3, 2)]
    else:
        shapes = [(TILE_ROWS, 2)] if has_fixed_rows else [(TILE_ROWS, 2), (4, 3)]
    return min(
        ((rows, width) for rows, width in shapes if width * lanes <= columns),
        key=lambda shape: round_up(columns, shape[1] * lanes) * (1 + 0.2 / shape[1] + 0.6 / shape[0]),
        default=None,
    )


def is_worth_skipping(kernel: GemmKernel) -> bool:
    """Return whether skipping zeros pays. It has been timed only with 256-bit vectors, so no other width uses it."""
    problem = kernel.blocking.problem
    min_columns = _MIN_SKIPPING_COLUMNS
    if isinstance(kernel, GemmGradientKernel):
        # A direct convolution uses each of its panels for all taps, so with several taps it is harder to beat.
        min_columns *= 1 if kernel.task_grid["tap"] == 1 else 2
        rows = problem.conv.batch
        terms = problem.count(problem.kernel_order) / problem.conv.outputs
    else:
        rows = _output_positions(problem)
        terms = kernel.mean_depth
    return (
        kernel.bits == 256
        and waste(kernel) <= (_MAX_16_BIT_WASTE if kernel.blocking.operand_dtype else _MAX_SKIPPING_WASTE)
        and problem.conv.outputs >= min_columns
        and rows >= _MIN_SKIPPING_ROWS
        and terms >= _MIN_SKIPPING_TERMS
    )


def suits_16_bit(kernel: GemmKernel) -> bool:
    """Return whether a kernel of 16-bit floats beats every direct convolution. The cost model knows only float32."""
    blocking = kernel.blocking
    conv = blocking.problem.conv
    is_gradient = isinstance(kernel, GemmGradientKernel)
    if waste(kernel) > _MAX_16_BIT_WASTE or (not is_gradient and _output_positions(blocking.problem) < _MIN_ROWS):
        return False
    # In a gradient, the convolution's batch is the layer's input features.
    fewest_features = min(conv.batch, conv.outputs) if is_gradient else conv.outputs
    # An input is converted again for each tap, and only many features make up for that.
    taps = math.prod(window.output if is_gradient else window.taps for window in conv.windows)
    return blocking.has_pairs or taps == 1 or fewest_features >= _MIN_TASK_COLUMNS


def _suits_gradient_kernel(problem: Problem) -> bool:
    """Return whether the convolution looks like the gradient of a layer's weights, by its layout and its windows."""
    input_innermost = innermost(problem.sizes, problem.input_order)
    if input_innermost == "c":
        return False
    has_few_outputs = math.prod(window.output for window in problem.conv.windows) <= MAX_TAPS
    return problem.is_kernel_gradient or (input_innermost == "n" and has_few_outputs)


def _with_features_innermost(problem: Problem, *, is_gradient: bool, sorts_taps: bool) -> Problem:
    """Return `problem` in the nearest layout that a GEMM kernel can take.

    With `sorts_taps`, a layer's kernel can pack weights that have their taps innermost.
    """
    input_order, weight_order, result_order = problem.orders
    # A layer's kernel can also pack weights that have the input features innermost, by transposing them.
    can_pack = innermost(problem.sizes, weight_order) == "c" or (sorts_taps and axis_outside_taps(problem))
    if is_gradient or not can_pack:
        weight_order = _move_innermost(weight_order, "f")
    input_order = _move_innermost(input_order, "n" if is_gradient else "c")
    return Problem(problem.conv, input_order, weight_order, _move_innermost(result_order, "f"))


def _move_innermost(order: Order, axis: str) -> Order:
    """Move an axis to the end of an order. If `g` stands just before it, they are one dimension, and move together."""
    moved = ("g", axis) if order[order.index(axis) - 1] == "g" else (axis,)
    return (*(other for other in order if other not in moved), *moved)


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
    if blocking.skips_zeros:
        columns = _WIDE_TASK_COLUMNS
        min_columns = 2 * _MIN_TASK_COLUMNS
        max_tiles = _MAX_SKIPPING_TILES
    else:
        _, block_words = ReductionSplit.largest_block(blocking)
        # Staged rows are converted again for each group, so those groups are wider.
        is_staged = blocking.operand_dtype and not blocking.has_pairs
        columns = min((2 if is_staged else 1) * _PACKED_WORDS // block_words, _MAX_TASK_COLUMNS)
        min_columns = _MIN_TASK_COLUMNS
        max_tiles = _MAX_SKIPPING_TILES if is_staged else _MAX_LAYER_TILES
    tiles = min(max_tiles, ceil_div(table_rows, blocking.tile_rows) + 1)
    target_tasks = _target_tasks(blocking)

    def kernel_with(columns: int, tiles: int) -> GemmConvKernel:
        panels = min(max(1, columns // blocking.panel_width), blocking.panel_count)
        sized = replace(blocking, tiles_per_chunk=tiles, panels_per_group=panels)
        return GemmConvKernel("f32", machine.bits, sized, examples)

    while kernel_with(columns, tiles).tasks < target_tasks // 2 and columns > min_columns:
        columns //= 2
    # Every chunk packs the weights again, so chunks shrink only if the tasks are still far too few.
    while kernel_with(columns, tiles).tasks < target_tasks // 4 and tiles > _MAX_SKIPPING_TILES // 3:
        tiles = tiles // 2 + 1
    return kernel_with(columns, tiles)


def _plan_gradient_tasks(blocking: GemmBlocking, machine: Machine) -> GemmGradientKernel:
    """Choose the chunks and groups of a gradient's kernel, and split its terms into parts if tasks are too few.

    The larger a task's block of the result is, the less it packs for each product. So it starts large, and shrinks
    while there are too few tasks.
    """
    problem = blocking.problem
    tiles = ceil_div(problem.conv.batch, TILE_ROWS)
    target_tasks = _target_tasks(blocking)
    # Each part writes a whole result, so parts suit only a result that is much smaller than the operands.
    x, cotangent, gradient = map(problem.count, problem.orders)
    terms = cotangent // problem.conv.outputs
    max_parts = max(
        1, min((x + cotangent) // (4 * gradient), terms // _MIN_PART_TERMS), (x + cotangent) // (8 * gradient)
    )
    sizes = [(_MAX_GRADIENT_TILES, _PACKED_TASK_COLUMNS)]
    if not blocking.skips_zeros:
        sizes = [
            (_MAX_GRADIENT_TILES, _WIDE_TASK_COLUMNS),
            *sizes,
            (_MAX_GRADIENT_TILES // 2, _PACKED_TASK_COLUMNS),
        ]
    for max_tiles, columns in sizes:
        # Take the fewest chunks that keep to the maximum, and spread the tiles evenly over them.
        sized = replace(
            blocking,
            tiles_per_chunk=ceil_div(tiles, ceil_div(tiles, max_tiles)),
            panels_per_group=min(columns // blocking.panel_width, blocking.panel_count),
        )
        kernel = GemmGradientKernel("f32", machine.bits, sized)
        kernel = replace(kernel, parts=min(ceil_div(target_tasks, kernel.tasks), max_parts))
        if kernel.tasks >= target_tasks // 2:
            break
    return kernel
