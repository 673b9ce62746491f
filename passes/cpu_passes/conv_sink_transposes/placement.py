"""Choosing the nodes that move, by a minimum cut that weighs the transposes saved against those at the borders.

All costs are in bytes that are transposed in one run of the module. A value is on a *border* if some of the nodes that
define and use it move and others do not, and it is then transposed once. A *region* here is a connected set of nodes
that move, and not an MLIR or a manual region.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

from jax.extend.mlir import ir

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.conv.op import Layout
from hlopass.dialect_utils.ir.min_cut import SINK, SOURCE, FlowEdge, sink_side
from hlopass.dialect_utils.loops.run_counts import RunCounter
from hlopass.passes.cpu_passes.conv_sink_transposes.convolutions import MIN_FEATURES, is_weight_gradient
from hlopass.passes.cpu_passes.conv_sink_transposes.nodes import LayoutNode
from hlopass.passes.cpu_passes.conv_sink_transposes.propagation import LayoutGraph
from hlopass.passes.lib.cpu.storage import size_in_bytes

# The figures below are from stacks of layers on AVX2, timed in both layouts. From this many input and output features
# on, a layer's kernel needs both activations channels last.
_WIDE_FEATURES = 32
# The share of a transpose of each activation that a layer saves by moving. For a wide layer it is just under 1, so that
# a layer on its own stays as it is. A narrower one can take its vectors along the positions instead.
_WIDE_SHARE = 0.95
_NARROW_SHARE = 0.5
# Channels last, a narrow layer whose features leave a vector part empty gains less. A pointwise one gains nothing
# then, nor with just one vector of features.
_RAGGED_SHARE = 0.25
# A depthwise layer with this many taps loses: 9x9 filters on 16 channels took 1.2 times as long channels last.
_MANY_TAPS = 25
_LARGE_FILTER_SHARE = -0.25


def saved_share(conv: Convolution, layout: Layout) -> float:
    """Return the share of a transpose of each activation that a convolution saves by having its features last.

    A layer that saves none, such as a network's first or a small depthwise one, follows its neighbours. Asking the
    planner about both layouts would be more exact, but would take twice as long to compile.
    """
    is_gradient = is_weight_gradient(layout)
    features = conv.batch if is_gradient else conv.inputs, conv.outputs
    taps = math.prod(window.output if is_gradient else window.taps for window in conv.windows)
    if min(features) >= _WIDE_FEATURES:
        return _WIDE_SHARE
    if min(features) < MIN_FEATURES:
        return _LARGE_FILTER_SHARE if max(features) == 1 and taps >= _MANY_TAPS else 0
    is_ragged = any(count < _WIDE_FEATURES and count % MIN_FEATURES for count in features)
    if taps == 1 and (is_ragged or max(features) == MIN_FEATURES):
        return 0
    return _RAGGED_SHARE if is_ragged else _NARROW_SHARE


class MovedRegion(NamedTuple):
    """Connected nodes that are to move."""

    nodes: list[LayoutNode]
    border_count: int
    """The number of values that are transposed on their way in or out."""


def choose_regions(
    graph: LayoutGraph, shares: Mapping[LayoutNode, float], counter: RunCounter, max_border_bytes: int
) -> list[MovedRegion]:
    """Return the regions that gain by moving.

    `shares` has the `saved_share` of each convolution that will get a kernel. No value of over `max_border_bytes` is
    put on a border. Of equal borders, those are taken that move the most, so that an activation stays with its layer.
    """
    runs_of_block: dict[ir.Block, int] = {}

    def transposed_bytes(value: ir.Value) -> int:
        """Return the cost of a transpose just after the definition of `value`."""
        block = value.owner if isinstance(value.owner, ir.Block) else value.owner.operation.block
        if block not in runs_of_block:
            runs_of_block[block] = counter.count_runs(block.operations[0])
        return size_in_bytes(value) * runs_of_block[block]

    savings = {}
    for node in graph.nodes:
        if count := node.saved_transposes(*node.views):
            savings[node] = count * transposed_bytes(node.slots[-1].value)
    # A layer and its gradients share the transpose of a value.
    readers = collections.Counter(slot.value for node in shares for slot in node.slots)
    for node, share in shares.items():
        savings[node] = share * sum(transposed_bytes(slot.value) / readers[slot.value] for slot in node.slots)

    # The source's side of the cut moves.
    vertices = {node: vertex for vertex, node in enumerate(graph.nodes, SINK + 1)}
    vertex_count = len(vertices) + SINK + 1
    edges = [
        FlowEdge(SOURCE, vertices[node], round(saving))
        if saving > 0
        else FlowEdge(vertices[node], SINK, round(-saving))
        for node, saving in savings.items()
    ]
    for value, movers in graph.movers.items():
        ends = list(dict.fromkeys(vertices[node] for node in movers))
        if len(movers) < graph.end_counts[value]:
            ends.append(SINK)
        cost = transposed_bytes(value) if size_in_bytes(value) <= max_border_bytes else None
        if len(ends) == 2:
            edges += [FlowEdge(ends[0], ends[1], cost), FlowEdge(ends[1], ends[0], cost)]
        elif len(ends) > 2:
            # All paths between the ends lead through one edge, so that the value is paid for once.
            entry, exit = vertex_count, vertex_count + 1
            vertex_count += 2
            edges.append(FlowEdge(entry, exit, cost))
            edges += [edge for end in ends for edge in (FlowEdge(end, entry, None), FlowEdge(exit, end, None))]
    staying = sink_side(edges, vertex_count)

    regions = _connected_regions(graph, [node for node in graph.nodes if vertices[node] not in staying])
    # The cut also moves what neither gains nor loses. And away from kernels, XLA may fuse the transposes that a region
    # would save, so there it must need none of its own.
    return [
        region
        for region in regions
        if sum(savings.get(node, 0) for node in region.nodes) > 0
        and (not region.border_count or any(node in shares for node in region.nodes))
    ]


def _connected_regions(graph: LayoutGraph, moving: list[LayoutNode]) -> list[MovedRegion]:
    """Group the nodes that move by the values that they share."""
    is_moving = set(moving)
    seen: set[LayoutNode] = set()
    regions = []
    for start in moving:
        if start in seen:
            continue
        seen.add(start)
        nodes = [start]
        is_border: dict[ir.Value, bool] = {}
        # The loop also visits the nodes that it appends.
        for node in nodes:
            for slot, view in zip(node.slots, node.views, strict=True):
                if view.span and slot.value not in is_border:
                    movers = [mover for mover in graph.movers[slot.value] if mover in is_moving]
                    is_border[slot.value] = len(movers) < graph.end_counts[slot.value]
                    nodes += [mover for mover in dict.fromkeys(movers) if mover not in seen]
                    seen.update(movers)
        regions.append(MovedRegion(nodes, sum(is_border.values())))
    return regions
