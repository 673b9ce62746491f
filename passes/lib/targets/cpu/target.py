"""What XLA:CPU runs well."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jax.extend.mlir import ir

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.dtypes import F32, DType
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms import candidates
from hlopass.passes.lib.conv.forms.candidates import Start
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.base import BaseLowering
from hlopass.passes.lib.conv.forms.lowerings.products import LibraryConvolution
from hlopass.passes.lib.conv.problem.task import Problem, Task
from hlopass.passes.lib.conv.target import LIBRARY_RANK, Fence, Finish, Price, Target, Veto
from hlopass.passes.lib.cpu.kernels.direct import estimate
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.cpu.runtime import loading
from hlopass.passes.lib.cpu.storage import fuses_in_library, size_of
from hlopass.passes.lib.manager.run import CompileContext, Run
from hlopass.passes.lib.targets.cpu import cost
from hlopass.passes.lib.targets.cpu.direct_lowering import GeneratedKernel, kernel_endings
from hlopass.passes.lib.targets.cpu.fences import Fences
from hlopass.passes.lib.targets.cpu.gemm_lowering import PackedPanels
from hlopass.passes.lib.targets.cpu.rectified import is_rectified
from hlopass.passes.lib.targets.cpu.winograd import Winograd, winograd_endings

# How many features a band or a merge of groups aims at: one, two and four vectors of AVX2.
_FEATURES = 8, 16, 32
# Steps of about these sizes stay in a cache.
_STEP_BYTES = 2 << 20, 8 << 20
# The cost model knows ops that ran alone. In a program, all temporaries share one allocation, and past 32 MiB each
# run faults its pages in at a measured 0.7 ns a byte. A form is charged a share of that.
_CROWDING = 2e-10
_MOST_FAST_PATCHES = 4 << 20
# Measured on 8 devices: every smaller shard ran 1.3 to 1.5 times faster without groups, and larger ones varied.
_FEW_PRODUCTS = 150_000
# A kernel gets no margin. `benchmarks/cpu/random_layers.py` counts the layers for which that costs time.
_LEAST_KERNEL_GAIN = 1.0
# XLA's libraries take this many times as long as their multiply-adds, and at 128 bits so many times their price.
_LIBRARY_OVERHEAD, _MOST_NARROWER = 1.2, 3
# Fused with the activation and the pool after it, a convolution took as little as this share of its price alone, those
# two included. After a kernel they read the result again, at these seconds for a byte. Timed on 20 small classifiers.
_FUSED_SHARE, _READ_SECONDS = 0.65, 1e-10
# To break that fusion takes memory where stock takes none, so it must gain at least this much.
_LEAST_UNFUSING_GAIN = 1.15
_KERNELS = GeneratedKernel, PackedPanels, Winograd


@dataclass(frozen=True)
class Cpu(Target):
    platform: str = "cpu"
    default_precision: str = "float32"
    has_float64: bool = True
    most_timed = 6
    rewrites_windows = True
    may_misread_crops = True

    def in_this_process(self, kernels: bool, vector_bits: int | None = None) -> Target:
        return NativeCpu(vector_bits=vector_bits) if kernels else self

    def why_left_alone(self, task: Task) -> str | None:
        if _is_dense_2d(task):
            return "it is already fast: XLA runs a dense 2-D convolution near the speed of a matrix product"
        return None

    def is_faster_than_groups(self, conv: Convolution, number: DType) -> bool:
        # XLA multiplies by the holes of a parallel dimension sooner than it starts a grouped convolution.
        products = math.prod(conv.result_shape) * math.prod(window.taps for window in conv.windows) * conv.inputs
        return conv.rank <= 2 and number == F32 and conv.groups == 1 and products <= _FEW_PRODUCTS

    def fallbacks(self, task: Task) -> list[Form]:
        # The op itself, in the library's layout, is the quickest to compile.
        conv = task.problem.conv
        if conv.rank > LIBRARY_RANK or any(window.reversed for window in conv.windows):
            return []
        return [Form((), LibraryConvolution("k" * conv.rank, (0,) * conv.rank))]

    def step_bytes(self, task: Task) -> tuple[int, ...]:
        return () if task.sharded else _STEP_BYTES

    def price(self, task: Task, form: Form, with_memory: bool = True) -> Price:
        stages = form.stages(task)
        kept = sum(stage.kept for stage in stages) * task.sum_type.bytes
        return Price(
            cost.seconds(stages, task.sum_type, with_memory),
            cost.compile_seconds(stages),
            max(0, kept - _STEP_BYTES[-1]) * _CROWDING * with_memory,
        )

    def stock_seconds(self, task: Task) -> float:
        return cost.WEIGHTS.seconds(cost.stock_counts(task))

    def finisher(self, module: ir.Module) -> Finish:
        fences = Fences(module)
        return lambda task, result, operands: result if task.sharded else fences.add(result, operands)

    def fencer(self, module: ir.Module) -> Fence:
        fences = Fences(module)
        return lambda x: Tensor(fences.fenced(x.value))

    def gatekeeper(self, module: ir.Module, run: Run) -> Veto:
        gate = Profitability(module, run)

        def veto(op: ir.OpView, task: Task, gain: float) -> str | None:
            # The form's price has its calls, and its temporaries are within the limit.
            seconds = self.stock_seconds(task)
            offer = Proposal(op, "", _stock_way(op, task, seconds, gate), Cost(seconds / gain, _buffers(op)), kernels=0)
            if (reason := gate.refusal(offer)) is None:
                gate.credit(offer)
            return reason

        return veto

    def _forms(self, task: Task, start: Start) -> Iterator[Form]:
        yield from candidates.matrix_products(start.for_taps_in(), _FEATURES)
        yield from candidates.elementwise(start.for_taps_in())
        start = start.without_trivial_dimensions()
        # In the library, a kernel gradient took twice as long as a matrix product.
        in_library = self._library_has(task.sum_type) and not start.problem.conv.is_kernel_gradient
        ranks = candidates.library_ranks(start.problem, 2) if in_library else ()
        yield from candidates.library_convolutions(start, ranks, _FEATURES)
        yield from candidates.merged_groups(start, ranks, _FEATURES)
        yield from candidates.sums_over_taps(start, ranks)

    def _library_has(self, number: DType) -> bool:
        # XLA splits a complex convolution into real ones.
        return number.kind == "complex" or number.name in ("f32", "f64")


@dataclass(frozen=True)
class NativeCpu(Cpu):
    """It also offers a generated kernel. llvmlite is loaded only once an op is worth planning."""

    vector_bits: int | None = None
    is_native = True

    def why_left_alone(self, task: Task) -> str | None:
        return None if _suits_kernel(task) else super().why_left_alone(task)

    def with_neighbours(self, task: Task, op: ir.OpView, graph: CallGraph) -> Task:
        return replace(task, is_rectified=_suits_kernel(task) and is_rectified(Cursor(graph, op.lhs)))

    def is_clear_gain(self, form: Form, gain: float) -> bool:
        return gain >= (_LEAST_KERNEL_GAIN if isinstance(form.ending, _KERNELS) else self.least_gain)

    def price(self, task: Task, form: Form, with_memory: bool = True) -> Price:
        price = super().price(task, form, with_memory)
        return price._replace(seconds=price.seconds + self._narrower(task) * form.ending.multiplies_matrices)

    def stock_seconds(self, task: Task) -> float:
        return super().stock_seconds(task) + self._narrower(task)

    def _narrower(self, task: Task) -> float:
        """What XLA's libraries take longer than with the vectors of 512 bits that their prices were fitted to."""
        if not _suits_kernel(task) or not CompileContext.is_worth(
            _MOST_NARROWER * super().stock_seconds(task), task.runs
        ):
            return 0
        if not loading.start():
            return 0
        size, widths = task.sum_type.bytes, (Machine.for_width(self.vector_bits).bits, 512)
        here, there = (estimate.min_seconds(task.problem, "", bits // 8 // size, size) for bits in widths)
        return _LIBRARY_OVERHEAD * (here - there)

    def _forms(self, task: Task, start: Start, only_likely: bool = False) -> Iterator[Form]:
        if _suits_kernel(task) and loading.start():
            plain = start.without_trivial_dimensions(lambda drop, window: drop.into == "g")
            problem, machine = plain.problem, Machine.for_width(self.vector_bits)
            narrow = task.operand_type.name if task.operand_type != task.sum_type else ""
            if task.fast_math:
                yield from map(plain.ending_in, winograd_endings(problem, machine, task.sum_type))
            panels = PackedPanels(machine, narrow)
            if task.is_rectified and (skipping := replace(panels, skips_zeros=True)).is_best(problem):
                panels = skipping
            if task.sum_type == F32 and (not narrow or machine.can_load(narrow)) and panels.kernel(problem):
                if not only_likely or panels.is_best(problem):
                    yield plain.ending_in(panels)
                is_lean = _kept(panels, problem, task) <= task.memory_limit
                if only_likely and panels.is_best(problem) and not panels.rearranges(problem) and is_lean:
                    return
            endings = kernel_endings(problem, machine, task.sum_type, narrow)
            yield plain.ending_in(best := next(endings))
            if not only_likely or _kept(best, problem, task) > task.memory_limit:
                yield from map(plain.ending_in, endings)
            elif best.is_near_peak(problem):
                return
        if not _is_dense_2d(task):
            yield from super()._forms(task, start)

    def _likely_forms(self, task: Task, start: Start) -> Iterator[Form]:
        return self._forms(task, start, only_likely=True)


def _buffers(op: ir.OpView) -> list[ir.Value]:
    return [*op.operands, op.result]


def _stock_way(op: ir.OpView, task: Task, seconds: float, gate: Profitability) -> Cost:
    """Return what a convolution costs and stores where it stands. `seconds` is its time alone."""
    kind = cost.simplified(task.problem.conv)
    if kind == "fill":
        return Cost(seconds)
    if kind == "dot" and gate.storage.is_reduced_at_once(op.result):
        return Cost(seconds, list(op.operands))
    if fuses_in_library(op) and gate.storage.is_reduced_at_once(op.result):
        # The input may come out of the same fusion, so it is no measure of what the program holds.
        return Cost(seconds * _FUSED_SHARE / _LEAST_UNFUSING_GAIN - size_of(op.result) * _READ_SECONDS, [op.rhs])
    return Cost(seconds, _buffers(op))


def _kept(ending: BaseLowering, problem: Problem, task: Task) -> int:
    return sum(item.kept for item in ending.work(problem)) * task.sum_type.bytes


def _suits_kernel(task: Task) -> bool:
    return task.operand_type.name in ("f16", "bf16", "f32", "f64") and task.sum_type.name in ("f32", "f64")


def _is_dense_2d(task: Task) -> bool:
    conv = task.problem.conv
    if conv.rank != 2 or conv.groups > 1 or task.as_written or task.sparsity:
        return False
    if conv.is_kernel_gradient:
        # With ragged features or many patches, XLA took 2 to 18 times as long as a matrix product.
        patches = math.prod(conv.input_shape) * math.prod(window.output for window in conv.windows)
        dilations = math.prod(window.kernel_dilation for window in conv.windows)
        if conv.batch % 16 or conv.outputs % 16 or patches // dilations > _MOST_FAST_PATCHES:
            return False
    plain = all(w.input_dilation == 1 and w.stride <= 2 for w in conv.windows)
    features = min(conv.batch if conv.is_kernel_gradient else conv.inputs, conv.outputs)
    small_window = math.prod(min(w.taps, w.output) for w in conv.windows) <= 49
    # Int8 is left alone wherever float32 is.
    as_typed = replace(task, operand_type=F32, result_type=F32) if task.operand_type.name == "i8" else task
    return plain and small_window and features >= 16 and not cost.is_loop_nest(as_typed)
