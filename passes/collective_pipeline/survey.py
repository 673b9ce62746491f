"""List the loops of a module in the order in which the pass takes them, and find what rules out a whole loop.

These checks run before a loop is copied, so a loop that fails them costs little.
"""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy, stablehlo

from hlopass.dialect_utils import find_ops
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.calls import resolve_callee, walk_with_callees
from hlopass.dialect_utils.ir.ops import ancestors, has_effect, is_numeric, is_opted_out, short_name
from hlopass.dialect_utils.loops.loop import Loop

# This attribute stays on a loop that has a peeled trip, so that a second run of the pass does not peel another.
PIPELINED_MARK = "hlopass.pipelined"
_CONDITIONALS = (stablehlo.CaseOp, stablehlo.IfOp)


class LoopSurvey:
    """The loops of a module as it came in.

    `loops` has each loop ahead of the loops that enclose or call it. A collective that leaves an inner loop thus lands
    in a loop that is still to be rewritten, and can leave that too.
    """

    def __init__(self, module: ir.Module) -> None:
        self._calls = CallGraph(module)
        self.loops = [op for op in find_ops(module, stablehlo.WhileOp) if PIPELINED_MARK not in op.attributes]
        self.loops.sort(key=self._count_enclosing_loops, reverse=True)

    def enclosing_ops(self, op: ir.OpView) -> Iterator[ir.OpView]:
        """Yield every op that may be running while `op` is: its ancestors, and those of all calls that lead to it."""
        pending = [op]
        seen = set()
        while pending:
            for parent in ancestors(pending.pop()):
                if parent not in seen:
                    seen.add(parent)
                    if isinstance(parent, func.FuncOp):
                        pending += self._calls.callers(parent)
                    yield parent

    def is_manual(self, op: ir.OpView) -> bool:
        """Return whether `op` may run inside a manual region, such as that of a `shard_map`."""
        return any(isinstance(parent, sdy.ManualComputationOp) for parent in self.enclosing_ops(op))

    def obstacle(self, op: stablehlo.WhileOp) -> str | None:
        """Return what rules out every rewrite of the loop `op`, as the end of a remark, or None if nothing does."""
        if is_opted_out(op):
            return "the loop was traced inside hlopass.leave_alone()"
        if {"sdy.sharding", "mhlo.sharding"}.intersection(op.attributes):
            return "the loop states a sharding for each of its results"
        for inner in walk_with_callees(op):
            if has_effect(inner):
                return f"`{short_name(inner)}` in the loop has side effects, whose order with it may matter"
            values = (*inner.results, *inner.operands) if inner == op else inner.results
            for value in values:
                if stablehlo.TokenType.isinstance(value.type):
                    return "the loop carries a token, which orders side effects"
                if not is_numeric(value):
                    return f"the loop holds a {value.type}, which is not a statically shaped tensor of numbers"
        trips = Loop(op).trips
        if trips == 0:
            return "the loop runs no trips"
        if trips == 1:
            return "the loop runs once"
        # Outside the loop a collective runs even if there is no trip, and would wait for devices that never come.
        if trips is None and any(map(_may_diverge, self.enclosing_ops(op))):
            return "the loop may run no trips, and some devices may not reach it"
        return None

    def _count_enclosing_loops(self, op: ir.OpView) -> int:
        """Return how many loops may be running while `op` is."""
        return sum(isinstance(parent, stablehlo.WhileOp) for parent in self.enclosing_ops(op))


def ops_run_by(loop: ir.OpView) -> Iterator[ir.OpView]:
    """Yield the ops that `loop` runs, also through calls and conditionals, but not the ops inside an inner loop."""
    pending = [loop]
    seen_functions = set()
    symbol_tables: dict[ir.OpView, ir.SymbolTable] = {}
    while pending:
        op = pending.pop()
        if op != loop:
            yield op
            if isinstance(op, stablehlo.WhileOp):
                continue
        function = resolve_callee(op, symbol_tables)
        if function is not None and function not in seen_functions:
            seen_functions.add(function)
            pending.append(function)
        pending += reversed([inner.opview for region in op.regions for block in region for inner in block.operations])


def why_not_in_body(op: ir.OpView, loop: Loop) -> str | None:
    """Return where `op` is, as the end of a remark, or None if it is directly in the loop's body.

    `op` is one of the ops that `ops_run_by` yields for the loop, and one at which the loop communicates.
    The rewrites only look at the ops directly in the body.
    """
    if op.operation.block == loop.body:
        return None
    # Keep the ancestors that are inside the loop. An op in a called function does not have the loop as an ancestor.
    parents = list(ancestors(op))
    if loop.op in parents:
        parents = parents[: parents.index(loop.op)]
    if any(isinstance(parent, _CONDITIONALS) for parent in parents):
        return "it is under a conditional, so it may not run in every trip"
    if any(isinstance(parent, sdy.ManualComputationOp) for parent in parents):
        return "only a returned sum can leave a shard_map inside the loop; put the loop inside the shard_map"
    if not parents:
        return "it is in the loop's condition"
    return "it is in a call or a region that cannot be inlined into the loop's body"


def _may_diverge(op: ir.OpView) -> bool:
    """Return whether some devices may run the regions of `op` more often than others."""
    return isinstance(op, _CONDITIONALS) or (isinstance(op, stablehlo.WhileOp) and Loop(op).trips is None)
