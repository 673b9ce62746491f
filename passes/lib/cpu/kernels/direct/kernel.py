"""The direct convolution kernel, and the loops of one task down to a single tile. `schedule.py` draws those loops.

A *tile* is the rows and columns of results that are held in registers. A *strip* is all tiles that have the same
columns, and a *chunk* is a run of a strip's tiles that fits a cache. The *reduction*, over input features and taps, is
cut into *blocks*. Tasks may share it out in *parts* of whole blocks, each of which writes a partial result of its own.
A *panel* is the weights of one block and strip. The *epilogue* is the elementwise ops that are applied to the sums.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Condition, Index, Value, delinearize, index_min
from hlopass.passes.lib.cpu.codegen.footprint import convolution_flops
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels.direct.epilogue import TileEpilogue
from hlopass.passes.lib.cpu.kernels.direct.panel import BlockBounds, WeightPanel
from hlopass.passes.lib.cpu.kernels.direct.prefetch import prefetch_ahead
from hlopass.passes.lib.cpu.kernels.direct.schedule import INPUT, Schedule
from hlopass.passes.lib.cpu.kernels.direct.store import TileStore
from hlopass.passes.lib.cpu.kernels.direct.tile import DirectTile
from hlopass.passes.lib.cpu.kernels.fused_ops import Epilogue
from hlopass.passes.lib.cpu.runtime.description import Kernel


@dataclass(frozen=True)
class DirectConvKernel(Kernel):
    """Computes the convolution `schedule.problem`, and applies `epilogue` to each sum as it stores it."""

    schedule: Schedule
    epilogue: Epilogue = field(default_factory=Epilogue)

    accepts_16_bit = True

    @property
    def elements(self) -> list[int]:
        """Return the sizes of the input, the weights, the epilogue's operands, and all partial results together."""
        x, weights, y = map(self.schedule.problem.count, self.schedule.problem.orders)
        return [x, weights, *(broadcast.count for broadcast in self.epilogue.broadcasts), y * self.schedule.parts]

    @property
    def flops(self) -> int:
        """Return the convolution's flops, without the epilogue's."""
        return convolution_flops(self.schedule.problem.conv)

    @property
    def tasks(self) -> int:
        """Return the number of tasks in the schedule."""
        return math.prod(self.schedule.task_grid.values())

    def generate(self, code: CodeBuilder) -> None:
        """Emit the code of one task."""
        # A tile's loops advance their own pointers, so LLVM need not spend time on analysing their counters.
        code.has_opaque_counters = True
        _DirectTask(self.schedule, self.epilogue, VectorBuilder(code, self.dtype, self.schedule.lanes)).emit()


class _DirectTask:
    """Emits the loops of one task: over its chunks, the blocks of its part of the reduction, its strips, and tiles."""

    def __init__(self, schedule: Schedule, epilogue: Epilogue, vectors: VectorBuilder) -> None:
        self._schedule = schedule
        self._epilogue = epilogue
        self._vectors = vectors
        self._code = code = vectors.code
        # The epilogue has one entry in `broadcasts` for each of its operands.
        x, weights, *self._epilogue_operands, y = map(code.buffer, range(3 + len(epilogue.broadcasts)))
        self._buffers = [x, weights, y]
        self._task = delinearize(code.task, schedule.task_grid)
        self._panel = WeightPanel(schedule, vectors, weights)

        part = self._task["part"]
        self._partial_result = vectors.at(y, part * schedule.problem.count(schedule.problem.result_order))
        self._first_block = part * schedule.block_count // schedule.parts
        self._end_block = (part + 1) * schedule.block_count // schedule.parts

    def emit(self) -> None:
        """Emit the loops over the task's chunks and blocks."""
        schedule = self._schedule

        def emit_chunk(chunk: Index) -> None:
            self._code.for_each(self._first_block, self._end_block, functools.partial(self._emit_block, chunk))

        chunks = _piece_range(self._task["chunks"], schedule.chunks_per_task, schedule.chunk_count)
        self._code.for_each(*chunks, emit_chunk)

    def _emit_block(self, chunk: Index, block: Index) -> None:
        """Emit the loops over the task's strips and the chunk's tiles, for one block of the reduction."""
        schedule = self._schedule
        code = self._code
        bounds = self._block_bounds(block)
        # Run-time integers have only `<` and `>`, so these test for the task's first and last block without `==`. The
        # left operand of `or` and `and` is a Python bool. Where it decides, no comparison is emitted.
        has_one_block = schedule.block_count == schedule.parts
        is_first = has_one_block or block < self._first_block + 1
        applies_epilogue = not self._epilogue.is_empty and block > self._end_block - 2
        first_strip, end_strip = _piece_range(self._task["strips"], schedule.strips_per_task, schedule.strip_count)
        first_tile, end_tile = _piece_range(chunk, schedule.tiles_per_chunk, schedule.tile_count)

        def emit_strip(strip: Index) -> None:
            strip_indices = delinearize(strip, schedule.strip_grid)

            def emit_tiles(width: int) -> None:
                weights = self._panel.prepare(bounds, _tile_origin(schedule, strip_indices), width)

                def visit_tile(tile: Index) -> None:
                    # This numbers the tiles in the order of their visits, so that each prefetches its own share.
                    visit = (strip - first_strip) * schedule.tiles_per_chunk + tile - first_tile
                    prefetch_ahead(schedule, self._vectors, self._buffers, chunk, block, visit)
                    origin = _tile_origin(schedule, strip_indices | delinearize(tile, schedule.tile_grid))
                    self._emit_tile(origin, width, bounds, weights, is_first, applies_epilogue)

                code.for_each(first_tile, end_tile, visit_tile)

            # The last strip may be narrower, and then has code of its own.
            widths = schedule.strip_widths
            column_axis = schedule.column_axis
            is_full = len(widths) == 1 or strip_indices[column_axis] < schedule.strip_grid[column_axis] - 1
            code.if_else(is_full, lambda: emit_tiles(widths[0]), lambda: emit_tiles(widths[-1]))

        code.for_each(first_strip, end_strip, emit_strip)

    def _block_bounds(self, block: Index) -> BlockBounds:
        """Return the range of each axis of the reduction that a block covers."""
        shape = self._schedule.block_shape
        sizes = self._schedule.problem.sizes
        starts = {axis: index * shape[axis] for axis, index in delinearize(block, self._schedule.block_grid).items()}
        return {axis: (start, index_min(start + shape[axis], sizes[axis])) for axis, start in starts.items()}

    def _emit_tile(
        self,
        origin: Mapping[str, Index],
        width: int,
        bounds: BlockBounds,
        weights: Value,
        is_first: Condition,
        applies_epilogue: Condition,
    ) -> None:
        """Emit one tile's products over one block, and store them.

        The task's first block overwrites the result, and later ones add to it. The last applies any epilogue.
        """
        tile = DirectTile(self._schedule, self._vectors, self._panel.strides, origin, width)
        tile_epilogue = TileEpilogue(
            self._epilogue, self._schedule, self._vectors, self._epilogue_operands, origin, width
        )
        self._code.when(applies_epilogue, lambda: tile_epilogue.prefetch(tile.rows))
        sums = tile.accumulate(self._buffers[INPUT], weights, bounds)
        store = TileStore(self._schedule, self._vectors, sums, origin, tile.rows, width, is_first)
        self._code.if_else(
            applies_epilogue,
            lambda: store.emit(self._partial_result, tile_epilogue.finish, is_long=tile_epilogue.is_long),
            lambda: store.emit(self._partial_result),
        )


def _piece_range(index: Index, size: int, total: int) -> tuple[Index, Index]:
    """Return the range of piece `index`, if `total` items are split into pieces of `size`. The last may be short."""
    start = index * size
    end = (index + 1) * size
    return start, end if total % size == 0 else index_min(end, total)


def _tile_origin(schedule: Schedule, grid_indices: Mapping[str, Index]) -> dict[str, Index]:
    """Return the result's indices of a tile's first element, from its indices in `strip_grid` and `tile_grid`.

    With an input dilation, only outputs that are a *period* apart use the same taps, so a tile's outputs are that far
    apart. Their index modulo the period is their *phase*, which the grids hold in an extra axis such as `"o0 phase"`.
    With 4 rows along `o0` and a period of 2, `{"o0": 1, "o0 phase": 1}` starts at output 9, and has 9, 11, 13 and 15.
    """
    origin = {axis: index for axis, index in grid_indices.items() if not axis.endswith(" phase")}
    for axis, size in ((schedule.row_axis, schedule.row_count), (schedule.column_axis, schedule.tile_width)):
        if axis in origin:
            is_output_position = axis.startswith("o")
            period = schedule.footprint(axis).period if is_output_position else 1
            origin[axis] = origin[axis] * (size * period) + grid_indices.get(f"{axis} phase", 0)
    return origin
