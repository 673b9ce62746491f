"""The words that a sharding is made of."""

from typing import Literal

ShardingKind = Literal["replicated", "maximal", "tiled", "manual", "unknown", "unreduced", "tuple"]
ShardGroup = tuple[Literal["shard_as", "shard_like"], int]
Metadata = tuple[tuple[str, str | int], ...]

# In the order in which XLA keeps them.
SUBGROUP_KINDS: tuple[ShardingKind, ...] = ("maximal", "manual", "unreduced", "replicated")
# In the order in which XLA prints them, with their type and their field number in the `OpMetadata` proto.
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
