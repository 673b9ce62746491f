"""Measure how the time of lowering grows with a model's depth.

python -m benchmarks.lowering.depth
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

import hlopass

DEPTHS = 30, 300
Layer = Callable[[jax.Array, jax.Array], jax.Array]


def _convolve(x: jax.Array, kernel: jax.Array, padding: str = "SAME") -> jax.Array:
    """Apply a channels-last 2-D convolution."""
    return lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _wrapped(x: jax.Array) -> jax.Array:
    """Pad an image periodically by one element."""
    return jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap")


def _normed(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """Normalise along some axes."""
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def _pooled(x: jax.Array) -> jax.Array:
    """Apply a 3x3 max pool that keeps the size."""
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")


# The residual branches: each one's output is added to its input.
LAYERS: dict[str, Layer] = {
    "convolution, bias and relu": lambda x, kernel: jax.nn.relu(_convolve(x, kernel) + kernel[0, 0, 0]),
    "periodic convolution": lambda x, kernel: _convolve(_wrapped(x), kernel, "VALID"),
    "convolution, batch norm and pool": lambda x, kernel: _pooled(_normed(_convolve(x, kernel), (0, 1, 2))),
    "dense layer and layer norm": lambda x, kernel: jax.nn.gelu(_normed(x, (3,)) @ kernel[0, 0] * kernel[1, 1, 0]),
    "running sum": lambda x, kernel: jnp.cumsum(x * kernel[0, 0, 0], 1),
}


def lowering_seconds(layer: Layer, depth: int) -> tuple[float, float]:
    """Return the CPU time to lower the gradient of a residual network in stock JAX, and the time that the
    passes add.
    """

    def loss(kernels: list[jax.Array], x: jax.Array) -> jax.Array:
        for kernel in kernels:
            x += layer(x, kernel)
        return jnp.square(x).sum()

    kernel, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((3, 3, 16, 16), (8, 32, 32, 16)))
    times = []
    for switch in (hlopass.disable, lambda: hlopass.enable(strict=True)):
        with switch():
            traced = jax.jit(jax.grad(loss)).trace([kernel] * depth, x)
            gc.collect()
            start = time.process_time()
            traced.lower()
            times.append(time.process_time() - start)
    return times[0], times[1] - times[0]


def main() -> None:
    """Print a row for each kind of layer."""
    print(f"JAX {jax.__version__}. Each cell: {' / '.join(map(str, DEPTHS))} layers.\n")
    print("| Layer | Stock lowering, s | The passes add, s | Growth of their sum |\n|---|---|---|--:|")
    for name, layer in LAYERS.items():
        lowering_seconds(layer, 2)
        shallow, deep = (lowering_seconds(layer, depth) for depth in DEPTHS)
        cells = (f"{first:.2f} / {second:.2f}" for first, second in zip(shallow, deep, strict=True))
        print(f"| {name} | {' | '.join(cells)} | {sum(deep) / sum(shallow):.1f} |", flush=True)


if __name__ == "__main__":
    main()
