from __future__ import annotations

import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import find_ops, is_opted_out, reducer, retype_reducer
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.manager.registry import register_pass
from hlopass.passes.manager.run import Run
from hlopass.passes.targets import target_for

_LEAST_ELEMENTS = 1 << 12


@register_pass("reduce-widen-sums", needs=["stablehlo.reduce"])
def widen_sums(module: ir.Module, run: Run) -> None:
    """Add up bfloat16 and float16 in float32 on CPU.

        reduce(x, +)  ->  convert(reduce(convert(x, f32), +))

    XLA:CPU rounds after each addition, which is slow and loses the small terms. `jnp.sum` widens by itself, but the
    sum in the gradient of a broadcast, such as a bias, does not.

    Left alone: every op on GPU and TPU; any other reducer; a sum of few elements; dynamic shapes.
    """
    if not target_for(run.platform).rewrites_windows:
        return
    for op in find_ops(module, stablehlo.ReduceOp):
        kind = op.operands[0].type
        if not isinstance(kind.element_type, ir.BF16Type | ir.F16Type) or len(op.results) != 1 or is_opted_out(op):
            continue
        if reducer(op) != "stablehlo.add" or op.result.type.element_type != kind.element_type:
            continue
        if not kind.has_static_shape or math.prod(kind.shape) < _LEAST_ELEMENTS:
            continue
        run.rewrote(op, "added up in float32")
        wide = ir.F32Type.get()
        with ir.InsertionPoint(op), op.location:
            for index in range(2):
                op.operands[index] = Tensor(op.operands[index]).convert(wide).value
        retype_reducer(op, wide)
        op.result.set_type(ir.RankedTensorType.get(op.result.type.shape, wide))
        with ir.InsertionPoint.after(op), op.location:
            narrow = Tensor(op.result).convert(kind.element_type).value
        op.result.replace_all_uses_except(narrow, narrow.owner.operation)
