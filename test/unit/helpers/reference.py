"""A reference convolution in NumPy, straight from StableHLO's definition, and seeded random convolutions to test with.

It shares no index arithmetic with the passes. A *hole* is a zero that a dilation puts between two elements.
"""

import itertools
import math

import numpy as np

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout


def convolve(conv, layout, x, kernel):
    """Return the convolution's result. The operands and the result are in `layout`.

    Padding and holes are skipped, and not multiplied, so a NaN affects only the outputs that read it.
    """
    x, kernel = x.transpose(layout.input), kernel.transpose(layout.kernel)
    inputs = np.split(x, conv.groups, 0 if layout.batch_grouped else -1)
    pieces = map(_convolve_one_group, inputs, np.split(kernel, conv.groups, -1), itertools.repeat(conv.windows))
    return np.concatenate(list(pieces), -1).transpose(np.argsort(layout.result))


def reads(window):
    """Return the window's number of outputs, and for each tap the outputs that read a real input and those inputs.

    For 3 inputs, 2 taps and a low padding of 1, that is `3, [([1, 2], [0, 1]), ([0, 1, 2], [0, 1, 2])]`.
    """
    # The dilated and padded input, as the index of the element at each position, or None for a zero.
    line = [None] * max(0, (window.size - 1) * window.input_dilation + 1)
    line[:: window.input_dilation] = range(window.size)
    places = range(-window.low, len(line) + window.high)
    line = [line[place] if 0 <= place < len(line) else None for place in places]
    span = max(0, (window.taps - 1) * window.kernel_dilation + 1)
    starts = range(0, len(line) - span + 1, window.stride) if line else []
    found = []
    for tap in range(window.taps):
        met = [line[start + tap * window.kernel_dilation] for start in starts]
        found.append(([o for o, i in enumerate(met) if i is not None], [i for i in met if i is not None]))
    return len(starts), found[::-1] if window.reversed else found


def _convolve_one_group(x, kernel, windows):
    """Return an ungrouped, channels-last convolution, as a sum over the taps."""
    tables = [reads(window) for window in windows]
    y = np.zeros((len(x), *(count for count, _ in tables), kernel.shape[-1]), np.result_type(x, kernel))
    for taps in np.ndindex(kernel.shape[:-2]):
        pairs = [table[tap] for (_, table), tap in zip(tables, taps, strict=True)]
        outputs, inputs = (np.ix_(range(len(x)), *(pair[side] for pair in pairs)) for side in (0, 1))
        with np.errstate(invalid="ignore"):
            y[outputs] += (x[inputs][..., None] * kernel[taps]).sum(-2)
    return y


def gradients(conv, layout, x, kernel, dy):
    """Return the gradients of `sum(convolve(x, kernel) * dy)` with respect to the input and to the kernel."""
    x, kernel, dy = x.transpose(layout.input), kernel.transpose(layout.kernel), dy.transpose(layout.result)
    dx, dk = np.zeros_like(x), np.zeros_like(kernel)
    tables = [reads(window)[1] for window in conv.windows]
    axis = 0 if layout.batch_grouped else -1
    parts = (np.split(a, conv.groups, at) for a, at in ((x, axis), (dx, axis), (kernel, -1), (dk, -1), (dy, -1)))
    for group_x, group_dx, group_kernel, group_dk, group_dy in zip(*parts, strict=True):
        for taps in np.ndindex(kernel.shape[:-2]):
            pairs = [table[tap] for table, tap in zip(tables, taps, strict=True)]
            outputs, inputs = (np.ix_(range(conv.batch), *(pair[side] for pair in pairs)) for side in (0, 1))
            group_dx[inputs] += group_dy[outputs] @ group_kernel[taps].T
            group_dk[taps] += np.tensordot(group_x[inputs], group_dy[outputs], [range(conv.rank + 1)] * 2)
    return dx.transpose(np.argsort(layout.input)), dk.transpose(np.argsort(layout.kernel))


def shapes(conv, layout):
    """Return the shapes of the op's input, kernel and result."""
    sizes, taps = [w.size for w in conv.windows], [w.taps for w in conv.windows]
    batch_groups = conv.groups if layout.batch_grouped else 1
    x = conv.batch * batch_groups, *sizes, conv.inputs * conv.groups // batch_groups
    kernel = *taps, conv.inputs, conv.groups * conv.outputs
    y = conv.batch, *(reads(w)[0] for w in conv.windows), conv.groups * conv.outputs
    orders = layout.input, layout.kernel, layout.result
    return [tuple(shape[i] for i in np.argsort(order)) for shape, order in zip((x, kernel, y), orders, strict=True)]


def operands(rng, conv, layout, dtype=np.float32):
    """Return an input and a kernel of small whole numbers, whose sums are exact in any order."""
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes(conv, layout)[:2]]


def draw_window(rng, longest, differentiable=False):
    """Draw a window of about `longest` inputs at most, with at least one output.

    A `differentiable` window is one that JAX can write and differentiate, so it is not reversed.
    """

    def pick(*values):
        return int(rng.choice(values))

    if rng.random() < 0.1:
        # A parallel dimension, in one of the four ways to write it as (stride, padding, input and kernel dilation).
        n = pick(2, 3, 4)
        encodings = [(n - 1, 0, n, 1), (1, 0, n, n - 1), (n, n - 1, n - 1, 1), (1, n - 1, n - 1, n)]
        stride, pad, left, right = encodings[pick(0, 1, 2, 3)]
        return Window(n, n, stride, pad, pad, left, right, not differentiable and rng.random() < 0.3)
    while True:
        size, taps = pick(*range(1, longest + 1)), pick(1, 2, 2, 3, 3, 4, longest)
        low, high = (pick(-2, -1, 0, 0, 0, 1, 1, 2, 3) for _ in range(2))
        steps = pick(1, 1, 1, 2, 3), low, high, pick(1, 1, 1, 2, 3), pick(1, 1, 1, 2, 3)
        if reads(window := Window(size, taps, *steps, not differentiable and rng.random() < 0.15))[0]:
            return window


def draw(rng, rank, differentiable=False, empty=False):
    """Draw a convolution and a layout. With `empty`, some dimension has the size 0."""
    longest = (1, 20, 9, 6, 4, 3, 3)[rank]
    while True:
        windows = [draw_window(rng, longest, differentiable) for _ in range(rank)]
        if math.prod(w.output * w.taps for w in windows) <= 20_000:
            break
    counts = [int(rng.choice(values)) for values in ((1, 2, 3), (1, 1, 2, 4, 6), (1, 1, 2, 5), (1, 1, 3, 4))]
    if empty:
        where = rng.integers(5 if rank else 3)
        if where < 3:
            counts[(0, 2, 3)[where]] = 0
        else:
            windows[0] = Window(0, 2, low=1, high=2) if where == 3 else Window(2, 5)
    orders = (tuple(rng.permutation(rank + 2).tolist()) for _ in range(3))
    layout = Layout(*orders, batch_grouped=counts[1] > 1 and rng.random() < 0.4)
    return Convolution(tuple(windows), *counts), layout
