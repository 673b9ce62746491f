"""Whole training steps of small Flax and Equinox models. Each builder returns the step, the forward pass, and their
arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp


class Model(NamedTuple):
    step: Callable[..., Any]
    forward: Callable[..., Any]
    arguments: tuple[Any, ...]


class MobileNet(nn.Module):
    """The inverted residual blocks of MobileNetV2."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.relu6(nn.Conv(16, (3, 3), 2)(x))
        for features, stride in [(24, 2), (24, 1), (32, 2), (32, 1), (64, 2), (64, 1)]:
            wide = 4 * x.shape[-1]
            h = nn.relu6(nn.Conv(wide, (1, 1))(x))
            h = nn.relu6(nn.Conv(wide, (3, 3), stride, feature_group_count=wide)(h))
            h = nn.LayerNorm()(nn.Conv(features, (1, 1))(h))
            x = x + h if h.shape == x.shape else h
        return nn.Dense(10)(x.mean((1, 2)))


class ConvNeXt(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features, patch in [(48, 4), (96, 2)]:
            x = nn.LayerNorm()(nn.Conv(features, (patch, patch), patch)(x))
            for _ in range(2):
                h = nn.LayerNorm()(nn.Conv(features, (7, 7), feature_group_count=features)(x))
                x += nn.Dense(features)(nn.gelu(nn.Dense(4 * features)(h)))
        return nn.Dense(10)(x.mean((1, 2)))


class UNet3D(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        skips = []
        for features in (16, 32):
            skips.append(x := nn.relu(nn.Conv(features, (3, 3, 3))(x)))
            x = nn.relu(nn.Conv(2 * features, (2, 2, 2), 2)(x))
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (2, 2, 2), (2, 2, 2))(x)
            x = nn.relu(nn.Conv(skip.shape[-1], (3, 3, 3))(jnp.concatenate([x, skip], -1)))
        return nn.Conv(2, (1, 1, 1))(x)


class ConvGRU(eqx.Module):
    """A recurrent net on one video. Equinox puts channels first."""

    gates: eqx.nn.Conv2d
    candidate: eqx.nn.Conv2d

    def __init__(self, inputs: int, hidden: int, key: jax.Array) -> None:
        first, second = jax.random.split(key)
        self.gates = eqx.nn.Conv2d(inputs + hidden, 2 * hidden, 3, padding=1, key=first)
        self.candidate = eqx.nn.Conv2d(inputs + hidden, hidden, 3, padding=1, key=second)

    def __call__(self, frames: jax.Array) -> jax.Array:
        def advance(h: jax.Array, frame: jax.Array) -> tuple[jax.Array, None]:
            reset, update = jnp.split(jax.nn.sigmoid(self.gates(jnp.concatenate([frame, h]))), 2)
            return h + update * (jnp.tanh(self.candidate(jnp.concatenate([frame, reset * h]))) - h), None

        return jax.lax.scan(advance, jnp.zeros((self.candidate.out_channels, *frames.shape[2:])), frames)[0]


class SmallCNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in (16, 32, 64):
            x = nn.avg_pool(jnp.tanh(nn.Conv(features, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


def _data(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(1), shape)


def _trained(apply: Callable[..., jax.Array], parameters: Any, x: jax.Array) -> Model:
    """The step returns the gradients, so that an error in one is not hidden by adding it to a weight."""
    return Model(jax.grad(lambda parameters, x: jnp.mean((apply(parameters, x) - 1) ** 2)), apply, (parameters, x))


def _flax(module: nn.Module, x: jax.Array) -> Model:
    return _trained(module.apply, jax.jit(module.init)(jax.random.key(0), x), x)


def _per_example_gradients() -> Model:
    """The step of differentially private training: each example's gradient is clipped before the mean is taken."""
    plain = _flax(SmallCNN(), _data(32, 32, 32, 3))

    def step(parameters: Any, x: jax.Array) -> Any:
        gradients = jax.vmap(plain.step, (None, 0))(parameters, x[:, None])
        norms = jnp.sqrt(sum(jnp.sum(g.reshape(len(g), -1) ** 2, 1) for g in jax.tree.leaves(gradients)))
        return jax.tree.map(lambda g: jnp.tensordot(1 / jnp.maximum(norms, 1), g, 1) / len(g), gradients)

    return plain._replace(step=step)


MODELS: dict[str, Callable[[], Model]] = {
    "mobilenet": lambda: _flax(MobileNet(), _data(8, 96, 96, 3)),
    "convnext": lambda: _flax(ConvNeXt(), _data(8, 96, 96, 3)),
    "unet_3d": lambda: _flax(UNet3D(), _data(1, 32, 32, 32, 1)),
    "conv_gru": lambda: _trained(
        lambda m, x: jax.vmap(m)(x), ConvGRU(3, 16, jax.random.key(0)), _data(4, 6, 3, 24, 24)
    ),
    "per_example_gradients": _per_example_gradients,
}
