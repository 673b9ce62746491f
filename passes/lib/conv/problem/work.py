"""The items of work that a form asks of a machine.

Each transform and base lowering lists its work as these values, without building any IR. A target's cost model then
turns the list into seconds. Every item has `temporary_elements`, the size of the buffer that it leaves behind, from
which the planner estimates memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hlopass.dialect_utils.conv.convolution import Convolution


class MemoryPass(NamedTuple):
    """One pass over memory: a loop that XLA generates for data movement or for elementwise arithmetic.

    The kinds are also names in the cost models' `weights.json`:

        copy          a pad, a slice or a conversion
        dilate        a pad with interior padding
        transpose     a transpose that changes the innermost axis
        shuffle       a transpose that keeps the innermost axis
        gather        a gather of shifted copies, as in im2col
        fold          the shifted sum of col2im
        multiply      multiply-adds whose innermost axis is not the outputs
        stencil       multiply-adds along the outputs
        strided       multiply-adds along strided outputs
        reduce        products that are summed across rows
        reduce rows   products that are summed along each row
        piece         the dynamic slices and updates of a tile loop
        fill          a buffer that is written once
        scan          the search for a NaN or an infinity in the input
        fft           a Fourier transform, whose `elements` are counted as n log n
    """

    kind: str
    elements: int
    row_length: int
    """The length of the innermost loop. Short rows vectorise badly."""
    temporary_elements: int = 0
    terms: int = 1
    """How many terms of a sum are unrolled in the IR."""


class DotWork(NamedTuple):
    """One `dot_general`: `batch` products of a (rows, depth) matrix and a (depth, columns) matrix.

    Either matrix may be stored transposed.
    """

    batch: int
    rows: int
    depth: int
    columns: int
    left_transposed: bool
    right_transposed: bool

    @property
    def temporary_elements(self) -> int:
        """The size of the result."""
        return self.batch * self.rows * self.columns


class ConvWork(NamedTuple):
    """One `stablehlo.convolution`."""

    conv: Convolution
    batch_grouped: bool = False
    """Whether its groups divide the batch (`batch_group_count`), and not the features."""
    in_library_layout: bool = True
    """Whether XLA:CPU will find the op in a layout that its libraries take. If not, it runs a naive loop nest."""

    @property
    def temporary_elements(self) -> int:
        """The size of the result."""
        return math.prod(self.conv.result_shape)


class KernelWork(NamedTuple):
    """One call of a generated kernel, which brings its own estimates."""

    seconds: float
    compile_seconds: float
    temporary_elements: int


Work = MemoryPass | DotWork | ConvWork | KernelWork
# The inputs of a linear cost model: pairs of a weight's name and how often that weight counts.
Counts = Iterator[tuple[str, float]]


def innermost(sizes: Mapping[str, int], order: Sequence[str]) -> str | None:
    """Return the innermost axis of `order` that is longer than 1, or None if there is none."""
    for name in reversed(order):
        if sizes[name] > 1:
            return name
    return None


def run_length(sizes: Mapping[str, int], order: Sequence[str]) -> int:
    """Return the length of a contiguous row: the size of the innermost axis that is longer than 1, or else 1."""
    name = innermost(sizes, order)
    return sizes[name] if name else 1


def transpose_work(sizes: Mapping[str, int], before: Sequence[str], after: Sequence[str]) -> list[Work]:
    """Return the work of changing a tensor's axis order from `before` to `after`. Axes of size 1 move for free.

    From (a, b, c) to (b, a, c) it is a "shuffle" of rows of c elements. To (a, c, b) it is a "transpose".
    """
    before = [name for name in before if sizes[name] > 1]
    after = [name for name in after if sizes[name] > 1]
    if before == after:
        return []
    elements = math.prod([sizes[name] for name in before])
    # The innermost axes that both orders share stay contiguous, and are copied as one row.
    row_length = 1
    while before[-1] == after[-1]:
        row_length *= sizes[before.pop()]
        after.pop()
    if row_length > 1:
        return [MemoryPass("shuffle", elements, row_length, elements)]
    return [MemoryPass("transpose", elements, sizes[after[-1]], elements)]
