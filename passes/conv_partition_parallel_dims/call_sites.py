"""Giving each call site its own copy of a function, so that each can be partitioned its own way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from hlopass.dialect_utils.ir.ops import ancestors, find_ops


def unshare(module: ir.Module, ops: Iterable[ir.OpView]) -> None:
    """Copies functions until one chain of calls leads to each of `ops`, and one to each of its copies."""
    symbols = ir.SymbolTable(module.operation)
    calls: dict[str, list[func.CallOp]] = defaultdict(list)
    done = set()

    def record(root: ir.OpView) -> None:
        for call in find_ops(root, func.CallOp):
            calls[call.callee.value].append(call)

    def visit(op: ir.OpView) -> None:
        function = next(holder for holder in ancestors(op) if isinstance(holder, func.FuncOp))
        if (name := function.sym_name.value) in done:
            return
        done.add(name)
        for call in list(calls[name]):
            visit(call)
        for call in calls[name][1:]:
            copy = function.operation.clone(ip=False)
            module.body.append(copy)  # The symbol table alone would leave the copy for Python to free.
            copy.attributes["sym_visibility"] = ir.StringAttr.get("private")
            call.callee = ir.FlatSymbolRefAttr.get(symbols.insert(copy).value)
            record(copy)

    record(module)
    for op in ops:
        visit(op)
