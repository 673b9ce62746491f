"""Check and time sharded convolutions on 8 CPU devices, in stock JAX and with hlopass.

python -m benchmarks.sharding.convolutions
"""

from __future__ import annotations

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import time
from typing import Any

import jax
import numpy as np

import hlopass
from benchmarks.harness.timing import peak_bytes
from benchmarks.programs.sharded_convolutions import WORKLOADS, ShardedConvolution

_COLLECTIVE = re.compile(r"= (.*?) (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)\(")
_ARRAY = re.compile(r"[a-z]+(\d+)\[([\d,]*)\]")


def _describe(executable: Any, arguments: list[jax.Array], expected: Any) -> dict[str, Any]:
    """Return whether an executable is right, its all-gathers, the bytes that one device receives, and its memory."""
    collectives = _COLLECTIVE.findall(executable.as_text())
    arrays = (array for result, _ in collectives for array in _ARRAY.findall(result))
    return {
        "right": jax.tree.all(jax.tree.map(np.array_equal, jax.device_get(executable(*arguments)), expected)),
        "gathers": sum(kind == "all-gather" for _, kind in collectives),
        "moved": sum(int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays),
        "memory": peak_bytes(executable),
    }


def _measure(workload: ShardedConvolution, seconds: float, with_stock: bool) -> dict[str, dict[str, Any]]:
    """Check and time one program with hlopass and, if `with_stock`, in stock JAX."""
    whole = workload.arguments()
    arguments = jax.device_put(whole, list(workload.shardings()[0]))
    with hlopass.enable(strict=True):
        executables = {"hlopass": workload.sharded().lower(*arguments).compile()}
    expected = workload.unsharded()(*whole)
    results = {"hlopass": _describe(executables["hlopass"], arguments, expected), "stock": {"failure": "aborts"}}
    if with_stock:
        try:
            stock = workload.sharded().lower(*arguments).compile()
            results["stock"] = _describe(stock, arguments, expected)
            executables["stock"] = stock
        except (jax.errors.JaxRuntimeError, ValueError):
            results["stock"] = {"failure": "error"}
    # The executables take turns, so that a change in the machine's load falls on both alike.
    times: dict[str, list[float]] = {name: [] for name in executables}
    end = time.perf_counter() + seconds
    while len(times["hlopass"]) < 7 or time.perf_counter() < end:
        for name, executable in executables.items():
            start = time.perf_counter()
            jax.block_until_ready(executable(*arguments))
            times[name].append(time.perf_counter() - start)
    for name, samples in times.items():
        results[name]["ms"] = 1e3 * statistics.median(samples)
    return results


def _row(name: str, stock: dict[str, Any], ours: dict[str, Any]) -> str:
    """Format one program's figures as a row of the table."""

    def pair(key: str, unit: int = 1, digits: int = 0) -> str:
        return " → ".join(f"{side[key] / unit:.{digits}f}" if key in side else "-" for side in (stock, ours))

    outcomes = (side.get("failure") or ("right" if side["right"] else "**wrong**") for side in (stock, ours))
    speedup = f"{stock['ms'] / ours['ms']:.2f}" if "ms" in stock else "-"
    cells = name, " → ".join(outcomes), pair("ms", 1, 2), speedup, pair("gathers")
    return f"| {' | '.join(cells)} | {pair('moved', 1024, 1)} | {pair('memory', 1024)} |"


def _report(names: list[str], flags: list[str]) -> None:
    """Print the table. A child process measures, since stock JAX aborts on some cases.

    After an abort, a new child goes on from that case and skips stock's side of it.
    """
    print("Each cell is stock → hlopass. Bytes moved and memory are those of one device.\n")
    print("| case | result | step, ms | speedup | all-gathers | moved, KiB | memory, KiB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    aborted = ""
    while names:
        command = [
            sys.executable,
            "-m",
            "benchmarks.sharding.convolutions",
            *flags,
            f"--worker-without-stock={aborted}",
            *names,
        ]
        child = subprocess.run(command, capture_output=True, text=True, check=False)
        for line in child.stdout.splitlines():
            results = json.loads(line)
            print(_row(names.pop(0), results["stock"], results["hlopass"]), flush=True)
        if names and (names[0] == aborted or child.returncode > 0):
            sys.exit(f"{names[0]} failed:\n{child.stderr}")
        aborted = names[0] if names else ""


def main() -> None:
    """Print the table or, in the child process, one line of JSON for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each case")
    parser.add_argument("--gspmd", action="store_true", help="use GSPMD, on a JAX that still has it")
    parser.add_argument("--worker-without-stock", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in WORKLOADS]:
        parser.error(f"there is no case {unknown[0]}: choose from {', '.join(WORKLOADS)}")
    if options.gspmd and jax.__version_info__ >= (0, 12):
        parser.error(f"JAX {jax.__version__} has no GSPMD")
    if options.worker_without_stock is None:
        flags = [f"--seconds={options.seconds}"]
        if options.gspmd:
            flags.append("--gspmd")
        _report(options.cases or list(WORKLOADS), flags)
        return
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    jax.config.update("jax_use_shardy_partitioner", not options.gspmd)
    for name in options.cases:
        print(json.dumps(_measure(WORKLOADS[name], options.seconds, name != options.worker_without_stock)), flush=True)


if __name__ == "__main__":
    main()
