"""Small convolutional classifiers, as tutorials write them. XLA can run the whole of one as a single fusion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from benchmarks.cpu.ordinary.catalogue import Program, normal, program

_BATCHES = {f"batch {size}": (size,) for size in (1, 16, 128, 2048)}
_WINDOW = 1, 2, 2, 1


def _max_pool(x: Array) -> Array:
    return lax.reduce_window(x, -np.inf, lax.max, _WINDOW, _WINDOW, "VALID")


def _mean_pool(x: Array) -> Array:
    return lax.reduce_window(x, 0.0, lax.add, _WINDOW, _WINDOW, "VALID") / 4


def _classifier(
    image: Sequence[int],
    kernels: Sequence[Sequence[int]],
    widths: Sequence[int],
    *,
    padding: str,
    pool: Callable[[Array], Array],
    stride: int = 1,
    activation: Callable[[Array], Array] = jax.nn.relu,
) -> Program:
    """Return a classifier's inference, with its arguments.

    Each of the `kernels` is followed by the activation and the pool. Dense layers of the given `widths` come last.
    """

    def features(x: Array, layers: Any) -> Array:
        for kernel, bias in layers:
            x = lax.conv_general_dilated(
                x, kernel, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = pool(activation(x + bias))
        return x.reshape(len(x), -1)

    def classify(x: Array, layers: Any, matrices: Sequence[Array]) -> Array:
        x = features(x, layers)
        for matrix in matrices[:-1]:
            x = activation(x @ matrix)
        return x @ matrices[-1]

    x = normal(*image)
    layers = [(normal(*shape, scale=0.1), normal(shape[-1], scale=0.1)) for shape in kernels]
    sizes = [jax.eval_shape(features, x, layers).shape[1], *widths]
    return classify, (x, layers, [normal(*pair, scale=0.1) for pair in zip(sizes, widths, strict=False)])


@program(**_BATCHES)
def mnist(batch: int) -> Program:
    return _classifier((batch, 28, 28, 1), [(3, 3, 1, 32), (3, 3, 32, 64)], [10], padding="VALID", pool=_max_pool)


@program(**_BATCHES)
def mnist_with_mean_pools(batch: int) -> Program:
    return _classifier((batch, 28, 28, 1), [(3, 3, 1, 32), (3, 3, 32, 64)], [256, 10], padding="SAME", pool=_mean_pool)


@program(**_BATCHES)
def lenet(batch: int) -> Program:
    kernels = (5, 5, 1, 6), (5, 5, 6, 16)
    return _classifier(
        (batch, 32, 32, 1), kernels, [120, 84, 10], padding="VALID", pool=_mean_pool, activation=jnp.tanh
    )


@program(**_BATCHES)
def cifar(batch: int) -> Program:
    kernels = (3, 3, 3, 32), (3, 3, 32, 64), (3, 3, 64, 64)
    return _classifier((batch, 32, 32, 3), kernels, [64, 10], padding="SAME", pool=_max_pool)


@program(**_BATCHES)
def strided_classifier(batch: int) -> Program:
    kernels = (3, 3, 1, 16), (3, 3, 16, 32)
    return _classifier((batch, 28, 28, 1), kernels, [10], padding="SAME", pool=lambda x: x, stride=2)


@program(**_BATCHES)
def mnist_step(batch: int) -> Program:
    classify, arguments = mnist(batch)
    return jax.grad(lambda *given: jnp.square(classify(*given)).mean(), (1, 2)), arguments
