"""The kernel of a wide layer's kernel gradient: a sum over positions, whose two operands are both packed.

As a convolution, its batch is the layer's input features, which lie innermost, and its output positions are the taps.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.cpu.codegen.code import Code, Index, Integers, Value, Values, ceiling, digits, least, most
from hlopass.passes.cpu.codegen.reach import Reach, flops_of
from hlopass.passes.cpu.codegen.vectors import Vectors
from hlopass.passes.cpu.kernels.dense.product import ROWS, Blocks, Product
from hlopass.passes.cpu.runtime.description import Kernel

# A tile's rows are packed as one vector of this many.
PACKED_ROWS = 8
_UNROLL = 4
# So many terms ahead, a row of the input is asked for.
_AHEAD = 8


@dataclass(frozen=True)
class DenseGradient(Kernel):
    blocks: Blocks
    parts: int = 1
    """How many partial results there are, one after the other."""
    rounding: str = ""
    """The narrow type, if any, to which a result in float32 is rounded."""

    takes_narrow = True

    @property
    def elements(self) -> list[int]:
        x, kernel, y = map(self.blocks.problem.count, self.blocks.problem.orders)
        return [x, kernel, y * self.parts]

    @property
    def flops(self) -> int:
        return flops_of(self.blocks.problem.conv)

    @property
    def tasks(self) -> int:
        return math.prod(self.task_grid.values())

    @property
    def task_grid(self) -> dict[str, int]:
        blocks, conv = self.blocks, self.blocks.problem.conv
        taps = {f"o{d}": window.output for d, window in enumerate(conv.windows)}
        return {"part": self.parts, "chunk": ceil_div(conv.batch, blocks.tiles * ROWS), "group": blocks.groups, **taps}

    def generate(self, code: Code) -> None:
        _Task(self, code).emit()


class _Task:
    def __init__(self, kernel: DenseGradient, code: Code) -> None:
        self._kernel, self._code, self._blocks = kernel, code, (blocks := kernel.blocks)
        self._problem, conv = blocks.problem, blocks.problem.conv
        self._product = Product(code, blocks, True)
        self._vectors, self._eights = self._product.vectors, Vectors(code, "f32", PACKED_ROWS)
        self._place = place = digits(code.task, kernel.task_grid)
        *self._operands, y = map(code.buffer, range(3))
        taps = sum(place[f"o{d}"] * self._problem.strides[2][f"o{d}"] for d in range(conv.rank))
        self._y = self._vectors.at(y, place["part"] * self._problem.count(self._problem.result_order) + taps)
        tiles, chunks = ceil_div(conv.batch, ROWS), kernel.task_grid["chunk"]
        self._tiles = place["chunk"] * tiles // chunks, (place["chunk"] + 1) * tiles // chunks
        self._panels = blocks.panels_of(place["group"])

        self._taps = [Reach(w).taps(place[f"o{d}"], 1, 0, w.taps) for d, w in enumerate(conv.windows)]
        self._counts = [most(taps.stop - taps.start, 0) for taps in self._taps]
        # Where each term of a block lies in the two operands.
        self._offsets = [Integers(code, code.scratch("i64", blocks.depth + _AHEAD)) for _ in self._operands]
        words = ceil_div(blocks.depth, blocks.terms_each) + _UNROLL
        # An odd number of lines, so that the tiles do not compete for the same sets of a cache.
        self._pitch = (ceil_div(words * ROWS + PACKED_ROWS, 16) | 1) * 16
        self._left = code.scratch("float", blocks.tiles * self._pitch)
        self._right = code.scratch("float", words * blocks.width)

    def emit(self) -> None:
        code, blocks = self._code, self._blocks
        terms = code.hidden(math.prod(self._counts, start=self._problem.conv.inputs))  # type: ignore[type-var]
        first, end = ((self._place["part"] + edge) * terms // self._kernel.parts for edge in (0, 1))
        # With no term at all, an empty block stores the zeros.
        count = most(ceiling(end - first, blocks.depth), 1)
        depth = code.integer(f"udiv i64 {end - first + count - 1}, {count}")

        def of_block(number: Index) -> None:
            start = first + number * depth
            length = most(least(depth, end - start), 0)
            code.each(0, least(length + _AHEAD, end - start), lambda index: self._locate(index, start + index))
            words = ceiling(length, blocks.terms_each * _UNROLL) * _UNROLL
            self._pack_left(length, words)

            def of_panel(panel: Index) -> None:
                self._pack_right(length, words, panel)
                code.each(*self._tiles, lambda tile: self._of_tile(panel, tile, length, words, number, count))

            code.each(*self._panels, of_panel)

        code.each(0, count, of_block)

    def _locate(self, index: Index, term: Index) -> None:
        code, (x, kernel, _), offsets = self._code, self._problem.strides, list[Index]((0, 0))
        for d, window in reversed(list(enumerate(self._problem.conv.windows))):
            taps, reach, rest = self._taps[d], Reach(window), code.integer(f"udiv i64 {term}, {self._counts[d]}")
            step, term = term - rest * self._counts[d] + taps.start, rest
            tap = taps.tap + step * reach.tap_step
            offsets[0] += (taps.input + step * reach.input_step) * x[f"i{d}"]
            offsets[1] += (window.taps - 1 - tap if window.reversed else tap) * kernel[f"w{d}"]
        for table, offset, strides in zip(self._offsets, offsets, (x, kernel), strict=True):
            table[index] = offset + term * strides["c"]

    def _each_word(self, role: int, length: Index, words: Index, body: Callable[[Index, Values], None]) -> None:
        """`body` gets the starts of the terms that share a lane. Past the block's end there are fewer, or none."""
        code, each = self._code, self._blocks.terms_each

        def word(index: Index, terms: int) -> None:
            offsets = (self._offsets[role][index * each + term] for term in range(terms))
            body(index, [self._vectors.at(self._operands[role], offset) for offset in offsets])

        code.each(0, length // each, lambda index: word(index, each))
        if each > 1:
            code.when(length % each > 0, lambda: word(length // each, 1))
        code.each(ceiling(length, each), words, lambda index: word(index, 0))

    def _word(self, vectors: Vectors, starts: Values, offset: Index) -> Value:
        return self._product.word([vectors.load(vectors.at(start, offset)) for start in starts], vectors)

    def _pack_left(self, length: Index, words: Index) -> None:
        """Each store writes past a tile's rows, and the next term's store writes over that."""
        code, eights, batch = self._code, self._eights, self._problem.conv.batch
        (first, end), inside = self._tiles, (batch - PACKED_ROWS) // ROWS + 1

        def word(index: Index, starts: Values) -> None:
            for term in range(len(starts)):
                ahead = self._offsets[0][index * self._blocks.terms_each + term + _AHEAD] + first * ROWS
                eights.prefetch(eights.at(self._operands[0], ahead), self._blocks.tiles * ROWS)
            target = eights.at(self._left, index * ROWS - first * self._pitch)

            def put(tile: Index, vector: Value) -> None:
                eights.store(vector, eights.at(target, tile * self._pitch))

            code.each(first, least(end, inside), lambda tile: put(tile, self._word(eights, starts, tile * ROWS)))
            # The last tiles read the row's last vector, and shift it.
            for tile in range(inside, ceil_div(batch, ROWS)):
                shift = self._first_row(tile) - (batch - PACKED_ROWS)

                def last(tile: int = tile, shift: Index = shift) -> None:
                    picks = [lane for lane in range(PACKED_ROWS) if not lane < shift]
                    put(tile, eights.shuffle([self._word(eights, starts, batch - PACKED_ROWS)], picks))

                code.when(least(end - 1 - tile, tile - first) > -1, last)

        self._each_word(0, length, words, word)

    def _pack_right(self, length: Index, words: Index, panel: Index) -> None:
        vectors, width, column = self._vectors, self._blocks.width, self._blocks.column(panel)

        def word(index: Index, starts: Values) -> None:
            for at in range(0, width, vectors.lanes):
                vectors.store(self._word(vectors, starts, column + at), vectors.at(self._right, index * width + at))

        self._each_word(1, length, words, word)

    def _first_row(self, tile: Index) -> Index:
        return least(tile * ROWS, self._problem.conv.batch - ROWS)

    def _of_tile(self, panel: Index, tile: Index, length: Index, words: Index, number: Index, count: Index) -> None:
        code, vectors, blocks, place = self._code, self._vectors, self._blocks, tile - self._tiles[0]
        share, coming = ceil_div(blocks.depth, max(blocks.tiles - 1, 1)), blocks.column(panel + 1)

        def fetch(term: Index) -> None:
            vectors.prefetch(vectors.at(self._operands[1], self._offsets[1][term] + coming), blocks.width)

        code.each(place * share, least((place + 1) * share, length), fetch)
        step = self._problem.strides[2]["n"]
        y, is_last = vectors.at(self._y, self._first_row(tile) * step + blocks.column(panel)), number > count - 2
        code.when(is_last, lambda: [vectors.prefetch(vectors.at(y, row * step), blocks.width) for row in range(ROWS)])
        rows = [vectors.at(self._left, place * self._pitch + row) for row in range(ROWS)]
        sums = self._product.multiply(rows, ROWS, self._right, words, _UNROLL, [vectors.zero] * (ROWS * blocks.vectors))
        self._product.keep(sums, slot := self._product.slot(panel - self._panels[0], place), number < 1)

        def store(row: Index) -> None:
            rows = self._product.rows
            rows.store(rows.rounded(self._product.sums_of(slot, row), self._kernel.rounding), rows.at(y, row * step))

        code.when(is_last, functools.partial(code.each, 0, ROWS, store))
