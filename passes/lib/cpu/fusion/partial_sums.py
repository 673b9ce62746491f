"""Adding up the partial sums that the tasks of a kernel return."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jax.extend.mlir import ir

from hlopass.dialect_utils.tensor.tensor import Tensor

# So few terms lose about as much in their own type as XLA's sum of the whole tensor does, and compile faster.
_MAX_NARROW_TERMS = 16


def add_partial_sums(partial_sums: Tensor, axes: Sequence[int]) -> Tensor:
    """Build the sum over some axes of a small tensor, in float64, and round it once.

    XLA adds a large tensor up as a tree, but a small one term by term. In float32, a few dozen partial sums of one sign
    would so lose three times as much as stock's whole sum.
    """
    if math.prod(partial_sums.shape[axis] for axis in axes) <= _MAX_NARROW_TERMS:
        return partial_sums.sum(axes)
    return partial_sums.convert(ir.F64Type.get()).sum(axes).convert(partial_sums.element_type)
