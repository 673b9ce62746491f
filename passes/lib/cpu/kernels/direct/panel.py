"""Give the tiles of a direct convolution their weights: in place, or packed into a *panel* on the stack.

A panel holds the weights of one block of the reduction and one strip. It has a row of `tile_width` output features for
each term, so a tile reads it as contiguous vectors whatever the weights' own layout is. `kernel.py` prepares it once
for all the tiles of a chunk. A reversed window needs no copy: its taps get a negative stride.

`schedule.py` has the loop nest behind these words. A *tile* is the piece of the result that is held in registers, and a
*chunk* is a group of tiles that fits a cache. A *strip* is all the tiles that have the same columns, which for a panel
are output features (the axis "f"). A *term* is one input feature and tap, and a *block* is a box of terms.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from hlopass.passes.lib.cpu.codegen.code import Index, Value, index_min
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels.direct.schedule import KERNEL, Schedule

# A block of the reduction, as the start and the end of its range along each axis.
BlockBounds = Mapping[str, tuple[Index, Index]]


class WeightPanel:
    """The memory from which tiles read the weights. Unless the schedule packs them, that is the `weights` buffer."""

    def __init__(self, schedule: Schedule, vectors: VectorBuilder, weights: Value) -> None:
        self._schedule = schedule
        self._vectors = vectors
        self._weights = weights
        self._source_strides = schedule.strides[KERNEL]
        # The axes of the reduction. A panel keeps them in the weights' own order.
        self._axes = [axis for axis in schedule.problem.kernel_order if axis in schedule.block_shape]
        # The strides of the memory that tiles read, before any reversal.
        self._layout = self._source_strides
        if schedule.is_packed:
            sizes = [schedule.block_shape[axis] for axis in self._axes]
            # A panel is row-major, with the output features innermost. Any other axis, such as the groups, is the same
            # throughout a strip, and gets a stride of 0.
            self._layout = dict.fromkeys(self._source_strides, 0) | {"f": 1}
            for position, axis in enumerate(self._axes):
                self._layout[axis] = math.prod(sizes[position + 1 :]) * schedule.tile_width
            # A transposition writes whole squares, so it needs a square's rows to spare at the end.
            self._panel = vectors.code.alloca(vectors.scalar, (math.prod(sizes) + schedule.lanes) * schedule.tile_width)
        windows = schedule.problem.conv.windows
        self._reversed_axes = [f"w{dimension}" for dimension, window in enumerate(windows) if window.reversed]
        self.strides = {axis: -step if axis in self._reversed_axes else step for axis, step in self._layout.items()}
        """The strides with which tiles index from the pointer that `prepare` returns."""

    def prepare(self, block: BlockBounds, origin: Mapping[str, Index], width: int) -> Value:
        """Pack the weights of one block and one strip, if the schedule packs.

        The strip starts at the result's indices `origin`, and has `width` columns.

        Return the address that input feature 0 and tap 0 have. For a later block that is outside the panel, so that
        tiles can use the same indices either way.
        """
        vectors = self._vectors
        sizes = self._schedule.problem.sizes
        # Tap 0 of a reversed window is the last one in memory.
        tap_zero: Index = sum((sizes[axis] - 1) * self._layout[axis] for axis in self._reversed_axes)
        if not self._schedule.is_packed:
            return vectors.at(self._weights, tap_zero)

        # Turn the block's taps into ranges of memory: of 5 reversed taps, those in 0:2 are stored at 3:5.
        stored = dict(block)
        for axis in self._reversed_axes:
            start, end = block[axis]
            stored[axis] = sizes[axis] - end, sizes[axis] - start
        block_starts = {axis: start for axis, (start, _) in stored.items()}
        corner = {**origin, **block_starts}
        source = vectors.at(self._weights, sum(index * self._source_strides[axis] for axis, index in corner.items()))
        extents = {axis: end - start for axis, (start, end) in stored.items()}
        if self._source_strides["f"] == 1:
            self._pack_by_copying(source, extents, width)
        else:
            self._pack_by_transposing(source, extents, width)
        block_offset = sum(start * self._layout[axis] for axis, start in block_starts.items())
        return vectors.at(self._panel, tap_zero - block_offset)

    def _pack_by_copying(self, source: Value, extents: Mapping[str, Index], width: int) -> None:
        """Pack weights that already have the output features innermost. The lanes past `width` become zero."""
        vectors = self._vectors

        def copy_row(source: Value, target: Value) -> None:
            for first in range(0, width, vectors.lanes):
                value = vectors.load(vectors.at(source, first), vectors.mask(0, width - first))
                vectors.store(value, vectors.at(target, first))

        self._loop_over(self._axes, extents, source, self._panel, copy_row)

    def _pack_by_transposing(self, source: Value, extents: Mapping[str, Index], width: int) -> None:
        """Pack weights that have an axis of the reduction innermost, by transposing squares of `lanes` x `lanes`."""
        schedule = self._schedule
        vectors = self._vectors
        lanes = schedule.lanes
        sizes = schedule.problem.sizes

        # Merge the innermost axes into one contiguous run of terms. An axis that the block covers only partly ends it.
        outer_axes = [axis for axis in self._axes if sizes[axis] > 1]
        run_length: Index = 1
        # How many terms the whole weights have along the merged axes. An axis with this stride continues the run.
        merged_terms = 1
        needs_mask = True
        while outer_axes and self._source_strides[outer_axes[-1]] == merged_terms:
            axis = outer_axes.pop()
            run_length = extents[axis] * merged_terms
            full_run_length = schedule.block_shape[axis] * merged_terms
            merged_terms *= sizes[axis]
            # The last block has whatever the full ones leave. So all runs are whole vectors if both counts are.
            needs_mask = full_run_length % lanes != 0 or merged_terms % lanes != 0
            if full_run_length < merged_terms:
                break

        def transpose_run(source: Value, target: Value) -> None:
            def transpose_square(first_feature: Index, first_term: Index) -> None:
                mask = vectors.mask(0, run_length - first_term) if needs_mask else None
                # Lanes past the last output feature repeat it, so that nothing outside the weights is read.
                features = [
                    index_min(first_feature + lane, width - 1) if width % lanes else first_feature + lane
                    for lane in range(lanes)
                ]
                rows = [
                    vectors.load(vectors.at(source, feature * self._source_strides["f"] + first_term), mask)
                    for feature in features
                ]
                corner = vectors.at(target, first_term * schedule.tile_width + first_feature)
                for term, row in enumerate(vectors.transpose(rows)):
                    vectors.store(row, vectors.at(corner, term * schedule.tile_width))

            def transpose_features(first_feature: Index) -> None:
                vectors.code.for_each(0, run_length, lambda term: transpose_square(first_feature, term), step=lanes)

            vectors.code.for_each(0, width, transpose_features, step=lanes)

        self._loop_over(outer_axes, extents, source, self._panel, transpose_run)

    def _loop_over(
        self,
        axes: Sequence[str],
        extents: Mapping[str, Index],
        source: Value,
        target: Value,
        body: Callable[[Value, Value], None],
    ) -> None:
        """Emit nested loops over `axes`, and call `body` with the matching pointers into the weights and the panel."""
        if not axes:
            body(source, target)
            return
        axis, *inner_axes = axes

        def trip(index: Index) -> None:
            inner_source = self._vectors.at(source, index * self._source_strides[axis])
            inner_target = self._vectors.at(target, index * self._layout[axis])
            self._loop_over(inner_axes, extents, inner_source, inner_target, body)

        self._vectors.code.for_each(0, extents[axis], trip)
