"""Time whole Flax networks with and without hlopass, beside PyTorch and ONNX Runtime if those are installed.

    taskset -c 0 python -m benchmarks.cpu.networks --runs 3    # Without taskset, on all cores.

A training step returns the loss, the gradients and the new statistics of the batch norms. The weights are arguments.
On one core, it also shows each kind of op beside its bound (`bounds.py`).
"""

from __future__ import annotations

import argparse
import collections
import functools
import importlib.util
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cpu import bounds
from benchmarks.cpu.roofline import Roofline
from benchmarks.harness.timing import compiled, peak_bytes, settle_allocator, shortest_times
from benchmarks.programs.architectures import FULL_SIZE, NETWORKS, FlaxNetwork, Network
from hlopass.passes.lib.cpu.machine import host

STOCK = "stock JAX"
HLOPASS = "hlopass"
FAST = "fast_math"
CONSTANT = "constant weights"
NARROW = "bfloat16"
PYTORCH = "PyTorch"
COMPILED = "torch.compile"
AUTOCAST = "autocast"
ONNX = "ONNX Runtime"
# Each setting of hlopass, with the systems that it is compared with.
RIVALS = {
    HLOPASS: (STOCK, PYTORCH, COMPILED, ONNX),
    FAST: (STOCK, PYTORCH, COMPILED, ONNX),
    CONSTANT: (HLOPASS, ONNX),
    NARROW: (HLOPASS, AUTOCAST),
}
_OPTIONS = {STOCK: {}, FAST: {"strict": True, "fast_math": True}}
# The functions to time. A key is a system's name or, for PyTorch, that name and whether the channels are last.
Functions = dict[Any, Callable[[], Any]]
# A figure for each system.
Row = dict[str, float]
TRAINING = "Training step, ms"
INFERENCE = "Inference, ms"
COMPILING_STEP = "Compiling a step, s"
COMPILING_INFERENCE = "Compiling inference, s"
MEMORY = "A step's peak memory, MiB"
# For each table of times, the table of the products' share of the peak. Then those of hlopass's ops, by their kind.
SHARES = {TRAINING: "Training, % of the peak", INFERENCE: "Inference, % of the peak"}
OP_TIMES = {TRAINING: "Training by kind of op", INFERENCE: "Inference by kind of op"}
OP_BOUNDS = {TRAINING: "Training's bounds", INFERENCE: "Inference's bounds"}


def programs(
    network: Network, convolve: Any = None, dtype: Any = None
) -> tuple[Callable[..., Any], Callable[..., Any], tuple[Any, Any]]:
    """Return a network's training step, its inference function, and random arguments that suit both.

    `convolve` replaces `lax.conv_general_dilated`, and `dtype` is the type that the layers compute in.
    """
    training, inference = (FlaxNetwork(network.architecture, mode, convolve, dtype) for mode in (True, False))
    rng = np.random.default_rng(0)

    def draw(path: Any, like: Any) -> jax.Array:
        name = path[-1].key
        fan_in = np.prod(like.shape[:-1])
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
    """Exit unless a system's loss and gradients are about as close to PyTorch's in float64 as PyTorch's in float32 are.

    Neither need be very close: rounding flips a few ReLUs, and each flip changes the gradients of all layers before it.
    Winograd's algorithm flips more of them. With a smooth activation, its gradients are as close as stock's.
    """
    from benchmarks.programs.torch_architectures import in_torchs_order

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

    if error(*ours) > max(4 * error(*rival), 2e-2 if system == FAST else 1e-2) or abs(ours[0] / exact[0] - 1) > 1e-4:
        raise SystemExit(f"{name}: {system} is off by {error(*ours):.1e}, and PyTorch by {error(*rival):.1e}")


def check_outputs(name: str, inferences: Functions, exact: np.ndarray) -> None:
    """Exit unless each system's inference agrees with the float64 output."""
    for system, infer in inferences.items():
        if (error := np.linalg.norm(np.asarray(infer()) - exact) / np.linalg.norm(exact)) > 1e-4:
            raise SystemExit(f"{name}: the output of {system} is off by {error:.1e}")


def check_narrow(name: str, steps: Functions) -> None:
    """Exit unless the loss in bfloat16 is near that in float32. Too many ReLUs flip for gradients to be compared."""
    narrow, wide = (float(steps[system]()[0][0]) for system in (NARROW, HLOPASS))
    if not abs(narrow / wide - 1) < 0.03:
        raise SystemExit(f"{name}: the loss is {narrow} in bfloat16, and {wide} in float32")


def add_torch_systems(
    name: str,
    network: Network,
    systems: list[str],
    arguments: Any,
    example: Any,
    steps: Functions,
    inferences: Functions,
) -> None:
    """Add PyTorch and ONNX Runtime to `steps` and `inferences`, and check all systems against PyTorch in float64.

    `arguments` are those of a training step, and `example` is the input for inference.
    """
    from benchmarks.programs.torch_architectures import TorchNetwork

    variables, x = arguments

    def in_torch(
        x: Any, *, channels_last: bool = False, compiles: bool = False, dtype: Any = np.float32
    ) -> TorchNetwork:
        return TorchNetwork(network.architecture, *jax.tree.map(dtype, (variables, x)), channels_last, compiles)

    exact = in_torch(x, dtype=np.float64).step()
    variants = [(PYTORCH, False), (PYTORCH, True)]
    if COMPILED in systems:
        variants.append((COMPILED, True))
    for key in variants:
        rival, channels_last = key
        # A step changes the statistics of the batch norms, so inference gets a copy of its own.
        trained = in_torch(x, channels_last=channels_last, compiles=rival == COMPILED)
        inferences[key] = in_torch(example, channels_last=channels_last, compiles=rival == COMPILED).infer
        for system in {HLOPASS, FAST}.intersection(systems):
            check(name, system, steps[system](), trained.step(), exact)
        steps[key] = trained.step
        if AUTOCAST in systems and rival == PYTORCH:
            steps[AUTOCAST, channels_last] = functools.partial(trained.step, autocast=True)
    if ONNX in systems:
        inferences[ONNX] = in_torch(example).in_onnx_runtime()
    check_outputs(name, inferences, in_torch(example, dtype=np.float64).infer().numpy())


def measure(name: str, network: Network, systems: list[str]) -> dict[str, Row]:
    """Compile, check and time one network on all systems, and return its row of each table."""
    step, infer, (variables, x) = programs(network)
    example = x[:1] if name in FULL_SIZE else x
    steps: Functions = {}
    inferences: Functions = {}
    rows: dict[str, Row] = {title: {} for title in (TRAINING, INFERENCE, COMPILING_STEP, COMPILING_INFERENCE, MEMORY)}
    for system in (system for system in (STOCK, HLOPASS, FAST, NARROW) if system in systems):
        options = _OPTIONS.get(system, {"strict": True})
        function = programs(network, dtype=jnp.bfloat16)[0] if system == NARROW else step
        executable, step_seconds = compiled(function, (variables, x), **options)
        steps[system] = functools.partial(executable, variables, x)
        rows[MEMORY][system] = peak_bytes(executable) / 2**20
        if system != NARROW:
            executable, inference_seconds = compiled(infer, (variables, example), **options)
            inferences[system] = functools.partial(executable, variables, example)
        # The other settings find some kernels already compiled, which would flatter them.
        if system in (STOCK, HLOPASS):
            rows[COMPILING_STEP][system] = step_seconds
            rows[COMPILING_INFERENCE][system] = inference_seconds
    if CONSTANT in systems:
        executable, _ = compiled(functools.partial(infer, variables), [example], strict=True)
        inferences[CONSTANT] = functools.partial(executable, example)
    if NARROW in systems:
        check_narrow(name, steps)
    if PYTORCH in systems:
        add_torch_systems(name, network, systems, (variables, x), example, steps, inferences)
    for title, functions, seconds in ((TRAINING, steps, 3.0), (INFERENCE, inferences, 1.0)):
        times = shortest_times(functions, seconds, rounds=4, slow_seconds=5)
        for system in systems:
            # PyTorch is timed in two memory layouts, and the better one counts.
            if taken := [time for key, time in times.items() if system in (key, key[0])]:
                rows[title][system] = 1e3 * min(taken)
        rows |= compare_with_bounds(title, functions[HLOPASS], rows[title])
    return rows


def compare_with_bounds(title: str, run: functools.partial[Any], milliseconds: Row) -> dict[str, Row]:
    """Profile hlopass's executable, and return its rows of `SHARES`, `OP_TIMES` and `OP_BOUNDS`."""
    roofline = Roofline.measured()
    ops = bounds.profile(run.func, run, roofline)
    peak_milliseconds = 1e3 * sum(op.flops for op in ops) / roofline.flops
    kinds = bounds.by_kind(ops)
    return {
        SHARES[title]: {system: 100 * peak_milliseconds / time for system, time in milliseconds.items()},
        OP_TIMES[title]: {kind.kind: 1e3 * kind.seconds for kind in kinds},
        OP_BOUNDS[title]: {kind.kind: 1e3 * kind.bound_seconds for kind in kinds},
    }


def measure_alone(name: str, systems: list[str]) -> dict[str, Row]:
    """Measure one network. This runs in a new process, so that no kernel is compiled yet and runs are independent."""
    if CONSTANT in systems:
        # JAX would otherwise pass large constants as arguments.
        jax.config.update("jax_embedded_constants_max_bytes", 1 << 30)
    settle_allocator()
    return measure(name, (NETWORKS | FULL_SIZE)[name], systems)


def median_tables(names: list[str], systems: list[str], runs: int) -> dict[str, dict[str, Row]]:
    """Measure all networks so many times over, and return the median of each figure, by table and by network."""
    samples: dict[str, list[dict[str, Row]]] = {name: [] for name in names}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for run in range(runs):
            for name in names:
                samples[name].append(pool.submit(measure_alone, name, systems).result())
                times = ", ".join(f"{system} {time:.0f}" for system, time in samples[name][-1][TRAINING].items())
                print(f"Run {run + 1} of {runs}, {name}, ms for a step: {times}", file=sys.stderr)
    tables: dict[str, dict[str, Row]] = {}
    for name, results in samples.items():
        for title, row in results[0].items():
            medians = {system: statistics.median(result[title][system] for result in results) for system in row}
            tables.setdefault(title, {})[name] = medians
    return tables


def print_table(title: str, rows: dict[str, Row]) -> None:
    """Print a table in Markdown, with a row for each network and a column for each system."""
    systems = list(next(iter(rows.values())))
    print(f"\n| {title} | {' | '.join(systems)} |\n|---{'|--:' * len(systems)}|")
    for name, row in rows.items():
        figures = (f"{figure:.1f}" if figure < 100 else f"{figure:,.0f}" for figure in row.values())
        print(f"| `{name}` | {' | '.join(figures)} |")


def print_kinds(title: str, times: dict[str, Row], bound_times: dict[str, Row]) -> None:
    """Print a column for each network, and a row for each kind of op. The kind that loses the most time is first."""
    losses: collections.Counter[str] = collections.Counter()
    for name, row in times.items():
        losses.update({kind: (time - bound_times[name][kind]) / sum(row.values()) for kind, time in row.items()})
    names = " | ".join(f"`{name}`" for name in times)
    print(f"\n| {title}: ms, and over its bound | {names} |\n|---{'|--:' * len(times)}|")
    for kind, _ in losses.most_common():
        cells = (
            f"{row[kind]:.1f} ({row[kind] / bound_times[name][kind]:.2f})" if kind in row else ""
            for name, row in times.items()
        )
        print(f"| {kind} | {' | '.join(cells)} |")


def summarize(title: str, rows: Sequence[Row]) -> None:
    """Print the geometric mean and the worst case of hlopass's speed over each rival's."""
    for ours, rivals in RIVALS.items():
        for rival in (rival for rival in rivals if rows and {ours, rival} <= rows[0].keys()):
            gains = [row[rival] / row[ours] for row in rows]
            mean = statistics.geometric_mean(gains)
            print(f"- {title}: {ours} is {mean:.2f} times as fast as {rival}, and {min(gains):.2f} at least.")


def plot(tables: dict[str, dict[str, Row]], path: str) -> None:
    """Draw each system's speed over stock JAX's, for training and for inference."""
    from matplotlib.figure import Figure

    colours = {STOCK: "#9a9a9a", HLOPASS: "#1f6fb4", PYTORCH: "#e8913a", ONNX: "#59a14f"}
    names = list(tables[TRAINING])
    figure = Figure((9, 1.3 + 0.55 * len(names)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, title in zip(panels, (TRAINING, INFERENCE), strict=True):
        rows = tables[title]
        systems = [system for system in colours if system in rows[names[0]]]
        height = 0.84 / len(systems)
        for index, system in enumerate(systems):
            positions = np.arange(len(names)) + height * (index - (len(systems) - 1) / 2)
            speeds = [row[STOCK] / row[system] for row in rows.values()]
            bars = axes.barh(positions, speeds, height, color=colours[system], label=system)
            axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
        axes.set(title=title.partition(",")[0], xlabel="Speed over stock JAX (longer is better)", xmargin=0.1)
    panels[0].set(yticks=range(len(names)), yticklabels=names, ylim=(len(names) - 0.5, -0.5))
    figure.legend(*panels[1].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    """Run the networks that the command line names, and print the tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the networks whose names hold one of these words")
    parser.add_argument("--runs", type=int, default=1, help="repeat everything so many times, and take the medians")
    parser.add_argument("--plot", metavar="FILE", help="draw each system's speed over stock JAX's")
    parser.add_argument("--full-size", action="store_true", help="run only the networks at full size")
    parser.add_argument("--torch-compile", action="store_true", help="it needs a C++ compiler, and a minute a network")
    parser.add_argument("--fast-math", action="store_true", help="add hlopass with fast_math=True")
    parser.add_argument("--constants", action="store_true", help="add inference with the weights as constants")
    parser.add_argument("--bfloat16", action="store_true", help="add a step in it, and autocast if the CPU has it")
    parser.add_argument("--no-stock", action="store_true")
    args = parser.parse_args()
    known = FULL_SIZE if args.full_size else FULL_SIZE | NETWORKS
    names = [name for name in known if not args.names or any(word in name for word in args.names)]
    if not names:
        parser.error(f"no network has such a name: {', '.join(known)}")
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    if args.plot and args.no_stock:
        parser.error("--plot needs the times of stock JAX")
    has_torch, *has_onnx = (importlib.util.find_spec(name) is not None for name in ("torch", "onnx", "onnxruntime"))
    wanted = {
        STOCK: not args.no_stock,
        HLOPASS: True,
        FAST: args.fast_math,
        CONSTANT: args.constants,
        NARROW: args.bfloat16,
        PYTORCH: has_torch,
        COMPILED: has_torch and args.torch_compile,
        AUTOCAST: has_torch and args.bfloat16 and host().has_pairs,
        ONNX: has_torch and all(has_onnx),
    }
    systems = [system for system, is_wanted in wanted.items() if is_wanted]
    tables = median_tables(names, systems, args.runs)
    print(f"JAX {jax.__version__}, {len(os.sched_getaffinity(0))} cores, median of {args.runs} runs.")
    for title, rows in tables.items():
        if title not in (*OP_TIMES.values(), *OP_BOUNDS.values()):
            print_table(title, rows)
    # On several cores the ops overlap, so their times say little.
    if len(os.sched_getaffinity(0)) == 1:
        for title in (TRAINING, INFERENCE):
            print_kinds(OP_TIMES[title], tables[OP_TIMES[title]], tables[OP_BOUNDS[title]])
    print()
    for size, networks in (("Full size", FULL_SIZE), ("Small", NETWORKS)):
        for mode, title in (("training", TRAINING), ("inference", INFERENCE)):
            summarize(f"{size}, {mode}", [row for name, row in tables[title].items() if name in networks])
    if args.plot:
        plot(tables, args.plot)


if __name__ == "__main__":
    main()
