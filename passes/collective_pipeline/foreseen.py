"""The collectives that XLA's partitioner will add to a loop, other than the sums that the rewrites know."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import is_numeric, is_op, short_name
from hlopass.dialect_utils.sharding.manual_region import BORDER, Devices
from hlopass.dialect_utils.sharding.mesh import Axes, MeshSharding
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import IndexMap
from hlopass.passes.collective_pipeline.draft import Draft
from hlopass.passes.collective_pipeline.sites import GATHERS
from hlopass.passes.lib.sharding_rules import layout, rule_for
from hlopass.passes.lib.sharding_rules.rule import NoRuleError

# Their operands reach the ops inside them as they are.
_HOLDERS = {"while", "case", "if", "optimization_barrier", "func.call", "composite", "sdy.manual_computation"}


class Need(NamedTuple):
    cause: str
    is_sum: bool = False
    gathered: tuple[int, MeshSharding] | None = None
    """An operand by its number, and the sharding in which it would fit the op."""


class Foresight:
    """It asks about the module as it came in."""

    def __init__(self, module: ir.Module, shardings: ModuleShardings) -> None:
        self._shardings, self.constants = shardings, Constants(CallGraph(module))
        self._gathers: list[tuple[int, MeshSharding]] = []

    def is_sharded(self, value: ir.Value, axis: int | None = None) -> bool:
        counts = self._shardings.shard_counts(value) or [1] * value.type.rank
        return max(counts, default=1) > 1 if axis is None else counts[axis] > 1

    def is_zero(self, value: ir.Value) -> bool:
        return self.constants.uniform(value) == 0

    def needs(self, op: ir.OpView) -> Iterator[Need]:
        if not len(op.results) or not len(op.operands) or short_name(op) in _HOLDERS or BORDER in op.attributes:
            return
        for site in self._shardings.at_call_sites(op):
            known = list(filter(None, site.operands))
            if len(known) == len(op.operands) and any(any(each.dimensions) for each in known) and site.results[0]:
                yield from self._needs(op, known, site.results[0])

    def note_gather(self, op: ir.OpView, gathered: tuple[int, MeshSharding]) -> None:
        """The mark survives copying and inlining."""
        op.attributes[GATHERS] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), len(self._gathers))
        self._gathers.append(gathered)

    def gather_weights(self, loop: Draft) -> None:
        """XLA weighs each product alone, and may move activations where the weights have been gathered anyway."""
        products = [op for op in loop.ops if is_op(op, stablehlo.DotGeneralOp)]
        gathered: dict[ir.Value, MeshSharding] = {}
        for op in (op for op in products if GATHERS in op.attributes):
            number, sharding = self._gathers[op.attributes[GATHERS].value]
            if loop.is_invariant(op.operands[number]):
                gathered.setdefault(op.operands[number], sharding)
        for op in products:
            for number, operand in enumerate(list(op.operands)):
                if whole := gathered.get(operand):
                    devices = Devices(whole.mesh, self._shardings.meshes, self._shardings.uses_gspmd)
                    with ir.InsertionPoint(op), op.location:
                        op.operands[number] = devices.constrain(Tensor(operand), whole.dimensions).value

    def _needs(self, op: ir.OpView, operands: list[MeshSharding], result: MeshSharding) -> Iterator[Need]:
        if result.unreduced or not all(map(is_numeric, (*op.operands, *op.results))):
            return
        try:
            rule = (
                layout.identity_rule(op.operands[0])
                if short_name(op) == "sdy.sharding_constraint"
                else rule_for(op, self)
            )
        except NoRuleError:
            return
        if len(rule.operands) != len(operands):
            return
        wanted: list[list[Axes]] = [[()] * len(sharding.dimensions) for sharding in operands]
        for factor in rule.factors.values():
            read = [operands[number].dimensions[axis] for number, (axis, _) in factor.operands.items()]
            axes = result.dimensions[factor.result[0]] if factor.result else min(read, key=len)
            for number, (axis, link) in factor.operands.items():
                wanted[number][axis] = axes
                if axes and link != IndexMap() and rule.has_windows:
                    yield Need("it reads cells of other shards, which change from trip to trip")
            if axes and not factor.result:
                yield Need("it reduces over a sharded dimension, and only a plain sum of alike operands can wait", True)
        for number, (sharding, dimensions) in enumerate(zip(operands, wanted, strict=True)):
            if any(axes[: len(held)] != held for held, axes in zip(sharding.dimensions, dimensions, strict=True)):
                fitting = (number, MeshSharding(sharding.mesh, tuple(dimensions)))
                cause = f"operand {number} must be gathered or sharded anew, unless XLA can do that before the loop"
                is_scatter = is_op(op, stablehlo.ScatterOp)
                yield Need(cause, is_scatter, fitting if is_op(op, stablehlo.DotGeneralOp) else None)
