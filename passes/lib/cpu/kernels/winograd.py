"""The kernel that multiplies each tile of a tensor by a small matrix along each of its dimensions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import Code, Index, Value, Values, digits, least
from hlopass.passes.lib.cpu.codegen.vectors import Vectors
from hlopass.passes.lib.cpu.runtime.description import Kernel

# Of the features, in one step of a task.
_MOST_VECTORS = 32
_LEAST_TASK_ELEMENTS, _TASKS = 1 << 16, 32


@dataclass(frozen=True)
class WinogradTiling:
    """Tile `t` of a dimension starts at `t * step - low`. What lies outside is read as zero, and is not written."""

    size: int
    tiles: int
    step: int
    low: int
    matrix: tuple[tuple[float, ...], ...]
    """A row for each point, and a column for each element of a tile."""


@dataclass(frozen=True)
class WinogradTransformKernel(Kernel):
    """From (batch, *dimensions, features) to (*points, batch, *tiles, features), or back by the transposed matrices.

    Going back, the tiles must not overlap.
    """

    batch: int
    tilings: tuple[WinogradTiling, ...]
    features: int
    is_back: bool

    @property
    def elements(self) -> list[int]:
        plain = self.batch * math.prod(tiling.size for tiling in self.tilings) * self.features
        points = math.prod(len(tiling.matrix) for tiling in self.tilings) * self._point_elements
        return [points, plain] if self.is_back else [plain, points]

    @property
    def tasks(self) -> int:
        return max(1, min(_TASKS, math.prod(self._grid.values()), sum(self.elements) // _LEAST_TASK_ELEMENTS))

    @property
    def _point_elements(self) -> int:
        return self.batch * math.prod(tiling.tiles for tiling in self.tilings) * self.features

    @property
    def _lanes(self) -> int:
        return self.bits // int(self.dtype[1:])

    @property
    def _grid(self) -> dict[str, int]:
        tiles = {str(d): tiling.tiles for d, tiling in enumerate(self.tilings)}
        return {"batch": self.batch, **tiles, "features": ceil_div(self.features, _MOST_VECTORS * self._lanes)}

    def generate(self, code: Code) -> None:
        code.hides_counters = True
        vectors, width = Vectors(code, self.dtype, self._lanes), _MOST_VECTORS * self._lanes
        plain, points = map(code.buffer, (1, 0) if self.is_back else (0, 1))
        # It stands for each element outside the tensor.
        spare = code.scratch(vectors.scalar, width)
        code.each(0, width, lambda at: vectors.store(vectors.zero, vectors.at(spare, at)), vectors.lanes)

        def step(number: Index) -> None:
            batch, *tiles, block = digits(number, self._grid).values()
            first = block * width
            elements = self._elements(vectors, vectors.at(plain, first), spare, batch, tiles)
            start = vectors.at(points, number // self._grid["features"] * self.features + first)
            count = math.prod(len(tiling.matrix) for tiling in self.tilings)
            ends = [elements, [vectors.at(start, point * self._point_elements) for point in range(count)]]
            sources, targets = ends[::-1] if self.is_back else ends
            length = least(width, self.features - first)

            def apply(at: Index) -> None:
                mask = vectors.mask(0, length - at) if self.features % vectors.lanes else None
                values = [vectors.load(vectors.at(source, at), mask) for source in sources]
                for value, target in zip(self._multiplied(vectors, values), targets, strict=True):
                    vectors.store(value, vectors.at(target, at), mask)

            code.each(0, length, apply, vectors.lanes)

        start, stop = ((code.task + edge) * math.prod(self._grid.values()) // self.tasks for edge in (0, 1))
        code.each(start, stop, step)

    def _elements(self, vectors: Vectors, plain: Value, spare: Value, batch: Index, tiles: Sequence[Index]) -> Values:
        """Where each element of a tile is."""
        code, pointers = vectors.code, []
        starts = [tile * tiling.step - tiling.low for tile, tiling in zip(tiles, self.tilings, strict=True)]
        for place in itertools.product(*(range(len(tiling.matrix[0])) for tiling in self.tilings)):
            offset, tests = batch, []
            for start, at, tiling in zip(starts, place, self.tilings, strict=True):
                offset = offset * tiling.size + start + at
                if at < tiling.low or (tiling.tiles - 1) * tiling.step - tiling.low + at >= tiling.size:
                    tests.append(code.emit("i1", f"icmp ult i64 {start + at}, {tiling.size}"))
            pointer = vectors.at(plain, offset * self.features)
            for is_inside in tests:
                pointer = vectors.select(is_inside, pointer, spare)
            pointers.append(pointer)
        return pointers

    def _multiplied(self, vectors: Vectors, values: Values) -> Values:
        """Each round multiplies along the outermost dimension, and makes that the innermost."""
        for tiling in self.tilings:
            matrix = list(zip(*tiling.matrix, strict=True)) if self.is_back else tiling.matrix
            rest = len(values) // len(matrix[0])
            values = [_combination(vectors, row, values[first::rest]) for first in range(rest) for row in matrix]
        return values


def _combination(vectors: Vectors, factors: Sequence[float], values: Values) -> Value:
    terms = sorted(
        ((factor, value) for factor, value in zip(factors, values, strict=True) if factor),
        key=lambda term: term[0] != 1,
    )
    (factor, total), *others = terms
    if factor != 1:
        total = vectors.apply("fmul", vectors.constant(factor), total)
    for factor, value in others:
        total = vectors.multiply_add(vectors.constant(factor), value, total)
    return total
