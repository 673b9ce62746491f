"""How a device adds up its own terms, so that the total is as accurate as a sum across devices in every trip.

Shards often cancel: a wave of amplitude 100 may have a mean of 0.01. The original loop adds up the small means. A
device's own sum grows to `100 * trips` instead, and the mean is lost in its rounding. So a device keeps more digits
than its terms have, and the devices' sums are added with those digits too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.tensor.control import select
from hlopass.dialect_utils.tensor.tensor import Tensor

# The significant bits of each type of float. All others have fewer than bfloat16.
_BITS = {"f64": 53, "f32": 24, "f16": 11, "bf16": 8}
# A term that is itself a sum, such as a microbatch's gradient, brings rounding errors into the original loop too. Over
# so few trips of such terms, a plain sum of shards that cancel had at most 3.5 times stock's error. At 12 it had 5.6.
_FEW_TRIPS, _MANY_SUMMANDS = 8, 8


@dataclass(frozen=True)
class Accumulator:
    """A running sum of `element_type`, held in one tensor, or in two if it is compensated.

    The second tensor collects the rounding error of each addition to the first.
    """

    element_type: ir.Type
    is_compensated: bool = False

    @property
    def tensors(self) -> int:
        return 2 if self.is_compensated else 1

    def add(self, state: Sequence[Tensor], term: Tensor) -> list[Tensor]:
        """Builds the state after one more term."""
        total = state[0] + term
        if not self.is_compensated:
            return [total]
        # This is Knuth's two-sum, which finds the error exactly, whichever operand is the larger.
        term_part = total - state[0]
        error = (state[0] - (total - term_part)) + (term - term_part)
        # An infinite sum has no error to correct, and the formula would make a NaN of it.
        return [total, state[1] + _if_finite(error, otherwise=_zeros_like(error))]

    def summands(self, state: Sequence[Tensor], largest: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Builds tensors that add up to the running sum, and that can each be summed across devices with no loss.

        A compensated sum is split into its leading digits and the rest. All devices split at the same digit, which
        `largest` gives them: it finds the greatest element on any device. The leading digits then add up exactly.
        """
        if not self.is_compensated:
            return list(state)
        total, error = state
        # Adding this number and taking it away again rounds to half of the digits.
        magnitude = largest(Tensor(stablehlo.abs(total.value)))
        pivot = magnitude * Tensor.full((), 2 ** (_bits(self.element_type) // 2), self.element_type)
        pivot = pivot.broadcast(total.shape, ())
        leading = _if_finite((total + pivot) - pivot, otherwise=total)
        return [leading, _if_finite(total - leading, otherwise=_zeros_like(total)) + error]


def accurate_accumulator(
    plain: ir.Type, term: ir.Type, trips: float, *, summands: int, has_float64: bool
) -> Accumulator | None:
    """Returns the cheapest accumulator for so many terms that may cancel, or None if there is none.

    `plain` is the narrowest type that the sum may have, and `term` the type in which the original loop adds across
    devices. `trips` is infinite if it is not known. A device adds up `summands` numbers for each element of a term.
    """
    is_complex = isinstance(plain, ir.ComplexType)
    is_rounded_anyway = trips <= _FEW_TRIPS and summands >= _MANY_SUMMANDS
    if isinstance(plain, ir.IntegerType) or is_rounded_anyway or _is_enough(plain, term, trips):
        return Accumulator(plain)
    if has_float64 and _bits(term) < _BITS["f64"]:
        return Accumulator(ir.ComplexType.get(ir.F64Type.get()) if is_complex else ir.F64Type.get())
    return None if is_complex else Accumulator(plain, is_compensated=True)


def _is_enough(plain: ir.Type, term: ir.Type, trips: float) -> bool:
    # At worst a plain sum's error grows with `trips**2`, and the original loop's with `trips**0.5`.
    spare_bits = _bits(plain) - _bits(term)
    return trips <= 2 ** (spare_bits / 1.5)


def _bits(element_type: ir.Type) -> int:
    real = element_type.element_type if isinstance(element_type, ir.ComplexType) else element_type
    return _BITS.get(str(real), _BITS["bf16"])


def _zeros_like(x: Tensor) -> Tensor:
    return Tensor.full(x.shape, 0, x.element_type)


def _if_finite(x: Tensor, otherwise: Tensor) -> Tensor:
    return select(stablehlo.is_finite(x.value), x, otherwise)
