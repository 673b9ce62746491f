"""Which loops of a module are worth a look, in what order, and what rules out a whole loop."""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy, stablehlo

from hlopass.dialect_utils import find_ops
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.calls import resolve_callee, walk_with_callees
from hlopass.dialect_utils.ir.ops import ancestors, has_effect, is_numeric, is_opted_out, short_name
from hlopass.dialect_utils.loops.loop import Loop

# Stays on a loop that has a peeled trip, which a second run of the pass would peel again.
PIPELINED = "hlopass.pipelined"
_BRANCHES = (stablehlo.CaseOp, stablehlo.IfOp)


class Survey:
    """The loops of a module as it came in, each ahead of the loops that hold or call it."""

    def __init__(self, module: ir.Module) -> None:
        self._calls = CallGraph(module)
        self.loops = [op for op in find_ops(module, stablehlo.WhileOp) if PIPELINED not in op.attributes]
        self.loops.sort(key=lambda loop: -sum(isinstance(op, stablehlo.WhileOp) for op in self.holders(loop)))

    def holders(self, op: ir.OpView) -> Iterator[ir.OpView]:
        """Every op that may be running while `op` is."""
        pending, seen = [op], set()
        while pending:
            for holder in ancestors(pending.pop()):
                if holder not in seen:
                    seen.add(holder)
                    pending += self._calls.callers(holder) if isinstance(holder, func.FuncOp) else []
                    yield holder

    def is_manual(self, op: ir.OpView) -> bool:
        return any(isinstance(holder, sdy.ManualComputationOp) for holder in self.holders(op))

    def obstacle(self, op: stablehlo.WhileOp) -> str | None:
        """What rules out every rewrite of a loop."""
        if is_opted_out(op):
            return "the loop was traced inside hlopass.leave_alone()"
        if {"sdy.sharding", "mhlo.sharding"}.intersection(op.attributes):
            return "the loop states a sharding for each of its results"
        for inner in walk_with_callees(op):
            if has_effect(inner):
                return f"`{short_name(inner)}` in the loop has side effects, whose order with it may matter"
            for value in (*inner.results, *inner.operands) if inner == op else inner.results:
                if stablehlo.TokenType.isinstance(value.type):
                    return "the loop carries a token, which orders side effects"
                if not is_numeric(value):
                    return f"the loop holds a {value.type}, which is not a statically shaped tensor of numbers"
        trips = Loop(op).trips
        if trips is not None and trips < 2:
            return f"the loop runs {'once' if trips else 'no trips'}"
        # Outside the loop a collective runs even if there is no trip, and would wait for devices that never come.
        if trips is None and any(map(_may_diverge, self.holders(op))):
            return "the loop may run no trips, and some devices may not reach it"
        return None


def ops_of(loop: ir.OpView) -> Iterator[ir.OpView]:
    """The ops that the loop runs, also through calls and conditionals, but not those of a loop inside it."""
    pending, seen, tables = [loop], set(), dict[ir.OpView, ir.SymbolTable]()
    while pending:
        op = pending.pop()
        if op != loop:
            yield op
            if isinstance(op, stablehlo.WhileOp):
                continue
        function = resolve_callee(op, tables)
        if function is not None and function not in seen:
            seen.add(function)
            pending.append(function)
        pending += reversed([inner.opview for region in op.regions for block in region for inner in block.operations])


def place_of(op: ir.OpView, loop: Loop) -> str | None:
    """Why a site among `ops_of(loop)` is out of reach, unless it is directly in the body."""
    if op.operation.block == loop.body:
        return None
    holders = list(ancestors(op))
    if loop.op in holders:
        holders = holders[: holders.index(loop.op)]
    if any(isinstance(holder, _BRANCHES) for holder in holders):
        return "it is under a conditional, so it may not run in every trip"
    if any(isinstance(holder, sdy.ManualComputationOp) for holder in holders):
        return "only a returned sum can leave a shard_map inside the loop; put the loop inside the shard_map"
    if not holders:
        return "it is in the loop's condition"
    return "it is in a call or a region that cannot be inlined into the loop's body"


def _may_diverge(op: ir.OpView) -> bool:
    return isinstance(op, _BRANCHES) or (isinstance(op, stablehlo.WhileOp) and Loop(op).trips is None)
