"""What the regions of a module would gain, and the remarks on them. Both wait until all blocks have been tried."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from jax.extend.mlir import ir

from hlopass.passes.manager.run import Run

# A region fuses otherwise than XLA's own code, and may store another shard. So it must save this share of the bytes.
_LEAST_SAVING = 0.1
# One that has another gain may move this much more than the estimate of XLA's bytes, which is rough.
_MOST_RATIO, _SLACK_BYTES = 1.25, 1 << 10


class Note(NamedTuple):
    op: ir.OpView
    message: str
    is_rewrite: bool = False
    needs_regions: bool = True
    """Whether it is true only if the regions are kept."""


@dataclass
class Outcome:
    """The bytes are those that one device receives in a run, for the ops that the regions replace."""

    stock_bytes: int = 0
    region_bytes: int = 0
    gains_otherwise: bool = False
    """Whether a region saves more than bytes, as it does with a layer, a resize, or a loop's lanes or probes."""
    replaced: list[ir.OpView] = field(default_factory=list)
    """The ops that are no longer needed, each before those that it reads."""
    notes: list[Note] = field(default_factory=list)

    @property
    def is_rewritten(self) -> bool:
        return any(note.is_rewrite for note in self.notes)

    def refusal(self) -> str | None:
        """Returns why XLA's partitioner would do as well, or None if the regions pay."""
        if self.gains_otherwise:
            pays = self.region_bytes <= _MOST_RATIO * self.stock_bytes + _SLACK_BYTES
        else:
            pays = self.region_bytes < (1 - _LEAST_SAVING) * self.stock_bytes
        expected = f"XLA is expected to move {self.stock_bytes} bytes, and a region would move {self.region_bytes}"
        return None if pays else expected

    def report(self, run: Run, refusal: str | None) -> None:
        first = next((note for note in self.notes if note.is_rewrite), None)
        if refusal and first:
            run.left_alone(first.op, f"it stays with XLA's partitioner: {refusal}")
        for note in self.notes:
            if not (refusal and first and note.needs_regions):
                (run.rewrote if note.is_rewrite else run.left_alone)(note.op, note.message)
