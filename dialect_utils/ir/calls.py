"""Seeing through calls: what an op reaches, whether it has effects, and copying and inlining ops."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.ops import ancestors, is_unused, name_of, replace_op

_PURE_DIALECTS = {"stablehlo", "chlo", "mhlo", "sdy", "func"}
_EFFECTS = {"after_all", "create_token", "infeed", "outfeed", "recv", "send", "rng", "xla.rng_get_and_update_state"}


def nested_ops(root: ir.OpView) -> list[ir.OpView]:
    """Every op in the regions of `root`, an op's regions before the op itself, and `root` last."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op.opview)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return found


def callee(op: ir.OpView, tables: dict[ir.OpView, ir.SymbolTable] | None = None) -> ir.OpView | None:
    """The function that a call or a composite runs. Keeping `tables` spares reading the module for each call."""
    attribute = {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(op.operation.name)
    if attribute is None:
        return None
    module = next(holder for holder in ancestors(op) if holder.operation.name == "builtin.module")
    tables = {} if tables is None else tables
    if module not in tables:
        tables[module] = ir.SymbolTable(module.operation)
    return tables[module][ir.FlatSymbolRefAttr(op.attributes[attribute]).value]


def reached_ops(root: ir.OpView, seen: set[ir.OpView] | None = None) -> Iterator[ir.OpView]:
    """`nested_ops`, with the ops of each function not yet `seen` ahead of the first call to it."""
    seen = set() if seen is None else seen
    stack, tables = [nested_ops(root)[::-1]], dict[ir.OpView, ir.SymbolTable]()
    while stack:
        if not stack[-1]:
            stack.pop()
        elif (function := callee(stack[-1][-1], tables)) is not None and function not in seen:
            seen.add(function)
            stack.append(nested_ops(function)[::-1])
        else:
            yield stack[-1].pop()


def has_effect(op: ir.OpView) -> bool:
    """Whether `op` itself, apart from its regions and its callee, may do more than compute its results."""
    dialect, _, name = op.operation.name.partition(".")
    if name == "custom_call":
        return "has_side_effect" in op.attributes and bool(ir.BoolAttr(op.attributes["has_side_effect"]))
    if name == "func":
        return not len(op.regions[0].blocks)
    return dialect not in _PURE_DIALECTS or name in _EFFECTS


def inputs(op: ir.OpView) -> list[ir.Value]:
    """The operands of `op`, and the values from outside it that its regions read."""
    if not len(op.regions):
        return list(op.operands)
    inside = nested_ops(op)
    defined = {result for inner in inside for result in inner.results}
    defined.update(arg for inner in inside for region in inner.regions for block in region for arg in block.arguments)
    return list(dict.fromkeys(value for inner in inside for value in inner.operands if value not in defined))


def remap(op: ir.OpView, mapping: dict[ir.Value, ir.Value]) -> None:
    """Makes `op` and its regions read what `mapping` says."""
    for inner in nested_ops(op) if len(op.regions) else [op]:
        for position, operand in enumerate(inner.operands):
            if operand in mapping:
                inner.operands[position] = mapping[operand]


def copy_ops(ops: Iterable[ir.OpView], mapping: dict[ir.Value, ir.Value]) -> None:
    """Copies `ops` to the insertion point. The copies read what `mapping` says, and their results are added to it."""
    for op in ops:
        copy = op.operation.clone().opview
        remap(copy, mapping)
        mapping.update(zip(op.results, copy.results, strict=True))


def inline_calls(block: ir.Block) -> None:
    """Replaces each call directly in `block` by its callee's ops, unless that would lose an attribute."""
    _inline([op.opview for op in block.operations], lambda body: [op.opview for op in body.operations])


def inline(calls: Iterable[ir.OpView], keeps_places: bool = False) -> None:
    """`inline_calls`, for just these, and for the calls in their functions."""
    _inline(list(calls), lambda body: nested_ops(body.owner)[:-1], keeps_places)


def inline_all(module: ir.Module, keeps_places: bool = False) -> int:
    """`inline_calls` at any depth, and then removes the functions that are not called. Returns how many calls went.

    With `keeps_places`, an op's name follows that of its call, and an op with no line of source gets the call's.
    """
    inlined = 0
    for function in CallGraph(module).functions.values():
        # All calls of a plain private function are inlined, and its own with them.
        is_private = function.sym_visibility is not None and function.sym_visibility.value == "private"
        if not is_private or not is_inlinable(None, function):
            inlined += _inline(nested_ops(function), lambda body: nested_ops(body.owner)[:-1], keeps_places)
    passmanager.PassManager.parse("builtin.module(symbol-dce)", module.context).run(module.operation)
    return inlined


def _inline(ops: list[ir.OpView], calls_in: Callable[[ir.Block], list[ir.OpView]], keeps_places: bool = False) -> int:
    pending = [(op, 0) for op in ops if isinstance(op, func.CallOp)]
    inlined, active, tables = 0, dict[ir.OpView, None](), dict[ir.OpView, ir.SymbolTable]()
    while pending:
        call, depth = pending.pop()
        while len(active) > depth:
            active.popitem()
        if (function := callee(call, tables)) is None or function in active or not is_inlinable(call, function):
            continue
        # Moving the ops out of a copy of the whole function spares a pass over their operands.
        copy = function.operation.clone(ip=False)
        body = copy.regions[0].blocks[0]
        active[function] = None
        for op in nested_ops(copy.opview)[:-1] if keeps_places else ():
            op.operation.location = _called(op.location, call.location)
        pending += [(op, depth + 1) for op in calls_in(body) if isinstance(op, func.CallOp)]
        for argument, operand in zip(body.arguments, call.operands, strict=True):
            argument.replace_all_uses_with(operand)
        *moved, terminator = (op.opview for op in body.operations)
        for op in moved:
            op.move_before(call)
        inlined += 1
        replace_op(call, *terminator.operands)
        copy.erase()
    return inlined


def _called(place: ir.Location, call: ir.Location) -> ir.Location:
    name = "/".join(filter(None, map(name_of, (call, place))))
    return ir.Location.name(name, ir.Location.callsite(place, [call])) if name else place


def erase_dead(module: ir.Module) -> None:
    """Erases the ops whose results nothing reads. One that may only state a sharding stays."""
    gone: set[int] = set()
    for op in reversed(nested_ops(module)):
        if id(op.operation) in gone:
            continue
        is_annotation = op.operation.name.startswith("sdy.") or op.operation.name == "stablehlo.custom_call"
        if len(op.results) and is_unused(op) and not is_annotation and not any(map(has_effect, reached_ops(op))):
            gone.update(id(inner.operation) for inner in nested_ops(op))
            op.erase()


def erase_unused(ops: Iterable[ir.OpView]) -> None:
    """Erases those of `ops` whose results nothing reads, and then the plain arithmetic that only they read."""
    pending = set(ops)
    while pending:
        op = pending.pop()
        is_plain = not op.operation.name.startswith("sdy.") and (
            op.operation.name in ("stablehlo.reduce", "stablehlo.scatter") or not len(op.regions)
        )
        if is_plain and is_unused(op) and not any(map(has_effect, reached_ops(op))):
            pending.update(operand.owner for operand in op.operands if not isinstance(operand.owner, ir.Block))
            op.erase()


def replace_values(replacements: Mapping[ir.Value, ir.Value], others: Iterable[ir.OpView] = ()) -> None:
    """All at once, so a new value may follow from another that is replaced. Their ops and `others` go, if unused."""
    for value, new in replacements.items():
        value.replace_all_uses_with(new)
    erase_unused([*others, *(value.owner for value in replacements)])


def put_in_order(block: ir.Block) -> None:
    """Moves each op that comes after a use of its result, with what it needs, to just before that use."""
    ops, placed = [op.opview for op in block.operations], set[ir.OpView]()
    own = set(ops)
    for op in ops:
        pending = [op] * (op not in placed)
        while pending:
            needed = (value.owner for value in inputs(pending[-1]))
            if (late := next((other for other in needed if other in own and other not in placed), None)) is not None:
                if late in pending:
                    raise ValueError(f"{late.operation.name} needs its own result")
                pending.append(late)
                continue
            placed.add(last := pending.pop())
            if pending:
                last.move_before(op)


def is_inlinable(call: ir.OpView | None, function: ir.OpView) -> bool:
    if (call is not None and len(call.attributes) > 1) or len(function.regions[0].blocks) != 1:
        return False
    names = set(function.attributes) - {"sym_name", "sym_visibility", "function_type"}
    for listed in names & {"arg_attrs", "res_attrs"}:
        names.remove(listed)
        names.update(named.name for entry in function.attributes[listed] for named in ir.DictAttr(entry))
    return all(name.startswith("jax.") for name in names)
