"""The nodes of the ops whose dimension numbers can describe any layout: convolutions, products and transposes."""

from __future__ import annotations

from dataclasses import replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.op import Layout, dimension_numbers
from hlopass.dialect_utils.ir.ops import is_safe_to_replace, replace_op
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu_passes.conv_sink_transposes.nodes import Coupling, LayoutNode, TensorSlot, defines, uses
from hlopass.passes.cpu_passes.conv_sink_transposes.views import (
    FeatureSpan,
    MovedView,
    span_of_axis,
    unmoved_view,
    view_of,
)

# With fewer features than a vector has lanes, a kernel takes its vectors along the positions. On AVX2, stacks of 3x3
# layers with 4 features were 1.7 times as fast channels first, and those with 8 were 1.3 times as fast channels last.
MIN_FEATURES = 8
# A product that needs its result transposed is charged this share of that. XLA often transposes around a product
# anyway, and `resize-select-form` drops the transposes between the products of a resize.
_PRODUCT_TRANSPOSE_SHARE = 0.125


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


def _moves_elements(permutation: list[int], result_shape: list[int]) -> bool:
    """Tell whether a transpose is more than a reshape."""
    long_axes = [axis for axis, size in zip(permutation, result_shape, strict=True) if size > 1]
    return long_axes != sorted(long_axes)


def span_moved_first(transpose: ir.OpView) -> FeatureSpan | None:
    """Return the span of the features in the result of a transpose from NHWC to NCHW, of any rank, or else None."""
    last = len(transpose.permutation) - 1
    is_moved_first = list(transpose.permutation) == [0, last, *range(1, last)] and is_safe_to_replace(transpose)
    return span_of_axis(transpose.result.type.shape, 1) if is_moved_first else None


def transpose_node(op: ir.OpView) -> LayoutNode:
    """Return the node of a transpose. One between channels first and channels last becomes a reshape."""
    permutation = list(op.permutation)
    slots = [uses(op, 0), defines(op.result, permutation)]

    def moved_permutation(operand: MovedView, result: MovedView) -> list[int]:
        return list(map(operand.position, result.permuted(permutation)))

    def adjust(operand: MovedView, result: MovedView) -> None:
        moved = moved_permutation(operand, result)
        if _moves_elements(moved, result.shape):
            op.attributes["permutation"] = ir.DenseI64ArrayAttr.get(moved)
        else:
            replace_op(op, Tensor(op.operand).reshape(result.shape).value)

    def saved_transposes(operand: MovedView, result: MovedView) -> int:
        before = _moves_elements(permutation, list(slots[1].shape))
        return before - _moves_elements(moved_permutation(operand, result), result.shape)

    return LayoutNode(op, slots, adjust, Coupling.LOOSE, saved_transposes=saved_transposes)


def dot_node(op: ir.OpView) -> LayoutNode | None:
    """Return the node of a `dot_general`: a dense layer, a step of a resize, or a product of two activations."""
    if "algorithm" in op.attributes:
        return None
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    shapes = [tuple(value.type.shape) for value in (*op.operands, op.results[0])]
    # Number the axes of both operands. The result has the batch axes, and then the free axes of each operand in turn.
    left_rank = len(shapes[0])
    shared = dict(zip([*batch[1], *summed[1]], [*batch[0], *summed[0]], strict=True))
    dims = [list(range(left_rank)), [shared.get(axis, left_rank + axis) for axis in range(len(shapes[1]))]]
    free = [[dim for dim in side if dim not in shared.values()] for side in dims]
    result_dims = [*batch[0], *free[0], *free[1]]
    # A matrix is taken for weights or their gradient, and stays. Its free axis takes the place of the one summed over.
    is_weighted = not batch[0] and len(summed[0]) == 1
    successors = {side[0]: summed[0][0] for side in free if is_weighted and len(side) == 1}
    tensors = [uses(op, 0, dims[0]), uses(op, 1, dims[1])]
    tensors.append(defines(op.results[0], [successors.get(dim, dim) for dim in result_dims]))
    moving = [index for index, shape in enumerate(shapes) if len(shape) > 2]

    def all_views(views: tuple[MovedView, ...]) -> list[MovedView]:
        given = dict(zip(moving, views, strict=True))
        return [given.get(index) or unmoved_view(shape) for index, shape in enumerate(shapes)]

    def arrange(views: list[MovedView]) -> tuple[tuple[int, int], list[int], bool]:
        """Return the better order of the operands, the transpose that the result then needs, and if that is real."""
        wanted = views[2].permuted(result_dims)
        choices = []
        for sides in ((0, 1), (1, 0)):
            made = [
                *batch[0],
                *(dim for side in sides for dim in views[side].permuted(dims[side]) if dim in free[side]),
            ]
            permutation = list(map(made.index, wanted))
            choices.append((sides, permutation, _moves_elements(permutation, views[2].shape)))
        return min(choices, key=lambda choice: choice[2])

    def adjust(*given: MovedView) -> None:
        views = all_views(given)
        sides, permutation, _ = arrange(views)
        axes = [list(map(views[side].position, kind[side])) for kind in (batch, summed) for side in sides]
        product = op.operation.clone().opview
        product.attributes["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get(*axes)
        for index, side in enumerate(sides):
            product.operands[index] = op.operands[side]
        if "precision_config" in op.attributes and len(precision := op.attributes["precision_config"]):
            product.attributes["precision_config"] = ir.ArrayAttr.get([precision[side] for side in sides])
        shape = [views[2].shape[permutation.index(axis)] for axis in range(len(permutation))]
        product.results[0].set_type(ir.RankedTensorType.get(shape, op.results[0].type.element_type))
        replace_op(op, Tensor(product.results[0]).transpose(permutation).value)

    def saved_transposes(*given: MovedView) -> float:
        *_, is_transposed = arrange(all_views(given))
        return -_PRODUCT_TRANSPOSE_SHARE if is_transposed and 2 in moving else 0

    slots = [tensors[index] for index in moving]
    return LayoutNode(op, slots, adjust, Coupling.LOOSE, saved_transposes=saved_transposes)
