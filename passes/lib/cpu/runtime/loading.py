"""The FFI target that runs kernels, and the code that this process has generated for it."""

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
_MOST_UNUSED = 64

# More threads than this wait for Python, which writes the IR on one.
_MOST_THREADS = 8

_lock = threading.RLock()
# For each of the latest modules, the descriptions of its kernels.
_expected: deque[list[bytes]] = deque(maxlen=16)


def expect(module: ir.Module) -> None:
    """XLA asks for kernels one at a time. When it asks for one of this module's, all are compiled, on all cores."""
    if len(found := list(dict.fromkeys(map(description_of, kernel_ops(module))))) > 1:
        with _lock:
            _expected.append(found)


def start() -> bool:
    """Registers the target with XLA, once. If kernels cannot run here, warns once and returns False."""
    with _lock:
        return _register()


@functools.cache
def _register() -> bool:
    """After an interrupt this runs again, and XLA accepts the same functions twice."""
    try:
        if reason := why_untested():
            raise RuntimeError(reason)
        if not abi.is_compatible(version := abi.installed_version()):
            raise RuntimeError(f"it does not know version {'.'.join(map(str, version)) or '?'} of XLA's FFI")
        jax.ffi.register_ffi_target(TARGET, _runtime().stages, "cpu")
    except (ImportError, OSError, RuntimeError) as error:
        warnings.warn(f"hlopass generates no CPU kernels, and uses plain StableHLO instead: {error}", stacklevel=2)
        return False
    return True


@functools.cache
def _runtime() -> _Runtime:
    keep_for_ever(runtime := _Runtime())
    return runtime


class _Code:
    """Machine code, which all kernels with the same text share. The first to need it compiles it."""

    _known: ClassVar[weakref.WeakValueDictionary[tuple[str, int], _Code]] = weakref.WeakValueDictionary()
    _knowing: ClassVar = threading.Lock()

    def __init__(self, text: str, bits: int) -> None:
        self._source, self._lock, self._task = (text, bits), threading.Lock(), 0

    @classmethod
    def of(cls, text: str, bits: int) -> _Code:
        with cls._knowing:
            return cls._known.setdefault((text, bits), cls(text, bits))

    def task(self) -> int:
        with self._lock:
            if not self._task:
                compiled = CompiledCode(*self._source)
                self._task = compiled.address("task")
                weakref.finalize(self, compiled.close).atexit = False
        return self._task


class _Written(NamedTuple):
    call: Call
    code: _Code
    arguments: TaskParameters

    @staticmethod
    def of(description: bytes) -> _Written:
        call = Call.read(description)
        if any(buffer.dtype == "f16" for buffer in call.buffers) and not Machine.widest().can_load("f16"):
            raise ValueError("it was made for a CPU that converts float16, so lower the function again")
        code = call.code()
        return _Written(call, _Code.of(str(code), call.kernel.bits), code.arguments())


class _Loaded:
    def __init__(self, written: _Written) -> None:
        call, self._code, self._arguments = written
        rows = ((abi.DATA_TYPES[buffer.dtype], len(buffer.shape), *buffer.shape) for buffer in call.buffers)
        table = list(itertools.chain(*rows))
        self._table = (ctypes.c_int64 * len(table))(*table)
        self._sizes = (ctypes.c_int64 * len(call.buffers))(*(buffer.bytes for buffer in call.buffers))
        self.state = abi.Loaded(
            task=self._code.task(),
            tasks=call.kernel.tasks,
            operands=len(call.operands),
            results=len(call.results),
            shapes=ctypes.addressof(self._table),
            sizes=ctypes.addressof(self._sizes),
            parameters=self._arguments.address,
        )


class _Runtime:
    def __init__(self) -> None:
        self.loaded: dict[bytes, _Loaded] = {}
        self._state_type, self._serials = ctypes.c_int64(0), itertools.count(1)
        self._callback = abi.Function(self._instantiate)
        self._shared = CompiledCode(
            dispatcher_text(ctypes.addressof(self._state_type))
            + pages.pages_text()
            + handover_text(ctypes.cast(self._callback, ctypes.c_void_p).value or 0)
        )
        address = self._shared.address
        self._type_info = abi.TypeInfo(ctypes.sizeof(abi.TypeInfo), None, address("release"))
        self._retain = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 2)(address("retain"))
        self._release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address("release"))
        self.stages = {name: jax.ffi.pycapsule(abi.Function(address(name))) for name in ("instantiate", "execute")}

    def _instantiate(self, address: int) -> int | None:
        """XLA calls this for each op of an executable that it compiles or loads. It returns an error of XLA's."""
        frame = abi.Frame.from_address(address)
        api = frame.api.contents
        try:
            with _lock:
                return self._attach(frame, api)
        # An exception that left a callback would look like success.
        except BaseException as error:
            message = f"hlopass cannot load a kernel: {str(error) or type(error).__name__}".encode()
            return api.error_create(abi.arguments(abi.ErrorCreate, message, abi.INVALID_ARGUMENT))

    def _attach(self, frame: Any, api: Any) -> int | None:
        structs = api, frame.operands, frame.results, frame.attributes
        if not abi.is_compatible((api.version.major, api.version.minor)) or not all(map(abi.is_whole, structs)):
            raise RuntimeError("XLA's FFI is not the one that jaxlib's header describes; use kernels=False")
        config = _strings(frame.attributes)
        if b"kernel" not in config:
            raise ValueError("the call has no description")
        state_type = ctypes.addressof(self._state_type)
        if not self._state_type.value:
            name = ctypes.create_string_buffer(TARGET.encode())
            fields = abi.Bytes(ctypes.addressof(name), len(TARGET)), state_type, ctypes.addressof(self._type_info)
            if error := api.type_register(abi.arguments(abi.TypeRegister, *fields)):
                return error
        kernel = ctypes.addressof(self._load(config[b"kernel"]).state)
        if not (op := self._retain(kernel, next(self._serials), config.get(b"pages") == b"huge")):
            raise MemoryError
        if error := api.state_set(abi.arguments(abi.State, frame.context, abi.INSTANTIATE, state_type, op)):
            self._release(op)
        return error

    def _load(self, description: bytes) -> _Loaded:
        if description not in self.loaded:
            if together := next((group for group in reversed(_expected) if description in group), []):
                _expected.remove(together)
            for unused in [key for key, loaded in self.loaded.items() if not loaded.state.users][:-_MOST_UNUSED]:
                if unused not in together:
                    del self.loaded[unused]
            self._compile_together([key for key in together if key not in self.loaded])
        loaded = self.loaded.pop(description) if description in self.loaded else _Loaded(_Written.of(description))
        self.loaded[description] = loaded
        return loaded

    def _compile_together(self, wanted: list[bytes]) -> None:
        if (threads := min(len(wanted), len(os.sched_getaffinity(0)), _MOST_THREADS)) > 1:
            # No thread starts once Python shuts down. Whatever fails here is tried again for the op that needs it.
            with contextlib.suppress(Exception), ThreadPoolExecutor(threads, "hlopass") as pool:
                written, compiling = list[_Written](), dict[_Code, object]()
                for description in wanted:
                    written.append(each := _Written.of(description))
                    compiling[each.code] = compiling.get(each.code) or pool.submit(each.code.task)
                self.loaded.update(zip(wanted, map(_Loaded, written), strict=True))


def _strings(attributes: Any) -> dict[bytes, bytes]:
    def text(span: Any) -> bytes:
        return ctypes.string_at(span.contents.data, span.contents.length)

    indices = (index for index in range(attributes.count) if attributes.types[index] == abi.STRING)
    return {text(attributes.names[index]): text(attributes.values[index]) for index in indices}
