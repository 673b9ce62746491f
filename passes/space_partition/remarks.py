"""The remarks on one block: where its regions start and end, and what is gathered."""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from hlopass.dialect_utils.ir.ops import is_op
from hlopass.dialect_utils.sharding.mesh import count_shards
from hlopass.passes.space_partition.communication_cost import shard_bytes
from hlopass.passes.space_partition.context import ModuleContext
from hlopass.passes.space_partition.graph import BlockOp, Control, Graph
from hlopass.passes.space_partition.outcome import Note
from hlopass.passes.space_partition.selection import RegionSelection
from hlopass.passes.space_partition.survey import near_axes


def first_in_region(graph: Graph, choice: RegionSelection) -> ir.OpView:
    """Returns the op that is the reason for the block's first region."""
    inside = [step for step in graph.steps if step not in choice.staying]
    # Where an op's result is both gathered early and read from shards, the op is in a region and stays as well.
    candidates = inside or [step for step in graph.steps if not choice.exits.keys().isdisjoint(step.op.results)]
    return next((step for step in candidates if _is_spatial(step, graph)), candidates[0]).op


def on_borders(graph: Graph, choice: RegionSelection, program: ModuleContext) -> Iterator[Note]:
    """Yields a note for each op with no rule that ends a region, or that would have started one."""
    for step in (step for step in graph.steps[:-1] if step.reason and step in choice.staying):
        tensors = [*step.given, *(view.held for view in step.read)]
        if choice.exits and not choice.chosen.isdisjoint(tensors):
            yield Note(step.op, f"it ends a region of shards: {step.reason}")
        elif _reaches(step, graph, program):
            yield Note(step.op, f"it stays with XLA's partitioner: {step.reason}", needs_regions=False)


def on_loops(graph: Graph) -> Iterator[Note]:
    for node in (node for node in graph.nodes() if isinstance(node, Control) and node.wants):
        if node.runs_alone:
            yield Note(node.op, "each device goes on until its own lanes have finished, and waits for no other", True)
        elif node.has_lanes:
            yield Note(node.op, "all devices must make the same trips, as each trip has other collectives")
        if node.is_deep:
            yield Note(node.op, "it makes several trips on one deep halo", is_rewrite=True)


def on_results(graph: Graph, program: ModuleContext) -> Iterator[Note]:
    """Yields a note for each result of the program that is gathered only because stock JAX gathers it."""
    end = graph.steps[-1].op
    if not is_op(end, func.ReturnOp) or end.operation.parent.opview.sym_name.value != "main":
        return
    for number, value in enumerate(end.operands):
        view, stock = graph.views.get(value), program.unstated_results.get(number)
        if view is None or stock is None or isinstance(value.owner, ir.Block):
            continue
        triples = zip(view.held.cuts, stock.dimensions, view.shape, strict=True)
        lost = [(cut, size) for cut, axes, size in triples if cut and size > 1 and axes[: len(cut.axes)] != cut.axes]
        if lost:
            is_even = not any(size % count_shards(cut.axes) for cut, size in lost)
            advice = "state out_shardings to keep it sharded" if is_even else "the mesh does not divide its shape"
            held = shard_bytes(value, stock.dimensions)
            message = (
                f"result {number} is gathered, as in stock JAX, and each device holds {held} bytes of it; {advice}"
            )
            yield Note(value.owner, message, needs_regions=False)


def _is_spatial(step: BlockOp, graph: Graph) -> bool:
    views = (graph.views.get(result) for result in step.op.results)
    return any(node.is_spatial for node in step.nodes) or any(view and view.is_moved for view in views)


def _reaches(step: BlockOp, graph: Graph, program: ModuleContext) -> bool:
    number, axes = near_axes(step.op, program.bands)
    view = graph.views.get(step.op.operands[number]) if axes else None
    return view is not None and any(view.held.cuts[axis] for axis in axes)
