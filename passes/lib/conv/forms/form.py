"""A form: moves, then an ending. It can be priced without IR, and built."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.tensor.control import build_if_else
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic, BaseLowering
from hlopass.passes.lib.conv.forms.transforms.base import Transform, after_moves
from hlopass.passes.lib.conv.problem.task import Problem, Task
from hlopass.passes.lib.conv.problem.work import Sweep, Work


class Stage(NamedTuple):
    """Work that is done `times` times."""

    times: int
    work: list[Work]

    @property
    def kept(self) -> int:
        return sum(item.kept for item in self.work)


@dataclass(frozen=True)
class Form:
    """`fallback` takes over, at run time, when the input holds a NaN or an infinity that this form would spread."""

    moves: tuple[Transform, ...]
    ending: BaseLowering
    fallback: Form | None = None

    def __str__(self) -> str:
        return "; ".join(map(str, (*self.moves, self.ending)))

    def then(self, move: Transform) -> Form:
        return replace(self, moves=(*self.moves, move))

    def problems(self, problem: Problem) -> Iterator[Problem]:
        """The problem that each move is given, and last the ending's."""
        yield problem
        for move in self.moves:
            yield (problem := move.inner(problem))

    def last_problem(self, problem: Problem) -> Problem:
        return functools.reduce(lambda seen, move: move.inner(seen), self.moves, problem)

    def adds_zeros(self, problem: Problem) -> bool:
        parts = zip((*self.moves, self.ending), self.problems(problem), strict=True)
        return any(part.adds_zeros(seen) for part, seen in parts)  # type: ignore[attr-defined]

    @property
    def adds_results(self) -> bool:
        """Whether the ending's products give partial sums."""
        return self.ending.adds_results or any(move.adds_results for move in self.moves)

    def stages(self, task: Task) -> list[Stage]:
        """The work of each move and of the ending, when no NaN is met."""
        *problems, last = self.problems(task.problem)
        stages, times = [], 1
        for move, problem in zip(self.moves, problems, strict=True):
            stages.append(Stage(times, move.work(problem)))
            times *= move.trips(problem)
        work = self.ending.work(last)
        if task.operand_type != task.sum_type and not self.ending.counts_conversions:
            operands = last.count(last.input_order) + last.count(last.kernel_order)
            work.append(Sweep("copy", operands, operands, operands))
        stages.append(Stage(times, work))
        around: list[Work] = []
        is_stored_narrow = self.ending.counts_conversions and times == 1 and task.result_type == task.operand_type
        if task.result_type != task.sum_type and not is_stored_narrow:
            result = task.problem.count(task.problem.result_order)
            around.append(Sweep("copy", result, result, result))
        if needs_guard(self, task):
            inputs = task.problem.count(task.problem.input_order)
            around.append(Sweep("scan", inputs, inputs, inputs * (task.operand_type != task.sum_type)))
        return [Stage(1, around), *stages]

    def build(
        self, task: Task, x: NamedTensor, kernel: NamedTensor, arithmetic: Callable[[Form], Arithmetic]
    ) -> NamedTensor:
        """The result, in the task's result type. `arithmetic` gives that of this form, and of its fallback."""
        if not self.fallback:
            return self._build_unguarded(task, x, kernel, arithmetic(self))
        shape, result_type = task.problem.shape(task.problem.result_order), task.result_type.to_ir()
        size = ir.RankedTensorType.get([length for length in shape.values() if length != 1], result_type)

        def result_of(form: Form) -> Tensor:
            return form._build_unguarded(task, x, kernel, arithmetic(form)).arrange(shape).physical()[0]

        # A sum is finite only if all its terms are. If it merely overflows, the fallback is right too.
        total = x.convert(task.sum_type.to_ir()).sum(x.sizes).physical()[0].value
        finite = stablehlo.is_finite(stablehlo.abs(total) if task.sum_type.kind == "complex" else total)
        fallback = self.fallback
        return NamedTensor(build_if_else(finite, size, lambda: result_of(self), lambda: result_of(fallback)), shape)

    def _build_unguarded(self, task: Task, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        ending = functools.partial(self.ending.build, arithmetic=arithmetic)
        y = after_moves(self.moves, task.problem, ending, task.sum_type)(x, kernel)
        if task.result_type.kind == "integer" and task.sum_type.kind == "float":
            # From a float, a number out of range would saturate. From an integer it wraps, as the op's sums do.
            y = y.convert(ir.IntegerType.get_signless(32))
        return y.convert(task.result_type.to_ir())


def needs_guard(form: Form, task: Task) -> bool:
    return not task.fast_math and task.operand_type.kind != "integer" and form.adds_zeros(task.problem)
