"""Price an implicit GEMM or a depthwise kernel, and decide whether it beats a direct convolution.

A direct convolution can compute any problem, so it is the kernel that the other two kinds are measured against.
"""

from __future__ import annotations

from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.conv.problem.work import Work
from hlopass.passes.lib.cpu.kernels.convolutions import (
    GradientKernel,
    RowKernel,
    estimated_seconds,
    problem_of,
)
from hlopass.passes.lib.cpu.kernels.direct import estimate
from hlopass.passes.lib.cpu.kernels.direct.search import (
    merge_dimensions,
)
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.targets.cpu.direct_lowering import DirectConvolution, direct_lowerings, seconds_with_compiling
from hlopass.passes.lib.targets.cpu.kernel_calls import call_work

# A kernel within this factor of the multiply-add peak is preferred without a search for a direct convolution.
_NEAR_PEAK = 1.3
# A network's layers share the code of an implicit GEMM or a depthwise kernel. This is one's share of compiling it.
_COMPILE_SECONDS_PER_LAYER = 0.015
# A direct convolution applies a bias and a ReLU in its registers. An implicit GEMM takes up to this much longer for an
# element. If it could take in a norm, `norm-generate-kernel` still exchanges a direct convolution for it.
_EPILOGUE_SECONDS = 5e-11
# The cost model was fitted to kernels that ran alone. In a network, a layer's weights come from memory, and a direct
# convolution waits this long for each byte, where an implicit GEMM prefetches them. Small weights cost nothing.
_COLD_WEIGHT_SECONDS = 6e-11
_MIN_COLD_WEIGHT_BYTES = 128 << 10


def kernel_work(problem: Problem, kernel: RowKernel | GradientKernel) -> list[Work]:
    """Return the work of an implicit GEMM or a depthwise kernel: its transposes, itself, and the sum of its parts."""
    inner = problem_of(kernel)
    outer = problem if inner.conv.rank == problem.conv.rank else merge_dimensions(problem)
    # A kernel gradient may return several partial results, one after another in its last buffer.
    parts = kernel.elements[-1] // problem.count(problem.result_order)
    return call_work(outer, inner, estimated_seconds(kernel), _COMPILE_SECONDS_PER_LAYER, parts)


def beats_direct(kernel: RowKernel | GradientKernel, problem: Problem, direct: DirectConvolution) -> bool:
    """Tell whether a kernel is to be preferred to the fastest direct convolution of `direct`'s types."""
    flat = merge_dimensions(problem)
    element_bytes = direct.dtype.bytes
    lanes = direct.machine.bits // 8 // element_bytes
    allowed_seconds = seconds_with_compiling(kernel_work(problem, kernel), direct.dtype)
    if isinstance(kernel, GemmConvKernel):
        allowed_seconds += _EPILOGUE_SECONDS * problem.count(problem.result_order)
        weight_bytes = element_bytes * problem.count(problem.kernel_order)
        if weight_bytes >= _MIN_COLD_WEIGHT_BYTES:
            allowed_seconds -= _COLD_WEIGHT_SECONDS * weight_bytes
    # The search for a schedule is slow, so it is skipped if none could win by more than the estimates' error.
    if allowed_seconds <= _NEAR_PEAK * estimate.min_seconds(flat, "", lanes, element_bytes):
        return True
    best = next(direct_lowerings(problem, direct.machine, direct.dtype, direct.narrow))
    return allowed_seconds <= seconds_with_compiling(best.work(problem), direct.dtype)
