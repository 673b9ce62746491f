"""Backward: a collective on a slice of a loop input is issued one trip early, where this trip's compute can overlap it.

loop i in 0..n { use(collective(w[i])) }
->  g = collective(w[0]); loop i in 0..n-1 { use(g); g = collective(w[i+1]) }; use(g)
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import Tensor
from hlopass.dialect_utils.ir.copying import copy_ops
from hlopass.dialect_utils.ir.ops import operands_and_captures
from hlopass.dialect_utils.loops.loop import Counter, is_repeatable, position
from hlopass.passes.collective_pipeline.draft import Draft, owners
from hlopass.passes.collective_pipeline.job import LoopRewrite, Refusal
from hlopass.passes.collective_pipeline.sites import CommunicationSite


def is_known_ahead(loop: Draft, site: CommunicationSite) -> bool:
    """Whether the operand of the site follows from invariants and induction variables alone."""
    operand = site.op.operands[0]
    ops = loop.computation([operand])
    counters = {counter.carry for counter in loop.counters}
    read = [operand, *(value for op in ops for value in operands_and_captures(op))]
    carries = (value for value in read if loop.is_carry(value))
    return all(carry in counters or loop.is_unchanged(carry) for carry in carries) and all(map(is_repeatable, ops))


def issue_early(job: LoopRewrite) -> list[ir.OpView]:
    loop = job.loop
    clock = next((c for c in loop.counters if c.start is not None and loop.index(c.carry) is not None), None)
    chosen: list[CommunicationSite] = []
    for site in job.collectives():
        with job.considering(site):
            if not is_known_ahead(loop, site):
                raise Refusal("its operand is not known a trip ahead")
            if not loop.trips or clock is None:
                raise Refusal("issuing it early needs a known trip count")
            job.spend(site.result_bytes, "holding its result a trip ahead")
            chosen.append(site)
    if chosen and clock is not None:
        job.decided(chosen, "is issued one trip early, where it can overlap compute")
        _apply(loop, chosen, clock)
    return [site.op for site in chosen]


def _apply(loop: Draft, sites: list[CommunicationSite], clock: Counter) -> None:
    assert loop.trips is not None and clock.start is not None
    last_tick = clock.start + clock.step * (loop.trips - 1)
    counters = loop.counters
    with ir.InsertionPoint(loop.op):
        slots = loop.add_carries([loop.as_in_first_trip(site.result) for site in sites])
    for site, slot in zip(sites, slots, strict=True):
        site.result.replace_all_uses_with(slot)

    # The last trip is peeled: it has nothing to fetch.
    carries = loop.carries[: -len(slots)]
    last = {carry: loop.final(carry) for carry in loop.carries}
    uses = [[(use.owner, use.operand_number) for use in loop.final(carry).uses] for carry in carries]
    results = [loop.following(carry) for carry in carries]
    with ir.InsertionPoint.after(loop.op):
        copy_ops(loop.computation(results), last)
    for result, result_uses in zip(results, uses, strict=True):
        for user, number in result_uses:
            user.operands[number] = last.get(result, result)
    _stop_at(loop, clock, last_tick)

    operands = [site.op.operands[0] for site in sites]
    top = next(op for op in (*loop.ops, loop.terminator) if all(op != site.op for site in sites))
    ahead: dict[ir.Value, ir.Value] = {}
    with ir.InsertionPoint(top), sites[0].op.location:
        for counter in counters:
            copies: dict[ir.Value, ir.Value] = {}
            copy_ops(loop.computation([loop.following(counter.carry)]), copies)
            ahead[counter.carry] = copies[loop.following(counter.carry)]
        unused = owners(ahead.values())
        copy_ops(loop.computation(operands), ahead)
    for site, slot, operand in zip(sites, slots, operands, strict=True):
        site.op.move_before(top)
        site.op.operands[0] = ahead.get(operand, operand)
        loop.set_following(slot, site.result)
    loop.erase_unused([*owners(operands), *unused])


def _stop_at(loop: Draft, clock: Counter, tick: int) -> None:
    *_, terminator = loop.condition.operations
    old = terminator.operands[0]
    now = Tensor(loop.condition.arguments[position(clock.carry)])
    with ir.InsertionPoint(terminator), terminator.location:
        direction = stablehlo.ComparisonDirectionAttr.get("LT" if clock.step > 0 else "GT")
        terminator.operands[0] = stablehlo.compare(now.value, Tensor.full((), tick, now.element_type).value, direction)
    loop.erase_unused(owners([old]))
