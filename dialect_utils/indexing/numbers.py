"""The dimension numbers of a gather or a scatter, in the same terms for both."""

from __future__ import annotations

from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import is_op


class Indexing(NamedTuple):
    """The *part* is a gather's result, or a scatter's updates."""

    shape: list[int]
    """Of the operand."""
    sizes: list[int]
    """Of a window in it."""
    indexed: list[int]
    """The axis of the operand for each component of an index."""
    component_axis: int
    windows: dict[int, int]
    """By axis of the part, that of the operand."""
    batch: dict[int, int]
    """By axis of the part, that of the indices."""
    paired: dict[int, int]
    """By batching axis of the indices, that of the operand."""

    @staticmethod
    def of(op: ir.OpView) -> Indexing:
        """A scatter must have one result."""
        shape, indices = op.operands[0].type.shape, op.operands[1]
        if is_op(op, stablehlo.GatherOp):
            n, part = stablehlo.GatherDimensionNumbers(op.dimension_numbers), op.results[0].type.shape
            kept, dropped, indexed = n.offset_dims, n.collapsed_slice_dims, n.start_index_map
            paired = dict(zip(n.start_indices_batching_dims, n.operand_batching_dims, strict=True))
        else:
            n, part = stablehlo.ScatterDimensionNumbers(op.scatter_dimension_numbers), op.operands[2].type.shape
            kept, dropped, indexed = n.update_window_dims, n.inserted_window_dims, n.scattered_dims_to_operand_dims
            paired = dict(zip(n.scatter_indices_batching_dims, n.input_batching_dims, strict=True))
        axes = [axis for axis in range(len(shape)) if axis not in (*dropped, *paired.values())]
        lengths = {axis: part[place] for place, axis in zip(kept, axes, strict=True)}
        places = (axis for axis in range(indices.type.rank) if axis != n.index_vector_dim)
        batch = dict(zip((axis for axis in range(len(part)) if axis not in kept), places, strict=True))
        sizes = [lengths.get(axis, 1) for axis in range(len(shape))]
        return Indexing(shape, sizes, indexed, n.index_vector_dim, dict(zip(kept, axes, strict=True)), batch, paired)

    @property
    def whole_windows(self) -> dict[int, int]:
        """Those of `windows` that take all of an axis, with no index."""
        pairs = self.windows.items()
        return {p: axis for p, axis in pairs if self.sizes[axis] == self.shape[axis] and axis not in self.indexed}
