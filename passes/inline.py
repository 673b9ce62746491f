from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.calls import inline_all
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run


@register_pass("inline", needs=["func.call"])
def inline(module: ir.Module, run: Run) -> None:
    """Replace calls by the ops of their functions, such as those of an inner `jit`.

    It takes the place of MLIR's pass of this name, which inlines nothing in jaxlib. It is not in the default pipeline.

    Left alone: a recursive call; a call or a function with an attribute that would be lost, such as a sharding.
    """
    if count := inline_all(module):
        run.rewrote(module.operation.opview, f"{count} call{'s' * (count > 1)} inlined")
