"""A tile that skips the zeros of its input, such as a ReLU leaves.

Each row has a bit for each term of a block. If few of a tile's bits are set, each row adds up only its own terms,
across a panel of 8 vectors. Otherwise the tile runs as usual, on two vectors at a time. Both ways add the same terms
in the same order, so a row's sums do not depend on the other rows.
"""

from __future__ import annotations

from typing import NamedTuple

from hlopass.passes.lib.cpu.codegen.code import Code, Condition, Index, Int, Integers, Value, Values, choose
from hlopass.passes.lib.cpu.codegen.vectors import Vectors
from hlopass.passes.lib.cpu.kernels.gemm.product import ROWS, GemmBlocking, TileEmitter

# A block has at most so many terms, and a multiple of `UNROLL`.
TERMS, UNROLL = 64, 4
# A row's sums: enough to keep two multiply-add units busy.
VECTORS = 8
# Of 16 terms. With so many that are not zero, both ways took as long on a Zen 3.
_MOST_NONZEROS = 11
_ACROSS, _BITS_EACH = 2, 8


class SparseTile(NamedTuple):
    dtype: Index
    """From the task's first."""
    height: Index
    start: Value
    """Of its first row's terms."""
    terms: Index


class Skipper:
    """The rows of a tile lie `row_step` apart, and their terms `term_step`."""

    def __init__(self, code: Code, product: TileEmitter, blocks: GemmBlocking, row_step: int, term_step: int) -> None:
        self._code, self._product, self._vectors, self._width = code, product, product.vectors, blocks.width
        self._row_step, self._term_step = row_step, term_step
        self._bits = Integers(code, code.scratch("i64", code.parameter(blocks.tiles * _BITS_EACH)))
        self._counts = Integers(code, code.scratch("i64", code.parameter(blocks.tiles)))

    def mark(self, tile: SparseTile) -> None:
        """Once for all panels. It reads `TERMS` terms of each row, and ignores those that the tile lacks."""
        code, first = self._code, tile.dtype * _BITS_EACH
        present = choose(tile.terms > 0, code.integer(f"lshr i64 -1, {TERMS - tile.terms}"), 0)
        if self._row_step == 1:
            code.do(f"store {self._bits_of_rows(tile.start)}, {self._bits.at(first)}, align 8")
        self._counts[tile.dtype] = 0

        def mark_row(row: Index) -> None:
            bits = self._bits[first + row] if self._row_step == 1 else self._bits_of_row(self._row(tile, row))
            self._bits[first + row] = bits & present
            self._counts[tile.dtype] += self._bits[first + row].bit_count()

        code.each(0, tile.height, mark_row)

    def limit(self, panel: Value, terms: Index) -> Index:
        """A tile with fewer bits skips. None does if the panel has a NaN or an infinity: times zero, that is NaN."""
        code, rows = self._code, self._product.rows

        def add(term: Index, sums: Values) -> Values:
            return [rows.multiply_add(rows.load(rows.at(panel, term * self._width)), rows.zero, *sums)]

        total = rows.total(*code.loop(0, terms, add, [rows.zero]))
        return choose(code.emit("i1", f"fcmp uno {total}, 0.0"), 0, terms * (ROWS * _MOST_NONZEROS) // 16 + 1)

    def multiply(self, tile: SparseTile, panel: Value, limit: Index, slot: Value, is_first: Condition) -> None:
        """Adds the block's products to the sums in `slot`."""
        code, vectors, product = self._code, self._vectors, self._product

        def of_row(row: Index) -> None:
            product.keep(self._row_sums(tile, row, panel), 1, vectors.at(slot, row * self._width), is_first)

        def of_columns(first: Index) -> None:
            rows, zeros = [self._row(tile, row) for row in range(ROWS)], [vectors.zero] * (ROWS * _ACROSS)
            sums = product.multiply(rows, self._term_step, vectors.at(panel, first), tile.terms, UNROLL, zeros)
            product.keep(sums, ROWS, vectors.at(slot, first), is_first)

        skips = self._counts[tile.dtype] < limit
        code.each(0, choose(skips, code.hidden(tile.height), 0), of_row)
        code.each(0, choose(skips, 0, code.hidden(self._width)), of_columns, _ACROSS * vectors.lanes)

    def _row(self, tile: SparseTile, row: Index) -> Value:
        return self._vectors.at(tile.start, row * self._row_step)

    def _row_sums(self, tile: SparseTile, row: Index, panel: Value) -> Values:
        code, vectors, start = self._code, self._vectors, self._row(tile, row)

        def add(term: Index, sums: Values) -> Values:
            factor = vectors.broadcast(vectors.at(start, term * self._term_step))
            # In one register, as some CPUs split an instruction whose address has two.
            first = code.emit("ptr", f'call ptr asm "", "=r,0"({vectors.at(panel, term * self._width)})')
            weights = (vectors.load(vectors.at(first, at)) for at in range(0, self._width, vectors.lanes))
            return [vectors.multiply_add(factor, *pair) for pair in zip(weights, sums, strict=True)]

        return code.each_bit(self._bits[tile.dtype * _BITS_EACH + row], add, [vectors.zero] * VECTORS)

    def _bits_of_row(self, start: Value) -> Int:
        terms = Vectors(self._code, "f32", TERMS)
        return self._code.integer(f"bitcast {terms.compare('une', terms.load(start), terms.zero)} to i64")

    def _bits_of_rows(self, start: Value) -> Value:
        """A vector has a term of each row. Each lane gathers 32 bits, from the highest down."""
        code, rows, half = self._code, Vectors(self._code, "f32", _BITS_EACH), TERMS // 2

        def shifted_in(bits: Value, term: Index) -> Value:
            is_set = rows.compare("une", rows.load(rows.at(start, term * self._term_step)), rows.zero)
            return rows.apply(
                "sub", rows.apply("add", bits, bits), code.emit(bits.type, f"sext {is_set} to {bits.type}")
            )

        def trip(done: Index, halves: Values) -> Values:
            for term in (half - 1 - more - done for more in range(UNROLL)):
                halves = [shifted_in(bits, term + first) for bits, first in zip(halves, (0, half), strict=True)]
            return halves

        halves = code.loop(0, half, trip, [rows.integers(0)] * 2, UNROLL)
        kind, picks = f"<{2 * _BITS_EACH} x i32>", (row + at for row in range(_BITS_EACH) for at in (0, _BITS_EACH))
        return code.emit(kind, f"shufflevector {halves[0]}, {halves[1]}, {kind} <i32 {', i32 '.join(map(str, picks))}>")
