"""The CPU targets: which forms the convolution planner tries on XLA:CPU, and what they cost.

`Cpu` offers only portable StableHLO, and serves exports and `hlopass-opt`. `NativeCpu` also offers generated kernels,
and serves modules that this process compiles. The methods override those of `Target`, in `passes/lib/conv/target.py`,
whose docstrings say when the planner calls them.

A *fence* is a call that XLA may not inline, so that no fusion crosses it (`fences.py`). A `FormPrefix` is the
transforms chosen so far, with the problem that they leave (`passes/lib/conv/forms/candidates.py`).
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jax.extend.mlir import ir

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.conv.op import read_convolution
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.dtypes import F32, DType
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms import candidates
from hlopass.passes.lib.conv.forms.candidates import FormPrefix
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.base import BaseLowering
from hlopass.passes.lib.conv.forms.lowerings.products import LibraryConvolution
from hlopass.passes.lib.conv.problem.task import Problem, Task
from hlopass.passes.lib.conv.target import (
    LIBRARY_RANK,
    FormCost,
    FusionBarrier,
    Postprocessor,
    ProfitabilityCheck,
    Target,
)
from hlopass.passes.lib.cpu.codegen.footprint import convolution_flops
from hlopass.passes.lib.cpu.kernels.direct import estimate
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import PRODUCT_SECONDS, Cost, Profitability, Proposal
from hlopass.passes.lib.cpu.runtime import loading
from hlopass.passes.lib.cpu.storage import Storage, fuses_in_library, size_in_bytes
from hlopass.passes.lib.manager.run import CompileContext, Run
from hlopass.passes.lib.targets.cpu import cost
from hlopass.passes.lib.targets.cpu.depthwise_lowering import DepthwiseConvolution
from hlopass.passes.lib.targets.cpu.direct_lowering import DirectConvolution, direct_lowerings
from hlopass.passes.lib.targets.cpu.fences import Fences
from hlopass.passes.lib.targets.cpu.gemm_lowering import ImplicitGemm
from hlopass.passes.lib.targets.cpu.rectified import is_rectified
from hlopass.passes.lib.targets.cpu.winograd import Winograd, winograd_lowerings

# The feature counts that a Toeplitz block or a merge of groups aims at: one, two and four vectors of AVX2.
_FEATURES = 8, 16, 32
# A form may be tiled into a loop whose steps have about this many temporary bytes, so that they stay in a cache.
_STEP_BYTES = 2 << 20, 8 << 20
# The cost model was fitted to ops that ran alone. In a program, all temporaries share one allocation, and past 32 MiB
# each run faults its pages in, at a measured 0.7 ns a byte. A form is charged this share of that for each byte.
_PAGE_FAULT_SECONDS = 2e-10
# XLA's kernel gradient is fast only up to this many elements of im2col patches.
_MAX_FAST_PATCHES = 4 << 20
# Up to this many multiply-adds, a shard ran 1.3 to 1.5 times faster without groups on 8 devices. Larger ones varied.
_FEW_PRODUCTS = 150_000
# A generated kernel needs no margin over stock. `benchmarks/cpu/random_layers.py` counts the layers that then lose.
_MIN_KERNEL_GAIN = 1.0
# XLA's libraries take this many times as long as their multiply-adds alone.
_LIBRARY_OVERHEAD = 1.2
# With 128-bit vectors they take at most this many times as long as the cost model says.
_MAX_NARROW_SLOWDOWN = 3
# Fused with the activation and the pool after it, a convolution took as little as this share of its time alone, those
# two included. This figure and the next were timed on 20 small classifiers.
_FUSED_SHARE = 0.65
# After a kernel, the activation and the pool must read the result again, which takes this long for a byte.
_READ_SECONDS = 1e-10
# Breaking that fusion takes memory where stock takes none, so it must gain at least this much.
_MIN_UNFUSING_GAIN = 1.15
_KERNELS = DirectConvolution, DepthwiseConvolution, ImplicitGemm, Winograd


@dataclass(frozen=True)
class Cpu(Target):
    """XLA:CPU with portable forms: matmuls, elementwise ops and its own library convolutions."""

    platform: str = "cpu"
    default_precision: str = "float32"
    has_float64: bool = True
    max_timed_forms = 6
    rewrites_windows = True
    may_misread_crops = True

    def in_this_process(self, kernels: bool, vector_bits: int | None = None) -> Target:
        """Return the target with generated kernels, unless the user has turned those off."""
        return NativeCpu(vector_bits=vector_bits) if kernels else self

    def why_left_alone(self, task: Task) -> str | None:
        """Skip planning for an ordinary 2-D layer, which no portable form beats."""
        if _is_dense_2d(task):
            return "it is already fast: XLA runs a dense 2-D convolution near the speed of a matrix product"
        return None

    def is_faster_than_groups(self, conv: Convolution, dtype: DType) -> bool:
        """Tell whether a small convolution should keep its parallel dimensions, in place of becoming a grouped one."""
        # A parallel dimension multiplies by the zeros of its input dilation, but for a small op that is quicker than
        # the setup of a grouped convolution.
        products = math.prod(conv.result_shape) * math.prod(window.taps for window in conv.windows) * conv.inputs
        return conv.rank <= 2 and dtype == F32 and conv.groups == 1 and products <= _FEW_PRODUCTS

    def fallbacks(self, task: Task) -> list[Form]:
        """Offer the op itself, in the library's layout, as a NaN guard's fallback. It compiles the fastest."""
        conv = task.problem.conv
        if conv.rank > LIBRARY_RANK or any(window.reversed for window in conv.windows):
            return []
        # Every spatial dimension is kept ("k"), and none has Toeplitz blocks.
        return [Form((), LibraryConvolution(strategies="k" * conv.rank, block_sizes=(0,) * conv.rank))]

    def cache_tile_bytes(self, task: Task) -> tuple[int, ...]:
        """Return the tile sizes that may gain by staying in a cache. A sharded op is not tiled."""
        return () if task.sharded else _STEP_BYTES

    def form_cost(self, task: Task, form: Form, with_memory: bool = True) -> FormCost:
        """Return a form's time to run and to compile, and the page faults that its temporaries cost the program."""
        stages = form.stages(task)
        temporary_bytes = sum(stage.temporary_elements for stage in stages) * task.sum_type.bytes
        # Temporaries are free up to the size of the largest tile, and without `with_memory` they are taken to fit.
        charged_bytes = max(0, temporary_bytes - max(_STEP_BYTES)) if with_memory else 0
        return FormCost(
            cost.seconds(stages, task.sum_type, with_memory),
            cost.compile_seconds(stages),
            charged_bytes * _PAGE_FAULT_SECONDS,
        )

    def stock_seconds(self, task: Task) -> float:
        """Return the expected time of the op as it is written."""
        return cost.WEIGHTS.seconds(cost.stock_counts(task))

    def make_postprocessor(self, module: ir.Module) -> Postprocessor:
        """Return a function that puts fusion fences into each new form, unless the op is sharded."""
        fences = Fences(module)
        return lambda task, result, operands: result if task.sharded else fences.add(result, operands)

    def make_fusion_barrier(self, module: ir.Module) -> FusionBarrier:
        """Return a function that ends a fusion by a call that XLA may not inline."""
        fences = Fences(module)
        return lambda x: Tensor(fences.fenced(x.value))

    def make_profitability_check(self, module: ir.Module, run: Run) -> ProfitabilityCheck:
        """Return a function that refuses a form if its gain does not pay for the fusions that it breaks."""
        profitability = Profitability(module, run)

        def veto(op: ir.OpView, task: Task, gain: float) -> str | None:
            # The gain already counts the form's kernel calls, and the planner has checked its temporaries against the
            # memory limit. So the proposal lists no kernels and no scratch memory.
            seconds = self.stock_seconds(task)
            stock = _stock_cost(op, task, seconds, profitability)
            proposal = Proposal(op, message="", stock=stock, ours=Cost(seconds / gain, _buffers(op)), kernels=0)
            if (reason := profitability.refusal(proposal)) is None:
                profitability.credit(proposal)
            return reason

        return veto

    def _forms(self, task: Task, start: FormPrefix) -> Iterator[Form]:
        """Yield the portable forms: matmuls, elementwise products, and library convolutions with other shapes."""
        yield from candidates.matrix_products(start.for_im2col(), _FEATURES)
        yield from candidates.elementwise(start.for_im2col())
        start = start.without_trivial_dimensions()
        # In the library, a kernel gradient took twice as long as a matrix product.
        in_library = self._library_has(task.sum_type) and not start.problem.conv.is_kernel_gradient
        ranks = candidates.library_ranks(start.problem, max_rank=2) if in_library else ()
        yield from candidates.library_convolutions(start, ranks, _FEATURES)
        yield from candidates.merged_groups(start, ranks, _FEATURES)
        yield from candidates.sums_over_taps(start, ranks)

    def _library_has(self, dtype: DType) -> bool:
        """Tell whether XLA has a library convolution for a type. It splits a complex convolution into real ones."""
        return dtype.kind == "complex" or dtype.name in ("f32", "f64")


@dataclass(frozen=True)
class NativeCpu(Cpu):
    """This process's CPU, which also offers generated kernels. llvmlite is loaded only once an op is worth planning."""

    vector_bits: int | None = None
    """The width of the kernels' vectors, or None for this CPU's widest."""
    is_native = True

    def why_left_alone(self, task: Task) -> str | None:
        """Plan every op that a kernel can compute, since a kernel also beats XLA on ordinary 2-D layers."""
        return None if _suits_kernel(task) else super().why_left_alone(task)

    def with_neighbours(self, task: Task, op: ir.OpView, graph: CallGraph) -> Task:
        """Note in the task whether the input comes from a ReLU, whose zeros a kernel can skip."""
        return replace(task, is_rectified=_suits_kernel(task) and is_rectified(Cursor(graph, op.lhs)))

    def is_clear_gain(self, form: Form, gain: float) -> bool:
        """Accept any expected gain of a kernel. Other forms need a margin for the cost model's errors."""
        return gain >= (_MIN_KERNEL_GAIN if isinstance(form.lowering, _KERNELS) else self.min_gain)

    def form_cost(self, task: Task, form: Form, with_memory: bool = True) -> FormCost:
        """Return a form's cost, with XLA's matmuls slowed down to this CPU's vector width."""
        estimated = super().form_cost(task, form, with_memory)
        penalty = self._narrow_vector_penalty(task)
        return estimated._replace(seconds=estimated.seconds + (penalty if form.lowering.multiplies_matrices else 0))

    def stock_seconds(self, task: Task) -> float:
        """Return the expected time of the op as it is written, at this CPU's vector width."""
        return super().stock_seconds(task) + self._narrow_vector_penalty(task)

    def _narrow_vector_penalty(self, task: Task) -> float:
        """Return how much longer XLA's libraries take at this CPU's vector width than with 512-bit vectors.

        A kernel's estimate follows the vector width, and the cost model of XLA's ops does not. That model was fitted on
        AVX2, but it predicts the recorded AVX-512 times to within 20% in the median, so it is taken to stand for 512
        bits.
        """
        if not _suits_kernel(task):
            return 0
        # Asking for the vector width loads LLVM, which an op that is too small to gain should not wait for.
        upper_bound = _MAX_NARROW_SLOWDOWN * super().stock_seconds(task)
        if not CompileContext.is_worth_planning(upper_bound, task.runs) or not loading.ensure_registered():
            return 0
        size = task.sum_type.bytes

        def seconds_at_peak(bits: int) -> float:
            """Return the time of the multiply-adds alone. With no vector axis named, every lane counts as full."""
            return estimate.min_seconds(task.problem, vector_axis="", lanes=bits // 8 // size, element_bytes=size)

        return _LIBRARY_OVERHEAD * (seconds_at_peak(Machine.for_width(self.vector_bits).bits) - seconds_at_peak(512))

    def _forms(self, task: Task, start: FormPrefix, only_likely: bool = False) -> Iterator[Form]:
        """Yield the forms that end in a generated kernel, and then the portable ones.

        Estimating a form takes time. With `only_likely`, the search stops as soon as it has a kernel that no later form
        is expected to beat.
        """
        if _suits_kernel(task) and loading.ensure_registered():
            # Only parallel dimensions are dropped, which join the groups ("g"). Other trivial dimensions stay.
            prefix = start.without_trivial_dimensions(lambda drop, window: drop.into == "g")
            problem = prefix.problem
            machine = Machine.for_width(self.vector_bits)
            # This names the operands' type if it is narrower than that of the sums, as "bf16" is. If not, it is empty.
            narrow = task.operand_type.name if task.operand_type != task.sum_type else ""
            if task.fast_math:
                yield from map(prefix.with_lowering, winograd_lowerings(problem, machine, task.sum_type))

            # An implicit GEMM or a depthwise kernel, best first. One that needs no transposes ends the search.
            for lowering in _gemm_and_depthwise_lowerings(task, problem, machine, narrow):
                is_best = only_likely and lowering.is_best(problem)
                if is_best or not only_likely:
                    yield prefix.with_lowering(lowering)
                fits = is_best and _temporary_bytes(lowering, problem, task) <= task.memory_limit
                if fits and not (isinstance(lowering, ImplicitGemm) and lowering.rearranges(problem)):
                    return

            # Direct convolutions, best first. The others matter if the best one needs too much memory.
            lowerings = direct_lowerings(problem, machine, task.sum_type, narrow)
            best = next(lowerings)
            yield prefix.with_lowering(best)
            if not only_likely or _temporary_bytes(best, problem, task) > task.memory_limit:
                yield from map(prefix.with_lowering, lowerings)
            elif best.is_near_peak(problem):
                return
        if not _is_dense_2d(task):
            yield from super()._forms(task, start)

    def _likely_forms(self, task: Task, start: FormPrefix) -> Iterator[Form]:
        """Yield only the forms that the cost model might choose."""
        return self._forms(task, start, only_likely=True)


def _gemm_and_depthwise_lowerings(
    task: Task, problem: Problem, machine: Machine, narrow: str
) -> list[ImplicitGemm | DepthwiseConvolution]:
    """Return the lowerings, other than direct convolutions, that have a kernel for a problem."""
    if narrow and not machine.can_load(narrow):
        return []
    lowerings: list[ImplicitGemm | DepthwiseConvolution] = [DepthwiseConvolution(machine, task.sum_type, narrow)]
    if task.sum_type == F32:
        skipping = ImplicitGemm(machine, narrow, skips_zeros=True)
        if task.is_rectified and skipping.is_best(problem):
            lowerings.append(skipping)
        lowerings.append(ImplicitGemm(machine, narrow))
    return [lowering for lowering in lowerings if lowering.kernel(problem)]


def _buffers(op: ir.OpView) -> list[ir.Value]:
    """Return the values that a convolution reads and writes."""
    return [*op.operands, op.result]


def _stock_cost(op: ir.OpView, task: Task, seconds: float, profitability: Profitability) -> Cost:
    """Return what a convolution costs and stores in stock JAX, given what XLA fuses it with. `seconds` is its time
    alone.
    """
    kind = cost.simplified_kind(task.problem.conv)
    # XLA makes a pointwise convolution an elementwise product ("fill") or a matmul ("dot"). The former joins any loop
    # fusion, and needs no buffer.
    if kind == "fill":
        return Cost(seconds)
    if kind == "dot" and profitability.storage.is_fused_into_reduction(op.result):
        return Cost(seconds, list(op.operands))
    if fuses_in_library(op) and profitability.storage.is_fused_into_reduction(op.result):
        # Only the kernel is listed as stored: the input may come out of the same fusion, so it is no measure of what
        # the program holds.
        return Cost(_seconds_to_beat_fusion(op, seconds, profitability.storage), [op.rhs])
    return Cost(seconds, _buffers(op))


def _seconds_to_beat_fusion(op: ir.OpView, seconds: float, storage: Storage) -> float:
    """Return the time that a form must beat to take a convolution, of `seconds` alone, out of a library fusion."""
    # If the new buffers would outweigh all others, the margin is also due on the earlier layers that have stayed in the
    # fusion. Otherwise a network's small last layer would cost that memory for a gain that nobody notices.
    takes_memory = size_in_bytes(op.lhs) + size_in_bytes(op.result) > storage.largest
    earlier = sum(map(_seconds_at_peak, storage.fused_convolutions_before(op.lhs))) if takes_memory else 0
    to_beat = (earlier + seconds * _FUSED_SHARE) / _MIN_UNFUSING_GAIN - earlier
    # An activation can run inside the kernel, but a pool or a sum is another pass over its result.
    is_read_again = not storage.feeds_fused_convolution(op.result)
    return to_beat - is_read_again * size_in_bytes(op.result) * _READ_SECONDS


def _seconds_at_peak(op: ir.OpView) -> float:
    """Return a lower bound on XLA's time for a convolution."""
    conv, _ = read_convolution(op)
    return convolution_flops(conv) / 2 * PRODUCT_SECONDS


def _temporary_bytes(lowering: BaseLowering, problem: Problem, task: Task) -> int:
    """Return the size of the temporaries that a base lowering needs, such as transposed operands."""
    return sum(item.temporary_elements for item in lowering.work(problem)) * task.sum_type.bytes


def _suits_kernel(task: Task) -> bool:
    """Tell whether the generated kernels support a task's element types."""
    return task.operand_type.name in ("f16", "bf16", "f32", "f64") and task.sum_type.name in ("f32", "f64")


def _is_dense_2d(task: Task) -> bool:
    """Tell whether an op is an ungrouped 2-D layer with enough features and a small window, which XLA's library runs
    well.
    """
    conv = task.problem.conv
    # `as_written` is set if the problem has absorbed a pad or a slice, and `sparsity` if a form can skip zero weights.
    if conv.rank != 2 or conv.groups > 1 or task.as_written or task.sparsity:
        return False
    # In a kernel gradient, the op's batch is the layer's input features, its output positions are the layer's taps, and
    # its kernel dilation is the layer's stride.
    if conv.is_kernel_gradient:
        # With feature counts that 16 does not divide, or many patches, XLA took 2 to 18 times as long as a matmul.
        patches = math.prod(conv.input_shape) * math.prod(window.output for window in conv.windows)
        dilations = math.prod(window.kernel_dilation for window in conv.windows)
        if conv.batch % 16 or conv.outputs % 16 or patches // dilations > _MAX_FAST_PATCHES:
            return False
    is_ordinary = all(w.input_dilation == 1 and w.stride <= 2 for w in conv.windows)
    features = min(conv.batch if conv.is_kernel_gradient else conv.inputs, conv.outputs)
    # The layer's window is the smaller of the op's window and its output, and may be as large as 7x7.
    small_window = math.prod(min(w.taps, w.output) for w in conv.windows) <= 49
    # Int8 is left alone wherever float32 is.
    as_typed = replace(task, operand_type=F32, result_type=F32) if task.operand_type.name == "i8" else task
    return is_ordinary and small_window and features >= 16 and not cost.is_loop_nest(as_typed)
