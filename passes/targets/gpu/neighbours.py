"""The ops around a convolution that XLA:GPU hands to cuDNN together with it."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph, Calls
from hlopass.dialect_utils.ir.constants import Constants


def has_reversed_kernel(op: stablehlo.ConvolutionOp, graph: CallGraph) -> bool:
    """Whether the kernel is reversed on all its spatial dimensions, or is a constant that XLA would reverse."""
    if any(dilation > 1 for dilation in op.lhs_dilation or ()) and Constants(graph).of(op.rhs) is not None:
        return True
    # For a wider result, XLA puts a conversion between the two ops.
    spatial = set(stablehlo.ConvDimensionNumbers(op.dimension_numbers).kernel_spatial_dimensions)
    return op.rhs.type.element_type == op.result.type.element_type and _is_reversed(op.rhs, spatial, graph, ())


def _is_reversed(value: ir.Value, axes: set[int], graph: CallGraph, calls: Calls) -> bool:
    def reverses(op: ir.OpView | None, calls: Calls) -> bool:
        if isinstance(op, stablehlo.TransposeOp):
            return _is_reversed(op.operand, {op.permutation[axis] for axis in axes}, graph, calls)
        if not isinstance(op, stablehlo.ReverseOp) or not set() < set(op.dimensions) <= axes:
            return False
        left = axes.difference(op.dimensions)
        return not left or _is_reversed(op.operand, left, graph, calls)

    return all(reverses(*found) for found in graph.definitions(value, calls))


def is_fused_int8(op: stablehlo.ConvolutionOp, graph: CallGraph) -> bool:
    """Whether it sums products of int8 in int32, and they are used only as float32, or clamped to int8."""

    def is_int8(value: ir.Value) -> bool:
        sources = (own for own, _ in graph.definitions(value))
        return _has_type(value, "i8") or (
            _has_type(value, "i32")
            and all(isinstance(own, stablehlo.ConvertOp) and _has_type(own.operand, "i8") for own in sources)
        )

    return _has_type(op.result, "i32") and all(map(is_int8, op.operands)) and _is_narrowed(op.result, set(), graph, ())


def _is_narrowed(value: ir.Value, bounds: set[str], graph: CallGraph, calls: Calls) -> bool:
    """`bounds` are those of int8 that have been applied so far."""
    uses = list(graph.uses(value, calls))
    if len(uses) != 1:
        return False
    op, number, calls = uses[0]

    def is_bound(index: int, bound: int) -> bool:
        elements = Constants(graph).of(op.operands[index], calls)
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
    return not applied & bounds and _is_narrowed(op.result, bounds | applied, graph, calls)


def _has_type(value: ir.Value, name: str) -> bool:
    return str(value.type.element_type) == name
