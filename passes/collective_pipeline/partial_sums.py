"""The all-reduces of plain `jit`, which are not in the program yet: the partitioner adds one to each op that sums over
a sharded dimension.

Such an op is split into a local one, whose result has a dimension with one entry for each shard, and a sum over that
dimension. The rewrites move that sum as they would an all-reduce, and the partitioner's all-reduce goes with it.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from hlopass.dialect_utils import Tensor
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import has_static_shape, replace_op, retype_reducer, short_name
from hlopass.dialect_utils.loops.loop import unannotated
from hlopass.dialect_utils.sharding.manual_region import MeshContext
from hlopass.dialect_utils.sharding.mesh import Mesh, count_shards
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.collective_pipeline.draft import Draft, only_path
from hlopass.passes.collective_pipeline.formatting import LAYOUT, constant_number
from hlopass.passes.collective_pipeline.sites import PARTIAL_SUM, CommunicationSite, summing_type
from hlopass.passes.collective_pipeline.split import Split, summands_of, summed_dimensions


class PartialSums:
    """The ops that the partitioner will follow with an all-reduce. A tag on each survives copying and inlining."""

    def __init__(
        self, shardings: ModuleShardings, apart: ModuleShardings, graph: CallGraph, ops: Iterable[ir.OpView]
    ) -> None:
        """`apart` propagates by `apart_from_sums`."""
        self.meshes, ops = shardings.meshes, list(ops)
        splits = {op: _read(op, shardings, shardings) for op in ops}
        sharded = (op for op in ops if max(shardings.shard_counts(op.results[0]) or [1]) > 1 and _is_added(op, graph))
        freed = {op: split for op in sharded if (split := _read(op, apart, shardings)) and split.scattering}
        if any(not (old := splits[op]) or len(new.summed) > len(old.summed) for op, new in freed.items()):
            shardings, splits = apart, {op: _read(op, apart, apart) for op in ops} | freed
        self.shardings = shardings
        """The analysis that holds once the sums have left."""
        self._splits: list[Split] = []
        for op, split in splits.items():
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

    def site(self, op: ir.OpView, spares_memory: bool) -> CommunicationSite:
        """With `spares_memory`, a sum leaves only over the axes for which that is free, if there are any."""
        split = self._split(op)
        is_mixed = 0 < len(split.scattering) < len(split.summed) and split.can_scatter(op.results[0].type.shape)
        return _PartialSum(op, split, self, spares_memory and is_mixed)

    def scatter_sums(self, ops: Iterable[ir.OpView]) -> None:
        """Of the sums that have left their last loop. XLA would all-reduce the whole, and then keep a share."""
        for op in (op for op in ops if op in self):
            split, shape = self._split(op), op.results[0].type.shape
            if split.has_left and split.scattering and split.can_scatter(shape):
                with ir.InsertionPoint(op), op.location:
                    total = split.scattered(Tensor(op.operands[0]), split.axes, (), self.devices(split.mesh))
                replace_op(op, total.value)

    def devices(self, mesh: Mesh) -> MeshContext:
        return MeshContext(mesh, self.meshes, self.shardings.uses_gspmd)

    def _split(self, op: ir.OpView) -> Split:
        return self._splits[op.attributes[PARTIAL_SUM].value]


def _is_added(op: ir.OpView, graph: CallGraph) -> bool:
    """Whether its result goes, in some layout, only into a sum."""
    uses = list(Cursor(graph, op.results[0]).uses())
    while len(uses) == 1 and short_name(uses[0].op) in (*LAYOUT, "convert", "multiply", "divide"):
        uses = list(uses[0].result.uses())
    return len(uses) == 1 and isinstance(uses[0].op, stablehlo.AddOp)


def apart_from_sums(op: ir.OpView) -> ir.Attribute | None:
    """A propagation rule by which a running sum's sharding does not reach its terms, as it will not once they wait."""
    if not isinstance(op, stablehlo.AddOp) or not has_static_shape(op.result):
        return None
    is_carried = [isinstance(unannotated(operand).owner, ir.Block) for operand in op.operands]
    if sum(is_carried) != 1:
        return None
    shape = op.result.type.shape

    def mapping(first: int) -> ir.Attribute:
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([first + axis]) for axis in range(len(shape))])

    return sdy.OpShardingRuleAttr.get(
        shape * 2, [mapping(len(shape) * (not each)) for each in is_carried], [mapping(0)]
    )


def _read(op: ir.OpView, for_operands: ModuleShardings, for_result: ModuleShardings) -> Split | None:
    sites = [found.at_call_sites(op) if summed_dimensions(op) else [] for found in (for_operands, for_result)]
    if any(len(each) != 1 or each[0].manual for each in sites):
        return None
    operands, (result,) = tuple(filter(None, sites[0][0].operands)), sites[1][0].results
    if result is None or len(operands) != len(op.operands) or any(each.unreduced for each in (*operands, result)):
        return None
    # Where the operands disagree, the partitioner may gather one and need no all-reduce.
    choices = [{operands[number].dimensions[axis] for number, axis in pair.items()} for pair in summed_dimensions(op)]
    split = Split(tuple(choice.pop() if len(choice) == 1 else () for choice in choices), result, operands)
    return replace(split, obstacle=_find_obstacle(op, split)) if split.summed else None


def _find_obstacle(op: ir.OpView, split: Split) -> str | None:
    for pair, dimension in zip(summed_dimensions(op), split.axes, strict=True):
        number, axis = next(iter(pair.items()))
        size, count = op.operands[number].type.shape[axis], count_shards(dimension)
        if size % count or size <= 0:
            return f"it sums over a dimension of size {size}, which {count} shards do not divide evenly"
    shards = math.prod(map(count_shards, split.axes))
    if isinstance(op, stablehlo.ConvolutionOp) and any(math.prod(s.shard_counts) != shards for s in split.operands):
        return "the convolution is sharded along other dimensions too"
    return None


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


class _PartialSum(CommunicationSite):
    is_reduction = True
    reducer = "stablehlo.add"

    def __init__(self, op: ir.OpView, split: Split, table: PartialSums, keeps_a_sum: bool) -> None:
        self.op = op
        self._split = split
        self._table = table
        self.keeps_a_sum, self.undoes_sharding = keeps_a_sum, bool(split.scattering) and not keeps_a_sum
        self.has_left_a_loop = split.has_left
        if not split.local and not split.has_left:
            self.summands = summands_of(op) // math.prod(map(count_shards, split.axes))
        # The dimensions to split, in the order of the first operand that has them.
        summed = zip([{0: 0}] if split.local else summed_dimensions(op), split.axes, strict=True)
        self._cuts = sorted((cut for cut in summed if cut[1]), key=lambda cut: list(cut[0].values()))
        self._axes = tuple(axes for _, axes in self._cuts)
        self._waiting = [axis for axis in split.summed if not (keeps_a_sum and axis in split.scattering)]
        self._leaving = tuple(filter(None, (tuple(filter(self._waiting.__contains__, axes)) for axes in self._axes)))
        self._terms_shape = (*map(count_shards, self._axes), *self.result.type.shape)
        self.local_shape = (*map(count_shards, self._leaving), *self.result.type.shape)
        elements, kept = math.prod(self.result.type.shape), split.result.dimensions if keeps_a_sum else split.term
        self.local_elements = ceil_div(elements, math.prod(map(count_shards, kept)))
        self.result_elements = ceil_div(elements, math.prod(split.result.shard_counts))

    def signature(self) -> Hashable:
        return self._leaving, self.local_shape, self._split.term, self.keeps_a_sum and self._split.result.dimensions

    def local(self) -> Tensor:
        terms = self._terms()
        return self._split.scattered(terms, self._axes, self._waiting, self._devices) if self.keeps_a_sum else terms

    def _terms(self) -> Tensor:
        if self._split.local:
            return self._split.local(self.op)
        if isinstance(self.op, stablehlo.ConvolutionOp):
            return self._local_convolution()
        if isinstance(self.op, stablehlo.ScatterOp):
            return self._scattered(Tensor.full(self._terms_shape, 0, self.element_type))
        summed, added = summed_dimensions(self.op), len(self._cuts)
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
        if not isinstance(self.op, stablehlo.ScatterOp) or self.keeps_a_sum:
            return None
        # To scatter straight into a wider sum, all updates are converted. If they outnumber its elements, it is
        # cheaper to scatter them as they are, and to convert the result.
        is_widened = partial.element_type != summing_type([self.element_type])
        has_many_updates = math.prod(self.op.operands[2].type.shape) > math.prod(partial.shape)
        return None if is_widened and has_many_updates else self._scattered(partial)

    def finish(self, local: Tensor) -> Tensor:
        leading, split = local.rank - len(self.local_shape), self._split
        total = local.convert(summing_type([local.element_type])).sum(range(leading, leading + len(self._leaving)))
        result = replace(split.result, dimensions=((),) * leading + split.result.dimensions)
        # An enclosing loop may move this sum further.
        if summed_dimensions(total.value.owner):
            self._table.tag(
                total.value.owner, Split(self._leaving, replace(result, mesh=split.mesh), has_left=not leading)
            )
        total = self._devices.constrain(total, result.dimensions) if split.scattering else total
        return total.convert(local.element_type)

    def finish_stack(self, stack: Tensor, trips: int) -> Tensor:
        return self.finish(stack)

    @property
    def _devices(self) -> MeshContext:
        return self._table.devices(self._split.mesh)

    def _after_shards(self, axes: Sequence[int], and_those: bool = False) -> list[int]:
        added = len(self._cuts)
        return [*range(added * and_those), *(axis + added for axis in axes)]

    def _as_term(self, op: ir.OpView) -> Tensor:
        op.results[0].set_type(ir.RankedTensorType.get(list(self._terms_shape), op.results[0].type.element_type))
        term = Tensor(op.results[0])
        # The running sum's own sharding must not reach the term.
        return self._devices.constrain(term, self._axes + self._split.term) if self._split.scattering else term

    def _scattered(self, start: Tensor) -> Tensor:
        copy = self._copy([start, self._shards_first(1), self._shards_first(2).convert(start.element_type)])
        copy.results[0].set_type(start.value.type)
        retype_reducer(copy, start.element_type)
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
        """An operand with one leading dimension for each cut, followed by the dimensions of one shard."""
        operand = Tensor(self.op.operands[number])
        counts = {pair[number]: count_shards(axes) for pair, axes in self._cuts}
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
        (axes,), shape = self._axes, self.result.type.shape

        def convolve(*shards: Tensor) -> Tensor:
            return Tensor(self._copy(shards).results[0]).reshape((1, *shape))

        operands = zip(self.op.operands, self._split.operands, strict=True)
        return self._devices.run_locally(
            convolve,
            [(Tensor(operand), sharding.dimensions) for operand, sharding in operands],
            ir.RankedTensorType.get(list(self._terms_shape), self.element_type),
            (axes, *[()] * len(shape)),
        )

    def _copy(self, operands: Sequence[Tensor]) -> ir.OpView:
        copy = self.op.operation.clone().opview
        for name in {PARTIAL_SUM, "sdy.sharding", "mhlo.sharding"}.intersection(copy.attributes):
            del copy.attributes[name]
        for number, operand in enumerate(operands):
            copy.operands[number] = operand.value
        return copy
