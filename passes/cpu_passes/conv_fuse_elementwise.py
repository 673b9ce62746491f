"""The pass `conv-fuse-elementwise`, which gives generated convolution kernels their epilogues.

An epilogue is the elementwise ops that a kernel applies to its sums before it stores them. The pass runs after
`conv-select-form` has built the kernels' calls, and does three things:
1. It lets the comparison in a `relu`'s gradient use the `relu`'s result, so that only that result must be stored.
2. It replaces each call, and the ops after it that `fusion/epilogues.py` finds, by a call with an epilogue.
3. Where there is no epilogue, it still fuses a conversion of the result to a 16-bit float.

An `Expression` is a graph of elementwise ops, and its *leaves* are the tensors that it reads. In an epilogue, leaf 0 is
the convolution's result, and the other leaves become operands of the kernel, after the input and the weights. A
kernel's `elements` has the size of each operand, and last that of the result.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.dead_code import erase_unused_arithmetic
from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS
from hlopass.dialect_utils.ir.ops import (
    copy_frontend_attributes,
    find_ops,
    is_op,
    is_opted_out,
    is_safe_to_replace,
    only_user,
)
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.cpu.codegen.expression import supported_opcodes
from hlopass.passes.lib.cpu.elementwise import (
    ALL_OPCODES,
    COMPARISONS,
    ROUNDINGS,
    TRANSCENDENTALS,
    ConstantNode,
    ElementwiseGraph,
    InputNode,
    Opcode,
    OpcodeNode,
)
from hlopass.passes.lib.cpu.fusion.epilogues import find_epilogues, is_buffer, is_stored_anyway
from hlopass.passes.lib.cpu.fusion.expression import Expression, read_expression, repeats_of
from hlopass.passes.lib.cpu.fusion.tensor_types import compute_dtype_for, dtype_of, element_count
from hlopass.passes.lib.cpu.kernels.convolutions import ConvKernel, GradientKernel, RowKernel, plain_conv_calls
from hlopass.passes.lib.cpu.kernels.direct.epilogue import can_load_operand, takes_epilogue
from hlopass.passes.lib.cpu.kernels.direct.kernel import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.direct.store import can_store_16_bit
from hlopass.passes.lib.cpu.kernels.fused_ops import Epilogue, OperandBroadcast
from hlopass.passes.lib.cpu.kernels.gemm.gradient import GemmGradientKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets.cpu import op_costs

# A direct convolution with more terms in each sum gets no epilogue. Beside such sums, XLA's separate pass takes under
# 2% of the time, and a VGG's step lost as much by the fusion.
_MAX_SUM_TERMS = 1024
# The limits on an epilogue's operands. Each tile prefetches its part of every full-size one.
_MAX_OPERANDS = 12
_MAX_FULL_SIZE_OPERANDS = 5
# XLA's separate pass over a convolution's result is counted as this many accesses of each element.
_STOCK_ACCESSES = 5
# The operations of a `relu` or a `relu6`, in any float type.
_CLIPPING_OPCODES = ROUNDINGS | {Opcode.MAXIMUM, Opcode.MINIMUM}

# The kernels that have an `epilogue` field.
_KernelWithEpilogue = DirectConvKernel | RowKernel


@register_pass("conv-fuse-elementwise", needs=["stablehlo.custom_call"])
def fuse_elementwise(module: ir.Module, run: Run) -> None:
    """Have a generated convolution kernel apply a bias, a norm and an activation as it stores its result.

        silu((kernel(x, k) - mean) * scale + b)  ->  kernel(x, k, mean, scale, b)
        select(z > 0, kernel(dy, k), 0)          ->  kernel(dy, k, relu(z)), if a kernel made relu(z)
        convert(kernel(x, k), bf16)              ->  kernel(x, k), which stores bfloat16

    The fused ops, the kernel's epilogue, may be arithmetic, minima, maxima, comparisons, selections, `exp`, `tanh`,
    `erf` and `erfc`. That covers SiLU, both GELUs and the sigmoid. Their other operands may be constants, one value for
    each feature, arguments, and other kernels' results, such as a residual. The gradient of a `relu` or `relu6` is
    masked by the activation's result in place of its argument, so that the argument need not be stored.

    Left alone: every op without generated kernels; a convolution whose own result has another use, as under a batch
    norm in training; cheap ops that XLA would fuse into their users; `exp`, `tanh`, `erf` and `erfc` in float64; a
    small result.
    """
    profitability = Profitability(module, run)
    calls = plain_conv_calls(module)
    may_gain = [_may_gain_from_epilogue(call, kernel, profitability) for call, kernel in calls]
    if any(may_gain):
        for comparison in find_ops(module, stablehlo.CompareOp):
            _compare_after_clipping(comparison, profitability.constants, run)

    # The calls are decided one at a time, as an epilogue may use what an earlier kernel now stores.
    replaced_ops: list[ir.OpView] = []
    for (call, kernel), tries_epilogue in zip(calls, may_gain, strict=True):
        last_op = _fuse_epilogue(call, kernel, profitability, run) if tries_epilogue else None
        if last_op is None:
            last_op = _fuse_rounding(call, kernel, run)
        if last_op is not None:
            replaced_ops += [call, last_op]
    # Erasing comes last, as the profitability check holds the calls of each function.
    erase_unused_arithmetic(replaced_ops)


def _may_gain_from_epilogue(call: ir.OpView, kernel: ConvKernel, profitability: Profitability) -> bool:
    """Tell whether to search for an epilogue: the kernel can still take one, and the saving could matter."""
    if isinstance(kernel, GradientKernel) or not kernel.epilogue.is_empty or dtype_of(call.result) in HALF_FLOATS:
        return False
    if (
        isinstance(kernel, DirectConvKernel)
        and kernel.schedule.problem.count(kernel.schedule.reduction_axes) > _MAX_SUM_TERMS
    ):
        return False
    # A norm's sums need the convolution's own result, so the search would be in vain.
    reductions = (use.owner for use in call.result.uses if is_op(use.owner, stablehlo.ReduceOp))
    if not all(only_changes_unit_axes(reduction, profitability.constants) for reduction in reductions):
        return False
    return not profitability.is_negligible(call, _saved_seconds(kernel))


def _saved_seconds(kernel: _KernelWithEpilogue) -> float:
    """Estimate what a kernel's epilogue saves: XLA's pass over the result, and its slower transcendentals."""
    transcendentals = sum(opcode in TRANSCENDENTALS for opcode in kernel.epilogue.graph.opcodes)
    per_element = _STOCK_ACCESSES * op_costs.ELEMENT_SECONDS + transcendentals * op_costs.FUNCTION_SAVING
    result_elements = kernel.elements[-1]
    return per_element * result_elements


def _fuse_epilogue(call: ir.OpView, kernel: ConvKernel, profitability: Profitability, run: Run) -> ir.OpView | None:
    """Fuse the first suitable epilogue into a kernel if that is profitable. Return the last fused op, or else None."""
    assert not isinstance(kernel, GradientKernel)
    opcodes = supported_opcodes(kernel.dtype, Machine.for_width(kernel.bits))
    for value, expression in find_epilogues(call.result, opcodes, profitability.constants):
        stored_dtype = dtype_of(value)
        # A mere conversion is left to `_fuse_rounding`.
        only_rounds = all(opcode == stored_dtype for opcode in expression.graph.opcodes)
        can_store = stored_dtype == kernel.dtype or _can_store_16_bit_result(kernel)
        if only_rounds or not can_store or not _has_no_outside_users(call, expression):
            continue
        broadcasts = [OperandBroadcast(repeats_of(leaf), element_count(leaf.value)) for leaf in expression.leaves[1:]]
        fused_kernel = replace(kernel, epilogue=Epilogue(expression.graph, tuple(broadcasts)))
        if reason := _why_unsupported(fused_kernel):
            run.left_alone(call, reason)
            return None
        profitability.decide([[_propose(call, fused_kernel, value, expression)]])
        # If the proposal was accepted, the new call has taken over all uses of the value.
        was_rejected = any(True for _ in value.uses)
        return None if was_rejected else value.owner
    return None


def _has_no_outside_users(call: ir.OpView, expression: Expression) -> bool:
    """Tell whether only the expression uses the convolution's result, and the intermediate values that depend on it."""
    dependent = set(call.results)
    # The last op gives the value that the kernel will store, which anything may use.
    for op in expression.ops[:-1]:
        if not dependent.isdisjoint(op.operands):
            dependent.update(op.results)
    return all(use.owner in expression.ops for value in dependent for use in value.uses)


def _why_unsupported(kernel: _KernelWithEpilogue) -> str | None:
    """Return the reason why a kernel cannot apply the epilogue that it has been given, or None if it can."""
    broadcasts = kernel.epilogue.broadcasts
    if isinstance(kernel, DirectConvKernel) and not takes_epilogue(kernel.schedule):
        return "its kernel stores partial sums or single elements, and so cannot apply an epilogue"
    result_elements = kernel.elements[-1]
    full_size_operands = sum(broadcast.count == result_elements for broadcast in broadcasts)
    if len(broadcasts) > _MAX_OPERANDS or full_size_operands > _MAX_FULL_SIZE_OPERANDS:
        return "the ops after it have too many operands for its kernel to apply them"
    for broadcast in broadcasts:
        if isinstance(kernel, DirectConvKernel):
            can_follow = can_load_operand(kernel.schedule, broadcast)
        else:
            can_follow = broadcast.follows_rows(features=kernel.sums_shape[-1])
        if not can_follow:
            return "an operand of the ops after it is broadcast along axes that its kernel cannot follow"
    return None


def _propose(call: ir.OpView, kernel: _KernelWithEpilogue, value: ir.Value, expression: Expression) -> Proposal:
    """Return the proposal that `kernel`, which has `expression` as its epilogue, replace `call` and compute `value`."""
    epilogue_operands = [leaf.value for leaf in expression.leaves[1:]]
    operands = [call.operands[0], call.operands[1], *epilogue_operands]
    build = functools.partial(_replace_with_call, call, kernel, value, operands)
    op_names = dict.fromkeys(opcode for opcode in expression.graph.opcodes if opcode not in COMPARISONS)
    message = f"the kernel also applies {', '.join(op_names)}"
    # Only the difference between the two costs matters, so the convolution itself is in neither.
    stock = Cost(seconds=_saved_seconds(kernel))
    ours = Cost(seconds=0, stored=epilogue_operands)
    # The new call takes the place of the old one, so no kernel is added.
    return Proposal(call, message, stock, ours, build, kernels=0)


def _fuse_rounding(call: ir.OpView, kernel: ConvKernel, run: Run) -> ir.OpView | None:
    """Fuse a conversion of a kernel's result to 16 bits, which always pays. Return the last fused op, or None."""
    rounded_value = _only_conversion_of(call.result)
    if rounded_value is None or dtype_of(call.result) != "f32":
        return None
    rounded_dtype = dtype_of(rounded_value)
    machine = Machine.for_width(kernel.bits)
    if not machine.can_load(rounded_dtype) or not _can_store_16_bit_result(kernel):
        return None
    value = rounded_value
    # If the weights are kept in float32, their gradient is widened again at once. The kernel can do that too.
    widened_value = _only_conversion_of(rounded_value)
    is_widened = widened_value is not None and dtype_of(widened_value) == "f32"
    if is_widened and isinstance(kernel, GemmGradientKernel) and not kernel.rounding:
        value = widened_value
        kernel = replace(kernel, rounding=rounded_dtype)
    run.rewrote(call, f"the kernel rounds its result to {rounded_dtype}")
    # Leave out any operand that the kernel does not read, such as the one that `kernel-prepare-calls` adds.
    operand_count = len(kernel.elements) - 1
    _replace_with_call(call, kernel, value, list(call.operands)[:operand_count])
    return value.owner


def _only_conversion_of(value: ir.Value) -> ir.Value | None:
    """Return the result of a value's only user if that is a conversion, or else None."""
    op = only_user(value)
    return op.result if op and is_op(op, stablehlo.ConvertOp) and is_safe_to_replace(op) else None


def _can_store_16_bit_result(kernel: ConvKernel) -> bool:
    """Tell whether a kernel's result may be a 16-bit float. Only some direct convolutions cannot store one."""
    return can_store_16_bit(kernel.schedule) if isinstance(kernel, DirectConvKernel) else True


def _replace_with_call(old_call: ir.OpView, kernel: ConvKernel, value: ir.Value, operands: list[ir.Value]) -> None:
    """Replace all uses of `value` by a new call of `kernel`. It is built where `value` is, after all its operands."""
    with ir.InsertionPoint(value.owner), old_call.location:
        result = kernel.call(list(map(Tensor, operands)), old_call.result.type.shape, value.type.element_type)
        copy_frontend_attributes(old_call, result.value, operands)
        value.replace_all_uses_with(result.reshape(value.type.shape).value)


def _compare_after_clipping(op: stablehlo.CompareOp, constants: Constants, run: Run) -> None:
    """Let a comparison of `z` with a constant `c` use `y = clip(z, low, high)` instead, if `y` is stored anyway.

    `z > c` equals `y > c` if `low <= c < high`, and `z < c` equals `y < c` if `low < c <= high`. The comparison in
    the gradient of a `relu` is then no longer a second user of `z`, so the `relu` can become an epilogue.
    """
    z = op.lhs
    direction = stablehlo.ComparisonDirectionAttr(op.comparison_direction).value
    # A total order tells -0 from 0 and ranks NaNs, and clipping does not preserve that.
    if direction not in ("GT", "LT") or isinstance(z.owner, ir.Block) or "TOTALORDER" in str(op.compare_type):
        return
    if compute_dtype_for(dtype_of(z)) not in ("f32", "f64") or is_opted_out(op) or is_stored_anyway(z, constants):
        return
    threshold = constants.uniform(op.rhs)
    if threshold is None or _is_cheap_to_recompute(z, constants):
        return
    for y, expression in find_epilogues(z, _CLIPPING_OPCODES, constants):
        bounds = _match_clip(expression.graph)
        if bounds is None or y.type != z.type or y.owner.operation.block != op.operation.block:
            continue
        low, high = bounds
        is_equivalent = low <= threshold < high if direction == "GT" else low < threshold <= high
        if is_equivalent and y.owner.operation.is_before_in_block(op.operation):
            run.rewrote(op, "it compares the activation's result, which is stored anyway, in place of its argument")
            op.operands[0] = y
            return


def _match_clip(graph: ElementwiseGraph) -> tuple[float, float] | None:
    """Return the constants `low` and `high` if a graph is `minimum(maximum(input 0, low), high)`, or else None.

    Without the minimum, `high` is infinite. The maximum may have its operands in either order.
    """
    match graph.nodes[:3]:
        case (InputNode(0), ConstantNode(low), OpcodeNode(Opcode.MAXIMUM)):
            pass
        case (ConstantNode(low), InputNode(0), OpcodeNode(Opcode.MAXIMUM)):
            pass
        case _:
            return None
    match graph.nodes[3:]:
        case ():
            return low, math.inf
        case (ConstantNode(high), OpcodeNode(Opcode.MINIMUM)):
            return low, high
    return None


def _is_cheap_to_recompute(z: ir.Value, constants: Constants) -> bool:
    """Tell whether the only full-size tensor that `z` depends on is stored, and has other users too.

    That is so after a norm, whose gradient loads its input anyway, and can compute `z` from it. That input is a
    kernel's result or, as in a DenseNet, a concatenation.
    """

    def is_source(value: ir.Value) -> bool:
        return is_buffer(value) or is_op(value.owner, stablehlo.ConcatenateOp)

    expression = read_expression(
        z, ALL_OPCODES, constants, may_enter=lambda value, _: not is_source(value), may_stop=is_source
    )
    if expression is None:
        return False
    # A leaf with no broadcast pattern has the full size.
    producers = [leaf.value.owner for leaf in expression.leaves if leaf.pattern is None]
    return (
        len(producers) == 1
        and not isinstance(producers[0], ir.Block)
        and not _has_no_outside_users(producers[0], expression)
    )
