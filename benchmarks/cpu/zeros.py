"""Measure what a layer gains by skipping the zeros of a ReLU, and what it loses if there are none.

    taskset -c 0 python -m benchmarks.cpu.zeros

No input is negative, so `relu` and `abs` give the same values. Only after `relu` does a kernel look for zeros. Then
whole networks are timed as they are, and as they would be if no kernel skipped zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cpu.networks import programs
from benchmarks.harness.timing import compiled, settle_allocator, shortest_times
from benchmarks.programs.architectures import FULL_SIZE, NETWORKS
from benchmarks.programs.layer import Layer
from hlopass.passes.lib.targets.cpu import target

ZEROS = 0, 0.3, 0.5, 0.7, 0.9
RECTIFIED_NETWORKS = "resnet50", "resnet18", "vgg11"
LAYERS = {
    "3x3, 128 features on 28x28": Layer(4, (28, 28), (3, 3), (128, 128)),
    "3x3, 512 features on 7x7": Layer(4, (7, 7), (3, 3), (512, 512)),
    "1x1, 256 to 1,024 features on 14x14": Layer(4, (14, 14), (1, 1), (256, 1024)),
}


def output_and_gradient(layer: Layer, activation: Callable[..., Any], x: Any, kernel: Any, cotangent: Any) -> Any:
    """Return the two results that read the activated input: the layer's output and its kernel's gradient."""
    y, back = jax.vjp(functools.partial(layer.forward, activation(x)), kernel)
    return y, *back(cotangent)


def time_networks() -> None:
    """Print what skipping gains in each network's training step, and in its inference at batch 1."""
    print("\n| Network | Training | Inference |\n|---|--:|--:|")
    for name in RECTIFIED_NETWORKS:
        step, infer, (variables, x) = programs((NETWORKS | FULL_SIZE)[name])
        cells = []
        for function, arguments in ((step, (variables, x)), (infer, (variables, x[:1]))):
            executables = {"skipping": compiled(function, arguments, strict=True)[0]}
            with mock.patch.object(target, "is_rectified", return_value=False):
                executables["plain"] = compiled(function, arguments, strict=True)[0]
            runs = {system: functools.partial(executable, *arguments) for system, executable in executables.items()}
            times = shortest_times(runs, 6.0, rounds=6, slow_seconds=10)
            cells.append(f"{times['plain'] / times['skipping']:.2f}")
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


def main() -> None:
    """Print a row for each layer, with a column for each share of zeros, and then a row for each network."""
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
    time_networks()


if __name__ == "__main__":
    main()
