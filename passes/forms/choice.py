"""Deciding, for one op, between its best form and leaving it as it is."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils._convolution import Convolution
from hlopass.dialect_utils._convolution_op import Layout
from hlopass.dialect_utils._numbers import F32
from hlopass.passes.forms.cost import seconds, stock_counts
from hlopass.passes.forms.cost_gpu import has_measured_gain
from hlopass.passes.forms.drop import is_all_zeros
from hlopass.passes.forms.ending import Zeros
from hlopass.passes.forms.form import Form
from hlopass.passes.forms.fourier import Fourier
from hlopass.passes.forms.planner import plans
from hlopass.passes.forms.platforms import LIBRARY_RANK, is_gpu, is_measured, why_refused
from hlopass.passes.forms.problem import Task
from hlopass.passes.forms.products import PLANNED
from hlopass.passes.forms.site import Site, task_for
from hlopass.passes.forms.tuning import tune
from hlopass.passes.run import Run

# The least expected gain that is acted on, which covers the cost models' errors. See docs/benchmarks.md.
_LEAST_GAIN = 1.5
# A smaller saving is lost in the cost of starting a form's extra kernels.
_LEAST_SECONDS = 2e-5
_MOST_FAST_PATCHES = 4 << 20


@dataclass(frozen=True)
class Choice:
    """A form, or None to leave the op alone, and the words for the remark."""

    form: Form | None
    message: str
    gain: float | None = None

    def apply(self, site: Site, run: Run) -> None:
        if self.form is None:
            run.left_alone(site.op, self.message)
        else:
            run.rewrote(site.op, self.message, self.gain)
            site.rewrite(self.form)


def is_unplanned(op: stablehlo.ConvolutionOp) -> bool:
    return PLANNED not in op.attributes


def must_change(task: Task) -> bool:
    """Whether the platform cannot run the op, or has nothing but a plain loop nest for it."""
    return is_measured(task.platform) and (task.problem.conv.rank > LIBRARY_RANK or why_refused(task) is not None)


def would_rewrite(conv: Convolution, layout: Layout, op: ir.OpView, run: Run) -> bool:
    """Whether the cost model would rewrite `conv`, with the element types of `op`, if it were local."""
    return by_model(task_for(conv, layout, op, run)).form is not None


def choose(site: Site, run: Run) -> Choice:
    task = site.task
    choice = by_model(task)
    if not run.options.tune or task.sharded or is_all_zeros(task.problem) or not is_measured(task.platform):
        return choice
    forms: list[Form | None] = [plan.form for plan in plans(task) if plan.temporary_bytes <= task.memory_limit]
    timed = tune(site, [*([] if must_change(task) else [None]), *forms]) if forms else None
    if timed is None:
        return choice
    if timed.form is None:
        return Choice(None, "it was timed, and no form was faster")
    return Choice(timed.form, f"{timed.form} (timed)", timed.gain)


@functools.lru_cache(maxsize=4096)
def by_model(task: Task) -> Choice:
    if not is_measured(task.platform):
        return Choice(None, f"no gain has been measured on {task.platform}")
    required = must_change(task)
    if not required and (reason := _why_not_worth_planning(task)):
        return Choice(None, reason)
    if is_all_zeros(task.problem):
        return Choice(Form((), Zeros()), str(Zeros()))
    best, stock = plans(task)[0], seconds(task, stock_counts(task))
    gain = stock / max(best.seconds, 1e-9)
    message = f"{best.form}{_hint(task, min(stock, best.seconds))}"
    if best.temporary_bytes > task.memory_limit:
        excess = f"no form is within the memory limit: the leanest may take {best.temporary_bytes} bytes"
        return Choice(best.form, f"{message} ({excess})") if required else Choice(None, excess)
    if required:
        # What a GPU cannot run has no time to compare with.
        return Choice(best.form, message, None if is_gpu(task.platform) else gain)
    if gain < _LEAST_GAIN or stock - best.seconds < _LEAST_SECONDS:
        return Choice(None, f"no form is expected to be clearly faster{_hint(task, stock)}")
    return Choice(best.form, message, gain)


def _why_not_worth_planning(task: Task) -> str | None:
    if task.sharded:
        return "it is sharded, and a form could make the partitioner gather it"
    if is_all_zeros(task.problem):
        return "it reads no input"
    if is_gpu(task.platform) and not has_measured_gain(task):
        return "no gain has been measured on GPU for this kind of convolution"
    if task.platform == "cpu" and _is_dense_2d(task):
        return "it is already fast: XLA runs a dense 2-D convolution near the speed of a matrix product"
    return "it is too small to gain" if seconds(task, stock_counts(task)) < _LEAST_SECONDS else None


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
    in_library = not any(name.startswith("loop nest") for name, _ in stock_counts(as_typed))
    return plain and small_window and features >= 16 and in_library


def _hint(task: Task, expected: float) -> str:
    """Points to `fast_math` where an FFT would be much faster still."""
    if task.fast_math or task.sharded or math.prod(min(w.taps, w.output) for w in task.problem.conv.windows) < 64:
        return ""
    best = plans(replace(task, fast_math=True))[0]
    if not isinstance(best.form.ending, Fourier) or expected < 2 * best.seconds:
        return ""
    return f" (with fast_math=True, an FFT is expected to be {expected / best.seconds:.0f} times faster than this)"
