"""Decide whether each output of a program is right, rounding noise or wrong.

An output *differs* if its relative error against the reference exceeds a tolerance. That alone does not make it wrong.
The gradient of a bias before a batch norm is zero but for rounding, so any other order of summation changes all its
digits. An output that differs is therefore compared with the program in float64. It is *noise* if it is about as far
from that as stock itself, and *wrong* otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from hlopass.passes.lib.targets import target_for

# An output is still noise if it is up to this many times as far from the float64 result as stock's farthest run.
_NOISE_FACTOR = 8


class Float64Reference(NamedTuple):
    """What the program gives in float64, and how far from that stock's rounding takes it."""

    exact: Sequence[np.ndarray]
    stock_noise: Callable[[int, float], float]
    """Given the index of an output, returns stock's largest absolute error in it, over runs on inputs that differ in
    their last bit. It makes further runs, up to a limit, while that error is below the second argument."""


class Difference(NamedTuple):
    """An output that is not within the tolerance of the reference."""

    name: str
    shape: tuple[int, ...]
    magnitude: float
    """The largest finite magnitude in the expected output."""
    error: float
    """The largest absolute error, against float64 if the program can run so, and otherwise against the reference."""
    stock_error: float | None
    """Stock's largest absolute error against float64. It is None for integers, or if it could not be measured."""

    @property
    def is_wrong(self) -> bool:
        """Whether rounding cannot explain the error."""
        if self.stock_error is None or not math.isfinite(self.error):
            return True
        return self.error > _NOISE_FACTOR * self.stock_error

    @property
    def relative_error(self) -> float:
        """The error as a share of the output's magnitude."""
        return self.error / (self.magnitude or 1.0)

    def __str__(self) -> str:
        start = f"{self.name}, of shape {self.shape} and up to {self.magnitude:.1e} in size, is off by {self.error:.1e}"
        noise = "" if self.stock_error is None else f", where stock's rounding costs {self.stock_error:.1e}"
        return f"{start}{noise}: {'WRONG' if self.is_wrong else 'that is noise'}"


def judge_outputs(
    names: Sequence[str],
    actual: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    platform: str,
    get_float64: Callable[[], Float64Reference | None],
) -> tuple[float, list[Difference]]:
    """Return the largest relative error of the outputs that are not noise, and all outputs that differ.

    `get_float64` is called only if a floating-point output differs, because it compiles and runs another program.
    """
    largest_error = 0.0
    differences = []
    for index, (name, array, wanted) in enumerate(zip(names, actual, expected, strict=True)):
        error = relative_error(array, wanted)
        if error > _tolerance(wanted.dtype, platform):
            float64 = get_float64() if jnp.issubdtype(wanted.dtype, jnp.inexact) else None
            stock_error = None
            if float64 is not None:
                wanted = float64.exact[index]
                # Once stock's own error reaches this, the output counts as noise, and stock need not run again.
                sufficient_noise = absolute_error(array, wanted) / _NOISE_FACTOR
                noise = float64.stock_noise(index, sufficient_noise)
                stock_error = noise if math.isfinite(noise) else None
            difference = Difference(name, array.shape, _magnitude(wanted), absolute_error(array, wanted), stock_error)
            differences.append(difference)
            if not difference.is_wrong:
                continue
        largest_error = max(largest_error, error)
    return largest_error, differences


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest difference divided by the largest expected magnitude: 0.25 for [1, 3] against [1, 4].

    The error is infinite if the two arrays are not finite in the same places.
    """
    if np.array_equal(actual, expected):
        return 0.0
    wide = np.complex128 if jnp.iscomplexobj(expected) else np.float64
    actual = actual.astype(wide)
    expected = expected.astype(wide)
    finite = np.isfinite(expected)
    if not np.array_equal(np.isfinite(actual), finite):
        return math.inf
    difference = np.max(np.abs(actual[finite] - expected[finite]), initial=0.0)
    scale = np.max(np.abs(expected[finite]), initial=0.0) or 1.0
    # Large integers that differ may round to the same float, and their error must still not be zero.
    return max(float(difference / scale), math.ulp(0.0))


def absolute_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the largest difference, with values that are not finite treated as in `relative_error`."""
    return relative_error(actual, expected) * (_magnitude(expected) or 1.0)


def _magnitude(array: np.ndarray) -> float:
    """Return the largest finite absolute value in the array, or 0 if there is none."""
    array = np.abs(array.astype(np.complex128))
    return float(array[np.isfinite(array)].max(initial=0.0))


def _tolerance(dtype: np.dtype, platform: str) -> float:
    """Return the relative error that another order of summation may cause: half of the digits, or 0 for integers."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return 0.0
    precision = jnp.finfo(dtype)
    # By default, accelerators multiply float32 with no more bits than a 16-bit float has.
    if precision.bits == 32:
        precision = jnp.finfo(target_for(platform).default_precision)
    return math.sqrt(precision.eps)
