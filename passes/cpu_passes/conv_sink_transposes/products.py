"""The node of a `dot_general`, which may be a dense layer, a step of a resize, or a product of two activations.

Its dimension numbers can describe operands in any layout. But its result always has the batch axes, and then the free
axes of each operand in turn. So the operands may have to swap sides, or the result to be transposed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.band import BandedProductMatcher
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import replace_op
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu_passes.conv_sink_transposes.nodes import Coupling, LayoutNode, defines, uses
from hlopass.passes.cpu_passes.conv_sink_transposes.views import MovedView, moves_elements, unmoved_view

# The place of the result among a product's three tensors.
_RESULT = 2


def dot_node(op: ir.OpView, constants: Constants) -> LayoutNode | None:
    """Return the node of a product, or None if it has an `algorithm`, which treats its two operands differently."""
    if "algorithm" in op.attributes:
        return None
    product = _MovedProduct(op, constants)
    return LayoutNode(op, product.slots, product.adjust, Coupling.LOOSE, saved_transposes=product.saved_transposes)


class _OperandOrder(NamedTuple):
    """Which operand comes first, and the transpose that the result then needs."""

    sides: tuple[int, int]
    permutation: list[int]


class _MovedProduct:
    """One product, with a number for each of its axes. A list that is indexed by *side* has the left operand first."""

    def __init__(self, op: ir.OpView, constants: Constants) -> None:
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        self._op = op
        self._constants = constants
        self._batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
        self._summed = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
        self._shapes = [value.type.shape for value in (*op.operands, op.results[0])]
        # The left operand's axes are numbered in order, and so give their numbers to those that both operands have.
        left_rank, right_rank, _ = map(len, self._shapes)
        shared = dict(zip(self._batch[1] + self._summed[1], self._batch[0] + self._summed[0], strict=True))
        self._dims = list(range(left_rank)), [shared.get(axis, left_rank + axis) for axis in range(right_rank)]
        self._free = [[dim for dim in dims if dim not in shared.values()] for dims in self._dims]
        self._result_dims = self._batch[0] + self._free[0] + self._free[1]

        # A matrix is taken for weights or their gradient, and stays as it is. In the result, its free axis takes the
        # place of the one that is summed over, so that the features of a dense layer's input lead to its output's.
        has_weights = not self._batch[0] and len(self._summed[0]) == 1
        successors = {free[0]: self._summed[0][0] for free in self._free if has_weights and len(free) == 1}
        result = defines(op.results[0], [successors.get(dim, dim) for dim in self._result_dims])
        tensors = uses(op, 0, self._dims[0]), uses(op, 1, self._dims[1]), result
        self._moving = [index for index, shape in enumerate(self._shapes) if len(shape) > 2]
        self.slots = [tensors[index] for index in self._moving]

    def saved_transposes(self, *slot_views: MovedView) -> int:
        """Count, as negative savings, the transposes that the product would need beyond those it needs as written."""
        views = self._all_views(slot_views)
        count = int(moves_elements(self._better_order(views).permutation, views[_RESULT].shape))
        # An operand whose summed axis is no longer last gets no kernel, and XLA transposes it.
        for view, summed in zip(views[:_RESULT], self._summed, strict=True):
            count += summed == [len(view.axes) - 1] and view.positions(summed) != summed
        # `resize-select-form` computes a resize in the layout of its source, and drops the transposes within it.
        return -count if count and not BandedProductMatcher(self._constants).product(self._op) else 0

    def adjust(self, *slot_views: MovedView) -> None:
        """Replace the op by a product of the moved operands."""
        op = self._op
        views = self._all_views(slot_views)
        sides, permutation = self._better_order(views)
        product = op.operation.clone().opview
        for index, side in enumerate(sides):
            product.operands[index] = op.operands[side]
        axes = [list(map(views[side].position, kind[side])) for kind in (self._batch, self._summed) for side in sides]
        product.attributes["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get(*axes)
        if "precision_config" in op.attributes and len(precision := op.attributes["precision_config"]):
            product.attributes["precision_config"] = ir.ArrayAttr.get([precision[side] for side in sides])
        shape = [views[_RESULT].shape[permutation.index(axis)] for axis in range(len(permutation))]
        product.results[0].set_type(ir.RankedTensorType.get(shape, op.results[0].type.element_type))
        replace_op(op, Tensor(product.results[0]).transpose(permutation).value)

    def _all_views(self, slot_views: Sequence[MovedView]) -> list[MovedView]:
        """Return the views of both operands and the result."""
        given = dict(zip(self._moving, slot_views, strict=True))
        return [given.get(index) or unmoved_view(shape) for index, shape in enumerate(self._shapes)]

    def _better_order(self, views: list[MovedView]) -> _OperandOrder:
        """Return the operands' order as written, unless only the other spares the result a transpose."""
        free = [[dim for dim in views[side].permuted(self._dims[side]) if dim in self._free[side]] for side in (0, 1)]
        wanted = views[_RESULT].permuted(self._result_dims)
        orders = [
            _OperandOrder((first, second), list(map((self._batch[0] + free[first] + free[second]).index, wanted)))
            for first, second in ((0, 1), (1, 0))
        ]
        return min(orders, key=lambda order: moves_elements(order.permutation, views[_RESULT].shape))
