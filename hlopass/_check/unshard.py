"""Derive the reference of a sharded program: the same module with nothing left for XLA to partition.

Since the reference does not go through XLA's partitioner, `check` finds the faults of that partitioner too: stock JAX's
result then differs from the reference.
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy, stablehlo

from hlopass.dialect_utils import find_ops, replace_op
from hlopass.dialect_utils.ir.copying import copy_module
from hlopass.dialect_utils.ir.ops import ancestors, find_ops_by_name

# These ops of Shardy's change only how a value is sharded, so each can be replaced by its operand.
_RESHARDING_OPS = [
    f"sdy.{name}"
    for name in ("sharding_constraint", "reshard", "all_slice", "all_gather", "all_to_all", "collective_permute")
]
_SHARDING_ATTRIBUTES = ("sdy.sharding", "mhlo.sharding")


def unsharded(original: ir.Module) -> ir.Module:
    """Return a copy of the module for one device.

    A `shard_map` needs its devices, so a module that has one keeps them. With Shardy, all values outside it are then
    replicated. With GSPMD, only the functions' signatures lose their shardings.
    """
    module = copy_module(original)
    with module.context, ir.Location.unknown():
        calls = find_ops(module, stablehlo.CustomCallOp)
        # GSPMD marks a manual region with the same annotations that are removed below. A module that has one loses
        # only the shardings of its functions' signatures.
        has_gspmd_region = any(call.call_target_name.value == "SPMDFullToShardShape" for call in calls)
        for function in find_ops(module, func.FuncOp):
            _strip_signature(function)
        if has_gspmd_region:
            return module

        for op in find_ops(module, sdy.ShardingGroupOp):
            op.erase()
        annotations = [call for call in calls if call.call_target_name.value == "Sharding"]
        for op in annotations + find_ops_by_name(module, _RESHARDING_OPS):
            replace_op(op, op.operands[0])
        module.operation.walk(_strip_op)

        regions = find_ops(module, sdy.ManualComputationOp)
        for region in regions:
            _replicate_around(region)
        if not regions:
            for mesh in find_ops(module, sdy.MeshOp):
                mesh.erase()
            module.operation.attributes["mhlo.num_partitions"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 1)
    return module


def _strip_signature(function: ir.OpView) -> None:
    """Remove the shardings from a function's arguments and results."""
    for name in ("arg_attrs", "res_attrs"):
        if name in function.attributes:
            kept = [
                {item.name: item.attr for item in entry if item.name not in _SHARDING_ATTRIBUTES}
                for entry in function.attributes[name]
            ]
            function.attributes[name] = ir.ArrayAttr.get([ir.DictAttr.get(entry) for entry in kept])


def _strip_op(op: ir.Operation) -> ir.WalkResult:
    """Remove the sharding attributes of an op. This is a callback for `walk`."""
    for name in _SHARDING_ATTRIBUTES:
        if name in op.attributes:
            del op.attributes[name]
    return ir.WalkResult.ADVANCE


def _replicate_around(region: ir.OpView) -> None:
    """Constrain the operands and results of an outermost manual region to be replicated.

    Otherwise the region's shardings would propagate to the ops around it.
    """
    if any(isinstance(parent, sdy.ManualComputationOp) for parent in ancestors(region)):
        return

    def replicated(value: ir.Value, sharding: ir.Attribute) -> ir.Value:
        """Return `value`, constrained to be replicated on the mesh of `sharding` if it is a tensor."""
        if not isinstance(value.type, ir.RankedTensorType):
            return value
        dimensions = [sdy.DimensionShardingAttr.get([], is_closed=True)] * value.type.rank
        attribute = sdy.TensorShardingAttr.get(sdy.TensorShardingAttr(sharding).mesh_or_ref, dimensions)
        return sdy.ShardingConstraintOp(value, attribute).result

    with ir.InsertionPoint(region):
        for index, sharding in enumerate(sdy.TensorShardingPerValueAttr(region.in_shardings).shardings):
            region.operands[index] = replicated(region.operands[index], sharding)
    with ir.InsertionPoint.after(region):
        out_shardings = sdy.TensorShardingPerValueAttr(region.out_shardings).shardings
        for result, sharding in zip(region.results, out_shardings, strict=True):
            if (constrained := replicated(result, sharding)) != result:
                result.replace_all_uses_except(constrained, constrained.owner.operation)
