"""Building the forms of a `reduce_window`: a few short windows, one after the other, in place of a large one.

Each of those short reductions is a *step*, and is built as a generated kernel or as a `reduce_window` of its own. An
11 x 11 window becomes an 11 x 1 step and a 1 x 11 step, which is 22 taps for each output and not 121. A long window
along one dimension is split further, into a window of short windows. `choice.py` says when each form is offered.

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
from hlopass.dialect_utils.windows.build import build_reduce_window, windows_along_axis
from hlopass.dialect_utils.windows.reducers import accumulation_dtype, apply_reducer, identity_tensor
from hlopass.passes.lib.cpu.codegen.footprint import WindowFootprint
from hlopass.passes.lib.cpu.kernels.pool import ReduceWindowKernel, collapse_windows

# A second pass over the tensor costs about as much as this many taps.
_TAPS_PER_PASS = 6
# The number of taps in each short window that a long one is split into.
_SHORT_TAPS = 8
# A window along one dimension is split if that leaves less than this fraction of its work.
_MAX_SPLIT_WORK = 0.6


def is_worth_splitting(windows: Windows) -> bool:
    """Return whether reducing in several steps is clearly less work than reducing the whole window at once.

    Work is counted in taps for each final output. A 3 x 3 window takes 9 at once, and 2 * (3 + 6) = 18 in steps, where
    6 is `_TAPS_PER_PASS`. Taps that fall on the holes of an input dilation are not counted.
    """
    extended = [w for w in windows if w.taps > 1]
    work_at_once = math.prod(w.taps / w.input_dilation for w in extended)
    work_in_steps = 0.0
    for index, w in enumerate(extended):
        # A step has more outputs than the final result, as the strides of the later steps are yet to be applied.
        later_strides = math.prod(later.stride for later in extended[index + 1 :])
        work_in_steps += (w.taps / w.input_dilation + _TAPS_PER_PASS) * later_strides
    return work_in_steps < work_at_once or any(map(_is_long, extended))


def _is_long(w: Window) -> bool:
    """Return whether a 1-D window is worth splitting into short windows. At stride 1, that takes 30 taps or more."""
    # The short windows run at stride 1, and then one tap is left for each of them.
    split_work = w.stride * (_SHORT_TAPS + _TAPS_PER_PASS) + w.taps / _SHORT_TAPS
    return w.input_dilation == 1 and split_work < _MAX_SPLIT_WORK * w.taps


def _reduce_in_steps(
    x: Any, windows: Windows, reduce_step: Callable[[Any, Windows], Any], combine: Callable[[Any, Any], Any]
) -> Any:
    """Reduce `windows` of `x`, in several steps if that is worth it.

    `x` is a `Tensor`, or anything else with a `shape`, so that the same code can build the steps and list them.
    `reduce_step` performs one step, and `combine` applies the reducer to two results of the same shape.
    """

    def reduce_along(x: Any, axis: int, w: Window) -> Any:
        """Reduce along one axis. A long window becomes a window of short windows, and one for the taps that are left.

        For 35 taps, the first step reduces each run of 8 inputs, at every position. The second reduces 4 of those
        results that are 8 apart, which covers 32 taps. A third step reduces the last 3 taps of the input.
        """
        if not _is_long(w):
            return reduce_step(x, windows_along_axis(x, axis, w))
        short_count, leftover_taps = divmod(w.taps, _SHORT_TAPS)
        spacing = _SHORT_TAPS * w.kernel_dilation
        # The number of positions at which the second step reads a short window's result.
        positions = (w.output - 1) * w.stride + (short_count - 1) * spacing + 1
        short = replace(w, taps=_SHORT_TAPS, stride=1).with_output(positions)
        y = reduce_step(x, windows_along_axis(x, axis, short))
        y = reduce_along(y, axis, Window(positions, short_count, w.stride, kernel_dilation=spacing))
        if not leftover_taps:
            return y
        # Less low padding moves the window forwards, past the taps that the short windows have covered.
        leftover = replace(w, taps=leftover_taps, low=w.low - short_count * spacing).with_output(w.output)
        return combine(y, reduce_step(x, windows_along_axis(x, axis, leftover)))

    if not is_worth_splitting(windows):
        return reduce_step(x, windows)
    for axis, window in enumerate(windows):
        if not is_trivial(window):
            x = reduce_along(x, axis, window)
    return x


class _ShapeOnly(NamedTuple):
    """Stands in for a tensor while the steps are listed, so that no IR is built."""

    shape: list[int]


def list_steps(windows: Windows) -> list[Windows]:
    """Return the windows of each step that the forms below would build, for estimating their cost."""
    steps = []

    def record_step(_: _ShapeOnly, step: Windows) -> _ShapeOnly:
        steps.append(step)
        return _ShapeOnly([w.output for w in step])

    _reduce_in_steps(_ShapeOnly([w.size for w in windows]), windows, record_step, lambda first, _: first)
    return steps


def build_with_ops(x: Tensor, reducer: str, windows: Windows) -> Tensor:
    """Build the reduction with one `reduce_window` for each step."""

    def reduce_step(x: Tensor, step: Windows) -> Tensor:
        return build_reduce_window(x, reducer, step)

    return _reduce_in_steps(x, windows, reduce_step, functools.partial(apply_reducer, reducer))


def build_with_kernels(x: Tensor, reducer: str, windows: Windows, bits: int) -> Tensor:
    """Build the reduction with one generated kernel for each step, with vectors of `bits` bits.

    If there are several steps, 16-bit floats give a float32 result, so that the caller rounds only once.
    """
    dtype = accumulation_dtype(x.element_type)
    result_type = dtype.to_ir() if is_worth_splitting(windows) else x.element_type

    def reduce_step(x: Tensor, step: Windows) -> Tensor:
        *outer, last = step
        if last.input_dilation > 1:
            # All lanes of a vector take the same taps, so the holes along the last dimension must really be there.
            x = x.pad({x.rank - 1: (0, 0, last.input_dilation - 1)}, identity_tensor(reducer, (), x.element_type))
            step = (*outer, replace(last, size=x.shape[-1], input_dilation=1))
        kernel = ReduceWindowKernel(dtype.name, bits, reducer, collapse_windows(step, may_flatten=True))
        return kernel.call([x], [w.output for w in step], result_type)

    return _reduce_in_steps(x, windows, reduce_step, functools.partial(apply_reducer, reducer))


def build_window_counts(windows: Windows, element_type: ir.Type) -> Tensor:
    """Build the number of real elements, not padding or holes, in each window. That is the divisor of a mean.

    It is a product of one count for each axis. With 3 taps and `SAME` padding, an axis of 4 has the counts 2, 3, 3, 2.
    """
    shape = [w.output for w in windows]
    factors = []
    for axis, w in enumerate(windows):
        # A trivial window has the same count for every output, so one output is enough.
        outputs = range(1 if is_trivial(w) else w.output)
        tap_ranges = (WindowFootprint(w).taps(output, rows=1, first_tap=0, end_tap=w.taps) for output in outputs)
        # A window that holds only padding may stop before it starts.
        counts = np.fromiter((max(0, cast(int, taps.stop - taps.start)) for taps in tap_ranges), np.int64)
        if (counts != counts[0]).any():
            constant = Tensor(stablehlo.constant(ir.DenseElementsAttr.get(counts)))
            factors.append(constant.convert(element_type).broadcast(shape, [axis]))
        elif counts[0] != 1:
            factors.append(Tensor.full(shape, int(counts[0]), element_type))
    return functools.reduce(operator.mul, factors) if factors else Tensor.full(shape, 1, element_type)
