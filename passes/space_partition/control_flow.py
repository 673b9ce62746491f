"""Reading loops, conditionals and barriers. One runs inside a region only if each op in it can."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import is_op, returned, short_name
from hlopass.dialect_utils.loops.lanes import masked_lanes
from hlopass.passes.lib.sharding_rules.rule import NoRuleError
from hlopass.passes.space_partition import propagation
from hlopass.passes.space_partition.deep_halos import DEEP
from hlopass.passes.space_partition.graph import BlockOp, Control, Cuts, Graph, ShardedValue, View

if TYPE_CHECKING:
    from hlopass.passes.space_partition.reader import GraphReader

OPS = stablehlo.WhileOp, stablehlo.CaseOp, stablehlo.IfOp, stablehlo.OptimizationBarrierOp
# A carry that starts whole is cut as the body leaves it, which may cut another.
_MOST_READINGS = 3


def read(op: ir.OpView, reader: GraphReader) -> None:
    if is_op(op, stablehlo.WhileOp):
        _loop(op, reader)
    elif is_op(op, stablehlo.OptimizationBarrierOp):
        entering = [_kept(reader, *pair) for pair in zip(op.operands, op.results, strict=True)]
        _add(op, reader, list(op.operands), entering, [], entering)
    else:
        _conditional(op, reader)


def invariants_of(op: ir.OpView) -> list[int]:
    """The numbers of the carries that a loop hands on unchanged."""
    body = op.body.blocks[0]
    return [
        n for n, (carry, following) in enumerate(zip(body.arguments, returned(body), strict=True)) if carry == following
    ]


def _loop(op: ir.OpView, reader: GraphReader) -> None:
    condition, body = (region.blocks[0] for region in op.regions)
    operands, results, following = list(op.operands), list(op.results), returned(body)
    invariants = {number: operands[number] for number in invariants_of(op)}
    numbers = [number for number in range(len(operands)) if number not in invariants]
    given = {number: _kept(reader, operands[number], results[number], following[number]).cuts for number in numbers}
    for reading in range(_MOST_READINGS):
        inner = reader.body(body, given, invariants)
        better = {n: _carried(reader.view(operands[n]), given[n], inner.view(following[n])) for n in numbers}
        if better == given or reading == _MOST_READINGS - 1:
            break
        given = better
    carries = [ShardedValue(results[number], given[number]) for number in numbers]
    test, (answer,) = reader.body(condition, given, invariants), returned(condition)
    bodies = [
        _closed(test, [answer], [ShardedValue(answer, ())]),
        _closed(inner, [following[number] for number in numbers], carries),
    ]
    node = _add(op, reader, [operands[number] for number in numbers], carries, bodies, carries)
    node.is_deep = DEEP in op.attributes
    if reader.program.frees_lanes and (lanes := masked_lanes(op)) is not None and test.is_cut(lanes):
        # A lane that two shards held would count for only one of them.
        node.has_lanes = all(
            not cut or size <= cut.length for held in carries for cut, size in zip(held.cuts, held.shape, strict=True)
        )
        node.is_spatial |= node.has_lanes


def _carried(initial: View, given: Cuts, following: View) -> Cuts:
    found = propagation.entering(following.cuts, following.shape, None)
    return tuple(old if start else new or old for start, old, new in zip(initial.cuts, given, found, strict=True))


def _conditional(op: ir.OpView, reader: GraphReader) -> None:
    blocks = [region.blocks[0] for region in op.regions]
    branches, given_back, results = [reader.body(block, {}, {}) for block in blocks], list(map(returned, blocks)), []
    for result, values in zip(op.results, zip(*given_back, strict=True), strict=True):
        offered = zip(*(branch.view(value).cuts for branch, value in zip(branches, values, strict=True)), strict=True)
        found = tuple(next(filter(None, each), None) for each in offered)
        results.append(
            ShardedValue(result, propagation.entering(found, result.type.shape, reader.program.hint(result)))
        )
    bodies = [_closed(branch, values, results) for branch, values in zip(branches, given_back, strict=True)]
    _add(op, reader, list(op.operands), [ShardedValue(op.operands[0], ())], bodies, results)


def _kept(reader: GraphReader, operand: ir.Value, result: ir.Value, following: ir.Value | None = None) -> ShardedValue:
    view = reader.view(operand)
    hint = reader.program.hint(result, is_needed=not any(view.cuts)) if all(view.shape) else None
    if hint and following is not None and is_op(following.owner, stablehlo.DynamicUpdateSliceOp):
        # A stack is whole along its trips.
        hint = [axes * (size > 1) for axes, size in zip(hint, following.owner.update.type.shape, strict=True)]
    return ShardedValue(result, propagation.entering(view.cuts, view.shape, hint))


def _closed(inner: GraphReader, values: Sequence[ir.Value], frames: Sequence[ShardedValue]) -> Graph:
    graph = inner.graph
    graph.outputs = [(inner.view(value), held) for value, held in zip(values, frames, strict=True)]
    for view, held in graph.outputs:
        propagation.check_apart(held.cuts)
        if any(cut and (not kept or kept.axes != cut.axes) for cut, kept in zip(view.cuts, held.cuts, strict=True)):
            raise NoRuleError("its body changes the sharding of a value")
    return graph


def _add(
    op: ir.OpView,
    reader: GraphReader,
    operands: list[ir.Value],
    entering: list[ShardedValue],
    bodies: list[Graph],
    results: list[ShardedValue],
) -> Control:
    views = list(map(reader.view, operands))
    node = Control(op=op, views=views, entering=list(entering), operand_count=len(views), bodies=bodies)
    for body in bodies:
        read = [view for view, _ in body.outputs]
        for item in body.live(list(read)):
            if isinstance(item, BlockOp):
                raise NoRuleError(f"it holds a {short_name(item.op)} that is left to XLA")
            node.is_spatial |= item.is_spatial
            read += item.views
        node.is_spatial |= any(view.is_moved for view in read)
        for held in dict.fromkeys(view.held for view in read):
            if source := body.captures.get(held):
                node.views.append(source)
                node.entering.append(held)
    if not all(all(view.shape) or not any(view.held.cuts) for view in node.views):
        raise NoRuleError("a tensor is empty")
    reader.add(node, ((held.value, held.cuts) for held in results))
    reader.name(node)
    return node
