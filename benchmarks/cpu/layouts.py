"""Time whole networks with their channels first, over the same networks in Flax with their channels last.

    taskset -c 0 python -m benchmarks.cpu.layouts --runs 3

Both run with hlopass. The channels-first weights are OIHW, as PyTorch's come, or with `--hwio` those of Flax.
"""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cpu.networks import programs
from benchmarks.harness.timing import compiled, settle_allocator, shortest_times
from benchmarks.programs.architectures import FULL_SIZE, NETWORKS, Network
from benchmarks.programs.channels_first import ChannelsFirstLayers, with_torch_weights

# The largest relative errors that are accepted. Rounding flips a few ReLUs, and each flip changes the gradients of all
# the layers before it.
_OUTPUT_TOLERANCE = 1e-4
_GRADIENT_TOLERANCE = 5e-2
_MODES = "training", "inference"


def channels_first_programs(network: Network, *, has_torch_weights: bool) -> tuple[Callable[..., Any], ...]:
    """Return a network's training step and its inference function, like those of `networks.programs`."""

    def step(variables: Any, x: jax.Array) -> Any:
        def loss(parameters: Any) -> Any:
            trained = {**variables, "params": parameters}
            layers = ChannelsFirstLayers(trained, is_training=True, has_torch_weights=has_torch_weights)
            return jnp.square(network.architecture(layers, x) - 1).mean(), layers.statistics

        return jax.value_and_grad(loss, has_aux=True)(variables["params"])

    def infer(variables: Any, x: jax.Array) -> jax.Array:
        layers = ChannelsFirstLayers(variables, is_training=False, has_torch_weights=has_torch_weights)
        return network.architecture(layers, x)

    return step, infer


def check(what: str, found: Any, expected: Any, tolerance: float) -> None:
    """Exit unless two trees of arrays agree, taken as one vector each."""
    ours, theirs = (np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]) for tree in (found, expected))
    if not (error := np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)) <= tolerance:
        raise SystemExit(f"{what} is off by {error:.1e} with the channels first")


def measure(name: str, *, has_torch_weights: bool) -> dict[tuple[str, str], float]:
    """Compile, check and time one network. Return the seconds of each mode, for the layouts "first" and "last"."""
    settle_allocator()
    network = (NETWORKS | FULL_SIZE)[name]
    *last_programs, (variables, x) = programs(network)
    first_programs = channels_first_programs(network, has_torch_weights=has_torch_weights)
    convert = with_torch_weights if has_torch_weights else lambda tree: tree
    seconds = {}
    for mode, first, last in zip(_MODES, first_programs, last_programs, strict=True):
        batch = x[:1] if mode == "inference" and name in FULL_SIZE else x
        layouts = {"first": (first, convert(variables), jnp.moveaxis(batch, -1, 1)), "last": (last, variables, batch)}
        runs = {
            layout: functools.partial(compiled(function, arguments, strict=True)[0], *arguments)
            for layout, (function, *arguments) in layouts.items()
        }
        if mode == "inference":
            check(f"{name}: the output", jnp.moveaxis(runs["first"](), 1, -1), runs["last"](), _OUTPUT_TOLERANCE)
        else:
            (outputs, gradients), (expected_outputs, expected_gradients) = (run() for run in runs.values())
            check(f"{name}: the loss or a statistic", outputs, expected_outputs, _OUTPUT_TOLERANCE)
            check(f"{name}: the gradient", gradients, convert(expected_gradients), _GRADIENT_TOLERANCE)
        times = shortest_times(runs, 2.0 if mode == "training" else 1.0, rounds=4, slow_seconds=5)
        seconds |= {(mode, layout): time for layout, time in times.items()}
    return seconds


def main() -> None:
    """Run the networks that the command line names, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the networks whose names hold one of these words")
    parser.add_argument("--runs", type=int, default=1, help="repeat everything so many times, and take the medians")
    parser.add_argument("--hwio", action="store_true", help="keep the weights in Flax's layout")
    args = parser.parse_args()
    known = FULL_SIZE | NETWORKS
    names = [name for name in known if not args.names or any(word in name for word in args.names)]
    if not names:
        parser.error(f"no network has such a name: {', '.join(known)}")
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    print(f"JAX {jax.__version__}, {len(os.sched_getaffinity(0))} cores, median of {args.runs} runs.\n")
    print("| Channels first | Training step, ms | Over channels last | Inference, ms | Over channels last |")
    print("|---|--:|--:|--:|--:|")
    # Each run has a new process, so that the runs are independent.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in names:
            runs = [pool.submit(measure, name, has_torch_weights=not args.hwio).result() for _ in range(args.runs)]
            cells = []
            for mode in _MODES:
                milliseconds = statistics.median(1e3 * run[mode, "first"] for run in runs)
                ratio = statistics.median(run[mode, "first"] / run[mode, "last"] for run in runs)
                cells += [f"{milliseconds:.1f}", f"{ratio:.2f}"]
            print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
