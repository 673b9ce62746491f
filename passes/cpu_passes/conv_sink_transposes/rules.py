"""The node of each op that can run with its features last: which axes correspond, and which attributes change.

`convolutions.py` has the convolutions and transposes, `products.py` the matrix products, and `control_flow.py` the
calls, loops and branches.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.dimension_numbers import GatherScatterDims
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import is_op, match_reducer, replace_op, short_name
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu_passes.conv_sink_transposes.convolutions import transpose_node
from hlopass.passes.cpu_passes.conv_sink_transposes.nodes import Coupling, LayoutNode, TensorSlot, defines, uses
from hlopass.passes.cpu_passes.conv_sink_transposes.products import dot_node
from hlopass.passes.cpu_passes.conv_sink_transposes.views import MovedView
from hlopass.passes.lib.cpu.fusion.activations import POINTWISE

# The reducers whose result does not depend on the order of the elements, rounding apart.
_UNORDERED_REDUCERS = {f"stablehlo.{name}" for name in ("add", "multiply", "maximum", "minimum", "and", "or", "xor")}
_WINDOW_ATTRIBUTES = "window_dimensions", "window_strides", "base_dilations", "window_dilations"
_PAD_ATTRIBUTES = "edge_padding_low", "edge_padding_high", "interior_padding"


def op_node(op: ir.OpView, constants: Constants) -> LayoutNode | None:
    """Return the node of an op with static shapes, or None if it needs its tensors as they are written."""
    name = short_name(op)
    if name in POINTWISE:
        return _pointwise_node(op)
    if name == "reshape" or only_changes_unit_axes(op, constants):
        slots = [uses(op, 0), defines(op.results[0])]
        return LayoutNode(op, slots, lambda *_: replace_op(op, op.operands[0]), Coupling.BY_ELEMENT)
    if name == "dot_general":
        return dot_node(op, constants)
    return _RULES[name](op) if name in _RULES else None


def _aligned_slots(op: ir.OpView) -> list[TensorSlot]:
    """Return the slots of an op whose tensors all have the same axes, leaving out its scalar operands."""
    operands = (uses(op, index) for index in range(len(op.operands)))
    return [*(slot for slot in operands if slot.shape), *map(defines, op.results)]


def _set_array(op: ir.OpView, name: str, entries: list[int]) -> None:
    """Set an attribute that is an array of integers."""
    op.attributes[name] = ir.DenseI64ArrayAttr.get(entries)


def _pointwise_node(op: ir.OpView) -> LayoutNode | None:
    """Return the node of an elementwise op. A `bitcast_convert` to another width changes the rank, and has none."""
    slots = _aligned_slots(op)
    return LayoutNode(op, slots) if all(slot.shape == slots[0].shape for slot in slots) else None


def _one_axis_node(op: ir.OpView, attribute: str) -> LayoutNode:
    """Return the node of an op that acts along the one axis that `attribute` names."""
    axis = op.attributes[attribute].value

    def adjust(view: MovedView, *_: MovedView) -> None:
        op.attributes[attribute] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), view.position(axis))

    return LayoutNode(op, _aligned_slots(op), adjust, whole_axes=[axis])


def _broadcast_node(op: ir.OpView) -> LayoutNode:
    """Return the node of a broadcast."""
    result = defines(op.result)
    # An axis of size 1 corresponds to none, and gets a negative number.
    pairs = zip(op.broadcast_dimensions, op.operand.type.shape, strict=True)
    dims = [dim if size > 1 else -1 - dim for dim, size in pairs]

    def adjust(result_view: MovedView, operand_view: MovedView) -> None:
        places = [(dims[axis], index) for axis, index in operand_view.order if dims[axis] >= 0]
        axes = [result_view.order.index(place) for place in places]
        operand = Tensor(op.operand).reshape([result_view.shape[axis] for axis in axes])
        op.operands[0] = operand.value
        _set_array(op, "broadcast_dimensions", axes)

    return LayoutNode(op, [result, uses(op, 0, dims)], adjust, is_led_by_first=True)


def _reduce_node(op: ir.OpView) -> LayoutNode:
    """Return the node of a reduction, which may have several operands."""
    reduced = list(op.dimensions)
    slots = [uses(op, index) for index in range(len(op.results))]
    kept = [axis for axis in slots[0].dims if axis not in reduced]
    return LayoutNode(
        op,
        [*slots, *(defines(result, kept) for result in op.results)],
        lambda view, *_: _set_array(op, "dimensions", view.positions(reduced)),
        is_led_by_first=True,
        accepts=lambda view, *_: view.keeps_order_of(reduced) or match_reducer(op) in _UNORDERED_REDUCERS,
    )


def _reverse_node(op: ir.OpView) -> LayoutNode:
    """Return the node of a reversal. Reversing an axis is the same as reversing each of its factors."""
    axes = list(op.dimensions)
    return LayoutNode(op, _aligned_slots(op), lambda view, _: _set_array(op, "dimensions", view.positions(axes)))


def _slice_node(op: ir.OpView) -> LayoutNode:
    """Return the node of a static slice."""
    operand, result = _aligned_slots(op)
    limits = list(op.limit_indices)
    sliced = [axis for axis in operand.dims if operand.shape[axis] != result.shape[axis]]

    def adjust(view: MovedView, _: MovedView) -> None:
        for name in ("start_indices", "strides"):
            _set_array(op, name, view.permuted(op.attributes[name]))
        pairs = zip(view.order, view.shape, strict=True)
        _set_array(op, "limit_indices", [limits[axis] if axis in sliced else size for (axis, _), size in pairs])

    return LayoutNode(op, [operand, result], adjust, whole_axes=sliced)


def _pad_node(op: ir.OpView) -> LayoutNode:
    """Return the node of a pad."""
    widths = {name: list(op.attributes[name]) for name in _PAD_ATTRIBUTES}
    padded = {axis for entries in widths.values() for axis, width in enumerate(entries) if width}

    def adjust(view: MovedView, _: MovedView) -> None:
        for name, entries in widths.items():
            _set_array(op, name, view.permuted(entries))

    return LayoutNode(op, _aligned_slots(op), adjust, whole_axes=padded)


def _window_node(op: ir.OpView) -> LayoutNode:
    """Return the node of a `reduce_window` or a `select_and_scatter`."""
    slots = _aligned_slots(op)
    arrays = {name: list(op.attributes[name]) for name in _WINDOW_ATTRIBUTES if name in op.attributes}
    padding = np.array(op.padding) if op.padding is not None else np.zeros((len(slots[0].shape), 2), np.int64)
    windowed = {axis for entries in arrays.values() for axis, entry in enumerate(entries) if entry > 1}
    windowed.update(np.flatnonzero(padding.any(axis=1)).tolist())

    def adjust(view: MovedView, *_: MovedView) -> None:
        for name, entries in arrays.items():
            _set_array(op, name, view.permuted(entries))
        if op.padding is not None:
            op.attributes["padding"] = ir.DenseIntElementsAttr.get(padding[view.permuted(slots[0].dims)])

    # Of equal elements in a window, the gradient of a max pool selects the first.
    return LayoutNode(op, slots, adjust, whole_axes=windowed, accepts=lambda view, *_: view.keeps_order_of(windowed))


def _dynamic_slice_node(op: ir.OpView) -> LayoutNode:
    """Return the node of a `dynamic_slice` or a `dynamic_update_slice`, whose last operands are one start per axis."""
    slots = _aligned_slots(op)
    dims = slots[0].dims

    def adjust(view: MovedView, *_: MovedView) -> None:
        first = len(op.operands) - len(dims)
        starts = list(op.operands)[first:]
        for position, axis in enumerate(view.permuted(dims)):
            op.operands[first + position] = starts[axis]
        if "slice_sizes" in op.attributes:
            _set_array(op, "slice_sizes", view.permuted(op.slice_sizes))

    return LayoutNode(op, slots, adjust, whole_axes=dims)


def _indexing_node(op: ir.OpView) -> LayoutNode | None:
    """Return the node of a gather or a scatter whose windows hold all the features. The indices stay as they are."""
    if len(op.results) > 1:
        return None
    is_gather = is_op(op, stablehlo.GatherOp)
    axes = GatherScatterDims.from_op(op)
    rank = len(axes.shape)
    # The *slices* are a gather's result or a scatter's updates. Their axes that count windows get numbers of their own.
    dims = [axes.windows.get(axis, rank + axis) for axis in range(len(axes.windows) + len(axes.batch))]
    slots = [uses(op, 0), *([defines(op.result, dims)] if is_gather else [uses(op, 2, dims), defines(op.results[0])])]

    def adjust(operand: MovedView, slices: MovedView, *_: MovedView) -> None:
        window_axes = slices.positions(axes.windows)
        collapsed = operand.positions(set(range(rank)).difference(axes.windows.values(), axes.paired.values()))
        batching = list(map(operand.position, axes.paired.values()))
        indexed = list(map(operand.position, axes.indexed))
        numbers = window_axes, collapsed, batching, list(axes.paired), indexed, axes.component_axis
        if is_gather:
            op.attributes["dimension_numbers"] = stablehlo.GatherDimensionNumbers.get(*numbers)
            _set_array(op, "slice_sizes", operand.permuted(op.slice_sizes))
        else:
            op.attributes["scatter_dimension_numbers"] = stablehlo.ScatterDimensionNumbers.get(*numbers)

    def accepts(*views: MovedView) -> bool:
        features = {
            dim
            for slot, view in zip(slots, views, strict=True)
            for dim, (factor,) in zip(slot.dims, view.axes, strict=True)
            if factor.is_feature
        }
        return features <= set(axes.whole_windows.values())

    return LayoutNode(op, slots, adjust, whole_axes={*range(rank), *dims}, accepts=accepts)


_RULES: dict[str, Callable[[ir.OpView], LayoutNode | None]] = {
    "broadcast_in_dim": _broadcast_node,
    "concatenate": lambda op: _one_axis_node(op, "dimension"),
    "dynamic_slice": _dynamic_slice_node,
    "dynamic_update_slice": _dynamic_slice_node,
    "gather": _indexing_node,
    "iota": lambda op: _one_axis_node(op, "iota_dimension"),
    "pad": _pad_node,
    "reduce": _reduce_node,
    "reduce_window": _window_node,
    "reverse": _reverse_node,
    "scatter": _indexing_node,
    "select_and_scatter": _window_node,
    "slice": _slice_node,
    "transpose": transpose_node,
}
