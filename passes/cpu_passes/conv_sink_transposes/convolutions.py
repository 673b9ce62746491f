"""The nodes of the ops whose dimension numbers can describe any layout: convolutions and transposes."""

from __future__ import annotations

from dataclasses import replace

from jax.extend.mlir import ir

from hlopass.dialect_utils.conv.op import Layout, dimension_numbers
from hlopass.dialect_utils.ir.ops import replace_op
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu_passes.conv_sink_transposes.nodes import Coupling, LayoutNode, TensorSlot, defines, uses
from hlopass.passes.cpu_passes.conv_sink_transposes.views import (
    MovedView,
    moves_elements,
    span_of_axis,
    view_of,
)

# With fewer features than a vector has lanes, a kernel takes its vectors along the positions. On AVX2, stacks of 3x3
# layers with 4 features were 1.7 times as fast channels first, and those with 8 were 1.3 times as fast channels last.
MIN_FEATURES = 8


def is_weight_gradient(layout: Layout) -> bool:
    """Tell whether a convolution sums over the first axis of both operands, which is then its layer's batch.

    Unlike a test of sizes, this also holds for a 3x3 layer on a 2x2 image.
    """
    return layout.input[-1] == 0 and layout.kernel[-2] == 0


def convolution_node(op: ir.OpView, layout: Layout) -> LayoutNode | None:
    """Return the node of a convolution with its views, or None if it has no wide activation to move.

    The slots are activations and their cotangents. The weights and their gradient stay as they are.
    """
    if is_weight_gradient(layout):
        activations = {"input": (uses(op, 0), layout.input[0]), "kernel": (uses(op, 1), layout.kernel[-1])}
    elif layout.input[0] == 0:
        activations = {"input": (uses(op, 0), layout.input[-1]), "result": (defines(op.result), layout.result[-1])}
    else:
        return None
    slots: dict[str, TensorSlot] = {}
    views = []
    for role, (slot, feature_axis) in activations.items():
        span = span_of_axis(slot.shape, feature_axis)
        if span and span.features >= MIN_FEATURES and (view := view_of(slot.shape, span)):
            slots[role] = slot
            views.append(view)

    def adjust(*views: MovedView) -> None:
        pairs = zip(slots, views, strict=True)
        moved = {role: tuple(map(view.position, getattr(layout, role))) for role, view in pairs}
        op.attributes["dimension_numbers"] = dimension_numbers(replace(layout, **moved))  # type: ignore[arg-type]

    return LayoutNode(op, list(slots.values()), adjust, views=views) if slots else None


def transpose_node(op: ir.OpView) -> LayoutNode:
    """Return the node of a transpose. One between channels first and channels last becomes a reshape."""
    permutation = list(op.permutation)
    slots = [uses(op, 0), defines(op.result, permutation)]

    def moved_permutation(operand: MovedView, result: MovedView) -> list[int]:
        return list(map(operand.position, result.permuted(permutation)))

    def adjust(operand: MovedView, result: MovedView) -> None:
        moved = moved_permutation(operand, result)
        if moves_elements(moved, result.shape):
            op.attributes["permutation"] = ir.DenseI64ArrayAttr.get(moved)
        else:
            replace_op(op, Tensor(op.operand).reshape(result.shape).value)

    def saved_transposes(operand: MovedView, result: MovedView) -> int:
        before = moves_elements(permutation, list(slots[1].shape))
        return before - moves_elements(moved_permutation(operand, result), result.shape)

    return LayoutNode(op, slots, adjust, Coupling.LOOSE, saved_transposes=saved_transposes)
