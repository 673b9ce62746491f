"""Time pooling, sliding windows and cumulative sums, in stock JAX and with hlopass.

taskset -c 0 python -m benchmarks.cpu.windows
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.harness.timing import compiled, settle_allocator, shortest_times

Function = Callable[[jax.Array], jax.Array]
VARIANTS = {"stock": {}, "kernels=False": {"strict": True, "kernels": False}, "default": {"strict": True}}


def maxima(taps: int, stride: int) -> Function:
    """Return a channels-last max pool of any rank."""
    return lambda x: nn.max_pool(x, (taps,) * (x.ndim - 2), (stride,) * (x.ndim - 2), "SAME")


def means(taps: int, stride: int) -> Function:
    """Return a channels-last 2-D mean pool that does not count its padding."""
    return lambda x: nn.avg_pool(x, (taps, taps), (stride, stride), "SAME", count_include_pad=False)


def gradient(pool: Function) -> Function:
    """Return the gradient of the sum of a pool's squared outputs."""
    return jax.grad(lambda x: jnp.square(pool(x).astype(np.float32)).sum())


def _channels_first_maxima(x: jax.Array) -> jax.Array:
    """Apply a 3x3 max pool of stride 2 to a channels-first tensor."""
    return lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")


def _bias_gradient(dy: jax.Array) -> jax.Array:
    """Compute the gradient of a bias, which is a sum over all axes but the last."""
    return jax.vjp(lambda bias: dy + bias, jnp.zeros(dy.shape[-1], dy.dtype))[1](dy)[0]


CASES: dict[str, tuple[Function, tuple[int, ...], str]] = {
    "max_2x2_gradient": (gradient(maxima(2, 2)), (16, 64, 64, 32), "float32"),
    "max_3x3_gradient": (gradient(maxima(3, 2)), (8, 64, 64, 64), "float32"),
    "max_3x3_gradient_channels_first": (gradient(_channels_first_maxima), (8, 64, 64, 64), "float32"),
    "max_3d_gradient": (gradient(maxima(2, 2)), (2, 32, 32, 32, 16), "float32"),
    "max_4d_gradient": (gradient(maxima(2, 2)), (1, 16, 16, 16, 16, 8), "float32"),
    "peaks_11x11": (maxima(11, 1), (4, 256, 256, 1), "float32"),
    "mean_3x3": (means(3, 1), (8, 48, 48, 64), "float32"),
    "mean_2x2_gradient_bf16": (gradient(means(2, 2)), (16, 64, 64, 32), "bfloat16"),
    "rolling_sum_120": (
        lambda x: lax.reduce_window(x, 0.0, lax.add, (1, 120), (1, 1), "VALID"),
        (64, 16384),
        "float32",
    ),
    "bias_gradient_bf16": (_bias_gradient, (16, 64, 64, 32), "bfloat16"),
    "cumsum_first_axis": (lambda x: jnp.cumsum(x, 0), (4096, 512), "float32"),
    "cummax_last_axis": (lambda x: lax.cummax(x, 1), (512, 4096), "float32"),
}


def main() -> None:
    """Print a row for each case, and then the speed of each variant over stock's."""
    settle_allocator()
    print(
        f"JAX {jax.__version__}. Each cell: {' / '.join(VARIANTS)}.\n\n"
        "| Case | Time, ms | Gain | Compile, s |\n|---|---|--:|---|"
    )
    # The first kernel of a process also loads LLVM.
    compiled(maxima(5, 1), [jnp.ones((8, 50, 50, 8))], strict=True)
    rows = []
    for name, (function, shape, dtype) in CASES.items():
        x = jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32), dtype)
        built = {variant: compiled(function, [x], **options) for variant, options in VARIANTS.items()}
        rows.append(
            shortest_times(
                {variant: functools.partial(executable, x) for variant, (executable, _) in built.items()}, 0.2
            )
        )
        cells = (
            " / ".join(f"{taken * 1e3:.2f}" for taken in rows[-1].values()),
            f"{rows[-1]['stock'] / rows[-1]['default']:.1f}",
        )
        print(
            f"| `{name}` | {' | '.join(cells)} | {' / '.join(f'{compiling:.2f}' for _, compiling in built.values())} |",
            flush=True,
        )
    print()
    for variant in list(VARIANTS)[1:]:
        gains = [row["stock"] / row[variant] for row in rows]
        print(
            f"- {variant}: {statistics.geometric_mean(gains):.1f} times as fast as stock, "
            f"and {min(gains):.2f} at least."
        )


if __name__ == "__main__":
    main()
