"""The kernel of a wide layer's output, or of its input's gradient. The input has its features innermost."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.cpu.codegen.code import Code, Condition, Index, Int, Value, Values, choose, digits, least
from hlopass.passes.cpu.codegen.expression import evaluate
from hlopass.passes.cpu.codegen.reach import flops_of
from hlopass.passes.cpu.kernels.conv.epilogue import Epilogue, Spread
from hlopass.passes.cpu.kernels.dense.positions import chunk_count, tap_offsets, tiles_of
from hlopass.passes.cpu.kernels.dense.product import ROWS, Blocks, Product
from hlopass.passes.cpu.runtime.description import Kernel


@dataclass(frozen=True)
class DenseLayer(Kernel):
    blocks: Blocks
    examples: int
    """How many the table of positions covers. It serves again for the next so many."""
    is_packed: bool = False
    """Whether the kernel comes as `packed` gives it."""
    epilogue: Epilogue = field(default_factory=Epilogue)

    takes_narrow = True

    @property
    def elements(self) -> list[int]:
        blocks, problem = self.blocks, self.blocks.problem
        x, kernel, y = map(problem.count, problem.orders)
        kernel = kernel // problem.conv.outputs * blocks.all_panels * blocks.width if self.is_packed else kernel
        return [x, kernel, *(spread.count for spread in self.epilogue.spreads), y]

    @property
    def flops(self) -> int:
        return flops_of(self.blocks.problem.conv)

    @property
    def tasks(self) -> int:
        return math.prod(self.task_grid.values())

    @property
    def task_grid(self) -> dict[str, int]:
        conv = self.blocks.problem.conv
        chunks = chunk_count(self.examples * math.prod(window.output for window in conv.windows), self.blocks.tiles)
        return {"examples": conv.batch // self.examples, "chunk": chunks, "group": self.blocks.groups}

    def suits(self, spread: Spread) -> bool:
        """Whether an epilogue's operand has all of a row's features, or one value for them all."""
        features = self.blocks.problem.conv.outputs
        return spread.count == 1 or (spread.count if spread.repeats == 1 else spread.repeats) % features == 0

    def packed(self, kernel: np.ndarray) -> np.ndarray:
        """The panels of a kernel, each with all of its taps and input features."""
        blocks, strides = self.blocks, self.blocks.problem.strides[1]
        rows = np.add.outer(tap_offsets(blocks.problem)[:, 1], np.arange(blocks.problem.conv.inputs) * strides["c"])
        columns = np.add.outer([blocks.column(panel) for panel in range(blocks.all_panels)], np.arange(blocks.width))
        return kernel.ravel()[rows.reshape(-1, 1) + columns[:, None] * strides["f"]]

    def generate(self, code: Code) -> None:
        _Task(self, code).emit()


class _Block(NamedTuple):
    """Of the sum."""

    first_tap: Index
    end_tap: Index
    first_feature: Index
    features: Index


class _Task:
    def __init__(self, kernel: DenseLayer, code: Code) -> None:
        self._kernel, self._code, self._blocks = kernel, code, (blocks := kernel.blocks)
        self._problem, self._inputs = blocks.problem, blocks.problem.conv.inputs
        x, self._weights, *self._others, self._y = map(code.buffer, range(len(kernel.elements)))
        tiles, taps = tiles_of(blocks.problem, kernel.examples, blocks.tiles), tap_offsets(blocks.problem)
        self._rows, self._firsts, self._met, chunks = map(code.table, tiles)
        self._taps, self._bits = code.table(taps), code.table(1 << np.arange(len(taps)))
        self._tap_count, self._heights = len(taps), tiles.heights
        self._fetching = 8 if np.diff(tiles.chunks).min() >= 8 else 4
        self._is_padded = bool((tiles.rows[:, 2] != 2 ** len(taps) - 1).any())

        # A block has some whole taps, or some of one tap's features.
        self._unit = blocks.lanes * blocks.terms_each
        self._cuts = min(ceil_div(self._inputs, blocks.depth), self._inputs // self._unit)
        self._tap_blocks = ceil_div(len(taps), max(1, blocks.depth // self._inputs))
        self._count = self._cuts * self._tap_blocks
        sizes = [self._block(number) for number in range(self._count)]
        self._most_taps = max(block.end_tap - block.first_tap for block in sizes)
        self._longest = max(block.features for block in sizes)
        self._pitch = self._longest // blocks.terms_each * blocks.width

        self._product = Product(code, blocks, self._count > 1)
        self._vectors = vectors = self._product.vectors
        self._panel = code.scratch("float", self._most_taps * self._pitch)
        place = digits(code.task, kernel.task_grid)
        self._x = vectors.at(x, place["examples"] * (kernel.examples * self._problem.strides[0]["n"]))
        self._y_offset = place["examples"] * (kernel.examples * self._problem.strides[2]["n"])
        self._tiles = chunks[place["chunk"]], chunks[place["chunk"] + 1]
        self._panels = blocks.panels_of(place["group"])
        self._is_staged = bool(blocks.narrow) and not (blocks.has_pairs and x.narrow)
        # With a line more, the rows of a tile do not compete for the same sets of a cache.
        self._stage_pitch = self._most_taps * self._longest // blocks.terms_each + 16
        self._stage = code.scratch("float", blocks.tiles * ROWS * self._stage_pitch if self._is_staged else 1)
        self._zeros = code.scratch("float", self._longest + vectors.lanes)

    def emit(self) -> None:
        code, vectors = self._code, self._vectors
        if self._is_padded:
            code.each(
                0, self._longest, lambda at: vectors.store(vectors.zero, vectors.at(self._zeros, at)), vectors.lanes
            )

        def of_block(number: Index) -> None:
            block = self._block(number)
            if self._is_staged:
                code.each(*(self._firsts[tile] for tile in self._tiles), functools.partial(self._stage_row, block))
            code.each(*self._panels, functools.partial(self._of_panel, number, block))

        code.each(0, self._count, of_block)

    def _block(self, number: Index) -> _Block:
        taps, cut = digits(number, {"taps": self._tap_blocks, "cut": self._cuts}).values()
        first_tap, end_tap = ((taps + edge) * self._tap_count // self._tap_blocks for edge in (0, 1))
        first, end = ((cut + edge) * (self._inputs // self._unit) // self._cuts * self._unit for edge in (0, 1))
        return _Block(first_tap, end_tap, first, choose(cut < self._cuts - 1, end, self._inputs) - first)

    def _of_panel(self, number: Index, block: _Block, panel: Index) -> None:
        code, first_panel = self._code, self._panels[0]
        if not self._kernel.is_packed:
            self._each_tap(block, lambda tap: self._pack(block, tap, panel))
        coming = self._after(code.hidden(number), code.hidden(panel))
        is_first, is_last = self._count == 1 or number < 1, self._count == 1 or number > self._count - 2

        def of_tile(tile: Index) -> None:
            first, end = self._firsts[tile], self._firsts[tile + 1]
            slot, column = self._product.slot(panel - first_panel, tile - self._tiles[0]), self._blocks.column(panel)
            code.when(is_last, lambda: code.each(first, end, lambda row: self._prefetch_result(row, column)))

            def of_height(height: int) -> Values:
                rows = [least(first + row, end - 1) for row in range(height)]
                self._product.keep(self._sums(block, panel, tile, rows, coming), slot, is_first)
                return []

            is_low: Condition = len(self._heights) > 1 and end - first < ROWS
            code.branch(is_low, lambda: of_height(self._heights[0]), lambda: of_height(self._heights[-1]))
            code.when(is_last, lambda: code.each(first, end, lambda row: self._store(slot, row - first, row, column)))

        code.each(*self._tiles, of_tile)

    def _after(self, number: Int, panel: Int) -> tuple[_Block, Index]:
        """The next block and panel. After a task's last come the first of the next task."""
        (first, end), code = self._panels, self._code
        after = choose(panel + 1 < end, number, number + 1)
        is_over = after > self._count - 1
        coming = choose(number < after, choose(is_over, code.hidden(end), first), panel + 1)
        return self._block(choose(is_over, 0, after)), coming % self._blocks.all_panels

    def _sums(
        self, block: _Block, panel: Index, tile: Index, rows: list[Index], coming: tuple[_Block, Index]
    ) -> Values:
        code, vectors, blocks = self._code, self._vectors, self._blocks

        def of_tap(tap: Index, sums: Values) -> Values:
            def multiply() -> Values:
                starts = [
                    self._staged(block, row, tap) if self._is_staged else self._input(block, row, tap) for row in rows
                ]
                starts = [start._replace(narrow="") for start in starts]
                if self._is_padded:
                    meets = [self._meets(self._rows[3 * row + 2], tap) for row in rows]
                    starts = [vectors.select(*pair, self._zeros) for pair in zip(meets, starts, strict=True)]
                right = self._source(block, tap, panel) if self._kernel.is_packed else self._packed(block, tap)
                unroll = math.gcd(self._inputs // blocks.terms_each, 4)
                fetch = self._fetcher(*coming, tap - block.first_tap, tile - self._tiles[0])
                return self._product.multiply(
                    starts, 1, right, block.features // blocks.terms_each, unroll, sums, fetch
                )

            return code.branch(self._meets(self._met[tile], tap), multiply, lambda: sums)

        zeros = [vectors.zero] * (len(rows) * blocks.vectors)
        return of_tap(block.first_tap, zeros) if self._most_taps == 1 else code.loop(*block[:2], of_tap, zeros)

    def _meets(self, taps: Index, tap: Index) -> Condition:
        return not self._is_padded or self._bits[tap] & taps > 0

    def _each_tap(self, block: _Block, body: Callable[[Index], object]) -> None:
        body(block.first_tap) if self._most_taps == 1 else self._code.each(block.first_tap, block.end_tap, body)

    def _input(self, block: _Block, row: Index, tap: Index) -> Value:
        return self._vectors.at(self._x, self._rows[3 * row] + self._taps[2 * tap] + block.first_feature)

    def _staged(self, block: _Block, row: Index, tap: Index) -> Value:
        offset = (tap - block.first_tap) * (self._longest // self._blocks.terms_each)
        return self._vectors.at(self._stage, (row - self._firsts[self._tiles[0]]) * self._stage_pitch + offset)

    def _stage_row(self, block: _Block, row: Index) -> None:
        """Widens a row's inputs, or rounds them, once for all panels."""
        vectors = self._vectors

        def copy(tap: Index) -> None:
            source, target = self._input(block, row, tap), self._staged(block, row, tap)

            def piece(at: Index) -> None:
                vectors.store(
                    self._along_features(vectors.at(source, at)), vectors.at(target, at // self._blocks.terms_each)
                )

            self._product.each_vector(block.features, self._unit, piece)

        self._each_tap(block, lambda tap: self._code.when(self._meets(self._rows[3 * row + 2], tap), lambda: copy(tap)))

    def _along_features(self, start: Value) -> Value:
        """The terms that lie side by side from `start` on, as many as a vector holds."""
        vectors, lanes = self._vectors, self._vectors.lanes
        if not self._blocks.has_pairs:
            return self._product.word([vectors.load(start)])
        if start.narrow:
            return vectors.load(start._replace(narrow=""))
        halves = [vectors.load(vectors.at(start, offset)) for offset in (0, lanes)]
        return self._product.word([vectors.shuffle(halves, range(first, 2 * lanes, 2)) for first in (0, 1)])

    def _source(self, block: _Block, tap: Index, panel: Index) -> Value:
        blocks, strides = self._blocks, self._problem.strides[1]
        if self._kernel.is_packed:
            offset = ((panel * self._tap_count + tap) * self._inputs + block.first_feature) * blocks.width
        else:
            offset = self._taps[2 * tap + 1] + block.first_feature * strides["c"] + blocks.column(panel) * strides["f"]
        return self._vectors.at(self._weights, offset)

    def _packed(self, block: _Block, tap: Index) -> Value:
        return self._vectors.at(self._panel, (tap - block.first_tap) * self._pitch)

    def _pack(self, block: _Block, tap: Index, panel: Index) -> None:
        blocks, vectors, strides = self._blocks, self._vectors, self._problem.strides[1]
        source, target = self._source(block, tap, panel), self._packed(block, tap)

        def row(index: Index) -> None:
            starts = [vectors.at(source, (index + term) * strides["c"]) for term in range(blocks.terms_each)]
            start = vectors.at(target, index * (blocks.width // blocks.terms_each))
            for column in range(0, blocks.width, vectors.lanes):
                terms = [vectors.load(vectors.at(term, column)) for term in starts]
                vectors.store(self._product.word(terms), vectors.at(start, column))

        def square(column: Index, first: Index) -> None:
            start = vectors.at(source, column * strides["f"] + first)
            rows = [self._along_features(vectors.at(start, lane * strides["f"])) for lane in range(vectors.lanes)]
            corner = vectors.at(target, first // blocks.terms_each * blocks.width + column)
            for lane, vector in enumerate(vectors.transpose(rows)):
                vectors.store(vector, vectors.at(corner, lane * blocks.width))

        def squares(column: Index) -> None:
            self._product.each_vector(block.features, self._unit, functools.partial(square, column))

        if strides["f"] == 1:
            self._code.each(0, block.features, row, blocks.terms_each)
        else:
            self._code.each(0, blocks.width, squares, vectors.lanes)

    def _fetcher(self, block: _Block, panel: Index, tap: Index, tile: Index) -> Callable[[Index], None]:
        """The first tiles each ask for a share of the next panel's source, a little in every trip of their loop."""
        vectors, strides, width = self._vectors, self._problem.strides[1], self._blocks.width
        source = self._source(block, least(block.first_tap + tap, block.end_tap - 1), panel)
        first = least(tile, self._fetching - 1) * (block.features // self._blocks.terms_each)

        def fetch(index: Index) -> None:
            row = (first + index) // (self._fetching // self._blocks.terms_each)
            if self._kernel.is_packed or strides["f"] == 1:
                offset = row * (width if self._kernel.is_packed else strides["c"])
            else:
                offset = row % width * (strides["f"] - 1) + row  # `width` terms of one column.
            vectors.prefetch(vectors.at(source, offset), width)

        return fetch

    def _operands(self, row: Index, column: Index) -> tuple[Value, Values]:
        """Where a row's result starts, and each operand of the epilogue."""
        start, vectors = self._rows[3 * row + 1] + self._y_offset, self._vectors
        features, whole = self._problem.conv.outputs, self._kernel.elements[-1]

        def offset(spread: Spread) -> Index:
            if spread.repeats > 1 or spread.count == 1:
                return start // spread.repeats % spread.count
            return column + (
                0 if spread.count == features else start if spread.count == whole else start % spread.count
            )

        pairs = zip(self._others, self._kernel.epilogue.spreads, strict=True)
        return vectors.at(self._y, start + column), [vectors.at(other, offset(spread)) for other, spread in pairs]

    def _prefetch_result(self, row: Index, column: Index) -> None:
        y, others = self._operands(row, column)
        pairs = zip(others, self._kernel.epilogue.spreads, strict=True)
        for pointer in (y, *(other for other, spread in pairs if spread.count == self._kernel.elements[-1])):
            self._vectors.prefetch(pointer, self._blocks.width)

    def _store(self, slot: Value, place: Index, row: Index, column: Index) -> None:
        (y, others), epilogue, vectors = self._operands(row, column), self._kernel.epilogue, self._product.rows

        @functools.cache
        def leaf(number: int) -> Value:
            if not number:
                return self._product.sums_of(slot, place)
            spread = epilogue.spreads[number - 1]
            return (vectors.load if spread.repeats == 1 < spread.count else vectors.broadcast)(others[number - 1])

        vectors.store(evaluate(vectors, epilogue.program or ["0"], leaf), y)
