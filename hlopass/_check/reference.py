"""Handle the convolutions that make a stock module hard to run as the reference.

On a GPU, XLA aborts on some convolutions and cuDNN refuses others. On CPU, some take minutes. `comparison.py` asks here
what to expect, and for a variant of the module that a GPU can run.
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import find_ops
from hlopass.dialect_utils.conv.op import read_convolution
from hlopass.dialect_utils.ir.copying import copy_module
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.rewrite.read import spatial_rank, task_for
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets import target_for


def may_abort(module: ir.Module, platform: str, device_count: int) -> bool:
    """Return whether the module has a convolution of a kind on which an accelerator's compiler is known to abort.

    That is any convolution in a program for several devices, and otherwise one that the platform does not support.
    """
    tasks = _convolution_tasks(module, platform).values()
    target = target_for(platform)
    return platform != "cpu" and any(device_count > 1 or target.must_change(task) for task in tasks)


def cpu_seconds(module: ir.Module) -> float:
    """Return how long the module's convolutions are expected to take on one CPU core, if each runs once."""
    return sum(map(target_for("cpu").stock_seconds, _convolution_tasks(module, "cpu").values()))


def without_library(original: ir.Module, platform: str) -> ir.Module:
    """Return a copy in which each convolution that cuDNN cannot take is left to XLA:GPU's own loop nest.

    XLA does not offer cuDNN a window that is reversed on just one dimension. So each such convolution gets that
    reversal, and its kernel is reversed to match, which keeps the values.
    """
    module = copy_module(original)
    for op, task in _convolution_tasks(module, platform).items():
        if spatial_rank(op) and target_for(platform).must_change(task):
            reversal = list(op.window_reversal or [False] * spatial_rank(op))
            axes = stablehlo.ConvDimensionNumbers(op.dimension_numbers).kernel_spatial_dimensions
            # XLA may remove a dimension of one tap, and its reversal with it, so the longest one is reversed.
            longest = max(axes, key=op.rhs.type.shape.__getitem__)
            new_reversal = [axis == longest for axis in axes]
            with module.context, ir.InsertionPoint(op), op.location:
                # The kernel is reversed wherever the window's reversal changes, so that the two changes cancel.
                flipped = [axis for axis, old, new in zip(axes, reversal, new_reversal, strict=True) if old != new]
                op.operands[1] = stablehlo.reverse(op.rhs, flipped)
                op.window_reversal = ir.DenseBoolArrayAttr.get(new_reversal)
    return module


def _convolution_tasks(module: ir.Module, platform: str) -> dict[ir.OpView, Task]:
    """Return each convolution as the planner sees it. Those with dynamic shapes, empty tensors or quantised types are
    left out.
    """

    def is_static_and_numeric(value: ir.Value) -> bool:
        numeric = ir.FloatType | ir.IntegerType | ir.ComplexType
        return value.type.has_static_shape and isinstance(value.type.element_type, numeric) and all(value.type.shape)

    ops = [
        op
        for op in find_ops(module, stablehlo.ConvolutionOp)
        if all(map(is_static_and_numeric, (*op.operands, op.result)))
    ]
    return {op: task_for(*read_convolution(op), op, Run(platform)) for op in ops}
