"""Computing several outputs of a dimension at once, as features, under a banded kernel."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.dialect_utils.tensor.unfold import UnfoldedAxis, Unfolding


def period(window: Window) -> int:
    """After how many outputs the taps meet the input's dilation in the same way again."""
    return window.input_dilation // math.gcd(window.stride, window.input_dilation)


@dataclass(frozen=True)
class BandedWindow:
    """Output `tile * o + b - skip` of `old` is output `o`, feature `b`, of `new`, which has no dilation.

    With a tile of one period, the features are the phases of an input dilation. A longer tile gives a filter
    with few features enough of them for a matrix product, at the price of multiplying by zeros.
    """

    old: Window
    new: Window
    tile: int
    skip: int

    def kernel_unfolding(self, dimension: int) -> Unfolding:
        old, taps = self.old, f"w{dimension}"
        start = old.low + self.skip * old.stride - self.new.low * old.input_dilation
        first, second = (
            UnfoldedAxis(taps, self.new.taps, old.input_dilation),
            UnfoldedAxis(f"b{dimension}", self.tile, -old.stride),
        )
        return Unfolding(taps, start, first, second, old.kernel_dilation)

    @functools.cached_property
    def adds_zeros(self) -> bool:
        unfolding, old = self.kernel_unfolding(0), self.old
        first = unfolding.start - unfolding.backwards
        return old.kernel_dilation > 1 or first < 0 or first + unfolding.length > old.taps

    def join(self, y: NamedTensor, dimension: int) -> NamedTensor:
        outputs = f"o{dimension}"
        y = y.merge((outputs, f"b{dimension}"), outputs)
        return y.slice({outputs: range(self.skip, self.skip + self.old.output)})


@functools.lru_cache(maxsize=4096)
def band(window: Window, tile: int) -> BandedWindow:
    """`tile` is a multiple of the window's period, or else covers its whole output."""
    dilation, output = window.input_dilation, window.output

    def inputs_read(tile: int, low: int) -> tuple[int, int]:
        return -(low // dilation), ((tile - 1) * window.stride + window.span - 1 - low) // dilation

    if tile >= output:
        first, last = inputs_read(output, window.low)
        first, last = max(first, 0), min(last, window.size - 1)
        return BandedWindow(window, Window(window.size, max(last - first + 1, 1), low=-first).with_output(1), output, 0)

    def skipping(skip: int) -> BandedWindow:
        first, last = inputs_read(tile, window.low + skip * window.stride)
        new = Window(window.size, max(last - first + 1, 1), tile * window.stride // dilation, -first)
        return BandedWindow(window, new.with_output(ceil_div(output + skip, tile)), tile, skip)

    # Starting a tile at the right phase can save a tap.
    return min(map(skipping, range(period(window))), key=lambda option: option.new.taps * option.new.output)
