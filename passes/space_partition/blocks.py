"""Giving regions to one block: read it, place its gathers, plan, price and rewrite."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.calls import nested_ops
from hlopass.dialect_utils.ir.ops import is_op
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.sharding_rules.rule import Kind
from hlopass.passes.space_partition import communication_cost, control_flow, remarks
from hlopass.passes.space_partition.context import ModuleContext
from hlopass.passes.space_partition.gather_placement import Gathers, place_gathers
from hlopass.passes.space_partition.graph import Computed, Control, Graph, Node
from hlopass.passes.space_partition.outcome import Note, PartitionOutcome
from hlopass.passes.space_partition.propagation import is_outgrown
from hlopass.passes.space_partition.reader import GraphReader
from hlopass.passes.space_partition.regions import Rewriter
from hlopass.passes.space_partition.selection import RegionSelection, choose


def partition_block(block: ir.Block, program: ModuleContext, outcome: PartitionOutcome, runs: int = 1) -> None:
    """Rewrites a block that runs so often, and the bodies of those of its loops and branches that stay with XLA."""
    graph, gathers, choice = _planned(block, program, expects_crops=True)
    if any(map(_is_overloaded, graph.nodes())):
        graph, gathers, choice = _planned(block, program, expects_crops=False)
    first = remarks.first_in_region(graph, choice) if choice.exits else None
    if first is not None:
        words = "with the ops around it, it runs on each device's shard, and only halos are exchanged"
        outcome.notes.append(Note(first, words, is_rewrite=True))
    outcome.notes += remarks.on_borders(graph, choice, program)
    outcome.notes += remarks.on_results(graph, program)

    # The rewrite gives the ops new operands, of which stock's shardings are not known. So all prices come first.
    replaced = [step.op for step in reversed(graph.steps) if step not in choice.staying] if choice.exits else []
    early = {
        step.op: communication_cost.gathered_bytes(step.op, program)
        for step in gathers.before
        if step in choice.staying
    }
    gathered = [communication_cost.exit_bytes(value, view, program) for value, (view, _) in choice.exits.items()]
    gathered += [size for size, _ in early.values()]
    outcome.stock = outcome.stock.plus(communication_cost.stock_traffic((*replaced, *early), program), runs)
    inside = [inner for op in replaced for inner in nested_ops(op)]
    outcome.is_needed |= any(communication_cost.may_abort(op, program) for op in inside)
    outcome.has_layers |= any(is_op(op, stablehlo.ConvolutionOp, stablehlo.ReduceWindowOp) for op in inside)
    outcome.regions = outcome.regions.plus(
        communication_cost.Communication(sum(gathered), sum(map(bool, gathered))), runs
    )

    for step in graph.steps:
        if step.reason and step in choice.staying and is_op(step.op, *control_flow.OPS):
            for region in step.op.regions:
                partition_block(region.blocks[0], program, outcome, runs * communication_cost.runs_of_regions(step.op))
    if first is not None:
        regions = Rewriter(program, graph, choice, first.location).rewrite()
        outcome.regions = outcome.regions.plus(communication_cost.region_traffic(regions), runs)
        outcome.gains_otherwise |= _gains_otherwise(graph)
        outcome.notes += remarks.on_loops(graph)
        outcome.replaced += replaced
    for op, (_, dimensions) in early.items():
        with ir.InsertionPoint(op), op.location:
            op.operands[0] = program.devices.constrain(Tensor(op.operands[0]), dimensions).value
        outcome.notes.append(Note(op, "its operand is gathered, which moves less than its result", is_rewrite=True))


def _planned(block: ir.Block, program: ModuleContext, *, expects_crops: bool) -> tuple[Graph, Gathers, RegionSelection]:
    reader = GraphReader(program, expects_crops=expects_crops)
    reader.read(list(block.operations))
    gathers = place_gathers(reader.graph, program)
    return reader.graph, gathers, choose(reader.graph, gathers.staying)


def _is_overloaded(node: Node) -> bool:
    """Whether a planned node computes far more cells than its shards were cut for, because no crop came."""
    if not isinstance(node, Computed):
        return False
    return any(is_outgrown(node.cuts[name], len(loop.live)) for name, loop in node.loops.items())


def _gains_otherwise(graph: Graph, *, is_in_loop: bool = False) -> bool:
    """Whether a planned node gains more than the bytes that it saves."""
    for step in graph.steps:
        for node in (node for node in step.nodes if node.wants):
            if isinstance(node, Control):
                is_loop = is_in_loop or is_op(node.op, stablehlo.WhileOp)
                gains = node.runs_alone or any(_gains_otherwise(body, is_in_loop=is_loop) for body in node.bodies)
            else:
                assert isinstance(node, Computed)
                # A layer or a pool can get a kernel or a form, and a resize is no longer a dense product.
                is_heavy = node.rule.is_heavy or is_op(step.op, stablehlo.DotGeneralOp)
                is_layer = bool(node.loops) and is_heavy and (node.rule.has_windows or node.is_spatial)
                # `collective-pipeline` can move the all-reduce of a probe out of its loop.
                is_probe = node.is_spatial and any(node.rule.factors[name].kind is Kind.SUMMED for name in node.loops)
                gains = is_layer or (is_in_loop and is_probe)
            if gains:
                return True
    return False
