"""The code that adds up one tile's products, over one block of the sum."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hlopass.passes.lib.cpu.codegen.code import Index, Value, Values, least, most
from hlopass.passes.lib.cpu.codegen.reach import Taps
from hlopass.passes.lib.cpu.codegen.vectors import LoadCache, Vectors
from hlopass.passes.lib.cpu.kernels.direct.panel import Block
from hlopass.passes.lib.cpu.kernels.direct.schedule import INPUT, KERNEL, Schedule

# The products of an innermost loop, each as a step along the rows' taps and a row.
Pairs = Sequence[tuple[int, int]]
Range = tuple[Index, Index]
# From an index, the pointers there and the sums, to the new sums.
_Body = Callable[[Index, Values, Values], Values]


class _Term(NamedTuple):
    feature: int
    step: int
    row: int
    column: int


class Tile:
    """`origin` is its first element, and `width` the number of its columns that exist."""

    def __init__(
        self,
        nest: Schedule,
        vectors: Vectors,
        kernel_strides: Mapping[str, int],
        origin: Mapping[str, Index],
        width: int,
    ) -> None:
        self._nest, self._vectors, self._code, self._origin, self._width = nest, vectors, vectors.code, origin, width
        self._kernel_strides = kernel_strides
        self._counts = [min(nest.per_column, width - first) for first in range(0, width, nest.per_column)]
        self._taps: dict[str, Taps] = {}
        self.rows: Index = nest.row_count
        if nest.rows[0] == "o":
            self.rows = nest.reach(nest.rows).count(origin[nest.rows], nest.row_count)
        elif len(nest.row_ranges) > 1:
            self.rows = least(nest.row_count, nest.problem.sizes[nest.rows] - origin[nest.rows])

    def sums(self, x: Value, kernel: Value, block: Block) -> list[Values]:
        """For each row, its registers."""
        nest, origin = self._nest, self._origin
        x_offset: Index = sum(origin.get(name, 0) * nest.strides[INPUT][name] for name in "ng")
        kernel_offset: Index = sum(origin.get(name, 0) * nest.strides[KERNEL][name] for name in "gf" if not nest.packed)
        for axis in (name for name in nest.summed if name != "c"):
            output = f"o{axis[1:]}"
            count = self.rows if output == nest.rows else self._width if output == nest.columns else 1
            self._taps[axis] = taps = nest.reach(axis).taps(origin[output], count, *block[axis])
            x_offset += taps.input * nest.strides[INPUT][f"i{axis[1:]}"]
            kernel_offset += taps.tap * self._kernel_strides[axis]
        loops = {name: block[name] if name == "c" else self._taps[name][2:] for name in nest.loops}
        pointers = self._vectors.at(x, x_offset), self._vectors.at(kernel, kernel_offset)
        columns = len(self._counts)
        compute = self._by_patterns if nest.unrolled else self._by_runs
        sums = compute(loops, pointers, [self._vectors.zero] * (nest.row_count * columns))
        return [sums[first : first + columns] for first in range(0, len(sums), columns)]

    def _by_patterns(self, loops: Mapping[str, Range], pointers: Sequence[Value], sums: Values) -> Values:
        """The tiles at the edges, and those between them, each have code of their own."""
        nest, patterns = self._nest, self._nest.patterns
        output, period = self._origin[nest.rows], nest.reach(nest.rows).period
        bodies = {
            pairs: functools.partial(self._some, loops, pointers, pairs, sums) for pairs in patterns.pairs.values()
        }
        cases = {kind: bodies[pairs] for kind, pairs in patterns.pairs.items()}
        return self._code.switch(patterns.kind(output // (nest.row_count * period), output % period), cases, cases[0])

    def _by_runs(self, loops: Mapping[str, Range], pointers: Sequence[Value], sums: Values) -> Values:
        """Near an edge only some rows read the input. The taps at which those are the same rows make one run."""
        nest, base = self._nest, self._nest.row_count + 1

        def dispatch(first: Index, end: Index, loops: Mapping[str, Range], sums: Values) -> Values:
            cases = {
                a * base + b: functools.partial(self._some, loops, pointers, [(0, row) for row in range(a, b)], sums)
                for a, b in nest.row_ranges
            }
            # An empty range may start or end anywhere.
            return self._code.switch(least(first, nest.row_count) * base + most(end, 0), cases, lambda: sums)

        if nest.rows[0] != "o" or not nest.reach(nest.rows).is_padded:
            return dispatch(0, self.rows, loops, sums)
        taps = self._taps[nest.row_taps]

        def run(step: Index, sums: Values) -> tuple[Index, Values]:
            first, end, stop = nest.reach(nest.rows).run(taps, step, self.rows)
            return stop, dispatch(first, end, {**loops, nest.row_taps: (step, stop)}, sums)

        return self._code.advance(taps.start, taps.stop, run, sums)

    def _some(self, loops: Mapping[str, Range], pointers: Sequence[Value], pairs: Pairs, sums: Values) -> Values:
        """The loops carry only the sums that they change."""
        if not pairs:
            return sums
        rows, columns = [row for _, row in pairs], len(self._counts)
        first, end = min(rows) * columns, (max(rows) + 1) * columns
        return [*sums[:first], *self._loop(list(loops.items()), pointers, pairs, sums[first:end], None), *sums[end:]]

    def _loop(
        self,
        loops: Sequence[tuple[str, Range]],
        pointers: Sequence[Value],
        pairs: Pairs,
        sums: Values,
        lanes: Range | None,
    ) -> Values:
        """`lanes` are those that may be read, if not all may."""
        nest, code = self._nest, self._code
        if not loops or (len(loops) == 1 and nest.unrolls_features):
            return self._products(pointers, pairs, sums, nest.problem.conv.inputs if loops else 1, lanes)
        (axis, (start, stop)), *inner = loops

        steps = [self._step(role, axis) for role in (INPUT, KERNEL)]

        def moved(index: Index) -> Values:
            return [self._vectors.at(pointer, index * step) for pointer, step in zip(pointers, steps, strict=True)]

        def plain(_: Index, at: Values, sums: Values, pairs: Pairs = pairs) -> Values:
            return self._loop(inner, at, pairs, sums, lanes)

        def walk(start: Index, stop: Index, body: _Body, sums: Values, each: int = 1) -> Values:
            def trip(index: Index, values: Values) -> Values:
                sums = body(index, values[:2], values[2:])
                after = (
                    self._vectors.at(pointer, code.hidden(step * each))
                    for pointer, step in zip(values[:2], steps, strict=True)
                )
                return [*after, *sums]

            return code.loop(start, stop, trip, [*moved(start), *sums], each)[2:]

        if nest.jam > 1 and axis == nest.row_taps and (pairs[0][1], pairs[-1][1] + 1) in nest.jammed_ranges:
            several = [(step, row) for step in range(nest.jam) for _, row in pairs]
            end, count = stop - most(stop - start, 0) % nest.jam, len(sums)
            copies = [*sums, *[self._vectors.zero] * count * (nest.copies - 1)]
            copies = walk(start, end, functools.partial(plain, pairs=several), copies, nest.jam)
            add = functools.partial(self._vectors.apply, "fadd")
            return walk(end, stop, plain, [functools.reduce(add, copies[first::count]) for first in range(count)])
        if axis == nest.vector:
            rest = (stop - start) % nest.lanes
            sums = walk(start, stop - rest, plain, sums, nest.lanes)
            is_left = least(rest, stop - start) > 0
            return code.branch(
                is_left, lambda: self._loop(inner, moved(stop - rest), pairs, sums, (0, rest)), lambda: sums
            )
        if nest.vector != f"o{axis[1:]}" or not (nest.reach(axis).is_padded or nest.reach(axis).period > 1):
            return walk(start, stop, plain, sums)

        def at_edge(index: Index, at: Values, sums: Values) -> Values:
            reach = nest.reach(axis)
            first, end = reach.rows(self._taps[axis].input + index * reach.input_step, self._width)
            cut = functools.partial(self._loop, inner, at, pairs, sums, (first, end))
            if nest.column_grid[nest.columns] == 1 and not nest.problem.is_kernel_gradient:
                return cut()
            return code.branch(end - first < self._width, cut, lambda: plain(index, at, sums))

        return walk(start, stop, at_edge, sums)

    def _products(
        self, pointers: Sequence[Value], pairs: Pairs, sums: Values, features: int, lanes: Range | None
    ) -> Values:
        nest, columns, rows = self._nest, len(self._counts), [row for _, row in pairs]
        first, count, sums = min(rows), (max(rows) + 1 - min(rows)) * columns, list(sums)
        if nest.unrolled or nest.jam > 1:
            # An input is used up before the next is loaded, while the kernel stays in registers.
            reach = nest.reach(nest.rows)
            pairs = sorted(pairs, key=lambda pair: pair[0] * reach.input_step + pair[1] * reach.row_step)
        terms = [_Term(c, *pair, column) for c in range(features) for pair in pairs for column in range(columns)]
        # LLVM would keep the inputs that the features of a group share, and spill them.
        each = len(terms) // (features if nest.vector == "g" and len(set(rows)) < len(rows) else 1)
        for start in range(0, len(terms), each):
            if start:
                self._code.forget_memory()
            x, kernel = (self._reader(role, pointer, terms, lanes) for role, pointer in enumerate(pointers))
            for term in terms[start : start + each]:
                place = ((term.row - first) * columns + term.column + term.step * count) % len(sums)
                sums[place] = self._vectors.multiply_add(x(term), kernel(term), sums[place])
        return sums

    def _reader(
        self, role: int, pointer: Value, terms: Sequence[_Term], lanes: Range | None
    ) -> Callable[[_Term], Value]:
        nest, vectors = self._nest, self._vectors
        steps = [
            self._step(role, axis) for axis in ("c", nest.row_taps if nest.unrolled or nest.jam > 1 else "c", nest.rows)
        ]
        steps.append(self._step(role, nest.columns) * nest.per_column)
        starts = {term: sum(index * step for index, step in zip(term, steps, strict=True)) for term in terms}
        counts = [nest.lanes] * len(self._counts) if nest.adds_lanes else self._counts
        if lanes and (role == INPUT or nest.adds_lanes):

            @functools.cache
            def masks(column: int) -> list[Value | None]:
                first, end = (lane - column * nest.lanes for lane in lanes)
                return vectors.strided_masks(self._step(role, nest.vector), counts[column], first, end)

            @functools.cache
            def masked(start: int, column: int) -> Value:
                return vectors.strided(
                    vectors.at(pointer, start), self._step(role, nest.vector), counts[column], masks(column)
                )

            return lambda term: masked(starts[term], 0 if nest.adds_lanes else term.column)
        is_panel = role == KERNEL and nest.packed
        patterns = [tuple(range(nest.lanes)) if is_panel else nest.lane_offsets(role, count) for count in counts]
        offsets = {term: tuple(start + offset for offset in patterns[term.column]) for term, start in starts.items()}
        reader = LoadCache(vectors, pointer, min(starts.values()), max(map(max, offsets.values())))
        return lambda term: reader.get(offsets[term])

    def _step(self, role: int, axis: str) -> int:
        if role == KERNEL:
            return self._kernel_strides[axis] * (self._nest.reach(axis).tap_step if axis[0] == "w" else 1)
        return self._nest.step(role, axis)
