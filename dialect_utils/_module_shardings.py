"""The sharding of any value of a module, as the partitioner will find it."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func, sdy

from hlopass.dialect_utils._annotations import (
    MHLO_SHARDING,
    place_of,
    places_with,
    sdy_sharding_of,
    shape_of,
)
from hlopass.dialect_utils._calls import nested_ops
from hlopass.dialect_utils._gspmd import manual_values, translate_to_shardy
from hlopass.dialect_utils._mesh import SDY_SHARDING, Axes, Mesh, MeshSharding, merge_axes, read_meshes
from hlopass.dialect_utils._sharding import Sharding
from hlopass.dialect_utils._sharding_convert import from_mesh
from hlopass.dialect_utils._tiles import ShardingError

_TAG = "hlopass.id"
_Rule = Callable[[ir.OpView], "ir.Attribute | None"]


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
    `rule` may give an op an `#sdy.op_sharding_rule` to propagate by, in place of Shardy's own.
    """

    def __init__(self, module: ir.Module, rule: _Rule | None = None) -> None:
        self._module = module
        self._rule = rule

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
    def uses_gspmd(self) -> bool:
        """Whether the module's shardings are `mhlo.sharding` text."""
        return self._propagated.uses_gspmd

    def on_mesh(self, value: ir.Value) -> MeshSharding | None:
        """The sharding of `value`, or None where it is unknown or differs between call sites."""
        if not self.is_partitioned:
            return _replicated(value)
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

    def at_call_sites(self, op: ir.OpView) -> list[OpShardings]:
        """The distinct ways in which `op` is sharded. There is none if it is dead or nothing is known."""
        if not self.is_partitioned:
            return [OpShardings(tuple(map(_replicated, op.operands)), tuple(map(_replicated, op.results)))]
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
    def _propagated(self) -> _Propagated:
        with self._module.context, ir.Location.unknown():
            return _Propagated(self._module, self.partitions, self._rule)


@dataclass(frozen=True, slots=True)
class _Region:
    """The axes that are manual at some point of a program."""

    mesh: Mesh | None = None
    manual: frozenset[str] = frozenset()


class _Propagated:
    """A clone after propagation. Ops are matched by a tag, because a function is copied for each way it is called."""

    def __init__(self, module: ir.Module, partitions: int, rule: _Rule | None) -> None:
        self._clone = module.operation.clone(ip=False)
        self._tags: dict[ir.Operation, int] = {}
        self._copies: dict[int, list[tuple[ir.OpView, _Region]]] = defaultdict(list)
        ops = nested_ops(self._clone)
        index = ir.IntegerType.get_signless(64)
        for tag, (op, copy) in enumerate(zip(nested_ops(module), ops, strict=True)):
            self._tags[op.operation] = tag
            copy.attributes[_TAG] = ir.IntegerAttr.get(index, tag)
            if rule and (attribute := rule(copy)) is not None:
                copy.attributes["sdy.sharding_rule"] = attribute
        places = list(places_with(MHLO_SHARDING, ops))
        self.uses_gspmd = bool(places)
        if places and (read_meshes(module) or any(places_with(SDY_SHARDING, ops))):
            return  # Which partitioner XLA takes for a mix is its own affair.
        try:
            if places:
                translate_to_shardy(self._clone, places, partitions)
                self._clone.verify()
            passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(self._clone.operation)
        except (ir.MLIRError, ShardingError):
            return  # Shardy refuses some valid modules, such as those with dynamic shapes. Nothing is known then.
        ops = nested_ops(self._clone)
        self._meshes = read_meshes(self._clone)
        self._gspmd_manual = manual_values(ops) if places else {}
        self._collect(ops)

    def _collect(self, ops: list[ir.OpView]) -> None:
        functions = {op.sym_name.value: op for op in _children(self._clone) if isinstance(op, func.FuncOp)}
        called = {op.callee.value for op in ops if isinstance(op, func.CallOp)}
        pending = [(op, _Region()) for name, op in functions.items() if name not in called]
        seen = set()
        while pending:
            op, region = pending.pop()
            if _TAG in op.attributes:
                self._copies[op.attributes[_TAG].value].append((op, region))
            if isinstance(op, func.CallOp) and op.callee.value in functions and (op.callee.value, region) not in seen:
                seen.add((op.callee.value, region))
                pending.append((functions[op.callee.value], region))
            inner = self._inside(op, region)
            pending += [(child, inner) for child in _children(op)]

    def _inside(self, op: ir.OpView, outer: _Region) -> _Region:
        if op.operation.name != "sdy.manual_computation":
            return outer
        stated = map(sdy_sharding_of, defined_values(op))
        mesh = next((MeshSharding.read(attribute, self._meshes).mesh for attribute in stated), outer.mesh)
        axes = sdy.ManualAxesAttr(op.attributes["manual_axes"])
        return _Region(mesh, outer.manual | {axes[index] for index in range(len(axes))})

    def copies_of(self, op: ir.OpView) -> list[tuple[ir.OpView, _Region]]:
        return self._copies.get(self._tags.get(op.operation, -1), [])

    def copies_of_value(self, value: ir.Value) -> list[tuple[ir.Value, _Region]]:
        if isinstance(value.owner, ir.Block):
            block, number = value.owner, ir.BlockArgument(value).arg_number
            index = list(block.owner.regions).index(block.region)
            copies = self.copies_of(block.owner)
            found = [(op.regions[index].blocks[0].arguments[number], self._inside(op, at)) for op, at in copies]
        else:
            found = [(op.results[ir.OpResult(value).result_number], at) for op, at in self.copies_of(value.owner)]
        # Where Shardy has replaced the op that defines a value, its users show what became of it.
        return found or [
            (op.operands[use.operand_number], at) for use in value.uses for op, at in self.copies_of(use.owner)
        ]

    def read(self, value: ir.Value) -> MeshSharding | None:
        if not self._gspmd_manual.get(value, True):
            return None
        if (attribute := sdy_sharding_of(value)) is None:
            return _replicated(value)
        sharding = MeshSharding.read(attribute, self._meshes)
        if isinstance(value.owner, ir.Block) and (manual := self._inside(value.owner.owner, _Region()).manual):
            free = (tuple(axis for axis in axes if axis.name not in manual) for axes in sharding.dimensions)
            sharding = replace(sharding, dimensions=tuple(free))
        if sharding.mesh.device_ids and not sharding.mesh.shape:
            return replace(_replicated(value), mesh=sharding.mesh)
        return sharding if any(sharding.dimensions) or sharding.unreduced else _replicated(value)

    def read_in_full(self, value: ir.Value, region: _Region) -> Sharding | None:
        if (sharding := self.read(value)) is None:
            return None
        if value in self._gspmd_manual:
            return Sharding.manual()
        if region.mesh is None:
            return from_mesh(sharding)
        manual = merge_axes(region.mesh.axis(name) for name, _ in region.mesh.shape if name in region.manual)
        return from_mesh(replace(sharding, mesh=region.mesh), manual)


def defined_values(op: ir.OpView) -> list[ir.Value]:
    """The results of `op`, and then the arguments of its regions."""
    return [*op.results, *(argument for region in op.regions for block in region for argument in block.arguments)]


def _children(op: ir.OpView) -> Iterator[ir.OpView]:
    return (child for region in op.regions for block in region.blocks for child in block.operations)


def _replicated(value: ir.Value) -> MeshSharding:
    return MeshSharding(Mesh(), ((),) * len(shape_of(value.type)))
