"""The sharding rules of `reduce` and `dot_general`.

If a dimension that they reduce is tiled, each tile computes a partial result, and the pass that uses the rule combines
the tiles. A *factor* is one iteration dimension of an op. It names the dimensions that it reads in a mapping from an
operand's index to a dimension of that operand. `rule.py` defines these types.
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import match_reducer
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.sharding_rules.rule import (
    ZERO_FILL,
    Factor,
    FactorName,
    RuleContext,
    ShardingRule,
    TileOp,
    parallel_factor,
    reduction_factor,
    result_only_factors,
)


def reduce_rule(op: ir.OpView, context: RuleContext) -> ShardingRule:
    """Return the rule of `reduce`. Each factor is named by the dimension of the operand that it reads.

    The dimensions that are kept can always be tiled. Those that are reduced can be tiled only if the reducer is a known
    one and the initial value may be applied more than once, because every tile starts from it.
    """
    operands = list(op.operands)
    shape = operands[0].type.shape
    input_count = len(op.results)
    if 0 in shape and input_count == 1:
        return _empty_reduce_rule(op)
    reduced_dims = list(op.dimensions)
    kept_dims = [dim for dim in range(len(shape)) if dim not in reduced_dims]
    factors: dict[FactorName, Factor] = {
        dim: parallel_factor(shape[dim], dict.fromkeys(range(input_count), dim), result_dim)
        for result_dim, dim in enumerate(kept_dims)
    }
    reducer_name = (match_reducer(op) or "").removeprefix("stablehlo.")
    initial = operands[-1]
    starts_at_zero = context.is_zero(initial)
    initial_may_repeat = (
        reducer_name in ("maximum", "minimum", "and", "or")
        or (reducer_name == "add" and starts_at_zero)
        or (reducer_name == "multiply" and context.constants.uniform(initial) == 1)
    )
    if not initial_may_repeat:
        return ShardingRule(operands, factors)
    factors |= {dim: reduction_factor(shape[dim], {0: dim}) for dim in reduced_dims}
    # Where a tile has no element of the input, it is filled with the initial value, which may repeat.
    input_index, initial_index = 0, 1
    fills = {input_index: ZERO_FILL if starts_at_zero else initial_index}
    return ShardingRule(operands, factors, fills=fills, reducer=reducer_name)


def _empty_reduce_rule(op: ir.OpView) -> ShardingRule:
    """Return the rule of a `reduce` of an empty tensor. Its result is the initial value, broadcast."""

    def build(tile: TileOp) -> list[Tensor]:
        return [tile.operands[0].broadcast(tile.shape, ())]

    _, initial = op.operands
    return ShardingRule([initial], result_only_factors(op.results[0].type.shape), build, is_cheap=True)


def dot_general_rule(op: ir.OpView, context: RuleContext) -> ShardingRule:
    """Return the rule of `dot_general`. Its factors are the result's dimensions, and then the contracted ones."""
    dimension_numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    batch_dims = dimension_numbers.lhs_batching_dimensions, dimension_numbers.rhs_batching_dimensions
    contracted_dims = dimension_numbers.lhs_contracting_dimensions, dimension_numbers.rhs_contracting_dimensions
    operands = list(op.operands)
    shape = op.results[0].type.shape

    # The result has the batch dimensions, then the free ones of the left operand, and then those of the right one.
    operand_dims = [{0: lhs_dim, 1: rhs_dim} for lhs_dim, rhs_dim in zip(*batch_dims, strict=True)]
    for side, operand in enumerate(operands):
        paired_dims = batch_dims[side] + contracted_dims[side]
        operand_dims += [{side: dim} for dim in range(operand.type.rank) if dim not in paired_dims]
    factors = [parallel_factor(shape[dim], dims, dim) for dim, dims in enumerate(operand_dims)]
    for lhs_dim, rhs_dim in zip(*contracted_dims, strict=True):
        factors.append(reduction_factor(operands[0].type.shape[lhs_dim], {0: lhs_dim, 1: rhs_dim}))
    # Past the tensor's end, both operands need zeros, as a zero in one would not cancel a NaN in the other.
    fills = {0: ZERO_FILL, 1: ZERO_FILL}
    return ShardingRule(operands, dict(enumerate(factors)), fills=fills, is_expensive=True, is_product=True)
