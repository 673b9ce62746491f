"""Emit the multiply-adds of one tile of a direct convolution, over one block of the reduction.

`kernel.py` calls this for each tile, and hands the sums to `store.py`. A *tile* is a small 2-D piece of the result
that is summed in registers. Each of its rows is a few vector registers, which together hold its columns. `schedule.py`
draws the whole loop nest, and defines blocks, strips and the names of the axes. An operand's *role* is `INPUT` or
`KERNEL` (the weights), which is also its index in every pair of `pointers` here.

Padding is never loaded. Rows that would read it are left out, by a switch over the possible sets of rows, each of which
has a loop nest of its own. Lanes that would read it are masked, so they multiply a zero. `codegen/footprint.py` does
the arithmetic for both. A loop over taps counts *steps*, which skip the taps that fall on the holes of a dilation.

The accumulators are a flat list, row by row: row `r` and register `c` of a tile with 2 registers is at `2 * r + c`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from hlopass.passes.lib.cpu.codegen.code import Index, Value, Values, index_max, index_min
from hlopass.passes.lib.cpu.codegen.footprint import TapRange
from hlopass.passes.lib.cpu.codegen.vectors import LoadCache, VectorBuilder
from hlopass.passes.lib.cpu.kernels.direct.panel import BlockBounds
from hlopass.passes.lib.cpu.kernels.direct.schedule import INPUT, KERNEL, Schedule

# What the body of the innermost loop computes, as pairs of a step along the rows' taps and a row. The step is relative
# to the loop's own, so it is always 0 unless those taps are unrolled, fully or by unroll-and-jam ("jammed").
_StepsAndRows = Sequence[tuple[int, int]]
_Bounds = tuple[Index, Index]
# The body of a loop. It takes the index, the two operands' pointers at that index and the sums, and gives the new sums.
_LoopBody = Callable[[Index, Values, Values], Values]


class _Product(NamedTuple):
    """One multiply-add in the body of the innermost loop, by its indices relative to that body's pointers."""

    feature: int
    step: int
    row: int
    column: int
    """The register within the row."""


class DirectTile:
    """Emits the code of the tile whose first element is at `origin` in the result, and which has `width` columns.

    `weight_strides` are those of the memory that the weights are read from, which may be a panel.
    """

    def __init__(
        self,
        schedule: Schedule,
        vectors: VectorBuilder,
        weight_strides: Mapping[str, int],
        origin: Mapping[str, Index],
        width: int,
    ) -> None:
        self._schedule = schedule
        self._vectors = vectors
        self._code = vectors.code
        self._weight_strides = weight_strides
        self._origin = origin
        self._width = width
        # How many columns each register of a row holds. The last may not be full.
        per_register = schedule.columns_per_register
        self._register_widths = [min(per_register, width - first) for first in range(0, width, per_register)]
        self._tap_ranges: dict[str, TapRange] = {}

        row_axis = schedule.row_axis
        self.rows: Index = schedule.row_count
        """How many of the tile's rows exist. The last tile along the rows' axis may be short."""
        if row_axis[0] == "o":
            self.rows = schedule.footprint(row_axis).existing_rows(origin[row_axis], schedule.row_count)
        elif len(schedule.row_ranges) > 1:
            # These rows have no padding, so a second range can only be that of a short last tile.
            self.rows = index_min(schedule.row_count, schedule.problem.sizes[row_axis] - origin[row_axis])

    def accumulate(self, x: Value, weights: Value, block: BlockBounds) -> list[Values]:
        """Emit the products of one block, and return the accumulators of each row.

        `x` points to the start of the input, and `weights` is what `WeightPanel.prepare` returned.
        """
        schedule = self._schedule
        origin = self._origin
        x_offset: Index = sum(origin.get(axis, 0) * schedule.strides[INPUT][axis] for axis in "ng")
        weight_offset: Index = 0
        # A panel holds only this tile's group and output features, so it needs no such offset.
        if not schedule.is_packed:
            weight_offset = sum(origin.get(axis, 0) * schedule.strides[KERNEL][axis] for axis in "gf")

        # Narrow the block's taps to those at which the tile reads the input, and move both pointers to step 0.
        # That step may be in the padding, in which case its loop starts at a later one.
        tile_shape = {schedule.column_axis: self._width, schedule.row_axis: self.rows}
        bounds = {"c": block["c"]}
        for axis in schedule.reduction_axes:
            if axis == "c":
                continue
            output_axis = f"o{axis[1:]}"
            taps = schedule.footprint(axis).taps(origin[output_axis], tile_shape.get(output_axis, 1), *block[axis])
            self._tap_ranges[axis] = taps
            bounds[axis] = taps.start, taps.stop
            x_offset += taps.input * schedule.strides[INPUT][f"i{axis[1:]}"]
            weight_offset += taps.tap * self._weight_strides[axis]
        loops = {axis: bounds[axis] for axis in schedule.loop_axes}
        pointers = self._vectors.at(x, x_offset), self._vectors.at(weights, weight_offset)

        columns = len(self._register_widths)
        emit_switch = self._switch_on_pattern if schedule.is_unrolled else self._switch_on_row_range
        sums = emit_switch(loops, pointers, [self._vectors.zero] * (schedule.row_count * columns))
        return [sums[first : first + columns] for first in range(0, len(sums), columns)]

    def _switch_on_pattern(self, loops: Mapping[str, _Bounds], pointers: Sequence[Value], sums: Values) -> Values:
        """Emit the tile with its rows' taps unrolled: one case for interior tiles, and one for each kind of edge.

        A case's *pattern* is the list of the (step, row) pairs that read the input and not its padding.
        """
        schedule = self._schedule
        patterns = schedule.patterns
        # Kinds of tile that have the same pairs get the same callback, and so share their code.
        bodies = {
            pairs: functools.partial(self._emit_case, loops, pointers, pairs, sums) for pairs in patterns.pairs.values()
        }
        cases = {kind: bodies[pairs] for kind, pairs in patterns.pairs.items()}
        output = self._origin[schedule.row_axis]
        period = schedule.footprint(schedule.row_axis).period
        # With an input dilation, a tile's rows are `period` outputs apart, so that many phases of tiles interleave.
        tile_in_phase = output // (schedule.row_count * period)
        phase = output % period
        kind = patterns.kind(tile_in_phase, phase)
        # Every kind has a case, so any of them can be the default.
        return self._code.switch(kind, cases, cases[0])

    def _switch_on_row_range(self, loops: Mapping[str, _Bounds], pointers: Sequence[Value], sums: Values) -> Values:
        """Emit the tile with a loop over its rows' taps: one case for each range of rows that may read the input.

        With padding, an outer loop splits those taps into runs, during each of which the range stays the same.
        """
        schedule = self._schedule
        # A range is encoded as `first * radix + end`.
        radix = schedule.row_count + 1

        def dispatch(first_row: Index, end_row: Index, loops: Mapping[str, _Bounds], sums: Values) -> Values:
            cases = {}
            for first, end in schedule.row_ranges:
                pairs = [(0, row) for row in range(first, end)]
                cases[first * radix + end] = functools.partial(self._emit_case, loops, pointers, pairs, sums)
            # An empty range may start or end anywhere. Clamping keeps its key from colliding with a real one.
            key = index_min(first_row, schedule.row_count) * radix + index_max(end_row, 0)
            return self._code.switch(key, cases, lambda: sums)

        if schedule.row_axis[0] != "o" or not schedule.footprint(schedule.row_axis).is_padded:
            return dispatch(0, self.rows, loops, sums)
        taps = self._tap_ranges[schedule.row_tap_axis]

        def emit_run(step: Index, sums: Values) -> tuple[Index, Values]:
            run = schedule.footprint(schedule.row_axis).run_from(taps, step, self.rows)
            run_loops = {**loops, schedule.row_tap_axis: (step, run.end_step)}
            return run.end_step, dispatch(run.first_row, run.end_row, run_loops, sums)

        return self._code.while_below(taps.start, taps.stop, emit_run, sums)

    def _emit_case(
        self, loops: Mapping[str, _Bounds], pointers: Sequence[Value], pairs: _StepsAndRows, sums: Values
    ) -> Values:
        """Emit the loop nest of one case of the switch. Its loops carry only the sums of the rows that it changes."""
        if not pairs:
            return sums
        rows = [row for _, row in pairs]
        columns = len(self._register_widths)
        first = min(rows) * columns
        end = (max(rows) + 1) * columns
        changed = self._emit_loops(list(loops.items()), pointers, pairs, sums[first:end], None)
        return [*sums[:first], *changed, *sums[end:]]

    def _emit_loops(
        self,
        loops: Sequence[tuple[str, _Bounds]],
        pointers: Sequence[Value],
        pairs: _StepsAndRows,
        sums: Values,
        valid_lanes: _Bounds | None,
    ) -> Values:
        """Emit the first of `loops`, with the others nested in it, and return the new sums.

        `valid_lanes` is the range of lanes that may be loaded, counted across a row's registers. None means all.
        """
        schedule = self._schedule
        code = self._code
        if not loops:
            return self._emit_products(pointers, pairs, sums, 1, valid_lanes)
        if len(loops) == 1 and schedule.unrolls_features:
            return self._emit_products(pointers, pairs, sums, schedule.problem.conv.inputs, valid_lanes)
        (axis, (start, stop)), *inner_loops = loops
        emit_loop = functools.partial(self._emit_pointer_loop, axis, pointers)

        def plain_body(_: Index, at: Values, sums: Values, pairs: _StepsAndRows = pairs) -> Values:
            return self._emit_loops(inner_loops, at, pairs, sums, valid_lanes)

        row_range = pairs[0][1], pairs[-1][1] + 1
        if axis == schedule.row_tap_axis and row_range in schedule.jammed_ranges:
            # Take `jam_factor` taps per trip, add up the copies of the accumulators, and then take the leftover taps.
            # A small tile has several copies, one after another, so that a multiply-add need not wait for the last.
            jammed_pairs = [(step, row) for step in range(schedule.jam_factor) for _, row in pairs]
            jammed_body = functools.partial(plain_body, pairs=jammed_pairs)
            jammed_stop = stop - index_max(stop - start, 0) % schedule.jam_factor
            count = len(sums)
            copies = sums + [self._vectors.zero] * (count * (schedule.accumulator_copies - 1))
            copies = emit_loop(start, jammed_stop, jammed_body, copies, schedule.jam_factor)
            add = functools.partial(self._vectors.apply, "fadd")
            sums = [functools.reduce(add, copies[index::count]) for index in range(count)]
            return emit_loop(jammed_stop, stop, plain_body, sums)

        if axis == schedule.vector_axis:
            # The lanes run along this axis, so take whole vectors, and then a masked one for the remainder.
            remainder = (stop - start) % schedule.lanes
            sums = emit_loop(start, stop - remainder, plain_body, sums, schedule.lanes)

            def masked_tail() -> Values:
                at = self._advanced(pointers, axis, stop - remainder)
                return self._emit_loops(inner_loops, at, pairs, sums, (0, remainder))

            # An empty range may have `stop < start`, and then its remainder may still be positive.
            has_tail = index_min(remainder, stop - start) > 0
            return code.branch(has_tail, masked_tail, lambda: sums)

        # Any other loop needs masks only if the lanes run along output positions, and it runs over their taps.
        if schedule.vector_axis != f"o{axis[1:]}":
            return emit_loop(start, stop, plain_body, sums)
        footprint = schedule.footprint(axis)
        if not footprint.is_padded and footprint.period == 1:
            return emit_loop(start, stop, plain_body, sums)

        # These are the taps of the lanes' own dimension, and at some of them some lanes fall outside the input.
        def edge_body(step: Index, at: Values, sums: Values) -> Values:
            first_input = self._tap_ranges[axis].input + step * footprint.input_step
            # The footprint calls a tile's outputs along its dimension rows. Here they are the lanes.
            first, end = footprint.rows_in_bounds(first_input, self._width)
            masked = functools.partial(self._emit_loops, inner_loops, at, pairs, sums, (first, end))
            if schedule.strip_grid[schedule.column_axis] == 1 and not schedule.problem.is_kernel_gradient:
                # The only strip touches both edges, so an unmasked version would seldom run. A kernel gradient has far
                # more taps than outputs, so most of its steps need no mask even then.
                return masked()
            return code.branch(end - first < self._width, masked, lambda: plain_body(step, at, sums))

        return emit_loop(start, stop, edge_body, sums)

    def _emit_pointer_loop(
        self,
        axis: str,
        pointers: Sequence[Value],
        start: Index,
        stop: Index,
        body: _LoopBody,
        sums: Values,
        step: int = 1,
    ) -> Values:
        """Emit a loop along `axis` that carries both operands' pointers beside the sums. `pointers` are for index 0.

        The index advances by `step` on each trip. The pointers' increments are opaque to LLVM, to save compile time.
        """

        def trip(index: Index, carried: Values) -> Values:
            at = carried[:2]
            new_sums = body(index, at, carried[2:])
            next_pointers = [
                self._vectors.at(pointer, self._code.opaque(self._step(role, axis) * step))
                for role, pointer in enumerate(at)
            ]
            return [*next_pointers, *new_sums]

        return self._code.loop(start, stop, trip, [*self._advanced(pointers, axis, start), *sums], step)[2:]

    def _advanced(self, pointers: Sequence[Value], axis: str, index: Index) -> Values:
        """Return the pointers to the input and the weights, moved by `index` steps along `axis`."""
        return [self._vectors.at(pointer, index * self._step(role, axis)) for role, pointer in enumerate(pointers)]

    def _emit_products(
        self, pointers: Sequence[Value], pairs: _StepsAndRows, sums: Values, features: int, valid_lanes: _Bounds | None
    ) -> Values:
        """Emit the body of the innermost loop: a multiply-add for each of `features`, each pair and each register."""
        schedule = self._schedule
        columns = len(self._register_widths)
        rows = [row for _, row in pairs]
        first_row = min(rows)
        # `sums` starts at `first_row`. In a jammed loop it may hold several copies of the accumulators.
        sums_per_copy = (max(rows) + 1 - first_row) * columns
        copy_count = len(sums) // sums_per_copy
        if schedule.is_unrolled or schedule.jam_factor > 1:
            # Go in the order of the inputs, so that each is used up before the next is loaded. The weights stay in
            # registers.
            footprint = schedule.footprint(schedule.row_axis)
            pairs = sorted(pairs, key=lambda pair: pair[0] * footprint.input_step + pair[1] * footprint.row_step)
        products = [
            _Product(feature, step, row, column)
            for feature in range(features)
            for step, row in pairs
            for column in range(columns)
        ]

        # With lanes along the groups, all input features are shuffled out of the same loads. With several taps, LLVM
        # would keep all those loads alive and spill them. So each feature's products are then a batch with loads of its
        # own, behind a barrier. A row occurs in `pairs` once for each of its taps.
        has_several_taps = len(set(rows)) < len(rows)
        batch_size = len(products) // features if schedule.vector_axis == "g" and has_several_taps else len(products)
        sums = list(sums)
        for start in range(0, len(products), batch_size):
            if start:
                self._code.compiler_barrier()
            load_input = self._loader(INPUT, pointers[INPUT], products, valid_lanes)
            load_weights = self._loader(KERNEL, pointers[KERNEL], products, valid_lanes)
            for product in products[start : start + batch_size]:
                # Successive steps take turns on the copies of the accumulators, if there are several.
                copy = product.step % copy_count
                index = copy * sums_per_copy + (product.row - first_row) * columns + product.column
                sums[index] = self._vectors.multiply_add(load_input(product), load_weights(product), sums[index])
        return sums

    def _loader(
        self, role: int, pointer: Value, products: Sequence[_Product], valid_lanes: _Bounds | None
    ) -> Callable[[_Product], Value]:
        """Return a function that gives an operand's vector for one of `products`, and emits each load only once."""
        schedule = self._schedule
        vectors = self._vectors
        has_several_steps = schedule.is_unrolled or schedule.jam_factor > 1
        feature_step = self._step(role, "c")
        tap_step = self._step(role, schedule.row_tap_axis) if has_several_steps else 0
        row_step = self._step(role, schedule.row_axis)
        column_step = self._step(role, schedule.column_axis) * schedule.columns_per_register
        # The offset from `pointer` of each product's first lane, in elements.
        starts = {
            product: product.feature * feature_step
            + product.step * tap_step
            + product.row * row_step
            + product.column * column_step
            for product in products
        }
        # How many indices of the vector's axis each register of a row holds.
        counts = [schedule.lanes] * len(self._register_widths) if schedule.reduces_lanes else self._register_widths

        # The weights need a mask only if they too run along the lanes.
        if valid_lanes and (role == INPUT or schedule.reduces_lanes):
            lane_step = self._step(role, schedule.vector_axis)

            @functools.cache
            def masks(column: int) -> list[Value | None]:
                first, end = (lane - column * schedule.lanes for lane in valid_lanes)
                return vectors.strided_masks(lane_step, counts[column], first, end)

            @functools.cache
            def masked_load(start: int, column: int) -> Value:
                return vectors.load_strided(vectors.at(pointer, start), lane_step, counts[column], masks(column))

            # If the lanes are added up, all registers of a row have the same lanes, and so the same masks.
            return lambda product: masked_load(starts[product], 0 if schedule.reduces_lanes else product.column)

        if role == KERNEL and schedule.is_packed:
            # A panel's rows are padded to whole vectors.
            lane_offsets = [tuple(range(schedule.lanes))] * len(counts)
        else:
            lane_offsets = [schedule.lane_offsets(role, count) for count in counts]
        offsets = {
            product: tuple(start + offset for offset in lane_offsets[product.column])
            for product, start in starts.items()
        }
        last_offset = max(max(of_product) for of_product in offsets.values())
        cache = LoadCache(vectors, pointer, min(starts.values()), last_offset)
        return lambda product: cache.get(offsets[product])

    def _step(self, role: int, axis: str) -> int:
        """Return how many elements an operand's pointer moves for one step along `axis`.

        This is `Schedule.step`, except that the weights may be read from a panel, or backwards.
        """
        if role == KERNEL:
            return self._weight_strides[axis] * (self._schedule.footprint(axis).tap_step if axis[0] == "w" else 1)
        return self._schedule.step(role, axis)
