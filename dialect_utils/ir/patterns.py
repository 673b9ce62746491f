"""Run rewrite patterns to a fixed point with MLIR's greedy driver.

This is part of the public API for users' passes. It hides the bindings' rewriter, so a pattern is a plain function.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from jax.extend.mlir import ir

from hlopass._jax_private import rewrite
from hlopass.dialect_utils.ir.inlining import inline_all
from hlopass.dialect_utils.ir.ops import is_opted_out

Pattern = Callable[[ir.OpView], "ir.Value | None"]

# What a pattern returns to the bindings, which take a true value for failure.
_NO_MATCH = True
_REWRITTEN = False


def apply_patterns(module: ir.Module, patterns: Mapping[type[ir.OpView], Pattern]) -> None:
    """Apply to each op the pattern for its class, again and again until no pattern applies.

    A pattern is a function that takes an op with one result. It either builds a value of the same type to replace that
    result and returns it, or builds nothing and returns None. The insertion point and the location are already set.

    Calls are inlined first, so an inner `jit` hides nothing, and unused ops are erased. A pattern is not called for an
    op that was traced inside `hlopass.leave_alone()`.
    """
    # An exception cannot pass through the driver's C++ code. The first one is kept, and raised once the driver is done.
    errors: list[BaseException] = []

    def adapt(pattern: Pattern) -> Callable[[ir.OpView, Any], bool]:
        """Wrap a pattern in the interface that the bindings expect."""

        def match_and_rewrite(op: ir.OpView, rewriter: Any) -> bool:
            if errors or is_opted_out(op):
                return _NO_MATCH
            try:
                with ir.InsertionPoint(op), op.location:
                    value = pattern(op.operation.opview)
                if value is None:
                    return _NO_MATCH
                if value.type != op.result.type:
                    raise TypeError(f"a pattern gave a {value.type} in place of a {op.result.type}")
            except BaseException as error:
                errors.append(error)
                return _NO_MATCH
            rewriter.replace_op(op, [value])
            return _REWRITTEN

        return match_and_rewrite

    inline_all(module)
    pattern_set = rewrite.RewritePatternSet(module.context)
    for op_class, pattern in patterns.items():
        pattern_set.add(op_class.OPERATION_NAME, adapt(pattern))
    rewrite.apply_patterns_and_fold_greedily(module, pattern_set.freeze())
    if errors:
        raise errors[0]
