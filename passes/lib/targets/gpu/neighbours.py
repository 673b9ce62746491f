"""The ops around a convolution that XLA:GPU hands to cuDNN together with it."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor


def has_reversed_kernel(op: stablehlo.ConvolutionOp, graph: CallGraph) -> bool:
    """Whether the kernel is reversed on all its spatial dimensions, or is a constant that XLA would reverse."""
    if any(dilation > 1 for dilation in op.lhs_dilation or ()) and Constants(graph).elements(op.rhs) is not None:
        return True
    # For a wider result, XLA puts a conversion between the two ops.
    spatial = set(stablehlo.ConvDimensionNumbers(op.dimension_numbers).kernel_spatial_dimensions)
    return op.rhs.type.element_type == op.result.type.element_type and _is_reversed(Cursor(graph, op.rhs), spatial)


def _is_reversed(cursor: Cursor, axes: set[int]) -> bool:
    def reverses(origin: Cursor) -> bool:
        if isinstance(op := origin.op, stablehlo.TransposeOp):
            return _is_reversed(origin.at(op.operand), {op.permutation[axis] for axis in axes})
        if not isinstance(op, stablehlo.ReverseOp) or not set() < set(op.dimensions) <= axes:
            return False
        left = axes.difference(op.dimensions)
        return not left or _is_reversed(origin.at(op.operand), left)

    return all(map(reverses, cursor.origins(regions=True)))


def is_fused_int8(op: stablehlo.ConvolutionOp, graph: CallGraph) -> bool:
    """Whether it sums products of int8 in int32, and they are used only as float32, or clamped to int8."""

    def is_int8(value: ir.Value) -> bool:
        makers = (origin.op for origin in Cursor(graph, value).origins(regions=True))
        return _has_type(value, "i8") or (
            _has_type(value, "i32")
            and all(isinstance(maker, stablehlo.ConvertOp) and _has_type(maker.operand, "i8") for maker in makers)
        )

    return (
        _has_type(op.result, "i32") and all(map(is_int8, op.operands)) and _is_narrowed(Cursor(graph, op.result), set())
    )


def _is_narrowed(cursor: Cursor, bounds: set[str]) -> bool:
    """`bounds` are those of int8 that have been applied so far."""
    uses = list(cursor.uses())
    if len(uses) != 1:
        return False
    op, number, operand = uses[0]

    def is_bound(index: int, bound: int) -> bool:
        elements = Constants(cursor.graph).elements(operand.at(op.operands[index]))
        return elements is not None and bool((elements == bound).all())

    if isinstance(op, stablehlo.ConvertOp):
        return _has_type(op.result, "i8") if bounds == {"low", "high"} else not bounds and _has_type(op.result, "f32")
    if isinstance(op, stablehlo.ClampOp) and number == 1 and is_bound(0, -128) and is_bound(2, 127):
        applied = {"low", "high"}
    elif isinstance(op, stablehlo.MaxOp) and is_bound(1 - number, -128):
        applied = {"low"}
    elif isinstance(op, stablehlo.MinOp) and is_bound(1 - number, 127):
        applied = {"high"}
    else:
        return False
    return not applied & bounds and _is_narrowed(uses[0].result, bounds | applied)


def _has_type(value: ir.Value, name: str) -> bool:
    return str(value.type.element_type) == name
