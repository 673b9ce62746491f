"""Conversions between the two notations of a sharding: XLA's array of devices, and Shardy's mesh axes.

On the mesh `["a"=4, "b"=2]`, device `2 * a + b` has the coordinates `(a, b)`. So these say the same:

    [{"b"}, {"a"}]    {devices=[2,4]<=[4,2]T(1,0)}
    [{"a"}, {}]       {devices=[4,1,2]<=[8] last_tile_dim_replicate}

A *subgroup* is a trailing dimension of the array that belongs to no dimension of the tensor, like the replicas above.
A *digit* is the `(size, stride)` of one axis of a transposed iota: `[4,2]T(1,0)` has `(2, 1), (4, 2)`. See `tiles.py`.

Every sharding on a mesh has an array of devices, but a given mesh cannot express every array. `Sharding` in `value.py`
calls these functions, and so does the parser for text that is written over a named mesh.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax

from hlopass.dialect_utils.sharding.fields import ShardingFields
from hlopass.dialect_utils.sharding.mesh import Axes, Axis, Mesh, MeshSharding, count_shards, merge_axes
from hlopass.dialect_utils.sharding.tiles import Digit, TileAssignment, split_digits


def flat_mesh(device_count: int) -> Mesh:
    """Return a mesh with one axis over all devices. Its sub-axes can express the shardings in iota form."""
    return Mesh((("devices", device_count),))


def from_mesh_sharding(sharding: MeshSharding, manual: Axes = ()) -> ShardingFields:
    """Return `sharding` as an array of devices, with the axes in `manual` as a manual subgroup.

    The array always ends in a manual, an unreduced and a replicated subgroup. `Sharding` drops those of size 1.
    """
    mesh = sharding.mesh
    if not mesh.shape:
        # In Shardy, a mesh without axes stands for one device if it lists one, and otherwise for "replicated".
        return ShardingFields("maximal", device=mesh.device_ids[0]) if mesh.device_ids else ShardingFields("replicated")

    # List the axes of each dimension of the array. The tensor is replicated along the axes that are left over.
    axes_per_dimension = [*sharding.dimensions, manual, sharding.unreduced]
    used = [axis for axes in axes_per_dimension for axis in axes]
    mesh_axes = mesh.refine(used)
    axes_per_dimension.append(tuple(axis for axis in mesh_axes if axis not in used))

    # Arrange the devices with one dimension for each mesh axis, and then reorder and merge those dimensions.
    # `refine` leaves out axes of size 1, so a mesh of one device has none, and gets a single dimension of size 1.
    sizes = [axis.size for axis in mesh_axes] or [1]
    if mesh.device_ids:
        tiles = TileAssignment.from_list(sizes, mesh.device_ids)
    else:
        tiles = TileAssignment.from_iota(sizes, reshape=[mesh.size], order=[0])
    order = [mesh_axes.index(axis) for axes in axes_per_dimension for axis in axes]
    tiles = tiles.transpose(order or [0]).reshape([count_shards(axes) for axes in axes_per_dimension])
    return ShardingFields("tiled", tiles, ("manual", "unreduced", "replicated"))


def to_mesh_sharding(sharding: ShardingFields, rank: int, mesh: Mesh) -> MeshSharding | None:
    """Express the sharding of a tensor of this `rank` in the axes of `mesh`, or return None if they cannot express it.

    `sharding` must be in XLA's normal form, as the fields of a `Sharding` are.
    """
    if sharding.kind == "replicated":
        return MeshSharding(mesh, ((),) * rank)
    if sharding.kind == "unreduced":
        all_axes = mesh.refine(())
        return MeshSharding(mesh, ((),) * rank, unreduced=all_axes)
    tiles = sharding.tiles
    if tiles is None or tiles.size != mesh.size or not {"replicated", "unreduced"}.issuperset(sharding.subgroups):
        return None

    # Mesh axes describe positions in the mesh, so replace each device id by its position.
    if mesh.device_ids:
        positions = {device: position for position, device in enumerate(mesh.device_ids)}
        devices = tiles.array().ravel().tolist()
        if positions.keys() != set(devices):
            return None
        tiles = TileAssignment.from_list(tiles.shape, [positions[device] for device in devices])
    if "replicated" in sharding.subgroups:
        # Replicas hold the same data, so their order is free. XLA's, by device id, need not be that of the positions.
        tiles = tiles.sort_last_dimension()

    # The positions must form a transposed iota, each of whose digits is made of mesh axes or sub-axes.
    if tiles.as_digits is None:
        return None
    digits_per_dimension = split_digits(tiles.as_digits, tiles.shape)
    if digits_per_dimension is None:
        return None
    axes_per_dimension = []
    for digits in digits_per_dimension:
        axes = [axis for digit in digits for axis in _axes_of_digit(digit, mesh)]
        if count_shards(axes) != math.prod(size for size, _ in digits):
            return None
        axes_per_dimension.append(merge_axes(axes))

    # The subgroups follow the tensor's `rank` dimensions, and in normal form the unreduced one comes before the
    # replicated one. Shardy wants its axes in the order of the mesh.
    unreduced = axes_per_dimension[rank] if "unreduced" in sharding.subgroups else ()
    in_mesh_order = (axis for axis in mesh.refine(unreduced) if axis in unreduced)
    return MeshSharding(mesh, tuple(axes_per_dimension[:rank]), merge_axes(in_mesh_order))


def to_any_mesh_sharding(sharding: ShardingFields, rank: int, meshes: Sequence[Mesh]) -> MeshSharding | None:
    """Express `sharding` on the first of `meshes` that can express it, or else on a mesh that is made for it.

    Return None if no mesh will do, as for a manual or an unknown sharding.
    """
    if sharding.device is not None:
        return MeshSharding(Mesh((), (sharding.device,)), ())
    candidates = [mesh for mesh in meshes if mesh.shape]
    if tiles := sharding.tiles:
        candidates.append(flat_mesh(tiles.size))
        if tiles.listed or split_digits(tiles.digits or (), tiles.shape) is None:
            # The devices are listed one by one, or their digits do not line up with the array's dimensions, so the flat
            # mesh may not do. The last resort is a mesh that lists the devices in the sharding's own order.
            candidates.append(replace(flat_mesh(tiles.size), device_ids=tuple(tiles.array().ravel().tolist())))
    elif sharding.kind == "replicated":
        candidates.append(Mesh())
    for mesh in candidates:
        if found := to_mesh_sharding(sharding, rank, mesh):
            return found
    return None


def to_named_sharding(
    sharding: ShardingFields, rank: int, jax_mesh: jax.sharding.Mesh
) -> jax.sharding.NamedSharding | None:
    """Return `sharding` as a `NamedSharding` on `jax_mesh`, or None if whole axes of that mesh cannot express it."""
    mesh = Mesh(tuple(jax_mesh.shape.items()))
    found = to_mesh_sharding(sharding, rank, mesh)
    if found is None:
        return None
    # A `PartitionSpec` cannot name a sub-axis.
    if any(axis != mesh.axis(axis.name) for axes in (*found.dimensions, found.unreduced) for axis in axes):
        return None
    names = [tuple(axis.name for axis in axes) or None for axes in found.dimensions]
    spec = jax.sharding.PartitionSpec(*names, unreduced={axis.name for axis in found.unreduced})
    return jax.sharding.NamedSharding(jax_mesh, spec)


def _axes_of_digit(digit: Digit, mesh: Mesh) -> Iterator[Axis]:
    """Yield the mesh axes and sub-axes that `digit` runs along, major first.

    A digit covers the interval of strides `[stride, size * stride)`, and so does each mesh axis. Yield the overlaps.
    On `["a"=4, "b"=2]`, "a" covers `[2, 8)` and "b" covers `[1, 2)`. The digit of size 4 and stride 1 covers `[1, 4)`,
    which is the minor half of "a" and all of "b".

    An overlap that does not divide evenly is skipped. The caller notices, as the sizes then fall short of the digit's.
    """
    size, stride = digit
    axis_end = mesh.size
    for name, axis_size in mesh.shape:
        # This axis covers `[axis_stride, axis_end)`, and the overlap is `[low, high)`.
        axis_stride = axis_end // axis_size
        high = min(axis_end, size * stride)
        low = max(axis_stride, stride)
        if high > low and axis_end % high == 0 and high % low == 0 and low % axis_stride == 0:
            yield Axis(name, pre_size=axis_end // high, size=high // low)
        axis_end = axis_stride
