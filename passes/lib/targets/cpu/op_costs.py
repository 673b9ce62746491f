"""Measured costs of pools, cumulative ops, sums, resizes and matmuls on one core, in XLA's code and in a generated
kernel.

The CPU passes put these into their proposals to the profitability check. All times are returned in seconds. The
functions named `stock_*` are for XLA's code, and give about the least time that was measured. Those named `kernel_*`
give about the most, so that in doubt the op is left alone. XLA's *library* is the ready-made vectorised routines that
XLA:CPU calls for some reductions, in place of a loop that LLVM compiles.

The bare numbers are nanoseconds, for each element or each tap that is visited. They were timed op by op, on tensors of
about 2 MiB, on an AMD EPYC with AVX2. `benchmarks.cpu.ordinary` checks them on whole programs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hlopass.dialect_utils.conv.convolution import Windows, is_trivial
from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.elementwise import TRANSCENDENTALS

_NS = 1e-9
# The time to read or write one float32 in a pass over a tensor.
ELEMENT_SECONDS = 0.08 * _NS
# The time that a kernel takes for `exp` or `tanh` of one element.
FUNCTION_SECONDS = 0.25 * _NS
# The time that XLA takes for it on top of that.
FUNCTION_SAVING = 0.3 * _NS
# The float32 lanes of an AVX2 vector.
_LANES = 8
# The safety factor on a kernel's measured time.
_MARGIN = 1.15
# XLA gives its library no reduction of fewer elements.
_MIN_LIBRARY_ELEMENTS = 4096
# LLVM unrolls a window of up to this many taps, and then vectorises the loop around it.
_UNROLLED_TAPS = 8
# XLA computes a shorter cumulative op with a window for each output, and one of this length or more as a tree.
_TREE_LENGTH = 17
_EXTREMES = "maximum", "minimum"


def is_in_library(windows: Windows, reducer: str, dtype: str) -> bool:
    """Tell whether XLA gives a `reduce_window` to its library, which also fuses the arithmetic before it."""
    is_supported = (dtype in ("f32", "f64") and reducer != "multiply") or (dtype == "bf16" and reducer in _EXTREMES)
    # Each window starts where the one before ends.
    are_back_to_back = all(w.stride == w.taps and w.input_dilation == w.kernel_dilation == 1 for w in windows)
    return is_supported and are_back_to_back and _inputs(windows) >= _MIN_LIBRARY_ELEMENTS


def stock_reduce_window(windows: Windows, reducer: str, dtype: str) -> float:
    """Return XLA's time for a `reduce_window`, which has a window for each dimension."""
    long = [w for w in windows if w.taps > 1]
    is_extreme = reducer in _EXTREMES
    # The contiguous elements after the last windowed dimension, along which XLA can vectorise.
    inner = math.prod(w.size for w in itertools.takewhile(is_trivial, reversed(windows)))
    taps = math.prod(w.taps for w in long)
    is_padded = any(max(w.low, w.high) > 0 for w in long)
    if long and is_in_library(windows, reducer, dtype):
        # The library has a fixed overhead for each contiguous run of elements.
        each = 0.1 + (3 / long[-1].taps if inner == 1 else 2.5 / inner)
        if is_extreme and inner > 1:
            if inner < _LANES:
                each += 1.2
            elif dtype != "bf16":
                each += 0.15 + 0.8 / taps
        return each * _NS * _visits(windows)
    if len(long) > 1 and taps > _UNROLLED_TAPS:
        # LLVM keeps the loops over the window, and does not vectorise the one around them.
        sum_each = 0.33 if is_padded else 0.18
        each = (0.55 if is_extreme else sum_each) * (8 if dtype == "bf16" else 1)
    elif dtype == "bf16":
        each = 0.85 if is_extreme else 0.3
    elif inner == 1 and is_padded and taps > 2:
        each = 0.17
    elif 1 < inner < _LANES:
        each = 0.12
    else:
        each = (0.06 if is_extreme else 0.025) + (0.04 if is_padded and taps > 4 else 0)
    return each * _NS * _visits(windows) + ELEMENT_SECONDS * _outputs(windows)


def reduce_window_upper_bound(windows: Windows, reducer: str, dtype: str) -> float:
    """Return a cautious time for a `reduce_window` that one of our forms emits, since `stock_reduce_window`
    errs low.
    """
    return 2 * stock_reduce_window(windows, reducer, dtype) + ELEMENT_SECONDS * _inputs(windows)


def kernel_reduce_window(windows: Windows, reducer: str, dtype: str) -> float:
    """Return a kernel's time for a `reduce_window`. Its vectors run along the last of `windows`."""
    last = windows[-1]
    vectors = ceil_div(last.output, _LANES)
    rows = _outputs(windows[:-1])
    each = (0.55 if reducer in _EXTREMES else 0.22) + 0.6 * (last.stride - 1) + (0.35 if dtype == "bf16" else 0)
    # Blocks of up to four vectors are masked at each padded end, and so is a vector that is not full.
    masked = min(vectors, 4 * ((last.low > 0) + (last.high > 0)))
    is_ragged = last.output % _LANES > 0
    taps = math.prod(ceil_div(w.taps, w.input_dilation) for w in windows)
    # A row is one run of outputs along the last dimension. `each` is the time of one tap for one vector.
    row = taps * (vectors * each + masked * 1.5 * last.stride + 0.8 * is_ragged) + 2 * is_ragged
    return _MARGIN * (rows * row * _NS + ELEMENT_SECONDS * (_inputs(windows) + _outputs(windows)))


def stock_cumulative(outer: int, length: int, inner: int, dtype: str) -> float:
    """Return XLA's time for a cumulative op along the middle dimension of (outer, length, inner)."""
    if inner >= 64:
        slope = 0.06
    elif inner >= _LANES or length == 2:
        slope = 0.12
    else:
        slope = 0.19
    # Without a tree, each output visits all `length` taps, and `slope` is the time of one.
    each = 5 if length >= _TREE_LENGTH else slope * length
    return each * (3 if dtype == "bf16" else 1) * _NS * outer * length * inner


def kernel_cumulative(outer: int, length: int, inner: int, dtype: str) -> float:
    """Return a kernel's time for a cumulative op along the middle dimension of (outer, length, inner)."""
    each = 0.7 + 2 / length if inner == 1 else max(0.3, 4.4 / inner)
    return _MARGIN * (each + (0.3 if dtype == "bf16" else 0)) * _NS * outer * length * inner


def stock_select_and_scatter(windows: Windows) -> float:
    """Return XLA's time for the gradient of a max or min pool."""
    return (2.2 if sum(w.taps > 1 for w in windows) > 1 else 0.65) * _NS * _visits(windows)


def kernel_select_and_scatter(windows: Windows, length: int, transposed: int) -> float:
    """Return the kernels' time for a pool's gradient.

    Their vectors run along an axis of this `length`. `transposed` is the number of elements that XLA must transpose to
    make that axis the innermost.
    """
    # This is the fraction of the vectors' lanes that hold an element.
    filled = length / (ceil_div(length, _LANES) * _LANES)
    return _MARGIN * ((0.1 * _visits(windows) + 0.2 * _inputs(windows)) / filled + 0.4 * transposed) * _NS


def masked_select_and_scatter(windows: Windows) -> float:
    """Return the time of the portable form of a pool's gradient, which compares and selects whole tensors for
    each tap.
    """
    return 0.7 * stock_select_and_scatter(windows)


def stock_column_sums(rows: int, columns: int, whole: int, operands: int) -> float:
    """Return XLA's time to sum each column of an elementwise expression.

    The expression has this many `operands`, of which `whole` have the full shape, and the rest are broadcast.
    """
    if rows * columns < _MIN_LIBRARY_ELEMENTS:
        # XLA compiles a loop of its own for so small a sum, which is taken to be as fast as a kernel.
        return kernel_column_sums(rows, columns, whole)
    each = 0.07 + 5 / columns if operands > 1 else (0.15 if columns % _LANES else 0) + 0.02
    return (0.1 * whole + each) * _NS * rows * columns


def kernel_column_sums(rows: int, columns: int, whole: int) -> float:
    """Return a kernel's time for the same sums, which is that of reading the `whole` operands."""
    return 0.1 * whole * _NS * rows * columns


def stock_sum(count: int, run: int) -> float:
    """Return XLA's time to add up `count` elements, beyond reading them.

    Its library has a fixed overhead for each contiguous `run` of elements that it treats alike.
    """
    return (0.05 + 4 / run) * _NS * count


def arithmetic(count: int, opcodes: Sequence[str], *, is_kernel: bool) -> float:
    """Return the time of some elementwise ops on `count` elements, beyond reading and writing them.

    It is that of a generated kernel if `is_kernel`, and otherwise XLA's.
    """
    functions = sum(opcode in TRANSCENDENTALS for opcode in opcodes)
    # An opcode that names a 16-bit type rounds to it.
    roundings = sum(opcode in HALF_FLOATS for opcode in opcodes)
    each = 0.012 * _NS * len(opcodes) + FUNCTION_SECONDS * functions + 0.04 * _NS * roundings
    return count * (each if is_kernel else each + FUNCTION_SAVING * functions + 0.05 * _NS * roundings)


class AxisResize(NamedTuple):
    """The resize of one axis, from (outer, size, inner) to (outer, length, inner). Each output reads `taps` inputs."""

    outer: int
    size: int
    length: int
    inner: int
    taps: int

    @property
    def inputs(self) -> int:
        """The number of elements of the operand."""
        return self.outer * self.size * self.inner

    @property
    def outputs(self) -> int:
        """The number of elements of the result."""
        return self.outer * self.length * self.inner


def transposing(count: int) -> float:
    """Return XLA's time to transpose `count` elements."""
    return 0.3 * _NS * count


def stock_resize(step: AxisResize) -> float:
    """Return XLA's time for a resize as JAX writes it: a matmul with a full matrix of weights."""
    return ((0.02 * step.size + 0.35) * step.outputs + 0.15 * step.inputs) * _NS


def stock_repeat(step: AxisResize) -> float:
    """Return XLA's time for a nearest-neighbour resize as JAX writes it: a gather."""
    return (0.07 if step.inner >= _LANES else 0.5) * _NS * step.outputs


def broadcast_repeat(step: AxisResize) -> float:
    """Return the time of a nearest-neighbour resize as a broadcast and a reshape."""
    return 0.35 * _NS * step.outputs


def stock_repeat_gradient(step: AxisResize) -> float:
    """Return XLA's time for the gradient of a nearest-neighbour resize, which is a scatter."""
    return (0.33 if step.inner >= _LANES else 2) * _NS * step.inputs


def shifted_sum_resize(steps: Sequence[AxisResize]) -> float:
    """Return the time of a resize as a weighted sum of shifted slices along each axis.

    If three axes grow, XLA's loops that interleave the outputs take over twice as long.
    """
    seconds = sum((0.2 + 0.03 * step.taps) * step.outputs + 0.3 * step.inputs for step in steps) * _NS
    return seconds * (2.5 if sum(step.length > step.size for step in steps) > 2 else 1)


def kernel_resize(step: AxisResize) -> float:
    """Return a kernel's time to resize one axis. Its vectors run along `inner`."""
    # A short `inner` gets narrower vectors, whose lanes are the largest power of two that it fills.
    lanes = min(_LANES, 1 << (step.inner.bit_length() - 1))
    vectors = ceil_div(step.inner, lanes)
    rows = step.outer * step.length * (0.6 + 0.25 * step.taps * vectors) * _NS
    return rows + ELEMENT_SECONDS * (step.inputs + step.outputs)


def stock_matmul(rows: int, inputs: int, outputs: int, *, is_weight_gradient: bool) -> float:
    """Return XLA's time for a dense layer with few features, or for the gradient of its weights."""
    return rows * (0.02 * inputs * outputs + (0.2 if is_weight_gradient else 0.08) * (inputs + outputs)) * _NS


def stock_wide_matmul(rows: int, inputs: int, outputs: int, dtype: str) -> float:
    """Return XLA's time for a wide dense layer. It packs all weights first, and widens bfloat16 in its
    innermost loop.
    """
    return (1.9 if dtype == "bf16" else 1.03) * kernel_matmul(rows, inputs, outputs) + 0.3 * _NS * inputs * outputs


def kernel_matmul(rows: int, inputs: int, outputs: int) -> float:
    """Return a kernel's time for a dense layer."""
    return 0.0212 * rows * inputs * outputs * _NS


def _inputs(windows: Windows) -> int:
    """Return the number of elements of a windowed op's operand."""
    return math.prod(w.size for w in windows)


def _outputs(windows: Windows) -> int:
    """Return the number of elements of a windowed op's result."""
    return math.prod(w.output for w in windows)


def _visits(windows: Windows) -> int:
    """Return the number of pairs of an output and one of its taps."""
    return math.prod(w.output * w.taps for w in windows)
