"""Emit exp, the sigmoid, tanh, erf and erfc on vectors of float32. SiLU and the GELUs are made of these.

`expression.py` calls them for the ops of those names. Each reduces its argument to a short interval, and there
evaluates a polynomial. The coefficients are not tabulated: they are found on first use, by Chebyshev interpolation.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from hlopass.passes.lib.cpu.codegen.code import Value
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder

# Floats of this size are 1 apart. Adding it to a small float leaves the nearest integer in the low bits of the sum.
_ROUNDER = 1.5 * 2**23
# The leading 16 bits of log(2). They are so few that their product with any float32 exponent is exact.
_LOG_2_HIGH = 45426 / 2**16
_EXPONENT_BIAS = 127
_MANTISSA_BITS = 23


def exponential(vectors: VectorBuilder, x: Value) -> Value:
    """Emit exp(x). A result under 1.7e-38 is flushed to zero."""
    # The result is already infinite at 89 and zero at -87.5. Further out, n would not fit a float32's exponent.
    x = _clamp(vectors, "ogt", x, bound=89)
    x = _clamp(vectors, "olt", x, bound=-87.5)
    # With x = n log(2) + r, exp(x) = 2 ** (n - 1) * 2 exp(r). The power is halved because the largest finite results
    # have n = 128, and 2 ** 128 is not a float32.
    half_power, remainder = _reduce_range(vectors, x, exponent_offset=-1)
    # exp(r) = 1 + r + r ** 2 * tail(r), and each coefficient is doubled.
    twice_exp = [2, 2, *(2 * coefficient for coefficient in _exp_tail_coefficients())]
    return vectors.apply("fmul", _polynomial(vectors, twice_exp, remainder), half_power)


def sigmoid(vectors: VectorBuilder, x: Value) -> Value:
    """Emit 1 / (1 + exp(-x)). A result under 4e-39 is zero.

    It needs a division in any case, so it takes the exponential from a Padé approximant, which is shorter than a
    polynomial. With x = n log(2) + r, exp(r) is (even + odd) / (even - odd), for two short polynomials in r.
    """
    # At the lower bound 2 ** -n is infinite, which makes the result zero. At the upper one the result is already 1.
    x = _clamp(vectors, "ogt", x, bound=30)
    x = _clamp(vectors, "olt", x, bound=-88.7)
    power, r = _reduce_range(vectors, x, exponent_offset=0, inverts_power=True)
    square = vectors.apply("fmul", r, r)
    even = _polynomial(vectors, [1, 1 / 10], square)
    odd_over_r = _polynomial(vectors, [1 / 2, 1 / 120], square)
    numerator = vectors.multiply_add(r, odd_over_r, even)
    denominator = vectors.multiply_add(vectors.code.emit(vectors.type, f"fneg {r}"), odd_over_r, even)
    return vectors.apply("fdiv", numerator, vectors.multiply_add(power, denominator, numerator))


def tanh(vectors: VectorBuilder, x: Value) -> Value:
    """Emit tanh(x) as e / (e + 2), with e = expm1(2 |x|). Unlike exp, expm1 keeps the digits of a small x."""
    # In float32, tanh(10) is already 1. The clamp keeps e finite.
    magnitude = _clamp(vectors, "ogt", absolute(vectors, x), bound=10)
    power, remainder = _reduce_range(vectors, vectors.apply("fadd", magnitude, magnitude), exponent_offset=0)
    square = vectors.apply("fmul", remainder, remainder)
    tail = _polynomial(vectors, _exp_tail_coefficients(), remainder)
    expm1_of_remainder = vectors.multiply_add(square, tail, remainder)
    # expm1(n log 2 + r) = 2 ** n * expm1(r) + (2 ** n - 1)
    expm1 = vectors.multiply_add(power, expm1_of_remainder, vectors.apply("fsub", power, vectors.constant(1)))
    quotient = vectors.apply("fdiv", expm1, vectors.apply("fadd", expm1, vectors.constant(2)))
    return vectors.intrinsic("copysign", quotient, x)


def erfc(vectors: VectorBuilder, x: Value) -> Value:
    """Emit erfc(x). For a negative x, that is 2 - erfc(-x)."""
    tail = _erfc_of_magnitude(vectors, absolute(vectors, x))
    is_negative = vectors.compare("olt", x, vectors.zero)
    return vectors.select(is_negative, vectors.apply("fsub", vectors.constant(2), tail), tail)


def erf(vectors: VectorBuilder, x: Value) -> Value:
    """Emit erf(x): an odd polynomial where |x| < 1, and otherwise 1 - erfc(|x|) with the sign of x."""
    magnitude = absolute(vectors, x)
    one = vectors.constant(1)
    near_zero = vectors.apply("fmul", x, _polynomial(vectors, _erf_coefficients(), vectors.apply("fmul", x, x)))
    far = vectors.intrinsic("copysign", vectors.apply("fsub", one, _erfc_of_magnitude(vectors, magnitude)), x)
    return vectors.select(vectors.compare("olt", magnitude, one), near_zero, far)


def absolute(vectors: VectorBuilder, x: Value) -> Value:
    """Emit |x|."""
    return vectors.intrinsic("fabs", x)


def _erfc_of_magnitude(vectors: VectorBuilder, x: Value) -> Value:
    """Emit erfc(x) for x >= 0, as p(t - 1/4) * t * exp(-x ** 2), where t = 1 / (x + 2) and p is a polynomial."""
    # The result is already zero at 10. The clamp keeps the square finite.
    x = _clamp(vectors, "ogt", x, bound=10)
    inverse = vectors.apply("fdiv", vectors.constant(1), vectors.apply("fadd", x, vectors.constant(2)))
    scaled = _polynomial(vectors, _scaled_erfc_coefficients(), vectors.apply("fsub", inverse, vectors.constant(0.25)))
    exponent = vectors.apply("fmul", vectors.code.emit(vectors.type, f"fneg {x}"), x)

    # The exponential magnifies the rounding error of the square, so find that error. `high` has the first half of x's
    # digits, which makes its square exact, and x ** 2 = high ** 2 + (x - high) (x + high). The mask clears the low 12
    # of x's 24 bits. `exponent` is minus the rounded square, so `error` is the true square less the rounded one.
    high = vectors.from_bits(vectors.apply("and", vectors.bits_of(x), vectors.int_constant(-(1 << 12))))
    difference = vectors.apply("fsub", x, high)
    total = vectors.apply("fadd", x, high)
    error = vectors.multiply_add(difference, total, vectors.multiply_add(high, high, exponent))

    # The error is tiny, so exp(-error) is 1 - error.
    factor = vectors.apply("fmul", scaled, inverse)
    factor = vectors.apply("fmul", factor, vectors.apply("fsub", vectors.constant(1), error))
    return vectors.apply("fmul", factor, exponential(vectors, exponent))


def _reduce_range(
    vectors: VectorBuilder, x: Value, *, exponent_offset: int, inverts_power: bool = False
) -> tuple[Value, Value]:
    """Split x into n log(2) + r, with an integer n and |r| < 0.35. Return 2 ** (n + exponent_offset), and r.

    With `inverts_power`, the power has -n in place of n.
    """
    sign = -1 if inverts_power else 1
    rounder = vectors.constant(_ROUNDER + _EXPONENT_BIAS + exponent_offset)
    rounded = vectors.multiply_add(x, vectors.constant(sign / math.log(2)), rounder)
    signed_n = vectors.apply("fsub", rounded, rounder)
    # Subtract n log(2) in two steps, of which the large one is exact.
    for part in (_LOG_2_HIGH, math.log(2) - _LOG_2_HIGH):
        x = vectors.in_step(vectors.multiply_add(signed_n, vectors.constant(-sign * part), x))
    # The low bits of `rounded` hold the biased exponent, so a shift makes the power of two.
    power = vectors.from_bits(vectors.apply("shl", vectors.bits_of(rounded), vectors.int_constant(_MANTISSA_BITS)))
    return power, x


def _clamp(vectors: VectorBuilder, predicate: str, x: Value, bound: float) -> Value:
    """Replace x by `bound` where it is above it (`ogt`) or below it (`olt`). A NaN stays a NaN."""
    limit = vectors.constant(bound)
    return vectors.select(vectors.compare(predicate, x, limit), limit, x)


def _polynomial(vectors: VectorBuilder, coefficients: list[float], x: Value) -> Value:
    """Evaluate a polynomial by Horner's rule. The constant term is the first coefficient."""
    *lower, total = map(vectors.constant, coefficients)
    for coefficient in reversed(lower):
        total = vectors.in_step(vectors.multiply_add(total, x, coefficient))
    return total


def _interpolate(function: Callable[[float], float], degree: int, low: float, high: float) -> list[float]:
    """Return the coefficients of the polynomial that matches `function` at the Chebyshev points of [low, high]."""
    series = Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return np.asarray(series.convert(kind=Polynomial).coef, float).tolist()


@functools.cache
def _exp_tail_coefficients() -> list[float]:
    """Return a polynomial for (exp(r) - 1 - r) / r ** 2, on the interval that `_reduce_range` leaves."""
    return _interpolate(lambda r: sum(r**n / math.factorial(n + 2) for n in range(12)), degree=4, low=-0.35, high=0.35)


@functools.cache
def _scaled_erfc_coefficients() -> list[float]:
    """Return a polynomial in 1 / (x + 2) - 1 / 4 for erfc(x) exp(x ** 2) (x + 2).

    It holds from x = 0 to 9.4, where `exponential` makes the result zero.
    """

    def scaled(shifted: float) -> float:
        x = 1 / (shifted + 0.25) - 2
        return math.erfc(x) * math.exp(x * x) * (x + 2)

    # The ends of the interval are those of x = 9.4 and x = 0.
    return _interpolate(scaled, degree=9, low=1 / 11.4 - 0.25, high=0.25)


@functools.cache
def _erf_coefficients() -> list[float]:
    """Return a polynomial in x ** 2 for erf(x) / x, where |x| <= 1."""
    return _interpolate(lambda square: math.erf(square**0.5) / square**0.5, degree=6, low=0, high=1)
