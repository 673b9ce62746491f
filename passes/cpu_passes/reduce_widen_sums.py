from __future__ import annotations

import functools
import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import find_ops, is_opted_out, match_reducer, retype_reducer
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets import target_for

# LLVM writes out a shorter sum, which then ran up to 40 times as fast as a widened one. Along a longer dimension, XLA
# first stores the terms in float32.
_MOST_UNROLLED = 32
# For each term.
_STOCK_SECONDS, _WIDE_SECONDS = 3.2e-9, 5e-10


@register_pass("reduce-widen-sums", needs=["stablehlo.reduce"])
def widen_sums(module: ir.Module, run: Run) -> None:
    """Add up bfloat16 in float32 on CPU.

        reduce(x, +)  ->  convert(reduce(convert(x, f32), +))

    XLA:CPU rounds after each addition, which is slow and loses the small terms. `jnp.sum` widens by itself, but the
    sum in the gradient of a broadcast, such as a bias, does not.

    Left alone: every op on GPU and TPU; any other reducer; float16, which XLA would store widened; sums of at most 32
    terms; a small tensor; dynamic shapes.
    """
    if not target_for(run.platform).rewrites_windows:
        return
    gate, offers = Profitability(module, run), []
    for op in filter(_sums_bfloat16, find_ops(module, stablehlo.ReduceOp)):
        terms = op.operands[0]
        if not terms.type.has_static_shape:
            run.left_alone(op, "it has a dynamic shape")
            continue
        summed, count = [terms.type.shape[axis] for axis in op.dimensions], math.prod(terms.type.shape)
        if math.prod(summed) > _MOST_UNROLLED and not gate.is_negligible(op, _STOCK_SECONDS * count):
            stored = gate.storage.reduction_inputs(terms)
            stock = Cost(_STOCK_SECONDS * count, stored if max(summed) > _MOST_UNROLLED else [])
            ours = Cost(_WIDE_SECONDS * count, stored)
            offers.append([Proposal(op, "added up in float32", stock, ours, functools.partial(_widen, op), kernels=0)])
    gate.decide(offers)


def _sums_bfloat16(op: stablehlo.ReduceOp) -> bool:
    if not isinstance(op.operands[0].type.element_type, ir.BF16Type) or len(op.results) != 1:
        return False
    return (
        isinstance(op.result.type.element_type, ir.BF16Type)
        and match_reducer(op) == "stablehlo.add"
        and not is_opted_out(op)
    )


def _widen(op: stablehlo.ReduceOp) -> None:
    narrow, wide = op.result.type.element_type, ir.F32Type.get()
    with ir.InsertionPoint(op), op.location:
        for index in range(2):
            op.operands[index] = Tensor(op.operands[index]).convert(wide).value
    retype_reducer(op, wide)
    op.result.set_type(ir.RankedTensorType.get(op.result.type.shape, wide))
    with ir.InsertionPoint.after(op), op.location:
        rounded = Tensor(op.result).convert(narrow).value
    op.result.replace_all_uses_except(rounded, rounded.owner.operation)
