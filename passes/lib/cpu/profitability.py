"""The one place that decides whether a rewrite on CPU pays.

A kernel is a wall to XLA: its operands and its results are stored, and nothing fuses across it. So a pass states both
ways to compute an op, and the gate adds what each of them breaks.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import find_ops_by_name, has_static_shape, is_op
from hlopass.dialect_utils.loops.trips import Trips
from hlopass.passes.lib.cpu.runtime import loading
from hlopass.passes.lib.cpu.runtime.description import description_of, kernel_ops
from hlopass.passes.lib.cpu.storage import Storage, size_of
from hlopass.passes.lib.manager.run import CompileContext, Run

# To call a kernel, and to start the fusions that it keeps apart. XLA compiles a small loop as a whole, unless it holds
# a call, and a trip of that can take a tenth of this.
CALL_SECONDS = 1e-6
# To write a byte and read it again.
_STORE_SECONDS = 8e-11
# The C library maps a block of this size anew in every run, and Linux then clears each byte.
_FRESH_BYTES, _CLEAR_SECONDS = 32 << 20, 3e-10
# A new buffer may be this many times as large as the program's largest, or have this size.
_MOST_GROWTH, _SMALL_BYTES = 2, 1 << 20
# To load LLVM, and to compile a kernel.
_START_SECONDS, _KERNEL_SECONDS = 0.1, 0.025
# Once the rewrites save the clear share of a program's time, its kernels may take any time to compile. Until then they
# have the spare seconds and no more memory, and each must save the least share.
_CLEAR_SHARE, _SPARE_SECONDS, _LEAST_SHARE = 0.25, 0.18, 0.05
# The least that XLA takes for a multiply-add of a product, and for an element of a reduction or a costly function.
_PRODUCT_SECONDS, _ELEMENT_SECONDS = 2e-11, 4e-10
_COSTLY = "reduce", "reduce_window", "exponential", "log", "tanh", "logistic", "sine", "cosine", "sort", "fft"

TOO_SMALL = "it is too small to gain"


class Cost(NamedTuple):
    """One way to compute an op."""

    seconds: float
    """With its operands in buffers."""
    stored: Sequence[ir.Value] = ()
    """The module's values that it needs in buffers, or leaves in them."""
    scratch_bytes: int = 0


@dataclass(frozen=True, eq=False)
class Proposal:
    op: ir.OpView
    words: str
    stock: Cost
    ours: Cost
    build: Callable[[], object] = lambda: None
    kernels: int = 1
    """How many calls it adds."""
    code: Hashable = None
    """Offers with the same share their kernels."""
    shards: int = 1
    """Into how many the stored values are cut. All else is for one device."""


class Profitability:
    def __init__(self, module: ir.Module, run: Run) -> None:
        self._module, self._run = module, run
        self.constants = Constants(graph := CallGraph(module))
        self.storage, self._trips = Storage(module, graph), Trips(graph)
        self._differences: dict[Proposal, tuple[list[int], list[int]]] = {}

    def is_negligible(self, op: ir.OpView, seconds: float) -> bool:
        """Whether saving this much in each run of `op` would not pay for planning it."""
        return not CompileContext.is_worth_planning(seconds, self._run._context.runs * self._trips.of(op))

    def decide(self, choices: Sequence[Sequence[Proposal]]) -> None:
        """For each op, in program order, takes the first of its offers that pays, or says why none does."""
        reasons = {offer: self.refusal(offer) for offers in choices for offer in offers}

        def best(offers: Sequence[Proposal]) -> Proposal:
            return next((offer for offer in offers if reasons[offer] is None), offers[0])

        reasons |= self._not_compiled([offer for offer in map(best, choices) if offer.kernels and not reasons[offer]])
        chosen = list(map(best, choices))
        for offer in chosen:
            if reason := reasons[offer]:
                self._run.left_alone(offer.op, reason)
            else:
                self._run.rewrote(offer.op, offer.words)
                self._run._expect_saving(self._saving(offer) * self._trips.of(offer.op))
                self.credit(offer)
        # An offer may name the result of an earlier op, which is gone once that op's offer is built.
        for offer in reversed(chosen):
            if not reasons[offer]:
                offer.build()

    def credit(self, offer: Proposal) -> None:
        """Notes that it is taken."""
        self._run._saved_seconds += self._saving(offer) * self._trips.of(offer.op)

    def refusal(self, offer: Proposal) -> str | None:
        """Why the offer does not pay, apart from the time to compile it."""
        new, _ = self._difference(offer)
        if (largest := max(new, default=0)) > _SMALL_BYTES:
            held = max([self.storage.largest, *map(size_of, offer.stock.stored)]) // offer.shards
            if largest > _MOST_GROWTH * held:
                return f"XLA would have to store a tensor of {largest} bytes that it now only computes"
        touched = sum(map(size_of, (*offer.op.operands, *offer.op.results))) // offer.shards
        if (more := self._more_bytes(offer)) > self._run.options.memory_budget(touched):
            return f"it would take {more} more bytes, which is past the memory limit"
        if not self.is_negligible(offer.op, self._saving(offer)):
            return None
        if new and not self.is_negligible(offer.op, self._saving(offer) + _storing(new)):
            return "XLA fuses it with the ops around it, whose results would have to be stored"
        return TOO_SMALL if offer.ours.seconds < offer.stock.seconds else "XLA's own code is expected to be as fast"

    def _difference(self, offer: Proposal) -> tuple[list[int], list[int]]:
        """The bytes of each value that only the offer stores, and of each that only stock does."""

        if offer not in self._differences:
            self._differences[offer] = (
                self._only(offer, offer.ours, offer.stock),
                self._only(offer, offer.stock, offer.ours),
            )
        return self._differences[offer]

    def _only(self, offer: Proposal, way: Cost, other: Cost) -> list[int]:
        values = (value for value in dict.fromkeys(way.stored) if value not in other.stored)
        return [size_of(value) // offer.shards for value in values if not self.storage.is_stored(value, offer.op)]

    def _more_bytes(self, offer: Proposal) -> int:
        new, freed = self._difference(offer)
        return sum(new) - sum(freed) + offer.ours.scratch_bytes - offer.stock.scratch_bytes

    def _saving(self, offer: Proposal) -> float:
        new, freed = self._difference(offer)
        storing = _storing(new) - sum(freed) * _STORE_SECONDS
        return offer.stock.seconds - offer.ours.seconds - offer.kernels * CALL_SECONDS - storing

    def _not_compiled(self, offers: list[Proposal]) -> dict[Proposal, str]:
        """Those whose kernels are not worth waiting for, or cannot run."""
        if not offers:
            return {}
        savings, counts = defaultdict[Hashable, float](float), {offer.code: offer.kernels for offer in offers}
        for offer in offers:
            savings[offer.code] += self._saving(offer) * self._trips.of(offer.op)
        kept, whole = set(savings), self._least_seconds / max(offer.shards for offer in offers)
        if self._run._saved_seconds + sum(savings.values()) < _CLEAR_SHARE * whole:
            seconds = _START_SECONDS + _KERNEL_SECONDS * len(set(map(description_of, kernel_ops(self._module))))
            for code in sorted(savings, key=lambda code: -savings[code]):
                seconds += _KERNEL_SECONDS * counts[code]
                if seconds > _SPARE_SECONDS or savings[code] < _LEAST_SHARE * whole:
                    kept.remove(code)
            kept -= {offer.code for offer in offers if self._more_bytes(offer) > 0}
        if kept and not loading.start():
            return dict.fromkeys(offers, "no kernel can run here")
        reason = "a kernel would save too little of the program's time to be worth compiling"
        return {offer: reason for offer in offers if offer.code not in kept}

    @functools.cached_property
    def _least_seconds(self) -> float:
        """Of one run of XLA's own ops, from the heaviest alone."""
        ops = find_ops_by_name(self._module, [f"stablehlo.{name}" for name in ("dot_general", *_COSTLY)])
        return sum(_least_seconds(op) * self._trips.of(op) for op in ops if has_static_shape(op.operands[0]))


def _storing(sizes: list[int]) -> float:
    """The seconds for new buffers."""
    return sum(sizes) * (_STORE_SECONDS + _CLEAR_SECONDS * (sum(sizes) >= _FRESH_BYTES))


def _least_seconds(op: ir.OpView) -> float:
    shape = op.operands[0].type.shape
    if not is_op(op, stablehlo.DotGeneralOp):
        return math.prod(shape) * _ELEMENT_SECONDS
    summed = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"]).lhs_contracting_dimensions
    return abs(math.prod(op.results[0].type.shape)) * math.prod(shape[axis] for axis in summed) * _PRODUCT_SECONDS
