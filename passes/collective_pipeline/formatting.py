"""The cheap ops that may follow a collective out of a loop, and building them again after it."""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from hlopass.dialect_utils import Tensor
from hlopass.dialect_utils.ir.ops import ELEMENTWISE, FRONTEND_ATTRIBUTES, match_reducer, retype_reducer, short_name
from hlopass.dialect_utils.loops.affine import evaluate
from hlopass.dialect_utils.loops.loop import Loop, is_annotation
from hlopass.passes.collective_pipeline.sites import PARTIAL_SUM

CONSTRAINT = "sdy.sharding_constraint"
LAYOUT = {"broadcast_in_dim", "reshape", "reverse", "slice", "transpose", CONSTRAINT}
_FORMATTING = {*LAYOUT, *ELEMENTWISE, "concatenate", "pad", "reduce"}
# The second operand of these is a scalar that has to stay one.
WITH_SCALAR = {"pad", "reduce"}


def is_formatting(op: ir.OpView) -> bool:
    name = short_name(op)
    if name not in _FORMATTING or {FRONTEND_ATTRIBUTES, "mhlo.sharding", "sdy.sharding"}.intersection(op.attributes):
        return False
    if name == CONSTRAINT:
        return is_annotation(op)
    return name != "reduce" or (
        match_reducer(op) is not None and op.operands[1].type.element_type == op.result.type.element_type
    )


def rebuild(op: ir.OpView, operands: Sequence[Tensor], trips: int | None = None, wide: bool = False) -> Tensor:
    """Builds the formatting op `op` on other operands.

    With `trips`, they have a leading dimension of that size, and the op works on each of its slices.
    With `wide`, the result has the element type of the first operand.
    """
    old = Tensor(op.results[0])
    element_type = operands[0].element_type if wide else old.element_type
    copy = op.operation.clone().opview
    if PARTIAL_SUM in copy.attributes:
        del copy.attributes[PARTIAL_SUM]
    for number, operand in enumerate(operands):
        copy.operands[number] = operand.value
    leading = [] if trips is None else [trips]
    copy.results[0].set_type(ir.RankedTensorType.get([*leading, *old.shape], element_type))
    if len(copy.regions):
        retype_reducer(copy, element_type)
    if trips is not None:
        _add_leading_dimension(copy, trips)
    return Tensor(copy.results[0])


def _add_leading_dimension(op: ir.OpView, trips: int) -> None:
    def update(attribute: str, first: Sequence[int], shift: int = 0) -> None:
        old = ir.DenseI64ArrayAttr(op.attributes[attribute])
        op.attributes[attribute] = ir.DenseI64ArrayAttr.get([*first, *(entry + shift for entry in old)])

    match short_name(op):
        case "transpose":
            update("permutation", [0], shift=1)
        case "broadcast_in_dim":
            update("broadcast_dimensions", [0], shift=1)
        case "reverse" | "reduce":
            update("dimensions", [], shift=1)
        case "slice":
            update("start_indices", [0])
            update("limit_indices", [trips])
            update("strides", [1])
        case "pad":
            for attribute in ("edge_padding_low", "edge_padding_high", "interior_padding"):
                update(attribute, [0])
        case "concatenate":
            op.dimension = ir.IntegerAttr.get(op.dimension.type, op.dimension.value + 1)
        case "sdy.sharding_constraint":
            old = sdy.TensorShardingAttr(op.attributes["sharding"])
            dimensions = [sdy.DimensionShardingAttr.get([], is_closed=False), *old.dimension_shardings]
            new = sdy.TensorShardingAttr.get(old.mesh_or_ref, dimensions, old.replicated_axes, old.unreduced_axes)
            op.attributes["sharding"] = new


def constant_number(value: ir.Value, loop: Loop | None = None, depth: int = 16) -> float | None:
    """The real number that every element of `value` holds, if that is a constant."""
    element_type = value.type.element_type
    if not isinstance(element_type, ir.FloatType):
        integer = loop.index(value) if loop else evaluate(value, None, lambda _: None)
        return float(integer.start) if integer and not integer.step else None
    if loop and loop.is_carry(value) and loop.is_unchanged(value):
        value = loop.initial(value)
    if isinstance(value.owner, ir.Block) or not depth:
        return None
    op = value.owner.opview
    name = short_name(op)
    if isinstance(op, stablehlo.ConstantOp):
        is_splat = isinstance(op.value, ir.DenseElementsAttr) and op.value.is_splat
        return float(op.value.get_splat_value().value) if is_splat else None
    if name not in {*LAYOUT, "convert", "multiply", "divide"}:
        return None
    match name, [constant_number(operand, loop, depth - 1) for operand in op.operands]:
        case "multiply", [float(a), float(b)]:
            exact = a * b
        case "divide", [float(a), float(b)] if b:
            exact = a / b
        case _, [float(a)]:
            exact = a
        case _:
            return None
    return float(ir.FloatAttr.get(element_type, exact).value)
