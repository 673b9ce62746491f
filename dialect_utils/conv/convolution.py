"""A convolution as a frozen value, apart from any IR."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from hlopass.dialect_utils.tensor.sizes import dilated


@dataclass(frozen=True, slots=True)
class Window:
    """One spatial dimension. Output `o` and tap `t` read the input at

        (o * stride + t * kernel_dilation - low) / input_dilation

    where that is a whole number below `size`, and zero elsewhere. A reversed window counts its taps from the end.
    """

    size: int
    taps: int
    stride: int = 1
    low: int = 0
    high: int = 0
    input_dilation: int = 1
    kernel_dilation: int = 1
    reversed: bool = False

    @property
    def padded(self) -> int:
        return dilated(self.size, self.input_dilation) + self.low + self.high

    @property
    def span(self) -> int:
        return dilated(self.taps, self.kernel_dilation)

    @property
    def output(self) -> int:
        return (self.padded - self.span) // self.stride + 1 if self.padded >= max(self.span, 1) else 0

    def with_output(self, output: int) -> Window:
        """This window with the least high padding that gives `output` positions."""
        needed = (output - 1) * self.stride + self.span
        return replace(self, high=needed - self.low - dilated(self.size, self.input_dilation))

    def swapped(self) -> Window:
        """The window in which the input slides over the kernel. It gives the same outputs, backwards."""
        low, dilations = (self.output - 1) * self.stride - self.low, (self.kernel_dilation, self.input_dilation)
        return Window(self.taps, self.size, self.stride, low, 0, *dilations).with_output(self.output)

    def cropped(self) -> tuple[int, Window]:
        """Negative padding as a slice: the first input that is kept, and the window on the inputs from there."""
        window = self
        if self.high < 0 and replace(self, high=0).output == self.output:
            window = replace(self, high=0)
        if min(window.low, window.high) >= 0:
            return 0, window
        first = max(0, -(self.low // self.input_dilation))
        low = self.low + first * self.input_dilation
        size = max(1, min(self.size - first, (self.padded - 1 - low) // self.input_dilation + 1))
        return first, replace(self, size=size, low=low, high=self.padded - low - dilated(size, self.input_dilation))

    def parallel(self) -> tuple[bool, bool] | None:
        """Whether (the input, the kernel) runs backwards, if each output reads one input and one tap of its own.

        Output `i` of a parallel dimension of size `n` reads index `i`, or `n - 1 - i` where the flag is set.
        """
        n, left, right = self.size, self.input_dilation, self.kernel_dilation
        if n < 2 or self.taps != n or self.output != n:
            return None
        for x, k in itertools.product((False, True), repeat=2):
            on_the_diagonal = self.stride + (1 - 2 * k) * right == (1 - 2 * x) * left
            starts_at_a_corner = self.low == (n - 1) * (k * right - x * left)
            others_miss = (max(left, right) if x == k else left + right) >= n * math.gcd(left, right)
            if on_the_diagonal and starts_at_a_corner and others_miss:
                return x, k != self.reversed
        return None


@dataclass(frozen=True, slots=True)
class Convolution:
    """`groups` independent convolutions from `inputs` to `outputs` features each, on `batch` examples.

    Feature groups and batch groups differ only in layout, so both are `groups`. The shapes below are
    channels-last, with the groups as an axis of their own.
    """

    windows: tuple[Window, ...]
    batch: int
    groups: int
    inputs: int
    outputs: int

    @property
    def rank(self) -> int:
        return len(self.windows)

    @property
    def is_kernel_gradient(self) -> bool:
        """Whether the window is larger than the output, as it is in the gradient of a layer's kernel."""
        return math.prod(w.taps for w in self.windows) > math.prod(w.output for w in self.windows)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.batch, *(window.size for window in self.windows), self.groups, self.inputs

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        return *(window.taps for window in self.windows), self.groups, self.inputs, self.outputs

    @property
    def result_shape(self) -> tuple[int, ...]:
        return self.batch, *(window.output for window in self.windows), self.groups, self.outputs


Windows = tuple[Window, ...]


def is_trivial(window: Window) -> bool:
    """Whether it gives each input as it is."""
    return replace(window, kernel_dilation=1) == Window(window.size, 1)
