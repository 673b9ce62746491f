"""The reference that `check` compares with: the same program with nothing left for XLA to partition."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy, stablehlo

from hlopass.dialect_utils import find_ops, replace_op
from hlopass.dialect_utils.ir.copying import copy_module
from hlopass.dialect_utils.ir.ops import ancestors, find_ops_by_name

# Shardy's ops that change only where a value lies.
_IDENTITIES = [
    f"sdy.{name}"
    for name in ("sharding_constraint", "reshard", "all_slice", "all_gather", "all_to_all", "collective_permute")
]
_SHARDINGS = ("sdy.sharding", "mhlo.sharding")


def unsharded(original: ir.Module) -> ir.Module:
    """A copy for one device. A `shard_map` needs its devices: then all values outside it are replicated on them."""
    module = copy_module(original)
    with module.context, ir.Location.unknown():
        calls = find_ops(module, stablehlo.CustomCallOp)
        # GSPMD spells a manual region with the very annotations that would go, so only the signatures lose theirs.
        has_gspmd_region = any(call.call_target_name.value == "SPMDFullToShardShape" for call in calls)
        for function in find_ops(module, func.FuncOp):
            _strip_signature(function)
        if has_gspmd_region:
            return module

        for op in find_ops(module, sdy.ShardingGroupOp):
            op.erase()
        annotations = [call for call in calls if call.call_target_name.value == "Sharding"]
        for op in annotations + find_ops_by_name(module, _IDENTITIES):
            replace_op(op, op.operands[0])
        module.operation.walk(_strip_op)

        regions = find_ops(module, sdy.ManualComputationOp)
        for region in regions:
            _fence(region)
        if not regions:
            for mesh in find_ops(module, sdy.MeshOp):
                mesh.erase()
            module.operation.attributes["mhlo.num_partitions"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 1)
    return module


def _strip_signature(function: ir.OpView) -> None:
    for name in ("arg_attrs", "res_attrs"):
        if name in function.attributes:
            kept = [
                {item.name: item.attr for item in entry if item.name not in _SHARDINGS}
                for entry in function.attributes[name]
            ]
            function.attributes[name] = ir.ArrayAttr.get([ir.DictAttr.get(entry) for entry in kept])


def _strip_op(op: ir.Operation) -> ir.WalkResult:
    for name in _SHARDINGS:
        if name in op.attributes:
            del op.attributes[name]
    return ir.WalkResult.ADVANCE


def _fence(region: ir.OpView) -> None:
    """Keeps the shardings of an outermost manual region from spreading to the ops around it."""
    if any(isinstance(holder, sdy.ManualComputationOp) for holder in ancestors(region)):
        return

    def replicated(value: ir.Value, sharding: ir.Attribute) -> ir.Value:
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
            if (fenced := replicated(result, sharding)) != result:
                result.replace_all_uses_except(fenced, fenced.owner.operation)
