"""The rules of ops that compute each cell from one cell of each operand."""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.ops import ELEMENTWISE, short_name
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import IndexMap
from hlopass.passes.lib.sharding_rules.rule import Factor, LocalOp, RuleContext, ShardingRule, plain

_CHLO = "acos acosh asin asinh atan atanh bessel_i1e conj cosh digamma erf erf_inv erfc is_inf lgamma next_after "
_CHLO += "polygamma sinh tan zeta"
_POINTWISE = {*ELEMENTWISE, "bitcast_convert", "count_leading_zeros", "popcnt", *(f"chlo.{n}" for n in _CHLO.split())}


def is_pointwise(op: ir.OpView) -> bool:
    name = short_name(op)
    return name in _POINTWISE and (name != "bitcast_convert" or op.operand.type.shape == op.result.type.shape)


def alike(values: Iterable[ir.Value], axes: Iterable[int]) -> dict[Hashable, Factor]:
    """These axes are the same in the result and in each operand that is no scalar."""
    shapes = {number: shape for number, value in enumerate(values) if (shape := value.type.shape)}
    return {axis: plain(next(iter(shapes.values()))[axis], dict.fromkeys(shapes, axis), axis) for axis in axes}


def pointwise(op: ir.OpView) -> ShardingRule:
    operands = list(op.operands)
    return ShardingRule(operands, alike(operands, range(op.results[0].type.rank)), is_cheap=True)


def identity_rule(value: ir.Value) -> ShardingRule:
    return ShardingRule([value], alike([value], range(value.type.rank)), lambda site: site.operands)


def concatenation(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    along, operands = op.dimension.value, [operand for operand in op.operands if all(operand.type.shape)]
    if not operands:
        return ShardingRule(list(op.operands), {}, is_cheap=True)
    factors = alike(operands, (axis for axis in range(op.result.type.rank) if axis != along))
    return ShardingRule(operands, factors, lambda site: [Tensor.concatenate(site.operands, along)], is_cheap=True)


def along_others(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    """Of a reversal or a sort."""
    operands, rank, is_sort = list(op.operands), op.results[0].type.rank, short_name(op) == "sort"
    taken = [op.dimension.value % rank] if is_sort else list(op.dimensions)
    return ShardingRule(
        operands, alike(operands, (axis for axis in range(rank) if axis not in taken)), is_cheap=not is_sort
    )


def _made(shape: list[int]) -> dict[Hashable, Factor]:
    return {axis: plain(size, {}, axis) for axis, size in enumerate(shape)}


def constant(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    kind = op.result.type
    is_number = isinstance(kind.element_type, ir.FloatType | ir.IntegerType)
    if not kind.rank or not is_number or not isinstance(op.value, ir.DenseElementsAttr) or not op.value.is_splat:
        return ShardingRule([], {}, is_cheap=True)

    def build(site: LocalOp) -> list[Tensor]:
        local = ir.RankedTensorType.get(site.shape, kind.element_type)
        return site.copy(value=ir.DenseElementsAttr.get_splat(local, op.value.get_splat_value()))

    return ShardingRule([], _made(kind.shape), build, is_cheap=True)


def iota(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    axis, kind = op.iota_dimension.value, op.result.type

    def build(site: LocalOp) -> list[Tensor]:
        if axis not in site.loops:
            return site.copy()
        return [site.shards.cells(site.loops[axis], site.shape, axis).convert(kind.element_type)]

    return ShardingRule([], _made(kind.shape), build, is_cheap=True)


def broadcast(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    factors, sizes = _made(shape := op.result.type.shape), op.operand.type.shape
    for source, axis in enumerate(op.broadcast_dimensions):
        if sizes[source] == shape[axis]:
            factors[axis] = plain(shape[axis], {0: source}, axis)
    return ShardingRule([op.operand], factors, is_cheap=True)


def transpose(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    shape = op.result.type.shape
    factors = {axis: plain(shape[axis], {0: source}, axis) for axis, source in enumerate(op.permutation)}
    return ShardingRule([op.operand], dict(factors.items()), is_cheap=True)


def reshape(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    factors = reshaping(op.operand.type.shape, op.result.type.shape)
    return ShardingRule([op.operand], factors, lambda site: [site.operands[0].reshape(site.shape)], is_cheap=True)


def reshaping(before: list[int], after: list[int]) -> dict[Hashable, Factor]:
    """Two dimensions with equally many elements before them can be cut into the same blocks."""

    def places(shape: list[int]) -> dict[tuple[int, bool], list[int]]:
        found = defaultdict(list)
        for axis, outer in enumerate(itertools.accumulate(shape[:-1], operator.mul, initial=1) if shape else ()):
            found[outer, shape[axis] == 1].append(axis)
        return found

    factors, targets = dict[Hashable, Factor](), places(after)
    for place, sources in places(before).items():
        for source, axis in zip(sources, targets[place], strict=False):
            if (blocks := math.gcd(before[source], after[axis])) > 1 or place[1]:
                read, made = (IndexMap.blocks(size // blocks) for size in (before[source], after[axis]))
                factors[axis] = Factor(blocks, {0: (source, read)}, (axis, made))
    return factors


def strided(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    ranges = list(map(range, op.start_indices, op.limit_indices, op.strides))
    factors: dict[Hashable, Factor] = {
        axis: Factor(len(kept), {0: (axis, IndexMap(kept.step, kept.start, kept.start))}, (axis, IndexMap()))
        for axis, kept in enumerate(ranges)
    }

    def build(site: LocalOp) -> list[Tensor]:
        (x,) = site.operands
        return [x.slice({a: range(0, x.shape[a], r.step) if a in site.loops else r for a, r in enumerate(ranges)})]

    return ShardingRule([op.operand], factors, build, is_cheap=True, has_windows=True)


def pad(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    widths = list(zip(op.edge_padding_low, op.edge_padding_high, op.interior_padding, strict=True))
    factors: dict[Hashable, Factor] = {
        axis: Factor(size, {0: (axis, IndexMap(1, -low, -low))}, (axis, IndexMap()))
        for axis, (size, (low, _, holes)) in enumerate(zip(op.result.type.shape, widths, strict=True))
        if not holes
    }

    def build(site: LocalOp) -> list[Tensor]:
        x, value = site.operands
        return [x.pad({axis: width for axis, width in enumerate(widths) if axis not in site.loops}, value)]

    fill = None if facts.is_zero(op.padding_value) else 1
    return ShardingRule(list(op.operands), factors, build, {0: fill}, is_cheap=True, has_windows=True)


def _full_axes(whole: ir.Value, part: ir.Value) -> list[int]:
    return [axis for axis, size in enumerate(whole.type.shape) if size == part.type.shape[axis]]


def dynamic_slice(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    factors = alike(op.operands, _full_axes(op.operand, op.result))
    return ShardingRule(list(op.operands), factors, lambda site: site.copy(slice_sizes=site.shape), is_cheap=True)


def dynamic_update(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    return ShardingRule(list(op.operands), alike(op.operands, _full_axes(op.operand, op.update)))
