"""Judging a program's outputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlopass.passes.lib.targets import target_for

Arrays = Sequence[np.ndarray]
# An output may be this many times as far from the exact one as the farthest of stock's runs.
_NOISE_FACTOR = 8


class Precise(NamedTuple):
    """What the program gives in float64, and how far from that stock's rounding takes it."""

    exact: Arrays
    noise: Callable[[int, float], float]
    """For the number of an output, stock's largest error over runs on inputs that differ in their last bit. It takes
    further runs, up to a limit, while that is under the second argument."""


class Difference(NamedTuple):
    """An output that is not within the tolerance of stock's. Each error is the largest absolute one."""

    name: str
    shape: tuple[int, ...]
    magnitude: float
    error: float
    stock_error: float | None
    """Against float64, which `error` then is too. None if there is no such reference."""

    @property
    def is_wrong(self) -> bool:
        return (
            self.stock_error is None or not math.isfinite(self.error) or self.error > _NOISE_FACTOR * self.stock_error
        )

    def __str__(self) -> str:
        start = f"{self.name}, of shape {self.shape} and up to {self.magnitude:.1e} in size, is off by {self.error:.1e}"
        noise = "" if self.stock_error is None else f", where stock's rounding costs {self.stock_error:.1e}"
        return f"{start}{noise}: {'WRONG' if self.is_wrong else 'that is noise'}"


def judge(
    names: Sequence[str], actual: Arrays, expected: Arrays, platform: str, precise: Callable[[], Precise | None]
) -> tuple[float, list[Difference]]:
    """The largest relative error of an output that is more than noise, and the outputs that differ."""
    errors, differences = [], []
    for index, (name, array, wanted) in enumerate(zip(names, actual, expected, strict=True)):
        error = relative_error(array, wanted)
        if error > _tolerance(wanted.dtype, platform):
            noise = None
            if jnp.issubdtype(wanted.dtype, jnp.inexact) and (found := precise()):
                wanted = found.exact[index]
                noise = found.noise(index, absolute_error(array, wanted) / _NOISE_FACTOR)
            noise = noise if noise is not None and math.isfinite(noise) else None
            differences.append(Difference(name, array.shape, _magnitude(wanted), absolute_error(array, wanted), noise))
            error *= differences[-1].is_wrong
        errors.append(error)
    return max(errors, default=0.0), differences


def _magnitude(array: np.ndarray) -> float:
    array = np.abs(array.astype(np.complex128))
    return float(array[np.isfinite(array)].max(initial=0.0))


def absolute_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return relative_error(actual, expected) * (_magnitude(expected) or 1.0)


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest expected magnitude. Infinite if they differ in where they are finite."""
    if np.array_equal(actual, expected):
        return 0.0
    wide = np.complex128 if jnp.iscomplexobj(expected) else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(actual), finite):
        return math.inf
    difference = np.max(np.abs(actual[finite] - expected[finite]), initial=0.0)
    scale = np.max(np.abs(expected[finite]), initial=0.0) or 1.0
    # Large integers that differ may round to one float.
    return max(float(difference / scale), math.ulp(0.0))


def _tolerance(dtype: np.dtype, platform: str) -> float:
    """Half of the digits may be lost to another order of summation. Integers are exact."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    precision = jnp.finfo(dtype)
    # By default, accelerators multiply float32 with no more bits than a narrow type has.
    if precision.bits == 32:
        precision = jnp.finfo(target_for(platform).default_precision)
    return math.sqrt(precision.eps)
