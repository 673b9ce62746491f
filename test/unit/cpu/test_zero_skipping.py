"""Implicit GEMM kernels skip zeros only after a ReLU or its like, and skipping changes no value, not even a NaN.

These tests go through JAX. `test_gemm.py` checks the same kernels on drawn shapes.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import lower, whole_numbers

from benchmarks.programs.layer import Layer
from hlopass.passes.lib.cpu.kernels.convolutions import conv_kernel_calls
from hlopass.passes.lib.cpu.kernels.direct.kernel import DirectConvKernel
from hlopass.passes.lib.cpu.machine import VECTOR_BITS_VARIABLE, Machine

pytestmark = pytest.mark.skipif(Machine.widest().bits < 256, reason="zeros are skipped only with 256-bit vectors")
LAYER = Layer(2, (12, 14), (1, 1), (128, 128))
SHAPES = [like.shape for like in LAYER.shapes()]


@pytest.fixture(autouse=True)
def vectors_of_256_bits(monkeypatch):
    monkeypatch.setenv(VECTOR_BITS_VARIABLE, "256")


def compile_and_list_skipping(fn, *args):
    """Return `fn` compiled with kernels, and for each of its convolution kernels, whether that skips zeros."""
    lowered = lower(fn, *args, kernels=True)
    kernels = (kernel for _, kernel in conv_kernel_calls(lowered.compiler_ir()))
    return lowered.compile(), [
        not isinstance(kernel, DirectConvKernel) and kernel.blocking.skips_zeros for kernel in kernels
    ]


def step(x, weights, dy):
    """Return the output and both gradients of a layer between two ReLUs, so that all three kernels see many zeros."""
    y, back = jax.vjp(lambda x, weights: jax.nn.relu(LAYER.forward(jax.nn.relu(x), weights)), x, weights)
    return y, *back(dy)


@pytest.mark.parametrize("special", [0, np.nan, np.inf])
def test_a_zero_times_an_infinity_is_nan_in_the_output_and_in_both_gradients(special):
    x, weights, dy = whole_numbers(*SHAPES)
    weights[0, 0, 5, 70] = special
    dy[1, 3, :, 9] = special
    ours, skips = compile_and_list_skipping(step, x, weights, dy)
    assert skips == [True] * 3

    with np.errstate(invalid="ignore"):
        y = np.einsum("nhwc,cf->nhwf", np.maximum(x, 0), weights[0, 0])
        masked = np.where(y > 0, dy, 0)
        dx = np.where(x > 0, np.einsum("nhwf,cf->nhwc", masked, weights[0, 0]), 0)
        expected = np.maximum(y, 0), dx, np.einsum("nhwc,nhwf->cf", np.maximum(x, 0), masked)[None, None]
    for found, wanted in zip(ours(x, weights, dy), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)
        assert np.isnan(wanted).any() == bool(special)


def test_a_row_has_the_same_bits_whether_its_neighbours_have_zeros_or_not():
    rng = np.random.default_rng(0)
    x, weights = (rng.standard_normal(shape, np.float32) for shape in SHAPES[:2])
    ours, skips = compile_and_list_skipping(lambda x, weights: LAYER.forward(jax.nn.relu(x), weights), x, weights)
    is_kept = (np.arange(14) % 7 == 0)[:, None]
    sparse, dense = (np.asarray(ours(np.where(is_kept, x, other), weights))[:, :, ::7] for other in (-abs(x), abs(x)))
    assert skips == [True] and sparse.tobytes() == dense.tobytes()


@pytest.mark.parametrize(
    ("activation", "skips"),
    [
        (jax.nn.relu6, True),
        (lambda x: jnp.clip(x, 0, 2), True),
        (lambda x: jax.lax.clamp(0.0, x, 2.0), True),
        (lambda x: jnp.concatenate([jax.nn.relu(x[..., :64]), jax.nn.relu(-x[..., 64:])], -1), True),
        (lambda x: jnp.concatenate([jax.nn.relu(x[..., :8]), x[..., 8:]], -1), False),
        (jax.nn.leaky_relu, False),
        (lambda x: jnp.maximum(x, -1), False),
        (lambda x: jnp.where(x[::-1] < 2.5, x, 0), False),
        (lambda x: jax.nn.relu(x) + 1, False),
    ],
)
def test_only_an_input_with_many_zeros_gets_a_skipping_kernel(activation, skips):
    def fn(x, weights):
        return LAYER.forward(activation(x), weights)

    arguments = whole_numbers(*SHAPES[:2])
    ours, found = compile_and_list_skipping(fn, *arguments)
    assert found == [skips]
    np.testing.assert_allclose(ours(*arguments), jax.jit(fn)(*arguments), atol=1e-4)


def test_ragged_features_whose_last_block_would_pass_64_terms_are_not_skipped():
    layer = Layer(2, (12, 14), (1, 1), (127, 128))
    x, weights = whole_numbers(*(like.shape for like in layer.shapes()[:2]))
    ours, skips = compile_and_list_skipping(lambda x, weights: layer.forward(jax.nn.relu(x), weights), x, weights)
    np.testing.assert_array_equal(ours(x, weights), np.maximum(x, 0) @ weights[0, 0])
    assert skips == [False]
