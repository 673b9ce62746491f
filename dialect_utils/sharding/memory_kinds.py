"""Finding the values of a module that are in the host's memory, such as those that `jax.checkpoint` offloads.

Types do not say which memory a value is in. XLA follows a value from its transfer through the ops that hand it on, and
so does this file, for `space-partition`.
"""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.ops import FRONTEND_ATTRIBUTES, find_ops, is_op
from hlopass.dialect_utils.sharding.annotations import call_target, sites_with_attribute

# The target of the custom call that moves a value to another memory.
_TRANSFER = "annotate_device_placement"
# The attribute of a function's argument that names the memory in which it arrives.
_MEMORY_KIND = "mhlo.memory_kind"


def host_values(module: ir.Module) -> set[ir.Value]:
    """Return the values between a transfer to the host and the transfer back, in a module whose calls are inlined.

    Arguments that arrive in the host's memory count as transferred.
    """
    transfers = [op for op in find_ops(module, stablehlo.CustomCallOp) if call_target(op) == _TRANSFER]
    pending = [op.results[0] for op in transfers if _destination(op) != "device"]
    for site in sites_with_attribute(_MEMORY_KIND, find_ops(module, func.FuncOp)):
        if site.part == "argument" and ir.StringAttr(site.get(_MEMORY_KIND)).value != "device":
            pending.append(site.op.arguments[site.index])
    found = set(pending)
    while pending:
        for use in pending.pop().uses:
            following = set(_values_in_same_memory(use.owner, use.operand_number)) - found
            found |= following
            pending += following
    return found


def _destination(transfer: ir.OpView) -> str:
    """Return the name of the memory that a transfer moves its operand to, such as "device" or "pinned_host"."""
    return ir.DictAttr(transfer.attributes[FRONTEND_ATTRIBUTES])["_xla_buffer_placement"].value


def _values_in_same_memory(op: ir.OpView, index: int) -> Iterator[ir.Value]:
    """Yield the values that are on the host if operand `index` of `op` is."""
    is_return = is_op(op, stablehlo.ReturnOp)
    # A return hands its operands to the op around it.
    receiver = op.operation.parent.opview if is_return else op
    if is_op(receiver, stablehlo.WhileOp):
        # A loop's carry is in one memory before, during and after the loop. The condition returns no carry.
        if not is_return or op.operation.block == receiver.body.blocks[0]:
            yield from (receiver.operands[index], receiver.results[index])
            yield from (region.blocks[0].arguments[index] for region in receiver.regions)
    elif is_op(op, stablehlo.OptimizationBarrierOp) or (is_return and index < len(receiver.results)):
        # A barrier, or the return of a branch, hands each operand to the result with the same index.
        yield receiver.results[index]
    elif call_target(op) != _TRANSFER:
        # A transfer ends the search. If it is to the host, `host_values` starts from its result anyway.
        yield from op.results
        if is_op(op, stablehlo.DynamicUpdateSliceOp):
            # The update is in place, so the buffer that it writes to is on the host too.
            yield op.operands[0]
