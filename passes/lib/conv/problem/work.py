"""The work that a form asks of a machine, as values that a cost model can price."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hlopass.dialect_utils.conv.convolution import Convolution


class Sweep(NamedTuple):
    """One pass over `elements`, in rows of `run`, that leaves `kept` elements in a temporary buffer.

    The kinds:
        copy, dilate                a pad, slice or conversion; a pad with holes
        transpose, shuffle          a change of the innermost axis; of the others alone
        gather                      an unfolding
        fold                        the shifted sum after taps out
        multiply, stencil, strided  multiply-adds along features, along outputs, or along strided outputs
        reduce, reduce rows         products that are added across, or along, their rows
        piece, fill                 a loop's slices and updates; a buffer that is written once
        scan, fft                   the search for a NaN; a transform, counted as n log n
    """

    kind: str
    elements: int
    run: int
    kept: int = 0
    terms: int = 1
    """How many terms are written out in the IR."""


class Dot(NamedTuple):
    """`batch` products of (rows, depth) and (depth, columns) matrices, either of which may be stored transposed."""

    batch: int
    rows: int
    depth: int
    columns: int
    left_transposed: bool
    right_transposed: bool

    @property
    def kept(self) -> int:
        return self.batch * self.rows * self.columns


class Conv(NamedTuple):
    """One `stablehlo.convolution`."""

    conv: Convolution
    batch_grouped: bool = False
    in_library_layout: bool = True

    @property
    def kept(self) -> int:
        return math.prod(self.conv.result_shape)


class Generated(NamedTuple):
    """A kernel that is generated for the op, which brings its own estimates."""

    seconds: float
    compile_seconds: float
    kept: int


Work = Sweep | Dot | Conv | Generated
Counts = Iterator[tuple[str, float]]


def innermost(sizes: Mapping[str, int], order: Sequence[str]) -> str | None:
    for name in reversed(order):
        if sizes[name] > 1:
            return name
    return None


def run_length(sizes: Mapping[str, int], order: Sequence[str]) -> int:
    name = innermost(sizes, order)
    return sizes[name] if name else 1


def rearrangement(sizes: Mapping[str, int], before: Sequence[str], after: Sequence[str]) -> list[Work]:
    """The work of changing the order of a tensor's axes."""
    before, after = [name for name in before if sizes[name] > 1], [name for name in after if sizes[name] > 1]
    if before == after:
        return []
    elements, run = math.prod([sizes[name] for name in before]), 1
    while before[-1] == after[-1]:
        run *= sizes[before.pop()]
        after.pop()
    if run > 1:
        return [Sweep("shuffle", elements, run, elements)]
    return [Sweep("transpose", elements, sizes[after[-1]], elements)]
