"""A form: moves, then an ending. It can be priced without IR, and built."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils._control import branch
from hlopass.dialect_utils._named import Named
from hlopass.dialect_utils._tensor import Tensor
from hlopass.passes.forms.ending import Arithmetic, Ending
from hlopass.passes.forms.moves import Move
from hlopass.passes.forms.problem import Convolve, Problem, Task
from hlopass.passes.forms.products import LibraryConvolution, MatrixProduct
from hlopass.passes.forms.work import Sweep, Work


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

    moves: tuple[Move, ...]
    ending: Ending
    fallback: Form | None = None

    def __str__(self) -> str:
        return "; ".join(map(str, (*self.moves, self.ending)))

    def then(self, move: Move) -> Form:
        return replace(self, moves=(*self.moves, move))

    def problems(self, problem: Problem) -> Iterator[Problem]:
        """The problem that each move is given, and last the ending's."""
        yield problem
        for move in self.moves:
            yield (problem := move.inner(problem))

    def adds_zeros(self, problem: Problem) -> bool:
        parts = zip((*self.moves, self.ending), self.problems(problem), strict=True)
        return any(part.adds_zeros(own) for part, own in parts)  # type: ignore[attr-defined]

    def stages(self, task: Task) -> list[Stage]:
        """The work of each move and of the ending, when no NaN is met."""
        *problems, last = self.problems(task.problem)
        stages, times = [], 1
        for move, problem in zip(self.moves, problems, strict=True):
            stages.append(Stage(times, move.work(problem)))
            times *= move.trips(problem)
        work = self.ending.work(last)
        if task.operand_type != task.sum_type:
            operands = last.count(last.input_order) + last.count(last.kernel_order)
            work.append(Sweep("copy", operands, operands, operands))
        stages.append(Stage(times, work))
        around: list[Work] = []
        if task.result_type != task.sum_type:
            result = task.problem.count(task.problem.result_order)
            around.append(Sweep("copy", result, result, result))
        if needs_guard(self, task):
            inputs = task.problem.count(task.problem.input_order)
            around.append(Sweep("scan", inputs, inputs, inputs * (task.operand_type != task.sum_type)))
        return [Stage(1, around), *stages]

    def build(self, task: Task, x: Named, kernel: Named, precision: ir.Attribute | None) -> Named:
        """The result, in the task's result type."""
        if not self.fallback:
            return self._build_unguarded(task, x, kernel, precision)
        shape, result_type = task.problem.shape(task.problem.result_order), task.result_type.to_ir()
        size = ir.RankedTensorType.get([length for length in shape.values() if length != 1], result_type)

        def result_of(form: Form) -> Tensor:
            return form._build_unguarded(task, x, kernel, precision).arrange(shape).physical()[0]

        # A sum is finite only if all its terms are. If it merely overflows, the fallback is right too.
        total = x.convert(task.sum_type.to_ir()).sum(x.sizes).physical()[0].value
        finite = stablehlo.is_finite(stablehlo.abs(total) if task.sum_type.kind == "complex" else total)
        fallback = self.fallback
        return Named(branch(finite, size, lambda: result_of(self), lambda: result_of(fallback)), shape)

    def _build_unguarded(self, task: Task, x: Named, kernel: Named, precision: ir.Attribute | None) -> Named:
        arithmetic, problems = self._arithmetic(task, precision), list(self.problems(task.problem))

        def from_move(index: int) -> Convolve:
            def build(x: Named, kernel: Named) -> Named:
                if index == len(self.moves):
                    return self.ending.build(problems[index], x, kernel, arithmetic)
                return self.moves[index].build(problems[index], x, kernel, from_move(index + 1))

            return Convolve(build, task.sum_type)

        y = from_move(0)(x, kernel)
        if task.result_type.kind == "integer" and task.sum_type.kind == "float":
            # From a float, a number out of range would saturate. From an integer it wraps, as the op's sums do.
            y = y.convert(ir.IntegerType.get_signless(32))
        return y.convert(task.result_type.to_ir())

    def _arithmetic(self, task: Task, precision: ir.Attribute | None) -> Arithmetic:
        if task.operand_type.kind == "integer" and task.sum_type.kind == "float":
            precision = ir.ArrayAttr.get([stablehlo.PrecisionAttr.get("HIGHEST")] * 2)
        narrow = task.platform != "cpu" and task.operand_type.name in ("bf16", "f16") and task.sum_type.name == "f32"
        if isinstance(self.ending, LibraryConvolution):
            # The library rounds its result to the operands' type, which is right only if nothing is added later.
            adds_later = "o" in self.ending.letters or any(move.adds_results for move in self.moves)
            narrow = narrow and task.result_type == task.operand_type and not adds_later
        else:
            narrow = narrow and isinstance(self.ending, MatrixProduct)
        return Arithmetic(task.operand_type if narrow else task.sum_type, task.sum_type, precision)


def needs_guard(form: Form, task: Task) -> bool:
    return not task.fast_math and task.operand_type.kind != "integer" and form.adds_zeros(task.problem)
