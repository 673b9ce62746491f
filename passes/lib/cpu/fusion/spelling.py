"""An elementwise op as words of a program in postfix. Each word is one of:

3           the leaf of that number
=0.5        a constant
#-4096      the float32 with the bits of this integer
@7          once more, the value that word 7 gave
add, GT     an op by its name, or a `compare` by its direction
bitand      `and` of the bits of two floats, by which JAX's erfc splits its argument
bf16, f16   rounding to that type: narrow floats are computed in float32, and rounded after each op
"""

from __future__ import annotations

from collections.abc import Collection

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import HALF_FLOATS
from hlopass.dialect_utils.ir.ops import short_name

MASK, BITS = "i1", "i32"
# Their results need no rounding.
CHOICES = frozenset({"abs", "maximum", "minimum", "negate", "select"})
_COMPOUND: dict[str, list[int | str]] = {
    "clamp": [0, 1, "maximum", 2, "minimum"],
    "chlo.square": [0, 0, "multiply"],
    "logistic": ["=1.0", "=1.0", 0, "negate", "exponential", "add", "divide"],
    "convert": [0],
}


def number_of(value: ir.Value) -> str:
    return str(value.type.element_type)


def computed_in(number: str) -> str:
    return "f32" if number in HALF_FLOATS else number


def spelling(op: ir.OpView, number: str, words: Collection[str]) -> list[int | str] | None:
    """Words, and the numbers of operands. None unless `words` suffice, and all its floats are computed in `number`."""
    name = short_name(op)
    if name == "compare" and "TOTALORDER" not in str(op.compare_type):
        name = stablehlo.ComparisonDirectionAttr(op.comparison_direction).value
    if name not in words and name not in _COMPOUND and name != "bitcast_convert":
        return None
    if "result_accuracy" in op.attributes and not _is_accurate(op):
        return None
    result, operands = number_of(op.results[0]), list(map(number_of, op.operands))
    if name == "bitcast_convert":
        return [0] if {result, *operands} == {BITS, number} and number == "f32" and "bitand" in words else None
    if (name, result) == ("and", BITS):
        return [0, 1, "bitand"] if "bitand" in words else None
    masks = len(operands) if name in ("and", "or") else name == "select"
    floats = {*operands[masks:], *[result] * (name not in ("and", "or") and not name.isupper())}
    if set(operands[:masks]) - {MASK} or floats - {number, *(narrow for narrow in HALF_FLOATS if narrow in words)}:
        return None
    steps = _COMPOUND.get(name) or [*range(len(operands)), name]
    if not all(step in words for step in steps if isinstance(step, str) and step[0] != "="):
        return None
    is_exact = name in CHOICES or name == "clamp" or (name == "convert" and operands == [result])
    return [*steps, *[result] * (result in HALF_FLOATS and not is_exact)]


def _is_accurate(op: ir.OpView) -> bool:
    """A kernel's exponential is as accurate as XLA's best. No tolerance is read."""
    mode = stablehlo.ResultAccuracyAttr(op.attributes["result_accuracy"]).mode
    return short_name(op) == "exponential" and "TOLERANCE" not in str(mode)
