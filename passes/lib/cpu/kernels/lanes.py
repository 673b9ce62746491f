"""What the kernels of windows and sums share: their vectors, their tasks and their first values."""

from __future__ import annotations

import math

from hlopass.passes.lib.cpu.codegen.code import Value
from hlopass.passes.lib.cpu.codegen.vectors import Vectors

_IDENTITIES = {"add": 0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}
# A task has at least this many loads, and a kernel about this many tasks at most.
_LEAST_LOADS, _TASKS = 1 << 18, 32


def lanes_of(number: str, bits: int, length: int) -> int:
    """A short axis gets a narrower vector, down to 128 bits."""
    lanes = bits // int(number[1:])
    while lanes * int(number[1:]) > 128 and lanes >= 2 * length:
        lanes //= 2
    return lanes


def task_count(loads: int, pieces: int) -> int:
    return max(1, min(_TASKS, pieces, loads // _LEAST_LOADS))


def identity(vectors: Vectors, reducer: str) -> Value:
    return vectors.constant(_IDENTITIES[reducer])
