"""One rule for each kind of op."""

from __future__ import annotations

from collections.abc import Callable

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.ops import short_name
from hlopass.passes.lib.sharding_rules import layout, reductions, windows
from hlopass.passes.lib.sharding_rules.rule import RuleContext, ShardingRule

_RULES: dict[str, Callable[[ir.OpView, RuleContext], ShardingRule]] = {
    "broadcast_in_dim": layout.broadcast,
    "concatenate": layout.concatenation,
    "constant": layout.constant,
    "convolution": windows.convolution,
    "dot_general": reductions.product,
    "dynamic_slice": layout.dynamic_slice,
    "dynamic_update_slice": layout.dynamic_update,
    "gather": reductions.gather,
    "iota": layout.iota,
    "pad": layout.pad,
    "reduce": reductions.reduction,
    "reduce_window": windows.sliding,
    "reshape": layout.reshape,
    "reverse": layout.along_others,
    "scatter": reductions.scatter,
    "select_and_scatter": windows.routed,
    "slice": layout.strided,
    "sort": layout.along_others,
    "transpose": layout.transpose,
}


def rule_for(op: ir.OpView, facts: RuleContext) -> ShardingRule:
    """An op of another kind can only run whole."""
    if layout.is_pointwise(op):
        return layout.pointwise(op)
    rule = _RULES.get(short_name(op))
    return rule(op, facts) if rule else ShardingRule(list(op.operands), {})
