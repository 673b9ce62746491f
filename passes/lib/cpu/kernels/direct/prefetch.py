"""Prefetch what a direct convolution will access next, in the order in which it is laid out in memory.

Tiles visit a chunk strip by strip, a pattern that the CPU's own prefetcher does not follow. So if a kernel is bound by
memory, each visit of a tile also prefetches an equal share of the next chunk. A kernel gradient streams through its
operands by blocks of the reduction, so it prefetches the next block instead.

`schedule.py` has the loop nest. A *tile* is the piece of the result that is held in registers, a *strip* is all tiles
with the same columns, and a *chunk* is as many tiles as fit into a cache. A *block* is a part of the reduction over the
input features and the taps. A tensor's *role* is `INPUT`, `KERNEL` (the weights) or `RESULT`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import Index, Value
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels.direct.schedule import INPUT, KERNEL, RESULT, Schedule

# A smaller tensor is likely to be in a cache already.
_MIN_BYTES = 1 << 20
# With more multiply-adds than this for each element of a tensor, arithmetic hides the wait for memory anyway.
_MAX_REUSE = 1024
_MAX_GRADIENT_REUSE = 128


def prefetch_ahead(
    schedule: Schedule, vectors: VectorBuilder, buffers: Sequence[Value], chunk: Index, block: Index, visit: Index
) -> None:
    """Emit one tile's share of the prefetches, for each large tensor that the kernel streams through.

    `buffers` are indexed by role. `visit` counts the tiles that the task has done in this `chunk` and `block`.
    """
    problem = schedule.problem
    windows = problem.conv.windows
    # A *stage* is the unit that is prefetched as a whole: a block or a chunk.
    if problem.is_kernel_gradient:
        roles = INPUT, KERNEL
        grid = schedule.block_grid
        stage = block
        stages = float(schedule.block_count)
        max_reuse = _MAX_GRADIENT_REUSE
    else:
        roles = INPUT, RESULT
        grid = schedule.tile_grid
        stage = chunk
        stages = schedule.tile_count / schedule.tiles_per_chunk
        max_reuse = _MAX_REUSE
    products = problem.count(problem.result_order) * problem.count(schedule.reduction_axes)
    useful_products = products / math.prod(window.input_dilation for window in windows)
    # These are the dimensions along which the stages advance, outermost first. A grid's axis such as "o1 phase" only
    # interleaves the tiles along `o1`, and is no axis of a tensor.
    traversed = [_dimension(axis) for axis, count in grid.items() if count > 1 and not axis.endswith(" phase")]

    # The windows of a stage read the input beyond the stage's own positions, so the prefetches run ahead by about as
    # much along each dimension. The stages advance over the outputs, or over the taps in a kernel gradient, hence the
    # inner `max`. What the padded input has beyond those, less the low padding, is the overhang. One position more is
    # added, so 3 taps with a padding of 1 give 2.
    halos = [
        max(window.padded - max(window.output * window.stride, window.span) - window.low + 1, 0)
        // window.input_dilation
        for window in windows
    ]
    for role in roles:
        order = problem.orders[role]
        elements = problem.count(order)
        # A stage is one contiguous piece of the tensor only if the loops traverse its outermost axes, in order.
        layout = [_dimension(axis) for axis in order if problem.sizes[axis] > 1]
        if traversed != layout[: len(traversed)]:
            continue
        if elements * vectors.element_bytes < _MIN_BYTES or useful_products > max_reuse * elements:
            continue
        # Only the input has the axes `i0`, `i1` and so on. In the other tensors their strides, and this offset, are 0.
        halo_offset = sum(halo * schedule.strides[role][f"i{dimension}"] for dimension, halo in enumerate(halos))
        stage_size = math.ceil(elements / stages)
        share = ceil_div(stage_size, schedule.tiles_per_chunk * schedule.strips_per_task)
        vectors.prefetch(vectors.at(buffers[role], (stage + 1) * stage_size + visit * share + halo_offset), share)


def _dimension(axis: str) -> str:
    """Return a name that the axes of one spatial dimension share: `i1`, `w1` and `o1` give `1`, and `n` stays `n`."""
    return axis[1:] or axis
