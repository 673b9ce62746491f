"""The elementwise ops that a kernel applies to a tile's sums as it stores them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hlopass.passes.lib.cpu.codegen.code import Index, Value
from hlopass.passes.lib.cpu.codegen.expression import FUNCTIONS, evaluate
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels.direct.schedule import RESULT, Schedule
from hlopass.passes.lib.cpu.kernels.direct.store import stores_vectors


@dataclass(frozen=True)
class Spread:
    """Element `i` of the result meets element `i // repeats % count` of an operand."""

    repeats: int
    count: int

    def suits(self, nest: Schedule) -> bool:
        """Whether the operand has whole axes of the result, and either all of a vector's lanes or one for them all."""
        sizes = nest.problem.shape(nest.problem.result_order)
        edges = {1, *itertools.accumulate(reversed(sizes.values()), operator.mul)}
        lanes = nest.problem.count([nest.vector_axis, *"f" * (nest.vector_axis == "g")])
        is_even = self.count == 1 or self.repeats >= lanes or (self.repeats == 1 and self.count >= lanes)
        return is_even and {self.repeats, self.repeats * self.count} <= edges

    def stride(self, nest: Schedule, axis: str) -> int:
        stride = nest.strides[RESULT][axis]
        return stride // self.repeats if self.repeats <= stride < self.repeats * self.count else 0


@dataclass(frozen=True)
class Epilogue:
    """In `program`, operand 0 is the convolution, and the others are those of `spreads`."""

    program: tuple[str, ...] = ()
    spreads: tuple[Spread, ...] = ()


def takes_epilogue(nest: Schedule) -> bool:
    return nest.parts == 1 and stores_vectors(nest)


class Finisher:
    """For one tile. `buffers` are the epilogue's operands."""

    def __init__(
        self,
        epilogue: Epilogue,
        nest: Schedule,
        vectors: VectorBuilder,
        buffers: Sequence[Value],
        origin: Mapping[str, Index],
        width: int,
    ) -> None:
        self._program, self._nest, self._vectors, self._width = epilogue.program, nest, vectors, width
        self._spreads, self.is_long = epilogue.spreads, not FUNCTIONS.keys().isdisjoint(epilogue.program)
        self._starts = [
            vectors.at(buffer, sum(index * spread.stride(nest, name) for name, index in origin.items()))
            for buffer, spread in zip(buffers, epilogue.spreads, strict=True)
        ]

    def prefetch(self, rows: Index) -> None:
        """Asks for the whole operands, which then arrive while the sums are computed."""
        nest = self._nest
        wholes = [
            number
            for number, spread in enumerate(self._spreads)
            if spread.count == nest.problem.count(nest.problem.result_order)
        ]

        def fetch(row: Index) -> None:
            for number in wholes:
                self._vectors.prefetch(self._pointer(number, row, 0), len(nest.lane_offsets(RESULT, self._width)))

        self._vectors.code.for_each(0, rows if wholes else 0, fetch)

    def finish(self, sums: Value, row: Index, column: int, mask: Value | None) -> Value:
        vectors = self._vectors

        @functools.cache
        def operand(number: int) -> Value:
            pointer, spread = self._pointer(number, row, column), self._spreads[number]
            is_vector = spread.repeats == 1 < spread.count
            return vectors.load(pointer, mask) if is_vector else vectors.broadcast(pointer)

        return evaluate(vectors, self._program, lambda number: operand(number - 1) if number else sums)

    def _pointer(self, number: int, row: Index, column: int) -> Value:
        nest, spread = self._nest, self._spreads[number]
        row_step = spread.stride(nest, nest.row_axis) * (
            nest.footprint(nest.row_axis).period if nest.row_axis[0] == "o" else 1
        )
        return self._vectors.at(self._starts[number], row * row_step + column * spread.stride(nest, nest.column_axis))
