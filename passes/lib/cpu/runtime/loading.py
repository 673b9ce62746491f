"""Register the FFI target that runs generated kernels, and compile and cache the kernels that XLA asks for.

Passes call `ensure_registered` before they emit a kernel. Later, when XLA compiles or loads the executable, it calls
the target's instantiate stage for each kernel op. That arrives, through `handover.py`, at `_FfiTarget._instantiate`,
which compiles the op's description with LLVM and attaches the code to the op. Running it needs no Python.

There are two caches. Ops with the same description share a `_LoadedKernel`. Descriptions that differ only in run-time
parameters generate the same LLVM IR, and share a `_MachineCode`.

For each op, XLA keeps an `OpState`: a small struct that points to the op's kernel. The native functions `retain` and
`release` (`dispatch.py`) create and destroy one, and count the kernel's `users`. `abi.py` has all the structs.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import os
import threading
import warnings
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, NamedTuple

import jax
from jax.extend.mlir import ir

from hlopass.passes.lib.cpu.codegen.code import TaskParameters
from hlopass.passes.lib.cpu.machine import CompiledCode, Machine, keep_for_ever, why_untested
from hlopass.passes.lib.cpu.runtime import abi, pages
from hlopass.passes.lib.cpu.runtime.description import TARGET, Call, description_of, kernel_ops
from hlopass.passes.lib.cpu.runtime.dispatch import dispatcher_text
from hlopass.passes.lib.cpu.runtime.handover import handover_text

# Kernels that no executable holds are kept for the next one that needs them, up to this many.
_MAX_UNUSED_KERNELS = 64
# Python generates the LLVM IR on one thread, which cannot keep more compiling threads than this busy.
_MAX_COMPILE_THREADS = 8
# A module may be lowered and never compiled, so only this many are remembered.
_MAX_EXPECTED_MODULES = 16

# This lock guards the registration, `_expected_groups` and the loaded kernels.
_lock = threading.RLock()
# For each of the latest modules that XLA has not yet asked about, the descriptions of its kernels.
_expected_groups: deque[list[bytes]] = deque(maxlen=_MAX_EXPECTED_MODULES)


def expect_kernels(module: ir.Module) -> None:
    """Note the kernels of a module that XLA may soon compile, so that they can be compiled in parallel.

    XLA asks for kernels one at a time. When it asks for one of this module's, all are compiled, on several cores.
    """
    descriptions = list(dict.fromkeys(map(description_of, kernel_ops(module))))
    if len(descriptions) > 1:
        with _lock:
            _expected_groups.append(descriptions)


def ensure_registered() -> bool:
    """Register the target with XLA unless that has been done, and return whether kernels can run in this process.

    If they cannot, the first call warns and gives the reason.
    """
    with _lock:
        return _register()


@functools.cache
def _register() -> bool:
    """Register the target, and return whether that worked.

    After a `KeyboardInterrupt` nothing is cached and this runs again. XLA accepts the same functions twice.
    """
    try:
        if reason := why_untested():
            raise RuntimeError(reason)
        version = abi.installed_version()
        if not abi.is_compatible(version):
            raise RuntimeError(f"it does not know version {'.'.join(map(str, version)) or '?'} of XLA's FFI")
        jax.ffi.register_ffi_target(TARGET, _runtime().stages, "cpu")
    except (ImportError, OSError, RuntimeError) as error:
        warnings.warn(f"hlopass generates no CPU kernels, and uses plain StableHLO instead: {error}", stacklevel=2)
        return False
    return True


@functools.cache
def _runtime() -> _FfiTarget:
    """Return the process's one target. It is never freed, since XLA may call its code after Python has shut down."""
    target = _FfiTarget()
    keep_for_ever(target)
    return target


class _MachineCode:
    """The compiled form of one text of LLVM IR. It is compiled on first use, and freed with its last kernel."""

    _instances: ClassVar[weakref.WeakValueDictionary[tuple[str, int], _MachineCode]] = weakref.WeakValueDictionary()
    _instances_lock: ClassVar = threading.Lock()

    def __init__(self, text: str, vector_bits: int) -> None:
        self._text = text
        self._vector_bits = vector_bits
        self._lock = threading.Lock()
        self._task_address = 0

    @classmethod
    def shared(cls, text: str, vector_bits: int) -> _MachineCode:
        """Return the one instance for this text and vector width."""
        with cls._instances_lock:
            return cls._instances.setdefault((text, vector_bits), cls(text, vector_bits))

    def compile(self) -> int:
        """Compile the text unless that has been done, and return the address of its function `task`."""
        with self._lock:
            if not self._task_address:
                compiled = CompiledCode(self._text, self._vector_bits)
                self._task_address = compiled.address("task")
                # The code is not freed at exit, when XLA's threads may still be running it.
                weakref.finalize(self, compiled.close).atexit = False
        return self._task_address


class _KernelSource(NamedTuple):
    """A kernel whose LLVM IR has been generated, but perhaps not yet compiled."""

    call: Call
    code: list[_MachineCode]
    """The task, and then its subroutines."""
    parameters: TaskParameters
    """The values that the code reads at run time."""


def _generate_source(description: bytes) -> _KernelSource:
    """Generate the LLVM IR for a description. Raise `ValueError` if this CPU cannot run it."""
    call = Call.read(description)
    if any(buffer.dtype == "f16" for buffer in call.buffers) and not Machine.widest().can_load("f16"):
        raise ValueError("it was made for a CPU that converts float16, so lower the function again")
    code = call.code()
    parameters = code.arguments()
    functions = [_MachineCode.shared(text, call.kernel.bits) for text in (str(code), *parameters.texts)]
    return _KernelSource(call, functions, parameters)


class _LoadedKernel:
    """A compiled kernel. `state` is what the native code sees, and the other fields keep alive what it points to."""

    def __init__(self, source: _KernelSource) -> None:
        call = source.call
        self._code = source.code
        self._parameters = source.parameters
        # This is one flat list, with each buffer's data type, rank and dimensions in turn.
        shapes: list[int] = []
        for buffer in call.buffers:
            shapes += [abi.DATA_TYPES[buffer.dtype], len(buffer.shape), *buffer.shape]
        self._shapes = (ctypes.c_int64 * len(shapes))(*shapes)
        self._sizes = (ctypes.c_int64 * len(call.buffers))(*(buffer.bytes for buffer in call.buffers))
        task, *subroutines = (function.compile() for function in self._code)
        self.state = abi.KernelState(
            task=task,
            tasks=call.kernel.tasks,
            operands=len(call.operands),
            results=len(call.results),
            shapes=ctypes.addressof(self._shapes),
            sizes=ctypes.addressof(self._sizes),
            parameters=self._parameters.link(subroutines),
        )


class _FfiTarget:
    """The FFI target: the native code of its two stages, and the kernels that it has loaded.

    Attributes:
        stages: the capsules of the two stages, as `jax.ffi.register_ffi_target` takes them.
        loaded: the compiled kernels by description, from the least to the most recently requested.
    """

    def __init__(self) -> None:
        self.loaded: dict[bytes, _LoadedKernel] = {}
        # XLA's id for the type `OpState`. It is 0 until the first op is instantiated, which registers the type.
        self._state_type = ctypes.c_int64(0)
        # Each op gets a number that no other has had, by which `pages.py` recognises its buffers.
        self._serials = itertools.count(1)
        self._callback = abi.Function(self._instantiate)
        self._native_code = CompiledCode(
            dispatcher_text(ctypes.addressof(self._state_type))
            + pages.pages_text()
            + handover_text(ctypes.cast(self._callback, ctypes.c_void_p).value or 0)
        )
        address = self._native_code.address
        self._type_info = abi.TypeInfo(ctypes.sizeof(abi.TypeInfo), None, deleter=address("release"))
        retain_type = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
        self._retain = retain_type(address("retain"))
        self._release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address("release"))
        self.stages = {name: jax.ffi.pycapsule(abi.Function(address(name))) for name in ("instantiate", "execute")}

    def _instantiate(self, frame_address: int) -> int | None:
        """Handle the instantiate stage of one op. Return the address of an error of XLA's, or None on success."""
        frame = abi.Frame.from_address(frame_address)
        api = frame.api.contents
        try:
            with _lock:
                return self._attach_kernel(frame, api)
        # An exception that left a callback would look like success.
        except BaseException as error:
            message = f"hlopass cannot load a kernel: {str(error) or type(error).__name__}".encode()
            return api.error_create(abi.pack_arguments(abi.ErrorCreate, message, abi.ERROR_INVALID_ARGUMENT))

    def _attach_kernel(self, frame: Any, api: Any) -> int | None:
        """Load the kernel that the frame's op describes, and have XLA keep an `OpState` that points to it.

        An error from XLA is returned, and any other is raised.
        """
        structs = (api, frame.operands, frame.results, frame.attributes)
        if not abi.is_compatible((api.version.major, api.version.minor)) or not all(map(abi.has_all_fields, structs)):
            raise RuntimeError("XLA's FFI is not the one that jaxlib's header describes; use kernels=False")
        config = _read_string_attributes(frame.attributes)
        if b"kernel" not in config:
            raise ValueError("the call has no description")
        if not self._state_type.value and (error := self._register_state_type(api)):
            return error

        kernel = self._load(config[b"kernel"])
        wants_huge_pages = config.get(b"pages") == b"huge"
        result_bytes = int(config.get(b"result_bytes", pages.UNKNOWN_RESULT_BYTES)) if wants_huge_pages else 0
        op_state = self._retain(ctypes.addressof(kernel.state), next(self._serials), result_bytes)
        if not op_state:
            raise MemoryError
        state_type = ctypes.addressof(self._state_type)
        error = api.state_set(abi.pack_arguments(abi.State, frame.context, abi.STAGE_INSTANTIATE, state_type, op_state))
        if error:
            self._release(op_state)
        return error

    def _register_state_type(self, api: Any) -> int | None:
        """Have XLA assign an id to the type `OpState`, with `@release` as its deleter. Return XLA's error, if any."""
        name_buffer = ctypes.create_string_buffer(TARGET.encode())
        name = abi.Bytes(ctypes.addressof(name_buffer), len(TARGET))
        type_id = ctypes.addressof(self._state_type)
        return api.type_register(abi.pack_arguments(abi.TypeRegister, name, type_id, ctypes.addressof(self._type_info)))

    def _load(self, description: bytes) -> _LoadedKernel:
        """Return the compiled kernel for `description`. On a cache miss, also compile the others of its module."""
        if description not in self.loaded:
            group = next((group for group in reversed(_expected_groups) if description in group), [])
            if group:
                _expected_groups.remove(group)
            self._evict_unused(keep=group)
            self._compile_in_parallel([each for each in group if each not in self.loaded])
        # Inserting the kernel again moves it to the end, as the most recently requested.
        kernel = self.loaded.pop(description, None) or _LoadedKernel(_generate_source(description))
        self.loaded[description] = kernel
        return kernel

    def _evict_unused(self, keep: list[bytes]) -> None:
        """Free the kernels that no executable holds, except for the most recent ones and those in `keep`."""
        unused = [description for description, kernel in self.loaded.items() if not kernel.state.users]
        for description in unused[:-_MAX_UNUSED_KERNELS]:
            if description not in keep:
                del self.loaded[description]

    def _compile_in_parallel(self, descriptions: list[bytes]) -> None:
        """Load `descriptions` ahead of need, if several threads can share the work. This thread generates the IR."""
        threads = min(len(descriptions), len(os.sched_getaffinity(0)), _MAX_COMPILE_THREADS)
        if threads <= 1:
            return
        # No thread starts once Python shuts down. Whatever fails here is tried again for the op that needs it.
        with contextlib.suppress(Exception), ThreadPoolExecutor(threads, "hlopass") as pool:
            sources = []
            submitted: set[_MachineCode] = set()
            for description in descriptions:
                source = _generate_source(description)
                sources.append(source)
                for function in source.code:
                    if function not in submitted:
                        submitted.add(function)
                        pool.submit(function.compile)
            self.loaded.update(zip(descriptions, map(_LoadedKernel, sources), strict=True))


def _read_string_attributes(attributes: Any) -> dict[bytes, bytes]:
    """Return the entries of the op's `backend_config` that are strings, from a call frame's `Attributes`."""

    def read(span: Any) -> bytes:
        return ctypes.string_at(span.contents.data, span.contents.length)

    indices = (index for index in range(attributes.count) if attributes.types[index] == abi.ATTRIBUTE_STRING)
    return {read(attributes.names[index]): read(attributes.values[index]) for index in indices}
