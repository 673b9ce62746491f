"""The ending that calls a generated kernel."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.numbers import NumberType
from hlopass.dialect_utils.tensor.named import Named
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.conv.forms.endings.base import Arithmetic, Ending
from hlopass.passes.conv.forms.form import Stage
from hlopass.passes.conv.problem.task import AXIS_WORDS, Order, Problem
from hlopass.passes.conv.problem.work import Generated, Sweep, Work, rearrangement
from hlopass.passes.conv.targets.cpu import cost
from hlopass.passes.conv.targets.cpu.kernels import estimate
from hlopass.passes.conv.targets.cpu.kernels.emit import Convolve
from hlopass.passes.conv.targets.cpu.kernels.nest import Nest
from hlopass.passes.conv.targets.cpu.kernels.schedules import best_nest, lanes_for, layouts, merged, vector_axes
from hlopass.passes.manager.run import USUAL_RUNS
from hlopass.passes.native.machine import Machine

# What XLA takes to call a kernel, and to start the fusions that the call keeps apart.
_CALL_SECONDS = 1e-6


@dataclass(frozen=True)
class GeneratedKernel(Ending):
    """`vector` is the kind of axis along the lanes. If a loop around it leaves no such axis, the best one is taken."""

    machine: Machine
    number: NumberType
    vector: str

    def __str__(self) -> str:
        return f"generated kernel, vectors along the {AXIS_WORDS[self.vector]}"

    def nest(self, problem: Problem) -> Nest:
        found = _nests(merged(problem), self.machine, self.number)
        return found.get(self.vector) or next(iter(found.values()))

    def work(self, problem: Problem) -> list[Work]:
        return _work(merged(problem), self.nest(problem), self.machine, self.number)

    def build(self, problem: Problem, x: Named, kernel: Named, arithmetic: Arithmetic) -> Named:
        nest = self.nest(problem)
        nest, kernel = _absorb_reverse(problem, nest, kernel)
        x_order, kernel_order, order = (_unmerged(own, problem) for own in nest.problem.orders)
        operands = [
            own.convert(self.number.to_ir()).flatten(_dimensions(axes))
            for own, axes in ((x, x_order), (kernel, kernel_order))
        ]
        shape = [nest.parts] * (nest.parts > 1) + list(map(problem.count, _dimensions(order)))
        y = Convolve(self.number.name, self.machine.bits, nest).call(operands, shape)
        return Named(y.sum([0]) if nest.parts > 1 else y, problem.shape(order))


def kernel_endings(problem: Problem, machine: Machine, number: NumberType) -> Iterator[GeneratedKernel]:
    return (GeneratedKernel(machine, number, vector) for vector in _nests(merged(problem), machine, number))


@functools.lru_cache(maxsize=1024)
def _nests(problem: Problem, machine: Machine, number: NumberType) -> dict[str, Nest]:
    """For each kind of vector its best nest, counting the transposes around it. The best of all comes first."""

    def seconds(nest: Nest) -> float:
        stages = [Stage(1, _work(problem, nest, machine, number))]
        return cost.seconds(stages, number, with_memory=False) + cost.compile_seconds(stages) / USUAL_RUNS

    found = [
        best_nest(own, vector, machine, number.bytes)
        for vector in vector_axes(problem)
        for own in layouts(problem, vector, lanes_for(problem, vector, machine, number.bytes))
    ]
    best: dict[str, Nest] = {}
    for nest in sorted(found, key=seconds):
        best.setdefault(nest.vector[0], nest)
    return best


def _work(problem: Problem, nest: Nest, machine: Machine, number: NumberType) -> list[Work]:
    (*operands, result), (*wanted, made) = problem.orders, nest.problem.orders
    work = [item for pair in zip(operands, wanted, strict=True) for item in rearrangement(problem.sizes, *pair)]
    parts = problem.count(result) * nest.parts * (nest.parts > 1)
    work.append(
        Generated(_CALL_SECONDS + estimate.seconds(nest, machine, number.bytes), estimate.compile_seconds(nest), parts)
    )
    if parts:
        work.append(Sweep("copy", parts, problem.count(result)))
    return work + rearrangement(problem.sizes, made, result)


def _unmerged(order: Order, problem: Problem) -> Order:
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


def _absorb_reverse(problem: Problem, nest: Nest, kernel: Named) -> tuple[Nest, Named]:
    """An input gradient's kernel is reversed first. The nest can read it backwards instead."""
    op = kernel.source.value.owner
    dimensions = _dimensions(problem.kernel_order)
    if not isinstance(op, stablehlo.ReverseOp) or nest.vector[0] == "w" or tuple(kernel.sizes) != problem.kernel_order:
        return nest, kernel
    if list(map(problem.count, dimensions)) != list(kernel.source.shape):
        return nest, kernel
    flipped = {name for axis in op.dimensions for name in dimensions[axis] if problem.sizes[name] > 1}
    windows = nest.problem.conv.windows
    if not flipped <= {f"w{d}" for d, window in enumerate(windows) if window == problem.conv.windows[d]}:
        return nest, kernel
    windows = tuple(replace(window, reversed=f"w{d}" in flipped) for d, window in enumerate(windows))
    own = replace(nest.problem, conv=replace(nest.problem.conv, windows=windows))
    return replace(nest, problem=own), Named(Tensor(op.operand), kernel.sizes)
