"""Time single convolution layers in stock JAX, with hlopass, and in PyTorch if it is installed.

    taskset -c 0 python -m benchmarks.cpu.convolutions --plot speedups.png

It runs on JAX's default device. On a GPU the layers below 4-D have 32 times the batch, the 4-D ones have their full
size, and stock JAX is not asked for their gradients, on which it aborts.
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
import numpy as np

from benchmarks.cpu.roofline import Roofline
from benchmarks.harness.timing import compiled, is_rewritten, peak_bytes, settle_allocator, shortest_times
from benchmarks.programs.layer import GPU_LAYERS, LAYERS, Layer

STOCK, HLOPASS, PYTORCH = SYSTEMS = "stock JAX", "hlopass", "PyTorch"
# At batch 1 PyTorch takes a slow path, which flatters hlopass. The means leave this row out.
_MORE_LAYERS = {"unet3d_body, batch 2": dataclasses.replace(LAYERS["unet3d_body"], batch=2)}


@dataclasses.dataclass
class Figures:
    """The seconds, bytes and error of one system on one layer. All but `forward` are for a training step."""

    forward: float | None = None
    step: float | None = None
    compiling: float | None = None
    memory: int | None = None
    error: float | None = None


Results = dict[str, dict[str, Figures]]


def relative_error(results: Any, exact: Any) -> float:
    """Return the largest relative error, in the 2-norm, among the arrays of a result."""
    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(exact), strict=True)
    return max(float(np.linalg.norm(np.asarray(a, np.float64) - b) / np.linalg.norm(b)) for a, b in pairs)


def measure(
    layer: Layer, arguments: Any, options: dict[str, Any], rivals: Sequence[Any], *, stock_trains: bool
) -> dict[str, Figures]:
    """Check and time one layer on each system. `rivals` are PyTorch's variants of it, of which the fastest counts."""
    figures = {STOCK: Figures(), HLOPASS: Figures()}
    exact = layer.exact_step(*arguments)
    forwards: dict[Any, Callable[[], Any]] = {rival: rival.forward for rival in rivals}
    steps: dict[Any, Callable[[], Any]] = {rival: rival.step for rival in rivals}
    trained = {STOCK: {}, HLOPASS: options} if stock_trains else {HLOPASS: options}
    for system, settings in trained.items():
        executable, figures[system].compiling = compiled(layer.step, arguments, **settings)
        steps[system] = functools.partial(executable, *arguments)
        figures[system].memory = peak_bytes(executable)
        figures[system].error = relative_error(steps[system](), exact)
    # After the step, whose time to compile would otherwise lack this kernel's.
    for system, settings in ((STOCK, {}), (HLOPASS, options)):
        forwards[system] = functools.partial(compiled(layer.forward, arguments[:2], **settings)[0], *arguments[:2])
    forward_times = shortest_times(forwards, 0.2)
    step_times = shortest_times(steps, 0.6)
    for system, settings in figures.items():
        settings.forward = forward_times[system]
        settings.step = step_times.get(system)
    if rivals:
        best = min(rivals, key=step_times.__getitem__)
        forward = min(forward_times[rival] for rival in rivals)
        error = relative_error(best.results(), exact)
        figures[PYTORCH] = Figures(forward, step_times[best], None, best.peak_bytes(), error)
    return figures


def measure_layer(layer: Layer, options: dict[str, Any]) -> dict[str, Figures]:
    """Draw a layer's arguments, build its PyTorch variants if PyTorch is installed, and measure all systems."""
    arguments = layer.arguments()
    on_gpu = jax.default_backend() == "gpu"
    rivals = []
    if importlib.util.find_spec("torch"):
        from benchmarks.programs.torch_layer import TorchLayer

        rivals = [TorchLayer(layer, arguments, "cuda" if on_gpu else "cpu", last) for last in (False, True)]
    if layer.rank > 3 and not is_rewritten(layer.step, arguments, **options):
        raise SystemExit("hlopass did not rewrite a 4-D layer: is it turned off by HLOPASS_OPTIONS?")
    return measure(layer, arguments, options, rivals, stock_trains=not on_gpu or layer.rank <= 3)


def print_row(name: str, figures: dict[str, Figures], layer: Layer, bounds: Roofline) -> None:
    """Print one layer's row, which ends in hlopass's shares of the peak flops and of the peak bandwidth."""

    def cell(field: str, scale: float, spec: str) -> str:
        values = (getattr(figure, field) for figure in figures.values())
        return " / ".join("-" if value is None else format(value * scale, spec) for value in values)

    ours = figures[HLOPASS].step
    rival = figures.get(PYTORCH, Figures()).step
    cells = [cell("step", 1e3, ".1f"), f"{rival / ours:.2f}" if rival else "-", cell("forward", 1e3, ".1f")]
    cells += [cell("compiling", 1, ".2f"), cell("memory", 2**-20, ".0f"), cell("error", 1e7, ".1f")]
    # Each of the three ops reads two of the tensors and writes the third.
    least = layer.flops / bounds.flops, 3 * sum(4 * like.size for like in layer.shapes()) / bounds.bytes
    print(
        f"| `{name}` |",
        *(f"{text} |" for text in [*cells, " / ".join(f"{bound / ours:.0%}" for bound in least)]),
        flush=True,
    )


def print_means(title: str, results: Results) -> None:
    """Print the geometric mean and the worst case of hlopass's speed over each baseline."""
    for system, baseline in ((HLOPASS, STOCK), (HLOPASS, PYTORCH)):
        pairs = [(figures.get(baseline), figures.get(system)) for figures in results.values()]
        if pairs and all(a and b and a.step for a, b in pairs):
            gains = [a.step / b.step for a, b in pairs]
            mean = statistics.geometric_mean(gains)
            least = min(gains)
            print(
                f"- {title} ({len(pairs)}): {system} is {mean:.2f} times as fast as {baseline}, "
                f"and {least:.2f} at least."
            )


def plot(results: Results, path: str) -> None:
    """Draw the time of each layer's training step on each system."""
    from matplotlib.figure import Figure

    figure = Figure((8, 1.2 + 0.42 * len(results)), layout="constrained")
    axes = figure.subplots()
    for place, (system, colour) in enumerate(zip(SYSTEMS, ("#9a9a9a", "#1f6fb4", "#e8913a"), strict=True)):
        rows = {
            row: figure[system].step
            for row, figure in enumerate(results.values())
            if system in figure and figure[system].step
        }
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
    """Run the layers that the command line names, and print their table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the workloads whose names hold one of these words")
    parser.add_argument("--plot", metavar="FILE", help="draw the step times")
    parser.add_argument("--tune", action="store_true")
    args = parser.parse_args()
    # PyTorch shares the GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # PyTorch's profiler would print between the rows.
    layers = GPU_LAYERS if jax.default_backend() == "gpu" else LAYERS | _MORE_LAYERS
    layers = {
        name: layer for name, layer in layers.items() if not args.names or any(word in name for word in args.names)
    }

    settle_allocator()
    bounds = Roofline.measured()
    options = {"strict": True, "tune": args.tune}
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, which does {bounds.flops / 1e9:.0f} GFLOP/s")
    print(f"and moves {bounds.bytes / 1e9:.0f} GB/s. Each cell: {' / '.join(SYSTEMS)}.\n")
    titles = (
        "Layer",
        "Step, ms",
        "Over PyTorch",
        "Forward, ms",
        "Compile, s",
        "Peak MiB",
        "Error, 1e-7",
        "Of the bounds",
    )
    print(f"| {' | '.join(titles)} |\n" + "|---" * len(titles) + "|")
    results: Results = {}
    for name, layer in layers.items():
        results[name] = measure_layer(layer, options)
        print_row(name, results[name], layer, bounds)
    print("\nGeometric means of the step:\n")
    print_means("Layers", {name: row for name, row in results.items() if name not in _MORE_LAYERS})
    print_means(
        "Layers below 4-D", {n: row for n, row in results.items() if layers[n].rank < 4 and n not in _MORE_LAYERS}
    )
    print_means("4-D layers", {name: row for name, row in results.items() if layers[name].rank == 4})
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
