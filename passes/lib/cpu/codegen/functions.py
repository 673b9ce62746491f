"""The functions in today's activations, on vectors of float32. Each is a polynomial that interpolates the real one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from hlopass.passes.lib.cpu.codegen.code import Value
from hlopass.passes.lib.cpu.codegen.vectors import Vectors

# Added to a small number, this leaves the nearest whole one in the last bits.
_ROUNDER = 1.5 * 2**23
# Its product with any exponent is exact.
_SHORT_LOG_2 = 45426 / 2**16


def exponential(vectors: Vectors, x: Value) -> Value:
    """A result under 1.7e-38 is zero."""
    x = _capped(vectors, "olt", _capped(vectors, "ogt", x, 89), -87.5)
    # With half of the power, the largest results have one too.
    power, rest = _reduced(vectors, x, -1)
    return vectors.apply("fmul", _polynomial(vectors, [2, 2, *(2 * term for term in _tail_of_exp())], rest), power)


def tanh(vectors: Vectors, x: Value) -> Value:
    """By way of exp(2x) - 1, which keeps the digits of a small x."""
    size = _capped(vectors, "ogt", absolute(vectors, x), 10)
    power, rest = _reduced(vectors, vectors.apply("fadd", size, size), 0)
    small = vectors.multiply_add(vectors.apply("fmul", rest, rest), _polynomial(vectors, _tail_of_exp(), rest), rest)
    less_one = vectors.multiply_add(power, small, vectors.apply("fsub", power, vectors.constant(1)))
    return _signed(vectors, vectors.apply("fdiv", less_one, vectors.apply("fadd", less_one, vectors.constant(2))), x)


def erfc(vectors: Vectors, x: Value) -> Value:
    tail, is_negative = _erfc(vectors, absolute(vectors, x)), vectors.compare("olt", x, vectors.zero)
    return vectors.select(is_negative, vectors.apply("fsub", vectors.constant(2), tail), tail)


def erf(vectors: Vectors, x: Value) -> Value:
    size, one = absolute(vectors, x), vectors.constant(1)
    near = vectors.apply("fmul", x, _polynomial(vectors, _erf_over_x(), vectors.apply("fmul", x, x)))
    far = _signed(vectors, vectors.apply("fsub", one, _erfc(vectors, size)), x)
    return vectors.select(vectors.compare("olt", size, one), near, far)


def absolute(vectors: Vectors, x: Value) -> Value:
    return vectors.intrinsic("fabs", x)


def _erfc(vectors: Vectors, size: Value) -> Value:
    size = _capped(vectors, "ogt", size, 10)
    inverse = vectors.apply("fdiv", vectors.constant(1), vectors.apply("fadd", size, vectors.constant(2)))
    scaled = _polynomial(vectors, _scaled_erfc(), vectors.apply("fsub", inverse, vectors.constant(0.25)))
    exponent = vectors.apply("fmul", vectors.code.emit(vectors.type, f"fneg {size}"), size)
    # The exponential magnifies what rounding took from the square. The first half of the digits has an exact one.
    high = vectors.from_bits(vectors.apply("and", vectors.bits_of(size), vectors.integers(-(1 << 12))))
    rest = vectors.apply("fsub", size, high), vectors.apply("fadd", size, high)
    lost = vectors.multiply_add(*rest, vectors.multiply_add(high, high, exponent))
    factor = vectors.apply(
        "fmul", vectors.apply("fmul", scaled, inverse), vectors.apply("fsub", vectors.constant(1), lost)
    )
    return vectors.apply("fmul", factor, exponential(vectors, exponent))


def _reduced(vectors: Vectors, x: Value, shift: int) -> tuple[Value, Value]:
    """With x = n log 2 + r: 2 ** (n + shift), and r."""
    rounder = vectors.constant(_ROUNDER + 127 + shift)
    rounded = vectors.multiply_add(x, vectors.constant(1 / math.log(2)), rounder)
    whole = vectors.apply("fsub", rounded, rounder)
    for part in (_SHORT_LOG_2, math.log(2) - _SHORT_LOG_2):
        x = vectors.multiply_add(whole, vectors.constant(-part), x)
    return vectors.from_bits(vectors.apply("shl", vectors.bits_of(rounded), vectors.integers(23))), x


def _capped(vectors: Vectors, how: str, x: Value, bound: float) -> Value:
    """A NaN stays."""
    return vectors.select(vectors.compare(how, x, limit := vectors.constant(bound)), limit, x)


def _signed(vectors: Vectors, size: Value, like: Value) -> Value:
    return vectors.intrinsic("copysign", size, like)


def _polynomial(vectors: Vectors, terms: list[float], x: Value) -> Value:
    """`terms` start with the constant."""
    *lower, total = map(vectors.constant, terms)
    for term in reversed(lower):
        total = vectors.multiply_add(total, x, term)
    return total


def _interpolated(function: Callable[[float], float], degree: int, low: float, high: float) -> list[float]:
    series = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return np.asarray(series.convert(kind=Polynomial).coef, float).tolist()


@functools.cache
def _tail_of_exp() -> list[float]:
    """(exp(r) - 1 - r) / r ** 2."""
    return _interpolated(lambda r: sum(r**n / math.factorial(n + 2) for n in range(12)), 4, -0.35, 0.35)


@functools.cache
def _scaled_erfc() -> list[float]:
    """erfc(x) exp(x ** 2) (x + 2), as a function of 1 / (x + 2) - 1 / 4, up to where erfc is zero."""

    def scaled(shifted: float) -> float:
        x = 1 / (shifted + 0.25) - 2
        return math.erfc(x) * math.exp(x * x) * (x + 2)

    return _interpolated(scaled, 9, 1 / 11.4 - 0.25, 0.25)


@functools.cache
def _erf_over_x() -> list[float]:
    """As a function of x ** 2."""
    return _interpolated(lambda square: math.erf(square**0.5) / square**0.5, 6, 0, 1)
