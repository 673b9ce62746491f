"""Generating LLVM IR for elementwise arithmetic on vectors, with the results that XLA's own ops give.

`evaluate` and `evaluate_all` turn an `ElementwiseGraph` into code, for the epilogues of convolutions, for column sums
and for loop fusions. The rest of the file combines two vectors, which the kernels of pools and cumulative reductions
need too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import cast

from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS
from hlopass.passes.lib.cpu.codegen import functions
from hlopass.passes.lib.cpu.codegen.code import Value
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.elementwise import (
    ALL_OPCODES,
    ARITHMETIC,
    EXACT_OPCODES,
    ROUNDINGS,
    TRANSCENDENTALS,
    BitsNode,
    ConstantNode,
    ElementwiseGraph,
    InputNode,
    Opcode,
    OpcodeNode,
)
from hlopass.passes.lib.cpu.machine import Machine

# The operations that are one LLVM instruction.
_INSTRUCTIONS: dict[str, str] = {
    Opcode.ADD: "fadd",
    Opcode.SUBTRACT: "fsub",
    Opcode.MULTIPLY: "fmul",
    Opcode.DIVIDE: "fdiv",
    Opcode.AND: "and",
    Opcode.OR: "or",
}
# The predicate of `fcmp` for each comparison. With a NaN, only "not equal" is true.
_PREDICATES = {
    Opcode.EQUAL: "oeq",
    Opcode.NOT_EQUAL: "une",
    Opcode.GREATER: "ogt",
    Opcode.GREATER_EQUAL: "oge",
    Opcode.LESS: "olt",
    Opcode.LESS_EQUAL: "ole",
}
# The predicate under which the first operand of a maximum or a minimum wins, without ties and with them.
_WINS: dict[str, str] = {Opcode.MAXIMUM: "ogt", Opcode.MINIMUM: "olt"}
_WINS_OR_TIES = {Opcode.MAXIMUM: "oge", Opcode.MINIMUM: "ole"}
# The operations that have a function of their own in `functions.py`.
_FUNCTIONS = {
    Opcode.ABS: functions.absolute,
    Opcode.EXP: functions.exponential,
    Opcode.TANH: functions.tanh,
    Opcode.ERF: functions.erf,
    Opcode.ERFC: functions.erfc,
}
# A NaN that these give is either an operand's NaN, or a new one whose low 16 bits are clear. So if their operands fit
# in bfloat16, any NaN in their result does too.
_NAN_PRESERVING = ARITHMETIC | {Opcode.DIVIDE, Opcode.EXP}


def supported_opcodes(dtype: str, machine: Machine) -> frozenset[Opcode]:
    """Return the operations that a kernel can compute in `dtype` on this machine."""
    if dtype == "f64":
        # The code for these is written for float32 only.
        return ALL_OPCODES - TRANSCENDENTALS - ROUNDINGS - {Opcode.BITWISE_AND}
    # The value of a rounding's opcode is the type that it rounds to, which the machine must be able to convert.
    return ALL_OPCODES - {rounding for rounding in ROUNDINGS if not machine.can_load(rounding.value)}


def evaluate(vectors: VectorBuilder, graph: ElementwiseGraph, load_input: Callable[[int], Value]) -> Value:
    """Emit the code of a graph with one output, and return that output. The arguments are those of `evaluate_all`."""
    (output,) = evaluate_all(vectors, graph, load_input)
    return output


def evaluate_all(vectors: VectorBuilder, graph: ElementwiseGraph, load_input: Callable[[int], Value]) -> list[Value]:
    """Emit the code of a graph for one vector of elements, and return a vector for each output.

    `load_input(i)` gives the vector of input `i`, and is called at most once for each. No two operations are
    contracted, as into a fused multiply-add, so a value has the same bits in every kernel that computes it.
    """
    emitter = _OpEmitter(vectors)
    sigmoids = _find_sigmoids(graph)
    needed = set(graph.outputs)
    for index in reversed(range(len(graph.nodes))):
        if index in needed:
            needed.update([sigmoids[index]] if index in sigmoids else graph.nodes[index].operands)
    values: dict[int, Value] = {}
    for index in sorted(needed):
        match graph.nodes[index]:
            case InputNode(number):
                values[index] = load_input(number)
            case ConstantNode(constant):
                values[index] = emitter.constant(constant)
            case BitsNode(bits):
                values[index] = vectors.from_bits(vectors.int_constant(bits))
            case OpcodeNode() if index in sigmoids:
                values[index] = functions.sigmoid(vectors, values[sigmoids[index]])
            case OpcodeNode(opcode, operands):
                values[index] = emitter.apply(opcode, [values[operand] for operand in operands])
    return [values[output] for output in graph.outputs]


def _find_sigmoids(graph: ElementwiseGraph) -> dict[int, int]:
    """Return the node of x for each node that is `1 / (1 + exp(-x))`, as JAX writes a sigmoid.

    If a step on the way is an output, another kernel may load it and go on from there. Both must then get the same
    bits, so such a sigmoid is computed as it is written.
    """
    one = ConstantNode(1.0)

    def last_operand(index: int | None, opcode: Opcode) -> int | None:
        """Return the operand of a node with this opcode, after a first operand of 1 if it has two, or else None."""
        node = None if index is None else graph.nodes[index]
        if not isinstance(node, OpcodeNode) or node.opcode is not opcode:
            return None
        *first, last = node.operands
        is_inner_output = opcode is not Opcode.DIVIDE and index in graph.outputs
        return last if all(graph.nodes[operand] == one for operand in first) and not is_inner_output else None

    steps = Opcode.DIVIDE, Opcode.ADD, Opcode.EXP, Opcode.NEGATE
    arguments = {
        index: functools.reduce(last_operand, steps, cast(int | None, index)) for index in range(len(graph.nodes))
    }
    return {index: argument for index, argument in arguments.items() if argument is not None}


class _OpEmitter:
    """Emits the operations of one graph, and remembers the facts about their values that allow shorter code."""

    def __init__(self, vectors: VectorBuilder) -> None:
        self._vectors = vectors
        # The vectors that hold a constant other than NaN, each with that constant.
        self._constants: dict[Value, float] = {}
        # The vectors in which a NaN has its low 16 bits clear, so that rounding to bfloat16 need not test for it.
        self._with_short_nans: set[Value] = set()

    def constant(self, constant: float) -> Value:
        """Emit a vector with the constant in every lane."""
        value = self._vectors.constant(constant)
        if not math.isnan(constant):
            self._constants[value] = constant
        return value

    def apply(self, opcode: Opcode, operands: list[Value]) -> Value:
        """Emit an operation, and record what makes a later rounding of its result to 16 bits cheaper.

        A vector is *exact* in a 16-bit type if that type represents it, so that it needs no rounding at all. An op that
        only picks an operand or changes its sign keeps that property.
        """
        vectors = self._vectors
        value = self._emit(opcode, operands)
        if opcode in EXACT_OPCODES:
            # The first operand of a select is its condition.
            floats = operands[1:] if opcode is Opcode.SELECT else operands
            for dtype in HALF_FLOATS:
                if all(vectors.is_exact(operand, dtype) for operand in floats):
                    vectors.mark_exact(value, dtype)
        elif opcode in _NAN_PRESERVING and all(vectors.is_exact(operand, "bf16") for operand in operands):
            self._with_short_nans.add(value)
        return value

    def _emit(self, opcode: Opcode, operands: list[Value]) -> Value:
        """Emit the instructions of an operation."""
        vectors = self._vectors
        if opcode in ROUNDINGS:
            return vectors.rounded(operands[0], opcode.value, has_short_nans=operands[0] in self._with_short_nans)
        if opcode in _FUNCTIONS:
            return _FUNCTIONS[opcode](vectors, *operands)
        if opcode in _PREDICATES:
            return vectors.compare(_PREDICATES[opcode], *operands)
        match opcode:
            case Opcode.NEGATE:
                return vectors.code.emit(vectors.type, f"fneg {operands[0]}")
            case Opcode.SELECT:
                return vectors.select(*operands)
            case Opcode.BITWISE_AND:
                return vectors.from_bits(vectors.apply("and", *map(vectors.bits_of, operands)))
            case Opcode.MULTIPLY_ADD:
                return vectors.in_step(vectors.multiply_add(*operands))
            case Opcode.MAXIMUM | Opcode.MINIMUM if operands[0] in self._constants:
                return self._clip(opcode, bound=operands[0], other=operands[1])
            case Opcode.MAXIMUM | Opcode.MINIMUM if operands[1] in self._constants:
                return self._clip(opcode, bound=operands[1], other=operands[0])
        return combine(vectors, opcode, *operands)

    def _clip(self, opcode: Opcode, *, bound: Value, other: Value) -> Value:
        """Emit a maximum or a minimum with a constant `bound`, as one comparison and one selection.

        A NaN in `other` fails the comparison, and so is the result. Ties matter only between the two zeros: 0.0 wins
        a maximum, and -0.0 wins a minimum.
        """
        vectors = self._vectors
        constant = self._constants[bound]
        is_positive = math.copysign(1, constant) > 0
        wins_ties = constant == 0 and is_positive == (opcode is Opcode.MAXIMUM)
        predicate = _WINS_OR_TIES[opcode] if wins_ties else _WINS[opcode]
        return vectors.select(vectors.compare(predicate, bound, other), bound, other)


def combine(vectors: VectorBuilder, op_name: str, first: Value, second: Value) -> Value:
    """Emit a binary operation, given as an `Opcode` or by its StableHLO name, such as "add" or "maximum".

    As in XLA, the maximum or minimum of a NaN and anything is NaN, and -0.0 is less than 0.0.
    """
    if op_name in _INSTRUCTIONS:
        return vectors.apply(_INSTRUCTIONS[op_name], first, second)

    def winner_bits(left: Value, right: Value) -> Value:
        # This becomes one instruction, which gives `right` for a tie or a NaN.
        return vectors.bits_of(vectors.select(vectors.compare(_WINS[op_name], left, right), left, right))

    # The two orders differ only for a NaN, whose bits survive an `or`, and for the two zeros, where `or` gives -0.0.
    one = winner_bits(first, second)
    other = winner_bits(second, first)
    result = vectors.apply("or", one, other)
    if op_name == Opcode.MAXIMUM:
        # Clear the sign bit where the two signs differ, so that 0.0 wins.
        difference = vectors.apply("xor", one, other)
        sign_difference = vectors.apply("and", difference, vectors.bits_of(vectors.constant(-0.0)))
        result = vectors.apply("xor", result, sign_difference)
    return vectors.from_bits(result)


def ranks_of(vectors: VectorBuilder, op_name: str, value: Value) -> Value:
    """Turn floats into their ranks: bit patterns that, read as signed integers, are ordered as the floats are.

    A chain of maxima or minima is faster on ranks, where each is one integer instruction. A NaN gets the rank that wins
    `op_name`: the greatest integer for "maximum", and the least for "minimum". Ranks are typed as vectors of floats.
    """
    bits = vectors.bits_of(flip_negatives(vectors, value))
    sign_bit = 2 ** (8 * vectors.element_bytes - 1)
    nan_rank = vectors.int_constant(sign_bit - 1 if op_name == Opcode.MAXIMUM else sign_bit)
    is_nan = vectors.compare("uno", value, value)
    return vectors.from_bits(vectors.select(is_nan, nan_rank, bits))


def flip_negatives(vectors: VectorBuilder, value: Value) -> Value:
    """Invert all bits but the sign in the negative lanes, which turns floats into their ranks, and ranks back.

    In float32, -1.0 (0xBF800000) becomes 0xC07FFFFF and -2.0 (0xC0000000) becomes 0xBFFFFFFF, the smaller integer.
    """
    bits = vectors.bits_of(value)
    ones_if_negative = vectors.apply("ashr", bits, vectors.int_constant(8 * vectors.element_bytes - 1))
    flipped_bits = vectors.apply("lshr", ones_if_negative, vectors.int_constant(1))
    return vectors.from_bits(vectors.apply("xor", bits, flipped_bits))


def combine_ranks(vectors: VectorBuilder, op_name: str, first: Value, second: Value) -> Value:
    """Emit the "maximum" or "minimum" of two vectors of ranks, which is one integer instruction."""
    first_bits = vectors.bits_of(first)
    second_bits = vectors.bits_of(second)
    operation = "smax" if op_name == Opcode.MAXIMUM else "smin"
    intrinsic = f"{operation}.v{vectors.lanes}i{8 * vectors.element_bytes}"
    return vectors.from_bits(vectors.code.call(first_bits.type, intrinsic, first_bits, second_bits))
