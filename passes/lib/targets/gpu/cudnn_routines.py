"""Predicting which of cuDNN's routines XLA:GPU gives a convolution.

The routine decides an op's speed, so the cost model and the choice of forms both depend on it. The rules here copy
XLA's, and test/unit/compilers checks them against the real compiler. Only `LONG_WINDOW` is hlopass's own distinction:
to XLA, that is the forward routine.
"""

from __future__ import annotations

import enum
import math
from dataclasses import replace

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.target import LIBRARY_RANK


class CudnnRoutine(enum.Enum):
    """How XLA:GPU runs a convolution: one of cuDNN's three routines, or one of two slow cases."""

    FORWARD = "convForward"
    BACKWARD_INPUT = "convBackwardInput"
    BACKWARD_FILTER = "convBackwardFilter"
    LONG_WINDOW = "long window"
    """A kernel gradient in the forward routine. Its few outputs cannot fill the device, and each walks an image."""
    LOOP_NEST = "loop nest"
    """No routine takes the op. XLA emits a naive loop nest for it, or aborts."""


def stock_routine(task: Task) -> CudnnRoutine:
    """Return the routine of the op as it is written, without a pad or a slice that the planner has absorbed."""
    problem = task.as_written or task.problem
    return cudnn_routine(problem.conv, problem.layout().batch_grouped, task.reversed_kernel)


def cudnn_routine(conv: Convolution, batch_grouped: bool = False, reversed_kernel: bool = False) -> CudnnRoutine:
    """Return the routine of a convolution. The cases come in the order in which XLA tries them.

    `batch_grouped` says that its groups are in the batch, and `reversed_kernel` that XLA sees a reverse of its kernel.
    """
    windows = tuple(map(_swapped, conv.windows)) if _is_swapped(conv) else conv.windows
    is_reversed = any(window.reversed for window in windows)
    is_reversed_2d = conv.rank == 2 and all(window.reversed for window in windows)
    if conv.rank > LIBRARY_RANK or (is_reversed and not is_reversed_2d):
        return CudnnRoutine.LOOP_NEST
    if not is_reversed and (conv.groups == 1 or batch_grouped):
        # An input gradient reverses its kernel, but with a single tap no reverse is needed.
        is_strided_1x1_gradient = all(w.taps == 1 for w in windows) and any(w.input_dilation > 1 for w in windows)
        if (reversed_kernel or is_strided_1x1_gradient) and all(map(_is_of_an_input_gradient, windows)):
            return CudnnRoutine.BACKWARD_INPUT
        # A kernel dilation is the stride of the layer. Without one, XLA wants every window longer than its output.
        longer = [w.taps > w.output for w in windows]
        is_gradient = any(longer) and (all(longer) or any(w.kernel_dilation > 1 for w in windows))
        if is_gradient and all(map(_is_of_a_kernel_gradient, windows)):
            return CudnnRoutine.BACKWARD_FILTER
    # Where XLA has to pad the input itself, it also fills the holes of the kernel.
    is_padded = any(w.low != w.high or w.low < 0 or w.input_dilation > 1 for w in windows)
    taps = math.prod(w.span if is_padded else w.taps for w in windows)
    return CudnnRoutine.LONG_WINDOW if taps > 4 * math.prod(w.output for w in windows) else CudnnRoutine.FORWARD


def _is_swapped(conv: Convolution) -> bool:
    """Return whether XLA's simplifier exchanges the operands, to have the smaller one as a reversed window."""
    # Such a window is as long as its input, and has no padding, stride, dilation or reversal.
    has_full_window = any(w == Window(size=w.size, taps=w.size) for w in conv.windows)
    if conv.rank != 2 or conv.groups > 1 or has_full_window:
        return False
    return math.prod(w.taps for w in conv.windows) > math.prod(w.size for w in conv.windows)


def _swapped(w: Window) -> Window:
    """Return the window that XLA's simplifier makes when it exchanges the operands."""
    return replace(w.swapped(), reversed=True)


def _is_of_an_input_gradient(w: Window) -> bool:
    """Return whether the window could be that of a layer's input gradient, with a padding that XLA can match."""
    # The bounds hold if the layer's own padding is not negative. The gradient pads each side by `taps - 1` minus that
    # padding. Its high side also gets the inputs that the layer's stride, here the input dilation, leaves over.
    return w.stride == w.kernel_dilation == 1 and w.low < w.taps and w.high < w.taps + w.input_dilation - 1


def _is_of_a_kernel_gradient(w: Window) -> bool:
    """Return whether the window could be that of a layer's kernel gradient, with a padding that XLA can match."""
    # The gradient has the layer's padding, less the inputs that the layer's stride, here the kernel dilation, leaves
    # over at the high end. Those are fewer than one stride.
    return w.stride == w.input_dilation == 1 and w.low >= 0 and w.high + w.kernel_dilation > 0
