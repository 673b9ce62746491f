"""Forward: a collective waits for the next trip, where that trip's compute can overlap it.

loop n times { x = head(); tail(collective(x)) }
->  x = head(); loop n-1 times { tail(collective(x)); x = head() }; tail(collective(x))
"""

from __future__ import annotations

from dataclasses import dataclass

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.copying import copy_ops, remap_operands
from hlopass.dialect_utils.ir.ops import operands_and_captures
from hlopass.passes.collective_pipeline.backward import is_known_ahead
from hlopass.passes.collective_pipeline.draft import Draft
from hlopass.passes.collective_pipeline.job import LoopRewrite, Refusal
from hlopass.passes.collective_pipeline.sites import CommunicationSite, size_in_bytes


@dataclass(frozen=True)
class _Tail:
    """What has to wait with some collectives: `ops` that depend on them, and `carries` that those write."""

    ops: list[ir.OpView]
    carries: list[ir.Value]
    saved: list[ir.Value]
    """The values that the tail reads from the rest of its trip."""


def delay(job: LoopRewrite) -> list[ir.OpView]:
    loop = job.loop
    chosen: list[CommunicationSite] = []
    tail = _Tail([], [], [])
    for site in job.collectives():
        if is_known_ahead(loop, site):
            continue
        with job.considering(site):
            if loop.trips is None:
                raise Refusal("delaying it needs a known trip count")
            longer = _find_tail(loop, [*chosen, site])
            job.spend(sum(size_in_bytes(value) for value in longer.saved if value not in tail.saved), "delaying it")
            chosen, tail = [*chosen, site], longer
    if chosen:
        job.decided(chosen, "is delayed to the next trip, where it can overlap compute")
        _apply(loop, tail)
    return [site.op for site in chosen]


def _find_tail(loop: Draft, sites: list[CommunicationSite]) -> _Tail:
    reads = {op: operands_and_captures(op) for op in loop.ops}
    late = {site.result for site in sites}
    size = 0
    while size != len(late):
        size = len(late)
        for op, values in reads.items():
            if not late.isdisjoint(values):
                late.update(op.results)
        late.update(carry for carry in loop.carries if loop.following(carry) in late)
    if any(site.op.operands[0] in late for site in sites):
        raise Refusal("the next trip's operand depends on its result, so a delay would overlap nothing")
    carries = [carry for carry in loop.carries if carry in late]
    if any(map(loop.is_tested, carries)):
        raise Refusal("the loop's condition depends on its result")
    ops = [op for op, values in reads.items() if not late.isdisjoint((*values, *op.results))]
    read = dict.fromkeys(value for op in ops for value in reads[op])
    saved = [value for value in read if value not in late and not loop.is_invariant(value)]
    if not all(isinstance(value.type, ir.RankedTensorType) for value in saved):
        raise Refusal("delaying it would have to carry a tuple")
    return _Tail(ops, carries, saved)


def _apply(loop: Draft, tail: _Tail) -> None:
    late = set(tail.ops)
    head = [op for op in loop.ops if op not in late]
    early = [carry for carry in loop.carries if carry not in tail.carries]
    fixed_ops = loop.computation(
        value for op in tail.ops for value in operands_and_captures(op) if loop.is_invariant(value)
    )

    # The peeled first trip advances the counters, so the loop's own test ends it one trip earlier.
    first = {carry: loop.initial(carry) for carry in loop.carries}
    with ir.InsertionPoint(loop.op):
        copy_ops(head, first)
    starts = [first.get(value, value) for value in map(loop.following, early)]
    slots = loop.add_carries([first[value] for value in tail.saved])
    for carry, start in zip(early, starts, strict=True):
        loop.set_initial(carry, start)
    for slot, value in zip(slots, tail.saved, strict=True):
        loop.set_following(slot, value)

    last = {carry: loop.final(carry) for carry in loop.carries}
    last.update(zip(tail.saved, map(loop.final, slots), strict=True))
    uses = [[(use.owner, use.operand_number) for use in loop.final(carry).uses] for carry in tail.carries]
    with ir.InsertionPoint.after(loop.op):
        copy_ops([*fixed_ops, *tail.ops], last)
    for carry, carry_uses in zip(tail.carries, uses, strict=True):
        for user, number in carry_uses:
            user.operands[number] = last[loop.following(carry)]

    # The tail now reads only carries and invariants, so it can stand first in the body.
    top = next(op for op in head if op not in fixed_ops)
    for op in fixed_ops:
        op.move_before(top)
    delayed = dict(zip(tail.saved, slots, strict=True))
    for op in tail.ops:
        op.move_before(top)
        remap_operands(op, delayed)
