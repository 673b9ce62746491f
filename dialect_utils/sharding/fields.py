"""The parts of an XLA sharding, as a plain record.

The parser, the printer and the converters (`text.py`, `proto.py`, `convert.py`) exchange this record, so none of them
depends on `Sharding`. `value.py` turns a record into a `Sharding` and back.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from hlopass.dialect_utils.sharding.tiles import TileAssignment

# The docstring of `Sharding.kind` says what each kind means.
ShardingKind = Literal["replicated", "maximal", "tiled", "manual", "unknown", "unreduced", "tuple"]
# How a sharding is tied to its shard group, and the id of that group.
ShardGroup = tuple[Literal["shard_as", "shard_like"], int]
# One `OpMetadata`, such as `{"op_name": "conv", "source_line": 7}`. It says where a sharding came from.
MetadataEntry = Mapping[str, str | int]

# The kinds that a subgroup can have, in the order in which XLA keeps subgroups.
SUBGROUP_KINDS: tuple[ShardingKind, ...] = ("maximal", "manual", "unreduced", "replicated")
# The fields of a metadata entry in the order in which XLA prints them, each with its Python type and its field number
# in the `OpMetadata` proto.
METADATA_FIELDS: dict[str, tuple[type, int]] = {
    "op_type": (str, 1),
    "op_name": (str, 2),
    "source_file": (str, 3),
    "source_line": (int, 4),
    "source_end_line": (int, 17),
    "source_column": (int, 18),
    "source_end_column": (int, 19),
    "deduplicated_name": (str, 12),
    "scheduling_name": (str, 16),
    "stack_frame_id": (int, 15),
}
# A sharding in tiled form has no field for the op that combines its unreduced parts. XLA records that op as a
# metadata entry with this `op_type`, and an `op_name` of "SUM", "MAX" or "MIN".
REDUCTION_OP_TYPE = "sdy::reduction_op"


class ShardingFields(NamedTuple):
    """A sharding as it was written, which may be invalid and need not be in XLA's normal form."""

    kind: ShardingKind
    tiles: TileAssignment | None = None
    """The array of devices, if the kind is "tiled"."""
    subgroups: tuple[ShardingKind, ...] = ()
    """The kind of each trailing dimension of `tiles` that belongs to no dimension of the tensor."""
    device: int | None = None
    """The device that holds the tensor, if the kind is "maximal"."""
    elements: tuple[ShardingFields, ...] = ()
    """The sharding of each leaf, if the kind is "tuple"."""
    shard_group: ShardGroup | None = None
    """The shard group that the sharding belongs to, if any."""
    metadata: tuple[MetadataEntry, ...] = ()
    """The metadata entries, in order."""
    named_mesh_text: str | None = None
    """If it was written over a named mesh, that text without outer braces or metadata: `mesh['a'=2], [{'a'}]`."""
