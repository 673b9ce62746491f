"""A `stablehlo.while`, read as a counted loop."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from hlopass.dialect_utils.ir.calls import resolve_callee, walk_with_callees
from hlopass.dialect_utils.ir.ops import ancestors, has_effect, operands_and_captures
from hlopass.dialect_utils.loops.affine import Affine, evaluate
from hlopass.dialect_utils.loops.collective import COLLECTIVES

# The same operands may give these another result, or running them where the loop would not could hang.
_NEVER_INVARIANT = {
    *COLLECTIVES,
    *(f"stablehlo.{name}" for name in ("collective_broadcast", "collective_reduce", "async_start", "async_done")),
    *(f"stablehlo.{name}" for name in ("custom_call", "optimization_barrier", "while")),
}


@dataclass(frozen=True)
class Counter:
    """An induction variable: a carry that grows by `step` in every trip. `start` is None unless it is a constant."""

    carry: ir.Value
    start: int | None
    step: int


class Loop:
    """What is known about a `stablehlo.while`. It sees through calls, and changes nothing.

    A *carry* is an argument of the body's block. Answers are cached: make a new `Loop` after changing the op.
    """

    def __init__(self, op: stablehlo.WhileOp) -> None:
        self.op = op
        self.condition: ir.Block = op.cond.blocks[0]
        self.body: ir.Block = op.body.blocks[0]
        self.terminator: ir.OpView = _last(self.body)

    @property
    def carries(self) -> list[ir.Value]:
        return list(self.body.arguments)

    @property
    def ops(self) -> list[ir.OpView]:
        """The ops directly in the body, without its terminator."""
        return [op.opview for op in self.body.operations][:-1]

    def is_carry(self, value: ir.Value) -> bool:
        return isinstance(value.owner, ir.Block) and value.owner == self.body

    def initial(self, carry: ir.Value) -> ir.Value:
        """What `carry` holds in the first trip."""
        return self.op.operands[position(carry)]

    def following(self, carry: ir.Value) -> ir.Value:
        """What the body hands on as `carry` to the next trip."""
        return self.terminator.operands[position(carry)]

    def final(self, carry: ir.Value) -> ir.Value:
        """What `carry` holds after the loop."""
        return self.op.results[position(carry)]

    def is_tested(self, carry: ir.Value) -> bool:
        """Whether the loop's condition reads `carry`."""
        return any(True for _ in self.condition.arguments[position(carry)].uses)

    def is_unchanged(self, carry: ir.Value) -> bool:
        return unannotated(self.following(carry)) == carry

    def is_invariant(self, value: ir.Value) -> bool:
        """Whether `value`, read by the body, is the same in every trip and can be computed without communication."""
        return value in self._invariants or not self._holds(value)

    @cached_property
    def counters(self) -> list[Counter]:
        found = []
        for carry in self.carries:
            if not isinstance(carry.type, ir.RankedTensorType) or carry.type.rank or self.is_unchanged(carry):
                continue
            after = evaluate(self.following(carry), None, self._arguments({carry: Affine(0, 1)}))
            if after is not None and after.step == 1 and after.start:
                start = self._constant(self.initial(carry))
                found.append(Counter(carry, start.start if start else None, after.start))
        return found

    @cached_property
    def trips(self) -> int | None:
        """How often the body runs, if that is a constant."""
        test = _last(self.condition).operands[0]

        def goes_on(trips: range) -> bool:
            return evaluate(test, trips, self._counted) == Affine(1)

        # The longest run of trips, from the first, in which the test provably holds: double, then halve.
        count, stride = 0, 1
        while stride < 1 << 64 and goes_on(range(count + stride)):
            count, stride = count + stride, stride * 2
        while stride := stride // 2:
            count += stride * goes_on(range(count + stride))
        return count if evaluate(test, range(count, count + 1), self._counted) == Affine(0) else None

    def index(self, value: ir.Value) -> Affine | None:
        """An integer of the body as a function of the trip number, if it is affine and never overflows.

        Without a trip count only constants are known. `Affine.bounds(range(loop.trips))` is the value's range.
        """
        if not self.trips:
            return evaluate(value, None, self._arguments({}))
        return evaluate(value, range(self.trips), self._counted)

    @cached_property
    def _counted(self) -> Callable[[ir.Value], Affine | None]:
        return self._arguments({c.carry: Affine(c.start, c.step) for c in self.counters if c.start is not None})

    def _arguments(self, known: dict[ir.Value, Affine]) -> Callable[[ir.Value], Affine | None]:
        def argument(value: ir.Value) -> Affine | None:
            if value.owner != self.body and value.owner != self.condition:
                return self._constant(value)
            carry = self.body.arguments[position(value)]
            return self._constant(self.initial(carry)) if self.is_unchanged(carry) else known.get(carry)

        return argument

    @staticmethod
    def _constant(value: ir.Value) -> Affine | None:
        return evaluate(value, None, lambda _: None)

    def _holds(self, value: ir.Value) -> bool:
        if isinstance(value.owner, ir.Block):
            return self.op in (value.owner.owner, *ancestors(value.owner.owner))
        return self.op in ancestors(value.owner)

    @cached_property
    def _invariants(self) -> set[ir.Value]:
        ops = self.ops
        changing = {carry for carry in self.carries if not self.is_unchanged(carry)}
        found = set(self.carries) - changing
        for op in ops:
            fixed = changing.isdisjoint(operands_and_captures(op)) and is_repeatable(op)
            (found if fixed else changing).update(op.results)
        return found


def is_repeatable(op: ir.OpView) -> bool:
    """Whether `op` may run anywhere, any number of times, on one device, with the same results."""
    parts = walk_with_callees(op) if len(op.regions) or resolve_callee(op) is not None else [op]
    return not any(has_effect(part) or part.operation.name in _NEVER_INVARIANT for part in parts)


def is_annotation(op: ir.OpView) -> bool:
    """Whether the result of `op` is its operand: JAX emits such ops for shardings and for weak types."""
    if isinstance(op, stablehlo.ConvertOp):
        return bool(op.operand.type == op.result.type)
    # Along an unreduced axis a value is the sum of what the devices hold, so such a constraint is no mere hint.
    return isinstance(op, sdy.ShardingConstraintOp) and not sdy.TensorShardingAttr(op.sharding).unreduced_axes


def unannotated(value: ir.Value) -> ir.Value:
    while not isinstance(value.owner, ir.Block) and is_annotation(value.owner.opview):
        value = value.owner.operands[0]
    return value


def position(argument: ir.Value) -> int:
    return int(ir.BlockArgument(argument).arg_number)


def _last(block: ir.Block) -> ir.OpView:
    return block.operations[len(block.operations) - 1].opview
