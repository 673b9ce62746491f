"""The pass `collective-pipeline`. Each rewrite has a file of its own, which draws the loop before and after."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.ops import find_ops, find_ops_by_name, is_op, nested_ops
from hlopass.dialect_utils.loops.collective import COLLECTIVES
from hlopass.dialect_utils.loops.trips import Trips
from hlopass.passes.collective_pipeline.accumulate import accumulate_collectives
from hlopass.passes.collective_pipeline.backward import issue_early
from hlopass.passes.collective_pipeline.combine import combine_collectives
from hlopass.passes.collective_pipeline.draft import Draft
from hlopass.passes.collective_pipeline.foreseen import Foresight
from hlopass.passes.collective_pipeline.forward import delay
from hlopass.passes.collective_pipeline.hoist import hoist_collectives
from hlopass.passes.collective_pipeline.job import LoopRewrite
from hlopass.passes.collective_pipeline.partial_sums import PartialSums, apart_from_sums, start_scatters_from_zero
from hlopass.passes.collective_pipeline.shard_maps import add_stand_ins, remove_stand_ins
from hlopass.passes.collective_pipeline.sink import sink_collectives
from hlopass.passes.collective_pipeline.sites import GATHERS, MOVED, PARTIAL_SUM, noun
from hlopass.passes.collective_pipeline.split import SUMMING_OPS
from hlopass.passes.collective_pipeline.survey import PIPELINED, Survey, ops_of, place_of
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings

# Sinking saves a latency in each trip, and costs a trip through memory for the stack. On 8 CPU devices the two were
# level between 64 and 144 KiB a trip (benchmarks/sharding/loops.py, widths 128 and 192).
# An accelerator can also hide a large
# collective behind the next trip's compute, so there too only small ones should go.
_SINK_BYTES = 64 << 10


@register_pass("collective-pipeline", needs=["stablehlo.while"])
def collective_pipeline(
    module: ir.Module,
    run: Run,
    *,
    hoist: bool = True,
    accumulate: bool = True,
    sink: bool = True,
    forward: bool = False,
    backward: bool = False,
    combine: bool = True,
    partial_sums: bool = True,
    sink_bytes: int = _SINK_BYTES,
) -> None:
    """Move collectives out of loops, or a trip away from the compute that they wait for.

        hoist       loop { use(c(w)) }         ->  g = c(w); loop { use(g) }
        accumulate  loop { sum += c(x) }       ->  loop { part += x }; sum += c(part)
        sink        loop { out[i] = f(c(x)) }  ->  loop { stack[i] = x }; out = f(c(stack))
        forward     loop { x = ...; use(c(x)) }: `use(c(x))` waits for the next trip
        backward    loop { use(c(w[i])) }: `c(w[i])` is issued in the trip before

    `c` is an all-reduce, all-gather, reduce-scatter, all-to-all or collective-permute. What the rewrites of one loop
    keep in memory stays, together, under `memory_limit`. Under plain `jit`, `c` is the sum that partitioning will add
    to a product, a reduction or a scatter; if the result is sharded over some of its axes, the others leave.

    The devices' terms may cancel, so a partial sum has a wider type than its terms, or is compensated.

    Left alone: a collective whose result the loop's own compute needs, one under a conditional, a loop with side
    effects or fewer than two trips, a non-linear op on the way to a sum, a write that does not fill its buffer with
    one slice in each trip, and a long stack of which the loop would keep only a small part.

    Options:
        hoist, accumulate, sink, forward, backward: turn each rewrite on or off.
        combine: join the small collectives of one kind that were sunk or accumulated.
        partial-sums: also accumulate and sink the all-reduces that partitioning will add to plain `jit`.
        sink-bytes: sink only a collective whose operand takes at most this much on one device.
    """
    moves: list[Callable[[LoopRewrite], None]] = []
    moves += [hoist_collectives] if hoist else []
    moves += [accumulate_collectives] if accumulate else []
    moves += [partial(sink_collectives, most_bytes=sink_bytes)] if sink else []
    shifts = [shift for shift, is_on in ((delay, forward), (issue_early, backward)) if is_on]

    shardings = shared_shardings(module, run)
    is_explained = run._context.is_explained and shardings.is_partitioned
    if not is_explained and not find_ops_by_name(
        module, [*COLLECTIVES, *(kind.OPERATION_NAME for kind in SUMMING_OPS)]
    ):
        return
    survey = Survey(module)
    automatic = [loop for loop in survey.loops if shardings.is_partitioned and not survey.is_manual(loop)]
    ops = dict.fromkeys(op for loop in automatic for op in ops_of(loop))
    foresees = partial_sums and (accumulate or sink)
    summing = (op for op in ops if foresees and is_op(op, *SUMMING_OPS))
    table = PartialSums(shardings, shared_shardings(module, run, apart_from_sums), CallGraph(module), summing)
    foresight = Foresight(module, table.shardings)
    foreseen = (op for op in ops if is_explained or (table and is_op(op, stablehlo.DotGeneralOp)))
    is_marked = _foresee(foreseen, foresight, table, run) or bool(table)
    changed, trips = False, Trips(CallGraph(module))
    # They are counted now, while no loop has been replaced.
    starts = [trips.of(loop) for loop in survey.loops]
    try:
        for loop, count in zip(survey.loops, starts, strict=True):
            changed |= _rewrite(loop, count, survey, table, foresight, run, moves, shifts)
        table.scatter_sums(find_ops(module, stablehlo.ReduceOp) if changed else ())
    finally:
        moved = _remove_marks(module) if changed or is_marked else []
    if changed and combine:
        combine_collectives(module, moved, run)
    if changed:
        # Functions that are now inlined wherever they were called would still hold their collectives.
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)


def _foresee(ops: Iterable[ir.OpView], foresight: Foresight, table: PartialSums, run: Run) -> bool:
    """Says why the partitioner's other collectives stay. Returns whether it has marked an op."""
    is_marked = False
    for op in ops:
        for need in dict.fromkeys(need for need in foresight.needs(op) if not (need.is_sum and op in table)):
            run.left_alone(op, f"a collective that partitioning adds here stays in the loop: {need.cause}")
            if need.gathered:
                foresight.note_gather(op, need.gathered)
                is_marked = True
    return is_marked


def _rewrite(
    op: stablehlo.WhileOp,
    starts: int,
    survey: Survey,
    table: PartialSums,
    foresight: Foresight,
    run: Run,
    moves: Sequence[Callable[[LoopRewrite], None]],
    shifts: Sequence[Callable[[LoopRewrite], list[ir.OpView]]],
) -> bool:
    def sites_of(loop: ir.OpView) -> list[ir.OpView]:
        return [inner for inner in ops_of(loop) if inner.operation.name in COLLECTIVES or inner in table]

    sites = sites_of(op)
    if not sites:
        return False
    if obstacle := survey.obstacle(op):
        for site in sites:
            run.left_alone(site, f"{noun(site)} stays in the loop: {obstacle}")
        return False

    job = LoopRewrite(Draft(op), run, table, starts)
    add_stand_ins(job, table)
    start_scatters_from_zero(job.loop, table)
    # One move can clear the way for another, as with a collective of a collective.
    done = -1
    while done != job.moves:
        done = job.moves
        job.begin_round()
        for move in moves:
            job.loop.refresh()
            move(job)
        # What the limit does not grant in full may still leave in part.
        if done == job.moves and not job.spares_memory:
            job.spares_memory, done = True, -1
    remove_stand_ins(job, table)
    if job.keeps_a_sum:
        job.loop.refresh()
        foresight.gather_weights(job.loop)
    shifted = []
    for shift in shifts:
        job.loop.refresh()
        shifted += shift(job)
    if shifted:
        job.loop.op.attributes[PIPELINED] = ir.UnitAttr.get()
    for site in sites_of(job.loop.op):
        if site not in shifted:
            reason = job.reason(site) or place_of(site, job.loop) or job.obstacle(site)
            run.left_alone(site, f"{noun(site)} stays in the loop: {reason or 'no rewrite that is on applies to it'}")
    job.close()
    return job.moves > 0


def _remove_marks(module: ir.Module) -> list[ir.OpView]:
    """Returns the collectives that were marked as moved."""
    moved = []
    for op in nested_ops(module):
        if MOVED in op.attributes:
            del op.attributes[MOVED]
            moved.append(op)
        for mark in (mark for mark in (PARTIAL_SUM, GATHERS) if mark in op.attributes):
            del op.attributes[mark]
    return moved
