"""Reading and building `stablehlo.convolution` in any layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.ir.ops import FRONTEND_ATTRIBUTES, is_opted_out
from hlopass.dialect_utils.tensor.tensor import Tensor

_KNOWN_ATTRIBUTES = {
    *("dimension_numbers", "feature_group_count", "batch_group_count", "precision_config"),
    *("window_strides", "padding", "lhs_dilation", "rhs_dilation", "window_reversal"),
    *("sdy.sharding", "mhlo.sharding", FRONTEND_ATTRIBUTES),
}


@dataclass(frozen=True, slots=True)
class Layout:
    """Where an op keeps each dimension.

    `input` and `result` list the axes of (batch, *spatial, feature), and `kernel` those of (*spatial, input feature,
    output feature). Groups are the outer part of the output features, and of the input's batch or features.
    """

    input: tuple[int, ...]
    kernel: tuple[int, ...]
    result: tuple[int, ...]
    batch_grouped: bool = False

    @staticmethod
    def channels_last(rank: int) -> Layout:
        axes = tuple(range(rank + 2))
        return Layout(axes, axes, axes)


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def why_untouchable(op: stablehlo.ConvolutionOp) -> str | None:
    """Why no pass may rewrite `op`, or None if `read_convolution` describes it fully."""
    if is_opted_out(op):
        return "it was traced inside hlopass.leave_alone()"
    for value in (op.lhs, op.rhs, op.result):
        if not isinstance(value.type, ir.RankedTensorType) or not value.type.has_static_shape:
            return f"{value.type} has a dynamic shape"
        if not isinstance(value.type.element_type, ir.FloatType | ir.IntegerType | ir.ComplexType):
            return f"{value.type.element_type} is not a plain number type"
    for name in op.attributes:
        if name not in _KNOWN_ATTRIBUTES and not name.startswith("hlopass."):
            return f"its attribute {name} is unknown"
    return None


def read_convolution(op: stablehlo.ConvolutionOp) -> tuple[Convolution, Layout]:
    """What a statically shaped op computes, and its layout."""
    numbers = stablehlo.ConvDimensionNumbers(op.dimension_numbers)
    batch_groups, feature_groups = op.batch_group_count.value, op.feature_group_count.value
    layout = Layout(
        (numbers.input_batch_dimension, *numbers.input_spatial_dimensions, numbers.input_feature_dimension),
        (
            *numbers.kernel_spatial_dimensions,
            numbers.kernel_input_feature_dimension,
            numbers.kernel_output_feature_dimension,
        ),
        (numbers.output_batch_dimension, *numbers.output_spatial_dimensions, numbers.output_feature_dimension),
        batch_groups > 1,
    )
    input_shape, kernel_shape = op.lhs.type.shape, op.rhs.type.shape
    batch, *sizes, _ = (input_shape[axis] for axis in layout.input)
    *taps, inputs, outputs = (kernel_shape[axis] for axis in layout.kernel)
    rank = len(sizes)
    padding = np.zeros((rank, 2), int) if op.padding is None or not rank else np.array(op.padding)
    columns = (
        op.window_strides or [1] * rank,
        *padding.T.tolist(),
        op.lhs_dilation or [1] * rank,
        op.rhs_dilation or [1] * rank,
        op.window_reversal or [False] * rank,
    )
    windows = tuple(Window(*fields) for fields in zip(sizes, taps, *columns, strict=True))
    groups = batch_groups * feature_groups
    return Convolution(windows, batch // batch_groups, groups, inputs, outputs // groups), layout


def build_convolution(
    conv: Convolution,
    layout: Layout,
    x: Tensor,
    kernel: Tensor,
    result_type: ir.Type,
    precision: ir.Attribute | None = None,
) -> Tensor:
    """One op for `conv`. The operands and the result are in `layout`; `result_type` is an element type."""
    sizes = (*conv.result_shape[:-2], conv.groups * conv.outputs)
    windows = conv.windows
    window_attributes = {
        "window_strides": [window.stride for window in windows],
        "padding": ir.DenseIntElementsAttr.get(np.array([(window.low, window.high) for window in windows], np.int64)),
        "lhs_dilation": [window.input_dilation for window in windows],
        "rhs_dilation": [window.kernel_dilation for window in windows],
        "window_reversal": [window.reversed for window in windows],
    }
    result = stablehlo.convolution(
        ir.RankedTensorType.get([sizes[index] for index in _inverse(layout.result)], result_type),
        x.value,
        kernel.value,
        dimension_numbers(layout),
        feature_group_count=1 if layout.batch_grouped else conv.groups,
        batch_group_count=conv.groups if layout.batch_grouped else 1,
        precision_config=precision,
        **(window_attributes if windows else {}),
    )
    return Tensor(result)


def dimension_numbers(layout: Layout) -> ir.Attribute:
    return stablehlo.ConvDimensionNumbers.get(
        input_batch_dimension=layout.input[0],
        input_feature_dimension=layout.input[-1],
        input_spatial_dimensions=list(layout.input[1:-1]),
        kernel_input_feature_dimension=layout.kernel[-2],
        kernel_output_feature_dimension=layout.kernel[-1],
        kernel_spatial_dimensions=list(layout.kernel[:-2]),
        output_batch_dimension=layout.result[0],
        output_feature_dimension=layout.result[-1],
        output_spatial_dimensions=list(layout.result[1:-1]),
    )
