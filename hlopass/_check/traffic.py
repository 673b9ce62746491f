"""What one device receives from the others, by the lines of source that ask for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hlopass._check.hlo_stats import Transfer
from hlopass._check.profile import Labelled
from hlopass._report import Table

_ROWS = 12


@dataclass(frozen=True)
class Traffic:
    """Of one device in one run, with each trip of a loop counted."""

    bytes: int
    """Of the results of its collectives."""
    collectives: Counter[str]
    _by_source: dict[str, Traffic] = field(default_factory=dict, repr=False)

    @staticmethod
    def of(transfers: Sequence[Transfer], labelled: Labelled) -> Traffic:
        sources: dict[str, list[Transfer]] = {}
        for transfer in transfers:
            source, _, op = labelled.spot(transfer.labels)
            sources.setdefault(source or op, []).append(transfer)
        return Traffic(
            *sum_transfers(transfers), {source: Traffic(*sum_transfers(its)) for source, its in sources.items()}
        )

    def __str__(self) -> str:
        return f"{self.bytes / 1024:,.1f} KiB: {listed(self.collectives)}" if self.collectives else "nothing"


def sum_transfers(transfers: Iterable[Transfer]) -> tuple[int, Counter[str]]:
    size, counts = 0, Counter[str]()
    for transfer in transfers:
        size += transfer.bytes * transfer.times
        counts += {transfer.kind: transfer.times}
    return size, counts


def listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "none"


@dataclass(frozen=True, repr=False)
class TrafficTable(Table):
    """A side is None if its program does not compile."""

    sides: tuple[Traffic | None, Traffic | None]

    _HEADER = ("source", "stock receives", "hlopass receives")

    def __bool__(self) -> bool:
        return any(side and side.collectives for side in self.sides)

    @property
    def _sources(self) -> list[str]:
        sizes = Counter[str]()
        for side in filter(None, self.sides):
            sizes.update({source: traffic.bytes for source, traffic in side._by_source.items()})
        return [source for source, _ in sizes.most_common()]

    def _cells(self) -> list[Sequence[str]]:
        rows = [
            (source, *(str(side._by_source.get(source, "")) if side else "" for side in self.sides))
            for source in self._sources[:_ROWS]
        ]
        return [*rows, ("in all", *(str(side or "") for side in self.sides))]

    def _summary(self) -> str:
        more = len(self._sources) - _ROWS
        hidden = f" Lines that receive less are left out: {more}." * (more > 0)
        return f"On one device, in one run. Each trip of a loop counts, or one if their number is not known.{hidden}"
