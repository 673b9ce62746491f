"""The elementwise graph: what a generated kernel computes for each element of its operands.

A graph is a frozen, hashable value with no MLIR in it. `fusion/reader.py` reads one from StableHLO, a kernel holds it
as a field, `runtime/stored_graphs.py` writes it into the kernel's description, and `codegen/expression.py` turns it
into LLVM IR.

The nodes are listed in the order of evaluation, and refer to their operands by index. This is `relu(x + bias)`:

    0  InputNode(0)
    1  InputNode(1)
    2  OpNode(ADD, (0, 1))
    3  ConstantNode(0.0)
    4  OpNode(MAXIMUM, (2, 3))      outputs = (4,)

All floats in a graph have the type that its kernel computes in, float32 or float64. An op on 16-bit floats is an op on
float32 followed by a rounding node. Comparisons give masks, which only `AND`, `OR` and `SELECT` take. A graph has no
shapes: its kernel says which element of each input belongs to an element of the result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar


class Opcode(StrEnum):
    """An operation on elements.

    The value is the name of the StableHLO or CHLO op, the direction of a comparison, or the type that is rounded to.
    Only "fma" and "bitand" are names of our own. Remarks print the value. The names in stored descriptions are kept
    apart, in `runtime/stored_graphs.py`.
    """

    ADD = "add"
    SUBTRACT = "subtract"
    MULTIPLY = "multiply"
    DIVIDE = "divide"
    MULTIPLY_ADD = "fma"
    NEGATE = "negate"
    ABS = "abs"
    MAXIMUM = "maximum"
    MINIMUM = "minimum"

    EXP = "exponential"
    TANH = "tanh"
    ERF = "chlo.erf"
    ERFC = "chlo.erfc"

    EQUAL = "EQ"
    NOT_EQUAL = "NE"
    GREATER = "GT"
    GREATER_EQUAL = "GE"
    LESS = "LT"
    LESS_EQUAL = "LE"
    AND = "and"
    OR = "or"
    SELECT = "select"

    BITWISE_AND = "bitand"
    """The `and` of the bits of two floats, by which JAX's erfc splits its argument."""
    ROUND_TO_BF16 = "bf16"
    ROUND_TO_F16 = "f16"

    @property
    def arity(self) -> int:
        """The number of operands that the operation takes."""
        if self in _UNARY:
            return 1
        return 3 if self in _TERNARY else 2


ARITHMETIC = frozenset({Opcode.ADD, Opcode.SUBTRACT, Opcode.MULTIPLY})
# The costly operations, which are computed by polynomials, and only in float32.
TRANSCENDENTALS = frozenset({Opcode.EXP, Opcode.TANH, Opcode.ERF, Opcode.ERFC})
COMPARISONS = frozenset(
    {Opcode.EQUAL, Opcode.NOT_EQUAL, Opcode.GREATER, Opcode.GREATER_EQUAL, Opcode.LESS, Opcode.LESS_EQUAL}
)
ROUNDINGS = frozenset({Opcode.ROUND_TO_BF16, Opcode.ROUND_TO_F16})
# These give one of their operands, at most with another sign. On 16-bit floats their results need no rounding.
EXACT_OPCODES = frozenset({Opcode.ABS, Opcode.NEGATE, Opcode.MAXIMUM, Opcode.MINIMUM, Opcode.SELECT})
ALL_OPCODES = frozenset(Opcode)

_UNARY = TRANSCENDENTALS | ROUNDINGS | {Opcode.NEGATE, Opcode.ABS}
_TERNARY = frozenset({Opcode.SELECT, Opcode.MULTIPLY_ADD})


@dataclass(frozen=True)
class InputNode:
    """The current element of the graph's input number `index`."""

    index: int
    operands: ClassVar[tuple[int, ...]] = ()


@dataclass(frozen=True, eq=False)
class ConstantNode:
    """A floating-point constant.

    Two constants are equal if a kernel computes the same with them. So unlike Python's floats, 0.0 differs from -0.0,
    and a NaN equals itself.
    """

    value: float
    operands: ClassVar[tuple[int, ...]] = ()

    def __post_init__(self) -> None:
        """Replace any NaN by the standard one, as a description stores neither its sign nor its payload."""
        object.__setattr__(self, "value", math.nan if math.isnan(self.value) else float(self.value))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConstantNode) and self.value.hex() == other.value.hex()

    def __hash__(self) -> int:
        return hash(self.value.hex())


@dataclass(frozen=True)
class BitsNode:
    """The float32 constant that has the bits of a signed 32-bit integer. It is an operand of `BITWISE_AND`."""

    bits: int
    operands: ClassVar[tuple[int, ...]] = ()


@dataclass(frozen=True)
class OpcodeNode:
    """An operation on the values of earlier nodes."""

    opcode: Opcode
    operands: tuple[int, ...]
    """The indices of those nodes in the graph."""


GraphNode = InputNode | ConstantNode | BitsNode | OpcodeNode


@dataclass(frozen=True)
class ElementwiseGraph:
    """A function from one element of each input to one element of each output. Build one with `ElementwiseBuilder`."""

    nodes: tuple[GraphNode, ...] = ()
    """The nodes in the order in which code is generated for them. Each comes after its operands."""
    outputs: tuple[int, ...] = ()
    """The indices of the nodes whose values are the results."""

    @property
    def opcodes(self) -> list[Opcode]:
        """The opcode of each operation, in order."""
        return [node.opcode for node in self.nodes if isinstance(node, OpcodeNode)]

    @property
    def has_transcendentals(self) -> bool:
        """Whether the graph computes `exp`, `tanh`, `erf` or `erfc`."""
        return not TRANSCENDENTALS.isdisjoint(self.opcodes)

    @property
    def size(self) -> int:
        """A measure of the work per element: how often values are used, as operands or as outputs.

        `relu(x + bias)` has size 5, and `x * x` has size 3.
        """
        return len(self.outputs) + sum(len(node.operands) for node in self.nodes)

    def subgraph(self, outputs: Iterable[int], inputs: Sequence[int]) -> ElementwiseGraph:
        """Return the part of the graph that computes the nodes `outputs` from the nodes `inputs`.

        Node `inputs[i]` becomes input `i`, whatever it was before. In the graph at the top of this file,
        `subgraph([4], [2])` is `maximum(input 0, 0.0)`. Each use of a constant gets a node of its own.
        """
        builder = ElementwiseBuilder()
        input_indices = {node: index for index, node in enumerate(inputs)}
        copies: dict[int, int] = {}

        def copy(index: int) -> int:
            if index in input_indices:
                return builder.input(input_indices[index])
            node = self.nodes[index]
            assert not isinstance(node, InputNode), "`inputs` must cut off every input of the graph"
            if not isinstance(node, OpcodeNode):
                return builder.add(node)
            if index not in copies:
                copies[index] = builder.apply(node.opcode, *map(copy, node.operands))
            return copies[index]

        return builder.build(*map(copy, outputs))


# The graph whose only output is its input 0.
IDENTITY = ElementwiseGraph((InputNode(0),), (0,))


class ElementwiseBuilder:
    """Collects the nodes of a graph. Each method that adds a node returns its index.

    Each input gets one node. Constants and operations get a new node every time, unless they are added under a key.
    """

    def __init__(self) -> None:
        self.nodes: list[GraphNode] = []
        self._index_by_key: dict[Hashable, int] = {}

    def add(self, node: GraphNode, *, key: Hashable = None) -> int:
        """Append a node. If a node was already added under the same `key`, return that one instead."""
        index = len(self.nodes)
        if key is not None:
            if key in self._index_by_key:
                return self._index_by_key[key]
            self._index_by_key[key] = index
        self.nodes.append(node)
        return index

    def input(self, index: int) -> int:
        """Return the node of input number `index`, and add it if it is new."""
        node = InputNode(index)
        return self.add(node, key=node)

    def constant(self, value: float) -> int:
        """Append a floating-point constant."""
        return self.add(ConstantNode(value))

    def apply(self, opcode: Opcode, *operands: int) -> int:
        """Append an operation on earlier nodes."""
        if len(operands) != opcode.arity:
            raise ValueError(f"{opcode} takes {opcode.arity} operands, not {len(operands)}")
        return self.add(OpcodeNode(opcode, operands))

    def inline(self, graph: ElementwiseGraph, input_node: Callable[[int], int]) -> list[int]:
        """Append a copy of a graph whose input `i` is the node `input_node(i)`, and return its outputs."""
        copies: list[int] = []
        for node in graph.nodes:
            if isinstance(node, OpcodeNode):
                copies.append(self.apply(node.opcode, *(copies[operand] for operand in node.operands)))
            else:
                copies.append(input_node(node.index) if isinstance(node, InputNode) else self.add(node))
        return [copies[output] for output in graph.outputs]

    def truncate(self, count: int) -> None:
        """Forget all but the first `count` nodes."""
        del self.nodes[count:]
        # The keys are in the order of their nodes.
        while self._index_by_key and next(reversed(self._index_by_key.values())) >= count:
            self._index_by_key.popitem()

    def build(self, *outputs: int) -> ElementwiseGraph:
        """Return the graph of all nodes so far, with the given nodes as its outputs."""
        return ElementwiseGraph(tuple(self.nodes), outputs)
