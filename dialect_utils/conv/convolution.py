"""Describe what a convolution computes, as frozen values that hold no IR and no layout.

`op.py` reads these from an op. The planner, the partitioners and the generated kernels all work on them, and use them
as keys of caches. A *tap* is one position of the window, that is, one index of the convolution's kernel along a spatial
dimension.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from hlopass.dialect_utils.tensor.sizes import ceil_div, size_after_dilation


@dataclass(frozen=True, slots=True)
class Window:
    """One spatial dimension of a convolution.

    Output `o` and tap `t`, which is an index into the kernel, read the input at

        (o * stride + t * kernel_dilation - low) / input_dilation

    if that is a whole number in `range(size)`, and read zero otherwise. For example, `Window(size=8, taps=3, stride=2,
    low=1)` has 4 outputs. The first reads the padding and the inputs 0 and 1, and the second the inputs 1, 2 and 3.
    """

    size: int
    """The length of the input, before dilation and padding."""
    taps: int
    """The length of the kernel, before dilation."""
    stride: int = 1
    """The distance between the windows of consecutive outputs."""
    low: int = 0
    """The padding before the dilated input. Negative padding removes elements."""
    high: int = 0
    """The padding after the dilated input, which may be negative too."""
    input_dilation: int = 1
    """The distance between consecutive inputs, with zeros between them. StableHLO calls it `lhs_dilation`."""
    kernel_dilation: int = 1
    """The distance between consecutive taps. StableHLO calls it `rhs_dilation`."""
    reversed: bool = False
    """Whether the kernel is read backwards, so that tap `t` has the weight at index `taps - 1 - t`."""

    @property
    def padded(self) -> int:
        """The length of the input after dilation and padding."""
        return size_after_dilation(self.size, self.input_dilation) + self.low + self.high

    @property
    def span(self) -> int:
        """The length of the kernel after dilation."""
        return size_after_dilation(self.taps, self.kernel_dilation)

    @property
    def output(self) -> int:
        """The length of the result. It is 0 if the window does not fit in the padded input."""
        return (self.padded - self.span) // self.stride + 1 if self.padded >= max(self.span, 1) else 0

    def with_output(self, output: int) -> Window:
        """Return this window with the least high padding, perhaps negative, that gives it `output` outputs."""
        needed = (output - 1) * self.stride + self.span
        return replace(self, high=needed - self.low - size_after_dilation(self.size, self.input_dilation))

    def swapped(self) -> Window:
        """Return the window in which the input and the kernel swap roles. It gives the same outputs, in reverse order.

        This window must not be `reversed`. With 8 inputs and 3 taps there are 6 outputs. Swapped, 8 taps slide over 3
        inputs that are padded by 5 on each side.
        """
        window = Window(
            size=self.taps,
            taps=self.size,
            stride=self.stride,
            low=(self.output - 1) * self.stride - self.low,
            input_dilation=self.kernel_dilation,
            kernel_dilation=self.input_dilation,
        )
        return window.with_output(self.output)

    def cropped(self) -> tuple[int, Window]:
        """Turn negative padding into a slice of the input. Return the slice's start, and the window on the slice.

        `Window(size=10, taps=3, low=-2)` gives 2 and `Window(size=8, taps=3)`. The slice has `size` inputs. That is at
        least 1, so negative padding remains if it removes every input.
        """
        window = self
        # Negative high padding needs no slice if it removes only inputs that no output would read anyway.
        if self.high < 0 and replace(self, high=0).output == self.output:
            window = replace(self, high=0)
        if min(window.low, window.high) >= 0:
            return 0, window
        # Start at the first input that the low padding leaves. If the cut falls among holes, those become padding.
        first = max(0, ceil_div(-self.low, self.input_dilation))
        low = self.low + first * self.input_dilation
        inputs_that_fit = (self.padded - 1 - low) // self.input_dilation + 1
        size = max(1, min(self.size - first, inputs_that_fit))
        high = self.padded - low - size_after_dilation(size, self.input_dilation)
        return first, replace(self, size=size, low=low, high=high)

    def parallel(self) -> tuple[bool, bool] | None:
        """Detect a *parallel* dimension, in which each output reads just one input and one tap of its own.

        Such a dimension acts like a batch of independent convolutions. Output `i` of `n` uses index `i` of the input
        and of the kernel, or `n - 1 - i` of one that runs backwards. Return whether (the input, the kernel) runs
        backwards, or None if the dimension is not parallel.

        For example, with 4 inputs, 4 taps, stride 3 and input dilation 4, output `o` and tap `t` read the input at `(3
        * o + t) / 4`. That is a whole number only for `t = o`, where it is `o`, so the answer is (False, False).
        """
        if self.size < 2 or self.taps != self.size or self.output != self.size:
            return None
        last = self.size - 1
        # Within one window, the pairs of a tap and an input that meet are this many taps and this many inputs apart.
        # An output has just one pair if the neighbouring pairs are out of range.
        common = math.gcd(self.input_dilation, self.kernel_dilation)
        tap_gap = self.input_dilation // common
        input_gap = self.kernel_dilation // common
        for input_backwards, kernel_backwards in itertools.product((False, True), repeat=2):
            # The class's formula must hold with the first output's own input and tap, and from each output to the next.
            first_input, input_step = (last, -1) if input_backwards else (0, 1)
            first_tap, tap_step = (last, -1) if kernel_backwards else (0, 1)
            first_matches = first_tap * self.kernel_dilation - self.low == first_input * self.input_dilation
            step_matches = self.stride + tap_step * self.kernel_dilation == input_step * self.input_dilation
            if input_backwards == kernel_backwards:
                # Some output has tap 0 and input 0, so its next pair is in range unless one of the gaps is too long.
                other_taps_miss = max(tap_gap, input_gap) > last
            else:
                # Tap `i` goes with input `last - i`. The next pair is in range if `input_gap <= i <= last - tap_gap`.
                other_taps_miss = tap_gap + input_gap > last
            if first_matches and step_matches and other_taps_miss:
                # So far taps were counted along the window. A reversed window stores them in the opposite order.
                return input_backwards, kernel_backwards != self.reversed
        return None


@dataclass(frozen=True, slots=True)
class Convolution:
    """What a convolution computes, whatever its layout.

    It is `groups` independent convolutions, each from `inputs` features to `outputs` features, on `batch` examples.
    StableHLO's feature groups and batch groups differ only in layout, so both are `groups` here.
    """

    windows: tuple[Window, ...]
    """One window for each spatial dimension."""
    batch: int
    """The number of examples, which is the batch size of the result."""
    groups: int
    """The number of groups, which is 1 for an ungrouped convolution."""
    inputs: int
    """The number of input features in each group."""
    outputs: int
    """The number of output features in each group."""

    @property
    def rank(self) -> int:
        """The number of spatial dimensions."""
        return len(self.windows)

    @property
    def is_kernel_gradient(self) -> bool:
        """Whether the window has more positions than the output, as is usual in the gradient of a layer's kernel."""
        return math.prod(window.taps for window in self.windows) > math.prod(window.output for window in self.windows)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The input's shape in a canonical layout: (batch, *spatial, groups, inputs)."""
        return self.batch, *(window.size for window in self.windows), self.groups, self.inputs

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        """The kernel's shape in a canonical layout: (*taps, groups, inputs, outputs)."""
        return *(window.taps for window in self.windows), self.groups, self.inputs, self.outputs

    @property
    def result_shape(self) -> tuple[int, ...]:
        """The result's shape in a canonical layout: (batch, *spatial, groups, outputs)."""
        return self.batch, *(window.output for window in self.windows), self.groups, self.outputs


Windows = tuple[Window, ...]


def is_trivial(window: Window) -> bool:
    """Return whether output `i` reads just input `i`: one tap, stride 1, and no padding, input dilation or reversal.

    This is narrower than the "trivial dimension" that the planner drops, which is any along which no window slides.
    """
    # A single tap is the same at any dilation.
    return replace(window, kernel_dilation=1) == Window(window.size, taps=1)
