"""An op that sums over sharded dimensions, as the terms of each device and a sum across the devices."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.dimension_numbers import GatherScatterDims
from hlopass.dialect_utils.ir.ops import is_op, match_reducer
from hlopass.dialect_utils.sharding.manual_region import Devices
from hlopass.dialect_utils.sharding.mesh import Axes, Axis, Mesh, MeshSharding, count_shards
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.collective_pipeline.formatting import constant_number

SUMMING_OPS = (stablehlo.DotGeneralOp, stablehlo.ReduceOp, stablehlo.ConvolutionOp, stablehlo.ScatterOp)
# Stays on the part of a sum that is kept in its loop to spare memory.
SHARES = "hlopass.sums_shares"


@dataclass(frozen=True)
class Split:
    """`axes` lists the mesh axes of each of the op's `summed_dimensions`."""

    axes: tuple[Axes, ...]
    result: MeshSharding
    operands: tuple[MeshSharding, ...] = ()
    obstacle: str | None = None
    local: Callable[[ir.OpView], Tensor] | None = None
    """Builds the partial sums of an op that only stands in for their sum."""
    has_left: bool = False
    """Whether the op adds up what a loop has accumulated."""

    @property
    def mesh(self) -> Mesh:
        return next(sharding.mesh for sharding in (self.result, *self.operands) if sharding.mesh.shape)

    @property
    def summed(self) -> list[Axis]:
        return [axis for axes in self.axes for axis in axes]

    @property
    def scattering(self) -> list[Axis]:
        """Of `summed`, those that the result is sharded over. To sum over them later takes memory."""
        kept = [axis for axes in self.result.dimensions for axis in axes]
        return [axis for axis in self.summed if not all(map(axis.is_independent_of, kept))]

    @property
    def term(self) -> tuple[Axes, ...]:
        """How one device's term is sharded."""
        return tuple(
            tuple(a for a in axes if all(map(a.is_independent_of, self.summed))) for axes in self.result.dimensions
        )

    def can_scatter(self, shape: list[int]) -> bool:
        """Whether reduce-scatters give the result its sharding."""
        cuts = list(zip(self.result.dimensions, self.term, shape, strict=True))
        axes = {*self.summed, *(axis for axes, *_ in cuts for axis in axes)}
        is_whole = all(axis == self.mesh.axis(axis.name) for axis in axes)
        return is_whole and all(
            axes[: len(kept)] == kept and not size % count_shards(axes) for axes, kept, size in cuts
        )

    def scattered(
        self, terms: Tensor, leading: tuple[Axes, ...], waiting: Collection[Axis], devices: Devices
    ) -> Tensor:
        """Sums terms whose first dimensions lie over `leading`. Those for the `waiting` axes remain."""
        left = tuple(filter(None, (tuple(axis for axis in axes if axis in waiting) for axes in leading)))

        def body(x: Tensor) -> Tensor:
            x = x.reshape(x.shape[len(leading) :])
            for place, (axes, kept) in enumerate(zip(self.result.dimensions, self.term, strict=True)):
                if axes != kept:
                    # XLA scatters along the outermost dimension only. Told so now, it has the product write it there.
                    order = [place, *(axis for axis in range(x.rank) if axis != place)]
                    x = devices.reduce_scatter(x.transpose(order), axes[len(kept) :], 0)
                    if waiting:
                        x.value.owner.attributes[SHARES] = ir.UnitAttr.get()
                    x = x.transpose([order.index(axis) for axis in range(x.rank)])
            rest = tuple(axis for axis in self.summed if axis not in (*waiting, *self.scattering))
            return (devices.all_reduce(x, rest) if rest else x).reshape([*[1] * len(left), *x.shape])

        kind = ir.RankedTensorType.get([*map(count_shards, left), *terms.shape[len(leading) :]], terms.element_type)
        return devices.run_locally(body, [(terms, leading + self.term)], kind, left + self.result.dimensions)


def summands_of(op: ir.OpView) -> int:
    """Returns how many numbers one of `SUMMING_OPS` is sure to add up for each element of its result."""
    if is_op(op, stablehlo.ScatterOp):
        return 1  # An element may get a single update.
    return math.prod(op.operands[0].type.shape[pair[0]] for pair in summed_dimensions(op))


def summed_dimensions(op: ir.OpView) -> list[dict[int, int]]:
    """Each dimension that `op` sums over, as its axis by the number of an operand. Empty unless it can be split."""
    if len(op.results) != 1 or not all(isinstance(value.type, ir.RankedTensorType) for value in op.operands):
        return []
    if not isinstance(op.results[0].type, ir.RankedTensorType) or 0 in op.results[0].type.shape:
        return []
    kinds = [value.type.element_type for value in (op.operands[0], op.results[0])]
    integers = [isinstance(kind, ir.IntegerType) for kind in kinds]
    if any(integers) and (not all(integers) or kinds[1].width == 1):
        return []
    if isinstance(op, stablehlo.ReduceOp | stablehlo.ScatterOp):
        if match_reducer(op) != "stablehlo.add" or kinds[0] != kinds[1]:
            return []
        if isinstance(op, stablehlo.ReduceOp):
            return [{0: axis} for axis in sorted(op.dimensions)] if constant_number(op.operands[1]) == 0 else []
        found = GatherScatterDims.from_op(op)
        return [{1: place, 2: axis} for axis, place in found.batch.items() if place not in found.paired]
    if len(op.operands) != 2:
        return []  # Further operands hold scales or sparsity, which would have to be split too.
    if is_op(op, stablehlo.DotGeneralOp):
        numbers = stablehlo.DotDimensionNumbers(op.dot_dimension_numbers)
        pairs = zip(numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions, strict=True)
        return [dict(enumerate(pair)) for pair in pairs]
    numbers = stablehlo.ConvDimensionNumbers(op.dimension_numbers)
    features = {0: numbers.input_feature_dimension, 1: numbers.kernel_input_feature_dimension}
    return [features] if op.feature_group_count.value == 1 else []
