"""Which values of a module lie in the host's memory, as those do that `jax.checkpoint` offloads."""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.ops import FRONTEND_ATTRIBUTES, find_ops, is_op
from hlopass.dialect_utils.sharding.annotations import call_target, sites_with_attribute

_PLACE, _MEMORY_KIND = "annotate_device_placement", "mhlo.memory_kind"


def host_values(module: ir.Module) -> set[ir.Value]:
    """Returns the values between a move to the host and the move back, in a module whose calls are inlined.

    Types do not say where a value lies. XLA follows it through the ops that hand it on, and so does this.
    """
    moves = [op for op in find_ops(module, stablehlo.CustomCallOp) if call_target(op) == _PLACE]
    pending = [op.results[0] for op in moves if _destination(op) != "device"]
    for place in sites_with_attribute(_MEMORY_KIND, find_ops(module, func.FuncOp)):
        if place.part == "argument" and ir.StringAttr(place.get(_MEMORY_KIND)).value != "device":
            pending.append(place.op.arguments[place.index])
    found = set(pending)
    while pending:
        for use in pending.pop().uses:
            following = set(_following(use.owner, use.operand_number)) - found
            found |= following
            pending += following
    return found


def _destination(move: ir.OpView) -> str:
    return ir.DictAttr(move.attributes[FRONTEND_ATTRIBUTES])["_xla_buffer_placement"].value


def _following(op: ir.OpView, number: int) -> Iterator[ir.Value]:
    """Yields the values that lie on the host if this operand does."""
    holder = op.operation.parent.opview if is_op(op, stablehlo.ReturnOp) else op
    if is_op(holder, stablehlo.WhileOp):
        if holder == op or op.operation.block == holder.body.blocks[0]:
            yield from (holder.operands[number], holder.results[number])
            yield from (region.blocks[0].arguments[number] for region in holder.regions)
    elif is_op(op, stablehlo.OptimizationBarrierOp) or (holder != op and number < len(holder.results)):
        yield holder.results[number]
    elif call_target(op) != _PLACE:
        yield from op.results
        if is_op(op, stablehlo.DynamicUpdateSliceOp):
            yield op.operands[0]
