"""List the schedules that are worth considering for a convolution, and choose among them by their estimated cost.

`targets/cpu/direct_lowering.py` drives the search, because it also knows what transposing an operand costs:

1. `merge_dimensions` simplifies the problem.
2. `vector_axes` lists the axes that could run along the lanes, and `lanes_for` gives each a vector width.
3. `candidate_layouts` lists the layouts of the three tensors in which such vectors can be loaded.
4. `best_schedule` tries tile shapes for one axis and layout. Heuristics, and no search, then size blocks and tasks.

`schedule.py` draws the loop nest and defines the terms. In short:

- A *tile* is the rows x columns of the result that are held in registers, and a *strip* is all tiles with the same
  columns. A *chunk* is some tiles of each strip, few enough for a cache.
- The *reduction* is the sum over the input features and the taps. It is added up one *block* at a time, and separate
  tasks may take *parts* of it. A *panel* is a packed copy of the weights of one block and one strip.
- To *jam* is to unroll-and-jam the loop over the taps along a tile's rows.
- The axes are `n` (batch), `g` (groups), `c` and `f` (input and output features), and for spatial dimension 0, `i0`
  (input positions), `w0` (taps) and `o0` (output positions). So `axis[0]` is an axis's kind, and `axis[1:]` its
  dimension.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.sizes import ceil_div, round_up
from hlopass.passes.lib.conv.problem.task import Order, Problem
from hlopass.passes.lib.conv.problem.work import innermost
from hlopass.passes.lib.cpu.kernels.direct import estimate
from hlopass.passes.lib.cpu.kernels.direct.schedule import INPUT, KERNEL, Schedule, vector_axis_length
from hlopass.passes.lib.cpu.kernels.direct.store import stores_vectors
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.manager.run import USUAL_RUNS

# A panel is on the stack of whichever thread runs the task, and must stay in the L2 cache.
_MAX_PANEL_BYTES = 152 << 10
# An accumulator adds at most this many terms before its sum goes to the result, which keeps a long sum accurate.
_MAX_TERMS = 2048
# The limit for a 1-D filter of one signal. There XLA adds in many registers at once, and so has a fifth of the error.
_MAX_FILTER_TERMS = 512
# What a task reads more than once should fit in this much of the L2 cache, or for some tiles, of the L1 cache.
_L2_BYTES = 256 << 10
_L1_BYTES = 20 << 10
# Handing a task to another thread takes a few microseconds, so a task should take much longer.
_MIN_TASK_SECONDS = 4e-5
_MAX_TASKS = 32
# Every chunk packs the panels again, so a chunk should have at least this many rows to use them for.
_MIN_PACKED_CHUNK_ROWS = 384
# The largest tile that is tried: its rows, and the registers in each row.
_MAX_ROWS = 16
_MAX_COLUMNS = 5
# The unroll-and-jam factors that are tried.
_JAM_FACTORS = 3, 6
# The lanes of one vector of an operand may be gathered from at most this many consecutive vectors.
_MAX_GATHER_VECTORS = 4
# The most multiply-adds in the code of an unrolled or jammed schedule. LLVM compiles so many in about 0.1 s.
_MAX_EMITTED_PRODUCTS = 600
# A schedule that takes longer than this to compile must run faster in proportion. A layer has three kernels.
_COMPILE_BUDGET_SECONDS = 0.13


def vector_axes(problem: Problem) -> list[str]:
    """Return the axes that may run along the lanes. The output features always may, so the list is never empty."""
    last = problem.conv.rank - 1
    axes = ["n", "g", "c"]
    if last >= 0:
        axes += [f"o{last}", f"w{last}"]
    # With vectors along the input features or the batch, every few outputs read all the weights. Large weights then
    # have to come from memory. The exception is the batch in a kernel gradient, whose reduction is blocked for a cache.
    has_large_weights = problem.count(problem.kernel_order) > _L2_BYTES // 4 and problem.conv.outputs >= 32
    if has_large_weights:
        axes.remove("c")
        if not problem.is_kernel_gradient:
            axes.remove("n")
    return ["f", *(axis for axis in axes if problem.sizes[axis] > 1)]


def candidate_layouts(problem: Problem, vector_axis: str, lanes: int) -> Iterator[Problem]:
    """Yield `problem` in each layout that allows vectors along `vector_axis`.

    Each of the three tensors is either left as it is, or has that axis moved innermost, so there are up to eight.
    """
    if vector_axis == "g" and 2 * problem.conv.outputs > lanes:
        # A vector must hold the output features of at least two groups.
        return
    choices = []
    for role, order in enumerate(problem.orders):
        if vector_axis != "g":
            # The input has no axis `o1` or `w1`, and moves its `i1` instead. Names that a tensor lacks are skipped.
            inner_axes = [vector_axis, f"i{vector_axis[1:]}"]
        elif role == INPUT:
            inner_axes = ["g", "n" if problem.is_kernel_gradient else "c"]
        else:
            inner_axes = ["g", "f"]
        moved = (*(axis for axis in order if axis not in inner_axes), *(axis for axis in inner_axes if axis in order))
        choices.append([order] if moved == order else [order, moved])
    for orders in itertools.product(*choices):
        arranged = Problem(problem.conv, *orders)
        if _can_vectorise(Schedule(arranged, lanes, vector_axis, row_axis="n", row_count=1, column_count=1)):
            yield arranged


def _can_vectorise(schedule: Schedule) -> bool:
    """Return whether the code generator can load vectors along the schedule's axis, in its problem's layout."""
    if schedule.reduces_lanes:
        count = schedule.lanes
    else:
        count = min(schedule.columns_per_register, schedule.length(schedule.vector_axis))
    input_offsets = schedule.lane_offsets(INPUT, count)
    weight_offsets = schedule.lane_offsets(KERNEL, count)
    if schedule.vector_axis == "f":
        # The input is broadcast. The weights must be contiguous, or become so when they are packed.
        return len(weight_offsets) == 1 or weight_offsets[1] == 1 or _can_transpose_weights(schedule.problem)
    if schedule.vector_axis == "g" and not stores_vectors(schedule):
        return False
    # In both operands, the lanes must be in ascending order in memory, and so the last one is the farthest.
    if any(list(offsets) != sorted(offsets) for offsets in (input_offsets, weight_offsets)):
        return False
    return max(input_offsets[-1], weight_offsets[-1]) < _MAX_GATHER_VECTORS * schedule.lanes


def _can_transpose_weights(problem: Problem) -> bool:
    """Return whether packing can transpose the weights, which needs an axis of the reduction to be innermost."""
    axis = innermost(problem.sizes, problem.kernel_order)
    return bool(axis and axis[0] in "cw")


def merge_dimensions(problem: Problem) -> Problem:
    """Merge the last two spatial dimensions into one, for as long as that changes nothing but the shapes.

    That is so if both windows are pointwise, or both cover their whole input, and if the two axes are neighbours in
    every tensor. A 1x1 layer on 7x7 positions becomes a 1-D layer on 49, which tiles with less waste.
    """
    conv = problem.conv
    last = conv.rank - 1
    if last < 1:
        return problem
    windows = conv.windows[-2:]
    size = windows[0].size * windows[1].size
    if all(replace(window, kernel_dilation=1, reversed=False) == Window(window.size, 1) for window in windows):
        merged = Window(size, 1)
    elif all(window == Window(window.size, window.size) for window in windows):
        merged = Window(size, size)
    else:
        return problem
    orders: list[Order] = []
    for kind, order in zip("iwo", problem.orders, strict=True):
        outer = f"{kind}{last - 1}"
        inner = f"{kind}{last}"
        if order.index(inner) != order.index(outer) + 1:
            return problem
        orders.append(tuple(axis for axis in order if axis != inner))
    return merge_dimensions(Problem(replace(conv, windows=(*conv.windows[:-2], merged)), *orders))


@functools.lru_cache(maxsize=4096)
def best_schedule(problem: Problem, vector_axis: str, machine: Machine, element_bytes: int) -> Schedule:
    """Return the cheapest schedule with vectors along `vector_axis`. `problem` must be one of `candidate_layouts`."""

    def cost(schedule: Schedule) -> float:
        run_seconds = estimate.seconds(schedule, machine, element_bytes)
        compile_seconds = estimate.compile_seconds(schedule)
        return run_seconds * max(1, compile_seconds / _COMPILE_BUDGET_SECONDS) + compile_seconds / USUAL_RUNS

    candidates = _single_task_schedules(problem, vector_axis, machine, element_bytes)
    ranked = sorted(((cost(schedule), schedule) for schedule in candidates), key=itemgetter(0))
    # Splitting into tasks only adds to the cost, so the cost of one task is a lower bound that ends the search early.
    best = ranked[0][1]
    best_cost = math.inf
    for lower_bound, schedule in ranked:
        if lower_bound >= best_cost:
            break
        split = _split_into_tasks(schedule, machine, element_bytes)
        split_cost = cost(split)
        if split_cost < best_cost:
            best = split
            best_cost = split_cost
    return best


def lanes_for(problem: Problem, vector_axis: str, machine: Machine, element_bytes: int) -> int:
    """Return the number of lanes for vectors along an axis.

    A vector is halved for as long as the axis would fill at most half of it, but not below 128 bits.
    """
    lanes = machine.bits // 8 // element_bytes
    length = vector_axis_length(problem, vector_axis)
    while lanes * element_bytes > 16 and lanes >= 2 * length:
        lanes //= 2
    return lanes


def candidate_schedules(problem: Problem, vector_axis: str, machine: Machine, element_bytes: int) -> Iterator[Schedule]:
    """Yield every schedule that `best_schedule` chooses from. The tests and the fit of the cost model draw on these."""
    for schedule in _single_task_schedules(problem, vector_axis, machine, element_bytes):
        yield _split_into_tasks(schedule, machine, element_bytes)


def _single_task_schedules(
    problem: Problem, vector_axis: str, machine: Machine, element_bytes: int
) -> Iterator[Schedule]:
    """Yield a schedule for each promising tile, with its reduction split into blocks, but with only one task."""
    lanes = lanes_for(problem, vector_axis, machine, element_bytes)
    # The tile's shape is a placeholder, which the loop below replaces.
    base = Schedule(problem, lanes, vector_axis, row_axis="n", row_count=1, column_count=1)
    registers_across = ceil_div(base.length(base.column_axis), base.columns_per_register)
    column_counts = {_balanced_size(registers_across, limit) for limit in range(1, _MAX_COLUMNS + 1)}

    # The input passes through one register. Shuffles and masks take some more.
    free_registers = machine.registers - 1
    if vector_axis == "g" and problem.conv.outputs * problem.conv.inputs > 1:
        free_registers -= 3
    if vector_axis[0] in "ow":
        free_registers -= 2

    # Only vectors along the output features can use a panel, and they must if those are not contiguous.
    if vector_axis != "f" or problem.conv.outputs == 1:
        packings = [False]
    elif base.strides[KERNEL]["f"] == 1:
        packings = [False, True]
    else:
        packings = [True]

    for row_axis, column_count in itertools.product(_row_axes(base), column_counts):
        shaped = replace(base, row_axis=row_axis, column_count=column_count, is_packed=packings[0])
        registers_per_column = free_registers // column_count
        yield from _unjammed_schedules(shaped, registers_per_column, packings, element_bytes)
        yield from _jammed_schedules(shaped, registers_per_column, element_bytes)


def _row_axes(base: Schedule) -> list[str]:
    """Return the axes along which a tile's rows may run, given the vector's axis."""
    problem = base.problem
    # Take the last spatial dimension that the vectors do not already run along.
    dimension = problem.conv.rank - (2 if base.vector_axis[0] in "ow" else 1)
    # If there is none, this names no axis, and is filtered out.
    positions = f"o{dimension}"
    axes = [axis for axis in ("n", positions, "f") if axis in problem.sizes and axis != base.column_axis]
    if base.vector_axis == "g":
        axes.remove("f")
    if base.vector_axis[0] in "go" and problem.sizes.get(positions, 0) > 3 and not problem.is_kernel_gradient:
        # Several examples at once would be as many streams from memory, which share no input.
        axes.remove("n")
    long_axes = [axis for axis in axes if problem.sizes[axis] > 1]
    if long_axes:
        return long_axes
    # All of them have size 1, so offer only one.
    return axes[:1] or ["g"]


def _row_tap_count(schedule: Schedule) -> int:
    """Return how many taps one row visits along its own dimension, or 0 if the rows are not output positions."""
    if schedule.row_axis[0] != "o":
        return 0
    footprint = schedule.footprint(schedule.row_axis)
    return ceil_div(footprint.window.taps, footprint.tap_step)


def _unjammed_schedules(
    shaped: Schedule, registers_per_column: int, packings: list[bool], element_bytes: int
) -> Iterator[Schedule]:
    """Yield `shaped` with a few numbers of rows, with each of `packings`, and with its rows' taps unrolled or not."""
    taps = _row_tap_count(shaped)
    for is_unrolled, is_packed in itertools.product([False, True] if taps else [False], packings):
        # Each column keeps the weights of one tap, or of all, in registers. The rest are for its accumulators.
        max_rows = min(registers_per_column - (taps if is_unrolled else 1), _MAX_ROWS)
        for row_count in _row_counts(shaped, [max_rows, 3 * max_rows // 4, max_rows // 2]):
            schedule = replace(shaped, row_count=row_count, is_packed=is_packed, is_unrolled=is_unrolled)
            schedule = _split_into_blocks(schedule, element_bytes)
            if not is_unrolled or _is_worth_unrolling(schedule):
                yield schedule


def _jammed_schedules(shaped: Schedule, registers_per_column: int, element_bytes: int) -> Iterator[Schedule]:
    """Yield `shaped` with a few numbers of rows, and with each unroll-and-jam factor that suits its rows' taps."""
    for jam_factor in _JAM_FACTORS:
        if _row_tap_count(shaped) < 3 * jam_factor:
            continue
        max_rows = min(registers_per_column - jam_factor, _MAX_ROWS)
        for row_count in _row_counts(shaped, [max_rows, 2 * max_rows // 3]):
            schedule = replace(shaped, row_count=row_count, jam_factor=jam_factor)
            if not _is_worth_jamming(schedule):
                continue
            cache_sizes = [_L2_BYTES]
            if schedule.accumulator_copies > 1 and schedule.problem.is_kernel_gradient:
                # A small tile uses each load too seldom to wait for the L2 cache.
                cache_sizes.append(_L1_BYTES)
            for cache_bytes in cache_sizes:
                blocked = _split_into_blocks(schedule, element_bytes, cache_bytes)
                if blocked.block_shape[schedule.row_tap_axis] >= 2 * jam_factor and _has_small_code(blocked):
                    yield blocked


def _row_counts(schedule: Schedule, limits: list[int]) -> set[int]:
    """Return, for each positive limit, the number of rows up to it that splits the rows' axis most evenly."""
    return {_balanced_size(schedule.length(schedule.row_axis), limit) for limit in limits if limit > 0}


def _is_worth_unrolling(schedule: Schedule) -> bool:
    """Return whether unrolling the rows' taps is possible, saves loads that matter, and keeps the code small."""
    footprint = schedule.footprint(schedule.row_axis)
    window = footprint.window
    if schedule.block_grid[schedule.row_tap_axis] > 1 or window.taps <= 1:
        return False
    # Each phase, and each tile that reads padding, gets code of its own, so there must be few of them. A phase is the
    # outputs that use the same taps under an input dilation (`codegen/footprint.py`).
    tile_distance = schedule.row_count * window.stride * footprint.period
    if footprint.phases > 4 or max(window.low, window.high) > 4 * tile_distance:
        return False
    return _is_bound_by_loads(schedule) and _has_small_code(schedule)


def _is_worth_jamming(schedule: Schedule) -> bool:
    """Return whether jamming taps either saves loads that matter, or gives a small tile more independent sums."""
    footprint = schedule.footprint(schedule.row_axis)
    shares_inputs = max(footprint.row_step, footprint.input_step) < min(schedule.row_count, schedule.jam_factor)
    return (shares_inputs and _is_bound_by_loads(schedule)) or schedule.accumulator_copies > 1


def _is_bound_by_loads(schedule: Schedule) -> bool:
    """Return whether fewer loads could help. A tile that is wide in output features already reuses each load enough."""
    return schedule.vector_axis != "f" or schedule.column_count == 1 or schedule.problem.conv.inputs <= 4


def _has_small_code(schedule: Schedule) -> bool:
    """Return whether the schedule's code is small enough to compile quickly."""
    return estimate.emitted_products(schedule) <= _MAX_EMITTED_PRODUCTS


def _balanced_size(length: int, limit: int) -> int:
    """Return the size of the fewest, nearly equal pieces of at most `limit`. For 20 and 8, it is 7 (7 + 7 + 6)."""
    return ceil_div(length, ceil_div(length, max(limit, 1)))


def _max_block_terms(schedule: Schedule, element_bytes: int, cache_bytes: int) -> int:
    """Return how many terms a block of the reduction may have, for the sake of accuracy and of the caches."""
    conv = schedule.problem.conv
    is_filter = conv.batch == conv.groups == conv.outputs == 1 and conv.rank == 1
    limit = _MAX_FILTER_TERMS if is_filter else _MAX_TERMS
    if schedule.reduces_lanes:
        # Each lane is an accumulator of its own.
        limit *= schedule.lanes
    if schedule.vector_axis == "f":
        limit = min(limit, _MAX_PANEL_BYTES // (element_bytes * schedule.tile_width))
    if schedule.problem.is_kernel_gradient:
        # All tiles of all strips read the block of both operands, so it should stay in a cache.
        term_bytes = element_bytes * conv.groups * (conv.batch + conv.outputs)
        if schedule.vector_axis == "g":
            limit = min(limit, max(_L2_BYTES // 8 // term_bytes, 32))
        else:
            limit = min(limit, max(cache_bytes // term_bytes, 256))
    return limit


def _split_into_blocks(schedule: Schedule, element_bytes: int, cache_bytes: int = _L2_BYTES) -> Schedule:
    """Return the schedule with its `block_sizes` chosen, and with all of its work in one task.

    `cache_bytes` is how much of a cache one block of a kernel gradient's operands may take.
    """
    problem = schedule.problem
    max_terms = _max_block_terms(schedule, element_bytes, cache_bytes)
    # List the axes to shrink, in order, each with the multiple that its block must remain.
    shrinkable = [(axis, schedule.lanes if axis == schedule.vector_axis else 1) for axis in schedule.reduction_axes]
    if not problem.is_kernel_gradient:
        # Taps that stay together share their inputs. So shrink the features to a vector, then the taps, and only then
        # the features further.
        shrinkable = [("c", schedule.lanes), *sorted(shrinkable, key=lambda entry: entry[0] == "c")]

    block = {axis: problem.sizes[axis] for axis in schedule.reduction_axes}
    for axis, multiple in shrinkable:
        terms = math.prod(block.values())
        if terms > max_terms:
            # Shrink the axis in proportion, and round down to its multiple. Then even out the blocks along it.
            proportional = block[axis] * max_terms // terms
            fitting = max(proportional // multiple * multiple, multiple)
            block[axis] = min(round_up(_balanced_size(problem.sizes[axis], fitting), multiple), block[axis])
    return replace(
        schedule,
        block_sizes=tuple(block.values()),
        tiles_per_chunk=schedule.tile_count,
        strips_per_task=schedule.strip_count,
    )


def _split_into_tasks(schedule: Schedule, machine: Machine, element_bytes: int) -> Schedule:
    """Return a single-task schedule split into parts, chunks and ranges of strips, for threads and for the caches.

    The number of threads plays no part, so that the result's rounding does not depend on it.
    """
    problem = schedule.problem
    tiles = schedule.tile_count
    strips = schedule.strip_count
    input_bytes, weight_bytes, result_bytes = (element_bytes * problem.count(order) for order in problem.orders)
    tasks = max(1, min(_MAX_TASKS, int(estimate.seconds(schedule, machine, element_bytes) / _MIN_TASK_SECONDS)))

    # Each part of the reduction writes a whole result, so parts suit only a result much smaller than the operands.
    parts = max(1, min(tasks, schedule.block_count, (input_bytes + weight_bytes) // (8 * result_bytes)))
    tasks_per_part = ceil_div(tasks, parts)

    if problem.is_kernel_gradient:
        # Its blocks already fit a cache, so chunks only make up the tasks that the strips cannot supply.
        chunks = ceil_div(tasks_per_part, strips)
    else:
        # Each strip reads a chunk's input again, and each block its result, so a chunk should fit a cache.
        chunk_bytes = _L2_BYTES if schedule.is_packed else _L2_BYTES // 8
        chunks = max(ceil_div(input_bytes + result_bytes, chunk_bytes), tasks_per_part)
    max_chunks = max(1, tiles * schedule.row_count // _MIN_PACKED_CHUNK_ROWS) if schedule.is_packed else tiles
    chunks = min(chunks, max_chunks)

    # If there are too few chunks, split the strips too. To get up to four tasks, even packing more often is worth it.
    strip_ranges = min(strips, ceil_div(tasks_per_part, chunks))
    chunks = min(tiles, max(chunks, ceil_div(min(tasks_per_part, 4), strip_ranges)))
    schedule = replace(
        schedule, parts=parts, tiles_per_chunk=ceil_div(tiles, chunks), strips_per_task=ceil_div(strips, strip_ranges)
    )
    return replace(schedule, chunks_per_task=max(1, schedule.chunk_count // (2 * tasks_per_part)))
