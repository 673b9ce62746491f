"""What the passes do to a function, line by line of its source."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from jax.extend.mlir import ir

from hlopass._diagnostics import frames
from hlopass._program import Program
from hlopass._settings import Keywords, effective_options
from hlopass._table import Table, show
from hlopass.passes.manager.options import checked_platform
from hlopass.passes.manager.run import Remark
from hlopass.passes.manager.runner import Pipeline

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class Row:
    source: str
    op: str
    pass_name: str
    rewritten: bool
    message: str
    gain: float | None


@dataclass(frozen=True, repr=False)
class Explanation(Table):
    """One row for each op that a pass rewrote, or left alone for a reason."""

    platform: str
    rows: tuple[Row, ...]
    _ran: bool = True

    _HEADER = ("source", "op", "pass", "gain", "form, or why it was left alone")

    def _cells(self) -> list[Sequence[str]]:
        return [
            (
                row.source,
                row.op if count == 1 else f"{row.op} ({count} times)",
                row.pass_name,
                "" if row.gain is None else f"{row.gain:.1f}x",
                row.message if row.rewritten else f"left alone: {row.message}",
            )
            for row, count in collections.Counter(self.rows).items()
        ]

    def _summary(self) -> str:
        if not self._ran:
            return "hlopass is turned off: its options, or HLOPASS_OPTIONS, leave no pass to run."
        if not self.rows:
            return f"Nothing to rewrite for {self.platform}."
        rewritten = sum(row.rewritten for row in self.rows)
        gains = " Gains are expected for each op, not measured: hlopass.check measures the whole."
        counts = f"For {self.platform}: {rewritten} rewritten, {len(self.rows) - rewritten} left alone."
        return counts + gains * any(row.gain is not None for row in self.rows)


def explain(
    fn: Callable[..., Any], /, *args: Any, platform: str | None = None, **options: Unpack[Keywords]
) -> Explanation:
    """Prints and returns a table of what the passes rewrite in `fn(*args)`, and of what they leave alone and why.

    It only lowers `fn`, so the arguments may be `jax.ShapeDtypeStruct`s, and `platform` may name a device that this
    machine lacks. The options are those of `enable`, but a pass that fails always raises.
    """
    pipeline = Pipeline.of(effective_options(options))
    lowering = Program("explain", fn, args).lower(None if platform is None else checked_platform(platform))
    _, remarks = lowering.rewritten(pipeline)
    explanation = Explanation(lowering.platforms[0], tuple(map(_row, remarks)), bool(pipeline.steps))
    show(explanation)
    return explanation


def _row(remark: Remark) -> Row:
    op = remark.op_name.removeprefix("stablehlo.")
    if 1 <= len(remark.operand_types) <= 2:
        op += " " + ", ".join(str(kind).removeprefix("tensor<").removesuffix(">") for kind in remark.operand_types)
    return Row(_source(remark.location), op, remark.pass_name, remark.rewritten, remark.message, remark.gain)


def _source(location: ir.Location) -> str:
    """The innermost line of the user's own code: the one that calls a library's layer, not one inside the layer."""
    places = list(frames(location))
    own = [place for place in places if _LIBRARY_FOLDERS.isdisjoint(Path(place.file).parts)]
    if not places:
        return "unknown"
    file, line, _ = (own or places)[0]
    with contextlib.suppress(ValueError):
        file = str(Path(file).relative_to(os.getcwd()))
    return f"{file}:{line}"
