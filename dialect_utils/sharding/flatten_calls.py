"""Giving the clone that Shardy propagates on the calls that XLA would leave it: almost none, under one `@main`."""

from __future__ import annotations

import graphlib
from collections.abc import Iterable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.ops import find_ops, replace_op
from hlopass.dialect_utils.sharding.annotations import sites_with_attribute
from hlopass.dialect_utils.sharding.mesh import SDY_SHARDING

# The number of the original op that an op of the clone is a copy of.
TAG = "hlopass.id"
# On an identity op: the number of an inlined call or function, and which of its results or arguments this is.
STANDS_FOR = "hlopass.stands_for"


def flatten_calls(module: ir.OpView) -> bool:
    """False if the module has recursion or a function that is not one block, on which Shardy would abort.

    XLA inlines before it propagates. Shardings cross a call later than an op, so another one can win a conflict.
    """
    for op in find_ops(module, stablehlo.CompositeOp):
        with ir.InsertionPoint(op):
            call = func.CallOp(list(op.results.types), op.decomposition.value, list(op.operands))
        for name in {TAG, SDY_SHARDING}.intersection(op.attributes):
            call.attributes[name] = op.attributes[name]
        replace_op(op, *call.results)
    functions = {op.sym_name.value: op for op in module.regions[0].blocks[0] if isinstance(op, func.FuncOp)}
    callees = {name: [call.callee.value for call in find_ops(op, func.CallOp)] for name, op in functions.items()}
    called = {name for names in callees.values() for name in names}
    if not functions or called - functions.keys() or any(len(op.body.blocks) != 1 for op in functions.values()):
        return False
    try:
        callers_first = reversed(list(graphlib.TopologicalSorter(callees).static_order()))
    except graphlib.CycleError:
        return False
    annotated = {place.op for place in sites_with_attribute(SDY_SHARDING, list(functions.values()))}
    # Inlining from the top copies each op once for each way to it, however deep the calls are.
    reached = functions.keys() - called
    for name in callers_first:
        if name in called:
            functions[name].attributes["sym_visibility"] = ir.StringAttr.get("private")
        pending = find_ops(functions[name], func.CallOp) if name in reached else []
        while pending:
            call = pending.pop()
            if (callee := functions[call.callee.value]) not in annotated and set(call.attributes) <= {"callee", TAG}:
                pending += _inline(call, callee)
            else:
                reached.add(call.callee.value)
    for name in functions.keys() - reached:
        functions.pop(name).erase()
    roots = [op for name, op in functions.items() if name not in called]
    if len(callees) > 1 and roots != [functions.get("main")]:
        _add_main(module, roots, functions.get("main"))
    return True


def _inline(call: func.CallOp, function: func.FuncOp) -> list[func.CallOp]:
    """Returns the calls that came with it."""
    copy = function.operation.clone(ip=False)
    calls = find_ops(copy, func.CallOp)
    body = copy.regions[0].blocks[0]
    with ir.InsertionPoint(call):
        for argument, value in zip(body.arguments, _stand_ins(function, call.operands), strict=True):
            argument.replace_all_uses_with(value)
        *moved, terminator = body.operations
        for op in moved:
            op.move_before(call)
        results = _stand_ins(call, terminator.operands)
    replace_op(call, *results)
    copy.erase()
    return calls


def _stand_ins(original: ir.OpView, values: Iterable[ir.Value]) -> list[ir.Value]:
    found = []
    for number, value in enumerate(values):
        if isinstance(value.type, ir.RankedTensorType):
            value = stablehlo.convert(value.type, value)
            value.owner.attributes[STANDS_FOR] = ir.DenseI64ArrayAttr.get([original.attributes[TAG].value, number])
        found.append(value)
    return found


def _add_main(module: ir.OpView, roots: list[func.FuncOp], old: func.FuncOp | None) -> None:
    if old is not None:
        ir.SymbolTable.replace_all_symbol_uses("main", "hlopass.main", module)
        ir.SymbolTable.set_symbol_name(old, "hlopass.main")
    inputs = [kind for root in roots for kind in root.type.inputs]
    results = [kind for root in roots for kind in root.type.results]
    main = func.FuncOp("main", (inputs, results), ip=ir.InsertionPoint(module.regions[0].blocks[0]))
    with ir.InsertionPoint(main.add_entry_block()):
        arguments, values = iter(main.arguments), []
        for root in roots:
            root.attributes["sym_visibility"] = ir.StringAttr.get("private")
            values += func.CallOp(root, [next(arguments) for _ in root.type.inputs]).results
        func.ReturnOp(values)
