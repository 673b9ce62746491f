"""The forms of a `reduce_window`: a few short windows, one after the other, in place of a large one.

No form takes a difference of running sums, so a huge value or a NaN spoils only the windows that hold it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Window, Windows, is_trivial
from hlopass.dialect_utils.ir.numbers import NumberType
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu.codegen.reach import Reach
from hlopass.passes.cpu.kernels.pool import Slide, collapsed
from hlopass.passes.cpu.machine import host
from hlopass.passes.windows.reducers import combine, identities

Step = Callable[[Tensor, str, Windows], Tensor]
# A second pass over the tensor costs about as much as this many taps.
_PASS_TAPS = 6
_SHORT_TAPS = 8


def is_large(windows: Windows) -> bool:
    """Whether steps do clearly less work than the whole window."""
    long = [w for w in windows if w.taps > 1]
    whole, apart = math.prod(w.taps / w.input_dilation for w in long), 0.0
    for index, w in enumerate(long):
        apart += (w.taps / w.input_dilation + _PASS_TAPS) * math.prod(later.stride for later in long[index + 1 :])
    return apart < whole or any(map(_is_long, long))


def in_steps(x: Tensor, reducer: str, windows: Windows, step: Step) -> Tensor:
    if not is_large(windows):
        return step(x, reducer, windows)
    for axis, window in enumerate(windows):
        if not is_trivial(window):
            x = _along(x, reducer, axis, window, step)
    return x


def on_axis(x: Tensor, axis: int, window: Window) -> Windows:
    return tuple(window if own == axis else Window(size, 1) for own, size in enumerate(x.shape))


def _is_long(w: Window) -> bool:
    return w.input_dilation == 1 and w.stride * (_SHORT_TAPS + _PASS_TAPS) + w.taps / _SHORT_TAPS < 0.6 * w.taps


def _along(x: Tensor, reducer: str, axis: int, w: Window, step: Step) -> Tensor:
    """A long window is a window of short windows, and one for the taps that are left over."""
    if not _is_long(w):
        return step(x, reducer, on_axis(x, axis, w))
    count, rest = divmod(w.taps, _SHORT_TAPS)
    apart = _SHORT_TAPS * w.kernel_dilation
    length = (w.output - 1) * w.stride + (count - 1) * apart + 1
    y = step(x, reducer, on_axis(x, axis, replace(w, taps=_SHORT_TAPS, stride=1).with_output(length)))
    y = _along(y, reducer, axis, Window(length, count, w.stride, kernel_dilation=apart), step)
    if not rest:
        return y
    last = replace(w, taps=rest, low=w.low - count * apart).with_output(w.output)
    return combine(reducer, y, step(x, reducer, on_axis(x, axis, last)))


def as_op(x: Tensor, reducer: str, windows: Windows) -> Tensor:
    """A plain `reduce_window`."""
    start = identities(reducer, (), x.element_type)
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
        stablehlo.return_([combine(reducer, *map(Tensor, body.arguments)).value])
    return Tensor(op.results[0])


def as_kernel(x: Tensor, reducer: str, windows: Windows) -> Tensor:
    *outer, last = windows
    if last.input_dilation > 1:
        # The lanes of a vector all take the same taps.
        x = x.pad({x.rank - 1: (0, 0, last.input_dilation - 1)}, identities(reducer, (), x.element_type))
        windows = (*outer, replace(last, size=x.shape[-1], input_dilation=1))
    kernel = Slide(NumberType.of(x.element_type).name, host().bits, reducer, collapsed(windows, may_flatten=True))
    return kernel.call([x], [w.output for w in windows])


def counts(windows: Windows, element_type: ir.Type) -> Tensor:
    """How many elements each window holds, which is the divisor of a mean: a product of one count for each axis."""
    shape, factors = [w.output for w in windows], []
    for axis, w in enumerate(windows):
        spans = (Reach(w).taps(output, 1, 0, w.taps) for output in range(w.output if not is_trivial(w) else 1))
        own = np.array([max(0, taps.stop - taps.start) for taps in spans], np.int64)  # type: ignore[type-var]
        if (own != own[0]).any():
            factors.append(
                Tensor(stablehlo.constant(ir.DenseElementsAttr.get(own))).convert(element_type).broadcast(shape, [axis])
            )
        elif own[0] != 1:
            factors.append(Tensor.full(shape, int(own[0]), element_type))
    return functools.reduce(operator.mul, factors) if factors else Tensor.full(shape, 1, element_type)
