"""Checking a convolution of any size without computing all of it again.

Some elements of each result are summed again in float64, and an identity of inner products covers the rest. A *role* is
one of the three tensors: the input, the kernel or the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.passes.lib.conv.problem.task import Problem

INPUT, KERNEL, RESULT = range(3)
_MIN_SAMPLES = 8
_MAX_SAMPLES = 256
_MAX_PRODUCTS = 20_000_000
# TF32 and bfloat16 both round this to 1, so narrow products make every result too small by 7e-4 of itself.
_UNIT = 1 + 3 * 2.0**-13


def operands(shapes: Sequence[Sequence[int]], dtype: str) -> list[np.ndarray]:
    """Draws each element from -1, 0 and 1, times a unit that float32 holds and a matrix unit does not."""
    rng = np.random.default_rng(0)
    return [(rng.integers(-1, 2, shape, np.int8) * np.float32(_UNIT)).astype(jnp.dtype(dtype)) for shape in shapes]


def is_wrong(error: float, bits: int, is_full_precision: bool = False) -> bool:
    """Tell whether a relative error is too large for a result of so many bits. At full precision, that of TF32 is."""
    float32_tolerance = 2e-4 if is_full_precision else 5e-3
    # Written so that an error of NaN is wrong.
    return not error <= (2e-2 if bits < 32 else float32_tolerance)


def sampled_error(problem: Problem, role: int, tensors: Sequence[np.ndarray]) -> float:
    """Return the relative error of `tensors[role]` at some of its elements, which are summed here in float64.

    `tensors` are an input, a kernel and a result. For the first two roles, the tensor is that operand's gradient, and
    the result is the cotangent. Half of the indices are at an edge, where padding and partial tiles are.
    """
    if not np.isfinite(tensors[role]).all():
        return math.inf
    rng = np.random.default_rng(0)
    found = []
    expected = []
    products = 0
    named = [
        array.reshape(list(problem.shape(order).values())) for array, order in zip(tensors, problem.orders, strict=True)
    ]
    while len(found) < _MIN_SAMPLES or (len(found) < _MAX_SAMPLES and products < _MAX_PRODUCTS):
        sizes = problem.shape(problem.orders[role]).items()
        place = {name: rng.choice([0, size - 1, *rng.integers(size, size=2)]) for name, size in sizes}
        first, second = _factors(problem, role, named, place)
        found.append(float(named[role][tuple(place.values())]))
        expected.append((first * second).sum())
        products += first.size
    return float(np.abs(np.subtract(found, expected)).max() / max(np.abs(expected).max(), 1))


def step_error(problem: Problem, arguments: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> float:
    """Return the error of a layer's output and both gradients, at samples and by an identity that covers nearly all.

    The layer is linear in each operand, so <y, cotangent> = <x, dx> = <kernel, dk>.
    """
    y, dx, dk = (np.asarray(result) for result in results)
    pairs = list(zip(arguments, (dx, dk, y), strict=True))
    errors = [
        sampled_error(problem, role, [pair[other == role] for other, pair in enumerate(pairs)]) for role in range(3)
    ]
    if math.isinf(max(errors)):
        return math.inf
    products = [_inner(*pair) for pair in pairs]
    norm = sum(_inner(result, result) for _, result in pairs) ** 0.5
    return max(*errors, (max(products) - min(products)) / max(norm, 1))


def _inner(first: np.ndarray, second: np.ndarray) -> float:
    """Return the inner product of two arrays, summed in float64."""
    return float(np.einsum("i,i", *(np.asarray(a, np.float32).ravel() for a in (first, second)), dtype=np.float64))


def _factors(problem: Problem, role: int, named: list[np.ndarray], place: dict[str, int]) -> list[np.ndarray]:
    """Return the elements of the other two tensors whose products add up to the element of `role` at `place`."""
    summed = "fnc"[role]
    indices = {name: np.array([index]) for name, index in place.items()} | {summed: np.arange(problem.sizes[summed])}
    for d, window in enumerate(problem.conv.windows):
        names = [f"{letter}{d}" for letter in "iwo"]
        meetings = zip(names, _meetings(window, role, place[names[role]]), strict=True)
        indices |= {name: met for name, met in meetings if name != names[role]}
    factors = []
    for other, order in enumerate(problem.orders):
        if other != role:
            kept = [order.index(name) for name in (summed, *(f"{'iwo'[other]}{d}" for d in range(problem.conv.rank)))]
            block = named[other][np.ix_(*(indices[name] for name in order))]
            factors.append(np.moveaxis(block, kept, range(len(kept))).astype(np.float64).ravel())
    return factors


def _meetings(w: Window, role: int, index: int) -> tuple[np.ndarray, ...]:
    """Return the input, tap and output indices of all products along one dimension in which `role` has this `index`.

    With 3 taps and a padding of 1, output 0 gives the inputs [0, 1], the taps [1, 2] and the outputs [0, 0].
    """
    taps = np.full(w.output, index) if role == KERNEL else np.arange(w.taps)
    outputs = np.arange(w.output) if role == KERNEL else np.full(w.taps, index)
    if role == INPUT:
        outputs = (index * w.input_dilation + w.low - taps * w.kernel_dilation) // w.stride
    inputs, hole = np.divmod(outputs * w.stride + taps * w.kernel_dilation - w.low, w.input_dilation)
    meets = (hole == 0) & (inputs >= 0) & (inputs < w.size) & (outputs >= 0) & (outputs < w.output)
    meets &= (inputs == index) | (role != INPUT)
    return inputs[meets], taps[meets], outputs[meets]
