"""Elementwise arithmetic on vectors, as XLA does it. `passes/lib/cpu/fusion/spelling.py` describes the programs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS
from hlopass.passes.lib.cpu.codegen import functions
from hlopass.passes.lib.cpu.codegen.code import Value
from hlopass.passes.lib.cpu.codegen.vectors import VectorBuilder
from hlopass.passes.lib.cpu.fusion.spelling import CHOICES
from hlopass.passes.lib.cpu.machine import Machine

ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul"}
_INSTRUCTIONS = ARITHMETIC | {"divide": "fdiv", "and": "and", "or": "or"}
_COMPARISONS = {"EQ": "oeq", "NE": "une", "GT": "ogt", "GE": "oge", "LT": "olt", "LE": "ole"}
_EXTREMES = {"maximum": "ogt", "minimum": "olt"}
# Only for float32 and narrower types.
FUNCTIONS = {
    "exponential": functions.exponential,
    "tanh": functions.tanh,
    "chlo.erf": functions.erf,
    "chlo.erfc": functions.erfc,
}
# A NaN that these give has the bits of an operand, or no low bits.
_KEEP_NANS = {*ARITHMETIC, "divide", "exponential"}
# How many each word takes.
OPERANDS = dict.fromkeys([*_INSTRUCTIONS, *_COMPARISONS, *_EXTREMES, "bitand"], 2) | {"select": 3, "fma": 3}
OPERANDS |= dict.fromkeys([*FUNCTIONS, *HALF_FLOATS, "negate", "abs"], 1)
WORDS = frozenset(OPERANDS)


def words_for(number: str, machine: Machine) -> frozenset[str]:
    """Those that a kernel has, if it computes in this type."""
    if number == "f64":
        return WORDS - {*FUNCTIONS, *HALF_FLOATS, "bitand"}
    return WORDS - {narrow for narrow in HALF_FLOATS if not machine.can_load(narrow)}


def evaluate(vectors: VectorBuilder, program: Sequence[str], leaf: Callable[[int], Value]) -> Value:
    return evaluate_all(vectors, program, leaf)[-1]


def evaluate_all(vectors: VectorBuilder, program: Sequence[str], leaf: Callable[[int], Value]) -> list[Value]:
    """What the program leaves on the stack. No two ops are merged, so a value is the same in every kernel."""
    stack, given, of_narrow = list[Value](), list[Value](), set[Value]()
    numbers: dict[Value, float] = {}
    for word in program:
        operands = [stack.pop() for _ in range(OPERANDS.get(word, 0))][::-1]
        if word in HALF_FLOATS:
            value = vectors.rounded(operands[0], word, operands[0] in of_narrow)
        elif word in _EXTREMES and numbers.keys() & operands:
            bound, other = sorted(operands, key=lambda value: value not in numbers)
            value = _bounded(vectors, word, bound, numbers[bound], other)
        elif word in WORDS:
            value = _apply(vectors, word, operands)
        elif word[0] == "=":
            value = vectors.constant(number := float(word[1:]))
            numbers.update({} if math.isnan(number) else {value: number})
        elif word[0] == "#":
            value = vectors.from_bits(vectors.int_constant(int(word[1:])))
        else:
            value = given[int(word[1:])] if word[0] == "@" else leaf(int(word))
        for narrow in HALF_FLOATS if word in CHOICES else ("bf16",) if word in _KEEP_NANS else ():
            if all(vectors.is_exact(operand, narrow) for operand in operands[word == "select" :]):
                vectors.mark_exact(value, narrow) if word in CHOICES else of_narrow.add(value)
        stack.append(value)
        given.append(value)
    return stack


def _apply(vectors: VectorBuilder, word: str, operands: list[Value]) -> Value:
    if word in FUNCTIONS:
        return FUNCTIONS[word](vectors, *operands)
    if word in _COMPARISONS:
        return vectors.compare(_COMPARISONS[word], *operands)
    match word:
        case "negate":
            return vectors.code.emit(vectors.type, f"fneg {operands[0]}")
        case "abs":
            return functions.absolute(vectors, *operands)
        case "select":
            return vectors.select(*operands)
        case "bitand":
            return vectors.from_bits(vectors.apply("and", *map(vectors.bits_of, operands)))
        case "fma":
            return vectors.multiply_add(*operands)
    return combine(vectors, word, *operands)


def combine(vectors: VectorBuilder, word: str, first: Value, second: Value) -> Value:
    """As in XLA, a maximum or a minimum of a NaN is NaN, and -0 is less than 0."""
    if word in _INSTRUCTIONS:
        return vectors.apply(_INSTRUCTIONS[word], first, second)
    # Each is one instruction, which gives its second operand for a tie or a NaN. A NaN's bits survive an `or`.
    one, other = (
        vectors.bits_of(vectors.select(vectors.compare(_EXTREMES[word], *pair), *pair))
        for pair in ((first, second), (second, first))
    )
    either = vectors.apply("or", one, other)
    if word == "maximum":
        signs = vectors.apply("and", vectors.apply("xor", one, other), vectors.bits_of(vectors.constant(-0.0)))
        either = vectors.apply("xor", either, signs)
    return vectors.from_bits(either)


def _bounded(vectors: VectorBuilder, word: str, bound: Value, number: float, other: Value) -> Value:
    """A quicker `combine`, for a `bound` that holds `number`, which is no NaN."""
    wins_ties = number == 0 and (math.copysign(1, number) > 0) == (word == "maximum")
    how = _EXTREMES[word].replace("t", "e") if wins_ties else _EXTREMES[word]
    return vectors.select(vectors.compare(how, bound, other), bound, other)


def ranks_of(vectors: VectorBuilder, word: str, value: Value) -> Value:
    """Bits that, as integers, are ordered as the floats are. A NaN is the one that wins this `word`."""
    bits = vectors.bits_of(flip_negatives(vectors, value))
    winner = vectors.int_constant(2 ** (8 * vectors.element_bytes - 1) - (word == "maximum"))
    return vectors.from_bits(vectors.select(vectors.compare("uno", value, value), winner, bits))


def flip_negatives(vectors: VectorBuilder, value: Value) -> Value:
    """From floats to their ranks, or back."""
    bits = vectors.bits_of(value)
    signs = vectors.apply("ashr", bits, vectors.int_constant(8 * vectors.element_bytes - 1))
    return vectors.from_bits(vectors.apply("xor", bits, vectors.apply("lshr", signs, vectors.int_constant(1))))


def combine_ranks(vectors: VectorBuilder, word: str, first: Value, second: Value) -> Value:
    """A maximum or a minimum in one instruction."""
    one, other = map(vectors.bits_of, (first, second))
    name = f"s{word[:3]}.v{vectors.lanes}i{8 * vectors.element_bytes}"
    return vectors.from_bits(vectors.code.call(one.type, name, one, other))
