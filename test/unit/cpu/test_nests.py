"""Generated convolution kernels against NumPy, with unreadable pages on both sides of each buffer."""

import collections
import ctypes
import dataclasses
import math
import mmap
import os

import numpy as np
import pytest
import reference
from guarded import Runner

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.passes.lib.conv.forms.transforms.drop import is_all_zeros
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.kernels.direct import search
from hlopass.passes.lib.cpu.kernels.direct.emit import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.direct.store import totals_in_a_row
from hlopass.passes.lib.cpu.machine import Machine, host

DRAWS = int(os.environ.get("HLOPASS_DRAWS", 48))


def draw(rng, rank):
    """All attributes and layouts, with features and a last dimension that fill some vectors and leave a remainder."""
    conv, layout = reference.draw(rng, rank)
    field = str(rng.choice(["batch", "groups", "inputs", "outputs", "size", "taps"]))
    if field in ("size", "taps") and rank:
        last = dataclasses.replace(conv.windows[-1], size=int(rng.integers(10, 90)))
        last = (
            dataclasses.replace(last, taps=max(1, last.size // last.kernel_dilation - 4)) if field == "taps" else last
        )
        conv = dataclasses.replace(conv, windows=(*conv.windows[:-1], last))
    elif field not in ("size", "taps"):
        conv = dataclasses.replace(conv, **{field: int(rng.choice([7, 16, 19, 32, 45, 70]))})
    if rng.random() < 0.5:
        layout = dataclasses.replace(layout.channels_last(rank), batch_grouped=layout.batch_grouped)
    return conv, layout


def cut_at_random(rng, nest):
    def up_to(count):
        return int(rng.integers(1, count + 1))

    sizes = {name: nest.problem.sizes[name] for name in nest.summed}
    nest = dataclasses.replace(
        nest,
        blocks=tuple(
            up_to(size) if rng.random() < 0.4 and name in nest.loops else size for name, size in sizes.items()
        ),
    )
    blocks, tiles, columns = (math.prod(grid.values()) for grid in (nest.block_grid, nest.tile_grid, nest.column_grid))
    return dataclasses.replace(
        nest, parts=up_to(min(blocks, 3)), tiles_each=up_to(tiles), chunks_each=up_to(3), columns_each=up_to(columns)
    )


def traits(nest):
    return {
        f"vector {nest.vector[0]}",
        f"rows {nest.rows[0]}",
        *["unrolled " + nest.vector[0]] * nest.unrolled,
        *[f"jammed {nest.vector[0]} {nest.copies > 1}"] * (nest.jam > 1),
        *["totals together"] * bool(totals_in_a_row(nest)),
        f"packed {nest.packed and nest.strides[1]['f'] == 1, nest.packed}",
    }


def rearranged(problem, array, before, after):
    return array.reshape(list(problem.shape(before).values())).transpose([before.index(name) for name in after])


@pytest.mark.slow
@pytest.mark.parametrize("number", ["f32", "f64"])
@pytest.mark.parametrize("bits", [128, 256, 512])
def test_nests_equal_the_reference_and_spread_no_nan(bits, number):
    if bits > host().bits:
        pytest.skip(f"this CPU has no vectors of {bits} bits")
    rng, used, dtype = (
        np.random.default_rng([bits, len(number), DRAWS]),
        collections.Counter(),
        np.dtype(f"float{number[1:]}"),
    )
    machine = Machine(bits, 32 if bits == 512 else 16)
    for index in range(DRAWS):
        conv, layout = draw(rng, [1, 2, 1, 2, 3, 0, 2, 1, 4, 2, 3, 5][index % 12])
        problem = Problem.from_layout(conv, layout)
        if is_all_zeros(problem):
            continue
        found = [
            nest
            for vector in search.vector_axes(problem)
            if vector[0] != "w" or not conv.windows[-1].reversed
            for layout in search.layouts(problem, vector, search.lanes_for(problem, vector, machine, dtype.itemsize))
            for nest in search.nests(layout, vector, machine, dtype.itemsize)
        ]
        # The least tried traits come first, so that every one is met.
        nest = min(rng.permutation(found), key=lambda nest: min(used[trait] for trait in traits(nest)))
        nest = cut_at_random(rng, nest) if index % 2 else nest
        used.update(traits(nest))
        run, (x, kernel) = Runner(DirectConvKernel(number, bits, nest)), reference.operands(rng, conv, layout, dtype)
        for poison in (1, rng.choice([np.nan, np.inf])):
            x.flat[rng.integers(x.size)] = poison
            arrays = x, kernel, reference.convolve(conv, layout, x, kernel)
            *operands, y = (
                rearranged(problem, *triple) for triple in zip(arrays, problem.orders, nest.problem.orders, strict=True)
            )
            np.testing.assert_array_equal(run(*operands).reshape(nest.parts, *y.shape).sum(0), y, str(nest))
    # Fewer draws, as on the emulated ARM, cannot meet every trait.
    assert len(used) >= 6
    if DRAWS < 48:
        return
    assert {f"vector {kind}" for kind in "fngcow"} | {"rows n", "rows o", "rows f"} <= set(used) and len(used) >= 15
    assert any(trait.startswith("jammed") for trait in used) and used["totals together"]


def test_offsets_past_32_bits():
    """The input has 2**33 elements. Only the pages that are read ever exist."""
    conv = Convolution((Window(2**29, 2, stride=2**26, kernel_dilation=3),), 1, 1, 16, 16)
    problem = Problem.from_layout(conv, Layout.channels_last(1))
    nest = search.best_nest(problem, "f", host(), 4)
    kernel = DirectConvKernel("f32", host().bits, nest)
    memory = mmap.mmap(-1, 4 * 2**33, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_NORESERVE", 0x4000))
    x, y = np.frombuffer(memory, np.float32).reshape(-1, 16), np.zeros((8, 16), np.float32)
    x[3 :: 2**26] = expected = np.arange(128).reshape(8, 16)
    taps = np.stack([np.ones((16, 16), np.float32), np.eye(16, dtype=np.float32)])
    runner = Runner(kernel)
    for task in range(kernel.tasks):
        runner.task(task, (ctypes.c_void_p * 3)(*(array.ctypes.data for array in (x, taps, y))))
    np.testing.assert_array_equal(y, expected)
