from __future__ import annotations

import functools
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
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.cpu.codegen.expression import FUNCTIONS, WORDS, words_for
from hlopass.passes.lib.cpu.fusion.epilogues import endings_of, is_buffer, is_kept
from hlopass.passes.lib.cpu.fusion.expression import Expression, Extent, Leaf, read_expression
from hlopass.passes.lib.cpu.fusion.spelling import computed_in, number_of
from hlopass.passes.lib.cpu.kernels.convolutions import ConvKernel, conv_kernel_calls
from hlopass.passes.lib.cpu.kernels.direct.epilogue import Epilogue, Spread, takes_epilogue
from hlopass.passes.lib.cpu.kernels.direct.kernel import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.direct.store import can_store_16_bit
from hlopass.passes.lib.cpu.kernels.gemm.gradient import GemmGradientKernel
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.cpu.runtime.description import is_kernel
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets.cpu import op_costs

# Beside a nest's longer sums, XLA's pass takes under 2% of the time, and a VGG's step lost as much by the fusion.
_MOST_TERMS = 1024
# A tile asks for each whole operand's lines.
_MOST_OPERANDS, _MOST_WHOLE = 12, 5


@register_pass("conv-fuse-elementwise", needs=["stablehlo.custom_call"])
def fuse_elementwise(module: ir.Module, run: Run) -> None:
    """Have a generated convolution kernel apply a bias, a norm and an activation as it stores.

        silu((kernel(x, k) - mean) * scale + b)  ->  kernel(x, k, mean, scale, b)
        select(z > 0, kernel(dy, k), 0)          ->  kernel(dy, k, relu(z)), if a kernel made relu(z)
        convert(kernel(x, k), bf16)              ->  kernel(x, k), which stores bfloat16

    It takes in arithmetic, minima, maxima, comparisons, selections, `exp`, `tanh`, `erf` and `erfc`, and so SiLU, both
    GELUs and the sigmoid: with constants, with one value for each feature, and with arguments and other kernels'
    results, such as a residual. The gradient of a `relu` or `relu6` is masked by its result in place of its argument,
    which then need not be stored.

    Left alone: every op without generated kernels; a convolution whose own result has another use, as under a batch
    norm in training; cheap ops whose result XLA would fuse into others; the four functions in float64; a small result.
    """
    gate, replaced, calls = Profitability(module, run), list[ir.OpView](), conv_kernel_calls(module)
    may_gain = [_may_gain(op, kernel, gate) for op, kernel in calls]
    for op in find_ops(module, stablehlo.CompareOp) if any(may_gain) else ():
        _compare_after_clipping(op, gate.constants, run)
    # One at a time, as a kernel may add what an earlier one has stored.
    for (op, kernel), is_open in zip(calls, may_gain, strict=True):
        last = _fuse_ending(op, kernel, gate, run) if is_open else None
        if last := last or _fuse_rounding(op, kernel, run):
            replaced += [op, last]
    # Not sooner, as the gate knows each function's callers.
    erase_unused_arithmetic(replaced)


def _fuse_ending(op: ir.OpView, kernel: ConvKernel, gate: Profitability, run: Run) -> ir.OpView | None:
    """The last op that the kernel stands for, if any."""
    assert not isinstance(kernel, GemmGradientKernel)
    for value, expression in endings_of(
        op.result, words_for(kernel.dtype, Machine.for_width(kernel.bits)), gate.constants
    ):
        is_storable = number_of(value) == kernel.dtype or _may_store_narrow(kernel)
        if set(expression.program) - {"0", number_of(value)} and is_storable and _is_closed(op, expression):
            spreads = tuple(Spread(leaf.repeats, leaf.size) for leaf in expression.leaves[1:])
            fused = replace(kernel, epilogue=Epilogue(tuple(expression.program), spreads))
            if reason := _why_not(fused):
                run.left_alone(op, reason)
                return None
            gate.decide([[_offer(op, fused, value, expression)]])
            return None if any(True for _ in value.uses) else value.owner
    return None


def _fuse_rounding(op: ir.OpView, kernel: ConvKernel, run: Run) -> ir.OpView | None:
    """This always pays. A kernel gradient is widened again at once, if the weights are float32."""
    narrow = _converted(op.result)
    if (
        narrow is None
        or number_of(op.result) != "f32"
        or not Machine.for_width(kernel.bits).can_load(number_of(narrow))
    ):
        return None
    if not _may_store_narrow(kernel):
        return None
    value, wide = narrow, _converted(narrow)
    if isinstance(kernel, GemmGradientKernel) and wide is not None and number_of(wide) == "f32" and not kernel.rounding:
        value, kernel = wide, replace(kernel, rounding=number_of(narrow))
    run.rewrote(op, f"the kernel rounds its result to {number_of(narrow)}")
    _fuse(op, kernel, value, list(op.operands)[: len(kernel.elements) - 1])
    return value.owner


def _converted(value: ir.Value) -> ir.Value | None:
    """The result of its only use, if that is a conversion."""
    op = only_user(value)
    return op.result if op and is_op(op, stablehlo.ConvertOp) and is_safe_to_replace(op) else None


def _may_store_narrow(kernel: ConvKernel) -> bool:
    return can_store_16_bit(kernel.schedule) if isinstance(kernel, DirectConvKernel) else True


def _pass_seconds(kernel: DirectConvKernel | GemmConvKernel) -> float:
    functions = sum(word in FUNCTIONS for word in kernel.epilogue.program)
    return (5 * op_costs.ELEMENT_SECONDS + functions * op_costs.FUNCTION_SAVING) * kernel.elements[-1]


def _may_gain(op: ir.OpView, kernel: ConvKernel, gate: Profitability) -> bool:
    if isinstance(kernel, GemmGradientKernel) or kernel.epilogue.program or number_of(op.result) in HALF_FLOATS:
        return False
    is_long = (
        isinstance(kernel, DirectConvKernel)
        and kernel.schedule.problem.count(kernel.schedule.reduction_axes) > _MOST_TERMS
    )
    return not is_long and not gate.is_negligible(op, _pass_seconds(kernel))


def _is_closed(call: ir.OpView, expression: Expression) -> bool:
    """Whether nothing else reads the convolution, or what is made of it on the way."""
    inside = set(call.results)
    for op in expression.ops[:-1]:
        inside.update(op.results if inside.intersection(op.operands) else ())
    return all(use.owner in expression.ops for value in inside for use in value.uses)


def _why_not(kernel: DirectConvKernel | GemmConvKernel) -> str | None:
    spreads = kernel.epilogue.spreads
    if isinstance(kernel, DirectConvKernel) and not takes_epilogue(kernel.schedule):
        return "its kernel stores partial sums or single elements, and so applies no other op"
    if len(spreads) > _MOST_OPERANDS or sum(spread.count == kernel.elements[-1] for spread in spreads) > _MOST_WHOLE:
        return "the ops after it have too many operands for its kernel to apply them"
    if not all(
        spread.suits(kernel.schedule) if isinstance(kernel, DirectConvKernel) else kernel.suits(spread)
        for spread in spreads
    ):
        return "an operand of the ops after it cuts across the axes of its kernel"
    return None


def _offer(
    call: ir.OpView, kernel: DirectConvKernel | GemmConvKernel, value: ir.Value, expression: Expression
) -> Proposal:
    others = [leaf.value for leaf in expression.leaves[1:]]
    names = dict.fromkeys(word for word in expression.program if word in WORDS and word.islower())
    build = functools.partial(_fuse, call, kernel, value, [*list(call.operands)[:2], *others])
    stock, ours = Cost(_pass_seconds(kernel)), Cost(0, others)
    return Proposal(call, f"the kernel also applies {', '.join(names)}", stock, ours, build, kernels=0)


def _fuse(call: ir.OpView, kernel: ConvKernel, value: ir.Value, operands: list[ir.Value]) -> None:
    with ir.InsertionPoint(value.owner), call.location:
        y = kernel.call(list(map(Tensor, operands)), call.result.type.shape, value.type.element_type)
        copy_frontend_attributes(call, y.value, operands)
        value.replace_all_uses_with(y.reshape(value.type.shape).value)


def _compare_after_clipping(op: stablehlo.CompareOp, constants: Constants, run: Run) -> None:
    """With y = clip(z, low, high): z > c is y > c if low <= c < high, and z < c is y < c if low < c <= high."""
    z, direction = op.lhs, stablehlo.ComparisonDirectionAttr(op.comparison_direction).value
    if direction not in ("GT", "LT") or isinstance(z.owner, ir.Block) or "TOTALORDER" in str(op.compare_type):
        return
    if computed_in(number_of(z)) not in ("f32", "f64") or is_opted_out(op) or is_kept(z, constants):
        return
    if (c := constants.uniform(op.rhs)) is None or _is_at_hand(z, constants):
        return
    for y, expression in endings_of(z, {"maximum", "minimum", *HALF_FLOATS}, constants):
        match expression.program:
            case ["0", low, "maximum"] | [low, "0", "maximum"]:
                high = "=inf"
            case ["0", low, "maximum", high, "minimum"] | [low, "0", "maximum", high, "minimum"]:
                pass
            case _:
                continue
        is_near = y.type == z.type and y.owner.operation.block == op.operation.block
        if low[0] == high[0] == "=" and is_near and y.owner.operation.is_before_in_block(op.operation):
            least, most = float(low[1:]), float(high[1:])
            if least <= c < most if direction == "GT" else least < c <= most:
                run.rewrote(op, "it reads the activation, which is stored anyway, in place of its argument")
                op.operands[0] = y
                return


def _is_at_hand(z: ir.Value, constants: Constants) -> bool:
    """Whether it follows from one kernel's result alone, which a norm's gradient reads anyway."""
    expression = read_expression(z, Extent(WORDS, lambda value, _: not is_buffer(value), is_buffer), constants)
    if expression is None:
        return False
    wholes = [leaf.value.owner for leaf in expression.leaves if leaf.size == Leaf.whole(z).size]
    return len(wholes) == 1 and is_kernel(wholes[0]) and not _is_closed(wholes[0], expression)
