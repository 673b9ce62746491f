"""Which layers the dense kernels take, how they are cut up, and how long they take. Measured on a core with AVX2."""

from __future__ import annotations

import math
import operator
from dataclasses import replace

from hlopass.dialect_utils.tensor.sizes import ceil_div, round_up
from hlopass.passes.lib.conv.problem.task import Order, Problem
from hlopass.passes.lib.conv.problem.work import innermost
from hlopass.passes.lib.cpu.codegen.reach import flops_of
from hlopass.passes.lib.cpu.kernels.direct import estimate
from hlopass.passes.lib.cpu.kernels.gemm import skipping
from hlopass.passes.lib.cpu.kernels.gemm.gradient import PACKED_ROWS, GemmGradientKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.kernels.gemm.positions import MOST_TAPS, phase_sizes
from hlopass.passes.lib.cpu.kernels.gemm.product import ROWS, GemmBlocking
from hlopass.passes.lib.cpu.machine import Machine

Dense = GemmConvKernel | GemmGradientKernel
COMPILE_SECONDS = 0.04
# A panel stays in the first cache, or streams from the second. With a task's sums and its packed rows, which stay in
# the second, it takes about 500 KiB of the stack at most.
_DEPTH, _PANEL_BYTES = 256, 32 << 10
_LAYER_TILES, _GRADIENT_TILES = 34, 22
# Of a task. Rows that are packed should serve more columns.
_COLUMNS, _PACKED_COLUMNS, _LEAST_COLUMNS = 128, 256, 64
_TASKS, _LEAST_TASK_FLOPS = 16, 4e6
# A table of positions covers at least so many, if the batch has them. At most, it takes 16 MiB.
_LEAST_POSITIONS, _MOST_POSITIONS = 1536, 1 << 19
# Smaller weights stay in the first cache, where a nest is as fast and packs nothing. Its tiles also start and end
# sooner, so for sums of fewer terms it is as fast with four times the weights.
_LEAST_WEIGHTS, _LEAST_TERMS = 1 << 13, 128
_LEAST_GRADIENT_FEATURES, _LEAST_GRADIENT_VECTORS, _LEAST_ROWS = (64, 128), 4, 16
# The most that the overlap of ragged panels and tiles may add. A nest would have XLA convert narrow operands.
_MOST_WASTE, _MOST_NARROW_WASTE = 1.1, 1.4
# A tile's time over that of its multiply-adds; the same for pairs; to pack an element; to move one.
_OVERHEAD, _PAIRS, _PACK_SECONDS, _MOVE_SECONDS = 1.1, 0.55, 1e-10, 2e-11
# To skip zeros pays with so many columns, rows and terms of a block. With half of them zero, it takes this share.
_LEAST_SKIPPING, _SKIPPING = (128, 32, 48), 0.8


def dense_kernel(problem: Problem, machine: Machine, narrow: str, skips_zeros: bool = False) -> Dense | None:
    """For `problem` with its features moved innermost. `narrow` is the operands' type, unless that is float32."""
    conv, lanes = problem.conv, machine.bits // 32
    last = innermost(problem.sizes, problem.input_order)
    is_few = math.prod(window.output for window in conv.windows) <= MOST_TAPS
    is_gradient = last != "c" and (problem.is_kernel_gradient or (last == "n" and is_few))
    choices = [count for count in ((4, 3, 2) if machine.registers == 32 else (2,)) if count * lanes <= conv.outputs]
    if conv.groups > 1 or not choices or not flops_of(conv):
        return None
    vectors = min(choices, key=lambda count: round_up(conv.outputs, count * lanes) * (1 + 0.2 / count))
    has_pairs = (
        narrow == "bf16" and machine.has_pairs and (is_gradient or (conv.inputs % 2 == 0 and conv.inputs >= 2 * lanes))
    )
    depth = min(_DEPTH, _PANEL_BYTES // (4 * vectors * lanes)) * (1 + has_pairs)
    x, kernel, y = problem.orders
    is_transposed = not is_gradient and innermost(problem.sizes, kernel) == "c"
    orders = _ending(x, "n" if is_gradient else "c"), kernel if is_transposed else _ending(kernel, "f"), _ending(y, "f")
    blocks = GemmBlocking(Problem(conv, *orders), lanes, vectors, 1, 1, depth, narrow, has_pairs)
    if skips_zeros:
        # With ragged features, a block could have more terms than a row has bits.
        if conv.outputs < skipping.VECTORS * lanes or has_pairs or (conv.inputs % lanes and not is_gradient):
            return None
        blocks = replace(blocks, vectors=skipping.VECTORS, depth=skipping.TERMS, skips_zeros=True)
    if is_gradient:
        return _gradient(blocks, machine) if conv.batch >= PACKED_ROWS else None
    taps = math.prod(window.taps for window in conv.windows)
    is_small = _examples(problem) * _positions(problem) // conv.batch <= _MOST_POSITIONS
    return _layer(blocks, machine) if conv.inputs >= lanes and taps <= MOST_TAPS and is_small else None


def is_best(kernel: Dense) -> bool:
    """Whether it beats every nest, if no tensor has to be rearranged for it."""
    blocks, problem = kernel.blocks, kernel.blocks.problem
    if _waste(kernel) > (_MOST_NARROW_WASTE if blocks.narrow else _MOST_WASTE):
        return False
    conv, is_gradient = problem.conv, isinstance(kernel, GemmGradientKernel)
    if not is_gradient and _positions(problem) < _LEAST_ROWS:
        return False
    if blocks.skips_zeros:
        return _is_worth_skipping(kernel)
    features = sorted((conv.batch, conv.outputs)) if is_gradient else [conv.outputs]
    if blocks.narrow:
        # An input is widened again for each tap, and only many features make up for that.
        taps = math.prod(window.output if is_gradient else window.taps for window in conv.windows)
        return blocks.has_pairs or taps == 1 or features[0] >= _LEAST_COLUMNS
    if is_gradient:
        # Along several dimensions, a nest's panel serves many taps.
        least = _LEAST_GRADIENT_FEATURES if conv.rank > 1 else [_LEAST_GRADIENT_VECTORS * blocks.lanes] * 2
        return all(map(operator.ge, features, least))
    weights = problem.count(problem.kernel_order)
    return weights >= _LEAST_WEIGHTS * (1 if weights >= _LEAST_TERMS * conv.outputs else 4)


def seconds(kernel: Dense) -> float:
    """On one core, in the measure of a nest's estimate."""
    blocks, problem = kernel.blocks, kernel.blocks.problem
    products = estimate.least_seconds(problem, "", blocks.lanes, 4) * _waste(kernel) * _OVERHEAD
    weights, packed = kernel.elements[1], kernel.task_grid["chunk"]
    if isinstance(kernel, GemmGradientKernel):
        terms = flops_of(problem.conv) / 2 / problem.conv.batch / problem.conv.outputs
        packing = terms * (packed * problem.conv.outputs + blocks.groups * problem.conv.batch)
    else:
        packing = weights * packed * kernel.task_grid["examples"] / len(phase_sizes(problem, 1))
    products *= _PAIRS if blocks.has_pairs else _SKIPPING if blocks.skips_zeros else 1
    return products + packing * _PACK_SECONDS + sum(kernel.elements) * _MOVE_SECONDS


def _is_worth_skipping(kernel: Dense) -> bool:
    """With vectors of another width than 256 bits, it has not been timed."""
    problem = kernel.blocks.problem
    if isinstance(kernel, GemmGradientKernel):
        rows, terms = problem.conv.batch, problem.count(problem.kernel_order) / problem.conv.outputs
    else:
        rows, terms = _positions(problem), kernel.mean_depth
    return kernel.bits == 256 and all(map(operator.ge, (problem.conv.outputs, rows, terms), _LEAST_SKIPPING))


def _waste(kernel: Dense) -> float:
    blocks, conv = kernel.blocks, kernel.blocks.problem.conv
    rows = conv.batch if isinstance(kernel, GemmGradientKernel) else _positions(blocks.problem)
    covered = (
        round_up(rows, ROWS)
        if isinstance(kernel, GemmGradientKernel)
        else min(round_up(rows, ROWS), round_up(rows, ROWS - 1))
    )
    return blocks.all_panels * blocks.width / conv.outputs * covered / rows


def _positions(problem: Problem) -> int:
    return problem.conv.batch * math.prod(window.output for window in problem.conv.windows)


def _examples(problem: Problem) -> int:
    """Of a table of positions."""
    batch = problem.conv.batch
    least = ceil_div(_LEAST_POSITIONS * batch, _positions(problem))
    return next((count for count in range(least, min(batch, 8 * least)) if batch % count == 0), batch)


def _ending(order: Order, name: str) -> Order:
    """An op's groups stand just before the axis that they divide."""
    moved = ("g", name) if order[order.index(name) - 1] == "g" else (name,)
    return (*(other for other in order if other not in moved), *moved)


def _wanted_tasks(blocks: GemmBlocking) -> int:
    return max(1, min(_TASKS, int(flops_of(blocks.problem.conv) / _LEAST_TASK_FLOPS)))


def _layer(blocks: GemmBlocking, machine: Machine) -> GemmConvKernel:
    examples, each = _examples(blocks.problem), _positions(blocks.problem) // blocks.problem.conv.batch
    columns = _PACKED_COLUMNS if blocks.skips_zeros or (blocks.narrow and not blocks.has_pairs) else _COLUMNS
    tiles = min(_LAYER_TILES, ceil_div(examples * each, ROWS) + 1)

    def cut(columns: int, tiles: int) -> GemmConvKernel:
        panels = min(max(1, columns // blocks.width), blocks.all_panels)
        return GemmConvKernel("f32", machine.bits, replace(blocks, tiles=tiles, panels=panels), examples)

    while cut(columns, tiles).tasks < _wanted_tasks(blocks) // 2 and columns > _LEAST_COLUMNS << blocks.skips_zeros:
        columns //= 2
    while cut(columns, tiles).tasks < _wanted_tasks(blocks) // 4 and tiles > _LAYER_TILES // 3:
        tiles = tiles // 2 + 1
    return cut(columns, tiles)


def _gradient(blocks: GemmBlocking, machine: Machine) -> GemmGradientKernel:
    problem, tiles = blocks.problem, ceil_div(blocks.problem.conv.batch, ROWS)
    panels = min(_PACKED_COLUMNS // blocks.width, blocks.all_panels)
    most = _GRADIENT_TILES << blocks.skips_zeros
    blocks = replace(blocks, tiles=ceil_div(tiles, ceil_div(tiles, most)), panels=panels)
    kernel = GemmGradientKernel("f32", machine.bits, blocks)
    x, cotangent, y = map(problem.count, problem.orders)
    # Each part of the sum writes a whole result.
    parts = min(ceil_div(_wanted_tasks(blocks), kernel.tasks), (x + cotangent) // (8 * y))
    return replace(kernel, parts=max(1, parts))
