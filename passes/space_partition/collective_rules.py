"""Sharding rules that stand for no op of the program, but replicate a tensor along some dimensions.

`compute_nodes.py` inserts them before an op that cannot use an operand as it is sharded. They are here and not with the
other rules because they communicate, which that library never does.

A rule lists *factors*, the iteration dimensions of its op (`passes/lib/sharding_rules/rule.py`). Both rules here have
one for each dimension of their only operand, whose index is 0. The factors of `dims` index no dimension of the result,
so it is not sharded along those.
"""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.dialect_utils.sharding.manual_region import MeshContext
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.sharding_rules.rule import (
    ZERO_FILL,
    DimAccess,
    Factor,
    FactorKind,
    ShardingRule,
    TileOp,
    elementwise_factors,
    reduction_factor,
)


def replicate_row_rule(value: ir.Value, dims: list[int]) -> ShardingRule:
    """Return the rule that gives all devices a tensor, such as `u[9:10]`, that has size 1 along the sharded `dims`.

    Only one shard has that row. The rule is stated as a sum over `dims`, to which the other shards contribute zeros, so
    the builder completes it with an all-reduce.
    """
    factors = elementwise_factors([value], range(value.type.rank))
    factors |= {dim: reduction_factor(length=1, operand_dims={0: dim}) for dim in dims}
    return ShardingRule([value], factors, lambda tile: tile.operands, fills={0: ZERO_FILL})


def all_gather_rule(value: ir.Value, dims: list[int], devices: MeshContext) -> ShardingRule:
    """Return the rule that gives all devices the whole of `value` along `dims`, with one all-gather for each."""
    shape = value.type.shape
    factors = elementwise_factors([value], range(value.type.rank))
    factors |= {
        dim: Factor(shape[dim], operands={0: DimAccess(dim)}, result=None, kind=FactorKind.CONCATENATED) for dim in dims
    }

    def build(tile: TileOp) -> list[Tensor]:
        (x,) = tile.operands
        for dim in dims:
            # The slice drops the padding of uneven shards.
            x = devices.all_gather(x, tile.factor_tiles[dim].axes, dim).slice({dim: range(shape[dim])})
        return [x]

    return ShardingRule([value], factors, build)
