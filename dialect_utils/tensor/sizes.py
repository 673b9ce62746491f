"""Integer arithmetic on the lengths of axes, which the builders, the planners and the kernels share."""

from __future__ import annotations


def ceil_div(dividend: int, divisor: int) -> int:
    """Divide and round up: `ceil_div(7, 2)` is 4, and `ceil_div(-7, 2)` is -3."""
    return -(-dividend // divisor)


def round_up(count: int, tile: int) -> int:
    """Round `count` up to a multiple of `tile`: `round_up(10, 8)` is 16."""
    return ceil_div(count, tile) * tile


def size_after_dilation(size: int, dilation: int) -> int:
    """Return the length that `size` elements span when they stand `dilation` apart: 3 at dilation 2 span 5."""
    return (size - 1) * dilation + 1 if size else 0
