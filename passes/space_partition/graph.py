"""A block of ops as the pass sees it: tensors that shards hold, views of them, and the nodes that compute them."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from jax.extend.mlir import ir

from hlopass.dialect_utils.indexing.axis import AffinePiece, AxisMap
from hlopass.dialect_utils.ir.calls import has_effect, reached_ops
from hlopass.dialect_utils.tiling.ranges import DimSharding, RequiredRange, TileRange
from hlopass.passes.lib.sharding_rules.rule import ShardingRule

Cuts = tuple[DimSharding | None, ...]
Wants = tuple[RequiredRange, ...]


class Demand(NamedTuple):
    """A reader of a tensor that is held. Along an axis that is not cut, it takes all."""

    indices: tuple[AxisMap, ...]
    wants: Wants


@dataclass(eq=False)
class ShardedValue:
    """A tensor that a node computes or, with none, that a block is given."""

    value: ir.Value
    cuts: Cuts
    node: Node | None = None
    partial: frozenset[int] = frozenset()
    """The axes along which a cell is the sum of what all shards have of it."""
    frame: tuple[TileRange, ...] = ()
    """What each shard has, once that is planned."""
    demands: dict[Demand, ir.Location] = field(default_factory=dict)
    is_updated_in_place: bool = False

    @cached_property
    def shape(self) -> list[int]:
        return self.value.type.shape

    @cached_property
    def view(self) -> View:
        return View(self, tuple(map(AxisMap.identity, self.shape)))

    def cover(self) -> Wants:
        """Settles on a frame that has every cell."""
        pairs = list(zip(self.cuts, self.shape, strict=True))
        wants = tuple(
            RequiredRange.all(cut.cover(range(size)), size) if cut else RequiredRange.whole(size) for cut, size in pairs
        )
        self.frame = tuple(want.span for want in wants)
        return wants


class View(NamedTuple):
    """Slices, pads of zeros, reversals and concatenations of one tensor. They move nothing until they are read."""

    held: ShardedValue
    indices: tuple[AxisMap, ...]

    @property
    def shape(self) -> list[int]:
        return [axis.size for axis in self.indices]

    @property
    def cuts(self) -> Cuts:
        return tuple(cut and _seen(cut, axis) for cut, axis in zip(self.held.cuts, self.indices, strict=True))

    @property
    def is_moved(self) -> bool:
        """Whether its cells lie elsewhere along an axis that is cut. To pick one cell is no move."""
        triples = zip(self.held.cuts, self.indices, self.held.view.indices, strict=True)
        return any(cut and axis.size > 1 and axis != unmoved for cut, axis, unmoved in triples)

    def demand(self, wants: Wants, fills_zeros: bool) -> Demand:
        asked = (
            want._replace(is_filled=want.is_filled and fills_zeros) if cut else RequiredRange.whole(axis.size)
            for want, cut, axis in zip(wants, self.held.cuts, self.indices, strict=True)
        )
        return Demand(self.indices, tuple(asked))


def longest(indices: AxisMap) -> AffinePiece:
    return max(indices.stretches, key=lambda stretch: stretch.stop - stretch.start, default=AffinePiece(0, 0, 0))


def _seen(cut: DimSharding, indices: AxisMap) -> DimSharding:
    main = longest(indices)
    low = cut.low - main.source if main.step > 0 else main.source + 1 - cut.low - cut.length
    return DimSharding(cut.axes, cut.step, main.start + low).fitted(indices.size)


@dataclass(eq=False, kw_only=True)
class Node:
    op: ir.OpView
    views: list[View]
    results: list[ShardedValue] = field(default_factory=list)
    is_spatial: bool = False
    """Whether it reaches along an axis that is cut. Only such a node is a reason for a region."""
    depth: int = 0
    """Of a lazy node: how many lie on the longest way to it, with itself."""
    work: int = 0
    """Of a lazy node: how many ops each of its cells takes."""
    wants: list[Wants] = field(default_factory=list)
    """Of each view, once the node is planned."""

    @property
    def is_lazy(self) -> bool:
        """Whether it is cheap, and no operand is cut. Each reader then computes the part that it wants."""
        return self.depth > 0


@dataclass(eq=False, kw_only=True)
class Computed(Node):
    rule: ShardingRule
    cuts: dict[Hashable, DimSharding]
    """Of the rule's factors."""
    scattered: dict[int, DimSharding] = field(default_factory=dict)
    """The axes of the result that its sum is cut along."""
    loops: dict[Hashable, RequiredRange] = field(default_factory=dict)


@dataclass(eq=False, kw_only=True)
class Control(Node):
    """A loop, a conditional or a barrier. What crosses its border has a frame that no reader changes."""

    entering: list[ShardedValue]
    """For each view: the op's operands, and then what its bodies capture."""
    operand_count: int
    bodies: list[Graph]
    has_lanes: bool = False
    """Whether a trip changes nothing on a shard whose own lanes have all finished."""
    is_deep: bool = False
    """Whether its body computes on halos, in place of exchanging them."""
    runs_alone: bool = False
    """Once it is built: whether each device ends it on its own."""


@dataclass(eq=False)
class BlockOp:
    """An op of the block. It has no node if it is a view, and several if it is spelt in simpler ops."""

    op: ir.OpView
    nodes: list[Node] = field(default_factory=list)
    reason: str | None = None
    """Why it has no rule."""
    given: list[ShardedValue] = field(default_factory=list)
    """Its results, if it has no rule."""
    read: list[View] = field(default_factory=list)
    """Its operands, if it has no rule."""

    @property
    def must_run(self) -> bool:
        return self.reason is not None and (not len(self.op.results) or any(map(has_effect, reached_ops(self.op))))


@dataclass(eq=False)
class Graph:
    steps: list[BlockOp] = field(default_factory=list)
    views: dict[ir.Value, View] = field(default_factory=dict)
    arguments: list[ShardedValue] = field(default_factory=list)
    """What a body is passed."""
    captures: dict[ShardedValue, View | None] = field(default_factory=dict)
    """All else that comes from outside the block, and for a body its view in the graph around it."""
    outputs: list[tuple[View, ShardedValue]] = field(default_factory=list)
    """What a body returns, and a tensor whose frame it must have."""

    def nodes(self) -> Iterator[Node]:
        """Yields each node, and then those in its bodies."""
        for node in (node for step in self.steps for node in step.nodes):
            yield node
            for body in node.bodies if isinstance(node, Control) else ():
                yield from body.nodes()

    def live(self, read: Sequence[View]) -> Iterator[Node | BlockOp]:
        """Backwards, the nodes and the ops with no rule that `read` or an effect depends on."""
        needed = {view.held for view in read}
        for step in reversed(self.steps):
            if step.must_run or not needed.isdisjoint(step.given):
                needed.update(view.held for view in step.read)
                yield step
            for node in reversed(step.nodes):
                if not needed.isdisjoint(node.results):
                    needed.update(view.held for view in node.views)
                    yield node
