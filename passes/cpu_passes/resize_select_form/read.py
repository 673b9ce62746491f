"""Finding the resizes of a module, for `resize-select-form`.

`jax.image.resize` lowers a linear or cubic resize to one `dot_general` for each axis, with a constant matrix whose
nonzero weights are close to its diagonal. It lowers a `nearest` enlargement to a gather, whose gradient is a scatter.
All of these are read as a `Resize`, which has a `BandedMatrix`, the nonzero weights, for each axis that changes size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.band import BandedMatrix, BandedProduct, BandedProductMatcher
from hlopass.dialect_utils.indexing.bounds import IntervalEvaluator
from hlopass.dialect_utils.indexing.constant_indices import ConstantIndexing
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.evaluator import UnknownValueError
from hlopass.dialect_utils.ir.ops import find_ops, has_static_shape, is_op, is_safe_to_replace, match_reducer, only_user
from hlopass.passes.lib.cpu.fusion.tensor_types import dtype_of

# The most by which a resize may enlarge or shrink an axis.
_MAX_FACTOR = 32
# Given an op and the number of elements of its largest tensor, says whether a rewrite could gain enough to analyse it.
IsLarge = Callable[[ir.OpView, int], bool]


class Resize(NamedTuple):
    """A chain of ops that resizes `source` along some axes, one after the other, and transposes it."""

    ops: list[ir.OpView]
    """The ops in program order. Each but the last is used only by the next."""
    source: ir.Value
    bands: list[tuple[int, BandedMatrix]]
    """The steps in order: the axis of `source` that each resizes, and its weights."""
    order: list[int]
    """The final transpose: axis `i` of the result is axis `order[i]` of `source`."""

    @staticmethod
    def starting_at(source: ir.Value) -> Resize:
        """Return the empty chain, which leaves `source` as it is."""
        return Resize([], source, [], list(range(source.type.rank)))

    @property
    def result(self) -> ir.Value:
        """The result of the last op."""
        return self.ops[-1].results[0]

    def steps(self) -> Iterator[tuple[int, BandedMatrix, int]]:
        """Yield each band between the numbers of elements before and after its axis, at the time that it is applied.

        Doubling axes 0 and 1 of a 4 x 5 x 3 tensor gives `(1, band, 15)`, and then `(8, band, 3)`.
        """
        shape = list(self.source.type.shape)
        for axis, band in self.bands:
            yield math.prod(shape[:axis]), band, math.prod(shape[axis + 1 :])
            _input_size, output_size = band.sizes
            shape[axis] = output_size

    def then_transpose(self, op: ir.OpView) -> Resize:
        """Return this chain, extended by the transpose `op`."""
        return self._replace(ops=[*self.ops, op], order=[self.order[axis] for axis in op.permutation])

    def then_product(self, op: ir.OpView, product: BandedProduct) -> Resize:
        """Return this chain, extended by the `dot_general` `op`, which computes `product`."""
        bands = [*self.bands, (self.order[product.axis], product.band)]
        return Resize([*self.ops, op], self.source, bands, [self.order[axis] for axis in product.order])


def find_matmul_resizes(module: ir.Module, constants: Constants, is_large: IsLarge) -> list[Resize]:
    """Return the longest chains of products with banded matrices in `module`, each with the transposes around it."""
    bands = BandedProductMatcher(constants)
    chains_by_result: dict[ir.Value, Resize] = {}

    def read_product(op: ir.OpView) -> BandedProduct | None:
        """Read a `dot_general` as a resize of one axis by a whole factor, or return None."""
        # Most products fail this cheap test of shapes, so it is all that they add to the time for lowering.
        shapes = (value.type.shape for value in op.operands)
        if not any(len(shape) == 2 and _differ_by_whole_factor(*shape) for shape in shapes):
            return None
        largest_size = max(math.prod(value.type.shape) for value in (*op.operands, *op.results))
        if not is_safe_to_replace(op) or not is_large(op, largest_size):
            return None
        product = bands.product(op)
        return product if product and _differ_by_whole_factor(*product.band.sizes) else None

    def take_chain_ending_at(value: ir.Value) -> Resize:
        """Return the chain that computes `value`, to be extended. A value with a second user starts a new chain."""
        if only_user(value) and value in chains_by_result:
            return chains_by_result.pop(value)
        if only_user(value) and _is_transpose(op := value.owner):
            return take_chain_ending_at(op.operand).then_transpose(op)
        return Resize.starting_at(value)

    for op in find_ops(module, stablehlo.DotGeneralOp):
        if product := read_product(op):
            resize = take_chain_ending_at(product.source).then_product(op, product)
            while (user := only_user(resize.result)) and _is_transpose(user):
                resize = resize.then_transpose(user)
            chains_by_result[resize.result] = resize
    return list(chains_by_result.values())


def read_nearest_resize(op: ir.OpView, constants: Constants, is_large: IsLarge) -> Resize | None:
    """Read a gather that repeats each element along one axis, or the scatter that is its gradient, or return None.

    For a factor of 2, both have the indices 0, 0, 1, 1, 2, 2 and so on.
    """
    # A gather goes from the small tensor to the large one, and a scatter adds the large one into the small one.
    is_gather = is_op(op, stablehlo.GatherOp)
    # The operands of a gather are (operand, indices), and those of a scatter are (operand, indices, updates).
    small = op.operands[0]
    large = op.results[0] if is_gather else op.operands[-1]
    if (
        not is_safe_to_replace(op)
        or not has_static_shape(large)
        or len(op.results) > 1
        or small.type.rank != large.type.rank
    ):
        return None
    sizes = list(zip(small.type.shape, large.type.shape, strict=True))
    resized_axes = [axis for axis, (small_size, large_size) in enumerate(sizes) if small_size != large_size]
    if len(resized_axes) != 1:
        return None
    (resized_axis,) = resized_axes
    small_size, large_size = sizes[resized_axis]
    if not _differ_by_whole_factor(small_size, large_size) or small_size > large_size:
        return None
    if not is_large(op, math.prod(large.type.shape)):
        return None
    if not is_gather and not _adds_floats_to_zeros(op, constants):
        return None

    # The indices must be constants that repeat along the resized axis, copy the other axes, and transpose nothing.
    indices = Cursor(constants.graph, op.operands[1])
    try:
        indexing = ConstantIndexing.from_op(op, IntervalEvaluator(constants), indices)
    except UnknownValueError:
        return None
    # For each axis, this is the index in the small tensor of each position in the large one.
    expected = [np.arange(large_length) * small_length // large_length for small_length, large_length in sizes]
    # An axis of size 1 may be anywhere in the order. `ambiguous` means that some index depends on how a float rounds.
    order = [axis for axis in indexing.axes if large.type.shape[axis] > 1]
    if indexing.ambiguous or order != sorted(order):
        return None
    if not all(map(np.array_equal, indexing.indices.values(), expected)):
        return None

    band = BandedMatrix(
        sizes=(small_size, large_size),
        inputs=expected[resized_axis],
        outputs=np.arange(large_size),
        weights=np.ones(large_size),
    )
    resize = Resize.starting_at(small if is_gather else large)
    return resize._replace(ops=[op], bands=[(resized_axis, band if is_gather else band.transposed())])


def _adds_floats_to_zeros(scatter: ir.OpView, constants: Constants) -> bool:
    """Return whether a scatter adds its updates into a float tensor of zeros, as the gradient of a gather does."""
    operand = scatter.operands[0]
    if match_reducer(scatter) != "stablehlo.add" or dtype_of(operand) != dtype_of(scatter.results[0]):
        return False
    return dtype_of(operand) in ("bf16", "f16", "f32", "f64") and constants.uniform(operand) == 0


def _differ_by_whole_factor(one: int, other: int) -> bool:
    """Return whether one size is from 2 to `_MAX_FACTOR` times the other, exactly."""
    small, large = sorted((one, other))
    return 0 < small < large <= _MAX_FACTOR * small and large % small == 0


def _is_transpose(op: ir.OpView | ir.Block) -> bool:
    """Return whether `op` is a transpose that may be absorbed: a static one with no sharding or opt-out."""
    return is_op(op, stablehlo.TransposeOp) and is_safe_to_replace(op)
