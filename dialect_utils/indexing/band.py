"""Recognise a product with a constant banded matrix, and compute it as a stencil.

`jax.image.resize` multiplies each resized axis by a full matrix of weights, though only a few weights near the diagonal
are not zero. Written as shifted multiply-adds, the product is cheaper and needs only a halo when the axis is sharded.
`resize-select-form` and the space partitioner call `BandedProductMatcher.product`, and then `BandedMatrix.apply`.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.bounds import ElementBounds, IntervalEvaluator
from hlopass.dialect_utils.indexing.origins import origin_of
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.evaluator import UnknownValueError
from hlopass.dialect_utils.ir.ops import ELEMENTWISE, has_static_shape, short_name
from hlopass.dialect_utils.tensor.tensor import Tensor

# How far the band may extend to each side of the diagonal, in elements of the coarser axis. A cubic resize needs 2.
_MAX_HALF_WIDTH = 4
# The largest ratio between the matrix's two sides, which is the factor of a resize.
_MAX_FACTOR = 32


class BandedMatrix(NamedTuple):
    """A sparse matrix that maps an input axis to an output axis: `y[outputs[n]] += weights[n] * x[inputs[n]]`."""

    sizes: tuple[int, int]
    """The lengths of the input axis and the output axis. One is a multiple of the other."""
    inputs: np.ndarray
    """The input index of each weight."""
    outputs: np.ndarray
    """The output index of each weight."""
    weights: np.ndarray
    """The weights that are not zero."""

    def transposed(self) -> BandedMatrix:
        """Return the matrix that maps the outputs back to the inputs, as the gradient does."""
        return BandedMatrix(self.sizes[::-1], self.outputs, self.inputs, self.weights)

    def apply(self, x: Tensor, axis: int) -> Tensor:
        """Build the product with `x` along `axis`, as a sum of shifted slices of `x`, each times a vector of weights.

        Upsampling by a factor has that many *phases*, which are computed apart and interleaved. A *tap* is the offset
        of an input from the output's own position. Linear upsampling by 2 has, away from the edges:

            phase 0:  y[2i]     = 0.25 x[i - 1] + 0.75 x[i]      (taps -1 and 0)
            phase 1:  y[2i + 1] = 0.75 x[i] + 0.25 x[i + 1]      (taps 0 and 1)

        Downsampling has one phase, and strided slices. 16-bit floats are summed in float32.
        """
        input_size, output_size = self.sizes
        phase_count = max(1, output_size // input_size)
        stride = max(1, input_size // output_size)
        phase_size = output_size // phase_count
        phase_shape = [phase_size if other == axis else size for other, size in enumerate(x.shape)]
        # For each weight: the `i` of the example, its phase and its tap.
        positions, phases = np.divmod(self.outputs, phase_count)
        taps = self.inputs - positions * stride

        is_float64 = str(x.element_type) == "f64"
        sum_type = x.element_type if is_float64 else ir.F32Type.get()
        # The padding keeps the slice of every tap in bounds. It meets only weights of zero.
        low = max(-int(taps.min(initial=0)), 0)
        high = max(int(taps.max(initial=0)) - stride + 1, 0)
        padded = x.pad({axis: (low, high, 0)})

        def build_term(phase: int, tap: int) -> Tensor:
            chosen = (phases == phase) & (taps == tap)
            weights = np.zeros(phase_size, np.float64 if is_float64 else np.float32)
            weights[positions[chosen]] = self.weights[chosen]
            shifted = padded.slice({axis: range(low + tap, low + tap + input_size, stride)})
            return shifted.convert(sum_type) * Tensor.constant(weights).broadcast(phase_shape, [axis])

        def build_phase(phase: int) -> Tensor:
            terms = [build_term(phase, tap) for tap in np.unique(taps[phases == phase]).tolist()]
            total = functools.reduce(operator.add, terms) if terms else Tensor.full(phase_shape, 0, sum_type)
            return total.convert(x.element_type)

        if phase_count == 1:
            return build_phase(0)
        parts = [build_phase(phase).with_axis(axis + 1) for phase in range(phase_count)]
        interleaved = Tensor.concatenate(parts, axis + 1)
        return interleaved.reshape([*x.shape[:axis], output_size, *x.shape[axis + 1 :]])


class BandedProduct(NamedTuple):
    """A `dot_general` that applies `band` along one axis of `source`, and moves that axis to the front or the back."""

    band: BandedMatrix
    source: ir.Value
    """The operand that is not the matrix."""
    axis: int
    """The contracted axis of `source`."""
    result_axis: int
    """The axis of the op's result that takes its place."""

    @property
    def order(self) -> list[int]:
        """The permutation that turns the result of `band.apply(source, axis)` into the op's result."""
        order = [axis for axis in range(self.source.type.rank) if axis != self.axis]
        order.insert(self.result_axis, self.axis)
        return order


class BandedProductMatcher:
    """A finder of banded products. It caches each matrix, so the module must not change while it is in use."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._cache: dict[Cursor, BandedMatrix | None] = {}

    def product(self, op: ir.OpView) -> BandedProduct | None:
        """Describe the `dot_general` `op` as a banded product, or return None if it is not one.

        The op must contract one axis, and have no batch axes, no `algorithm`, and a single float type throughout.
        """
        numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        operands = list(op.operands)
        if numbers.lhs_batching_dimensions or len(numbers.lhs_contracting_dimensions) != 1:
            return None
        if not all(map(has_static_shape, operands)) or "algorithm" in op.attributes:
            return None
        type_names = {str(value.type.element_type) for value in (*operands, op.results[0])}
        if type_names not in ({"f16"}, {"bf16"}, {"f32"}, {"f64"}):
            return None

        contracted_axes = (numbers.lhs_contracting_dimensions[0], numbers.rhs_contracting_dimensions[0])
        for matrix_side, source_side in ((0, 1), (1, 0)):
            matrix = operands[matrix_side]
            band = self._read_matrix(matrix) if matrix.type.rank == 2 else None
            if band is None:
                continue
            # The band was read with the matrix's rows as its inputs.
            if contracted_axes[matrix_side] == 1:
                band = band.transposed()
            source = operands[source_side]
            # The result of a `dot_general` has the free axes of its left operand first.
            result_axis = 0 if matrix_side == 0 else source.type.rank - 1
            return BandedProduct(band, source, contracted_axes[source_side], result_axis)
        return None

    def _read_matrix(self, matrix: ir.Value) -> BandedMatrix | None:
        """Return the weights of a constant banded matrix, with its rows as the inputs, or None for any other value."""
        try:
            cursor = origin_of(Cursor(self._constants.graph, matrix))
            if cursor not in self._cache:
                # This entry stays if the evaluation fails.
                self._cache[cursor] = None
                self._cache[cursor] = _BandEvaluator(self._constants, cursor.value.type.shape).read_band(cursor)
        except UnknownValueError:
            return None
        return self._cache[cursor]


class _BandEvaluator(IntervalEvaluator):
    """An interval evaluator whose time grows with the side of one matrix, and not with its area.

    Each tensor that has the matrix's shape is kept in *band storage*. A column keeps only its rows near the diagonal.
    One more entry before them bounds all the earlier rows of the column, and one after them all the later rows.
    Elementwise ops work on that storage as it is. If those two entries end up as exactly zero, the matrix is banded.
    As in `bounds.py`, each entry has a lower bound, an estimate and an upper bound, since XLA's rounding may vary.

    For a 100x200 matrix, column 60 meets the diagonal at row 30. Its 11 entries stand for the rows up to 25 together,
    each of the rows 26 to 34, and the rows from 35 on together.
    """

    def __init__(self, constants: Constants, shape: list[int]) -> None:
        """Raise `UnknownValueError` unless one side of `shape` is a small multiple of the other."""
        super().__init__(constants)
        if min(shape) < 2 or max(shape) % min(shape) or max(shape) > _MAX_FACTOR * min(shape):
            raise UnknownValueError
        self._shape = shape
        row_count, column_count = shape
        # The diagonal crosses the middle of column `j` in the row `(j + 0.5) * row_count / column_count`, rounded down.
        diagonal = (2 * np.arange(column_count) + 1) * row_count // (2 * column_count)
        # The 1 is for the entry at each end that stands for all the rows beyond. Where the rows are the finer axis, an
        # element of the coarser one is several rows wide.
        half_width = (_MAX_HALF_WIDTH + 1) * max(1, row_count // column_count)
        # This is the row of the matrix for each entry of the band storage. Near the corners, some do not exist.
        self._rows = np.arange(-half_width, half_width + 1)[:, None] + diagonal
        self._row_exists = (self._rows >= 0) & (self._rows < row_count)

    def read_band(self, cursor: Cursor) -> BandedMatrix:
        """Return the matrix at `cursor`. Raise `UnknownValueError` unless it is banded, with known weights."""
        weights = self._evaluate_banded(cursor).value
        if not np.isfinite(weights).all():
            raise UnknownValueError
        entries, columns = np.nonzero(weights)
        sizes = (self._shape[0], self._shape[1])
        return BandedMatrix(sizes, self._rows[entries, columns], columns, weights[entries, columns])

    def _evaluate_banded(self, cursor: Cursor) -> ElementBounds:
        """Return a tensor in band storage. Raise `UnknownValueError` unless it is surely zero outside the band."""
        bounds = self.evaluate(cursor).map(lambda array: np.where(self._row_exists, array, 0))
        # The first and the last entry of each column stand for the rows outside the band.
        if any(array[[0, -1]].any() for array in bounds):
            raise UnknownValueError
        return bounds

    def _evaluate_op(self, cursor: Cursor, op: ir.OpView) -> ElementBounds:
        """Evaluate the op, and put its result into band storage if it has the matrix's shape."""
        name = short_name(op)
        # A broadcast would take the entries of band storage for rows.
        if name == "broadcast_in_dim" and op.operand.type.shape == self._shape:
            raise UnknownValueError
        bounds = super()._evaluate_op(cursor, op)
        if cursor.value.type.shape != self._shape:
            return bounds
        # The operands of an elementwise op are in band storage already, and so is its result. A tensor whose rows are
        # all equal is held as a single row, which broadcasts to band storage as it does to the matrix.
        if name in ELEMENTWISE or len(bounds.value) == 1:
            return bounds
        # Outside the band only the bounds matter, so either extreme would do for the estimate, `value`.
        return ElementBounds(
            self._to_band_storage(bounds.low, np.minimum),
            self._to_band_storage(bounds.value, np.minimum),
            self._to_band_storage(bounds.high, np.maximum),
        )

    def _to_band_storage(self, array: np.ndarray, extreme: np.ufunc) -> np.ndarray:
        """Keep each column's rows near the diagonal, between the `extreme` of those before and of those after."""
        # An entry for a row that does not exist reads the nearest row. `_evaluate_banded` later sets it to zero.
        rows = self._rows.clip(0, self._shape[0] - 1)
        extreme_up_to_row = extreme.accumulate(array)
        extreme_from_row = extreme.accumulate(array[::-1])[::-1]
        before = np.take_along_axis(extreme_up_to_row, rows[:1], 0)
        near = np.take_along_axis(array, rows[1:-1], 0)
        after = np.take_along_axis(extreme_from_row, rows[-1:], 0)
        return np.concatenate([before, near, after])

    def _terms_of_sum(self, operand: Cursor, reduce: ir.OpView) -> ElementBounds:
        """Sum a column of a banded matrix over the band alone, as a resize does to normalise its weights."""
        sums_each_column = operand.value.type.shape == self._shape and list(reduce.dimensions) == [0]
        return self._evaluate_banded(operand) if sums_each_column else super()._terms_of_sum(operand, reduce)

    def _expand(self, cursor: Cursor) -> ElementBounds:
        """Return every element of a tensor, as a reshape needs. Refuse one in band storage, which has lost most."""
        if cursor.value.type.shape == self._shape:
            raise UnknownValueError
        return super()._expand(cursor)
