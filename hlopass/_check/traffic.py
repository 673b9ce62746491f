"""Count what one device receives from the others, by the lines of source that cause it.

A collective in a loop counts once for each trip. If the trip count is not known, it is shown per trip, apart from the
rest. Both sides of a comparison must count a loop in the same way, or their ratio means nothing: XLA may find the trip
count of stock's loop and miss that of the rewritten one. `count_traffic` therefore takes both sides at once.

A *side* is the program as stock JAX compiles it, or as hlopass does. A `Transfer` is one collective instruction of a
compiled side (`hlo_stats.py`). Its *labels* lead back to the StableHLO ops that it came from (`labels.py`).
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jax.extend.mlir.dialects import stablehlo

from hlopass._check.hlo_stats import EnclosingLoop, Transfer
from hlopass._check.labels import LabelledModule
from hlopass._diagnostics import SourcePosition
from hlopass._locations import format_source
from hlopass._report import VERBOSE_HINT, TextTable, format_count, split_ranked
from hlopass.dialect_utils import Loop

# How many lines of source the table shows, unless the report is verbose.
_MAX_ROWS = 6

# This identifies a loop on both sides: the user's line, and the exact place that made the loop, perhaps in a library.
_LoopKey = tuple[str, SourcePosition | None]


class _TrafficRow(NamedTuple):
    """What identifies a row of the table."""

    source: str
    is_per_trip: bool
    """Whether the row is for collectives inside a loop whose trip count is not known."""


@dataclass(frozen=True)
class Traffic:
    """What one device receives in one run. A loop counts for all its trips, or for one if their number is not known."""

    bytes: int
    """The total size of the results of the collectives."""
    collectives: Counter[str]
    """How often each kind of collective runs."""
    per_trip: Traffic | None = None
    """What the device receives in one trip of each loop of unknown length, or None if no such loop communicates."""
    _rows: dict[_TrafficRow, list[Transfer]] = field(default_factory=dict, repr=False, compare=False)

    def __str__(self) -> str:
        return f"{self.bytes / 1024:,.1f} KiB: {format_counts(self.collectives)}" if self.collectives else "nothing"


class CompiledSide(NamedTuple):
    """The collectives of one side of a comparison, and the module that was compiled."""

    transfers: Sequence[Transfer]
    labelled: LabelledModule


def count_traffic(sides: Sequence[CompiledSide | None]) -> list[Traffic | None]:
    """Return the traffic of each side, or None for a side that is None because it did not compile.

    A loop whose trip count is unknown on one side is treated as unknown on all.
    """
    completed = [None if side is None else _with_trips_from_stablehlo(side) for side in sides]
    unknown_loops: set[_LoopKey] = set()
    for side in filter(None, completed):
        for transfer in side.transfers:
            unknown_loops.update(_loop_key(side, loop) for loop in transfer.loops if loop.trips is None)
    return [None if side is None else _traffic_of(side, unknown_loops) for side in completed]


def sum_transfers(transfers: Iterable[Transfer]) -> tuple[int, Counter[str]]:
    """Return the bytes that the transfers move in one run, and how often each kind of collective runs."""
    size = 0
    counts = Counter[str]()
    for transfer in transfers:
        size += transfer.bytes * transfer.times
        counts += {transfer.kind: transfer.times}
    return size, counts


def format_counts(counts: Counter[str]) -> str:
    """Return a counter as text, such as `4 all-gather, 8 all-reduce`."""
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "none"


def traffic_table(sides: Sequence[Traffic | None], limit: int | None) -> TextTable | None:
    """Return the table of what stock and hlopass receive, largest first, or None if neither has a collective.

    With a `limit`, at most that many lines of source are shown, and never more than `_MAX_ROWS`. None shows them all.
    """
    sizes = Counter[_TrafficRow]()
    for side in filter(None, sides):
        sizes.update({row: sum_transfers(transfers)[0] for row, transfers in side._rows.items()})
    if not sizes:
        return None
    ranked = [row for row, _ in sizes.most_common()]
    shown, folded = split_ranked(ranked, limit, at_most=_MAX_ROWS)

    def table_row(title: str, rows: Sequence[_TrafficRow], if_empty: str = "") -> list[str]:
        """Return the title, and each side's total over `rows`. A side that did not compile gets an empty cell."""
        entries = [title]
        for side in sides:
            if side is None:
                entries.append("")
                continue
            traffic = Traffic(*sum_transfers(transfer for row in rows for transfer in side._rows.get(row, ())))
            entries.append(str(traffic) if traffic.collectives else if_empty)
        return entries

    table = []
    for row in shown:
        source = format_source(row.source)
        table.append(table_row(f"{source}, per trip" if row.is_per_trip else source, [row]))
    note = "This is for one device in one run, with every trip of a loop counted."
    if per_trip := [row for row in ranked if row.is_per_trip]:
        table.append(table_row("in all, once", [row for row in ranked if not row.is_per_trip], "nothing"))
        table.append(table_row("in all, per trip", per_trip, "nothing"))
        note = "This is for one device. A loop whose trip count is not known is counted per trip, on both sides."
    else:
        table.append(table_row("in all", ranked, "nothing"))
    if folded:
        note += f" The total includes {format_count(len(folded), 'more line')} ({VERBOSE_HINT})."
    return TextTable(("source", "stock receives", "hlopass receives"), table, note)


def _loop_key(side: CompiledSide, loop: EnclosingLoop) -> _LoopKey:
    """Return what a loop has in common with the loop that replaces it, which inherits its location."""
    return side.labelled.origin(loop.labels).source, side.labelled.position(loop.labels)


def _with_trips_from_stablehlo(side: CompiledSide) -> CompiledSide:
    """Fill in the trip counts that XLA has not found, but that the `stablehlo.while` ops show."""

    def complete(loop: EnclosingLoop) -> EnclosingLoop:
        op = side.labelled.op(loop.labels)
        if loop.trips is None and isinstance(op, stablehlo.WhileOp):
            return loop._replace(trips=Loop(op).trips)
        return loop

    completed = {loop: complete(loop) for loop in {loop for transfer in side.transfers for loop in transfer.loops}}
    transfers = [each._replace(loops=tuple(completed[loop] for loop in each.loops)) for each in side.transfers]
    return CompiledSide(transfers, side.labelled)


def _traffic_of(side: CompiledSide, unknown_loops: set[_LoopKey]) -> Traffic:
    """Sum the transfers of one side, and ignore the trip counts of `unknown_loops`.

    Take a collective in a loop of 4 trips, in a loop of unknown length, in a loop of 10 trips. It counts 4 times per
    trip of the unknown loop, and 40 times in `Traffic.bytes`.
    """
    rows: dict[_TrafficRow, list[Transfer]] = defaultdict(list)
    in_one_run = []
    in_one_trip = []
    for transfer in side.transfers:
        loops = tuple(
            loop._replace(trips=None) if _loop_key(side, loop) in unknown_loops else loop for loop in transfer.loops
        )
        counted = transfer._replace(loops=loops)
        in_one_run.append(counted)
        unknown_depths = [depth for depth, loop in enumerate(loops) if loop.trips is None]
        if unknown_depths:
            # The loops are listed outermost first. For one trip of the innermost unknown loop, drop those around it.
            # That loop itself counts as one trip. The table's row shows this count, in place of that for a whole run.
            counted = transfer._replace(loops=loops[unknown_depths[-1] :])
            in_one_trip.append(counted)
        origin = side.labelled.origin(transfer.labels)
        rows[_TrafficRow(origin.source or origin.op, is_per_trip=bool(unknown_depths))].append(counted)
    per_trip = Traffic(*sum_transfers(in_one_trip)) if in_one_trip else None
    return Traffic(*sum_transfers(in_one_run), per_trip, dict(rows))
