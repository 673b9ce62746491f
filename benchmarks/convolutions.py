"""Layers and whole models: stock JAX, hlopass, and PyTorch if it is installed.

    taskset -c 0 python -m benchmarks.convolutions --plot speedups.png

It runs on JAX's default device. On a GPU the layers below 4-D have 32 times the batch, the 4-D ones have their
full size, and stock JAX is not asked for their gradients, on which it aborts.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib.util
import os
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.layer import GPU_LAYERS, LAYERS, Layer
from benchmarks.models import MODELS, Model
from benchmarks.timing import compiled, is_rewritten, peak_bytes, settle_allocator, shortest_times

STOCK, HLOPASS, PYTORCH = SYSTEMS = "stock JAX", "hlopass", "PyTorch"


@dataclasses.dataclass
class Figures:
    """Of one system on one workload. All but `forward` are of a training step."""

    forward: float | None = None
    step: float | None = None
    compiling: float | None = None
    memory: int | None = None
    error: float | None = None
    share: float | None = None


Results = dict[str, dict[str, Figures]]


def relative_error(results: Any, exact: Any) -> float:
    """The largest among the arrays, each in the 2-norm."""
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(exact), strict=True)
    return max(float(np.linalg.norm(np.asarray(a, np.float64) - b) / np.linalg.norm(b)) for a, b in pairs)


def measure(model: Model, exact: Any, options: dict[str, Any], rivals: Sequence[Any] = (), stock_trains: bool = True):
    """`rivals` are PyTorch's versions, of which the fastest counts."""
    figures = {STOCK: Figures(), HLOPASS: Figures()}
    forwards: dict[Any, Callable[[], Any]] = {rival: rival.forward for rival in rivals}
    steps: dict[Any, Callable[[], Any]] = {rival: rival.step for rival in rivals}
    for system, own in ((STOCK, {}), (HLOPASS, options)):
        forwards[system] = functools.partial(
            compiled(model.forward, model.arguments[:2], **own)[0], *model.arguments[:2]
        )
    for system, own in ((STOCK, {}), (HLOPASS, options))[not stock_trains :]:
        executable, figures[system].compiling = compiled(model.step, model.arguments, **own)
        steps[system] = functools.partial(executable, *model.arguments)
        figures[system].memory = peak_bytes(executable)
        figures[system].error = relative_error(steps[system](), exact)
    forward_times, step_times = shortest_times(forwards, 0.2), shortest_times(steps, 0.6)
    for system, own in figures.items():
        own.forward, own.step = forward_times[system], step_times.get(system)
    if rivals:
        best = min(rivals, key=step_times.__getitem__)
        forward, error = min(forward_times[rival] for rival in rivals), relative_error(best.results(), exact)
        figures[PYTORCH] = Figures(forward, step_times[best], None, best.peak_bytes(), error)
    return figures


def measure_layer(layer: Layer, options: dict[str, Any], peak: float) -> dict[str, Figures]:
    arguments, on_gpu, rivals = layer.arguments(), jax.default_backend() == "gpu", []
    if importlib.util.find_spec("torch"):
        from benchmarks.pytorch import TorchLayer

        rivals = [TorchLayer(layer, arguments, "cuda" if on_gpu else "cpu", last) for last in (False, True)]
    if layer.rank > 3 and not is_rewritten(layer.step, arguments, **options):
        raise SystemExit("hlopass did not rewrite a 4-D layer: is it turned off by HLOPASS_OPTIONS?")
    model = Model(layer.step, layer.forward, tuple(arguments))
    figures = measure(model, layer.exact_step(*arguments), options, rivals, stock_trains=not on_gpu or layer.rank <= 3)
    for own in figures.values():
        own.share = own.step and layer.flops / own.step / peak
    return figures


def measure_model(model: Model, options: dict[str, Any]) -> dict[str, Figures]:
    if not is_rewritten(model.step, model.arguments, **options):
        print("hlopass leaves the next model alone.")
    with jax.enable_x64():
        arguments = jax.tree.map(lambda array: array.astype(np.float64), model.arguments)
        exact = jax.device_get(jax.jit(model.step)(*arguments))
    return measure(model, exact, options)


def matrix_product_speed() -> float:
    size = 8192 if jax.default_backend() == "gpu" else 1024
    matrix = jnp.ones((size, size))
    return 2 * size**3 / shortest_times({"": lambda: matrix @ matrix}, 1.5)[""]


def print_row(name: str, figures: dict[str, Figures]) -> None:
    def cell(field: str, scale: float, spec: str) -> str:
        values = (getattr(own, field) for own in figures.values())
        return " / ".join("-" if value is None else format(value * scale, spec) for value in values)

    stock, ours = figures[STOCK].step, figures[HLOPASS].step
    cells = [cell("forward", 1e3, ".1f"), cell("step", 1e3, ".1f"), f"{stock / ours:.1f}" if stock else "-"]
    cells += [cell("compiling", 1, ".2f"), cell("memory", 2**-20, ".0f"), cell("error", 1e7, ".1f")]
    print(f"| `{name}` |", *(f"{text} |" for text in [*cells, cell("share", 100, ".0f")]), flush=True)


def print_means(title: str, results: Results) -> None:
    for system, baseline in ((HLOPASS, STOCK), (PYTORCH, STOCK), (HLOPASS, PYTORCH)):
        pairs = [(figures.get(baseline), figures.get(system)) for figures in results.values()]
        if pairs and all(a and b and a.step for a, b in pairs):
            mean = statistics.geometric_mean(a.step / b.step for a, b in pairs)
            print(f"- {title} ({len(pairs)}): {system} is {mean:.1f} times as fast as {baseline}.")


def plot(results: Results, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 1.2 + 0.42 * len(results)), layout="constrained")
    axes = figure.subplots()
    for place, (system, colour) in enumerate(zip(SYSTEMS, ("#9a9a9a", "#1f6fb4", "#e8913a"), strict=True)):
        rows = {row: own[system].step for row, own in enumerate(results.values()) if system in own and own[system].step}
        if rows:
            axes.barh(
                [row + 0.27 * (place - 1) for row in rows],
                [1e3 * t for t in rows.values()],
                0.27,
                color=colour,
                label=system,
            )
    axes.set(xscale="log", xlabel="Training step, ms (shorter is better)", title=jax.devices()[0].device_kind)
    axes.set(yticks=range(len(results)), yticklabels=list(results), ylim=(len(results) - 0.4, -0.6), axisbelow=True)
    axes.grid(axis="x", color="#e4e4e4")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the workloads whose names hold one of these words")
    parser.add_argument("--plot", metavar="FILE", help="draw the step times")
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    # PyTorch shares the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # PyTorch's profiler would print between the rows.
    layers, options = LAYERS, {"strict": True, "tune": args.tune}
    if jax.default_backend() == "gpu":
        layers = GPU_LAYERS
    names = [name for name in (*layers, *MODELS) if not args.names or any(word in name for word in args.names)]

    settle_allocator()
    peak = matrix_product_speed()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; a matrix product does {peak / 1e9:.0f} GFLOP/s.")
    print(f"Each cell: {' / '.join(SYSTEMS)}.\n")
    print("| Workload | Forward, ms | Step, ms | Gain | Compile, s | Peak MiB | Error, 1e-7 | % of matrix product |")
    print("|---" * 8 + "|")
    results: Results = {}
    for name in names:
        is_layer = name in layers
        results[name] = (
            measure_layer(layers[name], options, peak) if is_layer else measure_model(MODELS[name](), options)
        )
        print_row(name, results[name])
    print("\nGeometric means of the step:\n")
    of_layers = {name: figures for name, figures in results.items() if name in layers}
    print_means("Layers", of_layers)
    print_means("Layers below 4-D", {name: own for name, own in of_layers.items() if layers[name].rank < 4})
    print_means("4-D layers", {name: own for name, own in of_layers.items() if layers[name].rank == 4})
    print_means("Models", {name: own for name, own in results.items() if name in MODELS})
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
