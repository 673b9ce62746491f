"""What the kernels that are bound by memory (pools, pads, resizes, sums) share: vector widths, tasks and identities."""

from __future__ import annotations

import math

from hlopass.passes.lib.cpu.codegen.code import CodeBuilder, Index, Value
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder

_IDENTITIES = {"add": 0.0, "multiply": 1.0, "maximum": -math.inf, "minimum": math.inf}
# A task must access this many elements to be worth handing to another thread.
_MIN_TASK_LOADS = 1 << 18
_MAX_TASKS = 32


def choose_lanes(dtype: str, bits: int, length: int) -> int:
    """Return the number of lanes for vectors along an axis of `length` elements, on a CPU with `bits`-bit vectors.

    A vector that would be half empty is halved, down to 128 bits. With 512 bits, 7 float32 get 8 lanes, and 9 get 16.
    """
    element_bits = int(dtype[1:])
    lanes = bits // element_bits
    while lanes * element_bits > 128 and lanes >= 2 * length:
        lanes //= 2
    return lanes


def task_count(loads: int, pieces: int) -> int:
    """Return the number of tasks for a kernel that accesses `loads` elements, in `pieces` indivisible pieces."""
    return max(1, min(_MAX_TASKS, pieces, loads // _MIN_TASK_LOADS))


def task_range(code: CodeBuilder, pieces: int, tasks: int) -> tuple[Index, Index]:
    """Return the range of pieces that the running task does. Three tasks split 10 pieces at 0, 3, 6 and 10."""
    return code.task * pieces // tasks, (code.task + 1) * pieces // tasks


def reducer_identity(vectors: VectorBuilder, reducer: str) -> Value:
    """Return the vector that `add`, `multiply`, `maximum` or `minimum` starts from."""
    return vectors.constant(_IDENTITIES[reducer])
