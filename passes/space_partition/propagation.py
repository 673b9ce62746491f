"""Forwards through a block: how each op's loops are cut, from where its operands lie."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from hlopass.dialect_utils.sharding.manual_region import Dimensions
from hlopass.dialect_utils.sharding.mesh import Axis, count_shards
from hlopass.dialect_utils.tensor.sizes import ceil_div, rounded
from hlopass.dialect_utils.tiling.ranges import DimSharding
from hlopass.passes.lib.sharding_rules.rule import Factor, Kind, NoRuleError, ShardingRule
from hlopass.passes.space_partition.graph import Cuts, View, longest

# Shards may overlap by a quarter of their step, or by this many cells, before they are made longer.
_FEW_CELLS = 8
# Work is dealt out anew if even shares would be shorter than this, unless it is light and thin.
_LEAST_BALANCE = 0.7
# Each shard that one shard sends to or receives from takes a permute.
_MOST_PARTNERS = 8
DISAGREE = "its operands and its result are sharded differently"


def cut_loops(
    rule: ShardingRule, views: Sequence[View], hint: Dimensions | None, *, expects_crop: bool = False
) -> dict[Hashable, DimSharding]:
    """`hint` is XLA's sharding of the result, which cuts the loops that no operand does.

    With `expects_crop`, a loop that has outgrown its shards keeps them, in the hope that its readers want less of it.
    """
    operands, found = [view.cuts for view in views], {}
    for name, factor in rule.factors.items():
        if cut := _from_operands(factor, views, operands):
            if not (expects_crop and factor.kind is Kind.FREE and is_outgrown(cut, factor.length)):
                cut = balanced(cut, factor.length, rule.is_heavy, factor.kind is Kind.RUNNING)
            found[name] = _regular(cut, factor)
    check_apart(list(found.values()))
    used = _names([axis for cut in found.values() for axis in cut.axes])
    for name, factor in rule.factors.items():
        axes = hint[factor.result[0]] if hint and factor.result and name not in found else ()
        if factor.length > 1 and used.isdisjoint(_names(axes)) and (cut := DimSharding.even(axes, factor.length)):
            found[name] = _regular(cut, factor)
    return found


def _from_operands(factor: Factor, views: Sequence[View], operands: list[Cuts]) -> DimSharding | None:
    """The operand with the most cells in one stretch decides. Where several do, the loop lies between them."""
    offers = []
    for number, (axis, link) in factor.operands.items():
        if cut := operands[number][axis]:
            main = longest(views[number].indices[axis])
            offers.append(((main.stop - main.start) * link.over / link.times, link.loop(cut)))
    if not offers:
        return None
    if len({cut.axes for _, cut in offers}) > 1:
        raise NoRuleError(DISAGREE)
    most, first = max(reversed(offers), key=lambda offer: offer[0])
    lows = [cut.low for cells, cut in offers if cut.step == first.step and 2 * cells >= most]
    return replace(first, low=sum(lows) // len(lows))


def _regular(cut: DimSharding, factor: Factor) -> DimSharding:
    period = math.lcm(*(link.period for _, link in factor.operands.values()))
    return replace(cut, step=rounded(cut.step, period)).fitted(factor.length)


def balanced(cut: DimSharding, length: int, is_heavy: bool, is_apart: bool = False) -> DimSharding:
    """`cut`, unless it would give some shards too much."""
    even = ceil_div(length, count_shards(cut.axes))
    is_long = length > cut.length if is_apart else is_outgrown(cut, length)
    is_short = length > (1 if is_heavy else _few_cells(cut)) and even < _LEAST_BALANCE * cut.step
    if not is_long and not is_short:
        return cut
    if is_scattered(cut, length):
        raise NoRuleError("it would deal a few shards out to many devices, or the reverse")
    return DimSharding(cut.axes, even)


def is_outgrown(cut: DimSharding, length: int) -> bool:
    """Whether shards with this step would have to overlap by much, to cover so many cells."""
    return length - cut.length > _few_cells(cut)


def _few_cells(cut: DimSharding) -> int:
    return max(_FEW_CELLS, cut.step // 4)


def is_scattered(cut: DimSharding, length: int) -> bool:
    """Whether even shares would take many permutes."""
    even, shards = ceil_div(length, count_shards(cut.axes)), count_shards(cut.axes)
    return min(max(min(cut.step, length) / even, even / cut.step), shards) > _MOST_PARTNERS


def in_the_way(rule: ShardingRule, views: Sequence[View]) -> tuple[int, list[int]]:
    """The smaller operand of a product, such as sharded weights, and its axes whose cuts clash with the other's."""
    small = min(range(2), key=lambda number: math.prod(views[number].shape))
    ours, theirs = views[small].held.cuts, views[1 - small].held.cuts
    taken, axes = _names([axis for cut in theirs if cut for axis in cut.axes]), []
    for factor in rule.factors.values():
        if small in factor.operands and (cut := ours[axis := factor.operands[small][0]]):
            facing = theirs[factor.operands[1 - small][0]] if 1 - small in factor.operands else None
            axes += [axis] * (facing.axes != cut.axes if facing else not taken.isdisjoint(_names(cut.axes)))
    return small, axes


def scattered(
    rule: ShardingRule, loops: dict[Hashable, DimSharding], shape: Sequence[int], hint: Dimensions | None
) -> dict[int, DimSharding]:
    """The axes of the result along which XLA would have each device keep only a share of a sum."""
    summed = [axis for name, cut in loops.items() if rule.factors[name].kind is Kind.SUMMED for axis in cut.axes]
    found, cuts = {}, result_cuts(rule, loops, len(shape))
    for place, axes in enumerate(hint or ()):
        is_shared = axes and set(axes) <= set(summed) and not shape[place] % count_shards(axes)
        if is_shared and not cuts[place] and rule.reducer == "add":
            found[place] = DimSharding(axes, shape[place] // count_shards(axes))
    return found


def result_cuts(rule: ShardingRule, loops: dict[Hashable, DimSharding], rank: int) -> Cuts:
    cuts: list[DimSharding | None] = [None] * rank
    for name, cut in loops.items():
        if result := rule.factors[name].result:
            cuts[result[0]] = result[1].cut(cut)
    return tuple(cuts)


def entering(cuts: Cuts, shape: Sequence[int], hint: Dimensions | None) -> Cuts:
    """Of a tensor that a loop or a branch keeps. What is whole is cut as XLA would cut it."""
    used = _names([axis for cut in cuts if cut for axis in cut.axes])
    return tuple(
        balanced(cut, size, True).fitted(size)
        if cut
        else DimSharding.even(axes if size > 1 and used.isdisjoint(_names(axes)) else (), size)
        for cut, size, axes in zip(cuts, shape, hint or [()] * len(shape), strict=True)
    )


def check_apart(cuts: Sequence[DimSharding | None]) -> None:
    axes = [axis for cut in cuts if cut for axis in cut.axes]
    if len(_names(axes)) < len(axes):
        raise NoRuleError(DISAGREE)


def agrees(view: View, hint: Dimensions) -> bool:
    """XLA may have lost track of an axis, but must not want it elsewhere."""
    for place, (cut, size) in enumerate(zip(view.held.cuts, view.shape, strict=True)):
        others = [axis for other, axes in enumerate(hint) if other != place and view.shape[other] > 1 for axis in axes]
        if cut and size > 1 and (_names(hint[place]) - _names(cut.axes) or _names(others) & _names(cut.axes)):
            return False
    return True


def _names(axes: Sequence[Axis]) -> set[str]:
    return {axis.name for axis in axes}
