"""The stored form of an elementwise graph: a list of strings in postfix order.

`stored_names.py` uses it for the graphs in kernel descriptions, of formats 1 and 2 alike. Like the names there, it is
frozen. Nothing else in the project sees these strings.

Read from left to right, each token pushes one value on a stack, and the values that remain are the outputs:

    3       input 3
    =0.5    a constant, as Python prints it
    #-4096  the float32 with the bits of this integer
    @7      once more, the value that token 7 pushed
    add     an operation, which first pops its operands

So `(x - mean) ** 2` is stored as `["0", "1", "subtract", "@2", "multiply"]`.
"""

from __future__ import annotations

from collections.abc import Iterable

from hlopass.passes.lib.cpu.elementwise import (
    BitsNode,
    ConstantNode,
    ElementwiseBuilder,
    ElementwiseGraph,
    InputNode,
    Opcode,
    OpcodeNode,
)

# Never change a stored name. A new opcode gets a new one.
STORED_OPCODES = {
    Opcode.ADD: "add",
    Opcode.SUBTRACT: "subtract",
    Opcode.MULTIPLY: "multiply",
    Opcode.DIVIDE: "divide",
    Opcode.MULTIPLY_ADD: "fma",
    Opcode.NEGATE: "negate",
    Opcode.ABS: "abs",
    Opcode.MAXIMUM: "maximum",
    Opcode.MINIMUM: "minimum",
    Opcode.EXP: "exponential",
    Opcode.TANH: "tanh",
    Opcode.ERF: "chlo.erf",
    Opcode.ERFC: "chlo.erfc",
    Opcode.EQUAL: "EQ",
    Opcode.NOT_EQUAL: "NE",
    Opcode.GREATER: "GT",
    Opcode.GREATER_EQUAL: "GE",
    Opcode.LESS: "LT",
    Opcode.LESS_EQUAL: "LE",
    Opcode.AND: "and",
    Opcode.OR: "or",
    Opcode.SELECT: "select",
    Opcode.BITWISE_AND: "bitand",
    Opcode.ROUND_TO_BF16: "bf16",
    Opcode.ROUND_TO_F16: "f16",
}
_OPCODE_BY_STORED_NAME = {name: opcode for opcode, name in STORED_OPCODES.items()}


class UnknownOpcodeError(ValueError):
    """A stored graph has an operation that this release does not know, so a later release must have written it."""


def encode_graph(graph: ElementwiseGraph) -> list[str]:
    """Return the tokens of a graph.

    The nodes are written depth first from the outputs, with operands from left to right. `decode_graph` gives back an
    equal graph if its nodes were in that order, and otherwise an equivalent one. Graphs from `fusion/reader.py` and
    from `ElementwiseGraph.subgraph` are in that order.
    """
    tokens: list[str] = []
    token_of_node: dict[int, int] = {}

    def write(index: int) -> None:
        node = graph.nodes[index]
        if isinstance(node, InputNode):
            tokens.append(str(node.index))
        elif index in token_of_node:
            tokens.append(f"@{token_of_node[index]}")
        else:
            for operand in node.operands:
                write(operand)
            token_of_node[index] = len(tokens)
            tokens.append(_format_node(node))

    for output in graph.outputs:
        write(output)
    return tokens


def decode_graph(tokens: Iterable[str]) -> ElementwiseGraph:
    """Rebuild a graph from its tokens. No tokens give the empty graph."""
    builder = ElementwiseBuilder()
    stack: list[int] = []
    node_of_token: list[int] = []
    for token in tokens:
        if opcode := _OPCODE_BY_STORED_NAME.get(token):
            node = builder.apply(opcode, *stack[-opcode.arity :])
            del stack[-opcode.arity :]
        elif token.startswith("="):
            node = builder.constant(float(token[1:]))
        elif token.startswith("#"):
            node = builder.add(BitsNode(int(token[1:])))
        elif token.startswith("@"):
            node = node_of_token[int(token[1:])]
        elif token.isdecimal():
            node = builder.input(int(token))
        else:
            raise UnknownOpcodeError(token)
        stack.append(node)
        node_of_token.append(node)
    return builder.build(*stack)


def _format_node(node: ConstantNode | BitsNode | OpcodeNode) -> str:
    """Return the token for the first use of a constant or an operation."""
    if isinstance(node, ConstantNode):
        return f"={node.value!r}"
    if isinstance(node, BitsNode):
        return f"#{node.bits}"
    return STORED_OPCODES[node.opcode]
