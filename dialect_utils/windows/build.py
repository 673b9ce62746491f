"""Building a `reduce_window`."""

from __future__ import annotations

from dataclasses import replace
from typing import Protocol

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Window, Windows
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.windows.reducers import apply_reducer, identity_tensor

# It marks a `reduce_window` that is a part of a form.
PLANNED = "hlopass.planned"


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


def windows_along_axis(x: Shaped, axis: int, window: Window) -> Windows:
    return tuple(window if index == axis else Window(size, 1) for index, size in enumerate(x.shape))


def build_reduce_window(x: Tensor, reducer: str, windows: Windows) -> Tensor:
    """A plain `reduce_window`."""
    start = identity_tensor(reducer, (), x.element_type)
    # XLA takes no negative padding here.
    x = x.pad(
        {axis: (w.low, w.high, w.input_dilation - 1) for axis, w in enumerate(windows) if min(w.low, w.high) < 0}, start
    )
    windows = tuple(
        replace(w, size=w.padded, low=0, high=0, input_dilation=1) if min(w.low, w.high) < 0 else w for w in windows
    )
    op = stablehlo.ReduceWindowOp(
        [ir.RankedTensorType.get([w.output for w in windows], x.element_type)],
        [x.value],
        [start.value],
        [w.taps for w in windows],
        window_strides=[w.stride for w in windows],
        base_dilations=[w.input_dilation for w in windows],
        window_dilations=[w.kernel_dilation for w in windows],
        padding=ir.DenseIntElementsAttr.get(np.array([(w.low, w.high) for w in windows], np.int64)),
    )
    body = op.body.blocks.append(start.value.type, start.value.type)
    with ir.InsertionPoint(body):
        stablehlo.return_([apply_reducer(reducer, *map(Tensor, body.arguments)).value])
    op.attributes[PLANNED] = ir.UnitAttr.get()
    return Tensor(op.results[0])
