"""Whole networks in Flax, with and without hlopass, beside their twins in PyTorch and ONNX Runtime, if installed.

    taskset -c 0 python -m benchmarks.cpu.networks    # Without taskset, on all cores.

A training step gives the loss, the gradients and the new statistics of the batch norms. The weights are arguments.
"""

from __future__ import annotations

import argparse
import functools
import importlib.util
import os
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.timing import compiled, peak_bytes, settle_allocator, shortest_times
from benchmarks.programs.architectures import FULL_SIZE, NETWORKS, FlaxNetwork, Network
from hlopass.passes.lib.cpu.machine import host

STOCK, HLOPASS, FAST, PYTORCH, COMPILED = "stock JAX", "hlopass", "fast_math", "PyTorch", "torch.compile"
ONNX, CONSTANT, NARROW, AUTOCAST = "ONNX Runtime", "constant weights", "bfloat16", "autocast"
# Each of ours, with those that it is compared with.
RIVALS = {
    HLOPASS: (STOCK, PYTORCH, COMPILED, ONNX),
    FAST: (STOCK, PYTORCH, COMPILED, ONNX),
    CONSTANT: (HLOPASS, ONNX),
    NARROW: (HLOPASS, AUTOCAST),
}
_OPTIONS = {STOCK: {}, FAST: {"strict": True, "fast_math": True}}
Functions = dict[Any, Callable[[], Any]]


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
    for system, infer in inferences.items():
        if (error := np.linalg.norm(np.asarray(infer()) - exact) / np.linalg.norm(exact)) > 1e-4:
            raise SystemExit(f"{name}: the output of {system} is off by {error:.1e}")


def check_narrow(name: str, steps: Functions) -> None:
    """Rounding to bfloat16 flips too many ReLUs for the gradients to be compared."""
    narrow, wide = (float(steps[system]()[0][0]) for system in (NARROW, HLOPASS))
    if not abs(narrow / wide - 1) < 0.03:
        raise SystemExit(f"{name}: the loss is {narrow} in bfloat16, and {wide} in float32")


def add_twins(name: str, network: Network, systems: list[str], arguments: Any, example: Any, *timed: Functions) -> None:
    """To the steps and the inferences, which it then checks. Inference is of `example`."""
    from benchmarks.programs.torch_architectures import Twin

    def twin(x: Any, *options: bool, dtype: Any = np.float32) -> Twin:
        return Twin(network.architecture, *jax.tree.map(dtype, (arguments[0], x)), *options)

    (steps, inferences), exact = timed, twin(arguments[1], False, dtype=np.float64).step()
    kinds = {(PYTORCH, False): (False,), (PYTORCH, True): (True,)}
    for key, options in (kinds | ({(COMPILED, True): (True, True)} if COMPILED in systems else {})).items():
        # A step changes its twin's statistics.
        trained, inferences[key] = twin(arguments[1], *options), twin(example, *options).infer
        for system in {HLOPASS, FAST}.intersection(systems):
            check(name, system, steps[system](), trained.step(), exact)
        steps[key] = trained.step
        if AUTOCAST in systems and key in kinds:
            steps[AUTOCAST, key[1]] = functools.partial(trained.step, autocast=True)
    if ONNX in systems:
        inferences[ONNX] = twin(example, False).in_onnx_runtime()
    check_outputs(name, inferences, twin(example, False, dtype=np.float64).infer().numpy())


def measure(name: str, network: Network, systems: list[str]) -> list[dict[str, float]]:
    """For a step and for inference, each system's seconds. It prints a row."""
    step, infer, (variables, x) = programs(network)
    example, steps, inferences, compiling, peaks = x[:1] if name in FULL_SIZE else x, {}, {}, {}, {}
    for system in (system for system in (STOCK, HLOPASS, FAST, NARROW) if system in systems):
        options = _OPTIONS.get(system, {"strict": True})
        function = programs(network, dtype=jnp.bfloat16)[0] if system == NARROW else step
        executable, seconds = compiled(function, (variables, x), **options)
        steps[system], peaks[system] = functools.partial(executable, variables, x), peak_bytes(executable) / 2**20
        if system != NARROW:
            executable, more = compiled(infer, (variables, example), **options)
            inferences[system] = functools.partial(executable, variables, example)
        # For the others some kernels are already at hand, which would flatter them.
        compiling |= {system: (seconds, more)} if system in (STOCK, HLOPASS) else {}
    if CONSTANT in systems:
        executable, _ = compiled(functools.partial(infer, variables), [example], strict=True)
        inferences[CONSTANT] = functools.partial(executable, example)
    if NARROW in systems:
        check_narrow(name, steps)
    if PYTORCH in systems:
        add_twins(name, network, systems, (variables, x), example, steps, inferences)
    rows = []
    for functions, seconds in ((steps, 3.0), (inferences, 1.0)):
        times = shortest_times(functions, seconds, rounds=4, slow_seconds=5)
        found = {system: [t for key, t in times.items() if system in (key, key[0])] for system in systems}
        rows.append({system: min(taken) for system, taken in found.items() if taken})
    cells = [" / ".join(f"{taken * 1e3:.{int(taken < 0.1)}f}" for taken in row.values()) for row in rows]
    cells += [" / ".join(f"{seconds:.1f}" for seconds in pair) for pair in zip(*compiling.values(), strict=True)]
    cells.append(" / ".join(f"{peak:.0f}" for peak in peaks.values()))
    print(f"| `{name}` | {' | '.join(cells)} |", flush=True)
    return rows


def summarize(title: str, rows: Sequence[dict[str, float]]) -> None:
    for ours, rivals in RIVALS.items():
        for rival in (rival for rival in rivals if {ours, rival} <= rows[0].keys()):
            gains = [row[rival] / row[ours] for row in rows]
            mean = statistics.geometric_mean(gains)
            print(f"- {title}: {ours} is {mean:.2f} times as fast as {rival}, and {min(gains):.2f} at least.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the networks whose names hold one of these words")
    parser.add_argument("--full-size", action="store_true", help="run only the networks at full size")
    parser.add_argument("--torch-compile", action="store_true", help="it needs a C++ compiler, and a minute a network")
    parser.add_argument("--fast-math", action="store_true", help="add hlopass with fast_math=True")
    parser.add_argument("--constants", action="store_true", help="add inference with the weights as constants")
    parser.add_argument("--bfloat16", action="store_true", help="add a step in it, and autocast if the CPU has it")
    parser.add_argument("--no-stock", action="store_true")
    args = parser.parse_args()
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
    if args.constants:
        # JAX would pass them as arguments all the same.
        jax.config.update("jax_embedded_constants_max_bytes", 1 << 30)
    settle_allocator()
    print(f"JAX {jax.__version__}, {len(os.sched_getaffinity(0))} cores. Each cell has those that apply of:")
    print(f"{' / '.join(systems)}.\n")
    print("| Network | Training step, ms | Inference, ms | Compiling a step, s | and inference | Peak MiB |")
    print("|---" * 6 + "|")
    summaries = []
    for size, networks in (("Small", {} if args.full_size else NETWORKS), ("Full size", FULL_SIZE)):
        names = [name for name in networks if not args.names or any(word in name for word in args.names)]
        results = zip(*(measure(name, networks[name], systems) for name in names), strict=True)
        summaries += zip((f"{size}, training", f"{size}, inference"), results, strict=False)
    print()
    for title, rows in summaries:
        summarize(title, rows)


if __name__ == "__main__":
    main()
