"""The generated exp, sigmoid, tanh, erf and erfc are as accurate as XLA's, and right for infinities and NaNs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from guarded import GuardedRunner
from scipy import special

from hlopass.passes.lib.cpu.kernels.loop_fusion import FULL_SIZE, LoopFusionKernel
from hlopass.passes.lib.cpu.machine import host
from hlopass.passes.lib.cpu.runtime.stored_graphs import decode_graph

# Each row has an opcode, the function in float64 and in JAX, and a range in which its results are normal numbers.
FUNCTIONS = [
    ("exponential", np.exp, jnp.exp, -86.9, 88.72),
    ("sigmoid", special.expit, jax.nn.sigmoid, -86.9, 30),
    ("tanh", np.tanh, jnp.tanh, -12, 12),
    ("chlo.erf", special.erf, jax.lax.erf, -5, 5),
    ("chlo.erfc", special.erfc, jax.lax.erfc, -5, 9),
]
SIGMOID = ["=1.0", "=1.0", "0", "negate", "exponential", "add", "divide"]


def computed(words, x):
    graph = decode_graph(SIGMOID if words == ["sigmoid"] else ["0", *words])
    return GuardedRunner(LoopFusionKernel("f32", host().bits, 1, 1, x.size, 1, (FULL_SIZE,), graph, (FULL_SIZE,)))(x)


@pytest.mark.parametrize(("word", "exact", "stock", "low", "high"), FUNCTIONS)
def test_it_is_as_accurate_as_xlas(word, exact, stock, low, high):
    small = np.geomspace(1e-30, 1, 20_000)
    x = np.float32(np.concatenate([np.linspace(low, high, 200_001), small, -small]))
    wanted = exact(np.float64(x))
    ours, theirs = (
        (abs(y - wanted) / np.spacing(np.float32(abs(wanted)))).max()
        for y in (computed([word], x), np.asarray(stock(x)))
    )
    assert ours <= max(theirs, 1) + 0.5


@pytest.mark.parametrize(("word", "exact"), [row[:2] for row in FUNCTIONS])
def test_infinities_nans_zeros_and_overflow(word, exact):
    x = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 88.73, -110, 1e4, -1e4, 3e38, -3e38])
    with np.errstate(over="ignore"):
        wanted, found = np.float32(exact(np.float64(x))), computed([word], x)
    np.testing.assert_allclose(found, wanted, 2e-7)
    np.testing.assert_array_equal(np.signbit(found[1:]), np.signbit(wanted[1:]))


def test_a_sigmoid_whose_exponential_is_stored_has_the_bits_that_follow_from_that():
    x = np.linspace(-9, 9, 4096, dtype=np.float32)
    graph = decode_graph([*SIGMOID, "@4"])
    kernel = LoopFusionKernel("f32", host().bits, 1, 1, x.size, 1, (FULL_SIZE,), graph, (FULL_SIZE,) * 2)
    sigmoid, power = GuardedRunner(kernel).results(x)
    np.testing.assert_array_equal(sigmoid, 1 / (1 + power))
    assert (sigmoid != computed(["sigmoid"], x)).any()


def test_a_nan_of_any_bits_stays_one_through_ops_in_bfloat16():
    x = np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7FC0FFFF] * 4, np.uint32).view(np.float32)
    for words in (["bf16"], ["=1.0", "add", "bf16"], ["bf16", "exponential", "bf16", "=1.0", "add", "bf16"]):
        assert np.isnan(computed(words, x)).all()
