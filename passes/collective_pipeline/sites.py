"""The places where a loop communicates, and what the rewrites need to know of each."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence

from jax.extend.mlir import ir

from hlopass.dialect_utils import Tensor
from hlopass.dialect_utils.ir.ops import match_reducer, short_name
from hlopass.dialect_utils.loops.collective import (
    COLLECTIVES,
    collect,
    deal,
    exchange,
    maximum_among,
    part_shape,
    parts,
    repeat_on,
    signature,
    split_and_join,
)

# Marks, while the pass runs, the collectives that it has put after a loop.
MOVED = "hlopass.moved"
# Marks, while the pass runs, the ops that the partitioner will follow with an all-reduce.
PARTIAL_SUM = "hlopass.partial_sum"
# Marks, while the pass runs, the products of which an operand does not fit as it is sharded.
GATHERS = "hlopass.gathers"


class CommunicationSite(ABC):
    """An op whose result is a collective of a *local* value, which each device computes alone."""

    op: ir.OpView
    local_shape: tuple[int, ...]
    local_elements: int
    """On one device, like `result_elements`."""
    result_elements: int
    is_reduction: bool
    reducer: str | None
    keeps_a_sum = False
    """Whether the local value is still a sum over some devices."""
    undoes_sharding = False
    """Whether the local value is whole along an axis along which the result is sharded."""
    has_left_a_loop = False
    """Whether this pass has put it here, after an inner loop."""
    summands = 1
    """For each element of the local value, the op itself adds up at least so many numbers on one device."""

    @property
    def result(self) -> ir.Value:
        return self.op.results[0]

    @property
    def element_type(self) -> ir.Type:
        return self.result.type.element_type

    @property
    def local_bytes(self) -> int:
        return self.local_elements * element_bytes(self.element_type)

    @property
    def result_bytes(self) -> int:
        return self.result_elements * element_bytes(self.element_type)

    @abstractmethod
    def signature(self) -> Hashable:
        """Equal for sites whose `finish` does the same."""

    @abstractmethod
    def local(self) -> Tensor:
        """Builds the local value, inside the loop."""

    @abstractmethod
    def finish(self, local: Tensor) -> Tensor:
        """Builds the collective, after the loop. `local` may have a wider element type."""

    def largest(self, local: Tensor) -> Tensor:
        """Builds the greatest element of a local value on any of the devices that the collective adds up."""
        return local.max()

    def added_to(self, partial: Tensor) -> Tensor | None:
        """Builds the sum of `partial` and the local value, if it can do so without that value."""
        return None

    def stack_layout(self, trips: int) -> tuple[tuple[int, ...], int]:
        """The shape of a stack of all the trips' local values, and the dimension that counts the trips."""
        return (trips, *self.local_shape), 0

    def stack_entry(self) -> Tensor:
        """Builds the local value as a slice of that stack, inside the loop."""
        return self.local().reshape((1, *self.local_shape))

    @abstractmethod
    def finish_stack(self, stack: Tensor, trips: int) -> Tensor:
        """Builds the results of all the trips, stacked along a first dimension, after the loop."""


class Collective(CommunicationSite):
    """A collective that is in the program."""

    def __init__(self, op: ir.OpView) -> None:
        self.op = op
        self.local_shape = tuple(op.operands[0].type.shape)
        self.local_elements = math.prod(self.local_shape)
        self.result_elements = math.prod(self.result.type.shape)
        self._splits = split_and_join(op)[0] is not None
        self.is_reduction = len(op.regions) > 0
        self.reducer = match_reducer(op) if self.is_reduction else None
        self.has_left_a_loop = MOVED in op.attributes

    def signature(self) -> Hashable:
        return signature(self.op)[:-1], split_and_join(self.op), self.local_shape

    def local(self) -> Tensor:
        return Tensor(self.op.operands[0])

    def finish(self, local: Tensor) -> Tensor:
        return _marked(repeat_on(self.op, local, *split_and_join(self.op)))

    def largest(self, local: Tensor) -> Tensor:
        return _marked(maximum_among(self.op, local.max())) if self.is_reduction else local.max()

    def stack_layout(self, trips: int) -> tuple[tuple[int, ...], int]:
        # XLA splits and joins along the outermost dimension only, and would copy the whole stack to bring it there.
        if self._splits:
            return (parts(self.op), trips, *part_shape(self.op)), 1
        return super().stack_layout(trips)

    def stack_entry(self) -> Tensor:
        return deal(self.op).reshape(self.stack_layout(1)[0])

    def finish_stack(self, stack: Tensor, trips: int) -> Tensor:
        return collect(self.op, _marked(exchange(self.op, stack)), (trips,))


def _marked(collective: Tensor) -> Tensor:
    collective.value.owner.attributes[MOVED] = ir.UnitAttr.get()
    return collective


def noun(op: ir.OpView) -> str:
    """What a remark calls the site at `op`."""
    if op.operation.name in COLLECTIVES:
        return "the " + short_name(op).replace("_", "-")
    # A reshape stands in for the all-reduce of a `shard_map`.
    return "the all-reduce" if short_name(op) == "reshape" else "the all-reduce that partitioning adds here"


def element_bytes(element_type: ir.Type) -> int:
    if isinstance(element_type, ir.ComplexType):
        return 2 * element_bytes(element_type.element_type)
    return math.ceil(element_type.width / 8)


def size_in_bytes(value: ir.Value) -> int:
    return math.prod(value.type.shape) * element_bytes(value.type.element_type)


def summing_type(types: Sequence[ir.Type]) -> ir.Type:
    """The type in which to add partial sums that pass through `types`: for floats, float32 at least."""
    return max([ir.F32Type.get(), *types], key=element_bytes) if isinstance(types[0], ir.FloatType) else types[0]
