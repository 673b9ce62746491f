"""The public `Sharding` class, which says which device holds which part of a tensor. It mirrors XLA's `HloSharding`.

This file holds the queries, the validation and the normal form. Parsing, printing and conversion are in `text.py`,
`proto.py` and `convert.py`, which work on the plain record of `fields.py`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.sharding import GSPMDSharding

from hlopass._jax_private import to_hlo_sharding
from hlopass.dialect_utils.sharding import convert
from hlopass.dialect_utils.sharding.fields import (
    METADATA_FIELDS,
    SUBGROUP_KINDS,
    ShardGroup,
    ShardingFields,
    ShardingKind,
)
from hlopass.dialect_utils.sharding.mesh import Axes, Mesh, MeshSharding, read_meshes
from hlopass.dialect_utils.sharding.proto import read_proto, write_proto
from hlopass.dialect_utils.sharding.text import format_sharding, parse_sharding
from hlopass.dialect_utils.sharding.tiles import ShardingError, TileAssignment, check_device

# A metadata entry as (name, value) pairs, which cannot be changed.
_FrozenMetadata = tuple[tuple[str, str | int], ...]


@dataclass(frozen=True, repr=False)
class Sharding:
    """Says which device holds which part of a tensor. It is XLA's `HloSharding` as an immutable, hashable value.

    Get one from `ModuleShardings.sharding`, or make one with a static method such as `parse`, `replicate` or `tile`.

    A tiled sharding splits the tensor into a grid of tiles, and has an array of device ids that says who holds each
    tile. The array has one dimension for each of the tensor's, and then one for each of its `subgroups`. So
    `{devices=[4,1,2]<=[8] last_tile_dim_replicate}` splits a matrix into 4 blocks of rows, each held by 2 devices.

    Equality compares XLA's normal forms, so it does not matter whether the devices were listed or given as an iota. The
    shard group counts in equality, and metadata does not.

    A method raises `ShardingError` if its arguments are invalid, or if it does not apply to this kind of sharding.
    """

    kind: ShardingKind
    """How the tensor is distributed, as one of these strings:

    - `"replicated"`: every device holds the whole tensor.
    - `"maximal"`: a single device holds the whole tensor.
    - `"tiled"`: an array of devices says who holds each tile.
    - `"manual"`: each device holds a value of its own, as inside `shard_map`.
    - `"unreduced"`: each device holds a partial result, such as one term of a sum.
    - `"unknown"`: the sharding is left to propagation.
    - `"tuple"`: there is one sharding for each leaf of a tuple, in `elements`.
    """
    _tiles: TileAssignment | None = None
    """The array of devices of a tiled sharding."""
    subgroups: tuple[ShardingKind, ...] = ()
    """The kind of each trailing dimension of `devices` that belongs to no dimension of the tensor.

    The devices along such a dimension share a tile. With `("replicated",)` they hold copies of it. The other kinds of
    subgroup are `"manual"`, `"unreduced"` and `"maximal"`.
    """
    _device: int | None = None
    """The device of a maximal sharding."""
    elements: tuple[Sharding, ...] = ()
    """The sharding of each leaf of a tuple. It is empty for every other kind."""
    _group: ShardGroup | None = None
    """The shard group of a sharding that is not a tuple: see `shard_group`."""
    _metadata: tuple[_FrozenMetadata, ...] = field(default=(), compare=False)
    _named_mesh_text: str | None = field(default=None, compare=False)
    """The source text of a sharding that was written over a named mesh, so that it is printed that way again."""

    @staticmethod
    def replicate() -> Sharding:
        """Return the sharding in which every device holds the whole tensor."""
        return Sharding("replicated")

    @staticmethod
    def manual() -> Sharding:
        """Return the sharding in which each device holds a value of its own, as inside `shard_map`."""
        return Sharding("manual")

    @staticmethod
    def unknown() -> Sharding:
        """Return the sharding that leaves the choice to propagation."""
        return Sharding("unknown")

    @staticmethod
    def unreduced() -> Sharding:
        """Return the sharding in which each device holds one term of a sum that has yet to be taken."""
        return Sharding("unreduced")

    @staticmethod
    def assign_device(device: int) -> Sharding:
        """Return the maximal sharding, which puts the whole tensor on `device`."""
        check_device(device)
        return Sharding("maximal", _device=device)

    @staticmethod
    def tile(devices: Any, subgroups: Sequence[ShardingKind] = ()) -> Sharding:
        """Return the sharding that puts the tile at `index` on `devices[index]`, an array of distinct ids.

        `tile([[0, 1], [2, 3]])` splits a matrix into quarters. `subgroups` gives kinds to the array's last dimensions:
        with `["replicated"]`, the same array splits a vector into halves, of which devices 0 and 1 both hold the first.
        """
        array = np.asarray(devices)
        if array.size and not np.issubdtype(array.dtype, np.integer):
            raise ShardingError(f"device ids are integers, not {array.dtype}")
        return Sharding._tiled(TileAssignment.from_list(array.shape, array.ravel()), subgroups)

    @staticmethod
    def tile_iota(
        shape: Sequence[int],
        reshape: Sequence[int] | None = None,
        transpose: Sequence[int] | None = None,
        subgroups: Sequence[ShardingKind] = (),
    ) -> Sharding:
        """Return `tile(arange(n).reshape(reshape).transpose(transpose).reshape(shape), subgroups)`.

        The array is never made, so this takes no memory for any number of devices.

        `n` is the product of `shape`. Without `reshape` and `transpose`, the devices are in ascending order.
        `tile_iota([2, 4], [4, 2], [1, 0])` is `{devices=[2,4]<=[4,2]T(1,0)}`.
        """
        reshape = [math.prod(shape)] if reshape is None else reshape
        order = range(len(reshape)) if transpose is None else transpose
        return Sharding._tiled(TileAssignment.from_iota(shape, reshape, order), subgroups)

    @staticmethod
    def tile_1d(count: int) -> Sharding:
        """Return the sharding that splits a vector into `count` tiles, with tile `i` on device `i`."""
        return Sharding.tile_iota([count])

    @staticmethod
    def tuple_of(elements: Iterable[Sharding]) -> Sharding:
        """Return the sharding of a tuple with these elements. Nested tuples are flattened, as in XLA."""
        return Sharding("tuple", elements=tuple(leaf for element in elements for leaf in element._leaves))

    @staticmethod
    def parse(text: str) -> Sharding:
        """Parse the text of an `mhlo.sharding` attribute, such as `"{devices=[2,4]<=[8]}"`, into XLA's normal form.

        Malformed text raises `ShardingError`, whereas jaxlib's own parser may abort the process.
        """
        return Sharding._from_fields(parse_sharding(text))

    def to_text(self, *, metadata: bool = True) -> str:
        """Return the text for an `mhlo.sharding` attribute. `metadata=False` omits metadata, like `str()`."""
        return format_sharding(self._to_fields(), with_metadata=metadata)

    def __str__(self) -> str:
        return self.to_text(metadata=False)

    def __repr__(self) -> str:
        return f"Sharding.parse({self.to_text()!r})"

    @staticmethod
    def from_proto(proto: Any) -> Sharding:
        """Convert from jaxlib's `OpSharding` proto."""
        return Sharding._from_fields(read_proto(proto))

    def to_proto(self) -> Any:
        """Convert to jaxlib's `OpSharding` proto. A sharding over a named mesh becomes its tiled form."""
        return write_proto(self._to_fields())

    @staticmethod
    def from_sdy(attribute: ir.Attribute, module: ir.Module | None = None) -> Sharding:
        """Convert from a `#sdy.sharding` attribute. If it names its mesh, pass the `module` that defines it."""
        try:
            sharding = MeshSharding.read(attribute, read_meshes(module) if module else {})
        except KeyError as error:
            raise ShardingError(f"{attribute} names {error}, which is not in the module that was given") from None
        return Sharding._from_mesh_sharding(sharding)

    def to_sdy(self, rank: int, module: ir.Module | None = None) -> ir.Attribute:
        """Convert to a `#sdy.sharding` attribute for a tensor of this `rank`.

        The attribute names the first mesh of `module` that can express the sharding, or else holds a mesh inline.
        Without a module, it is built in the current MLIR context. Manual, unknown and tuple shardings raise
        `ShardingError`, and shard groups and metadata are dropped.
        """
        meshes = read_meshes(module) if module else {}
        with module.context if module else ir.Context.current:
            return self._to_any_mesh_sharding(rank, list(meshes.values())).attribute(meshes)

    @staticmethod
    def from_jax(sharding: jax.sharding.Sharding, rank: int) -> Sharding:
        """Convert the JAX sharding of an array of this `rank`.

        Devices are numbered by their position in the JAX sharding's mesh, as they are in a module, and not by their
        ids.
        """
        return Sharding.from_proto(to_hlo_sharding(sharding, rank).to_proto())

    def to_jax(self, mesh: jax.sharding.Mesh | Sequence[jax.Device]) -> jax.sharding.Sharding:
        """Convert to a JAX sharding on a mesh or on a list of devices.

        A mesh gives a `NamedSharding`, and raises `ShardingError` if its axes cannot express the tiling. A list of
        devices gives a sharding that can hold any tiling. A maximal sharding becomes a `SingleDeviceSharding` in both
        cases.
        """
        rank = len(self.tile_counts)
        # Validation looks only at the rank of a shape, so any sizes will do.
        self.validate([0] * rank, len(mesh) if isinstance(mesh, Sequence) else mesh.size)
        if self.kind == "maximal":
            devices = mesh if isinstance(mesh, Sequence) else mesh.devices.ravel()
            return jax.sharding.SingleDeviceSharding(devices[self.device_for_tile(())])
        if isinstance(mesh, Sequence):
            return GSPMDSharding(mesh, self.to_proto())
        named = convert.to_named_sharding(self._to_fields(), rank, mesh)
        if named is None:
            raise ShardingError(f"the axes of {mesh} cannot express {self}")
        return named

    @property
    def metadata(self) -> tuple[dict[str, str | int], ...]:
        """The metadata entries, such as `({"op_name": "conv"},)`. A tuple has none of its own: ask its elements."""
        return tuple(map(dict, self._metadata))

    def with_metadata(self, *entries: Mapping[str, str | int]) -> Sharding:
        """Return a copy whose metadata is `entries`. In a tuple, every element gets them.

        An entry holds fields of XLA's `OpMetadata`, as in `{"op_name": "conv", "source_line": 7}`.
        """
        frozen = []
        for entry in entries:
            for name, value in entry.items():
                _check_metadata_field(name, value)
            # XLA prints the fields in a fixed order, and omits those that are empty or zero.
            frozen.append(tuple((name, entry[name]) for name in METADATA_FIELDS if entry.get(name)))
        return self._replace_leaves(_metadata=tuple(frozen))

    @property
    def shard_group(self) -> ShardGroup | None:
        """The shard group, such as `("shard_as", 1)`, or None. A tuple has the group that all its elements share.

        A shard group ties together the shardings of values that need not be connected by any op.
        """
        groups = {leaf._group for leaf in self._leaves}
        return groups.pop() if len(groups) == 1 else None

    @property
    def is_in_shard_group(self) -> bool:
        """Whether this sharding is in a shard group.

        A tuple is if all of its elements are, even if their groups differ.
        """
        return bool(self._leaves) and all(leaf._group for leaf in self._leaves)

    def shard_as(self, group: int) -> Sharding:
        """Return a copy in the shard group with the id `group`, all of whose members must be sharded the same way."""
        return self._replace_leaves(_group=("shard_as", _checked_group(group)), _named_mesh_text=None)

    def shard_like(self, group: int) -> Sharding:
        """Return a copy in the shard group with the id `group`, as a member that takes it only as a hint.

        Such a member keeps its own sharding if it states one, and otherwise takes the group's.
        """
        return self._replace_leaves(_group=("shard_like", _checked_group(group)), _named_mesh_text=None)

    def without_shard_group(self) -> Sharding:
        """Return a copy that is in no shard group."""
        return self._replace_leaves(_group=None)

    def faults(self, shape: Sequence[Any], device_count: int | None = None) -> list[str]:
        """Return a message for each reason why this sharding does not fit a tensor of `shape`, if any.

        For a tuple, pass a list of shapes. With `device_count`, also check that the sharding uses no device beyond that
        count and, if it is tiled, that it covers them all. Sizes need not divide evenly, as uneven tiles are padded.
        """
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
            last = self._tiles.max_device if self._tiles else self._device
            if last is not None and last >= device_count:
                found.append(f"it uses device {last}, but there are only {device_count} devices")
            elif self._tiles and self._tiles.size != device_count:
                found.append(f"it covers {self._tiles.size} of the {device_count} devices")
        return found

    def validate(self, shape: Sequence[Any], device_count: int | None = None) -> None:
        """Raise `ShardingError` if `faults` finds anything for these arguments."""
        if faults := self.faults(shape, device_count):
            raise ShardingError(f"invalid sharding {self}: {'; '.join(faults)}")

    def uses_device(self, device: int) -> bool:
        """Return whether `device` holds a part of the tensor, or of any element of a tuple.

        A replicated, manual or unreduced sharding uses every device, and an unknown one uses none.
        """
        if self.kind == "tuple":
            return any(element.uses_device(device) for element in self.elements)
        if self._tiles:
            return self._tiles.index_of(device) is not None
        if self.kind == "maximal":
            return device == self._device
        return self.kind != "unknown" and device >= 0

    @property
    def unique_device(self) -> int | None:
        """The device of a maximal sharding, or of a tuple that is all on one device. Otherwise None."""
        devices = {leaf._device for leaf in self._leaves}
        return devices.pop() if len(devices) == 1 else None

    @property
    def devices(self) -> np.ndarray:
        """The array of device ids, with its subgroup dimensions. Raises `ShardingError` unless tiled."""
        if self._tiles is None:
            raise ShardingError(f"{self} has no array of devices")
        return self._tiles.array()

    @property
    def tile_counts(self) -> tuple[int, ...]:
        """The number of tiles along each dimension of the tensor. It is empty unless the sharding is tiled."""
        return self._tiles.shape[: len(self._tiles.shape) - len(self.subgroups)] if self._tiles else ()

    def shard_count(self, dimension: int) -> int:
        """Return the number of tiles along `dimension`, which is 1 unless the sharding is tiled."""
        self._check_not_tuple()
        if self._tiles and not 0 <= dimension < len(self.tile_counts):
            raise ShardingError(f"{self} has no dimension {dimension}")
        return self.tile_counts[dimension] if self._tiles else 1

    def tile_index(self, device: int) -> tuple[int, ...]:
        """Return the position of the tile of `device` in the grid of tiles, or `()` unless the sharding is tiled.

        Under `{devices=[2,4]<=[8]}`, device 6 holds the tile `(1, 2)`. A device that is not used raises
        `ShardingError`.
        """
        self._check_not_tuple()
        if not self.uses_device(device):
            raise ShardingError(f"{self} does not use device {device}")
        index = self._tiles.index_of(device) if self._tiles else None
        return () if index is None else index[: len(self.tile_counts)]

    def device_for_tile(self, index: Sequence[int]) -> int:
        """Return the device that holds the tile at `index`. A maximal sharding returns its device for any index.

        Where a subgroup shares the tile, this is its first device. To get another, extend `index` into the subgroups.
        """
        if self._device is not None:
            return self._device
        shape = self._tiles.shape if self._tiles else ()
        full_index = (*index, *[0] * (len(shape) - len(index)))
        has_valid_length = len(self.tile_counts) <= len(index) <= len(shape)
        is_inside = all(position in range(size) for position, size in zip(full_index, shape, strict=False))
        if self._tiles is None or not has_valid_length or not is_inside:
            raise ShardingError(f"{self} has no tile {tuple(index)}")
        return self._tiles.device_at(full_index)

    def shard_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape that each device holds of a tensor of `shape`.

        Uneven tiles are padded to it: 10 rows in 4 tiles give 3 rows on every device.
        """
        self._check_not_tuple()
        self.validate(shape)
        return tuple(-(-size // self.shard_count(axis)) for axis, size in enumerate(shape))

    def tile_offset(self, shape: Sequence[int], device: int) -> tuple[int, ...]:
        """Return the index at which the tile of `device` starts, in a tensor of `shape`.

        With 5 elements in 4 tiles, the offsets are 0, 2, 4 and 5: a tile that is all padding starts at the tensor's
        end.
        """
        return self._tile_corner(shape, device, is_limit=False)

    def tile_limit(self, shape: Sequence[int], device: int) -> tuple[int, ...]:
        """Return the exclusive index at which the tile of `device` ends, in a tensor of `shape`.

        With 5 elements in 4 tiles, the limits are 2, 4, 5 and 5.
        """
        return self._tile_corner(shape, device, is_limit=True)

    def transpose(self, order: Sequence[int]) -> Sharding:
        """Return the sharding of `tensor.transpose(order)` in which every device keeps the data that it has."""
        self._check_not_tuple()
        rank = len(self.tile_counts) if self._tiles else len(order)
        if sorted(order) != list(range(rank)):
            raise ShardingError(f"{tuple(order)} is not a permutation of {rank} dimensions")
        if self._tiles is None:
            return replace(self, _named_mesh_text=None)
        subgroup_axes = range(rank, len(self._tiles.shape))
        return replace(self, _tiles=self._tiles.transpose([*order, *subgroup_axes]), _named_mesh_text=None)

    @staticmethod
    def _tiled(tiles: TileAssignment, subgroups: Sequence[ShardingKind] = ()) -> Sharding:
        """Return the sharding with this array of devices, in XLA's normal form, so that equal shardings compare equal.

        In normal form there is at most one subgroup of each kind, in the order of `SUBGROUP_KINDS`. No subgroup has
        size 1, and the replicas of each tile are in ascending order. The result need not be tiled: `devices=[1,1,8]`
        with a replicated subgroup becomes `{replicated}`.
        """
        rank = len(tiles.shape) - len(subgroups)
        if rank < 0:
            raise ShardingError(f"{len(subgroups)} subgroups do not fit in {len(tiles.shape)} dimensions of devices")
        for kind in subgroups:
            if kind not in SUBGROUP_KINDS:
                raise ShardingError(f"a subgroup is one of {', '.join(SUBGROUP_KINDS)}, not {kind}")
        if tiles.listed and tiles.size == 1:  # XLA cannot read a list of one device.
            return Sharding.assign_device(tiles.max_device)
        if not subgroups:
            return Sharding("tiled", tiles)

        # Gather the subgroup dimensions by kind, and find the kinds that span more than one device.
        order = list(range(rank))
        sizes: dict[ShardingKind, int] = {}
        for kind in SUBGROUP_KINDS:
            axes = [rank + index for index, other in enumerate(subgroups) if other == kind]
            order += axes
            if (size := math.prod(tiles.shape[axis] for axis in axes)) > 1:
                sizes[kind] = size

        # With a single tile and at most one such kind, a keyword says it all, and no array is needed. The exception is
        # "maximal", which as a keyword stands for just one device.
        if math.prod(tiles.shape[:rank]) == 1 and len(sizes) < 2 and "maximal" not in sizes:
            if sizes:
                (only_kind,) = sizes
                return Sharding(only_kind)
            # There is just one device.
            return Sharding("manual" if list(subgroups) == ["manual"] else "replicated")

        tiles = tiles.transpose(order).reshape([*tiles.shape[:rank], *sizes.values()])
        if "replicated" in sizes:
            # "replicated" is the last of `SUBGROUP_KINDS`, so the last dimension holds the replicas.
            tiles = tiles.sort_last_dimension()
        return Sharding("tiled", tiles, tuple(sizes))

    @staticmethod
    def _from_fields(fields: ShardingFields) -> Sharding:
        """Validate the record that the parser or a converter has produced, and bring it into normal form."""
        if fields.kind == "tuple":
            return Sharding.tuple_of(map(Sharding._from_fields, fields.elements))
        if fields.tiles is not None:
            sharding = Sharding._tiled(fields.tiles, fields.subgroups)
        elif fields.device is not None:
            sharding = Sharding.assign_device(fields.device)
        else:
            sharding = Sharding(fields.kind)
        if fields.shard_group:
            relation, group = fields.shard_group
            sharding = sharding.shard_as(group) if relation == "shard_as" else sharding.shard_like(group)
        if fields.metadata:
            sharding = sharding.with_metadata(*fields.metadata)
        if fields.named_mesh_text:
            sharding = replace(sharding, _named_mesh_text=fields.named_mesh_text)
        return sharding

    def _to_fields(self) -> ShardingFields:
        """Return this sharding as the record that the printer and the converters read."""
        return ShardingFields(
            kind=self.kind,
            tiles=self._tiles,
            subgroups=self.subgroups,
            device=self._device,
            elements=tuple(element._to_fields() for element in self.elements),
            shard_group=self._group,
            metadata=self.metadata,
            named_mesh_text=self._named_mesh_text,
        )

    @staticmethod
    def _from_mesh_sharding(sharding: MeshSharding, manual: Axes = ()) -> Sharding:
        """Convert a sharding from Shardy's terms. The axes in `manual` become a manual subgroup."""
        return Sharding._from_fields(convert.from_mesh_sharding(sharding, manual))

    def _to_mesh_sharding(self, rank: int, mesh: Mesh) -> MeshSharding | None:
        """Express this sharding in the axes of `mesh`, or return None if they cannot express it."""
        return convert.to_mesh_sharding(self._to_fields(), rank, mesh)

    def _to_any_mesh_sharding(self, rank: int, meshes: Sequence[Mesh]) -> MeshSharding:
        """Express this sharding on the first of `meshes` that can, or else on a new mesh. Raise if no mesh can."""
        # Validation looks only at the rank of a shape, so any sizes will do.
        self.validate([0] * rank)
        found = convert.to_any_mesh_sharding(self._to_fields(), rank, meshes)
        if found is None:
            raise ShardingError(f"no #sdy.sharding expresses {self}")
        return found

    @property
    def _leaves(self) -> tuple[Sharding, ...]:
        """The elements of a tuple, or else this sharding alone."""
        return self.elements if self.kind == "tuple" else (self,)

    def _replace_leaves(self, **changes: Any) -> Sharding:
        """Return a copy with these fields changed, in every element if this is a tuple."""
        leaves = [replace(leaf, **changes) for leaf in self._leaves]
        return Sharding.tuple_of(leaves) if self.kind == "tuple" else leaves[0]

    def _check_not_tuple(self) -> None:
        """Raise if this is a tuple, to which questions about tiles do not apply."""
        if self.kind == "tuple":
            raise ShardingError("a tuple sharding has no tiles of its own: ask one of its elements")

    def _tile_corner(self, shape: Sequence[int], device: int, *, is_limit: bool) -> tuple[int, ...]:
        """Return where the tile of `device` starts or, with `is_limit`, where the next one does, clipped to `shape`."""
        # A sharding that is not tiled has one tile, the whole tensor.
        tile_index = self.tile_index(device) or [0] * len(shape)
        tiles_ahead = 1 if is_limit else 0
        dimensions = zip(shape, self.shard_shape(shape), tile_index, strict=True)
        return tuple(min((index + tiles_ahead) * tile_size, size) for size, tile_size, index in dimensions)


def _checked_group(group: int) -> int:
    """Return the id of a shard group, after checking that it is a non-negative int64."""
    if not 0 <= group < 2**63:
        raise ShardingError(f"the shard group {group} is not between 0 and 2**63 - 1")
    return group


def _check_metadata_field(name: str, value: str | int) -> None:
    """Raise unless XLA's `OpMetadata` has a field of this name that can hold `value`."""
    if name not in METADATA_FIELDS:
        raise ShardingError(f"{name} is not one of the metadata fields: {', '.join(METADATA_FIELDS)}")
    field_type, _ = METADATA_FIELDS[name]
    if type(value) is not field_type or (isinstance(value, int) and not -(2**31) <= value < 2**31):
        raise ShardingError(f"{name} is {'a string' if field_type is str else 'a 32-bit integer'}, not {value!r}")
