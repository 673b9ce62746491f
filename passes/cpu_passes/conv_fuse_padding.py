"""The pass `conv-fuse-padding`, which replaces a chain of slices and concatenations by one `PadKernel`.

`dialect_utils/indexing/` reads such a chain as one source tensor and an `AxisMap` for each axis, which says which
elements of the source each element of the result adds up. A pad has one source for each element, and the gradient of a
pad has several for some. The pass looks for pads at the operands of each generated convolution, and for their
gradients after its result.
"""

from __future__ import annotations

from typing import NamedTuple

from jax.extend.mlir import ir

from hlopass.dialect_utils.indexing.axis_map import AxisMap
from hlopass.dialect_utils.indexing.data_movement import DATA_MOVEMENT_OPS, MovementReader
from hlopass.dialect_utils.ir.dead_code import replace_values
from hlopass.dialect_utils.ir.ops import copy_frontend_attributes, has_static_shape, is_op
from hlopass.dialect_utils.ir.ordering import sort_in_block_order
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.cpu.fusion.tensor_types import dtype_of, element_count
from hlopass.passes.lib.cpu.kernels.convolutions import ConvKernel, plain_conv_calls
from hlopass.passes.lib.cpu.kernels.pad import PadKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run

# The seconds for each element in one of XLA:CPU's passes. Its concatenations and their gradients are not vectorised.
_PASS_SECONDS = 5e-10
# The search for the gradient of a pad visits about this many values at most.
_MAX_VALUES = 96


class _PadMatch(NamedTuple):
    """How a kernel could compute a padded value, or the gradient of a pad."""

    source: ir.Value
    kernel: PadKernel
    stock_passes: int
    """The number of passes over memory that XLA makes for it."""


@register_pass("conv-fuse-padding", needs=["stablehlo.custom_call"])
def fuse_padding(module: ir.Module, run: Run) -> None:
    """Compute the periodic or reflected padding before a generated convolution in one pass, and its gradient too.

        kernel(concatenate(slices of concatenate(slices of x)), k)  ->  kernel(one copy of x, padded, k)

    `jnp.pad` copies the entire tensor once for each axis that it pads, and XLA:CPU does not vectorise the sum that is
    its gradient. The pass recognises any slices, reversals, concatenations and sums of one tensor that treat each axis
    independently: the modes `wrap`, `reflect`, `symmetric` and `edge`, and the same written by hand.

    Left alone: every op without generated kernels; padding with a constant; a copy along one axis, which XLA makes in
    one pass; a small tensor.
    """
    reader = MovementReader(module)
    profitability = Profitability(module, run)
    matches: dict[ir.Value, _PadMatch] = {}
    for call, kernel in plain_conv_calls(module):
        # The first two operands are the input and the weights. Any others feed the fused elementwise ops.
        for operand in list(call.operands)[:2]:
            value = _skip_unit_reshapes(operand, reader)
            if match := _match_pad(value, kernel, reader):
                matches[value] = match
        for value in _pad_gradient_candidates(call.result, reader):
            if match := _match_pad(value, kernel, reader):
                matches[value] = match
                break
    replacements: dict[ir.Value, ir.Value] = {}
    profitability.decide([[_propose(value, match, replacements)] for value, match in matches.items()])
    replace_values(replacements)


def _propose(value: ir.Value, match: _PadMatch, replacements: dict[ir.Value, ir.Value]) -> Proposal:
    """Return the proposal to compute `value` by a kernel. If accepted, it adds the result to `replacements`."""
    op = value.owner

    def build() -> None:
        with ir.InsertionPoint(op), op.location:
            result = match.kernel.call([Tensor(match.source)], value.type.shape, value.type.element_type)
            copy_frontend_attributes(op, result.value, [match.source])
        replacements[value] = result.value

    # Each of XLA's passes reads and writes a buffer, so both ways need the source and the result stored. The kernel's
    # one pass is taken to be twice as fast as one of those.
    pass_seconds = _PASS_SECONDS * element_count(value)
    stock = Cost(match.stock_passes * pass_seconds, [match.source, value])
    ours = Cost(pass_seconds / 2, [match.source, value])
    return Proposal(op, "generated kernel that moves each element once", stock, ours, build, code=match.kernel)


def _skip_unit_reshapes(value: ir.Value, reader: MovementReader) -> ir.Value:
    """Return the value from before any ops that only add or remove axes of size 1."""
    while only_changes_unit_axes(value.owner, reader.constants):
        value = value.owner.operands[0]
    return value


def _pad_gradient_candidates(root: ir.Value, reader: MovementReader) -> list[ir.Value]:
    """Return the smaller values of the block that only move and add up the elements of `root`, the latest first.

    If `root` is the gradient of a padded tensor, the latest is the gradient of the tensor before the pad. The others
    are steps on the way to it, so the caller takes the first value in the list that a kernel can compute.
    """

    def has_root_as_source(value: ir.Value) -> bool:
        return _skip_unit_reshapes(reader.read(value).source.value, reader) == root

    # This is a breadth-first search through the uses: the loop also visits the values that it appends.
    reached = [root]
    for value in reached:
        for use in value.uses:
            op = use.owner
            if len(reached) < _MAX_VALUES and (
                is_op(op, *DATA_MOVEMENT_OPS) or only_changes_unit_axes(op, reader.constants)
            ):
                new_values = [result for result in op.results if has_static_shape(result) and result not in reached]
                reached += filter(has_root_as_source, new_values)
    block = root.owner.operation.block
    smaller = [value for value in reached if element_count(value) < element_count(root)]
    ops = sort_in_block_order(value.owner for value in smaller if value.owner.operation.block == block)
    return [op.results[0] for op in reversed(ops)]


def _match_pad(value: ir.Value, conv_kernel: ConvKernel, reader: MovementReader) -> _PadMatch | None:
    """Return how a kernel could compute `value` in fewer passes than XLA, or None if none could.

    The new kernel gets the dtype and the vector width of `conv_kernel`, the convolution next to the value.
    """
    source, axes = reader.read(value)
    # For each range of indices along each axis, how many elements of the source are added up.
    term_counts = [len(terms) for axis in axes for terms in axis.segments()]
    is_sum = max(term_counts) > 1
    has_zeros = min(term_counts) == 0
    # XLA makes a pass for each axis that is put together from several parts, and one more for any sums.
    stock_passes = sum(len(axis.pieces) > 1 for axis in axes) + int(is_sum)
    is_used = any(True for _ in value.uses)
    # A source that was reached by entering a call belongs to the callee, and cannot be an operand here.
    is_in_callee = bool(source.calls)
    if is_in_callee or stock_passes < 2 or has_zeros or not is_used:
        return None
    dtype = dtype_of(value)
    if dtype != conv_kernel.dtype:
        # The one other case is a tensor of 16-bit floats next to a convolution that computes in float32. It can only
        # be copied, since a sum would be rounded to 16 bits each time the kernel adds a row to it.
        machine = Machine.for_width(conv_kernel.bits)
        if is_sum or conv_kernel.dtype != "f32" or not machine.can_load(dtype):
            return None
    # The axes after the last changed one are copied as they are, and need no map.
    shape = tuple(source.value.type.shape)
    last_changed = max(index for index, axis in enumerate(axes) if axis != AxisMap.identity(shape[index]))
    kernel = PadKernel(conv_kernel.dtype, conv_kernel.bits, shape, axes[: last_changed + 1])
    return _PadMatch(source.value, kernel, stock_passes)
