"""What a kernel states, and how a module calls it.

A module holds only a description of the kernel. The code is generated when XLA compiles or loads the module, so no
cache and no serialized executable ever holds code for another CPU.
"""

from __future__ import annotations

import functools
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS
from hlopass.dialect_utils.ir.ops import find_ops, is_op
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder
from hlopass.passes.lib.cpu.runtime.abi import MAX_BUFFERS
from hlopass.passes.lib.cpu.runtime.stored_names import STORED, UnknownFieldError, from_json, to_json

TARGET = "hlopass.kernel"
# Serialized executables hold descriptions, so every format must stay readable, and each field must keep its meaning.
_FORMAT = 2
_OTHER_VERSION = "it was made by another version of hlopass, so lower the function again"
_Kind = TypeVar("_Kind", bound="Kernel")


@dataclass(frozen=True)
class Kernel(ABC):
    """Its fields are its description: see `stored_names.py`."""

    dtype: str
    """The type that it computes in, and that its buffers hold: `f32` or `f64`."""
    bits: int
    """The widest vectors that it may use."""

    takes_narrow: ClassVar[bool] = False
    """Whether any of its buffers may hold `bf16` or `f16` in place of `f32`."""

    @property
    @abstractmethod
    def elements(self) -> list[int]:
        """Of each operand, and then of each result."""

    @property
    def result_count(self) -> int:
        return 1

    @property
    def flops(self) -> int:
        """About what XLA would count for the ops that it stands for."""
        return max(self.elements)

    @property
    def in_place(self) -> tuple[list[int], list[int]]:
        """The numbers of some operands, and of the results that it may write over any one of them."""
        return [], []

    @property
    @abstractmethod
    def tasks(self) -> int:
        """Into how many pieces the work is cut. That must not depend on the number of threads."""

    @abstractmethod
    def generate(self, code: CodeBuilder) -> None:
        """Writes the code of one task."""

    def call(self, operands: Sequence[Tensor], shape: Sequence[int], element_type: ir.Type | None = None) -> Tensor:
        """For one result, which by default holds `number`."""
        result = ir.RankedTensorType.get(list(shape), element_type or ir.Type.parse(self.dtype))
        return self.call_for(operands, [result])[0]

    def call_for(self, operands: Sequence[Tensor], results: Sequence[ir.Type]) -> list[Tensor]:
        values = [operand.value for operand in operands]
        call = Call(self, tuple(Buffer.of(value.type) for value in values), tuple(map(Buffer.of, results)))
        return list(map(Tensor, build_call(values, results, {"kernel": call.description()}).results))


@dataclass(frozen=True)
class Buffer:
    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of(kind: ir.Type) -> Buffer:
        return Buffer(str(kind.element_type), tuple(kind.shape))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype[-2:]) // 8


@dataclass(frozen=True)
class Call:
    """A kernel with its buffers. The op may have more operands after these, which the kernel does not read."""

    kernel: Kernel
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]

    def __post_init__(self) -> None:
        kernel, sizes = self.kernel, [math.prod(buffer.shape) for buffer in self.buffers]
        if sizes != kernel.elements or len(self.results) != kernel.result_count or len(sizes) > MAX_BUFFERS:
            raise ValueError("its description does not fit its shapes")
        numbers = {kernel.dtype, *HALF_FLOATS * (kernel.takes_narrow and kernel.dtype == "f32")}
        if any(buffer.dtype not in numbers for buffer in self.buffers):
            raise ValueError("its description does not fit its types")

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return self.operands + self.results

    def code(self) -> CodeBuilder:
        code = CodeBuilder([buffer.dtype for buffer in self.buffers])
        self.kernel.generate(code)
        return code

    def description(self) -> str:
        kind = STORED[type(self.kernel).__name__].name
        plain = {
            "format": _FORMAT,
            "kind": kind,
            "kernel": self.kernel,
            "operands": self.operands,
            "results": self.results,
        }
        return json.dumps(plain, separators=(",", ":"), default=to_json)

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def read(description: bytes) -> Call:
        plain = json.loads(description)
        kinds = {STORED[kind.__name__].name: kind for kind in Kernel.__subclasses__() if kind.__name__ in STORED}
        if isinstance(plain, list):
            version, name, shapes, fields = plain
            *operands, result = ({"number": fields[0], "shape": shape} for shape in shapes)
            plain = {"format": version, "kind": name, "kernel": fields, "operands": operands, "results": [result]}
        if plain["format"] not in range(1, _FORMAT + 1) or plain["kind"] not in kinds:
            raise ValueError(_OTHER_VERSION)
        try:
            buffers = (from_json(tuple[Buffer, ...], plain[name]) for name in ("operands", "results"))
            return Call(from_json(kinds[plain["kind"]], plain["kernel"]), *buffers)
        except UnknownFieldError:
            raise ValueError(_OTHER_VERSION) from None


def build_call(operands: Sequence[ir.Value], results: Sequence[ir.Type], config: dict[str, str]) -> ir.OpView:
    # Without a layout, XLA would choose any for a result, and take a transpose after it to be free.
    return stablehlo.CustomCallOp(
        list(results),
        list(operands),
        TARGET,
        backend_config=ir.DictAttr.get({name: ir.StringAttr.get(text) for name, text in config.items()}),
        api_version=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4),
        operand_layouts=ir.ArrayAttr.get([row_major(operand.type.rank) for operand in operands]),
        result_layouts=ir.ArrayAttr.get([row_major(result.rank) for result in results]),
    )


def row_major(rank: int) -> ir.Attribute:
    return ir.DenseIntElementsAttr.get(np.arange(rank)[::-1].copy(), type=ir.IndexType.get())


def is_kernel(op: ir.OpView | ir.Block) -> bool:
    return is_op(op, stablehlo.CustomCallOp) and op.call_target_name.value == TARGET


def description_of(op: ir.OpView) -> bytes:
    return op.backend_config["kernel"].value_bytes


def kernel_ops(module: ir.Module) -> list[ir.OpView]:
    return list(filter(is_kernel, find_ops(module, stablehlo.CustomCallOp)))


def calls_of(module: ir.Module, *kinds: type[_Kind]) -> list[tuple[ir.OpView, _Kind]]:
    found = ((op, Call.read(description_of(op)).kernel) for op in kernel_ops(module))
    return [(op, kernel) for op, kernel in found if isinstance(kernel, kinds)]
