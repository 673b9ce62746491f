"""What XLA:GPU runs well."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from hlopass.dialect_utils.ir.numbers import NumberType
from hlopass.passes.conv.forms import candidates
from hlopass.passes.conv.forms.candidates import Start
from hlopass.passes.conv.forms.cutting import indexable
from hlopass.passes.conv.forms.form import Form
from hlopass.passes.conv.problem.task import Task
from hlopass.passes.conv.targets.gpu import cost
from hlopass.passes.conv.targets.target import LIBRARY_RANK, Price, Target

_FEATURES = (32,)
_MOST_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class Cuda(Target):
    platform: str = "cuda"

    def why_refused(self, task: Task) -> str | None:
        problem = task.problem
        for number in (task.operand_type, task.result_type):
            if not self._library_has(number):
                return f"the GPU's library has no {number.name} convolution"
        if len({window.reversed for window in problem.conv.windows}) > 1:
            return "the GPU's library cannot reverse only some dimensions of a window"
        if max(map(problem.count, problem.orders)) > _MOST_ELEMENTS:
            return "the GPU's library cannot index 2**31 elements"
        return None

    def why_left_alone(self, task: Task) -> str | None:
        return None if cost.has_measured_gain(task) else "no gain has been measured on GPU for this kind of convolution"

    def price(self, task: Task, form: Form, with_memory: bool = True) -> Price:
        return Price(cost.WEIGHTS.seconds(cost.form_counts(task, form)))

    def stock_seconds(self, task: Task) -> float:
        return math.inf if self.must_change(task) else cost.WEIGHTS.seconds(cost.stock_counts(task))

    def _forms(self, task: Task, start: Start) -> Iterator[Form]:
        return (indexable(form, task, _MOST_ELEMENTS) for form in self._whole_forms(task, start))

    def _whole_forms(self, task: Task, start: Start) -> Iterator[Form]:
        conv = start.for_taps_in().problem.conv
        # A depthwise kernel gradient was measured only as a reduction and with its groups merged.
        if not (conv.is_kernel_gradient and conv.batch == conv.outputs == 1 < conv.groups):
            yield from candidates.matrix_products(start.for_taps_in(), _FEATURES)
        yield from candidates.elementwise(start.for_taps_in())
        start = start.without_trivial_dimensions()
        # A library may choose Winograd's method or an FFT, which round even whole numbers.
        in_library = task.operand_type.kind != "integer" and self._library_has(task.sum_type)
        ranks = candidates.library_ranks(start.problem, LIBRARY_RANK) if in_library else ()
        # cuDNN was measured on groups of 32 features only.
        if start.problem.conv.groups == 1:
            yield from candidates.library_convolutions(start, ranks, _FEATURES)
        yield from candidates.merged_groups(start, ranks, _FEATURES)
        yield from candidates.sums_over_taps(start, ranks)
        yield from candidates.dense_phases(start, ranks)

    def _library_has(self, number: NumberType) -> bool:
        return number.kind == "complex" or number.name in ("f16", "bf16", "f32", "f64")

    def _multiplies_narrow(self, task: Task, form: Form) -> bool:
        if task.operand_type.name not in ("bf16", "f16") or task.sum_type.name != "f32":
            return False
        # Rounding to the operands' type is right only if that is the result's, and nothing is added later.
        may_round = task.result_type == task.operand_type and not form.adds_results
        return form.ending.multiplies_matrices and (may_round or not form.ending.rounds_sums)
