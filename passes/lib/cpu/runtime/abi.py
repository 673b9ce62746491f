"""The C structs that XLA's FFI, the Python of `loading.py` and the native code of `dispatch.py` share.

Most mirror `xla/ffi/api/c_api.h` in jaxlib, where their names begin with `XLA_FFI_`. The last two are hlopass's own.
The native code is LLVM IR text, and takes its field offsets from these definitions.

A *target* here is the function that XLA runs for a custom call, which the header calls a handler.
"""

from __future__ import annotations

import ctypes
import re
from ctypes import c_char_p, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import jax

# The oldest (major, minor) version of the FFI that has all that is used here.
OLDEST_VERSION = (0, 3)

# Values of the header's enums.
EXTENSION_METADATA = 1
ATTRIBUTE_STRING = 4
STAGE_INSTANTIATE = 0
ERROR_INVALID_ARGUMENT = 3
DATA_TYPES = {"f16": 10, "f32": 11, "f64": 12, "bf16": 16}

# The most operands and results, together, that a kernel may have. The native code keeps them in arrays of this size.
MAX_BUFFERS = 24


def installed_version() -> tuple[int, ...]:
    """Return the FFI's (major, minor) version from jaxlib's header, or an empty tuple if the header does not say."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text("utf-8") if header.is_file() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))


def is_compatible(version: tuple[int, ...]) -> bool:
    """Return whether this file describes `version`. A later minor version only adds fields at the ends of structs."""
    return version[:1] == OLDEST_VERSION[:1] and version >= OLDEST_VERSION


def has_all_fields(struct: Any) -> bool:
    """Return whether a struct from XLA states a size that covers all the fields that this file gives it."""
    last_field = getattr(type(struct), field_names(struct)[-1])
    return struct.struct_size >= last_field.offset + last_field.size


def field_names(struct: Any) -> tuple[str, ...]:
    """Return the names of the fields of a struct or a struct type, in order."""
    return tuple(name for name, _ in struct._fields_)


def pack_arguments(struct_type: Any, *values: Any) -> Any:
    """Return a pointer to a new argument struct for a function of `Api`. `values` are the fields after its header."""
    # The header is the struct's size and a null list of extensions.
    return ctypes.byref(struct_type(ctypes.sizeof(struct_type), None, *values))


def _struct(**fields: Any) -> Any:
    """Return a struct type with these fields, in order."""
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


def _struct_with_header(**fields: Any) -> Any:
    """Return a struct type that starts as most of the FFI's do, with its own size and a list of extensions."""
    return _struct(struct_size=c_int64, extension=c_void_p, **fields)


# XLA asks a target which version it needs by calling it with a metadata extension, which the target fills in.
Version = _struct_with_header(major=c_int32, minor=c_int32)
Metadata = _struct(struct_size=c_int64, version=Version, traits=c_int32, state_type=c_int64)
Extension = _struct(struct_size=c_int64, type=c_int32, next=c_void_p, metadata=ctypes.POINTER(Metadata))

# The operands, results and attributes of a call.
Buffer = _struct_with_header(type=c_int32, data=c_void_p, rank=c_int64, dimensions=c_void_p)
Buffers = _struct_with_header(count=c_int64, types=c_void_p, items=c_void_p)
Bytes = _struct(data=c_void_p, length=c_int64)
Attributes = _struct_with_header(
    count=c_int64,
    types=ctypes.POINTER(c_int32),
    names=ctypes.POINTER(ctypes.POINTER(Bytes)),
    values=ctypes.POINTER(ctypes.POINTER(Bytes)),
)

# A target, and each function that XLA offers to it, takes a pointer to one struct. It returns an error, or null.
Function = ctypes.CFUNCTYPE(c_void_p, c_void_p)
_API_FUNCTIONS = """error_create error_details error_destroy handler_register stream_get type_register context_get
    state_set state_get allocate free schedule thread_count future_create future_set future_fail run_id device"""
Api = _struct_with_header(version=Version, internal=c_void_p, **dict.fromkeys(_API_FUNCTIONS.split(), Function))

# The call frame, which XLA passes to a target. A target that finishes asynchronously sets `future`.
Frame = _struct_with_header(
    api=ctypes.POINTER(Api),
    context=c_void_p,
    stage=c_int32,
    operands=Buffers,
    results=Buffers,
    attributes=Attributes,
    future=c_void_p,
)

# The arguments of `error_create`, of `type_register`, and of `state_set` and `state_get`.
ErrorCreate = _struct_with_header(message=c_char_p, code=c_int32)
TypeInfo = _struct_with_header(deleter=c_void_p)
TypeRegister = _struct_with_header(name=Bytes, type=c_void_p, info=c_void_p)
State = _struct_with_header(context=c_void_p, stage=c_int32, type=c_void_p, state=c_void_p)

# A compiled kernel, which all ops with the same description share. `pages.py` needs every field to have 8 bytes.
KernelState = _struct(
    users=c_int64,  # How many ops of live executables hold the kernel. The native code needs this field first.
    task=c_void_p,  # The generated function `void task(i64 index, ptr buffers, ptr parameters)`.
    tasks=c_int64,  # The number of tasks in one call.
    operands=c_int64,  # The number of operands.
    results=c_int64,  # The number of results.
    shapes=c_void_p,  # For each buffer in turn, its data type, its rank and its dimensions, all as int64.
    sizes=c_void_p,  # For each buffer, its bytes.
    parameters=c_void_p,  # The values that `task` reads at run time, so that similar kernels can share their code.
)
# The state that XLA keeps for one op of an executable, from the instantiate stage on.
OpState = _struct(
    kernel=c_void_p,  # The op's `KernelState`.
    serial=c_int64,  # An id that no other op of this process has had.
    pages=c_int64,  # 0 unless the op asks for huge pages. If it does, a bound on the bytes of any result of the run.
)
