"""Giving each call site its own copy of a function, so that the pass can partition each copy in its own way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from hlopass.dialect_utils.ir.ops import ancestors, find_ops


def copy_functions_per_call(module: ir.Module, ops: Iterable[ir.OpView]) -> None:
    """Copy functions until exactly one chain of calls leads to each of `ops`, and one to each of its copies."""
    symbols = ir.SymbolTable(module.operation)
    calls: dict[str, list[func.CallOp]] = defaultdict(list)
    done = set()

    def record_calls(root: ir.OpView) -> None:
        """Add the calls under `root` to `calls`, by the name of their callee."""
        for call in find_ops(root, func.CallOp):
            calls[call.callee.value].append(call)

    def make_unique(op: ir.OpView) -> None:
        """Make the function around `op` have one caller. Its callers go first, since copying them adds calls to it."""
        function = next(parent for parent in ancestors(op) if isinstance(parent, func.FuncOp))
        if (name := function.sym_name.value) in done:
            return
        done.add(name)
        for call in list(calls[name]):
            make_unique(call)
        for call in calls[name][1:]:
            copy = function.operation.clone(ip=False)
            module.body.append(copy)  # The symbol table alone would leave the copy for Python to free.
            copy.attributes["sym_visibility"] = ir.StringAttr.get("private")
            call.callee = ir.FlatSymbolRefAttr.get(symbols.insert(copy).value)
            record_calls(copy)

    record_calls(module)
    for op in ops:
        make_unique(op)
