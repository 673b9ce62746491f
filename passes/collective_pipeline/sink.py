"""Sink: a collective whose result is only stacked runs once, on the whole stack.

loop { out[i] = format(collective(x)) }  ->  loop { stack[i] = x }; out = format(collective(stack))
"""

from __future__ import annotations

from dataclasses import dataclass, field

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import Tensor
from hlopass.dialect_utils.ir.ops import is_opted_out, short_name
from hlopass.passes.collective_pipeline.draft import Draft, users
from hlopass.passes.collective_pipeline.formatting import WITH_SCALAR, is_formatting, rebuild
from hlopass.passes.collective_pipeline.loop_rewrite import LoopRewrite, Refusal
from hlopass.passes.collective_pipeline.sites import CommunicationSite, size_in_bytes
from hlopass.passes.collective_pipeline.stack_write import WRITES, StackWrite, read_write

# A stack this small is no burden, however little of it the loop's results keep.
_SMALL_STACK_BYTES = 16 << 10


@dataclass
class _Sinkable:
    """Ops that leave the loop together: nothing else reads them, and beside each other they read only invariants."""

    sites: list[CommunicationSite] = field(default_factory=list)
    formatting: set[ir.OpView] = field(default_factory=set)
    writes: list[StackWrite] = field(default_factory=list)


def sink_collectives(job: LoopRewrite, most_bytes: int) -> None:
    loop = job.loop
    sites = {site.op: site for site in job.sites()}
    order = {op: number for number, op in enumerate(loop.ops)}
    # With no trip count, `read_write` refuses every write.
    trips = loop.trips or 0
    plans = []
    planned: set[ir.OpView] = set()
    for site in sites.values():
        if site.op in planned or site.op in job.reasons:
            continue
        with job.considering(site):
            plan = _grow(loop, site, sites)
            if any(member.undoes_sharding for member in plan.sites):
                raise Refusal("its result is sharded over the axes that it sums over, which a stack would undo")
            if (size := max(s.local_bytes for s in plan.sites)) > most_bytes:
                raise Refusal(f"stacking {size} bytes a trip would cost more than it saves (sink-bytes={most_bytes})")
            if job.run.options.memory_limit is None:
                _check_shrinking(plan, trips)
            job.spend(_stacked_bytes(plan) * trips, "stacking its operand")
            planned.update(member.op for member in plan.sites)
            plan.sites.sort(key=lambda member: order[member.op])
            plans.append((plan, sorted(plan.formatting, key=order.__getitem__)))
            job.decided(plan.sites, f"is sunk after the loop: it runs once, on the stack of {trips} trips")
    empty = []
    for site in (site for plan, _ in plans for site in plan.sites):
        with ir.InsertionPoint(loop.op), site.op.location:
            empty.append(Tensor.full(site.stack_layout(trips)[0], 0, site.element_type).value)
    stacks = iter(loop.add_carries(empty))
    for plan, formatting in plans:
        _apply(loop, plan, formatting, [next(stacks) for _ in plan.sites], trips)


def _grow(loop: Draft, first: CommunicationSite, sites: dict[ir.OpView, CommunicationSite]) -> _Sinkable:
    plan = _Sinkable()
    pending, seen = [first.op], {first.op}

    def include(op: ir.OpView) -> None:
        if op not in seen:
            seen.add(op)
            pending.append(op)

    while pending:
        op = pending.pop(0)
        if op in sites:
            plan.sites.append(sites[op])
        else:
            plan.formatting.add(op)
            for number, operand in enumerate(op.operands):
                if loop.is_invariant(operand):
                    continue
                if (number and short_name(op) in WITH_SCALAR) or not _is_formatted(loop, operand, sites, seen):
                    raise Refusal("its result is combined with a value that changes from trip to trip")
                include(operand.owner.opview)
        for user in users(op.results[0]):
            if user == loop.terminator:
                raise Refusal("its result is carried to the next trip")
            if is_opted_out(user):
                raise Refusal("its result is read by an op that was traced inside hlopass.leave_alone()")
            if user.operation.parent != loop.op.operation:
                raise Refusal(f"its result is read inside a nested `{short_name(user.operation.parent)}`")
            if isinstance(user, WRITES):
                plan.writes.append(read_write(loop, user))
                if plan.writes[-1].update != op.results[0]:
                    raise Refusal("its result is an index of the write, not the update")
            elif user in sites or not is_formatting(user):
                raise Refusal(f"its result is read by `{short_name(user)}`, which is not a formatting op")
            else:
                include(user)
    return plan


def _is_formatted(
    loop: Draft, value: ir.Value, sites: dict[ir.OpView, CommunicationSite], known: set[ir.OpView]
) -> bool:
    """Whether `value` comes from sites and invariants alone, through formatting ops."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        if loop.is_invariant(value) or value.owner in sites or value.owner in known:
            continue
        if loop.is_carry(value) or not is_formatting(value.owner):
            return False
        pending += [operand for operand in value.owner.operands if operand not in seen]
        seen.update(value.owner.operands)
    return True


def _stacked_bytes(plan: _Sinkable) -> int:
    """The temporary bytes for each trip."""
    total = sum(site.local_bytes + site.result_bytes for site in plan.sites)
    # XLA fuses formatting ops, but not always into a reduction.
    return total + sum(size_in_bytes(op.operands[0]) for op in plan.formatting if isinstance(op, stablehlo.ReduceOp))


def _check_shrinking(plan: _Sinkable, trips: int) -> None:
    """Refuses to stack whole profiles where the loop records only a number of each, such as its peak."""
    stacked = sum(site.result_bytes for site in plan.sites)
    written = sum(size_in_bytes(write.update) for write in plan.writes)
    if stacked > 2 * written and stacked * trips > _SMALL_STACK_BYTES:
        raise Refusal(f"it would stack {stacked} bytes a trip to record {written}, which a memory_limit may grant")


def _fill(loop: Draft, stack: ir.Value, site: CommunicationSite, trips: int, write: StackWrite) -> None:
    """Makes `stack` collect the site's local values, in the order of the slices of `write`."""
    shape, trip_axis = site.stack_layout(trips)
    with ir.InsertionPoint(loop.terminator), site.op.location:
        entry, number = site.stack_entry(), write.slice_number()
        zero = Tensor.full((), 0, number.type.element_type).value
        indices = [number if axis == trip_axis else zero for axis in range(len(shape))]
        loop.set_following(stack, stablehlo.dynamic_update_slice(stack, entry.value, indices))


def _apply(loop: Draft, plan: _Sinkable, formatting: list[ir.OpView], stacks: list[ir.Value], trips: int) -> None:
    leader = plan.writes[0]
    for site, stack in zip(plan.sites, stacks, strict=True):
        _fill(loop, stack, site, trips, leader)

    stacked: dict[ir.Value, Tensor] = {}

    def operand_of(op: ir.OpView, number: int) -> Tensor:
        value = op.operands[number]
        if number and short_name(op) in WITH_SCALAR:
            return Tensor(loop.as_in_first_trip(value))
        # `select` and `clamp` take scalars beside tensors, but not vectors.
        shape = (trips, *(op.results[0] if short_name(op) in ("select", "clamp") else value).type.shape)
        if value in stacked:
            return stacked[value].broadcast(shape, range(stacked[value].rank))
        return Tensor(loop.as_in_first_trip(value)).broadcast(shape, range(1, 1 + value.type.rank))

    with ir.InsertionPoint.after(loop.op):
        for site, stack in zip(plan.sites, stacks, strict=True):
            with site.op.location:
                stacked[site.result] = site.finish_stack(Tensor(loop.final(stack)), trips)
        for op in formatting:
            with op.location:
                stacked[op.results[0]] = rebuild(op, [operand_of(op, n) for n in range(len(op.operands))], trips)
        for write in plan.writes:
            with write.update.owner.location:
                updates = stacked[write.update].reverse([0] if write.backwards != leader.backwards else [])
                loop.final(write.buffer).replace_all_uses_with(write.assemble(updates).value)
    for write in plan.writes:
        loop.retire(write.buffer)
