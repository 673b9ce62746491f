"""`conv-move-features` against stock XLA."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conv_checks import convolutions, lower, whole_numbers
from jax import lax
from jax.extend.mlir.dialects import stablehlo

import hlopass
from hlopass.dialect_utils import find_ops
from hlopass.dialect_utils.conv.op import read_convolution
from hlopass.passes import conv_move_features


def conv(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", feature_group_count=x.shape[1] // kernel.shape[1])


def exempt(x):
    with hlopass.leave_alone():
        return x + 1


# Each keeps 16 features, and whole numbers.
BETWEEN = [
    jax.nn.relu6,
    lambda x: x + jnp.arange(16.0)[:, None, None],
    lambda x: x * (jnp.arange(x.shape[2]) % 3)[:, None],
    lambda x: x - x.sum(1, keepdims=True),
    lambda x: x + jnp.sign(x.sum((0, 2, 3), keepdims=True)),
    lambda x: x + jnp.sign(x.sum(0)),
    lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 2), (1, 1, 1, 1), [(0, 0), (0, 0), (2, 0), (0, 1)]),
    lambda x: x + jnp.sign(lax.reduce_window(x, 0.0, lax.add, (1, 1, *x.shape[2:]), (1,) * 4, "VALID")),
    lambda x: jax.vmap(eqx.nn.MaxPool2d(2, 1))(x),
    lambda x: jnp.pad(x, [(0, 0), (0, 0), (1, 2), (0, 1)], "reflect"),
    lambda x: lax.pad(x, 1.0, [(0, 0, 0), (0, 0, 0), (1, 0, 0), (0, -1, 1)])[:, :, 1:, ::2],
    lambda x: jnp.concatenate([x[:, 5:], x[:, :5, ::-1]], 1),
    lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 3, 2, 1), (1,) * 4, "SAME"),
    lambda x: jnp.clip(x, -1, 4).astype(int).astype("f") + x,
    lambda x: jnp.swapaxes(x, 2, 3),
    lambda x: x[:, :, :16].swapaxes(1, 2) + x[:, :, :16],
    lambda x: x.reshape(x.shape[0], 4, -1).cumsum(1).reshape(x.shape) + x,
    lambda x: lax.cond(x.max() > 0, lambda: -x, lambda: x),
    lambda x: lax.fori_loop(0, 2, lambda _, own: own + x, x),
    exempt,
]


def moved(fn, *args, passes="conv-move-features"):
    """How many ends of convolutions have their features last, once the values are seen to be stock's."""
    lowered = lower(fn, *args, kernels=True, passes=passes)
    jax.tree.map(np.testing.assert_array_equal, lowered.compile()(*args), jax.jit(fn)(*args))
    layouts = [read_convolution(op)[1] for op in convolutions(lowered.compiler_ir())]
    return sum((own.input[-1] == 3) + (own.result[-1] == 3) for own in layouts)


@pytest.mark.parametrize("passes", ["conv-move-features", "default"])
def test_drawn_networks_with_every_web_moved(monkeypatch, passes):
    monkeypatch.setattr(conv_move_features, "_LEAST_RATIO", 0)
    rng, counts = np.random.default_rng(len(passes)), []
    for seed, order in enumerate(rng.permutation(len(BETWEEN)).reshape(-1, 2)):
        shapes = (16, 3, 3, 3), (16, int(rng.choice([1, 4, 16])), 3, 2), (16, 16, 1, 1)
        x, *kernels = whole_numbers((int(rng.integers(1, 4)), 3, 18, 21), *shapes, seed=seed)
        kernels = [own * (rng.random(own.shape) < 0.1) for own in kernels]

        def loss(kernels, x, order=order):
            for kernel, index in zip(kernels, order, strict=False):
                x = BETWEEN[index](conv(x, kernel))
            return (y := conv(x, kernels[2])).sum(), y

        counts.append(moved(jax.grad(loss, (0, 1), has_aux=True), kernels, x, passes=passes))
    assert min(counts) > 0 or passes == "default"


def test_an_equinox_network_needs_no_transposes():
    layers = [
        eqx.nn.Conv2d(3 if first else 16, 16, 3, padding=1, key=jax.random.key(0)) for first in (True, False, False)
    ]
    layers = jax.tree.map(lambda own: jnp.round(own * 7), layers)

    def loss(layers, x):
        for layer in layers:
            x = eqx.nn.MaxPool2d(2, 1)(jax.nn.relu6(layer(x)))
        return x.sum()

    step, (x,) = jax.grad(lambda *args: jax.vmap(loss, (None, 0))(*args).sum()), whole_numbers((2, 3, 20, 22))
    assert moved(step, layers, x) >= 9
    transposes = find_ops(lower(step, layers, x, kernels=True).compiler_ir(), stablehlo.TransposeOp)
    assert all(
        list(op.permutation) == sorted(op.permutation) for op in transposes if np.prod(op.result.type.shape) > 4096
    )


@pytest.mark.parametrize(
    ("features", "between"),
    [
        (8, jax.nn.relu),
        (16, exempt),
        (16, lambda x: x.reshape(2, 4, -1)[:, ::-1].reshape(x.shape)),
        (16, lambda x: x + x.swapaxes(1, 2)),
    ],
)
def test_what_is_left_alone(features, between):
    x, kernel = whole_numbers((2, features, 16, 21), (features, features, 3, 3))

    def fn(x, kernel):
        return conv(between(conv(x, kernel)), kernel)

    assert (
        lower(fn, x, kernel, kernels=True, passes="conv-move-features").as_text()
        == jax.jit(fn).lower(x, kernel).as_text()
    )
