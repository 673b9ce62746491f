from __future__ import annotations

from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from hlopass.dialect_utils.ir.ops import nested_ops
from hlopass.dialect_utils.sharding.annotations import MHLO_SHARDING, Place, leaf_types, places_with, shape_of
from hlopass.dialect_utils.sharding.mesh import Mesh
from hlopass.dialect_utils.sharding.tiles import ShardingError
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import PassError, Run


# What JAX itself annotates is valid. Text from elsewhere reaches its modules on custom calls.
@register_pass("sharding-verify", needs=["stablehlo.custom_call"])
def verify_shardings(module: ir.Module, run: Run, *, devices: int | None = None) -> None:
    """Report each sharding that is malformed, or that does not fit its tensor or the devices.

    MLIR does not look into `mhlo.sharding` strings, and XLA aborts the process on some bad ones. Shardy's attributes
    have a verifier of their own, which does not know how many devices there are.

    `devices` is the number of devices to check against. By default it is the module's `mhlo.num_partitions`.
    """
    attributes = module.operation.attributes
    if devices is None and "mhlo.num_partitions" in attributes:
        if not isinstance(stated := attributes["mhlo.num_partitions"], ir.IntegerAttr) or stated.value < 1:
            raise PassError(module.operation, f"mhlo.num_partitions is a positive integer, not {stated}")
        devices = stated.value
    errors = []
    for op in nested_ops(module):
        if isinstance(op, sdy.MeshOp) and (fault := _mesh_fault(Mesh.read(op.mesh), devices)):
            errors.append(PassError(op, f"invalid mesh @{op.sym_name.value}: {fault}"))
        for place in places_with(MHLO_SHARDING, [op]):
            if faults := list(_faults(place, devices)):
                errors.append(PassError(place.anchor, f"invalid sharding of {place}: {'; '.join(faults)}"))
    for error in errors[:-1]:
        error.location.emit_error(str(error))
    if errors:
        raise errors[-1]


def _mesh_fault(mesh: Mesh, devices: int | None) -> str | None:
    # A module for one device is not partitioned, whatever mesh it was traced under.
    if devices is None or devices == 1:
        return None
    if max(mesh.device_ids, default=0) >= devices:
        return f"it uses device {max(mesh.device_ids)}, but there are only {devices} devices"
    return f"it has {mesh.size} devices, but there are {devices}" if mesh.size not in (1, devices) else None


def _faults(place: Place, devices: int | None) -> Iterator[str]:
    try:
        sharding = place.sharding()
    except ShardingError as error:
        yield str(error)
        return
    types = leaf_types(place.types)
    if any(isinstance(kind, ir.UnrankedTensorType) for kind in types):
        return
    shapes = list(map(shape_of, types))
    if sharding.kind == "tuple":
        # An op with no results, such as a callback, stands for a tuple that XLA fills in.
        yield from sharding.faults(shapes or [()] * len(sharding.elements), devices)
    else:
        # One sharding on an op with several results holds for each of them.
        shapes = shapes or [(1,) * len(sharding.tile_counts)]
        yield from dict.fromkeys(fault for shape in shapes for fault in sharding.faults(shape, devices))
    if sharding._tiles and (beyond := [d for d in place.open_dimensions() if d >= len(sharding.tile_counts)]):
        yield f"it leaves dimension {beyond[0]} unspecified, but tiles only {len(sharding.tile_counts)}"
