"""`dot-generate-kernel` against stock XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import lower, whole_numbers

import hlopass
from benchmarks.programs.layer import Layer
from hlopass.passes.lib.cpu.machine import VECTOR_BITS_VARIABLE, Machine

pytestmark = pytest.mark.usefixtures("every_rewrite_pays")


def kernels(fn, *args):
    lowered = lower(fn, *args, kernels=True)
    results = (jax.tree.map(np.float64, run(*args)) for run in (lowered.compile(), jax.jit(fn)))
    jax.tree.map(np.testing.assert_array_equal, *results)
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


def after_a_convolution(x, filters, w, dy):
    layer = Layer(len(x), x.shape[1:-1], (3,), (x.shape[-1],) * 2, groups=x.shape[-1])
    return step(jnp.clip(layer.forward(x, filters), -3, 3), w, dy)


@pytest.mark.skipif(Machine.widest().bits < 256, reason="wide layers get kernels only with 256-bit vectors")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wide_layer_and_its_gradients_in_a_convolutional_network(dtype, monkeypatch):
    monkeypatch.setenv(VECTOR_BITS_VARIABLE, "256")
    rng = np.random.default_rng(len(dtype))
    for seed in range(2):
        rows, (inputs, outputs) = (seed + 1, int(rng.integers(200, 400))), rng.integers(160, 600, 2).tolist()
        shapes = (*rows, inputs), (3, 1, inputs), (inputs, outputs), (*rows, outputs)
        x, filters, w, dy = whole_numbers(*shapes, seed=seed, dtype=dtype)
        dy.flat[rng.integers(dy.size)] = np.nan
        assert kernels(after_a_convolution, x, filters, w, dy) >= 4
        text = lower(after_a_convolution, x, filters, w, dy, kernels=True).as_text()
        assert "dot_general" not in text and "transpose" not in text
        assert kernels(step, x, w, dy) == 0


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
