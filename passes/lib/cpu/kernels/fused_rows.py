"""Emit the subroutine that applies a prologue or an epilogue (`fused_ops.py`) to a few rows of a tensor.

The tensor has its features innermost, and a *row* is the features of one position. The convolution holds a range of
the *columns* of a few rows in a *tile* on the stack, in the L1 cache. An epilogue reads the tile, and writes the
kernel's results. A prologue reads the kernel's input, and writes the tile.

A subroutine is compiled apart from its caller, and no size is in its text. So a network compiles each kind of
convolution once and each kind of norm once, and not each pair of them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, IntArray, RuntimeInt, Value, Values
from hlopass.passes.lib.cpu.codegen.expression import evaluate_all
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.elementwise import IDENTITY, ElementwiseGraph
from hlopass.passes.lib.cpu.kernels.fused_ops import Epilogue, OperandBroadcast, Prologue

# The most rows in one call.
MAX_ROWS = 16
# The widths of the loops over the columns, in vectors. LLVM splits a wide vector, and the dependent sequences of the
# parts then overlap.
_WIDTHS = 4, 2, 1
# The sums of a graph without costly functions take at most this many registers.
_MAX_SUM_REGISTERS = 8


class RowRange(NamedTuple):
    """The arguments of one call. Offsets are in elements."""

    rows: Index
    offsets: Index
    """The address of an array of integers, which has the offset of each row in the tensor, less `base`."""
    base: Index
    first_column: Index
    end_column: Index
    tile: Index
    """The address that column 0 of the tile's first row would have."""
    pitch: Index
    """The distance between the tile's rows."""
    source: Index = 0
    """For a prologue, the address of the kernel's input."""
    sums_offset: Index = 0
    """For an epilogue, the offset of this task's row in each result of partial sums."""
    earlier_calls: Index = 0
    """It is 0 in the first call for these columns and that row, which overwrites the sums. Later calls add to them."""


class FusedTensor(NamedTuple):
    """The tensor that the ops run over, and how the caller divides its rows."""

    dtype: str
    lanes: int
    size: int
    features: int
    column_multiple: int
    """A number that divides the number of columns in every call."""
    prefetch_distance: int = 0
    """If it is not 0, an epilogue prefetches its full-size operands and results this many elements ahead."""


ApplyToRows = Callable[[RowRange], None]


def link_epilogue(code: CodeBuilder, epilogue: Epilogue, tensor: FusedTensor, first_buffer: int) -> ApplyToRows:
    """Return the function that emits a call of an epilogue, whose buffers start at `first_buffer`."""
    callee = CodeBuilder(code.dtypes[first_buffer:], RowRange._fields)
    _RowsEmitter(callee, epilogue.graph_or_identity, epilogue.broadcasts, tensor).emit_epilogue(epilogue.sums)
    return code.subroutine(callee, first_buffer)


def link_prologue(code: CodeBuilder, prologue: Prologue, tensor: FusedTensor, *, copies: bool = False) -> ApplyToRows:
    """Return the function that emits a call of a prologue.

    An empty one only `copies` the rows to the tile, if that is wanted. If not, the calls must never run.
    """
    # Its operands follow the input and the weights.
    first_buffer = 2
    if prologue.is_empty and not copies:
        return code.subroutine(None, first_buffer)
    callee = CodeBuilder(code.dtypes[first_buffer:], RowRange._fields)
    emitter = _RowsEmitter(callee, IDENTITY if prologue.is_empty else prologue.graph, prologue.broadcasts, tensor)
    emitter.emit_prologue(code.buffer(0).storage_dtype)
    return code.subroutine(callee, first_buffer)


def full_size_buffers(epilogue: Epilogue, size: int, first_buffer: int) -> list[int]:
    """Return the numbers of an epilogue's operands and results that have `size` elements."""
    sizes = epilogue.elements(size, partial_sums=0)
    return [buffer for buffer, elements in enumerate(sizes, first_buffer) if elements == size]


# Loads an operand's vector for a row and a column, under a mask or None.
_LoadOperand = Callable[[VectorBuilder, Index, Index, Value | None], Value]


class _RowsEmitter:
    """Emits the body of one subroutine. The loop over the rows is the inner one, so that each sum is stored once."""

    def __init__(
        self, code: CodeBuilder, graph: ElementwiseGraph, broadcasts: Sequence[OperandBroadcast], tensor: FusedTensor
    ) -> None:
        self._code = code
        self._graph = graph
        self._tensor = tensor
        self._range = RowRange(*(RuntimeInt(code, f"%{name}") for name in RowRange._fields))
        self._offsets = IntArray(code, code.pointer_at(self._range.offsets))
        self._tile = code.pointer_at(self._range.tile)
        self._broadcasts = broadcasts
        self._operands = list(itertools.starmap(self._operand_loader, enumerate(broadcasts)))

    def emit_prologue(self, storage_dtype: str) -> None:
        """Emit the loops that evaluate the graph on the kernel's input, and store its output in the tile."""
        source = self._code.pointer_at(self._range.source)._replace(storage_dtype=storage_dtype)

        def emit_vector(vectors: VectorBuilder, row: Index, column: Index, mask: Value | None) -> Values:
            x = vectors.load(vectors.at(vectors.at(source, column), self._row_start(row)), mask)
            (output,) = self._evaluate(vectors, x, row, column, mask)
            vectors.store(output, self._in_tile(vectors, row, column), mask)
            return []

        self._emit_loops(emit_vector, sum_buffers=[])

    def emit_epilogue(self, sums: int) -> None:
        """Emit the loops that evaluate the graph on the tile, store its first outputs, and add up its last `sums`."""
        first_result = len(self._operands)
        results = [self._code.buffer(first_result + index) for index in range(len(self._graph.outputs))]
        stored = len(results) - sums
        prefetched = []
        if self._tensor.prefetch_distance:
            distance = self._code.parameter(self._tensor.prefetch_distance)
            full_size = [index for index, each in enumerate(self._broadcasts) if each.size == self._tensor.size]
            prefetched = [*map(self._code.buffer, full_size), *results[:stored]]

        def emit_vector(vectors: VectorBuilder, row: Index, column: Index, mask: Value | None) -> Values:
            for buffer in prefetched:
                vectors.prefetch(vectors.at(vectors.at(buffer, column + distance), self._row_start(row)), vectors.lanes)
            y = vectors.load(self._in_tile(vectors, row, column), mask)
            outputs = self._evaluate(vectors, y, row, column, mask)
            for output, result in zip(outputs[:stored], results[:stored], strict=True):
                vectors.store(output, vectors.at(vectors.at(result, column), self._row_start(row)), mask)
            return outputs[stored:]

        self._emit_loops(emit_vector, results[stored:])

    def _emit_loops(
        self, body: Callable[[VectorBuilder, Index, Index, Value | None], Values], sum_buffers: Values
    ) -> None:
        """Emit `body` for every vector of the range, and add the terms that it returns to the `sum_buffers`.

        The widest vectors take as many columns as they can. Narrower ones get code only if columns may remain.
        """
        code = self._code
        tensor = self._tensor
        end = self._range.end_column

        def emit_column(vectors: VectorBuilder, mask: Value | None, column: Index) -> None:
            sums = self._add_up_rows(vectors, len(sum_buffers), lambda row: body(vectors, row, column, mask))
            for buffer, total in zip(sum_buffers, sums, strict=True):
                target = vectors.at(buffer, self._range.sums_offset + column)
                is_later = code.emit("i1", f"icmp ne i64 {self._range.earlier_calls}, 0")
                earlier = vectors.select(is_later, vectors.load(target, mask), vectors.zero)
                vectors.store(vectors.apply("fadd", earlier, total), target, mask)

        start = self._range.first_column
        for width in _WIDTHS:
            if width > 1 and width * len(sum_buffers) > _MAX_SUM_REGISTERS and not self._graph.has_transcendentals:
                continue
            vectors = VectorBuilder(code, tensor.dtype, width * tensor.lanes, parts=width)
            stop = end - (end - start) % vectors.lanes
            code.for_each(start, stop, functools.partial(emit_column, vectors, None), vectors.lanes)
            if tensor.column_multiple % vectors.lanes == 0:
                return
            start = stop
        code.when(start < end, lambda: emit_column(vectors, vectors.mask(0, end - start), start))

    def _add_up_rows(self, vectors: VectorBuilder, count: int, terms_of_row: Callable[[Index], Values]) -> Values:
        """Emit the loop over the rows, and return the sums of the `count` terms that each gives."""
        code = self._code

        def add(sums: Values, terms: Values) -> Values:
            return [vectors.apply("fadd", *pair) for pair in zip(sums, terms, strict=True)]

        zeros = [vectors.zero] * count
        if not self._graph.has_transcendentals:
            return code.loop(0, self._range.rows, lambda row, sums: add(sums, terms_of_row(row)), zeros)
        # A costly function needs all the registers, so the sums are kept on the stack.
        places = [code.alloca(vectors.scalar, vectors.lanes) for _ in zeros]

        def store(sums: Values) -> None:
            for total, place in zip(sums, places, strict=True):
                vectors.store(total, place)

        def add_row(row: Index) -> None:
            terms = terms_of_row(row)
            store(add(list(map(vectors.load, places)), terms))

        store(zeros)
        code.for_each(0, self._range.rows, add_row)
        return list(map(vectors.load, places))

    def _evaluate(self, vectors: VectorBuilder, first: Value, row: Index, column: Index, mask: Value | None) -> Values:
        """Emit the graph for one vector, whose input 0 is `first`."""

        def load_input(index: int) -> Value:
            return self._operands[index - 1](vectors, row, column, mask) if index else first

        return evaluate_all(vectors, self._graph, load_input)

    def _row_start(self, row: Index) -> Index:
        """Return the offset of a row's feature 0 in the tensor."""
        return self._offsets[row] + self._range.base

    def _in_tile(self, vectors: VectorBuilder, row: Index, column: Index) -> Value:
        """Return a pointer into the tile."""
        return vectors.at(vectors.at(self._tile, column), row * self._range.pitch)

    def _operand_loader(self, index: int, broadcast: OperandBroadcast) -> _LoadOperand:
        """Emit what an operand needs once in a call, and return the function that loads its vectors."""
        code = self._code
        buffer = code.buffer(index)
        if broadcast.size == 1:
            return lambda vectors, *_: vectors.broadcast(buffer)
        if broadcast == OperandBroadcast(1, self._tensor.features):
            return lambda vectors, _, column, mask: vectors.load(vectors.at(buffer, column), mask)

        row_start: Callable[[Index], Index] = self._row_start
        if broadcast != OperandBroadcast(1, self._tensor.size):
            # The divisions are slow, so they are done once for each row.
            repeats, count, features = map(code.parameter, (broadcast.repeats, broadcast.count, broadcast.features))
            starts = code.int_array(MAX_ROWS)

            def locate(row: Index) -> None:
                starts[row] = self._row_start(row) // repeats % count * features

            code.for_each(0, self._range.rows, locate)
            row_start = starts.__getitem__
        if broadcast.repeats > 1 and broadcast.features == 1:
            return lambda vectors, row, *_: vectors.broadcast(vectors.at(buffer, row_start(row)))
        return lambda vectors, row, column, mask: vectors.load(
            vectors.at(vectors.at(buffer, column), row_start(row)), mask
        )
