"""The kernel of Winograd's transforms, which multiply each tile of a tensor by a small matrix along each dimension.

Winograd's algorithm takes tiles of both operands to their values at a few interpolation *points*, does one matrix
product for each point, and transforms the products back. `targets/cpu/winograd.py` chooses the matrices, and calls this
kernel for each of the three transforms. Vectors run along the features, which the transforms do not mix.

A *tile* here is Winograd's: a small patch of the spatial dimensions, which may overlap its neighbours.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, Value, Values, delinearize, index_min
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels import common
from hlopass.passes.lib.cpu.runtime.description import Kernel

# The features are split into blocks of this many vectors.
_BLOCK_VECTORS = 32
# A task must read and write this many elements to be worth handing to another thread.
_MIN_TASK_ELEMENTS = 1 << 16
_MAX_TASKS = 32


@dataclass(frozen=True)
class WinogradTiling:
    """How one dimension of `size` elements is split into `tiles` tiles, and the matrix that transforms each.

    Tile `t` starts at `t * step - low`. Elements outside the dimension are read as zero, and are not written. With a
    step of 4, a `low` of 1 and a matrix of 6 columns, tile 0 has the elements in `range(-1, 5)`, and tile 1 those in
    `range(3, 9)`.
    """

    size: int
    tiles: int
    step: int
    low: int
    matrix: tuple[tuple[float, ...], ...]
    """A row for each point, and a column for each element of a tile."""


@dataclass(frozen=True)
class WinogradTransformKernel(Kernel):
    """Transforms the spatial tensor `(batch, *dimensions, features)` to `(*points, batch, *tiles, features)`."""

    batch: int
    tilings: tuple[WinogradTiling, ...]
    """One for each spatial dimension."""
    features: int
    is_backward: bool
    """Whether it goes from points to the spatial tensor, by the transposed matrices. Tiles must then not overlap."""

    @property
    def elements(self) -> list[int]:
        """Return the sizes of the operand and the result."""
        spatial = self.batch * math.prod(tiling.size for tiling in self.tilings) * self.features
        transformed = self._point_count * self._elements_per_point
        return [transformed, spatial] if self.is_backward else [spatial, transformed]

    @property
    def tasks(self) -> int:
        """Return the number of tasks, each of which does a range of `_grid`."""
        return max(1, min(_MAX_TASKS, math.prod(self._grid.values()), sum(self.elements) // _MIN_TASK_ELEMENTS))

    @property
    def _point_count(self) -> int:
        """Return the number of points of a tile, over all dimensions."""
        return math.prod(len(tiling.matrix) for tiling in self.tilings)

    @property
    def _elements_per_point(self) -> int:
        """Return the distance between two points in the transformed tensor."""
        return self.batch * math.prod(tiling.tiles for tiling in self.tilings) * self.features

    @property
    def _lanes(self) -> int:
        """Return the number of features in a vector."""
        element_bits = int(self.dtype.removeprefix("f"))
        return self.bits // element_bits

    @property
    def _grid(self) -> dict[str, int]:
        """Return the grid of the pieces of work. A piece is one block of features, of one tile of one example."""
        tiles = {str(dimension): tiling.tiles for dimension, tiling in enumerate(self.tilings)}
        return {"batch": self.batch, **tiles, "features": ceil_div(self.features, _BLOCK_VECTORS * self._lanes)}

    def generate(self, code: CodeBuilder) -> None:
        """Emit a loop over the task's pieces, and in it a loop over vectors of features."""
        # This keeps LLVM from turning the innermost loop's counter into a pointer increment for each load and store.
        code.has_opaque_counters = True
        vectors = VectorBuilder(code, self.dtype, self._lanes)
        block_size = _BLOCK_VECTORS * self._lanes
        # Buffer 0 is the operand, and buffer 1 the result.
        spatial, transformed = map(code.buffer, (1, 0) if self.is_backward else (0, 1))
        # Every element outside the spatial tensor is redirected here, where loads find zeros and stores do no harm.
        # A forward transform only loads from it, and a backward one only stores, so no load sees what was stored.
        dummy = code.alloca(vectors.scalar, block_size)
        code.for_each(0, block_size, lambda at: vectors.store(vectors.zero, vectors.at(dummy, at)), vectors.lanes)

        def emit_piece(piece: Index) -> None:
            example, *tiles, block = delinearize(piece, self._grid).values()
            first_feature = block * block_size
            elements = self._element_pointers(vectors, vectors.at(spatial, first_feature), dummy, example, tiles)
            # The blocks of features are innermost in the grid, so the quotient is the flat index of (example, *tiles).
            first_point = vectors.at(transformed, piece // self._grid["features"] * self.features + first_feature)
            points = [vectors.at(first_point, point * self._elements_per_point) for point in range(self._point_count)]
            sources, targets = (points, elements) if self.is_backward else (elements, points)
            length = index_min(block_size, self.features - first_feature)

            def emit_vector(feature: Index) -> None:
                mask = vectors.mask(0, length - feature) if self.features % vectors.lanes else None
                values = [vectors.load(vectors.at(source, feature), mask) for source in sources]
                for value, target in zip(self._transform(vectors, values), targets, strict=True):
                    vectors.store(value, vectors.at(target, feature), mask)

            code.for_each(0, length, emit_vector, vectors.lanes)

        code.for_each(*common.task_range(code, math.prod(self._grid.values()), self.tasks), emit_piece)

    def _element_pointers(
        self, vectors: VectorBuilder, spatial: Value, dummy: Value, example: Index, tiles: Sequence[Index]
    ) -> Values:
        """Return a pointer to each element of one tile, in row-major order. Elements out of bounds get `dummy`."""
        pointers = []
        starts = [tile * tiling.step - tiling.low for tile, tiling in zip(tiles, self.tilings, strict=True)]
        for element in itertools.product(*(range(len(tiling.matrix[0])) for tiling in self.tilings)):
            offset = example
            bounds_checks = []
            for start, index, tiling in zip(starts, element, self.tilings, strict=True):
                offset = offset * tiling.size + start + index
                # This element of a tile needs a check only if it is out of bounds in the first tile or in the last.
                in_last_tile = (tiling.tiles - 1) * tiling.step - tiling.low + index
                if index < tiling.low or in_last_tile >= tiling.size:
                    # The comparison is unsigned, so a negative index fails it too.
                    bounds_checks.append(vectors.code.emit("i1", f"icmp ult i64 {start + index}, {tiling.size}"))
            pointer = vectors.at(spatial, offset * self.features)
            for is_inside in bounds_checks:
                pointer = vectors.select(is_inside, pointer, dummy)
            pointers.append(pointer)
        return pointers

    def _transform(self, vectors: VectorBuilder, values: Values) -> Values:
        """Multiply a tile, given as a row-major list of vectors, by the matrix of each dimension.

        Each round multiplies along the outermost dimension and makes that the innermost, so the order is kept.
        """
        for tiling in self.tilings:
            matrix = list(zip(*tiling.matrix, strict=True)) if self.is_backward else tiling.matrix
            stride = len(values) // len(matrix[0])
            # A line is the values that differ only in their index along the outermost dimension.
            lines = [values[first::stride] for first in range(stride)]
            values = [_linear_combination(vectors, row, line) for line in lines for row in matrix]
        return values


def _linear_combination(vectors: VectorBuilder, factors: Sequence[float], values: Values) -> Value:
    """Emit the sum of `factors[i] * values[i]`, leaving out the terms whose factor is zero."""
    terms = [(factor, value) for factor, value in zip(factors, values, strict=True) if factor]
    # Starting with a factor of 1 saves a multiplication.
    terms.sort(key=lambda term: term[0] != 1)
    (factor, total), *others = terms
    if factor != 1:
        total = vectors.apply("fmul", vectors.constant(factor), total)
    for factor, value in others:
        total = vectors.multiply_add(vectors.constant(factor), value, total)
    return total
