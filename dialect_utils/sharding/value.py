"""Which device holds which part of a tensor, as a frozen value. It mirrors XLA's `HloSharding`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from hlopass._jax_private import to_hlo_sharding
from hlopass.dialect_utils.sharding import convert
from hlopass.dialect_utils.sharding import text as spelling
from hlopass.dialect_utils.sharding.fields import METADATA_FIELDS, SUBGROUP_KINDS, Metadata, ShardGroup, ShardingKind
from hlopass.dialect_utils.sharding.mesh import Axes, MeshSharding, count_shards
from hlopass.dialect_utils.sharding.tiles import ShardingError, TileAssignment, check_device

if TYPE_CHECKING:
    import jax
    from jax.extend.mlir import ir


@dataclass(frozen=True, repr=False)
class Sharding:
    """Make one with a static method. Metadata does not count in equality and hash; the shard group does.

    A tiled sharding has an array of devices with one dimension for each of the tensor's, and then one for each of
    its `subgroups`. A method that is given something that it cannot answer raises `ShardingError`, a `ValueError`.
    """

    kind: ShardingKind
    _tiles: TileAssignment | None = None
    subgroups: tuple[ShardingKind, ...] = ()
    _device: int | None = None
    elements: tuple[Sharding, ...] = ()
    _group: ShardGroup | None = None
    _metadata: tuple[Metadata, ...] = field(default=(), compare=False)
    # The text of a sharding that was written over a named mesh, which is printed that way again.
    _named: str | None = field(default=None, compare=False)

    @staticmethod
    def replicate() -> Sharding:
        return Sharding("replicated")

    @staticmethod
    def manual() -> Sharding:
        return Sharding("manual")

    @staticmethod
    def unknown() -> Sharding:
        return Sharding("unknown")

    @staticmethod
    def unreduced() -> Sharding:
        return Sharding("unreduced")

    @staticmethod
    def assign_device(device: int) -> Sharding:
        """The whole tensor on one device."""
        check_device(device)
        return Sharding("maximal", _device=device)

    @staticmethod
    def tile(devices: Any, subgroups: Sequence[ShardingKind] = ()) -> Sharding:
        """Tile `index` on `devices[index]`. The array's last dimensions may be subgroups, such as `["replicated"]`."""
        array = np.asarray(devices)
        if array.size and not np.issubdtype(array.dtype, np.integer):
            raise ShardingError(f"device ids are integers, not {array.dtype}")
        return Sharding._tiled(TileAssignment.of_list(array.shape, array.ravel()), subgroups)

    @staticmethod
    def tile_iota(
        shape: Sequence[int],
        reshape: Sequence[int] | None = None,
        transpose: Sequence[int] | None = None,
        subgroups: Sequence[ShardingKind] = (),
    ) -> Sharding:
        """`tile(arange(n).reshape(reshape).transpose(transpose).reshape(shape))`, without making the array."""
        reshape = [math.prod(shape)] if reshape is None else reshape
        return Sharding._tiled(
            TileAssignment.of_iota(shape, reshape, range(len(reshape)) if transpose is None else transpose), subgroups
        )

    @staticmethod
    def tile_1d(count: int) -> Sharding:
        """A vector in `count` tiles, on the devices in order."""
        return Sharding.tile_iota([count])

    @staticmethod
    def tuple_of(elements: Iterable[Sharding]) -> Sharding:
        """One sharding for each leaf of a tuple. Nested tuples are flattened, as in XLA."""
        return Sharding("tuple", elements=tuple(leaf for element in elements for leaf in element._leaves))

    @staticmethod
    def parse(text: str) -> Sharding:
        """Reads the text of an `mhlo.sharding` attribute."""
        return spelling.parse(Sharding, text)

    def to_text(self, *, metadata: bool = True) -> str:
        """The text of an `mhlo.sharding` attribute. `str()` leaves the metadata out, as XLA's does."""
        return spelling.spell_sharding(self, metadata)

    def __str__(self) -> str:
        return self.to_text(metadata=False)

    def __repr__(self) -> str:
        return f"Sharding.parse({self.to_text()!r})"

    @staticmethod
    def from_proto(proto: Any) -> Sharding:
        """Reads jaxlib's `OpSharding`."""
        return convert.from_proto(Sharding, proto)

    def to_proto(self) -> Any:
        return convert.to_proto(self)

    @staticmethod
    def from_sdy(attribute: ir.Attribute, module: ir.Module | None = None) -> Sharding:
        """Reads a `#sdy.sharding`. `module` holds the mesh that it names."""
        return Sharding._from_mesh(convert.read_sdy(attribute, module))

    def to_sdy(self, rank: int, module: ir.Module | None = None) -> ir.Attribute:
        """A `#sdy.sharding` on the first mesh of `module` that can express it, or else on an inline mesh."""
        return convert.to_sdy(self, rank, module)

    @staticmethod
    def from_jax(sharding: jax.sharding.Sharding, rank: int) -> Sharding:
        """Devices are numbered by their place in the JAX sharding's mesh, as they are in a module."""
        return Sharding.from_proto(to_hlo_sharding(sharding, rank).to_proto())

    def to_jax(self, mesh: jax.sharding.Mesh | Sequence[jax.Device]) -> jax.sharding.Sharding:
        """A `NamedSharding` on a mesh or, on a list of devices, a sharding that may be any tiling."""
        return convert.to_jax(self, mesh)

    @property
    def metadata(self) -> tuple[dict[str, str | int], ...]:
        return tuple(map(dict, self._metadata))

    def with_metadata(self, *entries: Mapping[str, str | int]) -> Sharding:
        """Replaces the metadata, of every element of a tuple. An entry is such as `{"op_name": "conv"}`."""
        for name, value in (item for entry in entries for item in entry.items()):
            if name not in METADATA_FIELDS:
                raise ShardingError(f"{name} is not one of the metadata fields: {', '.join(METADATA_FIELDS)}")
            kind = METADATA_FIELDS[name][0]
            if type(value) is not kind or (isinstance(value, int) and not -(2**31) <= value < 2**31):
                raise ShardingError(f"{name} is {'a string' if kind is str else 'a 32-bit integer'}, not {value!r}")
        ordered = (tuple((name, entry[name]) for name in METADATA_FIELDS if entry.get(name)) for entry in entries)
        return self._replace_leaves(_metadata=tuple(ordered))

    @property
    def shard_group(self) -> ShardGroup | None:
        """Such as `("shard_as", 1)`. A tuple is in the group that all of its elements are in."""
        groups = {leaf._group for leaf in self._leaves}
        return groups.pop() if len(groups) == 1 else None

    @property
    def is_in_shard_group(self) -> bool:
        """A tuple is when all of its elements are, even if their groups differ."""
        return bool(self._leaves) and all(leaf._group for leaf in self._leaves)

    def shard_as(self, group: int) -> Sharding:
        """This sharding in a group whose members must all be sharded the same."""
        return self._replace_leaves(_group=("shard_as", _checked_group(group)), _named=None)

    def shard_like(self, group: int) -> Sharding:
        """This sharding in a group whose sharding is a hint, for members that have none."""
        return self._replace_leaves(_group=("shard_like", _checked_group(group)), _named=None)

    def without_shard_group(self) -> Sharding:
        return self._replace_leaves(_group=None)

    def faults(self, shape: Sequence[Any], device_count: int | None = None) -> list[str]:
        """Each reason why this cannot shard a tensor of `shape`, or a tuple of tensors of a list of shapes."""
        is_tuple = any(isinstance(size, Sequence) for size in shape)
        if self.kind == "tuple":
            if shape and not is_tuple:
                return ["a tuple sharding cannot shard one tensor"]
            if len(shape) != len(self.elements):
                return [f"the sharding has {len(self.elements)} elements, but the tuple has {len(shape)}"]
            faults = (element.faults(leaf, device_count) for element, leaf in zip(self.elements, shape, strict=True))
            return [f"element {index}: {fault}" for index, found in enumerate(faults) for fault in found]
        if is_tuple:
            return ["a tuple needs a tuple sharding"]
        found = []
        if self._tiles and len(self.tile_counts) != len(shape):
            found.append(f"it tiles {len(self.tile_counts)} dimensions, but the tensor has {len(shape)}")
        if device_count is not None:
            last = self._tiles.last_device if self._tiles else self._device
            if last is not None and last >= device_count:
                found.append(f"it uses device {last}, but there are only {device_count} devices")
            elif self._tiles and self._tiles.size != device_count:
                found.append(f"it covers {self._tiles.size} of the {device_count} devices")
        return found

    def validate(self, shape: Sequence[Any], device_count: int | None = None) -> None:
        if faults := self.faults(shape, device_count):
            raise ShardingError(f"invalid sharding {self}: {'; '.join(faults)}")

    def uses_device(self, device: int) -> bool:
        if self.kind == "tuple":
            return any(element.uses_device(device) for element in self.elements)
        if self._tiles:
            return self._tiles.index_of(device) is not None
        return device == self._device if self.kind == "maximal" else self.kind != "unknown" and device >= 0

    @property
    def unique_device(self) -> int | None:
        """The one device that holds everything, if there is one."""
        devices = {leaf._device for leaf in self._leaves}
        return devices.pop() if len(devices) == 1 else None

    @property
    def devices(self) -> np.ndarray:
        """The array of devices of a tiled sharding, subgroup dimensions included."""
        if self._tiles is None:
            raise ShardingError(f"{self} has no array of devices")
        return self._tiles.array()

    @property
    def tile_counts(self) -> tuple[int, ...]:
        """The number of tiles along each dimension of the tensor; empty unless tiled."""
        return self._tiles.shape[: len(self._tiles.shape) - len(self.subgroups)] if self._tiles else ()

    def shard_count(self, dimension: int) -> int:
        self._check_single()
        if self._tiles and not 0 <= dimension < len(self.tile_counts):
            raise ShardingError(f"{self} has no dimension {dimension}")
        return self.tile_counts[dimension] if self._tiles else 1

    def tile_index(self, device: int) -> tuple[int, ...]:
        """The tile that `device` holds; empty unless tiled."""
        self._check_single()
        if not self.uses_device(device):
            raise ShardingError(f"{self} does not use device {device}")
        return (self._tiles.index_of(device) or ())[: len(self.tile_counts)] if self._tiles else ()

    def device_for_tile(self, index: Sequence[int]) -> int:
        """The device that holds a tile: the first of its subgroups, unless `index` goes on into them."""
        if self._device is not None:
            return self._device
        shape = self._tiles.shape if self._tiles else ()
        full = (*index, *[0] * (len(shape) - len(index)))
        in_range = len(self.tile_counts) <= len(index) <= len(shape) and all(
            map(range.__contains__, map(range, shape), full)
        )
        if self._tiles is None or not in_range:
            raise ShardingError(f"{self} has no tile {tuple(index)}")
        return self._tiles.device_at(full)

    def shard_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape on each device. Uneven tiles are padded to it."""
        self._check_single()
        self.validate(shape)
        return tuple(-(-size // self.shard_count(axis)) for axis, size in enumerate(shape))

    def tile_offset(self, shape: Sequence[int], device: int) -> tuple[int, ...]:
        """Where the tile of `device` starts. A tile that is all padding starts and ends at the tensor's end."""
        return self._corner(shape, device, 0)

    def tile_limit(self, shape: Sequence[int], device: int) -> tuple[int, ...]:
        """Where the tile of `device` ends, exclusive, without its padding."""
        return self._corner(shape, device, 1)

    def transpose(self, order: Sequence[int]) -> Sharding:
        """The sharding of `tensor.transpose(order)`."""
        self._check_single()
        rank = len(self.tile_counts) if self._tiles else len(order)
        if sorted(order) != list(range(rank)):
            raise ShardingError(f"{tuple(order)} is not a permutation of {rank} dimensions")
        if self._tiles is None:
            return replace(self, _named=None)
        return replace(self, _tiles=self._tiles.transpose([*order, *range(rank, len(self._tiles.shape))]), _named=None)

    @staticmethod
    def _tiled(tiles: TileAssignment, subgroups: Sequence[ShardingKind] = ()) -> Sharding:
        """XLA's normal form: subgroups of one dropped, the rest merged by kind and sorted, replicas ascending."""
        rank = len(tiles.shape) - len(subgroups)
        if rank < 0:
            raise ShardingError(f"{len(subgroups)} subgroups do not fit in {len(tiles.shape)} dimensions of devices")
        for kind in subgroups:
            if kind not in SUBGROUP_KINDS:
                raise ShardingError(f"a subgroup is one of {', '.join(SUBGROUP_KINDS)}, not {kind}")
        if tiles.listed and tiles.size == 1:  # XLA cannot read a list of one device.
            return Sharding.assign_device(tiles.last_device)
        if not subgroups:
            return Sharding("tiled", tiles)
        axes = {kind: [rank + i for i, other in enumerate(subgroups) if other == kind] for kind in SUBGROUP_KINDS}
        sizes = {kind: size for kind in axes if (size := math.prod(tiles.shape[axis] for axis in axes[kind])) > 1}
        if math.prod(tiles.shape[:rank]) == 1 and len(sizes) < 2 and "maximal" not in sizes:
            return Sharding(next(iter(sizes), "manual" if list(subgroups) == ["manual"] else "replicated"))
        tiles = tiles.transpose([*range(rank), *(axis for kind in axes for axis in axes[kind])])
        tiles = tiles.reshape([*tiles.shape[:rank], *sizes.values()])
        return Sharding("tiled", tiles.sort_last() if "replicated" in sizes else tiles, tuple(sizes))

    @staticmethod
    def _from_mesh(sharding: MeshSharding, manual: Axes = ()) -> Sharding:
        mesh = sharding.mesh
        if not mesh.shape:
            return Sharding.assign_device(*mesh.device_ids) if mesh.device_ids else Sharding.replicate()
        groups = [*sharding.dimensions, manual, sharding.unreduced]
        used = [axis for axes in groups for axis in axes]
        parts = mesh.refine(used)
        groups.append(tuple(part for part in parts if part not in used))
        order = [parts.index(axis) for axes in groups for axis in axes]
        sizes = [part.size for part in parts] or [1]
        tiles = (
            TileAssignment.of_list(sizes, mesh.device_ids)
            if mesh.device_ids
            else TileAssignment.of_iota(sizes, [mesh.size], [0])
        )
        tiles = tiles.transpose(order or [0]).reshape([count_shards(axes) for axes in groups])
        return Sharding._tiled(tiles, ("manual", "unreduced", "replicated"))

    @property
    def _leaves(self) -> tuple[Sharding, ...]:
        return self.elements if self.kind == "tuple" else (self,)

    def _replace_leaves(self, **changes: Any) -> Sharding:
        leaves = [replace(leaf, **changes) for leaf in self._leaves]
        return Sharding.tuple_of(leaves) if self.kind == "tuple" else leaves[0]

    def _check_single(self) -> None:
        if self.kind == "tuple":
            raise ShardingError("a tuple sharding has no tiles of its own: ask one of its elements")

    def _corner(self, shape: Sequence[int], device: int, step: int) -> tuple[int, ...]:
        index = self.tile_index(device) or [0] * len(shape)
        tiles = zip(shape, self.shard_shape(shape), index, strict=True)
        return tuple(min((place + step) * tile, size) for size, tile, place in tiles)


def _checked_group(group: int) -> int:
    if not 0 <= group < 2**63:
        raise ShardingError(f"the shard group {group} is not between 0 and 2**63 - 1")
    return group
