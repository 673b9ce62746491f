"""Putting the chosen nodes of a block into manual regions, between the ops that stay."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from hlopass.dialect_utils.halo.shards import CurrentShard
from hlopass.dialect_utils.ir.calls import inputs, remap
from hlopass.dialect_utils.ir.ops import is_op
from hlopass.dialect_utils.sharding.manual_region import Dimensions, at_border
from hlopass.dialect_utils.sharding.mesh import Axes, count_shards
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import TileRange
from hlopass.passes.space_partition.build import Builder
from hlopass.passes.space_partition.context import ModuleContext
from hlopass.passes.space_partition.graph import BlockOp, Computed, Graph, ShardedValue
from hlopass.passes.space_partition.selection import RegionSelection


@dataclass(eq=False)
class _Region:
    block: ir.Block
    location: ir.Location
    entries: list[tuple[Callable[[], Tensor], Dimensions]] = field(default_factory=list)
    """For each argument, what builds its operand."""
    exits: list[tuple[Tensor, Dimensions]] = field(default_factory=list)
    replaced: dict[int, ir.Value] = field(default_factory=dict)
    """By the number of an exit, the block's value that it stands for."""
    indices: dict[Axes, Tensor] = field(default_factory=dict)
    results: list[ir.Value] = field(default_factory=list)

    def enter(self, operand: Callable[[], Tensor], dimensions: Dimensions, shape: list[int], number: ir.Type) -> Tensor:
        self.entries.append((operand, dimensions))
        return Tensor(self.block.add_argument(ir.RankedTensorType.get(shape, number), self.location))


class Rewriter:
    """An op that stays waits for the end of the region whose result it reads. A region ends only when it needs one."""

    def __init__(self, program: ModuleContext, graph: Graph, choice: RegionSelection, location: ir.Location) -> None:
        self._program, self._graph, self._choice, self._location = program, graph, choice, location
        self._builder = Builder(CurrentShard(program.devices, self._index), program.fence)
        self._region = _Region(program.new_block(), location)
        self._order: list[ir.OpView | _Region] = []
        self._waiting: list[ir.OpView] = []
        self._late: set[ir.Value] = set()

    def rewrite(self) -> list[ir.OpView]:
        """Returns the regions. The ops that do not stay are left in the block, with no use but by each other."""
        *steps, end = self._graph.steps
        for held in self._graph.captures:
            self._enter(held)
        for step in steps:
            self._step(step)
        self._close()
        regions = [item for item in self._order if isinstance(item, _Region)]
        self._hand_on(regions)
        for item in self._order:
            if isinstance(item, _Region):
                with ir.InsertionPoint(end.op), self._location:
                    self._finish(item)
            else:
                item.move_before(end.op)
        return [region.results[0].owner for region in regions if region.results]

    def _step(self, step: BlockOp) -> None:
        if step in self._choice.staying:
            if self._late.isdisjoint(inputs(step.op)):
                self._order.append(step.op)
            else:
                self._waiting.append(step.op)
                self._late.update(step.op.results)
        for held in step.given:
            self._enter(held)
        for node in step.nodes:
            if node in self._choice.chosen:
                with ir.InsertionPoint(self._region.block):
                    self._builder.build(node)
            else:
                for held in node.results:
                    self._enter(held)
        for value in filter(self._choice.exits.__contains__, step.op.results):
            view, wants = self._choice.exits[value]
            self._region.replaced[len(self._region.exits)] = value
            with ir.InsertionPoint(self._region.block), step.op.location:
                self._region.exits.append((self._builder.read(view, wants), [want.span.axes for want in wants]))
            self._late.add(value)

    def _enter(self, held: ShardedValue) -> None:
        if not self._choice.is_entered(held):
            return
        if held.value in self._late:
            self._close()
        pairs = zip(held.cuts, held.shape, strict=True)
        held.frame = tuple(
            TileRange.even(cut.axes, size) if cut else TileRange((), size, 0, size) for cut, size in pairs
        )

        def padded() -> Tensor:
            return at_border(Tensor(held.value), [span.size * span.shards for span in held.frame])

        dimensions, shape = [span.axes for span in held.frame], [span.size for span in held.frame]
        with ir.InsertionPoint(self._region.block):
            x = self._region.enter(padded, dimensions, shape, held.value.type.element_type)
            is_padded = any(span.size * span.shards != size for span, size in zip(held.frame, held.shape, strict=True))
            if is_op(held.value.owner, stablehlo.RngBitGeneratorOp) and (is_padded or self._reaches_halo(held)):
                # XLA makes all the noise and then slices it. Unless that slice has one reader, it stores all of it.
                with self._location:
                    x = self._program.fence(x)
            self._builder.give(held, x)

    def _reaches_halo(self, source: ShardedValue) -> bool:
        """Tells whether some op of this block reads nearby cells of a tensor that is computed from `source`."""
        reached = {source}
        for node in (node for step in self._graph.steps for node in step.nodes if isinstance(node, Computed)):
            if views := [view for view in node.views if view.held in reached]:
                if node.is_spatial or any(view.is_moved for view in views):
                    return True
                reached.update(node.results)
        return any(view.is_moved and view.held in reached for view, _ in self._choice.exits.values())

    def _index(self, axes: Axes) -> Tensor:
        region, number = self._region, ir.IntegerType.get_signless(32)
        if axes not in region.indices:
            index = region.enter(lambda: Tensor.iota([count_shards(axes)], 0, number), [axes], [1], number)
            # It is first asked for inside some op of the region, or of a loop there.
            with ir.InsertionPoint.at_block_begin(region.block):
                region.indices[axes] = index.reshape(())
        return region.indices[axes]

    def _close(self) -> None:
        self._order += [self._region, *self._waiting]
        self._region, self._waiting, self._late = _Region(self._program.new_block(), self._location), [], set()
        self._builder.forget_lazy()

    def _hand_on(self, regions: list[_Region]) -> None:
        """What a later region reads of an earlier one crosses as it is, with a first dimension for the devices."""
        mesh, sources = self._program.devices.mesh, {region.block: region for region in regions}
        handed: dict[ir.Value, int] = {}
        for region in regions[1:]:
            used = dict.fromkeys([*inputs(region.block.owner), *(x.value for x, _ in region.exits)])
            copies = {}
            for value in used:
                owner = value.owner
                if (source := sources[owner if isinstance(owner, ir.Block) else owner.operation.block]) is region:
                    continue
                x, dimensions = Tensor(value), [mesh.refine([]), *[()] * value.type.rank]
                if value not in handed:
                    handed[value] = len(source.exits)
                    with ir.InsertionPoint(source.block), self._location:
                        source.exits.append((x.reshape([1, *x.shape]), dimensions))

                def result(source: _Region = source, number: int = handed[value]) -> Tensor:
                    return Tensor(source.results[number])

                with ir.InsertionPoint.at_block_begin(region.block), self._location:
                    copies[value] = (
                        region.enter(result, dimensions, [1, *x.shape], x.element_type).reshape(x.shape).value
                    )
            remap(region.block.owner, copies)
            region.exits = [(Tensor(copies.get(x.value, x.value)), dimensions) for x, dimensions in region.exits]

    def _finish(self, region: _Region) -> None:
        if not region.exits:
            return
        results = [
            (
                ir.RankedTensorType.get(
                    [n * count_shards(a) for n, a in zip(x.shape, cut, strict=True)], x.element_type
                ),
                cut,
            )
            for x, cut in region.exits
        ]
        op = self._program.devices.manual_op([(operand().value, cut) for operand, cut in region.entries], results)
        region.block.append_to(op.body)
        with ir.InsertionPoint(op.body.blocks[0]):
            sdy.ReturnOp([x.value for x, _ in region.exits])
        region.results = list(op.results)
        for number, value in region.replaced.items():
            x, wanted = (
                at_border(Tensor(region.results[number]), value.type.shape),
                self._program.exit_dimensions(value),
            )
            # The ops that stay are then partitioned as in stock JAX, which is what the prices took for granted.
            if wanted is not None and list(wanted) != list(region.exits[number][1]):
                x = self._program.devices.constrain(x, wanted)
            value.replace_all_uses_with(x.value)
