"""Reading the ops that only move cells as views of the tensor that they move."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from jax.extend.mlir import ir

from hlopass.dialect_utils.indexing.axis import AxisMap
from hlopass.dialect_utils.indexing.read import joined, repeated_or_summed
from hlopass.dialect_utils.ir.ops import short_name
from hlopass.passes.lib.sharding_rules.rule import RuleContext
from hlopass.passes.space_partition.graph import View

_MOST_STRETCHES = 32


def as_view(op: ir.OpView, facts: RuleContext, view: Callable[[ir.Value], View]) -> View | None:
    """Of an op with an operand that is cut."""
    name, shape = short_name(op), op.results[0].type.shape
    if name == "slice" and set(op.strides) <= {1}:
        held, indices = view(op.operand)
        return View(held, tuple(map(AxisMap.moved, indices, (-start for start in op.start_indices), shape)))
    if name == "pad" and not any(op.interior_padding) and facts.is_zero(op.padding_value):
        held, indices = view(op.operand)
        return View(held, tuple(map(AxisMap.moved, indices, op.edge_padding_low, shape)))
    if name == "reverse":
        (held, indices), axes = view(op.operand), list(op.dimensions)
        return View(held, tuple(each.reversed() if axis in axes else each for axis, each in enumerate(indices)))
    if name not in ("add", "concatenate"):
        return None
    if name == "add":
        views = [view(operand) for operand in op.operands if not facts.is_zero(operand)]
    else:
        views = [view(operand) for operand in op.operands if all(operand.type.shape)]
    if len({each.held for each in views}) != 1 or not any(views[0].held.cuts):
        return None
    if len(views) == 1:
        return views[0]
    found = joined([each.indices for each in views], op.dimension.value if name == "concatenate" else None)
    if found is None or any(len(axis.stretches) > _MOST_STRETCHES for axis in found):
        return None
    # The gradient of a pad reads each cell once. A stencil does not, and its sums keep their order.
    is_stencil = name == "add" and any(
        new != old and _rereads(new) for new, old in zip(found, views[0].indices, strict=True)
    )
    return None if is_stencil else View(views[0].held, found)


def _rereads(indices: AxisMap) -> bool:
    ends = sorted(sorted((each.source, each.source_of(each.stop - 1))) for each in indices.stretches)
    return any(first[1] >= second[0] for first, second in itertools.pairwise(ends))


def as_edge(value: ir.Value, facts: RuleContext, view: Callable[[ir.Value], View]) -> View | None:
    """The copies of an edge in a pad, or their sum in its gradient."""
    if not (found := repeated_or_summed(value, facts.constants)) or not facts.is_cut(found[0]):
        return None
    (held, indices), axis = view(found[0]), found[1]
    count = max(value.type.shape[axis], indices[axis].size)
    if not 0 < count <= _MOST_STRETCHES or 2 * count > held.shape[axis]:
        return None
    changed = indices[axis].summed() if value.type.shape[axis] == 1 else indices[axis].repeated(value.type.shape[axis])
    return View(held, (*indices[:axis], changed, *indices[axis + 1 :]))
