"""Backward pipelining: issue a collective one trip early, where the compute of that trip can overlap it.

        loop i in 0..n { use(collective(w[i])) }
    ->  g = collective(w[0]); loop i in 0..n-1 { next = collective(w[i+1]); use(g); g = next }; use(g)

This prefetches, for example, the next layer's weights in a `scan` over layers. The operand must be computable a trip
ahead. The last trip is peeled off, since it has nothing to prefetch. The name is that of XLA's `CollectivePipeliner`.

A *site* (`sites.py`) is here one collective op of the loop's body. The loop is a `Draft` (`draft.py`), an editable copy
with its calls inlined. For a carry, `following` is its value in the next trip, and `final` its value after the loop. A
*counter* is an induction variable: an integer carry to which each trip adds the same constant.
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import Tensor
from hlopass.dialect_utils.ir.copying import copy_ops
from hlopass.dialect_utils.ir.ops import operands_and_captures
from hlopass.dialect_utils.loops.loop import InductionVariable, argument_index, is_repeatable
from hlopass.passes.collective_pipeline.draft import Draft, owners, redirect_uses
from hlopass.passes.collective_pipeline.loop_rewrite import CannotMove, LoopRewrite
from hlopass.passes.collective_pipeline.sites import CommunicationSite


def pipeline_backward(rewrite: LoopRewrite) -> list[ir.OpView]:
    """Issue one trip early each collective whose operand is known by then, and return those collectives."""
    loop = rewrite.loop
    # The shortened loop needs a new condition, and so a counter whose value is known in every trip. `index` is
    # None for one that may overflow.
    known_counters = (each for each in loop.counters if each.start is not None and loop.index(each.carry) is not None)
    counter = next(known_counters, None)
    chosen: list[CommunicationSite] = []
    for site in rewrite.collectives():
        with rewrite.considering(site):
            if not is_known_ahead(loop, site):
                raise CannotMove("its operand is not known a trip ahead")
            if not loop.trips or counter is None:
                raise CannotMove("issuing it early needs a known trip count")
            rewrite.reserve_memory(site.result_bytes, "holding its result a trip ahead")
            chosen.append(site)
    if chosen and counter is not None:
        rewrite.accept(chosen, "is issued one trip early, where it can overlap compute")
        _issue_early(loop, chosen, counter)
    return [site.op for site in chosen]


def is_known_ahead(loop: Draft, site: CommunicationSite) -> bool:
    """Return whether the operand of the site follows from invariants and induction variables alone."""
    operand = site.op.operands[0]
    ops = loop.backward_slice([operand])
    counter_carries = {counter.carry for counter in loop.counters}
    values_read = [operand, *(value for op in ops for value in operands_and_captures(op))]
    carries_read = (value for value in values_read if loop.is_carry(value))
    are_carries_known = all(carry in counter_carries or loop.is_unchanged(carry) for carry in carries_read)
    return are_carries_known and all(map(is_repeatable, ops))


def _issue_early(loop: Draft, sites: list[CommunicationSite], counter: InductionVariable) -> None:
    """Rewrite the loop so that each trip issues the collectives of `sites` for the next, and peel off the last trip.

    The new condition tests `counter`.
    """
    assert loop.trips is not None and counter.start is not None
    value_in_last_trip = counter.start + counter.step * (loop.trips - 1)
    counters = loop.counters
    original_carries = loop.carries

    # The results now arrive in new carries. Those for the first trip are computed before the loop.
    with ir.InsertionPoint(loop.op):
        prefetched = loop.add_carries([loop.build_first_trip_value(site.result) for site in sites])
    for site, carry in zip(sites, prefetched, strict=True):
        site.result.replace_all_uses_with(carry)

    _copy_last_trip(loop, original_carries)
    _stop_at(loop, counter, value_in_last_trip)

    # At the top of the body, advance the counters, and compute the next trip's operands from them.
    operands = [site.op.operands[0] for site in sites]
    # The sites are moved to just before `top`, so it must not be one of them.
    top = next(op for op in (*loop.ops, loop.terminator) if all(op != site.op for site in sites))
    in_next_trip: dict[ir.Value, ir.Value] = {}
    with ir.InsertionPoint(top), sites[0].op.location:
        for each in counters:
            advanced = loop.following(each.carry)
            copies: dict[ir.Value, ir.Value] = {}
            copy_ops(loop.backward_slice([advanced]), copies)
            in_next_trip[each.carry] = copies[advanced]
        # All counters were advanced. The copies for those that no operand reads are erased below.
        advancing_ops = owners(in_next_trip.values())
        copy_ops(loop.backward_slice(operands), in_next_trip)
    for site, carry, operand in zip(sites, prefetched, operands, strict=True):
        site.op.move_before(top)
        # An operand that was not copied is the same in every trip.
        site.op.operands[0] = in_next_trip.get(operand, operand)
        loop.set_following(carry, site.result)
    loop.erase_unused([*owners(operands), *advancing_ops])


def _copy_last_trip(loop: Draft, carries: list[ir.Value]) -> None:
    """Build one more update of `carries` after the loop, and make the users of the loop's results read that.

    The copy reads the prefetched results too, but their carries are not among `carries`, so it has none of the sites.
    """
    in_last_trip = {carry: loop.final(carry) for carry in loop.carries}
    uses = [loop.uses_after_loop(carry) for carry in carries]
    results = [loop.following(carry) for carry in carries]
    with ir.InsertionPoint.after(loop.op):
        copy_ops(loop.backward_slice(results), in_last_trip)
    for result, result_uses in zip(results, uses, strict=True):
        redirect_uses(result_uses, in_last_trip.get(result, result))


def _stop_at(loop: Draft, counter: InductionVariable, bound: int) -> None:
    """Replace the loop's condition by one that ends it as soon as `counter` is `bound`."""
    *_, terminator = loop.condition.operations
    old_test = terminator.operands[0]
    current = Tensor(loop.condition.arguments[argument_index(counter.carry)])
    with ir.InsertionPoint(terminator), terminator.location:
        direction = stablehlo.ComparisonDirectionAttr.get("LT" if counter.step > 0 else "GT")
        limit = Tensor.full((), bound, current.element_type)
        terminator.operands[0] = stablehlo.compare(current.value, limit.value, direction)
    loop.erase_unused(owners([old_test]))
