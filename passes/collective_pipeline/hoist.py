"""Hoist: a collective of an invariant operand runs once, before the loop.

    loop { use(collective(w)) }  ->  g = collective(w); loop { use(g) }

The result then stays in memory through the whole loop, so it counts against the loop's budget.
"""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.passes.collective_pipeline.loop_rewrite import LoopRewrite


def hoist_collectives(rewrite: LoopRewrite) -> None:
    """Move each collective whose operand is invariant to before the loop, with the ops that compute the operand."""
    loop = rewrite.loop
    for site in rewrite.collectives():
        if not loop.is_invariant(site.op.operands[0]):
            continue
        with rewrite.considering(site):
            rewrite.reserve_memory(site.result_bytes, "keeping its result through the loop")
            rewrite.accept([site], "is hoisted before the loop: its operand is the same in every trip")
            with ir.InsertionPoint(loop.op):
                site.result.replace_all_uses_with(loop.build_first_trip_value(site.result))
            loop.erase_unused([site.op])
