"""The base lowering that computes a convolution with a generated direct convolution kernel.

A form ends in a *base lowering*, which computes what its transforms have left. This one searches for the kernel's
schedule, tells the planner what it costs, and builds the custom call with the transposes around it. The kernels
themselves are in `passes/lib/cpu/kernels/direct/`.

Axes have the planner's names: `n` is the batch, `g` the groups, `c` and `f` the input and output features, and `i0`,
`w0` and `o0` the input positions, taps and output positions of spatial dimension 0. An *order* lists a tensor's axes
from major to minor. An axis's *kind* is its first letter.

A *schedule* (`kernels/direct/schedule.py`) is the kernel's loop nest: its layouts, its vectorised axis and its tiles.
"Kernel" means the generated code, except beside the input `x` or in `kernel_order`, where it is the second operand.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.forms.form import Stage
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.problem.task import AXIS_WORDS, Problem
from hlopass.passes.lib.conv.problem.work import MemoryPass, Work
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
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.manager.run import USUAL_RUNS
from hlopass.passes.lib.targets.cpu import cost
from hlopass.passes.lib.targets.cpu.kernel_calls import absorb_reverse, build_kernel_call, call_work, layout_work

# No kernel compiles faster than this.
_MIN_COMPILE_SECONDS = 0.02
# The time to read or write a byte that is in no near cache.
BYTE_SECONDS = 2e-11
# A schedule within this factor of the multiply-add peak ends the search, since a better one would be within the
# estimate's error.
_NEAR_PEAK = 1.2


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

    seconds = functools.partial(seconds_with_compiling, dtype=dtype)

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


def seconds_with_compiling(work: list[Work], dtype: DType) -> float:
    """Return the time of some work, with one run's share of the time to compile it."""
    stages = [Stage(times=1, work=work)]
    return cost.seconds(stages, dtype, with_memory=False) + cost.compile_seconds(stages) / USUAL_RUNS


def _schedule_work(problem: Problem, schedule: Schedule, machine: Machine, dtype: DType) -> list[Work]:
    """Return the work of a schedule: its transposes, the kernel, and the sum of its partial results if it has any."""
    seconds = estimate.seconds(schedule, machine, dtype.bytes)
    return call_work(problem, schedule.problem, seconds, estimate.compile_seconds(schedule), schedule.parts)
