"""A minimum cut of a small flow network, by which passes choose the cheapest border between two sets of ops."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

# The first two vertices of a network. The caller numbers its own after them.
SOURCE = 0
SINK = 1


class FlowEdge(NamedTuple):
    """An edge of a flow network, between two numbered vertices."""

    tail: int
    head: int
    bytes: int | None
    """The cost of cutting the edge, or None if it must not be cut."""


def sink_side(edges: Sequence[FlowEdge], vertex_count: int) -> set[int]:
    """Return the vertices on the sink's side of a minimum cut. Of equal cuts, it takes the smallest such side.

    This is the algorithm of Edmonds and Karp. Importing SciPy's would take longer than most networks take here.
    """
    # Cutting all other edges is cheaper than cutting one that must not be cut.
    unlimited = sum(edge.bytes or 0 for edge in edges) + 1
    # `spare[head][tail]` is the capacity that is left from `tail` to `head`.
    spare = [defaultdict[int, int](int) for _ in range(vertex_count)]
    for tail, head, size in edges:
        spare[head][tail] += unlimited if size is None else size
    while True:
        # Search breadth first from the sink. Each vertex that has a path to it is mapped to the next on that path.
        following = {SINK: SINK}
        reached = [SINK]
        for head in reached:
            for tail, capacity in spare[head].items():
                if capacity and tail not in following:
                    following[tail] = head
                    reached.append(tail)
            if SOURCE in following:
                break
        else:
            return set(reached)
        path = [SOURCE]
        while path[-1] != SINK:
            path.append(following[path[-1]])
        flow = min(spare[head][tail] for tail, head in itertools.pairwise(path))
        for tail, head in itertools.pairwise(path):
            spare[head][tail] -= flow
            spare[tail][head] += flow
