"""Emit one task of the implicit GEMM for a layer's output, or for its input's gradient.

`layer.py` has the kernel that calls this, and the package's docstring draws the loops. The rows come from the tables of
`positions.py`, and the blocks from `reduction.py`. Sizes are read from parameters and tables wherever possible, so that
layers of different sizes get the same text, and are compiled once.

The product has a *row* for each output position, a *column* for each output feature, and sums over *terms*, which are
the taps times the input features. A *tile* is a few rows whose sums are held in registers, and a *panel* is the weights
of a few vectors of columns. A task takes one *chunk* of tiles and one *group* of panels, one *block* of terms at a
time. Between blocks, a tile's sums wait in a *slot* on the stack. A *word* is 32 bits of an operand: one term, or a
*pair* of bfloat16 terms. A row *misses* a tap that falls on padding or a hole, and its *tap mask* has the others' bits.

A tile normally broadcasts its inputs straight from the input buffer. If they must first be converted, or scanned for
zeros, they are *staged*: copied to the stack once for each block, where all of the task's panels then read them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.cpu.codegen.code import (
    CodeBuilder,
    Condition,
    Index,
    Value,
    Values,
    delinearize,
    index_min,
    index_select,
)
from hlopass.passes.lib.cpu.codegen.expression import evaluate
from hlopass.passes.lib.cpu.kernels.direct.epilogue import Epilogue, OperandBroadcast
from hlopass.passes.lib.cpu.kernels.gemm.microkernel import TILE_ROWS, GemmBlocking, Microkernel
from hlopass.passes.lib.cpu.kernels.gemm.positions import (
    ROW_INPUT,
    ROW_RESULT,
    ROW_TAP_MASK,
    TAP_INPUT,
    TAP_WEIGHTS,
    PositionTables,
    layer_task_grid,
    position_tables,
    tap_offsets,
)
from hlopass.passes.lib.cpu.kernels.gemm.reduction import ReductionBlock, ReductionSplit
from hlopass.passes.lib.cpu.kernels.gemm.skipping import SKIPPING_DEPTH, SparseTile, ZeroSkipper

_WORDS_PER_CACHE_LINE = 16
# The microkernel takes up to this many words in each trip.
_MAX_UNROLL = 4

# Emits the products of one tile over the current block and panel, and adds them to a slot. It takes the tile and slot.
_MultiplyTile = Callable[[Index, Value], None]


class _NextPanel(NamedTuple):
    """The block and the panel that are multiplied after the current ones, and whose weights are worth prefetching."""

    block: ReductionBlock
    panel: Index


class LayerTask:
    """Emits the code of one task. The arguments after `code` are the fields of the `GemmConvKernel`.

    The tables of rows cover `examples` examples, and serve each such part of the batch. With `is_packed`, the weights
    arrive as panels already. Otherwise the task *packs* each panel, by copying its weights to the stack.

    The constructor emits the set-up, and `emit` the loops. Rows and tiles are counted from the start of the tables, and
    panels from the layer's first. A `block_trip` counts only the blocks that the task's chunk needs.
    """

    def __init__(
        self, code: CodeBuilder, blocking: GemmBlocking, examples: int, epilogue: Epilogue, *, is_packed: bool
    ) -> None:
        self._code = code
        self._blocking = blocking
        self._epilogue = epilogue
        self._is_packed = is_packed
        problem = blocking.problem
        input_strides, weight_strides, result_strides = problem.strides
        self._result_size = problem.count(problem.result_order)
        # The buffers are the input, the weights, the epilogue's operands and the result.
        x, self._weights, *self._epilogue_operands, self._y = map(code.buffer, range(3 + len(epilogue.broadcasts)))

        # The tables of rows and taps.
        tables = position_tables(problem, examples, blocking.tiles_per_chunk)
        taps = tap_offsets(problem)
        self._rows, self._tile_starts, self._tile_masks, chunk_starts = map(code.table, tables)
        self._tap_offsets = code.table(taps)
        self._tap_bits = code.table(1 << np.arange(len(taps)))
        self._tile_heights = tables.heights
        # Unless some row misses some tap, the code never tests a mask.
        self._tests_masks = bool((tables.rows[:, ROW_TAP_MASK] != 2 ** len(taps) - 1).any())
        # The first so many tiles of a chunk share the prefetching of the next panel.
        self._prefetching_tiles = 8 if np.diff(tables.chunk_starts).min() >= 8 else 4

        # The weights of one tap are a matrix of input by output features, or its transpose. This is its row stride.
        self._is_transposed = not is_packed and weight_strides["f"] > 1
        self._weight_pitch: Index = blocking.panel_width
        if not is_packed:
            self._weight_pitch = code.parameter(weight_strides["f" if self._is_transposed else "c"])

        # The blocks, and a panel that has room for the largest.
        self._features_per_vector = blocking.lanes * blocking.terms_per_word
        self._unroll = math.gcd(problem.conv.inputs // blocking.terms_per_word, _MAX_UNROLL)
        split = ReductionSplit.plan(blocking)
        _, tap_blocks, _, feature_blocks = cast(tuple[int, ...], split)
        self._split = ReductionSplit(*(code.parameter(cast(int, size)) for size in split))
        blocks_of_one_tap = (split.block(index, self._features_per_vector) for index in range(feature_blocks))
        words_per_tap = max(cast(int, block.feature_count) for block in blocks_of_one_tap) // blocking.terms_per_word
        words_per_block = ceil_div(len(taps), tap_blocks) * words_per_tap
        self._words_per_tap = code.parameter(words_per_tap)
        self._microkernel = Microkernel(code, blocking, has_several_blocks=feature_blocks * tap_blocks > 1)
        self._vectors = self._microkernel.vectors
        self._panel = code.alloca("float", code.parameter(words_per_block * blocking.panel_width))

        # This task's examples, tiles, blocks and panels.
        grid = {axis: code.parameter(size) for axis, size in layer_task_grid(blocking, examples).items()}
        task = delinearize(code.task, grid)
        self._x = self._vectors.at(x, task["examples"] * code.parameter(examples * input_strides["n"]))
        self._y_offset = task["examples"] * code.parameter(examples * result_strides["n"])
        self._first_tile = chunk_starts[task["chunk"]]
        self._end_tile = chunk_starts[task["chunk"] + 1]
        self._look_up_needed_blocks(tables, split, task["chunk"])
        self._first_panel, self._end_panel = self._microkernel.panel_range(task["group"])

        # The staged inputs. An input that holds bfloat16 already consists of pairs, so those need no conversion.
        needs_conversion = bool(blocking.operand_dtype) and not (blocking.has_pairs and x.storage_dtype)
        self._is_staged = blocking.skips_zeros or needs_conversion
        # With one cache line more, the rows of a tile do not compete for the same sets of the cache.
        stage_pitch = SKIPPING_DEPTH if blocking.skips_zeros else words_per_block + _WORDS_PER_CACHE_LINE
        stage_size = blocking.tiles_per_chunk * TILE_ROWS * stage_pitch if self._is_staged else 0
        self._stage_pitch = code.parameter(stage_pitch)
        self._stage = code.alloca("float", code.parameter(stage_size))
        # A row reads this at the taps that it misses, but that other rows of its tile use.
        self._zeros = code.alloca("float", code.parameter(words_per_tap + blocking.lanes))

    def _look_up_needed_blocks(self, tables: PositionTables, split: ReductionSplit, chunk: Index) -> None:
        """Emit the look-up of the taps that the chunk's rows use, and of the list of the blocks that contain those."""
        code = self._code
        # Chunks with the same tap mask are of one kind, and share a list.
        chunk_masks = np.bitwise_or.reduceat(tables.tile_masks, tables.chunk_starts[:-1])
        masks, kind_of_chunk = np.unique(chunk_masks, return_inverse=True)
        block_lists = [split.blocks_using(int(mask)) for mask in masks]
        lengths = [len(blocks) for blocks in block_lists]
        kind = code.table(kind_of_chunk)[chunk]
        self._chunk_mask = code.table(masks)[kind]
        self._block_trips = code.table(np.array(lengths))[kind]
        self._block_lists = code.table(np.concatenate(block_lists))
        self._block_list_start = code.table(np.cumsum([0, *lengths]))[kind]

    def emit(self) -> None:
        """Emit the loops over the chunk's blocks and the group's panels."""
        code = self._code
        vectors = self._vectors

        def clear(word: Index) -> None:
            vectors.store(vectors.zero, vectors.at(self._zeros, word))

        def emit_block(block_trip: Index) -> None:
            block = self._block(block_trip)
            if self._is_staged:
                self._stage_block(block)
            code.for_each(self._first_panel, self._end_panel, functools.partial(self._emit_panel, block_trip, block))

        if self._tests_masks:
            code.for_each(0, self._words_per_tap, clear, vectors.lanes)
        code.for_each(0, self._block_trips, emit_block)

    def _block(self, block_trip: Index) -> ReductionBlock:
        """Return one of the blocks that the chunk needs."""
        return self._split.block(self._block_lists[self._block_list_start + block_trip], self._features_per_vector)

    def _emit_panel(self, block_trip: Index, block: ReductionBlock, panel: Index) -> None:
        """Pack one panel of a block, and multiply every tile by it. After the last block, also store the result."""
        code = self._code
        column = self._microkernel.first_column(panel)

        def pack_if_needed(tap: Index) -> None:
            # A tile that skips zeros may multiply by all of a block's taps.
            is_needed = self._blocking.skips_zeros or self._has_tap(self._chunk_mask, tap)
            code.when(is_needed, lambda: self._pack_tap(block, tap, panel))

        if not self._is_packed:
            code.for_each(block.first_tap, block.end_tap, pack_if_needed)
        multiply_tile = self._tile_multiplier(block_trip, block, panel)
        # Run-time integers compare only by `<` and `>`. This is `block_trip >= self._block_trips - 1`.
        is_last_block = block_trip > self._block_trips - 2

        def emit_tile(tile: Index) -> None:
            first_row = self._tile_starts[tile]
            end_row = self._tile_starts[tile + 1]
            slot = self._microkernel.slot(panel - self._first_panel, tile - self._first_tile)
            # Before the last block, the loops over the rows to store are empty.
            end_stored = index_select(is_last_block, end_row, first_row)
            code.for_each(first_row, end_stored, lambda row: self._prefetch_result(row, column))
            multiply_tile(tile, slot)
            code.for_each(first_row, end_stored, lambda row: self._store_row(slot, row - first_row, row, column))

        code.for_each(self._first_tile, self._end_tile, emit_tile)

    def _tile_multiplier(self, block_trip: Index, block: ReductionBlock, panel: Index) -> _MultiplyTile:
        """Emit what all tiles of a panel share, and return the function that emits one tile's products."""
        upcoming = self._next_panel(block_trip, panel)

        def multiply_tile(tile: Index, slot: Value) -> None:
            first_row = self._tile_starts[tile]
            end_row = self._tile_starts[tile + 1]

            def with_height(height: int) -> None:
                # A tile with fewer rows than `height` repeats its last. The extra sums never reach the result.
                rows = [index_min(first_row + row, end_row - 1) for row in range(height)]
                sums = self._multiply_taps(block, panel, tile, rows, upcoming)
                self._microkernel.add_to_slot(sums, height, slot, is_first=block_trip < 1)

            # Code is needed for one height or for two, `TILE_ROWS - 1` and `TILE_ROWS`, in that order.
            heights = self._tile_heights
            is_short: Condition = len(heights) > 1 and end_row - first_row < TILE_ROWS
            self._code.if_else(is_short, lambda: with_height(heights[0]), lambda: with_height(heights[-1]))

        return multiply_tile

    def _next_panel(self, block_trip: Index, panel: Index) -> _NextPanel:
        """Return the block and the panel after these.

        After the task's last come this chunk's first block and the next group's first panel, as a guess at what the
        next task needs. The first group follows the last.
        """
        next_trip = index_select(panel + 1 < self._end_panel, block_trip, block_trip + 1)
        ends_task = next_trip > self._block_trips - 1
        ends_block = block_trip < next_trip
        next_panel = index_select(ends_block, index_select(ends_task, self._end_panel, self._first_panel), panel + 1)
        next_block = self._block(index_select(ends_task, 0, next_trip))
        return _NextPanel(next_block, next_panel % self._microkernel.panel_count)

    def _multiply_taps(
        self, block: ReductionBlock, panel: Index, tile: Index, rows: list[Index], upcoming: _NextPanel
    ) -> Values:
        """Run the microkernel for each tap of the block that the tile uses, and return the tile's sums."""
        code = self._code
        vectors = self._vectors
        row_pointer = self._staged_pointer if self._is_staged else self._input_pointer

        def add_tap(tap: Index, sums: Values) -> Values:
            # The microkernel loads whole words, so it must not take a pair of bfloat16 for a single one.
            starts = [row_pointer(block, row, tap)._replace(storage_dtype="") for row in rows]
            if self._tests_masks:
                starts = [
                    vectors.select(
                        cast(Value, self._has_tap(self._row_entry(row, ROW_TAP_MASK), tap)), start, self._zeros
                    )
                    for row, start in zip(rows, starts, strict=True)
                ]
            weights = self._weights_pointer(block, tap, panel) if self._is_packed else self._panel_pointer(block, tap)
            prefetch = self._weight_prefetcher(upcoming, tap - block.first_tap, tile - self._first_tile)
            words = block.feature_count // self._blocking.terms_per_word
            return self._microkernel.multiply(
                starts, word_stride=1, panel=weights, words=words, unroll=self._unroll, sums=sums, prefetch=prefetch
            )

        def add_tap_if_used(tap: Index, sums: Values) -> Values:
            return code.branch(self._has_tap(self._tile_masks[tile], tap), lambda: add_tap(tap, sums), lambda: sums)

        zeros = [vectors.zero] * (len(rows) * self._blocking.vectors_per_row)
        return code.loop(block.first_tap, block.end_tap, add_tap_if_used, zeros)

    def _row_entry(self, row: Index, column: int) -> Index:
        """Load `PositionTables.rows[row, column]`."""
        return self._rows[3 * row + column]

    def _tap_entry(self, tap: Index, column: int) -> Index:
        """Load `tap_offsets(problem)[tap, column]`."""
        return self._tap_offsets[2 * tap + column]

    def _has_tap(self, mask: Index, tap: Index) -> Condition:
        """Return whether a tap mask has the bit of `tap`. That is simply True if no row of the layer misses a tap."""
        return not self._tests_masks or (self._tap_bits[tap] & mask) > 0

    def _input_pointer(self, block: ReductionBlock, row: Index, tap: Index) -> Value:
        """Return where the block's features of one row and tap start in the input."""
        offset = self._row_entry(row, ROW_INPUT) + self._tap_entry(tap, TAP_INPUT) + block.first_feature
        return self._vectors.at(self._x, offset)

    def _staged_pointer(self, block: ReductionBlock, row: Index, tap: Index) -> Value:
        """Return where the block's features of one row and tap start among the staged inputs."""
        row_offset = (row - self._tile_starts[self._first_tile]) * self._stage_pitch
        return self._vectors.at(self._stage, row_offset + (tap - block.first_tap) * self._words_per_tap)

    def _stage_block(self, block: ReductionBlock) -> None:
        """Stage the inputs of all of the chunk's rows, for one block."""
        first_row = self._tile_starts[self._first_tile]
        end_row = self._tile_starts[self._end_tile]
        self._code.for_each(first_row, end_row, functools.partial(self._stage_row, block))

    def _stage_row(self, block: ReductionBlock, row: Index) -> None:
        """Convert one row's inputs to words, for each tap of the block that the row uses."""
        code = self._code
        vectors = self._vectors

        def stage_tap(tap: Index) -> None:
            source = self._input_pointer(block, row, tap)
            target = self._staged_pointer(block, row, tap)

            def stage_vector(feature: Index) -> None:
                words = self._load_words(vectors.at(source, feature))
                vectors.store(words, vectors.at(target, feature // self._blocking.terms_per_word))

            self._for_each_feature_vector(block, stage_vector)

        mask = self._row_entry(row, ROW_TAP_MASK)
        code.for_each(
            block.first_tap, block.end_tap, lambda tap: code.when(self._has_tap(mask, tap), lambda: stage_tap(tap))
        )

    def _for_each_feature_vector(self, block: ReductionBlock, body: Callable[[Index], object]) -> None:
        """Emit a loop over the block's features, a vector of words at a time. The last may overlap the one before."""
        step = self._features_per_vector
        count = block.feature_count
        self._code.for_each(0, count, lambda feature: body(index_min(feature, count - step)), step)

    def _load_words(self, start: Value) -> Value:
        """Load consecutive input features from the input or the weights, and return them as one vector of words."""
        vectors = self._vectors
        lanes = vectors.lanes
        if not self._blocking.has_pairs:
            return self._microkernel.pack_words([vectors.load(start)])
        if start.storage_dtype:
            # Two neighbouring bfloat16 already are a word.
            return vectors.load(start._replace(storage_dtype=""))
        loaded = [vectors.load(vectors.at(start, offset)) for offset in (0, lanes)]
        even = vectors.shuffle(loaded, range(0, 2 * lanes, 2))
        odd = vectors.shuffle(loaded, range(1, 2 * lanes, 2))
        return self._microkernel.pack_words([even, odd])

    def _weights_pointer(self, block: ReductionBlock, tap: Index, panel: Index) -> Value:
        """Return where the block's weights of one tap and panel start in the weights' buffer."""
        feature = block.first_feature
        column = self._microkernel.first_column(panel)
        pitch = self._weight_pitch
        if self._is_packed:
            # Packed weights have the shape (panels, taps, input features, panel_width).
            term = (panel * self._split.taps + tap) * self._split.features + feature
            return self._vectors.at(self._weights, term * pitch)
        offset = feature + column * pitch if self._is_transposed else feature * pitch + column
        return self._vectors.at(self._weights, self._tap_entry(tap, TAP_WEIGHTS) + offset)

    def _panel_pointer(self, block: ReductionBlock, tap: Index) -> Value:
        """Return where one tap's weights start in the panel on the stack."""
        return self._vectors.at(self._panel, (tap - block.first_tap) * self._words_per_tap * self._blocking.panel_width)

    def _pack_tap(self, block: ReductionBlock, tap: Index, panel: Index) -> None:
        """Copy one tap's weights into the panel, which has a row of `panel_width` words for each word of terms."""
        code = self._code
        vectors = self._vectors
        width = self._blocking.panel_width
        terms_per_word = self._blocking.terms_per_word
        pitch = self._weight_pitch
        source = self._weights_pointer(block, tap, panel)
        target = self._panel_pointer(block, tap)

        def copy_row(feature: Index) -> None:
            source_rows = [vectors.at(source, (feature + term) * pitch) for term in range(terms_per_word)]
            target_row = vectors.at(target, feature * (width // terms_per_word))
            for column in range(0, width, vectors.lanes):
                terms = [vectors.load(vectors.at(source_row, column)) for source_row in source_rows]
                vectors.store(self._microkernel.pack_words(terms), vectors.at(target_row, column))

        def transpose_square(column: Index, feature: Index) -> None:
            source_corner = vectors.at(source, column * pitch + feature)
            square = [self._load_words(vectors.at(source_corner, lane * pitch)) for lane in range(vectors.lanes)]
            target_corner = vectors.at(target, feature // terms_per_word * width + column)
            for row, vector in enumerate(vectors.transpose(square)):
                vectors.store(vector, vectors.at(target_corner, row * width))

        def transpose_columns(column: Index) -> None:
            self._for_each_feature_vector(block, functools.partial(transpose_square, column))

        if self._is_transposed:
            code.for_each(0, width, transpose_columns, vectors.lanes)
        else:
            code.for_each(0, block.feature_count, copy_row, terms_per_word)

    def _weight_prefetcher(
        self, upcoming: _NextPanel, tap_in_block: Index, tile_in_chunk: Index
    ) -> Callable[[Index], None]:
        """Return the callback with which a tile's microkernel prefetches a little of the next panel in every trip.

        One tap's weights are taken as one piece of `panel_width` elements for each input feature. The chunk's first
        tiles share the pieces: of 256, each of 8 tiles prefetches 32. Later tiles repeat the last share.
        """
        width = self._blocking.panel_width
        terms_per_word = self._blocking.terms_per_word
        block, panel = upcoming
        source = self._weights_pointer(block, index_min(block.first_tap + tap_in_block, block.end_tap - 1), panel)
        share = index_min(tile_in_chunk, self._prefetching_tiles - 1)
        words_before = share * (block.feature_count // terms_per_word)

        def prefetch(word: Index) -> None:
            # The tiles take `_prefetching_tiles` times the tap's words in all. Scale that to its number of features.
            piece = (words_before + word) // (self._prefetching_tiles // terms_per_word)
            if self._is_transposed:
                # This is output feature `piece % width`, from input feature `piece - piece % width` on.
                offset = piece % width * (self._weight_pitch - 1) + piece
            else:
                offset = piece * self._weight_pitch
            self._vectors.prefetch(self._vectors.at(source, offset), width)

        return prefetch

    def _result_pointers(self, row: Index, column: Index) -> tuple[Value, Values]:
        """Return a pointer to one row and column of the result, and the matching one into each epilogue operand."""
        vectors = self._vectors
        row_start = self._row_entry(row, ROW_RESULT) + self._y_offset

        def operand_offset(broadcast: OperandBroadcast) -> Index:
            if broadcast.repeats > 1 or broadcast.count == 1:
                # The operand has one value for the whole row.
                return row_start // broadcast.repeats % broadcast.count
            if broadcast.count == self._blocking.problem.conv.outputs:
                # The operand has one value for each output feature, as a bias does.
                return column
            # The operand has the result's innermost axes, or all of them, in which case no remainder is needed.
            return column + (row_start if broadcast.count == self._result_size else row_start % broadcast.count)

        result = vectors.at(self._y, row_start + column)
        pairs = zip(self._epilogue_operands, self._epilogue.broadcasts, strict=True)
        return result, [vectors.at(operand, operand_offset(broadcast)) for operand, broadcast in pairs]

    def _prefetch_result(self, row: Index, column: Index) -> None:
        """Prefetch one row of a tile's result, and of each epilogue operand that is as large, such as a residual."""
        result, operands = self._result_pointers(row, column)
        self._vectors.prefetch(result, self._blocking.panel_width)
        for operand, broadcast in zip(operands, self._epilogue.broadcasts, strict=True):
            if broadcast.count == self._result_size:
                self._vectors.prefetch(operand, self._blocking.panel_width)

    def _store_row(self, slot: Value, row_in_tile: Index, row: Index, column: Index) -> None:
        """Apply the epilogue to one row of the finished sums in `slot`, and store it in the result."""
        y, operands = self._result_pointers(row, column)
        epilogue = self._epilogue
        vectors = self._microkernel.row_vectors

        @functools.cache
        def leaf(index: int) -> Value:
            """Load an operand of the epilogue. Operand 0 is the convolution."""
            if index == 0:
                return self._microkernel.load_slot_row(slot, row_in_tile)
            broadcast = epilogue.broadcasts[index - 1]
            varies_with_features = broadcast.repeats == 1 and broadcast.count > 1
            pointer = operands[index - 1]
            return vectors.load(pointer) if varies_with_features else vectors.broadcast(pointer)

        vectors.store(evaluate(vectors, epilogue.graph_or_identity, leaf), y)


class ZeroSkippingLayerTask(LayerTask):
    """A task whose tiles skip the zeros of their input, by way of `skipping.py`.

    It stages every row's terms as one contiguous run, over all taps of a block. The input features must therefore be a
    whole number of vectors.
    """

    def __init__(
        self, code: CodeBuilder, blocking: GemmBlocking, examples: int, epilogue: Epilogue, *, is_packed: bool
    ) -> None:
        super().__init__(code, blocking, examples, epilogue, is_packed=is_packed)
        self._skipper = ZeroSkipper(code, self._microkernel, blocking, row_stride=SKIPPING_DEPTH, term_stride=1)
        # Layers with and without padding then get the same code.
        self._tests_masks = True
        self._prefetches_per_tile = code.parameter(SKIPPING_DEPTH // self._prefetching_tiles)

    def _sparse_tile(self, block: ReductionBlock, tile: Index) -> SparseTile:
        """Return a tile's staged inputs, as the skipper takes them."""
        first_row = self._tile_starts[tile]
        terms = (block.end_tap - block.first_tap) * block.feature_count
        return SparseTile(
            index_in_chunk=tile - self._first_tile,
            height=self._tile_starts[tile + 1] - first_row,
            start=self._staged_pointer(block, first_row, block.first_tap),
            terms=terms,
        )

    def _stage_block(self, block: ReductionBlock) -> None:
        """Stage the chunk's inputs for one block, and record which of them are not zero."""
        super()._stage_block(block)
        self._code.for_each(
            self._first_tile, self._end_tile, lambda tile: self._skipper.find_nonzeros(self._sparse_tile(block, tile))
        )

    def _stage_row(self, block: ReductionBlock, row: Index) -> None:
        """Stage one row's inputs for every tap of the block. The taps that the row misses get zeros."""
        code = self._code
        vectors = self._vectors

        def stage_tap(tap: Index) -> None:
            source = self._input_pointer(block, row, tap)
            target = self._staged_pointer(block, row, tap)
            # Prefetch the features that follow, which a later block is likely to need.
            vectors.prefetch(vectors.at(source, SKIPPING_DEPTH), SKIPPING_DEPTH)
            is_used = cast(Value, self._has_tap(self._row_entry(row, ROW_TAP_MASK), tap))
            # Replacing only the name keeps the input's storage dtype.
            source = source._replace(name=vectors.select(is_used, source, self._zeros).name)

            def stage_vector(feature: Index) -> None:
                vectors.store(self._load_words(vectors.at(source, feature)), vectors.at(target, feature))

            code.for_each(0, block.feature_count, stage_vector, vectors.lanes)

        code.for_each(block.first_tap, block.end_tap, stage_tap)

    def _tile_multiplier(self, block_trip: Index, block: ReductionBlock, panel: Index) -> _MultiplyTile:
        """Check the panel for infinities and NaNs, and return the function that emits one tile's products."""
        vectors = self._vectors
        weights = self._weights_pointer(block, block.first_tap, panel) if self._is_packed else self._panel
        threshold = self._skipper.threshold(weights, self._sparse_tile(block, self._first_tile).terms)
        upcoming = self._next_panel(block_trip, panel)
        next_weights = self._weights_pointer(upcoming.block, upcoming.block.first_tap, upcoming.panel)

        def prefetch_row(row: Index) -> None:
            vectors.prefetch(vectors.at(next_weights, row * self._weight_pitch), self._blocking.panel_width)

        def multiply_tile(tile: Index, slot: Value) -> None:
            # The chunk's first tiles each prefetch a share of the next panel's weights.
            first = (tile - self._first_tile) * self._prefetches_per_tile
            self._code.for_each(first, index_min(first + self._prefetches_per_tile, SKIPPING_DEPTH), prefetch_row)
            self._skipper.multiply(self._sparse_tile(block, tile), weights, threshold, slot, is_first=block_trip < 1)

        return multiply_tile
