"""The five collectives: reading one, and building it again on another operand."""

from __future__ import annotations

import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import match_reducer, retype_reducer
from hlopass.dialect_utils.tensor.tensor import Tensor

# For each collective, the attributes that name the dimension that it splits and the one along which it joins.
COLLECTIVES: dict[str, tuple[str | None, str | None]] = {
    "stablehlo.all_reduce": (None, None),
    "stablehlo.all_gather": (None, "all_gather_dim"),
    "stablehlo.reduce_scatter": ("scatter_dimension", None),
    "stablehlo.all_to_all": ("split_dimension", "concat_dimension"),
    "stablehlo.collective_permute": (None, None),
}


def split_and_join(op: ir.OpView) -> tuple[int | None, int | None]:
    """The dimension that the collective deals out to the devices, and the one along which it joins their parts."""
    split, join = (None if name is None else op.attributes[name].value for name in COLLECTIVES[op.operation.name])
    return split, join


def parts(op: ir.OpView) -> int:
    """Into how many parts the collective splits, or how many it joins, given that its operand is not empty.

    It is read from the shapes, which spares decoding the two forms of `replica_groups`.
    """
    if "split_count" in op.attributes:
        return int(ir.IntegerAttr(op.attributes["split_count"]).value)
    small, large = sorted(math.prod(value.type.shape) for value in (op.operands[0], op.results[0]))
    return large // small


def repeat_on(op: ir.OpView, operand: Tensor, split: int | None, join: int | None) -> Tensor:
    """Builds the collective `op`, over the same devices, on another operand and other dimensions."""
    shape = list(operand.shape)
    copy = op.operation.clone().opview
    split_name, join_name = COLLECTIVES[op.operation.name]
    if split is not None:
        shape[split] //= parts(op)
        copy.attributes[split_name] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), split)
    if join is not None:
        shape[join] *= parts(op)
        copy.attributes[join_name] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), join)
    if len(op.regions) and operand.element_type != op.operands[0].type.element_type:
        retype_reducer(copy, operand.element_type)
    copy.operands[0] = operand.value
    copy.results[0].set_type(ir.RankedTensorType.get(shape, operand.element_type))
    return Tensor(copy.results[0])


def maximum_among(op: ir.OpView, operand: Tensor) -> Tensor:
    """Builds the maximum of a scalar over the devices of `op`, which is an all-reduce or a reduce-scatter."""
    kind, names = operand.value.type, ("replica_groups", "channel_handle", "use_global_device_ids")
    attributes = {name: op.attributes[name] for name in names if name in op.attributes}
    maximum = ir.Operation.create("stablehlo.all_reduce", [kind], [operand.value], attributes, regions=1)
    with ir.InsertionPoint(block := maximum.regions[0].blocks.append(kind, kind)):
        stablehlo.return_([stablehlo.maximum(*block.arguments)])
    return Tensor(maximum.results[0])


def part_shape(op: ir.OpView) -> tuple[int, ...]:
    """The shape of what one device sends to another."""
    split, _ = split_and_join(op)
    return tuple(size // parts(op) if axis == split else size for axis, size in enumerate(op.operands[0].type.shape))


def deal(op: ir.OpView) -> Tensor:
    """Builds the operand as a stack of its parts, which is a stack of one unless the collective splits it."""
    operand, part = Tensor(op.operands[0]), part_shape(op)
    split, _ = split_and_join(op)
    if split is None:
        return operand.reshape((1, *part))
    dealt = operand.reshape((*part[:split], parts(op), *part[split:]))
    return dealt.transpose([split, *range(split), *range(split + 1, dealt.rank)])


def exchange(op: ir.OpView, dealt: Tensor) -> Tensor:
    """Builds the collective on the first dimension of `dealt`."""
    return repeat_on(op, dealt, *(None if axis is None else 0 for axis in split_and_join(op)))


def collect(op: ir.OpView, received: Tensor, leading: tuple[int, ...] = ()) -> Tensor:
    """Builds results of the collective, stacked to `leading`, from elements in the order (sender, *leading, *part)."""
    _, join = split_and_join(op)
    if join is not None:
        received = received.reshape((parts(op), *leading, *part_shape(op)))
        before = len(leading) + join
        received = received.transpose([*range(1, before + 1), 0, *range(before + 1, received.rank)])
    return received.reshape((*leading, *op.results[0].type.shape))


def signature(op: ir.OpView) -> tuple[object, ...]:
    """Equal for collectives that do the same to the same element type among the same devices, on any dimensions."""
    # Whether there is a channel decides what the groups' numbers mean; which channel it is does not.
    ignored = {*COLLECTIVES[op.operation.name], "channel_handle"}
    attributes = tuple((name, op.attributes[name]) for name in sorted(op.attributes) if name not in ignored)
    channel = "channel_handle" in op.attributes and stablehlo.ChannelHandle(op.channel_handle).handle > 0
    reduces = (match_reducer(op) or op) if len(op.regions) else None
    return op.operation.name, attributes, channel, reduces, op.operands[0].type.element_type
