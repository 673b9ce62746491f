"""Guessing whether a convolution's input has many zeros, which an implicit GEMM kernel can skip.

The CPU target asks this as it reads each convolution. A wrong guess costs some time, and changes no result.
"""

from __future__ import annotations

from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import is_op, short_name
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes

# How many ops back the search for a ReLU goes.
_MAX_DEPTH = 6


def is_rectified(cursor: Cursor, ops: int = _MAX_DEPTH) -> bool:
    """Tell whether a value comes from a ReLU or ReLU6, or is a gradient that one has masked, at most `ops` ops back.

    For an argument of a function, that must hold at every call.
    """
    origins = list(cursor.origins()) if ops else []
    return bool(origins) and all(_rectifies(origin, ops - 1) for origin in origins)


def _rectifies(cursor: Cursor, ops: int) -> bool:
    """Tell whether a value's defining op makes zeros as a ReLU does, or keeps those of a rectified operand."""
    if (op := cursor.op) is None:
        return False
    constants = Constants(cursor.graph)
    operands = cursor.operands

    def is_zero(operand: Cursor) -> bool:
        return constants.uniform(operand) == 0

    match short_name(op):
        case "maximum":
            return any(map(is_zero, operands))
        case "clamp":
            lower_bound, _, _ = operands
            return is_zero(lower_bound)
        case "minimum":
            # This is the upper bound of a ReLU6.
            return any(is_rectified(operand, ops) for operand in operands)
        case "concatenate":
            return all(is_rectified(operand, ops) for operand in operands)
        case "select":
            # The gradient of a ReLU is `select(x > 0, gradient, 0)`.
            # Any comparison whose right operand is zero is taken for that mask.
            condition, _, if_false = operands
            masks = condition.origins()
            return is_zero(if_false) and all(
                is_op(mask.value.owner, stablehlo.CompareOp) and is_zero(mask.operands[1]) for mask in masks
            )
        case name:
            keeps_zeros = name in ("convert", "pad", "reshape", "transpose") or only_changes_unit_axes(op, constants)
            return keeps_zeros and is_rectified(operands[0], ops)
