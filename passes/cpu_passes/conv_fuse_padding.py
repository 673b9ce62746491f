from __future__ import annotations

import itertools
import math

from jax.extend.mlir import ir

from hlopass.dialect_utils.indexing.axis_map import AxisMap
from hlopass.dialect_utils.indexing.data_movement import DATA_MOVEMENT_OPS, MovementReader
from hlopass.dialect_utils.ir.dead_code import replace_values
from hlopass.dialect_utils.ir.ops import copy_frontend_attributes, has_static_shape, is_op
from hlopass.dialect_utils.ir.ordering import sort_in_block_order
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.cpu.fusion.spelling import number_of
from hlopass.passes.lib.cpu.kernels.convolutions import ConvKernel, conv_kernel_calls
from hlopass.passes.lib.cpu.kernels.pad import PadKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run

# For each element. XLA:CPU's concatenations and their gradients are not vectorised.
_PASS_SECONDS = 5e-10
_MOST_VALUES = 96


@register_pass("conv-fuse-padding", needs=["stablehlo.custom_call"])
def fuse_padding(module: ir.Module, run: Run) -> None:
    """Make the periodic or reflected padding before a generated convolution in one pass, and its gradient too.

        kernel(concatenate(slices of concatenate(slices of x)), k)  ->  kernel(one copy of x, padded, k)

    `jnp.pad` copies the whole tensor once for each axis that it pads, and XLA:CPU does not vectorise the sum that is
    its gradient. The pass reads any slices, reversals, concatenations and sums of one tensor that treat each axis
    apart: the modes `wrap`, `reflect`, `symmetric` and `edge`, and the same written by hand.

    Left alone: every op without generated kernels; padding with a constant; a copy along one axis, which XLA makes in
    one pass; a small tensor.
    """
    reader, gate, found = (
        MovementReader(module),
        Profitability(module, run),
        dict[ir.Value, tuple[ir.Value, PadKernel, int]](),
    )
    for call, kernel in conv_kernel_calls(module):
        before = [[_before_reshapes(operand, reader)] for operand in list(call.operands)[:2]]
        for candidates in (*before, _made_of(call.result, reader)):
            repads = ((value, _repad(value, kernel, reader)) for value in candidates)
            found.update(itertools.islice(((value, repad) for value, repad in repads if repad), 1))
    copies: dict[ir.Value, ir.Value] = {}
    gate.decide([[_offer(value, *repad, copies)] for value, repad in found.items()])
    replace_values(copies)


def _offer(
    value: ir.Value, source: ir.Value, repad: PadKernel, passes: int, copies: dict[ir.Value, ir.Value]
) -> Proposal:
    def build() -> None:
        with ir.InsertionPoint(op), op.location:
            copies[value] = repad.call([Tensor(source)], value.type.shape, value.type.element_type).value
            copy_frontend_attributes(op, copies[value], [source])

    op, seconds = value.owner, _PASS_SECONDS * math.prod(value.type.shape)
    # Each of XLA's passes reads and writes a buffer.
    stock, ours = Cost(passes * seconds, [source, value]), Cost(seconds / 2, [source, value])
    return Proposal(op, "generated kernel that moves each element once", stock, ours, build, code=repad)


def _before_reshapes(value: ir.Value, reader: MovementReader) -> ir.Value:
    while only_changes_unit_axes(value.owner, reader.constants):
        value = value.owner.operands[0]
    return value


def _made_of(root: ir.Value, reader: MovementReader) -> list[ir.Value]:
    """The values that may be the gradient of a pad of `root`, the last first."""

    def is_of_root(value: ir.Value) -> bool:
        return _before_reshapes(reader.read(value).source.value, reader) == root

    reached = [root]
    for value in reached:
        for op in (use.owner for use in value.uses):
            if len(reached) < _MOST_VALUES and (
                is_op(op, *DATA_MOVEMENT_OPS) or only_changes_unit_axes(op, reader.constants)
            ):
                results = (result for result in op.results if has_static_shape(result) and result not in reached)
                reached += list(filter(is_of_root, results))
    block, size = root.owner.operation.block, math.prod(root.type.shape)
    found = [value for value in reached if value.owner.operation.block == block and math.prod(value.type.shape) < size]
    return [op.results[0] for op in reversed(sort_in_block_order(value.owner for value in found))]


def _repad(value: ir.Value, kernel: ConvKernel, reader: MovementReader) -> tuple[ir.Value, PadKernel, int] | None:
    """Its source, its kernel, and how many passes XLA makes for it."""
    source, axes = reader.read(value)
    pieces = [list(map(len, axis.segments())) for axis in axes]
    passes = sum(len(axis.pieces) > 1 for axis in axes) + (max(map(max, pieces)) > 1)
    if source.calls or passes < 2 or min(map(min, pieces)) == 0 or not any(True for _ in value.uses):
        return None
    # A sum of narrow floats would be rounded between its rows.
    is_sum, number = max(map(max, pieces)) > 1, number_of(value)
    if number != kernel.dtype and (
        is_sum or kernel.dtype != "f32" or not Machine.for_width(kernel.bits).can_load(number)
    ):
        return None
    shape = tuple(source.value.type.shape)
    last = max(index for index, axis in enumerate(axes) if axis != AxisMap.identity(shape[index]))
    return source.value, PadKernel(kernel.dtype, kernel.bits, shape, axes[: last + 1]), passes
