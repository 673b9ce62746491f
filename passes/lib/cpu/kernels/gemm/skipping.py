"""A multiply-add loop that skips the zeros in a tile's input, such as a ReLU leaves. Both GEMM kernels can use it.

Each row gets a 64-bit mask of the terms in the block at which its input is not zero. A tile then runs in one of two
ways. If it has few non-zeros, it goes row by row: each row visits only its own set bits, across a panel of 8 vectors.
Otherwise it runs the usual microkernel, on 2 vectors of the panel at a time. Both ways add the same non-zero terms in
the same order, so a row's sums do not depend on what the other rows hold.

The *terms* are what the product sums over, and a *block* is a run of them. A *tile* is `TILE_ROWS` rows of the input, a
*chunk* is the tiles of one task, and a *panel* is the weights of a few vectors of columns. A *slot* is where a tile's
sums wait on the stack between blocks. The package's docstring and `microkernel.py` have the rest.
"""

from __future__ import annotations

from typing import NamedTuple

from hlopass.passes.lib.cpu.codegen.code import (
    CodeBuilder,
    Condition,
    Index,
    IntArray,
    RuntimeInt,
    Value,
    Values,
    index_select,
)
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels.gemm.microkernel import TILE_ROWS, GemmBlocking, Microkernel

# A block has at most one term for each bit of a mask.
SKIPPING_DEPTH = 64
# The loops over terms take this many in each trip, so a block must have a multiple of it.
TERM_UNROLL = 4
# The width of a panel in vectors. A single row then has enough accumulators to keep two multiply-add units busy.
SKIPPING_VECTORS = 8
# A tile skips if at most this many of every 16 terms are non-zero. At that share both ways took as long, on a Zen 3.
_MAX_NONZEROS_IN_16 = 11
# The width, in vectors, of a tile that does not skip.
_USUAL_VECTORS = 2
# The masks that are reserved for each tile: `TILE_ROWS`, rounded up so that one vector store can write them all.
_MASKS_PER_TILE = 8


class SparseTile(NamedTuple):
    """The inputs of one tile for one block, on the stack."""

    index_in_chunk: Index
    height: Index
    """How many rows exist."""
    start: Value
    """A pointer to the first term of the first row."""
    terms: Index
    """How many terms each row has."""


class ZeroSkipper:
    """Emits the code that finds the non-zeros of a task's tiles, and multiplies those tiles by panels.

    In a tile's memory, rows are `row_stride` apart and terms `term_stride`. One of the two must be 1.
    """

    def __init__(
        self, code: CodeBuilder, microkernel: Microkernel, blocking: GemmBlocking, *, row_stride: int, term_stride: int
    ) -> None:
        self._code = code
        self._microkernel = microkernel
        self._vectors = microkernel.vectors
        self._panel_width = blocking.panel_width
        self._row_stride = row_stride
        self._term_stride = term_stride
        self._masks = IntArray(code, code.alloca("i64", code.parameter(blocking.tiles_per_chunk * _MASKS_PER_TILE)))
        self._nonzero_counts = IntArray(code, code.alloca("i64", code.parameter(blocking.tiles_per_chunk)))

    def find_nonzeros(self, tile: SparseTile) -> None:
        """Record the mask of each row, and the tile's count of non-zeros. One call serves all panels of a block.

        This reads `SKIPPING_DEPTH` terms of each row, and ignores those past `tile.terms`.
        """
        code = self._code
        first_mask = tile.index_in_chunk * _MASKS_PER_TILE
        # The lowest `tile.terms` bits are valid. No terms is a special case, as LLVM does not define a shift by 64.
        has_terms = tile.terms > 0
        valid_bits = index_select(has_terms, code.emit_int(f"lshr i64 -1, {SKIPPING_DEPTH - tile.terms}"), 0)
        rows_are_adjacent = self._row_stride == 1
        if rows_are_adjacent:
            code.emit_void(f"store {self._masks_of_all_rows(tile.start)}, {self._masks.at(first_mask)}, align 8")
        self._nonzero_counts[tile.index_in_chunk] = 0

        def record_row(row: Index) -> None:
            mask = self._masks[first_mask + row] if rows_are_adjacent else self._mask_of_row(self._row_start(tile, row))
            self._masks[first_mask + row] = mask & valid_bits
            self._nonzero_counts[tile.index_in_chunk] += self._masks[first_mask + row].bit_count()

        code.for_each(0, tile.height, record_row)

    def threshold(self, panel: Value, terms: Index) -> Index:
        """Return the count of non-zeros below which a tile skips, for a panel of `terms` rows.

        It is 0 if the panel holds a NaN or an infinity. Zero times either is NaN, so then no term may be skipped.
        """
        code = self._code
        rows = self._microkernel.row_vectors

        def add_row_times_zero(term: Index, sums: Values) -> Values:
            return [rows.multiply_add(rows.load(rows.at(panel, term * self._panel_width)), rows.zero, sums[0])]

        (zeros_or_nans,) = code.loop(0, terms, add_row_times_zero, [rows.zero])
        # "Unordered" is true only for a NaN.
        is_nan = code.emit("i1", f"fcmp uno {rows.sum_lanes(zeros_or_nans)}, 0.0")
        max_nonzeros = terms * (TILE_ROWS * _MAX_NONZEROS_IN_16) // 16
        return index_select(is_nan, 0, max_nonzeros + 1)

    def multiply(self, tile: SparseTile, panel: Value, threshold: Index, slot: Value, is_first: Condition) -> None:
        """Add the product of a tile and a panel to `slot`, or overwrite that if this `is_first` of the blocks."""
        code = self._code
        vectors = self._vectors
        microkernel = self._microkernel

        def skipping_row(row: Index) -> None:
            sums = self._multiply_nonzeros(tile, row, panel)
            microkernel.add_to_slot(sums, rows=1, slot=vectors.at(slot, row * self._panel_width), is_first=is_first)

        def usual_columns(column: Index) -> None:
            rows = [self._row_start(tile, row) for row in range(TILE_ROWS)]
            zeros = [vectors.zero] * (TILE_ROWS * _USUAL_VECTORS)
            weights = vectors.at(panel, column)
            sums = microkernel.multiply(rows, self._term_stride, weights, tile.terms, TERM_UNROLL, zeros)
            microkernel.add_to_slot(sums, TILE_ROWS, vectors.at(slot, column), is_first)

        # Exactly one of the two loops has any trips. `opaque` hides their bounds from LLVM, which then compiles faster.
        skips = self._nonzero_counts[tile.index_in_chunk] < threshold
        code.for_each(0, index_select(skips, code.opaque(tile.height), 0), skipping_row)
        usual_width = index_select(skips, 0, code.opaque(self._panel_width))
        code.for_each(0, usual_width, usual_columns, _USUAL_VECTORS * vectors.lanes)

    def _row_start(self, tile: SparseTile, row: Index) -> Value:
        """Return a pointer to the first term of one of a tile's rows."""
        return self._vectors.at(tile.start, row * self._row_stride)

    def _multiply_nonzeros(self, tile: SparseTile, row: Index, panel: Value) -> Values:
        """Emit the loop over one row's non-zero terms, and return its sums across the whole panel."""
        code = self._code
        vectors = self._vectors
        row_start = self._row_start(tile, row)

        def add_term(term: Index, sums: Values) -> Values:
            factor = vectors.broadcast(vectors.at(row_start, term * self._term_stride))
            # Force the address into one register, because some CPUs split an instruction whose address uses two.
            weights = code.emit("ptr", f'call ptr asm "", "=r,0"({vectors.at(panel, term * self._panel_width)})')
            return [
                vectors.multiply_add(factor, vectors.load(vectors.at(weights, column * vectors.lanes)), total)
                for column, total in enumerate(sums)
            ]

        mask = self._masks[tile.index_in_chunk * _MASKS_PER_TILE + row]
        return code.loop_over_set_bits(mask, add_term, [vectors.zero] * SKIPPING_VECTORS)

    def _mask_of_row(self, row_start: Value) -> RuntimeInt:
        """Return the mask of a row whose terms are contiguous, by one comparison of all of them."""
        terms = VectorBuilder(self._code, "f32", SKIPPING_DEPTH)
        return self._code.emit_int(f"bitcast {terms.compare('une', terms.load(row_start), terms.zero)} to i64")

    def _masks_of_all_rows(self, start: Value) -> Value:
        """Return the masks of a tile whose rows are adjacent in memory, as one vector to store.

        Each load then has one term of every row. Its comparison is shifted into 32-bit lanes, from the last term down.
        One vector collects the low halves of the masks, and another the high halves.
        """
        code = self._code
        rows = VectorBuilder(code, "f32", _MASKS_PER_TILE)
        half = SKIPPING_DEPTH // 2

        def shift_in(bits: Value, term: Index) -> Value:
            is_nonzero = rows.compare("une", rows.load(rows.at(start, term * self._term_stride)), rows.zero)
            shifted = rows.apply("add", bits, bits)  # Doubling shifts left by one bit.
            # A true comparison extends to -1, so subtracting it sets the lowest bit.
            return rows.apply("sub", shifted, code.emit(bits.type, f"sext {is_nonzero} to {bits.type}"))

        def trip(done: Index, halves: Values) -> Values:
            low, high = halves
            for unrolled in range(TERM_UNROLL):
                term = half - 1 - unrolled - done
                low = shift_in(low, term)
                high = shift_in(high, term + half)
            return [low, high]

        low, high = code.loop(0, half, trip, [rows.int_constant(0)] * 2, TERM_UNROLL)
        # Interleave the halves, so that each pair of lanes is one little-endian 64-bit mask.
        masks_type = f"<{2 * _MASKS_PER_TILE} x i32>"
        picks = ", ".join(f"i32 {row}, i32 {row + _MASKS_PER_TILE}" for row in range(_MASKS_PER_TILE))
        return code.emit(masks_type, f"shufflevector {low}, {high}, {masks_type} <{picks}>")
