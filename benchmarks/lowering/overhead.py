"""Measure what hlopass adds to lowering, above all where it has nothing to rewrite.

    python -m benchmarks.lowering.overhead

The first table is for modules with nothing to rewrite. The others show how the time scales with the collectives of a
loop, and with the convolutions of a module.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import hlopass
from hlopass import _hook

Function = Callable[[jax.Array], jax.Array]

# hlopass-opt in one process: the peak memory of the child that it forks would leave out the pages that they share.
_COMMAND = "import sys; from hlopass._opt.driver import run_command; sys.exit(run_command(sys.argv[1:]))"
_MEASURE = """
import resource, subprocess, sys
subprocess.check_call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def chain(ops: int) -> Function:
    """Return a function of so many elementwise ops."""

    def function(x: jax.Array) -> jax.Array:
        for _ in range(ops // 2):
            x = jax.lax.add(jax.lax.sin(x), x)
        return x

    return function


def looped(ops: int) -> Function:
    """Return a loop around so many elementwise ops."""
    return lambda x: jax.lax.scan(lambda carry, _: (chain(ops)(carry), None), x, length=4)[0]


def after_a_fast_layer(ops: int) -> Function:
    """Return a chain of ops after one convolution, which the passes read and, without kernels, leave alone."""

    def function(x: jax.Array) -> jax.Array:
        image = jax.lax.broadcast(x, (8, 32, 32))
        kernel = jax.lax.broadcast(x, (3, 3, 64))
        layer = jax.lax.conv_general_dilated(image, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        return chain(ops)(layer)

    return function


def hook_share(function: Function, x: jax.Array, repeats: int) -> tuple[float, float]:
    """Return the median CPU seconds of stock's part of a lowering, without tracing, and of the hook's part.

    Both are taken in the same lowering, as the difference of two lowerings would drown in their noise.
    """
    rewrite = _hook.rewrite
    hook_seconds = []
    stock_seconds = []

    def timed(*args: Any) -> Any:
        start = time.process_time()
        remarks = rewrite(*args)
        hook_seconds.append(time.process_time() - start)
        assert not any(remark.rewritten for remark in remarks), "this table is for modules that stay as they are"
        return remarks

    with hlopass.enable(strict=True, kernels=False), mock.patch.object(_hook, "rewrite", timed):
        for _ in range(repeats):
            traced = jax.jit(lambda x: function(x)).trace(x)
            start = time.process_time()
            traced.lower()
            stock_seconds.append(time.process_time() - start - hook_seconds[-1])
    assert len(hook_seconds) == repeats, "the hook must run once for each lowering"
    return statistics.median(stock_seconds), statistics.median(hook_seconds)


def print_overhead() -> None:
    """Print the table of modules with nothing to rewrite."""
    single = jax.device_put(np.ones(64, np.float32))
    sharded = jax.device_put(single, NamedSharding(Mesh(jax.devices(), ("d",)), PartitionSpec("d")))
    print("| Module | Ops | Stock lowering, ms | hlopass adds, ms | Share |\n|---|--:|--:|--:|--:|")
    for name, build, x in [
        ("plain", chain, single),
        ("in a loop", looped, single),
        ("with a fast convolution", after_a_fast_layer, single),
        ("sharded", chain, sharded),
        ("sharded, in a loop", looped, sharded),
    ]:
        for ops, repeats in [(10, 101), (1000, 11), (50_000, 3)]:
            stock, hook = hook_share(build(ops), x, repeats)
            print(f"| {name} | {ops:,} | {stock * 1e3:.2f} | {hook * 1e3:.3f} | {hook / stock:.1%} |", flush=True)


def print_accumulation() -> None:
    """Print the table of gradient accumulation in a `scan` around a `shard_map`, whose all-reduces all leave
    the loop.
    """
    mesh = Mesh(jax.devices(), ("d",))

    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for weight in weights:
            x = jax.numpy.tanh(x @ weight)
        return x.sum()

    @jax.shard_map(
        mesh=mesh, in_specs=(PartitionSpec(), PartitionSpec("d")), out_specs=PartitionSpec(), check_vma=False
    )
    def gradients(weights: list[jax.Array], x: jax.Array) -> Any:
        return jax.lax.pmean(jax.grad(loss)(weights, x), "d")

    def step(weights: list[jax.Array], batches: jax.Array) -> Any:
        def add(sums: Any, x: jax.Array) -> Any:
            return jax.tree.map(jax.numpy.add, sums, gradients(weights, x)), None

        return jax.lax.scan(add, jax.tree.map(jax.numpy.zeros_like, weights), batches)[0]

    print("| Layers | Stock lowering, s | With hlopass, s |\n|--:|--:|--:|")
    for layers in (50, 200, 800):
        traced = jax.jit(step).trace([np.ones((16, 16), np.float32)] * layers, np.ones((4, 16, 16), np.float32))
        seconds = []
        for switch in (hlopass.disable, lambda: hlopass.enable(strict=True)):
            with switch():
                start = time.process_time()
                traced.lower()
                seconds.append(time.process_time() - start)
        print(f"| {layers} | {seconds[0]:.2f} | {seconds[1]:.2f} |", flush=True)


def convolutions(count: int) -> str:
    """Return the text of a module with a chain of 4-D, depthwise and dense layers in turn."""
    lax = jax.lax

    def model(x: jax.Array, full: jax.Array, depthwise: jax.Array, dense: jax.Array) -> jax.Array:
        for index in range(count):
            if index % 3 == 0:
                numbers = ("NWXYZC", "WXYZIO", "NWXYZC")
                volume = lax.reshape(x, (2, 6, 6, 6, 6, 16))
                y = lax.conv_general_dilated(volume, full, (1,) * 4, "SAME", dimension_numbers=numbers)
                x = lax.reshape(y, x.shape)
            else:
                kernel, groups = (depthwise, 16) if index % 3 == 1 else (dense, 1)
                x = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), groups)
        return x

    shapes = [(2, 36, 36, 16), (3, 3, 3, 3, 16, 16), (3, 3, 1, 16), (3, 3, 16, 16)]
    return jax.jit(model).lower(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)).as_text()


def command_cost(text: str) -> tuple[float, float]:
    """Return the CPU seconds and the peak MiB of `hlopass-opt` with the default pipeline."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "module.mlir")
        path.write_text(text)
        command = [sys.executable, "-c", _COMMAND, path, "--hlopass-pipeline", "-o", path]
        # A child of this large process would inherit its peak memory, so a small one starts the command and reports.
        report = subprocess.check_output([sys.executable, "-c", _MEASURE, *command])
    seconds, kibibytes = map(float, report.split())
    return seconds, kibibytes / 1024


def print_scaling() -> None:
    """Print the table of `hlopass-opt` on more and more convolutions."""
    print("| Convolutions | Seconds | Peak MiB | Beyond 3: ms each | KiB each |\n|--:|--:|--:|--:|--:|")
    base_seconds, base_memory = command_cost(convolutions(3))
    print(f"| 3 | {base_seconds:.2f} | {base_memory:.0f} | | |")
    for count in (1000, 10_000):
        seconds, memory = command_cost(convolutions(count))
        each = f"{(seconds - base_seconds) * 1e3 / (count - 3):.2f} | {(memory - base_memory) * 1024 / (count - 3):.1f}"
        print(f"| {count:,} | {seconds:.2f} | {memory:.0f} | {each} |", flush=True)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    print_overhead()
    print()
    print_accumulation()
    print()
    print_scaling()
