"""Whole networks in Flax, with and without hlopass, beside their PyTorch twins.

    taskset -c 0 python -m benchmarks.networks    # Without taskset, on all cores.

A training step gives the loss, the gradients and the new statistics of the batch norms.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import itertools
import os
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.architectures import NETWORKS, FlaxNetwork, Network
from benchmarks.timing import compiled, peak_bytes, settle_allocator, shortest_times

STOCK, HLOPASS, FAST, PYTORCH, COMPILED = SYSTEMS = "stock JAX", "hlopass", "fast_math", "PyTorch", "torch.compile"


def programs(
    network: Network, convolve: Any = None, dtype: Any = None
) -> tuple[Callable[..., Any], Callable[..., Any], tuple[Any, Any]]:
    """The training step, inference, and their arguments."""
    training, inference = (FlaxNetwork(network.architecture, mode, convolve, dtype) for mode in (True, False))
    rng = np.random.default_rng(0)

    def draw(path: Any, like: Any) -> jax.Array:
        name, fan_in = path[-1].key, np.prod(like.shape[:-1])
        scale = (2 / fan_in) ** 0.5 if name == "kernel" else 0.1
        return jnp.asarray(scale * rng.standard_normal(like.shape, np.float32) + (name in ("scale", "var")), np.float32)

    x = jnp.asarray(rng.standard_normal(network.shape, np.float32))
    variables = jax.tree.map_with_path(draw, jax.eval_shape(training.init, jax.random.key(0), x))

    def step(variables: Any, x: jax.Array) -> Any:
        def loss(parameters: Any) -> Any:
            y, statistics = training.apply({**variables, "params": parameters}, x, mutable="batch_stats")
            return jnp.square(y.astype(x.dtype) - 1).mean(), statistics

        return jax.value_and_grad(loss, has_aux=True)(variables["params"])

    return step, inference.apply, (variables, x)


def check(name: str, system: str, results: Any, rival: Any, exact: Any) -> None:
    """Against PyTorch in float64, hlopass's loss and gradients must be about as near as those of PyTorch in float32.

    Neither need be very near: rounding flips a few ReLUs, and each flip changes the gradients of all layers before it.
    Winograd's algorithm flips more of them. With a smooth activation, its gradients are as near as stock's.
    """
    from benchmarks.twins import in_torchs_order

    (loss, _), gradients = results
    ours = (
        float(loss),
        {(layer, weight): in_torchs_order(layer, gradients[layer][weight]) for layer, weight in exact[1]},
    )

    def error(loss: float, gradients: dict[Any, Any]) -> float:
        apart = sum(np.square(np.asarray(gradients[key]) - wanted.numpy()).sum() for key, wanted in exact[1].items())
        return max(
            abs(loss / exact[0] - 1), (apart / sum(wanted.square().sum().item() for wanted in exact[1].values())) ** 0.5
        )

    if error(*ours) > max(4 * error(*rival), 2e-2 if system == FAST else 5e-3) or abs(ours[0] / exact[0] - 1) > 1e-4:
        raise SystemExit(f"{name}: {system} is off by {error(*ours):.1e}, and PyTorch by {error(*rival):.1e}")


def measure(name: str, network: Network, systems: list[str]) -> list[dict[str, float]]:
    step, infer, arguments = programs(network)
    steps, inferences, notes = {}, {}, {}
    for system, options in ((STOCK, {}), (HLOPASS, {"strict": True}), (FAST, {"strict": True, "fast_math": True})):
        if system in systems:
            executable, seconds = compiled(step, arguments, **options)
            steps[system], notes[system] = (
                functools.partial(executable, *arguments),
                (seconds, peak_bytes(executable) / 2**20),
            )
            inferences[system] = functools.partial(compiled(infer, arguments, **options)[0], *arguments)
    if PYTORCH in systems:
        from benchmarks.twins import Twin

        twins = {(PYTORCH, last): Twin(network.architecture, *arguments, last) for last in (False, True)}
        twins |= {(COMPILED, True): Twin(network.architecture, *arguments, True, True)} if COMPILED in systems else {}
        exact = Twin(network.architecture, *jax.tree.map(np.float64, arguments), False).step()
        for key, twin in twins.items():
            for system in {HLOPASS, FAST}.intersection(systems):
                check(name, system, steps[system](), twin.step(), exact)
            twin.infer()
            steps[key], inferences[key] = twin.step, twin.infer
    rows = []
    for functions, seconds in ((steps, 2.0), (inferences, 0.7)):
        times = shortest_times(functions, seconds, rounds=4)
        rows.append({system: min(t for key, t in times.items() if system in (key, key[0])) for system in systems})
    cells = [" / ".join(f"{taken * 1e3:.0f}" for taken in row.values()) for row in rows]
    # With fast_math some kernels are already at hand, so its time to compile would flatter it.
    cells.append(" / ".join(f"{note[0]:.1f}" for system, note in notes.items() if system != FAST))
    cells.append(" / ".join(f"{note[1]:.0f}" for note in notes.values()))
    print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the networks whose names hold one of these words")
    parser.add_argument("--torch-compile", action="store_true", help="it needs a C++ compiler, and a minute a network")
    parser.add_argument("--fast-math", action="store_true", help="add a column for hlopass with fast_math=True")
    parser.add_argument("--no-stock", action="store_true")
    args = parser.parse_args()
    has_torch = importlib.util.find_spec("torch") is not None
    wanted = not args.no_stock, True, args.fast_math, has_torch, has_torch and args.torch_compile
    systems = [system for system, is_wanted in zip(SYSTEMS, wanted, strict=True) if is_wanted]
    settle_allocator()
    print(f"JAX {jax.__version__}, {len(os.sched_getaffinity(0))} cores. Each cell: {' / '.join(systems)}.\n")
    print("| Network | Training step, ms | Inference, ms | Compile, s | Peak MiB |\n" + "|---" * 5 + "|")
    names = [name for name in NETWORKS if not args.names or any(word in name for word in args.names)]
    results = [measure(name, NETWORKS[name], systems) for name in names]
    print()
    for title, rows in zip(("Training", "Inference"), zip(*results, strict=True), strict=False):
        ours = [system for system in systems if system in (HLOPASS, FAST)]
        for variant, rival in itertools.product(ours, [system for system in systems if system not in ours]):
            gains = [row[rival] / row[variant] for row in rows]
            mean = statistics.geometric_mean(gains)
            print(f"- {title}: {variant} is {mean:.2f} times as fast as {rival}, and {min(gains):.2f} at least.")


if __name__ == "__main__":
    main()
