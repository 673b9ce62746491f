"""Winograd's algorithm is accurate against NumPy in float64, is used only where it should be, and stays in its
buffers.
"""

import jax
import numpy as np
import pytest
import reference
from conv_checks import as_function, lower
from guarded import GuardedRunner

from benchmarks.programs.layer import Layer
from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.passes.lib.cpu.kernels.winograd import WinogradTiling, WinogradTransformKernel
from hlopass.passes.lib.cpu.machine import host

pytestmark = pytest.mark.usefixtures("quick_compiles")


def relative_error(found, exact):
    """Return the norm of the error over the norm of the exact result."""
    return np.linalg.norm(np.asarray(found) - exact) / np.linalg.norm(exact)


def run_with_winograd(points, fn, *args, **options):
    """Run `fn` with Winograd's algorithm forced on every convolution. `points` is the size of a tile, such as `6x6`."""
    passes = f'conv-select-form{{form="at {points} points"}}'
    lowered = lower(fn, *args, kernels=True, fast_math=True, passes=passes, **options)
    assert "stablehlo.convolution" not in lowered.as_text()
    return lowered.compile()(*args)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "max_error"), [("float32", 5e-6), ("float64", 1e-13)])
def test_drawn_ops_in_any_layout(dtype, max_error):
    rng = np.random.default_rng(len(dtype) + (dtype == "float64"))
    for index in range(12):
        points, rank = [("6", 1), ("6x6", 2), ("4x4", 2), ("6x6", 3), ("6", 2), ("4x4", 3)][index % 6]
        is_gradient = index >= 6
        windows = []
        for _ in range(rank):
            # A layer has few taps and many outputs. In the gradient of its weights, the two are exchanged.
            short = 3 if points == "4x4" else int(rng.integers(3, 6))
            long = int(rng.integers(6, 14))
            low, high = rng.integers(-1, 3, 2).tolist()
            windows.append(Window(short + long - 1 - low - high, long if is_gradient else short, 1, low, high))
        examples = int(rng.integers(1, 4))
        features, outputs = rng.choice([16, 19, 40], 2).tolist()
        batch, inputs = (features, examples) if is_gradient else (examples, features)
        conv = Convolution(tuple(windows), batch, 1, inputs, outputs)
        layout = Layout(*(tuple(rng.permutation(rank + 2).tolist()) for _ in range(3)))
        x, kernel = reference.operands(rng, conv, layout, np.dtype(dtype))
        with jax.enable_x64():
            found = run_with_winograd(points, as_function(conv, layout), x, kernel)
        assert relative_error(found, reference.convolve(conv, layout, x, kernel)) < max_error, (conv, layout)


@pytest.mark.slow
@pytest.mark.parametrize("memory_limit", [None, 400_000])
def test_a_step_also_in_loops(memory_limit):
    layer = Layer(5, (21, 18), (3, 3), (24, 40))
    arguments = layer.arguments()
    found = run_with_winograd("6x6", layer.step, *arguments, memory_limit=memory_limit)
    assert max(map(relative_error, found, layer.exact_step(*arguments))) < 3e-6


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
def test_it_is_used_only_with_fast_math_and_for_wide_layers_without_stride_dilation_or_groups(
    layer, fast_math, is_used
):
    assert ("Transform" in lower(layer.step, *layer.shapes(), kernels=True, fast_math=fast_math).as_text()) == is_used


@pytest.mark.parametrize("bits", [128, 256, 512])
def test_a_transform_stays_in_its_buffers(bits):
    rng = np.random.default_rng(bits)
    for is_backward, features in zip([False, True] * 3, [5, 5, 32, 32, 1100, 1100], strict=True):
        tilings = []
        # For each dimension, the whole transform as one array, indexed by point, tile and element.
        maps = []
        for size in rng.integers(1, 12, 2).tolist():
            matrix = rng.integers(1, 3, (3, 4))
            step = 4 if is_backward else 2
            low = 0 if is_backward else int(rng.integers(-1, 3))
            tiling = WinogradTiling(size, -(-size // step), step, low, tuple(map(tuple, matrix.astype(float).tolist())))
            tilings.append(tiling)
            places = np.arange(tiling.tiles)[:, None] * step - low + np.arange(4)
            maps.append(np.einsum("pj,tji->pti", matrix, places[..., None] == np.arange(size)))
        kernel = WinogradTransformKernel("f32", min(bits, host().bits), 2, tuple(tilings), features, is_backward)
        if is_backward:
            shape = (3, 3, 2, *(tiling.tiles for tiling in tilings))
        else:
            shape = (2, *(tiling.size for tiling in tilings))
        x = rng.integers(-2, 3, (*shape, features)).astype(np.float32)
        ends = "pqnstf->nijf" if is_backward else "nijf->pqnstf"
        np.testing.assert_array_equal(
            GuardedRunner(kernel)(x), np.einsum(f"psi,qtj,{ends}", *maps, x, optimize=True).ravel()
        )
