"""`dot-generate-kernel` against stock XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import lower, whole_numbers

import hlopass

pytestmark = pytest.mark.usefixtures("every_rewrite_pays")


def kernels(fn, *args):
    lowered = lower(fn, *args, kernels=True)
    jax.tree.map(np.testing.assert_array_equal, lowered.compile()(*args), jax.jit(fn)(*args))
    return lowered.as_text().count("@hlopass.kernel")


def step(x, w, dy):
    y, gradients = jax.vjp(jnp.dot, x, w)
    return y, *gradients(dy)


@pytest.mark.slow
def test_a_dense_layer_and_its_gradients():
    rng = np.random.default_rng(0)
    for seed in range(8):
        rows = [(7001,), (3, 2500), (1, 7100), (5, 41, 37)][seed % 4]
        inputs, outputs = rng.permutation([rng.integers(24, 129), rng.integers(48, 300)]).tolist()
        x, w, dy = whole_numbers((*rows, inputs), (inputs, outputs), (*rows, outputs), seed=seed)
        x.flat[rng.integers(x.size)] = np.nan
        assert kernels(step, x, w, dy) == 3


def test_only_a_product_that_is_not_sharded():
    mesh, arguments = jax.sharding.Mesh(jax.devices(), "d"), whole_numbers((8 * 4096, 48), (48, 40))
    x = jax.device_put(arguments[0], jax.NamedSharding(mesh, jax.P("d")))
    assert kernels(lambda x, w: x @ w, x, arguments[1]) == 0
    assert (
        kernels(
            jax.shard_map(lambda x, w: x @ w, mesh=mesh, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d")),
            x,
            arguments[1],
        )
        == 1
    )


def exempt(x, w):
    with hlopass.leave_alone():
        return x @ w


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: x[:1000] @ w,
        lambda x, w: x @ w[:, :3],
        lambda x, w: x @ jnp.tile(w, 9),
        lambda x, w: x.astype(int) @ w.astype(int),
        lambda x, w: x.reshape(2, -1, 64) @ jnp.stack([w, w]),
        lambda x, w: x.reshape(64, -1).T @ w,
        lambda x, w: jnp.dot(x, w, precision="F32_F32_F32"),
        lambda x, w: jnp.tensordot(x.reshape(64, 128, 64), x.reshape(128, 64, 64), ((0, 1), (1, 0))),
        exempt,
    ],
)
def test_what_is_left_alone(fn):
    assert kernels(fn, *whole_numbers((8192, 64), (64, 64))) == 0
