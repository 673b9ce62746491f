"""The sharding of any value of a module, as the partitioner will find it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import func, sdy

from hlopass.dialect_utils._mesh import SDY_SHARDING, Axes, Mesh, MeshSharding, read_meshes

_TAG = "hlopass.id"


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
    `rule` may give an op an `#sdy.op_sharding_rule` to propagate by, in place of Shardy's own.
    """

    def __init__(self, module: ir.Module, rule: Callable[[ir.OpView], ir.Attribute | None] | None = None) -> None:
        self._module = module
        self._rule = rule

    @cached_property
    def meshes(self) -> dict[str, Mesh]:
        return read_meshes(self._module)

    @cached_property
    def partitions(self) -> int:
        attributes = self._module.operation.attributes
        if "mhlo.num_partitions" in attributes:
            return attributes["mhlo.num_partitions"].value
        return max((mesh.size for mesh in self.meshes.values()), default=1)

    @property
    def is_partitioned(self) -> bool:
        return self.partitions > 1

    def on_mesh(self, value: ir.Value) -> MeshSharding | None:
        """The sharding of `value`, or None where it is unknown or differs between call sites."""
        if not self.is_partitioned:
            return _replicated(value)
        found = self._propagated.of_value(value)
        return found[0] if len(found) == 1 else None

    def axes(self, value: ir.Value) -> tuple[Axes, ...] | None:
        """The mesh axes on each dimension of `value`, major first."""
        sharding = self.on_mesh(value)
        return None if sharding is None else sharding.dimensions

    def shard_counts(self, value: ir.Value) -> tuple[int, ...] | None:
        """Into how many shards the partitioner will cut each dimension of `value`."""
        sharding = self.on_mesh(value)
        return None if sharding is None else sharding.shard_counts

    def at_call_sites(self, op: ir.OpView) -> list[OpShardings]:
        """The distinct ways in which `op` is sharded. There is none if it is dead or nothing is known."""
        if not self.is_partitioned:
            return [OpShardings(tuple(map(_replicated, op.operands)), tuple(map(_replicated, op.results)))]
        return self._propagated.of_op(op)

    def is_local(self, op: ir.OpView) -> bool:
        """Whether each device runs `op` on the shapes that it shows: it is unsharded, or in a manual region."""
        if not self.is_partitioned:
            return True
        sites = self.at_call_sites(op)
        return bool(sites) and all(site.is_local for site in sites)

    @cached_property
    def _propagated(self) -> _Propagated:
        with self._module.context, ir.Location.unknown():
            return _Propagated(self._module, self._rule)


class _Propagated:
    """A clone after propagation. Ops are matched by a tag, because a function is copied for each way it is called."""

    def __init__(self, module: ir.Module, rule: Callable[[ir.OpView], ir.Attribute | None] | None) -> None:
        self._clone = module.operation.clone()
        self._tags: dict[ir.Operation, int] = {}
        self._copies: dict[int, list[tuple[ir.OpView, frozenset[str]]]] = defaultdict(list)
        index = ir.IntegerType.get_signless(64)
        for tag, (op, copy) in enumerate(zip(all_ops(module), all_ops(self._clone), strict=True)):
            self._tags[op.operation] = tag
            copy.attributes[_TAG] = ir.IntegerAttr.get(index, tag)
            if rule and (attribute := rule(copy)) is not None:
                copy.attributes["sdy.sharding_rule"] = attribute
            if "mhlo.sharding" in copy.attributes:
                return
        if not read_meshes(module):
            return
        try:
            passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(self._clone.operation)
        except ir.MLIRError:
            return  # Shardy refuses some valid modules, such as those with dynamic shapes. Nothing is known then.
        self._meshes = read_meshes(self._clone)
        self._collect()

    def _collect(self) -> None:
        functions = {op.sym_name.value: op for op in _children(self._clone) if isinstance(op, func.FuncOp)}
        called = {op.callee.value for op in all_ops(self._clone) if isinstance(op, func.CallOp)}
        pending = [(op, frozenset[str]()) for name, op in functions.items() if name not in called]
        seen = set()
        while pending:
            op, manual = pending.pop()
            if _TAG in op.attributes:
                self._copies[op.attributes[_TAG].value].append((op, manual))
            if isinstance(op, func.CallOp) and (op.callee.value, manual) not in seen:
                seen.add((op.callee.value, manual))
                pending.append((functions[op.callee.value], manual))
            pending += [(child, manual | _manual_axes(op)) for child in _children(op)]

    def _copies_of(self, op: ir.OpView) -> list[tuple[ir.OpView, frozenset[str]]]:
        return self._copies.get(self._tags.get(op.operation, -1), [])

    def of_op(self, op: ir.OpView) -> list[OpShardings]:
        sites = (
            OpShardings(tuple(map(self._read, copy.operands)), tuple(map(self._read, copy.results)), manual)
            for copy, manual in self._copies_of(op)
        )
        return list(dict.fromkeys(sites))

    def of_value(self, value: ir.Value) -> list[MeshSharding | None]:
        if isinstance(value.owner, ir.Block):
            block, number = value.owner, ir.BlockArgument(value).arg_number
            region = list(block.owner.regions).index(block.region)
            values = [copy.regions[region].blocks[0].arguments[number] for copy, _ in self._copies_of(block.owner)]
        else:
            values = [copy.results[ir.OpResult(value).result_number] for copy, _ in self._copies_of(value.owner)]
        if not values:  # Shardy replaces constants, constraints, calls and returns, but their users show the result.
            values = [c.operands[use.operand_number] for use in value.uses for c, _ in self._copies_of(use.owner)]
        return list(dict.fromkeys(map(self._read, values)))

    def _read(self, value: ir.Value) -> MeshSharding | None:
        attribute = sdy_sharding_of(value)
        if attribute is None:
            return _replicated(value)
        sharding = MeshSharding.read(attribute, self._meshes)
        if isinstance(value.owner, ir.Block) and (manual := _manual_axes(value.owner.owner)):
            free = (tuple(axis for axis in axes if axis.name not in manual) for axes in sharding.dimensions)
            sharding = replace(sharding, dimensions=tuple(free))
        if any(sharding.dimensions) or sharding.unreduced or (sharding.mesh.device_ids and not sharding.mesh.shape):
            return sharding
        return _replicated(value)


def sdy_sharding_of(value: ir.Value) -> ir.Attribute | None:
    """The `#sdy.sharding` that the IR states for `value`."""
    if isinstance(value.owner, ir.Block):
        op, number = value.owner.owner, ir.BlockArgument(value).arg_number
        if isinstance(op, func.FuncOp):
            attributes = ir.DictAttr(op.attributes["arg_attrs"][number]) if "arg_attrs" in op.attributes else {}
            return attributes[SDY_SHARDING] if SDY_SHARDING in attributes else None  # noqa: SIM401
        name = SDY_SHARDING if op.operation.name == "stablehlo.while" else "in_shardings"
    else:
        op, number = value.owner, ir.OpResult(value).result_number
        name = SDY_SHARDING
        if op.operation.name.startswith("sdy."):
            for single in ("sharding", "out_sharding"):
                if single in op.attributes:
                    return op.attributes[single]
            name = "out_shardings" if "out_shardings" in op.attributes else name
    return sdy.TensorShardingPerValueAttr(op.attributes[name]).shardings[number] if name in op.attributes else None


def all_ops(root: ir.Module | ir.OpView) -> list[ir.OpView]:
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op.opview)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit)
    return found


def _children(op: ir.OpView) -> Iterator[ir.OpView]:
    return (child for region in op.regions for block in region.blocks for child in block.operations)


def _manual_axes(op: ir.OpView) -> frozenset[str]:
    if op.operation.name != "sdy.manual_computation":
        return frozenset()
    axes = sdy.ManualAxesAttr(op.attributes["manual_axes"])
    return frozenset(axes[index] for index in range(len(axes)))


def _replicated(value: ir.Value) -> MeshSharding:
    return MeshSharding(Mesh(), ((),) * (value.type.rank if isinstance(value.type, ir.RankedTensorType) else 0))
