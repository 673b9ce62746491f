"""Checks that `resize-select-form` gives the values of stock JAX, and leaves alone the ops that only look like a
resize.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import lower, whole_numbers
from jax import lax
from near_misses import assert_values_kept

pytestmark = pytest.mark.usefixtures("every_rewrite_pays", "quick_compiles")
DRAWS = int(os.environ.get("HLOPASS_DRAWS", 9))


@pytest.mark.parametrize("kernels", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_drawn_resizes_and_their_gradients(kernels):
    rng = np.random.default_rng(kernels)
    rewritten = 0
    for index in range(DRAWS):
        method = ("linear", "cubic", "nearest")[index % 3]
        dtype = str(rng.choice(["float32", "float32", "bfloat16", "float64"]))
        small = [*rng.integers(2, 9, rng.integers(1, 4)).tolist(), int(rng.choice([1, 3, 8, 19]))]
        large = [size * int(rng.choice([1, 2, 2, 3, 4])) for size in small[:-1]] + small[-1:]
        before, after = (small, large) if method == "nearest" or rng.random() < 0.6 else (large, small)

        def fn(x, dy, after=after, method=method):
            y, back = jax.vjp(lambda x: jax.image.resize(x, after, method), x)
            return y, *back(dy)

        with jax.enable_x64(dtype == "float64"):
            arguments = whole_numbers(before, after, dtype=dtype, seed=index)
            lowered = lower(fn, *arguments, kernels=kernels, passes="resize-select-form")
            rewritten += not any(name in lowered.as_text() for name in ("dot_general", "gather", "scatter"))
            for ours, stock in zip(lowered.compile()(*arguments), jax.jit(fn)(*arguments), strict=True):
                scale = max(1, abs(np.float64(stock)).max())
                tolerance = {"float32": 2e-6, "bfloat16": 2e-2, "float64": 1e-14}[dtype] * scale
                assert ours.dtype == stock.dtype
                np.testing.assert_allclose(np.float64(ours), np.float64(stock), 0, tolerance)
    assert rewritten >= DRAWS - DRAWS // 8


@pytest.mark.parametrize("kernels", [True, False])
def test_a_nan_reaches_only_the_elements_near_it(kernels):
    x = np.ones((12, 12, 8), np.float32)
    x[5, 5, 0] = np.nan
    y = lower(lambda x: jax.image.resize(x, (24, 24, 8), "linear"), x, kernels=kernels).compile()(x)
    assert np.isnan(y[9:13, 9:13, 0]).all() and np.isnan(y).sum() == 16


def test_a_product_with_a_second_use_ends_a_resize():
    def fn(x):
        triangle = jnp.maximum(0, 1 - abs(jnp.arange(16.0) / 2 - jnp.arange(8.0)[:, None]))
        rows = jnp.einsum("hwc,hH->wcH", x, triangle)
        return rows, jnp.einsum("wcH,wW->HWc", rows, triangle)

    assert len(assert_values_kept(fn, *whole_numbers((8, 8, 8)), passes="resize-select-form")) == 2


def gather(x, indices):
    """Take the given `indices` along axis 1."""
    return lax.gather(x, np.int32(indices)[:, None], lax.GatherDimensionNumbers((0, 2), (1,), (1,)), (8, 1, 8))


def scatter(x, indices, start=0, combine=lax.scatter_add, windows=(0, 2)):
    """Combine the slices of `x` along axis 1 into the given `indices` of a tensor that is filled with `start`."""
    numbers = lax.ScatterDimensionNumbers(windows, (1,), (1,))
    return combine(jnp.full((8, 4, 8), start, x.dtype), np.int32(indices)[:, None], x, numbers)


@pytest.mark.parametrize(
    ("fn", "rewrites"),
    [
        (lambda x: gather(x, np.arange(16) // 2), 1),
        (lambda x: gather(x, np.arange(16) % 8), 0),
        (lambda x: gather(x, np.arange(16)[::-1] // 2), 0),
        (lambda x: scatter(x, np.arange(8) // 2), 1),
        (lambda x: scatter(x, np.arange(8) % 4), 0),
        (lambda x: scatter(x, np.arange(8) // 2, start=1), 0),
        (lambda x: scatter(x, np.arange(8) // 2, combine=lax.scatter_max), 0),
        (lambda x: scatter(x, np.arange(8) // 2, windows=(1, 2)), 0),
        (lambda x: scatter(x.astype(int) * 2**25 + 1, np.arange(8) // 2), 0),
    ],
)
def test_near_misses_keep_their_values(fn, rewrites):
    assert len(assert_values_kept(fn, *whole_numbers((8, 8, 8)), passes="resize-select-form")) == rewrites
