"""The cost model of a direct convolution: how long a schedule takes to run on one core, and to compile.

Each estimate is a weighted sum of named *counts*, such as the number of shuffles or of bytes that miss a cache. This
file does the counting. `benchmarks/fit/kernels.py` fits a weight to each name (`kernels/cost_weights.py`), so a
name must not change without a new fit. In the names, "wide" means 512-bit vectors and "narrow" any others, and the
"second cache" is L2. A *step* is one multiply-add for each accumulator of a tile, and a *visit* is one tile's work on
one block of the reduction. The method `Schedule.step` is something else: the elements by which a tensor advances along
an axis.

`schedule.py` draws the loop nest and defines the other terms. In short:

- A *tile* is the rows x columns of results that are held in registers, and a *strip* is all tiles of the same columns.
- A *panel* is a packed copy of the weights of one strip and block.
- A *jammed* loop takes `jam_factor` taps in each trip. An *unrolled* schedule has no loop over the rows' taps at all.
- `axis[0]` is the kind of an axis, such as `o` for outputs and `w` for taps, and `axis[1:]` is its spatial dimension.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from hlopass.dialect_utils.tensor.sizes import ceil_div, round_up
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.conv.problem.work import Counts
from hlopass.passes.lib.cpu.codegen.footprint import count_input_reads
from hlopass.passes.lib.cpu.kernels.cost_weights import L1_BYTES, L2_BYTES, NARROW_WEIGHTS, weights_for
from hlopass.passes.lib.cpu.kernels.direct.schedule import (
    INPUT,
    KERNEL,
    RESULT,
    SUMS_IN_FLIGHT,
    Schedule,
    vector_axis_length,
)
from hlopass.passes.lib.cpu.kernels.direct.store import adjacent_lane_sums, stores_vectors
from hlopass.passes.lib.cpu.machine import Machine

_CACHE_LINE_BYTES = 64
# Addresses that are a multiple of this apart compete for a few sets of the L1 cache.
_CONFLICT_BYTES = 1024
_PAGE_BYTES = 4096
# The time of one multiply-add of vectors at the peak. Other models are scaled by these, so no fit moves them.
_PEAK_SECONDS = {"narrow": 1.473e-10, "wide": 2.328e-10}
# A CPU's prefetcher follows about this many sequential streams.
_PREFETCHED_STREAMS = 6
# The relative cost of a load that may cross a cache line, and of one that several shuffles share.
_UNALIGNED_LOAD = 1.7
_SHARED_LOAD = 0.4


def seconds(schedule: Schedule, machine: Machine, element_bytes: int) -> float:
    """Estimate how long the schedule runs on one core."""
    return weights_for(machine.bits).seconds(run_counts(schedule, machine, element_bytes))


def min_seconds(problem: Problem, vector_axis: str, lanes: int, element_bytes: int) -> float:
    """Return the time of the multiply-adds alone, which no schedule can beat.

    Lanes that stay empty along `vector_axis` count as work. If that is an empty string, all lanes are taken to be full.
    """
    conv = problem.conv
    reads = math.prod(map(count_input_reads, conv.windows))
    products = conv.batch * conv.groups * conv.inputs * conv.outputs * reads / lanes
    if vector_axis:
        length = vector_axis_length(problem, vector_axis)
        products *= round_up(length, lanes) / length
    return products * _PEAK_SECONDS[_width_name(lanes, element_bytes)]


def compile_seconds(schedule: Schedule) -> float:
    """Estimate how long it takes to generate and compile the schedule's code."""
    return NARROW_WEIGHTS.seconds(compile_counts(schedule))


def _width_name(lanes: int, element_bytes: int) -> str:
    """Return the word for a vector width in the names of counts. 512-bit vectors have weights of their own."""
    return "wide" if lanes * element_bytes == 64 else "narrow"


class _AverageTile(NamedTuple):
    """The mean of a schedule's tiles, which differ at the edges of the result and near padding."""

    rows: float
    """The rows that are computed in a step."""
    columns: float
    """The registers in each row."""
    trips: dict[str, float]
    """The trips along each axis of the reduction, in all blocks together."""
    masked_share: float
    """The share of the innermost trips that need a mask."""
    unrolled_share: float
    """The share of the rows' taps that run in unrolled or jammed code."""


def run_counts(schedule: Schedule, machine: Machine, element_bytes: int) -> Counts:
    """Yield the counts that make up the schedule's running time. A name may occur more than once."""
    tile = _average_tile(schedule)
    tiles = schedule.tile_count * schedule.strip_count
    steps = tiles * math.prod(tile.trips.values())
    for name, count in _step_counts(schedule, machine, element_bytes, tile):
        yield f"step: {name}", steps * count
    visits = tiles * schedule.block_count
    yield from _loop_counts(schedule, tile, visits)
    registers = visits * tile.rows * tile.columns
    name, count = _store_count(schedule, registers)
    yield name, count
    # A tile's rows may fall into the same sets of the cache, or each fill only a part of a line of the result.
    row_bytes = schedule.step(RESULT, schedule.row_axis) * element_bytes
    yield "store: rows that collide", count if row_bytes and row_bytes % _CONFLICT_BYTES == 0 else 0
    is_partial = schedule.tile_width * element_bytes < _CACHE_LINE_BYTES <= row_bytes
    yield "store: parts of lines", count if is_partial else 0
    yield from _memory_counts(schedule, element_bytes, tile)
    yield "call", 1


def _loop_counts(schedule: Schedule, tile: _AverageTile, visits: int) -> Counts:
    """Yield the overhead of starting the visits, and of entering the loops in them."""
    yield "tile: visits", visits
    yield "tile: dimensions", visits * schedule.problem.conv.rank

    # Near padding, a visit splits the rows' taps into several runs, each with a loop nest of its own.
    row_taps = schedule.row_tap_axis
    runs = 1.0
    if schedule.row_axis[0] == "o" and not schedule.is_unrolled and schedule.row_ranges:
        # Each range of rows but the full one adds about one run, which is averaged over the tiles and the blocks.
        runs += (len(schedule.row_ranges) - 1) / schedule.tile_grid[schedule.row_axis] / schedule.block_grid[row_taps]
        yield "tile: runs", visits * runs

    # Go inwards through the loops. Each is entered once for every trip of the loop around it.
    entries = visits * runs
    jammed_entries = 0.0
    # Unrolled features are the innermost axis, and are no loop.
    loop_axes = schedule.loop_axes[:-1] if schedule.unrolls_features else schedule.loop_axes
    for axis in loop_axes:
        yield "tile: loops", entries if schedule.block_shape[axis] > 1 else 0
        trips = tile.trips[axis] / schedule.block_grid[axis]
        if axis == row_taps:
            trips /= runs
            if schedule.jam_factor > 1:
                jammed_entries += entries
        entries *= max(1, trips)
    yield "tile: innermost trips", entries / schedule.jam_factor
    yield "tile: jammed loops", jammed_entries


def _store_count(schedule: Schedule, registers: float) -> tuple[str, float]:
    """Return the count for storing so many accumulators, in whichever way `store.py` does it for this schedule."""
    if adjacent_lane_sums(schedule):
        return "store: sums of lanes, together", registers
    if schedule.reduces_lanes:
        return "store: sums of lanes", registers
    if stores_vectors(schedule):
        return "store: vectors", registers
    return "store: elements", registers * min(schedule.lanes, schedule.length(schedule.column_axis))


def _memory_counts(schedule: Schedule, element_bytes: int, tile: _AverageTile) -> Counts:
    """Yield the bytes that are packed and moved. Bytes count again for each slow pattern of access that they meet."""
    problem = schedule.problem
    input_bytes, weight_bytes, result_bytes = (element_bytes * problem.count(order) for order in problem.orders)
    if schedule.is_packed:
        packing = "copied" if schedule.strides[KERNEL]["f"] == 1 else "transposed"
        yield f"panel: {packing}", schedule.chunk_count * weight_bytes

    buffers = input_bytes, weight_bytes, result_bytes * schedule.parts
    yield "bytes", sum(buffers)
    yield "bytes: far", sum(size for size in buffers if size > L2_BYTES)
    # Every block of the reduction passes over the result.
    yield "bytes: result again", result_bytes * schedule.block_count if result_bytes > L1_BYTES else 0

    activation_bytes = input_bytes + result_bytes
    rows_are_examples = schedule.row_axis == "n" and not problem.is_kernel_gradient
    yield "bytes: of several examples", activation_bytes if rows_are_examples else 0

    # With several strips, each uses only a part of every stretch of memory that it passes over.
    has_strips = schedule.strip_grid[schedule.column_axis] > 1
    reads_in_strips = has_strips and problem.is_kernel_gradient and schedule.vector_axis == "g"
    yield "bytes: in strips", input_bytes + weight_bytes if reads_in_strips else 0

    # Rows in different cache lines are separate streams, of which the CPU prefetches only a few.
    rows_are_apart = schedule.step(INPUT, schedule.row_axis) * element_bytes >= _CACHE_LINE_BYTES
    streams = tile.rows if rows_are_apart and not schedule.is_unrolled else 0
    extra_streams = max(0, streams - _PREFETCHED_STREAMS)
    yield "bytes: in many streams", activation_bytes * extra_streams if activation_bytes > L2_BYTES else 0
    yield "bytes: result in strips", result_bytes if has_strips and result_bytes > L2_BYTES else 0


def emitted_products(schedule: Schedule) -> int:
    """Return about how many multiply-add instructions the schedule's code contains."""
    if schedule.is_unrolled:
        # Each distinct kind of tile has code for every pair of a tap and a row that reads the input.
        rows = sum(map(len, set(schedule.patterns.pairs.values())))
    else:
        rows = sum(end - first for first, end in schedule.row_ranges)
    rows += sum(schedule.jam_factor * end for _, end in schedule.jammed_ranges)
    products = rows * _emitted_columns(schedule)
    if schedule.unrolls_features:
        products *= schedule.problem.conv.inputs
    # Vectors along a spatial axis need a second version of the code, with masks.
    return 2 * products if schedule.vector_axis[0] in "ow" else products


def _emitted_columns(schedule: Schedule) -> int:
    """Return the registers in a tile's row, summed over the widths of strip that have code of their own."""
    return sum(ceil_div(width, schedule.columns_per_register) for width in schedule.strip_widths)


def compile_counts(schedule: Schedule) -> Counts:
    """Yield the counts that make up the schedule's compile time."""
    # Each case of a tile's switch is a loop nest of its own.
    cases = len(set(schedule.patterns.pairs.values()) if schedule.is_unrolled else schedule.row_ranges)
    cases += len(schedule.jammed_ranges)
    columns = _emitted_columns(schedule)
    widths = len(schedule.strip_widths)
    loops = sum(schedule.block_shape[axis] > 1 for axis in schedule.loop_axes)
    adds_to_result = schedule.block_count > schedule.parts
    transposes_weights = schedule.is_packed and schedule.strides[KERNEL]["f"] > 1
    yield "compile", 1
    yield f"compile: products along {schedule.vector_axis[0]}", emitted_products(schedule)
    yield "compile: carried sums", cases * schedule.row_count * columns * loops
    yield "compile: loops", cases * widths * loops
    yield "compile: stores", schedule.row_count * columns * (2 if adds_to_result else 1)
    yield "compile: transposition", schedule.lanes * widths if transposes_weights else 0


def _average_tile(schedule: Schedule) -> _AverageTile:
    """Return the mean size of the schedule's tiles, and the mean trips of their loops."""
    conv = schedule.problem.conv
    row_axis = schedule.row_axis
    column_axis = schedule.column_axis
    rows = schedule.length(row_axis) / schedule.tile_grid[row_axis]
    columns = ceil_div(schedule.length(column_axis), schedule.columns_per_register) / schedule.strip_grid[column_axis]

    # Start from the taps that one output uses. The floor keeps a window that reads only padding from dividing by zero.
    trips = {
        f"w{dimension}": max(count_input_reads(window) / window.output, 1e-3)
        for dimension, window in enumerate(conv.windows)
    }
    trips["c"] = conv.inputs

    masked_share = 0.0
    for axis in (row_axis, column_axis):
        if axis[0] != "o":
            continue
        # A tile visits every tap that any of its outputs uses, which near padding is more than each of them needs.
        footprint = schedule.footprint(axis)
        window = footprint.window
        tap_axis = f"w{axis[1:]}"
        outputs = rows if axis == row_axis else min(schedule.tile_width, footprint.phase_length)
        extra_taps = (outputs - 1) * footprint.row_step / footprint.input_step
        used = trips[tap_axis]
        visited = max(used, min(window.taps / footprint.tap_step, used + extra_taps))
        trips[tap_axis] = visited
        if axis == row_axis:
            # Rows that would read padding are left out, while lanes that would are masked.
            rows *= used / visited
        else:
            padded_taps = (max(window.low, 0) + max(window.high, 0)) / window.kernel_dilation
            # Two rough bounds apply: the taps that reach padding, spread over the strips, and the taps during which a
            # tile crosses either of the input's two edges.
            masked_share = min(1, padded_taps / window.taps / schedule.strip_grid[axis], 2 * (extra_taps + 1) / visited)

    if schedule.reduces_lanes:
        # That axis advances a vector at a time, and the last vector of each block may need a mask.
        blocks = schedule.block_grid[schedule.vector_axis]
        block_length = trips[schedule.vector_axis] / blocks
        vectors = math.ceil(block_length / schedule.lanes)
        trips[schedule.vector_axis] = vectors * blocks
        masked_share = 1 / vectors if block_length % schedule.lanes > 0 else 0.0

    unrolled_share = float(schedule.is_unrolled)
    if schedule.jam_factor > 1:
        # The jammed loop takes whole multiples of its factor, from the taps at which no row reads padding.
        blocks = schedule.block_grid[schedule.row_tap_axis]
        taps = max(1, trips[schedule.row_tap_axis] / blocks)
        edge_taps = (len(schedule.row_ranges) - len(schedule.jammed_ranges)) / schedule.tile_grid[row_axis] / blocks
        unrolled_share = max(0, round(taps - edge_taps) // schedule.jam_factor * schedule.jam_factor / taps)
    return _AverageTile(rows, columns, trips, masked_share, min(unrolled_share, 1))


def _vectors_per_step(schedule: Schedule, role: int, tile: _AverageTile) -> float:
    """Return how many distinct vectors of an operand one step needs."""
    # An operand that lacks the rows' or the columns' axis is loaded once for all of them.
    extents = (tile.rows, schedule.row_axis), (tile.columns, schedule.column_axis)
    count = math.prod(extent for extent, axis in extents if schedule.step(role, axis))
    if role == INPUT and (schedule.is_unrolled or schedule.jam_factor > 1):
        # Taps that are unrolled together load each input once: 4 rows and 3 taps need 6 inputs, and not 12.
        footprint = schedule.footprint(schedule.row_axis)
        taps = tile.trips[schedule.row_tap_axis] if schedule.is_unrolled else schedule.jam_factor
        span = (tile.rows - 1) * footprint.row_step + (taps - 1) * footprint.input_step + 1
        distinct_inputs = span / math.gcd(footprint.row_step, footprint.input_step)
        count *= 1 - tile.unrolled_share * max(0, 1 - distinct_inputs / (tile.rows * taps))
    return count


def _step_counts(
    schedule: Schedule, machine: Machine, element_bytes: int, tile: _AverageTile
) -> Iterator[tuple[str, float]]:
    """Yield the counts of one step of an average tile."""
    problem = schedule.problem
    lanes = schedule.lanes
    block_terms = math.prod(schedule.block_sizes)
    has_plain_loop = not schedule.is_unrolled and schedule.jam_factor == 1

    # Count the instructions that bring each operand into registers.
    broadcasts = loads = shuffles = 0.0
    # This is how many indices of the vector's axis one vector holds.
    indices = lanes
    if not schedule.reduces_lanes:
        indices = min(schedule.columns_per_register, schedule.length(schedule.column_axis))
    has_aligned_axis = (
        schedule.vector_axis[0] not in "ow" and vector_axis_length(problem, schedule.vector_axis) % lanes == 0
    )
    for role in (INPUT, KERNEL):
        count = _vectors_per_step(schedule, role, tile)
        is_panel = role == KERNEL and schedule.is_packed
        offsets = tuple(range(lanes)) if is_panel else schedule.lane_offsets(role, indices)
        # The offsets rise, so the last one tells how far apart the lanes' elements lie. If it is 0, they are all one.
        if offsets[-1] == 0:
            broadcasts += count
            continue
        loads_per_vector = offsets[-1] // lanes + 1
        is_gathered = offsets != tuple(range(len(offsets)))
        load_cost = count * loads_per_vector
        if not is_panel and not has_aligned_axis:
            load_cost *= _UNALIGNED_LOAD
        if is_gathered and schedule.vector_axis == "g" and (schedule.unrolls_features or schedule.row_axis == "n"):
            load_cost *= _SHARED_LOAD
        loads += load_cost
        if is_gathered:
            shuffles += count * max(1, loads_per_vector - 1)
        if role == INPUT or schedule.reduces_lanes:
            name = "masked loads" if machine.has_masks else "loads lane by lane"
            yield name, tile.masked_share * count * loads_per_vector
        if role == INPUT and schedule.row_axis == "n" and not problem.is_kernel_gradient:
            yield "loads of several examples", count * loads_per_vector
        if not machine.has_masks and not is_panel and len(offsets) < lanes:
            yield "loads lane by lane", count / 4
        step_bytes = count * lanes * element_bytes
        if role == KERNEL and block_terms * step_bytes > L1_BYTES:
            is_scattered = not schedule.is_packed and schedule.strip_grid[schedule.column_axis] > 1
            yield "scattered bytes of the second cache" if is_scattered else "bytes of the second cache", step_bytes
        if role == KERNEL and not is_panel:
            # Weights that are read in place, at a distance, take up whole cache lines, and only a few of the sets.
            distance = schedule.step(KERNEL, schedule.loop_axes[-1]) * element_bytes
            held_bytes = block_terms * max(step_bytes, math.gcd(distance, _PAGE_BYTES) if distance > step_bytes else 0)
            yield "weights that collide in the first cache", count if held_bytes > L1_BYTES else 0
            yield "weights that collide in the second cache", count if held_bytes > L2_BYTES else 0

    # Count the stalls that the input's strides cause.
    inner_axis = schedule.loop_axes[-1]
    for axis in (schedule.row_axis, inner_axis):
        distance = schedule.step(INPUT, axis) * element_bytes
        name = "rows that collide" if axis == schedule.row_axis else "steps that collide"
        yield name, tile.rows if distance > 0 and distance % _CONFLICT_BYTES == 0 else 0
    yield "far steps", has_plain_loop and schedule.step(INPUT, inner_axis) * element_bytes >= _CACHE_LINE_BYTES
    products = tile.rows * tile.columns
    if problem.is_kernel_gradient:
        # Each step brings in a new cache line of each operand, or several of the input if its vectors are along the
        # batch. A small tile has too few multiply-adds to hide that.
        input_bytes = max(schedule.tile_width * element_bytes if schedule.vector_axis == "n" else 0, _CACHE_LINE_BYTES)
        new_bytes = sum(
            min(schedule.step(role, inner_axis) * element_bytes, line_bytes)
            for role, line_bytes in ((INPUT, input_bytes), (KERNEL, _CACHE_LINE_BYTES))
        )
        yield "starved", max(0, new_bytes / 16 - products) if block_terms * new_bytes > L1_BYTES else 0

    # The busiest unit of the core bounds a step: multiply-adds, loads, shuffles, or the latency of the accumulators.
    width = _width_name(lanes, element_bytes)
    latency = SUMS_IN_FLIGHT / (1 + (schedule.accumulator_copies - 1) * tile.unrolled_share)
    load_slots = loads + broadcasts * (0.5 if width == "wide" else 1)
    yield f"bound, {width}", max(products, load_slots, shuffles, latency / 2)
    # Loads hide behind the multiply-adds only while they are far fewer. So do bytes that come from the L2 cache.
    yield "exposed loads", max(0, load_slots + shuffles - 0.7 * products)
    if problem.is_kernel_gradient:
        yield "exposed loads in a kernel gradient", max(0, load_slots + shuffles - 0.7 * products)
        yield "few products in a kernel gradient", max(0, 12 - products)

    # Accumulators and weights stay in registers. A plain loop that broadcasts its input needs the fewest others.
    taps_in_registers = tile.trips[schedule.row_tap_axis] if schedule.is_unrolled else schedule.jam_factor
    live_registers = schedule.column_count * (schedule.row_count + taps_in_registers)
    temporaries = 2 if schedule.vector_axis == "f" and has_plain_loop else 4
    yield "spills", products * max(0, live_registers + temporaries - machine.registers)
    if schedule.is_unrolled:
        # The rows' inputs must then stay in the cache from one trip to the next.
        distance = schedule.step(INPUT, schedule.row_axis) * element_bytes
        yield "unrolled rows that collide", load_slots if distance and distance % (_CONFLICT_BYTES // 2) == 0 else 0
        yield "unrolled shuffles", shuffles
    yield "latency", max(0, latency - products)
    if schedule.jam_factor > 1:
        # The taps of one trip add to the same few accumulators, one after the other.
        yield "jammed products", tile.unrolled_share * products
        yield "jammed latency", tile.unrolled_share * max(0, SUMS_IN_FLIGHT + 2 - products)
    yield "masks", tile.masked_share * tile.columns
    yield f"products, {width}", products
    yield f"loads, {width}", loads
    yield "broadcasts", broadcasts
    yield f"shuffles, {width}", shuffles
