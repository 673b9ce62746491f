"""Choose and build a device's partial sum, so that the total is as accurate as a sum across devices in every trip.

Shards often cancel: a wave of amplitude 100 may have a mean of 0.01. The original loop adds up the small means. A
device's own sum grows to `100 * trips` instead, and the mean is lost in its rounding. So a device keeps more digits
than its terms have, and the devices' sums are added with those digits too. `accumulate.py` is the only user.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.tensor.control import select
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.collective_pipeline.sites import element_bytes

# The significant bits of each type of float. All others have fewer than bfloat16.
_SIGNIFICAND_BITS = {"f64": 53, "f32": 24, "f16": 11, "bf16": 8}
# A term that is itself a sum, such as a microbatch's gradient, brings rounding errors into the original loop too. So a
# few such terms need no wider sum. Over 8 trips, an unwidened sum of shards that cancel had at most 3.5 times the error
# of stock JAX. Over 12 trips it had 5.6 times.
_MAX_TRIPS_UNWIDENED = 8
# A term counts as such a sum if each of its elements adds up this many numbers on one device.
_MIN_SUMMANDS_UNWIDENED = 8


@dataclass(frozen=True)
class Accumulator:
    """The format of a running sum: its dtype, and whether it uses compensated summation.

    The *state* of a sum is a list of one tensor, or of two if it is compensated. The second tensor collects the
    rounding error of each addition to the first.
    """

    element_type: ir.Type
    is_compensated: bool = False

    @property
    def tensor_count(self) -> int:
        """The number of tensors in the state."""
        return 2 if self.is_compensated else 1

    @property
    def bytes_per_element(self) -> int:
        """The memory that the state takes for each element of the sum."""
        return self.tensor_count * element_bytes(self.element_type)

    def add(self, state: Sequence[Tensor], term: Tensor) -> list[Tensor]:
        """Build the state after adding one more term."""
        total = state[0] + term
        if not self.is_compensated:
            return [total]
        # This is Knuth's two-sum, which finds the error exactly, whichever operand is the larger.
        term_part = total - state[0]
        error = (state[0] - (total - term_part)) + (term - term_part)
        # An infinite sum has no error to correct, and the formula would make a NaN of it.
        return [total, state[1] + _where_finite(error, otherwise=_zeros_like(error))]

    def split_for_collective(self, state: Sequence[Tensor], build_maximum: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Build tensors that add up to the running sum, and that lose little when each is summed across devices.

        A collective cannot compensate its own additions. So a compensated sum is split into its leading digits and the
        remainder. All devices split at the same digit, which they derive from `build_maximum`, the greatest element on
        any device. The leading digits then add up exactly, and only the sum of the small remainders is rounded.

        With six decimal digits and a maximum of 123.456, adding and subtracting 123456 rounds to whole numbers. One
        device splits 123.456 into 123 and 0.456, and another splits -122.987 into -123 and 0.013.
        """
        if not self.is_compensated:
            return list(state)
        total, error = state
        magnitude = build_maximum(Tensor(stablehlo.abs(total.value)))
        # Adding this number and taking it away again rounds to half of the digits.
        pivot = magnitude * Tensor.full((), 2 ** (_significand_bits(self.element_type) // 2), self.element_type)
        pivot = pivot.broadcast(total.shape, ())
        leading = _where_finite((total + pivot) - pivot, otherwise=total)
        remainder = _where_finite(total - leading, otherwise=_zeros_like(total))
        return [leading, remainder + error]


def accurate_accumulator(
    base_type: ir.Type, term_type: ir.Type, trips: float, *, summands: int, has_float64: bool
) -> Accumulator | None:
    """Return the cheapest accumulator that is accurate for terms that may cancel, or None if there is none.

    Args:
        base_type: the narrowest dtype that the sum may have.
        term_type: the dtype in which the original loop adds across devices.
        trips: the number of terms, which is infinite if it is not known.
        summands: how many numbers a device adds up for each element of a term.
        has_float64: whether the platform may use float64.
    """
    has_few_long_sums = trips <= _MAX_TRIPS_UNWIDENED and summands >= _MIN_SUMMANDS_UNWIDENED
    if isinstance(base_type, ir.IntegerType) or has_few_long_sums or _has_enough_bits(base_type, term_type, trips):
        return Accumulator(base_type)
    is_complex = isinstance(base_type, ir.ComplexType)
    if has_float64 and _significand_bits(term_type) < _SIGNIFICAND_BITS["f64"]:
        return Accumulator(ir.ComplexType.get(ir.F64Type.get()) if is_complex else ir.F64Type.get())
    # Compensation is built from `is_finite` and a maximum, which complex numbers lack.
    return None if is_complex else Accumulator(base_type, is_compensated=True)


def _has_enough_bits(sum_type: ir.Type, term_type: ir.Type, trips: float) -> bool:
    """Return whether `sum_type` is wide enough for a partial sum over `trips` to be as accurate as the original loop.

    At worst a partial sum's error grows with `trips**2`, and the original loop's with `trips**0.5`. The extra bits must
    cover the ratio, `trips**1.5`. Float32 has 16 more bits than bfloat16, which is enough for 1,625 trips.
    """
    extra_bits = _significand_bits(sum_type) - _significand_bits(term_type)
    return trips <= 2 ** (extra_bits / 1.5)


def _significand_bits(element_type: ir.Type) -> int:
    """Return the precision of a float, or of each part of a complex number. Smaller floats count as bfloat16."""
    real_type = element_type.element_type if isinstance(element_type, ir.ComplexType) else element_type
    return _SIGNIFICAND_BITS.get(str(real_type), _SIGNIFICAND_BITS["bf16"])


def _zeros_like(x: Tensor) -> Tensor:
    """Build zeros of the shape and dtype of `x`."""
    return Tensor.full(x.shape, 0, x.element_type)


def _where_finite(x: Tensor, otherwise: Tensor) -> Tensor:
    """Build `x` where it is finite, and `otherwise` elsewhere."""
    return select(stablehlo.is_finite(x.value), x, otherwise)
