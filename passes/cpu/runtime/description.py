"""What a kernel states, and how a module calls it.

A module holds only a description of the kernel. The code is generated when XLA compiles or loads the module, so no
cache and no serialized executable ever holds code for another CPU.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import find_ops, is_op
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu.codegen.code import Code

TARGET = "hlopass.kernel"
# Raise it when a description that was valid before would now mean something else.
_FORMAT = 1
_Kind = TypeVar("_Kind", bound="Kernel")


@dataclasses.dataclass(frozen=True)
class Kernel(ABC):
    """A frozen dataclass of numbers, strings, tuples and such dataclasses. It has one result."""

    number: str
    """The type of all its buffers: `f32` or `f64`."""
    bits: int
    """The widest vectors that it may use."""

    @property
    @abstractmethod
    def elements(self) -> list[int]:
        """Of each operand, and then of the result."""

    @property
    @abstractmethod
    def tasks(self) -> int:
        """Into how many pieces the work is cut. That must not depend on the number of threads."""

    @abstractmethod
    def generate(self, code: Code) -> None:
        """Writes the code of one task."""

    def call(self, operands: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        shapes = [list(own) for own in (*(operand.shape for operand in operands), shape)]
        description = json.dumps(
            [_FORMAT, type(self).__name__, shapes, dataclasses.astuple(self)], separators=(",", ":")
        )
        # Without a layout, XLA would choose any for the result, and take a transpose after it to be free.
        layouts = [_row_major(len(own)) for own in shapes]
        op = stablehlo.CustomCallOp(
            [ir.RankedTensorType.get(shapes[-1], operands[0].element_type)],
            [operand.value for operand in operands],
            TARGET,
            backend_config=ir.DictAttr.get({"kernel": ir.StringAttr.get(description)}),
            api_version=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4),
            operand_layouts=ir.ArrayAttr.get(layouts[:-1]),
            result_layouts=ir.ArrayAttr.get(layouts[-1:]),
        )
        return Tensor(op.result)


def description_of(op: ir.OpView | ir.Block) -> bytes | None:
    """If `op` calls a kernel."""
    is_call = is_op(op, stablehlo.CustomCallOp) and op.call_target_name.value == TARGET
    return op.backend_config["kernel"].value_bytes if is_call else None


def calls_of(module: ir.Module, kind: type[_Kind]) -> list[tuple[ir.OpView, _Kind]]:
    found = ((op, description_of(op)) for op in find_ops(module, stablehlo.CustomCallOp))
    return [(op, own) for op, text in found if text and isinstance(own := Call.read(text).kernel, kind)]


def descriptions(module: ir.Module) -> list[bytes]:
    """Of the kernels that `module` calls, each once."""
    return list(dict.fromkeys(filter(None, map(description_of, find_ops(module, stablehlo.CustomCallOp)))))


def _row_major(rank: int) -> ir.Attribute:
    return ir.DenseIntElementsAttr.get(np.arange(rank)[::-1].copy(), type=ir.IndexType.get())


class Call(NamedTuple):
    kernel: Kernel
    shapes: list[list[int]]

    @staticmethod
    def read(description: bytes) -> Call:
        version, name, shapes, fields = json.loads(description)
        kinds = {kind.__name__: kind for kind in Kernel.__subclasses__()}
        if version != _FORMAT or name not in kinds:
            raise ValueError("it was made by another version of hlopass, so lower the function again")
        kernel = from_fields(kinds[name], fields)
        if list(map(math.prod, shapes)) != kernel.elements:
            raise ValueError("its description does not fit its shapes")
        return Call(kernel, shapes)


_hints = functools.cache(typing.get_type_hints)


def from_fields(kind: Any, plain: Any) -> Any:
    """The inverse of `dataclasses.astuple`, after a trip through JSON."""
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = _hints(kind)
        # The last fields may be left to their defaults.
        fields = zip(dataclasses.fields(kind)[: len(plain)], plain, strict=True)
        return kind(*(from_fields(hints[field.name], own) for field, own in fields))
    if isinstance(kind, types.GenericAlias):
        return tuple(from_fields(typing.get_args(kind)[0], own) for own in plain)
    return kind(plain)
