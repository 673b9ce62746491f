"""Backwards through a block: which cells each node computes, from what its readers want."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace

from jax.extend.mlir import ir

from hlopass.dialect_utils.tiling.ranges import DimSharding, IndexMap, RequiredRange, TileRange, hull, overlap
from hlopass.passes.lib.sharding_rules.rule import Factor, Kind
from hlopass.passes.space_partition.graph import Computed, Control, Graph, Node, View, Wants, longest


def ask(view: View, wants: Wants, location: ir.Location, fills_zeros: bool = False) -> None:
    """Readers ask from the last to the first, whose line of source the exchange then has."""
    view.held.demands[view.demand(wants, fills_zeros)] = location


def is_wanted(node: Node) -> bool:
    return any(held.demands for held in node.results)


def plan(node: Node, is_deep: bool = False) -> None:
    """Its readers must have asked."""
    if isinstance(node, Computed):
        _plan_computed(node, is_deep)
    elif isinstance(node, Control):
        for held in node.results:
            held.cover()
        for body in node.bodies:
            _plan_body(body, node.op.location, node.is_deep)
        node.wants = [held.cover() for held in node.entering]
        for view, wants in zip(node.views, node.wants, strict=True):
            ask(view, wants, node.op.location)


def _plan_body(graph: Graph, location: ir.Location, is_deep: bool) -> None:
    for held in graph.arguments:
        held.cover()
    for view, held in graph.outputs:
        ask(view, held.cover(), location)
    for node in (node for step in reversed(graph.steps) for node in reversed(step.nodes)):
        if is_wanted(node):
            plan(node, is_deep)


def _plan_computed(node: Computed, is_deep: bool) -> None:
    node.loops = {name: _loop(node, node.rule.factors[name], cut, is_deep) for name, cut in node.cuts.items()}
    for held in node.results:
        frame = enumerate(frame_of(node, node.loops, held.shape))
        held.frame = tuple(
            TileRange.even(node.scattered[a].axes, s.size) if a in node.scattered else s for a, s in frame
        )
    node.wants = wants_of(node, node.loops)
    for number, (view, wants) in enumerate(zip(node.views, node.wants, strict=True)):
        ask(view, wants, node.op.location, node.rule.fills.get(number, 0) is None)


def _loop(node: Computed, factor: Factor, cut: DimSharding, is_deep: bool) -> RequiredRange:
    everything = range(factor.length)
    if factor.kind is Kind.GATHERED:
        return RequiredRange(TileRange.even(cut.axes, factor.length), everything)
    if factor.kind is not Kind.FREE or factor.result is None:
        return RequiredRange(cut.cover(everything), everything, is_once=True)
    (axis, link), read, reached, wraps = factor.result, [], [], False
    for indices, wants in (demand for held in node.results for demand in held.demands):
        span, live, *_ = wants[axis]
        for part in (stretch.within(live.start, live.stop) for stretch in indices[axis].stretches):
            ends = part.source, part.source_of(part.stop - 1)
            read += [range(min(ends), max(ends) + 1)] * (part.start < part.stop)
        main = longest(indices[axis])
        near = link.indices(range(first := span.low + main.source - main.start, first + span.size))
        if span.step == link.cut(cut).step and main.step > 0 and abs(_within(cut, near) - cut.low) <= cut.step // 2:
            reached.append(near)
            turns = (abs(each.source - each.start - main.source + main.start) for each in indices[axis].stretches)
            wraps |= span.period > 0 or factor.length in turns
    # It lies where its readers do, if that is near, so that it need not be exchanged itself.
    low, live = _within(cut, hull(reached)) if reached else cut.low, link.indices(hull(read) or range(1))
    span = replace(cut, low=low).cover(live)
    if not is_deep or span.size < span.step:
        return RequiredRange(span, live)
    cells, is_ring = (
        hull([span.cells(0), *reached]),
        wraps and factor.length == cut.length and is_pointwise(node, factor),
    )
    return RequiredRange(
        TileRange(cut.axes, cut.step, cells.start, len(cells), factor.length * is_ring), everything if is_ring else live
    )


def is_pointwise(node: Computed, factor: Factor) -> bool:
    """Whether an index touches only that cell of each tensor, so that it may as well go round a ring."""
    reads = ((node.views[number].shape[axis], link) for number, (axis, link) in factor.operands.items())
    return factor.result is not None and factor.result[1] == IndexMap() and set(reads) <= {(factor.length, IndexMap())}


def _within(cut: DimSharding, cells: range) -> int:
    """The nearest start for a shard that lies in `cells`, or around them."""
    least, most = sorted((cells.start, cells.stop - cut.step))
    return max(least, min(cut.low, most))


def frame_of(node: Computed, loops: Mapping[Hashable, RequiredRange], shape: list[int]) -> tuple[TileRange, ...]:
    frame = [RequiredRange.whole(size).span for size in shape]
    for name, loop in loops.items():
        if result := node.rule.factors[name].result:
            frame[result[0]] = result[1].span(loop.span)
    return tuple(frame)


def wants_of(node: Computed, loops: Mapping[Hashable, RequiredRange]) -> list[Wants]:
    wants = [list(map(RequiredRange.whole, view.shape)) for view in node.views]
    for name, loop in loops.items():
        factor = node.rule.factors[name]
        for number, (axis, link) in factor.operands.items():
            cells, is_same = wants[number][axis].live, link == IndexMap()
            is_idle = is_same and not loop.is_once and len(cells) == factor.length
            live, is_filled = overlap(link.cells(loop.live), cells), number in node.rule.fills and not is_idle
            span = link.span(loop.span)
            if number in node.rule.boxes:
                box = node.rule.boxes[number][axis]
                span, live = span.around(box), overlap(live, box)
            wants[number][axis] = RequiredRange(span, live, loop.is_once and is_same, is_filled)
    return list(map(tuple, wants))
