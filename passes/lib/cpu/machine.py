"""Describe the CPU that kernels are planned for, and compile LLVM IR for the CPU of this process.

The passes plan kernels for a `Machine`. Later, when XLA compiles the module, `runtime/loading.py` turns each kernel's
IR into `CompiledCode`. This is the only module that imports llvmlite, and it does so on first use, so a program without
kernels does not pay for loading LLVM.
"""

from __future__ import annotations

import ctypes
import functools
import os
import platform
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

# The environment variable that limits the width of vectors, and the widths in bits that it may name.
VECTOR_BITS_VARIABLE = "HLOPASS_VECTOR_BITS"
VECTOR_WIDTHS = 128, 256, 512
_X86 = platform.machine().lower() in ("x86_64", "amd64")
# The operating systems and architectures on which kernels are used.
_TESTED = ("Linux", "x86_64"), ("Linux", "aarch64")
# The oldest x86 that LLVM knows with each width of vector. Compiling for it keeps LLVM from using wider ones.
_X86_LEVELS = {128: "x86-64-v2", 256: "x86-64-v3"}
# The key of Linux's `getauxval` for more CPU features, and the bit in its answer for ARM's BF16 extension.
_AT_HWCAP2 = 26
_HWCAP2_BF16 = 1 << 14


@dataclass(frozen=True)
class Machine:
    """The properties of a CPU that decide how a kernel is tiled."""

    bits: int
    """The width of a vector register."""
    registers: int
    """The number of vector registers."""
    has_pairs: bool = False
    """Whether one instruction multiplies pairs of bfloat16, and adds both products to a float32 (`vdpbf16ps`,
    `bfdot`).
    """

    @staticmethod
    def widest() -> Machine:
        """Return a machine with this CPU's widest vectors, whatever `HLOPASS_VECTOR_BITS` says."""
        return Machine.for_width(_widest())

    @staticmethod
    def for_width(bits: int | None) -> Machine:
        """Return a machine with vectors of `bits` bits, or the `host` if that is None.

        The width may exceed this CPU's. The code still runs, because LLVM splits such vectors.
        """
        if bits is None:
            return host()
        # AVX-512 and ARM's NEON have 32 vector registers. SSE and AVX2 have 16.
        return Machine(bits, 32 if bits == 512 or (bits == 128 and not _X86) else 16)

    @property
    def has_masks(self) -> bool:
        """Return whether a masked load is one instruction. With 128 bits, LLVM loads the lanes one by one."""
        return self.bits >= 256

    def can_load(self, dtype: str) -> bool:
        """Return whether `dtype` is a 16-bit float that kernels may load and store directly.

        That excludes float16 on an x86 without AVX2, where LLVM would call a library function to convert it.
        """
        return dtype == "bf16" or (dtype == "f16" and (self.bits >= 256 or not _X86))


def host() -> Machine:
    """Return this process's CPU, with vectors no wider than `HLOPASS_VECTOR_BITS` allows."""
    limit = os.environ.get(VECTOR_BITS_VARIABLE) or "512"
    if limit not in map(str, VECTOR_WIDTHS):
        raise ValueError(f"{VECTOR_BITS_VARIABLE} must be 128, 256 or 512, not '{limit}'")
    bits = min(int(limit), _widest())
    return replace(Machine.for_width(bits), has_pairs=pair_intrinsic(bits) is not None)


def pair_intrinsic(bits: int) -> str | None:
    """Return LLVM's intrinsic for dot products of bfloat16 pairs on `bits`-bit vectors, or None if this CPU has
    none.
    """
    if _X86:
        return "x86.avx512bf16.dpbf16ps.512" if bits == _widest() == 512 and _features().get("avx512bf16") else None
    return "aarch64.neon.bfdot.v4f32.v8bf16" if bits == 128 and _features().get("bf16") else None


def register_constraint(bits: int) -> str | None:
    """Return the inline-assembly constraint for a vector register of `bits` bits, or None if this CPU has none
    so wide.
    """
    if bits > _widest():
        return None
    return "v" if _X86 else "w"


def why_untested() -> str | None:
    """Return why kernels are not used on this system, or None if they are.

    Windows probes its stack in another way, and the runtime around the kernels needs Linux's threads and `madvise`.
    """
    system = platform.system()
    architecture = platform.machine()
    if (system, architecture) in _TESTED:
        return None
    return f"they are known to work only on Linux for x86-64 and ARM64, not on {system} for {architecture}"


class CompiledCode:
    """Machine code for this process, which lives until this object is closed or collected."""

    def __init__(self, text: str, bits: int = 512) -> None:
        """Compile the LLVM IR in `text`. On x86, a `bits` below the CPU's width limits it to an older
        instruction set.
        """
        llvm = _llvm()
        cpu = llvm.get_host_cpu_name()
        features = _features().flatten()
        if _X86 and bits < _widest():
            cpu = _X86_LEVELS[bits]
            features = ""
        machine = llvm.Target.from_default_triple().create_target_machine(cpu, features, opt=2, jit=True)
        # Types and constants stay in a context until it is freed, so each piece of code has a context of its own.
        self._context = llvm.create_context()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text, self._context), machine)
        _finalize()(self._engine)

    def address(self, function: str) -> int:
        """Return the address of the function with this name."""
        return self._engine.get_function_address(function)

    def close(self) -> None:
        """Free the code. It must not be running, and must not be called again."""
        self._engine.close()
        self._context.close()


def keep_for_ever(value: object) -> None:
    """Leak a reference to `value`, so that it is never freed.

    XLA's threads may still run generated code while Python shuts down, so the code and its data must outlive that.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@functools.cache
def _finalize() -> Callable[[Any], None]:
    """Return an engine's `finalize_object`, which generates the code, without the lock that llvmlite holds around LLVM.

    Kernels can then compile in parallel. LLVM allows that if each thread has a context and a target machine of its own.
    """
    # Bind the C function anew, from llvmlite's own shared library. A prototype takes a (name, library) pair for that.
    library = ctypes.CDLL(_llvm().ffi.lib._name)
    return ctypes.CFUNCTYPE(None, _llvm().ffi.LLVMExecutionEngineRef)(("LLVMPY_FinalizeObject", library))


@functools.cache
def _features() -> Any:
    """Return llvmlite's map from the name of each CPU feature to whether this CPU has it."""
    features = _llvm().get_host_cpu_features()
    if (platform.system(), platform.machine()) == ("Linux", "aarch64"):
        # LLVM does not detect this feature, so ask Linux.
        features["bf16"] = bool(ctypes.CDLL(None).getauxval(ctypes.c_ulong(_AT_HWCAP2)) & _HWCAP2_BF16)
    return features


@functools.cache
def _widest() -> int:
    """Return the width in bits of the widest vectors that kernels can use on this CPU."""
    features = _features()
    if features.get("avx512f") and features.get("avx512vl"):
        return 512
    return 256 if features.get("avx2") and features.get("fma") else 128


@functools.cache
def _llvm() -> Any:
    """Import and initialise llvmlite, and return its `binding` module."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding
