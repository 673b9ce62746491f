"""Deciding, for one op, between its best form and leaving it as it is.

The convolution passes call `choose_form` on each site, and then `apply` the choice. `planner.py` ranks the forms, and
`tuning/` times them. *Stock* is the op as XLA would run it without hlopass.

A *site* is an op in its module (`rewrite/site.py`), and its *task* is all that the planner knows of it: shapes, dtypes
and options. A *plan* is a form with its estimated cost. A form is *trusted* if the target lets the cost model choose
it without timing it.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

from jax.extend.mlir.dialects import stablehlo

from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.base import Zeros
from hlopass.passes.lib.conv.forms.lowerings.fourier import Fourier
from hlopass.passes.lib.conv.forms.lowerings.products import PLANNED
from hlopass.passes.lib.conv.forms.transforms.drop import is_all_zeros
from hlopass.passes.lib.conv.problem.task import Task
from hlopass.passes.lib.conv.rewrite.site import ConvSite
from hlopass.passes.lib.conv.search.planner import best_plans
from hlopass.passes.lib.conv.search.tuning.timed import tune
from hlopass.passes.lib.conv.target import Target
from hlopass.passes.lib.manager.run import USUAL_RUNS, CompileContext, Run

# For an op that runs seldom, the expected saving must be this many times the compile time, since stock may be this many
# times as fast as expected.
_SELDOM_MARGIN = 3
# An FFT is looked at, for the hint, only if the window has at least this many taps. Along each dimension, no more taps
# are counted than there are outputs.
_MIN_FFT_TAPS = 64
# The hint is given if an FFT is expected to be this many times as fast.
_MIN_FFT_GAIN = 2


@dataclass(frozen=True)
class FormChoice:
    """What is to become of one op."""

    form: Form | None
    """The form to build, or None to leave the op alone."""
    message: str
    """The text of the remark."""
    gain: float | None = None
    """The expected or measured speedup. It is None if it is unknown, as where the op itself does not run."""
    is_tunable: bool = False
    """Whether the op stays only because it was not timed."""
    is_timed: bool = False
    """Whether tuning chose the form. Then the choice is final: the hosts of a job agree on it, but not on its gain."""

    def apply(self, site: ConvSite, run: Run) -> None:
        """Leave the remark, and rewrite the op unless the target's profitability check refuses an optional form.

        A form is optional if the platform can run the op as it is, and tuning has not chosen the form.
        """
        is_optional = self.form is not None and not self.is_timed and not site.target.must_change(site.task)
        reason = site.why_unprofitable(site.op, site.task, self.gain) if is_optional and self.gain else None
        if reason:
            run.left_alone(site.op, reason)
        elif self.form is not None:
            run.rewrote(site.op, self.message, self.gain)
            if self.gain:
                # The op may run many times in one run of the module, through loops and calls.
                repeats = site.task.runs / run._context.runs
                saving = site.target.stock_seconds(site.task) * (1 - 1 / self.gain)
                run._expect_saving(saving * repeats)
            site.rewrite(self.form)
        elif self.is_tunable:
            run._left_to_tuning(site.op, self.message)
        else:
            run.left_alone(site.op, self.message)


def is_unplanned(op: stablehlo.ConvolutionOp) -> bool:
    """Return whether the op is not one that the planner has made itself."""
    return PLANNED not in op.attributes


def choose_form(site: ConvSite, run: Run) -> FormChoice:
    """Decide what becomes of an op: by timing if `tune=True` and that is possible, and else by the cost model.

    If the target's model is too rough to act on (`needs_tuning`), an op with forms to time stays until they are timed.
    """
    task = site.task
    target = site.target
    model_choice = choose_by_model(task, target)
    if not (run.options.tune or target.needs_tuning):
        return model_choice
    if task.sharded or is_all_zeros(task.problem) or target.why_never_rewritten(task):
        return model_choice
    forms = _fitting_forms(task, target)
    if not forms:
        return model_choice

    # The op itself, which None stands for, competes too if the platform can run it.
    contenders: list[Form | None] = [*forms] if target.must_change(task) else [None, *forms]
    timed = tune(site, contenders) if run.options.tune else None
    if timed is None and target.needs_tuning:
        others = min(len(forms), target.max_timed_forms) - 1
        more = f", and {others} more" if others else ""
        return FormChoice(None, f"tune=True would time: {forms[0]}{more}", is_tunable=True)
    if timed is None:
        return model_choice
    if timed.form is None:
        return FormChoice(None, "it was timed, and no form was faster")
    return FormChoice(timed.form, f"{timed.form} (timed)", timed.gain, is_timed=True)


def force_form(site: ConvSite, words: str) -> FormChoice:
    """Choose the best form whose description or stored name contains `words`, whether or not it is expected to gain."""
    found = () if is_all_zeros(site.task.problem) else best_plans(site.task, site.target, trusted=False, words=words)
    if not found:
        return FormChoice(None, f"no form's name contains '{words}'")
    return FormChoice(found[0].form, str(found[0].form))


def forms_to_time(task: Task, target: Target) -> list[Form]:
    """Return the forms that tuning would time against the op."""
    return _fitting_forms(task, target)[: target.max_timed_forms]


def _fitting_forms(task: Task, target: Target) -> list[Form]:
    """Return the best forms within the memory limit, trusted or not, led by the cost model's own choice."""
    ranked = (*best_plans(task, target)[:1], *best_plans(task, target, trusted=False))
    return list(dict.fromkeys(plan.form for plan in ranked if plan.temporary_bytes <= task.memory_limit))


@functools.lru_cache(maxsize=4096)
def choose_by_model(task: Task, target: Target) -> FormChoice:
    """Decide by the cost model alone.

    An op that the platform cannot run gets the best form at any cost. Any other op gets it only if it is within the
    memory limit, is clearly faster, and saves enough time in all its runs together. If the op runs less often than
    usual, that saving must also be several times the form's compile time.
    """
    is_required = target.must_change(task)
    if reason := target.why_never_rewritten(task):
        return FormChoice(None, reason)
    if not is_required and (reason := _why_not_worth_planning(task, target)):
        return FormChoice(None, reason)
    if is_all_zeros(task.problem):
        return FormChoice(Form((), Zeros()), str(Zeros()))

    ranked = best_plans(task, target)
    if is_required and not (ranked and ranked[0].temporary_bytes <= task.memory_limit):
        # Some form must be built, so those that were never measured are considered too.
        ranked = best_plans(task, target, trusted=False)
    if not ranked:
        return FormChoice(None, "no form is known to be faster")
    best = ranked[0]
    stock_seconds = target.stock_seconds(task)
    gain = stock_seconds / max(best.seconds, 1e-9)
    message = f"{best.form}{_fft_hint(task, target, min(stock_seconds, best.seconds))}"

    if best.temporary_bytes > task.memory_limit:
        excess = f"no form is within the memory limit: the smallest may take {best.temporary_bytes} bytes"
        return FormChoice(best.form, f"{message} ({excess})") if is_required else FormChoice(None, excess)
    if not is_required:
        saving = stock_seconds - best.seconds
        if task.runs < USUAL_RUNS and saving * task.runs < _SELDOM_MARGIN * best.compile_seconds:
            return FormChoice(None, "it runs too seldom to pay for compiling a form")
        if not target.is_clear_gain(best.form, gain) or not CompileContext.is_worth_planning(saving, task.runs):
            hint = _fft_hint(task, target, stock_seconds)
            return FormChoice(None, f"no form is expected to be clearly faster{hint}")
    return FormChoice(best.form, message, gain if math.isfinite(gain) else None)


def _why_not_worth_planning(task: Task, target: Target) -> str | None:
    """Return why no form is even costed for an op that need not change, or None if forms are."""
    if task.sharded:
        return "it is sharded, and a form could make the partitioner gather it"
    if is_all_zeros(task.problem):
        return "it reads no input"
    if reason := target.why_left_alone(task):
        return reason
    return (
        None if CompileContext.is_worth_planning(target.stock_seconds(task), task.runs) else "it is too small to gain"
    )


def _fft_hint(task: Task, target: Target, expected_seconds: float) -> str:
    """Return words that point to `fast_math` if an FFT would take much less than `expected_seconds`, or else none.

    They give no figure, because the cost model's may be far off.
    """
    taps = math.prod(min(window.taps, window.output) for window in task.problem.conv.windows)
    if task.fast_math or task.sharded or taps < _MIN_FFT_TAPS:
        return ""
    ranked = best_plans(replace(task, fast_math=True), target)
    if not ranked or ranked[0].form.lowering != Fourier() or expected_seconds < _MIN_FFT_GAIN * ranked[0].seconds:
        return ""
    return " (with fast_math=True, an FFT is expected to be much faster)"
