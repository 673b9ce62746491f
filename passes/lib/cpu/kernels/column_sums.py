"""The kernel that adds up each column of an elementwise expression."""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, Values, index_min
from hlopass.passes.lib.cpu.codegen.expression import evaluate
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels import common
from hlopass.passes.lib.cpu.runtime.description import Kernel

_VECTORS = 4
# The rows of a block are added in a register, and then to the result, which keeps a long sum accurate. They are few,
# so that the strips of a block are read almost in the order of memory.
_BLOCK_BYTES, _LEAST_ROWS, _MOST_ROWS = 8 << 10, 8, 16
# With chains of 64 rows and 256 blocks, a batch norm's gradients had ten times stock's error.
_MOST_BLOCKS = 16


@dataclass(frozen=True)
class ColumnSumsKernel(Kernel):
    """Each task gives one row of partial sums."""

    rows: int
    columns: int
    is_whole: tuple[bool, ...]
    """For each operand, whether it has all rows. Otherwise it has one, which serves for all."""
    program: tuple[str, ...]
    """As `evaluate` reads it."""

    @property
    def elements(self) -> list[int]:
        return [*(self.columns * (self.rows if whole else 1) for whole in self.is_whole), self.tasks * self.columns]

    @property
    def tasks(self) -> int:
        return max(
            common.task_count(2 * self.rows * self.columns, self.rows), ceil_div(self.rows, _MOST_BLOCKS * self._block)
        )

    @property
    def _block(self) -> int:
        return min(max(_BLOCK_BYTES // (4 * self.columns), _LEAST_ROWS), _MOST_ROWS)

    def generate(self, code: CodeBuilder) -> None:
        vectors = VectorBuilder(code, self.dtype, common.choose_lanes(self.dtype, self.bits, self.columns))
        *operands, y = map(code.buffer, range(len(self.is_whole) + 1))
        y, width = vectors.at(y, code.task * self.columns), _VECTORS * vectors.lanes
        first, end = ((code.task + edge) * self.rows // self.tasks for edge in (0, 1))

        def strip(start: Index, column: Index, count: int) -> None:
            masks = {offset: vectors.mask(0, count - offset) for offset in range(0, count, vectors.lanes)}

            def row(index: Index, sums: Values) -> Values:
                starts = [
                    vectors.at(operand, index * self.columns * whole + column)
                    for operand, whole in zip(operands, self.is_whole, strict=True)
                ]
                loaded = ([vectors.load(vectors.at(pointer, at), masks[at]) for pointer in starts] for at in masks)
                terms = (evaluate(vectors, self.program, values.__getitem__) for values in loaded)
                return [vectors.apply("fadd", *pair) for pair in zip(sums, terms, strict=True)]

            sums = code.loop(start, index_min(start + self._block, end), row, [vectors.zero] * len(masks))
            is_later = start > first
            for (at, mask), partial in zip(masks.items(), sums, strict=True):
                place = vectors.at(y, column + at)
                total = vectors.apply("fadd", partial, vectors.load(place, mask))
                vectors.store(vectors.select(is_later, total, partial), place, mask)  # type: ignore[arg-type]

        def block(start: Index) -> None:
            whole = self.columns - self.columns % width
            code.for_each(0, whole, lambda column: strip(start, column, width), width)
            if self.columns > whole:
                strip(start, whole, self.columns - whole)

        code.for_each(first, end, block, self._block)
