"""Analyse a `stablehlo.while`: its carries, induction variables, trip count and invariants.

`Loop` is part of the public API for pass writers. It rests on the evaluator of `affine.py`, which gives an integer as
an `Affine`, meaning `start + step * trip`. A *lookup* tells that evaluator what the block arguments hold.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from hlopass.dialect_utils.ir.calls import resolve_callee, walk_with_callees
from hlopass.dialect_utils.ir.ops import ancestors, has_effect, operands_and_captures
from hlopass.dialect_utils.loops.affine import Affine, ArgumentLookup, evaluate_affine, evaluate_constant
from hlopass.dialect_utils.loops.collective import COLLECTIVES

# The same operands may give these another result, or running them where the loop would not could hang.
_NEVER_INVARIANT = {
    *COLLECTIVES,
    *(f"stablehlo.{name}" for name in ("collective_broadcast", "collective_reduce", "async_start", "async_done")),
    *(f"stablehlo.{name}" for name in ("custom_call", "optimization_barrier", "while")),
}
# The search for a trip count stops here, since no counter has more than 64 bits.
_MAX_SEARCH_STRIDE = 1 << 64


@dataclass(frozen=True)
class InductionVariable:
    """A scalar integer carry to which every trip adds the same constant."""

    carry: ir.Value
    start: int | None
    """The value in the first trip, or None if that is not a constant."""
    step: int
    """What each trip adds. It is never 0, and it is negative for a variable that counts down."""


class Loop:
    """A read-only analysis of a `stablehlo.while`, such as `lax.scan`, `fori_loop` and `while_loop` lower to.

    A *trip* is one iteration, numbered from 0. A *carry* is a value that one trip hands to the next; it is identified
    by its argument of the body's block. The analysis follows the calls and the index arithmetic that JAX emits.

        loop = Loop(op)
        index = loop.index(value)  # `value` is an integer in the body, such as the start of a slice.
        if loop.trips and index is not None:
            lowest, highest = index.bounds(range(loop.trips))

    Answers are cached, so make a new `Loop` after changing the op.

    Attributes:
        op: the `stablehlo.while`.
        condition: the block of its condition.
        body: the block of its body.
        terminator: the `stablehlo.return` that ends the body.
    """

    def __init__(self, op: stablehlo.WhileOp) -> None:
        self.op = op
        self.condition: ir.Block = op.cond.blocks[0]
        self.body: ir.Block = op.body.blocks[0]
        self.terminator: ir.OpView = _terminator_of(self.body)

    @property
    def carries(self) -> list[ir.Value]:
        """The arguments of the body's block, in the order of the loop's operands and results."""
        return list(self.body.arguments)

    @property
    def ops(self) -> list[ir.OpView]:
        """The ops directly in the body, in order, without its terminator."""
        return [op.opview for op in self.body.operations][:-1]

    def is_carry(self, value: ir.Value) -> bool:
        """Return whether `value` is one of `carries`."""
        return isinstance(value.owner, ir.Block) and value.owner == self.body

    def initial(self, carry: ir.Value) -> ir.Value:
        """Return the loop's operand for `carry`, which is what the carry holds in the first trip."""
        return self.op.operands[argument_index(carry)]

    def following(self, carry: ir.Value) -> ir.Value:
        """Return the value that the body returns for `carry`, which is what the carry holds in the next trip."""
        return self.terminator.operands[argument_index(carry)]

    def final(self, carry: ir.Value) -> ir.Value:
        """Return the loop's result for `carry`, which is what the carry holds after the last trip."""
        return self.op.results[argument_index(carry)]

    def is_read_by_condition(self, carry: ir.Value) -> bool:
        """Return whether the loop's condition reads `carry`."""
        return any(True for _ in self.condition.arguments[argument_index(carry)].uses)

    def is_unchanged(self, carry: ir.Value) -> bool:
        """Return whether the body returns `carry` as it came in, apart from sharding constraints and no-op converts."""
        return skip_annotations(self.following(carry)) == carry

    def is_invariant(self, value: ir.Value) -> bool:
        """Return whether `value` is the same in every trip, and could be computed before the loop on one device.

        That holds for a value from outside the loop, for a carry that never changes, and for what ops directly in the
        body compute from those. Inside the loop, it never holds for the result of a collective, a custom call, an
        optimization barrier, an inner loop or an op with side effects, or for a value inside a nested region.
        """
        return value in self._invariants or not self._is_defined_inside(value)

    @cached_property
    def counters(self) -> list[InductionVariable]:
        """The induction variables: the scalar integer carries to which every trip adds the same constant.

        Each has its `carry`, its `step`, and its `start`, which is None unless the initial value is a constant.
        """
        counters = []
        for carry in self.carries:
            if not isinstance(carry.type, ir.RankedTensorType) or carry.type.rank or self.is_unchanged(carry):
                continue
            # Let the carry itself be the variable. Then `carry + 3` evaluates to a start of 3 and a step of 1.
            lookup = self._make_lookup({carry: Affine(start=0, step=1)})
            following = evaluate_affine(self.following(carry), trips=None, lookup=lookup)
            if following is not None and following.step == 1 and following.start:
                initial = evaluate_constant(self.initial(carry))
                counters.append(InductionVariable(carry, initial.start if initial else None, step=following.start))
        return counters

    @cached_property
    def trips(self) -> int | None:
        """The trip count, which may be 0. It is None if it is not a constant, or if a counter would overflow."""
        test = _terminator_of(self.condition).operands[0]

        def runs_at_least(count: int) -> bool:
            # A predicate evaluates to the constant 1 if it is true in all of these trips, and to 0 if it is in none.
            return evaluate_affine(test, range(count), self._counter_lookup) == Affine(1)

        # Search for the longest run of trips, from the first, in which the test provably holds. The stride doubles
        # until it overshoots, and then halves.
        count = 0
        stride = 1
        while stride < _MAX_SEARCH_STRIDE and runs_at_least(count + stride):
            count += stride
            stride *= 2
        while stride > 1:
            stride //= 2
            if runs_at_least(count + stride):
                count += stride
        # The run may also have ended because the test is unknown there, so it must provably fail.
        stops = evaluate_affine(test, range(count, count + 1), self._counter_lookup) == Affine(0)
        return count if stops else None

    def index(self, value: ir.Value) -> Affine | None:
        """Return an integer of the body as `start + step * trip`, or None if it is not affine or may overflow.

        The answer has the fields `start` and `step`. The sign of `step` is the integer's direction, and
        `bounds(range(loop.trips))` gives its least and greatest value. In a reversed `scan` of 7 trips, the index of
        the slice that is read has a `start` of 6 and a `step` of -1.

        If the trip count is unknown or 0, only constants have an answer.
        """
        if not self.trips:
            return evaluate_affine(value, trips=None, lookup=self._make_lookup({}))
        return evaluate_affine(value, range(self.trips), self._counter_lookup)

    @cached_property
    def _counter_lookup(self) -> ArgumentLookup:
        """The lookup that knows every induction variable with a constant start."""
        known = {each.carry: Affine(each.start, each.step) for each in self.counters if each.start is not None}
        return self._make_lookup(known)

    def _make_lookup(self, known: dict[ir.Value, Affine]) -> ArgumentLookup:
        """Return a lookup for `evaluate_affine` that knows the carries in `known`, and unchanged constant ones.

        An argument of the condition counts as the carry at the same position.
        """

        def lookup(argument: ir.Value) -> Affine | None:
            if argument.owner != self.body and argument.owner != self.condition:
                return evaluate_constant(argument)
            carry = self.body.arguments[argument_index(argument)]
            return evaluate_constant(self.initial(carry)) if self.is_unchanged(carry) else known.get(carry)

        return lookup

    def _is_defined_inside(self, value: ir.Value) -> bool:
        """Return whether `value` is defined in one of the loop's regions, at any depth."""
        if isinstance(value.owner, ir.Block):
            parent = value.owner.owner
            return self.op in (parent, *ancestors(parent))
        return self.op in ancestors(value.owner)

    @cached_property
    def _invariants(self) -> set[ir.Value]:
        """The invariant values among the carries and the results of the ops directly in the body."""
        changing = {carry for carry in self.carries if not self.is_unchanged(carry)}
        invariants = set(self.carries) - changing
        for op in self.ops:
            if changing.isdisjoint(operands_and_captures(op)) and is_repeatable(op):
                invariants.update(op.results)
            else:
                changing.update(op.results)
        return invariants


def is_repeatable(op: ir.OpView) -> bool:
    """Return whether `op` may run anywhere, any number of times, on one device, with the same results."""
    ops_run = walk_with_callees(op) if len(op.regions) or resolve_callee(op) is not None else [op]
    return not any(has_effect(inner) or inner.operation.name in _NEVER_INVARIANT for inner in ops_run)


def is_annotation(op: ir.OpView) -> bool:
    """Return whether the result of `op` equals its operand. JAX emits such ops for shardings and for weak types."""
    if isinstance(op, stablehlo.ConvertOp):
        return bool(op.operand.type == op.result.type)
    # Along an unreduced axis a value is the sum of what the devices hold, so such a constraint is no mere hint.
    return isinstance(op, sdy.ShardingConstraintOp) and not sdy.TensorShardingAttr(op.sharding).unreduced_axes


def skip_annotations(value: ir.Value) -> ir.Value:
    """Return the value behind any chain of annotations (see `is_annotation`) that ends in `value`."""
    while not isinstance(value.owner, ir.Block) and is_annotation(value.owner.opview):
        value = value.owner.operands[0]
    return value


def argument_index(argument: ir.Value) -> int:
    """Return the position of a block argument in its block."""
    return int(ir.BlockArgument(argument).arg_number)


def _terminator_of(block: ir.Block) -> ir.OpView:
    """Return the last op of `block`."""
    return block.operations[len(block.operations) - 1].opview
