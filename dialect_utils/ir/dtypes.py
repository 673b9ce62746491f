"""Describe element types as plain Python values.

An `ir.Type` belongs to one MLIR context. The convolution planner and the cost models cache their answers across
modules, so they use a `DType` instead. This file also chooses the integer type of the indices that rewrites compute.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from jax.extend.mlir import ir


@dataclass(frozen=True, slots=True)
class DType:
    """An element type, as a hashable value that needs no MLIR context."""

    name: str
    """The type as MLIR prints it, such as `bf16` or `complex<f32>`."""
    kind: Literal["float", "complex", "integer"]
    """The family of the type. A boolean is an integer of one bit."""
    bits: int
    """The width of one element. For a complex type, that is both parts together."""

    @staticmethod
    def from_ir(element_type: ir.Type) -> DType:
        """Describe a float, complex or integer type of MLIR."""
        if isinstance(element_type, ir.ComplexType):
            return DType(str(element_type), "complex", 2 * element_type.element_type.width)
        kind: Literal["float", "integer"] = "float" if isinstance(element_type, ir.FloatType) else "integer"
        return DType(str(element_type), kind, element_type.width)

    @property
    def bytes(self) -> int:
        """The size of one element, rounded up to whole bytes."""
        return -(-self.bits // 8)

    def to_ir(self) -> ir.Type:
        """Return the MLIR type, in the current context."""
        return ir.Type.parse(self.name)


F32 = DType("f32", "float", 32)
I32 = DType("i32", "integer", 32)

# The names of the 16-bit floats, which a CPU computes in float32.
HALF_FLOATS = ("bf16", "f16")
# The width of an index, unless it needs 64 bits. Tests lower it, to provoke an overflow with small tensors.
_SHORT_INDEX_BITS = 32


def index_type(*largest: int) -> ir.Type:
    """Return `i32` if it holds all the magnitudes `largest` that some index arithmetic produces, or else `i64`.

    Pass the length of the indexed axis too, because XLA clamps an index to that length in the index's own type.
    """
    fits = max(largest) < 2 ** (_SHORT_INDEX_BITS - 1)
    return ir.IntegerType.get_signless(_SHORT_INDEX_BITS if fits else 64)
