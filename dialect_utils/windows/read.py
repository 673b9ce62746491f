"""Reading `reduce_window` and `select_and_scatter` as values."""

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
from hlopass.dialect_utils.windows.reducers import REDUCERS, identity

_TYPES = {"f16", "bf16", "f32", "f64", *(f"{sign}i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


@dataclass(frozen=True)
class Windowed:
    """An op, with a window for each dimension of `source`. Its padding and holes hold the reducer's identity."""

    reducer: str
    windows: Windows
    source: ir.Value
    ops: list[ir.OpView]
    """The op, and a slice after it that is part of it."""
    pad: ir.OpView | None = None
    """A pad before it that is part of it."""

    @property
    def dtype(self) -> DType:
        return DType.from_ir(self.source.type.element_type)


def read(op: ir.OpView, constants: Constants, absorb: bool) -> Windowed | str:
    """The op, or why it is left alone. With `absorb`, a pad of the identity before it is read as its padding."""
    if is_opted_out(op):
        return "it was traced inside hlopass.leave_alone()"
    if len(op.results) != 1:
        return "it reduces several tensors at once"
    values = (*op.operands, *op.results)
    if not all(value.type.has_static_shape and all(value.type.shape) for value in values):
        return "a tensor is empty, or has a dynamic shape"
    if {str(value.type.element_type) for value in values} not in ({name} for name in _TYPES):
        return "its elements are not plain real numbers of one type"
    is_scatter, number = isinstance(op, stablehlo.SelectAndScatterOp), DType.from_ir(values[0].type.element_type)
    reducer = _selected(op) if is_scatter else (reducer_of(op) or "").removeprefix("stablehlo.")
    if reducer not in REDUCERS:
        return (
            "it is not the gradient of a maximum or a minimum" if is_scatter else "its reducer is not +, *, max or min"
        )
    if constants.uniform(op.operands[-1]) != identity("add" if is_scatter else reducer, number):
        return "its initial value is not known to be its reducer's identity"
    found = Windowed(reducer, windows_of(op), op.operands[0], [op])
    if is_scatter and any(w.low or w.high for w in found.windows):
        # JAX pads the operand instead.
        return "it has a padding attribute, with which XLA does not always choose the first of equal elements"
    pad = found.source.owner
    if not absorb or not isinstance(pad, stablehlo.PadOp) or is_opted_out(pad) or not all(pad.operand.type.shape):
        return found
    if not pad.operand.type.has_static_shape or constants.uniform(pad.padding_value) != identity(reducer, number):
        return found
    if any(w.low or w.high or w.input_dilation > 1 for w in found.windows):
        return found
    widths = zip(pad.operand.type.shape, pad.edge_padding_low, pad.edge_padding_high, pad.interior_padding, strict=True)
    windows = tuple(
        replace(window, size=size, low=low, high=high, input_dilation=holes + 1)
        for window, (size, low, high, holes) in zip(found.windows, widths, strict=True)
    )
    after = _unpadding(op, windows) if is_scatter else []
    return found if after is None else Windowed(reducer, windows, pad.operand, [op, *after], pad)


def windows_of(op: ir.OpView) -> Windows:
    shape = op.operands[0].type.shape

    def column(name: str) -> list[int]:
        return list(op.attributes[name]) if name in op.attributes else [1] * len(shape)

    padding = np.array(op.padding) if op.padding is not None and shape else np.zeros((len(shape), 2), int)
    columns = column("window_dimensions"), column("window_strides"), *padding.T.tolist()
    return tuple(map(Window, shape, *columns, column("base_dilations"), column("window_dilations")))


def _selected(op: stablehlo.SelectAndScatterOp) -> str | None:
    """The reducer whose gradient it is: it keeps the first of equal elements, and adds what it scatters."""
    (choice, *rest), (first, second) = op.select.blocks[0].operations, op.select.blocks[0].arguments
    if reducer_of(op, 1) != "stablehlo.add" or not isinstance(choice, stablehlo.CompareOp) or len(rest) != 1:
        return None
    order = choice.compare_type and stablehlo.ComparisonTypeAttr(choice.compare_type).value
    if list(choice.operands) != [first, second] or rest[0].operands[0] != choice.result or order == "TOTALORDER":
        return None
    return {"GE": "maximum", "LE": "minimum"}.get(stablehlo.ComparisonDirectionAttr(choice.comparison_direction).value)


def _unpadding(op: ir.OpView, windows: Windows) -> list[ir.OpView] | None:
    """The op's one user, if that cuts the padding off again."""
    users = [use.owner for use in op.result.uses]
    if len(users) != 1 or not isinstance(cut := users[0], stablehlo.SliceOp):
        return None
    kept = list(zip(cut.start_indices, cut.limit_indices, cut.strides, strict=True))
    is_plain = all(w.input_dilation == 1 and w.high >= 0 for w in windows)
    return users if is_plain and kept == [(w.low, w.low + w.size, 1) for w in windows] else None
