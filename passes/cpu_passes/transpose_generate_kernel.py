"""The pass `transpose-generate-kernel`, which speeds up the transposes of weights and of their gradients.

A *fence* is a call that only flattens its operand, so that XLA fuses nothing across it (`targets/cpu/fences.py`).
Forms put their transposes behind fences. A kernel needs none, so it takes the place of those too.
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dead_code import replace_values
from hlopass.dialect_utils.ir.ops import (
    copy_frontend_attributes,
    find_ops,
    has_static_shape,
    is_op,
    is_safe_to_replace,
    only_user,
)
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.cpu.fusion.tensor_types import dtype_of, element_count
from hlopass.passes.lib.cpu.kernels.convolutions import conv_kernel_calls, problem_of
from hlopass.passes.lib.cpu.kernels.transpose import MIN_AXIS, TransposeKernel, merge_axes
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets.cpu.fences import is_fence

# A low estimate of XLA's time for an element, and a high one of the kernel's. They were timed on AVX2, on weights
# with 3x3 taps, for which XLA took up to 2 ns. It transposes activations about as fast as the kernel would.
_STOCK_SECONDS = 4.5e-10
_KERNEL_SECONDS = 2.5e-10


@register_pass("transpose-generate-kernel", needs=["stablehlo.custom_call"])
def generate_kernel(module: ir.Module, run: Run) -> None:
    """Transpose the weights of a generated convolution, or their gradient, in a kernel that moves whole vectors.

        transpose(kernel(x, dy)), from HWIO to OIHW  ->  a generated kernel

    Left alone: every op without generated convolutions; a transpose of anything else; other types than float32; a
    transpose that keeps the last axis last, or that has fewer than 8 elements along either last axis; a small tensor.
    """
    transposes = [op for op in find_ops(module, stablehlo.TransposeOp) if _is_candidate(op)]
    if not transposes:
        return
    weights = set()
    for call, kernel in conv_kernel_calls(module):
        if not problem_of(kernel).is_kernel_gradient:
            weights.add(call.operands[1])
            continue
        # The gradient may be the sum of the kernel's partial results.
        user = only_user(call.results[0])
        weights.add(user.results[0] if user and is_op(user, stablehlo.ReduceOp) else call.results[0])
    machine = Machine.for_width(run._context.vector_bits)
    profitability = Profitability(module, run)
    replacements: dict[ir.Value, ir.Value] = {}
    proposals = [
        proposal
        for op in transposes
        if (proposal := _propose(op, weights, machine, replacements))
        and not profitability.is_negligible(op, proposal.stock.seconds - proposal.ours.seconds)
        and shared_shardings(module, run).is_local(op)
    ]
    profitability.decide([[proposal] for proposal in proposals])
    replace_values(replacements)


def _is_candidate(op: ir.OpView) -> bool:
    """Tell whether a kernel could run a transpose."""
    if dtype_of(op.result) != "f32" or not has_static_shape(op.result) or not element_count(op.result):
        return False
    shape, permutation = merge_axes(op.operand.type.shape, list(op.permutation))
    moves_last_axis = len(shape) > 1 and permutation[-1] != len(shape) - 1
    return moves_last_axis and min(shape[-1], shape[permutation[-1]]) >= MIN_AXIS and is_safe_to_replace(op)


def _propose(
    op: ir.OpView, weights: set[ir.Value], machine: Machine, replacements: dict[ir.Value, ir.Value]
) -> Proposal | None:
    """Return the proposal to replace a transpose and the fences around it, or None unless it is of `weights`."""
    source = op.operand
    is_fenced_before = False
    while _keeps_order(source.owner):
        is_fenced_before |= is_fence(source.owner)
        source = source.owner.operands[0]
    value = op.result
    is_fenced_after = False
    while (user := only_user(value)) is not None and _keeps_order(user):
        is_fenced_after |= is_fence(user)
        value = user.results[0]
    if source not in weights and value not in weights:
        return None
    shape, permutation = merge_axes(op.operand.type.shape, list(op.permutation))
    kernel = TransposeKernel("f32", machine.bits, shape, permutation)

    def build() -> None:
        with ir.InsertionPoint(op), op.location:
            result = kernel.call([Tensor(source)], value.type.shape)
            copy_frontend_attributes(op, result.value, [source])
        replacements[value] = result.value

    elements = element_count(value)
    stock = Cost(_STOCK_SECONDS * elements, [source] * is_fenced_before + [value] * is_fenced_after)
    ours = Cost(_KERNEL_SECONDS * elements, [source, value])
    return Proposal(op, "generated kernel that transposes whole vectors", stock, ours, build, code=len(shape))


def _keeps_order(op: ir.OpView | ir.Block) -> bool:
    """Tell whether an op hands on its operand's elements in the same order: it is a reshape or a fence."""
    return is_fence(op) or (is_op(op, stablehlo.ReshapeOp) and is_safe_to_replace(op))
