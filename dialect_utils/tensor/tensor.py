"""A small array-like front for the StableHLO builders."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo


class Tensor:
    """A statically shaped value. Each method builds at the current insertion point, unless it would change nothing."""

    def __init__(self, value: ir.Value) -> None:
        kind = ir.RankedTensorType(value.type)
        self.value = value
        self.shape: tuple[int, ...] = tuple(kind.shape)
        self.element_type: ir.Type = kind.element_type

    @property
    def rank(self) -> int:
        return len(self.shape)

    @staticmethod
    def full(shape: Sequence[int], number: float, element_type: ir.Type) -> Tensor:
        """A tensor that holds one number everywhere. For a type of integers, that is an `int`."""
        direct = isinstance(element_type, ir.FloatType | ir.IntegerType)
        scalar_type = element_type if direct else ir.F32Type.get()
        kind = ir.FloatAttr if isinstance(scalar_type, ir.FloatType) else ir.IntegerAttr
        splat = ir.DenseElementsAttr.get_splat(ir.RankedTensorType.get([], scalar_type), kind.get(scalar_type, number))
        return Tensor(stablehlo.constant(splat)).convert(element_type).broadcast(shape, ())

    @staticmethod
    def constant(elements: np.ndarray) -> Tensor:
        return Tensor(stablehlo.constant(ir.DenseElementsAttr.get(np.ascontiguousarray(elements))))

    @staticmethod
    def iota(shape: Sequence[int], axis: int, element_type: ir.Type) -> Tensor:
        return Tensor(stablehlo.iota(ir.RankedTensorType.get(list(shape), element_type), axis))

    @staticmethod
    def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else Tensor(stablehlo.concatenate([part.value for part in parts], axis))

    def reshape(self, shape: Sequence[int]) -> Tensor:
        if tuple(shape) == self.shape:
            return self
        return Tensor(stablehlo.reshape(self._type(shape), self.value))

    def transpose(self, order: Sequence[int]) -> Tensor:
        """Dimension `i` of the result is dimension `order[i]`. Moving only dimensions of size 1 is a reshape."""
        moved = [axis for axis in order if self.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape([self.shape[axis] for axis in order])
        return Tensor(stablehlo.transpose(self.value, list(order)))

    def broadcast(self, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
        """Dimension `i` becomes dimension `axes[i]` of `shape`."""
        if tuple(shape) == self.shape and list(axes) == list(range(self.rank)):
            return self
        return Tensor(stablehlo.broadcast_in_dim(self._type(shape), self.value, list(axes)))

    def with_axis(self, axis: int, size: int = 1) -> Tensor:
        """Repeated along a new axis."""
        shape = [*self.shape[:axis], size, *self.shape[axis:]]
        return self.broadcast(shape, [other for other in range(len(shape)) if other != axis])

    def slice(self, ranges: dict[int, range]) -> Tensor:
        """Keeps the indices `ranges[axis]` of each named axis, and the other axes whole."""
        kept = [ranges.get(axis, range(size)) for axis, size in enumerate(self.shape)]
        if tuple(map(len, kept)) == self.shape:
            return self
        starts, limits = [r[0] if r else 0 for r in kept], [r[-1] + 1 if r else 0 for r in kept]
        return Tensor(stablehlo.slice(self.value, starts, limits, [r.step if len(r) > 1 else 1 for r in kept]))

    def gather(
        self, starts: Tensor, indexed_axes: Sequence[int], slice_sizes: Sequence[int], slice_axes: Sequence[int]
    ) -> Tensor:
        """One slice for each vector along the last axis of `starts`, which says where it begins on `indexed_axes`.

        A slice loses its axes of size 1, and its others become `slice_axes` of the result.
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
        """Adds zeros, or `value`, (before, after, between) on each named axis. A negative width at an edge cuts."""
        if not any(any(width) for width in widths.values()):
            return self
        low, high, interior = zip(*(widths.get(axis, (0, 0, 0)) for axis in range(self.rank)), strict=True)
        value = value or Tensor.full((), 0, self.element_type)
        return Tensor(stablehlo.pad(self.value, value.value, list(low), list(high), list(interior)))

    def reverse(self, axes: Sequence[int]) -> Tensor:
        axes = [axis for axis in axes if self.shape[axis] > 1]
        return Tensor(stablehlo.reverse(self.value, axes)) if axes else self

    def convert(self, element_type: ir.Type) -> Tensor:
        if element_type == self.element_type:
            return self
        return Tensor(stablehlo.convert(ir.RankedTensorType.get(list(self.shape), element_type), self.value))

    def sum(self, axes: Sequence[int]) -> Tensor:
        return self._reduce(axes, stablehlo.add, 0)

    def max(self) -> Tensor:
        """The greatest element, of floats."""
        return self._reduce(range(self.rank), stablehlo.maximum, -math.inf)

    def _reduce(self, axes: Sequence[int], combine: Callable[..., ir.Value], identity: float) -> Tensor:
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
        return Tensor(stablehlo.rsqrt(self.value))

    def dot(self, other: Tensor, precision: ir.Attribute | None = None) -> Tensor:
        """Contracts the last axis with the first of `other`. `precision` is an op's `precision_config`."""
        numbers = stablehlo.DotDimensionNumbers.get([], [], [self.rank - 1], [0])
        kind = self._type((*self.shape[:-1], *other.shape[1:]))
        return Tensor(stablehlo.dot_general(kind, self.value, other.value, numbers, precision_config=precision))

    def __add__(self, other: Tensor) -> Tensor:
        return Tensor(stablehlo.add(self.value, other.value))

    def __sub__(self, other: Tensor) -> Tensor:
        return Tensor(stablehlo.subtract(self.value, other.value))

    def __truediv__(self, other: Tensor) -> Tensor:
        return Tensor(stablehlo.divide(self.value, other.value))

    def __mul__(self, other: Tensor) -> Tensor:
        return Tensor(stablehlo.multiply(self.value, other.value))

    def _type(self, shape: Sequence[int]) -> ir.Type:
        return ir.RankedTensorType.get(list(shape), self.element_type)
