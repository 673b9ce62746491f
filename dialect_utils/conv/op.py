"""Convert between a `stablehlo.convolution` op and the pair of a `Convolution` and its `Layout`.

A convolution pass first asks `why_untouchable`, then calls `read_convolution`, plans on the frozen values, and emits
any new convolutions with `build_convolution`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.ir.ops import FRONTEND_ATTRIBUTES, is_opted_out
from hlopass.dialect_utils.tensor.tensor import Tensor

# The attributes that the passes read or carry over. A rewrite would silently drop any other.
_KNOWN_ATTRIBUTES = {
    *("dimension_numbers", "feature_group_count", "batch_group_count", "precision_config"),
    *("window_strides", "padding", "lhs_dilation", "rhs_dilation", "window_reversal"),
    *("sdy.sharding", "mhlo.sharding", FRONTEND_ATTRIBUTES),
}


@dataclass(frozen=True, slots=True)
class Layout:
    """The axis at which a convolution op keeps each of its dimensions.

    For NCHW activations and an OIHW kernel, `input` and `result` are (0, 2, 3, 1), and `kernel` is (2, 3, 1, 0). The
    groups have no axis of their own: they are the outer part of the output features, and of the input's features or
    batch.
    """

    input: tuple[int, ...]
    """The input's axes, in the order (batch, *spatial, feature)."""
    kernel: tuple[int, ...]
    """The kernel's axes, in the order (*spatial, input feature, output feature)."""
    result: tuple[int, ...]
    """The result's axes, in the order (batch, *spatial, feature)."""
    batch_grouped: bool = False
    """Whether the input's groups are in its batch (`batch_group_count`) and not in its features."""

    @staticmethod
    def channels_last(rank: int) -> Layout:
        """Return the layout with NHWC activations and an HWIO kernel, for `rank` spatial dimensions."""
        axes = tuple(range(rank + 2))
        return Layout(axes, axes, axes)


def _inverse_permutation(order: Sequence[int]) -> list[int]:
    """Return the position in `order` of each of 0, 1, 2 and so on: (0, 2, 3, 1) gives [0, 3, 1, 2]."""
    return [order.index(axis) for axis in range(len(order))]


def why_untouchable(op: stablehlo.ConvolutionOp) -> str | None:
    """Return the reason, worded for a remark, why no pass may rewrite `op`. Return None if passes may."""
    if is_opted_out(op):
        return "it was traced inside hlopass.leave_alone()"
    for value in (op.lhs, op.rhs, op.result):
        if not isinstance(value.type, ir.RankedTensorType) or not value.type.has_static_shape:
            return f"{value.type} has a dynamic shape"
        if not isinstance(value.type.element_type, ir.FloatType | ir.IntegerType | ir.ComplexType):
            return f"{value.type.element_type} is not a float, integer or complex type"
    for name in op.attributes:
        if name not in _KNOWN_ATTRIBUTES and not name.startswith("hlopass."):
            return f"its attribute {name} is unknown"
    return None


def read_convolution(op: stablehlo.ConvolutionOp) -> tuple[Convolution, Layout]:
    """Return what a convolution op computes, and its layout. The op must have static shapes."""
    numbers = stablehlo.ConvDimensionNumbers(op.dimension_numbers)
    batch_groups = op.batch_group_count.value
    feature_groups = op.feature_group_count.value
    layout = Layout(
        input=(numbers.input_batch_dimension, *numbers.input_spatial_dimensions, numbers.input_feature_dimension),
        kernel=(
            *numbers.kernel_spatial_dimensions,
            numbers.kernel_input_feature_dimension,
            numbers.kernel_output_feature_dimension,
        ),
        result=(numbers.output_batch_dimension, *numbers.output_spatial_dimensions, numbers.output_feature_dimension),
        batch_grouped=batch_groups > 1,
    )
    input_shape = op.lhs.type.shape
    kernel_shape = op.rhs.type.shape
    batch, *sizes, _ = (input_shape[axis] for axis in layout.input)
    *taps, inputs, outputs = (kernel_shape[axis] for axis in layout.kernel)

    # Each of the window's attributes is optional. The lists below are in the order of the fields of `Window`.
    rank = len(sizes)
    padding = np.zeros((rank, 2), int) if op.padding is None or not rank else np.array(op.padding)
    lows, highs = padding.T.tolist()
    window_fields = zip(
        sizes,
        taps,
        op.window_strides or [1] * rank,
        lows,
        highs,
        op.lhs_dilation or [1] * rank,
        op.rhs_dilation or [1] * rank,
        op.window_reversal or [False] * rank,
        strict=True,
    )
    windows = tuple(Window(*fields) for fields in window_fields)
    # StableHLO allows at most one of the two counts to exceed 1.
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
    """Build one `stablehlo.convolution` for `conv` at the current insertion point, and return its result.

    The input `x`, the kernel and the result are in `layout`. `result_type` is the result's element type. `precision` is
    the `precision_config` attribute of an op, or None for the default.
    """
    # These are the result's sizes in the order of `Layout.result`. The groups have no axis of their own in the op.
    *batch_and_spatial, groups, outputs = conv.result_shape
    sizes = (*batch_and_spatial, groups * outputs)
    windows = conv.windows
    window_attributes = {
        "window_strides": [window.stride for window in windows],
        "padding": ir.DenseIntElementsAttr.get(np.array([(window.low, window.high) for window in windows], np.int64)),
        "lhs_dilation": [window.input_dilation for window in windows],
        "rhs_dilation": [window.kernel_dilation for window in windows],
        "window_reversal": [window.reversed for window in windows],
    }
    result = stablehlo.convolution(
        ir.RankedTensorType.get([sizes[index] for index in _inverse_permutation(layout.result)], result_type),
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
    """Return the op's `dimension_numbers` attribute for a layout."""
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
