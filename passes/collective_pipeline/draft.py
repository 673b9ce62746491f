"""A working copy of a loop, so that a loop with nothing to move is never touched."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.copying import copy_ops
from hlopass.dialect_utils.ir.dead_code import erase_with_producers
from hlopass.dialect_utils.ir.inlining import inline_calls_in_block
from hlopass.dialect_utils.ir.ops import operands_and_captures, replace_op
from hlopass.dialect_utils.loops.loop import Loop, position


class Draft(Loop):
    """A copy of a loop with its calls inlined. It takes the original's place at `commit`, or vanishes at `close`.

    The loop has no effects, so any op whose results are unused may be erased.
    """

    def __init__(self, original: stablehlo.WhileOp) -> None:
        self._original: stablehlo.WhileOp | None = original
        super().__init__(original.operation.clone(ip=ir.InsertionPoint(original)).opview)
        for block in (self.condition, self.body):
            inline_calls_in_block(block)
            self.erase_unused(op.opview for op in block.operations)

    @property
    def is_committed(self) -> bool:
        return self._original is None

    def commit(self) -> None:
        if self._original is not None:
            replace_op(self._original, *self.op.results)
            self._original = None

    def close(self) -> None:
        if not self.is_committed:
            self.op.erase()
            return
        kept = []
        for carry in self.carries:
            if self.following(carry) == carry and len(users(carry)) == 1 and not self.is_tested(carry):
                self.final(carry).replace_all_uses_with(self.initial(carry))
            else:
                kept.append(carry)
        self._rebuild(kept, [])

    def refresh(self) -> None:
        """Forgets the analysis, so that it takes in the changes so far."""
        for name in ("counters", "trips", "_counted", "_invariants"):
            vars(self).pop(name, None)

    def add_carries(self, initial: Sequence[ir.Value]) -> list[ir.Value]:
        """New carries, which stay unchanged until `set_following`."""
        old = self.carries
        if initial:
            self._rebuild(old, initial)
        return self.carries[len(old) :]

    def set_initial(self, carry: ir.Value, value: ir.Value) -> None:
        self.op.operands[position(carry)] = value

    def set_following(self, carry: ir.Value, value: ir.Value) -> None:
        self.terminator.operands[position(carry)] = value

    def retire(self, carry: ir.Value) -> None:
        """Stops updating `carry`, and erases the ops that served only that."""
        last = self.following(carry)
        self.set_following(carry, carry)
        self.erase_unused(owners([last]))

    def erase_unused(self, ops: Iterable[ir.OpView]) -> None:
        """Erase those of `ops` that are unused, and then the ops of the loop that only they used."""

        def is_directly_in_loop(op: ir.OpView) -> bool:
            return bool(op.operation.parent == self.op.operation)

        def forget_results(op: ir.OpView) -> None:
            # A later value may get the address of an erased one, and would then pass for invariant.
            vars(self).get("_invariants", set()).difference_update(op.results)

        erase_with_producers(ops, can_erase=is_directly_in_loop, before_erase=forget_results)

    def computation(self, values: Iterable[ir.Value]) -> list[ir.OpView]:
        """The ops of the body that `values` depend on within one trip, each after those that it reads."""
        found: dict[ir.OpView, None] = {}
        pending = [(op, False) for op in owners(values)]
        while pending:
            op, is_ready = pending.pop()
            if is_ready:
                found[op] = None
            elif op not in found and op.operation.parent == self.op.operation:
                pending += [(op, True), *((source, False) for source in owners(operands_and_captures(op)))]
        return list(found)

    def as_in_first_trip(self, value: ir.Value) -> ir.Value:
        """Computes, at an insertion point outside the loop, what `value` holds in the first trip."""
        ops = self.computation([value])
        read = [value, *(source for op in ops for source in operands_and_captures(op))]
        mapping = {source: self.initial(source) for source in read if self.is_carry(source)}
        copy_ops(ops, mapping)
        return mapping.get(value, value)

    def _rebuild(self, kept: Sequence[ir.Value], added: Sequence[ir.Value]) -> None:
        """An op cannot gain or lose results, so the blocks move to a new one."""
        old, numbers = self.op, [position(carry) for carry in kept]
        operands, results, following = list(old.operands), list(old.results), list(self.terminator.operands)
        initial = [*(operands[number] for number in numbers), *added]
        self.op = stablehlo.WhileOp([v.type for v in initial], initial, loc=old.location, ip=ir.InsertionPoint(old))
        for name in old.attributes:
            self.op.attributes[name] = old.attributes[name]
        for block, region in ((self.condition, self.op.cond), (self.body, self.op.body)):
            block.append_to(region)
            for value in added:
                block.add_argument(value.type, old.location)
        self.condition, self.body = self.op.cond.blocks[0], self.op.body.blocks[0]
        returned = [*(following[number] for number in numbers), *self.carries[len(operands) :]]
        *_, terminator = self.body.operations
        self.terminator = stablehlo.ReturnOp(returned, loc=terminator.location, ip=ir.InsertionPoint(terminator))
        terminator.erase()
        for number in sorted(set(range(len(operands))).difference(numbers), reverse=True):
            self.condition.erase_argument(number)
            self.body.erase_argument(number)
        for number, result in zip(numbers, self.op.results, strict=False):
            results[number].replace_all_uses_with(result)
        old.erase()


def owners(values: Iterable[ir.Value]) -> list[ir.OpView]:
    return [value.owner.opview for value in values if not isinstance(value.owner, ir.Block)]


def users(value: ir.Value) -> list[ir.OpView]:
    """One entry for each use."""
    return [use.owner.opview for use in value.uses]


def only_path(loop: Draft, value: ir.Value) -> tuple[list[ir.OpView], ir.Value | None]:
    """The ops that `value` flows through while it has one use, and the carry in which that ends, if it does."""
    path: list[ir.OpView] = []
    while len(found := users(value)) == 1 and found[0].operation.parent == loop.op.operation:
        if found[0] == loop.terminator:
            return path, loop.body.arguments[next(iter(value.uses)).operand_number]
        if len(found[0].results) != 1:
            break
        path.append(found[0])
        value = found[0].results[0]
    return path, None
