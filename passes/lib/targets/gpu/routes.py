"""Which of cuDNN's routines XLA:GPU gives a convolution. test/unit/compilers checks this against the compiler."""

from __future__ import annotations

import enum
import math
from dataclasses import replace

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.target import LIBRARY_RANK


class CudnnRoutine(enum.Enum):
    FORWARD = "convForward"
    BACKWARD_INPUT = "convBackwardInput"
    BACKWARD_FILTER = "convBackwardFilter"
    LONG_WINDOW = "long window"
    """A kernel gradient in the forward routine. Its few outputs cannot fill the device, and each walks an image."""
    LOOP_NEST = "loop nest"


def stock_route(task: Task) -> CudnnRoutine:
    problem = task.as_written or task.problem
    return route(problem.conv, problem.layout().batch_grouped, task.reversed_kernel)


def route(conv: Convolution, batch_grouped: bool = False, reversed_kernel: bool = False) -> CudnnRoutine:
    """XLA tries the routines in this order."""
    windows = tuple(map(_swapped, conv.windows)) if _is_swapped(conv) else conv.windows
    reversals = {window.reversed for window in windows}
    if conv.rank > LIBRARY_RANK or (True in reversals and (conv.rank != 2 or False in reversals)):
        return CudnnRoutine.LOOP_NEST
    if True not in reversals and (conv.groups == 1 or batch_grouped):
        is_pointwise = all(w.taps == 1 for w in windows) and any(w.input_dilation > 1 for w in windows)
        if (reversed_kernel or is_pointwise) and all(map(_is_of_an_input_gradient, windows)):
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
    """Whether XLA's simplifier exchanges the operands, to have the smaller one as a reversed window."""
    if conv.rank != 2 or conv.groups > 1 or any(w == Window(w.size, w.size) for w in conv.windows):
        return False
    return math.prod(w.taps for w in conv.windows) > math.prod(w.size for w in conv.windows)


def _swapped(w: Window) -> Window:
    return replace(w.swapped(), reversed=True)


def _is_of_an_input_gradient(w: Window) -> bool:
    return w.stride == w.kernel_dilation == 1 and w.low < w.taps and w.high < w.taps + w.input_dilation - 1


def _is_of_a_kernel_gradient(w: Window) -> bool:
    return w.stride == w.input_dilation == 1 and w.low >= 0 and w.high + w.kernel_dilation > 0
