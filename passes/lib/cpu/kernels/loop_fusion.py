"""The loop fusion: a kernel that makes one pass over memory, stores elementwise results, and adds up others.

`norm-generate-kernel` builds it for norms, activations and their gradients. The kernel views each full-size tensor as
three axes: outer ("o"), rows ("r") and columns ("c"). The columns are in the lanes of its vectors. The rows are divided
into *strips* ("s"), which are the units of work for the tasks. The layout of each buffer is the string of its axes.

Sums are added in short *chains*, whose totals are added in turn. That keeps a long sum accurate.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from hlopass.dialect_utils.tensor.sizes import ceil_div, round_up
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, Value, Values, delinearize, index_min
from hlopass.passes.lib.cpu.codegen.expression import evaluate_all
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.elementwise import ROUNDINGS, ElementwiseGraph
from hlopass.passes.lib.cpu.kernels.common import choose_lanes
from hlopass.passes.lib.cpu.runtime.description import Kernel

# The layouts of results. Stored descriptions hold these strings, so they must not change.
FULL_SIZE = "orc"
# The sum of each column over the rows of each strip.
COLUMN_SUMS = "osc"
# The sum of each row.
ROW_SUMS = "or"

# The limit on the length of a row, as each result of column sums keeps one row on the stack.
MAX_COLUMNS = 8192
# A chain has at most this many terms, and a strip has at most this many chains of rows.
_CHAIN_LENGTH = 16
# A costly graph is computed on vectors up to this many times as wide as the machine's. LLVM splits them, and the long
# dependent sequences of the parts then overlap. That was up to 1.5 times as fast.
_MAX_INTERLEAVED = 4
_MAX_TASKS = 32
_STACK_ROW_PADDING = 32
# The least work that is worth a task, as elements times the size of the graph.
_MIN_TASK_WORK = 1 << 20

# Emits the code for the vector at a column of a row, under a mask or None, and returns a term for each row sum.
_VectorBody = Callable[[Index, Value | None], Values]
# The index along each axis, by the axis's name. A missing axis has index 0.
_Position = dict[str, Index]


@dataclass(frozen=True)
class LoopFusionKernel(Kernel):
    """Evaluates an elementwise graph over tensors of shape (outer, rows, columns), and stores or sums each output."""

    outer: int
    rows: int
    columns: int
    strip_rows: int
    """The number of rows in a strip. The last strip may have fewer."""
    operands: tuple[str, ...]
    """The axes of each operand, which is broadcast along the others. So "oc" is the same for all rows."""
    graph: ElementwiseGraph
    """It has an input for each operand, and an output for each result."""
    results: tuple[str, ...]
    """The layout of each result: `FULL_SIZE`, `COLUMN_SUMS` or `ROW_SUMS`."""

    accepts_16_bit = True

    @property
    def axis_sizes(self) -> dict[str, int]:
        """The size of each axis, by its name."""
        return {"o": self.outer, "r": self.rows, "s": ceil_div(self.rows, self.strip_rows), "c": self.columns}

    @property
    def elements(self) -> list[int]:
        """The number of elements of each operand, and then of each result."""
        sizes = self.axis_sizes
        return [math.prod(sizes[axis] for axis in axes) for axes in (*self.operands, *self.results)]

    @property
    def result_count(self) -> int:
        return len(self.results)

    @property
    def in_place(self) -> tuple[list[int], list[int]]:
        """Any full-size result may overwrite any full-size operand, as a vector's loads all precede its stores."""
        operands = [index for index, axes in enumerate(self.operands) if axes == FULL_SIZE]
        results = [index for index, axes in enumerate(self.results) if axes == FULL_SIZE]
        return operands, results

    @property
    def tasks(self) -> int:
        """As many tasks as the work is worth, but at most one for each strip."""
        strips = self.outer * self.axis_sizes["s"]
        return min(_wanted_tasks(self.outer * self.rows * self.columns, self.graph), strips)

    def generate(self, code: CodeBuilder) -> None:
        _LoopFusionTask(self, code).emit()


def choose_strip_rows(total_rows: int, columns: int, graph: ElementwiseGraph) -> int:
    """Return the rows of a strip for a kernel with `total_rows = outer * rows`: one task's share, in whole chains.

    With 1000 rows for 8 tasks, a share of 125 rows is rounded up to 128. The limit is 256, which is 16 chains.
    """
    rows_per_task = ceil_div(total_rows, _wanted_tasks(total_rows * columns, graph))
    return min(round_up(rows_per_task, _CHAIN_LENGTH), _CHAIN_LENGTH**2)


def _wanted_tasks(full_size: int, graph: ElementwiseGraph) -> int:
    """Return how many tasks it is worth to evaluate a graph on `full_size` elements."""
    return max(1, min(_MAX_TASKS, full_size * graph.size // _MIN_TASK_WORK))


def _vector_width(kernel: LoopFusionKernel) -> int:
    """Return the lanes of the kernel's vectors. A costly graph gets wider ones, if a row is a whole number of those."""
    width = choose_lanes(kernel.dtype, kernel.bits, kernel.columns)
    # The roundings are those to bfloat16 and float16.
    is_costly = kernel.graph.has_transcendentals or not ROUNDINGS.isdisjoint(kernel.graph.opcodes)
    if is_costly and kernel.columns % width == 0:
        # Widen by the largest factor that divides both the limit and the number of vectors in a row.
        width *= math.gcd(kernel.columns // width, _MAX_INTERLEAVED)
    return width


class _LoopFusionTask:
    """Emits one task: loops over its strips, each strip's chains, each chain's rows, and each row's vectors.

    Buffers are numbered as in the call: the operands, and then the results.
    """

    def __init__(self, kernel: LoopFusionKernel, code: CodeBuilder) -> None:
        self._kernel = kernel
        self._code = code
        width = _vector_width(kernel)
        self._vectors = VectorBuilder(
            code, kernel.dtype, width, parts=width // choose_lanes(kernel.dtype, kernel.bits, kernel.columns)
        )
        self._layouts = (*kernel.operands, *kernel.results)
        self._buffers = [code.buffer(index) for index in range(len(self._layouts))]
        self._first_result = len(kernel.operands)
        # The sizes are run-time parameters, so that kernels of other sizes share the code.
        self._sizes = {axis: code.parameter(size) for axis, size in kernel.axis_sizes.items()}
        # These columns fill whole vectors. Any that remain are one more vector, under a mask.
        self._unmasked_columns = code.parameter(kernel.columns // width * width)
        # With two cache lines more, these rows do not compete for the same sets of the cache.
        padded_columns = code.parameter(round_up(kernel.columns, width) + _STACK_ROW_PADDING)
        # For each result of column sums, a row on the stack that holds the sums of the current chain.
        self._chain_sums = {
            buffer: code.alloca(self._vectors.scalar, padded_columns) for buffer in self._results_with(COLUMN_SUMS)
        }

    def emit(self) -> None:
        """Emit the whole task."""
        code = self._code
        vectors = self._vectors
        sizes = self._sizes
        strip_rows = code.parameter(self._kernel.strip_rows)
        tasks = code.parameter(self._kernel.tasks)

        def clear_chain_sums(column: Index) -> None:
            for chain_sums in self._chain_sums.values():
                vectors.store(vectors.zero, vectors.at(chain_sums, column))

        if self._chain_sums:
            code.for_each(0, sizes["c"], clear_chain_sums, vectors.lanes)
        # The strips of all outer indices are numbered in one sequence, of which each task takes an equal part.
        first_strip = code.task * sizes["o"] * sizes["s"] // tasks
        end_strip = (code.task + 1) * sizes["o"] * sizes["s"] // tasks
        code.for_each(first_strip, end_strip, lambda strip: self._emit_strip(strip, strip_rows))

    def _emit_strip(self, strip: Index, strip_rows: Index) -> None:
        """Emit the loop over the chains of one strip."""
        code = self._code
        position = delinearize(strip, {axis: self._sizes[axis] for axis in "os"})
        first_row = position["s"] * strip_rows
        end_row = index_min(first_row + strip_rows, self._sizes["r"])

        def emit_chain(start: Index) -> None:
            code.for_each(
                start, index_min(start + _CHAIN_LENGTH, end_row), lambda row: self._emit_row(position | {"r": row})
            )
            if self._chain_sums:
                # `opaque` leaves the value as it is. It only saves LLVM the time of analysing the index.
                is_later_chain = code.opaque(start) > first_row
                self._for_each_vector(functools.partial(self._flush_chain_sums, position, is_later_chain), zeros=[])

        code.for_each(first_row, end_row, emit_chain, _CHAIN_LENGTH)

    def _emit_row(self, position: _Position) -> None:
        """Emit the evaluation of the graph along one row, and store or accumulate each output."""
        kernel = self._kernel
        vectors = self._vectors
        row_starts = [self._row_start(buffer, position) for buffer in range(len(self._buffers))]
        # An operand that has no columns is loaded once for the row.
        row_constants = {
            buffer: vectors.broadcast(row_starts[buffer])
            for buffer, axes in enumerate(kernel.operands)
            if "c" not in axes
        }
        row_sum_buffers = self._results_with(ROW_SUMS)

        def emit_vector(column: Index, mask: Value | None) -> Values:
            def load_input(buffer: int) -> Value:
                if buffer in row_constants:
                    return row_constants[buffer]
                return vectors.load(vectors.at(row_starts[buffer], column), mask)

            # The graph's outputs, by the buffer numbers of their results.
            outputs = dict(enumerate(evaluate_all(vectors, kernel.graph, load_input), start=self._first_result))
            for buffer in self._results_with(FULL_SIZE):
                vectors.store(outputs[buffer], vectors.at(row_starts[buffer], column), mask)
            # The rows on the stack are padded to whole vectors, and so need no mask.
            for buffer, chain_sums in self._chain_sums.items():
                pointer = vectors.at(chain_sums, column)
                vectors.store(vectors.apply("fadd", vectors.load(pointer), outputs[buffer]), pointer)
            return [outputs[buffer] for buffer in row_sum_buffers]

        row_sums = self._for_each_vector(emit_vector, [vectors.zero] * len(row_sum_buffers))
        for buffer, lane_sums in zip(row_sum_buffers, row_sums, strict=True):
            self._code.emit_void(f"store {vectors.sum_lanes(lane_sums)}, {row_starts[buffer]}")

    def _flush_chain_sums(
        self, position: _Position, is_later_chain: Value, column: Index, mask: Value | None
    ) -> Values:
        """Move one vector of each chain's column sums to the strip's result, and clear it. This is a `_VectorBody`.

        The first chain of a strip overwrites the result, and the later ones add to it.
        """
        vectors = self._vectors
        for buffer, chain_sums in self._chain_sums.items():
            source = vectors.at(chain_sums, column)
            target = vectors.at(self._row_start(buffer, position), column)
            earlier_sums = vectors.select(is_later_chain, vectors.load(target, mask), vectors.zero)
            vectors.store(vectors.apply("fadd", earlier_sums, vectors.load(source)), target, mask)
            vectors.store(vectors.zero, source)
        return []

    def _for_each_vector(self, body: _VectorBody, zeros: Values) -> Values:
        """Emit `body` for each vector of a row, and return the lane-wise sums of its terms.

        `zeros` has a vector of zeros for each term that `body` returns.
        """
        code = self._code
        vectors = self._vectors
        end = self._unmasked_columns
        chain_columns = vectors.lanes * _CHAIN_LENGTH

        def add(sums: Values, terms: Values) -> Values:
            return [vectors.apply("fadd", *pair) for pair in zip(sums, terms, strict=True)]

        def sum_range(start: Index, stop: Index) -> Values:
            return code.loop(start, stop, lambda column, sums: add(sums, body(column, None)), zeros, vectors.lanes)

        def add_chain(start: Index, sums: Values) -> Values:
            return add(sums, sum_range(start, index_min(start + chain_columns, end)))

        # A row is split into chains only if there are row sums, and if it is longer than one chain.
        if zeros and self._kernel.columns > chain_columns:
            sums = code.loop(0, end, add_chain, zeros, chain_columns)
        else:
            sums = sum_range(0, end)
        if remaining_columns := self._kernel.columns % vectors.lanes:
            # The graph may give anything in the lanes outside the mask, so those are cleared before they are added.
            mask = vectors.mask(0, remaining_columns)
            assert mask is not None
            sums = add(sums, [vectors.select(mask, term, vectors.zero) for term in body(end, mask)])
        return sums

    def _results_with(self, layout: str) -> list[int]:
        """Return the buffer numbers of the results that have this layout."""
        return [buffer for buffer, axes in enumerate(self._kernel.results, self._first_result) if axes == layout]

    def _row_start(self, buffer: int, position: _Position) -> Value:
        """Return a pointer to a buffer's element at `position`, which has no column.

        In the layout "osc" with 3 strips and 8 columns, outer index 1 and strip 2 give the offset (1 * 3 + 2) * 8.
        """
        offset: Index = 0
        for axis in self._layouts[buffer]:
            offset = offset * self._sizes[axis] + position.get(axis, 0)
        return self._vectors.at(self._buffers[buffer], offset)
