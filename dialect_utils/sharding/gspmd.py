"""Translating GSPMD's annotations into Shardy's, because only Shardy's propagation can be run on its own.

`PropagatedClone` applies this to its clone of a GSPMD module. The result is only ever analysed, and never compiled.

A *site* is an op, or one argument or result of a function, that can carry a sharding. See `annotations.py`.
"""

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
from hlopass.dialect_utils.sharding.convert import flat_mesh
from hlopass.dialect_utils.sharding.mesh import SDY_SHARDING, MeshSharding
from hlopass.dialect_utils.sharding.value import Sharding

# On the custom call that enters a manual region: whether the region is manual on all axes.
_FULLY_MANUAL = "hlopass.fully_manual"


def translate_to_shardy(module: ir.OpView, sites: list[AttributeSite], partitions: int) -> None:
    """Replace the `mhlo.sharding` at each of `sites` with an `sdy` sharding, in place.

    The shardings are put on a mesh with one axis of `partitions` devices, where that can express them, and otherwise
    on meshes of their own. Manual regions stay between their custom calls, which are opaque to Shardy.
    """
    mesh = flat_mesh(partitions)
    body = module.regions[0].blocks[0]
    with ir.InsertionPoint.at_block_begin(body):
        meshes = {"hlopass.mesh": mesh}
        sdy.MeshOp("hlopass.mesh", mesh.attribute())

    def translate(sharding: Sharding, value_type: ir.Type, open_dimensions: list[int]) -> ir.Attribute:
        """Return the `#sdy.sharding` for one value. An unknown or manual sharding leaves every dimension open."""
        rank = len(shape_of(value_type))
        if sharding.kind in ("unknown", "manual") or "manual" in sharding.subgroups:
            return MeshSharding(mesh, ((),) * rank).attribute(meshes, range(rank))
        if sharding.kind == "maximal":  # The tensor is not split, which is all that propagation needs to know.
            sharding = Sharding.replicate()
        return sharding._to_any_mesh_sharding(rank, [mesh]).attribute(meshes, open_dimensions)

    for site in sites:
        sharding = site.sharding()
        op = site.op
        types = site.types
        site.set(MHLO_SHARDING, None)
        # A sharding that is no tuple holds for every result. Tuples and tokens get no sharding at all.
        elements = sharding.elements if sharding.kind == "tuple" else [sharding] * len(types)
        if len(elements) != len(types) or not all(isinstance(value_type, ir.RankedTensorType) for value_type in types):
            continue
        if call_target(op) == FULL_TO_SHARD:
            op.attributes[_FULLY_MANUAL] = ir.BoolAttr.get(sharding.kind == "manual")
        attributes = [
            translate(element, value_type, site.open_dimensions())
            for element, value_type in zip(elements, types, strict=True)
        ]
        # A `@Sharding` call becomes an op of Shardy's, which inherits the tags that lead back to the original.
        if call_target(op) == CONSTRAINT and len(op.operands) == len(types) == 1:
            with ir.InsertionPoint(op):
                constraint = sdy.ShardingConstraintOp(op.operands[0], attributes[0])
                if sharding.shard_group:
                    _relation, group_id = sharding.shard_group
                    sdy.ShardingGroupOp(op.operands[0], group_id)
            for name in op.attributes:
                if name.startswith("hlopass."):
                    constraint.attributes[name] = op.attributes[name]
            replace_op(op, constraint.result)
        elif site.part != "op":
            # An argument or a result of a function has one sharding, and an op has a list with one for each result.
            site.set(SDY_SHARDING, attributes[0])
        elif attributes and not op.operation.name.startswith("sdy."):
            site.set(SDY_SHARDING, sdy.TensorShardingPerValueAttr.get(attributes))


def find_manual_values(ops: list[ir.OpView]) -> dict[ir.Value, bool]:
    """Map each value inside a manual region of a translated module to whether the region is manual on all axes.

    GSPMD's regions have no body, so a value is inside one if it depends on a shard, through no other border of a
    region.
    """
    functions = {op.sym_name.value: op for op in ops if isinstance(op, func.FuncOp)}
    entries = [op for op in ops if _FULLY_MANUAL in op.attributes]
    pending = [(result, op.attributes[_FULLY_MANUAL].value) for op in entries for result in op.results]
    found: dict[ir.Value, bool] = {}
    while pending:
        value, is_fully_manual = pending.pop()
        if value in found:
            continue
        found[value] = is_fully_manual
        for user in (use.owner for use in value.uses):
            if call_target(user) in (FULL_TO_SHARD, SHARD_TO_FULL):
                continue
            # Follow the value into the callee or the regions of its user, and out of a region through its return. All
            # results and block arguments count as reached, whichever operand the value is.
            entered = functions[user.callee.value] if isinstance(user, func.CallOp) else user
            arguments = [argument for region in entered.regions for block in region for argument in block.arguments]
            results = user.operation.parent.results if user.operation.name == "stablehlo.return" else user.results
            pending += [(reached, is_fully_manual) for reached in (*results, *arguments)]
    return found
