"""Accumulate: a sum of collectives becomes a collective of sums.

    loop { total += collective(x) }  ->  loop { partial += x }; total += collective(partial)

The start stays in `total` and never meets the collective, so it counts once and may differ between the devices.
`accumulators.py` says how a partial sum keeps the total accurate.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import Tensor
from hlopass.dialect_utils.ir.ops import is_op, short_name
from hlopass.passes.collective_pipeline.accumulators import Accumulator, accurate_accumulator
from hlopass.passes.collective_pipeline.draft import Draft, only_path, owners
from hlopass.passes.collective_pipeline.formatting import constant_number, rebuild
from hlopass.passes.collective_pipeline.loop_rewrite import LoopRewrite, Refusal
from hlopass.passes.collective_pipeline.running_sum import OPERATIONS, Term, read_term
from hlopass.passes.collective_pipeline.sharded_sum import SUMMING_OPS, summands_of
from hlopass.passes.collective_pipeline.sites import Collective, CommunicationSite, element_bytes, summing_type
from hlopass.passes.lib.targets import target_for

# A collective's latency is worth so many bytes, and to keep and send a wide sum so many times its size. On 8 CPU
# devices, a float64 sum of megabytes broke even with the original loop at 16 trips.
_LATENCY_BYTES, _WIDE_SUM_PRICE = 256 << 10, 8
_BUILDERS = {
    "maximum": stablehlo.maximum,
    "minimum": stablehlo.minimum,
    "and": stablehlo.and_,
    "or": stablehlo.or_,
    "multiply": stablehlo.multiply,
    "divide": stablehlo.divide,
}


@dataclass(frozen=True)
class _Plan:
    """The terms of one carry. Each group shares a partial sum."""

    carry: ir.Value
    groups: list[list[Term]]
    accumulator: Accumulator
    is_whole: bool
    """Whether nothing else is added to the carry."""
    moves_rest: bool
    """Whether all else that is added to it gets a partial sum too, because the carry has too few digits."""

    @property
    def operation(self) -> str:
        return self.groups[0][0].operation

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Of the partial sums: one for each group, and then the one for the rest."""
        shapes = [group[0].site.local_shape for group in self.groups]
        return [*shapes, tuple(self.carry.type.shape)] if self.moves_rest else shapes

    def combine(self, state: Sequence[Tensor], term: Tensor) -> list[Tensor]:
        if self.operation == "add":
            return self.accumulator.add(state, term)
        return [Tensor(_BUILDERS[self.operation](state[0].value, term.value))]


def accumulate_collectives(job: LoopRewrite) -> None:
    loop = job.loop
    sites = job.sites()
    site_ops = {site.op for site in sites}
    sums: dict[ir.Value, list[Term]] = defaultdict(list)
    for site in sites:
        with job.considering(site):
            term = read_term(loop, site, job.run.options.fast_math)
            # Of two sites in a row the later one moves first, and the earlier one in the next round.
            if term and site_ops.isdisjoint(term.path):
                sums[term.carry].append(term)

    plans = []
    for carry, terms in sums.items():
        with job.considering(*(term.site for term in terms)):
            plans.append(_plan(job, carry, terms))
            job.decided((term.site for term in terms), "runs once, after the loop, on each device's accumulated terms")
    starts = []
    for plan in plans:
        with ir.InsertionPoint(loop.op), plan.groups[0][0].site.op.location:
            for shape in plan.shapes:
                wide = plan.accumulator.element_type
                starts += [_neutral(plan.operation, shape, wide) for _ in range(plan.accumulator.tensors)]
    carries = iter(loop.add_carries(starts))
    for plan in plans:
        _apply(loop, plan, [[next(carries) for _ in range(plan.accumulator.tensors)] for _ in plan.shapes])


def _plan(job: LoopRewrite, carry: ir.Value, terms: list[Term]) -> _Plan:
    groups: dict[Hashable, list[Term]] = defaultdict(list)
    for term in terms:
        groups[term.signature()].append(term)
    values = [value for term in terms for op in (term.site.op, *term.path) for value in op.results]
    accumulator = Accumulator(summing_type([value.type.element_type for value in values]))
    is_whole, moves_rest = _is_whole_sum(job.loop, carry, terms), False
    if terms[0].operation == "add" and not job.run.options.fast_math and _may_cancel(terms, is_whole):
        accumulator = _accurate(job, accumulator.element_type, terms, is_whole=is_whole)
        moves_rest = not is_whole and accumulator != Accumulator(carry.type.element_type)

    carry_elements = _carry_elements(carry, terms[0])
    elements = sum(group[0].site.local_elements for group in groups.values()) + (carry_elements if moves_rest else 0)
    extra = elements * accumulator.tensors * element_bytes(accumulator.element_type)
    if (is_whole or moves_rest) and constant_number(job.loop.initial(carry)) is not None:
        extra -= carry_elements * element_bytes(carry.type.element_type)
    job.spend(extra, "the partial sums")
    return _Plan(carry, list(groups.values()), accumulator, is_whole, moves_rest)


def _may_cancel(terms: list[Term], is_whole: bool) -> bool:
    """Whether the loop adds numbers to each other before it adds them to the carry, which the rewrite puts off."""
    site, after = terms[0].site, terms[0].after
    return len(terms) > 1 or not is_whole or site.is_reduction or any(short_name(op) == "reduce" for op, _ in after)


def _accurate(job: LoopRewrite, plain: ir.Type, terms: list[Term], *, is_whole: bool) -> Accumulator:
    def original_type(term: Term) -> ir.Type:
        # A sum that has left an inner loop may have been widened there, and then it is narrowed on its way.
        types = [term.site.element_type]
        if term.site.has_left_a_loop:
            types += [op.results[0].type.element_type for op in term.path]
        return min(types, key=element_bytes)

    widest = max(map(original_type, terms), key=element_bytes)
    # Terms that cancel against other terms of the carry get no such excuse.
    summands = _summands(terms[0].site) if is_whole and len(terms) == 1 else 1
    has_float64 = target_for(job.run.platform).has_float64
    found = accurate_accumulator(plain, widest, job.total_trips, summands=summands, has_float64=has_float64)
    if found is None:
        raise Refusal("each device's own sum could lose digits, and no type is wider; fast_math=True allows the move")
    # A sum that is scattered in each trip is only a share, and spares the loop most of its bytes at any width.
    if found != Accumulator(plain) and not any(term.site.keeps_a_sum for term in terms):
        elements = max(term.site.local_elements for term in terms)
        in_loop = job.total_trips * (elements * element_bytes(widest) + _LATENCY_BYTES)
        after_loop = _WIDE_SUM_PRICE * elements * found.tensors * element_bytes(found.element_type) + _LATENCY_BYTES
        if in_loop <= after_loop:
            raise Refusal(
                "so few trips do not pay for a sum that is wide enough to be accurate; fast_math=True moves it"
            )
    return found


def _summands(site: CommunicationSite) -> int:
    """Returns how many numbers a device is sure to add up for each element of a site's local value."""
    if not isinstance(site, Collective):
        return site.summands
    source = site.op.operands[0].owner
    while is_op(source, stablehlo.TransposeOp, stablehlo.ReshapeOp):
        source = source.operand.owner
    return summands_of(source) if is_op(source, *SUMMING_OPS) else 1


def _carry_elements(carry: ir.Value, term: Term) -> int:
    """On one device, supposing that the carry is sharded as the term is."""
    shards = math.prod(term.site.result.type.shape) // term.site.result_elements
    return math.prod(carry.type.shape) // shards


def _is_whole_sum(loop: Draft, carry: ir.Value, terms: list[Term]) -> bool:
    """Whether nothing but `terms` is added to `carry`."""
    ops = {*only_path(loop, carry)[0], *(op for term in terms for op in term.path)}
    inside = {carry, *(term.site.result for term in terms), *(op.results[0] for op in ops)}
    return all(inside.issuperset(op.operands) for op in ops if short_name(op) in OPERATIONS)


def _apply(loop: Draft, plan: _Plan, partials: list[list[ir.Value]]) -> None:
    """`partials` has the new carries of each partial sum."""
    carry, wide, location = plan.carry, plan.accumulator.element_type, plan.groups[0][0].site.op.location
    for group, partial in zip(plan.groups, partials, strict=False):
        for term in group:
            with ir.InsertionPoint(loop.terminator), term.site.op.location:
                before = [Tensor(loop.following(part)) for part in partial]
                is_direct = not term.scalings and not plan.accumulator.is_compensated
                direct = term.site.added_to(before[0]) if is_direct else None
                after = [direct] if direct else plan.combine(before, Tensor(_scaled_local(term, wide)))
                _set_following(loop, partial, after)

    uses = [(use.owner, use.operand_number) for use in loop.final(carry).uses]
    with ir.InsertionPoint.after(loop.op), location:
        total = _total(loop, plan, partials).convert(carry.type.element_type).value
    for user, number in uses:
        user.operands[number] = total

    for term in () if plan.is_whole else (term for group in plan.groups for term in group):
        _remove(loop, term)
    if plan.moves_rest:
        # With zeros in the carry's place, its next value is just what this trip adds.
        with ir.InsertionPoint.at_block_begin(loop.body), location:
            carry.replace_all_uses_with(Tensor.full(carry.type.shape, 0, carry.type.element_type).value)
        with ir.InsertionPoint(loop.terminator), location:
            rest = Tensor(loop.following(carry)).convert(wide)
            _set_following(loop, partials[-1], plan.combine(list(map(Tensor, partials[-1])), rest))
    if plan.is_whole or plan.moves_rest:
        loop.retire(carry)


def _set_following(loop: Draft, carries: Iterable[ir.Value], values: Iterable[Tensor]) -> None:
    for carry, value in zip(carries, values, strict=True):
        loop.set_following(carry, value.value)


def _total(loop: Draft, plan: _Plan, partials: list[list[ir.Value]]) -> Tensor:
    """Builds, after the loop, the collectives of the partial sums and the value that the carry would have had."""
    accumulator, finals = plan.accumulator, [[Tensor(loop.final(part)) for part in partial] for partial in partials]
    collected = [
        (first, first.site.finish(summand))
        for (first, *_), final in zip(plan.groups, finals, strict=False)
        for summand in accumulator.summands(final, first.site.largest)
    ]
    start = loop.initial(plan.carry) if plan.is_whole or plan.moves_rest else loop.final(plan.carry)
    state = [Tensor(start).convert(accumulator.element_type)]
    if accumulator.is_compensated:
        state.append(Tensor.full(state[0].shape, 0, accumulator.element_type))
    for term, value in collected:
        state = plan.combine(state, _formatted(loop, term, value))
    for rest in finals[-1] if plan.moves_rest else ():
        state = plan.combine(state, rest)
    return functools.reduce(Tensor.__add__, state)


def _neutral(operation: str, shape: tuple[int, ...], element_type: ir.Type) -> ir.Value:
    if operation in ("add", "or"):
        return Tensor.full(shape, 0, element_type).value
    if isinstance(element_type, ir.FloatType):
        return Tensor.full(shape, -math.inf if operation == "maximum" else math.inf, element_type).value
    is_unsigned = operation == "and" or element_type.is_unsigned or element_type.width == 1
    least = Tensor.full(shape, 0 if is_unsigned else -(1 << element_type.width - 1), element_type).value
    return least if operation == "maximum" else stablehlo.not_(least)


def _scaled_local(term: Term, wide: ir.Type) -> ir.Value:
    value = term.site.local().convert(wide).value
    for name, number in term.scalings:
        if number is None:
            value = stablehlo.negate(value)
        else:
            value = _BUILDERS[name](value, Tensor.full(term.site.local_shape, number, wide).value)
    return value


def _formatted(loop: Draft, term: Term, value: Tensor) -> Tensor:
    for op, position in term.after:
        with op.location:
            operands = [
                value if number == position else Tensor(loop.as_in_first_trip(operand)).convert(value.element_type)
                for number, operand in enumerate(op.operands)
            ]
            value = rebuild(op, operands, wide=True)
    return value


def _remove(loop: Draft, term: Term) -> None:
    """Takes the term out of the first sum that it meets, which removing other terms may have changed."""
    value = term.site.result
    for op in only_path(loop, value)[0]:
        if short_name(op) in OPERATIONS:
            rest = op.operands[1] if op.operands[0] == value else op.operands[0]
            if short_name(op) == "subtract" and op.operands[0] == value:
                rest = stablehlo.negate(rest, loc=op.location, ip=ir.InsertionPoint(op))
            op.results[0].replace_all_uses_with(rest)
            loop.erase_unused(owners([op.results[0]]))
            return
        value = op.results[0]
