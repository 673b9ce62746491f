"""This CPU, and compiling for it. llvmlite is imported only here, and only when it is needed."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

VARIABLE = "HLOPASS_VECTOR_BITS"
WIDTHS = 128, 256, 512
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_TESTED = ("Linux", "x86_64"), ("Linux", "aarch64")
# The oldest x86 that LLVM knows with each width of vector.
_X86_LEVELS = {128: "x86-64-v2", 256: "x86-64-v3"}
_AT_HWCAP2, _HWCAP2_BF16 = 26, 1 << 14


@dataclass(frozen=True)
class Machine:
    bits: int
    """The width of a vector."""
    registers: int
    has_pairs: bool = False
    """Whether one instruction multiplies pairs of bfloat16, and adds them to sums in float32."""

    @staticmethod
    def widest() -> Machine:
        return Machine.of(_widest())

    @staticmethod
    def of(bits: int | None) -> Machine:
        """With vectors of that width, which LLVM splits on a CPU that has none so wide. For None, the `host`."""
        return host() if bits is None else Machine(bits, 32 if bits == 512 or (bits == 128 and not _X86) else 16)

    @property
    def has_masks(self) -> bool:
        """Whether one instruction loads some lanes of a vector."""
        return self.bits >= 256

    def loads(self, number: str) -> bool:
        """Whether a kernel may read and write this narrow type. LLVM calls a library for float16 on an old x86."""
        return number == "bf16" or (number == "f16" and (self.bits >= 256 or not _X86))


def host() -> Machine:
    limit = os.environ.get(VARIABLE) or "512"
    if limit not in map(str, WIDTHS):
        raise ValueError(f"{VARIABLE} must be 128, 256 or 512, not '{limit}'")
    bits = min(int(limit), _widest())
    return replace(Machine.of(bits), has_pairs=pair_intrinsic(bits) is not None)


def pair_intrinsic(bits: int) -> str | None:
    """LLVM's name for this CPU's product of pairs of bfloat16, on vectors of that width."""
    if _X86:
        return "x86.avx512bf16.dpbf16ps.512" if bits == _widest() == 512 and _features().get("avx512bf16") else None
    return "aarch64.neon.bfdot.v4f32.v8bf16" if bits == 128 and _features().get("bf16") else None


def register_kind(bits: int) -> str | None:
    """The letter by which inline assembly asks for a register of that width, if this CPU has one."""
    return None if bits > _widest() else "v" if _X86 else "w"


def why_untested() -> str | None:
    """Windows probes its stack in another way, and the code around the kernels needs Linux's threads and `madvise`."""
    system = platform.system(), platform.machine()
    return (
        None
        if system in _TESTED
        else f"they are known to work only on Linux for x86-64 and ARM64, not on {system[0]} for {system[1]}"
    )


class Compiled:
    """Machine code, which lives as long as this object."""

    def __init__(self, text: str, bits: int = 512) -> None:
        """It uses no vector of more than `bits`, and no instruction that this CPU lacks."""
        llvm = _llvm()
        cpu, features = llvm.get_host_cpu_name(), _features().flatten()
        if _X86 and bits < _widest():
            cpu, features = _X86_LEVELS[bits], ""
        machine = llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=2, jit=True)
        # Types and constants stay in a context until it is freed.
        self._context = llvm.create_context()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text, self._context), machine)
        _finalize()(self._engine)

    def address(self, function: str) -> int:
        return self._engine.get_function_address(function)

    def close(self) -> None:
        self._engine.close()
        self._context.close()


def keep_for_ever(value: object) -> None:
    """XLA's threads may run this code while Python shuts down, and llvmlite frees nothing at that time."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@functools.cache
def _finalize() -> Callable[[Any], None]:
    """An engine's `finalize_object`, without the lock that llvmlite holds around all of LLVM.

    LLVM may generate code on several threads if each has a context and a target machine of its own.
    """
    library = ctypes.CDLL(_llvm().ffi.lib._name)
    return ctypes.CFUNCTYPE(None, _llvm().ffi.LLVMExecutionEngineRef)(("LLVMPY_FinalizeObject", library))


@functools.cache
def _features() -> Any:
    features = _llvm().get_host_cpu_features()
    if (platform.system(), platform.machine()) == ("Linux", "aarch64"):
        # LLVM does not look for this one.
        features["bf16"] = bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP2)) & _HWCAP2_BF16)
    return features


@functools.cache
def _widest() -> int:
    features = _features()
    if features.get("avx512f") and features.get("avx512vl"):
        return 512
    return 256 if features.get("avx2") and features.get("fma") else 128


@functools.cache
def _llvm() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding
