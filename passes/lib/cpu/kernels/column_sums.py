"""The kernel that adds up each column of an elementwise expression, without storing its terms.

`reduce-fuse-sums` builds it for the sums of a batch norm. Each task takes a range of rows and writes one row of partial
sums, which XLA then adds up. A task goes through its rows in *blocks*. It adds the rows of a block in registers, and
only then to its result, which keeps a long sum accurate.
"""

from __future__ import annotations

from dataclasses import dataclass

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, Values, index_min
from hlopass.passes.lib.cpu.codegen.expression import evaluate
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.elementwise import ElementwiseGraph
from hlopass.passes.lib.cpu.kernels.common import choose_lanes, task_count
from hlopass.passes.lib.cpu.runtime.description import Kernel

# A block is processed in tiles of this many vectors of columns, with one register of sums for each.
_TILE_VECTORS = 4
# A block has few rows, so that its tiles are read almost in the order of memory. It has about this many bytes of a
# float32 operand, within the two limits on its rows.
_BLOCK_BYTES = 8 << 10
_MIN_BLOCK_ROWS = 8
_MAX_BLOCK_ROWS = 16
# With blocks of 64 rows, and 256 blocks in a task, a batch norm's gradients had ten times stock's error.
_MAX_BLOCKS_PER_TASK = 16


@dataclass(frozen=True)
class ColumnSumsKernel(Kernel):
    """Evaluates an elementwise graph on a matrix of elements. The result has a row of column sums for each task."""

    rows: int
    columns: int
    is_full_size: tuple[bool, ...]
    """For each operand, whether it has all rows. Otherwise it has one row, which is broadcast."""
    graph: ElementwiseGraph
    """It has an input for each operand, and its one output is the term to add."""

    @property
    def elements(self) -> list[int]:
        """The number of elements of each operand, and then of the partial sums."""
        operands = [self.rows * self.columns if is_full_size else self.columns for is_full_size in self.is_full_size]
        return [*operands, self.tasks * self.columns]

    @property
    def tasks(self) -> int:
        """As many tasks as the loads are worth, and more if a task would otherwise add up too many blocks."""
        tasks_for_speed = task_count(loads=2 * self.rows * self.columns, pieces=self.rows)
        tasks_for_accuracy = ceil_div(self.rows, _MAX_BLOCKS_PER_TASK * self.block_rows)
        return max(tasks_for_speed, tasks_for_accuracy)

    @property
    def block_rows(self) -> int:
        """The number of rows in a block."""
        return min(max(_BLOCK_BYTES // (4 * self.columns), _MIN_BLOCK_ROWS), _MAX_BLOCK_ROWS)

    def generate(self, code: CodeBuilder) -> None:
        _ColumnSumsTask(self, code).emit()


class _ColumnSumsTask:
    """Emits one task: loops over its blocks, each block's tiles, and each tile's rows."""

    def __init__(self, kernel: ColumnSumsKernel, code: CodeBuilder) -> None:
        self._kernel = kernel
        self._code = code
        self._vectors = VectorBuilder(code, kernel.dtype, choose_lanes(kernel.dtype, kernel.bits, kernel.columns))
        *self._operands, result = map(code.buffer, range(len(kernel.is_full_size) + 1))
        self._task_sums = self._vectors.at(result, code.task * kernel.columns)
        self._first_row = code.task * kernel.rows // kernel.tasks
        self._end_row = (code.task + 1) * kernel.rows // kernel.tasks

    def emit(self) -> None:
        """Emit the whole task."""
        self._code.for_each(self._first_row, self._end_row, self._emit_block, self._kernel.block_rows)

    def _emit_block(self, start_row: Index) -> None:
        """Emit a loop over the full tiles of a block, and then a narrower tile for the columns that remain."""
        width = _TILE_VECTORS * self._vectors.lanes
        remaining_columns = self._kernel.columns % width
        tiled_columns = self._kernel.columns - remaining_columns
        self._code.for_each(0, tiled_columns, lambda column: self._emit_tile(start_row, column, width), width)
        if remaining_columns:
            self._emit_tile(start_row, tiled_columns, remaining_columns)

    def _emit_tile(self, start_row: Index, column: Index, width: int) -> None:
        """Add up `width` columns from `column` on over the rows of one block, and add the totals to the task's sums."""
        kernel = self._kernel
        vectors = self._vectors
        # The mask of each vector, by the vector's offset in the tile. It leaves out the lanes beyond `width`.
        masks = {offset: vectors.mask(0, width - offset) for offset in range(0, width, vectors.lanes)}

        def add_row(row: Index, sums: Values) -> Values:
            """Emit the terms of one row of the tile, and return `sums` with those added."""
            # A broadcast operand has only one row, so its row stride is 0.
            starts = [
                vectors.at(operand, row * kernel.columns * int(is_full_size) + column)
                for operand, is_full_size in zip(self._operands, kernel.is_full_size, strict=True)
            ]
            new_sums = []
            for (offset, mask), total in zip(masks.items(), sums, strict=True):
                inputs = [vectors.load(vectors.at(start, offset), mask) for start in starts]
                new_sums.append(vectors.apply("fadd", total, evaluate(vectors, kernel.graph, inputs.__getitem__)))
            return new_sums

        end_row = index_min(start_row + kernel.block_rows, self._end_row)
        block_sums = self._code.loop(start_row, end_row, add_row, [vectors.zero] * len(masks))

        # The result starts uninitialised, so the first block overwrites it.
        is_later_block = start_row > self._first_row
        assert not isinstance(is_later_block, bool)  # Both rows are known only at run time.
        for (offset, mask), block_sum in zip(masks.items(), block_sums, strict=True):
            pointer = vectors.at(self._task_sums, column + offset)
            accumulated = vectors.apply("fadd", block_sum, vectors.load(pointer, mask))
            vectors.store(vectors.select(is_later_block, accumulated, block_sum), pointer, mask)
