"""Elementwise arithmetic on vectors, as XLA does it. `dialect_utils/ir/expression.py` describes the programs."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence

from hlopass.passes.cpu.codegen.code import Value
from hlopass.passes.cpu.codegen.vectors import Vectors

ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul"}
_INSTRUCTIONS = ARITHMETIC | {"divide": "fdiv", "and": "and", "or": "or"}
_COMPARISONS = {"EQ": "oeq", "NE": "une", "GT": "ogt", "GE": "oge", "LT": "olt", "LE": "ole"}
_EXTREMES = {"maximum": "ogt", "minimum": "olt"}
# Each is named as its op, or as the direction of a `compare`.
WORDS = {*_INSTRUCTIONS, *_COMPARISONS, *_EXTREMES, "negate", "select"}


def evaluate(vectors: Vectors, program: Sequence[str], leaf: Callable[[int], Value]) -> Value:
    stack, given = list[Value](), list[Value]()
    numbers: dict[Value, float] = {}
    for word in program:
        if word == "negate":
            stack.append(vectors.code.emit(vectors.type, f"fneg {stack.pop()}"))
        elif word == "select":
            stack[-3:] = [vectors.select(*stack[-3:])]
        elif word in _COMPARISONS:
            stack[-2:] = [compare(vectors, _COMPARISONS[word], *stack[-2:])]
        elif word in _EXTREMES and numbers.keys() & stack[-2:]:
            bound, other = sorted(stack[-2:], key=lambda value: value not in numbers)
            stack[-2:] = [_bounded(vectors, word, bound, numbers[bound], other)]
        elif word in WORDS:
            stack[-2:] = [combine(vectors, word, *stack[-2:])]
        elif word[0] == "=":
            stack.append(constant(vectors, number := float(word[1:])))
            numbers.update({} if math.isnan(number) else {stack[-1]: number})
        else:
            stack.append(given[int(word[1:])] if word[0] == "@" else leaf(int(word)))
        given.append(stack[-1])
    return stack.pop()


def constant(vectors: Vectors, number: float) -> Value:
    """`number` is rounded to the vectors' type."""
    form = "f" if vectors.size == 4 else "d"
    (rounded,) = struct.unpack(form, struct.pack(form, number))
    return vectors.splat(Value(vectors.scalar, f"0x{struct.pack('>d', rounded).hex()}"))


def compare(vectors: Vectors, how: str, first: Value, second: Value) -> Value:
    return vectors.code.emit(vectors.mask_type, f"fcmp {how} {first}, {second.name}")


def combine(vectors: Vectors, word: str, first: Value, second: Value) -> Value:
    """As in XLA, a maximum or a minimum of a NaN is NaN, and -0 is less than 0."""
    if word in _INSTRUCTIONS:
        return vectors.apply(_INSTRUCTIONS[word], first, second)
    # Each is one instruction, which gives its second operand for a tie or a NaN. A NaN's bits survive an `or`.
    one, other = (
        vectors.bits_of(vectors.select(compare(vectors, _EXTREMES[word], *pair), *pair))
        for pair in ((first, second), (second, first))
    )
    either = vectors.apply("or", one, other)
    if word == "maximum":
        signs = vectors.apply("and", vectors.apply("xor", one, other), vectors.bits_of(constant(vectors, -0.0)))
        either = vectors.apply("xor", either, signs)
    return vectors.from_bits(either)


def _bounded(vectors: Vectors, word: str, bound: Value, number: float, other: Value) -> Value:
    """A quicker `combine`, for a `bound` that holds `number`, which is no NaN."""
    wins_ties = number == 0 and (math.copysign(1, number) > 0) == (word == "maximum")
    how = _EXTREMES[word].replace("t", "e") if wins_ties else _EXTREMES[word]
    return vectors.select(compare(vectors, how, bound, other), bound, other)


def ranks_of(vectors: Vectors, word: str, value: Value) -> Value:
    """Bits that, as integers, are ordered as the floats are. A NaN is the one that wins this `word`."""
    bits = vectors.bits_of(flip_negatives(vectors, value))
    winner = vectors.integers(2 ** (8 * vectors.size - 1) - (word == "maximum"))
    return vectors.from_bits(vectors.select(compare(vectors, "uno", value, value), winner, bits))


def flip_negatives(vectors: Vectors, value: Value) -> Value:
    """From floats to their ranks, or back."""
    bits = vectors.bits_of(value)
    signs = vectors.apply("ashr", bits, vectors.integers(8 * vectors.size - 1))
    return vectors.from_bits(vectors.apply("xor", bits, vectors.apply("lshr", signs, vectors.integers(1))))


def combine_ranks(vectors: Vectors, word: str, first: Value, second: Value) -> Value:
    """A maximum or a minimum in one instruction."""
    one, other = map(vectors.bits_of, (first, second))
    name = f"s{word[:3]}.v{vectors.lanes}i{8 * vectors.size}"
    return vectors.from_bits(vectors.code.call(one.type, name, one, other))
