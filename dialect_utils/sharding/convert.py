"""Conversions of a `Sharding` to and from meshes, `sdy` attributes, protos and JAX shardings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.sharding import GSPMDSharding

from hlopass._jax_private import HloSharding
from hlopass.dialect_utils.sharding.fields import METADATA_FIELDS
from hlopass.dialect_utils.sharding.mesh import Axis, Mesh, MeshSharding, count_shards, merge_axes, read_meshes
from hlopass.dialect_utils.sharding.tiles import Digit, ShardingError, TileAssignment, split_digits

if TYPE_CHECKING:
    from hlopass.dialect_utils.sharding.value import Sharding

_METADATA_FIELD, _NAMED_SHARDING_FIELD = 7, 14  # Of the `OpSharding` proto.
# Newer jaxlibs note in every unreduced sharding's proto what goes without saying in its text.
_IMPLIED_METADATA = {"op_type": "sdy::reduction_op", "op_name": "SUM"}


def flat_mesh(count: int) -> Mesh:
    """One axis over all devices. Its parts express every iota sharding."""
    return Mesh((("devices", count),))


def to_mesh(sharding: Sharding, rank: int, mesh: Mesh) -> MeshSharding | None:
    """`sharding` over the axes of `mesh`, if they can express it."""
    if sharding.kind == "replicated":
        return MeshSharding(mesh, ((),) * rank)
    if sharding.kind == "unreduced":
        return MeshSharding(mesh, ((),) * rank, mesh.refine(()))
    tiles = sharding._tiles
    if tiles is None or tiles.size != mesh.size or not {"replicated", "unreduced"}.issuperset(sharding.subgroups):
        return None
    if mesh.device_ids:
        places = {device: place for place, device in enumerate(mesh.device_ids)}
        if places.keys() != set(devices := tiles.array().ravel().tolist()):
            return None
        tiles = TileAssignment.of_list(tiles.shape, map(places.__getitem__, devices))
    if "replicated" in sharding.subgroups:
        tiles = tiles.sort_last()
    if tiles.as_digits is None or (cut := split_digits(tiles.as_digits, tiles.shape)) is None:
        return None
    groups = []
    for digits in cut:
        axes = [axis for digit in digits for axis in _axes_of(digit, mesh)]
        if count_shards(axes) != math.prod(size for size, _ in digits):
            return None
        groups.append(merge_axes(axes))
    unreduced = groups[rank] if "unreduced" in sharding.subgroups else ()
    in_mesh_order = (part for part in mesh.refine(unreduced) if part in unreduced)
    return MeshSharding(mesh, tuple(groups[:rank]), merge_axes(in_mesh_order))


def to_some_mesh(sharding: Sharding, rank: int, meshes: Sequence[Mesh]) -> MeshSharding:
    """`sharding` over the first of `meshes` that can express it, or else over a mesh made for it."""
    sharding.validate([0] * rank)
    if sharding.kind == "maximal":
        return MeshSharding(Mesh((), (sharding.device_for_tile(()),)), ())
    candidates = [mesh for mesh in meshes if mesh.shape]
    if tiles := sharding._tiles:
        candidates.append(flat_mesh(tiles.size))
        if tiles.listed or split_digits(tiles.digits or (), tiles.shape) is None:
            candidates.append(replace(flat_mesh(tiles.size), device_ids=tuple(tiles.array().ravel().tolist())))
    elif sharding.kind == "replicated":
        candidates.append(Mesh())
    for mesh in candidates:
        if found := to_mesh(sharding, rank, mesh):
            return found
    raise ShardingError(f"no #sdy.sharding expresses {sharding}")


def _axes_of(digit: Digit, mesh: Mesh) -> Iterator[Axis]:
    """The parts of mesh axes that `digit` covers. They fall short of its size if it does not line up with them."""
    size, stride = digit
    top = mesh.size
    for name, length in mesh.shape:
        bottom = top // length
        high, low = min(top, size * stride), max(bottom, stride)
        if high > low and top % high == 0 and high % low == 0 and low % bottom == 0:
            yield Axis(name, top // high, high // low)
        top = bottom


def read_sdy(attribute: ir.Attribute, module: ir.Module | None) -> MeshSharding:
    try:
        return MeshSharding.read(attribute, read_meshes(module) if module else {})
    except KeyError as error:
        raise ShardingError(f"{attribute} names {error}, which is not in the module that was given") from None


def to_sdy(sharding: Sharding, rank: int, module: ir.Module | None) -> ir.Attribute:
    meshes = read_meshes(module) if module else {}
    with module.context if module else ir.Context.current:
        return to_some_mesh(sharding, rank, list(meshes.values())).attribute(meshes)


def to_jax(sharding: Sharding, mesh: jax.sharding.Mesh | Sequence[jax.Device]) -> jax.sharding.Sharding:
    rank = len(sharding.tile_counts)
    sharding.validate([0] * rank, len(mesh) if isinstance(mesh, Sequence) else mesh.size)
    if sharding.kind == "maximal":
        devices = mesh if isinstance(mesh, Sequence) else mesh.devices.ravel()
        return jax.sharding.SingleDeviceSharding(devices[sharding.device_for_tile(())])
    if isinstance(mesh, Sequence):
        return GSPMDSharding(mesh, to_proto(sharding))
    found = to_mesh(sharding, rank, Mesh(tuple(mesh.shape.items())))
    if found is None or any(
        a != found.mesh.axis(a.name) for axes in (*found.dimensions, found.unreduced) for a in axes
    ):
        raise ShardingError(f"the axes of {mesh} cannot express {sharding}")
    names = [tuple(axis.name for axis in axes) or None for axes in found.dimensions]
    spec = jax.sharding.PartitionSpec(*names, unreduced={axis.name for axis in found.unreduced})
    return jax.sharding.NamedSharding(mesh, spec)


def to_proto(sharding: Sharding) -> Any:
    # jaxlib sees only text that was printed from checked numbers, never the text that a named mesh came in.
    return HloSharding.from_string(sharding._replace_leaves(_named=None).to_text()).to_proto()


def from_proto(make: type[Sharding], proto: Any) -> Sharding:
    def kind_of(member: Any) -> Any:
        return type(proto.type)(member).name.lower()

    fields = list(_wire_fields(proto.SerializeToString()))
    if any(number == _NAMED_SHARDING_FIELD for number, _ in fields):
        return make.parse(str(HloSharding.from_proto(proto)))
    kind, devices = kind_of(proto.type), list(proto.tile_assignment_devices)
    if kind == "tuple":
        return make.tuple_of(map(make.from_proto, proto.tuple_shardings))
    if kind == "other":
        shape, reshape = list(proto.tile_assignment_dimensions), list(proto.iota_reshape_dims)
        iota = TileAssignment.of_iota(shape, reshape, list(proto.iota_transpose_perm)) if reshape else None
        subgroups: list[Any] = [*map(kind_of, proto.last_tile_dims), *["replicated"] * proto.replicate_on_last_tile_dim]
        sharding = make._tiled(iota or TileAssignment.of_list(shape, devices), subgroups)
    elif kind == "maximal":
        if len(devices) != 1:
            raise ShardingError(f"a maximal sharding has one device, not {len(devices)}")
        sharding = make.assign_device(devices[0])
    else:
        sharding = make(kind)
    if proto.is_shard_group:
        sharding = getattr(sharding, f"shard_{proto.shard_group_type.name.lower()}")(proto.shard_group_id)
    entries = (_read_metadata(data) for number, data in fields if number == _METADATA_FIELD)
    return sharding.with_metadata(*(entry for entry in entries if entry != _IMPLIED_METADATA))


def _read_metadata(data: bytes) -> dict[str, str | int]:
    found = dict(_wire_fields(data))
    return {
        name: found[number].decode() if kind is str else int(np.uint64(found[number]).astype(np.int32))
        for name, (kind, number) in METADATA_FIELDS.items()
        if number in found
    }


def _wire_fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """The (number, integer or bytes) fields of a serialized proto. jaxlib has no accessor for a sharding's metadata."""
    position = 0

    def varint() -> int:
        nonlocal position
        start = position
        while data[position] & 0x80:
            position += 1
        position += 1
        return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(data[start:position]))

    while position < len(data):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
        else:
            length = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
            position += length
            yield number, data[position - length : position]
