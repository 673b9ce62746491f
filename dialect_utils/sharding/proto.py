"""Conversions to and from jaxlib's `OpSharding` proto, behind `Sharding.to_proto` and `Sharding.from_proto`.

jaxlib has no accessor for a sharding's metadata or its named mesh, so this file also decodes a little of the protobuf
wire format.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from hlopass._jax_private import HloSharding
from hlopass.dialect_utils.sharding.fields import METADATA_FIELDS, REDUCTION_OP_TYPE, MetadataEntry, ShardingFields
from hlopass.dialect_utils.sharding.text import format_sharding, parse_sharding
from hlopass.dialect_utils.sharding.tiles import ShardingError, TileAssignment

# Field numbers in `OpSharding`.
_METADATA_FIELD = 7
_NAMED_SHARDING_FIELD = 14
# Protobuf's wire types: a variable-length integer, bytes that follow their length, and two of a fixed byte count.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_LENGTHS = {1: 8, 5: 4}
# Newer jaxlibs add this entry to the proto of every unreduced sharding. A sum is the default, so the text omits it.
_IMPLIED_METADATA = {"op_type": REDUCTION_OP_TYPE, "op_name": "SUM"}


def write_proto(sharding: ShardingFields) -> Any:
    """Return the `OpSharding` of a valid sharding, by way of jaxlib's text parser.

    That parser aborts the process on some malformed text. So it only sees text that is printed from checked numbers,
    and never the source text of a sharding over a named mesh.
    """
    elements = tuple(element._replace(named_mesh_text=None) for element in sharding.elements)
    sharding = sharding._replace(elements=elements, named_mesh_text=None)
    return HloSharding.from_string(format_sharding(sharding, with_metadata=True)).to_proto()


def read_proto(proto: Any) -> ShardingFields:
    """Return the fields of an `OpSharding`."""

    def kind_name(enum_value: Any) -> Any:
        """Return the name, in lower case, of a member of the enum `OpSharding.Type` or of its number."""
        return type(proto.type)(enum_value).name.lower()

    wire_fields = list(_decode_wire_fields(proto.SerializeToString()))
    # A sharding over a named mesh has no accessors, so it is read from the text that jaxlib prints for it.
    if any(number == _NAMED_SHARDING_FIELD for number, _ in wire_fields):
        return parse_sharding(str(HloSharding.from_proto(proto)))

    kind = kind_name(proto.type)
    devices = list(proto.tile_assignment_devices)
    if kind == "tuple":
        return ShardingFields("tuple", elements=tuple(map(read_proto, proto.tuple_shardings)))
    if kind == "other":  # The proto's name for "tiled".
        shape = list(proto.tile_assignment_dimensions)
        if reshape := list(proto.iota_reshape_dims):
            tiles = TileAssignment.from_iota(shape, reshape, list(proto.iota_transpose_perm))
        else:
            tiles = TileAssignment.from_list(shape, devices)
        subgroups = [kind_name(subgroup) for subgroup in proto.last_tile_dims]
        if proto.replicate_on_last_tile_dim:
            subgroups.append("replicated")
        sharding = ShardingFields("tiled", tiles, tuple(subgroups))
    elif kind == "maximal":
        if len(devices) != 1:
            raise ShardingError(f"a maximal sharding has one device, not {len(devices)}")
        sharding = ShardingFields("maximal", device=devices[0])
    else:
        sharding = ShardingFields(kind)

    if proto.is_shard_group:
        is_shard_as = proto.shard_group_type.name == "AS"
        sharding = sharding._replace(shard_group=("shard_as" if is_shard_as else "shard_like", proto.shard_group_id))
    entries = (_decode_metadata(data) for number, data in wire_fields if number == _METADATA_FIELD)
    return sharding._replace(metadata=tuple(entry for entry in entries if entry != _IMPLIED_METADATA))


def _decode_metadata(data: bytes) -> MetadataEntry:
    """Decode a serialized `OpMetadata` proto. Fields that are not in `METADATA_FIELDS` are dropped."""
    values = dict(_decode_wire_fields(data))
    entry: dict[str, str | int] = {}
    for name, (field_type, number) in METADATA_FIELDS.items():
        if number not in values:
            continue
        if field_type is str:
            entry[name] = values[number].decode()
        else:
            # A negative int32 is on the wire as a 64-bit two's complement.
            entry[name] = int(np.uint64(values[number]).astype(np.int32))
    return entry


def _decode_wire_fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Yield the field number and the value, an integer or bytes, of each top-level field of a serialized proto."""
    position = 0

    def read_varint() -> int:
        """Read an integer of 7 bits per byte, lowest first. A set top bit means that another byte follows."""
        nonlocal position
        start = position
        while data[position] & 0x80:
            position += 1
        position += 1
        return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(data[start:position]))

    while position < len(data):
        # A field starts with a tag, whose low three bits are the wire type, and whose other bits are the field number.
        number, wire_type = divmod(read_varint(), 8)
        if wire_type == _VARINT:
            yield number, read_varint()
        else:
            length = read_varint() if wire_type == _LENGTH_DELIMITED else _FIXED_LENGTHS[wire_type]
            position += length
            yield number, data[position - length : position]
