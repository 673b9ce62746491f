"""The facts about a value's type that generated kernels go by. A dtype is MLIR's name of an element type, as "f32"."""

from __future__ import annotations

import math

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS

# The dtype of the result of a comparison.
MASK_DTYPE = "i1"
# The dtype to which a float32 is bitcast.
BITS_DTYPE = "i32"


def dtype_of(value: ir.Value) -> str:
    """Return the name of a tensor's element type."""
    return str(value.type.element_type)


def compute_dtype_for(dtype: str) -> str:
    """Return the dtype in which a kernel computes on elements of `dtype`: float32 for 16-bit floats, else the same."""
    return "f32" if dtype in HALF_FLOATS else dtype


def element_count(value: ir.Value) -> int:
    """Return the number of elements in a tensor of static shape."""
    return math.prod(value.type.shape)
