"""Which nodes are stored and which are computed again, and which results share a sweep."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from hlopass.passes.cpu_passes.norm_generate_kernel.graph import FusionGraph, FusionNode, Result
from hlopass.passes.cpu_passes.norm_generate_kernel.shapes import LoopShape, best_cut
from hlopass.passes.lib.cpu.codegen.expression import FUNCTIONS
from hlopass.passes.lib.cpu.fusion.spelling import number_of
from hlopass.passes.lib.cpu.runtime.abi import MAX_BUFFERS

# To store a node for a second sweep costs a write, and saves reading its leaves again.
_LEAST_LEAVES, _LEAST_COSTLY_LEAVES = 3, 2
# Of a node that is not stored. More would spill registers, and a long chain would be computed again and again.
_MOST_LEAVES, _MOST_NODES = 12, 128
_MOST_SUMS = 6


@dataclass(eq=False)
class FusedLoop:
    """Over memory: one sweep. `nodes` are those that it computes or reads, each after its operands."""

    results: list[Result]
    stored: Collection[FusionNode]
    """The nodes that any sweep stores. One that is not a result of this one is read."""
    nodes: list[FusionNode] = field(init=False)

    def __post_init__(self) -> None:
        found: dict[FusionNode, None] = {}

        def visit(node: FusionNode) -> None:
            if node not in found:
                for operand in () if self.reads(node) else node.operands:
                    visit(operand)
                found[node] = None

        self._own = {result.node for result in self.results if result.pattern is None}
        for result in self.results:
            visit(result.node)
        self.nodes = list(found)

    def reads(self, node: FusionNode) -> bool:
        return not node.word or (node in self.stored and node not in self._own)

    @property
    def leaves(self) -> list[FusionNode]:
        return list(filter(self.reads, self.nodes))

    @property
    def computed(self) -> list[FusionNode]:
        return [node for node in self.nodes if node.operands and not self.reads(node)]

    @property
    def count(self) -> int:
        return self.results[0].count

    @property
    def cut(self) -> LoopShape | None:
        """None if no kernel can make it."""
        sums = [result.pattern for result in self.results if result.pattern is not None]
        if len(leaves := self.leaves) + len(self.results) >= MAX_BUFFERS or len(sums) > _MOST_SUMS:
            return None
        return best_cut(
            self.count, frozenset(leaf.pattern for leaf in leaves if leaf.pattern is not None), frozenset(sums)
        )


def units_of(graph: FusionGraph) -> list[list[FusedLoop]]:
    """A unit is built whole or not at all, so that XLA never computes a node again: it might round another way."""
    return _connected(_passes(_with_stores(graph)))


def _with_stores(graph: FusionGraph) -> list[Result]:
    """The graph's results and the nodes that are worth storing, each after those that it needs."""
    results, users, levels = (
        defaultdict[FusionNode, list[Result]](list),
        Counter[FusionNode](),
        defaultdict[FusionNode, set[int]](set),
    )
    counts = {}
    for result in graph.results:
        results[result.node].append(result)
    for node in reversed(graph.nodes):
        users[node] += len(results[node])
        if results[node]:
            counts[node] = results[node][0].count
            levels[node].add(node.level)
        for operand in set(node.operands) if users[node] else ():
            users[operand] += 1
            counts[operand] = counts[node]
            # Two are enough to know that there are several.
            is_stored = any(result.pattern is None for result in results[node])
            levels[operand] |= {node.level} if is_stored else {min(levels[node]), max(levels[node])}

    below: dict[FusionNode, set[FusionNode]] = {}
    for node in filter(users.get, graph.nodes):
        below[node] = reach = {node}.union(*(below[operand] for operand in node.operands))
        leaves = [other for other in reach if below[other] == {other} and not other.is_constant]
        is_costly = any(other.word in FUNCTIONS for other in reach.difference(leaves))
        is_shared = users[node] > 1 and len(levels[node]) > 1
        is_worth = is_shared and sum(leaf.pattern is None for leaf in leaves) >= (
            _LEAST_COSTLY_LEAVES if is_costly else _LEAST_LEAVES
        )
        is_large = len(leaves) > _MOST_LEAVES or len(reach) > _MOST_NODES
        if not any(result.pattern is None for result in results[node]):
            if not (node.operands and (is_worth or is_large) and node.value):
                continue
            results[node].insert(0, Result(node, counts[node], number_of(node.value)))
        below[node] = {node}
    found = [sorted(results[node], key=lambda result: result.pattern is not None) for node in graph.nodes]
    return [result for of_node in found for result in of_node]


def _passes(results: list[Result]) -> list[FusedLoop]:
    """Each comes after those whose results it needs."""
    stored = {result.node for result in results if result.pattern is None}
    by_level = defaultdict[int, list[FusedLoop]](list)
    for result in results:
        passes, alone = by_level[result.node.level], FusedLoop([result], stored)
        touched = {node for node in alone.nodes if node.pattern is None and not node.is_constant}
        # It may join no pass before the last one that stores something that it reads.
        for place, other in reversed(list(enumerate(passes))):
            if other.count == result.count and not touched.isdisjoint(other.nodes):
                if (joined := FusedLoop([*other.results, result], stored)).cut:
                    passes[place] = joined
                    break
                if any(earlier.node in touched for earlier in other.results):
                    passes.append(alone)
                    break
        else:
            passes.append(alone)
    return [sweep for level in sorted(by_level) for sweep in by_level[level]]


def _connected(passes: Iterable[FusedLoop]) -> list[list[FusedLoop]]:
    units: dict[FusedLoop, list[FusedLoop]] = {}
    first: dict[FusionNode, FusedLoop] = {}
    for sweep in passes:
        units[sweep] = [sweep]
        for node in sweep.computed:
            if (other := units[first.setdefault(node, sweep)]) is not units[sweep]:
                units.update(dict.fromkeys(joined := other + units[sweep], joined))
    return list({id(unit): unit for unit in units.values()}.values())
