"""The loops of a layer's task that multiplies every input. `layer_task.py` has its terms, and what it builds on.

All of the group's panels are packed for a block, and stay in the L2 cache. Each tile then goes through them in turn. So
the input and the results are touched once in a block, in the order of memory, and a tile's rows stay in the L1 cache
for their prologue and their epilogue.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS
from hlopass.passes.lib.cpu.codegen.code import (
    CodeBuilder,
    Condition,
    Index,
    RuntimeInt,
    Value,
    Values,
    index_min,
    index_select,
)
from hlopass.passes.lib.cpu.kernels.gemm.layer_task import LayerPlan, LayerTask, usual_step
from hlopass.passes.lib.cpu.kernels.gemm.microkernel import WORDS_PER_CACHE_LINE
from hlopass.passes.lib.cpu.kernels.gemm.packing import PanelRange
from hlopass.passes.lib.cpu.kernels.gemm.positions import ROW_INPUT
from hlopass.passes.lib.cpu.kernels.gemm.reduction import ReductionBlock, ReductionSplit

# The microkernel takes up to this many words in each trip.
_MAX_UNROLL = 4
# A pointwise layer with at most so many columns is bound by reading its input, and prefetches that so many tiles ahead.
_MAX_READ_BOUND_COLUMNS = 64
_PREFETCHED_TILES = 2


class DenseLayerTask(LayerTask):
    """A task whose tiles broadcast their inputs straight from the input buffer, unless those must be staged."""

    def __init__(self, code: CodeBuilder, plan: LayerPlan) -> None:
        blocking = plan.blocking
        super().__init__(code, plan, blocking.panels_per_group)
        tile_rows = blocking.tile_rows
        self._unroll = math.gcd(blocking.problem.conv.inputs // blocking.terms_per_word, _MAX_UNROLL)
        self._tile_masks = code.table(self._tables.tile_masks)
        words_per_tap, words_per_block = ReductionSplit.largest_block(blocking)
        # For each tap that the current tile uses, the address of each row's inputs and the offset of the weights.
        self._used_taps = code.int_array(code.parameter(words_per_block // words_per_tap * (tile_rows + 1)))
        conv = blocking.problem.conv
        is_read_bound = conv.outputs <= _MAX_READ_BOUND_COLUMNS and words_per_block == words_per_tap == conv.inputs
        is_one_stream = usual_step(self._tables.rows[:, ROW_INPUT]) == conv.inputs
        self._prefetched_inputs = code.parameter(tile_rows * conv.inputs if is_read_bound and is_one_stream else 0)

        # An input that holds bfloat16 already consists of pairs, so those need no conversion.
        needs_conversion = bool(blocking.operand_dtype) and not (blocking.has_pairs and self._x.storage_dtype)
        self._is_staged = code.parameter(needs_conversion or not plan.prologue.is_empty) > 0
        # With one cache line more, the rows of a tile do not compete for the same sets of the cache.
        stage_pitch = words_per_block + WORDS_PER_CACHE_LINE
        self._words_per_tap = code.parameter(words_per_tap)
        self._stage_pitch = code.parameter(stage_pitch)
        self._stage = code.alloca("float", code.parameter(tile_rows * stage_pitch))

        # Finished sums go straight to a float32 result. Otherwise they are collected on the stack, for the epilogue.
        has_narrow_result = bool(code.dtypes) and code.dtypes[-1] in HALF_FLOATS
        self._collects_sums = code.parameter(has_narrow_result or not plan.epilogue.is_empty) > 0
        self._y = code.buffer(code.parameter(self._first_epilogue_buffer))
        sums_pitch = blocking.panels_per_group * blocking.panel_width + WORDS_PER_CACHE_LINE
        self._sums_pitch = code.parameter(sums_pitch)
        self._sums = code.alloca("float", code.parameter(tile_rows * sums_pitch))
        # The address that column 0 has in each row's destination.
        self._destinations = code.int_array(tile_rows)

    def _emit_block(self, block_trip: Index, block: ReductionBlock) -> None:
        """Pack the group's panels, and multiply each tile by all of them."""
        code = self._code
        panels = PanelRange(block, self._first_panel, self._end_panel)
        panel_count = panels.end - panels.first
        weights = self._packer.pack(panels, functools.partial(self._has_tap, self._chunk_mask))
        visits = (self._end_tile - self._first_tile) * panel_count
        prefetch_weights = self._packer.prefetcher(self._next_panels(block_trip, panels.end, panel_count), visits)
        is_last = self._is_last(block_trip)
        prefetched_results = index_select(is_last, self._prefetched_count, 0)

        def emit_tile(tile: Index) -> None:
            first_row = self._tile_starts[tile]
            end_row = self._tile_starts[tile + 1]
            # A short tile repeats its last row, whose sums are then merely stored twice.
            rows = [index_min(first_row + row, end_row - 1) for row in range(self._blocking.tile_rows)]
            tap_count = self._locate_inputs(block, tile, rows)
            code.when(is_last, lambda: self._locate_destinations(rows))
            inputs_ahead = self._x_offset + self._row_inputs[first_row] + _PREFETCHED_TILES * self._prefetched_inputs
            self._vectors.prefetch(self._vectors.at(self._x, inputs_ahead), self._prefetched_inputs)
            next_result = self._row_results[end_row - 1] + self._result_step

            def emit_panel(panel: Index) -> None:
                index = panel - panels.first
                column = self._microkernel.first_column(panel)
                # The next block's weights and the next tile's results are prefetched bit by bit.
                prefetch_weights((tile - self._first_tile) * panel_count + index)
                self._prefetch_results(next_result, column, prefetched_results)
                panel_weights = self._vectors.at(weights, index * self._packer.panel_pitch)
                slot = self._microkernel.slot(index, tile - self._first_tile)

                def multiply(height: int) -> None:
                    sums = self._multiply_taps(block, tap_count, panel_weights, height)
                    self._keep_sums(sums, height, slot, column, is_first=block_trip < 1, is_last=is_last)

                self._for_height(end_row - first_row, multiply)

            code.for_each(panels.first, panels.end, emit_panel)
            store = functools.partial(self._store_tile, tile, panels, self._sums, self._sums_pitch)
            code.when(is_last, lambda: code.when(self._collects_sums, store))

        code.for_each(self._first_tile, self._end_tile, emit_tile)

    def _for_height(self, rows: Index, body: Callable[[int], None]) -> None:
        """Emit `body` for the height that a tile of so many rows runs at. Code is needed for one height or for two."""
        heights = self._tables.heights(self._blocking.tile_rows)
        is_short: Condition = len(heights) > 1 and rows < heights[-1]
        self._code.if_else(is_short, lambda: body(heights[0]), lambda: body(heights[-1]))

    def _locate_inputs(self, block: ReductionBlock, tile: Index, rows: list[Index]) -> Index:
        """List the taps of the block that a tile uses, with its inputs for each, and return their number."""
        code = self._code
        vectors = self._vectors

        def add_tap(tap: Index, count: Index) -> Values:
            entry = count * (len(rows) + 1)
            self._used_taps[entry + len(rows)] = (tap - block.first_tap) * self._packer.tap_pitch

            def in_place() -> None:
                start = vectors.at(self._x, self._tap_offset(block, tap))
                for index, row in enumerate(rows):
                    is_used = self._has_tap(self._row_masks[row], tap)
                    pointer = vectors.select(is_used, vectors.at(start, self._row_inputs[row]), self._zeros)
                    self._used_taps[entry + index] = code.address_of(pointer)

            def staged() -> None:
                target = vectors.at(self._stage, count * self._words_per_tap)
                self._stage_tile(block, tile, tap, target, self._stage_pitch)
                for index, row in enumerate(rows):
                    pointer = vectors.at(target, (row - rows[0]) * self._stage_pitch)
                    self._used_taps[entry + index] = code.address_of(pointer)

            code.if_else(self._is_staged, staged, in_place)
            return [Value("i64", str(count + 1))]

        def add_tap_if_used(tap: Index, carried: Values) -> Values:
            is_used = self._has_tap(self._tile_masks[tile], tap)
            return code.branch(is_used, lambda: add_tap(tap, RuntimeInt(code, carried[0].name)), lambda: carried)

        (count,) = code.loop(block.first_tap, block.end_tap, add_tap_if_used, [Value("i64", "0")])
        return RuntimeInt(code, count.name)

    def _locate_destinations(self, rows: list[Index]) -> None:
        """Note where the finished sums of each of a tile's rows go."""
        vectors = self._vectors
        first_column = self._microkernel.first_column(self._first_panel)
        for index, row in enumerate(rows):
            on_stack = vectors.at(self._sums, index * self._sums_pitch - first_column)
            in_result = vectors.at(self._y, self._y_offset + self._row_results[row])
            self._destinations[index] = self._code.address_of(vectors.select(self._collects_sums, on_stack, in_result))

    def _multiply_taps(self, block: ReductionBlock, tap_count: Index, panel: Value, height: int) -> Values:
        """Run the microkernel for each tap that `_locate_inputs` has listed, and return the tile's sums."""
        code = self._code
        blocking = self._blocking
        words = block.feature_count // blocking.terms_per_word

        def add_tap(index: Index, sums: Values) -> Values:
            entry = index * (blocking.tile_rows + 1)
            rows = [code.pointer_at(self._used_taps[entry + row]) for row in range(height)]
            weights = self._vectors.at(panel, self._used_taps[entry + blocking.tile_rows])
            return self._microkernel.multiply(rows, 1, weights, words, self._unroll, sums)

        return code.loop(0, tap_count, add_tap, [self._vectors.zero] * (height * blocking.vectors_per_row))

    def _keep_sums(
        self, sums: Values, height: int, slot: Value, column: Index, *, is_first: Condition, is_last: Condition
    ) -> None:
        """Add the earlier blocks' sums to a tile's. Store them in the slot or, if last, at their destination."""
        code = self._code
        vectors = self._vectors
        microkernel = self._microkernel
        totals = microkernel.add_earlier_blocks(sums, height, slot, is_first)

        def finish() -> None:
            rows = [vectors.at(code.pointer_at(self._destinations[row]), column) for row in range(height)]
            microkernel.store_rows(totals, rows)

        code.if_else(is_last, finish, lambda: microkernel.store_rows(totals, microkernel.slot_rows(slot, height)))
