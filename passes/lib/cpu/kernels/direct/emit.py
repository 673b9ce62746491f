"""The code of a nest's task."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from hlopass.passes.lib.cpu.codegen.code import Code, Index, Values, digits, least
from hlopass.passes.lib.cpu.codegen.reach import flops_of
from hlopass.passes.lib.cpu.codegen.vectors import Vectors
from hlopass.passes.lib.cpu.kernels.direct.epilogue import Epilogue, TileEpilogue
from hlopass.passes.lib.cpu.kernels.direct.panel import Panel
from hlopass.passes.lib.cpu.kernels.direct.prefetch import prefetch
from hlopass.passes.lib.cpu.kernels.direct.schedule import INPUT, KERNEL, RESULT, Schedule
from hlopass.passes.lib.cpu.kernels.direct.store import store_tile
from hlopass.passes.lib.cpu.kernels.direct.tile import Tile
from hlopass.passes.lib.cpu.runtime.description import Kernel


@dataclass(frozen=True)
class DirectConvKernel(Kernel):
    schedule: Schedule
    epilogue: Epilogue = field(default_factory=Epilogue)

    accepts_16_bit = True

    @property
    def elements(self) -> list[int]:
        x, kernel, y = map(self.schedule.problem.count, self.schedule.problem.orders)
        return [x, kernel, *(broadcast.count for broadcast in self.epilogue.broadcasts), y * self.schedule.parts]

    @property
    def flops(self) -> int:
        return flops_of(self.schedule.problem.conv)

    @property
    def tasks(self) -> int:
        return math.prod(self.schedule.task_grid.values())

    def generate(self, code: Code) -> None:
        code.hides_counters = True
        _DirectTask(self.schedule, self.epilogue, Vectors(code, self.dtype, self.schedule.lanes)).emit()


class _DirectTask:
    def __init__(self, nest: Schedule, epilogue: Epilogue, vectors: Vectors) -> None:
        self._nest, self._epilogue, self._vectors, self._code = nest, epilogue, vectors, vectors.code
        x, kernel, *self._others, y = map(self._code.buffer, range(3 + len(epilogue.broadcasts)))
        self._buffers = [x, kernel, y]
        self._place, self._panel = digits(self._code.task, nest.task_grid), Panel(nest, vectors, self._buffers[KERNEL])
        part, blocks = self._place["part"], math.prod(nest.block_grid.values())
        self._y = vectors.at(self._buffers[RESULT], part * nest.problem.count(nest.problem.result_order))
        self._blocks = part * blocks // nest.parts, (part + 1) * blocks // nest.parts

    def emit(self) -> None:
        nest, code = self._nest, self._code
        chunks = _share(self._place["chunks"], nest.chunks_each, nest.chunks)
        code.each(*chunks, lambda chunk: code.each(*self._blocks, lambda block: self._block(chunk, block)))

    def _block(self, chunk: Index, number: Index) -> None:
        nest, code = self._nest, self._code
        starts = {name: index * nest.block[name] for name, index in digits(number, nest.block_grid).items()}
        block = {name: (at, least(at + nest.block[name], nest.problem.sizes[name])) for name, at in starts.items()}
        is_first = math.prod(nest.block_grid.values()) == nest.parts or number < self._blocks[0] + 1
        is_last = not self._epilogue.is_empty and number > self._blocks[1] - 2
        columns = _share(self._place["columns"], nest.columns_each, math.prod(nest.column_grid.values()))
        tiles = _share(chunk, nest.tiles_each, math.prod(nest.tile_grid.values()))

        def column(index: Index) -> None:
            place = digits(index, nest.column_grid)

            def of_width(width: int) -> Values:
                kernel = self._panel.prepare(block, _origin(nest, place), width)

                def tile(tile_number: Index) -> None:
                    visit = (index - columns[0]) * nest.tiles_each + tile_number - tiles[0]
                    prefetch(nest, self._vectors, self._buffers, chunk, number, visit)
                    origin = _origin(nest, place | digits(tile_number, nest.tile_grid))
                    tile = Tile(nest, self._vectors, self._panel.strides, origin, width)
                    tile_epilogue = TileEpilogue(self._epilogue, nest, self._vectors, self._others, origin, width)
                    code.when(is_last, lambda: tile_epilogue.prefetch(tile.rows))
                    sums = tile.sums(self._buffers[INPUT], kernel, block)
                    store = functools.partial(
                        store_tile, nest, self._vectors, sums, self._y, origin, tile.rows, width, is_first
                    )
                    code.branch(
                        is_last, lambda: store(tile_epilogue.finish, tile_epilogue.is_long) or [], lambda: store() or []
                    )

                code.each(*tiles, tile)
                return []

            is_whole = len(nest.widths) == 1 or place[nest.columns] < nest.column_grid[nest.columns] - 1
            code.branch(is_whole, lambda: of_width(nest.widths[0]), lambda: of_width(nest.widths[-1]))

        code.each(*columns, column)


def _share(number: Index, each: int, total: int) -> tuple[Index, Index]:
    return number * each, (number + 1) * each if total % each == 0 else least((number + 1) * each, total)


def _origin(nest: Schedule, indices: Mapping[str, Index]) -> dict[str, Index]:
    """The first element of a tile, from its place in the grids."""
    origin = {name: index for name, index in indices.items() if " " not in name}
    for name, size in ((nest.rows, nest.row_count), (nest.columns, nest.width)):
        if name in origin:
            apart = nest.reach(name).period if name[0] == "o" else 1
            origin[name] = origin[name] * (size * apart) + indices.get(f"{name} phase", 0)
    return origin
