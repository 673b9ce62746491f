"""Pack a layer's weights into panels, from the layout in which they come, and prefetch those that are packed next.

A *panel* is the weights of a few vectors of output features, its *columns*, for one *block* of the terms
(`reduction.py`). It has a row of `panel_width` words for each word of terms, tap after tap. A *word* is 32 bits: one
term, or a pair of bfloat16 terms. Four layouts are read in place, which differ in their innermost axes:

    output features          HWIO                           rows are copied
    input features           HWIO in an input gradient      squares are transposed
    input features, taps     OIHW                           likewise, and their rows are sorted by tap
    output features, taps    OIHW in an input gradient      likewise, for one input feature at a time
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Condition, Index, Value, index_ceil_div, index_min
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels.gemm.microkernel import WORDS_PER_CACHE_LINE, GemmBlocking, Microkernel
from hlopass.passes.lib.cpu.kernels.gemm.positions import TAP_WEIGHTS, tap_offsets
from hlopass.passes.lib.cpu.kernels.gemm.reduction import ReductionBlock, ReductionSplit, axis_outside_taps

# Smaller weights stay in the L2 cache from one task to the next, so they are not prefetched.
_MIN_PREFETCHED_WEIGHTS = 1 << 15
# Rows that are a power of two apart share few sets of the L2 cache, so many are evicted between `prefetcher` and their
# packing. They are prefetched once more, this many rows ahead.
_ROWS_AHEAD = 8
# Weights with their taps innermost are transposed in squares of at most this many lanes, which 9 taps fill.
_MAX_TAP_LANES = 8
# Weights that were packed while compiling are prefetched in runs of this many rows of a panel.
_PACKED_RUN_ROWS = 8


class PanelRange(NamedTuple):
    """Some adjacent panels of one block."""

    block: ReductionBlock
    first: Index
    end: Index


class WeightPacker:
    """Emits the code that brings a task's weights into `panels` panels on the stack.

    With `is_packed`, the weights arrive as panels already, and are read where they are.
    """

    def __init__(
        self, code: CodeBuilder, blocking: GemmBlocking, microkernel: Microkernel, panels: int, *, is_packed: bool
    ) -> None:
        self._code = code
        self._blocking = blocking
        self._microkernel = microkernel
        self._vectors = microkernel.vectors
        self._is_packed = is_packed
        self._weights = code.buffer(1)
        problem = blocking.problem
        _, strides, _ = problem.strides
        stored_taps = tap_offsets(problem)[:, TAP_WEIGHTS]
        self._tap_count = len(stored_taps)
        self._taps = code.parameter(len(stored_taps))
        self._tap_offsets = code.table(stored_taps)
        self._feature_stride = code.parameter(strides["c"])
        self._column_stride = code.parameter(strides["f"])
        self._is_transposed = strides["f"] > 1
        self._axis_outside_taps = axis_outside_taps(problem)
        self._prefetches = code.parameter(problem.count(problem.kernel_order) >= _MIN_PREFETCHED_WEIGHTS)

        words_per_tap, words_per_block = ReductionSplit.largest_block(blocking)
        width = blocking.panel_width
        if is_packed:
            # Packed weights have the shape (panels, taps, input features, panel_width).
            self.tap_pitch = code.parameter(problem.conv.inputs * width)
            """The distance between the weights of two taps in a panel."""
            self.panel_pitch = code.parameter(len(stored_taps) * problem.conv.inputs * width)
            """The distance between two panels."""
            return
        # With one cache line more, the panels do not compete for the same sets of the cache while they are written.
        panel_pitch = words_per_block * width + WORDS_PER_CACHE_LINE
        self.tap_pitch = code.parameter(words_per_tap * width)
        self.panel_pitch = code.parameter(panel_pitch)
        self._panels = code.alloca("float", code.parameter(panels * panel_pitch))
        if self._axis_outside_taps:
            # This is the place in a panel of each element of a run of (input features, stored taps).
            places = np.add.outer(np.arange(words_per_tap), np.argsort(stored_taps) * words_per_tap)
            self._places = code.table(places * width)

    def pack(self, panels: PanelRange, is_needed: Callable[[Index], Condition]) -> Value:
        """Pack some panels, and return a pointer to the first. A tap for which `is_needed` is false may be left out."""
        code = self._code
        block = panels.block
        if self._is_packed:
            return self._packed_start(block, panels.first)
        if self._axis_outside_taps:
            self._for_each_panel(panels, functools.partial(self._sort_by_tap, block))
            return self._panels

        def pack_tap(tap: Index) -> None:
            source = self._source(block, self._tap_offsets[tap])
            target = self._vectors.at(self._panels, (tap - block.first_tap) * self.tap_pitch)
            (self._transpose_squares if self._is_transposed else self._copy_rows)(panels, source, target)

        code.for_each(block.first_tap, block.end_tap, lambda tap: code.when(is_needed(tap), lambda: pack_tap(tap)))
        return self._panels

    def prefetcher(self, panels: PanelRange, visits: Index) -> Callable[[Index], None]:
        """Return the function that prefetches share `visit` of `visits` of some panels' weights.

        The weights are taken as a grid of contiguous runs, of which each visit takes a few whole ones.
        """
        code = self._code
        vectors = self._vectors
        block = panels.block
        width = self._blocking.panel_width
        taps = block.end_tap - block.first_tap
        columns = (panels.end - panels.first) * width
        corner = self._source(block, self._microkernel.first_column(panels.first) * self._column_stride)
        layers: Index = 1 if self._axis_outside_taps else taps
        run_taps: Index = self._taps if self._axis_outside_taps else 1
        if self._is_packed:
            layers = panels.end - panels.first
            runs = index_ceil_div(taps * block.feature_count, _PACKED_RUN_ROWS)
            length: Index = _PACKED_RUN_ROWS * width
            pitch = length
        elif self._is_transposed and self._axis_outside_taps != "f":
            runs = columns
            length = block.feature_count * run_taps
            pitch = self._column_stride
        else:
            runs = block.feature_count
            length = columns * run_taps
            pitch = self._feature_stride

        def layer_start(layer: Index) -> Value:
            if self._is_packed:
                return self._packed_start(block, panels.first + layer)
            return corner if self._axis_outside_taps else vectors.at(corner, self._tap_offsets[block.first_tap + layer])

        def prefetch_run(run: Index) -> None:
            layer = run // runs
            vectors.prefetch(vectors.at(layer_start(layer), (run - layer * runs) * pitch), length)

        total = layers * runs * self._prefetches
        share = index_ceil_div(total, visits)
        return lambda visit: code.for_each(visit * share, index_min((visit + 1) * share, total), prefetch_run)

    def _source(self, block: ReductionBlock, offset: Index) -> Value:
        """Return the pointer that is `offset` after the weights of the block's first feature."""
        return self._vectors.at(self._weights, block.first_feature * self._feature_stride + offset)

    def _packed_start(self, block: ReductionBlock, panel: Index) -> Value:
        """Return where a block starts in one panel of weights that were packed while compiling."""
        offset = block.first_tap * self.tap_pitch + block.first_feature * self._blocking.panel_width
        return self._vectors.at(self._weights, panel * self.panel_pitch + offset)

    def _for_each_panel(self, panels: PanelRange, body: Callable[[Index, Index], None]) -> None:
        """Emit `body` for each panel, with its first column and its offset from the first panel."""
        first_column = self._microkernel.first_column
        self._code.for_each(
            panels.first, panels.end, lambda panel: body(first_column(panel), (panel - panels.first) * self.panel_pitch)
        )

    def _copy_rows(self, panels: PanelRange, source: Value, target: Value) -> None:
        """Pack one tap of weights that have the output features innermost. They are read in the order of memory."""
        vectors = self._vectors
        width = self._blocking.panel_width
        terms_per_word = self._blocking.terms_per_word

        def copy_row(feature: Index) -> None:
            sources = [vectors.at(source, (feature + term) * self._feature_stride) for term in range(terms_per_word)]
            target_row = vectors.at(target, feature * (width // terms_per_word))
            later_row = vectors.at(sources[0], _ROWS_AHEAD * self._feature_stride)

            def copy_piece(first_column: Index, panel_offset: Index) -> None:
                vectors.prefetch(vectors.at(later_row, first_column), width)
                for column in range(0, width, vectors.lanes):
                    terms = [vectors.load(vectors.at(vectors.at(row, first_column), column)) for row in sources]
                    place = vectors.at(vectors.at(target_row, panel_offset), column)
                    vectors.store(self._microkernel.pack_words(terms), place)

            self._for_each_panel(panels, copy_piece)

        self._code.for_each(0, panels.block.feature_count, copy_row, terms_per_word)

    def _transpose_squares(self, panels: PanelRange, source: Value, target: Value) -> None:
        """Pack one tap of weights that have the input features innermost."""
        vectors = self._vectors
        width = self._blocking.panel_width
        pitch = self._column_stride

        def transpose_panel(first_column: Index, panel_offset: Index) -> None:
            def transpose_square(column: Index, feature: Index) -> None:
                corner = vectors.at(source, (first_column + column) * pitch + feature)
                square = [self._microkernel.load_words(vectors.at(corner, row * pitch)) for row in range(vectors.lanes)]
                word = feature // self._blocking.terms_per_word
                target_corner = vectors.at(target, panel_offset + word * width + column)
                for row, vector in enumerate(vectors.transpose(square)):
                    vectors.store(vector, vectors.at(target_corner, row * width))

            def transpose_columns(column: Index) -> None:
                body = functools.partial(transpose_square, column)
                self._microkernel.for_each_feature_vector(panels.block.feature_count, body)

            self._code.for_each(0, width, transpose_columns, vectors.lanes)

        self._for_each_panel(panels, transpose_panel)

    def _sort_by_tap(self, block: ReductionBlock, first_column: Index, panel_offset: Index) -> None:
        """Pack one panel of weights that have the taps innermost. The block has all the taps.

        Each column has a contiguous *run*: all of the block's weights, or the taps of one input feature.
        """
        code = self._code
        width = self._blocking.panel_width
        vectors = VectorBuilder(code, "f32", min(self._vectors.lanes, _MAX_TAP_LANES))
        has_one_run = self._axis_outside_taps == "c"
        length = block.feature_count * self._taps if has_one_run else self._taps
        # A run that is shorter than a vector needs a mask. In any other, the last square overlaps the one before.
        count = vectors.lanes if has_one_run else min(vectors.lanes, self._tap_count)

        def transpose_run(feature: Index, column: Index) -> None:
            source = self._source(block, feature * self._feature_stride + (first_column + column) * self._column_stride)
            target = vectors.at(self._panels, panel_offset + feature * width + column)

            def transpose_square(start: Index) -> None:
                start = index_min(start, length - count)
                rows = (vectors.at(source, start + lane * self._column_stride) for lane in range(vectors.lanes))
                square = [vectors.load(row, vectors.mask(0, count)) for row in rows]
                for index, vector in enumerate(vectors.transpose(square)[:count]):
                    vectors.store(vector, vectors.at(target, self._places[start + index]))

            code.for_each(0, length, transpose_square, count)

        def transpose_feature(feature: Index) -> None:
            code.for_each(0, width, functools.partial(transpose_run, feature), vectors.lanes)

        code.for_each(0, 1 if has_one_run else block.feature_count, transpose_feature)
