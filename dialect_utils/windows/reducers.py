"""The reducers that may be applied in any order."""

from __future__ import annotations

import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import F32, DType
from hlopass.dialect_utils.tensor.tensor import Tensor

REDUCERS = "add", "multiply", "maximum", "minimum"


def computed_in(element_type: ir.Type) -> DType:
    number = DType.from_ir(element_type)
    return F32 if number.kind == "float" and number.bits < 32 else number


def identity(reducer: str, number: DType) -> float:
    if number.kind == "float":
        lowest, highest = -math.inf, math.inf
    elif number.name.startswith("u"):
        lowest, highest = 0, 2**number.bits - 1
    else:
        lowest, highest = -(2 ** (number.bits - 1)), 2 ** (number.bits - 1) - 1
    return {"add": 0, "multiply": 1, "maximum": lowest, "minimum": highest}[reducer]


def identities(reducer: str, shape: tuple[int, ...], element_type: ir.Type) -> Tensor:
    return Tensor.full(shape, identity(reducer, DType.from_ir(element_type)), element_type)  # type: ignore[arg-type]


def combine(reducer: str, first: Tensor, second: Tensor) -> Tensor:
    return Tensor(getattr(stablehlo, reducer)(first.value, second.value))
