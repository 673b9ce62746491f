"""What XLA:GPU runs well."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
from jax.extend.mlir import ir

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.passes.lib.conv.forms import candidates
from hlopass.passes.lib.conv.forms.candidates import Start
from hlopass.passes.lib.conv.forms.cutting import indexable
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.products import LibraryConvolution, Product
from hlopass.passes.lib.conv.forms.transforms.swap import Swap
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.target import LIBRARY_RANK, Price, Target
from hlopass.passes.lib.targets.gpu import cost
from hlopass.passes.lib.targets.gpu.evidence import is_measured_for_high_rank, measured_forms
from hlopass.passes.lib.targets.gpu.neighbours import has_reversed_kernel, is_fused_int8
from hlopass.passes.lib.targets.gpu.routes import CudnnRoutine, route, stock_route

_FEATURES = (32,)
_MOST_ELEMENTS = 2**31 - 1
# XLA fuses the sums after taps out on all dimensions into one. With 729 terms, that took 35 s to compile.
_MOST_FOLDED = 64
# The compute capability from which NVIDIA's matrix units multiply each type.
_MATRIX_UNITS_SINCE = {"f16": 7.0, "bf16": 8.0, "f32": 8.0}


@dataclass(frozen=True)
class Gpu(Target):
    """A GPU on which nothing was measured. Only an op that its library cannot take is rewritten."""

    matrix_types: tuple[str, ...] = tuple(_MATRIX_UNITS_SINCE)
    """The types whose products run on matrix units: float32 as TF32."""

    fallback_share = 4

    def with_neighbours(self, task: Task, op: ir.OpView, graph: CallGraph) -> Task:
        return replace(task, reversed_kernel=has_reversed_kernel(op, graph))

    def why_refused(self, task: Task) -> str | None:
        problem = task.problem
        for number in (task.operand_type, task.result_type):
            if not self._library_has(number) and not self._has_narrow_routine(task):
                return f"the GPU's library has no {number.name} convolution"
        if problem.conv.rank <= LIBRARY_RANK and stock_route(task) is CudnnRoutine.LOOP_NEST:
            return "the GPU's library reverses a window only on both of two dimensions"
        if max(map(problem.count, problem.orders)) > _MOST_ELEMENTS:
            return "the GPU's library cannot index 2**31 elements"
        return None

    def why_left_alone(self, task: Task) -> str | None:
        return f"no gain has been measured on {self.platform}"

    def admits(self, task: Task, form: Form) -> bool:
        if not isinstance(ending := form.ending, Product) or task.sharded:
            return True
        problem = form.last_problem(task.problem)
        geometry = ending.geometry(problem)
        if geometry.count([f"w{d}" for d in geometry.outs]) > _MOST_FOLDED:
            return False
        if not isinstance(ending, LibraryConvolution):
            return True
        return route(ending.convolution(problem), ending.batch_grouped) is not CudnnRoutine.LONG_WINDOW

    def wants_batch_groups(self, conv: Convolution) -> bool:
        return conv.groups > 1 and route(conv, batch_grouped=True) is CudnnRoutine.BACKWARD_FILTER

    def is_slow_with_trivial_dimensions(self, conv: Convolution) -> bool:
        return conv.rank > LIBRARY_RANK

    def fallbacks(self, task: Task) -> list[Form]:
        start = Start.unreversed(task.problem)
        forms = self._finished(task, candidates.plain_convolution(start, self._ranks(task, start)))
        return [form for form in forms if self.admits(task, form)]

    def price(self, task: Task, form: Form, with_memory: bool = True) -> Price:
        counts = cost.form_counts(task, form, self.arithmetic(task, form), self.matrix_types)
        return Price(cost.WEIGHTS.seconds(counts))

    def stock_seconds(self, task: Task) -> float:
        return math.inf if self.must_change(task) else cost.WEIGHTS.seconds(cost.stock_counts(task, self.matrix_types))

    def _forms(self, task: Task, start: Start) -> Iterator[Form]:
        return self._finished(task, self._whole_forms(task, start))

    def _finished(self, task: Task, forms: Iterator[Form]) -> Iterator[Form]:
        for form in forms:
            if isinstance(ending := form.ending, LibraryConvolution):
                conv = ending.convolution(form.last_problem(task.problem))
                form = replace(form, ending=replace(ending, batch_grouped=self.wants_batch_groups(conv)))
            yield indexable(form, task, _MOST_ELEMENTS)

    def _whole_forms(self, task: Task, start: Start) -> Iterator[Form]:
        conv = start.for_taps_in().problem.conv
        # A depthwise kernel gradient was measured only as a reduction and with its groups merged.
        if not (conv.is_kernel_gradient and conv.batch == conv.outputs == 1 < conv.groups):
            yield from candidates.matrix_products(start.for_taps_in(), _FEATURES)
        yield from candidates.elementwise(start.for_taps_in())
        start = start.without_trivial_dimensions()
        conv, ranks = start.problem.conv, self._ranks(task, start)
        # With groups, cuDNN was measured only on layers as they are and on groups of 32 features.
        if conv.groups == 1 or conv.rank > LIBRARY_RANK:
            yield from candidates.library_convolutions(start, ranks, _FEATURES)
        else:
            yield from candidates.plain_convolution(start, ranks)
        yield from candidates.merged_groups(start, ranks, _FEATURES)
        yield from candidates.sums_over_taps(start, ranks)
        yield from candidates.dense_phases(start, ranks)
        if conv.is_kernel_gradient and any(window.input_dilation > 1 for window in conv.windows):
            yield from candidates.plain_convolution(start.then(Swap()), ranks)

    def _ranks(self, task: Task, start: Start) -> range:
        # A library may choose Winograd's method or an FFT, which round even whole numbers.
        in_library = task.operand_type.kind != "integer" and self._library_has(task.sum_type)
        return candidates.library_ranks(start.problem, LIBRARY_RANK) if in_library else range(0)

    def _library_has(self, number: DType) -> bool:
        return number.name in ("f16", "bf16", "f32")

    def _has_narrow_routine(self, task: Task) -> bool:
        """Whether XLA finds a routine for an op on types that the library does not take in general."""
        return False

    def _multiplies_narrow(self, task: Task, form: Form) -> bool:
        if task.operand_type.name not in ("bf16", "f16") or task.sum_type.name != "f32":
            return False
        # Rounding to the operands' type is right only if that is the result's, and nothing is added later.
        may_round = task.result_type == task.operand_type and not form.adds_results
        return form.ending.multiplies_matrices and (may_round or not form.ending.rounds_sums)


@dataclass(frozen=True)
class Cuda(Gpu):
    platform: str = "cuda"
    has_float64: bool = True

    def in_this_process(self, kernels: bool, vector_bits: int | None = None) -> Target:
        try:
            # Of the whole job, so that all its hosts plan alike.
            oldest = min(float(getattr(device, "compute_capability", "inf")) for device in jax.devices(self.platform))
        except RuntimeError:
            return self
        return replace(self, matrix_types=tuple(name for name, since in _MATRIX_UNITS_SINCE.items() if oldest >= since))

    def with_neighbours(self, task: Task, op: ir.OpView, graph: CallGraph) -> Task:
        # Any other cut may put a collective between the op and the conversion.
        fused = task.sharded <= {"n"} and not task.as_written and is_fused_int8(op, graph)
        return replace(super().with_neighbours(task, op, graph), fused=fused)

    def why_kept(self, task: Task) -> str | None:
        if self._has_narrow_routine(task) and not self.must_change(task):
            return "XLA gives it to cuDNN's routine for 8-bit numbers"
        return None

    def why_left_alone(self, task: Task) -> str | None:
        if measured_forms(task):
            return None
        return f"XLA gives it to cuDNN's {stock_route(task).value}, and no faster form has been measured"

    def trusts(self, task: Task, form: Form) -> bool:
        if task.problem.conv.rank > LIBRARY_RANK:
            return is_measured_for_high_rank(form)
        return self.must_change(task) or bool((is_measured := measured_forms(task)) and is_measured(form))

    def is_slow_with_trivial_dimensions(self, conv: Convolution) -> bool:
        return Target.is_slow_with_trivial_dimensions(self, conv)

    def _library_has(self, number: DType) -> bool:
        return number.name in ("f16", "bf16", "f32", "f64")

    def _has_narrow_routine(self, task: Task) -> bool:
        operand, result = task.operand_type.name, task.result_type
        is_float8 = operand in ("f8E4M3FN", "f8E5M2") and (result.name == operand or 16 <= result.bits <= 32)
        is_narrow = task.fused or (is_float8 and result.kind == "float") or (operand, result.name) == ("i8", "f32")
        return is_narrow and stock_route(task) in (CudnnRoutine.FORWARD, CudnnRoutine.LONG_WINDOW)
