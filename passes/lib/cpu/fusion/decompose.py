"""Decomposing one elementwise StableHLO op into the operations that a generated kernel has.

The result is a small `ElementwiseGraph`, whose input `i` is the op's operand `i`. `reader.py` joins such graphs.
Most ops are one operation. `clamp`, `logistic` and `square` are several, a conversion between floats is at most a
rounding, and an op on 16-bit floats is computed in float32 and then rounded.

An `Opcode` is a string, so names and opcodes compare directly. It is mostly the op's name, but for a comparison it is
the direction, and for a rounding the dtype that it rounds to. A *mask* is a boolean, as a comparison gives.
"""

from __future__ import annotations

import functools
from collections.abc import Set

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import short_name
from hlopass.passes.lib.cpu.elementwise import (
    COMPARISONS,
    EXACT_OPCODES,
    IDENTITY,
    ROUNDINGS,
    ElementwiseBuilder,
    ElementwiseGraph,
    Opcode,
)
from hlopass.passes.lib.cpu.fusion.tensor_types import BITS_DTYPE, MASK_DTYPE, dtype_of

# The ops that have no opcode of their own.
_COMPOUND_OPS = frozenset({"clamp", "chlo.square", "logistic", "convert", "bitcast_convert"})


def decompose(op: ir.OpView, compute_dtype: str, opcodes: Set[Opcode]) -> ElementwiseGraph | None:
    """Return the graph of an op, for a kernel that computes in `compute_dtype` and has only the given `opcodes`.

    Return None if the op is not elementwise, needs another opcode, has a type that the kernel cannot compute in, or
    asks for an accuracy that the kernel does not promise.
    """
    name = short_name(op)
    # No opcode compares in the total order, so such an op keeps the name "compare" and is refused.
    if name == "compare" and "TOTALORDER" not in str(op.compare_type):
        name = stablehlo.ComparisonDirectionAttr(op.comparison_direction).value
    if name not in opcodes and name not in _COMPOUND_OPS:
        return None
    if "result_accuracy" in op.attributes and not _meets_requested_accuracy(op):
        return None
    result_dtype = dtype_of(op.results[0])
    operand_dtypes = [dtype_of(operand) for operand in op.operands]

    # Integers occur only as the bits of a float32. They stay in vectors of floats, so a bitcast does nothing.
    if name == "bitcast_convert":
        is_of_float32 = compute_dtype == "f32" and {result_dtype, *operand_dtypes} == {BITS_DTYPE, "f32"}
        return IDENTITY if is_of_float32 and Opcode.BITWISE_AND in opcodes else None
    if name == "and" and result_dtype == BITS_DTYPE:
        return _build_graph(Opcode.BITWISE_AND, rounding=None) if Opcode.BITWISE_AND in opcodes else None

    # A kernel can handle each 16-bit float to which it can round.
    float_dtypes = {compute_dtype, *(ROUNDINGS & opcodes)}
    if not _has_supported_dtypes(name, operand_dtypes, result_dtype, float_dtypes):
        return None
    # An exact op gives one of its operands, at most with another sign, so its result needs no rounding.
    is_exact = name in EXACT_OPCODES or name == "clamp" or (name == "convert" and operand_dtypes == [result_dtype])
    rounding = Opcode(result_dtype) if result_dtype in ROUNDINGS and not is_exact else None
    graph = _build_graph(name, rounding)
    return graph if all(opcode in opcodes for opcode in graph.opcodes) else None


def _has_supported_dtypes(name: str, operand_dtypes: list[str], result_dtype: str, float_dtypes: Set[str]) -> bool:
    """Tell whether an op has masks where its opcode takes masks, and one of `float_dtypes` everywhere else."""
    if name in (Opcode.AND, Opcode.OR):
        return all(dtype == MASK_DTYPE for dtype in operand_dtypes)
    if name in COMPARISONS:
        return {*operand_dtypes} <= float_dtypes
    if name == Opcode.SELECT:
        return operand_dtypes[0] == MASK_DTYPE and {*operand_dtypes[1:], result_dtype} <= float_dtypes
    return {*operand_dtypes, result_dtype} <= float_dtypes


def _meets_requested_accuracy(op: ir.OpView) -> bool:
    """Tell whether a kernel is as accurate as the op's `result_accuracy` attribute asks.

    A kernel's exponential is as accurate as XLA's best. An explicit tolerance is not examined, and so is never met.
    """
    mode = stablehlo.ResultAccuracyAttr(op.attributes["result_accuracy"]).mode
    return short_name(op) == "exponential" and "TOLERANCE" not in str(mode)


@functools.cache
def _build_graph(name: str, rounding: Opcode | None) -> ElementwiseGraph:
    """Build the graph of the op or opcode with this name, followed by `rounding` unless that is None."""
    builder = ElementwiseBuilder()
    match name:
        case "convert":
            result = builder.input(0)
        case "chlo.square":
            result = builder.apply(Opcode.MULTIPLY, builder.input(0), builder.input(0))
        case "clamp":
            # The operands are the lower bound, the value and the upper bound.
            at_least_low = builder.apply(Opcode.MAXIMUM, builder.input(0), builder.input(1))
            result = builder.apply(Opcode.MINIMUM, at_least_low, builder.input(2))
        case "logistic":
            # 1 / (1 + exp(-x))
            numerator = builder.constant(1.0)
            one = builder.constant(1.0)
            power = builder.apply(Opcode.EXP, builder.apply(Opcode.NEGATE, builder.input(0)))
            result = builder.apply(Opcode.DIVIDE, numerator, builder.apply(Opcode.ADD, one, power))
        case _:
            opcode = Opcode(name)
            result = builder.apply(opcode, *map(builder.input, range(opcode.arity)))
    if rounding is not None:
        result = builder.apply(rounding, result)
    return builder.build(result)
