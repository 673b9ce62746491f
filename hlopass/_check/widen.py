"""The reference of higher precision: the same program in float64."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.copying import copy_module
from hlopass.dialect_utils.ir.ops import nested_ops

# These depend on a type's bits, or are not ours to retype. They keep their types, between conversions.
_FIXED = {"constant", "bitcast_convert", "custom_call", "rng_bit_generator", "infeed", "outfeed", "send", "recv"}


def widened(original: ir.Module) -> ir.Module:
    """A copy that takes and gives float64 and complex128 where `original` has narrower types."""
    module = copy_module(original)
    with module.context, ir.Location.unknown():
        ops = nested_ops(module)
        fixed = {
            op: [operand.type for operand in op.operands] for op in ops if op.operation.name.partition(".")[2] in _FIXED
        }
        for op in ops:
            for value in [*(arg for region in op.regions for block in region for arg in block.arguments), *op.results]:
                if op not in fixed:
                    value.set_type(_wide(value.type))
            if isinstance(op, func.FuncOp):
                kind = ir.FunctionType.get(*([*map(_wide, kinds)] for kinds in (op.type.inputs, op.type.results)))
                op.attributes["function_type"] = ir.TypeAttr.get(kind)
            if "algorithm" in op.attributes and op.operation.name == "stablehlo.dot_general":
                del op.attributes["algorithm"]
        for op, types in fixed.items():
            for result in (result for result in op.results if _wide(result.type) != result.type):
                wide = stablehlo.ConvertOp(_wide(result.type), result, ip=ir.InsertionPoint.after(op))
                result.replace_all_uses_except(wide.result, wide.operation)
            for index, kind in enumerate(types):
                if _wide(kind) != kind:
                    op.operands[index] = stablehlo.convert(kind, op.operands[index], ip=ir.InsertionPoint(op))
    return module


def _wide(kind: ir.Type) -> ir.Type:
    if not isinstance(kind, ir.RankedTensorType) or not isinstance(kind.element_type, ir.FloatType | ir.ComplexType):
        return kind
    double = ir.F64Type.get()
    return ir.RankedTensorType.get(
        kind.shape, ir.ComplexType.get(double) if isinstance(kind.element_type, ir.ComplexType) else double
    )
