"""Compiling and timing functions, with hlopass and without. All benchmarks of speed use these helpers."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

import hlopass


def settle_allocator() -> None:
    """Puts glibc's allocator in the state that it reaches in any long run.

    It maps fresh pages for each large buffer until one of that size has been freed, up to 32 MiB. Without this,
    a function's time depends, by up to five times, on what ran before it.
    """
    np.empty((32 << 20) - 8192, np.uint8)


def shortest_times(
    functions: Mapping[str, Callable[[], object]], seconds: float = 0.5, rounds: int = 3, slow_seconds: float = 2
) -> dict[str, float]:
    """Return the seconds of each function's shortest call. The functions take turns, so that a busy moment hits them
    all.

    Each function gets about `seconds` in all, spread over the `rounds`. It is called at least twice, unless one call
    takes `slow_seconds`.
    """
    times: dict[str, list[float]] = {name: [] for name in functions}
    for turn in range(1, rounds + 1):
        for name, function in functions.items():
            samples = times[name]
            while len(samples) < 40 * turn and (
                sum(samples) < seconds * turn / rounds or (len(samples) < min(turn, 2) and sum(samples) < slow_seconds)
            ):
                start = time.perf_counter()
                jax.block_until_ready(function())
                samples.append(time.perf_counter() - start)
    return {name: min(samples) for name, samples in times.items()}


def compiled(function: Callable[..., Any], arguments: Sequence[Any], **options: Any) -> tuple[Any, float]:
    """Compile a function, and return its executable and the seconds that lowering and compiling took.

    hlopass is enabled with the `options` if there are any. Otherwise this is stock JAX.
    """
    # A new function object, so that no cache of JAX's serves it.
    traced = jax.jit(lambda *args: function(*args)).trace(*arguments)
    start = time.perf_counter()
    with hlopass.enable(**options) if options else contextlib.nullcontext():
        executable = traced.lower().compile()
    return executable, time.perf_counter() - start


def peak_bytes(executable: Any) -> int:
    """Return the size of an executable's arguments, results and temporaries, as XLA has laid them out."""
    memory = executable.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def is_rewritten(function: Callable[..., Any], arguments: Sequence[Any], **options: Any) -> bool:
    """Tell whether hlopass, with these options, changes a function's module at all."""
    traced = jax.jit(function).trace(*arguments)
    with hlopass.enable(**options):
        ours = traced.lower().as_text()
    return ours != traced.lower().as_text()
