"""`Tensor`, an array-like wrapper around StableHLO's builders that works out result types and skips needless ops.

It is part of the public API, and the built-in passes use it too. `named.py` builds on it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo


class Tensor:
    """A statically shaped value, with methods that build StableHLO ops on it.

    Each method builds at the current insertion point and location, so call it inside `with ir.InsertionPoint(op),
    op.location:`. A method that would change nothing, such as a reshape to the same shape, builds no op. The arithmetic
    operators do not broadcast: both operands must have the same type.
    """

    value: ir.Value
    """The MLIR value that this tensor wraps."""
    shape: tuple[int, ...]
    """The size of each axis."""
    element_type: ir.Type
    """The MLIR type of one element."""

    def __init__(self, value: ir.Value) -> None:
        tensor_type = ir.RankedTensorType(value.type)
        self.value = value
        self.shape = tuple(tensor_type.shape)
        self.element_type = tensor_type.element_type

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @staticmethod
    def full(shape: Sequence[int], fill_value: float, element_type: ir.Type) -> Tensor:
        """Build a tensor with `fill_value` in every element. For an integer type, pass an `int`."""
        # A complex type has no scalar attribute, so its value is converted from float32.
        has_attribute = isinstance(element_type, ir.FloatType | ir.IntegerType)
        scalar_type = element_type if has_attribute else ir.F32Type.get()
        attribute_class = ir.FloatAttr if isinstance(scalar_type, ir.FloatType) else ir.IntegerAttr
        scalar = attribute_class.get(scalar_type, fill_value)
        splat = ir.DenseElementsAttr.get_splat(ir.RankedTensorType.get([], scalar_type), scalar)
        return Tensor(stablehlo.constant(splat)).convert(element_type).broadcast(shape, ())

    @staticmethod
    def constant(elements: np.ndarray) -> Tensor:
        """Build a constant that has the elements and the dtype of a NumPy array."""
        return Tensor(stablehlo.constant(ir.DenseElementsAttr.get(np.asarray(elements, order="C"))))

    @staticmethod
    def iota(shape: Sequence[int], axis: int, element_type: ir.Type) -> Tensor:
        """Build a tensor in which each element is its own index along `axis`."""
        return Tensor(stablehlo.iota(ir.RankedTensorType.get(list(shape), element_type), axis))

    @staticmethod
    def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
        """Join the parts along an existing axis."""
        return parts[0] if len(parts) == 1 else Tensor(stablehlo.concatenate([part.value for part in parts], axis))

    def reshape(self, shape: Sequence[int]) -> Tensor:
        """Give the elements a new shape, in row-major order."""
        if tuple(shape) == self.shape:
            return self
        return Tensor(stablehlo.reshape(self._type(shape), self.value))

    def transpose(self, order: Sequence[int]) -> Tensor:
        """Permute the axes, so that axis `i` of the result is axis `order[i]` of this tensor.

        If only axes of size 1 move, this builds a reshape.
        """
        non_unit_axes = [axis for axis in order if self.shape[axis] != 1]
        if non_unit_axes == sorted(non_unit_axes):
            return self.reshape([self.shape[axis] for axis in order])
        return Tensor(stablehlo.transpose(self.value, list(order)))

    def broadcast(self, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
        """Broadcast to `shape`, so that axis `i` of this tensor becomes axis `axes[i]` of the result."""
        if tuple(shape) == self.shape and list(axes) == list(range(self.rank)):
            return self
        return Tensor(stablehlo.broadcast_in_dim(self._type(shape), self.value, list(axes)))

    def with_axis(self, axis: int, size: int = 1) -> Tensor:
        """Insert a new axis at position `axis`, and repeat the tensor `size` times along it."""
        shape = [*self.shape[:axis], size, *self.shape[axis:]]
        return self.broadcast(shape, [other for other in range(len(shape)) if other != axis])

    def slice(self, ranges: dict[int, range]) -> Tensor:
        """Keep the indices `ranges[axis]`, an ascending range, along each listed axis, and all of the other axes.

        `x.slice({1: range(2, 8, 3)})` is NumPy's `x[:, 2:8:3]`.
        """
        kept = [ranges.get(axis, range(size)) for axis, size in enumerate(self.shape)]
        if tuple(map(len, kept)) == self.shape:
            return self
        # A range's own `stop` may lie past the axis, so the limit comes from its last index. An empty range is 0:0.
        starts = [indices[0] if indices else 0 for indices in kept]
        limits = [indices[-1] + 1 if indices else 0 for indices in kept]
        strides = [indices.step if len(indices) > 1 else 1 for indices in kept]
        return Tensor(stablehlo.slice(self.value, starts, limits, strides))

    def gather(
        self, starts: Tensor, indexed_axes: Sequence[int], slice_sizes: Sequence[int], slice_axes: Sequence[int]
    ) -> Tensor:
        """Take one slice of the shape `slice_sizes` for each index vector along the last axis of `starts`.

        A vector says where its slice starts along `indexed_axes`. A slice loses its axes of size 1, and its others
        become the axes `slice_axes` of the result. The result's remaining axes are those of `starts` but the last. For
        example, with a 10x7 tensor and 4x1 starts, `x.gather(starts, [0], [1, 7], [1])` takes four rows and is 4x7.
        """
        numbers = stablehlo.GatherDimensionNumbers.get(
            offset_dims=list(slice_axes),
            collapsed_slice_dims=[axis for axis, size in enumerate(slice_sizes) if size == 1],
            operand_batching_dims=[],
            start_indices_batching_dims=[],
            start_index_map=list(indexed_axes),
            index_vector_dim=starts.rank - 1,
        )
        return Tensor(stablehlo.gather(self.value, starts.value, numbers, list(slice_sizes)))

    def pad(self, widths: dict[int, tuple[int, int, int]], value: Tensor | None = None) -> Tensor:
        """Pad with zeros, or with the scalar `value`.

        `widths[axis]` is the padding before, after and between the elements, so `{0: (1, 2, 1)}` turns `a b` into `0 a
        0 b 0 0`. A negative width before or after removes elements.
        """
        if not any(any(width) for width in widths.values()):
            return self
        low, high, interior = zip(*(widths.get(axis, (0, 0, 0)) for axis in range(self.rank)), strict=True)
        value = value or Tensor.full((), 0, self.element_type)
        return Tensor(stablehlo.pad(self.value, value.value, list(low), list(high), list(interior)))

    def reverse(self, axes: Sequence[int]) -> Tensor:
        """Reverse the order of the elements along each of the axes."""
        axes = [axis for axis in axes if self.shape[axis] > 1]
        return Tensor(stablehlo.reverse(self.value, axes)) if axes else self

    def convert(self, element_type: ir.Type) -> Tensor:
        """Convert the elements to another type."""
        if element_type == self.element_type:
            return self
        return Tensor(stablehlo.convert(ir.RankedTensorType.get(list(self.shape), element_type), self.value))

    def sum(self, axes: Sequence[int]) -> Tensor:
        """Sum over the axes, which the result no longer has."""
        return self._reduce(axes, stablehlo.add, 0)

    def max(self) -> Tensor:
        """Reduce a tensor of floats to its greatest element, a scalar."""
        return self._reduce(range(self.rank), stablehlo.maximum, -math.inf)

    def _reduce(self, axes: Sequence[int], combine: Callable[..., ir.Value], identity: float) -> Tensor:
        """Build a `stablehlo.reduce` over `axes` that starts from `identity`, and whose body is the builder
        `combine`.
        """
        shape = [size for axis, size in enumerate(self.shape) if axis not in axes]
        if math.prod(self.shape[axis] for axis in axes) == 1:
            return self.reshape(shape)
        start = Tensor.full((), identity, self.element_type).value
        reduce = stablehlo.ReduceOp([self._type(shape)], [self.value], [start], sorted(axes))
        body = reduce.body.blocks.append(start.type, start.type)
        with ir.InsertionPoint(body):
            stablehlo.return_([combine(*body.arguments)])
        return Tensor(reduce.results[0])

    def rsqrt(self) -> Tensor:
        """Compute the reciprocal of the square root of each element."""
        return Tensor(stablehlo.rsqrt(self.value))

    def dot(self, other: Tensor, precision: ir.Attribute | None = None) -> Tensor:
        """Contract this tensor's last axis with the first axis of `other`.

        `precision` is the `precision_config` attribute of an op, or None for the default.
        """
        numbers = stablehlo.DotDimensionNumbers.get([], [], [self.rank - 1], [0])
        result_type = self._type((*self.shape[:-1], *other.shape[1:]))
        return Tensor(stablehlo.dot_general(result_type, self.value, other.value, numbers, precision_config=precision))

    def __add__(self, other: Tensor) -> Tensor:
        """Add elementwise."""
        return Tensor(stablehlo.add(self.value, other.value))

    def __sub__(self, other: Tensor) -> Tensor:
        """Subtract elementwise."""
        return Tensor(stablehlo.subtract(self.value, other.value))

    def __truediv__(self, other: Tensor) -> Tensor:
        """Divide elementwise. A quotient of integers is rounded towards zero."""
        return Tensor(stablehlo.divide(self.value, other.value))

    def __mul__(self, other: Tensor) -> Tensor:
        """Multiply elementwise."""
        return Tensor(stablehlo.multiply(self.value, other.value))

    def _type(self, shape: Sequence[int]) -> ir.Type:
        """Return the tensor type that has `shape` and this tensor's element type."""
        return ir.RankedTensorType.get(list(shape), self.element_type)
