"""The reducers, on vectors."""

from __future__ import annotations

from hlopass.passes.native.code import Value
from hlopass.passes.native.vectors import Vectors

_IDENTITIES = {"add": "0.0", "multiply": "1.0", "maximum": "0xFFF0000000000000", "minimum": "0x7FF0000000000000"}
# A task has at least this many loads, and a kernel about this many tasks at most.
_LEAST_LOADS, _TASKS = 1 << 18, 32


def lanes_of(number: str, bits: int, length: int) -> int:
    """A short axis gets a narrower vector, down to 128 bits."""
    lanes = bits // int(number[1:])
    while lanes * int(number[1:]) > 128 and lanes >= 2 * length:
        lanes //= 2
    return lanes


def task_count(loads: int, pieces: int) -> int:
    return max(1, min(_TASKS, pieces, loads // _LEAST_LOADS))


def identity(vectors: Vectors, reducer: str) -> Value:
    return vectors.splat(Value(vectors.scalar, _IDENTITIES[reducer]))


def compare(vectors: Vectors, how: str, first: Value, second: Value) -> Value:
    return vectors.code.emit(vectors.mask_type, f"fcmp {how} {first}, {second.name}")


def combine(vectors: Vectors, reducer: str, first: Value, second: Value) -> Value:
    """As in XLA, a maximum or a minimum of a NaN is NaN."""
    if reducer in ("add", "multiply"):
        return vectors.apply("fadd" if reducer == "add" else "fmul", first, second)
    larger = vectors.select(compare(vectors, "ogt" if reducer == "maximum" else "olt", first, second), first, second)
    return vectors.select(compare(vectors, "uno", first, first), first, larger)
