"""The pass `reduce-widen-sums`, which makes long sums of bfloat16 accumulate in float32.

It changes each `reduce` in place and generates no kernel, so its output is portable StableHLO.
"""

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

# LLVM unrolls a sum of at most this many terms, which then ran up to 40 times as fast as a widened one. Along a longer
# dimension, XLA first stores the terms in float32.
_MAX_UNROLLED_TERMS = 32
# The seconds for each term, of a sum in bfloat16 and of a widened one.
_STOCK_SECONDS = 3.2e-9
_WIDENED_SECONDS = 5e-10


@register_pass("reduce-widen-sums", needs=["stablehlo.reduce"])
def widen_sums(module: ir.Module, run: Run) -> None:
    """Add up bfloat16 in float32 on CPU.

        reduce(x, +)  ->  convert(reduce(convert(x, f32), +))

    XLA:CPU rounds after each addition, which is slow and loses the small terms. `jnp.sum` widens by itself, but the
    sum in the gradient of a broadcast, such as a bias, does not.

    Left alone: every op on GPU and TPU; any other reducer; float16, which XLA would store widened; sums of at most 32
    terms; a small tensor; dynamic shapes.
    """
    # Despite its name, this flag also covers sums of 16-bit floats. Only the CPU target sets it.
    if not target_for(run.platform).rewrites_windows:
        return
    profitability = Profitability(module, run)
    proposals = []
    for op in filter(_is_bfloat16_sum, find_ops(module, stablehlo.ReduceOp)):
        terms = op.operands[0]
        if not terms.type.has_static_shape:
            run.left_alone(op, "it has a dynamic shape")
            continue
        summed_sizes = [terms.type.shape[axis] for axis in op.dimensions]
        term_count = math.prod(terms.type.shape)
        if math.prod(summed_sizes) <= _MAX_UNROLLED_TERMS or profitability.is_negligible(
            op, _STOCK_SECONDS * term_count
        ):
            continue
        # A widened sum goes to XLA's library, which needs these values in buffers. Stock stores them only for a long
        # dimension.
        stored = profitability.storage.reduction_inputs(terms)
        stock = Cost(_STOCK_SECONDS * term_count, stored if max(summed_sizes) > _MAX_UNROLLED_TERMS else [])
        ours = Cost(_WIDENED_SECONDS * term_count, stored)
        proposals.append(Proposal(op, "added up in float32", stock, ours, functools.partial(_widen, op), kernels=0))
    # `decide` takes a list of alternatives for each op, and builds the first that pays. A sum has only one.
    profitability.decide([[proposal] for proposal in proposals])


def _is_bfloat16_sum(op: stablehlo.ReduceOp) -> bool:
    """Tell whether a reduction adds up one tensor of bfloat16 in that type, and is not marked to be left alone."""
    if not isinstance(op.operands[0].type.element_type, ir.BF16Type) or len(op.results) != 1:
        return False
    has_bfloat16_result = isinstance(op.result.type.element_type, ir.BF16Type)
    return has_bfloat16_result and match_reducer(op) == "stablehlo.add" and not is_opted_out(op)


def _widen(op: stablehlo.ReduceOp) -> None:
    """Change a sum to float32 in place, so that it keeps its attributes, and convert its operands and its result."""
    bfloat16 = op.result.type.element_type
    float32 = ir.F32Type.get()
    with ir.InsertionPoint(op), op.location:
        # The operands are the terms and the initial value.
        for index in range(2):
            op.operands[index] = Tensor(op.operands[index]).convert(float32).value
    retype_reducer(op, float32)
    op.result.set_type(ir.RankedTensorType.get(op.result.type.shape, float32))
    with ir.InsertionPoint.after(op), op.location:
        rounded = Tensor(op.result).convert(bfloat16).value
    op.result.replace_all_uses_except(rounded, rounded.owner.operation)
