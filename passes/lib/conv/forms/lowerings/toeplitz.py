"""Toeplitz blocks: computing several neighbouring outputs of a dimension at once, as output features.

A convolution is a product with a Toeplitz matrix, and one block of that matrix can serve as a wider kernel. With the
taps (a, b, c) and blocks of 2, the outputs 2j and 2j + 1 are two features of a window of 4 taps and stride 2:

    feature 0:  a b c 0
    feature 1:  0 a b c

This gives a filter with few features enough of them for a matmul, at the cost of multiplying by zeros. On a dilated
input, each feature takes only the taps that meet real elements, so the holes of the dilation are never multiplied.

To *unfold* an axis is to replace it by two that both step along it (`dialect_utils/tensor/unfold.py`). The new kernel
is the old one with its taps unfolded. For spatial dimension 0, the axes are `w0` for the taps, `o0` for the outputs,
and `b0` for the outputs within a block.

This module is mostly index arithmetic. `geometry.py` and `transforms/toeplitz_blocks.py` build the new convolution.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.dialect_utils.tensor.unfold import UnfoldedAxis, Unfolding


def phase_count(window: Window) -> int:
    """Return after how many outputs the taps meet the holes of the input's dilation in the same way again.

    With an input dilation of 2 and a stride of 1 there are two *phases*: the even outputs and the odd ones.
    """
    return window.input_dilation // math.gcd(window.stride, window.input_dilation)


@dataclass(frozen=True)
class ToeplitzWindow:
    """A window, and the equivalent one in Toeplitz blocks.

    Output `block_size * o + b - skip` of `old` is output `o`, feature `b`, of `new`. The new window has no dilation.
    """

    old: Window
    new: Window
    block_size: int
    skip: int
    """How many outputs of the first block come before the first real one, and are dropped."""

    def kernel_unfolding(self, dimension: int) -> Unfolding:
        """Return the unfolding that turns the old taps into the new taps and the axis `b` of a block's outputs.

        The next new tap reads the next real input, which is `input_dilation` places on in the old kernel. The next
        output of a block sees the same input `stride` places earlier in the old kernel.
        """
        old = self.old
        taps = f"w{dimension}"
        # New tap 0 of the first block reads input `-new.low`, which is at `-new.low * input_dilation` once dilated. The
        # block's first output is the old output `-skip`, whose window begins at `-skip * stride - old.low`. The
        # difference is the position in the dilated old kernel that meets that input.
        start = old.low + self.skip * old.stride - self.new.low * old.input_dilation
        along_taps = UnfoldedAxis(taps, count=self.new.taps, step=old.input_dilation)
        along_block = UnfoldedAxis(f"b{dimension}", count=self.block_size, step=-old.stride)
        return Unfolding(taps, start, along_taps, along_block, dilation=old.kernel_dilation)

    @functools.cached_property
    def adds_zeros(self) -> bool:
        """Whether the new kernel holds zeros, from the old kernel's dilation or from beyond its ends."""
        unfolding = self.kernel_unfolding(dimension=0)  # The dimension only names the axes.
        # The unfolding reads from a span of `unfolding.length` positions of the old kernel, which begins at `first`.
        first = unfolding.start - unfolding.backwards
        return self.old.kernel_dilation > 1 or first < 0 or first + unfolding.length > self.old.taps

    def join(self, y: NamedTensor, dimension: int) -> NamedTensor:
        """Merge the block axis of a result back into its outputs, and drop the outputs that the old window lacks."""
        outputs = f"o{dimension}"
        y = y.merge((outputs, f"b{dimension}"), outputs)
        return y.slice({outputs: range(self.skip, self.skip + self.old.output)})


@functools.lru_cache(maxsize=4096)
def toeplitz_window(window: Window, block_size: int) -> ToeplitzWindow:
    """Return `window` in blocks of `block_size`, which is a multiple of its phase count or covers its whole output."""
    dilation = window.input_dilation
    output = window.output

    def inputs_read(outputs: int, low: int) -> tuple[int, int]:
        """Return the first and last input that the first `outputs` outputs read, with a low padding of `low`.

        Both ends are included, and they may be in the padding. If the outputs read only holes, `last` can be below
        `first`. The new window then still gets one tap.
        """
        # The windows cover the dilated input from `-low` to `last_position`. Round both ends inwards, to real inputs.
        last_position = (outputs - 1) * window.stride + window.span - 1 - low
        return ceil_div(-low, dilation), last_position // dilation

    if block_size >= output:
        # With a single block the window does not slide, so it need not cover any padding.
        first, last = inputs_read(output, window.low)
        first = max(first, 0)
        last = min(last, window.size - 1)
        new = Window(window.size, taps=max(last - first + 1, 1), low=-first)
        return ToeplitzWindow(window, new.with_output(1), block_size=output, skip=0)

    def skipping(skip: int) -> ToeplitzWindow:
        """Return the blocks that begin `skip` outputs before the first real one, as more low padding would give."""
        first, last = inputs_read(block_size, window.low + skip * window.stride)
        inputs_per_block = block_size * window.stride // dilation
        new = Window(window.size, taps=max(last - first + 1, 1), stride=inputs_per_block, low=-first)
        return ToeplitzWindow(window, new.with_output(ceil_div(output + skip, block_size)), block_size, skip)

    # Starting a block at the right phase can save a tap.
    return min(map(skipping, range(phase_count(window))), key=lambda option: option.new.taps * option.new.output)
