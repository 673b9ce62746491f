"""Recognising a write that fills a loop's output, one slice in each trip."""

from __future__ import annotations

from dataclasses import dataclass

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils import Tensor
from hlopass.dialect_utils.ir.ops import is_opted_out, terminator_operands
from hlopass.dialect_utils.loops.affine import Affine
from hlopass.dialect_utils.loops.loop import Loop, is_annotation, unannotated
from hlopass.passes.collective_pipeline.draft import users
from hlopass.passes.collective_pipeline.job import Refusal

WRITES = (stablehlo.DynamicUpdateSliceOp, stablehlo.ScatterOp)


@dataclass(frozen=True)
class StackWrite:
    """Over the trips, `update` is written once to every slice of `buffer` along `axis`. A slice has `shape`."""

    buffer: ir.Value
    update: ir.Value
    shape: tuple[int, ...]
    axis: int
    index: ir.Value
    backwards: bool

    def slice_number(self) -> ir.Value:
        """Builds the number of the slice that this trip writes."""
        index = Tensor(self.index).reshape(())
        if self.shape[self.axis] == 1:
            return index.value
        return stablehlo.divide(index.value, Tensor.full((), self.shape[self.axis], index.element_type).value)

    def assemble(self, updates: Tensor) -> Tensor:
        """Builds the filled buffer from the updates, which are stacked by slice number."""
        slices = updates.reshape((updates.shape[0], *self.shape))
        order = [*range(1, self.axis + 1), 0, *range(self.axis + 1, slices.rank)]
        return slices.transpose(order).reshape(self.buffer.type.shape)


def read_write(loop: Loop, op: ir.OpView) -> StackWrite:
    """Reads a `dynamic_update_slice`, or the `scatter` that `.at[i].set` lowers to."""
    if is_opted_out(op):
        raise Refusal("the write of its result was traced inside hlopass.leave_alone()")
    update, shape, indices = _read_scatter(op) if isinstance(op, stablehlo.ScatterOp) else _read_update_slice(op)
    buffer = _filled_carry(loop, op)
    trips = loop.trips
    if trips is None:
        raise Refusal("the trip count is unknown, so the slices may not fill the buffer")

    sliced = [axis for axis, size in enumerate(buffer.type.shape) if size != shape[axis]]
    if len(sliced) != 1:
        raise Refusal(f"the update is a slice of the buffer in {len(sliced)} dimensions, not in exactly one")
    (axis,) = sliced
    size, thickness = buffer.type.shape[axis], shape[axis]
    if size != trips * thickness:
        raise Refusal(f"{trips} trips write slices of size {thickness} to a dimension of size {size}")
    for other, value in indices.items():
        fixed = loop.index(value)
        # `dynamic_update_slice` clamps an index that is out of bounds, but `scatter` drops the write.
        if other != axis and (fixed is None or fixed.step or (fixed.start and isinstance(op, stablehlo.ScatterOp))):
            raise Refusal(f"the index of dimension {other}, which is not sliced, is not a constant in bounds")

    index = loop.index(indices[axis]) if axis in indices else Affine(0)
    if index is None or not index.step:
        raise Refusal("the index is not known to be monotonic in the induction variable")
    if abs(index.step) != thickness or index.bounds(range(trips))[0] != 0:
        raise Refusal(f"the index goes from {index.start} in steps of {index.step}, and so misses some slices")
    return StackWrite(buffer, update, shape, axis, indices[axis], index.step < 0)


def _read_update_slice(op: ir.OpView) -> tuple[ir.Value, tuple[int, ...], dict[int, ir.Value]]:
    return op.update, tuple(op.update.type.shape), dict(enumerate(op.start_indices))


def _read_scatter(op: ir.OpView) -> tuple[ir.Value, tuple[int, ...], dict[int, ir.Value]]:
    block = op.update_computation.blocks[0]
    if len(op.inputs) != 1 or terminator_operands(block) != [block.arguments[1]]:
        raise Refusal("a scatter combines its result with what the buffer already holds")
    numbers = stablehlo.ScatterDimensionNumbers(op.scatter_dimension_numbers)
    (buffer,), (update,), indices = op.inputs, op.updates, op.scatter_indices
    if len(numbers.scattered_dims_to_operand_dims) != 1 or len(numbers.update_window_dims) != update.type.rank:
        raise Refusal("a scatter writes its result at several indices, so the update is not shaped as one slice")
    if op.results[0].type != buffer.type:
        raise Refusal("the scatter that writes its result changes the element type")
    shape = list(update.type.shape)
    for axis in sorted(numbers.inserted_window_dims):
        shape.insert(axis, 1)
    return update, tuple(shape), {numbers.scattered_dims_to_operand_dims[0]: indices}


def _filled_carry(loop: Loop, op: ir.OpView) -> ir.Value:
    carry = unannotated(op.operands[0])
    if not loop.is_carry(carry):
        raise Refusal("the buffer that it is written to is not a parameter of the loop")
    if loop.is_tested(carry) or _real_users(carry) != [op]:
        raise Refusal("the buffer that it is written to has another use in the loop")
    if _real_users(op.results[0]) != [loop.terminator]:
        raise Refusal("the updated buffer does not go to exactly one output of the loop and nowhere else")
    if unannotated(loop.following(carry)) != op.results[0]:
        raise Refusal("the updated buffer goes to another output than the parameter that it came from")
    return carry


def _real_users(value: ir.Value) -> list[ir.OpView]:
    return [real for user in users(value) for real in (_real_users(user.results[0]) if is_annotation(user) else [user])]
