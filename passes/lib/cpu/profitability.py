"""The profitability check: the one place that decides whether a rewrite on CPU pays.

XLA cannot fuse across a generated kernel, so the kernel's operands and results must be stored in buffers. A kernel that
is faster on its own can thus make a program slower or larger. Each CPU pass therefore states, in a `Proposal`, what an
op costs in stock JAX and what it would cost rewritten. `Profitability` adds the cost of lost fusion (from `storage.py`)
and of compiling, builds the proposals that still pay, and leaves a remark on each op.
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
from hlopass.dialect_utils.loops.run_counts import RunCounter
from hlopass.passes.lib.cpu.runtime import loading
from hlopass.passes.lib.cpu.runtime.description import description_of, kernel_ops
from hlopass.passes.lib.cpu.storage import MMAP_THRESHOLD_BYTES, Storage, size_in_bytes
from hlopass.passes.lib.manager.run import CompileContext, Run

# The time to call a kernel, and to start the fusions that the call keeps apart. It matters most in small loops: XLA
# compiles one as a whole unless it holds a call, and a trip can then take a tenth of this.
CALL_SECONDS = 1e-6
# The time to write a byte to a buffer and to read it again.
_STORE_SECONDS = 8e-11
# The time that Linux takes to clear a byte of a freshly mapped buffer.
_CLEAR_SECONDS = 3e-10
# A new buffer may be at most this many times the size of the program's largest one, unless it is small anyway.
_MAX_BUFFER_GROWTH = 2
_SMALL_BYTES = 1 << 20
# The time to load LLVM, and to compile one kernel.
_START_SECONDS = 0.1
_KERNEL_SECONDS = 0.025
# If the rewrites save at least this share of a program's time, their kernels may take any time to compile.
_CLEAR_SHARE = 0.25
# Otherwise compiling is capped at this budget, and each kernel must save this share and take no extra memory.
_COMPILE_BUDGET_SECONDS = 0.18
_MIN_SHARE = 0.05
# Lower bounds on XLA's time for one multiply-add of a matmul, and for one element of a costly op.
PRODUCT_SECONDS = 2e-11
_ELEMENT_SECONDS = 4e-10
_COSTLY = "reduce", "reduce_window", "exponential", "log", "tanh", "logistic", "sine", "cosine", "sort", "fft"

TOO_SMALL = "it is too small to gain"


class Cost(NamedTuple):
    """What one way of computing an op costs, on one device."""

    seconds: float
    """The time of one execution, given that the operands are in buffers."""
    stored: Sequence[ir.Value] = ()
    """The values of the module that it needs in buffers, or leaves in them."""
    scratch_bytes: int = 0
    """The size of the temporaries that it needs beside those."""


@dataclass(frozen=True, eq=False)
class Proposal:
    """A rewrite of one op that a pass proposes, with the costs of the op as it is (`stock`) and rewritten (`ours`)."""

    op: ir.OpView
    message: str
    """The remark to leave if the proposal is accepted."""
    stock: Cost
    ours: Cost
    build: Callable[[], object] = lambda: None
    """Rewrites the IR. It is called only if the proposal is accepted."""
    kernels: int = 1
    """The number of kernel calls that the rewrite adds."""
    code: Hashable = None
    """A key for the machine code. Proposals with equal keys share their kernels, which are compiled once."""
    shards: int = 1
    """The number of shards of the stored values, whose types in the module are global. All other figures are for one
    device.
    """


class Profitability:
    """Accepts or refuses the proposals of one pass on one module."""

    def __init__(self, module: ir.Module, run: Run) -> None:
        graph = CallGraph(module)
        self._module = module
        self._run = run
        self.constants = Constants(graph)
        self.storage = Storage(module, graph)
        self._trips = RunCounter(graph)
        self._known_buffer_changes: dict[Proposal, tuple[list[int], list[int]]] = {}

    def is_negligible(self, op: ir.OpView, seconds: float) -> bool:
        """Tell whether saving this much time in each execution of `op` would not even pay for planning it."""
        return not CompileContext.is_worth_planning(seconds, self._run._context.runs * self._trips.count_runs(op))

    def decide(self, choices: Sequence[Sequence[Proposal]]) -> None:
        """Build the first profitable proposal of each op, or leave a remark on why none is.

        `choices` has one entry for each op, in program order, which lists that op's proposals from best to worst.
        """
        reasons = {proposal: self.refusal(proposal) for proposals in choices for proposal in proposals}

        def best(proposals: Sequence[Proposal]) -> Proposal:
            return next((proposal for proposal in proposals if reasons[proposal] is None), proposals[0])

        # An op whose best proposal is not worth compiling falls back on its next one that pays.
        reasons |= self._not_worth_compiling(
            [proposal for proposal in map(best, choices) if proposal.kernels and not reasons[proposal]]
        )
        chosen = list(map(best, choices))
        for proposal in chosen:
            if reason := reasons[proposal]:
                self._run.left_alone(proposal.op, reason)
            else:
                self._run.rewrote(proposal.op, proposal.message)
                self._run._expect_saving(self._module_saving(proposal))
                self.credit(proposal)
        # Build from last to first. A proposal may name the result of an earlier op, which is gone once that op's own
        # proposal is built.
        for proposal in reversed(chosen):
            if not reasons[proposal]:
                proposal.build()

    def credit(self, proposal: Proposal) -> None:
        """Add an accepted proposal's saving to the run's total, which earns later passes more time to compile."""
        self._run._saved_seconds += self._module_saving(proposal)

    def refusal(self, proposal: Proposal) -> str | None:
        """Return why a proposal does not pay, or None if it does. The time to compile it is not considered here."""
        # XLA never stores, say, the n by n terms of a pairwise sum. Forcing such a tensor into a buffer could exhaust
        # memory, whatever time it saves.
        new, _ = self._buffer_changes(proposal)
        if (largest := max(new, default=0)) > _SMALL_BYTES:
            stock_largest = max([self.storage.largest, *map(size_in_bytes, proposal.stock.stored)]) // proposal.shards
            if largest > _MAX_BUFFER_GROWTH * stock_largest:
                return f"XLA would have to store a tensor of {largest} bytes that it now only computes"
        touched = sum(map(size_in_bytes, (*proposal.op.operands, *proposal.op.results))) // proposal.shards
        if (more := self._extra_bytes(proposal)) > self._run.options.memory_budget(touched):
            return f"it would take {more} more bytes, which is past the memory limit"
        if not self.is_negligible(proposal.op, self._saving(proposal)):
            return None
        # Name lost fusion as the cause if the proposal would pay without its new buffers.
        if new and not self.is_negligible(proposal.op, self._saving(proposal) + _storing_seconds(new)):
            return "XLA fuses it with the ops around it, whose results would have to be stored"
        return (
            TOO_SMALL if proposal.ours.seconds < proposal.stock.seconds else "XLA's own code is expected to be as fast"
        )

    def _buffer_changes(self, proposal: Proposal) -> tuple[list[int], list[int]]:
        """Return the sizes in bytes of the buffers that a proposal adds, and of those that it frees."""
        if proposal not in self._known_buffer_changes:
            self._known_buffer_changes[proposal] = (
                self._stored_only_by(proposal, proposal.ours, proposal.stock),
                self._stored_only_by(proposal, proposal.stock, proposal.ours),
            )
        return self._known_buffer_changes[proposal]

    def _stored_only_by(self, proposal: Proposal, cost: Cost, other: Cost) -> list[int]:
        """Return the bytes per device of each value that `cost` stores, unless `other` or another op stores it too."""
        values = (value for value in dict.fromkeys(cost.stored) if value not in other.stored)
        return [
            size_in_bytes(value) // proposal.shards
            for value in values
            if not self.storage.is_stored(value, proposal.op)
        ]

    def _extra_bytes(self, proposal: Proposal) -> int:
        """Return how much more memory a proposal takes than stock. The result is negative if it takes less."""
        new, freed = self._buffer_changes(proposal)
        return sum(new) - sum(freed) + proposal.ours.scratch_bytes - proposal.stock.scratch_bytes

    def _saving(self, proposal: Proposal) -> float:
        """Return the seconds that a proposal saves in one execution, net of its calls and its changes to buffers."""
        new, freed = self._buffer_changes(proposal)
        storing = _storing_seconds(new) - sum(freed) * _STORE_SECONDS
        return proposal.stock.seconds - proposal.ours.seconds - proposal.kernels * CALL_SECONDS - storing

    def _module_saving(self, proposal: Proposal) -> float:
        """Return the seconds that a proposal saves in one run of the module, over all trips of its loops."""
        return self._saving(proposal) * self._trips.count_runs(proposal.op)

    def _not_worth_compiling(self, proposals: list[Proposal]) -> dict[Proposal, str]:
        """Return the proposals whose kernels are not worth the wait or cannot run here, each with the reason."""
        if not proposals:
            return {}
        # Proposals with the same `code` are compiled once, so they are accepted or refused together.
        savings = defaultdict[Hashable, float](float)
        for proposal in proposals:
            savings[proposal.code] += self._module_saving(proposal)
        kernel_counts = {proposal.code: proposal.kernels for proposal in proposals}
        accepted = set(savings)

        program_seconds = self._min_program_seconds / max(proposal.shards for proposal in proposals)
        if self._run._saved_seconds + sum(savings.values()) < _CLEAR_SHARE * program_seconds:
            # The gain is modest. The kernels of earlier passes have first call on the budget, and the rest of it goes
            # to those that save the most.
            earlier_kernels = len(set(map(description_of, kernel_ops(self._module))))
            compile_seconds = _START_SECONDS + _KERNEL_SECONDS * earlier_kernels
            for code in sorted(savings, key=lambda code: -savings[code]):
                compile_seconds += _KERNEL_SECONDS * kernel_counts[code]
                if compile_seconds > _COMPILE_BUDGET_SECONDS or savings[code] < _MIN_SHARE * program_seconds:
                    accepted.remove(code)
            accepted -= {proposal.code for proposal in proposals if self._extra_bytes(proposal) > 0}

        if accepted and not loading.ensure_registered():
            return dict.fromkeys(proposals, "no kernel can run here")
        reason = "a kernel would save too little of the program's time to be worth compiling"
        return {proposal: reason for proposal in proposals if proposal.code not in accepted}

    @functools.cached_property
    def _min_program_seconds(self) -> float:
        """A lower bound on the time of one run of the module in XLA, from its matmuls and other costly ops alone."""
        ops = find_ops_by_name(self._module, [f"stablehlo.{name}" for name in ("dot_general", *_COSTLY)])
        static = [op for op in ops if has_static_shape(op.operands[0]) and has_static_shape(op.results[0])]
        return sum(_min_op_seconds(op) * self._trips.count_runs(op) for op in static)


def _storing_seconds(sizes: list[int]) -> float:
    """Return the time to write and read new buffers of these sizes, with the page faults if they are large."""
    total = sum(sizes)
    return total * (_STORE_SECONDS + (_CLEAR_SECONDS if total >= MMAP_THRESHOLD_BYTES else 0))


def _min_op_seconds(op: ir.OpView) -> float:
    """Return a lower bound on XLA's time for a matmul, or for one of the ops in `_COSTLY`."""
    shape = op.operands[0].type.shape
    if not is_op(op, stablehlo.DotGeneralOp):
        return math.prod(shape) * _ELEMENT_SECONDS
    summed = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"]).lhs_contracting_dimensions
    return math.prod(op.results[0].type.shape) * math.prod(shape[axis] for axis in summed) * PRODUCT_SECONDS
