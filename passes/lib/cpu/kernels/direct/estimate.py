"""How long a nest takes on one core, as a weighted sum of counts. `benchmarks/fit/kernels.py` fits the weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from hlopass.dialect_utils.tensor.sizes import ceil_div, round_up
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.conv.problem.work import Counts
from hlopass.passes.lib.conv.weights import Weights
from hlopass.passes.lib.cpu.codegen.reach import meetings
from hlopass.passes.lib.cpu.kernels.direct.schedule import INPUT, KERNEL, SUMS_IN_FLIGHT, Schedule
from hlopass.passes.lib.cpu.kernels.direct.store import stores_vectors, totals_in_a_row
from hlopass.passes.lib.cpu.machine import Machine

WEIGHTS = Weights(__package__)
_FIRST_CACHE_BYTES, _SECOND_CACHE_BYTES = 24 << 10, 512 << 10


def seconds(nest: Schedule, machine: Machine, size: int) -> float:
    """`size` is that of a number, in bytes."""
    return WEIGHTS.seconds(counts(nest, machine, size))


def least_seconds(problem: Problem, vector: str, lanes: int, size: int) -> float:
    """Of the multiply-adds alone, with the lanes that are empty along `vector`, if one is given."""
    conv, width = problem.conv, "wide" if lanes * size == 64 else "narrow"
    steps = conv.batch * conv.groups * conv.inputs * conv.outputs * math.prod(map(meetings, conv.windows)) / lanes
    if vector:
        length = problem.count([vector, *"f" * (vector == "g")])
        steps *= round_up(length, lanes) / length
    return WEIGHTS.seconds((f"step: {name}, {width}", steps) for name in ("bound", "products"))


def compile_seconds(nest: Schedule) -> float:
    return WEIGHTS.seconds(compile_counts(nest))


class _Average(NamedTuple):
    """A tile."""

    rows: float
    columns: float
    trips: dict[str, float]
    """Of each loop of the sum, in all blocks together."""
    masked: float
    """The share of the innermost trips that need a mask."""
    together: float
    """The share of the rows' taps that are unrolled or jammed."""


def counts(nest: Schedule, machine: Machine, size: int) -> Counts:
    problem, tile = nest.problem, _average(nest)
    tiles = math.prod(nest.tile_grid.values()) * math.prod(nest.column_grid.values())
    steps = tiles * math.prod(tile.trips.values())
    for name, count in _step_counts(nest, machine, size, tile):
        yield f"step: {name}", steps * count

    visits = tiles * math.prod(nest.block_grid.values())
    yield "tile: visits", visits
    yield "tile: dimensions", visits * problem.conv.rank
    taps, runs = nest.row_taps, 1.0
    if nest.rows[0] == "o" and not nest.unrolled and nest.row_ranges:
        runs += (len(nest.row_ranges) - 1) / nest.tile_grid[nest.rows] / nest.block_grid[taps]
        yield "tile: runs", visits * runs
    entries, jammed = visits * runs, 0.0
    for name in nest.loops[: -1 if nest.unrolls_features else None]:
        yield "tile: loops", entries * (nest.block[name] > 1)
        jammed += entries * (name == taps and nest.jam > 1)
        entries *= max(1, tile.trips[name] / nest.block_grid[name] / (runs if name == taps else 1))
    yield "tile: innermost trips", entries / nest.jam
    yield "tile: jammed loops", jammed

    registers = visits * tile.rows * tile.columns
    if totals_in_a_row(nest):
        yield "store: sums of lanes, together", registers
    elif nest.adds_lanes or stores_vectors(nest):
        yield "store: sums of lanes" if nest.adds_lanes else "store: vectors", registers
    else:
        yield "store: elements", registers * min(nest.lanes, nest.length(nest.columns))
    x, kernel, y = (size * problem.count(order) for order in problem.orders)
    if nest.packed:
        yield f"panel: {'copied' if nest.strides[KERNEL]['f'] == 1 else 'transposed'}", nest.chunks * kernel
    yield "bytes", x + kernel + y * nest.parts
    yield (
        "bytes: far",
        sum(tensor_bytes for tensor_bytes in (x, kernel, y * nest.parts) if tensor_bytes > _SECOND_CACHE_BYTES),
    )
    yield "bytes: result again", y * math.prod(nest.block_grid.values()) * (y > _FIRST_CACHE_BYTES)
    yield "bytes: of several examples", (x + y) * (nest.rows == "n" and not problem.is_kernel_gradient)
    yield (
        "bytes: in strips",
        (x + kernel) * problem.is_kernel_gradient * (nest.vector == "g") * (nest.column_grid[nest.columns] > 1),
    )
    # A CPU's prefetcher follows only a few streams.
    streams = tile.rows * (nest.step(INPUT, nest.rows) * size >= 64) * (not nest.unrolled)
    yield "bytes: in many streams", (x + y) * (x + y > _SECOND_CACHE_BYTES) * max(0, streams - 6)
    yield "bytes: result in strips", y * (y > _SECOND_CACHE_BYTES) * (nest.column_grid[nest.columns] > 1)
    yield "call", 1


def products_written(nest: Schedule) -> int:
    pairs = (
        sum(map(len, set(nest.patterns.pairs.values()))) if nest.unrolled else sum(b - a for a, b in nest.row_ranges)
    )
    pairs += sum(nest.jam * end for _, end in nest.jammed_ranges)
    columns = sum(ceil_div(width, nest.per_column) for width in nest.widths)
    return pairs * columns * (nest.problem.conv.inputs if nest.unrolls_features else 1) * (1 + (nest.vector[0] in "ow"))


def compile_counts(nest: Schedule) -> Counts:
    cases = len(set(nest.patterns.pairs.values()) if nest.unrolled else nest.row_ranges) + len(nest.jammed_ranges)
    columns = sum(ceil_div(width, nest.per_column) for width in nest.widths)
    loops = sum(nest.block[name] > 1 for name in nest.loops)
    yield "compile", 1
    yield f"compile: products along {nest.vector[0]}", products_written(nest)
    yield "compile: carried sums", cases * nest.row_count * columns * loops
    yield "compile: loops", cases * len(nest.widths) * loops
    yield "compile: stores", nest.row_count * columns * (1 + (math.prod(nest.block_grid.values()) > nest.parts))
    yield "compile: transposition", nest.packed * (nest.strides[KERNEL]["f"] > 1) * nest.lanes * len(nest.widths)


def _average(nest: Schedule) -> _Average:
    conv = nest.problem.conv
    trips = {f"w{d}": max(meetings(w) / w.output, 1e-3) for d, w in enumerate(conv.windows)} | {"c": conv.inputs}
    rows = nest.length(nest.rows) / nest.tile_grid[nest.rows]
    columns = ceil_div(nest.length(nest.columns), nest.per_column) / nest.column_grid[nest.columns]
    masked = 0.0
    for axis in (name for name in (nest.rows, nest.columns) if name[0] == "o"):
        # A tile visits every tap that any of its outputs meets.
        reach, taps = nest.reach(axis), f"w{axis[1:]}"
        spread = (
            ((rows if axis == nest.rows else min(nest.width, reach.length)) - 1) * reach.row_step / reach.input_step
        )
        met, visited = trips[taps], max(trips[taps], min(reach.window.taps / reach.tap_step, trips[taps] + spread))
        trips[taps] = visited
        if axis == nest.rows:
            rows *= met / visited
        else:
            padded = (max(reach.window.low, 0) + max(reach.window.high, 0)) / reach.window.kernel_dilation
            masked = min(1, padded / reach.window.taps / nest.column_grid[axis], 2 * (spread + 1) / visited)
    if nest.adds_lanes:
        length = trips[nest.vector] / nest.block_grid[nest.vector]
        steps = math.ceil(length / nest.lanes)
        trips[nest.vector], masked = steps * nest.block_grid[nest.vector], (length % nest.lanes > 0) / steps
    together = float(nest.unrolled)
    if nest.jam > 1:
        blocks = nest.block_grid[nest.row_taps]
        run = max(1, trips[nest.row_taps] / blocks)
        edges = (len(nest.row_ranges) - len(nest.jammed_ranges)) / nest.tile_grid[nest.rows] / blocks
        together = max(0, round(run - edges) // nest.jam * nest.jam / run)
    return _Average(rows, columns, trips, masked, min(together, 1))


def _step_counts(nest: Schedule, machine: Machine, size: int, tile: _Average) -> Iterator[tuple[str, float]]:
    """Of one multiply-add for each register of a tile."""
    width = "wide" if nest.lanes * size == 64 else "narrow"
    broadcasts = loads = shuffles = 0.0
    for role in (INPUT, KERNEL):
        count = math.prod(
            extent for extent, axis in ((tile.rows, nest.rows), (tile.columns, nest.columns)) if nest.step(role, axis)
        )
        if role == INPUT and (nest.unrolled or nest.jam > 1):
            # The taps that are taken together read each input once.
            reach, taps = nest.reach(nest.rows), tile.trips[nest.row_taps] if nest.unrolled else nest.jam
            inputs = ((tile.rows - 1) * reach.row_step + (taps - 1) * reach.input_step + 1) / math.gcd(
                reach.row_step, reach.input_step
            )
            count *= 1 - tile.together * max(0, 1 - inputs / (tile.rows * taps))
        is_panel, lines = role == KERNEL and nest.packed, count * nest.lanes * size
        indices = nest.lanes if nest.adds_lanes else min(nest.per_column, nest.length(nest.columns))
        offsets = tuple(range(nest.lanes)) if is_panel else nest.lane_offsets(role, indices)
        if not offsets[-1]:
            broadcasts += count
            continue
        parts, is_gathered = offsets[-1] // nest.lanes + 1, offsets != tuple(range(len(offsets)))
        is_shared = is_gathered and nest.vector == "g" and (nest.unrolls_features or nest.rows == "n")
        length = nest.problem.count([nest.vector, *"f" * (nest.vector == "g")])
        is_aligned = is_panel or (nest.vector[0] not in "ow" and length % nest.lanes == 0)
        loads += count * parts * (1 if is_aligned else 1.7) * (0.4 if is_shared else 1)
        shuffles += count * is_gathered * max(1, parts - 1)
        if role == INPUT or nest.adds_lanes:
            yield "masked loads" if machine.has_masks else "loads lane by lane", tile.masked * count * parts
        if role == INPUT and nest.rows == "n" and not nest.problem.is_kernel_gradient:
            yield "loads of several examples", count * parts
        if not machine.has_masks and not is_panel and len(offsets) < nest.lanes:
            yield "loads lane by lane", count / 4
        if role == KERNEL and math.prod(nest.blocks) * lines > _FIRST_CACHE_BYTES:
            is_apart = not nest.packed and nest.column_grid[nest.columns] > 1
            yield f"{'scattered ' * is_apart}bytes of the second cache", lines
    # Lines that lie a multiple of this apart compete for a few sets of the first cache.
    for axis in (nest.rows, nest.loops[-1]):
        step = nest.step(INPUT, axis) * size
        yield f"{'rows' if axis == nest.rows else 'steps'} that collide", tile.rows * (step > 0 and step % 1024 == 0)
    yield "far steps", nest.step(INPUT, nest.loops[-1]) * size >= 64 and not nest.unrolled and nest.jam == 1
    products = tile.rows * tile.columns
    if nest.problem.is_kernel_gradient:
        # Each step of a small tile waits for new lines of both operands.
        fresh = sum(min(nest.step(role, nest.loops[-1]) * size, 64) for role in (INPUT, KERNEL))
        yield "starved", (math.prod(nest.blocks) * fresh > _FIRST_CACHE_BYTES) * max(0, fresh / 16 - products)
    waits = SUMS_IN_FLIGHT / (1 + (nest.copies - 1) * tile.together)
    yield (
        f"bound, {width}",
        max(products, loads + broadcasts * (0.5 if width == "wide" else 1), shuffles, waits / 2),
    )
    held = nest.column_count * (nest.row_count + (tile.trips[nest.row_taps] if nest.unrolled else nest.jam))
    # A plain tile needs a register for the input that it broadcasts, and no other.
    spare = 2 if nest.vector == "f" and not nest.unrolled and nest.jam == 1 else 4
    yield "spills", products * max(0, held + spare - machine.registers)
    yield "latency", max(0, waits - products)
    yield "masks", tile.masked * tile.columns
    yield f"products, {width}", products
    yield f"loads, {width}", loads
    yield "broadcasts", broadcasts
    yield f"shuffles, {width}", shuffles
