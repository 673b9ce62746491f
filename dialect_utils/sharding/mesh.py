"""A sharding as Shardy sees it: the axes of a device mesh on each dimension of a tensor."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

SDY_SHARDING = "sdy.sharding"


@dataclass(frozen=True, slots=True, order=True)
class Axis:
    """A mesh axis, or the part of it that has `size` steps and lies inside a major part of `pre_size` steps."""

    name: str
    pre_size: int
    size: int

    def split(self, major: int) -> tuple[Axis, Axis]:
        return Axis(self.name, self.pre_size, major), Axis(self.name, self.pre_size * major, self.size // major)

    def is_independent_of(self, other: Axis) -> bool:
        """Whether one tensor can be cut along both."""
        first, second = sorted((self, other))
        return self.name != other.name or second.pre_size % (first.pre_size * first.size) == 0


Axes = tuple[Axis, ...]


def count_shards(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def merge_axes(axes: Iterable[Axis]) -> Axes:
    """The one spelling that Shardy accepts: no axis of size 1, and neighbouring parts of an axis joined."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and (last := merged[-1]).name == axis.name and last.pre_size * last.size == axis.pre_size:
            merged[-1] = Axis(last.name, last.pre_size, last.size * axis.size)
        elif axis.size > 1:
            merged.append(axis)
    return tuple(merged)


@dataclass(frozen=True, slots=True)
class Mesh:
    """Named sizes, major first, over `device_ids`, or over the devices in order if there are none."""

    shape: tuple[tuple[str, int], ...] = ()
    device_ids: tuple[int, ...] = ()

    @staticmethod
    def read(attribute: ir.Attribute) -> Mesh:
        mesh = sdy.MeshAttr(attribute)
        axes = map(sdy.MeshAxisAttr, mesh.axes)
        return Mesh(tuple((axis.name, axis.size) for axis in axes), tuple(mesh.device_ids))

    def attribute(self) -> ir.Attribute:
        return sdy.MeshAttr.get([sdy.MeshAxisAttr.get(*axis) for axis in self.shape], list(self.device_ids))

    @property
    def size(self) -> int:
        return math.prod(size for _, size in self.shape)

    def axis(self, name: str) -> Axis:
        return Axis(name, 1, dict(self.shape)[name])

    def refine(self, axes: Iterable[Axis]) -> Axes:
        """The whole mesh, in order, cut into the given independent axes and what lies between them."""
        axes = list(axes)
        parts = []
        for name, size in self.shape:
            done = 1
            for axis in sorted(axis for axis in axes if axis.name == name):
                parts += [Axis(name, done, axis.pre_size // done), axis]
                done = axis.pre_size * axis.size
            parts.append(Axis(name, done, size // done))
        return tuple(part for part in parts if part.size > 1)

    def groups(self, axes: Sequence[Axis]) -> np.ndarray:
        """One row for each set of devices that differ only along `axes`, in the order of their shards."""
        parts = self.refine(axes)
        devices = np.array(self.device_ids or range(self.size), np.int64).reshape([part.size for part in parts])
        order = [parts.index(part) for part in (*(part for part in parts if part not in axes), *axes)]
        return devices.transpose(order).reshape(-1, count_shards(axes))


@dataclass(frozen=True, slots=True)
class MeshSharding:
    """The axes that cut each dimension, major first. Along `unreduced` axes, devices hold parts of a sum."""

    mesh: Mesh
    dimensions: tuple[Axes, ...]
    unreduced: Axes = ()

    @staticmethod
    def read(attribute: ir.Attribute, meshes: dict[str, Mesh]) -> MeshSharding:
        """The value of a `#sdy.sharding`, given the module's meshes by name."""
        sharding = sdy.TensorShardingAttr(attribute)
        place = sharding.mesh_or_ref
        mesh = Mesh.read(place) if sdy.MeshAttr.isinstance(place) else meshes[ir.FlatSymbolRefAttr(place).value]

        def read_axes(attributes: Iterable[ir.Attribute]) -> Axes:
            axes = []
            for axis in map(sdy.AxisRefAttr, attributes):
                part = None if axis.sub_axis_info is None else sdy.SubAxisInfoAttr(axis.sub_axis_info)
                axes.append(mesh.axis(axis.name) if part is None else Axis(axis.name, part.pre_size, part.size))
            return merge_axes(axes)

        dimensions = tuple(read_axes(sdy.DimensionShardingAttr(entry).axes) for entry in sharding.dimension_shardings)
        return MeshSharding(mesh, dimensions, read_axes(sharding.unreduced_axes))

    def attribute(self, meshes: dict[str, Mesh], open_dimensions: Iterable[int] = ()) -> ir.Attribute:
        """A `#sdy.sharding` that names the mesh if `meshes` has it, and holds it inline if not."""

        def build_axes(axes: Axes) -> list[ir.Attribute]:
            return [
                sdy.AxisRefAttr.get(axis.name)
                if axis == self.mesh.axis(axis.name)
                else sdy.AxisRefAttr.get(axis.name, sdy.SubAxisInfoAttr.get(axis.pre_size, axis.size))
                for axis in merge_axes(axes)
            ]

        opened = set(open_dimensions)
        return sdy.TensorShardingAttr.get(
            next((name for name, mesh in meshes.items() if mesh == self.mesh), None) or self.mesh.attribute(),
            [
                sdy.DimensionShardingAttr.get(build_axes(axes), index not in opened)
                for index, axes in enumerate(self.dimensions)
            ],
            unreduced_axes=build_axes(self.unreduced),
        )

    @property
    def shard_counts(self) -> tuple[int, ...]:
        return tuple(map(count_shards, self.dimensions))


def read_meshes(module: ir.Module | ir.OpView) -> dict[str, Mesh]:
    """The `sdy.mesh` symbols of a module, by name."""
    ops = module.operation.regions[0].blocks[0].operations
    return {op.sym_name.value: Mesh.read(op.mesh) for op in ops if isinstance(op, sdy.MeshOp)}
