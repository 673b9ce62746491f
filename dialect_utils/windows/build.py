"""Building a `stablehlo.reduce_window` from `Window` values, for the forms of pooling and of cumulative reductions."""

from __future__ import annotations

from dataclasses import replace
from typing import Protocol

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Window, Windows
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.windows.reducers import apply_reducer, identity_tensor

# Marks a `reduce_window` that is part of a chosen form, so that `window-select-form` does not rewrite it again.
PLANNED = "hlopass.planned"


class HasShape(Protocol):
    """A `Tensor`, or a stand-in for one that only has a shape."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each dimension."""


def windows_along_axis(x: HasShape, axis: int, window: Window) -> Windows:
    """Return a window for each dimension of `x`: `window` along `axis`, and a trivial one elsewhere."""
    return tuple(window if index == axis else Window(size, 1) for index, size in enumerate(x.shape))


def build_reduce_window(x: Tensor, reducer: str, windows: Windows) -> Tensor:
    """Build a `reduce_window` of `x` that starts from the identity of `reducer`, and mark it as `PLANNED`."""
    identity = identity_tensor(reducer, (), x.element_type)
    # XLA accepts no negative padding on this op. So a dimension that has any gets a separate `pad`, which can crop.
    cropped = {axis: w for axis, w in enumerate(windows) if min(w.low, w.high) < 0}
    x = x.pad({axis: (w.low, w.high, w.input_dilation - 1) for axis, w in cropped.items()}, identity)
    windows = tuple(
        replace(w, size=w.padded, low=0, high=0, input_dilation=1) if axis in cropped else w
        for axis, w in enumerate(windows)
    )
    op = stablehlo.ReduceWindowOp(
        [ir.RankedTensorType.get([w.output for w in windows], x.element_type)],
        [x.value],
        [identity.value],
        [w.taps for w in windows],
        window_strides=[w.stride for w in windows],
        base_dilations=[w.input_dilation for w in windows],
        window_dilations=[w.kernel_dilation for w in windows],
        padding=ir.DenseIntElementsAttr.get(np.array([(w.low, w.high) for w in windows], np.int64)),
    )
    body = op.body.blocks.append(identity.value.type, identity.value.type)
    with ir.InsertionPoint(body):
        stablehlo.return_([apply_reducer(reducer, *map(Tensor, body.arguments)).value])
    op.attributes[PLANNED] = ir.UnitAttr.get()
    return Tensor(op.results[0])
