"""The fusion region: the elementwise ops and sums that are connected to a block's convolutions.

This is the first step of `norm-generate-kernel`. It chooses the ops, has the `ElementwiseReader` read them into one
graph in which equal values are one node, and lists the results that the rest of the block needs. `plan.py` then divides
the graph into loops. A *node* is always an index into that graph.

A *full-size* tensor has as many elements as the elementwise ops that use it. A small tensor is broadcast to that size,
or holds sums of such a tensor, and its *pattern* says which of the full-size axes it has (`fusion/broadcasts.py`). A
*leaf* is a tensor that the graph takes as an input (`fusion/reader.py`), and a *mask* is a tensor of booleans.

Each node has a *level*: the greatest number of ops outside the region on a path to it, with sums counted as outside.
In a norm, `x * x` has the level of `x`, and `x - mean(x)` has a higher one. No node depends on another of the same
level through an outside op, so one loop may compute any nodes of one level.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import flood_fill, is_safe_to_replace, operands_and_captures
from hlopass.passes.lib.cpu.elementwise import (
    IDENTITY,
    ROUNDINGS,
    BitsNode,
    ConstantNode,
    ElementwiseGraph,
    InputNode,
    Opcode,
    OpcodeNode,
)
from hlopass.passes.lib.cpu.fusion.broadcasts import Pattern, SmallTensor, is_reshape, match_broadcast, match_sum
from hlopass.passes.lib.cpu.fusion.decompose import decompose
from hlopass.passes.lib.cpu.fusion.reader import BroadcastSource, ElementwiseReader, Leaf, ReadPolicy
from hlopass.passes.lib.cpu.fusion.tensor_types import BITS_DTYPE, dtype_of, element_count

# A broadcast that repeats its operand fewer times is loaded as a full-size tensor.
_MIN_REPEATS = 4


@dataclass(eq=False)
class FusionResult:
    """A tensor that a loop must produce: the elements of a node, or sums of them."""

    node: int
    full_size: int
    """The number of elements of the node."""
    dtype: str
    """The type that is stored."""
    sum_pattern: Pattern | None = None
    """For sums, their pattern in the node's elements. None if the elements themselves are stored."""
    replaces: list[ir.Value] = field(default_factory=list)
    """The module's values that it replaces. It is empty for a node that is stored only for other loops."""

    @property
    def is_sum(self) -> bool:
        """Whether the result is sums, and not a full-size tensor."""
        return self.sum_pattern is not None


@dataclass(frozen=True, eq=False)
class FusionRegion:
    """The graph of a region, with what is known about its nodes."""

    graph: ElementwiseGraph
    """Its nodes are in the order of the program."""
    ops: list[ir.OpView]
    """The elementwise ops and reshapes that the graph computes."""
    results: list[FusionResult]
    """What the other ops of the block use, in the order of the program."""
    levels: list[int]
    """The level of each node."""
    values: dict[int, ir.Value]
    """For an input, its tensor. For an operation, the first float value that it computes, if any: a mask has none, and
    neither has an inner step of a decomposed op. Only a node with a value can be stored."""
    broadcast_patterns: dict[int, Pattern]
    """The pattern of each input that is not full-size."""

    def operands(self, node: int) -> tuple[int, ...]:
        """Return the operands of a node. Inputs and constants have none."""
        return self.graph.nodes[node].operands

    def is_input(self, node: int) -> bool:
        """Tell whether a node is a tensor from outside the region."""
        return isinstance(self.graph.nodes[node], InputNode)

    def is_constant(self, node: int) -> bool:
        """Tell whether a node is a constant."""
        return isinstance(self.graph.nodes[node], ConstantNode | BitsNode)

    def is_full_size(self, node: int) -> bool:
        """Tell whether a node is a full-size tensor: anything but a constant or a broadcast input."""
        return node not in self.broadcast_patterns and not self.is_constant(node)

    def opcodes(self, nodes: Iterable[int]) -> list[Opcode]:
        """Return the opcodes of the operations among `nodes`."""
        return [op.opcode for op in map(self.graph.nodes.__getitem__, nodes) if isinstance(op, OpcodeNode)]


def read_region(
    block: ir.Block,
    seeds: Iterable[ir.Value],
    dtype: str,
    opcodes: Set[Opcode],
    constants: Constants,
    is_local: Callable[[ir.OpView], bool],
) -> FusionRegion:
    """Read the region of `block` that is connected to `seeds`, for kernels that compute in `dtype` with `opcodes`.

    `seeds` are the inputs and results of the block's convolutions.
    `is_local` tells whether an op is unsharded, or inside a manual region. No other op is taken.
    """
    policy = _RegionPolicy(block, dtype, opcodes, constants, is_local)
    policy.choose_ops(seeds)
    builder = _FusionRegionBuilder(policy)
    if policy.decompositions:
        for op in block.operations:
            builder.visit(op.opview)
    return builder.build()


class _RegionPolicy(ReadPolicy):
    """Chooses the ops of a region. It then lets the reader enter exactly those, and makes any other value a leaf."""

    merges_duplicates = True

    def __init__(
        self,
        block: ir.Block,
        dtype: str,
        opcodes: Set[Opcode],
        constants: Constants,
        is_local: Callable[[ir.OpView], bool],
    ) -> None:
        self.constants = constants
        # The ops of the region, each with its graph.
        self.decompositions: dict[ir.OpView, ElementwiseGraph] = {}
        # The sums of the region's tensors, each with its final result.
        self.sums: dict[ir.OpView, SmallTensor] = {}
        # The values read so far that a loop computes. A mere reshape of an input is not among them.
        self.computed_values: set[ir.Value] = set()
        self._block = block
        self._dtype = dtype
        self._opcodes = opcodes
        self._is_local = is_local
        self._float_dtypes = {dtype, *(ROUNDINGS & opcodes)}
        self._sources: dict[ir.Value, BroadcastSource | None] = {}

    def choose_ops(self, seeds: Iterable[ir.Value]) -> None:
        """Find the ops of the region, by following both the producers and the users of `seeds`."""
        flood_fill(seeds, self._visit)
        self._drop_ops_with_shared_masks()

    def is_float(self, value: ir.Value) -> bool:
        """Tell whether a kernel can load and store a value's dtype."""
        return dtype_of(value) in self._float_dtypes

    def broadcast_source(self, cursor: Cursor) -> BroadcastSource | None:
        """Accept a scalar, or a broadcast of any pattern that repeats its operand often enough."""
        value = cursor.value
        if value.owner in self.decompositions:
            return None
        if value not in self._sources:
            self._sources[value] = self._find_source(value)
        return self._sources[value]

    def may_enter(self, cursor: Cursor, depth: int) -> bool:
        """Enter the ops of the region."""
        return cursor.value.owner in self.decompositions

    def decompose(self, op: ir.OpView) -> ElementwiseGraph:
        """Return the graph that was found when the op was chosen."""
        return self.decompositions[op]

    def may_stop(self, cursor: Cursor) -> bool:
        """Stop at any other value. The choice of ops has ensured that it is a float."""
        return True

    def _visit(self, op: ir.OpView) -> list[ir.Value]:
        """Take an op into the region if a kernel can compute it, and return the values from which to search on.

        Those are its result and its full-size operands, except broadcasts that are read from their small source. A sum
        is recorded, but ends the search.
        """
        if op.operation.block != self._block or len(op.results) != 1 or not len(op.operands):
            return []
        result = op.results[0]
        decomposition = IDENTITY if is_reshape(op, self.constants) else decompose(op, self._dtype, self._opcodes)
        if decomposition is not None and is_safe_to_replace(op) and self._is_local(op):
            self.decompositions[op] = decomposition
            full_size = element_count(result)
            operands = (operand for operand in op.operands if element_count(operand) == full_size)
            return [result, *(operand for operand in operands if not self._match_repeating_broadcast(operand))]
        total = match_sum(op, self.constants)
        if total is not None and dtype_of(total.value) == self._dtype and self._is_local(op):
            self.sums[op] = total
        return []

    def _drop_ops_with_shared_masks(self) -> None:
        """Remove each op that shares a mask or an integer with an op outside the region.

        A kernel loads and stores only floats. So if XLA makes or uses any other value, it must have both the producer
        and all the users of that value. An integer constant is exempt.
        """
        pending = list(self.decompositions)
        while pending:
            op = pending.pop()
            if op not in self.decompositions:
                continue
            neighbours = []
            for value in (*op.operands, *op.results):
                if self.is_float(value) or (dtype_of(value) == BITS_DTYPE and self._constant_of(value) is not None):
                    continue
                neighbours += [value.owner, *(use.owner for use in value.uses)]
            if not all(neighbour in self.decompositions for neighbour in neighbours):
                del self.decompositions[op]
                pending += neighbours

    def _find_source(self, value: ir.Value) -> BroadcastSource | None:
        """Do the work of `broadcast_source` for a value from outside the region."""
        if (constant := self._constant_of(value)) is not None:
            return BitsNode(int(constant)) if dtype_of(value) == BITS_DTYPE else ConstantNode(constant)
        # Follow the chain of broadcasts and reshapes back, but not past a value that a loop computes. Such a value is
        # stored only in the form in which another op uses it.
        small = self._match_repeating_broadcast(value, lambda source: source not in self.computed_values)
        if small is not None:
            return Leaf(small.value, small.pattern)
        # A scalar has none of the full-size axes, so its pattern is empty.
        return Leaf(value, pattern=()) if value.type.rank == 0 else None

    def _constant_of(self, value: ir.Value) -> float | None:
        """Return the constant that a value is a broadcast of, or None."""
        return self.constants.uniform(value) if self._match_repeating_broadcast(value) else None

    def _match_repeating_broadcast(
        self, value: ir.Value, may_look_through: Callable[[ir.Value], bool] = lambda _: True
    ) -> SmallTensor | None:
        """Return what `match_broadcast` does, unless the broadcast repeats its source too few times."""
        small = match_broadcast(value, self.constants, may_look_through)
        if small is None or element_count(small.value) * _MIN_REPEATS > element_count(value):
            return None
        return small


class _FusionRegionBuilder:
    """Goes through a block in order. It has the region's ops read, and notes what the other ops use of them."""

    def __init__(self, policy: _RegionPolicy) -> None:
        self._policy = policy
        self._reader = ElementwiseReader(policy)
        self._node_levels: list[int] = []
        self._value_levels: dict[ir.Value, int] = {}
        self._values: dict[int, ir.Value] = {}
        self._broadcast_patterns: dict[int, Pattern] = {}
        # A key holds the first four fields of its result, so that equal values of the module share one result.
        self._results: dict[tuple[int, int, str, Pattern | None], FusionResult] = {}

    def visit(self, op: ir.OpView) -> None:
        """Account for the next op of the block."""
        policy = self._policy
        if op in policy.decompositions:
            self._visit_region_op(op)
            return
        used = operands_and_captures(op)
        if op in policy.sums:
            summed = used[0]
            total = policy.sums[op]
            self._add_result(source=summed, replaced=total.value, sum_pattern=total.pattern)
        else:
            for value in used:
                if value in policy.computed_values:
                    self._add_result(source=value, replaced=value, sum_pattern=None)
        level = 1 + max(map(self._level_of, used), default=0)
        self._value_levels.update(dict.fromkeys(op.results, level))

    def build(self) -> FusionRegion:
        """Return the region, once all ops have been visited."""
        results = list(self._results.values())
        graph = self._reader.builder.build(*(result.node for result in results))
        ops = list(self._policy.decompositions)
        return FusionRegion(graph, ops, results, self._node_levels, self._values, self._broadcast_patterns)

    def _visit_region_op(self, op: ir.OpView) -> None:
        """Read an op of the region. Its operands from the region have been read already."""
        value = op.results[0]
        node = self._read(value)
        self._value_levels[value] = max(self._node_levels[node], *map(self._level_of, op.operands))
        if isinstance(self._reader.builder.nodes[node], OpcodeNode):
            self._policy.computed_values.add(value)
            if node not in self._values and self._policy.is_float(value):
                self._values[node] = value

    def _read(self, value: ir.Value) -> int:
        """Return the node of a value, and record the facts about any nodes that reading it has added."""
        result = self._reader.read(Cursor(self._policy.constants.graph, value))
        nodes = self._reader.builder.nodes
        for index in range(len(self._node_levels), len(nodes)):
            node = nodes[index]
            if isinstance(node, InputNode):
                leaf = self._reader.leaves[node.index]
                self._values[index] = leaf.value
                if leaf.pattern is not None:
                    self._broadcast_patterns[index] = leaf.pattern
                self._node_levels.append(self._level_of(leaf.value))
            else:
                self._node_levels.append(max((self._node_levels[operand] for operand in node.operands), default=0))
        return result

    def _add_result(self, source: ir.Value, replaced: ir.Value, sum_pattern: Pattern | None) -> None:
        """Note that a loop must produce `replaced`, which is the full-size value `source` or sums of it."""
        key = (self._read(source), element_count(source), dtype_of(replaced), sum_pattern)
        result = self._results.setdefault(key, FusionResult(*key))
        if replaced not in result.replaces:
            result.replaces.append(replaced)

    def _level_of(self, value: ir.Value) -> int:
        """Return the level of a value that was visited. An argument, or a value of an outer block, has level 0."""
        return self._value_levels.get(value, 0)
