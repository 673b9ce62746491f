"""The base class of generated kernels, and the `custom_call` by which a module calls one.

A module holds only a *description* of a kernel: its fields and the types of its buffers, as JSON. The code is generated
from that when XLA compiles or loads the module (see `loading.py`). So no compilation cache and no serialized executable
ever holds code for another CPU.

Format 2 is written, and formats 1 and 2 are read. `stored_names.py` has the names of the kinds and of their fields.

    format 2  {"format": 2, "kind": ..., "kernel": {fields by name}, "operands": [buffers], "results": [buffers]}
    format 1  [1, kind, [the shape of each operand, and of the one result], [fields in order]]
"""

from __future__ import annotations

import functools
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS
from hlopass.dialect_utils.ir.ops import find_ops, is_op
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.cpu.codegen.code import CodeBuilder
from hlopass.passes.lib.cpu.runtime.abi import MAX_BUFFERS
from hlopass.passes.lib.cpu.runtime.stored_graphs import UnknownOpcodeError
from hlopass.passes.lib.cpu.runtime.stored_names import STORED, UnknownFieldError, from_json, to_json

# The `call_target_name` of the calls of all generated kernels.
TARGET = "hlopass.kernel"
# Serialized executables hold descriptions, so every format must stay readable, and each field must keep its meaning.
_FORMAT = 2
_OTHER_VERSION = "it was made by another version of hlopass, so lower the function again"
# The `api_version` of a custom call that uses XLA's typed FFI.
_TYPED_FFI = 4
_KernelType = TypeVar("_KernelType", bound="Kernel")


@dataclass(frozen=True)
class Kernel(ABC):
    """A computation for which code can be generated. Each kind of kernel is a direct subclass, in `kernels/`.

    The fields are all that the code may depend on, as they are all that a description holds. Each subclass, and each
    dataclass in its fields, needs an entry in `stored_names.py`.
    """

    dtype: str
    """The type that it computes in, "f32" or "f64". Its buffers have that type too, unless it `accepts_16_bit`."""
    bits: int
    """The width of the widest vectors that it may use."""

    accepts_16_bit: ClassVar[bool] = False
    """Whether any of its buffers may hold bfloat16 or float16 in place of float32."""

    @property
    @abstractmethod
    def elements(self) -> list[int]:
        """The number of elements of each operand, and then of each result."""

    @property
    def result_count(self) -> int:
        """How many of the buffers, the last ones, are results."""
        return 1

    @property
    def flops(self) -> int:
        """About the number of floating-point operations that XLA would count for the ops that the kernel replaces."""
        return max(self.elements)

    @property
    def in_place(self) -> tuple[list[int], list[int]]:
        """The indices of some operands, and of the results that may each overwrite any one of those operands."""
        return [], []

    @property
    @abstractmethod
    def tasks(self) -> int:
        """The number of tasks into which the work is split, and which may run in parallel.

        It must not depend on the number of threads, or the results would.
        """

    @abstractmethod
    def generate(self, code: CodeBuilder) -> None:
        """Emit the code of one task. The task's index is `code.task`."""

    def call(self, operands: Sequence[Tensor], shape: Sequence[int], element_type: ir.Type | None = None) -> Tensor:
        """Build a call of a kernel with one result, at the insertion point. `element_type` defaults to `dtype`."""
        result_type = ir.RankedTensorType.get(list(shape), element_type or ir.Type.parse(self.dtype))
        return self.call_for(operands, [result_type])[0]

    def call_for(self, operands: Sequence[Tensor], results: Sequence[ir.Type]) -> list[Tensor]:
        """Build a call of the kernel at the insertion point, with the tensor types `results`."""
        values = [operand.value for operand in operands]
        operand_buffers = tuple(Buffer.from_type(value.type) for value in values)
        call = Call(self, operand_buffers, tuple(map(Buffer.from_type, results)))
        op = build_call(values, results, {"kernel": call.description()})
        return [Tensor(result) for result in op.results]


@dataclass(frozen=True)
class Buffer:
    """The type of one operand or result of a kernel. Its elements are in row-major order."""

    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def from_type(tensor_type: ir.Type) -> Buffer:
        """Return the buffer that holds a tensor of this MLIR type."""
        return Buffer(str(tensor_type.element_type), tuple(tensor_type.shape))

    @property
    def bytes(self) -> int:
        """The size of the buffer. The name of each dtype ends in its two-digit number of bits."""
        return math.prod(self.shape) * int(self.dtype[-2:]) // 8


@dataclass(frozen=True)
class Call:
    """A kernel with the types of its buffers, which is what a description holds.

    The `custom_call` op may have more operands after these, which the kernel does not read. The pass
    `kernel-prepare-calls` adds such an operand.
    """

    kernel: Kernel
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]

    def __post_init__(self) -> None:
        """Raise a `ValueError` unless the buffers are those that the kernel's code will access."""
        kernel = self.kernel
        sizes = [math.prod(buffer.shape) for buffer in self.buffers]
        if sizes != kernel.elements or len(self.results) != kernel.result_count or len(sizes) > MAX_BUFFERS:
            raise ValueError("its description does not fit its shapes")
        allowed_dtypes = {kernel.dtype}
        if kernel.accepts_16_bit and kernel.dtype == "f32":
            allowed_dtypes.update(HALF_FLOATS)
        if any(buffer.dtype not in allowed_dtypes for buffer in self.buffers):
            raise ValueError("its description does not fit its types")

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The operands and then the results, in the order in which the code numbers them."""
        return self.operands + self.results

    def code(self) -> CodeBuilder:
        """Generate the LLVM IR of the kernel's task for these buffers."""
        code = CodeBuilder([buffer.dtype for buffer in self.buffers])
        self.kernel.generate(code)
        return code

    def description(self) -> str:
        """Return the JSON text that a module holds for this call, in the current format."""
        fields = {
            "format": _FORMAT,
            "kind": STORED[type(self.kernel).__name__].name,
            "kernel": self.kernel,
            "operands": self.operands,
            "results": self.results,
        }
        return json.dumps(fields, separators=(",", ":"), default=to_json)

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def read(description: bytes) -> Call:
        """Parse a description of any format. Raise a `ValueError` if it has anything unknown to this release."""
        fields = json.loads(description)
        if isinstance(fields, list):
            fields = _upgrade_format_1(fields)
        kinds = {STORED[kind.__name__].name: kind for kind in Kernel.__subclasses__() if kind.__name__ in STORED}
        if fields["format"] not in range(1, _FORMAT + 1) or fields["kind"] not in kinds:
            raise ValueError(_OTHER_VERSION)
        try:
            kernel = from_json(kinds[fields["kind"]], fields["kernel"])
            operands = from_json(tuple[Buffer, ...], fields["operands"])
            results = from_json(tuple[Buffer, ...], fields["results"])
        except (UnknownFieldError, UnknownOpcodeError):
            raise ValueError(_OTHER_VERSION) from None
        return Call(kernel, operands, results)


def _upgrade_format_1(description: list[Any]) -> dict[str, Any]:
    """Give a description of format 1 the outer structure of format 2. `from_json` reads its unnamed kernel fields."""
    version, kind, shapes, kernel_fields = description
    # All buffers have the kernel's dtype, which is its first field, and only the last is a result. "number" is the
    # stored name of the field `dtype`.
    *operands, result = ({"number": kernel_fields[0], "shape": shape} for shape in shapes)
    return {"format": version, "kind": kind, "kernel": kernel_fields, "operands": operands, "results": [result]}


def build_call(operands: Sequence[ir.Value], results: Sequence[ir.Type], config: dict[str, str]) -> ir.OpView:
    """Build the `custom_call` of a kernel. `config` is its `backend_config`, with the description under "kernel"."""
    # Without a layout, XLA would choose any for a result, and take a transpose after it to be free.
    return stablehlo.CustomCallOp(
        list(results),
        list(operands),
        TARGET,
        backend_config=ir.DictAttr.get({name: ir.StringAttr.get(text) for name, text in config.items()}),
        api_version=ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _TYPED_FFI),
        operand_layouts=ir.ArrayAttr.get([_row_major_layout(operand.type.rank) for operand in operands]),
        result_layouts=ir.ArrayAttr.get([_row_major_layout(result.rank) for result in results]),
    )


def _row_major_layout(rank: int) -> ir.Attribute:
    """Return the layout attribute of a row-major tensor, which lists its dimensions from minor to major."""
    return ir.DenseIntElementsAttr.get(np.arange(rank)[::-1].copy(), type=ir.IndexType.get())


def is_kernel(op: ir.OpView | ir.Block) -> bool:
    """Tell whether an op, or the owner of a value, is the call of a generated kernel."""
    return is_op(op, stablehlo.CustomCallOp) and op.call_target_name.value == TARGET


def description_of(op: ir.OpView) -> bytes:
    """Return the description in the call of a generated kernel, for `Call.read`."""
    return op.backend_config["kernel"].value_bytes


def kernel_ops(module: ir.Module) -> list[ir.OpView]:
    """Return all calls of generated kernels in a module."""
    return list(filter(is_kernel, find_ops(module, stablehlo.CustomCallOp)))


def calls_of(module: ir.Module, *kinds: type[_KernelType]) -> list[tuple[ir.OpView, _KernelType]]:
    """Return each call in a module of a kernel of the given classes, with that kernel."""
    calls = ((op, Call.read(description_of(op)).kernel) for op in kernel_ops(module))
    return [(op, kernel) for op, kernel in calls if isinstance(kernel, kinds)]
