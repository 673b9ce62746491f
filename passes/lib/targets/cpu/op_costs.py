"""The seconds that windowed ops, sums, resizes and narrow products take on one core, in XLA's code and in a kernel.

Each of XLA's is about the least that was measured, and each kernel's about the most, so that a doubt leaves the op
alone. They were timed op by op, on about 2 MiB, on an AMD EPYC with AVX2.
`benchmarks.cpu.ordinary` checks them on whole programs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hlopass.dialect_utils.conv.convolution import Windows, is_trivial
from hlopass.dialect_utils.ir.dtypes import NARROW
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.elementwise import TRANSCENDENTALS

_NS = 1e-9
# To read or write an element of float32, in a pass over a tensor.
ELEMENT_SECONDS = 0.08 * _NS
# For `exp` or `tanh` of an element, a kernel takes this long, and XLA so much longer.
FUNCTION_SECONDS, FUNCTION_SAVING = 0.25 * _NS, 0.3 * _NS
_LANES, _MARGIN = 8, 1.15
_LEAST_LIBRARY_ELEMENTS = 4096
# LLVM writes out a window of so few taps, and then vectorises the loop around it.
_UNROLLED_TAPS = 8
# XLA gives each output of a shorter running total a window, and makes a tree of a longer one.
_TREE_LENGTH = 17
_EXTREMES = "maximum", "minimum"


def is_in_library(windows: Windows, reducer: str, number: str) -> bool:
    """Whether a `reduce_window` goes to XLA's library, which takes in the arithmetic before it."""
    is_taken = reducer in _EXTREMES if number == "bf16" else reducer != "multiply" and number in ("f32", "f64")
    is_apart = all(w.stride == w.taps and w.input_dilation == w.kernel_dilation == 1 for w in windows)
    return is_taken and is_apart and _inputs(windows) >= _LEAST_LIBRARY_ELEMENTS


def stock_slide(windows: Windows, reducer: str, number: str) -> float:
    long, is_extreme = [w for w in windows if w.taps > 1], reducer in _EXTREMES
    inner = math.prod(w.size for w in itertools.takewhile(is_trivial, reversed(windows)))
    taps, is_padded = math.prod(w.taps for w in long), any(max(w.low, w.high) > 0 for w in long)
    if long and is_in_library(windows, reducer, number):
        # It starts anew for each run of elements that lie side by side.
        each = 0.1 + (3 / long[-1].taps if inner == 1 else 2.5 / inner)
        if is_extreme and inner > 1:
            each += 1.2 if inner < _LANES else (0.15 + 0.8 / taps) * (number != "bf16")
        return each * _NS * _visits(windows)
    if len(long) > 1 and taps > _UNROLLED_TAPS:
        each = (0.55 if is_extreme else 0.33 if is_padded else 0.18) * (8 if number == "bf16" else 1)
    elif number == "bf16":
        each = 0.85 if is_extreme else 0.3
    elif inner == 1 and is_padded and taps > 2:
        each = 0.17
    else:
        each = 0.12 if 1 < inner < _LANES else (0.06 if is_extreme else 0.025) + 0.04 * (is_padded and taps > 4)
    return each * _NS * _visits(windows) + ELEMENT_SECONDS * _outputs(windows)


def most_slide(windows: Windows, reducer: str, number: str) -> float:
    """Of a `reduce_window` that a form gives to XLA."""
    return 2 * stock_slide(windows, reducer, number) + ELEMENT_SECONDS * _inputs(windows)


def kernel_slide(windows: Windows, reducer: str, number: str) -> float:
    """Its vectors run along the last of `windows`."""
    last = windows[-1]
    vectors, rows = ceil_div(last.output, _LANES), _outputs(windows[:-1])
    each = (0.55 if reducer in _EXTREMES else 0.22) + 0.6 * (last.stride - 1) + 0.35 * (number == "bf16")
    # Blocks of up to four vectors are masked at each padded end, and so is a vector that is not full.
    masked, is_ragged = min(vectors, 4 * ((last.low > 0) + (last.high > 0))), last.output % _LANES > 0
    taps = math.prod(ceil_div(w.taps, w.input_dilation) for w in windows)
    row = taps * (vectors * each + masked * 1.5 * last.stride + 0.8 * is_ragged) + 2 * is_ragged
    return _MARGIN * (rows * row * _NS + ELEMENT_SECONDS * (_inputs(windows) + _outputs(windows)))


def stock_running(outer: int, length: int, inner: int, number: str) -> float:
    slope = 0.06 if inner >= 64 else 0.12 if inner >= _LANES or length == 2 else 0.19
    each = 5 if length >= _TREE_LENGTH else slope * length
    return each * (3 if number == "bf16" else 1) * _NS * outer * length * inner


def kernel_running(outer: int, length: int, inner: int, number: str) -> float:
    each = 0.7 + 2 / length if inner == 1 else max(0.3, 4.4 / inner)
    return _MARGIN * (each + 0.3 * (number == "bf16")) * _NS * outer * length * inner


def stock_scatter(windows: Windows) -> float:
    return (2.2 if sum(w.taps > 1 for w in windows) > 1 else 0.65) * _NS * _visits(windows)


def kernel_scatter(windows: Windows, length: int, transposed: int) -> float:
    """Its vectors run along an axis of this `length`, for which XLA has `transposed` so many elements."""
    filled = length / (ceil_div(length, _LANES) * _LANES)
    return _MARGIN * ((0.1 * _visits(windows) + 0.2 * _inputs(windows)) / filled + 0.4 * transposed) * _NS


def masks_scatter(windows: Windows) -> float:
    return 0.7 * stock_scatter(windows)


def stock_sums(rows: int, columns: int, whole: int, operands: int) -> float:
    """Of an expression of so many operands, of which `whole` have all rows."""
    if rows * columns < _LEAST_LIBRARY_ELEMENTS:
        return kernel_sums(rows, columns, whole)
    each = 0.07 + 5 / columns if operands > 1 else 0.15 * (columns % _LANES > 0) + 0.02
    return (0.1 * whole + each) * _NS * rows * columns


def kernel_sums(rows: int, columns: int, whole: int) -> float:
    return 0.1 * whole * _NS * rows * columns


def stock_sum(count: int, run: int) -> float:
    """Beyond reading its operands. XLA's library starts anew for each `run` of elements that it treats alike."""
    return (0.05 + 4 / run) * _NS * count


def arithmetic(count: int, words: Sequence[str], is_kernel: bool) -> float:
    """Of elementwise ops, beyond reading and writing."""
    functions, roundings = (sum(word in kind for word in words) for kind in (TRANSCENDENTALS, NARROW))
    each = 0.012 * _NS * len(words) + FUNCTION_SECONDS * functions + 0.04 * _NS * roundings
    return count * (each if is_kernel else each + FUNCTION_SAVING * functions + 0.05 * _NS * roundings)


class Resizing(NamedTuple):
    """Of one axis, from `size` to `length`."""

    outer: int
    size: int
    length: int
    inner: int
    taps: int

    @property
    def inputs(self) -> int:
        return self.outer * self.size * self.inner

    @property
    def outputs(self) -> int:
        return self.outer * self.length * self.inner


def transposing(count: int) -> float:
    return 0.3 * _NS * count


def stock_resize(step: Resizing) -> float:
    return ((0.02 * step.size + 0.35) * step.outputs + 0.15 * step.inputs) * _NS


def stock_repeat(step: Resizing) -> float:
    return (0.07 if step.inner >= _LANES else 0.5) * _NS * step.outputs


def broadcast_repeat(step: Resizing) -> float:
    return 0.35 * _NS * step.outputs


def stock_unrepeat(step: Resizing) -> float:
    return (0.33 if step.inner >= _LANES else 2) * _NS * step.inputs


def shifts_resize(steps: Sequence[Resizing]) -> float:
    """With three axes, XLA's loops that interleave the outputs took over twice as long."""
    seconds = sum((0.2 + 0.03 * step.taps) * step.outputs + 0.3 * step.inputs for step in steps) * _NS
    return seconds * (2.5 if sum(step.length > step.size for step in steps) > 2 else 1)


def kernel_resize(step: Resizing) -> float:
    vectors = ceil_div(step.inner, min(_LANES, 1 << step.inner.bit_length() - 1))
    rows = step.outer * step.length * (0.6 + 0.25 * step.taps * vectors) * _NS
    return rows + ELEMENT_SECONDS * (step.inputs + step.outputs)


def stock_product(rows: int, inputs: int, outputs: int, sums_rows: bool) -> float:
    """Of a dense layer, or with `sums_rows` of its weights' gradient."""
    return rows * (0.02 * inputs * outputs + (0.2 if sums_rows else 0.08) * (inputs + outputs)) * _NS


def stock_wide_product(rows: int, inputs: int, outputs: int, number: str) -> float:
    """It packs all weights before it starts, and widens bfloat16 in its innermost loop."""
    return (1.9 if number == "bf16" else 1.03) * kernel_product(rows, inputs, outputs) + 0.3 * _NS * inputs * outputs


def kernel_product(rows: int, inputs: int, outputs: int) -> float:
    return 0.0212 * rows * inputs * outputs * _NS


def _inputs(windows: Windows) -> int:
    return math.prod(w.size for w in windows)


def _outputs(windows: Windows) -> int:
    return math.prod(w.output for w in windows)


def _visits(windows: Windows) -> int:
    return math.prod(w.output * w.taps for w in windows)
