"""A `shard_map` inside a loop, which returns the result of a `psum`.

Without its all-reduce it can return every device's term, along a new dimension: partial sums, as under plain `jit`.
While the rewrites decide, a reshape that changes nothing stands in for the all-reduce, directly in the loop's body.
"""

from __future__ import annotations

import math

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from hlopass.dialect_utils import Tensor, replace_op
from hlopass.dialect_utils.ir.inlining import inline_calls_in_block
from hlopass.dialect_utils.ir.ops import FRONTEND_ATTRIBUTES, match_reducer, short_name
from hlopass.dialect_utils.loops.loop import is_annotation
from hlopass.dialect_utils.sharding.mesh import Axes, Mesh, MeshSharding, count_shards, merge_axes
from hlopass.passes.collective_pipeline.draft import users
from hlopass.passes.collective_pipeline.formatting import CONSTRAINT, LAYOUT, constant_number, is_formatting
from hlopass.passes.collective_pipeline.job import LoopRewrite
from hlopass.passes.collective_pipeline.partial_sums import PartialSums
from hlopass.passes.collective_pipeline.split import Split


def add_stand_ins(job: LoopRewrite, table: PartialSums) -> None:
    for region in job.loop.ops:
        if not isinstance(region, sdy.ManualComputationOp) or FRONTEND_ATTRIBUTES in region.attributes:
            continue
        inline_calls_in_block(region.body.blocks[0])
        # Reading these again for each result would take quadratic time.
        stated = list(sdy.TensorShardingPerValueAttr(region.out_shardings).shardings)
        for result in region.results:
            all_reduce = _find_all_reduce(result)
            if all_reduce is None or job.obstacle(all_reduce) or not users(result):
                continue
            if (split := _read_split(result, all_reduce, stated, table.meshes)) is not None:
                stand_in = stablehlo.ReshapeOp(
                    result.type, result, loc=all_reduce.location, ip=ir.InsertionPoint.after(region)
                )
                result.replace_all_uses_except(stand_in.result, stand_in.operation)
                table.tag(stand_in, split)


def remove_stand_ins(job: LoopRewrite, table: PartialSums) -> None:
    """Those that are left belong to all-reduces that stay, which inherit the reasons."""
    for op in job.loop.ops:
        if op in table and isinstance(op, stablehlo.ReshapeOp):
            job.reasons[_find_all_reduce(op.operand)] = job.reasons.pop(op, [])
            replace_op(op, op.operand)


def _returning(result: ir.Value) -> tuple[ir.OpView, int]:
    ops = result.owner.body.blocks[0].operations
    return ops[len(ops) - 1], ir.OpResult(result).result_number


def _find_all_reduce(result: ir.Value) -> ir.OpView | None:
    """The sum that a result of a `shard_map` comes from, through ops that could as well be applied to its terms."""
    terminator, number = _returning(result)
    value = terminator.operands[number]
    while not isinstance(value.owner, ir.Block) and len(users(value)) == 1:
        op = value.owner.opview
        if isinstance(op, stablehlo.AllReduceOp):
            return op if match_reducer(op) == "stablehlo.add" else None
        if not is_formatting(op) or not _is_linear(op):
            return None
        value = op.operands[0]
    return None


def _is_linear(op: ir.OpView) -> bool:
    name = short_name(op)
    if name == "multiply" or (name == "divide" and isinstance(op.result.type.element_type, ir.FloatType)):
        factor = constant_number(op.operands[1])
        return bool(factor and math.isfinite(factor))
    return name != CONSTRAINT and (name in LAYOUT or name == "negate" or is_annotation(op))


def _read_split(
    result: ir.Value, all_reduce: ir.OpView, stated: list[ir.Attribute], meshes: dict[str, Mesh]
) -> Split | None:
    region = result.owner
    sharding = MeshSharding.read(stated[_returning(result)[1]], meshes)
    manual = sdy.ManualAxesAttr(region.manual_axes)
    if len(manual) != len(sharding.mesh.shape) or sharding.unreduced or 0 in result.type.shape:
        return None
    axes = _reduced_axes(all_reduce, sharding.mesh, meshes)
    if not axes or any(axis.name == kept.name for axis in axes for cut in sharding.dimensions for kept in cut):
        return None
    terms = MeshSharding(sharding.mesh, (axes, *sharding.dimensions)).attribute(meshes)
    return Split(
        (axes,),
        sharding,
        local=lambda op: _return_terms(op.operand, count_shards(axes), terms, stated),
    )


def _reduced_axes(all_reduce: ir.OpView, mesh: Mesh, meshes: dict[str, Mesh]) -> Axes:
    """The whole axes of `mesh` that the groups run along, or none if they are of another pattern."""
    groups = all_reduce.attributes["replica_groups"]
    if mesh.device_ids or "use_global_device_ids" not in all_reduce.attributes:
        return ()
    if stablehlo.ReplicaGroupMeshAxesAttr.isinstance(groups):
        named = stablehlo.ReplicaGroupMeshAxesAttr(groups)
        references = [stablehlo.AxisRefAttr(axis) for axis in named.axes]
        is_same_mesh = isinstance(named.mesh, ir.FlatSymbolRefAttr) and meshes.get(named.mesh.value) == mesh
        if not is_same_mesh or any(reference.sub_axis_info is not None for reference in references):
            return ()
        names = {reference.name for reference in references}
        return merge_axes(mesh.axis(name) for name, _ in mesh.shape if name in names)
    rows = np.array(groups)
    if rows.size != mesh.size or rows.min() < 0 or rows.max() >= mesh.size:
        return ()
    places = np.unravel_index(rows[0], [size for _, size in mesh.shape])
    axes = tuple(mesh.axis(name) for (name, _), place in zip(mesh.shape, places, strict=True) if np.ptp(place))
    return axes if set(map(frozenset, rows)) == set(map(frozenset, mesh.groups(axes))) else ()


def _return_terms(result: ir.Value, count: int, sharding: ir.Attribute, shardings: list[ir.Attribute]) -> Tensor:
    """Drops the all-reduce behind `result`, which then holds the terms. Its stand-in is about to be erased."""
    region, all_reduce = result.owner, _find_all_reduce(result)
    assert all_reduce is not None
    replace_op(all_reduce, all_reduce.operands[0])
    terminator, number = _returning(result)
    with ir.InsertionPoint(terminator):
        term = Tensor(terminator.operands[number])
        terminator.operands[number] = term.reshape((1, *term.shape)).value
    result.set_type(ir.RankedTensorType.get([count, *result.type.shape], result.type.element_type))
    shardings[number] = sharding
    region.attributes["out_shardings"] = sdy.TensorShardingPerValueAttr.get(shardings)
    return Tensor(result)
