"""Which nodes of a block run in a region, and which ops stay with XLA."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.calls import inputs
from hlopass.dialect_utils.ir.ops import is_op
from hlopass.dialect_utils.tiling.ranges import RequiredRange, TileRange
from hlopass.passes.space_partition.graph import BlockOp, Graph, Node, ShardedValue, View, Wants
from hlopass.passes.space_partition.plan import ask, is_wanted, plan
from hlopass.passes.space_partition.propagation import is_scattered


@dataclass
class RegionSelection:
    chosen: set[Node | ShardedValue]
    """The nodes that run inside, and the tensors that are cut there."""
    staying: set[BlockOp] = field(default_factory=set)
    exits: dict[ir.Value, tuple[View, Wants]] = field(default_factory=dict)
    """The values that a region computes for the ops that stay."""

    def is_entered(self, held: ShardedValue) -> bool:
        return bool(held.demands) and not (held.node and (held.node.is_lazy or held.node in self.chosen))


def choose(graph: Graph, after_gathers: Collection[BlockOp]) -> RegionSelection:
    """Also plans the nodes. The graph's last step is the block's terminator.

    No result of the steps `after_gathers` leaves a region: if an op that stays reads one, its step stays too.
    """
    choice, needed, concatenated = RegionSelection(_chosen(graph)), set[ir.Value](), set[ir.Value]()
    for step in reversed(graph.steps):
        stays = step.must_run
        for value in filter(needed.__contains__, step.op.results):
            # XLA knows a roll only by a concatenation together with its slices.
            is_kept = step in after_gathers or (is_op(step.op, stablehlo.SliceOp) and value in concatenated)
            if (view := graph.views.get(value)) and not is_kept and _may_exit(view, choice):
                pairs = zip(view.held.cuts, view.shape, strict=True)
                wants = tuple(
                    RequiredRange.all(TileRange.even(cut.axes, n), n) if cut else RequiredRange.whole(n)
                    for cut, n in pairs
                )
                choice.exits[value] = view, wants
                ask(view, wants, step.op.location)
            else:
                stays = True
        for node in filter(is_wanted, reversed(step.nodes)):
            # What an op is spelt in exists nowhere else.
            choice.chosen.update([node] * (node.op != step.op and not node.is_lazy))
            if node.is_lazy or node in choice.chosen:
                plan(node)
            else:
                stays = True
        if stays or any(held.demands for held in step.given):
            choice.staying.add(step)
            needed.update(inputs(step.op))
            if is_op(step.op, stablehlo.ConcatenateOp):
                concatenated.update(step.op.operands)
    return choice


def _may_exit(view: View, choice: RegionSelection) -> bool:
    if not all(view.shape) or any(cut and is_scattered(cut, n) for cut, n in zip(view.cuts, view.shape, strict=True)):
        return False
    return view.held.node in choice.chosen or (view.held in choice.chosen and view.is_moved)


def _chosen(graph: Graph) -> set[Node | ShardedValue]:
    """All that tensors which are cut join to a spatial op, and the whole nodes after those."""
    neighbours: dict[Node | ShardedValue, list[Node | ShardedValue]] = {}
    pending: list[Node | ShardedValue] = []
    for item in (live := list(graph.live([]))):
        if isinstance(item, BlockOp):
            pending += [view.held for view in item.read if view.is_moved]
            continue
        pending += [item] * (item.is_spatial or any(view.is_moved for view in item.views))
        for held in (*item.results, *(view.held for view in item.views)):
            if any(held.cuts):
                neighbours.setdefault(held, []).append(item)
                neighbours.setdefault(item, []).append(held)
    chosen = set(pending)
    while pending:
        pending += (found := set(neighbours.get(pending.pop(), ())) - chosen)
        chosen |= found
    following = set(chosen)
    for node in reversed(live):
        if isinstance(node, Node) and node not in neighbours and any(v.held.node in following for v in node.views):
            following.add(node)
            chosen.update([node] * (not node.is_lazy))
    return chosen
