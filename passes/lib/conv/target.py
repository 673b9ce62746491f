"""The interface between the convolution planner and a platform.

The planner and the passes never name a platform. They ask a `Target` which ops it cannot run, which forms it offers,
what those cost, and in which arithmetic they run. The subclasses are in `passes/lib/targets/`.

A `Task` (`problem/task.py`) is all that the planner knows of one op: its shapes, layouts, dtypes and options. A
`FormPrefix` (`forms/candidates.py`) is the first transforms of some forms, with the problem that they leave.

A form *adds zeros* if it multiplies real inputs by zeros of its own, which would spread a NaN or an infinity. A *NaN
guard* tests for those at run time, and then switches to a *fallback*, a form that adds none.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms import candidates
from hlopass.passes.lib.conv.forms.candidates import FormPrefix
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic
from hlopass.passes.lib.conv.problem.task import FULL_PRECISION, Precision, Task, layer_features
from hlopass.passes.lib.manager.run import Run

# The most spatial dimensions that the convolution libraries of CPUs and GPUs take.
LIBRARY_RANK = 3
# With fewer features on either side, a library may well keep a layer off the matrix unit, and so in full float32.
_MIN_MATRIX_UNIT_FEATURES = 16

# Adjusts the ops of a form once they are built. It takes the task, the form's result and the form's operands, and
# returns the value to use in place of that result.
Postprocessor = Callable[[Task, ir.Value, Collection[ir.Value]], ir.Value]
# Builds a tensor with the same elements, which XLA stores and does not fuse with its neighbours.
FusionBarrier = Callable[[Tensor], Tensor]
# Takes an op, its task and the expected gain of a form. It returns why the form must not be built, or None. If it
# returns None, the caller must build the form, since the check may already have counted its saving.
ProfitabilityCheck = Callable[[ir.OpView, Task, float], str | None]


class FormCost(NamedTuple):
    """A cost model's estimate for one form."""

    seconds: float
    """The time of one run."""
    compile_seconds: float = 0.0
    """The time to compile the form, which the planner spreads over the expected number of runs."""
    memory_pressure_seconds: float = 0.0
    """The time that the form's temporaries are expected to cost the program around it, in each run."""


@dataclass(frozen=True)
class Target(ABC):
    """A platform, as the planner sees it. It is frozen, because the planner's caches are keyed by it."""

    platform: str
    """JAX's name for the platform."""
    default_precision: str = "float16"
    """A dtype with as many digits as the platform's float32 products keep by default. TF32 has those of float16."""
    has_float64: bool = False
    """Whether all of its devices compute in float64, and can sum that across devices."""

    min_gain: ClassVar[float] = 1.5
    """The smallest expected speedup that is acted on. It covers the cost model's errors: see docs/benchmarks.md."""
    max_timed_forms: ClassVar[int] = 3
    """How many forms tuning times. XLA:GPU times its library's algorithms for each one, which can take 20 s."""
    library_rank: ClassVar[float] = LIBRARY_RANK
    """The most spatial dimensions that the platform runs well. It is infinite if there is no limit."""
    needs_tuning: ClassVar[bool] = False
    """Whether the cost model is too rough to act on, so that only timing may pick a form."""
    is_native: ClassVar[bool] = False
    """Whether the target offers generated kernels."""
    rewrites_windows: ClassVar[bool] = False
    """Whether the platform's compiler is slow on pooling, sliding windows and sums of 16-bit floats."""
    may_misread_crops: ClassVar[bool] = False
    """Whether some version of the platform's compiler gets a convolution with negative padding wrong."""
    fallback_memory_divisor: ClassVar[int] = 1
    """A NaN guard's fallback is tiled to fit into the memory limit divided by this, since its buffers are allocated
    even on runs that do not use it.
    """

    def in_this_process(self, kernels: bool, vector_bits: int | None = None) -> Target:
        """Return the target for a module that this process will compile itself.

        That target knows what the local devices can do. With `kernels` it may offer generated kernels, with vectors of
        `vector_bits` bits; None stands for this machine's width.
        """
        return self

    def with_neighbours(self, task: Task, op: ir.OpView, graph: CallGraph) -> Task:
        """Return `task`, completed with the facts about the ops around `op` that matter on this platform.

        Examples are that XLA:GPU will see a reversed kernel, or that the input comes from a ReLU, whose zeros a
        generated kernel can skip.
        """
        return task

    def why_refused(self, task: Task) -> str | None:
        """Return why the platform's library has no algorithm for the op, apart from its rank, or None if it has one."""
        return None

    def must_change(self, task: Task) -> bool:
        """Return whether the platform cannot run the op, or has nothing but a naive loop nest for it."""
        return task.problem.conv.rank > self.library_rank or self.why_refused(task) is not None

    def why_never_rewritten(self, task: Task) -> str | None:
        """Return why the op stays as it is even under `tune=True`, or None if it may be rewritten."""
        return None

    @abstractmethod
    def why_left_alone(self, task: Task) -> str | None:
        """Return why the cost model is not consulted for an op that need not change, or None if it is.

        Tuning may still find a faster form for such an op.
        """

    def trusts(self, task: Task, form: Form) -> bool:
        """Return whether the form may be chosen by the cost model alone, with no tuning."""
        return True

    def admits(self, task: Task, form: Form) -> bool:
        """Return False for a form that must never be used, because the platform's compiler would handle it badly."""
        return True

    def wants_batch_groups(self, conv: Convolution) -> bool:
        """Return whether a new op for `conv` should have its groups in the batch, and not in the features."""
        return False

    def is_clear_gain(self, form: Form, gain: float) -> bool:
        """Return whether an expected speedup of `gain` is large enough to rewrite the op into `form`."""
        return gain >= self.min_gain

    def is_slow_with_trivial_dimensions(self, conv: Convolution) -> bool:
        """Return whether XLA is known to run `conv` faster once the dimensions that do no work are removed."""
        return conv.rank > LIBRARY_RANK or any(window.parallel() for window in conv.windows)

    def is_faster_than_groups(self, conv: Convolution, dtype: DType) -> bool:
        """Return whether `conv` runs faster as it is than with its parallel dimensions turned into groups.

        Along a *parallel* dimension each output reads just one input and one tap of its own (see `Window.parallel`).
        """
        return False

    def forms(self, task: Task, only_likely: bool = False) -> list[Form]:
        """Return the candidate forms for a task, which must read some of its input and not just padding.

        At least one of these and the `fallbacks` adds no zeros, and so needs no NaN guard. With `only_likely`, forms
        that the cost model would not choose may be missing, which saves planning time.
        """
        prefix = FormPrefix.unreversed(task.problem)
        if task.sharded:
            # XLA has yet to partition this op, so it gets the one form that keeps its sharded axes.
            in_library = self._library_has(task.sum_type) and task.operand_type.kind != "integer"
            return [candidates.keeping_shards(prefix, task.sharded, in_library=in_library)]
        constant = list(candidates.for_constant_kernel(prefix, task))
        if candidates.extracts_patches(task):
            # Extracting patches is a copy, which any product would round at an accelerator's default precision.
            # So only the first form for a one-hot kernel is offered, which just copies.
            return constant[:1]
        offered = self._likely_forms(task, prefix) if only_likely else self._forms(task, prefix)
        return [*constant, *offered, *candidates.fft_forms(prefix.without_trivial_dimensions(), task)]

    def fallbacks(self, task: Task) -> list[Form]:
        """Return more forms that add no zeros, for a NaN guard to fall back on."""
        return []

    def cache_tile_bytes(self, task: Task) -> tuple[int, ...]:
        """Return sizes, in bytes of temporaries, at which a loop over tiles may be faster than the untiled form."""
        return ()

    @abstractmethod
    def form_cost(self, task: Task, form: Form, with_memory: bool = True) -> FormCost:
        """Estimate the cost of a form.

        If `with_memory` is False, assume that its temporaries fit into a cache, as they may once it is tiled.
        """

    @abstractmethod
    def stock_seconds(self, task: Task) -> float:
        """Estimate the time of the op as it is. It is infinite if the op does not run."""

    def arithmetic(self, task: Task, form: Form) -> Arithmetic:
        """Return the dtypes and the precision in which the form's products are computed."""
        # Integers that are multiplied as floats must not be rounded on the way.
        must_be_exact = task.operand_type.kind == "integer" and task.sum_type.kind == "float"
        operand_type = task.operand_type if self._keeps_operand_type(task, form) else task.sum_type
        return Arithmetic(operand_type, task.sum_type, FULL_PRECISION if must_be_exact else self.precision(task))

    def precision(self, task: Task) -> Precision:
        """Return the `precision_config` with which a new product is no less accurate than the op that it replaces.

        An accelerator's matrix unit rounds float32 operands, to TF32 or bfloat16, unless it is asked not to. A form
        moves work onto that unit, so the op's own precision is enough only if the op already ran there.
        """
        may_round = self.default_precision != "float32" and task.operand_type.name in ("f32", "complex<f32>")
        if may_round and not task.fast_math and not self._is_on_matrix_unit(task):
            return FULL_PRECISION
        return task.precision

    def build(self, task: Task, form: Form, x: NamedTensor, kernel: NamedTensor) -> NamedTensor:
        """Build the form's ops in this target's arithmetic, and return their result."""
        return form.build(task, x, kernel, lambda part: self.arithmetic(task, part))

    def make_postprocessor(self, module: ir.Module) -> Postprocessor:
        """Return the function that adjusts each form that is built in `module`. By default it changes nothing."""
        return lambda task, result, operands: result

    def make_fusion_barrier(self, module: ir.Module) -> FusionBarrier:
        """Return the function that ends a fusion in `module`."""
        return lambda x: Tensor(stablehlo.optimization_barrier([x.value]))

    def make_profitability_check(self, module: ir.Module, run: Run) -> ProfitabilityCheck:
        """Return the final check of whether a form pays, which may take the ops around it into account.

        By default every form passes.
        """
        return lambda op, task, gain: None

    @abstractmethod
    def _forms(self, task: Task, prefix: FormPrefix) -> Iterator[Form]:
        """Yield the families of `forms/candidates.py` that the platform offers to an op that is local to a device."""

    def _likely_forms(self, task: Task, prefix: FormPrefix) -> Iterator[Form]:
        """Yield those of `_forms` that the cost model might choose. By default that is all of them."""
        return self._forms(task, prefix)

    @abstractmethod
    def _library_has(self, dtype: DType) -> bool:
        """Return whether the platform's convolution library takes this dtype."""

    def _is_on_matrix_unit(self, task: Task) -> bool:
        """Return whether XLA is known to run the op, as it is, as an ungrouped layer on the matrix unit."""
        conv = task.problem.conv
        # XLA removes the unpadded dimensions of size 1 from an op that has one dimension too many.
        has_unit_dimension = any(w.size == 1 and not w.low and not w.high for w in conv.windows)
        rank = LIBRARY_RANK if conv.rank == LIBRARY_RANK + 1 and has_unit_dimension else conv.rank
        features = min(layer_features(conv))
        is_dense = conv.groups == 1 and features >= _MIN_MATRIX_UNIT_FEATURES
        return is_dense and rank <= LIBRARY_RANK and self.why_refused(task) is None

    def _keeps_operand_type(self, task: Task, form: Form) -> bool:
        """Return whether the form's products take their operands as they are, and not converted to the sum's dtype."""
        return False
