"""Estimate how often an op runs in one run of its module, from the loops and calls around it.

Cost models multiply an op's saving by this count. `collective-pipeline` uses it to bound the number of terms of a sum.
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.ops import ancestors
from hlopass.dialect_utils.loops.loop import Loop

# The trip count that is assumed where the true one is unknown. Such a loop is seldom written for fewer trips.
ASSUMED_TRIPS = 10
# Counts multiply through nested loops and calls, and are capped here.
_MAX_COUNT = 10**9


class RunCounter:
    """Counts how often the ops of a module run. The counts of functions and loops are cached."""

    def __init__(self, graph: CallGraph, *, count_trips: bool = True) -> None:
        """Count the runs in the module of `graph`. Without `count_trips`, a loop counts once, and only calls add up."""
        self._graph = graph
        self._count_trips = count_trips
        # For a function, how often it is called in all. For a loop, its own trip count.
        self._multipliers: dict[ir.OpView, int] = {}

    def count_runs(self, op: ir.OpView) -> int:
        """Return how often `op` runs, which is at least once. Every branch of a conditional is assumed to run.

        An op in a loop of 8 trips, in a function that is called from two places, runs 16 times.
        """
        if not self._multipliers:
            self._count_calls()
        count = 1
        for parent in ancestors(op):
            if self._count_trips and isinstance(parent, stablehlo.WhileOp) and parent not in self._multipliers:
                trips = Loop(parent).trips
                self._multipliers[parent] = ASSUMED_TRIPS if trips is None else max(trips, 1)
            count *= self._multipliers.get(parent, 1)
        return min(count, _MAX_COUNT)

    def _count_calls(self) -> None:
        """Find how often each function is called. Callers come first, so their own counts are known by then."""
        # With these entries in place, `count_runs` does not call this method again.
        self._multipliers = dict.fromkeys(self._graph.callers_first, 1)
        for function in self._graph.callers_first:
            calls = sum(self.count_runs(call) for call in self._graph.callers(function))
            self._multipliers[function] = min(max(calls, 1), _MAX_COUNT)
