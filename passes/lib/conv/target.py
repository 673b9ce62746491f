"""What the planner and the passes may ask of a platform."""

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
from hlopass.passes.lib.conv.forms.candidates import Start
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic
from hlopass.passes.lib.conv.problem.task import FULL_PRECISION, Precision, Task
from hlopass.passes.lib.manager.run import Run

# The most spatial dimensions that the libraries of CPUs and GPUs take.
LIBRARY_RANK = 3
# With fewer features on either side, a library may well keep a layer off the matrix unit, and so in full float32.
_LEAST_DENSE_FEATURES = 16

# Given a task, the result of its form and the form's operands, the value to use in place of that result.
Finish = Callable[[Task, ir.Value, Collection[ir.Value]], ir.Value]
# Builds a tensor with the same elements, which XLA stores and does not fuse with its neighbours.
Fence = Callable[[Tensor], Tensor]
# Given an op, its task and the expected gain of a form: why the form must not be built, or None, and then it is.
Veto = Callable[[ir.OpView, Task, float], str | None]


class Price(NamedTuple):
    seconds: float
    compile_seconds: float = 0.0
    crowding: float = 0.0
    """The seconds that a form's temporaries are expected to cost the program around it."""


@dataclass(frozen=True)
class Target(ABC):
    """Frozen, because the planner's caches are keyed by it."""

    platform: str
    """JAX's name for it."""
    default_precision: str = "float16"
    """A type with as many digits as its products of float32 keep by default."""
    has_float64: bool = False
    """Whether all of its devices compute in float64, and can sum that across devices."""

    least_gain: ClassVar[float] = 1.5
    """The least expected gain that is acted on, which covers the cost model's errors. See docs/benchmarks.md."""
    most_timed: ClassVar[int] = 3
    """How many forms tuning times. XLA:GPU times its library's algorithms for each one, which can take 20 s."""
    library_rank: ClassVar[float] = LIBRARY_RANK
    """The most spatial dimensions that it runs well."""
    needs_tuning: ClassVar[bool] = False
    """Whether its prices are too rough to act on, so that only timing may pick a form."""
    is_native: ClassVar[bool] = False
    """Whether it offers generated kernels."""
    rewrites_windows: ClassVar[bool] = False
    """Whether its compiler is slow on pooling, sliding windows and narrow sums."""
    may_misread_crops: ClassVar[bool] = False
    """Whether some version of its compiler gets a convolution with negative padding wrong."""
    fallback_share: ClassVar[int] = 1
    """A guard's fallback is cut up to fit into the memory limit divided by this, if it has no `step_bytes`."""

    def in_this_process(self, kernels: bool, vector_bits: int | None = None) -> Target:
        """For a module that this process compiles: with what its devices can do, and maybe generated kernels."""
        return self

    def with_neighbours(self, task: Task, op: ir.OpView, graph: CallGraph) -> Task:
        """`task`, with what the platform's compiler reads from the ops around `op`."""
        return task

    def why_refused(self, task: Task) -> str | None:
        """Why the platform's library has no algorithm for the op, whatever its rank."""
        return None

    def must_change(self, task: Task) -> bool:
        """Whether the platform cannot run the op, or has nothing but a plain loop nest for it."""
        return task.problem.conv.rank > self.library_rank or self.why_refused(task) is not None

    def why_kept(self, task: Task) -> str | None:
        """Why the op is not even timed against a form."""
        return None

    @abstractmethod
    def why_left_alone(self, task: Task) -> str | None:
        """Why no form is priced for an op that need not change."""

    def trusts(self, task: Task, form: Form) -> bool:
        """Whether the form may be chosen on the cost model's word alone, with no tuning."""
        return True

    def admits(self, task: Task, form: Form) -> bool:
        """False for a form that the platform's compiler would put on a slow route, at any price."""
        return True

    def wants_batch_groups(self, conv: Convolution) -> bool:
        """Whether a new op for `conv` should keep its groups in the batch, and not in the features."""
        return False

    def is_clear_gain(self, form: Form, gain: float) -> bool:
        return gain >= self.least_gain

    def is_slow_with_trivial_dimensions(self, conv: Convolution) -> bool:
        """Whether XLA is known to gain if the dimensions that do no work are removed."""
        return conv.rank > LIBRARY_RANK or any(window.parallel() for window in conv.windows)

    def is_faster_than_groups(self, conv: Convolution, number: DType) -> bool:
        """Whether `conv`, which has parallel dimensions, runs faster as it is than with groups in their place."""
        return False

    def forms(self, task: Task, only_likely: bool = False) -> list[Form]:
        """Forms for a task that reads some input. One at least, of these and the `fallbacks`, adds no zeros.

        With `only_likely`, those that the cost model would not choose may be missing.
        """
        start = Start.unreversed(task.problem)
        if task.sharded:
            in_library = self._library_has(task.sum_type) and task.operand_type.kind != "integer"
            return [candidates.keeping_shards(start, task.sharded, in_library)]
        constant = list(candidates.for_constant_kernel(start, task))
        if candidates.extracts_patches(task):
            # That is a copy, which any product would round at an accelerator's default precision.
            return constant[:1]
        offered = (self._likely_forms if only_likely else self._forms)(task, start)
        return [*constant, *offered, *candidates.transforms(start.without_trivial_dimensions(), task)]

    def fallbacks(self, task: Task) -> list[Form]:
        """More forms that add no zeros, for a guard to fall back on."""
        return []

    def step_bytes(self, task: Task) -> tuple[int, ...]:
        """Sizes of a loop's step that may be faster than the whole at once."""
        return ()

    @abstractmethod
    def price(self, task: Task, form: Form, with_memory: bool = True) -> Price:
        """Without `with_memory`, as if the form's temporaries fitted into a cache, as they may once it is cut up."""

    @abstractmethod
    def stock_seconds(self, task: Task) -> float:
        """The expected time of the op as it is. Infinite if it does not run."""

    def arithmetic(self, task: Task, form: Form) -> Arithmetic:
        exact = task.operand_type.kind == "integer" and task.sum_type.kind == "float"
        operand_type = task.operand_type if self._multiplies_narrow(task, form) else task.sum_type
        return Arithmetic(operand_type, task.sum_type, FULL_PRECISION if exact else self.precision(task))

    def precision(self, task: Task) -> Precision:
        """Returns the `precision_config` with which a new product is no less accurate than the op that it replaces.

        An accelerator's matrix unit rounds float32 operands, to TF32 or bfloat16, unless it is asked not to. A form
        moves work onto that unit, so the op's own precision is enough only if the op already ran there.
        """
        may_round = self.default_precision != "float32" and task.operand_type.name in ("f32", "complex<f32>")
        if may_round and not task.fast_math and not self._is_on_matrix_unit(task):
            return FULL_PRECISION
        return task.precision

    def build(self, task: Task, form: Form, x: NamedTensor, kernel: NamedTensor) -> NamedTensor:
        return form.build(task, x, kernel, lambda part: self.arithmetic(task, part))

    def finisher(self, module: ir.Module) -> Finish:
        """The last word on the ops of each form that is built in `module`."""
        return lambda task, result, operands: result

    def fencer(self, module: ir.Module) -> Fence:
        """Returns how to end a fusion in `module`."""
        return lambda x: Tensor(stablehlo.optimization_barrier([x.value]))

    def gatekeeper(self, module: ir.Module, run: Run) -> Veto:
        """The last word on whether a form pays, where the ops around it count."""
        return lambda op, task, gain: None

    @abstractmethod
    def _forms(self, task: Task, start: Start) -> Iterator[Form]:
        """The families of `candidates` that the platform offers to any local op."""

    def _likely_forms(self, task: Task, start: Start) -> Iterator[Form]:
        return self._forms(task, start)

    @abstractmethod
    def _library_has(self, number: DType) -> bool: ...

    def _is_on_matrix_unit(self, task: Task) -> bool:
        """Whether XLA is known to run the op, as it is, as a dense layer on the matrix unit."""
        conv = task.problem.conv
        # XLA removes the unpadded dimensions of size 1 from an op that has one dimension too many.
        has_unit_dimension = any(w.size == 1 and not w.low and not w.high for w in conv.windows)
        rank = conv.rank - (conv.rank == LIBRARY_RANK + 1 and has_unit_dimension)
        features = min(conv.batch if conv.is_kernel_gradient else conv.inputs, conv.outputs)
        is_dense = conv.groups == 1 and features >= _LEAST_DENSE_FEATURES
        return is_dense and rank <= LIBRARY_RANK and self.why_refused(task) is None

    def _multiplies_narrow(self, task: Task, form: Form) -> bool:
        """Whether the form's products take their operands as they are, and not in the type of the sums."""
        return False
