"""A product with a constant banded matrix, such as that of a resize, as the stencil that it is."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.bounds import Bounds, Evaluator
from hlopass.dialect_utils.indexing.origins import Unknown, origin_of
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import ELEMENTWISE, has_static_shape, short_name
from hlopass.dialect_utils.tensor.tensor import Tensor

# To each side of the diagonal, in cells of the coarser grid. A cubic resize reaches 2.
_REACH = 4
_MOST_FACTOR = 32


class Band(NamedTuple):
    """The weights that are not zero, each with its input and its output."""

    sizes: tuple[int, int]
    inputs: np.ndarray
    outputs: np.ndarray
    weights: np.ndarray

    def transposed(self) -> Band:
        return Band(self.sizes[::-1], self.outputs, self.inputs, self.weights)

    def apply(self, x: Tensor, axis: int) -> Tensor:
        """Narrow floats are summed in float32."""
        size, length = self.sizes
        phases, stride = max(1, length // size), max(1, size // length)
        count, (places, phase_of) = length // phases, np.divmod(self.outputs, phases)
        taps, is_wide = self.inputs - places * stride, str(x.element_type) == "f64"
        shape = [count if other == axis else extent for other, extent in enumerate(x.shape)]
        number = x.element_type if is_wide else ir.F32Type.get()

        low, high = max(-int(taps.min(initial=0)), 0), max(int(taps.max(initial=0)) - stride + 1, 0)
        padded = x.pad({axis: (low, high, 0)})

        def term(phase: int, tap: int) -> Tensor:
            chosen, weights = (phase_of == phase) & (taps == tap), np.zeros(count, "d" if is_wide else "f")
            weights[places[chosen]] = self.weights[chosen]
            moved = padded.slice({axis: range(low + tap, low + tap + size, stride)})
            return moved.convert(number) * Tensor.constant(weights).broadcast(shape, [axis])

        def outputs(phase: int) -> Tensor:
            terms = [term(phase, tap) for tap in np.unique(taps[phase_of == phase]).tolist()]
            total = functools.reduce(operator.add, terms) if terms else Tensor.full(shape, 0, number)
            return total.convert(x.element_type)

        if phases == 1:
            return outputs(0)
        stacked = Tensor.concatenate([outputs(phase).with_axis(axis + 1) for phase in range(phases)], axis + 1)
        return stacked.reshape([*shape[:axis], length, *shape[axis + 1 :]])


class BandedProduct(NamedTuple):
    band: Band
    source: ir.Value
    axis: int
    place: int
    """Of that axis in the result."""

    @property
    def order(self) -> list[int]:
        """The axes of the source, as the result has them."""
        order = [axis for axis in range(self.source.type.rank) if axis != self.axis]
        return [*order[: self.place], self.axis, *order[self.place :]]


class Bands:
    """It reads each matrix once, so the module must not change while it is in use."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._known: dict[Cursor, Band | None] = {}

    def product(self, op: ir.OpView) -> BandedProduct | None:
        """Of a `dot_general`."""
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        axes, values = (numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions), list(op.operands)
        kinds = {str(value.type.element_type) for value in (*values, op.results[0])}
        if numbers.lhs_batching_dimensions or len(axes[0]) != 1 or not all(map(has_static_shape, values)):
            return None
        if kinds not in ({"f16"}, {"bf16"}, {"f32"}, {"f64"}) or "algorithm" in op.attributes:
            return None
        for side, source in enumerate(reversed(values)):
            if values[side].type.rank == 2 and (band := self._of(Cursor(self._constants.graph, values[side]))):
                band = band.transposed() if axes[side][0] else band
                return BandedProduct(band, source, axes[1 - side][0], side * (source.type.rank - 1))
        return None

    def _of(self, cursor: Cursor) -> Band | None:
        try:
            cursor = origin_of(cursor)
            if cursor not in self._known:
                self._known[cursor] = None
                self._known[cursor] = _Matrix(self._constants, cursor.value.type.shape).band(cursor)
        except Unknown:
            return None
        return self._known[cursor]


class _Matrix(Evaluator):
    """Holds each tensor of the matrix's shape as the rows near the diagonal, and bounds on all before and all after.

    So its time grows with the matrix's side, and not with its area.
    """

    def __init__(self, constants: Constants, shape: list[int]) -> None:
        super().__init__(constants)
        self._shape, (rows, columns) = shape, shape
        if min(shape) < 2 or max(shape) % min(shape) or max(shape) > _MOST_FACTOR * min(shape):
            raise Unknown
        reach = (_REACH + 1) * max(1, rows // columns)
        self._rows = np.arange(-reach, reach + 1)[:, None] + (2 * np.arange(columns) + 1) * rows // (2 * columns)
        self._exists = (self._rows >= 0) & (self._rows < rows)

    def band(self, cursor: Cursor) -> Band:
        if not np.isfinite(weights := self._near(cursor).value).all():
            raise Unknown
        near, columns = np.nonzero(weights)
        return Band((self._shape[0], self._shape[1]), self._rows[near, columns], columns, weights[near, columns])

    def _near(self, cursor: Cursor) -> Bounds:
        """It must be zero away from the diagonal."""
        found = self.of(cursor).map(lambda x: np.where(self._exists, x, 0))
        if any(x[[0, -1]].any() for x in found):
            raise Unknown
        return found

    def _terms(self, cursor: Cursor, op: ir.OpView) -> Bounds:
        is_of_columns = cursor.value.type.shape == self._shape and list(op.dimensions) == [0]
        return self._near(cursor) if is_of_columns else super()._terms(cursor, op)

    def _whole(self, cursor: Cursor) -> Bounds:
        if cursor.value.type.shape == self._shape:
            raise Unknown
        return super()._whole(cursor)

    def _compute(self, cursor: Cursor) -> Bounds:
        name = short_name(op := cursor.value.owner)
        if name == "broadcast_in_dim" and op.operand.type.shape == self._shape:
            raise Unknown
        found = super()._compute(cursor)
        if cursor.value.type.shape != self._shape or name in ELEMENTWISE or len(found.value) == 1:
            return found
        rows = self._rows.clip(0, self._shape[0] - 1)

        def sampled(x: np.ndarray, extreme: np.ufunc) -> np.ndarray:
            before, after = extreme.accumulate(x), extreme.accumulate(x[::-1])[::-1]
            parts = (before, rows[:1]), (x, rows[1:-1]), (after, rows[-1:])
            return np.concatenate([np.take_along_axis(*part, 0) for part in parts])

        return Bounds(*map(sampled, found, (np.minimum, np.minimum, np.maximum)))
