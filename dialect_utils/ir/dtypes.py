"""Element types as values that need no MLIR context."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from jax.extend.mlir import ir


@dataclass(frozen=True, slots=True)
class DType:
    name: str
    kind: Literal["float", "complex", "integer"]
    bits: int

    @staticmethod
    def of(element_type: ir.Type) -> DType:
        if isinstance(element_type, ir.ComplexType):
            return DType(str(element_type), "complex", 2 * element_type.element_type.width)
        kind: Literal["float", "integer"] = "float" if isinstance(element_type, ir.FloatType) else "integer"
        return DType(str(element_type), kind, element_type.width)

    @property
    def bytes(self) -> int:
        return -(-self.bits // 8)

    def to_ir(self) -> ir.Type:
        return ir.Type.parse(self.name)


F32 = DType("f32", "float", 32)
I32 = DType("i32", "integer", 32)

# The floats that a CPU computes in float32.
NARROW = "bf16", "f16"
_SHORT_INDEX_BITS = 32


def index_type(*largest: int) -> ir.Type:
    """The integer type for indices, given every magnitude that they reach.

    Count the length of the indexed axis too: XLA clamps an index to it in the index's own type.
    """
    return ir.IntegerType.get_signless(_SHORT_INDEX_BITS if max(largest) < 2 ** (_SHORT_INDEX_BITS - 1) else 64)
