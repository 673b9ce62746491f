"""Reading a pad before a convolution, or a slice after it, as part of its window.

A transposed layer can be spelt as an interior pad and a plain convolution. Its input gradient is then a plain
convolution and a strided slice. Both compute mostly zeros, or results that are thrown away.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.conv.op import Layout
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import is_safe_to_replace
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes


def absorb_pad(
    op: stablehlo.ConvolutionOp, conv: Convolution, layout: Layout, constants: Constants
) -> tuple[Convolution, list[ir.OpView]]:
    """The convolution of what an interior pad of zeros is applied to, and the ops back to that pad."""
    chain, producer = [], op.lhs.owner
    while only_changes_unit_axes(producer, constants):
        chain.append(producer)
        producer = producer.operands[0].owner
    if (
        not isinstance(producer, stablehlo.PadOp)
        or not is_safe_to_replace(producer)
        or not any(producer.interior_padding)
    ):
        return conv, []
    sizes = producer.operand.type.shape
    dimensions = _spatial_dimensions(producer.result.type.shape, op.lhs.type.shape, layout.input)
    windows = list(conv.windows)
    widths = zip(producer.edge_padding_low, producer.edge_padding_high, producer.interior_padding, strict=True)
    for axis, (low, high, interior) in enumerate(widths):
        if not (low or high or interior):
            continue
        if axis not in dimensions or not sizes[axis] or (window := windows[dimensions[axis]]).input_dilation > 1:
            return conv, []
        if (low < 0 < window.low) or (high < 0 < window.high):
            return conv, []  # What the pad cuts off, the convolution replaces by zeros.
        windows[dimensions[axis]] = replace(
            window, size=sizes[axis], low=window.low + low, high=window.high + high, input_dilation=interior + 1
        )
    if constants.uniform(producer.padding_value) != 0:
        return conv, []
    return replace(conv, windows=tuple(windows)), [*chain, producer]


def absorb_slice(
    op: stablehlo.ConvolutionOp, conv: Convolution, layout: Layout, constants: Constants
) -> tuple[Convolution, list[ir.OpView]]:
    """The convolution that computes just what a strided slice keeps of the result, and the ops up to that slice."""
    chain: list[ir.OpView] = []
    value, windows = op.result, list(conv.windows)
    while len(uses := list(value.uses)) == 1 and uses[0].operand_number == 0:
        chain.append(user := uses[0].owner)
        if only_changes_unit_axes(user, constants):
            value = user.results[0]
            continue
        if (kept := _kept_ranges(user)) is None:
            break
        shape = list(op.result.type.shape)
        for axis, window in zip(layout.result[1:-1], windows, strict=True):
            shape[axis] = window.output
        dimensions = _spatial_dimensions(value.type.shape, shape, layout.result)
        cut = {axis: indices for axis, indices in enumerate(kept) if len(indices) != value.type.shape[axis]}
        if not all(indices and axis in dimensions for axis, indices in cut.items()):
            break
        for axis, indices in cut.items():
            w = windows[dimensions[axis]]
            moved = replace(w, low=w.low - indices.start * w.stride, stride=w.stride * indices.step)
            windows[dimensions[axis]] = moved.with_output(len(indices))
        if any(indices.step > 1 for indices in cut.values()):
            return replace(conv, windows=tuple(windows)), chain
        value = user.result
    return conv, []


def _kept_ranges(op: ir.OpView) -> list[range] | None:
    """The indices that a slice, or a pad that only cuts, keeps of each axis."""
    if isinstance(op, stablehlo.SliceOp) and is_safe_to_replace(op):
        return list(map(range, op.start_indices, op.limit_indices, op.strides))
    if isinstance(op, stablehlo.PadOp) and is_safe_to_replace(op):
        lows, highs = list(op.edge_padding_low), list(op.edge_padding_high)
        if max([*lows, *highs, *op.interior_padding]) <= 0:
            return [
                range(-low, size + high) for low, high, size in zip(lows, highs, op.operand.type.shape, strict=True)
            ]
    return None


def _spatial_dimensions(shape: Sequence[int], op_shape: Sequence[int], axes: Sequence[int]) -> dict[int, int]:
    """Which axes of `shape` are spatial dimensions of the op's tensor. The two differ only by axes of size 1."""
    long_axes, others = ([axis for axis, size in enumerate(sizes) if size != 1] for sizes in (shape, op_shape))
    spatial = list(axes[1:-1])
    return {axis: spatial.index(other) for axis, other in zip(long_axes, others, strict=True) if other in spatial}
