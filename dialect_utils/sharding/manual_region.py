"""Building code that each device runs on its own shard, in the dialect of either partitioner."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from hlopass.dialect_utils.sharding.annotations import CONSTRAINT, FULL_TO_SHARD, MHLO_SHARDING, SHARD_TO_FULL
from hlopass.dialect_utils.sharding.mesh import Axes, Mesh, MeshSharding, count_shards
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.sharding.value import Sharding
from hlopass.dialect_utils.tensor.tensor import Tensor

DimensionAxes = Sequence[Axes]
# It marks the ops that pad a region's operands to even shares, and cut its results back. They move nothing.
REGION_BORDER = "hlopass.border"


@dataclass(frozen=True)
class MeshContext:
    """A mesh at some point of a module. `manual` names the axes that are manual there already."""

    mesh: Mesh
    meshes: dict[str, Mesh]
    uses_gspmd: bool
    manual: frozenset[str] = frozenset()
    replicas: int = 1

    @staticmethod
    def of(module: ir.Module, shardings: ModuleShardings, mesh: Mesh, manual: frozenset[str]) -> MeshContext:
        attributes = module.operation.attributes
        replicas = attributes["mhlo.num_replicas"].value if "mhlo.num_replicas" in attributes else 1
        return MeshContext(mesh, shardings.meshes, shardings.uses_gspmd, manual, replicas)

    def constrain(self, x: Tensor, dimensions: DimensionAxes) -> Tensor:
        sharding = MeshSharding(self.mesh, tuple(dimensions))
        if self.uses_gspmd:
            return _custom_call(CONSTRAINT, x, x.shape, Sharding._from_mesh(sharding))
        return Tensor(sdy.sharding_constraint(x.value, sharding.attribute(self.meshes)))

    def run_locally(
        self,
        body: Callable[..., Tensor],
        operands: Sequence[tuple[Tensor, DimensionAxes]],
        result_type: ir.Type,
        result_dimensions: DimensionAxes,
    ) -> Tensor:
        """Calls `body` on each device's shards of evenly cut `operands`, and joins what it returns.

        Every axis becomes manual: with one left automatic, XLA gathers inside the region.
        """
        shapes = [[size // count_shards(a) for size, a in zip(x.shape, cut, strict=True)] for x, cut in operands]
        result_sharding = MeshSharding(self.mesh, tuple(result_dimensions))
        if self.uses_gspmd:
            manual = Sharding.manual()
            pairs = zip(operands, shapes, strict=True)
            y = body(
                *(_custom_call(FULL_TO_SHARD, self.constrain(*operand), shape, manual) for operand, shape in pairs)
            )
            y = _custom_call(CONSTRAINT, y, y.shape, manual)
            return _custom_call(SHARD_TO_FULL, y, result_type.shape, Sharding._from_mesh(result_sharding))
        op = self.build_manual_computation([(x.value, cut) for x, cut in operands], [(result_type, result_dimensions)])
        types = (ir.RankedTensorType.get(shape, x.element_type) for shape, (x, _) in zip(shapes, operands, strict=True))
        block = op.body.blocks.append(*types)
        with ir.InsertionPoint(block):
            sdy.ReturnOp([body(*map(Tensor, block.arguments)).value])
        return Tensor(op.results[0])

    def build_manual_computation(
        self, operands: Sequence[tuple[ir.Value, DimensionAxes]], results: Sequence[tuple[ir.Type, DimensionAxes]]
    ) -> ir.OpView:
        """Shardy's region over all axes, as yet without a block."""
        shardings = (
            [MeshSharding(self.mesh, tuple(cut)).attribute(self.meshes) for _, cut in side]
            for side in (operands, results)
        )
        return sdy.ManualComputationOp(
            [kind for kind, _ in results],
            [value for value, _ in operands],
            *map(sdy.TensorShardingPerValueAttr.get, shardings),
            sdy.ManualAxesAttr.get([ir.StringAttr.get(name) for name, _ in self.mesh.shape if name not in self.manual]),
        )

    def permute(self, x: Tensor, axes: Axes, senders: Mapping[int, int]) -> Tensor:
        """Shard `i` along `axes` receives `x` from shard `senders[i]`. A shard with no sender receives zeros."""
        rows = self.mesh.groups(axes)
        pairs = np.stack([rows[:, list(senders.values())].ravel(), rows[:, list(senders)].ravel()], axis=1)
        return Tensor(stablehlo.collective_permute(x.value, _table(pairs), channel_handle=_channel()))

    def all_gather(self, x: Tensor, axes: Axes, dimension: int) -> Tensor:
        shape = [size * count_shards(axes) if index == dimension else size for index, size in enumerate(x.shape)]
        kind = ir.RankedTensorType.get(shape, x.element_type)
        return Tensor(stablehlo.AllGatherOp([kind], [x.value], dimension, **self._group_attributes(axes)).results[0])

    def all_reduce(self, x: Tensor, axes: Axes, reducer: str = "add") -> Tensor:
        op = stablehlo.AllReduceOp([x.value.type], [x.value], **self._group_attributes(axes))
        return _reducing(op, reducer)

    def reduce_scatter(self, x: Tensor, axes: Axes, dimension: int) -> Tensor:
        shape = [size // count_shards(axes) if index == dimension else size for index, size in enumerate(x.shape)]
        kind = ir.RankedTensorType.get(shape, x.element_type)
        return _reducing(stablehlo.ReduceScatterOp(kind, x.value, dimension, **self._group_attributes(axes)), "add")

    def _group_attributes(self, axes: Axes) -> dict[str, object]:
        rows = self.mesh.groups(axes)
        rows = np.concatenate([rows + replica * self.mesh.size for replica in range(self.replicas)])
        groups = _table(rows)
        return {"replica_groups": groups, "channel_handle": _channel(), "use_global_device_ids": True}


def pad_or_crop_at_border(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Padded with zeros, or cut back, to this shape."""
    if tuple(shape) == x.shape:
        return x
    if any(size < old for size, old in zip(shape, x.shape, strict=True)):
        x = x.slice(dict(enumerate(map(range, shape))))
    else:
        x = x.pad({axis: (0, size - x.shape[axis], 0) for axis, size in enumerate(shape)})
    x.value.owner.attributes[REGION_BORDER] = ir.UnitAttr.get()
    return x


def _channel() -> ir.Attribute:
    """Any positive handle marks a collective as one between partitions. JAX gives them all this one."""
    return stablehlo.ChannelHandle.get(1, 1)


def _reducing(op: ir.OpView, reducer: str) -> Tensor:
    scalar = ir.RankedTensorType.get([], op.results[0].type.element_type)
    block = op.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(block):
        stablehlo.return_([getattr(stablehlo, reducer)(*block.arguments)])
    return Tensor(op.results[0])


def _custom_call(target: str, x: Tensor, shape: Sequence[int], sharding: Sharding) -> Tensor:
    op = stablehlo.CustomCallOp([ir.RankedTensorType.get(list(shape), x.element_type)], [x.value], target)
    op.attributes[MHLO_SHARDING] = ir.StringAttr.get(sharding.to_text())
    return Tensor(op.results[0])


def _table(devices: np.ndarray) -> ir.Attribute:
    return ir.DenseElementsAttr.get(np.ascontiguousarray(devices))
