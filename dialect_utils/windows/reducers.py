"""The reducers that may be applied in any order, so that a window can be split into smaller ones.

A reducer is passed around as the name of its StableHLO op.
"""

from __future__ import annotations

import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import F32, DType
from hlopass.dialect_utils.tensor.tensor import Tensor

REDUCERS = "add", "multiply", "maximum", "minimum"


def accumulation_dtype(element_type: ir.Type) -> DType:
    """Return the type in which a reduction is computed: float32 for a smaller float, or else the type itself."""
    dtype = DType.from_ir(element_type)
    return F32 if dtype.kind == "float" and dtype.bits < 32 else dtype


def reducer_identity(reducer: str, dtype: DType) -> float:
    """Return the value of `dtype` that `reducer` ignores, such as 0 for a sum and -inf for a maximum of floats."""
    if dtype.kind == "float":
        lowest, highest = -math.inf, math.inf
    elif dtype.name.startswith("u"):
        lowest, highest = 0, 2**dtype.bits - 1
    else:
        lowest, highest = -(2 ** (dtype.bits - 1)), 2 ** (dtype.bits - 1) - 1
    return {"add": 0, "multiply": 1, "maximum": lowest, "minimum": highest}[reducer]


def identity_tensor(reducer: str, shape: tuple[int, ...], element_type: ir.Type) -> Tensor:
    """Build a tensor that holds the identity of `reducer` everywhere."""
    return Tensor.full(shape, reducer_identity(reducer, DType.from_ir(element_type)), element_type)  # type: ignore[arg-type]


def apply_reducer(reducer: str, first: Tensor, second: Tensor) -> Tensor:
    """Apply `reducer` to two tensors, element by element."""
    return Tensor(getattr(stablehlo, reducer)(first.value, second.value))
