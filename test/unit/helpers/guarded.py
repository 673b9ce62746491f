"""Running a generated kernel on buffers that have unreadable pages on both sides."""

import ctypes
import math
import mmap

import jax.numpy as jnp
import numpy as np

from hlopass.passes.lib.cpu.codegen.code import Code
from hlopass.passes.lib.cpu.machine import Compiled

_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
DTYPES = {"bf16": jnp.bfloat16, "f16": np.float16, "f32": np.float32, "f64": np.float64}
GUARD = 16 * mmap.PAGESIZE


def fenced(array, at_end):
    """A copy that starts right after unreadable pages, or ends right before them."""
    size = math.ceil(array.nbytes / mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * GUARD), np.uint8)
    for start in (0, GUARD + size):
        assert _protect(memory.ctypes.data + start, GUARD, 0) == 0
    start = GUARD + (size - array.nbytes) * at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class Runner:
    """A read or a write outside a buffer ends the process."""

    def __init__(self, kernel, result_dtype=None, numbers=()):
        kernel.generate(code := Code(numbers))
        self._kernel, self._result_dtype, self._compiled = kernel, result_dtype, Compiled(str(code), kernel.bits)
        self._arguments = code.arguments()
        self._task = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 2)(self._compiled.address("task"))

    def task(self, number, pointers):
        self._task(number, pointers, self._arguments.address)

    @staticmethod
    def of(call):
        return Runner(call.kernel, DTYPES[call.results[0].dtype], [buffer.dtype for buffer in call.buffers])

    def __call__(self, *operands):
        """The flat result. It must be the same whichever end of the buffers is guarded, and in any order of tasks."""
        results = []
        for at_end in (False, True):
            result = np.full(self._kernel.elements[-1], 12345.5, self._result_dtype or operands[0].dtype)
            buffers = [fenced(array, at_end) for array in (*operands, result)]
            pointers = (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data for buffer in buffers))
            for task in range(self._kernel.tasks)[:: -1 if at_end else 1]:
                self.task(task, pointers)
            results.append(buffers[-1])
        np.testing.assert_array_equal(*(result.view(np.uint8) for result in results))
        return results[0]
