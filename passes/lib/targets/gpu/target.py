"""The GPU targets: what XLA:GPU cannot run, and which forms are offered in its place.

`Gpu` serves ROCm and oneAPI, where only ops that would fail are rewritten. `Cuda` also rewrites the kinds of op for
which a gain was measured. "The library" is the platform's convolution library, such as cuDNN.

A *task* is all that the planner knows of one op, and a *prefix* is the first transforms of some forms, with the problem
that they leave. A *routine* is the way in which XLA runs an op (`cudnn_routines.py`). The *long window* is a slow one:
a kernel gradient in cuDNN's forward routine. `passes/lib/conv/target.py` says what each method is asked for.
"""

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
from hlopass.passes.lib.conv.forms.candidates import FormPrefix
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.loop_tiling import tile_for_indexing
from hlopass.passes.lib.conv.forms.lowerings.products import LibraryConvolution, ProductLowering
from hlopass.passes.lib.conv.forms.transforms.swap import SwapOperands
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.target import LIBRARY_RANK, FormCost, Target
from hlopass.passes.lib.targets.gpu import cost
from hlopass.passes.lib.targets.gpu.cudnn_routines import CudnnRoutine, cudnn_routine, stock_routine
from hlopass.passes.lib.targets.gpu.measured_gains import is_measured_for_high_rank, measured_forms
from hlopass.passes.lib.targets.gpu.neighbours import has_reversed_kernel, is_fused_int8

# The count of features that Toeplitz blocks and merged groups aim at.
_FEATURES = (32,)
# The library indexes a tensor with 32-bit integers.
_MAX_ELEMENTS = 2**31 - 1
# XLA fuses the col2im sums of all dimensions into one. With 729 terms, that took 35 s to compile.
_MAX_COL2IM_TERMS = 64
# The compute capability from which NVIDIA's matrix units multiply each type.
_MATRIX_UNITS_SINCE = {"f16": 7.0, "bf16": 8.0, "f32": 8.0}


@dataclass(frozen=True)
class Gpu(Target):
    """A GPU on which nothing was measured. Only an op that its library cannot take is rewritten."""

    matrix_types: tuple[str, ...] = tuple(_MATRIX_UNITS_SINCE)
    """The dtypes whose products run on matrix units. Float32 runs there as TF32."""

    # A NaN guard's fallback has its buffers allocated on every run, so it gets only a quarter of the memory limit.
    fallback_memory_divisor = 4

    def with_neighbours(self, task: Task, op: ir.OpView, graph: CallGraph) -> Task:
        """Record whether XLA will see a reversed kernel, and so may give the op the routine for input gradients."""
        return replace(task, reversed_kernel=has_reversed_kernel(op, graph))

    def why_refused(self, task: Task) -> str | None:
        """Return a reason if the library lacks the op's dtype, its reversed window, or an index that is large
        enough.
        """
        problem = task.problem
        for dtype in (task.operand_type, task.result_type):
            if not self._library_has(dtype) and not self._has_8bit_routine(task):
                return f"the GPU's library has no {dtype.name} convolution"
        if problem.conv.rank <= LIBRARY_RANK and stock_routine(task) is CudnnRoutine.LOOP_NEST:
            return "the GPU's library reverses a window only on both of two dimensions"
        if max(map(problem.count, problem.orders)) > _MAX_ELEMENTS:
            return "the GPU's library cannot index 2**31 elements"
        return None

    def why_left_alone(self, task: Task) -> str | None:
        """Return the reason, which is the same for every op."""
        return f"no gain has been measured on {self.platform}"

    def admits(self, task: Task, form: Form) -> bool:
        """Return False for a form whose col2im would compile slowly, or whose convolution would be a long window.

        The form of a sharded op is always admitted, since it is the only one that is offered.
        """
        lowering = form.lowering
        if not isinstance(lowering, ProductLowering) or task.sharded:
            return True
        problem = form.last_problem(task.problem)
        geometry = lowering.geometry(problem)
        col2im_taps = [f"w{d}" for d in geometry.col2im_dims]
        if geometry.count(col2im_taps) > _MAX_COL2IM_TERMS:
            return False
        if not isinstance(lowering, LibraryConvolution):
            return True
        return cudnn_routine(lowering.convolution(problem), lowering.batch_grouped) is not CudnnRoutine.LONG_WINDOW

    def wants_batch_groups(self, conv: Convolution) -> bool:
        """Return whether `conv` is a grouped kernel gradient, which gets cuDNN's routine only with batch groups."""
        return conv.groups > 1 and cudnn_routine(conv, batch_grouped=True) is CudnnRoutine.BACKWARD_FILTER

    def is_slow_with_trivial_dimensions(self, conv: Convolution) -> bool:
        """Return whether the op has more dimensions than the library takes. No other gain has been measured."""
        return conv.rank > LIBRARY_RANK

    def fallbacks(self, task: Task) -> list[Form]:
        """Return a plain library convolution for a NaN guard to fall back on, if the library runs it well."""
        prefix = FormPrefix.unreversed(task.problem)
        forms = self._adapt_to_library(task, candidates.plain_convolution(prefix, self._ranks(task, prefix)))
        return [form for form in forms if self.admits(task, form)]

    def form_cost(self, task: Task, form: Form, with_memory: bool = True) -> FormCost:
        """Return the expected time of a form. Compile time and caches are not modelled."""
        counts = cost.form_counts(task, form, self.arithmetic(task, form), self.matrix_types)
        return FormCost(cost.WEIGHTS.seconds(counts))

    def stock_seconds(self, task: Task) -> float:
        """Return the expected time of the op as it is, or infinity if it must change."""
        return math.inf if self.must_change(task) else cost.WEIGHTS.seconds(cost.stock_counts(task, self.matrix_types))

    def _forms(self, task: Task, prefix: FormPrefix) -> Iterator[Form]:
        """Yield the GPU's forms, each adapted to the library."""
        return self._adapt_to_library(task, self._untiled_forms(task, prefix))

    def _adapt_to_library(self, task: Task, forms: Iterator[Form]) -> Iterator[Form]:
        """Give each form's convolution the right kind of groups, and tile the form if a tensor is too large to
        index.
        """
        for form in forms:
            lowering = form.lowering
            if isinstance(lowering, LibraryConvolution):
                conv = lowering.convolution(form.last_problem(task.problem))
                form = replace(form, lowering=replace(lowering, batch_grouped=self.wants_batch_groups(conv)))
            yield tile_for_indexing(form, task, _MAX_ELEMENTS)

    def _untiled_forms(self, task: Task, prefix: FormPrefix) -> Iterator[Form]:
        """Yield the families of forms that suit a GPU, before they are adapted to the library."""
        conv = prefix.for_im2col().problem.conv
        # A depthwise kernel gradient was measured only as a reduction and with its groups merged. In a kernel gradient,
        # `batch` and `outputs` count the input and the output features of one of the layer's groups.
        is_depthwise_gradient = conv.is_kernel_gradient and conv.groups > 1 and conv.batch == conv.outputs == 1
        if not is_depthwise_gradient:
            yield from candidates.matrix_products(prefix.for_im2col(), _FEATURES)
        yield from candidates.elementwise(prefix.for_im2col())
        prefix = prefix.without_trivial_dimensions()
        conv = prefix.problem.conv
        ranks = self._ranks(task, prefix)
        # With groups, cuDNN was measured only on layers as they are and on groups of 32 features.
        if conv.groups == 1 or conv.rank > LIBRARY_RANK:
            yield from candidates.library_convolutions(prefix, ranks, _FEATURES)
        else:
            yield from candidates.plain_convolution(prefix, ranks)
        yield from candidates.merged_groups(prefix, ranks, _FEATURES)
        yield from candidates.sums_over_taps(prefix, ranks)
        yield from candidates.polyphase(prefix, ranks)
        if conv.is_kernel_gradient and any(window.input_dilation > 1 for window in conv.windows):
            yield from candidates.plain_convolution(prefix.then(SwapOperands()), ranks)

    def _ranks(self, task: Task, prefix: FormPrefix) -> range:
        """Return the ranks of library convolution that a form may use.

        There are none for integer operands, or if the library lacks the dtype in which the products are summed.
        """
        # A library may choose Winograd's method or an FFT, which round even whole numbers.
        in_library = task.operand_type.kind != "integer" and self._library_has(task.sum_type)
        return candidates.library_ranks(prefix.problem, LIBRARY_RANK) if in_library else range(0)

    def _library_has(self, dtype: DType) -> bool:
        """Return whether the dtype is a float of 16 or 32 bits. ROCm aborts on float64."""
        return dtype.name in ("f16", "bf16", "f32")

    def _has_8bit_routine(self, task: Task) -> bool:
        """Return whether XLA finds a routine for an op on 8-bit dtypes, which the library does not take in general."""
        return False

    def _keeps_operand_type(self, task: Task, form: Form) -> bool:
        """Return whether 16-bit operands can go to the matrix units as they are, with no loss of accuracy."""
        if task.operand_type.name not in ("bf16", "f16") or task.sum_type.name != "f32":
            return False
        # Rounding to the operands' type is right only if that is the result's, and nothing is added later.
        may_round = task.result_type == task.operand_type and not form.adds_results
        return form.lowering.multiplies_matrices and (may_round or not form.lowering.rounds_sums)


@dataclass(frozen=True)
class Cuda(Gpu):
    """An NVIDIA GPU. It also rewrites the kinds of op in `measured_gains.py`."""

    platform: str = "cuda"
    has_float64: bool = True

    def in_this_process(self, kernels: bool, vector_bits: int | None = None) -> Target:
        """Return the target with only the matrix units that the job's oldest GPU has."""
        try:
            # These are the devices of the whole job, so that all its hosts plan alike.
            oldest = min(float(getattr(device, "compute_capability", "inf")) for device in jax.devices(self.platform))
        except RuntimeError:  # This process has no backend for the platform.
            return self
        return replace(self, matrix_types=tuple(name for name, since in _MATRIX_UNITS_SINCE.items() if oldest >= since))

    def with_neighbours(self, task: Task, op: ir.OpView, graph: CallGraph) -> Task:
        """Also record whether XLA will fuse an int8 op with the conversion of its result."""
        # Sharding any axis but the batch may put a collective between the op and the conversion. `as_written` is set
        # only if the task has absorbed a pad or a slice, and so covers more than `op`.
        fused = task.sharded <= {"n"} and not task.as_written and is_fused_int8(op, graph)
        return replace(super().with_neighbours(task, op, graph), fused=fused)

    def why_never_rewritten(self, task: Task) -> str | None:
        """Return a reason for an 8-bit op that cuDNN runs as it is."""
        if self._has_8bit_routine(task) and not self.must_change(task):
            return "XLA gives it to cuDNN's routine for 8-bit numbers"
        return None

    def why_left_alone(self, task: Task) -> str | None:
        """Return a reason unless some form was measured to gain on this kind of op."""
        if measured_forms(task):
            return None
        return f"XLA gives it to cuDNN's {stock_routine(task).value}, and no faster form has been measured"

    def trusts(self, task: Task, form: Form) -> bool:
        """Return whether the form is of a kind that was measured.

        If the library refuses the op, any form will do, unless the op has more dimensions than the library takes.
        """
        if task.problem.conv.rank > LIBRARY_RANK:
            return is_measured_for_high_rank(form)
        if self.must_change(task):
            return True
        is_measured = measured_forms(task)  # This is a test on forms, or None if no form was measured to gain.
        return is_measured is not None and is_measured(form)

    def is_slow_with_trivial_dimensions(self, conv: Convolution) -> bool:
        """Also return True for an op with a parallel dimension, which was measured to be slow here.

        `Window.parallel` defines such a dimension. This restores the answer of `Target`, which `Gpu` overrides.
        """
        return Target.is_slow_with_trivial_dimensions(self, conv)

    def _library_has(self, dtype: DType) -> bool:
        """Return whether the dtype is a float of 16, 32 or 64 bits."""
        return dtype.name in ("f16", "bf16", "f32", "f64")

    def _has_8bit_routine(self, task: Task) -> bool:
        """Return whether XLA gives the op to cuDNN's forward routine, and that routine takes its 8-bit operands.

        Float8 needs a result of the same dtype, or a float of 16 or 32 bits. Int8 needs a float32 result, or an int32
        result whose conversion XLA fuses into the routine (`task.fused`).
        """
        operand = task.operand_type.name
        result = task.result_type
        is_float8 = operand in ("f8E4M3FN", "f8E5M2") and (result.name == operand or 16 <= result.bits <= 32)
        is_8bit = task.fused or (is_float8 and result.kind == "float") or (operand, result.name) == ("i8", "f32")
        return is_8bit and stock_routine(task) in (CudnnRoutine.FORWARD, CudnnRoutine.LONG_WINDOW)
