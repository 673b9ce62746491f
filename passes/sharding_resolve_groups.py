from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from hlopass.dialect_utils.ir.ops import is_opted_out, nested_ops
from hlopass.dialect_utils.sharding.annotations import (
    MHLO_SHARDING,
    Place,
    leaf_types,
    places_with,
    sdy_sharding_of,
    shape_of,
)
from hlopass.dialect_utils.sharding.convert import to_some_mesh
from hlopass.dialect_utils.sharding.mesh import MeshSharding
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.sharding.tiles import ShardingError
from hlopass.dialect_utils.sharding.value import Sharding
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import PassError, Run, shared_shardings


@register_pass("sharding-resolve-groups", needs=["stablehlo.custom_call", "sdy.sharding_group"])
def resolve_groups(module: ir.Module, run: Run) -> None:
    """Give the members of a shard group their common sharding.

        {devices=[2]<=[2] shard_as 1}, {unknown shard_as 1}  ->  {devices=[2]<=[2] shard_as 1}, twice

    Members of a `shard_as` group or of an `sdy.sharding_group` all get the sharding that any of them states, and two
    that cannot agree are an error. A `shard_like` member keeps a sharding of its own, and otherwise takes the group's.
    Where no member of an `mhlo.sharding` group states one, the group's is the one that propagation finds.

    Left alone: a group whose sharding nothing settles, and an unreduced `sdy` group. XLA still ties its members.
    """
    ops = nested_ops(module)
    shardings = shared_shardings(module, run)
    _resolve_text_groups(ops, shardings, run)
    _resolve_shardy_groups([op for op in ops if isinstance(op, sdy.ShardingGroupOp)], shardings, run)


@dataclass(frozen=True)
class _Demand:
    """A sharding whose `open` dimensions may still gain axes."""

    sharding: MeshSharding
    open: frozenset[int]

    def join(self, other: _Demand) -> _Demand | None:
        """What satisfies both, if anything does."""
        ours, theirs = self.sharding, other.sharding
        meshes = {sharding.mesh for sharding in (ours, theirs) if any(sharding.dimensions) or sharding.mesh.device_ids}
        if len(meshes) > 1 or ours.unreduced != theirs.unreduced or len(ours.dimensions) != len(theirs.dimensions):
            return None
        joined = tuple(max(pair, key=len) for pair in zip(ours.dimensions, theirs.dimensions, strict=True))
        for demand in (self, other):
            for index, axes in enumerate(demand.sharding.dimensions):
                if axes != (joined[index][: len(axes)] if index in demand.open else joined[index]):
                    return None
        if not all(a.is_independent_of(b) for a, b in itertools.combinations(itertools.chain(*joined), 2)):
            return None
        return _Demand(
            MeshSharding(meshes.pop() if meshes else ours.mesh, joined, ours.unreduced), self.open & other.open
        )


@dataclass(frozen=True)
class _Member:
    """One tensor's entry in an `mhlo.sharding`."""

    place: Place
    leaf: int
    sharding: Sharding
    shape: tuple[int, ...]
    is_tied: bool

    @property
    def is_stated(self) -> bool:
        is_all_open = 0 < len(self.place.open_dimensions()) == len(self.shape)
        return self.sharding.kind != "unknown" and not (is_all_open and self.sharding.kind == "replicated")


def _resolve_text_groups(ops: list[ir.OpView], shardings: ModuleShardings, run: Run) -> None:
    groups: dict[int, list[_Member]] = defaultdict(list)
    for place in sorted(places_with(MHLO_SHARDING, ops), key=lambda place: place.part != "argument"):
        try:
            leaves = place.sharding()._leaves
        except ShardingError as error:
            raise PassError(place.anchor, f"invalid sharding of {place}: {error}") from None
        for index, (leaf, kind) in enumerate(zip(leaves, leaf_types(place.types), strict=False)):
            if group := leaf.shard_group:
                member = _Member(place, index, leaf.without_shard_group(), shape_of(kind), group[0] == "shard_as")
                groups[group[1]].append(member)

    changes = []
    for number, members in groups.items():
        if (common := _common_sharding(number, members, shardings)) is None:
            run.left_alone(members[0].place.op, f"nothing settles the sharding of group {number}")
            continue
        for member in members:
            if member.sharding == common or (member.is_stated and not member.is_tied) or is_opted_out(member.place.op):
                continue
            if not (faults := common.faults(member.shape)):
                changes.append((number, member, common))
            elif member.is_tied:
                raise PassError(
                    member.place.anchor, f"{member.place} cannot take {common} from group {number}: {faults[0]}"
                )
            else:
                run.left_alone(member.place.op, f"{member.place} cannot take {common} from group {number}: {faults[0]}")

    for number, member, common in changes:
        run.rewrote(member.place.op, f"{member.place} takes {common} from group {number}")
        leaf = (common.shard_as if member.is_tied else common.shard_like)(number).with_metadata(
            *member.sharding.metadata
        )
        if (whole := member.place.sharding()).kind == "tuple":
            leaf = Sharding.tuple_of(leaf if index == member.leaf else old for index, old in enumerate(whole.elements))
        member.place.set(MHLO_SHARDING, ir.StringAttr.get(leaf.to_text()))
        if member.place.open_dimensions():
            member.place.set("backend_config", ir.StringAttr.get(""))


def _common_sharding(number: int, members: list[_Member], shardings: ModuleShardings) -> Sharding | None:
    stated = [member for member in members if member.is_stated]
    if tied := [member for member in stated if member.is_tied]:
        common, unspecified = tied[0].sharding, frozenset(tied[0].place.open_dimensions())
        for member in tied[1:]:
            if joined := _join_text(common, unspecified, member):
                common, unspecified = joined
            else:
                others = f"{common} of {tied[0].place}"
                message = f"{member.place} has {member.sharding}, which conflicts with {others} in group {number}"
                raise PassError(member.place.anchor, message)
        return common
    if stated:
        return stated[0].sharding
    results = (member.place.op.results[0] for member in members if member.place.part == "op")
    found = {shardings.sharding(value) for value in results}
    only = found.pop() if len(found) == 1 else None
    return only if only and only.kind == "tiled" else None


def _join_text(
    common: Sharding, unspecified: frozenset[int], member: _Member
) -> tuple[Sharding, frozenset[int]] | None:
    others = frozenset(member.place.open_dimensions())
    if member.sharding == common:
        return common, unspecified & others
    try:
        first, second = (to_some_mesh(sharding, len(member.shape), []) for sharding in (common, member.sharding))
    except ShardingError:
        return None
    joined = _Demand(first, unspecified).join(_Demand(second, others))
    return (Sharding._from_mesh(joined.sharding), joined.open) if joined else None


def _resolve_shardy_groups(ops: list[sdy.ShardingGroupOp], shardings: ModuleShardings, run: Run) -> None:
    def demand_of(op: sdy.ShardingGroupOp) -> _Demand | None:
        if (attribute := sdy_sharding_of(op.input)) is None:
            return None
        entries = map(sdy.DimensionShardingAttr, sdy.TensorShardingAttr(attribute).dimension_shardings)
        opened = frozenset(index for index, entry in enumerate(entries) if not entry.is_closed)
        return _Demand(MeshSharding.read(attribute, shardings.meshes), opened)

    def attribute_of(demand: _Demand) -> ir.Attribute:
        return demand.sharding.attribute(shardings.meshes, demand.open)

    changes = []
    for group in _connected(ops):
        number, demands = group[0].group_id.value, {op: demand_of(op) for op in group}
        if odd := [op for op in group if op.input.type.shape != group[0].input.type.shape]:
            raise PassError(odd[0], f"group {number} holds both {group[0].input.type} and {odd[0].input.type}")
        stated = [(op, demand) for op, demand in demands.items() if demand]
        if not stated:
            run.left_alone(group[0], f"no member of group {number} states a sharding")
            continue
        if any(demand.sharding.unreduced for _, demand in stated):
            run.left_alone(group[0], f"a member of group {number} is unreduced")
            continue
        common = stated[0][1]
        for op, demand in stated[1:]:
            if (joined := common.join(demand)) is None:
                ours, theirs = attribute_of(demand), attribute_of(common)
                raise PassError(op, f"this member has {ours}, which conflicts with {theirs} in group {number}")
            common = joined
        members = {op.input: op for op, demand in demands.items() if not demand or demand.join(common) != demand}
        changes += [(op, attribute_of(common)) for op in members.values()]

    for op, attribute in changes:
        run.rewrote(op, f"this member takes {attribute} from group {op.group_id.value}")
        value, owner = op.input, op.input.owner
        start = (
            ir.InsertionPoint.at_block_begin(owner) if isinstance(owner, ir.Block) else ir.InsertionPoint.after(owner)
        )
        with start, op.location:
            constraint = sdy.ShardingConstraintOp(value, attribute)
        value.replace_all_uses_except(constraint.result, constraint.operation)


def _connected(ops: list[sdy.ShardingGroupOp]) -> list[list[sdy.ShardingGroupOp]]:
    """The members of each group, in program order. A value that is in two groups makes them one."""
    parents: dict[int, int] = {}

    def root(number: int) -> int:
        while (parent := parents.setdefault(number, number)) != number:
            parents[number], number = parents[parent], parent
        return number

    first: dict[ir.Value, int] = {}
    for op in ops:
        parents[root(op.group_id.value)] = root(first.setdefault(op.input, op.group_id.value))
    groups = defaultdict(list)
    for op in ops:
        groups[root(op.group_id.value)].append(op)
    return list(groups.values())
