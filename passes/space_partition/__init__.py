"""The pass `space-partition`. docs/architecture.md says how its files work together."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.calls import inline_all
from hlopass.dialect_utils.ir.modules import copy_module, fill_module
from hlopass.dialect_utils.ir.ops import find_ops, is_unused
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.passes.lib.manager.options import ACCELERATORS
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets import target_for
from hlopass.passes.space_partition import control_flow
from hlopass.passes.space_partition.blocks import partition_block
from hlopass.passes.space_partition.context import ModuleContext
from hlopass.passes.space_partition.deep_halos import unroll_stencils
from hlopass.passes.space_partition.outcome import PartitionOutcome
from hlopass.passes.space_partition.survey import (
    SPATIAL,
    contested_result,
    has_parallel_dimension,
    spatial_axes,
    waiting_in_loops,
)


@register_pass("space-partition", needs=[*SPATIAL, "stablehlo.while"])
def space_partition(
    module: ir.Module, run: Run, *, lanes: bool = True, halo_trips: int = 1, only_gains: bool = False
) -> None:
    """Run whole chains of ops on each device's shard of a grid, and exchange only their halos.

        conv(pad(x, wrap), k)  ->  manual region { conv(concatenate(halo, shard of x, halo), k) }

    A region starts at a convolution, a window, a resize, a slice, a pad, a concatenation or an update along a sharded
    dimension, and takes in all ops that sharded tensors join to it, with their loops and branches. All readers of a
    tensor share one exchange. Where stock JAX has a tensor whole, it is gathered where that moves the least. See
    [space.md](space.md).

    With `only-gains`, as in the default pipeline, the regions are kept only if they are expected to move less than
    XLA's partitioner, or to gain in another way, and if each result is sure to keep the sharding that it had.

    Left alone: a program with no such op; an op with no rule along a sharded dimension, such as an FFT, a sort or a
    gather at computed indices; one whose operands are sharded differently, or lie on the host; the ops in a
    `shard_map`; a module for GSPMD, or with a convolution that is sharded along a parallel dimension.

    Options:
        lanes: let each device end a `vmap` of a `while_loop` on its own.
        halo-trips: a counted loop exchanges a halo so many times as deep, once in so many trips.
        only-gains: leave the module to XLA unless its regions pay.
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
    if only_gains and axes and (number := contested_result(module, shardings)) is not None:
        reason = f"shardings conflict on the way to result {number}, and a region could change which of them it gets"
        run.left_alone(next(iter(axes.values())), f"it stays with XLA's partitioner: {reason}; state out_shardings")
        return
    draft = copy_module(module)
    inline_all(draft, keeps_places=True)
    if halo_trips > 1:
        unroll_stencils(draft, halo_trips)
    for loop in find_ops(draft, stablehlo.WhileOp):
        for number in control_flow.invariants_of(loop):
            loop.results[number].replace_all_uses_with(loop.operands[number])
    fence = target_for(run.platform).fencer(draft)
    stock = ModuleShardings(draft, on_accelerator=run.platform in ACCELERATORS)
    program = ModuleContext(draft, stock, set(axes), fence, frees_lanes=lanes)
    outcome = PartitionOutcome()
    try:
        graph = CallGraph(draft)
        for function in graph.functions.values():
            if len(function.body.blocks) == 1 and not graph.callers(function):
                partition_block(function.entry_block, program, outcome)
        # Deep halos move more on purpose.
        refusal = outcome.refusal() if only_gains and halo_trips == 1 else None
        outcome.report(run, refusal)
    finally:
        program.close()
    if outcome.is_rewritten and not refusal:
        for op in outcome.replaced:
            # To erase an op that is still read would crash the process, where an error leaves the program to XLA.
            assert is_unused(op), f"{op.operation.name} was replaced, and is still read"
            op.erase()
        fill_module(module, draft)
