"""The kernel that pads a tensor with its own elements, or adds such padding back for the gradient.

`conv-fuse-padding` uses it in place of the slices, reverses and concatenations that `jnp.pad` makes. An `AxisMap` says
which source indices each result index adds up, as a list of affine pieces. Reflecting `a b c` to `b a b c b` has three
pieces side by side. In its gradient the pieces overlap, so the result's `b` is a sum of three sources.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hlopass.dialect_utils.indexing.axis_map import AffinePiece, AxisMap
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, RuntimeInt, Value, Values, delinearize, index_select
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.kernels import common
from hlopass.passes.lib.cpu.runtime.description import Kernel

_FALSE = Value("i1", "false")
_TRUE = Value("i1", "true")
# This stands for the source index of a piece that does not contain the result index.
_NO_SOURCE = -1


@dataclass(frozen=True)
class PadKernel(Kernel):
    """Writes the result one *row* at a time. A row spans the last of `axes` and all the dimensions after it.

    Every element of the result must have at least one source.
    """

    shape: tuple[int, ...]
    """The shape of the source."""
    axes: tuple[AxisMap, ...]
    """A map for each of the source's leading dimensions. The remaining dimensions are copied as they are."""

    accepts_16_bit = True

    @property
    def elements(self) -> list[int]:
        """Return the sizes of the source and the result."""
        return [math.prod(self.shape), self._rows * self.axes[-1].size * self._inner]

    @property
    def tasks(self) -> int:
        """Return the number of tasks, each of which writes whole rows."""
        # Each element of the result takes about one load and one store.
        _, result_elements = self.elements
        return common.task_count(loads=2 * result_elements, pieces=self._rows)

    @property
    def _rows(self) -> int:
        """Return the number of rows in the result."""
        return math.prod(axis.size for axis in self.axes[:-1])

    @property
    def _inner(self) -> int:
        """Return the number of elements in the dimensions that have no map."""
        return math.prod(self.shape[len(self.axes) :])

    def generate(self, code: CodeBuilder) -> None:
        """Emit a loop over the task's rows of the result, and in it a loop over the source rows that each adds up."""
        row_length = self.axes[-1].size * self._inner
        vectors = VectorBuilder(code, self.dtype, common.choose_lanes(self.dtype, self.bits, row_length))
        x, y = map(code.buffer, range(2))
        row_grid = {str(axis): axis_map.size for axis, axis_map in enumerate(self.axes[:-1])}

        def emit_row(row: Index) -> None:
            indices = list(delinearize(row, row_grid).values())

            def add_sources(axis: int, offset: Index, is_first: Value) -> Value:
                """Visit the source rows along `axis` and the axes after it, given the `offset` of the axes before.

                `offset` is the flat index in `shape[: axis + 1]` at which `axis` starts.
                `is_first` says that nothing has been written to the result's row yet. Return its new value.
                """
                if axis == len(indices):
                    source_row = vectors.at(x, offset * self._inner)
                    result_row = vectors.at(y, row * row_length)
                    for pieces in self.axes[-1].segments():
                        self._write_range(vectors, pieces, source_row, result_row, is_first)
                    return _FALSE

                def next_axis(source: Index, is_first: Value) -> Value:
                    return add_sources(axis + 1, (offset + source) * self.shape[axis + 1], is_first)

                return _loop_over_sources(code, self.axes[axis].pieces, indices[axis], next_axis, is_first)

            add_sources(0, 0, _TRUE)

        code.for_each(*common.task_range(code, self._rows, self.tasks), emit_row)

    def _write_range(
        self, vectors: VectorBuilder, pieces: Sequence[AffinePiece], source: Value, result: Value, is_first: Value
    ) -> None:
        """Add up `pieces` of the `source` row, which all cover the same range of the `result` row, and store the sum.

        `is_first` tells at run time whether this is the result row's first source row. If not, the sum is added to what
        the result holds.
        """
        code = vectors.code
        start = pieces[0].start
        stop = pieces[0].stop
        # If all pieces run forwards, the range is one contiguous copy. Otherwise each index is a copy of its own.
        indices_per_copy = stop - start if all(piece.step == 1 for piece in pieces) else 1
        copy_length = indices_per_copy * self._inner
        has_several_source_rows = any(
            len(overlapping) > 1 for axis in self.axes[:-1] for overlapping in axis.segments()
        )

        def emit_vector(index: Index, offset: Index, mask: Value | None = None) -> None:
            terms = []
            for piece in pieces:
                source_index = piece.source + (index - start) * piece.step
                terms.append(vectors.load(vectors.at(source, source_index * self._inner + offset), mask))
            total = functools.reduce(functools.partial(vectors.apply, "fadd"), terms)
            target = vectors.at(result, index * self._inner + offset)
            if has_several_source_rows:
                total = vectors.select(is_first, total, vectors.apply("fadd", total, vectors.load(target, mask)))
            vectors.store(total, target, mask)

        def emit_copy(index: Index) -> None:
            remainder = copy_length % vectors.lanes
            code.for_each(0, copy_length - remainder, functools.partial(emit_vector, index), vectors.lanes)
            if remainder:
                emit_vector(index, copy_length - remainder, vectors.mask(0, remainder))

        code.for_each(start, stop, emit_copy, indices_per_copy)


def _loop_over_sources(
    code: CodeBuilder,
    pieces: Sequence[AffinePiece],
    index: Index,
    body: Callable[[Index, Value], Value],
    carried: Value,
) -> Value:
    """Emit `carried = body(source, carried)` for the source index of each piece that contains the result `index`.

    This is a loop at run time, so the body is emitted only once, however many pieces there are.
    """
    # `index_select` needs a run-time operand, even if the index is known.
    index = RuntimeInt(code, str(index))
    sources = [piece.source + (index - piece.start) * piece.step for piece in pieces]
    if len(pieces) == 1:
        # Every index has a source, so a lone piece needs no test.
        return body(sources[0], carried)
    sources = [
        index_select(index < piece.stop, index_select(index < piece.start, _NO_SOURCE, source), _NO_SOURCE)
        for piece, source in zip(pieces, sources, strict=True)
    ]

    def visit_piece(trip: Index, values: Values) -> Values:
        # Pick `sources[trip]` with a chain of selects.
        source = sources[0]
        for position, candidate in enumerate(sources):
            source = index_select(trip < position, source, candidate)
        return code.branch(source < 0, lambda: values, lambda: [body(source, values[0])])

    return code.loop(0, len(pieces), visit_piece, [carried])[0]
