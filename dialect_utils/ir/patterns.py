"""Rewrite patterns, run to a fixed point by MLIR's greedy driver."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from jax.extend.mlir import ir

from hlopass._jax_private import rewrite
from hlopass.dialect_utils.ir.calls import inline_all
from hlopass.dialect_utils.ir.ops import is_opted_out

Pattern = Callable[[ir.OpView], "ir.Value | None"]


def apply_patterns(module: ir.Module, patterns: Mapping[type[ir.OpView], Pattern]) -> None:
    """Offers each op to the pattern for its class until none applies. Calls are inlined first, and dead ops go.

    A pattern builds the value that replaces its op's one result, and returns it. It returns None, and builds nothing,
    to decline. It is not offered an op that was traced inside `hlopass.leave_alone()`.
    """
    errors: list[BaseException] = []

    def offer(pattern: Pattern) -> Callable[[ir.OpView, Any], bool]:
        def declines(op: ir.OpView, rewriter: Any) -> bool:
            if errors or is_opted_out(op):
                return True
            try:
                with ir.InsertionPoint(op), op.location:
                    if (value := pattern(op.operation.opview)) is None:
                        return True
                if value.type != op.result.type:
                    raise TypeError(f"a pattern gave a {value.type} in place of a {op.result.type}")
            # An exception cannot pass through the driver.
            except BaseException as error:
                errors.append(error)
                return True
            rewriter.replace_op(op, [value])
            return False

        return declines

    inline_all(module)
    found = rewrite.RewritePatternSet(module.context)
    for kind, pattern in patterns.items():
        found.add(kind.OPERATION_NAME, offer(pattern))
    rewrite.apply_patterns_and_fold_greedily(module, found.freeze())
    if errors:
        raise errors[0]
