"""The kernel that makes one pass over some tensors, stores elementwise functions of them, and adds up others."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS
from hlopass.dialect_utils.tensor.sizes import ceil_div, round_up
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, Value, Values, delinearize, index_min
from hlopass.passes.lib.cpu.codegen.expression import FUNCTIONS, evaluate_all
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels import common
from hlopass.passes.lib.cpu.runtime.description import Kernel

WHOLE, OF_COLUMNS, OF_ROWS = "orc", "osc", "or"
# Each sum of columns has a row on the stack.
MOST_COLUMNS = 8192
# So many terms are added in a chain, and so many chains' sums. That keeps a long sum accurate.
_CHAIN = 16
# LLVM splits a wider vector into so many, whose long chains of ops then overlap. That was up to 1.5 times as fast.
_INTERLEAVED = 4
_TASKS, _LEAST_TASK_WORDS = 32, 1 << 20
# From a column and its mask, to terms.
_Body = Callable[[Index, Value | None], Values]


@dataclass(frozen=True)
class LoopFusionKernel(Kernel):
    """The axes of a whole tensor are `o`, `r` and `c`. The rows come in stretches, `s`."""

    outer: int
    rows: int
    columns: int
    stretch: int
    """How many rows one has."""
    operands: tuple[str, ...]
    """The axes that each has."""
    program: tuple[str, ...]
    """It leaves a value for each result."""
    results: tuple[str, ...]
    """Each is `WHOLE`, sums `OF_COLUMNS` over each stretch, or sums `OF_ROWS`."""

    takes_narrow = True

    @property
    def elements(self) -> list[int]:
        return [math.prod(self.sizes[axis] for axis in axes) for axes in (*self.operands, *self.results)]

    @property
    def result_count(self) -> int:
        return len(self.results)

    @property
    def in_place(self) -> tuple[list[int], list[int]]:
        operands, results = (
            [at for at, axes in enumerate(part) if axes == WHOLE] for part in (self.operands, self.results)
        )
        return operands, results

    @property
    def tasks(self) -> int:
        return min(_wanted_tasks(self.outer * self.rows * self.columns, self.program), self.outer * self.sizes["s"])

    @property
    def sizes(self) -> dict[str, int]:
        return {"o": self.outer, "r": self.rows, "s": ceil_div(self.rows, self.stretch), "c": self.columns}

    def generate(self, code: CodeBuilder) -> None:
        _FusionTask(self, code).emit()


def stretch_for(rows: int, columns: int, program: Sequence[str]) -> int:
    """For so many `rows` in all."""
    return min(round_up(ceil_div(rows, _wanted_tasks(rows * columns, program)), _CHAIN), _CHAIN**2)


def _wanted_tasks(count: int, program: Sequence[str]) -> int:
    return max(1, min(_TASKS, count * len(program) // _LEAST_TASK_WORDS))


class _FusionTask:
    def __init__(self, kernel: LoopFusionKernel, code: CodeBuilder) -> None:
        self._kernel, self._code = kernel, code
        width = common.choose_lanes(kernel.dtype, kernel.bits, kernel.columns)
        is_long = any(word in FUNCTIONS or word in HALF_FLOATS for word in kernel.program)
        width *= math.gcd(kernel.columns // width, _INTERLEAVED) if is_long and kernel.columns % width == 0 else 1
        self._vectors = VectorBuilder(code, kernel.dtype, width)
        self._buffers = list(map(code.buffer, range(len(kernel.elements))))
        self._axes, self._first_result = (*kernel.operands, *kernel.results), len(kernel.operands)
        # Kernels of other sizes then share the code.
        self._sizes = {axis: code.parameter(size) for axis, size in kernel.sizes.items()}
        self._whole, padded = (
            code.parameter(kernel.columns // width * width),
            code.parameter(round_up(kernel.columns, width)),
        )
        self._chains = {number: code.alloca(self._vectors.scalar, padded) for number in self._results(OF_COLUMNS)}

    def emit(self) -> None:
        code, vectors, sizes = self._code, self._vectors, self._sizes
        length, tasks = code.parameter(self._kernel.stretch), code.parameter(self._kernel.tasks)

        def clear(column: Index) -> None:
            for chain in self._chains.values():
                vectors.store(vectors.zero, vectors.at(chain, column))

        def stretch(number: Index) -> None:
            place = delinearize(number, {axis: sizes[axis] for axis in "os"})
            first = place["s"] * length
            end = index_min(first + length, sizes["r"])

            def chain(start: Index) -> None:
                code.for_each(start, index_min(start + _CHAIN, end), lambda row: self._row(place | {"r": row}))
                if self._chains:
                    self._each_vector(functools.partial(self._flush, place, code.opaque(start) > first), [])

            code.for_each(first, end, chain, _CHAIN)

        code.for_each(0, sizes["c"] if self._chains else 0, clear, vectors.lanes)
        first, end = ((code.task + edge) * sizes["o"] * sizes["s"] // tasks for edge in (0, 1))
        code.for_each(first, end, stretch)

    def _results(self, axes: str) -> list[int]:
        return [number for number in range(self._first_result, len(self._axes)) if self._axes[number] == axes]

    def _start(self, number: int, place: dict[str, Index]) -> Value:
        offset: Index = 0
        for axis in self._axes[number]:
            offset = offset * self._sizes[axis] + place.get(axis, 0)
        return self._vectors.at(self._buffers[number], offset)

    def _each_vector(self, body: _Body, sums: Values) -> Values:
        """Of a row. `body` gives a term for each of `sums`."""
        code, vectors, whole = self._code, self._vectors, self._whole
        rest, step = self._kernel.columns % vectors.lanes, vectors.lanes * _CHAIN

        def added(sums: Values, terms: Values) -> Values:
            return [vectors.apply("fadd", *pair) for pair in zip(sums, terms, strict=True)]

        def piece(start: Index, stop: Index, sums: Values) -> Values:
            return code.loop(start, stop, lambda at, sums: added(sums, body(at, None)), sums, vectors.lanes)

        if sums and self._kernel.columns > step:
            zeros = sums
            sums = code.loop(
                0, whole, lambda at, sums: added(sums, piece(at, index_min(at + step, whole), zeros)), sums, step
            )
        else:
            sums = piece(0, whole, sums)
        if mask := vectors.mask(0, rest) if rest else None:
            sums = added(sums, [vectors.select(mask, term, vectors.zero) for term in body(whole, mask)])
        return sums

    def _row(self, place: dict[str, Index]) -> None:
        kernel, vectors = self._kernel, self._vectors
        starts = [self._start(number, place) for number in range(len(self._axes))]
        same = {
            number: vectors.broadcast(starts[number]) for number, axes in enumerate(kernel.operands) if "c" not in axes
        }

        def vector(column: Index, mask: Value | None) -> Values:
            @functools.cache
            def leaf(number: int) -> Value:
                return same.get(number) or vectors.load(vectors.at(starts[number], column), mask)

            values = dict(enumerate(evaluate_all(vectors, kernel.program, leaf), self._first_result))
            for number in self._results(WHOLE):
                vectors.store(values[number], vectors.at(starts[number], column), mask)
            for number, chain in self._chains.items():
                at = vectors.at(chain, column)
                vectors.store(vectors.apply("fadd", vectors.load(at), values[number]), at)
            return [values[number] for number in self._results(OF_ROWS)]

        sums = self._each_vector(vector, [vectors.zero] * len(self._results(OF_ROWS)))
        for number, total in zip(self._results(OF_ROWS), sums, strict=True):
            self._code.emit_void(f"store {vectors.sum_lanes(total)}, {starts[number]}")

    def _flush(self, place: dict[str, Index], is_later: Value, column: Index, mask: Value | None) -> Values:
        """Moves the chains' sums to the results."""
        vectors = self._vectors
        for number, chain in self._chains.items():
            source, target = vectors.at(chain, column), vectors.at(self._start(number, place), column)
            before = vectors.select(is_later, vectors.load(target, mask), vectors.zero)
            vectors.store(vectors.apply("fadd", before, vectors.load(source)), target, mask)
            vectors.store(vectors.zero, source)
        return []
