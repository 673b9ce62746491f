"""The state that the rewrites of one loop share: its sites, its memory budget, and why a site stays."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.ops import FRONTEND_ATTRIBUTES, is_opted_out
from hlopass.dialect_utils.loops.collective import COLLECTIVES
from hlopass.dialect_utils.tensor.sizes import ceil_div
from hlopass.passes.collective_pipeline.draft import Draft
from hlopass.passes.collective_pipeline.partial_sums import PartialSums
from hlopass.passes.collective_pipeline.sharded_sum import SHARES
from hlopass.passes.collective_pipeline.sites import Collective, CommunicationSite, noun
from hlopass.passes.lib.manager.run import Run

# Stays on a loop whose budget ran out, so that a second run of the pass does not spend it again.
_SPENT = "hlopass.spent_bytes"


class Refusal(Exception):
    """Why a site cannot be moved, as the end of a remark."""


class LoopRewrite:
    def __init__(self, loop: Draft, run: Run, partial_sums: PartialSums, starts: int) -> None:
        """`starts` is how often the loops and calls around this loop start it."""
        self.loop = loop
        self._starts = starts
        self.run = run
        self.reasons: dict[ir.OpView, list[str]] = defaultdict(list)
        self.moves = 0
        self.keeps_a_sum = False
        self.spares_memory = run.options.memory_limit is None
        self._partial_sums = partial_sums
        attributes = loop.op.attributes
        self._spent = ir.IntegerAttr(attributes[_SPENT]).value if _SPENT in attributes else 0
        self._refused = 0

    @cached_property
    def _budget(self) -> int:
        return self.run.options.memory_budget(max(site.local_bytes + site.result_bytes for site in self.sites()))

    @property
    def total_trips(self) -> float:
        """How many terms a partial sum may get, if it goes on to leave all loops. It is infinite if unknown."""
        return math.inf if self.loop.trips is None else self.loop.trips * self._starts

    def sites(self) -> list[CommunicationSite]:
        """The sites directly in the body that a rewrite may look at."""
        found, spares_memory = list[CommunicationSite](), self.spares_memory
        for op in self.loop.ops:
            is_collective = op.operation.name in COLLECTIVES
            if (is_collective or op in self._partial_sums) and not self.obstacle(op):
                found.append(Collective(op) if is_collective else self._partial_sums.site(op, spares_memory))
        return found

    def collectives(self) -> list[Collective]:
        return [site for site in self.sites() if isinstance(site, Collective)]

    def obstacle(self, op: ir.OpView) -> str | None:
        """What rules out every rewrite of a site."""
        if is_opted_out(op):
            return "it was traced inside hlopass.leave_alone()"
        if FRONTEND_ATTRIBUTES in op.attributes:
            return "it has frontend attributes, which may fix its place in the schedule"
        if op in self._partial_sums:
            return self._partial_sums.obstacle(op)
        if len(op.operands) != 1:
            return "it has several operands"
        if op.operands[0].type.element_type != op.results[0].type.element_type:
            return "it changes the element type"
        if {"sdy.sharding", "mhlo.sharding"}.intersection(op.attributes):
            return "it has a sharding of its own"
        return "its operand is empty" if 0 in op.operands[0].type.shape else None

    @contextmanager
    def considering(self, *sites: CommunicationSite) -> Iterator[None]:
        """Ends the block at a `Refusal`, and notes its reason for `sites`."""
        try:
            yield
        except Refusal as refusal:
            for site in sites:
                self.reasons[site.op].append(str(refusal))

    def spend(self, extra_bytes: int, purpose: str) -> None:
        """Takes memory from the budget. The sites of a loop share it, as all that they add is live at once."""
        left = max(self._budget - self._spent, 0)
        if extra_bytes > left:
            self._refused += extra_bytes
            raise Refusal(f"{purpose} would take {extra_bytes} bytes, and the memory limit leaves {left}")
        self._spent += max(extra_bytes, 0)

    def begin_round(self) -> None:
        self.reasons.clear()
        self._refused = 0

    def reason(self, op: ir.OpView) -> str:
        """Why a site stays, as the last round found."""
        if SHARES in op.attributes:
            return "its result is sharded, so it can wait only in more memory, which a memory_limit may grant"
        reason = "; ".join(self.reasons[op])
        enough = ceil_div(self._spent + self._refused, 1 << 10)
        return f"{reason}; memory_limit='{enough}KiB' would allow it" if "the memory limit" in reason else reason

    def decided(self, sites: Iterable[CommunicationSite], outcome: str) -> None:
        """Every check has passed, and the edits begin."""
        self.loop.commit()
        for site in sites:
            self.run.rewrote(site.op, f"{noun(site.op)} {outcome}")
            self.keeps_a_sum |= site.keeps_a_sum
            self.reasons.pop(site.op, None)
            self.moves += 1

    def close(self) -> None:
        if self._refused and self._spent:
            self.loop.op.attributes[_SPENT] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), self._spent)
        self.loop.close()
