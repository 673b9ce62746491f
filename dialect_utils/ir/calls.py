"""Seeing through calls: what an op reaches, whether it has effects, and copying and inlining ops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.ops import ancestors, replace_op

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


def callee(op: ir.OpView) -> ir.OpView | None:
    """The function that a call or a composite runs."""
    attribute = {"func.call": "callee", "stablehlo.composite": "decomposition"}.get(op.operation.name)
    if attribute is None:
        return None
    module = next(holder for holder in ancestors(op) if holder.operation.name == "builtin.module")
    return ir.SymbolTable(module.operation)[ir.FlatSymbolRefAttr(op.attributes[attribute]).value]


def reached_ops(root: ir.OpView, seen: set[ir.OpView] | None = None) -> Iterator[ir.OpView]:
    """`nested_ops`, with the ops of each function not yet `seen` ahead of the first call to it."""
    seen = set() if seen is None else seen
    for op in nested_ops(root):
        function = callee(op)
        if function is not None and function not in seen:
            seen.add(function)
            yield from reached_ops(function, seen)
        yield op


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
    own = {result for inner in inside for result in inner.results}
    own.update(arg for inner in inside for region in inner.regions for block in region for arg in block.arguments)
    return list(dict.fromkeys(value for inner in inside for value in inner.operands if value not in own))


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
    _inline([op.opview for op in block.operations], ())


def _inline(ops: list[ir.OpView], active: tuple[ir.OpView, ...]) -> None:
    for call in ops:
        function = callee(call) if call.operation.name == "func.call" else None
        if function is None or function in active or not _is_plain(call, function):
            continue
        # Moving the ops out of a copy of the whole function spares a pass over their operands.
        copy = function.operation.clone(ip=False)
        body = copy.regions[0].blocks[0]
        for argument, operand in zip(body.arguments, call.operands, strict=True):
            argument.replace_all_uses_with(operand)
        *moved, terminator = (op.opview for op in body.operations)
        for op in moved:
            op.move_before(call)
        replace_op(call, *terminator.operands)
        copy.erase()
        _inline(moved, (*active, function))


def _is_plain(call: ir.OpView, function: ir.OpView) -> bool:
    if len(call.attributes) > 1 or len(function.regions[0].blocks) != 1:
        return False
    names = set(function.attributes) - {"sym_name", "sym_visibility", "function_type"}
    for listed in names & {"arg_attrs", "res_attrs"}:
        names.remove(listed)
        names.update(named.name for entry in function.attributes[listed] for named in ir.DictAttr(entry))
    return all(name.startswith("jax.") for name in names)
