"""Timing several functions side by side."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

import jax
import numpy as np


def settle_allocator() -> None:
    """Puts glibc's allocator in the state that it reaches in any long run.

    It maps fresh pages for each large buffer until one of that size has been freed, up to 32 MiB. Without this,
    a function's time depends, by up to five times, on what ran before it.
    """
    np.empty((32 << 20) - 8192, np.uint8)


def shortest_times(
    functions: Mapping[str, Callable[[], object]], seconds: float = 0.5, rounds: int = 3
) -> dict[str, float]:
    """The shortest run of each. They take turns, so that a busy moment hits them all. Each has about `seconds`."""
    times: dict[str, list[float]] = {name: [] for name in functions}
    for turn in range(1, rounds + 1):
        for name, function in functions.items():
            own = times[name]
            while len(own) < 40 * turn and (sum(own) < seconds * turn / rounds or len(own) < min(turn, 2)):
                start = time.perf_counter()
                jax.block_until_ready(function())
                own.append(time.perf_counter() - start)
    return {name: min(own) for name, own in times.items()}
