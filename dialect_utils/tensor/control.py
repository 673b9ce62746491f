"""Building loops, branches and selections."""

from __future__ import annotations

from collections.abc import Callable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.tensor.tensor import Tensor


def repeat(trips: int, index_type: ir.Type, initial: Tensor, step: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """A `stablehlo.while` that computes `carry = step(index, carry)` for each index below `trips`."""
    operands = [Tensor.full((), 0, index_type).value, initial.value]
    types = [operand.type for operand in operands]
    loop = stablehlo.WhileOp(types, operands)
    with ir.InsertionPoint(condition := loop.cond.blocks.append(*types)):
        less = stablehlo.ComparisonDirectionAttr.get("LT")
        stablehlo.return_([stablehlo.compare(condition.arguments[0], Tensor.full((), trips, index_type).value, less)])
    with ir.InsertionPoint(body := loop.body.blocks.append(*types)):
        index, carry = map(Tensor, body.arguments)
        carry = step(index, carry)
        stablehlo.return_([(index + Tensor.full((), 1, index_type)).value, carry.value])
    return Tensor(loop.results[1])


def branch(
    predicate: ir.Value, result_type: ir.Type, if_true: Callable[[], Tensor], if_false: Callable[[], Tensor]
) -> Tensor:
    op = stablehlo.IfOp([result_type], predicate)
    for region, build in zip(op.regions, (if_true, if_false), strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            stablehlo.return_([build().value])
    return Tensor(op.results[0])


def compare(direction: str, first: Tensor, second: Tensor) -> ir.Value:
    return stablehlo.compare(first.value, second.value, stablehlo.ComparisonDirectionAttr.get(direction))


def select(condition: ir.Value, first: Tensor, second: Tensor) -> Tensor:
    return Tensor(stablehlo.select(condition, first.value, second.value))
