"""Following a value through calls, loops and manual regions, as XLA sees it once it has inlined them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy, stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.ops import returned

# How many calls deep a value is followed. This also ends a recursion.
_MOST_CALLS = 16


class Cursor(NamedTuple):
    """A value, with the calls that were entered on the way to it, outermost first."""

    graph: CallGraph
    value: ir.Value
    calls: tuple[func.CallOp, ...] = ()

    @property
    def op(self) -> ir.OpView | None:
        """None for an argument."""
        owner = self.value.owner
        return None if isinstance(owner, ir.Block) else owner

    @property
    def operands(self) -> list[Cursor]:
        return [self.at(operand) for operand in self.value.owner.operands]

    def at(self, value: ir.Value) -> Cursor:
        """Another value of the same function."""
        return Cursor(self.graph, value, self.calls)

    def back(self) -> Cursor | None:
        """What a call returns, or what the call that was entered passes. It never leaves the first function."""
        owner = self.value.owner
        if isinstance(owner, ir.Block):
            if not self.calls or not isinstance(owner.owner, func.FuncOp):
                return None
            return Cursor(self.graph, self.calls[-1].operands[ir.BlockArgument(self.value).arg_number], self.calls[:-1])
        if (body := self._body(owner)) is None:
            return None
        return Cursor(self.graph, returned(body)[ir.OpResult(self.value).result_number], (*self.calls, owner))

    def origins(self, *, loops: bool = False, regions: bool = False) -> Iterator[Cursor]:
        """Where the value comes from, for each caller of its function.

        With `loops` it follows what a loop carries unchanged, and with `regions` a shard to its whole tensor.
        """
        pending, seen = [self], {self}
        while pending:
            cursor = pending.pop()
            if not (sources := cursor._sources(loops, regions)):
                yield cursor
            pending += [source for source in dict.fromkeys(reversed(sources)) if source not in seen]
            seen.update(sources)

    def uses(self) -> Iterator[Use]:
        """The ops that read the value, inside the functions that it is passed to and after those that return it."""
        pending, seen = [self], {self}
        while pending:
            cursor = pending.pop()
            for use in cursor.value.uses:
                if not (onward := cursor._onward(use.owner, use.operand_number)):
                    yield Use(use.owner, use.operand_number, cursor)
                pending += [target for target in onward if target not in seen]
                seen.update(onward)

    def _sources(self, loops: bool, regions: bool) -> list[Cursor]:
        if (source := self.back()) is not None:
            return [source]
        if not isinstance(block := self.value.owner, ir.Block):
            return []
        holder, number = block.owner, ir.BlockArgument(self.value).arg_number
        if loops and isinstance(holder, stablehlo.WhileOp):
            body = holder.body.blocks[0]
            return [self.at(holder.operands[number])] * (returned(body)[number] == body.arguments[number])
        if regions and isinstance(holder, sdy.ManualComputationOp):
            return [self.at(holder.operands[number])]
        return [Cursor(self.graph, call.operands[number]) for call in self._all_callers(holder)]

    def _onward(self, op: ir.OpView, number: int) -> list[Cursor]:
        if (body := self._body(op)) is not None:
            return [Cursor(self.graph, body.arguments[number], (*self.calls, op))]
        if not isinstance(op, func.ReturnOp):
            return []
        calls = self.calls[-1:] or self._all_callers(op.operation.parent.opview)
        return [Cursor(self.graph, call.results[number], self.calls[:-1]) for call in calls]

    def _body(self, op: ir.OpView) -> ir.Block | None:
        if not isinstance(op, func.CallOp) or len(self.calls) >= _MOST_CALLS:
            return None
        callee = self.graph.functions.get(op.callee.value)
        return None if callee is None or len(callee.body.blocks) != 1 else callee.entry_block

    def _all_callers(self, op: ir.OpView) -> list[ir.OpView]:
        """Empty unless `op` is a function that nothing else can enter."""
        is_private = isinstance(op, func.FuncOp) and op.sym_visibility and op.sym_visibility.value == "private"
        return self.graph.callers(op) if is_private else []


class Use(NamedTuple):
    op: ir.OpView
    number: int
    """Of the operand."""
    operand: Cursor

    @property
    def result(self) -> Cursor:
        """The op's first."""
        return self.operand.at(self.op.results[0])
