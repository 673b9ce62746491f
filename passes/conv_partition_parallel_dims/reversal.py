"""Making parallel dimensions run forwards. Reversing a sharded dimension moves every shard, so reversals cancel."""

from __future__ import annotations

from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from hlopass.dialect_utils.ir.dead_code import erase_with_producers
from hlopass.dialect_utils.ir.ops import is_opted_out
from hlopass.dialect_utils.sharding.annotations import CONSTRAINT, MHLO_SHARDING, call_target
from hlopass.dialect_utils.sharding.mesh import SDY_SHARDING
from hlopass.passes.conv_partition_parallel_dims.plan import INPUT, KERNEL, RESULT, PartitionPlan


@dataclass(frozen=True)
class Reversals:
    """`last` equals `reverse(conv(reverse(sources[0]), reverse(sources[1])))`, with `axes` for each reverse, where
    `conv` runs forwards along its parallel dimensions and along taps that are cut.
    """

    sources: tuple[ir.Value, ...]
    axes: tuple[set[int], ...]
    last: ir.OpView


def plan_reversals(op: stablehlo.ConvolutionOp, plan: PartitionPlan) -> Reversals:
    layout = plan.layout
    sources, axes, last = (op.lhs, op.rhs), (set[int](), set[int](), set[int]()), op
    if plan.parallel:
        (x, on_x), (kernel, on_kernel), (last, on_result) = _before(op.lhs), _before(op.rhs), _after(op)
        sources, axes = (x, kernel), (on_x, on_kernel, on_result)
    for index in plan.parallel:
        places = layout.input[1 + index], layout.kernel[index], layout.result[1 + index]
        flags = (*(plan.conv.windows[index].parallel() or ()), False)
        needed = [flags[role] != (places[role] in axes[role]) for role in (INPUT, KERNEL, RESULT)]
        # Reversing all three tensors changes nothing, so at most one reversal has to stay.
        for reversed_axes, place, need in zip(axes, places, needed, strict=True):
            (reversed_axes.add if need != (sum(needed) > 1) else reversed_axes.discard)(place)
    for index in plan.cut_taps:
        if plan.conv.windows[index].reversed:
            axes[KERNEL].symmetric_difference_update([layout.kernel[index]])
    return Reversals(sources, axes, last)


def erase_if_unused(last: ir.OpView, stop: list[ir.Value]) -> None:
    """Erase `last`, which is unused, and the ops that only it used, back to the values `stop`, whose ops stay."""
    erase_with_producers([last], can_erase=lambda op: not any(result in stop for result in op.results))


def _is_reverse(op: ir.OpView | ir.Block) -> bool:
    if not isinstance(op, stablehlo.ReverseOp):
        return False
    return not (is_opted_out(op) or SDY_SHARDING in op.attributes or MHLO_SHARDING in op.attributes)


def _is_constraint(op: ir.OpView | ir.Block) -> bool:
    if isinstance(op, stablehlo.CustomCallOp):
        return call_target(op) == CONSTRAINT and len(op.operands) == 1 and not op.has_side_effect
    return isinstance(op, sdy.ShardingConstraintOp)


def _before(value: ir.Value) -> tuple[ir.Value, set[int]]:
    """What `value` is a reverse of, and along which axes."""
    source, axes = value, set[int]()
    while _is_reverse(op := value.owner) or _is_constraint(op):
        value = op.operands[0]
        if _is_reverse(op):
            source, axes = value, axes.symmetric_difference(op.dimensions)
    return source, axes


def _after(op: ir.OpView) -> tuple[ir.OpView, set[int]]:
    """The reverse that is the only use of `op`, and its axes; or `op` and none."""
    user = op
    while len(uses := list(user.results[0].uses)) == 1:
        user = uses[0].owner
        if _is_reverse(user):
            return user, set(user.dimensions)
        if not _is_constraint(user):
            break
    return op, set()
