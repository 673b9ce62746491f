"""Follow a value through calls, loops and manual regions, to see it as XLA will once it has inlined the calls.

JAX puts many small computations, such as `jnp.where` and `jnp.pad`, into functions of their own. A `Cursor` lets an
analysis find the op that really defines a value, and the ops that really use it, without changing the module.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy, stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph, is_private_function
from hlopass.dialect_utils.ir.ops import terminator_operands

# A value is followed at most this many calls deep. The limit also ends the walk through a recursive function.
_MAX_CALL_DEPTH = 16


class Cursor(NamedTuple):
    """A value, together with the call stack through which it was found.

    A function may be called from several places. The call stack says which call is meant, so that a walk that has
    entered a function leaves it through the same call. With an empty stack, the value stands for all calls at once.
    """

    graph: CallGraph
    value: ir.Value
    calls: tuple[func.CallOp, ...] = ()
    """The calls that were entered on the way to the value, outermost first."""

    @property
    def op(self) -> ir.OpView | None:
        """The op that defines the value, or None if the value is a block argument."""
        owner = self.value.owner
        return None if isinstance(owner, ir.Block) else owner

    @property
    def operands(self) -> list[Cursor]:
        """Cursors at the operands of the op that defines the value."""
        return [self.at(operand) for operand in self.value.owner.operands]

    def at(self, value: ir.Value) -> Cursor:
        """Return a cursor at another value of the same function, with the same call stack."""
        return Cursor(self.graph, value, self.calls)

    def through_call(self) -> Cursor | None:
        """Take one step towards the value's definition, into or out of a call. Return None if there is no such step.

        From the result of a call, step to the value that the callee returns. From an argument of a function that was
        entered that way, step to the operand of its call. The arguments of the function in which the
        walk began have no such step, since it is not known which call is meant.
        """
        owner = self.value.owner
        if isinstance(owner, ir.Block):
            if not self.calls or not isinstance(owner.owner, func.FuncOp):
                return None
            passed = self.calls[-1].operands[ir.BlockArgument(self.value).arg_number]
            return Cursor(self.graph, passed, self.calls[:-1])
        body = self._callee_body(owner)
        if body is None:
            return None
        returned = terminator_operands(body)[ir.OpResult(self.value).result_number]
        return Cursor(self.graph, returned, (*self.calls, owner))

    def origins(self, *, loops: bool = False, regions: bool = False) -> Iterator[Cursor]:
        """Yield the definitions of the value, looking through calls.

        There is usually one. An argument of a private function that was not entered through a particular call has one
        for each caller. With `loops`, a value that a `while` carries unchanged is followed to its initial value. With
        `regions`, an argument of a manual region, which is a shard, is followed to the whole tensor outside.
        """
        pending = [self]
        seen = {self}
        while pending:
            cursor = pending.pop()
            sources = cursor._sources(loops=loops, regions=regions)
            if not sources:
                yield cursor
            # The sources are pushed in reverse, so that they are visited in order.
            pending += [source for source in dict.fromkeys(reversed(sources)) if source not in seen]
            seen.update(sources)

    def uses(self) -> Iterator[Use]:
        """Yield the uses of the value, looking through calls.

        In place of a call come the uses inside the callee, and in place of a `func.return` those of the call's result.
        """
        pending = [self]
        seen = {self}
        while pending:
            cursor = pending.pop()
            for use in cursor.value.uses:
                targets = cursor._targets(use.owner, use.operand_number)
                if not targets:
                    yield Use(use.owner, use.operand_number, cursor)
                pending += [target for target in targets if target not in seen]
                seen.update(targets)

    def _sources(self, *, loops: bool, regions: bool) -> list[Cursor]:
        """Return the values that are forwarded to this one, a single step of `origins`. A definition has none."""
        source = self.through_call()
        if source is not None:
            return [source]
        block = self.value.owner
        if not isinstance(block, ir.Block):
            return []
        parent = block.owner
        index = ir.BlockArgument(self.value).arg_number
        if loops and isinstance(parent, stablehlo.WhileOp):
            body = parent.body.blocks[0]
            is_unchanged = terminator_operands(body)[index] == body.arguments[index]
            return [self.at(parent.operands[index])] if is_unchanged else []
        if regions and isinstance(parent, sdy.ManualComputationOp):
            return [self.at(parent.operands[index])]
        return [Cursor(self.graph, call.operands[index]) for call in self._all_callers(parent)]

    def _targets(self, user: ir.OpView, index: int) -> list[Cursor]:
        """Return the values to which `user` forwards its operand `index`, if it is a call or a return, or else none."""
        body = self._callee_body(user)
        if body is not None:
            return [Cursor(self.graph, body.arguments[index], (*self.calls, user))]
        if not isinstance(user, func.ReturnOp):
            return []
        # Leave through the call that was entered last. If none was entered, the value returns to every caller.
        calls = [self.calls[-1]] if self.calls else self._all_callers(user.operation.parent.opview)
        return [Cursor(self.graph, call.results[index], self.calls[:-1]) for call in calls]

    def _callee_body(self, op: ir.OpView) -> ir.Block | None:
        """Return the only block of the function that `op` calls, or None if `op` is not a call that can be entered."""
        if not isinstance(op, func.CallOp) or len(self.calls) >= _MAX_CALL_DEPTH:
            return None
        callee = self.graph.functions.get(op.callee.value)
        return None if callee is None or len(callee.body.blocks) != 1 else callee.entry_block

    def _all_callers(self, op: ir.OpView) -> list[ir.OpView]:
        """Return the calls of `op` if it is a private function. For any other op not all are known, so return none."""
        return self.graph.callers(op) if is_private_function(op) else []


class Use(NamedTuple):
    """One use of a value, as `Cursor.uses` finds it."""

    op: ir.OpView
    """The op that uses the value."""
    operand_index: int
    """Which operand of that op the value is."""
    operand: Cursor
    """That operand, with the call stack that leads to the op."""

    @property
    def result(self) -> Cursor:
        """A cursor at the first result of the op."""
        return self.operand.at(self.op.results[0])
