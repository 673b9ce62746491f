"""The code of one task of a `GemmConvKernel`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import Code, Condition, Index, Value, Values, choose, digits, least
from hlopass.passes.lib.cpu.codegen.expression import evaluate
from hlopass.passes.lib.cpu.kernels.direct.epilogue import OperandBroadcast
from hlopass.passes.lib.cpu.kernels.gemm.positions import tap_offsets, tiles_of
from hlopass.passes.lib.cpu.kernels.gemm.product import ROWS, GemmBlocking, TileEmitter
from hlopass.passes.lib.cpu.kernels.gemm.skipping import TERMS, Skipper, SparseTile

if TYPE_CHECKING:
    from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel


class _ReductionBlock(NamedTuple):
    """Of the sum."""

    first_tap: Index
    end_tap: Index
    first_feature: Index
    features: Index


class Sum(NamedTuple):
    """Its blocks each have some whole taps, or one of the `cuts` of one tap's features."""

    taps: Index
    tap_blocks: Index
    features: Index
    cuts: Index

    @staticmethod
    def of(blocks: GemmBlocking) -> Sum:
        inputs, taps = blocks.problem.conv.inputs, math.prod(window.taps for window in blocks.problem.conv.windows)
        cuts = min(ceil_div(inputs, blocks.depth), inputs // (blocks.lanes * blocks.terms_each))
        return Sum(taps, ceil_div(taps, max(1, blocks.depth // inputs)), inputs, cuts)

    def blocks_with(self, taps: int) -> list[int]:
        """The numbers of those that have any tap of these bits. With none, a block still has to store the zeros."""
        blocks = (self.block(number, 1) for number in range(cast(int, self.tap_blocks * self.cuts)))
        spans = (range(cast(int, block.first_tap), cast(int, block.end_tap)) for block in blocks)
        return [number for number, span in enumerate(spans) if any(taps >> tap & 1 for tap in span)] or [0]

    def block(self, number: Index, unit: int) -> _ReductionBlock:
        """All but a tap's last have a multiple of `unit` features."""
        taps, cut = digits(number, {"taps": self.tap_blocks, "cut": self.cuts}).values()
        first_tap, end_tap = ((taps + edge) * self.taps // self.tap_blocks for edge in (0, 1))
        first, end = ((cut + edge) * (self.features // unit) // self.cuts * unit for edge in (0, 1))
        return _ReductionBlock(first_tap, end_tap, first, choose(cut < self.cuts - 1, end, self.features) - first)


class LayerTask:
    def __init__(self, kernel: GemmConvKernel, code: Code) -> None:
        self._kernel, self._code, self._blocks = kernel, code, (blocks := kernel.blocks)
        problem, inputs, given = blocks.problem, blocks.problem.conv.inputs, code.parameter
        x, self._weights, *self._others, self._y = map(code.buffer, range(len(kernel.elements)))
        tiles, taps = tiles_of(problem, kernel.examples, blocks.tiles), tap_offsets(problem)
        self._rows, self._firsts, self._met, chunks = map(code.table, tiles)
        self._taps, self._bits = code.table(taps), code.table(1 << np.arange(len(taps)))
        self._heights, self._is_padded = tiles.heights, bool((tiles.rows[:, 2] != 2 ** len(taps) - 1).any())
        self._fetching = 8 if np.diff(tiles.chunks).min() >= 8 else 4
        self._is_transposed = not kernel.is_packed and problem.strides[1]["f"] > 1
        self._apart = (
            blocks.width if kernel.is_packed else given(problem.strides[1]["f" if self._is_transposed else "c"])
        )
        """Of the rows of a panel's source."""

        self._unit, self._unroll = blocks.lanes * blocks.terms_each, math.gcd(inputs // blocks.terms_each, 4)
        whole = Sum.of(blocks)
        cuts, tap_blocks = cast(int, whole.cuts), cast(int, whole.tap_blocks)
        self._sum = Sum(*(given(cast(int, size)) for size in whole))
        longest = max(cast(int, whole.block(cut, self._unit).features) for cut in range(cuts)) // blocks.terms_each
        self._longest, words = given(longest), ceil_div(len(taps), tap_blocks) * longest

        self._product = TileEmitter(code, blocks, cuts * tap_blocks > 1)
        self._vectors = self._product.vectors
        self._panel = code.scratch("float", given(words * blocks.width))
        place = digits(code.task, {name: given(size) for name, size in kernel.task_grid.items()})
        self._x = self._vectors.at(x, place["examples"] * given(kernel.examples * problem.strides[0]["n"]))
        self._y_offset = place["examples"] * given(kernel.examples * problem.strides[2]["n"])
        self._tiles = chunks[place["chunk"]], chunks[place["chunk"] + 1]
        of_chunks = np.bitwise_or.reduceat(tiles.taps, tiles.chunks[:-1])
        kinds, kind_of = np.unique(of_chunks, return_inverse=True)
        needed, kind = [whole.blocks_with(int(taps)) for taps in kinds], code.table(kind_of)[place["chunk"]]
        self._chunk_taps, self._count = code.table(kinds)[kind], code.table(np.array(list(map(len, needed))))[kind]
        self._needed = code.table(np.concatenate(needed)), code.table(np.cumsum([0, *map(len, needed)]))[kind]
        self._panels = self._product.panels_of(place["group"])
        self._is_staged = blocks.skips_zeros or (bool(blocks.narrow) and not (blocks.has_pairs and x.narrow))
        # With a line more, the rows of a tile do not compete for the same sets of a cache.
        pitch = TERMS if blocks.skips_zeros else words + 16
        self._stage_pitch = given(pitch)
        self._stage = code.scratch("float", given(blocks.tiles * ROWS * pitch * self._is_staged))
        self._zeros = code.scratch("float", given(longest + blocks.lanes))

    def emit(self) -> None:
        code, vectors = self._code, self._vectors
        if self._is_padded:
            code.each(
                0, self._longest, lambda at: vectors.store(vectors.zero, vectors.at(self._zeros, at)), vectors.lanes
            )

        def of_block(number: Index) -> None:
            block = self._block(number)
            if self._is_staged:
                self._stage_block(block)
            code.each(*self._panels, functools.partial(self._of_panel, number, block))

        code.each(0, self._count, of_block)

    def _block(self, number: Index) -> _ReductionBlock:
        """Of those that the chunk needs."""
        numbers, first = self._needed
        return self._sum.block(numbers[first + number], self._unit)

    def _of_panel(self, number: Index, block: _ReductionBlock, panel: Index) -> None:
        code, column = self._code, self._product.column(panel)

        def pack(tap: Index) -> None:
            # A tile that skips zeros may multiply by all taps.
            code.when(
                self._blocks.skips_zeros or self._meets(self._chunk_taps, tap), lambda: self._pack(block, tap, panel)
            )

        if not self._kernel.is_packed:
            code.each(block.first_tap, block.end_tap, pack)
        multiply, is_last = self._multiplier(number, block, panel), number > self._count - 2

        def of_tile(tile: Index) -> None:
            first, end = self._firsts[tile], self._firsts[tile + 1]
            slot, stored = (
                self._product.slot(panel - self._panels[0], tile - self._tiles[0]),
                choose(is_last, end, first),
            )
            code.each(first, stored, lambda row: self._prefetch_result(row, column))
            multiply(tile, slot)
            code.each(first, stored, lambda row: self._store(slot, row - first, row, column))

        code.each(*self._tiles, of_tile)

    def _multiplier(self, number: Index, block: _ReductionBlock, panel: Index) -> Callable[[Index, Value], None]:
        """It adds a tile's products to the sums in a slot."""
        coming = self._after(number, panel)

        def multiply(tile: Index, slot: Value) -> None:
            first, end = self._firsts[tile], self._firsts[tile + 1]

            def of_height(height: int) -> Values:
                rows = [least(first + row, end - 1) for row in range(height)]
                self._product.keep(self._sums(block, panel, tile, rows, coming), height, slot, number < 1)
                return []

            is_low: Condition = len(self._heights) > 1 and end - first < ROWS
            self._code.branch(is_low, lambda: of_height(self._heights[0]), lambda: of_height(self._heights[-1]))

        return multiply

    def _after(self, number: Index, panel: Index) -> tuple[_ReductionBlock, Index]:
        """The next block and panel. After a task's last come the first of the next task."""
        first, end = self._panels
        after = choose(panel + 1 < end, number, number + 1)
        is_over = after > self._count - 1
        coming = choose(number < after, choose(is_over, end, first), panel + 1)
        return self._block(choose(is_over, 0, after)), coming % self._product.all_panels

    def _sums(
        self,
        block: _ReductionBlock,
        panel: Index,
        tile: Index,
        rows: list[Index],
        coming: tuple[_ReductionBlock, Index],
    ) -> Values:
        code, vectors, blocks = self._code, self._vectors, self._blocks

        def of_tap(tap: Index, sums: Values) -> Values:
            def multiply() -> Values:
                start_of = self._staged if self._is_staged else self._input
                starts = [start_of(block, row, tap)._replace(narrow="") for row in rows]
                if self._is_padded:
                    meets = (cast(Value, self._meets(self._rows[3 * row + 2], tap)) for row in rows)
                    starts = [
                        vectors.select(is_met, start, self._zeros) for is_met, start in zip(meets, starts, strict=True)
                    ]
                right = self._source(block, tap, panel) if self._kernel.is_packed else self._packed(block, tap)
                fetch = self._fetcher(*coming, tap - block.first_tap, tile - self._tiles[0])
                return self._product.multiply(
                    starts, 1, right, block.features // blocks.terms_each, self._unroll, sums, fetch
                )

            return code.branch(self._meets(self._met[tile], tap), multiply, lambda: sums)

        return code.loop(block.first_tap, block.end_tap, of_tap, [vectors.zero] * (len(rows) * blocks.vectors))

    def _meets(self, taps: Index, tap: Index) -> Condition:
        return not self._is_padded or self._bits[tap] & taps > 0

    def _input(self, block: _ReductionBlock, row: Index, tap: Index) -> Value:
        return self._vectors.at(self._x, self._rows[3 * row] + self._taps[2 * tap] + block.first_feature)

    def _staged(self, block: _ReductionBlock, row: Index, tap: Index) -> Value:
        offset = (row - self._firsts[self._tiles[0]]) * self._stage_pitch + (tap - block.first_tap) * self._longest
        return self._vectors.at(self._stage, offset)

    def _stage_block(self, block: _ReductionBlock) -> None:
        first, end = (self._firsts[tile] for tile in self._tiles)
        self._code.each(first, end, functools.partial(self._stage_row, block))

    def _stage_row(self, block: _ReductionBlock, row: Index) -> None:
        """Widens a row's inputs, or rounds them, once for all panels."""
        code, vectors, each = self._code, self._vectors, self._blocks.terms_each

        def copy(tap: Index) -> None:
            source, target = self._input(block, row, tap), self._staged(block, row, tap)

            def piece(at: Index) -> None:
                vectors.store(self._along_features(vectors.at(source, at)), vectors.at(target, at // each))

            self._each_unit(block, piece)

        taps = self._rows[3 * row + 2]
        code.each(block.first_tap, block.end_tap, lambda tap: code.when(self._meets(taps, tap), lambda: copy(tap)))

    def _each_unit(self, block: _ReductionBlock, body: Callable[[Index], object]) -> None:
        """For each vector of a block's features. The last may overlap the one before."""
        self._code.each(0, block.features, lambda first: body(least(first, block.features - self._unit)), self._unit)

    def _along_features(self, start: Value) -> Value:
        """The terms that lie side by side from `start` on, as many as a vector holds."""
        vectors, lanes = self._vectors, self._vectors.lanes
        if not self._blocks.has_pairs:
            return self._product.word([vectors.load(start)])
        if start.narrow:
            return vectors.load(start._replace(narrow=""))
        halves = [vectors.load(vectors.at(start, offset)) for offset in (0, lanes)]
        return self._product.word([vectors.shuffle(halves, range(first, 2 * lanes, 2)) for first in (0, 1)])

    def _source(self, block: _ReductionBlock, tap: Index, panel: Index) -> Value:
        first, column = block.first_feature, self._product.column(panel)
        if self._kernel.is_packed:
            return self._vectors.at(
                self._weights, ((panel * self._sum.taps + tap) * self._sum.features + first) * self._apart
            )
        offset = first + column * self._apart if self._is_transposed else first * self._apart + column
        return self._vectors.at(self._weights, self._taps[2 * tap + 1] + offset)

    def _packed(self, block: _ReductionBlock, tap: Index) -> Value:
        return self._vectors.at(self._panel, (tap - block.first_tap) * self._longest * self._blocks.width)

    def _pack(self, block: _ReductionBlock, tap: Index, panel: Index) -> None:
        blocks, vectors = self._blocks, self._vectors
        source, target = self._source(block, tap, panel), self._packed(block, tap)

        def row(index: Index) -> None:
            starts = [vectors.at(source, (index + term) * self._apart) for term in range(blocks.terms_each)]
            start = vectors.at(target, index * (blocks.width // blocks.terms_each))
            for column in range(0, blocks.width, vectors.lanes):
                terms = [vectors.load(vectors.at(term, column)) for term in starts]
                vectors.store(self._product.word(terms), vectors.at(start, column))

        def square(column: Index, first: Index) -> None:
            start = vectors.at(source, column * self._apart + first)
            rows = [self._along_features(vectors.at(start, lane * self._apart)) for lane in range(vectors.lanes)]
            corner = vectors.at(target, first // blocks.terms_each * blocks.width + column)
            for lane, vector in enumerate(vectors.transpose(rows)):
                vectors.store(vector, vectors.at(corner, lane * blocks.width))

        if self._is_transposed:
            self._code.each(
                0, blocks.width, lambda at: self._each_unit(block, functools.partial(square, at)), vectors.lanes
            )
        else:
            self._code.each(0, block.features, row, blocks.terms_each)

    def _fetcher(self, block: _ReductionBlock, panel: Index, tap: Index, tile: Index) -> Callable[[Index], None]:
        """The first tiles each ask for a share of the next panel's source, a little in every trip of their loop."""
        vectors, width, each = self._vectors, self._blocks.width, self._blocks.terms_each
        source = self._source(block, least(block.first_tap + tap, block.end_tap - 1), panel)
        first = least(tile, self._fetching - 1) * (block.features // each)

        def fetch(index: Index) -> None:
            # As many elements as one row of the panel has.
            row = (first + index) // (self._fetching // each)
            offset = row % width * (self._apart - 1) + row if self._is_transposed else row * self._apart
            vectors.prefetch(vectors.at(source, offset), width)

        return fetch

    def _operands(self, row: Index, column: Index) -> tuple[Value, Values]:
        """Where a row's result starts, and each operand of the epilogue."""
        start, vectors = self._rows[3 * row + 1] + self._y_offset, self._vectors
        features, whole = self._blocks.problem.conv.outputs, self._kernel.elements[-1]

        def offset(broadcast: OperandBroadcast) -> Index:
            if broadcast.repeats > 1 or broadcast.count == 1:
                return start // broadcast.repeats % broadcast.count
            return column + (
                0 if broadcast.count == features else start if broadcast.count == whole else start % broadcast.count
            )

        pairs = zip(self._others, self._kernel.epilogue.broadcasts, strict=True)
        return vectors.at(self._y, start + column), [vectors.at(other, offset(broadcast)) for other, broadcast in pairs]

    def _prefetch_result(self, row: Index, column: Index) -> None:
        y, others = self._operands(row, column)
        pairs = zip(others, self._kernel.epilogue.broadcasts, strict=True)
        for pointer in (y, *(other for other, broadcast in pairs if broadcast.count == self._kernel.elements[-1])):
            self._vectors.prefetch(pointer, self._blocks.width)

    def _store(self, slot: Value, place: Index, row: Index, column: Index) -> None:
        (y, others), epilogue, vectors = self._operands(row, column), self._kernel.epilogue, self._product.rows

        @functools.cache
        def leaf(number: int) -> Value:
            if not number:
                return self._product.sums_of(slot, place)
            broadcast = epilogue.broadcasts[number - 1]
            return (vectors.load if broadcast.repeats == 1 < broadcast.count else vectors.broadcast)(others[number - 1])

        vectors.store(evaluate(vectors, epilogue.graph_or_identity, leaf), y)


class SkippingTask(LayerTask):
    """Its input's features are whole vectors."""

    def __init__(self, kernel: GemmConvKernel, code: Code) -> None:
        super().__init__(kernel, code)
        self._skipper = Skipper(code, self._product, kernel.blocks, TERMS, 1)
        # Most layers then share one code.
        self._is_padded, self._share = True, code.parameter(TERMS // self._fetching)

    def _tile(self, block: _ReductionBlock, tile: Index) -> SparseTile:
        first, terms = self._firsts[tile], (block.end_tap - block.first_tap) * block.features
        return SparseTile(
            tile - self._tiles[0], self._firsts[tile + 1] - first, self._staged(block, first, block.first_tap), terms
        )

    def _stage_block(self, block: _ReductionBlock) -> None:
        super()._stage_block(block)
        self._code.each(*self._tiles, lambda tile: self._skipper.mark(self._tile(block, tile)))

    def _stage_row(self, block: _ReductionBlock, row: Index) -> None:
        """A tap that it does not meet has zeros."""
        code, vectors = self._code, self._vectors

        def copy(tap: Index) -> None:
            source, target = self._input(block, row, tap), self._staged(block, row, tap)
            vectors.prefetch(vectors.at(source, TERMS), TERMS)
            is_met = cast(Value, self._meets(self._rows[3 * row + 2], tap))
            source = source._replace(name=vectors.select(is_met, source, self._zeros).name)

            def piece(at: Index) -> None:
                vectors.store(self._along_features(vectors.at(source, at)), vectors.at(target, at))

            code.each(0, block.features, piece, vectors.lanes)

        code.each(block.first_tap, block.end_tap, copy)

    def _multiplier(self, number: Index, block: _ReductionBlock, panel: Index) -> Callable[[Index, Value], None]:
        right = self._source(block, block.first_tap, panel) if self._kernel.is_packed else self._panel
        limit, (coming, its_panel) = (
            self._skipper.limit(right, self._tile(block, self._tiles[0]).terms),
            self._after(number, panel),
        )
        source, width = self._source(coming, coming.first_tap, its_panel), self._blocks.width

        def fetch(row: Index) -> None:
            self._vectors.prefetch(self._vectors.at(source, row * self._apart), width)

        def multiply(tile: Index, slot: Value) -> None:
            # The first tiles each ask for a share of the next panel's source.
            first = (tile - self._tiles[0]) * self._share
            self._code.each(first, least(first + self._share, TERMS), fetch)
            self._skipper.multiply(self._tile(block, tile), right, limit, slot, number < 1)

        return multiply
