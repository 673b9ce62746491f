"""The shardings that a module states: `mhlo.sharding` text for GSPMD, and `sdy` attributes for Shardy."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy

from hlopass.dialect_utils.sharding.mesh import SDY_SHARDING
from hlopass.dialect_utils.sharding.tiles import ShardingError
from hlopass.dialect_utils.sharding.value import Sharding

MHLO_SHARDING = "mhlo.sharding"
CONSTRAINT, FULL_TO_SHARD, SHARD_TO_FULL = "Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape"


@dataclass(frozen=True)
class AttributeSite:
    """What an attribute can be put on: an op, or an argument or a result of a function."""

    op: ir.OpView
    part: Literal["op", "argument", "result"] = "op"
    index: int = 0

    def __str__(self) -> str:
        if self.part != "op":
            return f"{self.part} {self.index} of @{self.op.sym_name.value}"
        return f"@{target}" if (target := call_target(self.op)) else self.op.operation.name

    @property
    def anchor(self) -> ir.OpView | ir.Value:
        """What has the closest source location."""
        blocks = self.op.regions[0].blocks if self.part == "argument" else []
        return blocks[0].arguments[self.index] if len(blocks) else self.op

    @property
    def types(self) -> list[ir.Type]:
        if self.part == "op":
            return [result.type for result in self.op.results]
        return [(self.op.type.inputs if self.part == "argument" else self.op.type.results)[self.index]]

    @property
    def _list_name(self) -> str:
        return "arg_attrs" if self.part == "argument" else "res_attrs"

    def get(self, name: str) -> ir.Attribute | None:
        attributes = self.op.attributes
        if self.part != "op":
            attributes = attributes[self._list_name][self.index] if self._list_name in attributes else ()
        attribute = attributes[name] if name in attributes else None  # noqa: SIM401
        # Old versions of JAX wrote an empty string for no sharding.
        is_blank = name == MHLO_SHARDING and isinstance(attribute, ir.StringAttr) and not attribute.value_bytes
        return None if is_blank else attribute

    def set(self, name: str, attribute: ir.Attribute | None) -> None:
        """None removes the attribute."""
        attributes = self.op.attributes
        if self.part == "op":
            if attribute is not None:
                attributes[name] = attribute
            elif name in attributes:
                del attributes[name]
            return
        count = len(self.op.type.inputs if self.part == "argument" else self.op.type.results)
        entries = list(attributes[self._list_name]) if self._list_name in attributes else [ir.DictAttr.get({})] * count
        kept = {entry.name: entry.attr for entry in entries[self.index] if entry.name != name}
        entries[self.index] = ir.DictAttr.get(kept if attribute is None else {**kept, name: attribute})
        attributes[self._list_name] = ir.ArrayAttr.get(entries)

    def sharding(self) -> Sharding:
        """The value of the `mhlo.sharding` that is here."""
        attribute = self.get(MHLO_SHARDING)
        if not isinstance(attribute, ir.StringAttr):
            raise ShardingError(f"{MHLO_SHARDING} is a string, not {attribute}")
        return Sharding.parse(attribute.value_bytes.decode(errors="replace"))

    def open_dimensions(self) -> list[int]:
        """The dimensions that a `@Sharding` call leaves to propagation."""
        config = self.get("backend_config") if call_target(self.op) == CONSTRAINT else None
        text = config.value_bytes if isinstance(config, ir.StringAttr) else b""
        return list(map(int, re.findall(rb"[0-9]{1,9}", text))) if text.startswith(b"unspecified_dims=") else []


def sites_with_attribute(name: str, ops: list[ir.OpView]) -> Iterator[AttributeSite]:
    """The places on `ops` that have the attribute `name`."""
    for op in ops:
        if name in op.attributes and AttributeSite(op).get(name) is not None:
            yield AttributeSite(op)
        if isinstance(op, func.FuncOp):
            places = [AttributeSite(op, "argument", index) for index in range(len(op.type.inputs))]
            places += [AttributeSite(op, "result", index) for index in range(len(op.type.results))]
            yield from (place for place in places if place.get(name) is not None)


def call_target(op: ir.OpView) -> str | None:
    return op.attributes["call_target_name"].value if op.operation.name == "stablehlo.custom_call" else None


def leaf_types(types: list[ir.Type]) -> list[ir.Type]:
    """The types with their tuples flattened, as a tuple sharding counts them."""
    leaves = []
    pending = types[::-1]
    while pending:
        if isinstance(kind := pending.pop(), ir.TupleType):
            pending += [kind.get_type(index) for index in reversed(range(kind.num_types))]
        else:
            leaves.append(kind)
    return leaves


def shape_of(kind: ir.Type) -> tuple[int, ...]:
    """A token counts as a scalar."""
    return tuple(kind.shape) if isinstance(kind, ir.RankedTensorType) else ()


def sharding_site_of(value: ir.Value) -> tuple[AttributeSite, int] | None:
    """Where the sharding of `value` is stated, and its number among the values that are described there."""
    if not isinstance(value.owner, ir.Block):
        return AttributeSite(value.owner), ir.OpResult(value).result_number
    op, number = value.owner.owner, ir.BlockArgument(value).arg_number
    if isinstance(op, func.FuncOp):
        return AttributeSite(op, "argument", number), 0
    return (AttributeSite(op), number) if op.operation.name == "stablehlo.while" else None


def sdy_sharding_of(value: ir.Value) -> ir.Attribute | None:
    """The `#sdy.sharding` that the IR states for `value`."""
    if found := sharding_site_of(value):
        place, number = found
        is_sdy = place.op.operation.name.startswith("sdy.")
        names = ["sharding", "out_sharding", "out_shardings", SDY_SHARDING] if is_sdy else [SDY_SHARDING]
    else:
        place, number, names = AttributeSite(value.owner.owner), ir.BlockArgument(value).arg_number, ["in_shardings"]
    attribute = next((attribute for name in names if (attribute := place.get(name)) is not None), None)
    if attribute is None or sdy.TensorShardingAttr.isinstance(attribute):
        return attribute
    return sdy.TensorShardingPerValueAttr(attribute).shardings[number]


def defined_values(op: ir.OpView) -> list[ir.Value]:
    """The results of `op`, and then the arguments of its regions."""
    return [*op.results, *(argument for region in op.regions for block in region for argument in block.arguments)]
