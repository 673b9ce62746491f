"""The ops that leave a tensor's elements as they are."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import is_plain, reducer


def keeps_elements(op: ir.OpView | ir.Block, constants: Constants) -> bool:
    """Whether `op` only adds or removes axes of size 1, as `vmap` and its gradient do around a convolution."""
    if not isinstance(op, stablehlo.ReshapeOp | stablehlo.BroadcastInDimOp | stablehlo.ReduceOp) or not is_plain(op):
        return False
    before, after = ([size for size in value.type.shape if size != 1] for value in (op.operands[0], op.results[0]))
    if before != after:
        return False
    if isinstance(op, stablehlo.BroadcastInDimOp):
        return list(op.broadcast_dimensions) == sorted(op.broadcast_dimensions)
    if isinstance(op, stablehlo.ReduceOp):
        same_type = op.operands[0].type.element_type == op.results[0].type.element_type
        return same_type and reducer(op) == "stablehlo.add" and constants.uniform(op.operands[1]) == 0
    return True
