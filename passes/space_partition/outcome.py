"""What the regions of a module would gain, and the remarks on them. Both wait until all blocks have been tried."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from jax.extend.mlir import ir

from hlopass.passes.lib.manager.run import Run
from hlopass.passes.space_partition.communication_cost import Communication

# A region fuses otherwise than XLA's own code, and may store another shard. So it must save this share of the bytes.
_LEAST_SAVING = 0.1
# One that has another gain may move this much more than the estimate of XLA's bytes, which is rough.
_MOST_RATIO, _SLACK_BYTES = 1.25, 1 << 10
# Halos take more, smaller messages than a gather. Past a few, each further collective must save this many bytes. In
# multigrid loops on 8 CPU devices, a region broke even between 64 and 256 KiB, or 16 and 64 if it saved products too.
_FEW_COLLECTIVES, _LATENCY_BYTES, _LATENCY_BYTES_WITH_GAINS = 16, 128 << 10, 32 << 10


class Note(NamedTuple):
    op: ir.OpView
    message: str
    is_rewrite: bool = False
    needs_regions: bool = True
    """Whether it is true only if the regions are kept."""


@dataclass
class PartitionOutcome:
    """The traffic is that of one run, for the ops that the regions replace."""

    stock: Communication = field(default_factory=Communication)
    regions: Communication = field(default_factory=Communication)
    has_layers: bool = False
    """Whether a region holds a convolution or a pool. Their arithmetic outweighs the latency of their halos."""
    gains_otherwise: bool = False
    """Whether a region saves more than bytes, as it does with a layer, a resize, or a loop's lanes or probes."""
    is_needed: bool = False
    """Whether a region holds an op on which XLA's partitioner would abort the process."""
    replaced: list[ir.OpView] = field(default_factory=list)
    """The ops that are no longer needed, each before those that it reads."""
    notes: list[Note] = field(default_factory=list)

    @property
    def is_rewritten(self) -> bool:
        return any(note.is_rewrite for note in self.notes)

    def refusal(self) -> str | None:
        """Returns why XLA's partitioner would do as well, or None if the regions pay."""
        if self.is_needed:
            return None
        stock, regions = self.stock, self.regions
        extra = regions.collectives - stock.collectives
        latency = extra * (_LATENCY_BYTES_WITH_GAINS if self.gains_otherwise else _LATENCY_BYTES)
        if not self.has_layers and extra > _FEW_COLLECTIVES and stock.bytes - regions.bytes < latency:
            return f"a region would take {regions.collectives} collectives for XLA's {stock.collectives} small ones"
        if self.gains_otherwise:
            pays = regions.bytes <= _MOST_RATIO * stock.bytes + _SLACK_BYTES
        else:
            pays = regions.bytes < (1 - _LEAST_SAVING) * stock.bytes
        expected = f"XLA is expected to move {stock.bytes} bytes, and a region would move {regions.bytes}"
        return None if pays else expected

    def report(self, run: Run, refusal: str | None) -> None:
        first = next((note for note in self.notes if note.is_rewrite), None)
        if refusal and first:
            run.left_alone(first.op, f"it stays with XLA's partitioner: {refusal}")
        for note in self.notes:
            if not (refusal and first and note.needs_regions):
                (run.rewrote if note.is_rewrite else run.left_alone)(note.op, note.message)
