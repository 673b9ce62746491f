"""Integers that are affine in the trip number of a loop, and the index arithmetic that keeps them so."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.calls import resolve_callee
from hlopass.dialect_utils.ir.ops import terminator_operands

# Index arithmetic is shallow. The limit keeps a long integer computation from exhausting Python's stack.
_DEPTH = 100
_SAME_VALUE = {"stablehlo.broadcast_in_dim", "stablehlo.reshape", "sdy.sharding_constraint"}
_ORDERS = {"LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge}


@dataclass(frozen=True)
class Affine:
    """The integer `start + step * trip`. It rises with a positive step, falls with a negative one, or is constant."""

    start: int
    step: int = 0

    def at(self, trip: int) -> int:
        return self.start + self.step * trip

    def bounds(self, trips: range) -> tuple[int, int]:
        """The least and the greatest value over `trips`, which is not empty."""
        first, last = self.at(trips[0]), self.at(trips[-1])
        return min(first, last), max(first, last)

    def __add__(self, other: Affine) -> Affine:
        return Affine(self.start + other.start, self.step + other.step)

    def __sub__(self, other: Affine) -> Affine:
        return self + other * -1

    def __mul__(self, factor: int) -> Affine:
        return Affine(self.start * factor, self.step * factor)


def evaluate(
    value: ir.Value, trips: range | None, argument: Callable[[ir.Value], Affine | None], depth: int = 0
) -> Affine | None:
    """What every element of `value` holds over `trips`, or None if that is not affine or may overflow.

    `argument` answers for block arguments. With `trips=None` the answer holds for any trip, modulo the type's range.
    A predicate is the constant 0 or 1.
    """
    known: dict[ir.Value, Affine | None] = {}

    def visit(value: ir.Value, depth: int) -> Affine | None:
        if value not in known:
            limits = _limits(value.type)
            found = define(value, depth + 1) if limits and depth < _DEPTH else None
            if found and limits and (trips is not None or not found.step):
                low, high = found.bounds(trips or range(1))
                found = None if low not in limits or high not in limits else Affine(low) if low == high else found
            known[value] = found
        return known[value]

    def define(value: ir.Value, depth: int) -> Affine | None:
        if isinstance(value.owner, ir.Block):
            return argument(value)
        op = value.owner.opview
        if (function := resolve_callee(op)) is not None:
            if len(function.regions[0].blocks) != 1:
                return None
            result = terminator_operands(function.regions[0].blocks[0])[ir.OpResult(value).result_number]
            return evaluate(
                result, trips, lambda arg: visit(op.operands[ir.BlockArgument(arg).arg_number], depth + 1), depth
            )
        if len(op.regions) or len(op.operands) > 3:
            return None
        operands = [visit(operand, depth) for operand in op.operands]
        if isinstance(op, stablehlo.SelectOp) and operands[0] and not operands[0].step:
            return operands[1 if operands[0].start else 2]
        if isinstance(op, stablehlo.AndOp) and Affine(0) in operands:
            return Affine(0)
        return None if None in operands else _apply(op, [operand for operand in operands if operand], trips)

    return visit(value, depth)


def _limits(kind: ir.Type) -> range | None:
    """The values that an element of an integer tensor can hold."""
    if not isinstance(kind, ir.RankedTensorType) or not isinstance(kind.element_type, ir.IntegerType):
        return None
    width = kind.element_type.width
    if width == 1 or kind.element_type.is_unsigned:
        return range(1 << width)
    return range(-(1 << width - 1), 1 << width - 1)


def _apply(op: ir.OpView, operands: Sequence[Affine], trips: range | None) -> Affine | None:
    name = op.operation.name
    if name in _SAME_VALUE:
        return operands[0]
    match name.removeprefix("stablehlo."), operands:
        case "constant", [] if isinstance(op.value, ir.DenseElementsAttr) and op.value.is_splat:
            return Affine(int(op.value.get_splat_value().value))
        case "convert", [a] if op.operand.type == op.result.type:
            return a
        case "add", [a, b]:
            return a + b
        case "subtract", [a, b]:
            return a - b
        case "negate", [a]:
            return a * -1
        case "multiply", [a, b] if not (a.step and b.step):
            return a * b.start if a.step else b * a.start
    # The other ops do not commute with wrapping round, so they need the operands' true ranges.
    if trips is None and any(operand.step for operand in operands):
        return None
    return _apply_in_range(op, operands, trips or range(1))


def _apply_in_range(op: ir.OpView, operands: Sequence[Affine], trips: range) -> Affine | None:
    match op.operation.name.removeprefix("stablehlo."), operands:
        case "convert", [a]:
            return a
        case "compare", [a, b]:
            return _compare(stablehlo.ComparisonDirectionAttr(op.comparison_direction).value, a - b, trips)
        case "and", [a, b] if not (a.step or b.step):
            return Affine(a.start & b.start)
        case "or", [a, b] if not (a.step or b.step):
            return Affine(a.start | b.start)
        case "sign", [a]:
            low, high = ((bound > 0) - (bound < 0) for bound in a.bounds(trips))
            return Affine(low) if low == high else None
        case "minimum" | "maximum" as name, [a, b]:
            low, high = (a - b).bounds(trips)
            ordered = (a, b) if high <= 0 else (b, a) if low >= 0 else None
            return ordered[name == "maximum"] if ordered else None
        case "clamp", [least, a, most] if (a - least).bounds(trips)[0] >= 0 and (most - a).bounds(trips)[0] >= 0:
            return a
        case "divide" | "remainder" as name, [a, b] if not b.step and b.start > 0 and a.bounds(trips)[0] >= 0:
            low, high = (bound // b.start for bound in a.bounds(trips))
            if low != high and a.step % b.start:
                return None
            quotient = Affine(low) if low == high else Affine(a.start // b.start, a.step // b.start)
            return quotient if name == "divide" else a - quotient * b.start
    return None


def _compare(direction: str, difference: Affine, trips: range) -> Affine | None:
    low, high = difference.bounds(trips)
    if direction in _ORDERS:
        answer = _ORDERS[direction](low, 0)
        return Affine(int(answer)) if answer == _ORDERS[direction](high, 0) else None
    if low == high:
        return Affine(int((low == 0) == (direction == "EQ")))
    hits_zero = low <= 0 <= high and difference.start % difference.step == 0
    return None if hits_zero else Affine(int(direction == "NE"))
