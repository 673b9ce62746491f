"""Elementwise arithmetic on vectors, as XLA does it.

A program is in postfix. A word is an operand's number, `=` and a float, or one of `WORDS`.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence

from hlopass.passes.cpu.codegen.code import Value, Values
from hlopass.passes.cpu.codegen.vectors import Vectors

ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul"}
_INSTRUCTIONS = ARITHMETIC | {"divide": "fdiv", "and": "and", "or": "or"}
_COMPARISONS = {"EQ": "oeq", "NE": "une", "GT": "ogt", "GE": "oge", "LT": "olt", "LE": "ole"}
_EXTREMES = {"maximum": "ogt", "minimum": "olt"}
# Each is named as its op, or as the direction of a `compare`.
WORDS = {*_INSTRUCTIONS, *_COMPARISONS, *_EXTREMES, "negate", "select"}


def evaluate(vectors: Vectors, program: Sequence[str], operand: Callable[[int], Value]) -> Value:
    stack: Values = []
    numbers: set[Value] = set()
    for word in program:
        if word == "negate":
            stack.append(vectors.code.emit(vectors.type, f"fneg {stack.pop()}"))
        elif word == "select":
            stack[-3:] = [vectors.select(*stack[-3:])]
        elif word in _COMPARISONS:
            stack[-2:] = [compare(vectors, _COMPARISONS[word], *stack[-2:])]
        elif word in _EXTREMES and numbers.intersection(stack[-2:]):
            stack[-2:] = [_unless_beaten(vectors, word, *sorted(stack[-2:], key=lambda own: own not in numbers))]
        elif word in WORDS:
            stack[-2:] = [combine(vectors, word, *stack[-2:])]
        elif word[0] == "=":
            stack.append(constant(vectors, number := float(word[1:])))
            numbers.update([] if math.isnan(number) else stack[-1:])
        else:
            stack.append(operand(int(word)))
    return stack.pop()


def constant(vectors: Vectors, number: float) -> Value:
    """`number` is rounded to the vectors' type."""
    form = "f" if vectors.size == 4 else "d"
    (rounded,) = struct.unpack(form, struct.pack(form, number))
    return vectors.splat(Value(vectors.scalar, f"0x{struct.pack('>d', rounded).hex()}"))


def compare(vectors: Vectors, how: str, first: Value, second: Value) -> Value:
    return vectors.code.emit(vectors.mask_type, f"fcmp {how} {first}, {second.name}")


def combine(vectors: Vectors, word: str, first: Value, second: Value) -> Value:
    """As in XLA, a maximum or a minimum of a NaN is NaN."""
    if word in _INSTRUCTIONS:
        return vectors.apply(_INSTRUCTIONS[word], first, second)
    larger = _unless_beaten(vectors, word, first, second)
    return vectors.select(compare(vectors, "uno", first, first), first, larger)


def _unless_beaten(vectors: Vectors, word: str, first: Value, second: Value) -> Value:
    """One instruction, which is right if `first` is no NaN."""
    return vectors.select(compare(vectors, _EXTREMES[word], first, second), first, second)
