"""The FFI target that runs kernels, and the code that this process has generated for it."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
from jax.extend.mlir import ir

from hlopass.passes.cpu.codegen.code import Code
from hlopass.passes.cpu.machine import Compiled, keep_for_ever
from hlopass.passes.cpu.runtime import abi, pages
from hlopass.passes.cpu.runtime.description import TARGET, Call, descriptions
from hlopass.passes.cpu.runtime.dispatch import dispatcher_text

# Kernels that no executable holds are kept for the next one that needs them, up to this many.
_MOST_UNUSED = 64

# More threads than this wait for Python, which writes the IR.
_MOST_THREADS = 8

_lock = threading.RLock()
# For each of the latest modules, the descriptions of its kernels.
_expected: deque[list[bytes]] = deque(maxlen=16)


def expect(module: ir.Module) -> None:
    """XLA asks for kernels one at a time. When it asks for one of this module's, all are compiled, on all cores."""
    if len(found := descriptions(module)) > 1:
        with _lock:
            _expected.append(found)


def start() -> bool:
    """Registers the target with XLA, once. If kernels cannot run here, warns once and returns False."""
    with _lock:
        return _runtime() is not None


@functools.cache
def _runtime() -> _Runtime | None:
    try:
        if (version := abi.installed_version()) not in abi.VERSIONS:
            raise RuntimeError(f"it does not know version {'.'.join(map(str, version)) or '?'} of XLA's FFI")
        runtime = _Runtime()
    except (ImportError, OSError, RuntimeError) as error:
        warnings.warn(f"hlopass generates no CPU kernels, and uses plain StableHLO instead: {error}", stacklevel=2)
        return None
    keep_for_ever(runtime)
    return runtime


class _Loaded:
    def __init__(self, description: bytes) -> None:
        kernel, shapes = Call.read(description)
        kernel.generate(code := Code())
        self.compiled = Compiled(str(code), kernel.bits)
        table = [number for shape in shapes for number in (abi.DATA_TYPES[kernel.number], len(shape), *shape)]
        self._table = (ctypes.c_int64 * len(table))(*table)
        task = self.compiled.address("task")
        self.state = abi.Loaded(0, task, kernel.tasks, len(shapes) - 1, 1, ctypes.addressof(self._table))


class _Runtime:
    def __init__(self) -> None:
        self.loaded: dict[bytes, _Loaded] = {}
        self._state_type = ctypes.c_int64(0)
        self._dispatcher = Compiled(dispatcher_text(ctypes.addressof(self._state_type)))
        self._type_info = abi.TypeInfo(ctypes.sizeof(abi.TypeInfo), None, self._dispatcher.address("release"))
        self._retain, self._execute = (abi.Function(self._dispatcher.address(name)) for name in ("retain", "execute"))
        self._callback = abi.Function(self._instantiate)
        stages = {"instantiate": self._callback, "execute": self._execute}
        jax.ffi.register_ffi_target(TARGET, {name: jax.ffi.pycapsule(own) for name, own in stages.items()}, "cpu")

    def _instantiate(self, address: int) -> int | None:
        """XLA calls this for each op of an executable that it compiles or loads. It returns an error of XLA's."""
        frame = abi.Frame.from_address(address)
        if frame.extension and abi.Extension.from_address(frame.extension).type == abi.METADATA:
            return self._execute(address)
        api = frame.api.contents
        try:
            with _lock:
                pages.install()
                return self._attach(frame, api)
        # An exception that left a callback would look like success.
        except BaseException as error:
            message = f"hlopass cannot load a kernel: {str(error) or type(error).__name__}".encode()
            return api.error_create(abi.arguments(abi.ErrorCreate, message, abi.INVALID_ARGUMENT))

    def _attach(self, frame: Any, api: Any) -> int | None:
        if (api.version.major, api.version.minor) not in abi.VERSIONS or api.struct_size < ctypes.sizeof(abi.Api):
            raise RuntimeError("XLA's FFI is not the one that jaxlib's header describes; use kernels=False")
        if frame.attributes.count != 1 or frame.attributes.types[0] != abi.STRING:
            raise ValueError("the call has no description")
        state_type = ctypes.addressof(self._state_type)
        if not self._state_type.value:
            name = ctypes.create_string_buffer(TARGET.encode())
            fields = abi.Bytes(ctypes.addressof(name), len(TARGET)), state_type, ctypes.addressof(self._type_info)
            if error := api.type_register(abi.arguments(abi.TypeRegister, *fields)):
                return error
        text = frame.attributes.values[0].contents
        state = ctypes.addressof(self._load(ctypes.string_at(text.data, text.length)).state)
        if error := api.state_set(abi.arguments(abi.State, frame.context, abi.INSTANTIATE, state_type, state)):
            return error
        self._retain(state)
        return None

    def _load(self, description: bytes) -> _Loaded:
        if description not in self.loaded:
            if together := next((own for own in reversed(_expected) if description in own), []):
                _expected.remove(together)
            for unused in [key for key, own in self.loaded.items() if not own.state.users][:-_MOST_UNUSED]:
                if unused not in together:
                    self.loaded.pop(unused).compiled.close()
            self._compile_together([own for own in together if own not in self.loaded])
        loaded = self.loaded.pop(description) if description in self.loaded else _Loaded(description)
        self.loaded[description] = loaded
        return loaded

    def _compile_together(self, wanted: list[bytes]) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        if (threads := min(len(wanted), cores, _MOST_THREADS)) > 1:
            # No thread starts once Python shuts down. Whatever fails here is tried again for its own op.
            with contextlib.suppress(Exception), ThreadPoolExecutor(threads, "hlopass") as pool:
                self.loaded.update(zip(wanted, pool.map(_Loaded, wanted), strict=True))
