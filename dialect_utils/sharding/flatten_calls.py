"""Inlining the calls of the clone that Shardy propagates on, as XLA does before it propagates.

This matters because Shardy carries a sharding across a call later than across an op, so with the call in place another
sharding could win a conflict. `PropagatedClone` (`propagation.py`) runs this step, and uses the two attributes below
to find the original's values afterwards.
"""

from __future__ import annotations

import graphlib
from collections.abc import Iterable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.ops import find_ops, replace_op
from hlopass.dialect_utils.sharding.annotations import sites_with_attribute
from hlopass.dialect_utils.sharding.mesh import SDY_SHARDING

# On each op of the clone: the id of the original op that it is a copy of.
ORIGINAL_ID = "hlopass.id"
# On a *stand-in*, an identity op that marks where a function's argument or a call's result was before inlining. It
# holds the id of that function or call, and the index of the argument or result.
STANDS_FOR = "hlopass.stands_for"


def flatten_calls(module: ir.OpView) -> bool:
    """Inline the calls of `module` in place, and leave its remaining functions under a single entry point.

    A call stays if it has attributes of its own, or if its callee states shardings, since inlining would lose those.
    Return False for a module on which Shardy would abort: one with no function, recursion, an undefined callee, or a
    function that is not a single block. Otherwise return True.
    """
    _replace_composites_with_calls(module)
    functions = {op.sym_name.value: op for op in module.regions[0].blocks[0] if isinstance(op, func.FuncOp)}
    callees = {name: [call.callee.value for call in find_ops(op, func.CallOp)] for name, op in functions.items()}
    called = {name for names in callees.values() for name in names}
    if not functions or called - functions.keys() or any(len(op.body.blocks) != 1 for op in functions.values()):
        return False
    try:
        callers_first = reversed(list(graphlib.TopologicalSorter(callees).static_order()))
    except graphlib.CycleError:
        return False

    annotated = {site.op for site in sites_with_attribute(SDY_SHARDING, list(functions.values()))}
    # Inlining from the top copies each op once for each chain of calls to it, however deep the calls are. A function is
    # kept if it is an entry point, or if some call to it stays.
    kept = functions.keys() - called
    for name in callers_first:
        if name in called:
            functions[name].attributes["sym_visibility"] = ir.StringAttr.get("private")
        # All callers have been visited, so a function that is not kept by now is dead, and its calls do not matter.
        pending = find_ops(functions[name], func.CallOp) if name in kept else []
        while pending:
            call = pending.pop()
            callee = functions[call.callee.value]
            if callee not in annotated and set(call.attributes) <= {"callee", ORIGINAL_ID}:
                pending += _inline(call, callee)
            else:
                kept.add(call.callee.value)
    for name in functions.keys() - kept:
        functions.pop(name).erase()

    roots = [op for name, op in functions.items() if name not in called]
    # A lone function is its own entry point, whatever its name. Among several, the only entry point must be `@main`.
    had_several_functions = len(callees) > 1
    main = functions.get("main")
    if had_several_functions and roots != [main]:
        _add_main(module, roots, old_main=main)
    return True


def _replace_composites_with_calls(module: ir.OpView) -> None:
    """Replace each `stablehlo.composite` with a call to its decomposition, so that propagation enters it."""
    for op in find_ops(module, stablehlo.CompositeOp):
        with ir.InsertionPoint(op):
            call = func.CallOp(list(op.results.types), op.decomposition.value, list(op.operands))
        for name in {ORIGINAL_ID, SDY_SHARDING}.intersection(op.attributes):
            call.attributes[name] = op.attributes[name]
        replace_op(op, *call.results)


def _inline(call: func.CallOp, function: func.FuncOp) -> list[func.CallOp]:
    """Replace `call` with a copy of the body of `function`, and return the calls in that copy."""
    copy = function.operation.clone(ip=False)
    calls = find_ops(copy, func.CallOp)
    body = copy.regions[0].blocks[0]
    with ir.InsertionPoint(call):
        for argument, value in zip(body.arguments, _build_stand_ins(function, call.operands), strict=True):
            argument.replace_all_uses_with(value)
        *moved, terminator = body.operations
        for op in moved:
            op.move_before(call)
        results = _build_stand_ins(call, terminator.operands)
    replace_op(call, *results)
    copy.erase()
    return calls


def _build_stand_ins(original: ir.OpView, values: Iterable[ir.Value]) -> list[ir.Value]:
    """Wrap each of `values` in a stand-in for the matching argument of a function, or result of a call, `original`.

    A stand-in is a `convert` to the same type. A value that is no tensor, such as a token, is returned as it is.
    """
    found = []
    for index, value in enumerate(values):
        if isinstance(value.type, ir.RankedTensorType):
            value = stablehlo.convert(value.type, value)
            value.owner.attributes[STANDS_FOR] = ir.DenseI64ArrayAttr.get(
                [original.attributes[ORIGINAL_ID].value, index]
            )
        found.append(value)
    return found


def _add_main(module: ir.OpView, roots: list[func.FuncOp], old_main: func.FuncOp | None) -> None:
    """Add a `@main` that calls each of `roots`, the functions that nothing else calls, and make those private.

    If the module has a `@main` already, which is `old_main`, that is renamed.
    """
    if old_main is not None:
        ir.SymbolTable.replace_all_symbol_uses("main", "hlopass.main", module)
        ir.SymbolTable.set_symbol_name(old_main, "hlopass.main")
    inputs = [value_type for root in roots for value_type in root.type.inputs]
    results = [value_type for root in roots for value_type in root.type.results]
    main = func.FuncOp("main", (inputs, results), ip=ir.InsertionPoint(module.regions[0].blocks[0]))
    with ir.InsertionPoint(main.add_entry_block()):
        arguments = iter(main.arguments)
        values = []
        for root in roots:
            root.attributes["sym_visibility"] = ir.StringAttr.get("private")
            values += func.CallOp(root, [next(arguments) for _ in root.type.inputs]).results
        func.ReturnOp(values)
