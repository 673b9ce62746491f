"""Who calls each function of a module."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy, stablehlo

from hlopass.dialect_utils.ir.ops import ancestors, find_ops

# The calls that lead to a place, outermost first.
Calls = tuple[func.CallOp, ...]
# How many calls a value is followed through. This also ends a recursion.
_MOST_CALLS = 16


class CallGraph:
    """The calls as they are at the first question."""

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._nested: dict[str, bool] = {}

    @cached_property
    def functions(self) -> dict[str, func.FuncOp]:
        return {
            op.sym_name.value: op
            for op in self._module.operation.regions[0].blocks[0].operations
            if isinstance(op, func.FuncOp)
        }

    @cached_property
    def callers_first(self) -> list[func.FuncOp]:
        """In this order, an answer that depends on a function's callers needs no deep recursion."""
        holders = {function: self.holders(function) for function in self.functions.values()}
        try:
            return list(graphlib.TopologicalSorter(holders).static_order())
        except graphlib.CycleError:
            return list(holders)

    def holders(self, function: func.FuncOp) -> list[func.FuncOp]:
        """The functions that call it."""
        return [op for call in self.callers(function) for op in ancestors(call) if isinstance(op, func.FuncOp)]

    def callers(self, function: func.FuncOp) -> list[ir.OpView]:
        return self._callers[function.sym_name.value]

    def is_in_loop_or_branch(self, op: ir.OpView) -> bool:
        """Whether `op` stays in a computation of its own once XLA has inlined the calls."""
        if not self._nested:
            self._nested = dict.fromkeys(self.functions, False)
            for function in self.callers_first:
                self._nested[function.sym_name.value] = any(map(self.is_in_loop_or_branch, self.callers(function)))
        for parent in ancestors(op):
            if isinstance(parent, stablehlo.WhileOp | stablehlo.CaseOp | stablehlo.IfOp):
                return True
            if isinstance(parent, func.FuncOp):
                return self._nested.get(parent.sym_name.value, False)
        return False

    def definitions(
        self, value: ir.Value, calls: Calls = (), depth: int = 0
    ) -> Iterator[tuple[ir.OpView | None, Calls]]:
        """The ops that make `value` once calls and manual regions are inlined, one for each caller. None if unknown."""
        owner, followed = value.owner, list[tuple[ir.Value, Calls]]()
        if isinstance(owner, ir.Block):
            holder, number = owner.owner, ir.BlockArgument(value).arg_number
            if isinstance(holder, sdy.ManualComputationOp):
                followed = [(holder.operands[number], calls)]
            else:
                followed = [(call.operands[number], calls[:-1]) for call in self._entries(holder, calls)]
        elif body := self._body(owner):
            followed = [
                (body.operations[len(body.operations) - 1].operands[ir.OpResult(value).result_number], (*calls, owner))
            ]
        if not followed or depth > _MOST_CALLS:
            yield None if isinstance(owner, ir.Block) else owner, calls
            return
        for source, own in followed:
            yield from self.definitions(source, own, depth + 1)

    def uses(self, value: ir.Value, calls: Calls = (), depth: int = 0) -> Iterator[tuple[ir.OpView, int, Calls]]:
        """The ops that read `value` once calls are inlined, each with the operand's number."""
        for use in value.uses:
            op, number = use.owner, use.operand_number
            entries = self._entries(op.operation.parent.opview, calls) if isinstance(op, func.ReturnOp) else []
            if depth <= _MOST_CALLS and (body := self._body(op)):
                yield from self.uses(body.arguments[number], (*calls, op), depth + 1)
            elif depth <= _MOST_CALLS and entries:
                for call in entries:
                    yield from self.uses(call.results[number], calls[:-1], depth + 1)
            else:
                yield op, number, calls

    def _body(self, op: ir.OpView) -> ir.Block | None:
        callee = self.functions.get(op.callee.value) if isinstance(op, func.CallOp) else None
        return None if callee is None or callee.is_external else callee.entry_block

    def _entries(self, op: ir.OpView, calls: Calls) -> list[ir.OpView]:
        """The calls by which the function `op` is entered. Empty if others could enter it."""
        if not isinstance(op, func.FuncOp):
            return []
        is_private = op.sym_visibility is not None and op.sym_visibility.value == "private"
        return list(calls[-1:]) or (self.callers(op) if is_private else [])

    @cached_property
    def _callers(self) -> dict[str, list[ir.OpView]]:
        callers = defaultdict(list)
        for op in find_ops(self._module, func.CallOp, stablehlo.CompositeOp):
            callers[(op.callee if isinstance(op, func.CallOp) else op.decomposition).value].append(op)
        return callers
