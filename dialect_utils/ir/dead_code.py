"""Erase ops whose results are no longer used.

`erase_with_producers` is the one implementation. Its callers differ in where they start, and in which ops they allow
it to erase. The built-in passes erase only what they have replaced, so that the rest of the module stays as JAX wrote
it. After a user's pass, the runner cleans the whole module.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.calls import walk_with_callees
from hlopass.dialect_utils.ir.ops import has_effect, is_unused, nested_ops, operands_and_captures


def erase_with_producers(
    ops: Iterable[ir.OpView],
    can_erase: Callable[[ir.OpView], bool],
    before_erase: Callable[[ir.OpView], None] | None = None,
) -> None:
    """Erase those of `ops` whose results are unused, then the producers that this leaves unused, and so on.

    An op stays if `can_erase` refuses it, which is the only check for side effects. An op with no results, such as a
    terminator, always stays. `before_erase` is called with each op that is about to go, so that a cache can forget it.
    """
    # The worklist is an ordered set that is taken from its end, so ops in program order are seen users first.
    pending = dict.fromkeys(ops)
    while pending:
        op, _ = pending.popitem()
        if not len(op.results) or not is_unused(op) or not can_erase(op):
            continue
        for value in operands_and_captures(op):
            if not isinstance(value.owner, ir.Block):
                pending[value.owner] = None
        # The ops in its regions go with it, and an erased op must not be touched again.
        if len(op.regions):
            for inner in nested_ops(op):
                pending.pop(inner, None)
        if before_erase is not None:
            before_erase(op)
        op.erase()


def erase_dead_ops(module: ir.Module) -> None:
    """Erase all the module's unused ops that have no side effects.

    Shardy's ops and custom calls stay, since one whose result is unused may still state the sharding of its operand.
    """

    def can_erase(op: ir.OpView) -> bool:
        name = op.operation.name
        may_state_sharding = name.startswith("sdy.") or name == "stablehlo.custom_call"
        return not may_state_sharding and _is_pure(op)

    erase_with_producers(nested_ops(module), can_erase)


def erase_unused_arithmetic(ops: Iterable[ir.OpView]) -> None:
    """Erase those of `ops` that are unused, and the ops that only they used, to clean up after a rewrite.

    These stay: ops with side effects, Shardy's ops, and ops with regions (such as loops) other than a reduce or a
    scatter, whose region only combines two elements.
    """

    def can_erase(op: ir.OpView) -> bool:
        name = op.operation.name
        is_arithmetic = not len(op.regions) or name in ("stablehlo.reduce", "stablehlo.scatter")
        return is_arithmetic and not name.startswith("sdy.") and _is_pure(op)

    erase_with_producers(ops, can_erase)


def replace_values(replacements: Mapping[ir.Value, ir.Value], others: Iterable[ir.OpView] = ()) -> None:
    """Replace all uses of each key of `replacements` by its value, and erase the arithmetic that becomes unused.

    Erasing starts at the ops that defined the old values, and at `others`. It comes after all the replacements, so a
    new value may be computed from an old one that is also replaced.
    """
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    erase_unused_arithmetic([*others, *(old.owner for old in replacements)])


def _is_pure(op: ir.OpView) -> bool:
    """Return whether nothing that `op` runs has a side effect, in its regions and callees too."""
    return not any(map(has_effect, walk_with_callees(op)))
