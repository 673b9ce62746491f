"""Deciding, for one op, between its best form and leaving it as it is."""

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
from hlopass.passes.lib.conv.search.planner import plans
from hlopass.passes.lib.conv.search.tuning.timed import tune
from hlopass.passes.lib.conv.target import Target
from hlopass.passes.lib.manager.run import USUAL_RUNS, CompileContext, Run

# For an op that runs seldom, stock may be this many times as fast as expected.
_SELDOM_MARGIN = 3


@dataclass(frozen=True)
class Choice:
    """A form, or None to leave the op alone, and the words for the remark."""

    form: Form | None
    message: str
    gain: float | None = None
    is_tunable: bool = False
    """Whether the op stays only because it was not timed."""
    is_timed: bool = False
    """Then it is final: the hosts of a job agree on the form, but not on its gain."""

    def apply(self, site: ConvSite, run: Run) -> None:
        is_open = self.form is not None and not self.is_timed and not site.target.must_change(site.task)
        if is_open and self.gain and (reason := site.veto(site.op, site.task, self.gain)):
            run.left_alone(site.op, reason)
        elif self.form is not None:
            run.rewrote(site.op, self.message, self.gain)
            if self.gain:
                trips = site.task.runs / run._context.runs
                run._expect_saving(site.target.stock_seconds(site.task) * (1 - 1 / self.gain) * trips)
            site.rewrite(self.form)
        elif self.is_tunable:
            run._left_to_tuning(site.op, self.message)
        else:
            run.left_alone(site.op, self.message)


def is_unplanned(op: stablehlo.ConvolutionOp) -> bool:
    return PLANNED not in op.attributes


def choose(site: ConvSite, run: Run) -> Choice:
    task, target = site.task, site.target
    choice = by_model(task, target)
    if not (run.options.tune or target.needs_tuning):
        return choice
    forms = [] if task.sharded or is_all_zeros(task.problem) or target.why_kept(task) else _fitting_forms(task, target)
    timed = tune(site, [*([] if target.must_change(task) else [None]), *forms]) if forms and run.options.tune else None
    if timed is None and forms and target.needs_tuning:
        others = min(len(forms), target.most_timed) - 1
        return Choice(None, f"tune=True would time: {forms[0]}" + f", and {others} more" * bool(others), None, True)
    if timed is None:
        return choice
    if timed.form is None:
        return Choice(None, "it was timed, and no form was faster")
    return Choice(timed.form, f"{timed.form} (timed)", timed.gain, is_timed=True)


def forced(site: ConvSite, words: str) -> Choice:
    found = () if is_all_zeros(site.task.problem) else plans(site.task, site.target, trusted=False, words=words)
    return Choice(found[0].form, str(found[0].form)) if found else Choice(None, f"no form's name holds '{words}'")


def forms_to_time(task: Task, target: Target) -> list[Form]:
    return _fitting_forms(task, target)[: target.most_timed]


def _fitting_forms(task: Task, target: Target) -> list[Form]:
    """Best first, but led by the one that the cost model alone would choose."""
    ranked = (*plans(task, target)[:1], *plans(task, target, trusted=False))
    return list(dict.fromkeys(plan.form for plan in ranked if plan.temporary_bytes <= task.memory_limit))


@functools.lru_cache(maxsize=4096)
def by_model(task: Task, target: Target) -> Choice:
    required = target.must_change(task)
    if reason := target.why_kept(task) or (not required and _why_not_worth_planning(task, target)):
        return Choice(None, reason)
    if is_all_zeros(task.problem):
        return Choice(Form((), Zeros()), str(Zeros()))
    ranked = plans(task, target)
    if required and not (ranked and ranked[0].temporary_bytes <= task.memory_limit):
        ranked = plans(task, target, trusted=False)
    if not ranked:
        return Choice(None, "no form is known to be faster")
    best, stock = ranked[0], target.stock_seconds(task)
    gain = stock / max(best.seconds, 1e-9)
    message = f"{best.form}{_hint(task, target, min(stock, best.seconds))}"
    if best.temporary_bytes > task.memory_limit:
        excess = f"no form is within the memory limit: the leanest may take {best.temporary_bytes} bytes"
        return Choice(best.form, f"{message} ({excess})") if required else Choice(None, excess)
    saving = (stock - best.seconds) * task.runs
    if task.runs < USUAL_RUNS and saving < _SELDOM_MARGIN * best.compile_seconds and not required:
        return Choice(None, "it runs too seldom to pay for compiling a form")
    if not required and (
        not target.is_clear_gain(best.form, gain)
        or not CompileContext.is_worth_planning(stock - best.seconds, task.runs)
    ):
        return Choice(None, f"no form is expected to be clearly faster{_hint(task, target, stock)}")
    return Choice(best.form, message, gain if math.isfinite(gain) else None)


def _why_not_worth_planning(task: Task, target: Target) -> str | None:
    if task.sharded:
        return "it is sharded, and a form could make the partitioner gather it"
    if is_all_zeros(task.problem):
        return "it reads no input"
    if reason := target.why_left_alone(task):
        return reason
    return (
        None if CompileContext.is_worth_planning(target.stock_seconds(task), task.runs) else "it is too small to gain"
    )


def _hint(task: Task, target: Target, expected: float) -> str:
    """Points to `fast_math` where an FFT would be much faster still."""
    if task.fast_math or task.sharded or math.prod(min(w.taps, w.output) for w in task.problem.conv.windows) < 64:
        return ""
    best = next(iter(plans(replace(task, fast_math=True), target)), None)
    if not best or best.form.ending != Fourier() or expected < 2 * best.seconds:
        return ""
    return f" (with fast_math=True, an FFT is expected to be {expected / best.seconds:.0f} times faster than this)"
