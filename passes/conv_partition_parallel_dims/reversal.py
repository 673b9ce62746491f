"""Making a convolution run forwards along its parallel dimensions, with as few reverses as possible.

Along a *parallel dimension*, each output reads only its own input and its own tap. In some encodings of one, a tensor
*runs backwards*: output `i` of `n` reads input or tap `n - 1 - i`. The local convolution always runs forwards, so
`build.py` reverses such a tensor outside the region. But reversing a sharded dimension moves every shard to another
device, so this file cancels those reverses against the ones that the program has next to the op.

The *roles* `INPUT`, `KERNEL` and `RESULT` index each tuple that has an entry for each of the three tensors.
"""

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
    """The reverses to build around a convolution that runs forwards along its parallel dimensions and its sharded taps.

    With `conv` for that forward convolution, the result of `last` equals `y` in:

        x = reverse(sources[INPUT], axes[INPUT])
        kernel = reverse(sources[KERNEL], axes[KERNEL])
        y = reverse(conv(x, kernel), axes[RESULT])
    """

    sources: tuple[ir.Value, ...]
    """The input and the kernel, from before any reverses that were absorbed."""
    axes: tuple[set[int], ...]
    """For the input, the kernel and the result, the axes to reverse."""
    last: ir.OpView
    """The op whose result is replaced: the convolution, or an absorbed reverse after it."""


def plan_reversals(op: stablehlo.ConvolutionOp, plan: PartitionPlan) -> Reversals:
    """Work out which tensors of `op` must be reversed along which axes, once the reverses next to it are taken in."""
    layout = plan.layout
    sources = (op.lhs, op.rhs)
    axes = (set[int](), set[int](), set[int]())
    last = op
    if plan.parallel_dims:
        # Absorb the reverses next to the op, which may cancel its own.
        x, input_axes = _look_through_reverses(op.lhs)
        kernel, kernel_axes = _look_through_reverses(op.rhs)
        last, result_axes = _following_reverse(op)
        sources = (x, kernel)
        axes = (input_axes, kernel_axes, result_axes)

    for dim in plan.parallel_dims:
        # In a layout, the input and the result list their batch before the spatial dimensions, and the kernel does not.
        axis_in_tensor = (layout.input[1 + dim], layout.kernel[dim], layout.result[1 + dim])
        # `parallel` says whether the input and the kernel run backwards. It is never None for a parallel dimension.
        # Directions are relative to the result, so that runs forwards.
        runs_backwards = (*(plan.conv.windows[dim].parallel() or ()), False)
        # A tensor that runs backwards needs a reverse, and so does one whose reverse was absorbed. The two cancel.
        needs_reverse = [
            runs_backwards[role] != (axis_in_tensor[role] in axes[role]) for role in (INPUT, KERNEL, RESULT)
        ]
        # Reversing all three tensors along a parallel dimension changes nothing, so at most one reverse has to stay.
        if sum(needs_reverse) > 1:
            needs_reverse = [not needed for needed in needs_reverse]
        for role in (INPUT, KERNEL, RESULT):
            if needs_reverse[role]:
                axes[role].add(axis_in_tensor[role])
            else:
                axes[role].discard(axis_in_tensor[role])

    # A device cannot reverse a window of which it has only some taps, so the kernel is reversed beforehand.
    for dim in plan.tap_sharded_dims:
        if plan.conv.windows[dim].reversed:
            axes[KERNEL].symmetric_difference_update([layout.kernel[dim]])
    return Reversals(sources, axes, last)


def erase_if_unused(last: ir.OpView, stop: list[ir.Value]) -> None:
    """Erase `last`, which is unused, and the ops that only it used, back to the values `stop`, whose ops stay."""
    erase_with_producers([last], can_erase=lambda op: not any(result in stop for result in op.results))


def _is_reverse(op: ir.OpView | ir.Block) -> bool:
    """Return whether `op` is a reverse that may be absorbed: it is not opted out, and states no sharding."""
    if not isinstance(op, stablehlo.ReverseOp):
        return False
    return not (is_opted_out(op) or SDY_SHARDING in op.attributes or MHLO_SHARDING in op.attributes)


def _is_constraint(op: ir.OpView | ir.Block) -> bool:
    """Return whether `op` is a sharding constraint of either partitioner, which passes its operand on unchanged."""
    if isinstance(op, stablehlo.CustomCallOp):
        return call_target(op) == CONSTRAINT and len(op.operands) == 1 and not op.has_side_effect
    return isinstance(op, sdy.ShardingConstraintOp)


def _look_through_reverses(value: ir.Value) -> tuple[ir.Value, set[int]]:
    """Return the value that `value` is a reverse of, and the reversed axes, looking through sharding constraints.

    Several reverses are combined. With none, return `value` itself and no axes.
    """
    source = value
    axes = set[int]()
    while _is_reverse(op := value.owner) or _is_constraint(op):
        value = op.operands[0]
        if _is_reverse(op):
            source = value
            axes = axes.symmetric_difference(op.dimensions)
    return source, axes


def _following_reverse(op: ir.OpView) -> tuple[ir.OpView, set[int]]:
    """Return the reverse that is the only user of `op`, looking through sharding constraints, and its axes.

    If there is none, return `op` itself and no axes.
    """
    user = op
    while len(uses := list(user.results[0].uses)) == 1:
        user = uses[0].owner
        if _is_reverse(user):
            return user, set(user.dimensions)
        if not _is_constraint(user):
            break
    return op, set()
