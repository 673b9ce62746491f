"""Copying modules."""

from __future__ import annotations

from jax.extend.mlir import ir


def copy_module(module: ir.Module) -> ir.Module:
    copy = ir.Module.create(module.operation.location)
    fill_module(copy, module)
    return copy


def fill_module(target: ir.Module, source: ir.Module) -> None:
    """Gives `target` copies of the ops and attributes of `source`, in place of its own ops."""
    for op in list(target.body.operations):
        op.erase()
    for name in source.operation.attributes:
        target.operation.attributes[name] = source.operation.attributes[name]
    for op in source.body.operations:
        op.operation.clone(ip=ir.InsertionPoint(target.body))
