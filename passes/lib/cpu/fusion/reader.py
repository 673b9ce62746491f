"""The reader that turns elementwise StableHLO into an `ElementwiseGraph`.

Asked for a value, the reader works backwards. It *enters* the op that makes the value, which puts that op's
decomposition into the graph, and reads the op's operands in turn. It follows calls, such as `relu`, without inlining
them. Where it stops, the value becomes a *leaf*: an input of the graph, which the kernel will load from memory.

A `ReadPolicy` says where to stop. There are two kinds:
- `expression.py` reads one value within a size limit, for epilogues and column sums;
- `norm_generate_kernel/region.py` reads a whole region of ops that it has chosen beforehand, for loop fusions.

A `Cursor` is a value together with the calls that were entered to reach it. A graph's `size` (`elementwise.py`) counts
the uses of its nodes, as operands or as outputs. The *full size* is something else: the element count of the value
that is being read, as opposed to that of a scalar or of a tensor that is broadcast to it.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.calls import walk_with_callees
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import has_effect, is_safe_to_replace
from hlopass.passes.lib.cpu.elementwise import (
    IDENTITY,
    BitsNode,
    ConstantNode,
    ElementwiseBuilder,
    ElementwiseGraph,
    InputNode,
    OpcodeNode,
)
from hlopass.passes.lib.cpu.fusion.broadcasts import Pattern
from hlopass.passes.lib.cpu.fusion.tensor_types import element_count

# No op is entered that is nested deeper than this, so that a long chain cannot overflow Python's stack.
_MAX_DEPTH = 256


class Leaf(NamedTuple):
    """A tensor of the module that is an input of the graph."""

    value: ir.Value
    pattern: Pattern | None = None
    """How the tensor is broadcast to the full size, or None if it has the full size itself."""


# What a scalar or a broadcast is read as.
BroadcastSource = ConstantNode | BitsNode | Leaf


class UnreadableValueError(Exception):
    """The policy allows neither entering a value's op nor stopping at the value."""


class ReadPolicy(ABC):
    """Says how far the reader goes. For each value, the reader asks the methods in the order in which they are here."""

    max_size: ClassVar[float] = math.inf
    """No further value is read once the graph has more than this `size`."""
    max_visits: ClassVar[float] = math.inf
    """The limit on visits to values, including those in attempts that were undone. It bounds the backtracking."""
    merges_duplicates: ClassVar[bool] = False
    """Whether two ops that compute the same from the same nodes become one node."""

    def admits(self, value: ir.Value) -> bool:
        """Tell whether a value of this type may be in the graph at all."""
        return True

    @abstractmethod
    def broadcast_source(self, cursor: Cursor) -> BroadcastSource | None:
        """Return the constant or the small tensor to read in place of a scalar or a broadcast, or else None."""

    @abstractmethod
    def may_enter(self, cursor: Cursor, depth: int) -> bool:
        """Tell whether to try entering the op that makes a value. `depth` counts the ops entered on the way to it."""

    @abstractmethod
    def decompose(self, op: ir.OpView) -> ElementwiseGraph | None:
        """Return the graph of an op that is no call, or None if it cannot be entered. A reshape is `IDENTITY`."""

    @abstractmethod
    def may_stop(self, cursor: Cursor) -> bool:
        """Tell whether a value whose op was not entered may be a full-size leaf."""


class _Checkpoint(NamedTuple):
    """How much the reader had collected before an attempt to enter an op."""

    nodes: int
    leaves: int
    ops: int
    entered: int
    size: int


class ElementwiseReader:
    """Reads values of one function into one growing graph."""

    def __init__(self, policy: ReadPolicy, first_leaves: Sequence[Leaf] = ()) -> None:
        """Start an empty graph. `first_leaves` get the first input numbers, whether they are reached or not."""
        self.builder = ElementwiseBuilder()
        # The tensor behind each input of the graph.
        self.leaves = list(first_leaves)
        # The entered ops of the outermost function, each after those whose results it uses.
        self.ops: list[ir.OpView] = []
        self._policy = policy
        self._input_indices: dict[Hashable, int] = {
            self._leaf_key(leaf, leaf.value): index for index, leaf in enumerate(first_leaves)
        }
        # The node of each value whose op has been entered.
        self._entered: dict[Cursor, int] = {}
        # The `size` that the graph has so far. It grows by one for each use of a node.
        self._size = 0
        self._visits = 0

    def read(self, cursor: Cursor, depth: int = 0) -> int:
        """Add a value to the graph, and return the index of its node. Raise `UnreadableValueError` if that fails."""
        policy = self._policy
        cursor = resolve_call_arguments(cursor)
        self._visits += 1
        if self._size > policy.max_size or self._visits > policy.max_visits or not policy.admits(cursor.value):
            raise UnreadableValueError
        if (node := self._entered.get(cursor)) is not None:
            self._size += 1
            return node
        if (source := policy.broadcast_source(cursor)) is not None:
            return self._add_source(source, cursor.value)
        if depth < _MAX_DEPTH and policy.may_enter(cursor, depth):
            checkpoint = self._checkpoint()
            try:
                return self._enter(cursor, depth)
            except UnreadableValueError:
                # The op or something below it cannot be read, but the value itself may still do as a leaf.
                self._roll_back(checkpoint)
        if not policy.may_stop(cursor):
            raise UnreadableValueError
        return self._add_source(Leaf(cursor.value), cursor.value)

    def _enter(self, cursor: Cursor, depth: int) -> int:
        """Add the op that makes a value to the graph, with its operands, and return the node of the value."""
        op = cursor.op
        if op is None:
            raise UnreadableValueError
        if (returned := cursor.through_call()) is not None:
            # A call is the identity of what its callee returns.
            decomposition = IDENTITY if _is_replaceable_call(cursor) else None
            operands = [returned]
        else:
            decomposition = self._policy.decompose(op)
            operands = cursor.operands
        if decomposition is None:
            raise UnreadableValueError

        # Copy the decomposition into the graph, with the op's operands in place of its inputs.
        copies: list[int] = []
        for node in decomposition.nodes:
            if isinstance(node, InputNode):
                copies.append(self.read(operands[node.index], depth + 1))
                continue
            if isinstance(node, OpcodeNode):
                node = OpcodeNode(node.opcode, tuple(copies[operand] for operand in node.operands))
            copies.append(self.builder.add(node, key=node if self._policy.merges_duplicates else None))
            self._size += 1
        # Each node has been counted as one use. Add the further uses, such as the second of `x` in `square(x) = x * x`.
        self._size += decomposition.size - len(decomposition.nodes)

        result = copies[decomposition.outputs[0]]
        self._entered[cursor] = result
        if not cursor.calls:
            self.ops.append(op)
        return result

    def _add_source(self, source: BroadcastSource, value: ir.Value) -> int:
        """Return the node of the constant or the leaf that stands for `value`."""
        self._size += 1
        key = self._leaf_key(source, value)
        if not isinstance(source, Leaf):
            return self.builder.add(source, key=key if self._policy.merges_duplicates else None)
        if key not in self._input_indices:
            self._input_indices[key] = len(self.leaves)
            self.leaves.append(source)
        return self.builder.input(self._input_indices[key])

    def _leaf_key(self, source: BroadcastSource, value: ir.Value) -> Hashable:
        """Return what two uses of a source must have in common to share a node.

        When duplicates are merged, that includes the element count of `value`. Without that, the square of one bias,
        broadcast to the shapes of two layers, would be one node with two element counts.
        """
        return (source, element_count(value)) if self._policy.merges_duplicates else source

    def _checkpoint(self) -> _Checkpoint:
        """Return the state to which `_roll_back` can return."""
        return _Checkpoint(len(self.builder.nodes), len(self.leaves), len(self.ops), len(self._entered), self._size)

    def _roll_back(self, checkpoint: _Checkpoint) -> None:
        """Forget all that was read since a checkpoint."""
        self.builder.truncate(checkpoint.nodes)
        del self.leaves[checkpoint.leaves :]
        del self.ops[checkpoint.ops :]
        _truncate(self._input_indices, checkpoint.leaves)
        _truncate(self._entered, checkpoint.entered)
        self._size = checkpoint.size


def resolve_call_arguments(cursor: Cursor) -> Cursor:
    """Follow an argument of a called function to the value that its caller passes, through any number of calls.

    Inside a callee, this also skips a conversion to the same type, which JAX emits for a weakly typed argument. Any
    other value is returned as it is.
    """
    while cursor.calls:
        op = cursor.op
        if op is None and (passed := cursor.through_call()) is not None:
            cursor = passed
        elif isinstance(op, stablehlo.ConvertOp) and op.operand.type == op.result.type:
            cursor = cursor.at(op.operand)
        else:
            break
    return cursor


def _is_replaceable_call(cursor: Cursor) -> bool:
    """Tell whether the call that makes a value is dead once a kernel computes that value.

    With a second result or a side effect the call would stay, and so would all that it uses.
    """
    call = cursor.value.owner
    if not is_safe_to_replace(call) or len(call.results) > 1:
        return False
    return not any(map(has_effect, walk_with_callees(cursor.graph.functions[call.callee.value])))


def _truncate(entries: dict[Any, int], length: int) -> None:
    """Remove all but the `length` oldest entries of a dictionary."""
    while len(entries) > length:
        entries.popitem()
