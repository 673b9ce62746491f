"""Count the work of a depthwise kernel, for the cost model of `kernels/cost_weights.py`."""

from __future__ import annotations

import math

from hlopass.passes.lib.conv.problem.work import Counts
from hlopass.passes.lib.cpu.codegen.footprint import convolution_flops, count_input_reads
from hlopass.passes.lib.cpu.kernels.cost_weights import L2_BYTES
from hlopass.passes.lib.cpu.kernels.depthwise.tiling import DepthwiseTiling


def run_counts(tiling: DepthwiseTiling, element_bytes: int) -> Counts:
    """Yield the counts that make up the running time of a layer's kernel, or of its gradient's."""
    problem = tiling.problem
    vectors = tiling.channels / tiling.lanes
    line_tiles = len(tiling.tile_outputs)
    tiles = tiling.examples * tiling.line_count * line_tiles
    # Each pair of an output line and an outer tap reads one line of the input.
    read_lines = tiling.examples * math.prod(map(count_input_reads, tiling.windows[:-1]))
    loads = read_lines * line_tiles * tiling.tile_span * vectors
    role = "gradient's " if tiling.is_gradient else ""
    yield "depthwise: products", convolution_flops(problem.conv) / 2 / tiling.lanes
    yield f"depthwise: {role}outer taps", read_lines * line_tiles * vectors
    yield "depthwise: colliding loads" if tiling.collides and not tiling.is_staged else "depthwise: loads", loads
    yield "depthwise: vectors of tiles", tiles * vectors
    yield "depthwise: tiles", tiles * tiling.blocks
    yield "depthwise: staged vectors", tiling.is_staged * problem.count(problem.input_order) / tiling.lanes
    bands = tiling.bands * (1 if tiling.is_gradient else tiling.examples)
    yield "depthwise: copied weights", bands * math.prod(window.taps for window in tiling.windows) * vectors
    sizes = (element_bytes * problem.count(order) for order in problem.orders)
    yield "depthwise: far bytes", sum(size for size in sizes if size > L2_BYTES)
