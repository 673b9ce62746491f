"""A sharding as Shardy sees it: the axes of a device mesh along which each dimension of a tensor is sharded.

`Axis`, `Mesh` and `MeshSharding` are frozen copies of Shardy's `AxisRefAttr`, `MeshAttr` and `TensorShardingAttr`.
`ModuleShardings` answers with them, and the partitioning passes plan with them. Lists of axes are *major first*: a
dimension that is sharded along `("a", "b")` is split along "a", and each piece is split again along "b".
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

# The attribute in which an op, or an argument or a result of a function, states its sharding for Shardy.
SDY_SHARDING = "sdy.sharding"


@dataclass(frozen=True, slots=True, order=True)
class Axis:
    """A mesh axis, or a sub-axis, which Shardy writes as `"a":(pre_size)size`.

    An axis "a" of size 8 is `Axis("a", 1, 8)`. Reshaped to 2 x 4, it has the major sub-axis `Axis("a", 1, 2)` and the
    minor sub-axis `Axis("a", 2, 4)`.
    """

    name: str
    pre_size: int
    """The product of the sizes of the sub-axes that are major to this one. It is 1 for a whole axis."""
    size: int

    def split(self, major: int) -> tuple[Axis, Axis]:
        """Split this axis into a major sub-axis of size `major`, and the minor sub-axis that remains."""
        return Axis(self.name, self.pre_size, major), Axis(self.name, self.pre_size * major, self.size // major)

    def is_independent_of(self, other: Axis) -> bool:
        """Return whether one tensor can be sharded along both axes.

        That holds for different axes, and for sub-axes of one axis that do not overlap and come from the same reshape
        of it.
        """
        first, second = sorted((self, other))
        return self.name != other.name or second.pre_size % (first.pre_size * first.size) == 0


# Mesh axes, major first, such as those along which one dimension is sharded.
Axes = tuple[Axis, ...]


def count_shards(axes: Iterable[Axis]) -> int:
    """Return the number of shards of a dimension that is sharded along `axes`."""
    return math.prod(axis.size for axis in axes)


def merge_axes(axes: Iterable[Axis]) -> Axes:
    """Return `axes` in the only form that Shardy accepts: without axes of size 1, and with adjacent sub-axes merged.

    For example, `"a":(1)2, "a":(2)4` becomes `"a":(1)8`.
    """
    merged: list[Axis] = []
    for axis in axes:
        last = merged[-1] if merged else None
        if last and last.name == axis.name and last.pre_size * last.size == axis.pre_size:
            merged[-1] = Axis(last.name, last.pre_size, last.size * axis.size)
        elif axis.size > 1:
            merged.append(axis)
    return tuple(merged)


@dataclass(frozen=True, slots=True)
class Mesh:
    """A grid of devices with named axes.

    As in Shardy, `Mesh()` is a placeholder for replicated values, and a mesh with one device id and no axes is that
    device.
    """

    shape: tuple[tuple[str, int], ...] = ()
    """The name and the size of each axis, major first."""
    device_ids: tuple[int, ...] = ()
    """The devices in row-major order. It is empty if they are simply 0, 1, 2 and so on."""

    @staticmethod
    def read(attribute: ir.Attribute) -> Mesh:
        """Read a `#sdy.mesh` attribute."""
        mesh = sdy.MeshAttr(attribute)
        axes = map(sdy.MeshAxisAttr, mesh.axes)
        return Mesh(tuple((axis.name, axis.size) for axis in axes), tuple(mesh.device_ids))

    def attribute(self) -> ir.Attribute:
        """Build the `#sdy.mesh` attribute of this mesh."""
        return sdy.MeshAttr.get([sdy.MeshAxisAttr.get(*axis) for axis in self.shape], list(self.device_ids))

    @property
    def size(self) -> int:
        """The number of devices."""
        return math.prod(size for _, size in self.shape)

    def axis(self, name: str) -> Axis:
        """Return the whole axis with this name."""
        return Axis(name, 1, dict(self.shape)[name])

    def refine(self, axes: Iterable[Axis]) -> Axes:
        """Return all axes of the mesh in order, split so that each of the given independent `axes` is one of them.

        On `["a"=8, "b"=2]`, the sub-axis `"a":(2)2` gives `"a":(1)2, "a":(2)2, "a":(4)2, "b"`. Axes of size 1 are left
        out.
        """
        axes = list(axes)
        parts = []
        for name, size in self.shape:
            covered = 1
            for axis in sorted(axis for axis in axes if axis.name == name):
                parts += [Axis(name, covered, axis.pre_size // covered), axis]
                covered = axis.pre_size * axis.size
            parts.append(Axis(name, covered, size // covered))
        return tuple(part for part in parts if part.size > 1)

    def groups(self, axes: Sequence[Axis]) -> np.ndarray:
        """Return the replica groups along `axes`: one row for each set of devices that differ only along them.

        Column `i` holds shard `i`. On `["a"=2, "b"=2]`, the groups along "a" are `[[0, 2], [1, 3]]`.
        """
        parts = self.refine(axes)
        devices = np.array(self.device_ids or range(self.size), np.int64).reshape([part.size for part in parts])
        others = [part for part in parts if part not in axes]
        order = [parts.index(part) for part in (*others, *axes)]
        return devices.transpose(order).reshape(-1, count_shards(axes))


@dataclass(frozen=True, slots=True)
class MeshSharding:
    """How a tensor is sharded on a mesh. It is replicated along the axes that are not mentioned."""

    mesh: Mesh
    dimensions: tuple[Axes, ...]
    """For each dimension of the tensor, the axes along which it is sharded, major first."""
    unreduced: Axes = ()
    """The axes along which devices hold terms of a sum that has yet to be taken."""

    @staticmethod
    def read(attribute: ir.Attribute, meshes: dict[str, Mesh]) -> MeshSharding:
        """Read a `#sdy.sharding`, given the module's `meshes` by name. Open dimensions are read as closed."""
        sharding = sdy.TensorShardingAttr(attribute)
        mesh_or_name = sharding.mesh_or_ref
        if sdy.MeshAttr.isinstance(mesh_or_name):
            mesh = Mesh.read(mesh_or_name)
        else:
            mesh = meshes[ir.FlatSymbolRefAttr(mesh_or_name).value]

        def read_axes(attributes: Iterable[ir.Attribute]) -> Axes:
            axes = []
            for axis in map(sdy.AxisRefAttr, attributes):
                if axis.sub_axis_info is None:
                    axes.append(mesh.axis(axis.name))
                else:
                    sub_axis = sdy.SubAxisInfoAttr(axis.sub_axis_info)
                    axes.append(Axis(axis.name, sub_axis.pre_size, sub_axis.size))
            return merge_axes(axes)

        dimensions = tuple(read_axes(sdy.DimensionShardingAttr(entry).axes) for entry in sharding.dimension_shardings)
        return MeshSharding(mesh, dimensions, read_axes(sharding.unreduced_axes))

    def attribute(self, meshes: dict[str, Mesh], open_dimensions: Iterable[int] = ()) -> ir.Attribute:
        """Build a `#sdy.sharding`, which names the mesh if `meshes` has it and holds it inline otherwise.

        Propagation may add axes to the `open_dimensions`. All other dimensions are closed.
        """

        def build_axis(axis: Axis) -> ir.Attribute:
            if axis == self.mesh.axis(axis.name):
                return sdy.AxisRefAttr.get(axis.name)
            return sdy.AxisRefAttr.get(axis.name, sdy.SubAxisInfoAttr.get(axis.pre_size, axis.size))

        def build_axes(axes: Axes) -> list[ir.Attribute]:
            return [build_axis(axis) for axis in merge_axes(axes)]

        opened = set(open_dimensions)
        dimensions = []
        for index, axes in enumerate(self.dimensions):
            is_closed = index not in opened
            dimensions.append(sdy.DimensionShardingAttr.get(build_axes(axes), is_closed))
        mesh_name = next((name for name, mesh in meshes.items() if mesh == self.mesh), None)
        return sdy.TensorShardingAttr.get(
            mesh_name or self.mesh.attribute(), dimensions, unreduced_axes=build_axes(self.unreduced)
        )

    @property
    def shard_counts(self) -> tuple[int, ...]:
        """The number of shards along each dimension."""
        return tuple(map(count_shards, self.dimensions))


def read_meshes(module: ir.Module | ir.OpView) -> dict[str, Mesh]:
    """Return the meshes that the `sdy.mesh` ops of a module define, by name."""
    ops = module.operation.regions[0].blocks[0].operations
    return {op.sym_name.value: Mesh.read(op.mesh) for op in ops if isinstance(op, sdy.MeshOp)}
