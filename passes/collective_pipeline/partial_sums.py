"""The all-reduces of plain `jit`, which are not in the program yet: the partitioner adds one to each op that sums over
a sharded dimension.

Such an op is split into a local one, whose result has a dimension with one entry for each shard, and a sum over that
dimension. The rewrites move that sum as they would an all-reduce, and the partitioner's all-reduce goes with it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import Tensor
from hlopass.dialect_utils.indexing.numbers import Indexing
from hlopass.dialect_utils.ir.ops import is_op, reducer
from hlopass.dialect_utils.loops.loop import unannotated
from hlopass.dialect_utils.sharding.manual_region import Devices
from hlopass.dialect_utils.sharding.mesh import Axes, Axis, Mesh, MeshSharding, count_shards
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.collective_pipeline.draft import Draft, only_path
from hlopass.passes.collective_pipeline.formatting import constant_number
from hlopass.passes.collective_pipeline.sites import PARTIAL_SUM, Site, summing_type

SUMMING_OPS = (stablehlo.DotGeneralOp, stablehlo.ReduceOp, stablehlo.ConvolutionOp, stablehlo.ScatterOp)
# Stays on an op whose sum over some axes has left its loop, so that a second run of the pass leaves the rest.
_REST = "hlopass.sums_shards"
SUMS_SHARDS = "over the axes that shard its result, it can wait only in more memory, which a memory_limit may grant"


@dataclass(frozen=True)
class Split:
    """`axes` lists the mesh axes of each dimension that an op sums over, by its position in `_summed(op)`."""

    axes: tuple[Axes, ...]
    result: MeshSharding
    operands: tuple[MeshSharding, ...] = ()
    obstacle: str | None = None
    local: Callable[[ir.OpView], Tensor] | None = None
    """Builds the partial sums of an op that only stands in for their sum."""
    staying: frozenset[Axis] = frozenset()
    """Of `axes`, those that the op still sums over in each trip."""

    @property
    def scattering(self) -> frozenset[Axis]:
        """Of `axes`, those that the result is sharded over. To sum over them later takes memory."""
        kept = [axis for axes in self.result.dimensions for axis in axes]
        return frozenset(axis for axes in self.axes for axis in axes if not all(map(axis.is_independent_of, kept)))

    @property
    def leaving(self) -> tuple[Axes, ...]:
        return tuple(tuple(axis for axis in axes if axis not in self.staying) for axes in self.axes)

    @property
    def term(self) -> tuple[Axes, ...]:
        """How one device's partial sum is sharded."""
        gone = [axis for axes in self.leaving for axis in axes]
        return tuple(tuple(a for a in axes if all(map(a.is_independent_of, gone))) for axes in self.result.dimensions)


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

    def refuse(self, op: ir.OpView, obstacle: str) -> None:
        self.tag(op, replace(self._split(op), obstacle=obstacle))

    def obstacle(self, op: ir.OpView) -> str | None:
        return self._split(op).obstacle

    def site(self, op: ir.OpView, spares_memory: bool) -> Site:
        """With `spares_memory`, a sum leaves only over the axes for which that is free, if there are any."""
        split = self._split(op)
        is_divisible = spares_memory and not isinstance(op, stablehlo.ConvolutionOp)
        if is_divisible and any(set(axes) - split.scattering for axes in split.axes):
            split = replace(split, staying=split.scattering)
        return _PartialSum(op, split, self)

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
        choices = [{operands[number].dimensions[axis] for number, axis in pair.items()} for pair in summed]
        axes = tuple(choice.pop() if len(choice) == 1 else () for choice in choices)
        if not any(axes):
            return None
        split = Split(axes, result, operands)
        return replace(split, obstacle=_find_obstacle(op, split))


def _find_obstacle(op: ir.OpView, split: Split) -> str | None:
    if _REST in op.attributes:
        return SUMS_SHARDS
    for pair, dimension in zip(_summed(op), split.axes, strict=True):
        number, axis = next(iter(pair.items()))
        size, count = op.operands[number].type.shape[axis], count_shards(dimension)
        if size % count or size <= 0:
            return f"it sums over a dimension of size {size}, which {count} shards do not divide evenly"
    shards = math.prod(map(count_shards, split.axes))
    if isinstance(op, stablehlo.ConvolutionOp) and any(math.prod(s.shard_counts) != shards for s in split.operands):
        return "the convolution is sharded along other dimensions too"
    return None


def _summed(op: ir.OpView) -> list[dict[int, int]]:
    """Each dimension that `op` sums over, as its axis by the number of an operand. Empty unless it can be split."""
    if len(op.results) != 1 or not all(isinstance(value.type, ir.RankedTensorType) for value in op.operands):
        return []
    if not isinstance(op.results[0].type, ir.RankedTensorType) or 0 in op.results[0].type.shape:
        return []
    kinds = [value.type.element_type for value in (op.operands[0], op.results[0])]
    integers = [isinstance(kind, ir.IntegerType) for kind in kinds]
    if any(integers) and (not all(integers) or kinds[1].width == 1):
        return []
    if isinstance(op, stablehlo.ReduceOp | stablehlo.ScatterOp):
        if reducer(op) != "stablehlo.add" or kinds[0] != kinds[1]:
            return []
        if isinstance(op, stablehlo.ReduceOp):
            return [{0: axis} for axis in sorted(op.dimensions)] if constant_number(op.operands[1]) == 0 else []
        found = Indexing.of(op)
        return [{1: place, 2: axis} for axis, place in found.batch.items() if place not in found.paired]
    if len(op.operands) != 2:
        return []  # Further operands hold scales or sparsity, which would have to be split too.
    if is_op(op, stablehlo.DotGeneralOp):
        numbers = stablehlo.DotDimensionNumbers(op.dot_dimension_numbers)
        pairs = zip(numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions, strict=True)
        return [dict(enumerate(pair)) for pair in pairs]
    numbers = stablehlo.ConvDimensionNumbers(op.dimension_numbers)
    features = {0: numbers.input_feature_dimension, 1: numbers.kernel_input_feature_dimension}
    return [features] if op.feature_group_count.value == 1 else []


def start_scatters_from_zero(loop: Draft, table: PartialSums) -> None:
    """`x.at[i].add(y)` is `x + zeros.at[i].add(y)`, in which the scatter is a term like any other."""
    for op in loop.ops:
        if isinstance(op, stablehlo.ScatterOp) and op in table and constant_number(op.operands[0], loop) != 0:
            if not loop.is_carry(unannotated(start := op.operands[0])) or only_path(loop, start)[1] is None:
                table.refuse(op, "it adds to a tensor that is not only a running sum")
                continue
            with ir.InsertionPoint(op), op.location:
                op.operands[0] = Tensor.full(start.type.shape, 0, start.type.element_type).value
            with ir.InsertionPoint.after(op), op.location:
                total = stablehlo.add(start, op.results[0])
            op.results[0].replace_all_uses_except(total, total.owner.operation)


class _PartialSum(Site):
    is_reduction = True
    reducer = "stablehlo.add"

    def __init__(self, op: ir.OpView, split: Split, table: PartialSums) -> None:
        self.op = op
        self._split = split
        self._table = table
        # The dimensions to split, in the order of the first operand that has them.
        summed = zip([{0: 0}] if split.local else _summed(op), split.axes, split.leaving, strict=True)
        self._cuts = sorted((cut for cut in summed if cut[2]), key=lambda cut: list(cut[0].values()))
        self._leaving = tuple(leaving for *_, leaving in self._cuts)
        self.local_shape = (*map(count_shards, self._leaving), *self.result.type.shape)
        elements = math.prod(self.result.type.shape)
        self.local_elements = ceil_div(elements, math.prod(map(count_shards, split.term)))
        self.result_elements = ceil_div(elements, math.prod(split.result.shard_counts))
        self.keeps_a_sum = bool(split.staying)
        self.undoes_sharding = split.term != split.result.dimensions

    def signature(self) -> Hashable:
        return self._leaving, self.local_shape, self._split.term

    def local(self) -> Tensor:
        if self._split.local:
            return self._split.local(self.op)
        if isinstance(self.op, stablehlo.ConvolutionOp):
            return self._local_convolution()
        if isinstance(self.op, stablehlo.ScatterOp):
            return self._scattered(Tensor.full(self.local_shape, 0, self.element_type))
        summed, added = _summed(self.op), len(self._cuts)
        copy = self._copy([self._shards_first(number) for number in summed[0]])
        if isinstance(copy, stablehlo.ReduceOp):
            copy.attributes["dimensions"] = ir.DenseI64ArrayAttr.get([pair[0] + added for pair in summed])
        else:
            old = stablehlo.DotDimensionNumbers(copy.dot_dimension_numbers)
            copy.attributes["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get(
                self._after_shards(old.lhs_batching_dimensions, and_those=True),
                self._after_shards(old.rhs_batching_dimensions, and_those=True),
                self._after_shards(old.lhs_contracting_dimensions),
                self._after_shards(old.rhs_contracting_dimensions),
            )
        return self._as_term(copy)

    def added_to(self, partial: Tensor) -> Tensor | None:
        is_scatter = isinstance(self.op, stablehlo.ScatterOp) and partial.element_type == self.element_type
        return self._scattered(partial) if is_scatter and not self._split.staying else None

    def finish(self, local: Tensor) -> Tensor:
        leading, split = local.rank - len(self.local_shape), self._split
        total = local.convert(summing_type([local.element_type])).sum(range(leading, leading + len(self._cuts)))
        result = replace(split.result, dimensions=((),) * leading + split.result.dimensions)
        # An enclosing loop may move this sum further.
        if _summed(total.value.owner):
            self._table.tag(total.value.owner, Split(self._leaving, result))
        total = self._devices.constrain(total, result.dimensions) if split.scattering else total
        return total.convert(local.element_type)

    def finish_stack(self, stack: Tensor, trips: int) -> Tensor:
        return self.finish(stack)

    @property
    def _devices(self) -> Devices:
        meshes = (sharding.mesh for sharding in (self._split.result, *self._split.operands))
        return self._table.devices(next(mesh for mesh in meshes if mesh.shape))

    def _after_shards(self, axes: Sequence[int], and_those: bool = False) -> list[int]:
        added = len(self._cuts)
        return [*range(added * and_those), *(axis + added for axis in axes)]

    def _as_term(self, op: ir.OpView) -> Tensor:
        op.results[0].set_type(ir.RankedTensorType.get(list(self.local_shape), self.element_type))
        if self._split.staying:
            op.attributes[_REST] = ir.UnitAttr.get()
        term = Tensor(op.results[0])
        # The running sum's own sharding must not reach the term.
        return self._devices.constrain(term, self._leaving + self._split.term) if self._split.scattering else term

    def _scattered(self, start: Tensor) -> Tensor:
        copy = self._copy([start, self._shards_first(1), self._shards_first(2)])
        old = stablehlo.ScatterDimensionNumbers(copy.scatter_dimension_numbers)
        copy.attributes["scatter_dimension_numbers"] = stablehlo.ScatterDimensionNumbers.get(
            self._after_shards(old.update_window_dims),
            self._after_shards(old.inserted_window_dims),
            self._after_shards(old.input_batching_dims, and_those=True),
            self._after_shards(old.scatter_indices_batching_dims, and_those=True),
            self._after_shards(old.scattered_dims_to_operand_dims),
            old.index_vector_dim + len(self._cuts),
        )
        copy.attributes["indices_are_sorted"] = ir.BoolAttr.get(False)
        return self._as_term(copy)

    def _shards_first(self, number: int) -> Tensor:
        """An operand with one leading dimension for each cut, followed by the dimensions of one part of it."""
        operand, staying = Tensor(self.op.operands[number]), self._split.staying
        cuts = {pair[number]: axes for pair, axes, _ in self._cuts}
        shape, parts, leaving = list[int](), list[int](), dict[int, list[int]]()
        for axis, size in enumerate(operand.shape):
            for stays, run in itertools.groupby(cuts.get(axis, ()), staying.__contains__):
                leaving.setdefault(axis, []).extend([len(shape)] * (not stays))
                shape.append(count_shards(run))
            shape.append(size // count_shards(cuts.get(axis, ())))
            parts.append(size // math.prod(shape[place] for place in leaving.get(axis, ())))
        first = [place for axis in cuts for place in leaving[axis]]
        order = [*first, *(axis for axis in range(len(shape)) if axis not in first)]
        cut = operand.reshape(shape)
        # Not `Tensor.transpose`: were that to become a reshape, the sharding would have to be guessed again.
        cut = cut if order == sorted(order) else Tensor(stablehlo.transpose(cut.value, order))
        return cut.reshape([*self.local_shape[: len(cuts)], *parts])

    def _local_convolution(self) -> Tensor:
        """A manual region, because XLA partitions the grouped convolution that would serve badly, or wrongly."""
        (axes,), shape = self._leaving, self.result.type.shape

        def convolve(*shards: Tensor) -> Tensor:
            return Tensor(self._copy(shards).results[0]).reshape((1, *shape))

        operands = zip(self.op.operands, self._split.operands, strict=True)
        return self._devices.run_locally(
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
