"""The kernel that transposes a tensor whose innermost axis changes, one square of vectors at a time.

The operand's innermost axis is called *source*, and the result's *target*. A *block* is up to 16 indices of the source
axis, so that whole cache lines are read.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, delinearize, index_min
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels.common import task_count
from hlopass.passes.lib.cpu.runtime.description import Kernel

# The largest side of a square. Wider ones would fit few tensors: a 3x3 window has 9 taps.
MIN_AXIS = 8
_BLOCK = 16
# The blocks of so many target indices are taken together, so that the result is written in longer runs.
_TARGET_RUN = 64


@dataclass(frozen=True)
class TransposeKernel(Kernel):
    """Permutes the axes of a tensor of `shape`. Axis `i` of the result is axis `permutation[i]` of the operand.

    The last axis must not stay last, and both the source and the target must have at least `MIN_AXIS` elements.
    """

    shape: tuple[int, ...]
    permutation: tuple[int, ...]

    @property
    def elements(self) -> list[int]:
        """The operand and the result have the same size."""
        return [math.prod(self.shape)] * 2

    @property
    def flops(self) -> int:
        """XLA counts no flops for a transpose."""
        return 0

    @property
    def tasks(self) -> int:
        return task_count(2 * math.prod(self.shape), math.prod(self._grid.values()))

    @property
    def _grid(self) -> dict[str, int]:
        """The pieces of work: each index of the other axes, and each run of the target axis."""
        target = self.permutation[-1]
        others = {str(axis): size for axis, size in enumerate(self.shape[:-1]) if axis != target}
        return others | {"run": ceil_div(self.shape[target], _TARGET_RUN)}

    def generate(self, code: CodeBuilder) -> None:
        """Emit one task. Sizes are parameters, so most transposes of one rank share their code."""
        vectors = VectorBuilder(code, self.dtype, min(self.bits // 32, MIN_AXIS))
        shape = self.shape
        target = self.permutation[-1]
        x_strides = {axis: math.prod(shape[axis + 1 :]) for axis in range(len(shape))}
        y_strides = {
            axis: math.prod(shape[later] for later in self.permutation[place + 1 :])
            for place, axis in enumerate(self.permutation)
        }
        target_size, source_size = map(code.parameter, (shape[target], shape[-1]))
        x_pitch, y_pitch = map(code.parameter, (x_strides[target], y_strides[len(shape) - 1]))
        grid = {axis: code.parameter(size) for axis, size in self._grid.items()}

        def emit_piece(piece: Index) -> None:
            indices = delinearize(piece, grid)
            first = indices.pop("run") * _TARGET_RUN
            x, y = (
                vectors.at(
                    code.buffer(buffer), sum(at * code.parameter(strides[int(axis)]) for axis, at in indices.items())
                )
                for buffer, strides in enumerate((x_strides, y_strides))
            )

            def emit_square(row: Index, column: Index) -> None:
                # The last square along an axis overlaps the one before.
                row = index_min(row, target_size - vectors.lanes)
                column = index_min(column, source_size - vectors.lanes)
                corner = vectors.at(x, row * x_pitch + column)
                square = [vectors.load(vectors.at(corner, lane * x_pitch)) for lane in range(vectors.lanes)]
                corner = vectors.at(y, column * y_pitch + row)
                for lane, vector in enumerate(vectors.transpose(square)):
                    vectors.store(vector, vectors.at(corner, lane * y_pitch))

            def emit_block_column(start: Index) -> None:
                end = index_min(start + _BLOCK, source_size)
                code.for_each(
                    first,
                    index_min(first + _TARGET_RUN, target_size),
                    lambda row: code.for_each(start, end, functools.partial(emit_square, row), vectors.lanes),
                    vectors.lanes,
                )

            code.for_each(0, source_size, emit_block_column, _BLOCK)

        pieces = code.parameter(math.prod(self._grid.values()))
        tasks = code.parameter(self.tasks)
        code.for_each(code.task * pieces // tasks, (code.task + 1) * pieces // tasks, emit_piece)


def merge_axes(shape: Sequence[int], permutation: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shape and the permutation of the same transpose, with as few axes as it can have.

    Axes of size 1 go, and neighbours that stay neighbours merge: (2, 6, 10, 32) by (0, 3, 1, 2) is (2, 60, 32) by
    (0, 2, 1).
    """
    order = [axis for axis in permutation if shape[axis] > 1]
    kept = sorted(order)
    groups: list[list[int]] = []
    for axis in order:
        if groups and kept.index(axis) == kept.index(groups[-1][-1]) + 1:
            groups[-1].append(axis)
        else:
            groups.append([axis])
    in_operand = sorted(groups)
    return tuple(math.prod(shape[axis] for axis in group) for group in in_operand), tuple(map(in_operand.index, groups))
