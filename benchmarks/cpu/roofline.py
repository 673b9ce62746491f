"""Measuring the machine's roofline: its peak flops and its memory bandwidth, on the cores that the process may use."""

from __future__ import annotations

import ctypes
import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness.timing import shortest_times
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.machine import CompiledCode, host


class Roofline(NamedTuple):
    """The most floating-point operations, and the most bytes read and written, in a second."""

    flops: float
    bytes: float

    @staticmethod
    def measured() -> Roofline:
        """Time multiply-adds in registers and a copy on each core. On an accelerator, time a matmul and an addition."""
        if jax.default_backend() != "cpu":
            matrix = jnp.ones((8192, 8192))
            times = shortest_times({"product": lambda: matrix @ matrix, "sum": lambda: matrix + 1}, 1)
            return Roofline(2 * 8192**3 / times["product"], 2 * matrix.nbytes / times["sum"])
        cores = len(os.sched_getaffinity(0))
        (multiply, flops) = _multiply_adds()
        # As large as the tensors of the largest layer, so that it meets the same caches.
        pairs = [np.ones((2, (16 << 20) // 4 // cores), np.float32) for _ in range(cores)]
        with ThreadPoolExecutor(cores) as pool:
            work = {"flops": lambda _: multiply(), "bytes": lambda pair: np.copyto(*pair)}
            times = shortest_times(
                {name: lambda step=step: list(pool.map(step, pairs)) for name, step in work.items()}, 1
            )
        return Roofline(cores * flops / times["flops"], sum(pair.nbytes for pair in pairs) / times["bytes"])


def _multiply_adds(trips: int = 5_000_000, sums: int = 12):
    """Generate a function that does nothing but independent multiply-adds in registers, and return it with its
    flops.
    """
    vectors = VectorBuilder(code := CodeBuilder(), "f32", host().bits // 32)
    buffer = code.buffer(0)
    factor, *starts = (vectors.load(vectors.at(buffer, index)) for index in range(sums + 1))
    totals = code.loop(
        0, trips, lambda _, totals: [vectors.multiply_add(factor, factor, total) for total in totals], starts
    )
    vectors.store(functools.reduce(functools.partial(vectors.apply, "fadd"), totals), buffer)
    compiled = CompiledCode(str(code), host().bits)
    data = np.zeros(64, np.float32)
    task = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(compiled.address("task"))
    return lambda alive=compiled: task(0, (ctypes.c_void_p * 1)(data.ctypes.data)), 2 * trips * sums * vectors.lanes
