"""Running Shardy's propagation on a clone of a module, and finding the original's ops in the result."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func, sdy

from hlopass.dialect_utils.ir.ops import nested_ops, terminator_operands
from hlopass.dialect_utils.sharding.annotations import (
    MHLO_SHARDING,
    defined_values,
    places_with,
    sdy_sharding_of,
    shape_of,
)
from hlopass.dialect_utils.sharding.doubts import conflicts, doubtful_losses, with_followers
from hlopass.dialect_utils.sharding.flatten_calls import STANDS_FOR, TAG, flatten_calls
from hlopass.dialect_utils.sharding.gspmd import manual_values, translate_to_shardy
from hlopass.dialect_utils.sharding.mesh import SDY_SHARDING, Mesh, MeshSharding, merge_axes, read_meshes
from hlopass.dialect_utils.sharding.simplified import simplify
from hlopass.dialect_utils.sharding.tiles import ShardingError
from hlopass.dialect_utils.sharding.value import Sharding

Rule = Callable[[ir.OpView], "ir.Attribute | None"]
# An argument or a result of the entry point, with its number.
EntryPlace = tuple[Literal["argument", "result"], int]


@dataclass(frozen=True, slots=True)
class _ManualScope:
    """The axes that are manual at some point of a program."""

    mesh: Mesh | None = None
    manual: frozenset[str] = frozenset()


class Propagated:
    """A clone after propagation. Ops are matched by a tag, because a function is copied for each way it is called."""

    def __init__(self, module: ir.Module, partitions: int, rule: Rule | None, *, on_accelerator: bool) -> None:
        self._on_accelerator = on_accelerator
        self._clone = module.operation.clone(ip=False)
        self._tags: dict[ir.Operation, int] = {}
        self._copies: dict[int, list[tuple[ir.OpView, _ManualScope]]] = defaultdict(list)
        self._stand_ins: dict[tuple[int, int], list[tuple[ir.Value, _ManualScope]]] = defaultdict(list)
        ops = nested_ops(self._clone)
        index = ir.IntegerType.get_signless(64)
        for tag, (op, copy) in enumerate(zip(nested_ops(module), ops, strict=True)):
            self._tags[op.operation] = tag
            copy.attributes[TAG] = ir.IntegerAttr.get(index, tag)
            if (attribute := (rule and rule(copy)) or _chlo_rule(copy)) is not None:
                copy.attributes["sdy.sharding_rule"] = attribute
        places = list(places_with(MHLO_SHARDING, ops))
        self.uses_gspmd, self.succeeded = bool(places), False
        if places and (read_meshes(module) or any(places_with(SDY_SHARDING, ops))):
            return  # Which partitioner XLA takes for a mix is its own affair.
        try:
            if places:
                translate_to_shardy(self._clone, places, partitions)
            if not flatten_calls(self._clone):
                return
            if not places:
                simplify(self._clone)
            self._clone.verify()
            passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(self._clone.operation)
        except (ir.MLIRError, ShardingError):
            return  # Shardy refuses some valid modules, such as those with dynamic shapes. Nothing is known then.
        ops = nested_ops(self._clone)
        self._meshes = read_meshes(self._clone)
        self._gspmd_manual = manual_values(ops) if places else {}
        self._collect(ops)
        self.succeeded = True

    def _collect(self, ops: list[ir.OpView]) -> None:
        functions = {op.sym_name.value: op for op in _children(self._clone) if isinstance(op, func.FuncOp)}
        called = {op.callee.value for op in ops if isinstance(op, func.CallOp)}
        pending = [(op, _ManualScope()) for name, op in functions.items() if name not in called]
        seen = set()
        while pending:
            op, region = pending.pop()
            if TAG in op.attributes:
                self._copies[op.attributes[TAG].value].append((op, region))
            if STANDS_FOR in op.attributes:
                tag, number = op.attributes[STANDS_FOR]
                self._stand_ins[tag, number].append((op.results[0], region))
            if isinstance(op, func.CallOp) and op.callee.value in functions and (op.callee.value, region) not in seen:
                seen.add((op.callee.value, region))
                pending.append((functions[op.callee.value], region))
            inner = self._inside(op, region)
            pending += [(child, inner) for child in _children(op)]

    def _inside(self, op: ir.OpView, outer: _ManualScope) -> _ManualScope:
        if op.operation.name != "sdy.manual_computation":
            return outer
        stated = map(sdy_sharding_of, defined_values(op))
        mesh = next((MeshSharding.read(attribute, self._meshes).mesh for attribute in stated), outer.mesh)
        axes = sdy.ManualAxesAttr(op.attributes["manual_axes"])
        return _ManualScope(mesh, outer.manual | {axes[index] for index in range(len(axes))})

    def copies_of(self, op: ir.OpView) -> list[tuple[ir.OpView, _ManualScope]]:
        return self._copies.get(self._tags.get(op.operation, -1), [])

    def copies_of_value(self, value: ir.Value) -> list[tuple[ir.Value, _ManualScope]]:
        if isinstance(block := value.owner, ir.Block):
            owner, number = block.owner, ir.BlockArgument(value).arg_number
            index = list(owner.regions).index(block.region)
            copies = self.copies_of(owner)
            found = [(op.regions[index].blocks[0].arguments[number], self._inside(op, at)) for op, at in copies]
        else:
            owner, number = value.owner, ir.OpResult(value).result_number
            found = [(op.results[number], at) for op, at in self.copies_of(owner)]
        found += self._stand_ins.get((self._tags.get(owner.operation, -1), number), [])
        # Where Shardy has replaced the op that defines a value, its users show what became of it.
        return found or [
            (op.operands[use.operand_number], at) for use in value.uses for op, at in self.copies_of(use.owner)
        ]

    def read(self, value: ir.Value) -> MeshSharding | None:
        while not isinstance(value.owner, ir.Block) and STANDS_FOR in value.owner.attributes:
            value = value.owner.operands[0]
        if not self._gspmd_manual.get(value, True):
            return None
        if (attribute := sdy_sharding_of(value)) is None:
            return replicated(value)
        sharding = MeshSharding.read(attribute, self._meshes)
        if isinstance(value.owner, ir.Block) and (manual := self._inside(value.owner.owner, _ManualScope()).manual):
            free = (tuple(axis for axis in axes if axis.name not in manual) for axes in sharding.dimensions)
            sharding = replace(sharding, dimensions=tuple(free))
        if sharding.mesh.device_ids and not sharding.mesh.shape:
            return replace(replicated(value), mesh=sharding.mesh)
        return sharding if any(sharding.dimensions) or sharding.unreduced else replicated(value)

    @cached_property
    def in_doubt(self) -> set[ir.Value]:
        """The values of the clone that XLA may shard along more axes than propagation has found."""
        ops = nested_ops(self._clone) if self.succeeded else []
        return with_followers(doubtful_losses(ops, self.read, on_accelerator=self._on_accelerator))

    @cached_property
    def contested(self) -> set[ir.Value]:
        """The values of the clone whose sharding depends on how a conflict is settled."""
        return with_followers(conflicts(nested_ops(self._clone) if self.succeeded else [], self.read))

    def entry_shardings(self, *, with_doubtful: bool) -> dict[EntryPlace, MeshSharding]:
        """Shardy has already dropped the axes that do not divide an argument or a result."""
        main = ir.SymbolTable(self._clone.operation)["main"]
        found: dict[EntryPlace, MeshSharding] = {}
        for number, value in enumerate(main.arguments):
            found["argument", number] = self.read(value) or replicated(value)
        results = terminator_operands(main.entry_block)
        listed = main.attributes["res_attrs"] if "res_attrs" in main.attributes else [{}] * len(results)
        for number, (value, attributes) in enumerate(zip(results, listed, strict=True)):
            if with_doubtful or (value not in self.in_doubt and value not in self.contested):
                attribute = attributes[SDY_SHARDING] if SDY_SHARDING in attributes else None  # noqa: SIM401
                sharding = replicated(value) if attribute is None else MeshSharding.read(attribute, self._meshes)
                found["result", number] = (
                    sharding if any(sharding.dimensions) or sharding.unreduced else replicated(value)
                )
        return found

    def read_in_full(self, value: ir.Value, region: _ManualScope) -> Sharding | None:
        if (sharding := self.read(value)) is None:
            return None
        if value in self._gspmd_manual:
            return Sharding.manual()
        if region.mesh is None:
            return Sharding._from_mesh(sharding)
        manual = merge_axes(region.mesh.axis(name) for name, _ in region.mesh.shape if name in region.manual)
        return Sharding._from_mesh(replace(sharding, mesh=region.mesh), manual)


def _chlo_rule(op: ir.OpView) -> ir.Attribute | None:
    """Carries shardings through `jnp.square`, `erf` and their like, which XLA expands before Shardy sees them."""
    if not op.operation.name.startswith("chlo.") or len(op.results) != 1 or not len(op.operands):
        return None
    kind = op.results[0].type
    if not isinstance(kind, ir.RankedTensorType) or not kind.has_static_shape:
        return None
    if any(kind != operand.type for operand in op.operands) or "dot" in op.operation.name:
        return None
    same = sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([axis]) for axis in range(kind.rank)])
    return sdy.OpShardingRuleAttr.get(kind.shape, [same] * len(op.operands), [same])


def _children(op: ir.OpView) -> Iterator[ir.OpView]:
    return (child for region in op.regions for block in region.blocks for child in block.operations)


def replicated(value: ir.Value) -> MeshSharding:
    return MeshSharding(Mesh(), ((),) * len(shape_of(value.type)))
