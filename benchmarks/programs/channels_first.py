"""The layers of `architectures.py` with their channels first, as a port from PyTorch would write them in JAX."""

from __future__ import annotations

import collections
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.programs.architectures import FlaxLayers

# The defaults of Flax.
_BATCH_NORM_EPSILON = 1e-5
_EPSILON = 1e-6
_MOMENTUM = 0.9


def with_torch_weights(variables: Any) -> Any:
    """Return Flax's variables, or their gradients, with each kernel's output and input features first: OIHW."""
    return jax.tree.map(lambda array: jnp.moveaxis(array, (-1, -2), (0, 1)) if array.ndim > 1 else array, variables)


class ChannelsFirstLayers:
    """The methods of `FlaxLayers` on NCHW tensors. Each call takes the next variables of its kind of layer.

    The norms use the formulas of Flax, so that only the layout differs.
    """

    relu, relu6, gelu = map(staticmethod, (FlaxLayers.relu, FlaxLayers.relu6, FlaxLayers.gelu))
    silu, sigmoid = map(staticmethod, (FlaxLayers.silu, FlaxLayers.sigmoid))

    def __init__(self, variables: Any, *, is_training: bool, has_torch_weights: bool) -> None:
        self._variables = variables
        self._is_training = is_training
        self._has_torch_weights = has_torch_weights
        self._counts: dict[str, int] = collections.defaultdict(int)
        self.statistics: dict[str, dict[str, jax.Array]] = {}
        """The new running statistics of the batch norms, in training."""

    def conv(
        self, x: Any, features: int, taps: int, stride: int = 1, groups: int = 1, bias: bool = False, pads: bool = True
    ) -> Any:
        _, weights = self._next("Conv")
        rank = x.ndim - 2
        padding = [(taps // 2 if pads and taps != stride else 0,) * 2] * rank
        options = {"dimension_numbers": self._dimension_numbers(rank), "feature_group_count": groups}
        y = lax.conv_general_dilated(x, weights["kernel"], (stride,) * rank, padding, **options)
        return y + _per_channel(weights["bias"], y) if bias else y

    def up(self, x: Any, features: int) -> Any:
        _, weights = self._next("ConvTranspose")
        rank = x.ndim - 2
        y = lax.conv_transpose(x, weights["kernel"], (2,) * rank, "SAME", None, self._dimension_numbers(rank))
        return y + _per_channel(weights["bias"], y)

    def doubled(self, x: Any) -> Any:
        return jax.image.resize(x, (*x.shape[:2], *(2 * size for size in x.shape[2:])), "bilinear")

    def batch_norm(self, x: Any) -> Any:
        name, weights = self._next("BatchNorm")
        statistics = running = self._variables["batch_stats"][name]
        if self._is_training:
            statistics = dict(zip(("mean", "var"), _moments(x, (0, *range(2, x.ndim))), strict=True))
            self.statistics[name] = {
                key: _MOMENTUM * running[key] + (1 - _MOMENTUM) * value for key, value in statistics.items()
            }
        mean, variance = (_per_channel(statistics[key], x) for key in ("mean", "var"))
        return _normalized(x, mean, variance + _BATCH_NORM_EPSILON, weights)

    def group_norm(self, x: Any, groups: int) -> Any:
        _, weights = self._next("GroupNorm")
        moments = _moments(x.reshape(len(x), groups, -1), (2,))
        mean, variance = (_per_channel(jnp.repeat(each, x.shape[1] // groups, 1), x) for each in moments)
        return _normalized(x, mean, variance + _EPSILON, weights)

    def layer_norm(self, x: Any) -> Any:
        _, weights = self._next("LayerNorm")
        mean, variance = (each[:, None] for each in _moments(x, (1,)))
        return _normalized(x, mean, variance + _EPSILON, weights)

    def dense(self, x: Any, features: int) -> Any:
        _, weights = self._next("Dense")
        kernel = weights["kernel"].T if self._has_torch_weights else weights["kernel"]
        return jnp.moveaxis(jnp.moveaxis(x, 1, -1) @ kernel + weights["bias"], -1, 1)

    def max_pool(self, x: Any, taps: int) -> Any:
        rank = x.ndim - 2
        padding = [(0, 0)] * 2 + [((taps - 1) // 2,) * 2] * rank
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, *[taps] * rank), (1, 1, *[2] * rank), padding)

    def join(self, first: Any, second: Any) -> Any:
        return jnp.concatenate([first, second], 1)

    def mean(self, x: Any, keepdims: bool = False) -> Any:
        return x.mean(tuple(range(2, x.ndim)), keepdims=keepdims)

    def _dimension_numbers(self, rank: int) -> tuple[str, str, str]:
        """Return the layouts of a convolution's input, kernel and result."""
        spatial = "DHW"[-rank:]
        return f"NC{spatial}", f"OI{spatial}" if self._has_torch_weights else f"{spatial}IO", f"NC{spatial}"

    def _next(self, kind: str) -> tuple[str, dict[str, jax.Array]]:
        """Return Flax's name for the next layer of a kind, such as "Conv_3", and its weights."""
        name = f"{kind}_{self._counts[kind]}"
        self._counts[kind] += 1
        return name, self._variables["params"][name]


def _per_channel(values: jax.Array, like: jax.Array) -> jax.Array:
    """Append an axis of size 1 to `values` for each spatial dimension of `like`."""
    return values.reshape(*values.shape, *[1] * (like.ndim - 2))


def _moments(x: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """Return the mean and the variance over some axes."""
    mean = x.mean(axes)
    return mean, jnp.maximum(0, jnp.square(x).mean(axes) - jnp.square(mean))


def _normalized(x: jax.Array, mean: jax.Array, variance: jax.Array, weights: dict[str, jax.Array]) -> jax.Array:
    """Normalize `x`, and apply a norm's scale and bias."""
    return (x - mean) * (lax.rsqrt(variance) * _per_channel(weights["scale"], x)) + _per_channel(weights["bias"], x)
