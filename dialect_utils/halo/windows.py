"""One shard's part of a window, when its outputs or its taps are cut."""

from __future__ import annotations

from dataclasses import replace

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.halo.ranges import Link, Span


def reach(window: Window, of_taps: bool = False) -> Link:
    """From an output, or from a tap, to the inputs that it reads."""
    step, extent = (window.stride, window.span - 1)
    if of_taps:
        step, extent = window.kernel_dilation, (window.output - 1) * window.stride
    return Link(step, -window.low, extent - window.low, window.input_dilation)


def local_window(window: Window, loop: Span, of_taps: bool = False) -> Window:
    """For the outputs or the taps of `loop`, on the inputs that they reach."""
    cells = (link := reach(window, of_taps)).span(loop)
    local = replace(window, size=cells.size, low=cells.low * link.over - loop.low * link.times - link.first)
    return replace(local, taps=loop.size).with_output(window.output) if of_taps else local.with_output(loop.size)
