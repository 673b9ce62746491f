"""Absorbing a pad before a convolution, or a slice after it, into the convolution's window.

A transposed layer can be written as an interior pad and a convolution without dilation. Its input gradient is then a
convolution and a strided slice. The first mostly multiplies zeros, and the second mostly computes results that are
thrown away. `read.py` calls these functions, so that the planner sees a dilation or a stride and can skip that work.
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
    """Absorb an interior pad of zeros that feeds the op, as an input dilation.

    Return the convolution of the pad's operand, and the absorbed ops, from the nearest back to the pad. Ops that only
    add or remove axes of size 1 may stand in between. If there is no such pad, return `conv` and no ops.
    """
    chain = []
    producer = op.lhs.owner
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
        if axis not in dimensions or not sizes[axis]:
            return conv, []
        window = windows[dimensions[axis]]
        if window.input_dilation > 1:
            return conv, []
        if (low < 0 < window.low) or (high < 0 < window.high):
            # The pad drops elements and the op puts zeros there. Adding the two paddings would bring them back.
            return conv, []
        windows[dimensions[axis]] = replace(
            window, size=sizes[axis], low=window.low + low, high=window.high + high, input_dilation=interior + 1
        )
    if constants.uniform(producer.padding_value) != 0:
        return conv, []
    return replace(conv, windows=tuple(windows)), [*chain, producer]


def absorb_slice(
    op: stablehlo.ConvolutionOp, conv: Convolution, layout: Layout, constants: Constants
) -> tuple[Convolution, list[ir.OpView]]:
    """Absorb a strided slice that is the only user of the op's result, as a window stride.

    Return the convolution that computes just what the slice keeps, and the absorbed ops, up to and including the slice.
    Ops that only add or remove axes of size 1, slices without a stride, and pads that only crop may stand in between.
    If there is no such slice, return `conv` and no ops. Keeping the outputs 1, 3, 5, ... of a window with stride 1
    gives it the stride 2, and lowers its low padding by 1.
    """
    chain: list[ir.OpView] = []
    value = op.result
    windows = list(conv.windows)
    while len(uses := list(value.uses)) == 1 and uses[0].operand_number == 0:
        user = uses[0].owner
        chain.append(user)
        if only_changes_unit_axes(user, constants):
            value = user.results[0]
            continue
        if (kept := _kept_ranges(user)) is None:
            break
        # This is the result's shape once the slices so far are absorbed.
        shape = list(op.result.type.shape)
        _batch_axis, *spatial_axes, _feature_axis = layout.result
        for axis, window in zip(spatial_axes, windows, strict=True):
            shape[axis] = window.output
        dimensions = _spatial_dimensions(value.type.shape, shape, layout.result)
        sliced = {axis: indices for axis, indices in enumerate(kept) if len(indices) != value.type.shape[axis]}
        # Only spatial axes may be sliced, and each must keep an element.
        if not all(indices and axis in dimensions for axis, indices in sliced.items()):
            break
        for axis, indices in sliced.items():
            w = windows[dimensions[axis]]
            moved = replace(w, low=w.low - indices.start * w.stride, stride=w.stride * indices.step)
            windows[dimensions[axis]] = moved.with_output(len(indices))
        # Only a stride saves enough work. A slice without one is absorbed only if a strided one follows.
        if any(indices.step > 1 for indices in sliced.values()):
            return replace(conv, windows=tuple(windows)), chain
        value = user.result
    return conv, []


def _kept_ranges(op: ir.OpView) -> list[range] | None:
    """Return the indices that a slice, or a pad that only crops, keeps of each axis. Return None for any other op."""
    if isinstance(op, stablehlo.SliceOp) and is_safe_to_replace(op):
        return list(map(range, op.start_indices, op.limit_indices, op.strides))
    if isinstance(op, stablehlo.PadOp) and is_safe_to_replace(op):
        lows = list(op.edge_padding_low)
        highs = list(op.edge_padding_high)
        if max([*lows, *highs, *op.interior_padding], default=0) <= 0:
            return [
                range(-low, size + high) for low, high, size in zip(lows, highs, op.operand.type.shape, strict=True)
            ]
    return None


def _spatial_dimensions(shape: Sequence[int], op_shape: Sequence[int], axes: Sequence[int]) -> dict[int, int]:
    """Map the axes of `shape` to the op's spatial dimensions, leaving out those that are not spatial.

    `op_shape` is the shape of the op's input or result, and `axes` lists that tensor's axes in the order (batch,
    *spatial, feature). The two shapes differ only by axes of size 1, and all such axes are left out too. For the shapes
    (24, 12, 10) and (1, 24, 12, 10) in NCHW, `axes` is (0, 2, 3, 1), and the result is {1: 0, 2: 1}.
    """
    long_axes = [axis for axis, size in enumerate(shape) if size != 1]
    op_axes = [axis for axis, size in enumerate(op_shape) if size != 1]
    spatial = list(axes[1:-1])
    return {axis: spatial.index(other) for axis, other in zip(long_axes, op_axes, strict=True) if other in spatial}
