"""Run a generated kernel directly, on buffers that have unreadable guard pages on both sides.

A load or a store outside a buffer then crashes the process, where under XLA it would go unnoticed.
"""

import ctypes
import math
import mmap

import jax.numpy as jnp
import numpy as np

from hlopass.passes.lib.cpu.codegen.code import CodeBuilder
from hlopass.passes.lib.cpu.machine import CompiledCode

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
DTYPES = {"bf16": jnp.bfloat16, "f16": np.float16, "f32": np.float32, "f64": np.float64}
GUARD_BYTES = 16 * mmap.PAGESIZE
# The result starts out with this value, so that an element that is never written shows.
UNWRITTEN = 12345.5


def guarded_copy(array, *, at_end):
    """Return a copy of the array that starts right after guard pages, or if `at_end`, ends right before them."""
    size = math.ceil(array.nbytes / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD_BYTES), np.uint8)
    for guard in (0, GUARD_BYTES + size):
        assert _mprotect(memory.ctypes.data + guard, GUARD_BYTES, 0) == 0
    start = GUARD_BYTES + (size - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class GuardedRunner:
    """Compiles a kernel, and runs it on guarded copies of its operands.

    Each result has `result_dtype`, or else the first operand's. `dtypes` names the dtype of each buffer, and is needed
    only if some hold 16-bit floats.
    """

    def __init__(self, kernel, result_dtype=None, dtypes=()):
        code = CodeBuilder(dtypes)
        kernel.generate(code)
        self._kernel = kernel
        self._result_dtype = result_dtype
        self._compiled = CompiledCode(str(code), kernel.bits)
        self._parameters = code.arguments()
        self._subroutines = [CompiledCode(text, kernel.bits) for text in self._parameters.texts]
        self._parameters_address = self._parameters.link([each.address("task") for each in self._subroutines])
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
        self._task = signature(self._compiled.address("task"))

    def task(self, index, pointers):
        """Run one task on the buffers at these addresses, with no guards."""
        self._task(index, pointers, self._parameters_address)

    @staticmethod
    def for_call(call):
        """Return a runner for a kernel as a module calls it."""
        return GuardedRunner(call.kernel, DTYPES[call.results[0].dtype], [buffer.dtype for buffer in call.buffers])

    def __call__(self, *operands):
        """Return the flat result of a kernel that has only one."""
        (result,) = self.results(*operands)
        return result

    def results(self, *operands):
        """Return the flat results.

        The kernel runs twice, once with each end of the buffers guarded, and the second time with its tasks in reverse
        order. Both runs must give the same bits.
        """
        runs = []
        dtype = self._result_dtype or operands[0].dtype
        for at_end in (False, True):
            results = [np.full(size, UNWRITTEN, dtype) for size in self._kernel.elements[len(operands) :]]
            buffers = [guarded_copy(array, at_end=at_end) for array in (*operands, *results)]
            pointers = (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data for buffer in buffers))
            tasks = range(self._kernel.tasks)
            for task in reversed(tasks) if at_end else tasks:
                self.task(task, pointers)
            runs.append(buffers[len(operands) :])
        for first, second in zip(*runs, strict=True):
            np.testing.assert_array_equal(first.view(np.uint8), second.view(np.uint8))
        return runs[0]
