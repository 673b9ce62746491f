"""What is known of a stock module's convolutions, for running it as the reference."""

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
    """Whether the module has a convolution of a kind on which an accelerator's compiler is known to abort."""
    tasks, target = _tasks(module, platform).values(), target_for(platform)
    return platform != "cpu" and any(device_count > 1 or target.must_change(task) for task in tasks)


def cpu_seconds(module: ir.Module) -> float:
    """How long its convolutions are expected to take on one core, each run once."""
    return sum(map(target_for("cpu").stock_seconds, _tasks(module, "cpu").values()))


def without_library(original: ir.Module, platform: str) -> ir.Module:
    """A copy in which XLA:GPU runs as a plain loop nest each convolution that its library cannot take.

    XLA offers the library no window that is reversed on just one dimension. The kernel is reversed to match.
    """
    module = copy_module(original)
    for op, task in _tasks(module, platform).items():
        if spatial_rank(op) and target_for(platform).must_change(task):
            reversal = list(op.window_reversal or [False] * spatial_rank(op))
            axes = stablehlo.ConvDimensionNumbers(op.dimension_numbers).kernel_spatial_dimensions
            # A dimension of one tap may be removed, and its reversal with it.
            longest = max(axes, key=op.rhs.type.shape.__getitem__)
            with module.context, ir.InsertionPoint(op), op.location:
                flipped = [axis for axis, was in zip(axes, reversal, strict=True) if was != (axis == longest)]
                op.operands[1] = stablehlo.reverse(op.rhs, flipped)
                op.window_reversal = ir.DenseBoolArrayAttr.get([axis == longest for axis in axes])
    return module


def _tasks(module: ir.Module, platform: str) -> dict[ir.OpView, Task]:
    def is_plain(value: ir.Value) -> bool:
        numbers = ir.FloatType | ir.IntegerType | ir.ComplexType
        return value.type.has_static_shape and isinstance(value.type.element_type, numbers) and all(value.type.shape)

    ops = [op for op in find_ops(module, stablehlo.ConvolutionOp) if all(map(is_plain, (*op.operands, op.result)))]
    return {op: task_for(*read_convolution(op), op, Run(platform)) for op in ops}
