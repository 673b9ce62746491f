"""The loops of a layer's task that skips the zeros of its input. `layer_task.py` has its terms, and what it builds on.

The multiply-add loop of `skipping.py` loads a vector of weights for every product, so its panel must be in the L1
cache. One panel is therefore packed at a time, and all tiles of the chunk go through it.
"""

from __future__ import annotations

import functools

from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, index_select
from hlopass.passes.lib.cpu.kernels.gemm.layer_task import LayerPlan, LayerTask
from hlopass.passes.lib.cpu.kernels.gemm.microkernel import TILE_ROWS
from hlopass.passes.lib.cpu.kernels.gemm.packing import PanelRange
from hlopass.passes.lib.cpu.kernels.gemm.reduction import ReductionBlock, ReductionSplit
from hlopass.passes.lib.cpu.kernels.gemm.skipping import SKIPPING_DEPTH, SparseTile, ZeroSkipper


class ZeroSkippingLayerTask(LayerTask):
    """A task that stages the whole chunk for each block, with every row's terms as one contiguous run over all taps.

    The input features must therefore be a whole number of vectors.
    """

    def __init__(self, code: CodeBuilder, plan: LayerPlan) -> None:
        super().__init__(code, plan, packed_panels=1)
        blocking = plan.blocking
        self._skipper = ZeroSkipper(code, self._microkernel, blocking, row_stride=SKIPPING_DEPTH, term_stride=1)
        self._stage = code.alloca("float", code.parameter(blocking.tiles_per_chunk * TILE_ROWS * SKIPPING_DEPTH))
        # Most layers have only full blocks, whose rows are copied in one trip.
        is_full = set(ReductionSplit.feature_counts(blocking)) == {SKIPPING_DEPTH}
        self._staging_unroll = SKIPPING_DEPTH // blocking.lanes if is_full else 1

    def _emit_block(self, block_trip: Index, block: ReductionBlock) -> None:
        """Stage the chunk's inputs and find their zeros, and then multiply them by one panel after another."""
        code = self._code
        code.for_each(self._first_tile, self._end_tile, functools.partial(self._prepare_tile, block))
        code.for_each(self._first_panel, self._end_panel, functools.partial(self._emit_panel, block_trip, block))

    def _sparse_tile(self, block: ReductionBlock, tile: Index) -> SparseTile:
        """Return a tile's staged inputs, as the skipper takes them."""
        first_row = self._tile_starts[tile]
        return SparseTile(
            index_in_chunk=tile - self._first_tile,
            height=self._tile_starts[tile + 1] - first_row,
            start=self._vectors.at(self._stage, (first_row - self._tile_starts[self._first_tile]) * SKIPPING_DEPTH),
            terms=(block.end_tap - block.first_tap) * block.feature_count,
        )

    def _prepare_tile(self, block: ReductionBlock, tile: Index) -> None:
        """Stage a tile's inputs for every tap of the block, and record which of them are not zero."""
        code = self._code
        vectors = self._vectors
        sparse = self._sparse_tile(block, tile)
        # The features that follow are prefetched, as the next block is likely to need them.
        later_features = vectors.at(self._x, self._tap_offset(block, block.first_tap) + SKIPPING_DEPTH)

        def prefetch_row(row: Index) -> None:
            vectors.prefetch(vectors.at(later_features, self._row_inputs[row]), SKIPPING_DEPTH)

        def stage_tap(tap: Index) -> None:
            target = vectors.at(sparse.start, (tap - block.first_tap) * block.feature_count)
            self._stage_tile(block, tile, tap, target, SKIPPING_DEPTH, self._staging_unroll)

        code.for_each(self._tile_starts[tile], self._tile_starts[tile + 1], prefetch_row)
        code.for_each(block.first_tap, block.end_tap, stage_tap)
        self._skipper.find_nonzeros(sparse)

    def _emit_panel(self, block_trip: Index, block: ReductionBlock, panel: Index) -> None:
        """Pack one panel of a block, and multiply every tile by it. After the last block, also store the result."""
        code = self._code
        panels = PanelRange(block, panel, panel + 1)
        # A tile that does not skip multiplies by all of a block's taps.
        weights = self._packer.pack(panels, is_needed=lambda _: True)
        threshold = self._skipper.threshold(weights, self._sparse_tile(block, self._first_tile).terms)
        upcoming = self._next_panels(block_trip, panel + 1, count=1)
        prefetch_weights = self._packer.prefetcher(upcoming, visits=self._end_tile - self._first_tile)
        is_last = self._is_last(block_trip)
        prefetched_results = index_select(is_last, self._prefetched_count, 0)
        column = self._microkernel.first_column(panel)

        def emit_tile(tile: Index) -> None:
            slot = self._microkernel.slot(panel - self._first_panel, tile - self._first_tile)
            prefetch_weights(tile - self._first_tile)
            self._prefetch_results(self._row_results[self._tile_starts[tile]], column, prefetched_results)
            self._skipper.multiply(self._sparse_tile(block, tile), weights, threshold, slot, is_first=block_trip < 1)
            code.when(is_last, lambda: self._store_tile(tile, panels, slot, self._blocking.panel_width))

        code.for_each(self._first_tile, self._end_tile, emit_tile)
