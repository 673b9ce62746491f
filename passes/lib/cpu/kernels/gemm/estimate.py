"""Count the work of an implicit GEMM kernel, for the cost model of `kernels/cost_weights.py`.

A *visit* is one tile's work on one panel and one block. The package's docstring has the other terms.
"""

from __future__ import annotations

import math
from typing import cast

from hlopass.dialect_utils.tensor.sizes import ceil_div, round_up
from hlopass.passes.lib.conv.problem.work import Counts
from hlopass.passes.lib.cpu.codegen.footprint import convolution_flops
from hlopass.passes.lib.cpu.kernels.cost_weights import L2_BYTES
from hlopass.passes.lib.cpu.kernels.gemm.gradient import GemmGradientKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.kernels.gemm.positions import phase_sizes
from hlopass.passes.lib.cpu.kernels.gemm.reduction import ReductionSplit, axis_outside_taps

# The share of the products' time that remains with bfloat16 pairs, and with skipping if half of the inputs are zero.
_PAIRS_FACTOR = 0.55
_SKIPPING_FACTOR = 0.8


def waste(kernel: GemmConvKernel | GemmGradientKernel) -> float:
    """Return the work that the kernel does over the work that is needed. Panels of 16 on 40 columns make it 1.2."""
    blocking = kernel.blocking
    conv = blocking.problem.conv
    if isinstance(kernel, GemmGradientKernel):
        rows = conv.batch
        computed_rows = round_up(rows, blocking.tile_rows)
    else:
        # A layer's tiles may also be one row shorter.
        rows = sum(phase_sizes(blocking.problem, kernel.examples))
        computed_rows = min(round_up(rows, blocking.tile_rows), round_up(rows, blocking.tile_rows - 1))
    return blocking.panel_count * blocking.panel_width / conv.outputs * computed_rows / rows


def run_counts(kernel: GemmConvKernel | GemmGradientKernel) -> Counts:
    """Yield the counts that make up the kernel's running time."""
    blocking = kernel.blocking
    problem = blocking.problem
    factor = _PAIRS_FACTOR if blocking.has_pairs else _SKIPPING_FACTOR if blocking.skips_zeros else 1
    yield "gemm: products", convolution_flops(problem.conv) / 2 / blocking.lanes * waste(kernel) * factor
    yield "gemm: tasks", kernel.tasks
    x_bytes, second_bytes, result_bytes = (4 * problem.count(order) for order in problem.orders)
    yield "gemm: far bytes read", sum(size for size in (x_bytes, second_bytes) if size > L2_BYTES)
    yield "gemm: far bytes written", result_bytes if result_bytes > L2_BYTES else 0
    yield from _gradient_counts(kernel) if isinstance(kernel, GemmGradientKernel) else _layer_counts(kernel)


def _layer_counts(kernel: GemmConvKernel) -> Counts:
    """Yield the overheads of a layer's tiles, and the packing of its weights."""
    blocking = kernel.blocking
    problem = blocking.problem
    conv = problem.conv
    taps, tap_blocks, _, feature_blocks = cast(tuple[int, ...], ReductionSplit.plan(blocking))
    phases = phase_sizes(problem, conv.batch)
    tiles = sum(phases) / blocking.tile_rows
    # A tile uses the taps of its own phase only.
    tile_taps = tiles * feature_blocks * taps / len(phases)
    yield "gemm: visits", tiles * blocking.panel_count * feature_blocks * max(1, tap_blocks / len(phases))
    yield "gemm: visited taps", tile_taps * blocking.panel_count
    yield "gemm: located taps", tile_taps * blocking.group_count
    words = math.gcd(conv.inputs, 4)
    yield "gemm: trips", tile_taps / feature_blocks * blocking.panel_count * conv.inputs / words

    # Each chunk packs the weights that its phase uses.
    grid = kernel.task_grid
    vectors = grid["examples"] * grid["chunk"] * problem.count(problem.kernel_order) / blocking.lanes / len(phases)
    _, weight_strides, _ = problem.strides
    if axis_outside_taps(problem):
        yield "gemm: sorted vectors", vectors * len(phases)
    else:
        yield "gemm: transposed vectors" if weight_strides["f"] > 1 else "gemm: copied vectors", vectors


def _gradient_counts(kernel: GemmGradientKernel) -> Counts:
    """Yield the packing of a gradient's two operands. Each chunk packs all the columns, and each group all the rows."""
    blocking = kernel.blocking
    conv = blocking.problem.conv
    grid = kernel.task_grid
    terms = convolution_flops(conv) / 2 / conv.batch / conv.outputs
    tiles = ceil_div(conv.batch, blocking.tile_rows)
    yield "gemm: located terms", terms * grid["chunk"] * grid["group"]
    yield "gemm: packed words of tiles", terms * tiles * grid["group"]
    yield "gemm: packed vectors of panels", terms * grid["chunk"] * blocking.panel_count * blocking.vectors_per_row
    blocks = max(terms / blocking.depth, grid["tap"] * grid["part"])
    yield "gemm: visits", blocks * tiles * blocking.panel_count
