"""The forms of a `reduce_window`: a few short windows, one after the other, in place of a large one.

No form takes a difference of running sums, so a huge value or a NaN spoils only the windows that hold it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Window, Windows, is_trivial
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.windows.build import as_op, on_axis
from hlopass.dialect_utils.windows.reducers import combine, computed_in, identities
from hlopass.passes.lib.cpu.codegen.footprint import WindowFootprint
from hlopass.passes.lib.cpu.kernels.pool import ReduceWindowKernel, collapse_windows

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


def in_steps(x: Any, windows: Windows, step: Callable[[Any, Windows], Any], join: Callable[[Any, Any], Any]) -> Any:
    """`x` has a `shape`. `step` reduces windows of it, and `join` reduces two such results to one."""

    def along(x: Any, axis: int, w: Window) -> Any:
        """A long window is a window of short windows, and one for the taps that are left over."""
        if not _is_long(w):
            return step(x, on_axis(x, axis, w))
        count, rest = divmod(w.taps, _SHORT_TAPS)
        apart = _SHORT_TAPS * w.kernel_dilation
        length = (w.output - 1) * w.stride + (count - 1) * apart + 1
        y = step(x, on_axis(x, axis, replace(w, taps=_SHORT_TAPS, stride=1).with_output(length)))
        y = along(y, axis, Window(length, count, w.stride, kernel_dilation=apart))
        if not rest:
            return y
        last = replace(w, taps=rest, low=w.low - count * apart).with_output(w.output)
        return join(y, step(x, on_axis(x, axis, last)))

    if not is_large(windows):
        return step(x, windows)
    for axis, window in enumerate(windows):
        if not is_trivial(window):
            x = along(x, axis, window)
    return x


class _Shaped(NamedTuple):
    shape: list[int]


def steps_of(windows: Windows) -> list[Windows]:
    steps = []

    def note(_: _Shaped, step: Windows) -> _Shaped:
        steps.append(step)
        return _Shaped([w.output for w in step])

    in_steps(_Shaped([w.size for w in windows]), windows, note, lambda first, _: first)
    return steps


def as_ops(x: Tensor, reducer: str, windows: Windows) -> Tensor:
    return in_steps(x, windows, lambda x, step: as_op(x, reducer, step), functools.partial(combine, reducer))


def as_kernels(x: Tensor, reducer: str, windows: Windows, bits: int) -> Tensor:
    """The results of several steps are not rounded to bfloat16."""
    number = computed_in(x.element_type)
    result_type = number.to_ir() if is_large(windows) else x.element_type

    def step(x: Tensor, windows: Windows) -> Tensor:
        *outer, last = windows
        if last.input_dilation > 1:
            # The lanes of a vector all take the same taps.
            x = x.pad({x.rank - 1: (0, 0, last.input_dilation - 1)}, identities(reducer, (), x.element_type))
            windows = (*outer, replace(last, size=x.shape[-1], input_dilation=1))
        kernel = ReduceWindowKernel(number.name, bits, reducer, collapse_windows(windows, may_flatten=True))
        return kernel.call([x], [w.output for w in windows], result_type)

    return in_steps(x, windows, step, functools.partial(combine, reducer))


def _is_long(w: Window) -> bool:
    return w.input_dilation == 1 and w.stride * (_SHORT_TAPS + _PASS_TAPS) + w.taps / _SHORT_TAPS < 0.6 * w.taps


def counts(windows: Windows, element_type: ir.Type) -> Tensor:
    """How many elements each window holds, which is the divisor of a mean: a product of one count for each axis."""
    shape, factors = [w.output for w in windows], []
    for axis, w in enumerate(windows):
        spans = (
            WindowFootprint(w).taps(output, 1, 0, w.taps) for output in range(w.output if not is_trivial(w) else 1)
        )
        met = np.fromiter((max(0, cast(int, taps.stop - taps.start)) for taps in spans), np.int64)
        if (met != met[0]).any():
            factors.append(
                Tensor(stablehlo.constant(ir.DenseElementsAttr.get(met))).convert(element_type).broadcast(shape, [axis])
            )
        elif met[0] != 1:
            factors.append(Tensor.full(shape, int(met[0]), element_type))
    return functools.reduce(operator.mul, factors) if factors else Tensor.full(shape, 1, element_type)
