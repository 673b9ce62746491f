"""Finding, inspecting and replacing ops."""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.mlir import ir

# `hlopass.leave_alone()` marks ops through JAX's XLA metadata, which lowers to this attribute.
FRONTEND_ATTRIBUTES = "mhlo.frontend_attributes"
LEAVE_ALONE = "hlopass_leave_alone"


def find_ops(root: ir.Module | ir.OpView, *kinds: type[ir.OpView]) -> list[ir.OpView]:
    """The ops of the given classes in `root`, in program order, an op's regions before the op itself.

    The result is a list, so the caller may rewrite the ops while it goes through them.
    """
    names = {kind.OPERATION_NAME for kind in kinds}
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name in names:
            found.append(op.opview)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return found


def replace_op(op: ir.OpView, *values: ir.Value) -> None:
    """Erases `op` and hands its users one value for each of its results."""
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def ancestors(op: ir.OpView) -> Iterator[ir.OpView]:
    """The ops that hold `op`, innermost first."""
    parent = op.operation.parent
    while parent is not None:
        yield parent.opview
        parent = parent.parent


def is_unused(op: ir.OpView) -> bool:
    return not any(True for result in op.results for _ in result.uses)


def is_opted_out(op: ir.OpView) -> bool:
    """Whether `op` was traced inside `hlopass.leave_alone()`."""
    attributes = op.attributes
    return FRONTEND_ATTRIBUTES in attributes and LEAVE_ALONE in ir.DictAttr(attributes[FRONTEND_ATTRIBUTES])
