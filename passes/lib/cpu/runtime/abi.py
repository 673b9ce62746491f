"""The structs of XLA's FFI that we use, as `xla/ffi/api/c_api.h` in jaxlib lays them out, and two of ours."""

from __future__ import annotations

import ctypes
import re
from ctypes import c_char_p, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import jax

# The oldest version of the FFI that has all that is used here.
OLDEST_VERSION = 0, 3
METADATA, STRING, INSTANTIATE, INVALID_ARGUMENT = 1, 4, 0, 3
DATA_TYPES = {"f16": 10, "f32": 11, "f64": 12, "bf16": 16}


def installed_version() -> tuple[int, ...]:
    """Empty if jaxlib's header does not say."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text("utf-8") if header.is_file() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))


def is_compatible(version: tuple[int, ...]) -> bool:
    """Tell whether this file describes that version. A later minor version only adds fields at the ends of structs."""
    return version[:1] == OLDEST_VERSION[:1] and version >= OLDEST_VERSION


def has_all_fields(struct: Any) -> bool:
    """Tell whether a struct of XLA's has all the fields that this file gives it, by the size that it states."""
    last = getattr(type(struct), field_names(struct)[-1])
    return struct.struct_size >= last.offset + last.size


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _sized(**fields: Any) -> Any:
    return _struct(struct_size=c_int64, extension=c_void_p, **fields)


def field_names(kind: Any) -> tuple[str, ...]:
    return tuple(name for name, _ in kind._fields_)


def arguments(kind: Any, *values: Any) -> Any:
    return ctypes.byref(kind(ctypes.sizeof(kind), None, *values))


Version = _sized(major=c_int32, minor=c_int32)
Metadata = _struct(struct_size=c_int64, version=Version, traits=c_int32, state_type=c_int64)
Extension = _struct(struct_size=c_int64, type=c_int32, next=c_void_p, metadata=ctypes.POINTER(Metadata))
Buffer = _sized(type=c_int32, data=c_void_p, rank=c_int64, dimensions=c_void_p)
Buffers = _sized(count=c_int64, types=c_void_p, items=c_void_p)
Bytes = _struct(data=c_void_p, length=c_int64)
Attributes = _sized(
    count=c_int64,
    types=ctypes.POINTER(c_int32),
    names=ctypes.POINTER(ctypes.POINTER(Bytes)),
    values=ctypes.POINTER(ctypes.POINTER(Bytes)),
)
Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)
_FUNCTIONS = """error_create error_details error_destroy handler_register stream_get type_register context_get state_set
    state_get allocate free schedule thread_count future_create future_set future_fail run_id device"""
Api = _sized(version=Version, internal=c_void_p, **dict.fromkeys(_FUNCTIONS.split(), Function))
Frame = _sized(
    api=ctypes.POINTER(Api),
    context=c_void_p,
    stage=c_int32,
    operands=Buffers,
    results=Buffers,
    attributes=Attributes,
    future=c_void_p,
)
ErrorCreate = _sized(message=c_char_p, code=c_int32)
TypeInfo = _sized(deleter=c_void_p)
TypeRegister = _sized(name=Bytes, type=c_void_p, info=c_void_p)
State = _sized(context=c_void_p, stage=c_int32, type=c_void_p, state=c_void_p)

MAX_BUFFERS = 24
# A compiled kernel. `users` counts the ops of executables that hold it. For each buffer, `shapes` has its data type,
# its rank and its dimensions, and `sizes` its bytes.
KernelState = _struct(
    users=c_int64,
    task=c_void_p,
    tasks=c_int64,
    operands=c_int64,
    results=c_int64,
    shapes=c_void_p,
    sizes=c_void_p,
    parameters=c_void_p,
)
# The state of one op of an executable. No other op has had its `serial`. `pages` is 1 if it asks for huge ones.
OpState = _struct(kernel=c_void_p, serial=c_int64, pages=c_int64)
