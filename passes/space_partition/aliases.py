"""Values that a reshape has put beyond the rules, and the values with the same elements that are still within them.

A boundary condition computes a row from rows that have lost their axis, and writes it back. None need leave its shard.
A norm or a dot product flattens two sharded axes, only to sum over them.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import is_op
from hlopass.dialect_utils.ir.reshapes import keeps_elements
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.sharding_rules import layout
from hlopass.passes.lib.sharding_rules.rule import RuleContext

# For each axis, the sizes of the axes that it is split into.
_Splits = list[list[int]]


class Aliases:
    def __init__(self, facts: RuleContext) -> None:
        self._facts = facts
        self.sources: dict[ir.Value, ir.Value] = {}

    def has_work(self, op: ir.OpView) -> bool:
        return len(op.results) == 1 and (self._is_reshape(op) or any(value in self.sources for value in op.operands))

    def spell(self, op: ir.OpView) -> Tensor | None:
        """Builds the result from aliases. If it has another shape, it is the result's own alias."""
        first, shape = op.operands[0], op.results[0].type.shape
        if self._is_reshape(op):
            source = Tensor(self.sources.get(first, first))
            kept = {factor.operands[0][0] for factor in layout.reshaping(list(source.shape), shape).values()}
            beyond = (axis for axis, size in enumerate(source.shape) if axis not in kept or size == 1)
            if any(self._facts.is_cut(source.value, axis) for axis in beyond):
                return source
            return source.reshape(shape) if first in self.sources else None
        if layout.is_pointwise(op):
            wide = next(self.sources[operand].type.shape for operand in op.operands if operand in self.sources)
            return _copy(op, [Tensor(v).reshape(wide if v.type.shape == shape else ()) for v in op.operands], wide)
        if is_op(op, stablehlo.ReduceOp):
            return self._reduction(op)
        return self._product(op) if is_op(op, stablehlo.DotGeneralOp) else None

    def _is_reshape(self, op: ir.OpView) -> bool:
        is_reshape = is_op(op, stablehlo.ReshapeOp) or keeps_elements(op, self._facts.constants)
        return is_reshape and all(op.results[0].type.shape)

    def _splits(self, value: ir.Value) -> _Splits:
        """Where the axes of its alias start."""
        shape, source = value.type.shape, self.sources.get(value, value).type.shape
        starts, edges = (list(itertools.accumulate(sizes, operator.mul, initial=1)) for sizes in (shape, source))
        found = [sorted({a, b, *(n for n in edges if a < n < b)}) for a, b in itertools.pairwise(starts)]
        if any(b % a for each in found for a, b in itertools.pairwise(each)):
            return [[size] for size in shape]
        return [[b // a for a, b in itertools.pairwise(each)] or [1] for each in found]

    def _reduction(self, op: ir.OpView) -> Tensor | None:
        operand, splits = op.operands[0], self._splits(op.operands[0])
        x = Tensor(self.sources.get(operand, operand))
        long, others = (
            [axis for axis, size in enumerate(shape) if size > 1] for shape in (operand.type.shape, x.shape)
        )
        if any(len(sizes) > 1 for sizes in splits):
            x, summed = _split(operand, splits), _places(splits, op.dimensions)
        elif operand in self.sources and [operand.type.shape[a] for a in long] == [x.shape[a] for a in others]:
            kept = [other for axis, other in zip(long, others, strict=True) if axis not in list(op.dimensions)]
            summed = [axis for axis in range(x.rank) if axis not in kept]
        else:
            return None
        y = _copy(op, [x, Tensor(op.operands[1])], [size for axis, size in enumerate(x.shape) if axis not in summed])
        y.value.owner.attributes["dimensions"] = ir.DenseI64ArrayAttr.get(summed)
        return y.reshape(op.results[0].type.shape)

    def _product(self, op: ir.OpView) -> Tensor | None:
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
        summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
        left, right = sides = [self._splits(operand) for operand in op.operands]
        if all(len(sizes) == 1 for sizes in left + right):
            return None
        for one, other in zip(batch[0] + summed[0], batch[1] + summed[1], strict=True):
            left[one] = right[other] = max(left[one], right[other], key=len)
        shape = [size for axis in batch[0] for size in left[axis]]
        for splits, paired in zip(sides, map(operator.add, batch, summed), strict=True):
            shape += [size for axis, sizes in enumerate(splits) if axis not in paired for size in sizes]
        y = _copy(op, list(map(_split, op.operands, sides)), shape)
        places = (*map(_places, sides, batch), *map(_places, sides, summed))
        y.value.owner.attributes["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get(*places)
        return y.reshape(op.results[0].type.shape)


def _split(value: ir.Value, splits: _Splits) -> Tensor:
    return Tensor(value).reshape([size for sizes in splits for size in sizes])


def _places(splits: _Splits, axes: Sequence[int]) -> list[int]:
    starts = [0, *itertools.accumulate(map(len, splits))]
    return [place for axis in axes for place in range(starts[axis], starts[axis + 1])]


def _copy(op: ir.OpView, operands: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    copy = op.operation.clone().opview
    for number, operand in enumerate(operands):
        copy.operands[number] = operand.value
    copy.results[0].set_type(ir.RankedTensorType.get(list(shape), op.results[0].type.element_type))
    return Tensor(copy.results[0])
