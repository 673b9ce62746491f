"""Fetching what a nest will touch next, in the order in which it lies in memory.

Tiles visit a chunk in strips, which a CPU's own prefetcher does not follow. Where that is what the time goes to, each
visit also asks for its share of the next chunk.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import Index, Value
from hlopass.passes.lib.cpu.codegen.vectors import Vectors
from hlopass.passes.lib.cpu.kernels.direct.schedule import INPUT, KERNEL, RESULT, Schedule

# A smaller tensor is likely to be in a near cache.
_LEAST_BYTES = 1 << 20
# With more multiply-adds than this for each element, the wait for memory is hidden anyway.
_MOST_REUSE, _MOST_GRADIENT_REUSE = 1024, 128


def prefetch(
    nest: Schedule, vectors: Vectors, buffers: Sequence[Value], chunk: Index, block: Index, visit: Index
) -> None:
    problem, conv = nest.problem, nest.problem.conv
    if conv.is_kernel_gradient:
        roles, step, grid, steps = (INPUT, KERNEL), block, nest.block_grid, float(math.prod(nest.block_grid.values()))
    else:
        roles, step, grid = (INPUT, RESULT), chunk, nest.tile_grid
        steps = math.prod(grid.values()) / nest.tiles_each
    products = (
        problem.count(problem.result_order)
        * problem.count(nest.summed)
        / math.prod(w.input_dilation for w in conv.windows)
    )
    walked = [name[1:] or name for name, count in grid.items() if count > 1 and " " not in name]
    most_reuse = _MOST_GRADIENT_REUSE if problem.is_kernel_gradient else _MOST_REUSE
    for role in roles:
        order, elements = problem.orders[role], problem.count(problem.orders[role])
        long = [name for name in order if problem.sizes[name] > 1]
        is_in_order = walked == [name[1:] or name for name in long[: len(walked)]]
        if not is_in_order or elements * vectors.size < _LEAST_BYTES or products > most_reuse * elements:
            continue
        # The input's window reaches past the place of the outputs.
        halos = (
            max(w.padded - max(w.output * w.stride, w.span) - w.low + 1, 0) // w.input_dilation for w in conv.windows
        )
        ahead = sum(halo * nest.strides[role][f"i{d}"] for d, halo in enumerate(halos))
        region = math.ceil(elements / steps)
        share = ceil_div(region, nest.tiles_each * nest.columns_each)
        vectors.prefetch(vectors.at(buffers[role], (step + 1) * region + visit * share + ahead), share)
