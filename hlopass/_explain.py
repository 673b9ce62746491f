"""What the passes do to a function, line by line of its source."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Unpack

from hlopass._locations import layer_of, source_of
from hlopass._program import TracedProgram
from hlopass._report import Table, show
from hlopass._settings import OptionKeywords, effective_options
from hlopass.dialect_utils.ir.ops import name_of
from hlopass.passes.lib.manager.options import checked_platform
from hlopass.passes.lib.manager.run import Remark
from hlopass.passes.lib.manager.runner import Pipeline

_SOURCES_SHOWN = 3


@dataclass(frozen=True)
class Row:
    source: str
    op: str
    pass_name: str
    rewritten: bool
    message: str
    gain: float | None
    layer: str = ""
    details: str = ""
    tunable: bool = False


@dataclass(frozen=True, repr=False)
class Explanation(Table):
    """One row for each op that a pass rewrote, or left alone for a reason."""

    platform: str
    rows: tuple[Row, ...]
    _ran: bool = True

    _HEADER = ("source", "layer", "op", "gain", "becomes")

    def _cells(self) -> list[Sequence[str]]:
        return [
            (
                _shortened(row.source),
                row.layer,
                row.op.replace("convolution", f"{row.details}:", 1) + f" ({count} times)" * (count > 1),
                "" if row.gain is None else f"{row.gain:.1f}x",
                row.message if row.rewritten else f"stays; {row.message}",
            )
            for row, count in collections.Counter(row for row in self.rows if row.rewritten or row.tunable).items()
        ]

    def _summary(self) -> str:
        if not self._ran:
            return "hlopass is turned off: its options, or HLOPASS_OPTIONS, leave no pass to run."
        if not self.rows:
            return f"Nothing to rewrite for {self.platform}."
        reasons = collections.defaultdict(list)
        for row in (row for row in self.rows if not row.rewritten and not row.tunable):
            reasons[row.message].append(row.layer or _shortened(row.source))
        lines = []
        for reason, places in sorted(reasons.items(), key=lambda pair: -len(pair[1])):
            named = list(dict.fromkeys(places))
            where = ", ".join(named[:_SOURCES_SHOWN]) + ", ..." * (len(named) > _SOURCES_SHOWN)
            lines.append(f"{len(places)} left alone: {reason} ({where})")
        rewritten = sum(row.rewritten for row in self.rows)
        gains = " Gains are expected, not measured: hlopass.check measures."
        counts = f"For {self.platform}: {rewritten} rewritten, {len(self.rows) - rewritten} left alone."
        if tunable := sum(row.tunable for row in self.rows):
            counts += f" For {tunable} of these, tune=True has forms to try on the device."
        return "\n".join([*lines, counts + gains * any(row.gain is not None for row in self.rows)])


def explain(
    fn: Callable[..., Any], /, *args: Any, platform: str | None = None, **options: Unpack[OptionKeywords]
) -> Explanation:
    """Prints and returns a table of what the passes rewrite in `fn(*args)`, and of what they leave alone and why.

    It only lowers `fn`, so the arguments may be `jax.ShapeDtypeStruct`s, and `platform` may name a device that this
    machine lacks. The options are those of `enable`, but a pass that fails always raises.
    """
    pipeline = Pipeline.from_options(effective_options(options))
    lowering = TracedProgram("explain", fn, args).lower(None if platform is None else checked_platform(platform))
    _, remarks = lowering.rewritten(pipeline)
    explanation = Explanation(lowering.platforms[0], tuple(map(_row, remarks)), bool(pipeline.steps))
    show(explanation)
    return explanation


def _row(remark: Remark) -> Row:
    op = remark.op_name.removeprefix("stablehlo.")
    if 1 <= len(remark.operand_types) <= 2:
        op += " " + ", ".join(str(kind).removeprefix("tensor<").removesuffix(">") for kind in remark.operand_types)
    place, outcome = remark.location, (remark.rewritten, remark.message, remark.gain)
    return Row(
        source_of(place), op, remark.pass_name, *outcome, layer_of(name_of(place)), remark.details, remark.is_tunable
    )


def _shortened(source: str) -> str:
    return source if len(source) <= 24 else os.path.basename(source)
