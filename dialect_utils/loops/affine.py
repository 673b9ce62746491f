"""Evaluate integer ops as affine functions of a loop's trip number: `start + step * trip`.

`Loop` uses this to find trip counts and to understand indices. JAX does not index with the bare induction variable: it
wraps negative indices with a `select`, clamps them, and converts their type. Such ops are not affine in general, but
often are over the trips that the loop really runs. For `i` in 0..9, `select(i < 0, i + 10, i)` is just `i`. So the
evaluator takes the range of trips, and uses it both to resolve such ops and to prove that nothing overflows.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.calls import resolve_callee
from hlopass.dialect_utils.ir.ops import terminator_operands

# Index arithmetic is shallow. The limit keeps a long integer computation from exhausting Python's stack.
_MAX_DEPTH = 100
# If all elements of the operand of one of these ops are equal, all elements of its result have that value too.
_VALUE_PRESERVING_OPS = {"stablehlo.broadcast_in_dim", "stablehlo.reshape", "sdy.sharding_constraint"}
_INEQUALITIES = {"LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge}


@dataclass(frozen=True)
class Affine:
    """The integer `start + step * trip`, where `trip` counts a loop's iterations from 0.

    The integer rises with a positive step and falls with a negative one. With a step of 0 it is a constant.
    """

    start: int
    step: int = 0

    def at(self, trip: int) -> int:
        """Return the value in the given trip."""
        return self.start + self.step * trip

    def bounds(self, trips: range) -> tuple[int, int]:
        """Return the least and the greatest value over `trips`, which must not be empty.

        For example, `Affine(6, -1).bounds(range(7))` is `(0, 6)`.
        """
        first = self.at(trips[0])
        last = self.at(trips[-1])
        return min(first, last), max(first, last)

    def __add__(self, other: Affine) -> Affine:
        return Affine(self.start + other.start, self.step + other.step)

    def __sub__(self, other: Affine) -> Affine:
        return self + other * -1

    def __mul__(self, factor: int) -> Affine:
        return Affine(self.start * factor, self.step * factor)


# Gives the value of a block argument, or None if that is unknown.
ArgumentLookup = Callable[[ir.Value], Affine | None]


def evaluate_affine(value: ir.Value, trips: range | None, lookup: ArgumentLookup, depth: int = 0) -> Affine | None:
    """Return the integer that every element of `value` holds, or None if that is not affine or may overflow.

    A predicate evaluates to the constant 0 or 1, if it is the same in all of `trips`. Calls are followed.

    Args:
        value: an integer or boolean tensor. Any other value gives None.
        trips: the trips for which the answer must hold. With None it holds for any trip, modulo the type's range.
        lookup: gives the values of the block arguments that `value` depends on.
        depth: how deep the recursion already is, when evaluating the body of a called function.
    """
    cache: dict[ir.Value, Affine | None] = {}

    def visit(value: ir.Value, depth: int) -> Affine | None:
        """Evaluate `value` once, and check that its type can hold the answer."""
        if value not in cache:
            type_range = _integer_range(value.type)
            affine = None
            if type_range is not None and depth < _MAX_DEPTH:
                affine = _check_range(evaluate_definition(value, depth + 1), trips, type_range)
            cache[value] = affine
        return cache[value]

    def evaluate_definition(value: ir.Value, depth: int) -> Affine | None:
        """Evaluate the op or block argument that defines `value`, as if integers were unbounded."""
        if isinstance(value.owner, ir.Block):
            return lookup(value)
        op = value.owner.opview
        if (function := resolve_callee(op)) is not None:
            if len(function.regions[0].blocks) != 1:
                return None

            def lookup_in_caller(argument: ir.Value) -> Affine | None:
                return visit(op.operands[ir.BlockArgument(argument).arg_number], depth + 1)

            result = terminator_operands(function.regions[0].blocks[0])[ir.OpResult(value).result_number]
            return evaluate_affine(result, trips, lookup_in_caller, depth)
        # No op that is understood here has a region, or more operands than the three of `select` and `clamp`.
        if len(op.regions) or len(op.operands) > 3:
            return None
        operands = [visit(operand, depth) for operand in op.operands]
        # These two can have a known result although one of their operands is unknown.
        if isinstance(op, stablehlo.SelectOp):
            predicate, on_true, on_false = operands
            if predicate is not None and not predicate.step:
                return on_true if predicate.start else on_false
        if isinstance(op, stablehlo.AndOp) and Affine(0) in operands:
            return Affine(0)
        known = [operand for operand in operands if operand is not None]
        return _evaluate_op(op, known, trips) if len(known) == len(operands) else None

    return visit(value, depth)


def evaluate_constant(value: ir.Value) -> Affine | None:
    """Return the integer that every element of `value` holds, with a step of 0, if it follows from constants alone."""
    return evaluate_affine(value, None, lambda _: None)


def _integer_range(tensor_type: ir.Type) -> range | None:
    """Return the values that an element of an integer tensor can hold, or None for any other type."""
    if not isinstance(tensor_type, ir.RankedTensorType) or not isinstance(tensor_type.element_type, ir.IntegerType):
        return None
    width = tensor_type.element_type.width
    if width == 1 or tensor_type.element_type.is_unsigned:
        return range(2**width)
    return range(-(2 ** (width - 1)), 2 ** (width - 1))


def _check_range(affine: Affine | None, trips: range | None, type_range: range) -> Affine | None:
    """Return `affine`, or None if it leaves `type_range` in one of `trips`.

    A value that is the same in all of `trips` becomes a constant. If `trips` is None, only a constant can be checked.
    """
    if affine is None or (trips is None and affine.step):
        return affine
    # Without any trips, trip 0 stands in, since `bounds` needs one.
    low, high = affine.bounds(trips or range(1))
    if low not in type_range or high not in type_range:
        return None
    return Affine(low) if low == high else affine


def _evaluate_op(op: ir.OpView, operands: Sequence[Affine], trips: range | None) -> Affine | None:
    """Return the result of `op` on affine operands, or None if it is not affine."""
    name = op.operation.name
    if name in _VALUE_PRESERVING_OPS:
        return operands[0]
    # These ops give the same result modulo the type's range, whether or not their operands have wrapped round.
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
    return _evaluate_op_over_trips(op, operands, trips or range(1))


def _evaluate_op_over_trips(op: ir.OpView, operands: Sequence[Affine], trips: range) -> Affine | None:
    """Return the result of an op that is only piecewise affine, if all of `trips` fall on one piece."""
    match op.operation.name.removeprefix("stablehlo."), operands:
        case "convert", [a]:
            return a  # The caller checks that the new type can hold it.
        case "compare", [a, b]:
            return _compare_with_zero(stablehlo.ComparisonDirectionAttr(op.comparison_direction).value, a - b, trips)
        case "and", [a, b] if not (a.step or b.step):
            return Affine(a.start & b.start)
        case "or", [a, b] if not (a.step or b.step):
            return Affine(a.start | b.start)
        case "sign", [a]:
            low_sign, high_sign = ((bound > 0) - (bound < 0) for bound in a.bounds(trips))
            return Affine(low_sign) if low_sign == high_sign else None
        case "minimum", [a, b] if ordered := _sort_pair(a, b, trips):
            return ordered[0]
        case "maximum", [a, b] if ordered := _sort_pair(a, b, trips):
            return ordered[1]
        case "clamp", [lower, a, upper] if (a - lower).bounds(trips)[0] >= 0 and (upper - a).bounds(trips)[0] >= 0:
            return a
        case "divide", [a, b]:
            return _divide(a, b, trips)
        case "remainder", [a, b] if quotient := _divide(a, b, trips):
            return a - quotient * b.start
    return None


def _sort_pair(a: Affine, b: Affine, trips: range) -> tuple[Affine, Affine] | None:
    """Return the smaller and the larger of two integers, or None if their order changes within `trips`."""
    low, high = (a - b).bounds(trips)
    if high <= 0:
        return a, b
    if low >= 0:
        return b, a
    return None


def _divide(dividend: Affine, divisor: Affine, trips: range) -> Affine | None:
    """Return the quotient of a non-negative integer and a positive constant, if it is affine over `trips`.

    Over trips 0 to 9, `(4 * trip + 1) // 2` is `2 * trip` and `trip // 10` is 0, but `trip // 2` is not affine.
    """
    low, high = dividend.bounds(trips)
    # With other signs, StableHLO's division, which rounds towards zero, differs from Python's.
    if divisor.step or divisor.start <= 0 or low < 0:
        return None
    if low // divisor.start == high // divisor.start:
        return Affine(low // divisor.start)
    if dividend.step % divisor.start:
        return None
    return Affine(dividend.start // divisor.start, dividend.step // divisor.start)


def _compare_with_zero(direction: str, difference: Affine, trips: range) -> Affine | None:
    """Return 1 if the comparison of `difference` with 0 holds in all of `trips`, 0 if in none, and None otherwise."""
    low, high = difference.bounds(trips)
    if direction in _INEQUALITIES:
        holds = _INEQUALITIES[direction]
        return Affine(int(holds(low, 0))) if holds(low, 0) == holds(high, 0) else None
    # The direction is EQ or NE.
    if low == high:
        is_equal = low == 0
        return Affine(int(is_equal if direction == "EQ" else not is_equal))
    # A difference may step over zero, as -3, -1, 1, 3 does.
    hits_zero = low <= 0 <= high and difference.start % difference.step == 0
    return None if hits_zero else Affine(int(direction == "NE"))
