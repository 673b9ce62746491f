"""The rules of reductions and products, and of gathers and scatters along axes that are whole."""

from __future__ import annotations

from collections.abc import Hashable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.numbers import Indexing
from hlopass.dialect_utils.ir.ops import reducer
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import IndexMap
from hlopass.passes.lib.sharding_rules.layout import alike
from hlopass.passes.lib.sharding_rules.rule import Factor, Kind, LocalOp, RuleContext, ShardingRule, plain


def reduction(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    operands, reduced, count = list(op.operands), list(op.dimensions), len(op.results)
    shape, name = operands[0].type.shape, (reducer(op) or "").removeprefix("stablehlo.")
    if 0 in shape and count == 1:
        made = {axis: plain(size, {}, axis) for axis, size in enumerate(op.results[0].type.shape)}
        return ShardingRule(
            operands[1:], dict(made.items()), lambda site: [site.operands[0].broadcast(site.shape, ())], is_cheap=True
        )
    kept = [axis for axis in range(len(shape)) if axis not in reduced]
    factors: dict[Hashable, Factor] = {
        axis: plain(shape[axis], dict.fromkeys(range(count), axis), place) for place, axis in enumerate(kept)
    }
    # Each shard starts from the initial value, so that must not count twice.
    is_zero = facts.is_zero(start := operands[-1])
    is_safe = name in ("maximum", "minimum", "and", "or") or (name == "add" and is_zero)
    if not (is_safe or (name == "multiply" and facts.constants.uniform(start) == 1)):
        return ShardingRule(operands, factors)
    factors |= {axis: plain(shape[axis], {0: axis}, None) for axis in reduced}
    return ShardingRule(operands, factors, fills={0: None if is_zero else 1}, reducer=name)


def collection(value: ir.Value, axes: list[int]) -> ShardingRule:
    """Gives all shards a tensor that has one cell along these axes."""
    factors = alike([value], range(value.type.rank))
    factors |= {axis: Factor(1, {0: (axis, IndexMap())}, None, Kind.SUMMED) for axis in axes}
    return ShardingRule([value], factors, lambda site: site.operands, {0: None})


def gathering(value: ir.Value, axes: list[int]) -> ShardingRule:
    """Gives all shards the whole of a tensor along these axes."""
    factors, shape = alike([value], range(value.type.rank)), value.type.shape
    factors |= {axis: Factor(shape[axis], {0: (axis, IndexMap())}, None, Kind.GATHERED) for axis in axes}

    def build(site: LocalOp) -> list[Tensor]:
        (x,) = site.operands
        for axis in axes:
            x = site.shards.devices.all_gather(x, site.loops[axis].axes, axis).slice({axis: range(shape[axis])})
        return [x]

    return ShardingRule([value], factors, build)


def product(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    operands, shape = list(op.operands), op.results[0].type.shape
    read = [dict(enumerate(pair)) for pair in zip(*batch, strict=True)]
    for side, operand in enumerate(operands):
        read += [{side: axis} for axis in range(operand.type.rank) if axis not in batch[side] + summed[side]]
    factors = [plain(shape[axis], axes, axis) for axis, axes in enumerate(read)]
    factors += [
        plain(operands[0].type.shape[left], {0: left, 1: right}, None) for left, right in zip(*summed, strict=True)
    ]
    return ShardingRule(operands, dict(enumerate(factors)), fills={0: None, 1: None}, is_heavy=True, is_product=True)


def gather(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    found, shape = Indexing.of(op), op.result.type.shape
    factors = {axis: plain(shape[axis], {0: source}, axis) for axis, source in found.whole_windows.items()}
    for axis, place in found.batch.items():
        factors[axis] = plain(
            shape[axis], {1: place} | ({0: found.paired[place]} if place in found.paired else {}), axis
        )

    def build(site: LocalOp) -> list[Tensor]:
        local, whole = site.operands[0].shape, found.whole_windows.values()
        return site.copy(slice_sizes=[local[a] if a in whole else size for a, size in enumerate(found.sizes)])

    return ShardingRule(list(op.operands), dict(factors.items()), build, is_heavy=True)


def scatter(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    if len(op.results) != 1:
        return ShardingRule(list(op.operands), {})
    found, shape = Indexing.of(op), op.results[0].type.shape
    read = {axis: {2: update} for update, axis in found.whole_windows.items()}
    read |= {found.paired[place]: {1: place, 2: a} for a, place in found.batch.items() if place in found.paired}
    return ShardingRule(
        list(op.operands), {axis: plain(shape[axis], {0: axis} | rest, axis) for axis, rest in read.items()}
    )
