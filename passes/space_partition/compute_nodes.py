"""Making the node of an op from its rule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import is_op, short_name
from hlopass.dialect_utils.sharding.manual_region import Dimensions
from hlopass.dialect_utils.tiling.ranges import IndexMap
from hlopass.passes.lib.sharding_rules import reductions
from hlopass.passes.lib.sharding_rules.rule import NO_RULE, Factor, Kind, NoRuleError, ShardingRule
from hlopass.passes.space_partition import propagation
from hlopass.passes.space_partition.graph import Computed, View

if TYPE_CHECKING:
    from hlopass.passes.space_partition.reader import GraphReader

# A longer chain of cheap ops is computed once, where XLA would compute it.
_MOST_LAZY = 48
# A value with several readers is computed again for each, at each shift, only if a cell takes this few ops.
_MOST_REPEATED_OPS = 4
_COSTLY_OPS = 10
_FREE = {"broadcast_in_dim", "constant", "iota", "reshape", "reverse", "slice", "transpose"}
_SIMPLE = {"abs", "add", "and", "clamp", "compare", "concatenate", "convert", "maximum", "minimum", "multiply"}
_SIMPLE |= {"negate", "not", "or", "pad", "select", "subtract", "xor"}


def compute(reader: GraphReader, op: ir.OpView, rule: ShardingRule, results: Sequence[ir.Value]) -> Computed:
    views = [_fitted(reader, op, rule, number, results[0]) for number in range(len(rule.operands))]
    is_cut = any(any(view.held.cuts) for view in views)
    depth = 1 + max((view.held.node.depth for view in views if view.held.node), default=0)
    if rule.is_cheap and not is_cut and depth <= _MOST_LAZY:
        work = _ops_per_cell(op, views)
        if work <= _MOST_REPEATED_OPS or not _is_shared(results[0], reader):
            return _added(reader, Computed(op=op, views=views, depth=depth, work=work, rule=rule, cuts={}), results)
    if rule.is_product:
        number, axes = propagation.in_the_way(rule, views)
        if axes:
            views[number] = _changed(reader, op, reductions.gathering(rule.operands[number], axes), views[number])
    hint, shape = reader.program.hint(results[0], is_needed=not is_cut), results[0].type.shape
    loops = propagation.cut_loops(rule, views, hint, expects_crop=reader.expects_crops)
    # XLA shards a stack of probes only because each probe lies on one shard.
    if not loops and not is_op(op, stablehlo.DynamicUpdateSliceOp):
        # No device may compute the whole of what XLA would shard, such as the second result of a random generator.
        hints = (reader.program.hint(result, is_needed=False) for result in results[1:])
        if any(map(_is_sharded, [hint, *hints], (result.type.shape for result in results))):
            raise NoRuleError(NO_RULE)
    if loops and not all(all(value.type.shape) for value in (*rule.operands, *results)):
        raise NoRuleError("a tensor is empty")
    node = Computed(
        op=op, views=views, rule=rule, cuts=loops, scattered=propagation.scattered(rule, loops, shape, hint)
    )
    node.is_spatial = rule.has_windows and any(_reaches(rule.factors[name]) for name in loops if name != "groups")
    return _added(reader, node, results)


def _ops_per_cell(op: ir.OpView, views: Sequence[View]) -> int:
    """Counts the ops that one cell of a lazy result takes, with all its lazy operands computed anew."""
    name = short_name(op)
    if name == "broadcast_in_dim" and math.prod(op.operand.type.shape) < math.prod(op.result.type.shape):
        return 0  # Its operand is computed once for many cells.
    own = 0 if name in _FREE else 1 if name in _SIMPLE else _COSTLY_OPS
    return own + sum(view.held.node.work for view in views if view.held.node)


def _is_shared(value: ir.Value, reader: GraphReader) -> bool:
    """Whether it is a tensor of the module's own with several readers. What an op is spelt in has few."""
    return len({use.owner for use in value.uses}) > 1 and reader.program.sharding(value) is not None


def _is_sharded(hint: Dimensions | None, shape: Sequence[int]) -> bool:
    return hint is not None and any(axes and size > 1 for axes, size in zip(hint, shape, strict=True))


def _reaches(factor: Factor) -> bool:
    return factor.kind in (Kind.RUNNING, Kind.SPREAD) or any(link != IndexMap() for _, link in factor.operands.values())


def _fitted(reader: GraphReader, op: ir.OpView, rule: ShardingRule, number: int, result: ir.Value) -> View:
    """An operand, whole along each axis that the rule cannot cut."""
    view = reader.view(value := rule.operands[number])
    free = {factor.operands[number][0] for factor in rule.factors.values() if number in factor.operands}
    if is_op(op, stablehlo.BroadcastInDimOp):
        # A single row that lies on one shard is needed by all, if the result spreads it along that mesh axis.
        pairs = zip(reader.program.stock_dimensions(result) or (), result.type.shape, strict=False)
        spread = {mesh_axis for axes, size in pairs if size > 1 for mesh_axis in axes}
        rows = ((axis, cut) for axis, cut in enumerate(view.held.cuts) if cut and view.shape[axis] == 1)
        free -= {axis for axis, cut in rows if not spread.isdisjoint(cut.axes)}
    if not (axes := [axis for axis, cut in enumerate(view.held.cuts) if cut and axis not in free]):
        return view
    if any(view.shape[axis] != 1 for axis in axes) or not all(view.shape):
        raise NoRuleError(NO_RULE)
    collected = _changed(reader, op, reductions.collection(value, axes), view)
    # In a loop, `collective-pipeline` can then collect it once for all trips.
    reader.graph.steps[-1].nodes[-1].is_spatial = reader.is_body
    return collected


def _changed(reader: GraphReader, op: ir.OpView, rule: ShardingRule, view: View) -> View:
    """The same tensor, as `rule` shards it."""
    node = Computed(op=op, views=[view], rule=rule, cuts=propagation.cut_loops(rule, [view], None))
    return _added(reader, node, rule.operands).results[0].view


def _added(reader: GraphReader, node: Computed, results: Sequence[ir.Value]) -> Computed:
    factors = (node.rule.factors[name] for name in node.cuts)
    partial = frozenset(factor.result[0] for factor in factors if factor.result and factor.kind is Kind.SPREAD)
    made = ((value, enumerate(propagation.result_cuts(node.rule, node.cuts, value.type.rank))) for value in results)
    reader.add(node, ((value, tuple(node.scattered.get(a, cut) for a, cut in each)) for value, each in made), partial)
    return node
