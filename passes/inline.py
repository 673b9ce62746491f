"""The `inline` pass, which users put before a pass of their own so that it sees through an inner `jit`.

The inliner itself is in `dialect_utils/ir/inlining.py`.
"""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.inlining import inline_all
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run


@register_pass("inline", needs=["func.call"])
def inline(module: ir.Module, run: Run) -> None:
    """Replace each call, such as that of an inner `jit`, by the ops of the function that it calls.

    This pass takes the place of MLIR's pass of the same name, which inlines nothing in jaxlib. It is not in the default
    pipeline. Private functions that are no longer called are erased.

    Left alone: a recursive call; a call or a function with an attribute that would be lost, such as a sharding.
    """
    count = inline_all(module)
    if count:
        noun = "call" if count == 1 else "calls"
        run.rewrote(module.operation.opview, f"{count} {noun} inlined")
