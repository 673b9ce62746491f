"""The pass `sharding-resolve-groups`, which runs early, so that later passes see the sharding of each group member.

A *shard group* ties together the shardings of values that no op need connect, as `shard_alike` does. GSPMD writes it
into the `mhlo.sharding` of each member, and Shardy gives each member an `sdy.sharding_group` op. Both are handled here.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from hlopass.dialect_utils.ir.ops import is_opted_out, nested_ops
from hlopass.dialect_utils.sharding.annotations import (
    MHLO_SHARDING,
    AttributeSite,
    leaf_types,
    sdy_sharding_of,
    shape_of,
    sites_with_attribute,
)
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

    All members of a `shard_as` group or of an `sdy.sharding_group` get the sharding that any of them states. It is an
    error if two of them cannot agree. A `shard_like` member keeps its own sharding if it states one, and otherwise
    takes the group's. If no member of an `mhlo.sharding` group states one, propagation decides the group's.

    Left alone: a group whose sharding nothing determines, and an `sdy` group with an unreduced member. XLA still ties
    the members of such a group together.
    """
    ops = nested_ops(module)
    shardings = shared_shardings(module, run)
    _resolve_gspmd_groups(ops, shardings, run)
    _resolve_shardy_groups([op for op in ops if isinstance(op, sdy.ShardingGroupOp)], shardings, run)


@dataclass(frozen=True)
class _OpenSharding:
    """What one member requires of its group: a sharding, some of whose dimensions may still gain axes."""

    sharding: MeshSharding
    open_dimensions: frozenset[int]
    """The dimensions to which minor axes may be added, which Shardy marks with `?`."""

    def join(self, other: _OpenSharding) -> _OpenSharding | None:
        """Return the sharding that satisfies both, or None if they conflict.

        `[{"a"}, {?}]` and `[{?}, {"b", ?}]` join to `[{"a"}, {"b", ?}]`.
        """
        ours = self.sharding
        theirs = other.sharding
        # The mesh of a sharding that uses no axis does not matter, unless it picks out devices.
        meshes = {sharding.mesh for sharding in (ours, theirs) if any(sharding.dimensions) or sharding.mesh.device_ids}
        if len(meshes) > 1 or ours.unreduced != theirs.unreduced or len(ours.dimensions) != len(theirs.dimensions):
            return None

        # Each dimension takes the longer list of axes. An open dimension must be a prefix of that, a closed one equal.
        joined = tuple(max(pair, key=len) for pair in zip(ours.dimensions, theirs.dimensions, strict=True))
        for side in (self, other):
            for index, axes in enumerate(side.sharding.dimensions):
                if axes != (joined[index][: len(axes)] if index in side.open_dimensions else joined[index]):
                    return None
        # No axis may end up on two dimensions.
        if not all(a.is_independent_of(b) for a, b in itertools.combinations(itertools.chain(*joined), 2)):
            return None
        mesh = meshes.pop() if meshes else ours.mesh
        return _OpenSharding(MeshSharding(mesh, joined, ours.unreduced), self.open_dimensions & other.open_dimensions)


@dataclass(frozen=True)
class _GspmdMember:
    """One tensor that an `mhlo.sharding` puts in a shard group."""

    site: AttributeSite
    """Where the attribute is."""
    leaf_index: int
    """Which element of the attribute describes this tensor, if that is a tuple sharding."""
    sharding: Sharding
    """The tensor's sharding, without its shard group."""
    shape: tuple[int, ...]
    is_shard_as: bool
    """Whether the tensor must follow the group (`shard_as`), or only takes it as a hint (`shard_like`)."""

    @property
    def states_sharding(self) -> bool:
        """Whether the member requires anything: it is neither `{unknown}`, nor replicated with every dimension open."""
        is_all_open = 0 < len(self.site.open_dimensions()) == len(self.shape)
        return self.sharding.kind != "unknown" and not (is_all_open and self.sharding.kind == "replicated")


def _resolve_gspmd_groups(ops: list[ir.OpView], shardings: ModuleShardings, run: Run) -> None:
    """Resolve the groups in the `mhlo.sharding` attributes of `ops`. All checks come before the first change."""
    changes = []
    for group_id, members in _find_gspmd_groups(ops).items():
        common = _common_gspmd_sharding(group_id, members, shardings)
        if common is None:
            run.left_alone(members[0].site.op, f"nothing determines the sharding of group {group_id}")
            continue
        for member in members:
            keeps_its_own = member.states_sharding and not member.is_shard_as
            if member.sharding == common or keeps_its_own or is_opted_out(member.site.op):
                continue
            if faults := common.faults(member.shape):
                message = f"{member.site} cannot take {common} from group {group_id}: {faults[0]}"
                if member.is_shard_as:
                    raise PassError(member.site.anchor, message)
                run.left_alone(member.site.op, message)
            else:
                changes.append((group_id, member, common))

    for group_id, member, common in changes:
        run.rewrote(member.site.op, f"{member.site} takes {common} from group {group_id}")
        _set_gspmd_sharding(member, common.shard_as(group_id) if member.is_shard_as else common.shard_like(group_id))


def _find_gspmd_groups(ops: list[ir.OpView]) -> dict[int, list[_GspmdMember]]:
    """Return the members of each group by its id, with function arguments first. A malformed sharding is an error."""
    groups: dict[int, list[_GspmdMember]] = defaultdict(list)
    # The order matters because the first `shard_like` member that states a sharding may decide its group's.
    for site in sorted(sites_with_attribute(MHLO_SHARDING, ops), key=lambda site: site.part != "argument"):
        try:
            leaves = site.sharding()._leaves
        except ShardingError as error:
            raise PassError(site.anchor, f"invalid sharding of {site}: {error}") from None
        for index, (leaf, leaf_type) in enumerate(zip(leaves, leaf_types(site.types), strict=False)):
            if leaf.shard_group:
                relation, group_id = leaf.shard_group
                member = _GspmdMember(
                    site, index, leaf.without_shard_group(), shape_of(leaf_type), is_shard_as=relation == "shard_as"
                )
                groups[group_id].append(member)
    return groups


def _common_gspmd_sharding(group_id: int, members: list[_GspmdMember], shardings: ModuleShardings) -> Sharding | None:
    """Return the sharding of a group, or None if nothing determines it. Raise if `shard_as` members conflict.

    It comes from the `shard_as` members that state one, or else from the first `shard_like` member that does, or else
    from propagation.
    """
    stating = [member for member in members if member.states_sharding]
    if binding := [member for member in stating if member.is_shard_as]:
        common = binding[0].sharding
        open_dimensions = frozenset(binding[0].site.open_dimensions())
        for member in binding[1:]:
            joined = _join_gspmd(common, open_dimensions, member)
            if joined is None:
                others = f"{common} of {binding[0].site}"
                message = f"{member.site} has {member.sharding}, which conflicts with {others} in group {group_id}"
                raise PassError(member.site.anchor, message)
            common, open_dimensions = joined
        return common
    if stating:
        return stating[0].sharding
    # Propagation decides only if it gives the same tiled sharding to all the members that are ops.
    results = (member.site.op.results[0] for member in members if member.site.part == "op")
    propagated = {shardings.sharding(value) for value in results}
    only = propagated.pop() if len(propagated) == 1 else None
    return only if only and only.kind == "tiled" else None


def _join_gspmd(
    common: Sharding, open_dimensions: frozenset[int], member: _GspmdMember
) -> tuple[Sharding, frozenset[int]] | None:
    """Join `common` with one more member's sharding. Return it and its open dimensions, or None on a conflict."""
    member_open_dimensions = frozenset(member.site.open_dimensions())
    if member.sharding == common:
        return common, open_dimensions & member_open_dimensions
    # Open dimensions are joined in terms of mesh axes.
    try:
        first = common._to_any_mesh_sharding(rank=len(member.shape), meshes=[])
        second = member.sharding._to_any_mesh_sharding(rank=len(member.shape), meshes=[])
    except ShardingError:
        return None
    joined = _OpenSharding(first, open_dimensions).join(_OpenSharding(second, member_open_dimensions))
    return (Sharding._from_mesh_sharding(joined.sharding), joined.open_dimensions) if joined else None


def _set_gspmd_sharding(member: _GspmdMember, sharding: Sharding) -> None:
    """Write `sharding` into the member's attribute, and close its dimensions. Its metadata and other leaves stay."""
    sharding = sharding.with_metadata(*member.sharding.metadata)
    stated = member.site.sharding()
    if stated.kind == "tuple":
        elements = list(stated.elements)
        elements[member.leaf_index] = sharding
        sharding = Sharding.tuple_of(elements)
    member.site.set(MHLO_SHARDING, ir.StringAttr.get(sharding.to_text()))
    # A `@Sharding` call lists its open dimensions in its `backend_config`, so clearing that closes them.
    if member.site.open_dimensions():
        member.site.set("backend_config", ir.StringAttr.get(""))


def _resolve_shardy_groups(ops: list[sdy.ShardingGroupOp], shardings: ModuleShardings, run: Run) -> None:
    """Put a sharding constraint on each member that does not state all of its group's sharding yet.

    All checks come before the first change.
    """

    def stated_sharding(op: sdy.ShardingGroupOp) -> _OpenSharding | None:
        if (attribute := sdy_sharding_of(op.input)) is None:
            return None
        entries = map(sdy.DimensionShardingAttr, sdy.TensorShardingAttr(attribute).dimension_shardings)
        open_dimensions = frozenset(index for index, entry in enumerate(entries) if not entry.is_closed)
        return _OpenSharding(MeshSharding.read(attribute, shardings.meshes), open_dimensions)

    def to_attribute(stated: _OpenSharding) -> ir.Attribute:
        return stated.sharding.attribute(shardings.meshes, stated.open_dimensions)

    changes = []
    for group in _merge_overlapping_groups(ops):
        group_id = group[0].group_id.value
        own_shardings = {op: stated_sharding(op) for op in group}
        if misfits := [op for op in group if op.input.type.shape != group[0].input.type.shape]:
            raise PassError(
                misfits[0], f"group {group_id} holds both {group[0].input.type} and {misfits[0].input.type}"
            )
        stating = [(op, stated) for op, stated in own_shardings.items() if stated]
        if not stating:
            run.left_alone(group[0], f"no member of group {group_id} states a sharding")
            continue
        if any(stated.sharding.unreduced for _, stated in stating):
            run.left_alone(group[0], f"a member of group {group_id} is unreduced")
            continue
        _, common = stating[0]
        for op, stated in stating[1:]:
            if (joined := common.join(stated)) is None:
                message = f"this member has {to_attribute(stated)}, which conflicts with {to_attribute(common)}"
                raise PassError(op, f"{message} in group {group_id}")
            common = joined
        # A member is outdated if the group's sharding adds anything to its own. The keys are the values, so that a
        # value with several group ops gets one constraint.
        outdated = {op.input: op for op, stated in own_shardings.items() if not stated or stated.join(common) != stated}
        changes += [(op, to_attribute(common)) for op in outdated.values()]

    for op, attribute in changes:
        run.rewrote(op, f"this member takes {attribute} from group {op.group_id.value}")
        value = op.input
        if isinstance(value.owner, ir.Block):
            after_definition = ir.InsertionPoint.at_block_begin(value.owner)
        else:
            after_definition = ir.InsertionPoint.after(value.owner)
        with after_definition, op.location:
            constraint = sdy.ShardingConstraintOp(value, attribute)
        value.replace_all_uses_except(constraint.result, constraint.operation)


def _merge_overlapping_groups(ops: list[sdy.ShardingGroupOp]) -> list[list[sdy.ShardingGroupOp]]:
    """Return the ops of each group, in program order. Groups that share a value count as one."""
    # This is a union-find over group ids.
    parents: dict[int, int] = {}

    def find_root(group_id: int) -> int:
        while (parent := parents.setdefault(group_id, group_id)) != group_id:
            parents[group_id] = parents[parent]  # Shorten the path for the next search.
            group_id = parent
        return group_id

    first_group: dict[ir.Value, int] = {}
    for op in ops:
        earlier_root = find_root(first_group.setdefault(op.input, op.group_id.value))
        parents[find_root(op.group_id.value)] = earlier_root
    groups = defaultdict(list)
    for op in ops:
        groups[find_root(op.group_id.value)].append(op)
    return list(groups.values())
