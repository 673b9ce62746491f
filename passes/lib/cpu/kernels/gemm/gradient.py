"""The kernel of a wide layer's kernel gradient: a sum over positions, whose two operands are both packed.

As a convolution, its batch is the layer's input features, which lie innermost, and its output positions are the taps.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np

from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.codegen.code import (
    Code,
    Condition,
    Index,
    Integers,
    Value,
    Values,
    ceiling,
    choose,
    digits,
    least,
    most,
)
from hlopass.passes.lib.cpu.codegen.reach import Reach, flops_of
from hlopass.passes.lib.cpu.codegen.vectors import Vectors
from hlopass.passes.lib.cpu.kernels.gemm.product import ROWS, GemmBlocking, TileEmitter
from hlopass.passes.lib.cpu.kernels.gemm.skipping import UNROLL, Skipper, SparseTile
from hlopass.passes.lib.cpu.runtime.description import Kernel

# A tile's rows are packed as one vector of this many.
PACKED_ROWS = 8
# So many terms ahead, a row of the input is asked for.
_AHEAD = 8


@dataclass(frozen=True)
class GemmGradientKernel(Kernel):
    blocks: GemmBlocking
    parts: int = 1
    """How many partial results there are, one after the other."""
    rounding: str = ""
    """The narrow type, if any, to which a result in float32 is rounded."""

    accepts_16_bit = True

    @property
    def elements(self) -> list[int]:
        x, kernel, y = map(self.blocks.problem.count, self.blocks.problem.orders)
        return [x, kernel, y * self.parts]

    @property
    def flops(self) -> int:
        return flops_of(self.blocks.problem.conv)

    @property
    def tasks(self) -> int:
        return math.prod(self.task_grid.values())

    @property
    def task_grid(self) -> dict[str, int]:
        blocks, conv = self.blocks, self.blocks.problem.conv
        chunks, taps = ceil_div(conv.batch, blocks.tiles * ROWS), math.prod(window.output for window in conv.windows)
        return {"part": self.parts, "chunk": chunks, "group": blocks.groups, "tap": taps}

    def generate(self, code: Code) -> None:
        _GradientTask(self, code).emit()


def _boxes(problem: Problem) -> np.ndarray:
    """The terms of each tap: where the first lies in each tensor, and how many there are along each dimension."""
    (x, kernel, y), of_dimension = problem.strides, []
    for d, w in enumerate(problem.conv.windows):
        reach, rows = Reach(w), []
        for output in range(w.output):
            tap, at, start, stop = cast(tuple[int, ...], reach.taps(output, 1, 0, w.taps))
            tap, at = tap + start * reach.tap_step, at + start * reach.input_step
            tap = w.taps - 1 - tap if w.reversed else tap
            rows.append((at * x[f"i{d}"], tap * kernel[f"w{d}"], output * y[f"o{d}"], max(stop - start, 0)))
        of_dimension.append(rows)
    boxes = (np.reshape(rows, (-1, 4)) for rows in itertools.product(*of_dimension))
    return np.array([[*box[:, :3].sum(0), *box[:, 3]] for box in boxes])


def _steps(problem: Problem) -> list[tuple[int, int]]:
    """How far apart two terms lie in the operands: along the batch of the layer, and along each dimension."""
    x, kernel, _ = problem.strides
    reaches = enumerate(map(Reach, problem.conv.windows))
    steps = ((r.input_step * x[f"i{d}"], r.tap_step * kernel[f"w{d}"] * (-1) ** r.window.reversed) for d, r in reaches)
    return [(x["c"], kernel["c"]), *steps]


class _GradientTask:
    def __init__(self, kernel: GemmGradientKernel, code: Code) -> None:
        self._kernel, self._code, self._blocks = kernel, code, (blocks := kernel.blocks)
        problem, conv, given = blocks.problem, blocks.problem.conv, code.parameter
        self._product = TileEmitter(code, blocks, True)
        self._vectors, self._eights = self._product.vectors, Vectors(code, "f32", PACKED_ROWS)
        grid = {name: given(size) for name, size in kernel.task_grid.items()}
        place, boxes = digits(code.task, grid), code.table(_boxes(problem))
        box = [boxes[place["tap"] * (3 + conv.rank) + field] for field in range(3 + conv.rank)]
        *self._operands, y = (self._vectors.at(code.buffer(role), box[role]) for role in range(3))
        self._y = self._vectors.at(y, place["part"] * given(problem.count(problem.result_order)))
        self._counts, self._steps = box[3:], [list(map(given, steps)) for steps in _steps(problem)]
        terms = functools.reduce(operator.mul, self._counts, given(conv.inputs))
        self._terms = [(place["part"] + edge) * terms // grid["part"] for edge in (0, 1)]

        self._batch, self._row_step = given(conv.batch), given(problem.strides[2]["n"])
        self._all_tiles = given(ceil_div(conv.batch, ROWS))
        first, end = ((place["chunk"] + edge) * self._all_tiles // grid["chunk"] for edge in (0, 1))
        self._tiles, self._panels = (first, end), self._product.panels_of(place["group"])
        self._share = given(ceil_div(blocks.depth, max(blocks.tiles - 1, 1)))

        # Where each term of a block lies in the two operands.
        self._offsets = [Integers(code, code.scratch("i64", blocks.depth + _AHEAD + 1)) for _ in self._operands]
        words = ceil_div(blocks.depth, blocks.terms_each) + UNROLL
        # An odd number of lines, so that the tiles do not compete for the same sets of a cache.
        self._pitch = (ceil_div(words * ROWS + PACKED_ROWS, 16) | 1) * 16
        self._left = code.scratch("float", given(blocks.tiles * self._pitch))
        self._right = code.scratch("float", words * blocks.width)
        self._skipper = Skipper(code, self._product, blocks, 1, ROWS) if blocks.skips_zeros else None

    def emit(self) -> None:
        code, blocks, (first, end) = self._code, self._blocks, self._terms
        # With no term at all, an empty block stores the zeros.
        count = most(ceiling(end - first, blocks.depth), 1)
        depth = ceiling(end - first, count)

        def of_block(number: Index) -> None:
            start = first + number * depth
            length = most(least(depth, end - start), 0)
            located = choose(length > 0, length + _AHEAD, 0)
            code.each(0, located, lambda index: self._locate(index, least(start + index, end - 1)))
            words = ceiling(length, blocks.terms_each * UNROLL) * UNROLL
            self._pack_left(length, words)
            if skipper := self._skipper:
                code.each(*self._tiles, lambda tile: skipper.mark(self._tile(tile, words)))

            def of_panel(panel: Index) -> None:
                self._pack_right(length, words, panel)
                multiply = self._multiplier(words, number < 1)
                code.each(*self._tiles, lambda tile: self._of_tile(panel, tile, length, multiply, number > count - 2))

            code.each(*self._panels, of_panel)

        code.each(0, count, of_block)

    def _locate(self, index: Index, term: Index) -> None:
        sizes = {str(axis): count for axis, count in enumerate((self._batch, *self._counts))}
        place = list(digits(term, sizes).values())
        for role, table in enumerate(self._offsets):
            table[index] = sum(at * steps[role] for at, steps in zip(place, self._steps, strict=True))

    def _each_word(self, role: int, length: Index, words: Index, body: Callable[[Index, Values], None]) -> None:
        """`body` gets the starts of the terms that share a lane. Past the block's end there are fewer, or none."""
        code, each = self._code, self._blocks.terms_each

        def word(index: Index, terms: int) -> None:
            offsets = (self._offsets[role][index * each + term] for term in range(terms))
            body(index, [self._vectors.at(self._operands[role], offset) for offset in offsets])

        code.each(0, length // each, lambda index: word(index, each))
        if each > 1:
            code.when(length % each > 0, lambda: word(length // each, 1))
        code.each(ceiling(length, each), words, lambda index: word(index, 0))

    def _word(self, vectors: Vectors, starts: Values, offset: Index) -> Value:
        return self._product.word([vectors.load(vectors.at(start, offset)) for start in starts], vectors)

    def _pack_left(self, length: Index, words: Index) -> None:
        """Each store writes past a tile's rows, and the next term's store writes over that."""
        code, eights, (first, end) = self._code, self._eights, self._tiles
        # The last tile reads the row's last vector, and shifts it. So does the one before, if the last adds one row.
        shifts = [PACKED_ROWS - ROWS, *[PACKED_ROWS - ROWS - 1] * (self._blocks.problem.conv.batch % ROWS == 1)]

        def word(index: Index, starts: Values) -> None:
            for term in range(len(starts)):
                ahead = self._offsets[0][index * self._blocks.terms_each + term + _AHEAD] + first * ROWS
                eights.prefetch(eights.at(self._operands[0], ahead), (end - first) * ROWS)
            target = eights.at(self._left, index * ROWS - first * self._pitch)

            def put(tile: Index, shift: int = 0) -> None:
                vector = self._word(eights, starts, self._batch - PACKED_ROWS if shift else tile * ROWS)
                vector = eights.shuffle([vector], range(shift, PACKED_ROWS)) if shift else vector
                eights.store(vector, eights.at(target, tile * self._pitch))

            code.each(first, least(end, self._all_tiles - len(shifts)), put)
            for back, shift in enumerate(shifts, 1):
                tile = self._all_tiles - back
                code.when(least(end - 1 - tile, tile - first) > -1, functools.partial(put, tile, shift))

        self._each_word(0, length, words, word)

    def _pack_right(self, length: Index, words: Index, panel: Index) -> None:
        vectors, width, column = self._vectors, self._blocks.width, self._product.column(panel)

        def word(index: Index, starts: Values) -> None:
            for at in range(0, width, vectors.lanes):
                vectors.store(self._word(vectors, starts, column + at), vectors.at(self._right, index * width + at))

        self._each_word(1, length, words, word)

    def _first_row(self, tile: Index) -> Index:
        return least(tile * ROWS, self._batch - ROWS)

    def _tile(self, tile: Index, words: Index) -> SparseTile:
        place = tile - self._tiles[0]
        return SparseTile(place, ROWS, self._vectors.at(self._left, place * self._pitch), words)

    def _multiplier(self, words: Index, is_first: Condition) -> Callable[[Index, Value], None]:
        """It adds a tile's products to the sums in a slot."""
        vectors, product = self._vectors, self._product
        if skipper := self._skipper:
            limit = skipper.limit(self._right, words)
            return lambda tile, slot: skipper.multiply(self._tile(tile, words), self._right, limit, slot, is_first)

        def multiply(tile: Index, slot: Value) -> None:
            start, zeros = self._tile(tile, words).start, [vectors.zero] * (ROWS * self._blocks.vectors)
            rows = [vectors.at(start, row) for row in range(ROWS)]
            product.keep(product.multiply(rows, ROWS, self._right, words, UNROLL, zeros), ROWS, slot, is_first)

        return multiply

    def _of_tile(
        self, panel: Index, tile: Index, length: Index, multiply: Callable[[Index, Value], None], is_last: Condition
    ) -> None:
        code, vectors, blocks, place = self._code, self._vectors, self._blocks, tile - self._tiles[0]
        share, coming = self._share, self._product.column(panel + 1)

        def fetch(term: Index) -> None:
            vectors.prefetch(vectors.at(self._operands[1], self._offsets[1][term] + coming), blocks.width)

        code.each(place * share, least((place + 1) * share, length), fetch)
        step = self._row_step
        y = vectors.at(self._y, self._first_row(tile) * step + self._product.column(panel))
        code.when(
            is_last, lambda: code.each(0, ROWS, lambda row: vectors.prefetch(vectors.at(y, row * step), blocks.width))
        )
        multiply(tile, slot := self._product.slot(panel - self._panels[0], place))

        def store(row: Index) -> None:
            rows = self._product.rows
            rows.store(rows.rounded(self._product.sums_of(slot, row), self._kernel.rounding), rows.at(y, row * step))

        code.when(is_last, functools.partial(code.each, 0, ROWS, store))
