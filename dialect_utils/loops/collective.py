"""Read one of the five collectives, and build it again on another operand.

`collective-pipeline` uses this to run a collective on a partial sum, on a stack of all the trips' operands, or on
several operands at once.

All five fit one scheme. A collective may *split* its operand along one dimension into *parts*, one for each device of
its group, and it may *concatenate* the parts that it receives along one dimension. Any of them can therefore be built
in three steps, of which only the second communicates. For an all-to-all among 4 devices that splits dimension 1 and
concatenates along dimension 0:

    operand (6, 8)  --split_into_parts-->  (4, 6, 2)  --exchange_parts-->  (4, 6, 2)  --join_parts-->  result (24, 2)

The middle step works on dimension 0 alone, so the other dimensions may hold anything, such as the parts of many trips.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import match_reducer, retype_reducer
from hlopass.dialect_utils.tensor.tensor import Tensor

# For each collective, the names of the attributes that hold its split dimension and its concatenation dimension.
COLLECTIVES: dict[str, tuple[str | None, str | None]] = {
    "stablehlo.all_reduce": (None, None),
    "stablehlo.all_gather": (None, "all_gather_dim"),
    "stablehlo.reduce_scatter": ("scatter_dimension", None),
    "stablehlo.all_to_all": ("split_dimension", "concat_dimension"),
    "stablehlo.collective_permute": (None, None),
}


class CollectiveKind(NamedTuple):
    """What a collective does and among which devices, whatever its operand and its dimensions are."""

    op_name: str
    attributes: tuple[tuple[str, ir.Attribute], ...]
    has_channel: bool
    """Whether there is a channel decides what the ids in the groups mean. Which channel it is does not matter."""
    reduction: Hashable
    """The name of the reducing op, or None without a reduction. For a region that is not recognised this is the
    collective itself, so that it equals no other."""


def collective_kind(op: ir.OpView) -> CollectiveKind:
    """Return a key that is equal for collectives that do the same among the same devices."""
    ignored = {*COLLECTIVES[op.operation.name], "channel_handle"}
    attributes = tuple((name, op.attributes[name]) for name in sorted(op.attributes) if name not in ignored)
    has_channel = "channel_handle" in op.attributes and stablehlo.ChannelHandle(op.channel_handle).handle > 0
    reduction = (match_reducer(op) or op) if len(op.regions) else None
    return CollectiveKind(op.operation.name, attributes, has_channel, reduction)


def split_and_concat_dims(op: ir.OpView) -> tuple[int | None, int | None]:
    """Return the dimension that the collective splits and the one along which it concatenates. Either may be None."""
    split_dim, concat_dim = (op.attributes[name].value if name else None for name in COLLECTIVES[op.operation.name])
    return split_dim, concat_dim


def count_parts(op: ir.OpView) -> int:
    """Return how many parts the collective splits into or concatenates, or 1 if it does neither.

    The count is read from the shapes, which spares decoding the two forms of `replica_groups`. The operand must
    therefore not be empty.
    """
    if "split_count" in op.attributes:
        return int(ir.IntegerAttr(op.attributes["split_count"]).value)
    smaller, larger = sorted(math.prod(value.type.shape) for value in (op.operands[0], op.results[0]))
    return larger // smaller


def part_shape(op: ir.OpView) -> tuple[int, ...]:
    """Return the shape of what one device sends to another: the operand's, divided along the split dimension."""
    split_dim, _ = split_and_concat_dims(op)
    shape = op.operands[0].type.shape
    return tuple(size // count_parts(op) if dim == split_dim else size for dim, size in enumerate(shape))


def clone_collective(op: ir.OpView, operand: Tensor, split_dim: int | None, concat_dim: int | None) -> Tensor:
    """Build the collective `op`, over the same devices, on another operand and along other dimensions.

    The operand may have another shape and element type. A dimension is None exactly if `op` has no such dimension.
    """
    shape = list(operand.shape)
    copy = op.operation.clone().opview
    split_attribute, concat_attribute = COLLECTIVES[op.operation.name]
    if split_dim is not None:
        shape[split_dim] //= count_parts(op)
        copy.attributes[split_attribute] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), split_dim)
    if concat_dim is not None:
        shape[concat_dim] *= count_parts(op)
        copy.attributes[concat_attribute] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), concat_dim)
    if len(op.regions) and operand.element_type != op.operands[0].type.element_type:
        retype_reducer(copy, operand.element_type)
    copy.operands[0] = operand.value
    copy.results[0].set_type(ir.RankedTensorType.get(shape, operand.element_type))
    return Tensor(copy.results[0])


def all_reduce_maximum(op: ir.OpView, scalar: Tensor) -> Tensor:
    """Build the maximum of a scalar over the devices of `op`, which is an all-reduce or a reduce-scatter."""
    scalar_type = scalar.value.type
    group_attributes = ("replica_groups", "channel_handle", "use_global_device_ids")
    attributes = {name: op.attributes[name] for name in group_attributes if name in op.attributes}
    maximum = ir.Operation.create("stablehlo.all_reduce", [scalar_type], [scalar.value], attributes, regions=1)
    block = maximum.regions[0].blocks.append(scalar_type, scalar_type)
    with ir.InsertionPoint(block):
        stablehlo.return_([stablehlo.maximum(*block.arguments)])
    return Tensor(maximum.results[0])


def split_into_parts(op: ir.OpView) -> Tensor:
    """Build the collective's operand as a stack of its parts. If it splits nothing, that is a stack of one."""
    operand = Tensor(op.operands[0])
    part = part_shape(op)
    split_dim, _ = split_and_concat_dims(op)
    if split_dim is None:
        return operand.reshape((1, *part))
    parts = operand.reshape((*part[:split_dim], count_parts(op), *part[split_dim:]))
    return parts.transpose([split_dim, *range(split_dim), *range(split_dim + 1, parts.rank)])


def exchange_parts(op: ir.OpView, parts: Tensor) -> Tensor:
    """Build the collective `op` on a stack of parts, so that it splits and concatenates along dimension 0."""
    split_dim, concat_dim = (None if dim is None else 0 for dim in split_and_concat_dims(op))
    return clone_collective(op, parts, split_dim, concat_dim)


def join_parts(op: ir.OpView, received: Tensor, stack_shape: tuple[int, ...] = ()) -> Tensor:
    """Build the result of the collective `op`, or a stack of results, from what `exchange_parts` has received.

    The elements of `received` are in the order (sender, *stack_shape, *part), whatever its shape is. Take an
    all-gather of a (3, 5) among 4 devices along dimension 1, with a `stack_shape` of (7,). Then (4, 7, 3, 5) is
    transposed to (7, 3, 4, 5), and reshaped to (7, 3, 20).
    """
    _, concat_dim = split_and_concat_dims(op)
    if concat_dim is not None:
        received = received.reshape((count_parts(op), *stack_shape, *part_shape(op)))
        # Move the senders from the front to just before the concatenated dimension, so that the reshape merges the two.
        dims_before = len(stack_shape) + concat_dim
        received = received.transpose([*range(1, dims_before + 1), 0, *range(dims_before + 1, received.rank)])
    return received.reshape((*stack_shape, *op.results[0].type.shape))
