"""The all-reduces of plain `jit`, which are not in the program yet: the partitioner adds one to each op that sums over
a sharded dimension.

Such an op is split into a local one, whose result has a dimension with one entry for each shard, and a sum over that
dimension. The rewrites move that sum as they would an all-reduce, and the partitioner's all-reduce goes with it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import Tensor
from hlopass.dialect_utils.ir.ops import is_op, reducer
from hlopass.dialect_utils.sharding.manual_region import Devices
from hlopass.dialect_utils.sharding.mesh import Axes, Mesh, MeshSharding, count_shards
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.passes.collective_pipeline.formatting import constant_number
from hlopass.passes.collective_pipeline.sites import PARTIAL_SUM, Site, summing_type

SUMMING_OPS = (stablehlo.DotGeneralOp, stablehlo.ReduceOp, stablehlo.ConvolutionOp)


@dataclass(frozen=True)
class Split:
    """`axes` lists the mesh axes of each dimension that an op sums over, by its position in `_summed(op)`."""

    axes: tuple[Axes, ...]
    result_shards: int
    operands: tuple[MeshSharding, ...] = ()
    obstacle: str | None = None
    local: Callable[[ir.OpView], Tensor] | None = None
    """Builds the partial sums of an op that only stands in for their sum."""


class PartialSums:
    """The ops that the partitioner will follow with an all-reduce. A tag on each survives copying and inlining."""

    def __init__(self, shardings: ModuleShardings, ops: Iterable[ir.OpView]) -> None:
        self._shardings = shardings
        self.meshes = shardings.meshes
        self._splits: list[Split] = []
        for op, split in [(op, self._read(op)) for op in ops]:
            if split is not None:
                self.tag(op, split)

    def __bool__(self) -> bool:
        return bool(self._splits)

    def __contains__(self, op: ir.OpView) -> bool:
        return bool(self) and PARTIAL_SUM in op.attributes

    def tag(self, op: ir.OpView, split: Split) -> None:
        op.attributes[PARTIAL_SUM] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), len(self._splits))
        self._splits.append(split)

    def obstacle(self, op: ir.OpView) -> str | None:
        return self._split(op).obstacle

    def site(self, op: ir.OpView) -> Site:
        return _PartialSum(op, self._split(op), self)

    def devices(self, mesh: Mesh) -> Devices:
        return Devices(mesh, self.meshes, self._shardings.uses_gspmd)

    def _split(self, op: ir.OpView) -> Split:
        return self._splits[op.attributes[PARTIAL_SUM].value]

    def _read(self, op: ir.OpView) -> Split | None:
        summed = _summed(op)
        sites = self._shardings.at_call_sites(op) if summed else []
        if len(sites) != 1 or sites[0].manual:
            return None
        operands = tuple(sharding for sharding in sites[0].operands if sharding is not None)
        (result,) = sites[0].results
        if result is None or len(operands) != len(op.operands):
            return None
        if any(sharding.unreduced for sharding in (*operands, result)):
            return None
        # Where the operands disagree, the partitioner may gather one and need no all-reduce.
        choices = [{operands[number].dimensions[axis] for number, axis in enumerate(pair)} for pair in summed]
        axes = tuple(choice.pop() if len(choice) == 1 else () for choice in choices)
        if not any(axes):
            return None
        return Split(axes, math.prod(result.shard_counts), operands, self._find_obstacle(op, axes, operands, result))

    @staticmethod
    def _find_obstacle(
        op: ir.OpView, axes: tuple[Axes, ...], operands: tuple[MeshSharding, ...], result: MeshSharding
    ) -> str | None:
        used = [axis for dimension in axes for axis in dimension]
        if not all(axis.is_independent_of(other) for axis in used for kept in result.dimensions for other in kept):
            return "its result is sharded over the axes that it sums over, and partial sums would undo that saving"
        for pair, dimension in zip(_summed(op), axes, strict=True):
            size, count = op.operands[0].type.shape[pair[0]], count_shards(dimension)
            if size % count or size <= 0:
                return f"it sums over a dimension of size {size}, which {count} shards do not divide evenly"
        if isinstance(op, stablehlo.ConvolutionOp) and any(
            math.prod(sharding.shard_counts) != count_shards(used) for sharding in operands
        ):
            return "the convolution is sharded along other dimensions too"
        return None


def _summed(op: ir.OpView) -> list[tuple[int, ...]]:
    """Each dimension that `op` sums over, as its axis in each operand. Empty unless the sum can be split."""
    if len(op.results) != 1 or not all(isinstance(value.type, ir.RankedTensorType) for value in op.operands):
        return []
    if not isinstance(op.results[0].type, ir.RankedTensorType) or 0 in op.results[0].type.shape:
        return []
    kinds = [value.type.element_type for value in (op.operands[0], op.results[0])]
    integers = [isinstance(kind, ir.IntegerType) for kind in kinds]
    if any(integers) and (not all(integers) or kinds[1].width == 1):
        return []
    if isinstance(op, stablehlo.ReduceOp):
        is_sum = reducer(op) == "stablehlo.add" and kinds[0] == kinds[1] and constant_number(op.operands[1]) == 0
        return [(axis,) for axis in sorted(op.dimensions)] if is_sum else []
    if len(op.operands) != 2:
        return []  # Further operands hold scales or sparsity, which would have to be split too.
    if is_op(op, stablehlo.DotGeneralOp):
        numbers = stablehlo.DotDimensionNumbers(op.dot_dimension_numbers)
        return list(zip(numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions, strict=True))
    numbers = stablehlo.ConvDimensionNumbers(op.dimension_numbers)
    features = (numbers.input_feature_dimension, numbers.kernel_input_feature_dimension)
    return [features] if op.feature_group_count.value == 1 else []


class _PartialSum(Site):
    is_reduction = True
    reducer = "stablehlo.add"

    def __init__(self, op: ir.OpView, split: Split, table: PartialSums) -> None:
        self.op = op
        self._split = split
        self._table = table
        # The dimensions to split, in the order of the first operand.
        summed = [(0,)] if split.local else _summed(op)
        self._cuts = sorted((pair, axes) for pair, axes in zip(summed, split.axes, strict=True) if axes)
        self._counts = [count_shards(axes) for _, axes in self._cuts]
        self.local_shape = (*self._counts, *self.result.type.shape)
        self.local_elements = self.result_elements = -(-math.prod(self.result.type.shape) // split.result_shards)

    def signature(self) -> Hashable:
        return tuple(axes for _, axes in self._cuts), self.local_shape

    def local(self) -> Tensor:
        if self._split.local:
            return self._split.local(self.op)
        if isinstance(self.op, stablehlo.ConvolutionOp):
            return self._local_convolution()
        summed = _summed(self.op)
        copy = self._copy([self._shards_first(number) for number in range(len(summed[0]))])
        copy.results[0].set_type(ir.RankedTensorType.get(list(self.local_shape), self.element_type))
        added = len(self._cuts)
        if isinstance(copy, stablehlo.ReduceOp):
            copy.attributes["dimensions"] = ir.DenseI64ArrayAttr.get([axis + added for (axis,) in summed])
        else:
            old = stablehlo.DotDimensionNumbers(copy.dot_dimension_numbers)
            copy.attributes["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get(
                [*range(added), *(axis + added for axis in old.lhs_batching_dimensions)],
                [*range(added), *(axis + added for axis in old.rhs_batching_dimensions)],
                [axis + added for axis in old.lhs_contracting_dimensions],
                [axis + added for axis in old.rhs_contracting_dimensions],
            )
        return Tensor(copy.results[0])

    def finish(self, local: Tensor) -> Tensor:
        leading = local.rank - len(self.local_shape)
        total = local.convert(summing_type([local.element_type])).sum(range(leading, leading + len(self._cuts)))
        # An enclosing loop may move this sum further.
        if _summed(total.value.owner):
            self._table.tag(total.value.owner, Split(tuple(axes for _, axes in self._cuts), self._split.result_shards))
        return total.convert(local.element_type)

    def finish_stack(self, stack: Tensor, trips: int) -> Tensor:
        return self.finish(stack)

    def _shards_first(self, number: int) -> Tensor:
        """An operand with one leading dimension for each cut, followed by the dimensions of one shard."""
        operand = Tensor(self.op.operands[number])
        counts = {pair[number]: count for (pair, _), count in zip(self._cuts, self._counts, strict=True)}
        shape: list[int] = []
        majors = {}
        for axis, size in enumerate(operand.shape):
            if axis in counts:
                majors[axis] = len(shape)
                shape.append(counts[axis])
            shape.append(size // counts.get(axis, 1))
        first = [majors[axis] for axis in counts]
        order = [*first, *(axis for axis in range(len(shape)) if axis not in first)]
        cut = operand.reshape(shape)
        # Not `Tensor.transpose`: were that to become a reshape, the sharding would have to be guessed again.
        return cut if order == sorted(order) else Tensor(stablehlo.transpose(cut.value, order))

    def _local_convolution(self) -> Tensor:
        """A manual region, because XLA partitions the grouped convolution that would serve badly, or wrongly."""
        ((_, axes),) = self._cuts
        shape = self.result.type.shape

        def convolve(*shards: Tensor) -> Tensor:
            return Tensor(self._copy(shards).results[0]).reshape((1, *shape))

        operands = zip(self.op.operands, self._split.operands, strict=True)
        return self._table.devices(self._split.operands[0].mesh).run_locally(
            convolve,
            [(Tensor(operand), sharding.dimensions) for operand, sharding in operands],
            ir.RankedTensorType.get(list(self.local_shape), self.element_type),
            (axes, *[()] * len(shape)),
        )

    def _copy(self, operands: Sequence[Tensor]) -> ir.OpView:
        copy = self.op.operation.clone().opview
        for name in {PARTIAL_SUM, "sdy.sharding", "mhlo.sharding"}.intersection(copy.attributes):
            del copy.attributes[name]
        for number, operand in enumerate(operands):
            copy.operands[number] = operand.value
        return copy
