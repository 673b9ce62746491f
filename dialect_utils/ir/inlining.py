"""Replace `func.call` ops by the ops of their callees.

JAX lowers each inner `jit` to a call, which hides ops from a pass. MLIR's own inliner inlines nothing in jaxlib, so
the `inline` pass, `apply_patterns` and the built-in passes use this one. Three kinds of call always stay: a recursive
call, one whose callee is not a single block, and one for which inlining would lose an attribute, such as a sharding.

With `keep_locations`, an inlined op's name is prefixed by that of its call, and its location records the call site.
Remarks and profiles can then point to the user's line even for an op that has no source line of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func

from hlopass.dialect_utils.ir.call_graph import CallGraph, is_private_function
from hlopass.dialect_utils.ir.calls import SymbolTables, resolve_callee
from hlopass.dialect_utils.ir.ops import jax_op_name, nested_ops, replace_op

# Given the location of an inlined op and that of its call, it returns the op's new location.
Relocate = Callable[[ir.Location, ir.Location], ir.Location]


def inline_calls_in_block(block: ir.Block, relocate: Relocate | None = None) -> None:
    """Inline the calls that are directly in `block`, or that inlining puts there. Calls in nested regions stay."""
    _inline(_top_level_ops(block), _top_level_ops, relocate)


def inline_transitively(calls: Iterable[ir.OpView], *, keep_locations: bool = False) -> None:
    """Inline the given calls, and all the calls at any depth in the code that this brings in."""
    _inline(list(calls), _ops_at_any_depth, _location_at_call_site if keep_locations else None)


def inline_all(module: ir.Module, *, keep_locations: bool = False) -> int:
    """Inline every call of the module, erase the functions that are no longer called, and count the inlined calls."""
    count = 0
    for function in CallGraph(module).functions.values():
        # The calls in such a function are inlined where the function itself is inlined.
        if is_private_function(function) and _is_inlinable_function(function):
            continue
        count += _inline(nested_ops(function), _ops_at_any_depth, _location_at_call_site if keep_locations else None)
    passmanager.PassManager.parse("builtin.module(symbol-dce)", module.context).run(module.operation)
    return count


def _inline(ops: list[ir.OpView], ops_of_body: Callable[[ir.Block], list[ir.OpView]], relocate: Relocate | None) -> int:
    """Inline the calls among `ops`, then those among `ops_of_body` of each inlined body, and return how many."""
    count = 0
    tables: SymbolTables = {}
    # This is a depth-first search with its own stack, since a chain of calls may be deeper than Python's. Each pending
    # call has the number of inlined calls that it came through. `call_chain` is the ordered set of their callees.
    pending = [(op, 0) for op in ops if isinstance(op, func.CallOp)]
    call_chain: dict[ir.OpView, None] = {}
    while pending:
        call, depth = pending.pop()
        # Forget the callees of the calls that the search has finished with, which leaves only those around this call.
        while len(call_chain) > depth:
            call_chain.popitem()
        function = resolve_callee(call, tables)
        if function is None or function in call_chain:
            continue
        # Any attribute of the call but `callee` would be lost.
        if len(call.attributes) > 1 or not _is_inlinable_function(function):
            continue
        call_chain[function] = None

        # Moving the ops out of a copy of the whole function is faster than copying each and remapping its operands.
        copy = function.operation.clone(ip=False)
        body = copy.regions[0].blocks[0]
        if relocate is not None:
            for op in ops_of_body(body):
                op.operation.location = relocate(op.location, call.location)
        pending += [(op, depth + 1) for op in ops_of_body(body) if isinstance(op, func.CallOp)]
        _replace_call_by_body(call, body)
        copy.erase()
        count += 1
    return count


def _replace_call_by_body(call: ir.OpView, body: ir.Block) -> None:
    """Move the ops of `body`, a copy of the callee's, to the place of `call`, and erase `call`."""
    for argument, operand in zip(body.arguments, call.operands, strict=True):
        argument.replace_all_uses_with(operand)
    *ops, terminator = _top_level_ops(body)
    for op in ops:
        op.move_before(call)
    replace_op(call, *terminator.operands)


def _is_inlinable_function(function: ir.OpView) -> bool:
    """Return whether the function is a single block, and has no attribute that inlining must not lose.

    The attributes of its arguments and results count too. JAX's own, such as `jax.result_info`, may be lost.
    """
    if len(function.regions[0].blocks) != 1:
        return False
    names = set(function.attributes) - {"sym_name", "sym_visibility", "function_type"}
    for list_name in names & {"arg_attrs", "res_attrs"}:
        names.remove(list_name)
        for dictionary in function.attributes[list_name]:
            names.update(attribute.name for attribute in ir.DictAttr(dictionary))
    return all(name.startswith("jax.") for name in names)


def _location_at_call_site(location: ir.Location, call_location: ir.Location) -> ir.Location:
    """Return the location for an inlined op: it is named `<call's name>/<op's name>`, and records the call site."""
    names = [jax_op_name(call_location), jax_op_name(location)]
    joined_name = "/".join(name for name in names if name)
    if not joined_name:
        return location
    return ir.Location.name(joined_name, ir.Location.callsite(location, [call_location]))


def _top_level_ops(block: ir.Block) -> list[ir.OpView]:
    """Return the ops that are directly in the block."""
    return [op.opview for op in block.operations]


def _ops_at_any_depth(body: ir.Block) -> list[ir.OpView]:
    """Return all the ops in a function's only block, with those in nested regions."""
    *ops, _function = nested_ops(body.owner)
    return ops
