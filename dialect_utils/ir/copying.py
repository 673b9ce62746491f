"""Copy ops and whole modules.

A pass copies ops to recompute a value somewhere else, such as before a loop. A module is copied so that a rewrite can
be tried, and then kept or thrown away.
"""

from __future__ import annotations

from collections.abc import Iterable

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.ops import nested_ops


def remap_operands(op: ir.OpView, mapping: dict[ir.Value, ir.Value]) -> None:
    """Replace each operand that is a key of `mapping` by its value, in `op` and in the ops of its regions."""
    users = nested_ops(op) if len(op.regions) else [op]
    for user in users:
        for position, operand in enumerate(user.operands):
            if operand in mapping:
                user.operands[position] = mapping[operand]


def copy_ops(ops: Iterable[ir.OpView], mapping: dict[ir.Value, ir.Value]) -> None:
    """Copy `ops`, in the given order, to the current insertion point.

    `mapping` works like MLIR's `IRMapping`. The operands of each copy are looked up in it, and the copy's results are
    added to it. So later copies use earlier ones, and the caller finds the copy of a value as `mapping[value]`.
    """
    for op in ops:
        copy = op.operation.clone().opview
        remap_operands(copy, mapping)
        mapping.update(zip(op.results, copy.results, strict=True))


def copy_module(module: ir.Module) -> ir.Module:
    """Return a deep copy of the module, in the same context."""
    copy = ir.Module.create(module.operation.location)
    overwrite_module(copy, module)
    return copy


def overwrite_module(target: ir.Module, source: ir.Module) -> None:
    """Replace the ops of `target` by copies of those of `source`, and copy the attributes of `source` onto it."""
    for op in list(target.body.operations):
        op.erase()
    for name in source.operation.attributes:
        target.operation.attributes[name] = source.operation.attributes[name]
    for op in source.body.operations:
        op.operation.clone(ip=ir.InsertionPoint(target.body))
