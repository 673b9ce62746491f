"""Who calls each function of a module."""

from __future__ import annotations

import graphlib
from collections import defaultdict
from functools import cached_property

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.ops import ancestors, find_ops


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

    @cached_property
    def _callers(self) -> dict[str, list[ir.OpView]]:
        callers = defaultdict(list)
        for op in find_ops(self._module, func.CallOp, stablehlo.CompositeOp):
            callers[(op.callee if isinstance(op, func.CallOp) else op.decomposition).value].append(op)
        return callers
