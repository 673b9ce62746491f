"""The kinds of op for which a form was measured to be faster than stock on CUDA, and the kinds of form that were.

Without tuning, `Cuda` trusts no other form for an op that it can run as it is, and the cost model decides only within
these bounds. The times are in benchmarks/fit/measurements/gpu*.jsonl, and docs/convolutions.md has these rules as a
table.

An op's *layer* is the convolution that it computes, or that it is a gradient of. Its *routine* is the one to which
stock XLA gives it (`cudnn_routines.py`). The *product lowerings* are those of `lowerings/products.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.products import LibraryConvolution, Matmul, MultiplyReduce
from hlopass.passes.lib.conv.forms.lowerings.shifts import ShiftedSum
from hlopass.passes.lib.conv.problem.task import Task, layer_features
from hlopass.passes.lib.targets.gpu.cudnn_routines import CudnnRoutine, stock_routine

# Depthwise layers gained with 31 and 49 taps, and lost with 9.
_MIN_WIDE_TAPS = 25
# Layers with one feature on one side gained with 1 and with 16 on the other.
_MAX_FEATURES = 16

# Says whether a form is of a kind that was measured.
FormFilter = Callable[[Form], bool]


def measured_forms(task: Task) -> FormFilter | None:
    """Return a filter for the forms that are known to gain on this kind of op, or None if none is."""
    conv = task.problem.conv
    windows = conv.windows
    routine = stock_routine(task)
    if any(window.parallel() for window in windows):
        return _lowered_by(LibraryConvolution, Matmul)
    if task.operand_type.name not in ("f32", "bf16", "f16") or not conv.rank:
        return None
    features = layer_features(conv)
    is_depthwise = conv.groups > 1 and features == (1, 1)

    # A long window, as in the kernel gradient of a dilated or a transposed layer.
    if routine is CudnnRoutine.LONG_WINDOW:
        if is_depthwise:
            return _lowered_by(LibraryConvolution, Matmul, MultiplyReduce)
        return _lowered_by(LibraryConvolution, Matmul)

    # The output of a transposed layer gains if its stride divides its window, so that its phases need no zeros.
    if any(window.input_dilation > 1 for window in windows):
        divides_evenly = all(window.taps % window.input_dilation == 0 for window in windows)
        if routine is not CudnnRoutine.FORWARD or conv.groups > 1 or conv.is_kernel_gradient or not divides_evenly:
            return None
        return lambda form: isinstance(form.lowering, LibraryConvolution | Matmul) and not form.adds_zeros(task.problem)

    if is_depthwise:
        return _measured_depthwise_forms(conv)

    # A layer with one feature on one side gains from Toeplitz blocks.
    if conv.groups == 1 and conv.rank > 1 and min(features) == 1 and max(features) <= _MAX_FEATURES:
        return lambda form: isinstance(form.lowering, LibraryConvolution) and any(form.lowering.block_sizes)
    return None


def _measured_depthwise_forms(conv: Convolution) -> FormFilter | None:
    """Return what `measured_forms` does, for a depthwise layer with no input dilation."""
    is_gradient = conv.is_kernel_gradient
    # In a kernel gradient the op's outputs are the layer's taps, so the smaller count stands for the layer's window.
    is_wide = math.prod(min(window.taps, window.output) for window in conv.windows) >= _MIN_WIDE_TAPS
    if is_wide and is_gradient and conv.rank <= 2:
        # With no transform, a library convolution would be the op itself.
        return lambda form: (
            isinstance(form.lowering, MultiplyReduce)
            or (isinstance(form.lowering, LibraryConvolution) and bool(form.transforms))
        )
    if is_wide and conv.rank == 1:
        return _lowered_by(Matmul, ShiftedSum)
    is_strided = conv.rank == 2 and all(window.stride > 1 for window in conv.windows)
    return _lowered_by(ShiftedSum) if is_strided and not is_wide and not is_gradient else None


def is_measured_for_high_rank(form: Form) -> bool:
    """Return whether a form may be trusted for an op of more than three spatial dimensions.

    Of the product lowerings only library convolutions were timed, and for every 4-D layer the fastest kept two
    dimensions. So a library convolution may keep at most two of four dimensions, and any number of more than four.
    """
    if isinstance(form.lowering, LibraryConvolution):
        # There is one strategy for each spatial dimension, and "k" keeps it as a dimension of the new convolution.
        strategies = form.lowering.strategies
        return strategies.count("k") <= 2 or len(strategies) > 4
    return not isinstance(form.lowering, Matmul | MultiplyReduce)


def _lowered_by(*kinds: type) -> FormFilter:
    """Return a filter for the forms whose base lowering is of one of these classes."""
    return lambda form: isinstance(form.lowering, kinds)
