"""Giving the tensors of a web their features last, in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.op import Layout, dimension_numbers, read_convolution
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import copy_frontend_attributes, replace_op, short_name
from hlopass.dialect_utils.ir.reshapes import keeps_elements
from hlopass.passes.layout.web import Web

# Attributes with an entry for each axis, and those that name axes.
_BY_AXIS = """window_dimensions window_strides base_dilations window_dilations edge_padding_low edge_padding_high
    interior_padding start_indices limit_indices strides"""
_OF_AXES = "dimensions", "broadcast_dimensions"


def move_features_last(web: Web, constants: Constants) -> None:
    """The web's calls must have been inlined."""
    orders = {
        value: [*(own for own in range(value.type.rank) if own != axis), axis] for (value, _), axis in web.axes.items()
    }
    reshapes = [
        op for op in web.ops if {*op.operands[:1], *op.results} <= orders.keys() and keeps_elements(op, constants)
    ]
    # An op's hash changes with the op, so the web is asked everything first.
    crossings = [_crossing(value, web) for value in orders]
    for op in web.ops.keys() - set(reshapes):
        _reorder_attributes(op, orders)
    for (value, order), crossing in zip(orders.items(), crossings, strict=True):
        _move(value, order, *crossing)
    for op in reshapes:
        with ir.InsertionPoint(op), op.location:
            reshaped = stablehlo.reshape(op.results[0].type, op.operands[0])
        copy_frontend_attributes(op, reshaped, [op.operands[0]])
        replace_op(op, reshaped)


def _reorder_attributes(op: ir.OpView, orders: Mapping[ir.Value, Sequence[int]]) -> None:
    tensors, attributes = [*op.operands, *op.results], op.attributes
    if isinstance(op, stablehlo.ConvolutionOp):
        layout = read_convolution(op)[1]
        places = (orders.get(own, range(own.type.rank)).index for own in tensors)
        x, kernel, y = (
            tuple(map(place, axes))
            for place, axes in zip(places, (layout.input, layout.kernel, layout.result), strict=True)
        )
        attributes["dimension_numbers"] = dimension_numbers(Layout(x, kernel, y))
        return
    order = orders[op.operands[0] if short_name(op) == "reduce" else op.results[0]]
    if "permutation" in attributes:
        before = [attributes["permutation"][axis] for axis in order]
        attributes["permutation"] = ir.DenseI64ArrayAttr.get(list(map(orders[op.operands[0]].index, before)))
    for name in _BY_AXIS.split():
        if name in attributes:
            attributes[name] = ir.DenseI64ArrayAttr.get([attributes[name][axis] for axis in order])
    for name in _OF_AXES:
        if name in attributes:
            attributes[name] = ir.DenseI64ArrayAttr.get([order.index(axis) for axis in attributes[name]])
    if "padding" in attributes:
        attributes["padding"] = ir.DenseIntElementsAttr.get(np.array(attributes["padding"])[list(order)])
    if "dimension" in attributes:
        attributes["dimension"] = ir.IntegerAttr.get(
            attributes["dimension"].type, order.index(attributes["dimension"].value)
        )


def _crossing(value: ir.Value, web: Web) -> tuple[bool, list[tuple[ir.OpView, int]]]:
    """Whether an op of the web makes it, and its uses that are on the other side."""
    is_inside = not isinstance(value.owner, ir.Block) and value.owner in web.ops
    return is_inside, [(use.owner, use.operand_number) for use in value.uses if (use.owner in web.ops) != is_inside]


def _move(value: ir.Value, order: Sequence[int], is_made_inside: bool, across: list[tuple[ir.OpView, int]]) -> None:
    """Ops outside the web go on making and reading the tensor as it was."""
    op = value.owner
    place = ir.InsertionPoint.at_block_begin(op) if isinstance(op, ir.Block) else ir.InsertionPoint.after(op)
    if is_made_inside:
        value.set_type(ir.RankedTensorType.get([value.type.shape[axis] for axis in order], value.type.element_type))
    if across:
        with place, value.location:
            other = stablehlo.transpose(value, np.argsort(order).tolist() if is_made_inside else list(order))
        for user, number in across:
            user.operands[number] = other
