"""Arithmetic on the lengths of axes."""

from __future__ import annotations


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def rounded(count: int, tile: int) -> int:
    """`count`, rounded up to whole tiles."""
    return ceil_div(count, tile) * tile


def dilated(size: int, dilation: int) -> int:
    """The length that `size` elements span when they stand `dilation` apart."""
    return (size - 1) * dilation + 1 if size else 0
