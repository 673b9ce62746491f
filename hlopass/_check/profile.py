"""Find out where a program's time goes, by kind of op and by line of source.

JAX's profiler gives the time of each HLO instruction. Instructions overlap, on several threads and devices,
and the profiler slows them down, so their times do not add up to the time that `check` measures. They are used as
shares only: `profile_program` scales them so that, with the time between the instructions, they add up to that total.

A *side* is the stock program or the rewritten one. An instruction's *labels* name the StableHLO op that it came from
(`labels.py`), and that op's *origin* is its source line, layer and JAX primitive. A table's `limit` is the most entries
that the report shows in one list, or None in a verbose report.
"""

from __future__ import annotations

import re
import statistics
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jax

from hlopass._check.execute import LoadedProgram
from hlopass._check.hlo_graph import COLLECTIVE_NAMES, CONTROL_FLOW_OPCODES, HloGraph, HloInstruction
from hlopass._check.labels import LabelledModule, Labels
from hlopass._locations import OpOrigin, format_source
from hlopass._report import VERBOSE_HINT, TextTable, format_seconds, split_ranked

# This kind takes the time that belongs to no instruction, and that of the kinds that a table has no room for.
REST = "the rest"


class _OpKind(NamedTuple):
    """A row of the table of times, and how to recognise the instructions that belong to it."""

    name: str
    primitives: str
    """A regular expression for the names of the JAX primitives."""
    opcodes: tuple[str, ...]


# The kinds that do real work, in the order in which they claim a fusion that holds several.
_OP_KINDS = (
    _OpKind("convolutions", r"conv_general_dilated", ("kConvolution",)),
    _OpKind("matmuls", r"dot_general|ragged_dot.*", ("kDot",)),
    _OpKind("FFTs", r"fft", ("kFft",)),
    _OpKind("sorts", r"sort|top_k", ("kSort",)),
    _OpKind("pooling and scans", r"reduce_window.*|select_and_.*|cum\w+", ("kSelectAndScatter",)),
    # XLA:CPU splits a long reduction into a `reduce-window` and a `reduce`.
    _OpKind("reductions and norms", r"reduce(_(sum|max|min|prod|and|or))?|argm..", ("kReduce", "kReduceWindow")),
    _OpKind("gathers and scatters", r"gather|scatter.*", ("kGather", "kScatter")),
)
# An instruction that consists of these alone computes nothing.
_MOVEMENT_OPCODES = {
    *("kBitcast", "kBroadcast", "kConcatenate", "kConstant", "kCopy", "kDynamicSlice", "kDynamicUpdateSlice"),
    *("kFusion", "kGetTupleElement", "kPad", "kParameter", "kReshape", "kReverse", "kSlice", "kTranspose", "kTuple"),
}
# A single interruption can make a short op seem the slowest, so several runs are profiled, unless a run is long.
_PROFILED_RUNS = 5
_LONG_RUN_SECONDS = 2
# A kind with less than this share of the time on both sides is part of the rest, unless the report is verbose.
_MIN_SHARE = 0.01
# How many kinds are shown even if the report is short of room, and how many of the slowest ops at most.
_MIN_KINDS = 4
_MAX_HOT_SPOTS = 5


@dataclass(frozen=True)
class TimeProfile:
    """The seconds of one run of one side, divided in two ways."""

    by_kind: Mapping[str, float]
    """The seconds of each kind of op, and of `REST`. They add up to the time of a run."""
    by_origin: Mapping[OpOrigin, float]
    """The seconds of the ops of each origin. The time between instructions is left out."""


class HotSpot(NamedTuple):
    """The seconds that the ops of one origin take on each side."""

    origin: OpOrigin
    stock: float
    rewritten: float


@dataclass(frozen=True)
class HotSpots:
    """The time of every op on both sides. `rows` is sorted by the time that remains with hlopass, largest first."""

    rows: tuple[HotSpot, ...]

    def table(self, limit: int | None) -> TextTable:
        """Return the table of the slowest ops."""
        shown, folded = split_ranked(self.rows, limit, at_most=_MAX_HOT_SPOTS)
        rows = [
            (format_source(origin.source), origin.layer, origin.op, *map(_format_time, seconds))
            for origin, *seconds in shown
        ]
        note = "A fusion counts for its last op."
        if folded:
            note = f"and {len(folded)} more ({VERBOSE_HINT}). {note}"
        return TextTable(("source", "layer", "slowest ops with hlopass", "stock", "hlopass"), rows, note)


def profile_program(loaded: LoadedProgram, labelled: LabelledModule, total_seconds: float) -> TimeProfile | None:
    """Divide `total_seconds`, the time of one run, among the ops. Return None if the profiler is in use or saw none."""
    runs = _PROFILED_RUNS if total_seconds < _LONG_RUN_SECONDS else 1
    spans, run_seconds = record_spans(lambda: loaded.run()[1], runs)
    # The time of a loop, a conditional or a call is that of the instructions inside it.
    instructions = [
        instruction
        for instruction in HloGraph(loaded.executable).unfused_instructions()
        if instruction.name in spans and instruction.opcode not in CONTROL_FLOW_OPCODES
    ]
    seconds = {each: _median_seconds(spans[each.name], runs) for each in instructions}
    if sum(seconds.values()) <= 0:
        return None
    # If some instruction was running for 90% of the profiled runs, the instructions share 90% of the total.
    busy_seconds = _length_of_union(span for instruction in instructions for span in spans[instruction.name])
    scale = total_seconds * min(1.0, busy_seconds / run_seconds) / sum(seconds.values())

    by_kind: dict[str, float] = defaultdict(float)
    by_origin: dict[OpOrigin, float] = defaultdict(float)
    for instruction in instructions:
        origin = labelled.origin(_labels_for_timing(instruction))
        by_kind[_kind_of(instruction, origin)] += scale * seconds[instruction]
        by_origin[origin] += scale * seconds[instruction]
    by_kind[REST] += max(0.0, total_seconds - sum(by_kind.values()))
    return TimeProfile(dict(by_kind), dict(by_origin))


def find_hot_spots(stock: TimeProfile | None, rewritten: TimeProfile | None) -> HotSpots | None:
    """Pair the times of each origin on the two sides. Return None if neither side has a profile."""
    before = stock.by_origin if stock else {}
    after = rewritten.by_origin if rewritten else {}
    rows = [HotSpot(origin, before.get(origin, 0.0), after.get(origin, 0.0)) for origin in {**before, **after}]
    rows.sort(key=lambda row: (row.rewritten, row.stock), reverse=True)
    return HotSpots(tuple(rows)) if rows else None


def time_table(
    sides: Sequence[Mapping[str, float]], totals: Sequence[float | None], limit: int | None
) -> TextTable | None:
    """Return the table of time by kind of op, or None if no side has a profile.

    `sides` has the `by_kind` of stock and of hlopass, which is empty where there is no profile. The printed rows add
    up to the printed `totals` exactly.
    """
    largest_shares: dict[str, float] = defaultdict(float)
    for side in filter(None, sides):
        for kind in side.keys() - {REST}:
            largest_shares[kind] = max(largest_shares[kind], side[kind] / sum(side.values()))
    if not largest_shares:
        return None
    kinds = [kind for kind, share in largest_shares.items() if limit is None or share >= _MIN_SHARE]
    kinds.sort(key=lambda kind: largest_shares[kind], reverse=True)
    shown, _ = split_ranked(kinds, None if limit is None else max(limit, _MIN_KINDS))

    columns = []
    for side, total in zip(sides, totals, strict=True):
        if not side or total is None:
            # Leave a blank for each kind, for the rest and for the total.
            columns.append([""] * (len(shown) + 2))
            continue
        # Rounding down to whole microseconds leaves a remainder that is never negative, and the rest takes it.
        microseconds = [int(side.get(kind, 0.0) * 1e6) for kind in shown]
        # The total is read back from its printed form, such as "1.234 ms", so that it is rounded in the same way.
        printed_milliseconds = float(format_seconds(total).removesuffix(" ms"))
        total_microseconds = round(printed_milliseconds * 1e3)
        microseconds += [total_microseconds - sum(microseconds), total_microseconds]
        columns.append([format_seconds(count / 1e6) for count in microseconds])
    rows = list(zip([*shown, REST, "in all"], *columns, strict=True))
    return TextTable(("time by kind of op", "stock", "hlopass"), rows)


def _kind_of(instruction: HloInstruction, origin: OpOrigin) -> str:
    """Return the kind of op that an instruction counts for.

    The primitive that it came from decides first, so that a convolution is still one after a rewrite into matmuls and
    transposes. Otherwise the opcodes inside the instruction decide.
    """
    opcodes = {part.opcode for part in instruction.walk()}
    if instruction.opcode.startswith((*COLLECTIVE_NAMES, "kAsync")):
        return "collectives"
    for kind in _OP_KINDS:
        if re.fullmatch(kind.primitives, origin.primitive):
            return kind.name
    for kind in _OP_KINDS:
        if opcodes.intersection(kind.opcodes):
            return kind.name
    if instruction.opcode == "kCustomCall":
        # A generated kernel that is named after none of the primitives above is a loop fusion of a norm.
        is_generated = 'custom_call_target="hlopass' in instruction.text
        return "reductions and norms" if is_generated else "library calls and callbacks"
    return "data movement" if opcodes <= _MOVEMENT_OPCODES else "elementwise"


def _labels_for_timing(instruction: HloInstruction) -> Labels:
    """Return the labels of the op that an instruction's time counts for.

    When XLA changes the layout of a convolution, the convolution loses its labels, and only an op after it, such as
    the transpose back, keeps them.
    """
    if not instruction.labels and any(part.opcode == "kConvolution" for part in instruction.walk()):
        while not instruction.labels and instruction.users:
            instruction = instruction.users[0]
    return instruction.labels


def record_spans(run: Callable[[], float], runs: int) -> tuple[dict[str, list[tuple[float, float]]], float]:
    """Run a program `runs` times under the profiler, and return when each instruction ran and the total time.

    `run` runs it once, and returns the seconds that it took. An instruction has a (start, stop) pair in seconds for
    each run, device and trip. There are none if the profiler is already in use.
    """
    spans: dict[str, list[tuple[float, float]]] = defaultdict(list)
    end_events: dict[str, list[float]] = defaultdict(list)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            with jax.profiler.trace(folder, profiler_options=options):
                run_seconds = sum(run() for _ in range(runs))
        except RuntimeError:
            return {}, 0.0
        for file in Path(folder).rglob("*.xplane.pb"):
            data = jax.profiler.ProfileData.from_file(str(file))
            for event in (event for plane in data.planes for line in plane.lines for event in line.events):
                start = 1e-9 * event.start_ns
                if name := dict(event.stats).get("hlo_op"):
                    spans[name].append((start, start + 1e-9 * event.duration_ns))
                elif event.name.startswith("end: "):
                    end_events[event.name.removeprefix("end: ")].append(start)
    # An instruction that hands its work to other threads returns at once, and its end is an event of its own.
    for name, stops in end_events.items():
        if len(stops) == len(spans.get(name, ())):
            starts = sorted(start for start, _ in spans[name])
            spans[name] = list(zip(starts, sorted(stops), strict=True))
    return spans, run_seconds


def _median_seconds(spans: Sequence[tuple[float, float]], runs: int) -> float:
    """Return the median time of an instruction in one run, given its spans in `runs` runs one after another."""
    durations = [stop - start for start, stop in sorted(spans)]
    per_run, uneven = divmod(len(durations), runs)
    # If the runs took different branches or trips, the spans cannot be told apart, and the mean has to do.
    if uneven:
        return sum(durations) / runs
    return statistics.median(sum(durations[run * per_run : (run + 1) * per_run]) for run in range(runs))


def _length_of_union(spans: Iterable[tuple[float, float]]) -> float:
    """Return the time that at least one span covers: 5 for (0, 3), (1, 4) and (6, 7)."""
    length = 0.0
    covered_until = float("-inf")
    for start, stop in sorted(spans):
        length += max(0.0, stop - max(start, covered_until))
        covered_until = max(covered_until, stop)
    return length


def _format_time(seconds: float) -> str:
    """Return the time of an op, or an empty string if it does not exist on that side."""
    return format_seconds(seconds) if seconds else ""
