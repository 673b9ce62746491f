"""What the tasks of a layer's implicit GEMM share: their tables, their inputs, and the storing of their results.

`dense_task.py` and `skipping_task.py` add the loops, which the package's docstring draws. The rows come from the tables
of `positions.py`, and the blocks from `reduction.py`. Sizes are read from parameters and tables wherever possible, so
that layers of different sizes get the same text, and are compiled once.

The product has a *row* for each output position, a *column* for each output feature, and sums over *terms*, which are
the taps times the input features. A *tile* is a few rows whose sums are held in registers, and a *panel* is the weights
of a few vectors of columns. A task takes one *chunk* of tiles and one *group* of panels, one *block* of terms at a
time. Between blocks, a tile's sums wait in a *slot* on the stack. A *word* is 32 bits of an operand: one term, or a
*pair* of bfloat16 terms. A row *misses* a tap that falls on padding or a hole, and its *tap mask* has the others' bits.

Inputs that must be converted, scanned for zeros or put through a prologue are first *staged*: copied to the stack.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from typing import NamedTuple, cast

import numpy as np

from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, Value, delinearize, index_min, index_select
from hlopass.passes.lib.cpu.kernels.fused_ops import Epilogue, Prologue
from hlopass.passes.lib.cpu.kernels.fused_rows import (
    FusedTensor,
    RowRange,
    full_size_buffers,
    link_epilogue,
    link_prologue,
)
from hlopass.passes.lib.cpu.kernels.gemm.microkernel import WORDS_PER_CACHE_LINE, GemmBlocking, Microkernel
from hlopass.passes.lib.cpu.kernels.gemm.packing import PanelRange, WeightPacker
from hlopass.passes.lib.cpu.kernels.gemm.positions import (
    ROW_INPUT,
    ROW_RESULT,
    ROW_TAP_MASK,
    TAP_INPUT,
    PositionTables,
    layer_task_grid,
    position_tables,
    tap_offsets,
)
from hlopass.passes.lib.cpu.kernels.gemm.reduction import ReductionBlock, ReductionSplit


class LayerPlan(NamedTuple):
    """The fields of a `GemmConvKernel` that its tasks' code depends on."""

    blocking: GemmBlocking
    examples: int
    is_packed: bool
    epilogue: Epilogue
    prologue: Prologue


class LayerTask(ABC):
    """Emits the code of one task. The constructor emits the set-up, and `emit` the loops.

    Rows and tiles are counted from the start of the tables, and panels from the layer's first. A `block_trip` counts
    only the blocks that the task's chunk needs.
    """

    def __init__(self, code: CodeBuilder, plan: LayerPlan, packed_panels: int) -> None:
        """`packed_panels` is how many panels are on the stack at a time."""
        self._code = code
        self._blocking = blocking = plan.blocking
        problem = blocking.problem
        input_strides, _, result_strides = problem.strides

        # The tables of rows and taps.
        self._tables = tables = position_tables(blocking, plan.examples)
        self._row_inputs = code.table(tables.rows[:, ROW_INPUT])
        self._row_results = code.table(tables.rows[:, ROW_RESULT])
        self._row_masks = code.table(tables.rows[:, ROW_TAP_MASK])
        self._tile_starts = code.table(tables.tile_starts)
        self._tap_inputs = code.table(tap_offsets(problem)[:, TAP_INPUT])

        # The blocks and their panels.
        split = ReductionSplit.plan(blocking)
        self._split = ReductionSplit(*(code.parameter(cast(int, size)) for size in split))
        self._microkernel = Microkernel(code, blocking, has_several_blocks=split.tap_blocks * split.feature_blocks != 1)
        self._vectors = self._microkernel.vectors
        self._packer = WeightPacker(code, blocking, self._microkernel, packed_panels, is_packed=plan.is_packed)

        # This task's examples, tiles, blocks and panels.
        grid = {axis: code.parameter(size) for axis, size in layer_task_grid(blocking, plan.examples).items()}
        task = delinearize(code.task, grid)
        self._x = code.buffer(0)
        self._x_offset = task["examples"] * code.parameter(plan.examples * input_strides["n"])
        self._y_offset = task["examples"] * code.parameter(plan.examples * result_strides["n"])
        chunk_starts = code.table(tables.chunk_starts)
        self._first_tile = chunk_starts[task["chunk"]]
        self._end_tile = chunk_starts[task["chunk"] + 1]
        self._look_up_needed_blocks(tables, split, task["chunk"])
        self._first_panel, self._end_panel = self._microkernel.panel_range(task["group"])

        # A row reads this at the taps that it misses, but that other rows of its tile use.
        words_per_tap, _ = ReductionSplit.largest_block(blocking)
        self._zero_count = code.parameter(words_per_tap)
        self._zeros = code.alloca("float", code.parameter(words_per_tap + blocking.lanes))
        self._columns = code.parameter(problem.conv.outputs)
        self._sums_offset = (task["examples"] * grid["chunk"] + task["chunk"]) * self._columns
        self._link_fused_ops(plan, packed_panels)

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

    def _link_fused_ops(self, plan: LayerPlan, packed_panels: int) -> None:
        """Generate the prologue and the epilogue, and the table of the buffers that are prefetched for the latter."""
        code = self._code
        blocking = self._blocking
        problem = blocking.problem
        conv = problem.conv
        x_size, _, y_size = map(problem.count, problem.orders)

        feature_counts = ReductionSplit.feature_counts(blocking)
        x = FusedTensor("f32", blocking.lanes, x_size, conv.inputs, math.gcd(*feature_counts))
        self._has_prologue = code.parameter(not plan.prologue.is_empty) > 0
        self._apply_prologue = link_prologue(code, plan.prologue, x)

        # The epilogue takes the columns of a group, or of one panel.
        groups = blocking.group_count if packed_panels > 1 else blocking.panel_count
        edges = np.minimum(np.arange(groups + 1) * blocking.panel_count // groups * blocking.panel_width, conv.outputs)
        y = FusedTensor("f32", blocking.lanes, y_size, conv.outputs, math.gcd(*edges.tolist()))
        self._first_epilogue_buffer = first_buffer = 2 + len(plan.prologue.broadcasts)
        self._apply_epilogue = link_epilogue(code, plan.epilogue, y, first_buffer)

        prefetched = full_size_buffers(plan.epilogue, y_size, first_buffer)
        dtypes = [code.dtypes[buffer] if code.dtypes else "f32" for buffer in prefetched]
        self._prefetched_count = code.parameter(len(prefetched))
        self._prefetched_buffers = code.table(np.array(prefetched))
        self._prefetched_bytes = code.table(np.array([int(dtype[-2:]) // 8 for dtype in dtypes]))
        self._result_step = code.parameter(usual_step(self._tables.rows[:, ROW_RESULT]))

    def emit(self) -> None:
        """Emit the loop over the chunk's blocks."""
        code = self._code
        vectors = self._vectors

        def clear(word: Index) -> None:
            vectors.store(vectors.zero, vectors.at(self._zeros, word))

        code.for_each(0, self._zero_count, clear, vectors.lanes)
        code.for_each(0, self._block_trips, lambda block_trip: self._emit_block(block_trip, self._block(block_trip)))

    @abstractmethod
    def _emit_block(self, block_trip: Index, block: ReductionBlock) -> None:
        """Emit the products of all of the task's tiles and panels over one block. The last also stores the results."""

    def _block(self, block_trip: Index) -> ReductionBlock:
        """Return one of the blocks that the chunk needs."""
        index = self._block_lists[self._block_list_start + block_trip]
        return self._split.block(index, self._blocking.features_per_vector)

    def _is_last(self, block_trip: Index) -> Value:
        """Return whether a block is the chunk's last. Run-time integers compare only by `<` and `>`."""
        return cast(Value, block_trip > self._block_trips - 2)

    def _next_panels(self, block_trip: Index, end_panel: Index, count: Index) -> PanelRange:
        """Return the `count` panels, or fewer, that are packed after those of this block that end at `end_panel`.

        After the task's last come this chunk's first block and the next group's first panels, as a guess at what the
        next task needs. The first group follows the last.
        """
        panel_count = self._microkernel.panel_count
        next_trip = index_select(end_panel < self._end_panel, block_trip, block_trip + 1)
        ends_task = next_trip > self._block_trips - 1
        ends_block = block_trip < next_trip
        first = index_select(ends_block, index_select(ends_task, end_panel, self._first_panel), end_panel) % panel_count
        return PanelRange(
            self._block(index_select(ends_task, 0, next_trip)), first, index_min(first + count, panel_count)
        )

    def _has_tap(self, mask: Index, tap: Index) -> Value:
        """Return whether a tap mask has the bit of `tap`."""
        return self._code.emit("i1", f"trunc {self._code.emit('i64', f'lshr i64 {mask}, {tap}')} to i1")

    def _tap_offset(self, block: ReductionBlock, tap: Index) -> Index:
        """Return what must be added to a row's entry in `_row_inputs` to reach the block's features at one tap."""
        return self._x_offset + self._tap_inputs[tap] + block.first_feature

    def _stage_tile(
        self, block: ReductionBlock, tile: Index, tap: Index, target: Value, pitch: Index, unroll: int = 1
    ) -> None:
        """Stage a tile's inputs for one tap, as rows of words that are `pitch` apart. Rows that miss it get zeros.

        Each trip copies `unroll` vectors, which must divide those of every block.
        """
        code = self._code
        vectors = self._vectors
        first_row = self._tile_starts[tile]
        end_row = self._tile_starts[tile + 1]
        offset = self._tap_offset(block, tap)

        def stage_row(row: Index) -> None:
            source = vectors.at(self._x, self._row_inputs[row] + offset)
            is_used = self._has_tap(self._row_masks[row], tap)
            # Replacing only the name keeps the input's storage dtype.
            source = source._replace(name=vectors.select(is_used, source, self._zeros).name)
            target_row = vectors.at(target, (row - first_row) * pitch)

            def stage_vectors(feature: Index) -> None:
                first_source = vectors.at(source, feature)
                first_target = vectors.at(target_row, feature // self._blocking.terms_per_word)
                for index in range(unroll):
                    words = self._microkernel.load_words(
                        vectors.at(first_source, index * self._blocking.features_per_vector)
                    )
                    vectors.store(words, vectors.at(first_target, index * vectors.lanes))

            self._microkernel.for_each_feature_vector(block.feature_count, stage_vectors, unroll)

        # A layer with a prologue has no padding, so no row misses the tap.
        rows = RowRange(
            rows=end_row - first_row,
            offsets=code.address_of(self._row_inputs.at(first_row)),
            base=offset - block.first_feature,
            first_column=block.first_feature,
            end_column=block.first_feature + block.feature_count,
            tile=code.address_of(vectors.at(target, -block.first_feature)),
            pitch=pitch,
            source=code.address_of(self._x),
        )
        code.if_else(
            self._has_prologue,
            functools.partial(self._apply_prologue, rows),
            lambda: code.for_each(first_row, end_row, stage_row),
        )

    def _prefetch_results(self, row_start: Index, column: Index, buffers: Index) -> None:
        """Prefetch one panel of the tile whose first row starts at `row_start`, in the first so many of the buffers.

        Those are the results and the epilogue's operands that are as large, such as a residual. The tile's other rows
        are guessed to follow at the usual distance.
        """
        code = self._code

        def prefetch_buffer(index: Index) -> None:
            element_bytes = self._prefetched_bytes[index]
            start = code.address_of(code.buffer(self._prefetched_buffers[index]))
            address = start + (self._y_offset + row_start + column) * element_bytes
            row_bytes = self._result_step * element_bytes
            for _ in range(self._blocking.tile_rows):
                for line in range(0, self._blocking.panel_width, WORDS_PER_CACHE_LINE):
                    self._vectors.prefetch_line(self._vectors.at(code.pointer_at(address), line))
                address += row_bytes

        code.for_each(0, buffers, prefetch_buffer)

    def _store_tile(self, tile: Index, panels: PanelRange, sums: Value, pitch: Index) -> None:
        """Apply the epilogue to a tile's finished `sums`, which start at the first of the panels' columns.

        Where the last panel overlaps the one before, it leaves those columns out, so that no sum counts them twice.
        """
        code = self._code
        width = self._blocking.panel_width
        first_row = self._tile_starts[tile]
        rows = RowRange(
            rows=self._tile_starts[tile + 1] - first_row,
            offsets=code.address_of(self._row_results.at(first_row)),
            base=self._y_offset,
            first_column=panels.first * width,
            end_column=index_min(panels.end * width, self._columns),
            tile=code.address_of(self._vectors.at(sums, -self._microkernel.first_column(panels.first))),
            pitch=pitch,
            sums_offset=self._sums_offset,
            earlier_calls=tile - self._first_tile,
        )
        self._apply_epilogue(rows)


def usual_step(offsets: np.ndarray) -> int:
    """Return the median distance between the offsets of neighbouring rows."""
    return int(np.median(np.diff(offsets))) if len(offsets) > 1 else 0
