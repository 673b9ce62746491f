"""Let a `psum` leave a loop although it is inside a `shard_map` in the loop's body.

    loop { total += shard_map { psum(x) } }  ->  loop { terms += shard_map { x[None] } }; total += terms.sum(0)

The all-reduce cannot itself leave its manual region. But without it, the region can return every device's term along a
new dimension. Adding those up is a *sharded sum*, an op that sums over a sharded dimension, as in `partial_sums.py`.

The rewrites only look at the ops directly in the body. So while they decide, each such result of a region passes
through a *placeholder*: a reshape that changes nothing, and that is marked as the sharded sum. The region is edited
only if a rewrite accepts the placeholder.
"""

from __future__ import annotations

import math

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from hlopass.dialect_utils import Tensor, replace_op
from hlopass.dialect_utils.ir.ops import FRONTEND_ATTRIBUTES, match_reducer, short_name
from hlopass.dialect_utils.loops.loop import is_annotation
from hlopass.dialect_utils.sharding.mesh import Axes, Mesh, MeshSharding, count_shards, merge_axes
from hlopass.passes.collective_pipeline.draft import users
from hlopass.passes.collective_pipeline.formatting import (
    LAYOUT_OPS,
    SHARDING_CONSTRAINT,
    constant_scalar,
    is_formatting,
)
from hlopass.passes.collective_pipeline.locations import inline_with_sources
from hlopass.passes.collective_pipeline.loop_rewrite import LoopRewrite
from hlopass.passes.collective_pipeline.partial_sums import ShardedSumTable
from hlopass.passes.collective_pipeline.sharded_sum import ShardedSum


def add_placeholders(rewrite: LoopRewrite, table: ShardedSumTable) -> None:
    """Put a placeholder after each result of a `shard_map` in the body that is a movable sum across devices."""
    for region in rewrite.loop.ops:
        # Frontend attributes may fix a region's place in the schedule, or opt it out (see `LoopRewrite.obstacle`).
        if not isinstance(region, sdy.ManualComputationOp) or FRONTEND_ATTRIBUTES in region.attributes:
            continue
        inline_with_sources(region.body.blocks[0], region.location)
        # The region's results share this list. Reading the attribute again for each would take quadratic time.
        out_shardings = list(sdy.TensorShardingPerValueAttr(region.out_shardings).shardings)
        for result in region.results:
            all_reduce = _find_all_reduce(result)
            if all_reduce is None or rewrite.obstacle(all_reduce) or not users(result):
                continue
            sharded_sum = _read_returned_sum(result, all_reduce, out_shardings, table.meshes)
            if sharded_sum is not None:
                placeholder = stablehlo.ReshapeOp(
                    result.type, result, loc=all_reduce.location, ip=ir.InsertionPoint.after(region)
                )
                result.replace_all_uses_except(placeholder.result, placeholder.operation)
                table.add(placeholder, sharded_sum)


def remove_placeholders(rewrite: LoopRewrite, table: ShardedSumTable) -> None:
    """Erase the placeholders that no rewrite has taken. Their all-reduces stay, and inherit the reasons."""
    for op in rewrite.loop.ops:
        if op in table and isinstance(op, stablehlo.ReshapeOp):
            rewrite.refusals[_find_all_reduce(op.operand)] = rewrite.refusals.pop(op, [])
            replace_op(op, op.operand)


def _terminator_of(region: ir.OpView) -> ir.OpView:
    """Return the op that returns a manual region's results."""
    ops = region.body.blocks[0].operations
    return ops[len(ops) - 1]


def _find_all_reduce(result: ir.Value) -> ir.OpView | None:
    """Return the summing all-reduce that a result of a `shard_map` comes from, or None if there is none.

    The ops in between must be linear and have no other users, so that they could as well be applied to each term.
    """
    value = _terminator_of(result.owner).operands[ir.OpResult(result).result_number]
    while not isinstance(value.owner, ir.Block) and len(users(value)) == 1:
        op = value.owner.opview
        if isinstance(op, stablehlo.AllReduceOp):
            return op if match_reducer(op) == "stablehlo.add" else None
        if not is_formatting(op) or not _is_linear(op):
            return None
        value = op.operands[0]
    return None


def _is_linear(op: ir.OpView) -> bool:
    """Return whether `op` is linear in its first operand, and is the same map on every device."""
    name = short_name(op)
    if name == "multiply" or (name == "divide" and isinstance(op.result.type.element_type, ir.FloatType)):
        factor = constant_scalar(op.operands[1])
        return bool(factor and math.isfinite(factor))
    return name != SHARDING_CONSTRAINT and (name in LAYOUT_OPS or name == "negate" or is_annotation(op))


def _read_returned_sum(
    result: ir.Value, all_reduce: ir.OpView, out_shardings: list[ir.Attribute], meshes: dict[str, Mesh]
) -> ShardedSum | None:
    """Describe a result of a `shard_map`, which comes from `all_reduce`, as a sharded sum.

    Return None unless every mesh axis is manual, and the all-reduce is over full axes along which the result is
    replicated. `out_shardings` is the region's shared list, which is updated if the sum is moved.
    """
    region = result.owner
    sharding = MeshSharding.read(out_shardings[ir.OpResult(result).result_number], meshes)
    manual_axes = sdy.ManualAxesAttr(region.manual_axes)
    if len(manual_axes) != len(sharding.mesh.shape) or sharding.unreduced or 0 in result.type.shape:
        return None
    summed_axes = _reduced_axes(all_reduce, sharding.mesh, meshes)
    result_axis_names = {axis.name for axes in sharding.dimensions for axis in axes}
    if not summed_axes or any(axis.name in result_axis_names for axis in summed_axes):
        return None
    terms_sharding = MeshSharding(sharding.mesh, (summed_axes, *sharding.dimensions)).attribute(meshes)

    def build_terms(placeholder: ir.OpView) -> Tensor:
        return _return_terms(placeholder.operand, count_shards(summed_axes), terms_sharding, out_shardings)

    return ShardedSum((summed_axes,), sharding, build_terms=build_terms)


def _reduced_axes(all_reduce: ir.OpView, mesh: Mesh, meshes: dict[str, Mesh]) -> Axes:
    """Return the full axes of `mesh` that the all-reduce's groups run along, or none if they follow another pattern.

    On a mesh `a=2, b=4`, the groups [[0, 4], [1, 5], [2, 6], [3, 7]] run along `a`. The groups [[0, 1], [2, 3], ...]
    cover only half of `b`, and give no axes.
    """
    groups = all_reduce.attributes["replica_groups"]
    if mesh.device_ids or "use_global_device_ids" not in all_reduce.attributes:
        return ()

    # The groups may name their axes.
    if stablehlo.ReplicaGroupMeshAxesAttr.isinstance(groups):
        named = stablehlo.ReplicaGroupMeshAxesAttr(groups)
        references = [stablehlo.AxisRefAttr(axis) for axis in named.axes]
        is_same_mesh = isinstance(named.mesh, ir.FlatSymbolRefAttr) and meshes.get(named.mesh.value) == mesh
        if not is_same_mesh or any(reference.sub_axis_info is not None for reference in references):
            return ()
        names = {reference.name for reference in references}
        return merge_axes(mesh.axis(name) for name, _ in mesh.shape if name in names)

    # Otherwise they list device ids. Take the axes along which the first group varies, and check them on all groups.
    rows = np.array(groups)
    if rows.size != mesh.size or rows.min() < 0 or rows.max() >= mesh.size:
        return ()
    coordinates = np.unravel_index(rows[0], [size for _, size in mesh.shape])
    varies = [np.ptp(along_axis) > 0 for along_axis in coordinates]
    axes = tuple(mesh.axis(name) for (name, _), is_varying in zip(mesh.shape, varies, strict=True) if is_varying)
    return axes if set(map(frozenset, rows)) == set(map(frozenset, mesh.groups(axes))) else ()


def _return_terms(
    result: ir.Value, term_count: int, terms_sharding: ir.Attribute, out_shardings: list[ir.Attribute]
) -> Tensor:
    """Drop the all-reduce behind a region's `result`, which then holds all devices' terms along a new dimension 0.

    This changes the type of `result`, which is safe because its only user, the placeholder, is about to be erased.
    """
    region = result.owner
    index = ir.OpResult(result).result_number
    all_reduce = _find_all_reduce(result)
    assert all_reduce is not None
    replace_op(all_reduce, all_reduce.operands[0])
    terminator = _terminator_of(region)
    with ir.InsertionPoint(terminator):
        term = Tensor(terminator.operands[index])
        terminator.operands[index] = term.reshape((1, *term.shape)).value
    result.set_type(ir.RankedTensorType.get([term_count, *result.type.shape], result.type.element_type))
    out_shardings[index] = terms_sharding
    region.attributes["out_shardings"] = sdy.TensorShardingPerValueAttr.get(out_shardings)
    return Tensor(result)
