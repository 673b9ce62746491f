"""The ops around a convolution that XLA:GPU hands to cuDNN together with it.

They decide which routine the op gets, so `Gpu.with_neighbours` records them in its task. The searches follow values
through calls, as XLA sees the program once those are inlined.
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor


def has_reversed_kernel(op: stablehlo.ConvolutionOp, graph: CallGraph) -> bool:
    """Return whether XLA will see a reversed kernel, and so may take the op for an input gradient.

    It does if the kernel is reversed on all its spatial dimensions, or if the input is dilated and the kernel is a
    constant, which XLA reverses itself.
    """
    if any(dilation > 1 for dilation in op.lhs_dilation or ()) and Constants(graph).elements(op.rhs) is not None:
        return True
    spatial = set(stablehlo.ConvDimensionNumbers(op.dimension_numbers).kernel_spatial_dimensions)
    # If the result is wider than the kernel, XLA puts a conversion between the reverse and the convolution.
    return op.rhs.type.element_type == op.result.type.element_type and _is_reversed(Cursor(graph, op.rhs), spatial)


def _is_reversed(cursor: Cursor, axes: set[int]) -> bool:
    """Return whether the value always comes from reverses of exactly `axes`, with nothing but transposes in between."""

    def reverses(origin: Cursor) -> bool:
        op = origin.op
        if isinstance(op, stablehlo.TransposeOp):
            return _is_reversed(origin.at(op.operand), {op.permutation[axis] for axis in axes})
        if not isinstance(op, stablehlo.ReverseOp):
            return False
        reversed_axes = set(op.dimensions)
        if not reversed_axes or not reversed_axes <= axes:
            return False
        remaining = axes - reversed_axes
        return not remaining or _is_reversed(origin.at(op.operand), remaining)

    return all(map(reverses, cursor.origins(regions=True)))


def is_fused_int8(op: stablehlo.ConvolutionOp, graph: CallGraph) -> bool:
    """Return whether the op sums products of int8 in int32, and its result is only made float32 or clamped to int8.

    XLA fuses that conversion into cuDNN's int8 routine. It has no routine for the int32 result itself.
    """

    def is_int8(value: ir.Value) -> bool:
        if _has_type(value, "i8"):
            return True
        # An int32 that was only converted from int8 counts too.
        producers = (origin.op for origin in Cursor(graph, value).origins(regions=True))
        return _has_type(value, "i32") and all(
            isinstance(producer, stablehlo.ConvertOp) and _has_type(producer.operand, "i8") for producer in producers
        )

    return (
        _has_type(op.result, "i32")
        and all(map(is_int8, op.operands))
        and _is_only_converted(Cursor(graph, op.result), bounds=set())
    )


def _is_only_converted(cursor: Cursor, bounds: set[str]) -> bool:
    """Return whether the value's only use is a conversion to float32, or a clamp to int8's range and a conversion to
    int8.

    `bounds` holds "low" and "high" for the ends of that range that have been applied so far.
    """
    uses = list(cursor.uses())
    if len(uses) != 1:
        return False
    op, operand_index, operand = uses[0]

    def is_bound(index: int, bound: int) -> bool:
        """Return whether operand `index` of the op is a constant whose elements all equal `bound`."""
        elements = Constants(cursor.graph).elements(operand.at(op.operands[index]))
        return elements is not None and bool((elements == bound).all())

    if isinstance(op, stablehlo.ConvertOp):
        return _has_type(op.result, "i8") if bounds == {"low", "high"} else not bounds and _has_type(op.result, "f32")
    # A clamp's operands are the low bound, the value and the high bound. A maximum or a minimum has the bound as the
    # other of its two operands.
    other_index = 1 - operand_index
    if isinstance(op, stablehlo.ClampOp) and operand_index == 1 and is_bound(0, -128) and is_bound(2, 127):
        applied = {"low", "high"}
    elif isinstance(op, stablehlo.MaxOp) and is_bound(other_index, -128):
        applied = {"low"}
    elif isinstance(op, stablehlo.MinOp) and is_bound(other_index, 127):
        applied = {"high"}
    else:
        return False
    return not applied & bounds and _is_only_converted(uses[0].result, bounds | applied)


def _has_type(value: ir.Value, name: str) -> bool:
    """Return whether the value's element type has this MLIR name."""
    return str(value.type.element_type) == name
