"""Emit the tasks of the depthwise kernels. The package's docstring draws their loops."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS
from hlopass.passes.lib.cpu.codegen.code import (
    CodeBuilder,
    Index,
    Value,
    Values,
    delinearize,
    index_ceil_div,
    index_max,
    index_min,
    index_select,
)
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels.depthwise.tiling import DepthwiseTiling, Pairs, TileKind
from hlopass.passes.lib.cpu.kernels.fused_ops import Epilogue, Prologue
from hlopass.passes.lib.cpu.kernels.fused_rows import MAX_ROWS, FusedTensor, RowRange, link_epilogue, link_prologue

# So many taps are in registers at a time. A longer window loads its inputs again for each such run of taps.
_TAPS_IN_REGISTERS = 7
# The CPU's own prefetcher does not follow a tile's many short streams. Tensors from this size on need one of ours.
_MIN_PREFETCHED_ELEMENTS = 1 << 20
_PREFETCHED_RUN_BYTES = 256


class _LocatedTile(NamedTuple):
    """Where one tile is. The offsets are those of channel 0, at step 0 of its first row, without the outer taps'."""

    number: Index
    """How many tiles of the band come before it."""
    kind: Index
    rows: Index
    x: Index
    weights: Index
    y: Index
    first_outer_tap: Index
    end_outer_tap: Index
    newest_input: Index
    """The offset in the input, even if that is staged, of what the tile reads at its last outer tap."""


class _DepthwiseTask(ABC):
    """Emits what both kernels share: the loops down to a tile, and the order of its multiply-adds."""

    def __init__(self, code: CodeBuilder, dtype: str, tiling: DepthwiseTiling, prologue: Prologue) -> None:
        self._code = code
        self._tiling = tiling
        self._vectors = VectorBuilder(code, dtype, tiling.lanes)
        self._x = code.buffer(0)
        # The number of the first buffer after the prologue's operands.
        self._later_buffers = 2 + len(prologue.broadcasts)
        footprint = tiling.footprint
        strides = tiling.strides(len(tiling.windows) - 1)
        self._x_pitch = code.parameter(tiling.stack_pitch if tiling.is_staged else strides.x)
        direction = -1 if footprint.window.reversed else 1
        self._tap_pitch = code.parameter(direction * strides.weights * footprint.tap_step * tiling.stack_pitch)
        self._row_pitch = code.parameter(strides.y * footprint.period)
        self._line_offsets, self._list_starts, self._outer_taps = map(code.table, tiling.line_tables())

        # A band is a range of the tiles of all examples. A layer's bands end where the examples do.
        bands = code.parameter(tiling.bands * (1 if tiling.is_gradient else tiling.examples))
        task = delinearize(code.task, {"band": bands, "block": code.parameter(tiling.blocks)})
        self._band = task["band"]
        tiles = code.parameter(tiling.examples * tiling.line_count * len(tiling.tile_outputs))
        self._first_tile = self._band * tiles // bands
        self._end_tile = (self._band + 1) * tiles // bands
        self._channels = code.parameter(tiling.channels)
        block_channels = code.parameter(tiling.block_channels)
        self._first_channel = task["block"] * block_channels
        self._end_channel = index_min(self._first_channel + block_channels, self._channels)

        # The block's weights, or their gradient, are on the stack. There they do not compete for sets of the cache.
        taps = math.prod(window.taps for window in tiling.windows)
        self._taps = code.parameter(taps)
        self._stack_pitch = code.parameter(tiling.stack_pitch)
        self._weights = self._on_stack(taps * tiling.stack_pitch)
        self._x_size = tiling.problem.count(tiling.problem.input_order)
        self._y_size = tiling.examples * tiling.channels * math.prod(window.output for window in tiling.windows)
        self._prefetch_x = self._prefetcher(tiling.upcoming_inputs(), self._x_size)
        self._column_multiple = math.gcd(tiling.block_channels, tiling.channels)
        if tiling.is_staged:
            slots = math.prod(tiling.slot_counts)
            self._slot_count = code.parameter(slots)
            self._slot_size = code.parameter(tiling.staged_elements // slots)
            self._stage = self._on_stack(tiling.staged_elements)
            # The offset in the input of the line that each slot holds.
            self._staged_lines = code.int_array(self._slot_count)
            tensor = FusedTensor(dtype, tiling.lanes, self._x_size, tiling.channels, self._column_multiple)
            self._apply_prologue = link_prologue(code, prologue, tensor, copies=True)

    def _prefetcher(self, offsets: np.ndarray, tensor_size: int) -> Callable[[Value, Index], None]:
        """Return the function that prefetches the block's channels at some offsets from a pointer.

        It takes the pointer and the current channel. Each vector of channels prefetches a few runs of cache lines, and
        together they go through memory in order. A small tensor gets no prefetches.
        """
        code = self._code
        vectors = self._vectors
        tiling = self._tiling
        run = _PREFETCHED_RUN_BYTES // vectors.element_bytes
        starts = np.unique(np.add.outer(offsets, np.arange(0, tiling.block_channels, vectors.lanes)) // run) * run
        trips = tiling.block_channels // vectors.lanes
        share = math.ceil(len(starts) / trips) if tensor_size >= _MIN_PREFETCHED_ELEMENTS else 0
        table = code.table(np.resize(starts, share * trips))
        count = code.parameter(share)

        def prefetch(start: Value, channel: Index) -> None:
            first = (channel - self._first_channel) // vectors.lanes * count
            pointer = vectors.at(start, self._first_channel)
            code.for_each(first, first + count, lambda index: vectors.prefetch(vectors.at(pointer, table[index]), run))

        return prefetch

    def _output_prefetcher(self, tensor_size: int) -> Callable[[Value, Index], None]:
        """Return the `_prefetcher` for the rows of a later tile, in the layer's output or in its cotangent."""
        return self._prefetcher(self._tiling.prefetch_distances.y + self._row_offsets(), tensor_size)

    def _row_offsets(self) -> np.ndarray:
        """Return the offset in the layer's output of each row of a tile, from its first."""
        tiling = self._tiling
        return np.arange(tiling.tile_rows) * tiling.strides(len(tiling.windows) - 1).y * tiling.footprint.period

    def _on_stack(self, elements: int) -> Value:
        """Reserve rows of the block's channels on the stack, and return the pointer that channel 0 would have."""
        start = self._code.alloca(self._vectors.scalar, self._code.parameter(elements))
        return self._vectors.at(start, -self._first_channel)

    def _for_each_weight(self, body: Callable[[Index, Value], None]) -> None:
        """Emit `body` for each vector of the block's weights, with its offset in a tensor and on the stack."""
        code = self._code

        def emit_tap(tap: Index) -> None:
            def emit_vector(channel: Index) -> None:
                body(tap * self._channels + channel, self._vectors.at(self._weights, tap * self._stack_pitch + channel))

            code.for_each(self._first_channel, self._end_channel, emit_vector, self._vectors.lanes)

        code.for_each(0, self._taps, emit_tap)

    def _stage_line(self, example_offset: Index, tap: Index) -> None:
        """Stage the line of the input that one outer tap reads, unless its slot has it already."""
        code = self._code
        tiling = self._tiling
        slot = self._outer_taps[3 * tap + 2]
        offset = example_offset + self._outer_taps[3 * tap]
        length = code.parameter(tiling.windows[-1].size)
        pitch = tiling.strides(len(tiling.windows) - 1).x
        row_offsets = code.table(np.arange(MAX_ROWS) * pitch)

        def stage_positions(first: Index) -> None:
            target = self._vectors.at(self._stage, slot * self._slot_size + first * self._stack_pitch)
            rows = RowRange(
                rows=index_min(length - first, MAX_ROWS),
                offsets=code.address_of(row_offsets.start),
                base=offset + first * code.parameter(pitch),
                first_column=self._first_channel,
                end_column=self._end_channel,
                tile=code.address_of(target),
                pitch=self._stack_pitch,
                source=code.address_of(self._x),
            )
            self._apply_prologue(rows)

        is_missing = code.emit("i1", f"icmp ne i64 {self._staged_lines[slot]}, {offset}")
        code.when(is_missing, lambda: code.for_each(0, length, stage_positions, MAX_ROWS))
        self._staged_lines[slot] = offset

    def emit(self) -> None:
        """Emit the loops over the band's lines and their tiles."""
        code = self._code
        tiling = self._tiling
        table = tiling.tile_table()
        columns = [code.table(column) for column in table.T]
        line_tiles = code.parameter(len(table))
        x_stride, _, y_stride = map(code.parameter, tiling.example_strides)
        x_pitch = code.parameter(tiling.strides(len(tiling.windows) - 1).x)
        lines = {"example": code.parameter(tiling.examples), "line": code.parameter(tiling.line_count)}

        def emit_line(index: Index) -> None:
            example, line = delinearize(index, lines).values()
            start = index * line_tiles
            outer_taps = self._list_starts[line], self._list_starts[line + 1]
            if tiling.is_staged:
                code.for_each(*outer_taps, functools.partial(self._stage_line, example * x_stride))

            def emit_tile(tile: Index) -> None:
                kind, rows, first_input, weights, y_in_line = (column[tile] for column in columns)
                x = first_input * self._x_pitch + (0 if tiling.is_staged else example * x_stride)
                y = example * y_stride + self._line_offsets[line] + y_in_line
                newest_input = example * x_stride + self._outer_taps[3 * (outer_taps[1] - 1)] + first_input * x_pitch
                number = start + tile - self._first_tile
                self._emit_tile(_LocatedTile(number, kind, rows, x, weights, y, *outer_taps, newest_input))

            code.for_each(
                index_max(self._first_tile - start, 0), index_min(self._end_tile - start, line_tiles), emit_tile
            )

        if tiling.is_staged:
            code.for_each(0, self._slot_count, lambda slot: self._staged_lines.__setitem__(slot, -1))
        code.for_each(self._first_tile // line_tiles, index_ceil_div(self._end_tile, line_tiles), emit_line)

    @abstractmethod
    def _emit_tile(self, tile: _LocatedTile) -> None:
        """Emit all the work of one tile."""

    def _for_each_vector(self, tile: _LocatedTile, body: Callable[[TileKind, Index], None]) -> None:
        """Emit, for each kind of tile, a loop that runs `body` for each vector of the block's channels."""

        def emit_kind(kind: TileKind) -> Values:
            def emit_vector(channel: Index) -> None:
                self._prefetch_x(self._vectors.at(self._x, tile.newest_input), channel)
                body(kind, channel)

            self._code.for_each(self._first_channel, self._end_channel, emit_vector, self._vectors.lanes)
            return []

        *others, last = (functools.partial(emit_kind, kind) for kind in self._tiling.kinds)
        self._code.switch(tile.kind, dict(enumerate(others)), last)

    def _outer_tap(self, tile: _LocatedTile, tap: Index, channel: Index) -> tuple[Value, Value]:
        """Return, for one outer tap and channel, pointers to the tile's first input and to its first weight."""
        vectors = self._vectors
        if self._tiling.is_staged:
            line = vectors.at(self._stage, self._outer_taps[3 * tap + 2] * self._slot_size)
        else:
            line = vectors.at(self._x, self._outer_taps[3 * tap])
        weights = vectors.at(self._weights, tile.weights + channel)
        return vectors.at(line, tile.x + channel), vectors.at(weights, self._outer_taps[3 * tap + 1])

    def _products(self, x: Value, pairs: Pairs) -> Iterator[tuple[Value, int, int]]:
        """Emit one load of each input that the pairs read, and yield it with each of its (step, row) pairs."""
        footprint = self._tiling.footprint
        users: dict[int, list[tuple[int, int]]] = {}
        for step, row in pairs:
            users.setdefault(step * footprint.input_step + row * footprint.row_step, []).append((step, row))
        previous = 0
        for position in sorted(users):
            x = self._vectors.at(x, (position - previous) * self._x_pitch)
            previous = position
            value = self._vectors.load(x)
            yield from ((value, step, row) for step, row in users[position])


def _runs_of_taps(pairs: Pairs) -> Iterator[tuple[list[int], Pairs]]:
    """Split a tile's steps into runs that fit the registers, and yield each with its pairs."""
    steps = sorted({step for step, _ in pairs})
    if steps:
        for run in np.array_split(steps, math.ceil(len(steps) / _TAPS_IN_REGISTERS)):
            yield run.tolist(), tuple(pair for pair in pairs if pair[0] in run)


class OutputTask(_DepthwiseTask):
    """A task of a `DepthwiseKernel`. If there is an epilogue, a tile's sums are collected on the stack for it."""

    def __init__(
        self, code: CodeBuilder, dtype: str, tiling: DepthwiseTiling, prologue: Prologue, epilogue: Epilogue
    ) -> None:
        super().__init__(code, dtype, tiling, prologue)
        has_narrow_result = bool(code.dtypes) and code.dtypes[-1] in HALF_FLOATS
        collects_sums = has_narrow_result or not epilogue.is_empty
        self._collects_sums = code.parameter(collects_sums) > 0
        self._y = code.buffer(code.parameter(self._later_buffers))
        self._sums = self._on_stack(tiling.tile_rows * tiling.stack_pitch)
        self._row_table = code.table(self._row_offsets())
        # An epilogue prefetches its own results, while it computes.
        self._prefetch_y = self._output_prefetcher(0 if collects_sums else self._y_size)
        distance = tiling.prefetch_distances.y
        tensor = FusedTensor(dtype, tiling.lanes, self._y_size, tiling.channels, self._column_multiple, distance)
        self._apply_epilogue = link_epilogue(code, epilogue, tensor, self._later_buffers)

    def emit(self) -> None:
        """Copy the block's weights to the stack, and then emit the loops."""
        vectors = self._vectors
        weights = self._code.buffer(1)
        self._for_each_weight(lambda offset, place: vectors.store(vectors.load(vectors.at(weights, offset)), place))
        super().emit()

    def _emit_tile(self, tile: _LocatedTile) -> None:
        code = self._code
        vectors = self._vectors
        destination = vectors.select(self._collects_sums, self._sums, vectors.at(self._y, tile.y))
        pitch = index_select(self._collects_sums, self._stack_pitch, self._row_pitch)

        def emit_vector(kind: TileKind, channel: Index) -> None:
            def add_outer_tap(tap: Index, sums: Values) -> Values:
                x, first_weight = self._outer_tap(tile, tap, channel)
                sums = list(sums)
                for steps, pairs in _runs_of_taps(kind.pairs):
                    weights = {step: vectors.load(vectors.at(first_weight, step * self._tap_pitch)) for step in steps}
                    for value, step, row in self._products(x, pairs):
                        sums[row] = vectors.pin_to_register(vectors.multiply_add(value, weights[step], sums[row]))
                return sums

            self._prefetch_y(destination, channel)
            pointer = vectors.at(destination, channel)
            for total in code.loop(tile.first_outer_tap, tile.end_outer_tap, add_outer_tap, [vectors.zero] * kind.rows):
                vectors.store(total, pointer)
                pointer = vectors.at(pointer, pitch)

        self._for_each_vector(tile, emit_vector)
        rows = RowRange(
            rows=tile.rows,
            offsets=code.address_of(self._row_table.start),
            base=tile.y,
            first_column=self._first_channel,
            end_column=self._end_channel,
            tile=code.address_of(self._sums),
            pitch=self._stack_pitch,
            sums_offset=self._band * self._channels,
            earlier_calls=tile.number,
        )
        code.when(self._collects_sums, lambda: self._apply_epilogue(rows))


class WeightGradientTask(_DepthwiseTask):
    """A task of a `DepthwiseGradientKernel`. Each tile adds its products to the gradient on the stack."""

    def __init__(self, code: CodeBuilder, dtype: str, tiling: DepthwiseTiling, prologue: Prologue) -> None:
        super().__init__(code, dtype, tiling, prologue)
        self._cotangent = code.buffer(1)
        self._prefetch_cotangent = self._output_prefetcher(self._y_size)

    def emit(self) -> None:
        """Clear the gradient, emit the loops, and copy it to the band's partial result."""
        code = self._code
        vectors = self._vectors
        self._for_each_weight(lambda _, place: vectors.store(vectors.zero, place))
        super().emit()
        result = vectors.at(code.buffer(self._later_buffers), self._band * self._taps * self._channels)
        self._for_each_weight(lambda offset, place: vectors.store(vectors.load(place), vectors.at(result, offset)))

    def _emit_tile(self, tile: _LocatedTile) -> None:
        vectors = self._vectors

        def emit_vector(kind: TileKind, channel: Index) -> None:
            self._prefetch_cotangent(vectors.at(self._cotangent, tile.y), channel)
            first_row = vectors.at(self._cotangent, tile.y + channel)
            cotangents = [vectors.load(vectors.at(first_row, row * self._row_pitch)) for row in range(kind.rows)]

            def add_outer_tap(tap: Index) -> None:
                x, first_weight = self._outer_tap(tile, tap, channel)
                for steps, pairs in _runs_of_taps(kind.pairs):
                    sums = dict.fromkeys(steps, vectors.zero)
                    for value, step, row in self._products(x, pairs):
                        sums[step] = vectors.pin_to_register(vectors.multiply_add(value, cotangents[row], sums[step]))
                    for step, total in sums.items():
                        pointer = vectors.at(first_weight, step * self._tap_pitch)
                        vectors.store(vectors.apply("fadd", vectors.load(pointer), total), pointer)

            self._code.for_each(tile.first_outer_tap, tile.end_outer_tap, add_outer_tap)

        self._for_each_vector(tile, emit_vector)
