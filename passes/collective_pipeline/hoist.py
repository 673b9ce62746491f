"""Hoist: a collective of invariant operands runs once, before the loop.

loop { use(collective(w)) }  ->  g = collective(w); loop { use(g) }
"""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.passes.collective_pipeline.loop_rewrite import LoopRewrite


def hoist_collectives(job: LoopRewrite) -> None:
    loop = job.loop
    for site in job.collectives():
        if not loop.is_invariant(site.op.operands[0]):
            continue
        with job.considering(site):
            job.spend(site.result_bytes, "keeping its result through the loop")
            job.decided([site], "is hoisted before the loop: its operand is the same in every trip")
            with ir.InsertionPoint(loop.op):
                site.result.replace_all_uses_with(loop.as_in_first_trip(site.result))
            loop.erase_unused([site.op])
