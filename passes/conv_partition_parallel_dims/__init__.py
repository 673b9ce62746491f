from __future__ import annotations

import math
from dataclasses import dataclass, replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.op import read_convolution, why_untouchable
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.ir.ops import find_ops
from hlopass.dialect_utils.sharding.convert import to_mesh
from hlopass.dialect_utils.sharding.manual_region import Devices, Dimensions
from hlopass.dialect_utils.sharding.mesh import Mesh, MeshSharding, count_shards
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings, OpShardings
from hlopass.dialect_utils.sharding.tiles import MAX_LISTED_DEVICES
from hlopass.dialect_utils.sharding.value import Sharding
from hlopass.passes.conv_partition_parallel_dims.build import localize
from hlopass.passes.conv_partition_parallel_dims.call_sites import unshare
from hlopass.passes.conv_partition_parallel_dims.plan import PartitionPlan, choose_plan
from hlopass.passes.lib.conv.rewrite.read import SiteReader, convolution_shardings, task_for, why_types_differ
from hlopass.passes.lib.conv.search.choice import Choice, by_model, choose
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets import target_of


@register_pass("conv-partition-parallel-dims", needs=["stablehlo.convolution"])
def partition_parallel_dims(module: ir.Module, run: Run) -> None:
    """Make each device convolve its own shard.

        conv(x, k)  ->  manual region { conv(shard of x, shard of k) }

    A spatial dimension is parallel when output `i` reads only input `i` and one tap of its own, forwards or
    backwards. Inside the region parallel dimensions become groups, except in a tiny shard on CPU. Groups, batch and
    output features are cut as they are sharded; an ordinary dimension that `space-partition` has left gets its halos;
    sharded input features or taps end in an all-reduce or a reduce-scatter. Uneven shards are padded. Operands that
    disagree are resharded the way that moves the least data, and the result keeps the sharding that it had. See
    [sharding.md](sharding.md).

    A sharded convolution is rewritten if it has groups or parallel dimensions, if a spatial dimension is sharded, or
    if the later passes would rewrite one shard of it: they touch only convolutions that are local. With `tune=True`
    that shard is timed first, and a plain layer whose shard gains from no form stays with XLA.

    Left alone: a convolution whose sharding is unknown, unreduced or on meshes that do not line up; one in a region
    that GSPMD runs manually on only some axes; a plain dense one of at most three spatial dimensions for which more
    than its smallest tensor would have to be resharded.
    """
    shardings = convolution_shardings(module, run)
    if not shardings.is_partitioned:
        return
    decisions = _decisions(module, shardings, run)
    if shared := [op for op, found in decisions.items() if len(found) > 1 and any(isinstance(d, _Job) for d in found)]:
        for op in shared:
            run.rewrote(op, "its function is copied, because it is called with different shardings")
        unshare(module, shared)
        shardings = convolution_shardings(module, run)
        decisions = _decisions(module, shardings, run)

    for op, found in decisions.items():
        if len(found) == 1 and isinstance(job := found[0], _Job):
            run.rewrote(op, _describe(job.plan))
            devices = Devices.of(module, shardings, job.mesh, job.manual)
            localize(op, job.plan, devices, job.shardings)
        elif choice := next((choice for choice in found if isinstance(choice, Choice)), None):
            run._left_to_tuning(op, f"on each shard, {choice.message}")
        elif reason := next((reason for reason in found if isinstance(reason, str)), None):
            run.left_alone(op, reason)
        elif any(found) or not shardings.is_known:
            run.left_alone(op, why_untouchable(op) or "its sharding is not known")


@dataclass(frozen=True)
class _Job:
    plan: PartitionPlan
    mesh: Mesh
    manual: frozenset[str]
    shardings: list[Dimensions]


# What to do; or what tuning would try; or why nothing can be done; or None if nothing needs doing.
_Decision = _Job | Choice | str | None


def _decisions(module: ir.Module, shardings: ModuleShardings, run: Run) -> dict[ir.OpView, list[_Decision]]:
    reader, ops = SiteReader(module, run, target_of(run)), find_ops(module, stablehlo.ConvolutionOp)
    return {op: [_decide(op, site, run, reader) for site in shardings.at_call_sites(op)] for op in ops}


def _decide(op: stablehlo.ConvolutionOp, site: OpShardings, run: Run, reader: SiteReader) -> _Decision:
    if site.is_local:
        return None
    if reason := why_untouchable(op):
        return reason
    known = [sharding for sharding in site.operands + site.results if sharding is not None]
    if len(known) < 3:
        return "it is in a region that GSPMD runs manually on only some of the mesh's axes"
    if any(sharding.unreduced for sharding in known):
        return "an operand or the result is unreduced"
    if not (known := _on_one_mesh(known, site.manual)):
        return "its operands and its result are not on one mesh"
    if known[0].mesh.size > MAX_LISTED_DEVICES:
        return f"its mesh is past the limit of {MAX_LISTED_DEVICES} devices"
    if any(0 in value.type.shape for value in (op.lhs, op.rhs, op.result)):
        return "an operand or the result is empty"
    dimensions: list[Dimensions] = [sharding.dimensions for sharding in known]
    plan = choose_plan(*read_convolution(op), dimensions)
    if not _is_unsafe_with_xla(plan):
        shard = reader.site(op, *plan.local)
        sizes = [math.prod(value.type.shape) for value in (op.lhs, op.rhs, op.result)]
        moves_much = any(sizes[role] > min(sizes) for role in plan.resharded)
        is_refused = moves_much and plan.conv.rank <= shard.target.library_rank
        # The pass's own halo exchange moves no more than XLA's, and often less.
        if not plan.halos:
            if why_types_differ(op):
                return None
            choice = by_model(shard.task, shard.target) if is_refused else choose(shard, run)
            if choice.form is None:
                return choice if choice.is_tunable else None
        if is_refused:
            return "its operands and its result are sharded differently, and choosing for XLA could add a gather"
    plan = replace(plan, keeps_parallel=_is_too_small_for_groups(plan, op, run))
    # With its parallel dimensions as groups, the op may reach a matrix unit that it did not reach before.
    task = task_for(*read_convolution(op), op, run)
    plan = replace(plan, precision=target_of(run).precision(task) if plan.as_groups else task.precision)
    return _Job(plan, known[0].mesh, site.manual, dimensions)


def _is_unsafe_with_xla(plan: PartitionPlan) -> bool:
    """Whether XLA's partitioner gathers, miscompiles or aborts on some convolutions of this kind."""
    cut = {name for wanted in plan.wanted for name, axes in wanted.items() if axes}
    windows = [window for index, window in enumerate(plan.conv.windows) if index in cut]
    is_unusual = any(min(w.low, w.high) < 0 or w.input_dilation > 1 or w.reversed for w in windows)
    return plan.conv.groups > 1 or bool(plan.parallel) or is_unusual


def _is_too_small_for_groups(plan: PartitionPlan, op: stablehlo.ConvolutionOp, run: Run) -> bool:
    kept, number = replace(plan, keeps_parallel=True).local[0], DType.from_ir(op.lhs.type.element_type)
    return plan.local[0].groups > kept.groups and target_of(run).is_faster_than_groups(kept, number)


def _on_one_mesh(shardings: list[MeshSharding], manual: frozenset[str]) -> list[MeshSharding]:
    """The shardings over the first of their meshes that can express them all. Empty if none can."""
    meshes = list(dict.fromkeys(sharding.mesh for sharding in shardings if sharding.mesh != Mesh()))
    if len(meshes) == 1:
        return [replace(sharding, mesh=meshes[0]) for sharding in shardings]
    for mesh in [] if manual else meshes:
        moved = [to_mesh(Sharding._from_mesh(sharding), len(sharding.dimensions), mesh) for sharding in shardings]
        if all(moved):
            return list(filter(None, moved))
    return []


def _describe(plan: PartitionPlan) -> str:
    def name(factor: str | int) -> str:
        if isinstance(factor, str):
            return {"inputs": "input features", "outputs": "output features"}.get(factor, factor)
        if factor in plan.parallel:
            return f"parallel dimension {factor}"
        return f"{'taps' if factor in plan.cut_taps else 'outputs'} of dimension {factor}"

    cuts = (f"{name(factor)} in {count_shards(axes)}" for factor, axes in plan.axes.items())
    return f"each device convolves its own shard: {', '.join(cuts)}"
