"""Reading a `reduce_window` or a `select_and_scatter` as a `WindowedOp`, for the passes that rewrite or shard it."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Window, Windows
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.ir.ops import is_opted_out
from hlopass.dialect_utils.ir.ops import match_reducer as reducer_of
from hlopass.dialect_utils.windows.reducers import REDUCERS, reducer_identity

_SUPPORTED_TYPES = {"f16", "bf16", "f32", "f64", "i8", "i16", "i32", "i64", "ui8", "ui16", "ui32", "ui64"}


@dataclass(frozen=True)
class WindowedOp:
    """A `reduce_window`, or a `select_and_scatter` that is the gradient of max or min pooling.

    Its padding, and the holes of its input dilation, hold the reducer's identity.
    """

    reducer: str
    """One of `REDUCERS`. For a `select_and_scatter`, it is the reducer of the pooling whose gradient that is."""
    windows: Windows
    """The window along each dimension of `source`."""
    source: ir.Value
    """The tensor that the window slides over: the op's first operand, or the operand of `pad`."""
    ops: list[ir.OpView]
    """The op itself. After a `select_and_scatter` with a `pad` comes the slice that removes the padding again."""
    pad: ir.OpView | None = None
    """A `stablehlo.pad` before the op that `windows` include as padding, if there is one."""

    @property
    def dtype(self) -> DType:
        """The element type of the operands and the result."""
        return DType.from_ir(self.source.type.element_type)


def read_windowed_op(op: ir.OpView, constants: Constants, *, absorb: bool) -> WindowedOp | str:
    """Read a `reduce_window` or a `select_and_scatter`, or return the reason why it is not supported, for a remark.

    With `absorb`, a `pad` before the op that pads with the reducer's identity is read as the op's own padding.
    """
    if is_opted_out(op):
        return "it was traced inside hlopass.leave_alone()"
    if len(op.results) != 1:
        return "it reduces several tensors at once"
    values = (*op.operands, *op.results)
    if not all(value.type.has_static_shape and all(value.type.shape) for value in values):
        return "a tensor is empty, or has a dynamic shape"
    element_types = {str(value.type.element_type) for value in values}
    if len(element_types) != 1 or not element_types <= _SUPPORTED_TYPES:
        return "its tensors do not all have the same type of 8- to 64-bit integer or 16- to 64-bit float"

    is_scatter = isinstance(op, stablehlo.SelectAndScatterOp)
    dtype = DType.from_ir(values[0].type.element_type)
    reducer = _pooling_reducer(op) if is_scatter else (reducer_of(op) or "").removeprefix("stablehlo.")
    if reducer not in REDUCERS:
        if is_scatter:
            return "it is not the gradient of a maximum or a minimum"
        return "its reducer is not +, *, max or min"
    initial_value = op.operands[-1]
    # A `select_and_scatter` adds the gradients to its initial value, whichever element it selects.
    if constants.uniform(initial_value) != reducer_identity("add" if is_scatter else reducer, dtype):
        return "its initial value is not known to be its reducer's identity"

    windowed = WindowedOp(reducer, read_windows(op), source=op.operands[0], ops=[op])
    if is_scatter and any(window.low or window.high for window in windowed.windows):
        # JAX never sets that attribute: it pads the operand instead.
        return "it has a padding attribute, with which XLA does not always choose the first of equal elements"
    return _absorb_pad(windowed, constants) if absorb else windowed


def read_windows(op: ir.OpView) -> Windows:
    """Return the window along each dimension of any `reduce_window` or `select_and_scatter`, from its attributes."""
    shape = op.operands[0].type.shape

    def per_dimension(name: str) -> list[int]:
        return list(op.attributes[name]) if name in op.attributes else [1] * len(shape)

    # The padding has a row (low, high) for each dimension. For a scalar it has no rows, and the attribute is not read.
    padding = np.array(op.padding) if op.padding is not None and shape else np.zeros((len(shape), 2), int)
    lows, highs = padding.T.tolist()
    taps = per_dimension("window_dimensions")
    strides = per_dimension("window_strides")
    input_dilations = per_dimension("base_dilations")
    kernel_dilations = per_dimension("window_dilations")
    return tuple(
        Window(size, taps[dim], strides[dim], lows[dim], highs[dim], input_dilations[dim], kernel_dilations[dim])
        for dim, size in enumerate(shape)
    )


def _absorb_pad(windowed: WindowedOp, constants: Constants) -> WindowedOp:
    """Fold the `pad` that produces the op's source into its windows. If that cannot be done, return `windowed`."""
    op = windowed.ops[0]
    pad = windowed.source.owner
    if not isinstance(pad, stablehlo.PadOp) or is_opted_out(pad):
        return windowed
    if not all(pad.operand.type.shape) or not pad.operand.type.has_static_shape:
        return windowed
    if constants.uniform(pad.padding_value) != reducer_identity(windowed.reducer, windowed.dtype):
        return windowed
    # The pad's widths will replace the op's own padding and input dilation, so the op must have neither.
    if any(window.low or window.high or window.input_dilation > 1 for window in windowed.windows):
        return windowed

    widths = zip(pad.operand.type.shape, pad.edge_padding_low, pad.edge_padding_high, pad.interior_padding, strict=True)
    windows = tuple(
        replace(window, size=size, low=low, high=high, input_dilation=interior + 1)
        for window, (size, low, high, interior) in zip(windowed.windows, widths, strict=True)
    )
    ops = [op]
    if isinstance(op, stablehlo.SelectAndScatterOp):
        # Its result has the padded shape, so the pad can only go together with a slice that undoes it.
        if (unpadding := _find_unpadding_slice(op, windows)) is None:
            return windowed
        ops.append(unpadding)
    return WindowedOp(windowed.reducer, windows, pad.operand, ops, pad)


def _pooling_reducer(op: stablehlo.SelectAndScatterOp) -> str | None:
    """Return "maximum" or "minimum" if `op` is the gradient of that pooling, and None otherwise.

    Such a gradient selects with `first >= second` or `first <= second`, which keeps the first of equal elements, and it
    adds what it scatters.
    """
    comparison, *rest = op.select.blocks[0].operations
    first, second = op.select.blocks[0].arguments
    scatter_reducer = reducer_of(op, region=1)
    if scatter_reducer != "stablehlo.add" or not isinstance(comparison, stablehlo.CompareOp) or len(rest) != 1:
        return None
    (terminator,) = rest
    if list(comparison.operands) != [first, second] or terminator.operands[0] != comparison.result:
        return None
    # A total order treats NaNs and signed zeros differently.
    if comparison.compare_type and stablehlo.ComparisonTypeAttr(comparison.compare_type).value == "TOTALORDER":
        return None
    direction = stablehlo.ComparisonDirectionAttr(comparison.comparison_direction).value
    return {"GE": "maximum", "LE": "minimum"}.get(direction)


def _find_unpadding_slice(op: ir.OpView, windows: Windows) -> ir.OpView | None:
    """Return the only user of `op` if that is a slice which removes exactly the padding of `windows`, or else None."""
    users = [use.owner for use in op.result.uses]
    if len(users) != 1 or not isinstance(user := users[0], stablehlo.SliceOp):
        return None
    # A slice with unit strides cannot remove holes, nor restore the elements that negative padding has cut off.
    if any(window.input_dilation != 1 or window.high < 0 for window in windows):
        return None
    kept = list(zip(user.start_indices, user.limit_indices, user.strides, strict=True))
    return user if kept == [(window.low, window.low + window.size, 1) for window in windows] else None
