"""Direct convolution kernels give the same values as NumPy, for every kind of schedule, and stay inside their
buffers.
"""

import collections
import ctypes
import dataclasses
import mmap
import os

import numpy as np
import pytest
import reference
from guarded import GuardedRunner

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.passes.lib.conv.forms.transforms.drop import is_all_zeros
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.kernels.direct import search
from hlopass.passes.lib.cpu.kernels.direct.kernel import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.direct.schedule import KERNEL
from hlopass.passes.lib.cpu.kernels.direct.store import adjacent_lane_sums
from hlopass.passes.lib.cpu.machine import Machine, host

DRAWS = int(os.environ.get("HLOPASS_DRAWS", 48))


def draw(rng, rank):
    """Draw a convolution with any attributes and layout, and enlarge one axis to fill some vectors and leave a rest."""
    conv, layout = reference.draw(rng, rank)
    field = str(rng.choice(["batch", "groups", "inputs", "outputs", "size", "taps"]))
    if field in ("size", "taps") and rank:
        last = dataclasses.replace(conv.windows[-1], size=int(rng.integers(10, 90)))
        if field == "taps":
            last = dataclasses.replace(last, taps=max(1, last.size // last.kernel_dilation - 4))
        conv = dataclasses.replace(conv, windows=(*conv.windows[:-1], last))
    elif field not in ("size", "taps"):
        conv = dataclasses.replace(conv, **{field: int(rng.choice([7, 16, 19, 32, 45, 70]))})
    if rng.random() < 0.5:
        layout = dataclasses.replace(layout.channels_last(rank), batch_grouped=layout.batch_grouped)
    return conv, layout


def all_schedules(problem, machine, element_bytes):
    """Yield the search's candidates for every vector axis and layout. Vectors cannot run along reversed taps."""
    for axis in search.vector_axes(problem):
        if axis[0] == "w" and problem.conv.windows[-1].reversed:
            continue
        lanes = search.lanes_for(problem, axis, machine, element_bytes)
        for layout in search.candidate_layouts(problem, axis, lanes):
            yield from search.candidate_schedules(layout, axis, machine, element_bytes)


def split_at_random(rng, schedule):
    """Give the schedule random blocks, parts, chunks and tasks, which the search would not give so small a problem."""

    def up_to(count):
        return int(rng.integers(1, count + 1))

    block_sizes = []
    for axis in schedule.reduction_axes:
        size = schedule.problem.sizes[axis]
        block_sizes.append(up_to(size) if rng.random() < 0.4 and axis in schedule.loop_axes else size)
    schedule = dataclasses.replace(schedule, block_sizes=tuple(block_sizes))
    return dataclasses.replace(
        schedule,
        parts=up_to(min(schedule.block_count, 3)),
        tiles_per_chunk=up_to(schedule.tile_count),
        chunks_per_task=up_to(3),
        strips_per_task=up_to(schedule.strip_count),
    )


def traits(schedule):
    """Return a name for each path through the code generator that the schedule takes."""
    kind = schedule.vector_axis[0]
    names = {f"vector {kind}", f"rows {schedule.row_axis[0]}"}
    if schedule.is_unrolled:
        names.add(f"unrolled {kind}")
    if schedule.jam_factor > 1:
        names.add(f"jammed {kind} {schedule.accumulator_copies > 1}")
    if adjacent_lane_sums(schedule):
        names.add("adjacent lane sums")
    if schedule.is_packed:
        names.add("packed by copying" if schedule.strides[KERNEL]["f"] == 1 else "packed by transposing")
    else:
        names.add("not packed")
    return names


def rearranged(problem, array, before, after):
    """Transpose one of the problem's tensors from one order of named axes to another."""
    return array.reshape(list(problem.shape(before).values())).transpose([before.index(name) for name in after])


@pytest.mark.slow
@pytest.mark.parametrize("dtype_name", ["f32", "f64"])
@pytest.mark.parametrize("bits", [128, 256, 512])
def test_drawn_schedules_equal_the_reference_and_spread_no_nan(bits, dtype_name):
    if bits > host().bits:
        pytest.skip(f"this CPU has no vectors of {bits} bits")
    rng = np.random.default_rng([bits, len(dtype_name), DRAWS])
    used = collections.Counter()
    dtype = np.dtype(f"float{dtype_name[1:]}")
    machine = Machine(bits, 32 if bits == 512 else 16)
    for index in range(DRAWS):
        conv, layout = draw(rng, [1, 2, 1, 2, 3, 0, 2, 1, 4, 2, 3, 5][index % 12])
        problem = Problem.from_layout(conv, layout)
        if is_all_zeros(problem):
            continue
        candidates = list(all_schedules(problem, machine, dtype.itemsize))
        # Prefer a schedule with a trait that has been tried least, so that every trait is covered.
        schedule = min(rng.permutation(candidates), key=lambda schedule: min(used[trait] for trait in traits(schedule)))
        schedule = split_at_random(rng, schedule) if index % 2 else schedule
        used.update(traits(schedule))
        run = GuardedRunner(DirectConvKernel(dtype_name, bits, schedule))
        x, kernel = reference.operands(rng, conv, layout, dtype)
        # A NaN or an infinity must affect only the outputs whose windows contain it.
        for poison in (1, rng.choice([np.nan, np.inf])):
            x.flat[rng.integers(x.size)] = poison
            arrays = x, kernel, reference.convolve(conv, layout, x, kernel)
            *operands, y = (
                rearranged(problem, *triple)
                for triple in zip(arrays, problem.orders, schedule.problem.orders, strict=True)
            )
            np.testing.assert_array_equal(run(*operands).reshape(schedule.parts, *y.shape).sum(0), y, str(schedule))
    # Fewer draws, as on the emulated ARM, cannot cover every trait.
    assert len(used) >= 6
    if DRAWS < 48:
        return
    assert {f"vector {kind}" for kind in "fngcow"} | {"rows n", "rows o", "rows f"} <= set(used) and len(used) >= 15
    assert any(trait.startswith("jammed") for trait in used) and used["adjacent lane sums"]


def test_offsets_past_32_bits():
    """The input has 2**33 elements, but only the pages that are accessed are ever allocated."""
    conv = Convolution((Window(2**29, 2, stride=2**26, kernel_dilation=3),), 1, 1, 16, 16)
    problem = Problem.from_layout(conv, Layout.channels_last(1))
    schedule = search.best_schedule(problem, "f", host(), 4)
    kernel = DirectConvKernel("f32", host().bits, schedule)
    memory = mmap.mmap(-1, 4 * 2**33, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000))
    x, y = np.frombuffer(memory, np.float32).reshape(-1, 16), np.zeros((8, 16), np.float32)
    x[3 :: 2**26] = expected = np.arange(128).reshape(8, 16)
    taps = np.stack([np.ones((16, 16), np.float32), np.eye(16, dtype=np.float32)])
    runner = GuardedRunner(kernel)
    for task in range(kernel.tasks):
        runner.task(task, (ctypes.c_void_p * 3)(*(array.ctypes.data for array in (x, taps, y))))
    np.testing.assert_array_equal(y, expected)
