"""Sink: a collective whose results are only stacked runs once, after the loop, on the stack of its operands.

    loop { out[i] = format(collective(x)) }  ->  loop { stack[i] = x }; out = format(collective(stack))

This is the pattern of a `scan` that returns a collective's result from every trip. `format` stands for any *formatting
ops*, which are cheap ops such as reshapes, elementwise ops and simple reductions (see `formatting.py`).
`stack_write.py` recognises the *write* to `out`. The same bytes are sent as before, so the gain is one latency for each
trip, and the cost is the memory of the stack.

A *site* is an op at which the loop communicates: a collective, or a sum over sharded dimensions. Its *local value*, `x`
above, is what each device computes alone before the collective (`sites.py`). A `Draft` is the editable copy of the loop
(`draft.py`), and a *round* tries each of the pass's rewrites on it once (`loop_rewrite.py`).
"""

from __future__ import annotations

from dataclasses import dataclass, field

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import Tensor
from hlopass.dialect_utils.ir.ops import is_opted_out, short_name
from hlopass.passes.collective_pipeline.draft import Draft, users
from hlopass.passes.collective_pipeline.formatting import is_formatting, must_stay_scalar, rebuild_formatting
from hlopass.passes.collective_pipeline.loop_rewrite import CannotMove, LoopRewrite
from hlopass.passes.collective_pipeline.sites import CommunicationSite, size_in_bytes
from hlopass.passes.collective_pipeline.stack_write import WRITE_OPS, StackWrite, match_stack_write

# A stack this small is no burden, however little of it the loop's results keep.
_SMALL_STACK_BYTES = 16 << 10


@dataclass
class _SinkGroup:
    """Ops that leave the loop together. No other op reads them, and they read only each other and invariants.

    The exceptions are the sites' operands, which will be stacked, and the buffers and indices of the writes.
    """

    sites: list[CommunicationSite] = field(default_factory=list)
    formatting_ops: list[ir.OpView] = field(default_factory=list)
    writes: list[StackWrite] = field(default_factory=list)


def sink_collectives(rewrite: LoopRewrite, max_bytes: int) -> None:
    """Move after the loop each site whose results are only stacked, if its local value takes at most `max_bytes`."""
    loop = rewrite.loop
    sites = {site.op: site for site in rewrite.sites()}
    body_order = {op: index for index, op in enumerate(loop.ops)}
    # With no trip count, `match_stack_write` refuses every write.
    trips = loop.trips or 0
    groups = []
    grouped_ops: set[ir.OpView] = set()
    for site in sites.values():
        # A site that another rewrite has refused in this round matched that rewrite's pattern, and keeps its reason.
        if site.op in grouped_ops or site.op in rewrite.refusals:
            continue
        with rewrite.considering(site):
            group = _find_group(loop, site, sites)
            _check_sizes(rewrite, group, trips, max_bytes)
            rewrite.reserve_memory(_temporary_bytes_per_trip(group) * trips, "stacking its operand")
            grouped_ops.update(member.op for member in group.sites)
            group.sites.sort(key=lambda member: body_order[member.op])
            group.formatting_ops.sort(key=lambda op: body_order[op])
            groups.append(group)
            rewrite.accept(group.sites, f"is sunk after the loop: it runs once, on the stack of {trips} trips")

    # Adding carries rebuilds the loop's op, so the stacks of all groups are added at once.
    empty_stacks = []
    for group in groups:
        for site in group.sites:
            with ir.InsertionPoint(loop.op), site.op.location:
                empty_stacks.append(Tensor.full(site.stack_layout(trips).shape, 0, site.element_type).value)
    stacks = iter(loop.add_carries(empty_stacks))
    for group in groups:
        _sink_group(loop, group, [next(stacks) for _ in group.sites], trips)


def _find_group(loop: Draft, first: CommunicationSite, sites: dict[ir.OpView, CommunicationSite]) -> _SinkGroup:
    """Return all that must leave the loop together with the site `first`, or raise `CannotMove`.

    The search goes forwards to the writes, and backwards from each formatting op to its other operands. So in
    `out[i] = psum(x) / psum(y)`, either site draws in the other.
    """
    group = _SinkGroup()
    pending = [first.op]
    seen = {first.op}

    def include(op: ir.OpView) -> None:
        if op not in seen:
            seen.add(op)
            pending.append(op)

    while pending:
        op = pending.pop(0)
        if op in sites:
            group.sites.append(sites[op])
        else:
            group.formatting_ops.append(op)
            for index, operand in enumerate(op.operands):
                if loop.is_invariant(operand):
                    continue
                if must_stay_scalar(op, index) or not _comes_from_sites(loop, operand, sites, seen):
                    raise CannotMove("its result is combined with a value that changes from trip to trip")
                include(operand.owner.opview)
        for user in users(op.results[0]):
            if user == loop.terminator:
                raise CannotMove("its result is carried to the next trip")
            if is_opted_out(user):
                raise CannotMove("its result is read by an op that was traced inside hlopass.leave_alone()")
            if user.operation.parent != loop.op.operation:
                raise CannotMove(f"its result is read inside a nested `{short_name(user.operation.parent)}`")
            if isinstance(user, WRITE_OPS):
                write = match_stack_write(loop, user)
                if write.update != op.results[0]:
                    raise CannotMove("its result is an index of the write, not the update")
                group.writes.append(write)
            elif user in sites or not is_formatting(user):
                raise CannotMove(f"its result is read by `{short_name(user)}`, which is not a formatting op")
            else:
                include(user)
    return group


def _comes_from_sites(
    loop: Draft, value: ir.Value, sites: dict[ir.OpView, CommunicationSite], in_group: set[ir.OpView]
) -> bool:
    """Return whether formatting ops alone compute `value` from sites, invariants and the ops `in_group`."""
    pending = [value]
    seen = {value}
    while pending:
        value = pending.pop()
        if loop.is_invariant(value) or value.owner in sites or value.owner in in_group:
            continue
        if loop.is_carry(value) or not is_formatting(value.owner):
            return False
        pending += [operand for operand in value.owner.operands if operand not in seen]
        seen.update(value.owner.operands)
    return True


def _check_sizes(rewrite: LoopRewrite, group: _SinkGroup, trips: int, max_bytes: int) -> None:
    """Raise `CannotMove` if the group's stacks would be too large to be worth the latencies that they save."""
    if any(site.undoes_sharding for site in group.sites):
        raise CannotMove("its result is sharded over the axes that it sums over, which a stack would undo")
    largest = max(site.local_bytes for site in group.sites)
    if largest > max_bytes:
        raise CannotMove(f"stacking {largest} bytes a trip would cost more than it saves (sink-bytes={max_bytes})")
    # The formatting ops may shrink a result, as when a loop records only the peak of a profile. Stacking all the
    # profiles would take far more memory than the user expects, so that needs a stated limit.
    if rewrite.run.options.memory_limit is None:
        stacked = sum(site.result_bytes for site in group.sites)
        written = sum(size_in_bytes(write.update) for write in group.writes)
        if stacked > 2 * written and stacked * trips > _SMALL_STACK_BYTES:
            raise CannotMove(
                f"it would stack {stacked} bytes a trip to record {written}, which a memory_limit may grant"
            )


def _temporary_bytes_per_trip(group: _SinkGroup) -> int:
    """Return the memory that sinking the group adds on one device, for each trip."""
    site_bytes = sum(site.local_bytes + site.result_bytes for site in group.sites)
    # XLA fuses formatting ops, but not always into a reduction.
    reductions = [op for op in group.formatting_ops if isinstance(op, stablehlo.ReduceOp)]
    return site_bytes + sum(size_in_bytes(op.operands[0]) for op in reductions)


def _sink_group(loop: Draft, group: _SinkGroup, stacks: list[ir.Value], trips: int) -> None:
    """Fill `stacks`, the new carries of the group's sites, in the loop, and run the group on them after it."""
    # The stacks are filled in the order of the first write. A write that runs the other way reverses its updates.
    first_write = group.writes[0]
    for site, stack in zip(group.sites, stacks, strict=True):
        _fill_stack(loop, stack, site, trips, first_write)

    # For each value of the group, its values in all trips along a new dimension 0.
    stacked: dict[ir.Value, Tensor] = {}

    def build_stacked_operand(op: ir.OpView, index: int) -> Tensor:
        """Build an operand of a formatting op for all trips. An invariant is broadcast along the trips."""
        value = op.operands[index]
        # An operand that is not in `stacked` is an invariant, so its value in the first trip serves for all of them.
        if must_stay_scalar(op, index):
            return Tensor(loop.build_first_trip_value(value))
        # `select` and `clamp` take scalars beside tensors, but not a vector with one scalar for each trip.
        shaped_like = op.results[0] if short_name(op) in ("select", "clamp") else value
        shape = (trips, *shaped_like.type.shape)
        if value in stacked:
            return stacked[value].broadcast(shape, range(stacked[value].rank))
        return Tensor(loop.build_first_trip_value(value)).broadcast(shape, range(1, 1 + value.type.rank))

    with ir.InsertionPoint.after(loop.op):
        for site, stack in zip(group.sites, stacks, strict=True):
            with site.op.location:
                stacked[site.result] = site.build_stacked_results(Tensor(loop.final(stack)), trips)
        for op in group.formatting_ops:
            with op.location:
                operands = [build_stacked_operand(op, index) for index in range(len(op.operands))]
                stacked[op.results[0]] = rebuild_formatting(op, operands, trips=trips)
        for write in group.writes:
            with write.update.owner.location:
                reversed_dims = [0] if write.is_descending != first_write.is_descending else []
                updates = stacked[write.update].reverse(reversed_dims)
                loop.final(write.buffer).replace_all_uses_with(write.build_buffer(updates).value)
    for write in group.writes:
        loop.stop_updating(write.buffer)


def _fill_stack(loop: Draft, stack: ir.Value, site: CommunicationSite, trips: int, write: StackWrite) -> None:
    """Make each trip put the site's local value into the carry `stack`, at the slice index of `write`."""
    shape, trip_dim = site.stack_layout(trips)
    with ir.InsertionPoint(loop.terminator), site.op.location:
        entry = site.build_stack_entry()
        slice_index = write.build_slice_index()
        zero = Tensor.full((), 0, slice_index.type.element_type).value
        indices = [slice_index if dim == trip_dim else zero for dim in range(len(shape))]
        loop.set_following(stack, stablehlo.dynamic_update_slice(stack, entry.value, indices))
