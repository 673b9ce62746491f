"""The rule of a small update, which each shard makes in place."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import index_type
from hlopass.dialect_utils.tensor.control import compare, select
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import DimSharding, overlap
from hlopass.passes.lib.sharding_rules.layout import alike
from hlopass.passes.lib.sharding_rules.rule import LocalOp, ShardingRule

Box = Mapping[int, range]
# An update of more than this share of a shard is a selection over all of it, which XLA fuses with its neighbours.
_MOST_SHARE = 0.25


def small_boxes(box: Box, shape: Sequence[int], cuts: Sequence[DimSharding | None]) -> list[Box]:
    """Splits the box of a small update where it crosses from one shard to the next. A large update gets no boxes.

    Every shard writes the same places. Unsplit, the rows 7 and 8 of shards of 8 would take the places 0 to 7.
    """
    pieces, share = [], 1.0
    for axis, (size, cut) in enumerate(zip(shape, cuts, strict=True)):
        cells = box.get(axis, range(size))
        share *= min(len(cells) / (cut.step if cut else size), 1)
        if cut and len(cells) <= _MOST_SHARE * cut.step:
            border = cut.low + math.ceil((cells.start + 1 - cut.low) / cut.step) * cut.step
            sides = overlap(cells, range(border)), overlap(cells, range(border, size))
            pieces.append([side for side in sides if side])
        else:
            pieces.append([cells])
    return [dict(enumerate(ranges)) for ranges in itertools.product(*pieces)] if share <= _MOST_SHARE else []


def in_place(old: ir.Value, new: ir.Value, box: Box) -> ShardingRule:
    """Returns the rule that writes the cells of `new` inside `box` into `old`.

    All shards run one program, so each writes the same strip of itself. Where the strip is not in the box, it writes
    back what was there.
    """

    def build(site: LocalOp) -> list[Tensor]:
        x, patch = site.operands
        strip, tests = dict(box), []
        patch = patch.slice({axis: cells for axis, cells in box.items() if axis not in site.loops})
        for axis, cells in box.items():
            if loop := site.loops.get(axis):
                span = loop.around(cells)
                strip[axis] = range(span.low - loop.low, span.low - loop.low + span.size)
                if len(cells) < old.type.shape[axis]:
                    found = site.shards.cells(span, patch.shape, axis)
                    first, last = (Tensor.full(patch.shape, end, found.element_type) for end in (cells[0], cells[-1]))
                    tests += [compare("GE", found, first), compare("LE", found, last)]
        if tests:
            patch = select(functools.reduce(stablehlo.and_, tests), patch, x.slice(strip))
        # XLA:GPU copies the whole shard for an update that is fused with a slice of its own operand.
        patch = Tensor(stablehlo.optimization_barrier([patch.value]))
        starts = [Tensor.full((), cells.start, index_type(*x.shape)).value for cells in strip.values()]
        return [Tensor(stablehlo.dynamic_update_slice(x.value, patch.value, starts))]

    return ShardingRule([old, new], alike([old, new], range(old.type.rank)), build, boxes={1: box})
