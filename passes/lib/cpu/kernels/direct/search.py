"""The nests that are worth estimating for a problem."""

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
from hlopass.passes.lib.cpu.kernels.direct.schedule import INPUT, KERNEL, Schedule
from hlopass.passes.lib.cpu.kernels.direct.store import stores_vectors
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.manager.run import USUAL_RUNS

# A panel is on the stack of whichever thread runs the task, and stays in the second cache.
_PANEL_BYTES = 152 << 10
# A register adds no more terms than this before its sum goes to the result, which keeps a long sum accurate.
_MOST_TERMS = 2048
# For one signal, XLA adds up in many registers at once, and so has a fifth of that error.
_MOST_FILTER_TERMS = 512
# What a task reads again should stay in the second cache.
_TASK_BYTES = 256 << 10
_FIRST_CACHE_BYTES = 20 << 10
# Handing a task to another thread takes a few microseconds.
_LEAST_TASK_SECONDS = 4e-5
_TASKS = 32
_JAMS = 3, 6
# The lanes of an operand lie in at most this many vectors.
_MOST_APART = 4
# LLVM takes about a tenth of a second for this many.
_MOST_PRODUCTS = 600
# A nest that takes longer to compile must be faster in proportion. A layer has three.
_COMPILE_SECONDS = 0.13


def vector_axes(problem: Problem) -> list[str]:
    last = problem.conv.rank - 1
    spatial = [f"o{last}", f"w{last}"] if last >= 0 else []
    # Along the input features or the batch, each few outputs walk the whole kernel. A large one then has to come from
    # memory, unless it is a cotangent that the sum takes in blocks.
    is_large = problem.count(problem.kernel_order) > _TASK_BYTES // 4 and problem.conv.outputs >= 32
    walking = ("c" if problem.is_kernel_gradient else "nc") * is_large
    return ["f", *(name for name in ("n", "g", "c", *spatial) if problem.sizes[name] > 1 and name not in walking)]


def layouts(problem: Problem, vector: str, lanes: int) -> Iterator[Problem]:
    """`problem` with the tensors rearranged that must be for these vectors, and with those too that may gain by it."""
    spatial = f"i{vector[1:]}"
    wanted = {"g": ("g", "n" if problem.is_kernel_gradient else "c", "f")}.get(vector, (vector, spatial))
    choices = []
    for role, order in enumerate(problem.orders):
        moved = (*(name for name in order if name not in wanted), *(name for name in wanted if name in order))
        if vector == "g" and role != INPUT:
            moved = (*(name for name in order if name not in "gf"), "g", "f")
        choices.append(list(dict.fromkeys([order, moved])))
    if vector == "g" and 2 * problem.conv.outputs > lanes:
        return
    for orders in itertools.product(*choices):
        arranged = Problem(problem.conv, *orders)
        if _is_possible(Schedule(arranged, lanes, vector, "n", 1, 1)):
            yield arranged


def _is_possible(nest: Schedule) -> bool:
    count = nest.lanes if nest.adds_lanes else min(nest.per_column, nest.length(nest.vector))
    x, kernel = (nest.lane_offsets(role, count) for role in (INPUT, KERNEL))
    if nest.vector == "f":
        return len(kernel) == 1 or kernel[1] == 1 or _is_transposable(nest.problem)
    if nest.vector == "g" and not stores_vectors(nest):
        return False
    if any(list(offsets) != sorted(offsets) for offsets in (x, kernel)):
        return False
    return max(x[-1], kernel[-1]) < _MOST_APART * nest.lanes and max(x[:2]) <= _MOST_APART * nest.lanes


def _is_transposable(problem: Problem) -> bool:
    return (innermost(problem.sizes, problem.kernel_order) or "g")[0] in "cw"


def merged(problem: Problem) -> Problem:
    """With two neighbouring dimensions as one, where a window of one tap, or of one output, reads both straight."""
    conv, last = problem.conv, problem.conv.rank - 1
    if last < 1:
        return problem
    first, second = conv.windows[-2:]
    size = first.size * second.size
    if all(w.taps == 1 and replace(w, kernel_dilation=1, reversed=False) == Window(w.size, 1) for w in (first, second)):
        window = Window(size, 1)
    elif all(w == Window(w.size, w.size) for w in (first, second)):
        window = Window(size, size)
    else:
        return problem
    orders: list[Order] = []
    for letter, order in zip("iwo", problem.orders, strict=True):
        outer, inner = f"{letter}{last - 1}", f"{letter}{last}"
        if order.index(inner) != order.index(outer) + 1:
            return problem
        orders.append(tuple(name for name in order if name != inner))
    return merged(Problem(replace(conv, windows=(*conv.windows[:-2], window)), *orders))


@functools.lru_cache(maxsize=4096)
def best_nest(problem: Problem, vector: str, machine: Machine, size: int) -> Schedule:
    """`problem` is one of `layouts`, and `size` is that of a number, in bytes."""

    def cost(nest: Schedule) -> float:
        seconds, compiling = estimate.seconds(nest, machine, size), estimate.compile_seconds(nest)
        return seconds * max(1, compiling / _COMPILE_SECONDS) + compiling / USUAL_RUNS

    # Tasks add to the cost, so only a few nests need be cut into them.
    ranked = sorted(((cost(nest), nest) for nest in _whole_nests(problem, vector, machine, size)), key=itemgetter(0))
    best, least = ranked[0][1], math.inf
    for whole, nest in ranked:
        if whole >= least:
            break
        if (found := cost(nest := _in_tasks(nest, machine, size))) < least:
            best, least = nest, found
    return best


def lanes_for(problem: Problem, vector: str, machine: Machine, size: int) -> int:
    """A short axis gets a narrower vector, down to 128 bits."""
    lanes, needed = machine.bits // 8 // size, problem.count([vector, *"f" * (vector == "g")])
    while lanes * size > 16 and lanes >= 2 * needed:
        lanes //= 2
    return lanes


def nests(problem: Problem, vector: str, machine: Machine, size: int) -> Iterator[Schedule]:
    return (_in_tasks(nest, machine, size) for nest in _whole_nests(problem, vector, machine, size))


def _whole_nests(problem: Problem, vector: str, machine: Machine, size: int) -> Iterator[Schedule]:
    """Each has one task."""
    plain = Schedule(problem, lanes_for(problem, vector, machine, size), vector, "n", 1, 1)
    registers = ceil_div(plain.length(plain.columns), plain.per_column)
    last = problem.conv.rank - 1 - (vector[0] in "ow")
    axes = [name for name in ("n", f"o{last}", "f") if name in problem.sizes and name != plain.columns]
    axes = [name for name in axes if not (name == "f" and vector == "g")]
    if vector[0] in "go" and problem.sizes.get(f"o{last}", 0) > 3 and not problem.is_kernel_gradient:
        axes.remove("n")  # Several examples at once are as many streams from memory, which share no input.
    axes = [name for name in axes if problem.sizes[name] > 1] or axes[:1] or ["g"]
    # A shuffle or a mask takes some registers too.
    free = (
        machine.registers
        - 1
        - 3 * (vector == "g" and problem.conv.outputs * problem.conv.inputs > 1)
        - 2 * (vector[0] in "ow")
    )
    is_contiguous = plain.strides[KERNEL]["f"] == 1 or problem.conv.outputs == 1
    for rows, columns in itertools.product(axes, {_even(registers, most) for most in range(1, 6)}):
        packings = [False] * (vector != "f" or is_contiguous) + [True] * (vector == "f" and problem.conv.outputs > 1)
        # The kernel's registers are kept, for one tap or for all, while the input's pass through one more.
        taps = ceil_div(plain.reach(rows).window.taps, plain.reach(rows).tap_step) if rows[0] == "o" else 0
        for unrolled, packed in itertools.product([False, True][: 1 + bool(taps)], packings):
            most = min(free // columns - (taps if unrolled else 1), 16)
            for count in {
                _even(plain.length(rows), height) for height in (most, 3 * most // 4, most // 2) if height > 0
            }:
                nest = replace(
                    plain, rows=rows, row_count=count, column_count=columns, packed=packed, unrolled=unrolled
                )
                nest = _in_blocks(nest, size)
                if not unrolled or _is_worth_unrolling(nest):
                    yield nest
        for jam in (jam for jam in _JAMS if 3 * jam <= taps):
            most = min(free // columns - jam, 16)
            for count in {_even(plain.length(rows), height) for height in (most, 2 * most // 3) if height > 0}:
                nest = replace(plain, rows=rows, row_count=count, column_count=columns, packed=packings[0], jam=jam)
                if not _is_worth_jamming(nest):
                    continue
                # A small tile uses a load too seldom to take it from the second cache.
                for room in (_TASK_BYTES, _FIRST_CACHE_BYTES)[: 1 + (nest.copies > 1 and problem.is_kernel_gradient)]:
                    if (blocked := _in_blocks(nest, size, room)).block[nest.row_taps] >= 2 * jam and _is_small(blocked):
                        yield blocked


def _is_worth_unrolling(nest: Schedule) -> bool:
    reach = nest.reach(nest.rows)
    if nest.block_grid[nest.row_taps] > 1 or not reach.window.taps > 1 or reach.phases > 4:
        return False
    if max(reach.window.low, reach.window.high) > 4 * nest.row_count * reach.window.stride * reach.period:
        return False
    return _lacks_loads(nest) and _is_small(nest)


def _is_worth_jamming(nest: Schedule) -> bool:
    reach = nest.reach(nest.rows)
    shares = max(reach.row_step, reach.input_step) < min(nest.row_count, nest.jam)
    return (shares and _lacks_loads(nest)) or nest.copies > 1


def _lacks_loads(nest: Schedule) -> bool:
    """A wide tile already uses each load many times."""
    return nest.vector != "f" or nest.column_count == 1 or nest.problem.conv.inputs <= 4


def _is_small(nest: Schedule) -> bool:
    return estimate.products_written(nest) <= _MOST_PRODUCTS


def _even(length: int, most: int) -> int:
    """The size of the fewest pieces of at most `most`, when they are about equal."""
    return ceil_div(length, ceil_div(length, max(most, 1)))


def _in_blocks(nest: Schedule, size: int, room: int = _TASK_BYTES) -> Schedule:
    problem = nest.problem
    blocks = {name: problem.sizes[name] for name in nest.summed}
    is_filter = problem.conv.batch == problem.conv.groups == problem.conv.outputs == 1 and problem.conv.rank == 1
    most = (_MOST_FILTER_TERMS if is_filter else _MOST_TERMS) * (nest.lanes if nest.adds_lanes else 1)
    if nest.vector == "f":
        most = min(most, _PANEL_BYTES // (size * nest.width))
    if problem.is_kernel_gradient:
        # All tiles and all columns read the block of both operands.
        features = problem.conv.groups * (problem.conv.batch + problem.conv.outputs)
        most = min(
            most,
            max(_TASK_BYTES // 8 // (size * features), 32)
            if nest.vector == "g"
            else max(room // (size * features), 256),
        )
    cuts = [(name, 1) for name in nest.summed]
    # Taps that stay together share their inputs.
    for name, least in (
        cuts if problem.is_kernel_gradient else [("c", 16), *sorted(cuts, key=lambda cut: cut[0] == "c")]
    ):
        if (terms := math.prod(blocks.values())) > most:
            unit = nest.lanes if name == nest.vector or (name == "c" and least > 1) else 1
            fitting = max(blocks[name] * most // terms // unit * unit, unit)
            blocks[name] = min(round_up(_even(problem.sizes[name], fitting), unit), blocks[name])
    tiles, columns = (math.prod(grid.values()) for grid in (nest.tile_grid, nest.column_grid))
    return replace(nest, blocks=tuple(blocks.values()), tiles_each=tiles, columns_each=columns)


def _in_tasks(nest: Schedule, machine: Machine, size: int) -> Schedule:
    problem = nest.problem
    tiles, columns, blocks = (math.prod(grid.values()) for grid in (nest.tile_grid, nest.column_grid, nest.block_grid))
    x, kernel, y = (size * problem.count(order) for order in problem.orders)
    wanted = max(1, min(_TASKS, int(estimate.seconds(nest, machine, size) / _LEAST_TASK_SECONDS)))
    # Each part of the sum writes a whole result.
    parts = max(1, min(wanted, blocks, (x + kernel) // (8 * y)))
    wanted = ceil_div(wanted, parts)
    # Each block of columns reads the input of a task's tiles again, and each block of the sum their result.
    is_streamed = not problem.is_kernel_gradient
    chunks = ceil_div(x + y, _TASK_BYTES // (1 if nest.packed else 8)) if is_streamed else 1
    # Each chunk of tiles packs the panels again.
    most_chunks = max(1, tiles * nest.row_count // 384) if nest.packed else tiles
    chunks = min(max(chunks, wanted if is_streamed or columns == 1 else ceil_div(wanted, columns)), most_chunks)
    groups = min(columns, ceil_div(wanted, chunks))
    chunks = min(tiles, max(chunks, ceil_div(min(wanted, 4), groups)))
    nest = replace(nest, parts=parts, tiles_each=ceil_div(tiles, chunks), columns_each=ceil_div(columns, groups))
    return replace(nest, chunks_each=max(1, nest.chunks // (2 * wanted)))
