"""Forward pipelining: delay a collective to the next trip, where the compute of that trip can overlap it.

        loop n times { x = head(); tail(collective(x)) }
    ->  x = head(); loop n-1 times { tail(collective(x)); x = head() }; tail(collective(x))

The *tail* of the body is the delayed collectives and all that depends on them, in this trip or a later one. The *head*
is the rest, so within one trip of the new loop neither waits for the other. The name is that of XLA's
`CollectivePipeliner`.

A *site* is one collective of the body (`sites.py`). The loop is a `Draft`, an editable copy (`draft.py`). A carry's
`initial`, `following` and `final` values are what it holds in the first trip, in the next trip, and after the loop.
"""

from __future__ import annotations

from dataclasses import dataclass

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.copying import copy_ops, remap_operands
from hlopass.dialect_utils.ir.ops import operands_and_captures
from hlopass.passes.collective_pipeline.backward import is_known_ahead
from hlopass.passes.collective_pipeline.draft import Draft, redirect_uses
from hlopass.passes.collective_pipeline.loop_rewrite import CannotMove, LoopRewrite
from hlopass.passes.collective_pipeline.sites import CommunicationSite, size_in_bytes


@dataclass(frozen=True)
class _Tail:
    """The part of a loop's body that is delayed by one trip."""

    ops: list[ir.OpView]
    """The collectives and the ops that depend on them, in the order of the body."""
    carries: list[ir.Value]
    """The carries whose values depend on the collectives."""
    saved: list[ir.Value]
    """The changing values that the tail reads from the head. Each needs a new carry, to last until the next trip."""


def pipeline_forward(rewrite: LoopRewrite) -> list[ir.OpView]:
    """Delay by one trip each collective that can overlap the head of the next trip, and return those collectives."""
    loop = rewrite.loop
    chosen: list[CommunicationSite] = []
    tail = _Tail([], [], [])
    for site in rewrite.collectives():
        if is_known_ahead(loop, site):
            continue  # This is a case for backward pipelining.
        with rewrite.considering(site):
            if loop.trips is None:
                raise CannotMove("delaying it needs a known trip count")
            longer_tail = _find_tail(loop, [*chosen, site])
            newly_saved = [value for value in longer_tail.saved if value not in tail.saved]
            rewrite.reserve_memory(sum(map(size_in_bytes, newly_saved)), "delaying it")
            chosen.append(site)
            tail = longer_tail
    if chosen:
        rewrite.accept(chosen, "is delayed to the next trip, where it can overlap compute")
        _delay_tail(loop, tail)
    return [site.op for site in chosen]


def _find_tail(loop: Draft, sites: list[CommunicationSite]) -> _Tail:
    """Return what must be delayed together with `sites`, or raise `CannotMove` if that cannot be delayed."""
    inputs_of = {op: operands_and_captures(op) for op in loop.ops}
    # Find the values that depend on the sites. A dependence may pass through carries, so iterate to a fixed point.
    delayed = {site.result for site in sites}
    previous_count = 0
    while previous_count != len(delayed):
        previous_count = len(delayed)
        for op, values in inputs_of.items():
            if not delayed.isdisjoint(values):
                delayed.update(op.results)
        delayed.update(carry for carry in loop.carries if loop.following(carry) in delayed)

    if any(site.op.operands[0] in delayed for site in sites):
        raise CannotMove("the next trip's operand depends on its result, so a delay would overlap nothing")
    carries = [carry for carry in loop.carries if carry in delayed]
    if any(map(loop.is_read_by_condition, carries)):
        raise CannotMove("the loop's condition depends on its result")
    ops = [op for op, values in inputs_of.items() if not delayed.isdisjoint((*values, *op.results))]
    values_read = dict.fromkeys(value for op in ops for value in inputs_of[op])
    saved = [value for value in values_read if value not in delayed and not loop.is_invariant(value)]
    if not all(isinstance(value.type, ir.RankedTensorType) for value in saved):
        raise CannotMove("delaying it would have to carry a tuple")
    return _Tail(ops, carries, saved)


def _delay_tail(loop: Draft, tail: _Tail) -> None:
    """Rewrite the loop so that each trip runs the tail of the trip before it, and then its own head."""
    tail_ops = set(tail.ops)
    head_ops = [op for op in loop.ops if op not in tail_ops]
    head_carries = [carry for carry in loop.carries if carry not in tail.carries]
    # The tail needs these ops wherever it goes. They give the same values in every trip, so those are not saved.
    invariant_ops = loop.backward_slice(
        value for op in tail.ops for value in operands_and_captures(op) if loop.is_invariant(value)
    )

    # Run the first head before the loop. It advances the counters, so the loop's own test ends it one trip earlier.
    in_first_trip = {carry: loop.initial(carry) for carry in loop.carries}
    with ir.InsertionPoint(loop.op):
        copy_ops(head_ops, in_first_trip)
    # `copy_ops` has added the copies to the mapping. A value that it still lacks is defined outside the loop.
    initial_values = [in_first_trip.get(value, value) for value in map(loop.following, head_carries)]
    saving_carries = loop.add_carries([in_first_trip[value] for value in tail.saved])
    for carry, value in zip(head_carries, initial_values, strict=True):
        loop.set_initial(carry, value)
    for carry, value in zip(saving_carries, tail.saved, strict=True):
        loop.set_following(carry, value)

    # Run the last tail after the loop.
    in_last_trip = {carry: loop.final(carry) for carry in loop.carries}
    in_last_trip.update(zip(tail.saved, map(loop.final, saving_carries), strict=True))
    # Note the uses before the tail is copied, because the copy must go on reading the loop's own results.
    uses = [loop.uses_after_loop(carry) for carry in tail.carries]
    with ir.InsertionPoint.after(loop.op):
        copy_ops([*invariant_ops, *tail.ops], in_last_trip)
    for carry, carry_uses in zip(tail.carries, uses, strict=True):
        redirect_uses(carry_uses, in_last_trip[loop.following(carry)])

    # In the body the tail now reads only carries and invariants, so it can come first, after the invariants' ops.
    top = next(op for op in head_ops if op not in invariant_ops)
    for op in invariant_ops:
        op.move_before(top)
    from_previous_trip = dict(zip(tail.saved, saving_carries, strict=True))
    for op in tail.ops:
        op.move_before(top)
        remap_operands(op, from_previous_trip)
