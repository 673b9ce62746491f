from __future__ import annotations

import functools
from dataclasses import replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.calls import erase_unused
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.expression import Expression
from hlopass.dialect_utils.ir.ops import copy_frontend_attributes, find_ops, is_opted_out
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu.codegen.expression import WORDS
from hlopass.passes.cpu.endings import endings_of, is_kept
from hlopass.passes.cpu.gate import Gate, Offer, Way
from hlopass.passes.cpu.kernels.conv.emit import Convolve
from hlopass.passes.cpu.kernels.conv.epilogue import Epilogue, Spread, takes_epilogue
from hlopass.passes.cpu.runtime.abi import MOST_BUFFERS
from hlopass.passes.cpu.runtime.description import calls_of
from hlopass.passes.manager.registry import register_pass
from hlopass.passes.manager.run import Run
from hlopass.passes.targets.cpu import prices

# Beside longer sums, XLA's pass takes under 2% of the time, and a VGG's step lost as much by the fusion.
_MOST_TERMS = 1024


@register_pass("conv-fuse-elementwise", needs=["stablehlo.custom_call"])
def fuse_elementwise(module: ir.Module, run: Run) -> None:
    """Have a generated convolution kernel apply a bias and an activation as it stores.

        relu(kernel(x, k) + b)            ->  kernel(x, k, b)
        select(z > 0, kernel(dy, k), 0)   ->  kernel(dy, k, relu(z)), if a kernel made relu(z)

    It takes in arithmetic, minima, maxima, comparisons and selections: with constants, with one value for each
    feature, and with arguments and other kernels' results, such as a residual. The gradient of a `relu` or `relu6` is
    masked by its result in place of its argument, which then need not be stored.

    Left alone: every op without generated kernels; a convolution whose own result has another use, as under a batch
    norm in training; ops whose result XLA would fuse into others; a small result, or one whose sums have more than
    1,024 terms.
    """
    gate, replaced = Gate(module, run), list[ir.OpView]()
    convolutions = [(op, kernel) for op, kernel in calls_of(module, Convolve) if _may_gain(op, kernel, gate)]
    if not convolutions:
        return
    for op in find_ops(module, stablehlo.CompareOp):
        _compare_after_clipping(op, gate.constants, run)
    # One at a time, as a kernel may add what an earlier one has stored.
    for op, kernel in convolutions:
        for value, expression in endings_of(op.result, gate.constants):
            if expression.program != ["0"] and _is_closed(op, expression):
                spreads = tuple(Spread(leaf.repeats, leaf.size) for leaf in expression.leaves[1:])
                fused = replace(kernel, epilogue=Epilogue(tuple(expression.program), spreads))
                if reason := _why_not(fused):
                    run.left_alone(op, reason)
                else:
                    gate.decide([[_offer(op, fused, value, expression)]])
                    replaced += [op, value.owner]
                break
    # Not sooner, as the gate knows each function's callers.
    erase_unused(replaced)


def _pass_seconds(kernel: Convolve) -> float:
    return 5 * prices.ELEMENT_SECONDS * kernel.elements[-1]


def _may_gain(op: ir.OpView, kernel: Convolve, gate: Gate) -> bool:
    terms = kernel.nest.problem.count(kernel.nest.summed)
    return terms <= _MOST_TERMS and not kernel.epilogue.program and not gate.is_negligible(op, _pass_seconds(kernel))


def _is_closed(call: ir.OpView, expression: Expression) -> bool:
    """Whether nothing else reads the convolution, or what is made of it on the way."""
    inside = {call.result}
    for op in expression.ops[:-1]:
        inside.update(op.results if inside.intersection(op.operands) else ())
    return all(use.owner in expression.ops for value in inside for use in value.uses)


def _why_not(kernel: Convolve) -> str | None:
    if not takes_epilogue(kernel.nest):
        return "its kernel stores partial sums or single elements, and so applies no other op"
    if len(kernel.elements) > MOST_BUFFERS:
        return "the ops after it have too many operands for its kernel to apply them"
    if not all(spread.suits(kernel.nest) for spread in kernel.epilogue.spreads):
        return "an operand of the ops after it cuts across the axes of its kernel"
    return None


def _offer(call: ir.OpView, kernel: Convolve, value: ir.Value, expression: Expression) -> Offer:
    others = [leaf.value for leaf in expression.leaves[1:]]
    names = dict.fromkeys(word for word in expression.program if word in WORDS and word.islower())
    build = functools.partial(_fuse, call, kernel, value, [*list(call.operands)[:2], *others])
    stock, ours = Way(_pass_seconds(kernel)), Way(0, others)
    return Offer(call, f"the kernel also applies {', '.join(names)}", stock, ours, build, kernels=0)


def _fuse(call: ir.OpView, kernel: Convolve, value: ir.Value, operands: list[ir.Value]) -> None:
    with ir.InsertionPoint(value.owner), call.location:
        y = kernel.call(list(map(Tensor, operands)), call.result.type.shape)
        copy_frontend_attributes(call, y.value, operands)
        value.replace_all_uses_with(y.reshape(value.type.shape).value)


def _compare_after_clipping(op: stablehlo.CompareOp, constants: Constants, run: Run) -> None:
    """With y = clip(z, low, high): z > c is y > c if low <= c < high, and z < c is y < c if low < c <= high."""
    z, direction = op.lhs, stablehlo.ComparisonDirectionAttr(op.comparison_direction).value
    if direction not in ("GT", "LT") or isinstance(z.owner, ir.Block) or "TOTALORDER" in str(op.compare_type):
        return
    if str(z.type.element_type) not in ("f32", "f64") or is_opted_out(op) or is_kept(z, constants):
        return
    if (c := constants.uniform(op.rhs)) is None:
        return
    for y, expression in endings_of(z, constants):
        match expression.program:
            case ["0", low, "maximum"] | [low, "0", "maximum"]:
                high = "=inf"
            case ["0", low, "maximum", high, "minimum"] | [low, "0", "maximum", high, "minimum"]:
                pass
            case _:
                continue
        is_at_hand = y.type == z.type and y.owner.operation.block == op.operation.block
        if low[0] == high[0] == "=" and is_at_hand and y.owner.operation.is_before_in_block(op.operation):
            least, most = float(low[1:]), float(high[1:])
            if least <= c < most if direction == "GT" else least < c <= most:
                run.rewrote(op, "it reads the activation, which is stored anyway, in place of its argument")
                op.operands[0] = y
                return
