"""The forms of a pool's gradient: find the tap that each window chose, then give each input what its windows sent it.

XLA goes through a window in order, and keeps its choice only while that is at least as large as the next element. So
the first of equal elements wins, and a NaN wins if it is last, or hands the choice on. Both forms do just that.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator

from hlopass.dialect_utils.conv.convolution import Window, Windows, is_trivial
from hlopass.dialect_utils.tensor.control import compare, select
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.windows.reducers import computed_in, identities
from hlopass.passes.lib.cpu.kernels.pool import WindowScatterKernel, WindowSelectKernel, collapse_windows

# bfloat16 holds each whole number up to this one.
_NARROW_WHOLE_NUMBERS = 256


def lane_axis(windows: Windows) -> int | None:
    """The axis for a kernel's lanes: the last if no window runs along it, and else the longest such."""
    free = [axis for axis, window in enumerate(windows) if is_trivial(window) and window.size >= 4]
    last = len(windows) - 1
    return last if last in free else max(free, key=lambda axis: windows[axis].size, default=None)


def as_kernels(x: Tensor, gradient: Tensor, reducer: str, windows: Windows, bits: int) -> Tensor:
    """Its padding holds the reducer's identity, and can be chosen."""
    lanes = lane_axis(windows)
    order = sorted(range(x.rank), key=lambda axis: axis == lanes)
    x, gradient, windows = x.transpose(order), gradient.transpose(order), tuple(windows[axis] for axis in order)
    fields = computed_in(x.element_type).name, bits, reducer, collapse_windows(windows, may_flatten=False)
    holds_taps = math.prod(w.taps for w in windows) <= _NARROW_WHOLE_NUMBERS
    chosen = WindowSelectKernel(*fields, reads_padding=True).call(
        [x], gradient.shape, x.element_type if holds_taps else None
    )
    y = WindowScatterKernel(*fields).call([chosen, gradient], x.shape, x.element_type)
    return y.transpose([order.index(axis) for axis in range(x.rank)])


def as_masks(x: Tensor, gradient: Tensor, reducer: str, windows: Windows) -> Tensor:
    """Its padding holds the reducer's identity."""
    x = x.pad({axis: (w.low, w.high, 0) for axis, w in enumerate(windows)}, identities(reducer, (), x.element_type))
    taps = list(itertools.product(*(range(w.taps) for w in windows)))

    def element(tap: tuple[int, ...]) -> Tensor:
        return x.slice(
            {
                axis: range(t, t + w.output * w.stride, w.stride)
                for axis, (t, w) in enumerate(zip(tap, windows, strict=True))
            }
        )

    def number(index: int) -> Tensor:
        return Tensor.full(gradient.shape, index, x.element_type)

    best, chosen = element(taps[0]), number(0)
    for index, tap in enumerate(taps[1:], 1):
        keeps = compare("GE" if reducer == "maximum" else "LE", best, other := element(tap))
        best, chosen = select(keeps, best, other), select(keeps, chosen, number(index))

    def spread(first: tuple[int, ...]) -> Tensor:
        """What the taps that start so send to the padded input, which it is as long as on the other axes."""
        if (axis := len(first)) == len(windows):
            return select(compare("EQ", chosen, number(taps.index(first))), gradient, number(0))
        return _interleave([spread((*first, tap)) for tap in range(windows[axis].taps)], axis, windows[axis])

    return spread(())


def _interleave(sent: list[Tensor], axis: int, w: Window) -> Tensor:
    """Tap `t` of output `o` is input `o * stride + t - low`. The taps of one phase of the stride are added."""
    if is_trivial(w):
        return sent[0]
    length = ceil_div(w.padded, w.stride)
    shape = (*sent[0].shape[:axis], length, 1, *sent[0].shape[axis + 1 :])
    phases = []
    for phase in range(w.stride):
        terms = [
            part.pad({axis: (shift, length - shift - w.output, 0)})
            for shift, part in enumerate(sent[phase :: w.stride])
        ]
        phases.append(
            functools.reduce(operator.add, terms).reshape(shape)
            if terms
            else Tensor.full(shape, 0, sent[0].element_type)
        )
    y = Tensor.concatenate(phases, axis + 1).reshape((*shape[:axis], length * w.stride, *shape[axis + 2 :]))
    return y.slice({axis: range(w.low, w.low + w.size)})
