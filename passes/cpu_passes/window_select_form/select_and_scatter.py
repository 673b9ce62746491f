"""Building the forms of a `select_and_scatter`, which is the gradient of max or min pooling.

Both forms have two stages. They find the tap that each window chose, and then give each input the sum of the gradients
of the windows that chose it. `choice.py` says when each form is offered.

XLA goes through a window in order, and keeps its choice only while that is at least as large as the next element (for a
maximum). So the first of equal elements wins. A NaN wins if it is last, and otherwise hands the choice to the element
after it. Both forms do exactly that. Padding holds the reducer's identity, and can be chosen.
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
from hlopass.dialect_utils.windows.reducers import accumulation_dtype, identity_tensor
from hlopass.passes.lib.cpu.kernels.pool import WindowScatterKernel, WindowSelectKernel, collapse_windows

# bfloat16 holds every integer up to this one exactly.
_MAX_BFLOAT16_INTEGER = 256
# A shorter axis is not worth vectorising along.
_MIN_VECTOR_AXIS_SIZE = 4


def choose_vector_axis(windows: Windows) -> int | None:
    """Return the axis along which the generated kernels vectorise, or None if no axis is suitable.

    It must have no window. The last axis is preferred, since it needs no transposes, and after that the longest.
    """
    candidates = [axis for axis, w in enumerate(windows) if is_trivial(w) and w.size >= _MIN_VECTOR_AXIS_SIZE]
    last = len(windows) - 1
    return last if last in candidates else max(candidates, key=lambda axis: windows[axis].size, default=None)


def build_with_kernels(x: Tensor, gradient: Tensor, reducer: str, windows: Windows, bits: int) -> Tensor:
    """Build the gradient of pooling `x` as two generated kernels, with vectors of `bits` bits.

    `gradient` is the gradient of the pooled tensor, and the result has the shape of `x`.
    """
    # Move the vector axis to the end. The sort is stable, so the other axes keep their order.
    vector_axis = choose_vector_axis(windows)
    order = sorted(range(x.rank), key=lambda axis: axis == vector_axis)
    x = x.transpose(order)
    gradient = gradient.transpose(order)
    windows = tuple(windows[axis] for axis in order)

    dtype = accumulation_dtype(x.element_type).name
    collapsed = collapse_windows(windows, may_flatten=False)
    # The index of the chosen tap is stored in the type of `x` if even bfloat16 could hold it, and otherwise in
    # `dtype`, which is what None asks for.
    index_type = x.element_type if math.prod(w.taps for w in windows) <= _MAX_BFLOAT16_INTEGER else None
    select_kernel = WindowSelectKernel(dtype, bits, reducer, collapsed, reads_padding=True)
    chosen = select_kernel.call([x], gradient.shape, index_type)
    y = WindowScatterKernel(dtype, bits, reducer, collapsed).call([chosen, gradient], x.shape, x.element_type)
    inverse_order = [order.index(axis) for axis in range(x.rank)]
    return y.transpose(inverse_order)


def build_with_masks(x: Tensor, gradient: Tensor, reducer: str, windows: Windows) -> Tensor:
    """Build the gradient of pooling `x` from slices, compares and selects, with one mask for each tap.

    `gradient` is the gradient of the pooled tensor, and the result has the shape of `x`.
    """
    identity = identity_tensor(reducer, (), x.element_type)
    x = x.pad({axis: (w.low, w.high, 0) for axis, w in enumerate(windows)}, identity)
    taps = list(itertools.product(*(range(w.taps) for w in windows)))

    def elements_at(tap: tuple[int, ...]) -> Tensor:
        """Return the element that each window has at `tap`."""
        offsets = enumerate(zip(tap, windows, strict=True))
        return x.slice({axis: range(offset, offset + w.output * w.stride, w.stride) for axis, (offset, w) in offsets})

    def splat(value: int) -> Tensor:
        return Tensor.full(gradient.shape, value, x.element_type)

    # Go through the taps in order, and track the best element of each window and the index of its tap.
    best = elements_at(taps[0])
    chosen = splat(0)
    for index, tap in enumerate(taps[1:], 1):
        candidate = elements_at(tap)
        keeps_best = compare("GE" if reducer == "maximum" else "LE", best, candidate)
        best = select(keeps_best, best, candidate)
        chosen = select(keeps_best, chosen, splat(index))

    def scatter_taps(prefix: tuple[int, ...]) -> Tensor:
        """Return the gradient that flows through all taps whose index starts with `prefix`.

        The result is still indexed by window along the axes of `prefix`, and by input along the later axes.
        """
        axis = len(prefix)
        if axis == len(windows):
            return select(compare("EQ", chosen, splat(taps.index(prefix))), gradient, splat(0))
        per_tap = [scatter_taps((*prefix, tap)) for tap in range(windows[axis].taps)]
        return _scatter_along_axis(per_tap, axis, windows[axis])

    return scatter_taps(())


def _scatter_along_axis(per_tap: list[Tensor], axis: int, w: Window) -> Tensor:
    """Sum the gradient of each tap, which is indexed by window along `axis`, into one that is indexed by input.

    Tap `t` of window `o` is the padded input `o * stride + t`. So view that input as rows of `stride` columns, which
    are its phases: tap `t` lands in column `t % stride`, shifted down by `t // stride` rows. With 3 taps and a stride
    of 2, the even inputs get tap 0 of one window and tap 2 of the window before, and the odd inputs get tap 1.
    """
    if is_trivial(w):
        return per_tap[0]
    rows = ceil_div(w.padded, w.stride)
    before = per_tap[0].shape[:axis]
    after = per_tap[0].shape[axis + 1 :]
    column_shape = (*before, rows, 1, *after)
    columns = []
    for phase in range(w.stride):
        taps = per_tap[phase :: w.stride]
        # The widths of a pad are (before, after, between). With fewer taps than the stride, some phases get no term.
        terms = [tap.pad({axis: (shift, rows - shift - w.output, 0)}) for shift, tap in enumerate(taps)]
        if terms:
            columns.append(functools.reduce(operator.add, terms).reshape(column_shape))
        else:
            columns.append(Tensor.full(column_shape, 0, per_tap[0].element_type))
    padded = Tensor.concatenate(columns, axis + 1).reshape((*before, rows * w.stride, *after))
    return padded.slice({axis: range(w.low, w.low + w.size)})
