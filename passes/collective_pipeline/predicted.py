"""Predict the collectives that XLA's partitioner will add to a loop, beyond the sharded sums that the rewrites know.

A *sharded sum* is an op that sums over a sharded dimension, and `partial_sums.py` moves its all-reduce. No rewrite can
move the other collectives, so a prediction mainly becomes a remark, which tells the user why the loop still
communicates. It compares an op's propagated shardings with its sharding rule, from `passes/lib/sharding_rules/`.

One kind of prediction also changes the IR: see `CollectivePredictor.reuse_gathered_weights`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import is_numeric, is_op, short_name
from hlopass.dialect_utils.sharding.manual_region import REGION_BORDER, MeshContext
from hlopass.dialect_utils.sharding.mesh import Axes, MeshSharding
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import IndexMap
from hlopass.passes.collective_pipeline.draft import Draft
from hlopass.passes.collective_pipeline.sites import GATHER_MARK
from hlopass.passes.lib.sharding_rules import layout, rule_for
from hlopass.passes.lib.sharding_rules.rule import NoRuleError

# These ops only pass their operands on, so any collective belongs to the ops that then read them.
_FORWARDING_OPS = {"while", "case", "if", "optimization_barrier", "func.call", "composite", "sdy.manual_computation"}


class PredictedGather(NamedTuple):
    """An operand of a product that must be gathered or resharded, with the sharding in which it would fit the op."""

    operand_index: int
    sharding: MeshSharding


class PredictedCollective(NamedTuple):
    """A collective that the partitioner is expected to add to an op."""

    cause: str
    """Why it is needed, as the end of a remark."""
    may_be_sharded_sum: bool = False
    """Whether the caller should drop this prediction if the op is a sharded sum, whose all-reduce it then describes."""
    gather: PredictedGather | None = None
    """This is set only for a `dot_general` whose operand does not fit."""


class CollectivePredictor:
    """Predicts the collectives of the ops of a module as it came in.

    `constants` and the two methods that begin with `is_` are the facts that a sharding rule may ask for.
    """

    def __init__(self, module: ir.Module, shardings: ModuleShardings) -> None:
        self.constants = Constants(CallGraph(module))
        self._shardings = shardings
        self._gathers: list[PredictedGather] = []

    def is_sharded(self, value: ir.Value, axis: int | None = None) -> bool:
        """Return whether `value` is sharded along the dimension `axis`, or along any if that is None."""
        counts = self._shardings.shard_counts(value) or [1] * value.type.rank
        return max(counts, default=1) > 1 if axis is None else counts[axis] > 1

    def is_zero(self, value: ir.Value) -> bool:
        """Return whether `value` is known to hold only zeros."""
        return self.constants.uniform(value) == 0

    def predict(self, op: ir.OpView) -> Iterator[PredictedCollective]:
        """Yield the collectives that `op` will need, perhaps with repeats. Unknown shardings give no prediction."""
        if (
            not len(op.results)
            or not len(op.operands)
            or short_name(op) in _FORWARDING_OPS
            # Such an op pads or crops a tensor at the border of a region, which moves no data between devices.
            or REGION_BORDER in op.attributes
        ):
            return
        for site in self._shardings.at_call_sites(op):
            operands = [sharding for sharding in site.operands if sharding is not None]
            result = site.results[0]
            has_sharded_operand = any(any(sharding.dimensions) for sharding in operands)
            if len(operands) == len(op.operands) and has_sharded_operand and result is not None:
                yield from self._predict_from_rule(op, operands, result)

    def mark_gather(self, op: ir.OpView, gather: PredictedGather) -> None:
        """Remember that the product `op` needs `gather`, by a mark that survives copying and inlining."""
        op.attributes[GATHER_MARK] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), len(self._gathers))
        self._gathers.append(gather)

    def reuse_gathered_weights(self, loop: Draft) -> None:
        """Where one product of the loop needs an invariant operand gathered, make all products read it gathered.

        XLA decides for each product alone. It may move the activations to a sharded weight for one product, although it
        has gathered that weight for another anyway. A sharding constraint on each use prevents that.
        """
        products = [op for op in loop.ops if is_op(op, stablehlo.DotGeneralOp)]
        gathered: dict[ir.Value, MeshSharding] = {}
        for op in products:
            if GATHER_MARK in op.attributes:
                gather = self._gathers[op.attributes[GATHER_MARK].value]
                weight = op.operands[gather.operand_index]
                if loop.is_invariant(weight):
                    gathered.setdefault(weight, gather.sharding)
        for op in products:
            for index, operand in enumerate(list(op.operands)):
                if sharding := gathered.get(operand):
                    devices = MeshContext(sharding.mesh, self._shardings.meshes, self._shardings.uses_gspmd)
                    with ir.InsertionPoint(op), op.location:
                        op.operands[index] = devices.constrain(Tensor(operand), sharding.dimensions).value

    def _predict_from_rule(
        self, op: ir.OpView, operands: list[MeshSharding], result: MeshSharding
    ) -> Iterator[PredictedCollective]:
        """Yield the collectives that `op` needs with these shardings. An op without a rule gives no prediction."""
        if result.unreduced or not all(map(is_numeric, (*op.operands, *op.results))):
            return
        is_constraint = short_name(op) == "sdy.sharding_constraint"
        try:
            rule = layout.identity_rule(op.operands[0]) if is_constraint else rule_for(op, self)
        except NoRuleError:
            return
        # A rule may drop some of the op's operands. Its operand indices then do not match the list of shardings.
        if len(rule.operands) != len(operands):
            return

        # Find the sharding that the op requires of each operand. A factor is one of the op's iteration dimensions. It
        # is sharded as the result is, or if it is summed, as its least sharded operand is. All else is unsharded.
        required: list[list[Axes]] = [[()] * len(sharding.dimensions) for sharding in operands]
        for factor in rule.factors.values():
            operand_axes = [operands[index].dimensions[dim] for index, (dim, _) in factor.operands.items()]
            axes = result.dimensions[factor.result.dim] if factor.result else min(operand_axes, key=len)
            for index, (dim, index_map) in factor.operands.items():
                required[index][dim] = axes
                # `IndexMap()` is the identity, with which iteration `i` reads only element `i`.
                if axes and index_map != IndexMap() and rule.has_windows:
                    yield PredictedCollective("it reads elements of other shards, which change from trip to trip")
            if axes and not factor.result:
                yield PredictedCollective(
                    "it reduces over a sharded dimension, and only a sum of equally sharded operands can be moved",
                    may_be_sharded_sum=True,
                )

        # Sharding a dimension further is only a local slice. Any other change communicates.
        for index, (sharding, dimensions) in enumerate(zip(operands, required, strict=True)):
            if all(
                wanted[: len(given)] == given for given, wanted in zip(sharding.dimensions, dimensions, strict=True)
            ):
                continue
            gather = PredictedGather(index, MeshSharding(sharding.mesh, tuple(dimensions)))
            yield PredictedCollective(
                f"operand {index} must be gathered or resharded, unless XLA can do that before the loop",
                # A scatter that is a sharded sum keeps its indices and updates where they are.
                may_be_sharded_sum=is_op(op, stablehlo.ScatterOp),
                gather=gather if is_op(op, stablehlo.DotGeneralOp) else None,
            )
