"""Building the nodes of a planned graph, as one shard runs them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.halo import exchange
from hlopass.dialect_utils.halo.routes import route_for
from hlopass.dialect_utils.halo.shards import CurrentShard
from hlopass.dialect_utils.ir.calls import nested_ops
from hlopass.dialect_utils.ir.ops import is_op, replace_op
from hlopass.dialect_utils.loops.collective import COLLECTIVES
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import IndexMap, RequiredRange
from hlopass.passes.lib.conv.target import Fence
from hlopass.passes.lib.sharding_rules.rule import Kind, LocalOp
from hlopass.passes.space_partition.graph import Computed, Control, Graph, Node, ShardedValue, View, Wants
from hlopass.passes.space_partition.plan import frame_of, is_pointwise, is_wanted, wants_of


class Builder:
    def __init__(self, shards: CurrentShard, fence: Fence) -> None:
        self._shards, self._fence = shards, fence
        self._served: dict[ShardedValue, dict[Hashable, Tensor]] = {}
        self._lazy: dict[Hashable, Tensor] = {}

    def forget_lazy(self) -> None:
        self._lazy.clear()

    def give(self, held: ShardedValue, x: Tensor) -> None:
        """`x` is the shard's frame of it."""
        if held.is_updated_in_place and held.node and len(held.demands) > 1:
            # XLA would otherwise compute it anew for each row that an update reads, and store its inputs for that.
            x = Tensor(stablehlo.optimization_barrier([x.value]))
        axes = [
            axis
            for axis, (span, unmoved) in enumerate(zip(held.frame, held.view.indices, strict=True))
            if axis in held.partial
            or any(
                d.wants[axis].span != span or d.wants[axis].is_filled or d.indices[axis] != unmoved
                for d in held.demands
            )
        ]
        readers = [
            exchange.HaloConsumer(
                d, place, {a: route_for(held.frame[a], a in held.partial, d.indices[a], d.wants[a]) for a in axes}
            )
            for d, place in reversed(held.demands.items())
        ]
        self._served[held] = exchange.serve(x, readers, self._shards)

    def read(self, view: View, wants: Wants, fill: Tensor | None = None) -> Tensor:
        """Without a `fill`, what is to be filled gets zeros."""
        held, node = view.held, view.held.node
        if isinstance(node, Computed) and node.is_lazy:
            x, done = self._computed_for(node, wants)
        else:
            x = self._served[held][view.demand(wants, fill is None and any(want.is_filled for want in wants))]
            done = {axis for axis, cut in enumerate(held.cuts) if cut}
        for axis, want in enumerate(wants):
            if want.span.axes and axis not in done:
                x = self._shards.share(x, axis, want.span)
        for axis, want in enumerate(wants):
            if want.is_filled and (fill or not held.cuts[axis]):
                x = self._shards.filled(x, axis, want, fill or Tensor.full((), 0, x.element_type))
        return x

    def build(self, node: Node) -> None:
        if node.is_lazy or not is_wanted(node):
            return
        with node.op.location:
            if isinstance(node, Control):
                results = self._control(node)
            else:
                assert isinstance(node, Computed)
                results = self._computed(node, node.loops, node.wants)
            for held, x in zip(node.results, results, strict=True):
                self.give(held, x)

    def _computed_for(self, node: Computed, wants: Wants) -> tuple[Tensor, set[int]]:
        """A lazy node, and the axes along which it could be cut as wanted."""
        loops, done = {}, set()
        for name, factor in node.rule.factors.items():
            span = wants[factor.result[0]].span if factor.result and factor.result[1] == IndexMap() else None
            if factor.result and span and span.axes and (not span.period or is_pointwise(node, factor)):
                loops[name] = RequiredRange.all(span, factor.length)
                done.add(factor.result[0])
        if (key := (node, *loops.items())) not in self._lazy:
            with node.op.location:
                (self._lazy[key],) = self._computed(node, loops, wants_of(node, loops))
        return self._lazy[key], done

    def _computed(
        self, node: Computed, loops: Mapping[Hashable, RequiredRange], wants: Sequence[Wants]
    ) -> list[Tensor]:
        rule, operands = node.rule, dict[int, Tensor]()
        # A fill comes after the operand that it is for.
        for number in reversed(range(len(wants))):
            fill = rule.fills.get(number)
            operands[number] = self.read(node.views[number], wants[number], None if fill is None else operands[fill])
            if number in rule.boxes and node.views[0].held.node:
                # JAX 0.10 ignores the barrier in `give`. A patch that it cannot fuse has the same effect.
                operands[number] = self._fence(operands[number])
        shape = [span.size for span in frame_of(node, loops, node.results[0].shape)]
        spans = {name: loop.span for name, loop in loops.items()}
        results = rule.build(LocalOp(node.op, list(reversed(operands.values())), spans, shape, self._shards))
        summed = {axis for name, span in spans.items() if rule.factors[name].kind is Kind.SUMMED for axis in span.axes}
        for axis, cut in node.scattered.items():
            results, summed = [self._shards.devices.reduce_scatter(results[0], cut.axes, axis)], summed - set(cut.axes)
        return [self._shards.total(x, tuple(sorted(summed)), rule.reducer) if summed else x for x in results]

    def _control(self, node: Control) -> list[Tensor]:
        entered = dict(enumerate(map(self.read, node.views, node.wants)))
        operands = [entered[number].value for number in range(node.operand_count)]
        captured = {held: entered[number] for number, held in enumerate(node.entering) if number >= node.operand_count}
        op = ir.Operation.create(
            node.op.operation.name, list(map(_local_type, node.results)), operands, regions=len(node.bodies)
        )
        for body, region in zip(node.bodies, op.regions, strict=True):
            with ir.InsertionPoint(block := region.blocks.append(*map(_local_type, body.arguments))):
                given = dict(zip(body.arguments, map(Tensor, block.arguments), strict=True))
                self._body(body, given | {held: captured[held] for held in body.captures if held in captured})
        node.runs_alone = node.has_lanes and _let_run_alone(op.opview)
        return list(map(Tensor, op.results))

    def _body(self, graph: Graph, given: Mapping[ShardedValue, Tensor]) -> None:
        for held, x in given.items():
            self.give(held, x)
        for step in graph.steps:
            for node in step.nodes:
                self.build(node)
        stablehlo.return_([self.read(view, held.cover()).value for view, held in graph.outputs])


def _local_type(held: ShardedValue) -> ir.Type:
    return ir.RankedTensorType.get([span.size for span in held.frame], held.value.type.element_type)


def _let_run_alone(loop: ir.OpView) -> bool:
    """Drops the all-reduce that ends the condition. Any other collective would wait for devices that have left."""
    collectives = [op for op in nested_ops(loop) if op.operation.name in COLLECTIVES]
    *_, end = loop.cond.blocks[0].operations
    answer = end.operands[0].owner
    if not is_op(answer, stablehlo.ConvertOp) or collectives != [answer.operand.owner]:
        return False
    replace_op(collectives[0], collectives[0].operands[0])
    return True
