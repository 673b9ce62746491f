from __future__ import annotations

import math

from jax.extend.mlir import ir

from hlopass.dialect_utils.indexing.axis import Axis
from hlopass.dialect_utils.indexing.read import MOVES, Movements
from hlopass.dialect_utils.ir.calls import erase_unused
from hlopass.dialect_utils.ir.ops import copy_frontend_attributes, has_static_shape, is_op
from hlopass.dialect_utils.ir.reshapes import keeps_elements
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu.kernels.conv.emit import Convolve
from hlopass.passes.cpu.kernels.repad import Repad
from hlopass.passes.cpu.runtime.description import calls_of
from hlopass.passes.manager.registry import register_pass
from hlopass.passes.manager.run import Run

# Not measured: below this, XLA's copies take about a microsecond, as a call does.
_LEAST_ELEMENTS = 1 << 12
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
    reader, replaced = Movements(module), []
    for call, kernel in calls_of(module, Convolve):
        before = [[_before_reshapes(own, reader)] for own in call.operands[:2]]
        for candidates in (*before, _made_of(call.result, reader)):
            if found := next(filter(None, (_repad(own, kernel, reader) for own in candidates)), None):
                value, source, repad = found
                run.rewrote(op := value.owner, "generated kernel that moves each element once")
                with ir.InsertionPoint(op), op.location:
                    y = repad.call([Tensor(source)], value.type.shape).value
                    copy_frontend_attributes(op, y, [source])
                value.replace_all_uses_with(y)
                replaced.append(op)
    erase_unused(replaced)


def _before_reshapes(value: ir.Value, reader: Movements) -> ir.Value:
    while keeps_elements(value.owner, reader.constants):
        value = value.owner.operands[0]
    return value


def _made_of(root: ir.Value, reader: Movements) -> list[ir.Value]:
    """The values that may be the gradient of a pad of `root`, the last first."""
    reached = [root]
    for value in reached:
        for op in (use.owner for use in value.uses):
            if len(reached) < _MOST_VALUES and (is_op(op, *MOVES) or keeps_elements(op, reader.constants)):
                reached += [own for own in op.results if has_static_shape(own) and own not in reached]
    block, size = root.owner.operation.block, math.prod(root.type.shape)
    found = [own for own in reached if own.owner.operation.block == block and math.prod(own.type.shape) < size]
    found = [own for own in found if _before_reshapes(reader.of(own).source, reader) == root]
    return sorted(found, key=lambda own: -sum(other.owner.is_before_in_block(own.owner) for other in found))


def _repad(value: ir.Value, kernel: Convolve, reader: Movements) -> tuple[ir.Value, ir.Value, Repad] | None:
    if math.prod(value.type.shape) < _LEAST_ELEMENTS or not any(True for _ in value.uses):
        return None
    source, calls, axes = reader.of(value)
    pieces = [list(map(len, own.pieces())) for own in axes]
    passes = sum(len(own.stretches) > 1 for own in axes) + (max(map(max, pieces)) > 1)
    if calls or passes < 2 or min(map(min, pieces)) == 0:
        return None
    shape = tuple(source.type.shape)
    last = max(axis for axis, own in enumerate(axes) if own != Axis.identity(shape[axis]))
    return value, source, Repad(kernel.number, kernel.bits, shape, axes[: last + 1])
