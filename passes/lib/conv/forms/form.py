"""A form: a sequence of transforms, and then a base lowering.

A *transform*, such as tiling, leaves a simpler convolution, and the *base lowering*, such as a matmul, computes what
is left. A `Problem` is a convolution with the order of its tensors' axes, and a `Task` adds the dtypes and the options
(`problem/task.py`). The products are added up in the task's `sum_type`, which may be wider than its other dtypes.

A form has two uses that mirror each other. `stages` lists its work for a cost model, without IR, and `build` emits it.

Some forms multiply real inputs by zeros of their own, as a Toeplitz or block-diagonal kernel does. Since 0 * NaN is
NaN, they would spread a NaN to outputs that never read it. Such a form gets a *NaN guard*: a run-time test of the
input, which switches to a fallback form that adds no zeros.
"""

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
from hlopass.passes.lib.conv.forms.transforms.base import Transform, apply_transforms
from hlopass.passes.lib.conv.problem.task import Problem, Task
from hlopass.passes.lib.conv.problem.work import MemoryPass, Work


class Stage(NamedTuple):
    """The work of one part of a form, which the loops around that part repeat `times` times."""

    times: int
    work: list[Work]

    @property
    def temporary_elements(self) -> int:
        """The total size of the temporaries of one repetition."""
        return sum(item.temporary_elements for item in self.work)


@dataclass(frozen=True)
class Form:
    """One way to compute a convolution. `str` of a form describes it in remarks."""

    transforms: tuple[Transform, ...]
    """The outermost comes first."""
    lowering: BaseLowering
    fallback: Form | None = None
    """The form that takes over at run time when the input holds a NaN or an infinity. None means no guard."""

    def __str__(self) -> str:
        return "; ".join(map(str, (*self.transforms, self.lowering)))

    def then(self, transform: Transform) -> Form:
        """Return the form with one more transform, innermost, just before the base lowering."""
        return replace(self, transforms=(*self.transforms, transform))

    def problems(self, problem: Problem) -> Iterator[Problem]:
        """Yield the problem that each transform is given, and last the one that the base lowering is given."""
        yield problem
        for transform in self.transforms:
            problem = transform.inner(problem)
            yield problem

    def last_problem(self, problem: Problem) -> Problem:
        """Return the problem that the transforms leave for the base lowering."""
        for transform in self.transforms:
            problem = transform.inner(problem)
        return problem

    def adds_zeros(self, problem: Problem) -> bool:
        """Return whether any part of the form multiplies real inputs by zeros of its own."""
        parts = zip((*self.transforms, self.lowering), self.problems(problem), strict=True)
        return any(part.adds_zeros(given) for part, given in parts)  # type: ignore[attr-defined]

    @property
    def adds_results(self) -> bool:
        """Whether the base lowering's products give partial sums, which later ops add up."""
        return self.lowering.adds_results or any(transform.adds_results for transform in self.transforms)

    def stages(self, task: Task) -> list[Stage]:
        """Return the form's work when the input is finite.

        The first stage is the work around the whole form. One for each transform follows, and the base lowering's last.
        """
        *problems, last = self.problems(task.problem)
        stages = []
        times = 1
        for transform, problem in zip(self.transforms, problems, strict=True):
            stages.append(Stage(times, transform.work(problem)))
            times *= transform.trips(problem)

        work = self.lowering.work(last)
        converts_operands = task.operand_type != task.sum_type
        if converts_operands and not self.lowering.counts_conversions:
            operands = last.count(last.input_order) + last.count(last.kernel_order)
            work.append(MemoryPass("copy", operands, row_length=operands, temporary_elements=operands))
        stages.append(Stage(times, work))

        around: list[Work] = []
        # The sums must be converted to the result's dtype. A lowering that `counts_conversions` has counted that
        # already, but only if it is in no loop, and the result has the operands' dtype.
        is_counted = self.lowering.counts_conversions and times == 1 and task.result_type == task.operand_type
        if task.result_type != task.sum_type and not is_counted:
            result = task.problem.count(task.problem.result_order)
            around.append(MemoryPass("copy", result, row_length=result, temporary_elements=result))
        if needs_guard(self, task):
            inputs = task.problem.count(task.problem.input_order)
            # The guard sums the input in `sum_type`, so it needs a converted copy if the operands have another type.
            converted = inputs if converts_operands else 0
            around.append(MemoryPass("scan", inputs, row_length=inputs, temporary_elements=converted))
        return [Stage(1, around), *stages]

    def build(
        self, task: Task, x: NamedTensor, kernel: NamedTensor, arithmetic: Callable[[Form], Arithmetic]
    ) -> NamedTensor:
        """Build the form, under its NaN guard if it has a fallback, and return the result in the task's result dtype.

        `arithmetic` is a function of a form, because the fallback may need another arithmetic than this form.
        """
        if not self.fallback:
            return self._build_unguarded(task, x, kernel, arithmetic(self))
        shape = task.problem.shape(task.problem.result_order)
        # The branches return plain tensors. `physical()` gives one, without the axes of size 1, and the axes' names.
        lengths = [length for length in shape.values() if length != 1]
        branch_type = ir.RankedTensorType.get(lengths, task.result_type.to_ir())

        def result_of(form: Form) -> Tensor:
            return form._build_unguarded(task, x, kernel, arithmetic(form)).arrange(shape).physical()[0]

        # A sum is finite only if all its terms are. If it merely overflows, the fallback is right too.
        total = x.convert(task.sum_type.to_ir()).sum(x.sizes).physical()[0].value
        is_finite = stablehlo.is_finite(stablehlo.abs(total) if task.sum_type.kind == "complex" else total)
        fallback = self.fallback
        return NamedTensor(
            build_if_else(is_finite, branch_type, lambda: result_of(self), lambda: result_of(fallback)), shape
        )

    def _build_unguarded(self, task: Task, x: NamedTensor, kernel: NamedTensor, arithmetic: Arithmetic) -> NamedTensor:
        """Build the transforms and the base lowering, and convert the sums to the result's dtype."""
        build_lowering = functools.partial(self.lowering.build, arithmetic=arithmetic)
        y = apply_transforms(self.transforms, task.problem, build_lowering, task.sum_type)(x, kernel)
        if task.result_type.kind == "integer" and task.sum_type.kind == "float":
            # From a float, a value out of range would saturate. From an integer it wraps, as the op's own sums do.
            y = y.convert(ir.IntegerType.get_signless(32))
        return y.convert(task.result_type.to_ir())


def needs_guard(form: Form, task: Task) -> bool:
    """Return whether the form needs a NaN guard. Integers have no NaN, and `fast_math` lets a NaN spread."""
    return not task.fast_math and task.operand_type.kind != "integer" and form.adds_zeros(task.problem)
