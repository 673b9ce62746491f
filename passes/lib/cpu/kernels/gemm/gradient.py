"""The implicit GEMM kernel for the gradient of a layer's weights.

For each tap of the layer, that gradient is one matrix product:

    gradient[tap, c, f] = sum over examples and positions of  input[position + tap, c] * cotangent[position, f]

So the rows are the layer's input features, the columns its output features, and the terms its examples and positions.
Both operands are packed. The *left* one is the layer's input, and the *right* one, which forms the panels, is the
cotangent. The package's docstring has the loops.

A *tile* is 6 rows, and a *panel* is a few vectors of columns. A task takes a *chunk* of tiles and a *group* of panels,
and sums their terms one *block* at a time. Between blocks, a tile's sums wait in a *slot* on the stack. A *word* is one
32-bit lane of a packed operand, and holds one term, or two in bfloat16 (`microkernel.py`).

JAX states this gradient as a convolution with the roles exchanged, and `blocking.problem` is that convolution. Its
`batch` is the layer's input features, which must be innermost. Its `inputs` are the layer's examples, its taps are the
layer's positions, and its output positions are the layer's taps. In this file, "tap" means a tap of the layer.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.codegen.code import (
    CodeBuilder,
    Condition,
    Index,
    Value,
    Values,
    delinearize,
    index_ceil_div,
    index_max,
    index_min,
    index_select,
)
from hlopass.passes.lib.cpu.codegen.footprint import WindowFootprint, convolution_flops
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels.fused_ops import Prologue
from hlopass.passes.lib.cpu.kernels.fused_rows import FusedTensor, RowRange, link_prologue
from hlopass.passes.lib.cpu.kernels.gemm.microkernel import TILE_ROWS, WORDS_PER_CACHE_LINE, GemmBlocking, Microkernel
from hlopass.passes.lib.cpu.kernels.gemm.skipping import TERM_UNROLL, SparseTile, ZeroSkipper
from hlopass.passes.lib.cpu.runtime.description import Kernel

# One term of a tile's rows is packed with a vector of this many lanes, so there must be at least so many rows.
PACKING_LANES = 8
# While it is packed, the left operand is prefetched this many terms ahead.
_PREFETCH_TERMS = 8
# The indices of the two operands.
_LEFT, _RIGHT = range(2)
# An entry of `_term_boxes` starts with this many offsets, one for each buffer.
_BOX_OFFSETS = 3


@dataclass(frozen=True)
class GemmGradientKernel(Kernel):
    """Computes the gradient of a layer's weights. Each task works on one tap."""

    blocking: GemmBlocking
    parts: int = 1
    """Into how many parts the terms are split for separate tasks.

    Each part writes a partial result of its own. These follow each other in the buffer, and the caller adds them up.
    """
    rounding: str = ""
    """`bf16` or `f16` if a result that is stored as float32 is first rounded to that dtype, and otherwise empty."""
    prologue: Prologue = field(default_factory=Prologue)
    """It is applied to the layer's input. Only a gradient that `takes_prologue` may have one."""

    accepts_16_bit = True

    @property
    def elements(self) -> list[int]:
        """Return the sizes of the layer's input, the cotangent, the prologue's operands, and all partial results."""
        x, cotangent, gradient = map(self.blocking.problem.count, self.blocking.problem.orders)
        return [x, cotangent, *self.prologue.elements, gradient * self.parts]

    @property
    def takes_prologue(self) -> bool:
        """Return whether the layer is pointwise and in float32. It would evaluate a prologue for each tap."""
        return self.task_grid["tap"] == 1 and not self.blocking.operand_dtype

    @property
    def flops(self) -> int:
        """Return the convolution's flops."""
        return convolution_flops(self.blocking.problem.conv)

    @property
    def tasks(self) -> int:
        """Return the number of tasks in `task_grid`."""
        return math.prod(self.task_grid.values())

    @property
    def task_grid(self) -> dict[str, int]:
        """Return the grid of the tasks: by part of the terms, by chunk of tiles, by group of panels, and by tap."""
        conv = self.blocking.problem.conv
        return {
            "part": self.parts,
            "chunk": ceil_div(conv.batch, self.blocking.tiles_per_chunk * TILE_ROWS),
            "group": self.blocking.group_count,
            "tap": math.prod(window.output for window in conv.windows),
        }

    def generate(self, code: CodeBuilder) -> None:
        """Emit the code of one task."""
        _GradientTask(self, code).emit()


def _term_boxes(problem: Problem) -> np.ndarray:
    """Return, for each tap, the box of the positions at which it reads the layer's input and not padding.

    An entry has the offset of the box's first term in each operand, the offset of the tap in the result, and then the
    box's extent along each dimension. With 8 positions, 3 taps and a padding of 1, the extents are 7, 8 and 7.
    """
    left_strides, right_strides, result_strides = problem.strides
    entries_by_dimension = []
    for dimension, window in enumerate(problem.conv.windows):
        footprint = WindowFootprint(window)
        entries = []
        for tap in range(window.output):
            # With the roles exchanged, the footprint's output is the layer's tap, and its taps are the positions.
            positions = footprint.taps(output=tap, rows=1, first_tap=0, end_tap=window.taps)
            position, input_index, start, stop = cast(tuple[int, ...], positions)
            # Only the steps in `range(start, stop)` read the input, so go to the first of them. There may be none.
            position += start * footprint.tap_step
            input_index += start * footprint.input_step
            if window.reversed:
                position = window.taps - 1 - position
            left_offset = input_index * left_strides[f"i{dimension}"]
            right_offset = position * right_strides[f"w{dimension}"]
            entries.append((left_offset, right_offset, tap * result_strides[f"o{dimension}"], max(stop - start, 0)))
        entries_by_dimension.append(entries)
    boxes = []
    for entries_of_tap in itertools.product(*entries_by_dimension):
        # There is a row for each dimension. The offsets add up over the dimensions, and the extents are listed.
        box = np.reshape(entries_of_tap, (-1, _BOX_OFFSETS + 1))
        boxes.append([*box[:, :_BOX_OFFSETS].sum(0), *box[:, _BOX_OFFSETS]])
    return np.array(boxes)


def _term_strides(problem: Problem) -> list[tuple[int, int]]:
    """Return the distance between neighbouring terms in the two operands: along the examples, and each dimension."""
    left_strides, right_strides, _ = problem.strides
    # With the roles exchanged, the axis "c" is the layer's examples.
    strides = [(left_strides["c"], right_strides["c"])]
    for dimension, window in enumerate(problem.conv.windows):
        footprint = WindowFootprint(window)
        left = footprint.input_step * left_strides[f"i{dimension}"]
        right = footprint.tap_step * right_strides[f"w{dimension}"]
        strides.append((left, -right if window.reversed else right))
    return strides


class _GradientTask:
    """Emits the code of one task. The constructor emits the set-up, and `emit` the loops."""

    def __init__(self, kernel: GemmGradientKernel, code: CodeBuilder) -> None:
        self._code = code
        self._blocking = blocking = kernel.blocking
        self._rounding = kernel.rounding
        problem = blocking.problem
        conv = problem.conv
        self._microkernel = Microkernel(code, blocking, has_several_blocks=True, is_gradient=True)
        self._vectors = self._microkernel.vectors
        self._packing_vectors = VectorBuilder(code, "f32", PACKING_LANES)
        grid = {axis: code.parameter(size) for axis, size in kernel.task_grid.items()}
        task = delinearize(code.task, grid)

        # Look up this task's tap, and take its part of that tap's terms.
        boxes = code.table(_term_boxes(problem))
        box_size = _BOX_OFFSETS + conv.rank
        box = [boxes[task["tap"] * box_size + entry] for entry in range(box_size)]
        buffers = [code.buffer(_LEFT), code.buffer(_RIGHT), code.buffer(len(kernel.elements) - 1)]
        *self._operands, y = map(self._vectors.at, buffers, box)
        self._y = self._vectors.at(y, task["part"] * code.parameter(problem.count(problem.result_order)))
        self._box_extents = box[_BOX_OFFSETS:]
        self._term_strides = [list(map(code.parameter, strides)) for strides in _term_strides(problem)]
        terms = functools.reduce(operator.mul, self._box_extents, code.parameter(conv.inputs))
        self._first_term = task["part"] * terms // grid["part"]
        self._end_term = (task["part"] + 1) * terms // grid["part"]

        # This task's tiles and panels.
        _, _, result_strides = problem.strides
        self._row_count = code.parameter(conv.batch)
        self._result_row_stride = code.parameter(result_strides["n"])
        self._tile_count = code.parameter(ceil_div(conv.batch, TILE_ROWS))
        self._first_tile = task["chunk"] * self._tile_count // grid["chunk"]
        self._end_tile = (task["chunk"] + 1) * self._tile_count // grid["chunk"]
        self._first_panel, self._end_panel = self._microkernel.panel_range(task["group"])
        self._prefetches_per_tile = code.parameter(ceil_div(blocking.depth, max(blocking.tiles_per_chunk - 1, 1)))

        # For each operand, the offset of every term of the current block, and of the few after it that are prefetched.
        self._term_offsets = [code.int_array(blocking.depth + _PREFETCH_TERMS + 1) for _ in self._operands]
        # A packed tile has `TILE_ROWS` adjacent lanes for each word. It takes an odd number of cache lines, so that the
        # tiles do not compete for the same sets of the cache.
        max_words = ceil_div(blocking.depth, blocking.terms_per_word) + TERM_UNROLL
        tile_lines = ceil_div(max_words * TILE_ROWS + PACKING_LANES, WORDS_PER_CACHE_LINE) | 1
        self._tile_pitch = tile_lines * WORDS_PER_CACHE_LINE
        self._packed_tiles = code.alloca("float", code.parameter(blocking.tiles_per_chunk * self._tile_pitch))
        self._panel = code.alloca("float", max_words * blocking.panel_width)
        self._apply_prologue = self._link_prologue(kernel.prologue, box[_LEFT])
        self._skipper = None
        if blocking.skips_zeros:
            self._skipper = ZeroSkipper(code, self._microkernel, blocking, row_stride=1, term_stride=TILE_ROWS)

    def _link_prologue(self, prologue: Prologue, box_offset: Index) -> Callable[[Index, Index], Value] | None:
        """Return the function that gives a term of the left operand after the prologue, or None if there is none.

        It takes the term's index in the block and the block's number of terms, and returns a pointer to feature 0. It
        must be called for the terms in order, as the prologue stages several at a time.
        """
        if prologue.is_empty:
            return None
        code = self._code
        vectors = self._vectors
        blocking = self._blocking
        problem = blocking.problem
        features = problem.conv.batch
        tensor = FusedTensor(
            "f32", blocking.lanes, problem.count(problem.input_order), features, math.gcd(features, 16)
        )
        apply = link_prologue(code, prologue, tensor)
        # These are the features that packing the chunk loads, widened to multiples of 16.
        first = index_min(self._first_tile * TILE_ROWS, self._row_count - PACKING_LANES) // 16 * 16
        end = index_min(index_ceil_div((self._end_tile - 1) * TILE_ROWS + PACKING_LANES, 16) * 16, self._row_count)
        pitch = code.parameter(blocking.tiles_per_chunk * TILE_ROWS + 3 * 16)
        stage_size = code.parameter(_PREFETCH_TERMS * (blocking.tiles_per_chunk * TILE_ROWS + 3 * 16))
        stage = vectors.at(code.alloca("float", stage_size), -first)

        def staged_term(term: Index, terms: Index) -> Value:
            row = term % _PREFETCH_TERMS
            rows = RowRange(
                rows=index_min(terms - term, _PREFETCH_TERMS),
                offsets=code.address_of(self._term_offsets[_LEFT].at(term)),
                base=box_offset,
                first_column=first,
                end_column=end,
                tile=code.address_of(stage),
                pitch=pitch,
                source=code.address_of(code.buffer(_LEFT)),
            )
            code.when(row < 1, lambda: apply(rows))
            return vectors.at(stage, row * pitch)

        return staged_term

    def emit(self) -> None:
        """Emit the loops over the task's blocks, panels and tiles. The blocks are of nearly equal length."""
        code = self._code
        blocking = self._blocking
        first = self._first_term
        end = self._end_term
        # With no terms at all, one empty block still stores the zeros.
        block_count = index_max(index_ceil_div(end - first, blocking.depth), 1)
        block_length = index_ceil_div(end - first, block_count)

        def emit_block(block: Index) -> None:
            start = first + block * block_length
            terms = index_max(index_min(block_length, end - start), 0)
            # Locate the block's terms, and those after it that are prefetched. Past the task's end, its last repeats.
            located = index_select(terms > 0, terms + _PREFETCH_TERMS, 0)
            code.for_each(0, located, lambda index: self._locate_term(index, index_min(start + index, end - 1)))
            # Packing pads the block with zeros, to whole trips of the microkernel.
            words = index_ceil_div(terms, blocking.terms_per_word * TERM_UNROLL) * TERM_UNROLL
            self._pack_tiles(terms, words)
            if skipper := self._skipper:
                self._for_each_tile(lambda tile: skipper.find_nonzeros(self._packed_tile(tile, words)))

            def emit_panel(panel: Index) -> None:
                self._pack_panel(terms, words, panel)
                multiply = self._tile_multiplier(words, is_first=block < 1)
                self._for_each_tile(
                    lambda tile: self._emit_tile(panel, tile, terms, multiply, is_last=block > block_count - 2)
                )

            code.for_each(self._first_panel, self._end_panel, emit_panel)

        code.for_each(0, block_count, emit_block)

    def _for_each_tile(self, body: Callable[[Index], None]) -> None:
        """Emit a loop over the tiles of the task's chunk."""
        self._code.for_each(self._first_tile, self._end_tile, body)

    def _locate_term(self, index: Index, term: Index) -> None:
        """Compute where `term` of the tap is in both operands, and record that as entry `index` of the block."""
        # The outermost axis is the examples. `delinearize` never divides by its size, so any run-time value will do.
        sizes = {str(axis): size for axis, size in enumerate((self._row_count, *self._box_extents))}
        indices = list(delinearize(term, sizes).values())
        for operand, offsets in enumerate(self._term_offsets):
            offsets[index] = sum(at * strides[operand] for at, strides in zip(indices, self._term_strides, strict=True))

    def _for_each_word(self, operand: int, terms: Index, words: Index, body: Callable[[Index, Values], None]) -> None:
        """Emit `body(word, pointers)` for each of a block's `words`, with a pointer to each of the word's terms.

        Past the block's `terms`, a word has fewer pointers than `terms_per_word`, or none.
        """
        code = self._code
        per_word = self._blocking.terms_per_word

        def emit_word(word: Index, term_count: int) -> None:
            pointers = [
                self._vectors.at(self._operands[operand], self._term_offsets[operand][word * per_word + term])
                for term in range(term_count)
            ]
            body(word, pointers)

        code.for_each(0, terms // per_word, lambda word: emit_word(word, per_word))
        # A word holds at most two terms, so one that is partly filled has exactly one.
        if per_word > 1:
            code.when(terms % per_word > 0, lambda: emit_word(terms // per_word, term_count=1))
        code.for_each(index_ceil_div(terms, per_word), words, lambda word: emit_word(word, term_count=0))

    def _load_words(self, vectors: VectorBuilder, pointers: Values, feature: Index) -> Value:
        """Load a vector of features, from `feature` on, of each of a word's terms, and pack them into words."""
        terms = [vectors.load(vectors.at(pointer, feature)) for pointer in pointers]
        return self._microkernel.pack_words(terms, vectors)

    def _pack_tiles(self, terms: Index, words: Index) -> None:
        """Pack one block of the left operand, for all tiles of the chunk.

        Each store writes 8 lanes where a tile has 6 rows, and the next word's store overwrites the extra two.
        """
        code = self._code
        vectors = self._packing_vectors
        first = self._first_tile
        end = self._end_tile
        # A load of 8 from the last tile's first row would pass the last feature. So that tile loads the last 8
        # features, and shifts them down by 2. If it adds only one new row, the tile before it must shift too, by 1.
        shifts = [PACKING_LANES - TILE_ROWS]
        if self._blocking.problem.conv.batch % TILE_ROWS == 1:
            shifts.append(PACKING_LANES - TILE_ROWS - 1)

        def pack_word(word: Index, pointers: Values) -> None:
            for term in range(len(pointers)):
                later_term = word * self._blocking.terms_per_word + term + _PREFETCH_TERMS
                later_offset = self._term_offsets[_LEFT][later_term] + first * TILE_ROWS
                vectors.prefetch(vectors.at(self._operands[_LEFT], later_offset), (end - first) * TILE_ROWS)
            if pointers and self._apply_prologue:
                pointers = [self._apply_prologue(word, terms)]
            # This is where the word of tile 0 would go, so that it can be indexed by any tile of the chunk.
            target = vectors.at(self._packed_tiles, word * TILE_ROWS - first * self._tile_pitch)

            def pack_tile(tile: Index, shift: int = 0) -> None:
                if shift:
                    last_features = self._load_words(vectors, pointers, self._row_count - PACKING_LANES)
                    rows = vectors.shuffle([last_features], range(shift, PACKING_LANES))
                else:
                    rows = self._load_words(vectors, pointers, tile * TILE_ROWS)
                vectors.store(rows, vectors.at(target, tile * self._tile_pitch))

            code.for_each(first, index_min(end, self._tile_count - len(shifts)), pack_tile)
            for from_end, shift in enumerate(shifts, 1):
                tile = self._tile_count - from_end
                # This is `first <= tile < end`, as a single comparison.
                is_in_chunk = index_min(end - 1 - tile, tile - first) > -1
                code.when(is_in_chunk, functools.partial(pack_tile, tile, shift))

        self._for_each_word(_LEFT, terms, words, pack_word)

    def _pack_panel(self, terms: Index, words: Index, panel: Index) -> None:
        """Pack one block of the right operand, for the columns of one panel."""
        vectors = self._vectors
        width = self._blocking.panel_width
        first_column = self._microkernel.first_column(panel)

        def pack_word(word: Index, pointers: Values) -> None:
            for column in range(0, width, vectors.lanes):
                packed = self._load_words(vectors, pointers, first_column + column)
                vectors.store(packed, vectors.at(self._panel, word * width + column))

        self._for_each_word(_RIGHT, terms, words, pack_word)

    def _first_row(self, tile: Index) -> Index:
        """Return a tile's first row. The last tile overlaps the one before, so with 16 rows they start at 0, 6, 10."""
        return index_min(tile * TILE_ROWS, self._row_count - TILE_ROWS)

    def _packed_tile(self, tile: Index, words: Index) -> SparseTile:
        """Return where a tile's packed rows are."""
        index = tile - self._first_tile
        return SparseTile(index, TILE_ROWS, self._vectors.at(self._packed_tiles, index * self._tile_pitch), words)

    def _tile_multiplier(self, words: Index, is_first: Condition) -> Callable[[Index, Value], None]:
        """Return a function that takes a tile and a slot, and adds the tile's product with the panel to the slot.

        If this `is_first` of the blocks, the product overwrites the slot.
        """
        vectors = self._vectors
        panel = self._panel
        if skipper := self._skipper:
            threshold = skipper.threshold(panel, words)
            return lambda tile, slot: skipper.multiply(self._packed_tile(tile, words), panel, threshold, slot, is_first)

        def multiply(tile: Index, slot: Value) -> None:
            start = self._packed_tile(tile, words).start
            rows = [vectors.at(start, row) for row in range(TILE_ROWS)]
            zeros = [vectors.zero] * (TILE_ROWS * self._blocking.vectors_per_row)
            sums = self._microkernel.multiply(rows, TILE_ROWS, panel, words, TERM_UNROLL, zeros)
            self._microkernel.add_to_slot(sums, TILE_ROWS, slot, is_first)

        return multiply

    def _emit_tile(
        self, panel: Index, tile: Index, terms: Index, multiply: Callable[[Index, Value], None], is_last: Condition
    ) -> None:
        """Multiply one tile by the packed panel. If this `is_last` of the blocks, also store the tile's result."""
        code = self._code
        vectors = self._vectors
        microkernel = self._microkernel
        width = self._blocking.panel_width
        index = tile - self._first_tile

        # Each tile prefetches the next panel's columns for a share of the block's terms.
        next_column = microkernel.first_column(panel + 1)
        share = self._prefetches_per_tile

        def prefetch_term(term: Index) -> None:
            vectors.prefetch(vectors.at(self._operands[_RIGHT], self._term_offsets[_RIGHT][term] + next_column), width)

        code.for_each(index * share, index_min((index + 1) * share, terms), prefetch_term)

        row_stride = self._result_row_stride
        corner = vectors.at(self._y, self._first_row(tile) * row_stride + microkernel.first_column(panel))

        def prefetch_row(row: Index) -> None:
            vectors.prefetch(vectors.at(corner, row * row_stride), width)

        code.when(is_last, lambda: code.for_each(0, TILE_ROWS, prefetch_row))
        slot = microkernel.slot(panel - self._first_panel, index)
        multiply(tile, slot)

        def store_row(row: Index) -> None:
            rows = microkernel.row_vectors
            sums = rows.rounded(microkernel.load_slot_row(slot, row), self._rounding)
            rows.store(sums, rows.at(corner, row * row_stride))

        code.when(is_last, lambda: code.for_each(0, TILE_ROWS, store_row))
