"""How often an op runs in one run of its module."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.ops import ancestors
from hlopass.dialect_utils.loops.loop import Loop

# A loop whose trips are not known is seldom written for fewer.
_UNKNOWN_TRIPS = 10
_MOST = 10**9


class Trips:
    def __init__(self, graph: CallGraph) -> None:
        self._graph = graph
        self._counts: dict[ir.OpView, int] = {}

    def of(self, op: ir.OpView) -> int:
        """Both sides of a branch count."""
        holder = next((own for own in ancestors(op) if isinstance(own, stablehlo.WhileOp | func.FuncOp)), None)
        if holder is None:
            return 1
        if holder not in self._counts:
            self._counts[holder] = 1  # Ends a recursion.
            if isinstance(holder, func.FuncOp):
                count = sum(map(self.of, self._graph.callers(holder)))
            else:
                trips = Loop(holder).trips
                count = self.of(holder) * (_UNKNOWN_TRIPS if trips is None else trips)
            self._counts[holder] = min(max(count, 1), _MOST)
        return self._counts[holder]
