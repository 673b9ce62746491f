"""The base lowering that computes a convolution with a generated direct convolution kernel.

A form ends in a *base lowering*, which computes what its transforms have left. This one searches for the kernel's
schedule, tells the planner what it costs, and builds the custom call with the transposes around it. The kernels
themselves are in `passes/lib/cpu/kernels/direct/`. The helpers for building a call also serve the other kernels'
lowerings.

Axes have the planner's names: `n` is the batch, `g` the groups, `c` and `f` the input and output features, and `i0`,
`w0` and `o0` the input positions, taps and output positions of spatial dimension 0. An *order* lists a tensor's axes
from major to minor. An axis's *kind* is its first letter.

A *schedule* (`kernels/direct/schedule.py`) is the kernel's loop nest: its layouts, its vectorised axis and its tiles.
"Kernel" means the generated code, except beside the input `x` or in `kernel_order`, where it is the second operand.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.form import Stage
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.problem.task import AXIS_WORDS, Order, Problem
from hlopass.passes.lib.conv.problem.work import KernelWork, MemoryPass, Work, transpose_work
from hlopass.passes.lib.cpu.kernels.convolutions import (
    GradientKernel,
    RowKernel,
    estimated_seconds,
    problem_of,
)
from hlopass.passes.lib.cpu.kernels.direct import estimate
from hlopass.passes.lib.cpu.kernels.direct.kernel import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.direct.schedule import INPUT, KERNEL, Schedule
from hlopass.passes.lib.cpu.kernels.direct.search import (
    best_schedule,
    candidate_layouts,
    lanes_for,
    merge_dimensions,
    vector_axes,
)
from hlopass.passes.lib.cpu.kernels.direct.store import can_store_16_bit
from hlopass.passes.lib.cpu.kernels.gemm.layer import GemmConvKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import CALL_SECONDS
from hlopass.passes.lib.cpu.runtime.description import Kernel
from hlopass.passes.lib.manager.run import USUAL_RUNS
from hlopass.passes.lib.targets.cpu import cost

# No kernel compiles faster than this.
_MIN_COMPILE_SECONDS = 0.02
# The time to read or write a byte that is in no near cache.
BYTE_SECONDS = 2e-11
# A schedule within this factor of the multiply-add peak ends the search, since a better one would be within the
# estimate's error.
_NEAR_PEAK = 1.2
# Another kernel within this factor of the peak is preferred with no search at all.
_NEAR_PEAK_FOR_OTHERS = 1.3
# A network's layers share the code of an implicit GEMM or a depthwise kernel. This is one's share of compiling it.
_SHARED_COMPILE_SECONDS = 0.015
# A direct convolution applies a bias and a ReLU in its registers. An implicit GEMM takes up to this much longer for an
# element. If it could take in a norm, `norm-generate-kernel` still exchanges a direct convolution for it.
_EPILOGUE_SECONDS = 5e-11
# The cost model was fitted to kernels that ran alone. In a network, a layer's weights come from memory, and a direct
# convolution waits this long for each byte, where an implicit GEMM prefetches them. Small weights cost nothing.
_COLD_WEIGHT_SECONDS = 6e-11
_MIN_COLD_WEIGHT_BYTES = 128 << 10


class _VectorChoice(NamedTuple):
    """An axis to vectorise and layouts that suit it, with the two parts of a lower bound on their time."""

    transpose_seconds: float
    peak_seconds: float
    problem: Problem
    vector: str


@dataclass(frozen=True)
class DirectConvolution(BaseLowering):
    """A direct convolution kernel that vectorises along one kind of axis."""

    machine: Machine
    dtype: DType
    """The type that the kernel computes in."""
    vector: str
    """The first letter of the vectorised axis. If tiling leaves no such axis, the best remaining one is taken."""
    narrow: str = ""
    """The operands' type if it is a 16-bit float, and otherwise empty."""

    counts_conversions = True

    def __str__(self) -> str:
        return f"generated kernel, vectors along the {AXIS_WORDS[self.vector]}"

    def schedule(self, problem: Problem) -> Schedule:
        """Return the fastest schedule that vectorises along `vector`, or the fastest of all if none does."""
        flat = merge_dimensions(problem)
        best = cast(Schedule, _fastest_schedule(flat, self.machine, self.dtype, kind=""))
        if best.vector_axis[0] == self.vector:
            return best
        return _fastest_schedule(flat, self.machine, self.dtype, self.vector) or best

    def is_near_peak(self, problem: Problem) -> bool:
        """Tell whether the kernel runs at half of the core's peak or more, not counting one pass over its tensors.

        No form that copies data around a matmul can then be faster.
        """
        schedule = self.schedule(problem)
        element_bytes = self.dtype.bytes
        lanes = self.machine.bits // 8 // element_bytes
        seconds = cost.seconds([Stage(times=1, work=self.work(problem))], self.dtype, with_memory=False)
        memory_seconds = element_bytes * sum(map(problem.count, problem.orders)) * BYTE_SECONDS
        # With no vector axis, all lanes count as full.
        peak_seconds = estimate.min_seconds(schedule.problem, vector_axis="", lanes=lanes, element_bytes=element_bytes)
        return seconds - memory_seconds < 2 * peak_seconds

    def work(self, problem: Problem) -> list[Work]:
        """Return the kernel's work, and a conversion for each 16-bit tensor that it cannot load or store itself."""
        schedule = self.schedule(problem)
        work = _schedule_work(merge_dimensions(problem), schedule, self.machine, self.dtype)
        if self.narrow:
            narrows_result = self.machine.can_load(self.narrow) and can_store_16_bit(schedule)
            converted_by_kernel = [*self._widens(schedule), narrows_result]
            for order, is_converted_by_kernel in zip(problem.orders, converted_by_kernel, strict=True):
                if not is_converted_by_kernel:
                    size = problem.count(order)
                    work.append(MemoryPass("copy", elements=size, row_length=size, temporary_elements=size))
        return work

    def build(self, problem: Problem, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """Build the call of the kernel, with the transposes and conversions that its schedule needs."""
        schedule = self.schedule(problem)
        inner = schedule.problem
        # Vectors along the taps are loaded forwards, so they cannot read a reversed kernel in place.
        if schedule.vector_axis[0] != "w":
            inner, kernel = absorb_reverse(problem, inner, kernel)
        operands = [
            tensor if is_widened else tensor.convert(self.dtype.to_ir())
            for tensor, is_widened in zip((x, kernel), self._widens(schedule), strict=True)
        ]
        call = DirectConvKernel(self.dtype.name, self.machine.bits, replace(schedule, problem=inner))
        return build_kernel_call(call, problem, inner, operands, schedule.parts)

    def _widens(self, schedule: Schedule) -> list[bool]:
        """Tell for each operand whether the kernel widens its 16-bit floats as it loads them.

        A layer's weights are few, so they are converted beforehand. The second operand of a kernel gradient is large.
        """
        can_load = self.machine.can_load(self.narrow)
        return [
            can_load and schedule.has_whole_vectors(INPUT),
            can_load and schedule.problem.is_kernel_gradient and schedule.has_whole_vectors(KERNEL),
        ]


def build_kernel_call(
    kernel: Kernel, problem: Problem, inner: Problem, operands: Sequence[NamedTensor | Tensor], parts: int
) -> NamedTensor:
    """Build the call of a kernel, with its operands transposed into the layouts that it expects.

    `inner` is `problem` as the kernel sees it, with other layouts and maybe merged dimensions. An operand that is a
    plain `Tensor` is passed as it is. A kernel that splits its sum into several `parts` returns them along a leading
    axis, and they are added here.
    """
    *operand_orders, result_order = (unmerge_order(order, problem) for order in inner.orders)
    tensors = [
        tensor.flatten(_op_dimensions(order)) if isinstance(tensor, NamedTensor) else tensor
        for tensor, order in zip(operands, operand_orders, strict=True)
    ]
    shape = [problem.count(axes) for axes in _op_dimensions(result_order)]
    result = kernel.call(tensors, [parts, *shape]).sum([0]) if parts > 1 else kernel.call(tensors, shape)
    return NamedTensor(result, problem.shape(result_order))


def direct_lowerings(problem: Problem, machine: Machine, dtype: DType, narrow: str = "") -> Iterator[DirectConvolution]:
    """Yield a lowering for each kind of axis that can be vectorised.

    The fastest comes first. The schedules of the others are not searched for until the caller asks for them.
    """
    flat = merge_dimensions(problem)
    schedule = cast(Schedule, _fastest_schedule(flat, machine, dtype, kind=""))
    best = DirectConvolution(machine, dtype, schedule.vector_axis[0], narrow)
    yield best
    for kind in (name[0] for name in vector_axes(flat)):
        if kind != best.vector and _fastest_schedule(flat, machine, dtype, kind):
            yield replace(best, vector=kind)


@functools.lru_cache(maxsize=4096)
def _fastest_schedule(problem: Problem, machine: Machine, dtype: DType, kind: str) -> Schedule | None:
    """Return the fastest schedule that vectorises this kind of axis, or any axis if `kind` is empty.

    The transposes that a schedule needs around it count, and so does its share of the time to compile it. The result
    is None if the problem has no such axis to vectorise.
    """

    seconds = functools.partial(_seconds_with_compiling, dtype=dtype)

    # A choice of vector axis and layouts has a cheap lower bound: its transposes, and its multiply-adds at the peak.
    candidates = []
    for vector in vector_axes(problem):
        if vector.startswith(kind):
            lanes = lanes_for(problem, vector, machine, dtype.bytes)
            for arranged in candidate_layouts(problem, vector, lanes):
                transposing = seconds(layout_work(problem, arranged))
                computing = estimate.min_seconds(arranged, vector, lanes, dtype.bytes)
                candidates.append(_VectorChoice(transposing, computing, arranged, vector))

    # The search for a schedule is slow, so it is skipped where the bound cannot beat the best so far.
    best = None
    best_seconds = math.inf
    for choice in sorted(candidates, key=lambda choice: choice.transpose_seconds + choice.peak_seconds):
        bound = choice.transpose_seconds + _NEAR_PEAK * choice.peak_seconds + _MIN_COMPILE_SECONDS / USUAL_RUNS
        if bound < best_seconds:
            schedule = best_schedule(choice.problem, choice.vector, machine, dtype.bytes)
            found_seconds = seconds(_schedule_work(problem, schedule, machine, dtype))
            if found_seconds < best_seconds:
                best = schedule
                best_seconds = found_seconds
    return best


def shared_kernel_work(problem: Problem, kernel: RowKernel | GradientKernel) -> list[Work]:
    """Return the work of an implicit GEMM or a depthwise kernel: its transposes, itself, and the sum of its parts."""
    inner = problem_of(kernel)
    count = problem.count(problem.result_order)
    # A kernel gradient may return several partial results, which are then added up.
    returned_elements = kernel.elements[-1]
    partial_elements = returned_elements if returned_elements > count else 0
    generated = KernelWork(CALL_SECONDS + estimated_seconds(kernel), _SHARED_COMPILE_SECONDS, partial_elements)
    work = [
        *layout_work(problem if inner.conv.rank == problem.conv.rank else merge_dimensions(problem), inner),
        generated,
    ]
    if partial_elements:
        work.append(MemoryPass("copy", partial_elements, row_length=count))
    return work


def beats_direct(kernel: RowKernel | GradientKernel, problem: Problem, direct: DirectConvolution) -> bool:
    """Tell whether a kernel is to be preferred to the fastest direct convolution of `direct`'s types."""
    flat = merge_dimensions(problem)
    element_bytes = direct.dtype.bytes
    lanes = direct.machine.bits // 8 // element_bytes
    allowed_seconds = _seconds_with_compiling(shared_kernel_work(problem, kernel), direct.dtype)
    if isinstance(kernel, GemmConvKernel):
        allowed_seconds += _EPILOGUE_SECONDS * problem.count(problem.result_order)
        weight_bytes = element_bytes * problem.count(problem.kernel_order)
        if weight_bytes >= _MIN_COLD_WEIGHT_BYTES:
            allowed_seconds -= _COLD_WEIGHT_SECONDS * weight_bytes
    # The search for a schedule is slow, so it is skipped if none could win by more than the estimates' error.
    if allowed_seconds <= _NEAR_PEAK_FOR_OTHERS * estimate.min_seconds(flat, "", lanes, element_bytes):
        return True
    best = next(direct_lowerings(problem, direct.machine, direct.dtype, direct.narrow))
    return allowed_seconds <= _seconds_with_compiling(best.work(problem), direct.dtype)


def _seconds_with_compiling(work: list[Work], dtype: DType) -> float:
    """Return the time of some work, with one run's share of the time to compile it."""
    stages = [Stage(times=1, work=work)]
    return cost.seconds(stages, dtype, with_memory=False) + cost.compile_seconds(stages) / USUAL_RUNS


def layout_work(problem: Problem, inner: Problem) -> list[Work]:
    """Return the transposes that bring the operands into the layouts of `inner`, and its result back."""
    return [
        *transpose_work(problem.sizes, problem.input_order, inner.input_order),
        *transpose_work(problem.sizes, problem.kernel_order, inner.kernel_order),
        *transpose_work(problem.sizes, inner.result_order, problem.result_order),
    ]


def _schedule_work(problem: Problem, schedule: Schedule, machine: Machine, dtype: DType) -> list[Work]:
    """Return the work of a schedule: its transposes, the kernel, and the sum of its partial results if it has any."""
    count = problem.count(problem.result_order)
    partial_elements = count * schedule.parts if schedule.parts > 1 else 0
    seconds = CALL_SECONDS + estimate.seconds(schedule, machine, dtype.bytes)
    generated = KernelWork(seconds, estimate.compile_seconds(schedule), partial_elements)
    work = [*layout_work(problem, schedule.problem), generated]
    if partial_elements:
        work.append(MemoryPass("copy", elements=partial_elements, row_length=count))
    return work


def unmerge_order(order: Order, problem: Problem) -> Order:
    """Expand an order of the kernel's problem, whose last spatial dimensions are merged into one, to `problem`'s axes.

    If the two dimensions of a pointwise layer are merged, (n, i0, g, c) becomes (n, i0, i1, g, c).
    """
    # Three of a tensor's axes are not spatial. A spatial axis is named by its kind and its dimension, as in "i0".
    merged_rank = len(order) - 3
    last = merged_rank - 1
    unmerged: list[str] = []
    for name in order:
        kind, number = name[0], name[1:]
        if number == str(last):
            unmerged += [f"{kind}{dimension}" for dimension in range(last, problem.conv.rank)]
        else:
            unmerged.append(name)
    return tuple(unmerged)


def _op_dimensions(order: Order) -> list[Order]:
    """Group an order's axes as the dimensions of a `stablehlo.convolution`, in which `g` shares one with the next axis.

    (n, i0, g, c) gives [(n,), (i0,), (g, c)]. A tensor that needs no transpose is then not even reshaped.
    """
    place = order.index("g")
    before = [(name,) for name in order[:place]]
    after = [(name,) for name in order[place + 2 :]]
    return [*before, order[place : place + 2], *after]


def absorb_reverse(problem: Problem, inner: Problem, kernel: NamedTensor) -> tuple[Problem, NamedTensor]:
    """Skip a `reverse` of the convolution's kernel, such as an input gradient has, by reading the taps backwards.

    Return the new inner problem and kernel. They are unchanged if there is no such op, or if it reverses anything but
    the taps of unmerged dimensions.
    """
    flipped = reversed_taps(problem, kernel)
    unmerged = {f"w{d}" for d, window in enumerate(inner.conv.windows) if window == problem.conv.windows[d]}
    if not flipped or not flipped <= unmerged:
        return inner, kernel
    return with_reversed(inner, flipped), NamedTensor(Tensor(kernel.source.value.owner.operand), kernel.sizes)


def reversed_taps(problem: Problem, kernel: NamedTensor) -> set[str]:
    """Return the axes of more than one element that the kernel's defining op reverses. They need not all be taps.

    The set is empty if that op is no `reverse`. It is also empty if the op's dimensions are not those of
    `problem.kernel_order`, as after a reshape that is still pending, since they cannot then be matched with axes.
    """
    op = kernel.source.value.owner
    dimensions = _op_dimensions(problem.kernel_order)
    if not isinstance(op, stablehlo.ReverseOp) or tuple(kernel.sizes) != problem.kernel_order:
        return set()
    if list(map(problem.count, dimensions)) != list(kernel.source.shape):
        return set()
    return {name for axis in op.dimensions for name in dimensions[axis] if problem.sizes[name] > 1}


def with_reversed(problem: Problem, taps: set[str]) -> Problem:
    """Return a problem whose windows are reversed along just these tap axes."""
    windows = tuple(replace(window, reversed=f"w{d}" in taps) for d, window in enumerate(problem.conv.windows))
    return replace(problem, conv=replace(problem.conv, windows=windows))
