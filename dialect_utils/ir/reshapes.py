"""Recognise the ops that only add or remove axes of size 1.

`vmap` and its gradient put such ops around a convolution. Passes look through them to find an op's real neighbours.
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import is_safe_to_replace, match_reducer


def only_changes_unit_axes(op: ir.OpView | ir.Block, constants: Constants) -> bool:
    """Return whether `op` gives its operand's elements in the same order, with only axes of size 1 added or removed.

    The op may be a reshape, a broadcast (4x5 to 4x1x5), or the gradient of that broadcast, which is a sum over axes of
    size 1. It must also be `is_safe_to_replace`.
    """
    if not isinstance(op, stablehlo.ReshapeOp | stablehlo.BroadcastInDimOp | stablehlo.ReduceOp):
        return False
    if not is_safe_to_replace(op):
        return False
    operand_type = op.operands[0].type
    result_type = op.results[0].type
    if [size for size in operand_type.shape if size != 1] != [size for size in result_type.shape if size != 1]:
        return False
    if isinstance(op, stablehlo.BroadcastInDimOp):
        # A broadcast whose dimensions are out of order is also a transpose.
        return list(op.broadcast_dimensions) == sorted(op.broadcast_dimensions)
    if isinstance(op, stablehlo.ReduceOp):
        same_type = operand_type.element_type == result_type.element_type
        return same_type and match_reducer(op) == "stablehlo.add" and constants.uniform(op.operands[1]) == 0
    return True
