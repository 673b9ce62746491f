"""Find the callers of each function of a module.

Analyses that must look out of a function use this, such as `Cursor` when it follows an argument to the values that are
passed for it. A `stablehlo.composite` counts as a call of its decomposition.
"""

from __future__ import annotations

import graphlib
from collections import defaultdict
from functools import cached_property

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.ops import ancestors, find_ops


class CallGraph:
    """The functions of a module and the calls between them.

    Making one is free: the module is read when an answer is first needed. Answers are cached, so make a new graph after
    adding or erasing a call or a function.
    """

    def __init__(self, module: ir.Module) -> None:
        self._module = module
        self._is_called_in_control_flow: dict[str, bool] = {}

    @cached_property
    def functions(self) -> dict[str, func.FuncOp]:
        """The module's functions, by name."""
        return {
            op.sym_name.value: op
            for op in self._module.operation.regions[0].blocks[0].operations
            if isinstance(op, func.FuncOp)
        }

    @cached_property
    def callers_first(self) -> list[func.FuncOp]:
        """The functions, each after all those that call it. If there is recursion, they are in the module's order.

        A fact that depends on a function's callers can be computed in this order with no deep recursion in Python.
        """
        predecessors = {function: self.calling_functions(function) for function in self.functions.values()}
        try:
            return list(graphlib.TopologicalSorter(predecessors).static_order())
        except graphlib.CycleError:
            return list(predecessors)

    def callers(self, function: func.FuncOp) -> list[ir.OpView]:
        """Return the call and composite ops that run `function`."""
        return self._calls_by_callee[function.sym_name.value]

    def calling_functions(self, function: func.FuncOp) -> list[func.FuncOp]:
        """Return the functions that call `function`, with one entry for each call."""
        return [op for call in self.callers(function) for op in ancestors(call) if isinstance(op, func.FuncOp)]

    def is_in_loop_or_branch(self, op: ir.OpView) -> bool:
        """Return whether `op` is inside a `while`, `case` or `if`, in its own function or through any chain of calls.

        Such an op is not in the entry computation, even after XLA has inlined the calls.
        """
        if not self._is_called_in_control_flow:
            # On first use, work out for each function whether it is called inside control flow. The table gets all its
            # keys first, so that the recursive calls below skip this branch. They read only the entries of the calling
            # functions, which come earlier in `callers_first`.
            self._is_called_in_control_flow = dict.fromkeys(self.functions, False)
            for function in self.callers_first:
                is_nested = any(map(self.is_in_loop_or_branch, self.callers(function)))
                self._is_called_in_control_flow[function.sym_name.value] = is_nested
        for parent in ancestors(op):
            if isinstance(parent, stablehlo.WhileOp | stablehlo.CaseOp | stablehlo.IfOp):
                return True
            if isinstance(parent, func.FuncOp):
                return self._is_called_in_control_flow.get(parent.sym_name.value, False)
        return False

    @cached_property
    def _calls_by_callee(self) -> dict[str, list[ir.OpView]]:
        """The call and composite ops, by the name of the function that they run."""
        calls = defaultdict(list)
        for op in find_ops(self._module, func.CallOp, stablehlo.CompositeOp):
            symbol = op.callee if isinstance(op, func.CallOp) else op.decomposition
            calls[symbol.value].append(op)
        return calls


def is_private_function(op: ir.OpView) -> bool:
    """Return whether `op` is a function that only the calls in its own module can run."""
    return isinstance(op, func.FuncOp) and op.sym_visibility is not None and op.sym_visibility.value == "private"
