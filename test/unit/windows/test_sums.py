"""Checks `reduce-fuse-sums`: its values and its accuracy against stock XLA, and the reductions that it leaves alone."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import lower, whole_numbers
from test_windows import kernels, same_as_stock  # noqa: F401

import hlopass

pytestmark = pytest.mark.usefixtures("every_rewrite_pays")
# The terms to sum, from two tensors and a vector `a` along their last axis.
TERMS = [
    lambda x, y, a: x * y,
    lambda x, y, a: jnp.square(x - a),
    lambda x, y, a: (x - a) * (a + y),
    lambda x, y, a: -(x * 2),
    lambda x, y, a: (x + y) * a[None, None],
    lambda x, y, a: (x - y[..., :1]) * y,
]


@pytest.mark.slow
def test_sums_of_products(kernels):  # noqa: F811
    rng = np.random.default_rng(0)
    for seed, term in enumerate(TERMS * 2):
        shape = int(rng.integers(1, 5)), int(rng.choice([64, 77, 3001])), int(rng.choice([8, 11, 64, 83, 200]))
        x, y, a = whole_numbers(shape, shape, shape[-1:], seed=seed)
        x.flat[rng.integers(x.size)] = np.nan
        assert same_as_stock(lambda *args, term=term: term(*args).sum((0, 1)), x, y, a, kernels=kernels) == kernels


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.sum((0, 1)),
        lambda x: (x * x).sum((1, 2)),
        lambda x: (x * x).max((0, 1)),
        lambda x: (x * x[..., :1]).sum((0, 1)),
        lambda x: (x + x[::-1]).sum((0, 1)),
        lambda x: jax.lax.reduce(x * x, 1.0, jax.lax.add, (0, 1)),
        lambda x: (x.astype(int) * 3).sum((0, 1)),
    ],
)
def test_other_reductions_are_left_alone(fn):
    x = np.ones((9, 80, 16), np.float32)
    assert lower(fn, x, kernels=True).as_text() == jax.jit(fn).lower(x).as_text()


def test_a_batch_norms_gradient_is_as_accurate_as_stocks():
    norm = nn.BatchNorm(use_running_average=False)
    rng = np.random.default_rng(0)
    x, dy = (1 + rng.standard_normal((32, 64, 64, 24), np.float32) for _ in range(2))
    variables = norm.init(jax.random.key(0), x)

    def gradients(variables, x, dy):
        return jax.vjp(lambda weights, x: norm.apply(weights, x, mutable="batch_stats")[0], variables, x)[1](dy)[1]

    lowered = lower(gradients, variables, x, dy, kernels=True)
    with jax.enable_x64():
        exact = np.asarray(jax.jit(gradients)(*jax.tree.map(np.float64, (variables, x, dy))))
    ours, stock = (
        np.linalg.norm(np.asarray(fn(variables, x, dy)) - exact) for fn in (lowered.compile(), jax.jit(gradients))
    )
    assert lowered.as_text().count("@hlopass.kernel") >= 3 and ours <= 4 * stock


def test_a_long_sum_of_like_terms_is_as_accurate_as_stocks():
    x = np.random.default_rng(0).choice(np.float32([0.3, 0.31]), (1 << 14, 16))
    exact = np.square(x).sum(0, np.float64)
    function = jax.jit(lambda x: (x * x).sum(0))
    with hlopass.enable(strict=True):
        assert "hlopass.kernel" in function.lower(x).as_text()
        ours = function(x)
    assert np.linalg.norm(ours - exact) <= 4 * np.linalg.norm(function(x) - exact)
