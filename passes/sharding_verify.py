"""The pass `sharding-verify`. It runs first, so that a bad sharding gets a diagnostic before XLA can abort on it."""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from hlopass.dialect_utils.ir.ops import nested_ops
from hlopass.dialect_utils.sharding.annotations import (
    MHLO_SHARDING,
    AttributeSite,
    leaf_types,
    shape_of,
    sites_with_attribute,
)
from hlopass.dialect_utils.sharding.mesh import Mesh
from hlopass.dialect_utils.sharding.tiles import ShardingError
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import PassError, Run


# The shardings that JAX itself writes are valid. Text from elsewhere only reaches its modules on custom calls.
@register_pass("sharding-verify", needs=["stablehlo.custom_call"])
def verify_shardings(module: ir.Module, run: Run, *, devices: int | None = None) -> None:
    """Report each sharding that is malformed, or that does not fit its tensor or the devices.

    MLIR does not look into `mhlo.sharding` strings, and XLA aborts the process on some bad ones. Shardy's attributes
    have a verifier of their own, but that does not know how many devices there are, so meshes are checked here too.

    `devices` is the number of devices to check against. By default it is the module's `mhlo.num_partitions`.
    """
    attributes = module.operation.attributes
    if devices is None and "mhlo.num_partitions" in attributes:
        stated = attributes["mhlo.num_partitions"]
        if not isinstance(stated, ir.IntegerAttr) or stated.value < 1:
            raise PassError(module.operation, f"mhlo.num_partitions is a positive integer, not {stated}")
        devices = stated.value
    errors = []
    for op in nested_ops(module):
        if isinstance(op, sdy.MeshOp) and (fault := _mesh_fault(Mesh.read(op.mesh), devices)):
            errors.append(PassError(op, f"invalid mesh @{op.sym_name.value}: {fault}"))
        for site in sites_with_attribute(MHLO_SHARDING, [op]):
            if faults := list(_sharding_faults(site, devices)):
                errors.append(PassError(site.anchor, f"invalid sharding of {site}: {'; '.join(faults)}"))
    # Only one error can be raised, so the others are emitted as diagnostics.
    for error in errors[:-1]:
        error.location.emit_error(str(error))
    if errors:
        raise errors[-1]


def _mesh_fault(mesh: Mesh, devices: int | None) -> str | None:
    """Return why `mesh` does not fit this many `devices`, or None if it does or their number is unknown."""
    # A module for one device is not partitioned, whatever mesh it was traced under.
    if devices is None or devices == 1:
        return None
    if max(mesh.device_ids, default=0) >= devices:
        return f"it uses device {max(mesh.device_ids)}, but there are only {devices} devices"
    # A mesh of size 1 is empty or names a single device, and is valid with any number of devices.
    if mesh.size not in (1, devices):
        return f"it has {mesh.size} devices, but there are {devices}"
    return None


def _sharding_faults(site: AttributeSite, devices: int | None) -> Iterator[str]:
    """Yield each reason why the `mhlo.sharding` at `site` is invalid. `devices` is None if their number is unknown."""
    try:
        sharding = site.sharding()
    except ShardingError as error:
        yield str(error)
        return
    types = leaf_types(site.types)
    # There is no shape to check an unranked tensor's sharding against.
    if any(isinstance(leaf_type, ir.UnrankedTensorType) for leaf_type in types):
        return
    shapes = list(map(shape_of, types))
    if sharding.kind == "tuple":
        # An op with no results, such as a callback, stands for a tuple that XLA fills in.
        yield from sharding.faults(shapes or [()] * len(sharding.elements), devices)
    else:
        # One sharding on an op with several results holds for each of them, and a fault that they share is reported
        # once. With no results, a made-up shape of the right rank lets the devices still be checked.
        shapes = shapes or [(1,) * len(sharding.tile_counts)]
        yield from dict.fromkeys(fault for shape in shapes for fault in sharding.faults(shape, devices))
    if sharding.kind == "tiled":
        rank = len(sharding.tile_counts)
        if out_of_range := [dimension for dimension in site.open_dimensions() if dimension >= rank]:
            yield f"it leaves dimension {out_of_range[0]} unspecified, but tiles only {rank}"
