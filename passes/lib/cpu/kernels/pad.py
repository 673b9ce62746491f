"""The kernel that pads a tensor with its own elements, or adds such padding back."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hlopass.dialect_utils.indexing.axis import AffinePiece, AxisMap
from hlopass.passes.lib.cpu.codegen.code import Code, Index, Int, Value, Values, choose, digits
from hlopass.passes.lib.cpu.codegen.vectors import Vectors
from hlopass.passes.lib.cpu.kernels import lanes
from hlopass.passes.lib.cpu.runtime.description import Kernel

_NO, _YES = Value("i1", "false"), Value("i1", "true")


@dataclass(frozen=True)
class PadKernel(Kernel):
    """It writes one row at a time, along the last of `axes`. Every element of the result must have a source."""

    shape: tuple[int, ...]
    """Of the source."""
    axes: tuple[AxisMap, ...]
    """For its first axes. The others stay as they are."""

    accepts_16_bit = True

    @property
    def elements(self) -> list[int]:
        return [math.prod(self.shape), self._rows * self.axes[-1].size * self._inner]

    @property
    def tasks(self) -> int:
        return lanes.task_count(2 * self.elements[-1], self._rows)

    @property
    def _rows(self) -> int:
        return math.prod(axis.size for axis in self.axes[:-1])

    @property
    def _inner(self) -> int:
        return math.prod(self.shape[len(self.axes) :])

    def generate(self, code: Code) -> None:
        length = self.axes[-1].size * self._inner
        vectors = Vectors(code, self.dtype, lanes.lanes_of(self.dtype, self.bits, length))
        x, y = map(code.buffer, range(2))

        def row(number: Index) -> None:
            place = list(
                digits(number, {str(axis): indices.size for axis, indices in enumerate(self.axes[:-1])}).values()
            )

            def sources(axis: int, offset: Index, is_first: Value) -> Value:
                """Adds the source's rows to the result's. Gives whether that is still unwritten."""
                if axis == len(place):
                    pointers = vectors.at(x, offset * self._inner), vectors.at(y, number * length)
                    for piece in self.axes[-1].pieces():
                        self._write(vectors, piece, *pointers, is_first)
                    return _NO

                def inner(index: Index, is_first: Value) -> Value:
                    return sources(axis + 1, (offset + index) * self.shape[axis + 1], is_first)

                return _each_source(code, self.axes[axis].stretches, place[axis], inner, is_first)

            sources(0, 0, _YES)

        first, end = ((code.task + edge) * self._rows // self.tasks for edge in (0, 1))
        code.each(first, end, row)

    def _write(self, vectors: Vectors, piece: Sequence[AffinePiece], x: Value, y: Value, is_first: Value) -> None:
        code, start, stop = vectors.code, piece[0].start, piece[0].stop
        each = stop - start if all(stretch.step == 1 for stretch in piece) else 1
        count = each * self._inner

        def add(index: Index, first: Index, mask: Value | None = None) -> None:
            places = ((stretch.source + (index - start) * stretch.step) * self._inner + first for stretch in piece)
            terms = [vectors.load(vectors.at(x, place), mask) for place in places]
            total, target = (
                functools.reduce(functools.partial(vectors.apply, "fadd"), terms),
                vectors.at(y, index * self._inner + first),
            )
            if any(len(piece) > 1 for axis in self.axes[:-1] for piece in axis.pieces()):
                total = vectors.select(is_first, total, vectors.apply("fadd", total, vectors.load(target, mask)))
            vectors.store(total, target, mask)

        def run(index: Index) -> None:
            rest = count % vectors.lanes
            code.each(0, count - rest, functools.partial(add, index), vectors.lanes)
            if rest:
                add(index, count - rest, vectors.mask(0, rest))

        code.each(start, stop, run, each)


def _each_source(
    code: Code, stretches: Sequence[AffinePiece], index: Index, body: Callable[[Index, Value], Value], carried: Value
) -> Value:
    """`carried = body(source, carried)` for each stretch that holds `index`. The body is written once."""
    index = Int(code, str(index))
    sources = [stretch.source + (index - stretch.start) * stretch.step for stretch in stretches]
    if len(stretches) == 1:
        return body(sources[0], carried)
    pairs = zip(stretches, sources, strict=True)
    sources = [choose(index < stretch.stop, choose(index < stretch.start, -1, source), -1) for stretch, source in pairs]

    def visit(number: Index, values: Values) -> Values:
        source = functools.reduce(
            lambda last, pair: choose(number < pair[0], last, pair[1]), enumerate(sources), sources[0]
        )
        return code.branch(source < 0, lambda: values, lambda: [body(source, values[0])])

    return code.loop(0, len(stretches), visit, [carried])[0]
