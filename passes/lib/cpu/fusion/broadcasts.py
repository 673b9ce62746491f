"""How a small tensor lies in a whole one, when it is broadcast to that, or holds sums of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import is_op, is_safe_to_replace, match_reducer, only_user
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes

# The axes of the whole tensor that the small one has, innermost first: each as its stride, and its stride times its
# size. So a reshape of either changes nothing.
Pattern = tuple[tuple[int, int], ...]


class Small(NamedTuple):
    value: ir.Value
    pattern: Pattern


def pattern_of(shape: Sequence[int], axes: Collection[int]) -> Pattern:
    return _joined((math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in sorted(axes, reverse=True))


def is_reshape(op: ir.OpView | ir.Block, constants: Constants) -> bool:
    return (is_op(op, stablehlo.ReshapeOp) and is_safe_to_replace(op)) or only_changes_unit_axes(op, constants)


def source_of(
    value: ir.Value, constants: Constants, may_pass: Callable[[ir.Value], bool] = lambda _: True
) -> Small | None:
    """Of a broadcast. Under `vmap` that takes several steps, and each value before the last is asked `may_pass`."""
    if (pattern := _of_broadcast(value.owner)) is None:
        return None
    source = value.owner.operand
    while may_pass(source):
        inner = pattern if is_reshape(source.owner, constants) else _within(pattern, _of_broadcast(source.owner))
        if inner is None:
            break
        source, pattern = source.owner.operands[0], inner
    return Small(source, pattern)


def total_of(op: ir.OpView, constants: Constants) -> Small | None:
    """Of a sum, with the later sums that alone read it."""
    if (pattern := _of_sum(op, constants)) is None:
        return None
    found = Small(value := op.results[0], pattern)
    while (op := only_user(value)) and op.operation.block == value.owner.operation.block and op.operands[0] == value:
        if not is_reshape(op, constants):
            if (inner := _within(found.pattern, _of_sum(op, constants))) is None:
                break
            found = Small(op.results[0], inner)
        value = op.results[0]
    return found


def _of_broadcast(op: ir.OpView | ir.Block) -> Pattern | None:
    if not is_op(op, stablehlo.BroadcastInDimOp) or not is_safe_to_replace(op):
        return None
    axes = [axis for axis, size in zip(op.broadcast_dimensions, op.operand.type.shape, strict=True) if size > 1]
    return pattern_of(op.result.type.shape, axes) if axes == sorted(axes) else None


def _of_sum(op: ir.OpView, constants: Constants) -> Pattern | None:
    if not is_op(op, stablehlo.ReduceOp) or not is_safe_to_replace(op) or match_reducer(op) != "stablehlo.add":
        return None
    terms = op.operands[0].type
    if terms.element_type != op.results[0].type.element_type or constants.uniform(op.operands[1]) != 0:
        return None
    return pattern_of(terms.shape, set(range(terms.rank)).difference(op.dimensions))


def _within(outer: Pattern, inner: Pattern | None) -> Pattern | None:
    """How a tensor lies in the whole one, if it lies as `inner` in one that lies there as `outer`."""
    if inner is None:
        return None
    ranges, below = [], 1
    for low, high in outer:
        above = below * high // low
        for start, stop in ((max(a, below), min(b, above)) for a, b in inner):
            if start < stop:
                if start % below or stop % start or above % stop:
                    return None
                ranges.append((low * start // below, low * stop // below))
        below = above
    return _joined(ranges)


def _joined(ranges: Iterable[tuple[int, int]]) -> Pattern:
    found: list[tuple[int, int]] = []
    for low, high in ranges:
        if low < high:
            found.append((found.pop()[0] if found and found[-1][1] == low else low, high))
    return tuple(found)
