"""Follow calls into the functions that they call, without changing the module.

Analyses use this to see everything that an op may run, for example to find out whether a loop has side effects.
`call_graph.py` answers the opposite question, who calls a function.
"""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.ops import ancestors, nested_ops

# The symbol table of each module that has been seen. Building one reads all the functions of the module.
SymbolTables = dict[ir.OpView, ir.SymbolTable]

# For each op that runs a function, the attribute that names the function.
_CALLEE_ATTRIBUTES = {"func.call": "callee", "stablehlo.composite": "decomposition"}


def resolve_callee(op: ir.OpView, tables: SymbolTables | None = None) -> ir.OpView | None:
    """Return the function that a call or a composite runs, or None if `op` is neither.

    `tables` is a cache that this function fills. Pass the same dictionary for many calls, to read the module only once.
    """
    attribute = _CALLEE_ATTRIBUTES.get(op.operation.name)
    if attribute is None:
        return None
    module = next(parent for parent in ancestors(op) if parent.operation.name == "builtin.module")
    if tables is None:
        tables = {}
    if module not in tables:
        tables[module] = ir.SymbolTable(module.operation)
    return tables[module][ir.FlatSymbolRefAttr(op.attributes[attribute]).value]


def walk_with_callees(root: ir.OpView, seen: set[ir.OpView] | None = None) -> Iterator[ir.OpView]:
    """Yield `root`, the ops inside it, and the ops of all the functions that those call, directly or not.

    The order is that of `nested_ops`, and a function's ops come just before the first call to it. The functions in
    `seen` are skipped, and each function that is entered is added to it, so several walks can share the set.
    """
    if seen is None:
        seen = set()
    tables: SymbolTables = {}
    # A chain of calls may be deeper than Python's stack. Each entry here lists, in reverse, the ops that are still to
    # be yielded from one function.
    stack = [nested_ops(root)[::-1]]
    while stack:
        remaining = stack[-1]
        if not remaining:
            stack.pop()
            continue
        function = resolve_callee(remaining[-1], tables)
        if function is not None and function not in seen:
            seen.add(function)
            stack.append(nested_ops(function)[::-1])
        else:
            yield remaining.pop()
