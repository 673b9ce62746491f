"""Derive the reference of higher precision: the same module in float64.

`accuracy.py` uses its outputs to tell rounding noise from a wrong value.
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.copying import copy_module
from hlopass.dialect_utils.ir.ops import nested_ops

# These ops depend on the bits of a type, or exchange data with code outside the module. They keep their types, and get
# conversions before and after them.
_OPS_WITH_FIXED_TYPES = {
    "constant",
    "bitcast_convert",
    "custom_call",
    "rng_bit_generator",
    "infeed",
    "outfeed",
    "send",
    "recv",
}


def widened(original: ir.Module) -> ir.Module:
    """Return a copy that computes in float64 and complex128, except in the ops of `_OPS_WITH_FIXED_TYPES`."""
    module = copy_module(original)
    with module.context, ir.Location.unknown():
        ops = nested_ops(module)
        # The original operand types of each op that keeps its types.
        fixed = {
            op: [operand.type for operand in op.operands]
            for op in ops
            if op.operation.name.partition(".")[2] in _OPS_WITH_FIXED_TYPES
        }
        for op in ops:
            if op not in fixed:
                _widen_types(op)
        for op, operand_types in fixed.items():
            _convert_around(op, operand_types)
    return module


def _widen_types(op: ir.OpView) -> None:
    """Widen the results and the block arguments of an op in place, and the attributes that depend on their types."""
    block_arguments = [argument for region in op.regions for block in region for argument in block.arguments]
    for value in [*block_arguments, *op.results]:
        value.set_type(_wide_type(value.type))
    if isinstance(op, func.FuncOp):
        signature = ir.FunctionType.get([*map(_wide_type, op.type.inputs)], [*map(_wide_type, op.type.results)])
        op.attributes["function_type"] = ir.TypeAttr.get(signature)
    # A dot algorithm names the low-precision types to multiply in.
    if "algorithm" in op.attributes and op.operation.name == "stablehlo.dot_general":
        del op.attributes["algorithm"]


def _convert_around(op: ir.OpView, operand_types: list[ir.Type]) -> None:
    """Let an op keep its types: widen its results after it, and convert its operands back to `operand_types`."""
    for result in op.results:
        if _wide_type(result.type) != result.type:
            wide = stablehlo.ConvertOp(_wide_type(result.type), result, ip=ir.InsertionPoint.after(op))
            result.replace_all_uses_except(wide.result, wide.operation)
    for index, type_ in enumerate(operand_types):
        if _wide_type(type_) != type_:
            op.operands[index] = stablehlo.convert(type_, op.operands[index], ip=ir.InsertionPoint(op))


def _wide_type(type_: ir.Type) -> ir.Type:
    """Widen a tensor type of floats to float64, and one of complex numbers to complex128. Other types stay."""
    if not isinstance(type_, ir.RankedTensorType) or not isinstance(type_.element_type, ir.FloatType | ir.ComplexType):
        return type_
    double = ir.F64Type.get()
    return ir.RankedTensorType.get(
        type_.shape, ir.ComplexType.get(double) if isinstance(type_.element_type, ir.ComplexType) else double
    )
