"""Building a copy of a `TransposedRegion` in the kernels' layout.

The region is a set of elementwise ops between the transposes of generated kernels; `region.py` finds it. Its
*full-size* tensors are viewed as (outer, rows, columns) in the *program's layout*, such as (N, C, H * W), and as
(outer, columns, rows) in the *kernels' layout*, which is also called *swapped* here. An *entry* is a transpose from the
kernels' layout into the region, and an *exit* is a transpose from the region back into that layout.

A *small* tensor is the source of a broadcast or the result of a sum. To describe it, the three axes "o", "r" and "c"
are split into *factors* (`AxisFactor`), each of which the small tensor either has (it is *kept*) or lacks.

The copy bypasses entries and exits. Its broadcasts and sums are rebuilt for the new layout, so that only their small
tensors are transposed. Every other value that enters or leaves the region gets a new transpose.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.ops import copy_frontend_attributes
from hlopass.dialect_utils.ir.ordering import sort_in_block_order
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu_passes.conv_sink_transposes.region import TransposedRegion, keeps_order
from hlopass.passes.lib.cpu.fusion.broadcasts import pattern_has_stride, pattern_of
from hlopass.passes.lib.cpu.fusion.loop_shapes import AxisFactor
from hlopass.passes.lib.targets.cpu.fences import Fences


class RegionRebuilder:
    """Copies the ops of one region, and leaves the original ones in place."""

    def __init__(self, region: TransposedRegion, kernel_shape: Sequence[int], fences: Fences) -> None:
        """Prepare a copy in which every full-size tensor has `kernel_shape`, the shape of a kernel's result."""
        self._region = region
        self._kernel_shape = kernel_shape
        self._fences = fences
        # Each full-size value of the program's layout, in the kernels' layout.
        self._swapped_values: dict[ir.Value, Tensor] = {}

    def build(self) -> dict[ir.Value, ir.Value]:
        """Build the copy, and return the replacement for each value that is used after the region."""
        replacements: dict[ir.Value, ir.Value] = {}
        for op in sort_in_block_order(self._region.ops):
            with ir.InsertionPoint(op), op.location:
                value = op.results[0]
                self._swapped_values[value] = self._copy_op(op)
                replacements.update(self._serve_outside_users(value))
        return replacements

    def _serve_outside_users(self, value: ir.Value) -> dict[ir.Value, ir.Value]:
        """Build what the users of `value` outside the region need from its copy, and return the replacements."""
        region = self._region
        copy = self._swapped_values[value]
        users = [use.owner for use in value.uses if use.owner in region.users]
        replacements = {}
        if any(map(region.needs_program_layout, users)):
            restored = self._transpose(copy, rows=region.shape.columns, columns=region.shape.rows)
            replacements[value] = restored.reshape(value.type.shape).value
        for user in users:
            if region.is_exit(user):
                replacements[user.result] = copy.reshape(user.result.type.shape).value
            elif total := region.as_sum(user):
                new_total = _sum_swapped(copy, total.factors).reshape(total.value.type.shape).value
                copy_frontend_attributes(user, new_total, [copy.value])
                replacements[total.value] = new_total
        return replacements

    def _copy_op(self, op: ir.OpView) -> Tensor:
        """Return an op's result in the kernels' layout. Reshapes and fences are dropped, and scalar operands kept."""
        if keeps_order(op, self._region.constants):
            return self._swapped(op.operands[0])
        operands = [self._swapped(value).value if value.type.rank else value for value in op.operands]
        copy = op.operation.clone().opview
        for index, operand in enumerate(operands):
            copy.operands[index] = operand
        copy.results[0].set_type(ir.RankedTensorType.get(list(self._kernel_shape), op.results[0].type.element_type))
        return Tensor(copy.results[0])

    def _swapped(self, value: ir.Value) -> Tensor:
        """Return a full-size value in the kernels' layout. For an input of the region, that is built on first use."""
        region = self._region
        if value in self._swapped_values:
            return self._swapped_values[value]
        if region.is_entry(value):
            # The transpose's operand is in the kernels' layout already. The reshapes and fences before it are skipped.
            source = value.owner.operand
            while keeps_order(source.owner, region.constants):
                source = source.owner.operands[0]
            swapped = Tensor(source).reshape(self._kernel_shape)
        elif small := region.as_broadcast(value):
            swapped = _broadcast_swapped(Tensor(small.value), small.factors, self._kernel_shape)
        else:
            transposed = self._transpose(Tensor(value), rows=region.shape.rows, columns=region.shape.columns)
            swapped = transposed.reshape(self._kernel_shape)
        self._swapped_values[value] = swapped
        return swapped

    def _transpose(self, tensor: Tensor, rows: int, columns: int) -> Tensor:
        """Swap the rows and the columns of a tensor, behind a fence that keeps XLA from fusing the transpose."""
        transposed = tensor.reshape([self._region.shape.outer, rows, columns]).transpose([0, 2, 1])
        return Tensor(self._fences.add(transposed.value, [tensor.value]))


def _swap_permutation(factors: Sequence[AxisFactor]) -> list[int]:
    """Return the permutation that puts the columns' factors before the rows'. For (o, r, r, c) it is [0, 3, 1, 2]."""
    return sorted(range(len(factors)), key=lambda index: "ocr".index(factors[index].axis))


def _broadcast_swapped(small: Tensor, factors: Sequence[AxisFactor], shape: Sequence[int]) -> Tensor:
    """Broadcast a small tensor, which has `factors` in the program's layout, to `shape` in the kernels' layout."""
    kept = [factor for factor in factors if factor.is_kept]
    small = small.reshape([factor.size for factor in kept]).transpose(_swap_permutation(kept))
    swapped = [factors[index] for index in _swap_permutation(factors)]
    sizes = [factor.size for factor in swapped]
    axes = [index for index, factor in enumerate(swapped) if factor.is_kept]
    # A kernel can take in the elementwise ops after it, but only with broadcasts straight to its own shape. So use such
    # a broadcast if it has the same *pattern*, that is, the same strides along which the small tensor varies.
    pattern = pattern_of(sizes, axes)
    shape_axes = [axis for axis in range(len(shape)) if pattern_has_stride(pattern, math.prod(shape[axis + 1 :]))]
    if pattern_of(shape, shape_axes) == pattern:
        sizes = list(shape)
        axes = shape_axes
    return small.reshape([sizes[axis] for axis in axes]).broadcast(sizes, axes).reshape(shape)


def _sum_swapped(terms: Tensor, factors: Sequence[AxisFactor]) -> Tensor:
    """Add up `terms`, in the kernels' layout, over the factors that are not kept. The sums have the program's order."""
    swapped = [factors[index] for index in _swap_permutation(factors)]
    summed_axes = [index for index, factor in enumerate(swapped) if not factor.is_kept]
    total = terms.reshape([factor.size for factor in swapped]).sum(summed_axes)
    permutation = _swap_permutation([factor for factor in factors if factor.is_kept])
    inverse_permutation = [permutation.index(index) for index in range(len(permutation))]
    return total.transpose(inverse_permutation)
