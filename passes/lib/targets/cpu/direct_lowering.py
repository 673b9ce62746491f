"""The ending that calls a generated kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.named import Named
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.form import Stage
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.problem.task import AXIS_WORDS, Order, Problem
from hlopass.passes.lib.conv.problem.work import Generated, Sweep, Work, rearrangement
from hlopass.passes.lib.cpu.kernels.direct import estimate
from hlopass.passes.lib.cpu.kernels.direct.kernel import DirectConvKernel
from hlopass.passes.lib.cpu.kernels.direct.schedule import Schedule
from hlopass.passes.lib.cpu.kernels.direct.search import (
    best_schedule,
    candidate_layouts,
    lanes_for,
    merge_dimensions,
    vector_axes,
)
from hlopass.passes.lib.cpu.kernels.direct.store import can_store_16_bit
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import CALL_SECONDS
from hlopass.passes.lib.cpu.runtime.description import Kernel
from hlopass.passes.lib.manager.run import USUAL_RUNS
from hlopass.passes.lib.targets.cpu import cost

_LEAST_COMPILE_SECONDS = 0.02
# To read or write a byte that is in no near cache.
BYTE_SECONDS = 2e-11
# A nest within this factor of the multiply-add peak ends the search: a better one would be within the estimate's error.
_NEAR_PEAK = 1.2


@dataclass(frozen=True)
class GeneratedKernel(BaseLowering):
    """`vector` is the kind of axis along the lanes. If a loop around it leaves no such axis, the best one is taken."""

    machine: Machine
    dtype: DType
    vector: str
    narrow: str = ""
    """The type of the operands, if it is narrower than `number`."""

    counts_conversions = True

    def __str__(self) -> str:
        return f"generated kernel, vectors along the {AXIS_WORDS[self.vector]}"

    def schedule(self, problem: Problem) -> Schedule:
        arguments = merge_dimensions(problem), self.machine, self.dtype
        best = cast(Schedule, _fastest(*arguments, ""))
        return best if best.vector_axis[0] == self.vector else _fastest(*arguments, self.vector) or best

    def is_near_peak(self, problem: Problem) -> bool:
        """Whether it has half of the peak, but for a pass over memory. No copies around a product can then pay."""
        nest, size = self.schedule(problem), self.dtype.bytes
        seconds = cost.seconds([Stage(1, self.work(problem))], self.dtype, with_memory=False)
        copying = size * sum(map(problem.count, problem.orders)) * BYTE_SECONDS
        return seconds - copying < 2 * estimate.min_seconds(nest.problem, "", self.machine.bits // 8 // size, size)

    def work(self, problem: Problem) -> list[Work]:
        nest = self.schedule(problem)
        is_direct = *self._read_directly(nest), self.machine.can_load(self.narrow) and can_store_16_bit(nest)
        sizes = (problem.count(order) for order, direct in zip(problem.orders, is_direct, strict=True) if not direct)
        copies = [Sweep("copy", size, size, size) for size in sizes] if self.narrow else []
        return [*_work(merge_dimensions(problem), nest, self.machine, self.dtype), *copies]

    def build(self, problem: Problem, x: Named, kernel: Named, arithmetic: Arithmetic) -> Named:
        nest = self.schedule(problem)
        inner, kernel = (
            absorb_reverse(problem, nest.problem, kernel) if nest.vector_axis[0] != "w" else (nest.problem, kernel)
        )
        pairs = zip((x, kernel), self._read_directly(nest), strict=True)
        operands = [tensor if is_direct else tensor.convert(self.dtype.to_ir()) for tensor, is_direct in pairs]
        call = DirectConvKernel(self.dtype.name, self.machine.bits, replace(nest, problem=inner))
        return build_kernel(call, problem, inner, operands, nest.parts)

    def _read_directly(self, nest: Schedule) -> list[bool]:
        """For each operand, whether the nest widens it at the load. A layer's few weights are not worth that."""
        may_load = (
            self.machine.can_load(self.narrow),
            self.machine.can_load(self.narrow) and nest.problem.is_kernel_gradient,
        )
        return [may and nest.has_whole_vectors(role) for role, may in enumerate(may_load)]


def build_kernel(
    kernel: Kernel, problem: Problem, inner: Problem, operands: Sequence[Named | Tensor], parts: int
) -> Named:
    """`inner` is `problem` as the kernel sees it. The result is the sum of its `parts`."""
    *orders, order = (unmerged(inner_order, problem) for inner_order in inner.orders)
    pairs = zip(operands, orders, strict=True)
    tensors = [tensor.flatten(_dimensions(axes)) if isinstance(tensor, Named) else tensor for tensor, axes in pairs]
    y = kernel.call(tensors, [parts] * (parts > 1) + list(map(problem.count, _dimensions(order))))
    return Named(y.sum([0]) if parts > 1 else y, problem.shape(order))


def kernel_endings(problem: Problem, machine: Machine, number: DType, narrow: str = "") -> Iterator[GeneratedKernel]:
    """One for each kind of vector. The best comes first, and the others are not searched for until they are needed."""
    flat = merge_dimensions(problem)
    yield (
        best := GeneratedKernel(
            machine, number, cast(Schedule, _fastest(flat, machine, number, "")).vector_axis[0], narrow
        )
    )
    for kind in (name[0] for name in vector_axes(flat)):
        if kind != best.vector and _fastest(flat, machine, number, kind):
            yield replace(best, vector=kind)


@functools.lru_cache(maxsize=4096)
def _fastest(problem: Problem, machine: Machine, number: DType, kind: str) -> Schedule | None:
    """The best nest with this kind of vector, or with any if `kind` is empty. The transposes around it count."""

    def seconds(work: list[Work]) -> float:
        stages = [Stage(1, work)]
        return cost.seconds(stages, number, with_memory=False) + cost.compile_seconds(stages) / USUAL_RUNS

    candidates = [
        (
            seconds(transposes(problem, arranged)),
            estimate.min_seconds(arranged, vector, lanes, number.bytes),
            arranged,
            vector,
        )
        for vector in vector_axes(problem)
        if vector.startswith(kind)
        for lanes in [lanes_for(problem, vector, machine, number.bytes)]
        for arranged in candidate_layouts(problem, vector, lanes)
    ]
    best, least = None, math.inf
    for moving, computing, arranged, vector in sorted(candidates, key=lambda each: each[0] + each[1]):
        if moving + _NEAR_PEAK * computing + _LEAST_COMPILE_SECONDS / USUAL_RUNS < least:
            nest = best_schedule(arranged, vector, machine, number.bytes)
            if (found := seconds(_work(problem, nest, machine, number))) < least:
                best, least = nest, found
    return best


def transposes(problem: Problem, inner: Problem) -> list[Work]:
    (*operands, result), (*wanted, made) = problem.orders, inner.orders
    pairs = *zip(operands, wanted, strict=True), (made, result)
    return [item for pair in pairs for item in rearrangement(problem.sizes, *pair)]


def _work(problem: Problem, nest: Schedule, machine: Machine, number: DType) -> list[Work]:
    count = problem.count(problem.result_order)
    parts = count * nest.parts * (nest.parts > 1)
    seconds = CALL_SECONDS + estimate.seconds(nest, machine, number.bytes)
    work = [*transposes(problem, nest.problem), Generated(seconds, estimate.compile_seconds(nest), parts)]
    return [*work, Sweep("copy", parts, count)] if parts else work


def unmerged(order: Order, problem: Problem) -> Order:
    """The order for `problem` that is `order` for the problem with its last dimensions merged."""
    last = len(order) - 4
    return tuple(
        part
        for name in order
        for part in ([f"{name[0]}{d}" for d in range(last, problem.conv.rank)] if name[1:] == str(last) else [name])
    )


def _dimensions(order: Order) -> list[Order]:
    """As an op has them, so that a tensor that is not rearranged is not even reshaped."""
    place = order.index("g")
    return [*zip(order[:place]), order[place : place + 2], *zip(order[place + 2 :])]


def absorb_reverse(problem: Problem, inner: Problem, kernel: Named) -> tuple[Problem, Named]:
    """An input gradient's kernel is reversed first. A generated kernel can read it backwards instead."""
    flipped = reversed_taps(problem, kernel)
    whole = {f"w{d}" for d, window in enumerate(inner.conv.windows) if window == problem.conv.windows[d]}
    if not flipped or not flipped <= whole:
        return inner, kernel
    return with_reversed(inner, flipped), Named(Tensor(kernel.source.value.owner.operand), kernel.sizes)


def reversed_taps(problem: Problem, kernel: Named) -> set[str]:
    """The long axes along which the op that makes the kernel reverses it. Empty for any other op."""
    op, dimensions = kernel.source.value.owner, _dimensions(problem.kernel_order)
    if not isinstance(op, stablehlo.ReverseOp) or tuple(kernel.sizes) != problem.kernel_order:
        return set()
    if list(map(problem.count, dimensions)) != list(kernel.source.shape):
        return set()
    return {name for axis in op.dimensions for name in dimensions[axis] if problem.sizes[name] > 1}


def with_reversed(problem: Problem, taps: set[str]) -> Problem:
    windows = tuple(replace(window, reversed=f"w{d}" in taps) for d, window in enumerate(problem.conv.windows))
    return replace(problem, conv=replace(problem.conv, windows=windows))
