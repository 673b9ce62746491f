"""Winograd's algorithm against NumPy in float64."""

import jax
import numpy as np
import pytest
import reference
from conv_checks import as_function, lower
from guarded import Runner

from benchmarks.programs.layer import Layer
from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.passes.lib.cpu.kernels.winograd import WinogradTiling, WinogradTransformKernel
from hlopass.passes.lib.cpu.machine import host

pytestmark = pytest.mark.usefixtures("quick_compiles")


def error(found, exact):
    return np.linalg.norm(np.asarray(found) - exact) / np.linalg.norm(exact)


def forced(points, fn, *args, **options):
    passes = f'conv-select-form{{form="at {points} points"}}'
    lowered = lower(fn, *args, kernels=True, fast_math=True, passes=passes, **options)
    assert "stablehlo.convolution" not in lowered.as_text()
    return lowered.compile()(*args)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "most"), [("float32", 5e-6), ("float64", 1e-13)])
def test_drawn_ops_in_any_layout(dtype, most):
    rng = np.random.default_rng(len(dtype) + (dtype == "float64"))
    for index in range(12):
        points, rank = [("6", 1), ("6x6", 2), ("4x4", 2), ("6x6", 3), ("6", 2), ("4x4", 3)][index % 6]
        is_gradient, windows = index >= 6, []
        for _ in range(rank):
            short, long = 3 if points == "4x4" else int(rng.integers(3, 6)), int(rng.integers(6, 14))
            low, high = rng.integers(-1, 3, 2).tolist()
            windows.append(Window(short + long - 1 - low - high, long if is_gradient else short, 1, low, high))
        few, features, outputs = int(rng.integers(1, 4)), *rng.choice([16, 19, 40], 2).tolist()
        conv = Convolution(tuple(windows), *((features, 1, few) if is_gradient else (few, 1, features)), outputs)
        layout = Layout(*(tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)))
        x, kernel = reference.operands(rng, conv, layout, np.dtype(dtype))
        with jax.enable_x64():
            found = forced(points, as_function(conv, layout), x, kernel)
        assert error(found, reference.convolve(conv, layout, x, kernel)) < most, (conv, layout)


@pytest.mark.slow
@pytest.mark.parametrize("memory_limit", [None, 400_000])
def test_a_step_also_in_loops(memory_limit):
    layer = Layer(5, (21, 18), (3, 3), (24, 40))
    arguments = layer.arguments()
    found = forced("6x6", layer.step, *arguments, memory_limit=memory_limit)
    assert max(map(error, found, layer.exact_step(*arguments))) < 3e-6


@pytest.mark.parametrize(
    ("layer", "fast_math", "is_used"),
    [
        (Layer(8, (32, 32), (3, 3), (128, 128)), True, True),
        (Layer(8, (32, 32), (3, 3), (128, 128)), False, False),
        (Layer(8, (32, 32), (3, 3), (128, 128), stride=2), True, False),
        (Layer(8, (32, 32), (3, 3), (128, 128), dilation=2), True, False),
        (Layer(8, (32, 32), (3, 3), (128, 128), groups=4), True, False),
        (Layer(8, (32, 32), (3, 3), (3, 128)), True, False),
    ],
)
def test_only_dense_plain_layers_and_only_with_fast_math(layer, fast_math, is_used):
    assert ("Transform" in lower(layer.step, *layer.shapes(), kernels=True, fast_math=fast_math).as_text()) == is_used


@pytest.mark.parametrize("bits", [128, 256, 512])
def test_a_transform_stays_in_its_buffers(bits):
    rng = np.random.default_rng(bits)
    for is_back, features in zip([False, True] * 3, [5, 5, 32, 32, 1100, 1100], strict=True):
        tilings, maps = [], []
        for size in rng.integers(1, 12, 2).tolist():
            matrix, step, low = (
                rng.integers(1, 3, (3, 4)),
                4 if is_back else 2,
                0 if is_back else int(rng.integers(-1, 3)),
            )
            tilings.append(
                tiling := WinogradTiling(
                    size, -(-size // step), step, low, tuple(map(tuple, matrix.astype(float).tolist()))
                )
            )
            places = np.arange(tiling.tiles)[:, None] * step - low + np.arange(4)
            maps.append(np.einsum("pj,tji->pti", matrix, places[..., None] == np.arange(size)))
        kernel = WinogradTransformKernel("f32", min(bits, host().bits), 2, tuple(tilings), features, is_back)
        shape = (
            (3, 3, 2, *(tiling.tiles for tiling in tilings)) if is_back else (2, *(tiling.size for tiling in tilings))
        )
        x = rng.integers(-2, 3, (*shape, features)).astype(np.float32)
        ends = "pqnstf->nijf" if is_back else "nijf->pqnstf"
        np.testing.assert_array_equal(Runner(kernel)(x), np.einsum(f"psi,qtj,{ends}", *maps, x, optimize=True).ravel())
