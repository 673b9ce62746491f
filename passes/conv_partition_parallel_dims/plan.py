"""Choosing which mesh axes cut which part of a convolution."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.dialect_utils.sharding.mesh import Axes, Axis, count_shards
from hlopass.dialect_utils.tensor.sizes import ceil_div, rounded
from hlopass.dialect_utils.tiling.ranges import TileRange
from hlopass.dialect_utils.tiling.windows import input_footprint, local_window
from hlopass.passes.lib.conv.problem.factors import Factor, Factored, Placement, factor
from hlopass.passes.lib.conv.problem.task import Precision

INPUT, KERNEL, RESULT = range(3)


@dataclass(frozen=True)
class PartitionPlan:
    """Each device convolves one block. Along an ordinary spatial dimension the block is a share of the outputs or,
    for those in `cut_taps`, of the taps. `wanted` is how the input, the kernel and the result are sharded around it.
    Parallel dimensions become the outer part of the groups, unless `keeps_parallel`. The local op has `precision`.
    """

    conv: Convolution
    layout: Layout
    axes: Placement
    cut_taps: frozenset[int]
    wanted: tuple[Placement, ...]
    keeps_parallel: bool = False
    precision: Precision = None

    @cached_property
    def tensors(self) -> tuple[Factored, ...]:
        return factor(self.conv, self.layout)

    @cached_property
    def parallel(self) -> list[int]:
        return [index for index, window in enumerate(self.conv.windows) if window.parallel()]

    @cached_property
    def as_groups(self) -> list[int]:
        return [] if self.keeps_parallel else self.parallel

    @cached_property
    def halos(self) -> dict[int, TileRange]:
        """For each ordinary spatial dimension that is cut, the outputs or the taps of each shard."""
        found = {}
        for index, window in enumerate(self.conv.windows):
            if index in self.axes and index not in self.parallel:
                of_taps = index in self.cut_taps
                even = TileRange.even(self.axes[index], window.taps if of_taps else window.output)
                found[index] = TileRange(
                    even.axes, step := rounded(even.step, input_footprint(window, of_taps).step_multiple), 0, step
                )
        return found

    @cached_property
    def summed(self) -> Axes:
        """The axes along which devices hold parts of one sum."""
        names: list[Factor] = ["inputs", *sorted(self.cut_taps)]
        return tuple(axis for name in names for axis in self.axes.get(name, ()))

    @cached_property
    def scattered(self) -> Placement:
        """The summed axes that the result wants next on a factor, so that a reduce-scatter can do their sum."""
        found = {}
        for name, axes in self.cuts(RESULT).items():
            wanted = self.wanted[RESULT][name]
            extra = tuple(itertools.takewhile(self.summed.__contains__, wanted[len(axes) :]))
            size = self.tensors[RESULT].sizes[name]
            if extra and wanted[: len(axes)] == axes and size % count_shards(axes + extra) == 0:
                found[name] = extra
        return found

    def cuts(self, role: int) -> Placement:
        """How the local convolution needs a tensor cut."""
        whole = {INPUT: (), KERNEL: self.halos.keys() - self.cut_taps, RESULT: self.cut_taps}[role]
        return {name: () if name in whole else self.axes.get(name, ()) for name in self.tensors[role].factors}

    def placement(self, role: int) -> Placement:
        """How a tensor is cut at the border of the manual region."""
        scattered = self.scattered if role == RESULT else {}
        return {name: axes + scattered.get(name, ()) for name, axes in self.cuts(role).items()}

    def block(self, role: int, placement: Placement) -> list[int]:
        """The size of each factor of a tensor on one device."""
        return [ceil_div(self.tensors[role].sizes[name], count_shards(axes)) for name, axes in placement.items()]

    @cached_property
    def local(self) -> tuple[Convolution, Layout]:
        """What one device computes, once the operands have been reversed where they run backwards or taps are cut."""
        conv = self.conv

        def share(name: Factor, size: int) -> int:
            return ceil_div(size, count_shards(self.axes.get(name, ())))

        windows = list(conv.windows)
        for index, loop in self.halos.items():
            window = local_window(windows[index], loop, of_taps := index in self.cut_taps)
            windows[index] = replace(window, reversed=window.reversed and not of_taps)
        for index in self.parallel:
            size = share(index, windows[index].size)
            windows[index] = Window(size, size, stride=max(1, size - 1), input_dilation=size)
        local = Convolution(
            tuple(window for index, window in enumerate(windows) if index not in self.as_groups),
            share("batch", conv.batch),
            share("groups", conv.groups) * math.prod(windows[index].size for index in self.as_groups),
            share("inputs", conv.inputs),
            share("outputs", conv.outputs),
        )
        layout = self.layout
        if self.as_groups:
            # A kernel gradient's groups are batch groups everywhere else, and the libraries expect them there.
            is_gradient = any(window.taps > window.output for window in local.windows)
            layout = replace(Layout.channels_last(local.rank), batch_grouped=is_gradient)
        return local, replace(layout, batch_grouped=layout.batch_grouped and local.groups > 1)

    @cached_property
    def resharded(self) -> dict[int, Placement]:
        """The tensors that must move between devices at the border of the region, and how they are cut after that."""
        found = {}
        for role in (INPUT, KERNEL, RESULT):
            source, target = self.wanted[role], self.placement(role)
            if role == RESULT:
                source, target = target, source
            if any(target[name][: len(axes)] != axes for name, axes in source.items()):
                found[role] = target
        return found

    def traffic(self) -> float:
        """About how many elements each device receives."""
        total = sum(math.prod(self.block(role, target)) for role, target in self.resharded.items())
        if self.summed:
            is_scattered = sum(map(len, self.scattered.values())) == len(self.summed)
            total += math.prod(self.block(RESULT, self.cuts(RESULT))) * (1 if is_scattered else 2)
        block = dict(zip(self.tensors[INPUT].factors, self.block(INPUT, self.cuts(INPUT)), strict=True))
        widths = {
            index: input_footprint(self.conv.windows[index], index in self.cut_taps).tensor_tiles(loop).size
            for index, loop in self.halos.items()
        }
        return total + sum(math.prod(block.values()) * max(0, width / block[i] - 1) for i, width in widths.items())


def choose_plan(conv: Convolution, layout: Layout, shardings: Sequence[Sequence[Axes]]) -> PartitionPlan:
    """The plan that moves the least data, given the axes on each dimension of the input, the kernel and the result.

    Where the three disagree about an axis, each in turn gets its way.
    """
    placements = [tensor.placement(axes) for tensor, axes in zip(factor(conv, layout), shardings, strict=True)]
    everything = [axis for placement in placements for axes in placement.values() for axis in axes]
    wanted = tuple({name: _refine(axes, everything) for name, axes in placement.items()} for placement in placements)
    plans = (_merge(conv, layout, wanted, order) for order in itertools.permutations((RESULT, INPUT, KERNEL)))
    return min(plans, key=PartitionPlan.traffic)


def _refine(axes: Axes, others: Sequence[Axis]) -> Axes:
    """`axes`, cut wherever one of `others` starts or ends, so that parts of an axis can be compared by equality."""
    parts = []
    for axis in axes:
        ends = {
            end for other in others if other.name == axis.name for end in (other.pre_size, other.pre_size * other.size)
        }
        for end in sorted(ends):
            major, rest = divmod(end, axis.pre_size)
            if not rest and 1 < major < axis.size and axis.size % major == 0:
                part, axis = axis.split(major)
                parts.append(part)
        parts.append(axis)
    return tuple(parts)


def _merge(conv: Convolution, layout: Layout, wanted: tuple[Placement, ...], order: Sequence[int]) -> PartitionPlan:
    chosen: Placement = {}
    cuts_taps: dict[int, bool] = {}
    for role in order:
        for name, axes in wanted[role].items():
            # A factor's axes stay a prefix of one tensor's: XLA aborts on some reshardings into a mixture.
            before, used = chosen.get(name, ()), [axis for taken in chosen.values() for axis in taken]
            rest = axes[len(before) :] if axes[: len(before)] == before else ()
            free = tuple(itertools.takewhile(partial(_is_free, used), rest))
            if not free:
                continue
            if isinstance(name, int) and not (window := conv.windows[name]).parallel():
                taps = cuts_taps.get(name, window.taps > window.output) if role == INPUT else role == KERNEL
                if cuts_taps.setdefault(name, taps) != taps:
                    continue
            chosen[name] = before + free
    return PartitionPlan(conv, layout, chosen, frozenset(index for index, taps in cuts_taps.items() if taps), wanted)


def _is_free(used: Sequence[Axis], axis: Axis) -> bool:
    return all(map(axis.is_independent_of, used))
