"""The pass `space-partition`. docs/architecture.md says how its files work together."""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.calls import inline_all
from hlopass.dialect_utils.ir.modules import copy_module, fill_module
from hlopass.dialect_utils.ir.ops import find_ops, is_op
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.passes.manager.registry import register_pass
from hlopass.passes.manager.run import Run, shared_shardings
from hlopass.passes.space_partition import control
from hlopass.passes.space_partition.choice import Choice, choose
from hlopass.passes.space_partition.deep import unroll_stencils
from hlopass.passes.space_partition.graph import Control, Graph, Step
from hlopass.passes.space_partition.program import Program
from hlopass.passes.space_partition.reader import Reader
from hlopass.passes.space_partition.regions import Rewriter
from hlopass.passes.space_partition.survey import (
    SPATIAL,
    has_parallel_dimension,
    near_axes,
    spatial_axes,
    waiting_in_loops,
)


@register_pass("space-partition", needs=[*SPATIAL, "stablehlo.while"])
def space_partition(module: ir.Module, run: Run, *, lanes: bool = True, halo_trips: int = 1) -> None:
    """Run whole chains of ops on each device's shard of a grid, and exchange only their halos.

        conv(pad(x, wrap), k)  ->  manual region { conv(concatenate(halo, shard of x, halo), k) }

    A region starts at a convolution, a window, a resize, a slice, a pad, a concatenation or an update along a sharded
    dimension, and takes in all ops that sharded tensors join to it, with their loops and branches. All readers of a
    tensor share one exchange. See [space.md](space.md).

    Left alone: a program with no such op; an op with no rule along a sharded dimension, such as an FFT, a sort or a
    gather at computed indices; one whose operands are sharded differently; the ops in a `shard_map`; a module for
    GSPMD, or with a convolution that is sharded along a parallel dimension.

    Options:
        lanes: let each device end a `vmap` of a `while_loop` on its own.
        halo-trips: a counted loop exchanges a halo so many times as deep, once in so many trips.
    """
    shardings = shared_shardings(module, run)
    if not shardings.is_partitioned:
        return
    axes = spatial_axes(module, shardings)
    if not (axes or waiting_in_loops(module, shardings, lanes)) or has_parallel_dimension(module, shardings):
        return
    if shardings.uses_gspmd:
        for op in list(axes.values())[:1]:
            run.left_alone(op, "regions of shards need Shardy, and the module is for GSPMD")
        return
    draft = copy_module(module)
    inline_all(draft, keeps_places=True)
    if halo_trips > 1:
        unroll_stencils(draft, halo_trips)
    for loop in find_ops(draft, stablehlo.WhileOp):
        for number in control.invariants_of(loop):
            loop.results[number].replace_all_uses_with(loop.operands[number])
    program = Program(draft, ModuleShardings(draft), set(axes), lanes)
    try:
        graph = CallGraph(draft)
        blocks = [f.entry_block for f in graph.functions.values() if len(f.body.blocks) == 1 and not graph.callers(f)]
        replaced = [op for block in blocks for op in _partition(block, program, run)]
    finally:
        program.close()
    for op in replaced:
        op.erase()
    if replaced:
        fill_module(module, draft)


def _partition(block: ir.Block, program: Program, run: Run) -> Iterator[ir.OpView]:
    """Yields the ops that are no longer needed, each before those that it reads."""
    reader = Reader(program)
    reader.read(list(block.operations))
    choice = choose(graph := reader.graph)
    first = _remark(graph, choice, program, run)
    for step in graph.steps:
        if step.reason and step in choice.staying and is_op(step.op, *control.OPS):
            for region in step.op.regions:
                yield from _partition(region.blocks[0], program, run)
    if first:
        Rewriter(program, graph, choice, first.op.location).rewrite()
        _remark_loops(graph, run)
        yield from (step.op for step in reversed(graph.steps) if step not in choice.staying)


def _remark(graph: Graph, choice: Choice, program: Program, run: Run) -> Step | None:
    """Returns the op at which the first region starts, if there is one."""
    first = None
    if choice.exits:
        inside = [step for step in graph.steps if step not in choice.staying]
        first = next((step for step in inside if _is_spatial(step, graph)), inside[0])
        run.rewrote(first.op, "with the ops around it, it runs on each device's shard, and only halos are exchanged")
    for step in (step for step in graph.steps[:-1] if step.reason and step in choice.staying):
        tensors = [*step.given, *(view.held for view in step.read)]
        if first and not choice.chosen.isdisjoint(tensors):
            run.left_alone(step.op, f"it ends a region of shards: {step.reason}")
        elif _reaches(step, graph, program):
            run.left_alone(step.op, f"it stays with XLA's partitioner: {step.reason}")
    return first


def _remark_loops(graph: Graph, run: Run) -> None:
    for node in (node for step in graph.steps for node in step.nodes if isinstance(node, Control) and node.wants):
        if node.runs_alone:
            run.rewrote(node.op, "each device goes on until its own lanes have finished, and waits for no other")
        elif node.has_lanes:
            run.left_alone(node.op, "all devices must make the same trips, as each trip has other collectives")
        if node.is_deep:
            run.rewrote(node.op, "it makes several trips on one deep halo")
        for body in node.bodies:
            _remark_loops(body, run)


def _is_spatial(step: Step, graph: Graph) -> bool:
    views = (graph.views.get(result) for result in step.op.results)
    return any(node.is_spatial for node in step.nodes) or any(view and view.is_moved for view in views)


def _reaches(step: Step, graph: Graph, program: Program) -> bool:
    number, axes = near_axes(step.op, program.bands)
    view = graph.views.get(step.op.operands[number]) if axes else None
    return view is not None and any(view.held.cuts[axis] for axis in axes)
