"""What a rule states about an op: the loops that may be cut, what they touch, and how to build one shard's op."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from jax.extend.mlir import ir

from hlopass.dialect_utils.halo.shards import CurrentShard
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.sharding.mesh import SDY_SHARDING
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import IndexMap, TileRange

NO_RULE = "there is no rule for it along a sharded dimension"


class NoRuleError(Exception):
    """The op is left to XLA, for this reason."""


class Kind(enum.Enum):
    """Of a loop. In all but a free one, each index counts on one shard alone."""

    FREE = enum.auto()
    SUMMED = enum.auto()
    """An all-reduce completes the result."""
    SPREAD = enum.auto()
    """The shards' results overlap, and add up to the tensor."""
    RUNNING = enum.auto()
    """No two shards may hold the same index."""
    GATHERED = enum.auto()
    """It has even shares, and the result is whole."""


class Factor(NamedTuple):
    """A loop of an op, with the dimension that it touches of each operand, by number, and of the results."""

    length: int
    operands: Mapping[int, tuple[int, IndexMap]]
    result: tuple[int, IndexMap] | None
    kind: Kind = Kind.FREE


def plain(length: int, operands: Mapping[int, int], result: int | None) -> Factor:
    """Its index is that of the dimensions. Without one of the result, it is summed."""
    linked = {number: (axis, IndexMap()) for number, axis in operands.items()}
    return Factor(length, linked, None, Kind.SUMMED) if result is None else Factor(length, linked, (result, IndexMap()))


@dataclass(frozen=True)
class LocalOp:
    """An op, as one shard has it."""

    op: ir.OpView
    operands: list[Tensor]
    loops: Mapping[Hashable, TileRange]
    """Those that are cut."""
    shape: list[int]
    """Of the first result."""
    shards: CurrentShard

    def copy(self, **attributes: Sequence[int] | ir.Attribute) -> list[Tensor]:
        op = self.op.operation.clone().opview
        for number, operand in enumerate(self.operands):
            op.operands[number] = operand.value
        for result in op.results if self.loops else ():
            result.set_type(ir.RankedTensorType.get(self.shape, result.type.element_type))
        for name, value in attributes.items():
            op.attributes[name] = value if isinstance(value, ir.Attribute) else ir.DenseI64ArrayAttr.get(list(value))
        if SDY_SHARDING in op.attributes:
            del op.attributes[SDY_SHARDING]
        return list(map(Tensor, op.results))


@dataclass(frozen=True)
class ShardingRule:
    """A dimension that no factor touches must be whole."""

    operands: Sequence[ir.Value]
    factors: Mapping[Hashable, Factor]
    build: Callable[[LocalOp], list[Tensor]] = LocalOp.copy
    fills: Mapping[int, int | None] = field(default_factory=dict)
    """For an operand whose cells must be harmless where they do not count: the scalar operand, or None for zero."""
    boxes: Mapping[int, Mapping[int, range]] = field(default_factory=dict)
    """For an operand of which only a small part is read: the cells of that part, along each axis."""
    reducer: str = "add"
    is_cheap: bool = False
    """Whether it may be computed again for each reader."""
    is_heavy: bool = False
    """Whether its work must be shared evenly."""
    is_product: bool = False
    has_windows: bool = False


class RuleContext(Protocol):
    """What is known where an op stands."""

    constants: Constants

    def is_cut(self, value: ir.Value, axis: int | None = None) -> bool:
        """Along that axis, or along any."""

    def is_zero(self, value: ir.Value) -> bool: ...
