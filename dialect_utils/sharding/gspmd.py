"""Translates GSPMD's annotations into Shardy's, because only Shardy's propagation can be run on its own."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy

from hlopass.dialect_utils.ir.ops import replace_op
from hlopass.dialect_utils.sharding.annotations import (
    CONSTRAINT,
    FULL_TO_SHARD,
    MHLO_SHARDING,
    SHARD_TO_FULL,
    AttributeSite,
    call_target,
    shape_of,
)
from hlopass.dialect_utils.sharding.convert import flat_mesh, to_some_mesh
from hlopass.dialect_utils.sharding.mesh import SDY_SHARDING, MeshSharding
from hlopass.dialect_utils.sharding.value import Sharding

_FULLY_MANUAL = "hlopass.fully_manual"


def translate_to_shardy(module: ir.OpView, places: list[AttributeSite], partitions: int) -> None:
    """Changes `module` in place, for propagation only. Manual regions stay between their opaque custom calls."""
    mesh = flat_mesh(partitions)
    body = module.regions[0].blocks[0]
    with ir.InsertionPoint.at_block_begin(body):
        meshes = {"hlopass.mesh": mesh}
        sdy.MeshOp("hlopass.mesh", mesh.attribute())

    def translate(sharding: Sharding, kind: ir.Type, open_dimensions: list[int]) -> ir.Attribute:
        rank = len(shape_of(kind))
        if sharding.kind in ("unknown", "manual") or "manual" in sharding.subgroups:
            return MeshSharding(mesh, ((),) * rank).attribute(meshes, range(rank))
        if sharding.kind == "maximal":  # Not cut, which is all that propagation needs to know.
            sharding = Sharding.replicate()
        return to_some_mesh(sharding, rank, [mesh]).attribute(meshes, open_dimensions)

    for place in places:
        sharding, op, types = place.sharding(), place.op, place.types
        place.set(MHLO_SHARDING, None)
        elements = sharding.elements if sharding.kind == "tuple" else [sharding] * len(types)
        if len(elements) != len(types) or not all(isinstance(kind, ir.RankedTensorType) for kind in types):
            continue
        if call_target(op) == FULL_TO_SHARD:
            op.attributes[_FULLY_MANUAL] = ir.BoolAttr.get(sharding.kind == "manual")
        attributes = [translate(*pair, place.open_dimensions()) for pair in zip(elements, types, strict=True)]
        if call_target(op) == CONSTRAINT and len(op.operands) == len(types) == 1:
            with ir.InsertionPoint(op):
                constraint = sdy.ShardingConstraintOp(op.operands[0], attributes[0])
                if sharding.shard_group:
                    sdy.ShardingGroupOp(op.operands[0], sharding.shard_group[1])
            for name in op.attributes:
                if name.startswith("hlopass."):
                    constraint.attributes[name] = op.attributes[name]
            replace_op(op, constraint.result)
        elif place.part != "op":
            place.set(SDY_SHARDING, attributes[0])
        elif attributes and not op.operation.name.startswith("sdy."):
            place.set(SDY_SHARDING, sdy.TensorShardingPerValueAttr.get(attributes))


def manual_values(ops: list[ir.OpView]) -> dict[ir.Value, bool]:
    """The values that depend on a shard in a translated module, and whether their region is manual on all devices."""
    functions = {op.sym_name.value: op for op in ops if isinstance(op, func.FuncOp)}
    pending = [
        (r, op.attributes[_FULLY_MANUAL].value) for op in ops if _FULLY_MANUAL in op.attributes for r in op.results
    ]
    found: dict[ir.Value, bool] = {}
    while pending:
        value, fully = pending.pop()
        if value in found:
            continue
        found[value] = fully
        for user in (use.owner for use in value.uses):
            if call_target(user) in (FULL_TO_SHARD, SHARD_TO_FULL):
                continue
            holder = functions[user.callee.value] if isinstance(user, func.CallOp) else user
            arguments = [argument for region in holder.regions for block in region for argument in block.arguments]
            results = user.operation.parent.results if user.operation.name == "stablehlo.return" else user.results
            pending += [(reached, fully) for reached in (*results, *arguments)]
    return found
