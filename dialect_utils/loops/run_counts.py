"""How often an op runs in one run of its module."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.ops import ancestors
from hlopass.dialect_utils.loops.loop import Loop

# A loop whose trips are not known is seldom written for fewer.
ASSUMED_TRIPS = 10
_MOST = 10**9


class RunCounter:
    def __init__(self, graph: CallGraph, loops: bool = True) -> None:
        """Without `loops`, only calls count."""
        self._graph, self._loops = graph, loops
        self._counts: dict[ir.OpView, int] = {}

    def of(self, op: ir.OpView) -> int:
        """Both sides of a branch count."""
        if not self._counts:
            self._counts = dict.fromkeys(self._graph.callers_first, 1)
            for function in self._graph.callers_first:
                self._counts[function] = min(max(sum(map(self.of, self._graph.callers(function))), 1), _MOST)
        count = 1
        for holder in ancestors(op):
            if self._loops and isinstance(holder, stablehlo.WhileOp) and holder not in self._counts:
                trips = Loop(holder).trips
                self._counts[holder] = ASSUMED_TRIPS if trips is None else max(trips, 1)
            count *= self._counts.get(holder, 1)
        return min(count, _MOST)
