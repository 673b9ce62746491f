"""Finding the resizes of a module: products with banded matrices, and gathers and scatters that repeat each cell."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.band import Band, BandedProduct, Bands
from hlopass.dialect_utils.indexing.bounds import Evaluator
from hlopass.dialect_utils.indexing.origins import Unknown
from hlopass.dialect_utils.indexing.taking import Taking
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import find_ops, has_static_shape, is_op, is_plain, only_user, reducer
from hlopass.passes.lib.cpu.fusion.tensor_types import dtype_of

_MOST_FACTOR = 32
# Given an op and the elements of its largest tensor, whether it is worth reading.
IsLarge = Callable[[ir.OpView, int], bool]


class Resize(NamedTuple):
    """Ops in a row, of which only the last has another use."""

    ops: list[ir.OpView]
    source: ir.Value
    bands: list[tuple[int, Band]]
    """Each with its axis of the source."""
    order: list[int]
    """The source's axes, as the result has them."""

    @staticmethod
    def of(source: ir.Value) -> Resize:
        return Resize([], source, [], list(range(source.type.rank)))

    @property
    def result(self) -> ir.Value:
        return self.ops[-1].results[0]

    def steps(self) -> Iterator[tuple[int, Band, int]]:
        """Each band, between the numbers of elements in the axes before and after its own."""
        shape = list(self.source.type.shape)
        for axis, band in self.bands:
            yield math.prod(shape[:axis]), band, math.prod(shape[axis + 1 :])
            shape[axis] = band.sizes[1]

    def transposed(self, op: ir.OpView) -> Resize:
        return self._replace(ops=[*self.ops, op], order=[self.order[axis] for axis in op.permutation])


def products(module: ir.Module, constants: Constants, is_large: IsLarge) -> list[Resize]:
    """Each with the transposes around it."""
    bands, found = Bands(constants), dict[ir.Value, Resize]()

    def product(op: ir.OpView) -> BandedProduct | None:
        # Most products end here, so this is all that they add to lowering.
        if not any(len(shape := value.type.shape) == 2 and _is_factor(*shape) for value in op.operands):
            return None
        count = max(math.prod(value.type.shape) for value in (*op.operands, *op.results))
        read = bands.product(op) if is_plain(op) and is_large(op, count) else None
        return read if read and _is_factor(*read.band.sizes) else None

    def before(value: ir.Value) -> Resize:
        if only_user(value) and value in found:
            return found.pop(value)
        if only_user(value) and _is_transpose(op := value.owner):
            return before(op.operand).transposed(op)
        return Resize.of(value)

    for op in find_ops(module, stablehlo.DotGeneralOp):
        if read := product(op):
            ops, source, earlier, order = before(read.source)
            resize = Resize(
                [*ops, op], source, [*earlier, (order[read.axis], read.band)], [order[a] for a in read.order]
            )
            while (after := only_user(resize.result)) and _is_transpose(after):
                resize = resize.transposed(after)
            found[resize.result] = resize
    return list(found.values())


def nearest(op: ir.OpView, constants: Constants, is_large: IsLarge) -> Resize | None:
    """Of a gather that repeats each cell along one axis, or of the scatter that is its gradient."""
    is_gather, small = is_op(op, stablehlo.GatherOp), op.operands[0]
    large = op.results[0] if is_gather else op.operands[-1]
    if not is_plain(op) or not has_static_shape(large) or len(op.results) > 1 or small.type.rank != large.type.rank:
        return None
    sizes = list(zip(small.type.shape, large.type.shape, strict=True))
    axes = [axis for axis, (size, length) in enumerate(sizes) if size != length]
    if len(axes) != 1 or not _is_factor(*(pair := sizes[axes[0]])) or pair[0] > pair[1]:
        return None
    if not is_large(op, math.prod(large.type.shape)):
        return None
    is_sum = not is_gather and reducer(op) == "stablehlo.add" and dtype_of(small) == dtype_of(op.results[0])
    if not is_gather and not (
        is_sum and dtype_of(small) in ("bf16", "f16", "f32", "f64") and constants.uniform(small) == 0
    ):
        return None
    try:
        taking = Taking.of(op, Evaluator(constants), Cursor(constants.graph, op.operands[1]))
    except Unknown:
        return None
    cells, order = (
        [np.arange(length) * size // length for size, length in sizes],
        [a for a in taking.axes if sizes[a][1] > 1],
    )
    if taking.doubt or order != sorted(order) or not all(map(np.array_equal, taking.indices.values(), cells)):
        return None
    band = Band(pair, cells[axes[0]], np.arange(pair[1]), np.ones(pair[1]))
    resize = Resize.of(small if is_gather else large)
    return resize._replace(ops=[op], bands=[(axes[0], band if is_gather else band.transposed())])


def _is_factor(one: int, other: int) -> bool:
    small, large = sorted((one, other))
    return 0 < small < large <= _MOST_FACTOR * small and large % small == 0


def _is_transpose(op: ir.OpView | ir.Block) -> bool:
    return is_op(op, stablehlo.TransposeOp) and is_plain(op)
