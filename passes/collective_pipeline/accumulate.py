"""Accumulate: a sum of collectives becomes a collective of sums.

    loop { total += collective(x) }  ->  loop { partial += x }; total += collective(partial)

The start stays in `total` and never meets the collective, so it counts once and may differ between the devices.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import Tensor
from hlopass.dialect_utils.ir.ops import short_name
from hlopass.passes.collective_pipeline.draft import Draft, only_path, owners
from hlopass.passes.collective_pipeline.formatting import constant_number, rebuild
from hlopass.passes.collective_pipeline.job import Job
from hlopass.passes.collective_pipeline.running_sum import OPERATIONS, Term, read_term
from hlopass.passes.collective_pipeline.sites import element_bytes, summing_type

_BUILDERS = {
    "add": stablehlo.add,
    "maximum": stablehlo.maximum,
    "minimum": stablehlo.minimum,
    "and": stablehlo.and_,
    "or": stablehlo.or_,
    "multiply": stablehlo.multiply,
    "divide": stablehlo.divide,
}


@dataclass(frozen=True)
class _Plan:
    """The terms of one carry. Each group shares a partial sum, of element type `wide`."""

    carry: ir.Value
    groups: list[list[Term]]
    wide: ir.Type
    is_whole: bool


def accumulate_collectives(job: Job) -> None:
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
        for first, *_ in plan.groups:
            with ir.InsertionPoint(loop.op), first.site.op.location:
                starts.append(_neutral(first.operation, first.site.local_shape, plan.wide))
    partials = iter(loop.add_carries(starts))
    for plan in plans:
        _apply(loop, plan, [next(partials) for _ in plan.groups])


def _plan(job: Job, carry: ir.Value, terms: list[Term]) -> _Plan:
    groups: dict[Hashable, list[Term]] = defaultdict(list)
    for term in terms:
        groups[term.signature()].append(term)
    values = [value for term in terms for op in (term.site.op, *term.path) for value in op.results]
    wide = summing_type([value.type.element_type for value in values])
    is_whole = _is_whole_sum(job.loop, carry, terms)
    extra = sum(group[0].site.local_elements for group in groups.values()) * element_bytes(wide)
    if is_whole and constant_number(job.loop.initial(carry)) is not None:
        extra -= _carry_bytes(carry, terms[0])
    job.spend(extra, "the partial sums")
    return _Plan(carry, list(groups.values()), wide, is_whole)


def _carry_bytes(carry: ir.Value, term: Term) -> int:
    """On one device, supposing that the carry is sharded as the term is."""
    shards = math.prod(term.site.result.type.shape) // term.site.result_elements
    return math.prod(carry.type.shape) // shards * element_bytes(carry.type.element_type)


def _is_whole_sum(loop: Draft, carry: ir.Value, terms: list[Term]) -> bool:
    """Whether nothing but `terms` is added to `carry`."""
    ops = {*only_path(loop, carry)[0], *(op for term in terms for op in term.path)}
    inside = {carry, *(term.site.result for term in terms), *(op.results[0] for op in ops)}
    return all(inside.issuperset(op.operands) for op in ops if short_name(op) in OPERATIONS)


def _apply(loop: Draft, plan: _Plan, partials: list[ir.Value]) -> None:
    carry, groups, wide = plan.carry, plan.groups, plan.wide
    combine = _BUILDERS[groups[0][0].operation]
    for group, partial in zip(groups, partials, strict=True):
        for term in group:
            with ir.InsertionPoint(loop.terminator), term.site.op.location:
                before = loop.following(partial)
                direct = None if term.scalings else term.site.added_to(Tensor(before))
                loop.set_following(partial, direct.value if direct else combine(before, _scaled_local(term, wide)))

    uses = [(use.owner, use.operand_number) for use in loop.final(carry).uses]
    with ir.InsertionPoint.after(loop.op), groups[0][0].site.op.location:
        sums = [
            group[0].site.finish(Tensor(loop.final(partial))) for group, partial in zip(groups, partials, strict=True)
        ]
        total = Tensor(loop.initial(carry) if plan.is_whole else loop.final(carry)).convert(wide).value
        for group, value in zip(groups, sums, strict=True):
            total = combine(total, _formatted(loop, group[0], value).value)
        total = Tensor(total).convert(carry.type.element_type).value
    for user, number in uses:
        user.operands[number] = total

    if plan.is_whole:
        loop.retire(carry)
        return
    for group in groups:
        for term in group:
            _remove(loop, term)


def _neutral(operation: str, shape: tuple[int, ...], element_type: ir.Type) -> ir.Value:
    if operation in ("add", "or"):
        return Tensor.full(shape, 0, element_type).value
    if isinstance(element_type, ir.FloatType):
        return _full(shape, -math.inf if operation == "maximum" else math.inf, element_type)
    is_unsigned = operation == "and" or element_type.is_unsigned or element_type.width == 1
    least = Tensor.full(shape, 0 if is_unsigned else -(1 << element_type.width - 1), element_type).value
    return least if operation == "maximum" else stablehlo.not_(least)


def _full(shape: tuple[int, ...], number: float, element_type: ir.Type) -> ir.Value:
    splat = ir.DenseElementsAttr.get_splat(
        ir.RankedTensorType.get([], element_type), ir.FloatAttr.get(element_type, number)
    )
    return Tensor(stablehlo.constant(splat)).broadcast(shape, ()).value


def _scaled_local(term: Term, wide: ir.Type) -> ir.Value:
    value = term.site.local().convert(wide).value
    for name, number in term.scalings:
        if number is None:
            value = stablehlo.negate(value)
        else:
            value = _BUILDERS[name](value, _full(term.site.local_shape, number, wide))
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
