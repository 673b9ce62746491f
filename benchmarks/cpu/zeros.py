"""Measure what a layer gains by skipping the zeros of a ReLU, and what it loses if there are none.

    taskset -c 0 python -m benchmarks.cpu.zeros

No input is negative, so `relu` and `abs` give the same values. Only after `relu` does a kernel look for zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.timing import compiled, settle_allocator, shortest_times
from benchmarks.programs.layer import Layer

ZEROS = 0, 0.3, 0.5, 0.7, 0.9
LAYERS = {
    "3x3, 128 features on 28x28": Layer(4, (28, 28), (3, 3), (128, 128)),
    "3x3, 512 features on 7x7": Layer(4, (7, 7), (3, 3), (512, 512)),
    "1x1, 256 to 1,024 features on 14x14": Layer(4, (14, 14), (1, 1), (256, 1024)),
}


def output_and_gradient(layer: Layer, activation: Callable[..., Any], x: Any, kernel: Any, cotangent: Any) -> Any:
    """Return the two results that read the activated input: the layer's output and its kernel's gradient."""
    y, back = jax.vjp(functools.partial(layer.forward, activation(x)), kernel)
    return y, *back(cotangent)


def main() -> None:
    """Print a row for each layer, with a column for each share of zeros."""
    settle_allocator()
    rng = np.random.default_rng(0)
    titles = " | ".join(f"{share:.0%} zeros" for share in ZEROS)
    print("Each cell is the speed over stock JAX / over hlopass after `abs`.\n")
    print(f"| Layer | {titles} |\n|---{'|--:' * len(ZEROS)}|")
    for name, layer in LAYERS.items():
        (x, *others) = layer.arguments()
        cells = []
        after_relu, after_abs = (functools.partial(output_and_gradient, layer, f) for f in (jax.nn.relu, jnp.abs))
        executables = {
            "stock": compiled(after_relu, (x, *others))[0],
            "plain": compiled(after_abs, (x, *others), strict=True)[0],
            "skipping": compiled(after_relu, (x, *others), strict=True)[0],
        }
        for share in ZEROS:
            arguments = jax.device_put((abs(x) * (rng.random(x.shape) >= share), *others))
            runs = {system: functools.partial(executable, *arguments) for system, executable in executables.items()}
            times = shortest_times(runs, 1.0, rounds=12)
            cells.append(" / ".join(f"{times[other] / times['skipping']:.2f}" for other in ("stock", "plain")))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
