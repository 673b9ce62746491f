"""The sharding of any value of a module, as the partitioner will find it."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import cached_property

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.ops import nested_ops
from hlopass.dialect_utils.sharding.annotations import (
    MHLO_SHARDING,
    defined_values,
    place_of,
    places_with,
    sdy_sharding_of,
)
from hlopass.dialect_utils.sharding.mesh import Axes, Mesh, MeshSharding, read_meshes
from hlopass.dialect_utils.sharding.propagation import EntryPlace, Propagated, Rule, replicated
from hlopass.dialect_utils.sharding.tiles import ShardingError
from hlopass.dialect_utils.sharding.value import Sharding


@dataclass(frozen=True, slots=True)
class OpShardings:
    """An op at one call site. `manual` names the mesh axes that the regions around it have made manual."""

    operands: tuple[MeshSharding | None, ...]
    results: tuple[MeshSharding | None, ...]
    manual: frozenset[str] = frozenset()

    @property
    def is_local(self) -> bool:
        return all(s is not None and not any(s.dimensions) and not s.unreduced for s in self.operands + self.results)


class ModuleShardings:
    """Answers for the module as it is at the first question, which runs Shardy's propagation on a clone.

    Values made after that have no answer, so ask before rewriting; the questions about an *op* stay good while
    its neighbours are replaced. Manual axes do not count: inside a manual region, shapes are already a shard's.
    A GSPMD module is read as if it had one mesh axis, `devices`, whose parts cut the dimensions.
    `rule` may give an op an `#sdy.op_sharding_rule` to propagate by, in place of Shardy's own. An accelerator's
    compiler simplifies more before it propagates, so `on_accelerator` puts more answers in doubt.
    """

    def __init__(self, module: ir.Module, rule: Rule | None = None, *, on_accelerator: bool = False) -> None:
        self._module = module
        self._rule = rule
        self._on_accelerator = on_accelerator

    @cached_property
    def meshes(self) -> dict[str, Mesh]:
        return read_meshes(self._module)

    @cached_property
    def partitions(self) -> int:
        """What the module states or, failing that, as many devices as its shardings use."""
        attributes = self._module.operation.attributes
        if "mhlo.num_partitions" in attributes and isinstance(attributes["mhlo.num_partitions"], ir.IntegerAttr):
            return attributes["mhlo.num_partitions"].value
        meshes = list(self.meshes.values())
        counts = []
        ops = [] if meshes else nested_ops(self._module)
        for place in places_with(MHLO_SHARDING, ops):
            with contextlib.suppress(ShardingError):  # sharding-verify reports it.
                leaves = place.sharding()._leaves
                counts += [leaf._tiles.size if leaf._tiles else (leaf.unique_device or 0) + 1 for leaf in leaves]
        for value in (value for op in ops for value in defined_values(op)):
            if (attribute := sdy_sharding_of(value)) is not None:
                meshes.append(MeshSharding.read(attribute, {}).mesh)
        return max([1, *counts, *(max(mesh.device_ids, default=mesh.size - 1) + 1 for mesh in meshes)])

    @property
    def is_partitioned(self) -> bool:
        return self.partitions > 1

    @property
    def is_known(self) -> bool:
        """Whether propagation could run. If it could, an op with no call site is dead."""
        return not self.is_partitioned or self._propagated.succeeded

    @property
    def uses_gspmd(self) -> bool:
        """Whether the module's shardings are `mhlo.sharding` text."""
        return self._propagated.uses_gspmd

    def on_mesh(self, value: ir.Value) -> MeshSharding | None:
        """The sharding of `value`, or None where it is unknown or differs between call sites."""
        if not self.is_partitioned:
            return replicated(value)
        found = {self._propagated.read(copy) for copy, _ in self._propagated.copies_of_value(value)}
        return found.pop() if len(found) == 1 else None

    def axes(self, value: ir.Value) -> tuple[Axes, ...] | None:
        """The mesh axes on each dimension of `value`, major first."""
        sharding = self.on_mesh(value)
        return None if sharding is None else sharding.dimensions

    def shard_counts(self, value: ir.Value) -> tuple[int, ...] | None:
        """Into how many shards the partitioner will cut each dimension of `value`."""
        sharding = self.on_mesh(value)
        return None if sharding is None else sharding.shard_counts

    def sharding(self, value: ir.Value) -> Sharding | None:
        """The full sharding of `value`, manual axes included. An `mhlo.sharding` that settles it is given as it is."""
        place, number = place_of(value) or (None, 0)
        if place and place.get(MHLO_SHARDING) is not None and not place.open_dimensions():
            stated = place.sharding()
            if stated.kind == "tuple" and len(stated.elements) == len(place.types):
                stated = stated.elements[number]
            if stated.kind != "unknown":
                return stated
        if not self.is_partitioned:
            return Sharding.replicate()
        found = {self._propagated.read_in_full(*copy) for copy in self._propagated.copies_of_value(value)}
        return found.pop() if len(found) == 1 else None

    def is_in_doubt(self, value: ir.Value) -> bool:
        """Whether XLA may shard `value` along more axes, as it simplifies some op before it that loses them here."""
        return any(copy in self._propagated.in_doubt for copy, _ in self._propagated.copies_of_value(value))

    def is_contested(self, value: ir.Value) -> bool:
        """Whether the sharding of `value` depends on a conflict, which XLA may settle otherwise than it is here."""
        return any(copy in self._propagated.contested for copy, _ in self._propagated.copies_of_value(value))

    def entry_shardings(self, *, with_doubtful: bool = False) -> dict[EntryPlace, MeshSharding]:
        """The sharding that the caller will find on each argument and result of `main`, if it is known."""
        if "main" not in ir.SymbolTable(self._module.operation) or not self.is_partitioned:
            return {}
        with self._module.context:
            return (
                self._propagated.entry_shardings(with_doubtful=with_doubtful)
                if self.is_known and not self.uses_gspmd
                else {}
            )

    def at_call_sites(self, op: ir.OpView) -> list[OpShardings]:
        """The distinct ways in which `op` is sharded. There is none if it is dead or nothing is known."""
        if not self.is_partitioned:
            return [OpShardings(tuple(map(replicated, op.operands)), tuple(map(replicated, op.results)))]
        read = self._propagated.read
        sites = (
            OpShardings(tuple(map(read, copy.operands)), tuple(map(read, copy.results)), region.manual)
            for copy, region in self._propagated.copies_of(op)
        )
        return list(dict.fromkeys(sites))

    def is_local(self, op: ir.OpView) -> bool:
        """Whether each device runs `op` on the shapes that it shows: it is unsharded, or in a manual region."""
        if not self.is_partitioned:
            return True
        sites = self.at_call_sites(op)
        return bool(sites) and all(site.is_local for site in sites)

    @cached_property
    def _propagated(self) -> Propagated:
        # What Shardy has to say about the clone is nothing that the module's author could act on.
        with self._module.context as context, ir.Location.unknown(), context.attach_diagnostic_handler(lambda _: True):
            return Propagated(self._module, self.partitions, self._rule, on_accelerator=self._on_accelerator)
