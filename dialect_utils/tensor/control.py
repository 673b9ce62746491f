"""Build loops, branches, comparisons and selections on `Tensor`s, at the current insertion point.

The functions that are passed for a loop's body or a branch are called once, while the op is built, to emit its ops.
"""

from __future__ import annotations

from collections.abc import Callable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.tensor.tensor import Tensor


def build_counted_loop(
    trips: int, index_type: ir.Type, initial: Tensor, step: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Build a `stablehlo.while` that computes `carry = step(index, carry)` for each index in `range(trips)`.

    The carry starts as `initial`, and its last value is returned. The index is a scalar of `index_type`.
    """
    operands = [Tensor.full((), 0, index_type).value, initial.value]
    types = [operand.type for operand in operands]
    loop = stablehlo.WhileOp(types, operands)
    condition = loop.cond.blocks.append(*types)
    with ir.InsertionPoint(condition):
        stablehlo.return_([compare("LT", Tensor(condition.arguments[0]), Tensor.full((), trips, index_type))])
    body = loop.body.blocks.append(*types)
    with ir.InsertionPoint(body):
        index, carry = map(Tensor, body.arguments)
        carry = step(index, carry)
        stablehlo.return_([(index + Tensor.full((), 1, index_type)).value, carry.value])
    _, final_carry = loop.results
    return Tensor(final_carry)


def build_if_else(
    predicate: ir.Value, result_type: ir.Type, if_true: Callable[[], Tensor], if_false: Callable[[], Tensor]
) -> Tensor:
    """Build a `stablehlo.if` on a scalar `predicate`. Each branch must return a tensor of the type `result_type`."""
    op = stablehlo.IfOp([result_type], predicate)
    for region, build in zip(op.regions, (if_true, if_false), strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            stablehlo.return_([build().value])
    return Tensor(op.results[0])


def compare(direction: str, first: Tensor, second: Tensor) -> ir.Value:
    """Build an elementwise comparison. `direction` is "EQ", "NE", "LT", "LE", "GT" or "GE"."""
    return stablehlo.compare(first.value, second.value, stablehlo.ComparisonDirectionAttr.get(direction))


def select(condition: ir.Value, first: Tensor, second: Tensor) -> Tensor:
    """Build a tensor that has the elements of `first` where `condition` is true, and those of `second` elsewhere."""
    return Tensor(stablehlo.select(condition, first.value, second.value))
