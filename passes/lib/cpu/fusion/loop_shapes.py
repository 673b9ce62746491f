"""The shape over which a loop fusion runs, and how the patterns of small tensors map onto it.

A loop fusion views its full-size tensors as (outer, rows, columns), with the axes named "o", "r" and "c". Each small
operand and each sum must be the same for all rows, or for all columns. `norm-generate-kernel` chooses such a view here.

A *small* tensor is broadcast to the full size, or holds sums of a full-size tensor. Its *pattern* lists the axes that
it has, each as a range `(stride, stride * size)` in elements of the full-size tensor. So for the shape (2, 8, 5), one
value for each index of the middle axis has the pattern ((5, 40),). `broadcasts.py` has the rest.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from hlopass.dialect_utils.tensor.sizes import round_up
from hlopass.passes.lib.cpu.fusion.broadcasts import Pattern, pattern_has_stride
from hlopass.passes.lib.cpu.kernels.loop_fusion import MAX_COLUMNS

# A shorter row would leave most of a vector empty.
_MIN_COLUMNS = 8
# The longest row that is made by splitting an axis. A loop's small operands and sums then fit the L1 cache together.
_MAX_SPLIT_COLUMNS = 320
# The estimates assume that a row is processed in steps of this many elements, and costs one step to start.
_LANES = 32
# The cost of an element of a small tensor that XLA expands or sums, in elements of the kernel's pass over memory.
_SMALL_ELEMENT_COST = 8
# How many times as costly the sum of a row is as one partial sum of a column.
_ROW_SUM_COST = 8


class AxisFactor(NamedTuple):
    """A factor of one of a `LoopShape`'s axes, along which a small tensor either varies throughout or not at all."""

    axis: str
    """The axis that it is a factor of: "o", "r" or "c"."""
    size: int
    is_kept: bool
    """Whether the small tensor has this factor. Otherwise it is broadcast along it, or summed over it."""


class LoopShape(NamedTuple):
    """A full-size tensor, viewed as three axes in row-major order."""

    outer: int
    rows: int
    columns: int

    def factors(self, pattern: Pattern) -> list[AxisFactor] | None:
        """Split the three axes wherever a range of `pattern` begins or ends, and return the factors, outermost first.

        Return None if the pattern's axes and these have no common refinement. For the shape (2, 8, 20) and the pattern
        ((5, 20),), the factors are o = 2, r = 8, c = 4 and c = 5, and only c = 4 is kept. The pattern ((1, 8),) has no
        factors there, as 8 does not divide 20.
        """
        axis_ends = {"c": self.columns, "r": self.rows * self.columns, "o": math.prod(self)}
        boundaries = sorted({1, *axis_ends.values(), *itertools.chain(*pattern)})
        factors = []
        for low, high in itertools.pairwise(boundaries):
            if high % low:
                return None
            axis = next(axis for axis, end in axis_ends.items() if high <= end)
            factors.append(AxisFactor(axis, high // low, pattern_has_stride(pattern, low)))
        return factors[::-1]

    def varying_axes(self, pattern: Pattern) -> str:
        """Return the axes along which a small tensor varies, outermost first, as a string such as "oc"."""
        return "".join(dict.fromkeys(factor.axis for factor in self.factors(pattern) or () if factor.is_kept))


@functools.lru_cache(maxsize=1024)
def best_loop_shape(full_size: int, operands: frozenset[Pattern], sums: frozenset[Pattern]) -> LoopShape | None:
    """Return the cheapest shape for a loop over `full_size` elements with these broadcast operands and these sums.

    Return None if every shape has a small tensor that varies along both the rows and the columns.
    """
    patterns = operands | sums

    def is_possible(shape: LoopShape) -> bool:
        # The axes come in the order "orc", so a tensor that varies along the rows and the columns has "rc" in them.
        return all(shape.factors(pattern) and "rc" not in shape.varying_axes(pattern) for pattern in patterns)

    candidates = filter(is_possible, _candidate_shapes(full_size, patterns))
    return min(candidates, key=lambda shape: _relative_cost(shape, operands, sums), default=None)


def _candidate_shapes(full_size: int, patterns: frozenset[Pattern]) -> list[LoopShape]:
    """List the shapes whose axes end where ranges of the patterns do. A row may also end between two such places."""
    boundaries = {1, full_size}
    for pattern in patterns:
        boundaries.update(*pattern)
    neighbours = itertools.pairwise(sorted(boundaries))
    row_lengths = boundaries | {_best_row_length(low, high) for low, high in neighbours if high % low == 0}
    # `inner_size` is the rows times the columns: the number of elements for one outer index.
    return [
        LoopShape(full_size // inner_size, inner_size // columns, columns)
        for columns, inner_size in itertools.product(sorted(row_lengths), sorted(boundaries))
        if _MIN_COLUMNS <= columns <= MAX_COLUMNS and inner_size % columns == 0
    ]


def _best_row_length(low: int, high: int) -> int:
    """Return the row length with the least cost for each element, among the multiples of `low` that divide `high`.

    It is at most `_MAX_SPLIT_COLUMNS`, unless `low` itself is longer.
    """
    max_multiple = max(_MAX_SPLIT_COLUMNS // low, 1)
    lengths = [low * multiple for multiple in range(1, max_multiple + 1) if high % (low * multiple) == 0]
    return max(lengths, key=lambda length: length / _row_cost(length))


def _relative_cost(shape: LoopShape, operands: frozenset[Pattern], sums: frozenset[Pattern]) -> float:
    """Estimate the cost of a shape, in units of an ideal pass over one full-size tensor."""
    axis_sizes = dict(zip("orc", shape, strict=True))
    small_elements = 0
    for pattern in operands:
        # XLA first expands an operand that lacks some factors of the axes along which it varies.
        expanded_size = math.prod(axis_sizes[axis] for axis in shape.varying_axes(pattern))
        if expanded_size > math.prod(high // low for low, high in pattern):
            small_elements += expanded_size
    for pattern in sums:
        # XLA finishes each sum from the kernel's partial sums.
        is_row_sum = "r" in shape.varying_axes(pattern)
        small_elements += shape.outer * (_ROW_SUM_COST * shape.rows if is_row_sum else shape.columns)
    return _SMALL_ELEMENT_COST * small_elements / math.prod(shape) + _row_cost(shape.columns) / shape.columns


def _row_cost(columns: int) -> int:
    """Return the cost of one row in elements, including the unused lanes of its last step and its start."""
    return round_up(columns, _LANES) + _LANES
