"""Measure what each pass for the ops around convolutions gains, by leaving it out.

    taskset -c 0 python -m benchmarks.cpu.neighbours

Each program runs in stock JAX, with all passes but one, and with all of them.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.cpu.networks import programs
from benchmarks.harness.timing import compiled, settle_allocator, shortest_times
from benchmarks.programs.architectures import FULL_SIZE, NETWORKS

Program = tuple[Callable[..., Any], Sequence[Any]]


def normal(*shape: int) -> jax.Array:
    """Return a seeded random array."""
    return jax.random.normal(jax.random.key(0), shape)


def training(apply: Callable[..., jax.Array], weights: Any, x: jax.Array) -> Program:
    """Return the program that computes a model's mean squared output and its gradient."""
    return jax.value_and_grad(lambda weights, x: jnp.square(apply(weights, x)).mean()), (weights, x)


def network(name: str, is_training: bool = True, dtype: Any = None) -> Program:
    """Return the training step or the inference of one of the benchmark's networks."""
    step, infer, arguments = programs((NETWORKS | FULL_SIZE)[name], dtype=dtype)
    return step if is_training else infer, arguments


def stack(layer: Callable[[], nn.Module], activation: Callable[..., Any], *shape: int) -> Program:
    """Return the training step of six equal layers, each followed by the activation, on an input of this shape."""
    model = nn.Sequential([part for _ in range(6) for part in (layer(), activation)])
    return training(model.apply, model.init(jax.random.key(0), x := normal(*shape)), x)


def automaton() -> Program:
    """Return the training step of ten applications of a depthwise stencil on a torus."""
    numbers = "NHWC", "HWIO", "NHWC"

    def step(kernel: jax.Array, u: jax.Array) -> jax.Array:
        padded = jnp.pad(u, [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap")
        return u + 0.01 * lax.conv_general_dilated(padded, kernel, (1, 1), "VALID", None, None, numbers, 16)

    def run(kernel: jax.Array, u: jax.Array) -> jax.Array:
        return lax.scan(lambda u, _: (step(kernel, u), None), u, length=10)[0]

    return training(run, normal(3, 3, 1, 16), normal(8, 64, 64, 16))


def convolutions(padding: str) -> Program:
    """Return the training step of six 3x3 layers with this kind of padding."""
    return stack(lambda: nn.Conv(16, (3, 3), padding=padding), nn.relu, 8, 64, 64, 3)


def bottlenecks() -> Program:
    """Return the training step of three bottlenecks of a ResNet's third stage, in Equinox, which has channels first."""
    keys = iter(jax.random.split(jax.random.key(0), 9))
    layers = []
    for inputs, outputs, taps in ((1024, 256, 1), (256, 256, 3), (256, 1024, 1)) * 3:
        conv = eqx.nn.Conv2d(inputs, outputs, taps, padding=taps // 2, key=next(keys))
        layers += [conv, eqx.nn.GroupNorm(32, outputs), eqx.nn.Lambda(nn.relu)]
    weights, rest = eqx.partition(eqx.nn.Sequential(layers), eqx.is_array)
    return training(lambda weights, x: jax.vmap(eqx.combine(weights, rest))(x), weights, normal(4, 1024, 14, 14))


def doubling(method: str) -> Program:
    """Return the gradient of a resize to twice the height and width."""
    return training(lambda x, _: jax.image.resize(x, (4, 128, 128, 64), method), normal(4, 64, 64, 64), normal())


def normed_mlp() -> Program:
    """Return the training step of an MLP with batch norms."""

    def layer() -> nn.Module:
        return nn.Sequential([nn.Dense(16), nn.BatchNorm(use_running_average=False)])

    model = nn.Sequential([part for _ in range(6) for part in (layer(), nn.relu)])
    weights = model.init(jax.random.key(0), x := normal(2000, 16))
    return training(lambda weights, x: model.apply(weights, x, mutable="batch_stats")[0], weights, x)


# For each pass, the programs that it is meant for.
PROGRAMS: dict[str, dict[str, Callable[[], Program]]] = {
    "conv-fuse-elementwise": {
        "six layers of 16 features": lambda: convolutions("SAME"),
        "efficientnet_b0, inference": lambda: network("efficientnet_b0", False),
        "vgg11": lambda: network("vgg11"),
    },
    "conv-fuse-padding": {
        "depthwise automaton on a torus": automaton,
        "six reflected layers": lambda: convolutions("REFLECT"),
    },
    "norm-generate-kernel": {
        "efficientnet_b0": lambda: network("efficientnet_b0"),
        "diffusion_decoder": lambda: network("diffusion_decoder"),
    },
    "conv-sink-transposes": {"bottlenecks in Equinox": bottlenecks},
    "resize-select-form": {
        "bilinear doubling": lambda: doubling("bilinear"),
        "nearest doubling": lambda: doubling("nearest"),
    },
    "reduce-fuse-sums": {"MLP with batch norms": normed_mlp},
    "dot-generate-kernel": {
        "convnext": lambda: network("convnext"),
        "convnext in bfloat16": lambda: network("convnext", dtype=jnp.bfloat16),
        "MLP of 32 features": lambda: stack(lambda: nn.Dense(32), nn.relu, 32768, 3),
    },
}


def main() -> None:
    """Print a row for each program of the passes that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the passes whose names hold one of these words")
    words = parser.parse_args().names or [""]
    settle_allocator()
    print("| Pass | Program | Stock / without it / with it, ms | Its gain | Compile, s |\n|---|---|---|--:|---|")
    for name in (name for name in PROGRAMS if any(word in name for word in words)):
        for title, make in PROGRAMS[name].items():
            function, arguments = make()
            settings = {}, {"strict": True, "skip": [name]}, {"strict": True}
            # Backwards, so that the time to compile the last one includes all its kernels.
            built = [compiled(function, arguments, **options) for options in settings[::-1]][::-1]
            runs = {
                str(index): functools.partial(executable, *arguments) for index, (executable, _) in enumerate(built)
            }
            times = list(shortest_times(runs, 2.0, rounds=12).values())
            cells = " / ".join(f"{taken * 1e3:.1f}" for taken in times), f"{times[1] / times[2]:.2f}"
            print(f"| `{name}` | {title} | {' | '.join(cells)} | {built[0][1]:.1f} / {built[2][1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
