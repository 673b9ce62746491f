"""The depthwise kernels give the same values as NumPy, and stay inside their buffers."""

import collections
import dataclasses
import os

import numpy as np
import pytest
import reference
from guarded import DTYPES, GuardedRunner

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.kernels.depthwise.kernel import DepthwiseGradientKernel, DepthwiseKernel
from hlopass.passes.lib.cpu.kernels.depthwise.tiling import plan_tiling
from hlopass.passes.lib.cpu.machine import Machine

DRAWS = int(os.environ.get("HLOPASS_DRAWS", 14))


def draw(rng, machine, element_bytes, *, is_gradient):
    """Draw a depthwise convolution with its channels innermost, and a tiling with small blocks and many bands."""
    rank = int(rng.choice([1, 2, 2, 2, 3]))
    windows = [reference.draw_window(rng, longest, is_gradient) for longest in (4, 6, 27)[-rank:]]
    examples = int(rng.integers(1, 4))
    channels = int(rng.choice([4, 16, 24, 80]))
    conv = Convolution(tuple(windows), 1 if is_gradient else examples, channels, examples if is_gradient else 1, 1)
    # The other axes come in any order.
    x, kernel, y = (rng.permutation(rank + 1).tolist() for _ in range(3))
    layout = Layout((*x, rank + 1), (*kernel, rank + 1), (*y, rank + 1))
    tiling = plan_tiling(Problem.from_layout(conv, layout), machine, element_bytes)
    if tiling is None or tiling.is_gradient != is_gradient:
        return draw(rng, machine, element_bytes, is_gradient=is_gradient)
    tiles = tiling.line_count * len(tiling.tile_outputs)
    sizes = {"block_channels": tiling.lanes * int(rng.integers(1, 5)), "bands": int(rng.integers(1, min(tiles, 5) + 1))}
    return conv, layout, dataclasses.replace(tiling, is_staged=bool(rng.random() < 0.5), **sizes)


@pytest.mark.parametrize(
    ("bits", "dtype"),
    [
        (256, "f32"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(128, "bf16"), (512, "f32"), (256, "f64")]),
    ],
)
def test_drawn_depthwise_kernels_equal_the_reference_and_spread_no_nan(bits, dtype):
    rng = np.random.default_rng([bits, len(dtype), DRAWS])
    compute_dtype = "f64" if dtype == "f64" else "f32"
    used = collections.Counter()
    for index in range(DRAWS):
        is_gradient = index % 2 == 1
        conv, layout, tiling = draw(rng, Machine.for_width(bits), int(compute_dtype[1:]) // 8, is_gradient=is_gradient)
        kernel = (DepthwiseGradientKernel if is_gradient else DepthwiseKernel)(compute_dtype, bits, tiling)
        x, second = reference.operands(rng, conv, layout)
        x.flat[rng.integers(x.size)] = np.nan
        second.flat[rng.integers(second.size)] = np.nan
        dtypes = [dtype, dtype, compute_dtype if is_gradient else dtype]
        y = reference.convolve(conv, layout, x, second).astype(DTYPES[dtypes[2]])

        found = GuardedRunner(kernel, y.dtype, dtypes)(x.astype(DTYPES[dtype]), second.astype(DTYPES[dtype]))
        np.testing.assert_array_equal(np.float64(found).reshape(-1, *y.shape).sum(0), np.float64(y), str(kernel))
        used[is_gradient, tiling.is_staged] += 1
    assert len(used) == 4


def test_only_positions_that_collide_in_the_cache_are_staged():
    def is_staged(channels):
        conv = Convolution((Window(28, 7, low=3, high=3),) * 2, 2, channels, 1, 1)
        return plan_tiling(Problem.from_layout(conv, Layout.channels_last(2)), Machine.for_width(256), 4).is_staged

    assert is_staged(256) and not is_staged(240)


@pytest.mark.parametrize(
    ("conv", "layout"),
    [
        # Two outputs for each channel, a part of a vector, channels first, and a gradient with a reversed window.
        (Convolution((Window(20, 3),), 2, 16, 1, 2), Layout.channels_last(1)),
        (Convolution((Window(20, 3),), 2, 18, 1, 1), Layout.channels_last(1)),
        (Convolution((Window(20, 3),), 2, 16, 1, 1), Layout((0, 2, 1), (0, 1, 2), (0, 2, 1))),
        (Convolution((Window(20, 18, reversed=True),), 1, 16, 2, 1), Layout.channels_last(1)),
    ],
)
def test_other_convolutions_get_no_tiling(conv, layout):
    assert plan_tiling(Problem.from_layout(conv, layout), Machine.for_width(256), 4) is None
