"""The elementwise ops that a kernel applies to a finished tile, while that is in the first cache."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hlopass.passes.conv.targets.cpu.kernels.nest import RESULT, Nest
from hlopass.passes.conv.targets.cpu.kernels.store import stores_vectors
from hlopass.passes.native.code import Index, Value
from hlopass.passes.native.expression import evaluate
from hlopass.passes.native.vectors import Vectors


@dataclass(frozen=True)
class Spread:
    """Element `i` of the result meets element `i // repeats % count` of an operand."""

    repeats: int
    count: int

    def suits(self, nest: Nest) -> bool:
        """Whether the operand has whole axes of the result, and either all of a vector's lanes or one for them all."""
        sizes = nest.problem.shape(nest.problem.result_order)
        edges = {1, *itertools.accumulate(reversed(sizes.values()), operator.mul)}
        lanes = nest.problem.count([nest.vector, *"f" * (nest.vector == "g")])
        is_even = self.count == 1 or self.repeats >= lanes or (self.repeats == 1 and self.count >= lanes)
        return is_even and {self.repeats, self.repeats * self.count} <= edges

    def stride(self, nest: Nest, axis: str) -> int:
        stride = nest.strides[RESULT][axis]
        return stride // self.repeats if self.repeats <= stride < self.repeats * self.count else 0


@dataclass(frozen=True)
class Epilogue:
    """In `program`, operand 0 is the convolution, and the others are those of `spreads`."""

    program: tuple[str, ...] = ()
    spreads: tuple[Spread, ...] = ()


def takes_epilogue(nest: Nest) -> bool:
    return nest.parts == 1 and stores_vectors(nest)


def finish_tile(
    epilogue: Epilogue,
    nest: Nest,
    vectors: Vectors,
    buffers: Sequence[Value],
    origin: Mapping[str, Index],
    rows: Index,
    width: int,
) -> None:
    """`buffers` are the result, and then the epilogue's operands."""
    spreads = Spread(1, nest.problem.count(nest.problem.result_order)), *epilogue.spreads
    period = nest.reach(nest.rows).period if nest.rows[0] == "o" else 1

    def finish(row: Index, first: int) -> None:
        place = {**origin, nest.rows: origin[nest.rows] + row * period, nest.columns: origin[nest.columns] + first}
        mask = vectors.mask(0, len(nest.lane_offsets(RESULT, min(nest.per_column, width - first))))

        def pointer(number: int) -> Value:
            return vectors.at(
                buffers[number], sum(at * spreads[number].stride(nest, name) for name, at in place.items())
            )

        @functools.cache
        def operand(number: int) -> Value:
            if spreads[number].repeats == 1 < spreads[number].count:
                return vectors.load(pointer(number), mask)
            return vectors.splat(vectors.load_scalar(pointer(number)))

        vectors.store(evaluate(vectors, epilogue.program, operand), pointer(0), mask)

    def finish_row(row: Index) -> None:
        for first in range(0, width, nest.per_column):
            finish(row, first)

    vectors.code.each(0, rows, finish_row)
