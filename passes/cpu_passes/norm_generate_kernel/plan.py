"""Dividing a fusion region into loops: which nodes are stored, which are computed again, and which share a loop.

This is the second step of `norm-generate-kernel`, and it reads and changes no IR. `region.py` has more on its terms:

- The *region* is a graph of elementwise ops, and not a manual region. A *node* is an index into it, and is greater than
  its operands. A *result* is a node's elements, or sums of them, that a loop must write to memory.
- A node's *level* is the greatest number of sums and other ops outside the region on a path to it. One loop may compute
  any nodes of one level.
- A node is *full-size* unless it is a constant or a broadcast input.
- The *loads* of a node are the inputs and the stored nodes from which a loop would compute it.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

from hlopass.passes.cpu_passes.norm_generate_kernel.region import FusionRegion, FusionResult
from hlopass.passes.lib.cpu.elementwise import TRANSCENDENTALS
from hlopass.passes.lib.cpu.fusion.loop_shapes import LoopShape, best_loop_shape
from hlopass.passes.lib.cpu.fusion.tensor_types import dtype_of
from hlopass.passes.lib.cpu.runtime.abi import MAX_BUFFERS

# Storing a node for a second loop costs a write, and saves repeating its loads. That pays from this many full-size
# loads on, or from the second number on if the node needs a transcendental function.
_MIN_LOADS_TO_STORE = 3
_MIN_LOADS_TO_STORE_COSTLY = 2
# A node is stored if it needs more loads or more nodes than this. More loads would spill registers, and a long chain
# would be computed again and again.
_MAX_LOADS = 12
_MAX_NODES = 128
# The most sums that one loop produces.
_MAX_SUMS = 6


class FusedLoop:
    """One planned pass over memory, which will become one `LoopFusionKernel`."""

    def __init__(self, region: FusionRegion, results: list[FusionResult], stored: Set[int]) -> None:
        """Plan a loop for `results`. Of the nodes `stored` by any loop, it loads those that it does not store."""
        self.region = region
        self.results = results
        self.stored = stored
        # The nodes that the loop loads, in the order of the kernel's operands.
        self.loads: list[int] = []
        # The operations that the loop computes, each after its operands.
        self.computed: list[int] = []
        # All nodes that the loop uses: those above, and constants.
        self.nodes: set[int] = set()
        self._stored_here = {result.node for result in results if not result.is_sum}
        for result in results:
            self._collect(result.node)

    @property
    def full_size(self) -> int:
        """The number of elements that the loop runs over."""
        return self.results[0].full_size

    @functools.cached_property
    def shape(self) -> LoopShape | None:
        """The best shape for the loop, or None if no kernel can run it."""
        sums = [result.sum_pattern for result in self.results if result.sum_pattern is not None]
        if len(self.loads) + len(self.results) >= MAX_BUFFERS or len(sums) > _MAX_SUMS:
            return None
        patterns = self.region.broadcast_patterns
        operands = frozenset(patterns[node] for node in self.loads if node in patterns)
        return best_loop_shape(self.full_size, operands, frozenset(sums))

    def _collect(self, node: int) -> None:
        """Add a node to the loop, after all that the loop needs to compute it."""
        if node in self.nodes:
            return
        self.nodes.add(node)
        if self.region.is_input(node) or (node in self.stored and node not in self._stored_here):
            self.loads.append(node)
        elif operands := self.region.operands(node):
            for operand in operands:
                self._collect(operand)
            self.computed.append(node)


def plan_loops(region: FusionRegion, needs_no_buffer: Callable[[FusionResult], bool]) -> list[list[FusedLoop]]:
    """Return the loops that produce a region's results, in groups. Loops that compute a common node are in one group.

    A group is built completely or not at all. So XLA never computes a node that a kernel computes too, which matters
    because it might round differently.

    `needs_no_buffer` tells whether the users of a result could compute it themselves, as they load its operand.
    """
    # If such a result is one cheap op on a costly node, as a gated activation is, that node is stored in its place.
    cheap_results = [
        result.node for result in region.results if _is_cheap(region, [result.node]) and needs_no_buffer(result)
    ]
    operand_lists = (list(filter(region.is_full_size, region.operands(node))) for node in cheap_results)
    stand_ins = {operands[0] for operands in operand_lists if len(operands) == 1}
    results = _add_stored_nodes(region, stand_ins)
    return _group_by_common_nodes(_assign_to_loops(region, results), stand_ins)


class _NodeUsage(NamedTuple):
    """How the nodes of a region contribute to its results. A node that none of them needs is in neither dictionary."""

    full_sizes: dict[int, int]
    """The number of elements of each node."""
    is_shared: dict[int, bool]
    """Whether a node has several users and is needed at several levels, so that several loops would compute it."""


def _analyse_usage(region: FusionRegion, results_by_node: dict[int, list[FusionResult]]) -> _NodeUsage:
    """Propagate sizes and levels backwards from the results to the nodes that they need."""
    users = Counter[int]()
    full_sizes: dict[int, int] = {}
    # Some levels of the loops that would compute each node. Two are enough to know that there are several.
    loop_levels = defaultdict[int, set[int]](set)
    for node in reversed(range(len(region.graph.nodes))):
        results = results_by_node.get(node, [])
        if results:
            users[node] += len(results)
            full_sizes[node] = results[0].full_size
            loop_levels[node].add(region.levels[node])
        if not users[node]:
            continue
        # Other loops load a stored node, so its operands are needed only at its own level.
        is_stored = any(not result.is_sum for result in results)
        needed_at = {region.levels[node]} if is_stored else {min(loop_levels[node]), max(loop_levels[node])}
        for operand in set(region.operands(node)):
            users[operand] += 1
            full_sizes[operand] = full_sizes[node]
            loop_levels[operand] |= needed_at
    return _NodeUsage(full_sizes, {node: users[node] > 1 and len(loop_levels[node]) > 1 for node in full_sizes})


def _is_cheap(region: FusionRegion, nodes: Iterable[int]) -> bool:
    """Tell whether none of the nodes is a transcendental function."""
    return TRANSCENDENTALS.isdisjoint(region.opcodes(nodes))


def _add_stored_nodes(region: FusionRegion, stand_ins: Set[int]) -> list[FusionResult]:
    """Return the region's results, and one for each node that is worth storing, each after those that it needs.

    The `stand_ins` take no more memory if they are stored, so any of them that is costly and shared is.
    """
    results_by_node = defaultdict[int, list[FusionResult]](list)
    for result in region.results:
        results_by_node[result.node].append(result)
    usage = _analyse_usage(region, results_by_node)

    ordered: list[FusionResult] = []
    # For each node, the nodes that a loop needs in order to use it. For a stored node that is only the node itself.
    needed: dict[int, set[int]] = {}
    loadable: set[int] = set()
    for node in sorted(usage.full_sizes):
        operands = region.operands(node)
        needed[node] = {node}.union(*(needed[operand] for operand in operands))
        full_size_results = [result for result in results_by_node[node] if not result.is_sum]
        # Inputs and constants have no operands. A mask, or an inner step of a decomposed op, has no value to store.
        may_store = not full_size_results and operands and node in region.values
        is_shared = usage.is_shared[node]
        is_free = node in stand_ins and is_shared and not _is_cheap(region, needed[node] - loadable)
        if may_store and (is_free or _is_worth_storing(region, needed[node], loadable, is_shared=is_shared)):
            full_size_results.append(FusionResult(node, usage.full_sizes[node], dtype_of(region.values[node])))
        if full_size_results or region.is_input(node):
            needed[node] = {node}
            loadable.add(node)
        ordered += full_size_results
        ordered += [result for result in results_by_node[node] if result.is_sum]
    return ordered


def _is_worth_storing(region: FusionRegion, needed: set[int], loadable: set[int], *, is_shared: bool) -> bool:
    """Tell whether to store a node that takes the nodes `needed` to compute, of which it loads the `loadable`."""
    loads = needed & loadable
    if len(loads) > _MAX_LOADS or len(needed) > _MAX_NODES:
        return True
    if not is_shared:
        return False
    is_costly = not _is_cheap(region, needed - loads)
    return sum(map(region.is_full_size, loads)) >= (_MIN_LOADS_TO_STORE_COSTLY if is_costly else _MIN_LOADS_TO_STORE)


def _assign_to_loops(region: FusionRegion, results: list[FusionResult]) -> list[FusedLoop]:
    """Put each result into a loop of its level. Each loop comes after those whose results it needs."""
    stored = {result.node for result in results if not result.is_sum}
    loops_by_level = defaultdict[int, list[FusedLoop]](list)
    for result in results:
        loops = loops_by_level[region.levels[result.node]]
        alone = FusedLoop(region, [result], stored)
        if not _join_earlier_loop(loops, alone):
            loops.append(alone)
    return [loop for level in sorted(loops_by_level) for loop in loops_by_level[level]]


def _join_earlier_loop(loops: list[FusedLoop], new: FusedLoop) -> bool:
    """Merge `new` into the last of `loops` that uses one of its full-size tensors and can take it. Tell if one did."""
    tensors = set(filter(new.region.is_full_size, new.nodes))
    for index in reversed(range(len(loops))):
        earlier = loops[index]
        if earlier.full_size != new.full_size or tensors.isdisjoint(earlier.nodes):
            continue
        joined = FusedLoop(new.region, [*earlier.results, *new.results], new.stored)
        if joined.shape is not None:
            loops[index] = joined
            return True
        # It may join no loop before the last one that produces something that it uses.
        if any(result.node in tensors for result in earlier.results):
            return False
    return False


def _group_by_common_nodes(loops: Iterable[FusedLoop], stand_ins: Set[int]) -> list[list[FusedLoop]]:
    """Return the connected components of the loops, where two loops are connected if they compute a common node.

    Loading one of the `stand_ins` counts too, since storing that pays only if the loops that load it are built.
    """
    group_of: dict[FusedLoop, list[FusedLoop]] = {}
    first_loop_of: dict[int, FusedLoop] = {}
    for loop in loops:
        group_of[loop] = [loop]
        for node in (
            *loop.computed,
            *(node for node in loop.loads if node in stand_ins and not loop.region.is_input(node)),
        ):
            other_group = group_of[first_loop_of.setdefault(node, loop)]
            if other_group is not group_of[loop]:
                merged = other_group + group_of[loop]
                group_of.update(dict.fromkeys(merged, merged))
    # The loops of a group share one list.
    return list({id(group): group for group in group_of.values()}.values())
