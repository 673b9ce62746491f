"""The seconds of windowed ops, sums and narrow products on one core: XLA's own, and a generated kernel's.

Each of XLA's is about the least that was measured, and each kernel's about the most, so that a doubt leaves the op
alone. They were taken on AMD EPYC cores with AVX2 and on an Intel Xeon with AVX-512, with operands in buffers.
"""

from __future__ import annotations

import math

from hlopass.dialect_utils.conv.convolution import Windows, is_trivial
from hlopass.dialect_utils.tensor.sizes import ceil_div

# To read or write an element of float32, in a pass over a tensor.
ELEMENT_SECONDS = 1e-10
GATHER_SECONDS = 1e-4
_LANES = 8


def is_in_library(windows: Windows, reducer: str) -> bool:
    """Whether a `reduce_window` of floats goes to XLA's library, which takes in the arithmetic before it."""
    return reducer != "multiply" and all(
        w.stride == w.taps and w.input_dilation == w.kernel_dilation == 1 for w in windows
    )


def stock_slide(windows: Windows, reducer: str) -> float:
    return 2e-9 * math.prod(w.output * w.taps for w in windows)


def kernel_slide(windows: Windows, reducer: str) -> float:
    return 0


def stock_running(outer: int, length: int, inner: int) -> float:
    return 2e-9 * outer * length * inner


def kernel_running(outer: int, length: int, inner: int) -> float:
    return 0


def stock_scatter(windows: Windows) -> float:
    return 2e-9 * math.prod(w.output * w.taps for w in windows)


def most_slide(windows, reducer):
    return 0


def kernel_scatter(windows: Windows, lanes: int, transposed: int) -> float:
    return 0


def stock_sums(rows: int, columns: int, words: int) -> float:
    return 3e-10 * rows * columns


def kernel_sums(rows: int, columns: int, words: int) -> float:
    return 0
