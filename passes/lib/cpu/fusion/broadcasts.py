"""Patterns: how a small tensor relates to a full-size one that it is broadcast to, or that it holds sums of.

A pattern lists the axes of the full-size tensor that the small one also has, innermost first. Each axis is a range
`(stride, stride * size)`, counted in elements of the full-size tensor, and adjacent axes are merged into one range. So
a reshape of either tensor leaves the pattern as it is. For a full-size tensor of shape (2, 8, 5):

    one value for each index of the last axis    ((1, 5),)
    of the last two axes                         ((1, 40),)
    of the first and the last axis               ((1, 5), (40, 80))
    a scalar                                     ()
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import is_op, is_safe_to_replace, match_reducer, only_user
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes

Pattern = tuple[tuple[int, int], ...]


class SmallTensor(NamedTuple):
    """The source of a broadcast or the result of a sum, with its pattern in the full-size tensor."""

    value: ir.Value
    pattern: Pattern


def pattern_of(shape: Sequence[int], axes: Collection[int]) -> Pattern:
    """Return the pattern of a small tensor that has only the given axes of `shape`."""
    innermost_first = sorted(axes, reverse=True)
    return _merge_ranges((math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in innermost_first)


def pattern_has_stride(pattern: Pattern, stride: int) -> bool:
    """Tell whether the small tensor varies along the full-size tensor's axis of this stride."""
    return any(low <= stride < high for low, high in pattern)


def is_reshape(op: ir.OpView | ir.Block, constants: Constants) -> bool:
    """Tell whether an op keeps all elements in their order: a reshape, or a broadcast or sum over axes of size 1."""
    return (is_op(op, stablehlo.ReshapeOp) and is_safe_to_replace(op)) or only_changes_unit_axes(op, constants)


def match_broadcast(
    value: ir.Value, constants: Constants, may_look_through: Callable[[ir.Value], bool] = lambda _: True
) -> SmallTensor | None:
    """Return the small tensor that `value` is a broadcast of, or None if it is no broadcast.

    Under `vmap` a broadcast takes several steps, so this follows a chain of broadcasts and reshapes to its start. It
    ends earlier at a value for which `may_look_through` is false.
    """
    pattern = _broadcast_pattern(value.owner)
    if pattern is None:
        return None
    source = value.owner.operand
    while may_look_through(source):
        op = source.owner
        earlier_pattern = pattern if is_reshape(op, constants) else _compose(pattern, _broadcast_pattern(op))
        if earlier_pattern is None:
            break
        source = op.operands[0]
        pattern = earlier_pattern
    return SmallTensor(source, pattern)


def match_sum(op: ir.OpView, constants: Constants) -> SmallTensor | None:
    """Return the result of a sum with its pattern in the sum's operand, or None if `op` is no sum.

    If the result is only summed further, with or without reshapes in between, return the result of the last sum.
    """
    pattern = _sum_pattern(op, constants)
    if pattern is None:
        return None
    value = op.results[0]
    total = SmallTensor(value, pattern)
    while user := only_user(value):
        if user.operation.block != value.owner.operation.block or user.operands[0] != value:
            break
        if not is_reshape(user, constants):
            later_pattern = _compose(total.pattern, _sum_pattern(user, constants))
            if later_pattern is None:
                break
            total = SmallTensor(user.results[0], later_pattern)
        value = user.results[0]
    return total


def _broadcast_pattern(op: ir.OpView | ir.Block) -> Pattern | None:
    """Return the pattern of a broadcast's operand. Return None for another op, or for a broadcast that transposes."""
    if not is_op(op, stablehlo.BroadcastInDimOp) or not is_safe_to_replace(op):
        return None
    axes = [axis for axis, size in zip(op.broadcast_dimensions, op.operand.type.shape, strict=True) if size > 1]
    return pattern_of(op.result.type.shape, axes) if axes == sorted(axes) else None


def _sum_pattern(op: ir.OpView, constants: Constants) -> Pattern | None:
    """Return the pattern of a sum's result. Return None unless `op` adds from zero, in the type of its terms."""
    if not is_op(op, stablehlo.ReduceOp) or not is_safe_to_replace(op) or match_reducer(op) != "stablehlo.add":
        return None
    terms = op.operands[0].type
    if terms.element_type != op.results[0].type.element_type or constants.uniform(op.operands[1]) != 0:
        return None
    return pattern_of(terms.shape, set(range(terms.rank)).difference(op.dimensions))


def _compose(outer: Pattern, inner: Pattern | None) -> Pattern | None:
    """Compose two broadcasts, or two sums.

    A small tensor has the pattern `inner` in a middle one, which has the pattern `outer` in the full-size one. Return
    the small tensor's pattern in the full-size one. Return None if `inner` is None, or if one of its ranges does not
    divide the axes of `outer` evenly.

    A (2, 1, 5) tensor has the pattern ((1, 5), (40, 80)) in (2, 8, 5). A (2, 1, 1) tensor has ((5, 10),) in the
    former, and so ((40, 80),) in the latter.
    """
    if inner is None:
        return None
    ranges = []
    # Each range of `outer` is the range from `middle_low` to `middle_high` in the middle tensor.
    middle_low = 1
    for low, high in outer:
        middle_high = middle_low * high // low
        for inner_low, inner_high in inner:
            start = max(inner_low, middle_low)
            stop = min(inner_high, middle_high)
            if start < stop:
                # The overlap must split the range into three whole factors: those below it, in it and above it.
                if start % middle_low or stop % start or middle_high % stop:
                    return None
                # A stride of `middle_low` in the middle tensor is one of `low` in the full-size tensor.
                ranges.append((low * start // middle_low, low * stop // middle_low))
        middle_low = middle_high
    return _merge_ranges(ranges)


def _merge_ranges(ranges: Iterable[tuple[int, int]]) -> Pattern:
    """Turn ascending ranges into a pattern: drop those of axes of size 1, and merge those that touch."""
    merged: list[tuple[int, int]] = []
    for low, high in ranges:
        if low >= high:
            continue
        if merged and merged[-1][1] == low:
            merged[-1] = (merged[-1][0], high)
        else:
            merged.append((low, high))
    return tuple(merged)
