"""Where a tile reads the kernel: in place, or in a panel on the stack that has the output features innermost."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from hlopass.passes.lib.cpu.codegen.code import Index, Value, least
from hlopass.passes.lib.cpu.codegen.vectors import Vectors
from hlopass.passes.lib.cpu.kernels.direct.schedule import KERNEL, Schedule

# For each axis of the sum, a range.
Block = Mapping[str, tuple[Index, Index]]


class Panel:
    def __init__(self, nest: Schedule, vectors: Vectors, kernel: Value) -> None:
        self._nest, self._vectors, self._kernel = nest, vectors, kernel
        self._axes = [name for name in nest.problem.kernel_order if name in nest.block]
        self._stored = nest.strides[KERNEL]
        if nest.packed:
            sizes = [nest.block[name] for name in self._axes]
            inner = {name: math.prod(sizes[place + 1 :]) * nest.width for place, name in enumerate(self._axes)}
            self._stored = dict.fromkeys(self._stored, 0) | inner | {"f": 1}
            # A transposition writes whole squares, and so past the end.
            self._panel = vectors.code.scratch(vectors.scalar, (math.prod(sizes) + nest.lanes) * nest.width)
        self._backwards = [f"w{d}" for d, window in enumerate(nest.problem.conv.windows) if window.reversed]
        self.strides = {name: -step if name in self._backwards else step for name, step in self._stored.items()}

    def prepare(self, block: Block, origin: Mapping[str, Index], width: int) -> Value:
        """Where input feature 0 and tap 0 are, or would be."""
        nest, vectors = self._nest, self._vectors
        offset: Index = sum((nest.problem.sizes[name] - 1) * self._stored[name] for name in self._backwards)
        if not nest.packed:
            return vectors.at(self._kernel, offset)
        sizes = nest.problem.sizes
        block = {
            **block,
            **{name: (sizes[name] - block[name][1], sizes[name] - block[name][0]) for name in self._backwards},
        }
        starts = {**origin, **{name: start for name, (start, _) in block.items()}}
        source = vectors.at(self._kernel, sum(start * nest.strides[KERNEL][name] for name, start in starts.items()))
        counts = {name: end - start for name, (start, end) in block.items()}
        (self._copy if nest.strides[KERNEL]["f"] == 1 else self._transpose)(source, counts, width)
        return vectors.at(self._panel, offset - sum(start * self._stored[name] for name, (start, _) in block.items()))

    def _copy(self, source: Value, counts: Mapping[str, Index], width: int) -> None:
        vectors = self._vectors

        def row(source: Value, target: Value) -> None:
            for first in range(0, width, vectors.lanes):
                value = vectors.load(vectors.at(source, first), vectors.mask(0, width - first))
                vectors.store(value, vectors.at(target, first))

        self._each(self._axes, counts, source, self._panel, row)

    def _transpose(self, source: Value, counts: Mapping[str, Index], width: int) -> None:
        """The innermost axes of the block are one run in memory, which is transposed a square at a time."""
        nest, vectors, code = self._nest, self._vectors, self._vectors.code
        outer, whole, length = [name for name in self._axes if nest.problem.sizes[name] > 1], 1, 1
        while outer and nest.strides[KERNEL][outer[-1]] == whole:
            name = outer.pop()
            length = counts[name] * whole  # type: ignore[assignment]
            if nest.block[name] < nest.problem.sizes[name]:
                is_even = nest.block[name] * whole % nest.lanes == nest.problem.sizes[name] * whole % nest.lanes == 0
                break
            whole = length  # type: ignore[assignment]
        else:
            is_even = whole % nest.lanes == 0

        def run(source: Value, target: Value) -> None:
            def square(first: Index, start: Index) -> None:
                mask = None if is_even else vectors.mask(0, length - start)
                # Lanes past the last feature repeat it.
                features = [
                    least(first + lane, width - 1) if width % nest.lanes else first + lane for lane in range(nest.lanes)
                ]
                rows = [vectors.load(vectors.at(source, f * nest.strides[KERNEL]["f"] + start), mask) for f in features]
                corner = vectors.at(target, start * nest.width + first)
                for lane, row in enumerate(vectors.transpose(rows)):
                    vectors.store(row, vectors.at(corner, lane * nest.width))

            code.each(
                0, width, lambda first: code.each(0, length, lambda start: square(first, start), nest.lanes), nest.lanes
            )

        self._each(outer, counts, source, self._panel, run)

    def _each(
        self,
        axes: Sequence[str],
        counts: Mapping[str, Index],
        source: Value,
        target: Value,
        body: Callable[[Value, Value], None],
    ) -> None:
        if not axes:
            return body(source, target)
        at, steps = self._vectors.at, (self._nest.strides[KERNEL][axes[0]], self._stored[axes[0]])
        self._vectors.code.each(
            0,
            counts[axes[0]],
            lambda i: self._each(axes[1:], counts, at(source, i * steps[0]), at(target, i * steps[1]), body),
        )
