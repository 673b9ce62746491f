"""Choosing which mesh axes shard which part of a convolution. This is arithmetic on frozen values, with no IR.

`__init__.py` asks `choose_plan` for a `PartitionPlan`, and `build.py` emits it. Three terms recur:

- A *factor* is one loop of the convolution: "batch", "groups", "inputs" (input features), "outputs" (output features),
  or a spatial dimension, by its index. One dimension of a tensor may hold two factors, such as groups and features.
- A *placement* gives the mesh axes that shard each factor.
- A *role* is one of the three tensors: `INPUT`, `KERNEL` or `RESULT`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.dialect_utils.sharding.mesh import Axes, Axis, count_shards
from hlopass.dialect_utils.tensor.sizes import ceil_div, round_up
from hlopass.dialect_utils.tiling.ranges import TileRange
from hlopass.dialect_utils.tiling.windows import input_footprint, local_window
from hlopass.passes.lib.conv.problem.factors import Factor, FactoredTensor, Placement, factor_tensors
from hlopass.passes.lib.conv.problem.task import Precision

# The roles, which index every tuple that has an entry for each tensor.
INPUT = 0
KERNEL = 1
RESULT = 2


@dataclass(frozen=True)
class PartitionPlan:
    """How one convolution is divided among the devices. Each device convolves one block of every factor.

    Along an ordinary (not parallel) spatial dimension, a device's block is either some of the outputs or some of the
    taps. Both need a halo of the input. With taps, as in a kernel gradient, each device gets one term of a sum.
    """

    conv: Convolution
    """The whole, unsharded convolution."""
    layout: Layout
    """The order of the dimensions of its three tensors."""
    factor_axes: Placement
    """The mesh axes that divide the work along each factor. A factor that is not sharded has no entry."""
    tap_sharded_dims: frozenset[int]
    """The spatial dimensions along which the taps are divided, and not the outputs."""
    outside_placements: tuple[Placement, ...]
    """For each role, how the program around the convolution has that tensor sharded."""
    keeps_parallel: bool = False
    """Whether parallel dimensions stay spatial in the local convolution, and do not become its outermost groups."""
    precision: Precision = None
    """The precision of the local convolution."""

    @cached_property
    def tensors(self) -> tuple[FactoredTensor, ...]:
        """For each role, the factors of that tensor's dimensions and their sizes."""
        return factor_tensors(self.conv, self.layout)

    @cached_property
    def parallel_dims(self) -> list[int]:
        """The spatial dimensions along which output `i` reads only input `i` and one tap of its own."""
        return [dim for dim, window in enumerate(self.conv.windows) if window.parallel()]

    @cached_property
    def dims_as_groups(self) -> list[int]:
        """The parallel dimensions that become groups in the local convolution."""
        return [] if self.keeps_parallel else self.parallel_dims

    @cached_property
    def halo_dims(self) -> dict[int, TileRange]:
        """The ordinary spatial dimensions that are sharded, each with the outputs or the taps that a shard computes.

        All shards run one program, so the holes of a dilated input must fall at the same places in each. With 10
        outputs at stride 1 on 2 devices, and an input dilation of 2, a shard therefore has 6 outputs, and not 5.
        """
        found = {}
        for dim, window in enumerate(self.conv.windows):
            if dim in self.factor_axes and dim not in self.parallel_dims:
                of_taps = dim in self.tap_sharded_dims
                even = TileRange.even(self.factor_axes[dim], window.taps if of_taps else window.output)
                shard_size = round_up(even.step, input_footprint(window, of_taps).step_multiple)
                found[dim] = TileRange(even.axes, step=shard_size, low=0, size=shard_size)
        return found

    def input_range(self, dim: int) -> TileRange:
        """Return the inputs that each shard reads along one of the `halo_dims`, with their halo."""
        of_taps = dim in self.tap_sharded_dims
        return input_footprint(self.conv.windows[dim], of_taps).tensor_tiles(self.halo_dims[dim])

    @cached_property
    def summed_axes(self) -> Axes:
        """The mesh axes along which devices hold terms of one sum, because they shard input features or taps."""
        names: list[Factor] = ["inputs", *sorted(self.tap_sharded_dims)]
        return tuple(axis for name in names for axis in self.factor_axes.get(name, ()))

    @cached_property
    def scattered_axes(self) -> Placement:
        """The summed axes whose sum can be a reduce-scatter, by the factor of the result that they then shard.

        That is so if the program wants the factor sharded along them next, after the axes that it has already, and if
        they divide it evenly. The other summed axes get an all-reduce.
        """
        found = {}
        for name, axes in self.local_placement(RESULT).items():
            wanted = self.outside_placements[RESULT][name]
            extra = tuple(itertools.takewhile(lambda axis: axis in self.summed_axes, wanted[len(axes) :]))
            size = self.tensors[RESULT].sizes[name]
            if extra and _starts_with(wanted, axes) and size % count_shards(axes + extra) == 0:
                found[name] = extra
        return found

    def local_placement(self, role: int) -> Placement:
        """Return how the local convolution needs a tensor sharded, with an entry for each of its factors in order."""
        unsharded: Collection[Factor] = ()
        if role == KERNEL:
            # A device that computes some of the outputs needs all taps.
            unsharded = self.halo_dims.keys() - self.tap_sharded_dims
        elif role == RESULT:
            # A device that has some of the taps contributes to all outputs.
            unsharded = self.tap_sharded_dims
        factors = self.tensors[role].factors
        return {name: () if name in unsharded else self.factor_axes.get(name, ()) for name in factors}

    def border_placement(self, role: int) -> Placement:
        """Return how a tensor is sharded as it enters the manual region, or leaves it after any reduce-scatter."""
        scattered = self.scattered_axes if role == RESULT else {}
        return {name: axes + scattered.get(name, ()) for name, axes in self.local_placement(role).items()}

    def shard_shape(self, role: int, placement: Placement) -> list[int]:
        """Return the size of each factor of a tensor on one device, under `placement`. Uneven shards round up."""
        return [ceil_div(self.tensors[role].sizes[name], count_shards(axes)) for name, axes in placement.items()]

    @cached_property
    def local_convolution(self) -> tuple[Convolution, Layout]:
        """The convolution that one device computes, and its layout.

        It runs forwards along parallel dimensions and sharded taps: `reversal.py` reverses the operands to match.
        """
        conv = self.conv

        def shard_size(name: Factor, size: int) -> int:
            return ceil_div(size, count_shards(self.factor_axes.get(name, ())))

        windows = list(conv.windows)
        for dim, tile in self.halo_dims.items():
            of_taps = dim in self.tap_sharded_dims
            window = local_window(windows[dim], tile, of_taps)
            windows[dim] = replace(window, reversed=window.reversed and not of_taps)
        for dim in self.parallel_dims:
            # Several windows can express a parallel dimension. Whichever came in, this is encoding A of
            # docs/sharding.md: output `o` and tap `t` meet an input only if `t = o`, and that is input `o`.
            size = shard_size(dim, windows[dim].size)
            windows[dim] = Window(size, taps=size, stride=max(1, size - 1), input_dilation=size)
        local = Convolution(
            tuple(window for dim, window in enumerate(windows) if dim not in self.dims_as_groups),
            batch=shard_size("batch", conv.batch),
            groups=shard_size("groups", conv.groups) * math.prod(windows[dim].size for dim in self.dims_as_groups),
            inputs=shard_size("inputs", conv.inputs),
            outputs=shard_size("outputs", conv.outputs),
        )
        layout = self.layout
        if self.dims_as_groups:
            # JAX gives a kernel gradient batch groups, and not feature groups, so that is what the libraries expect.
            is_gradient = any(window.taps > window.output for window in local.windows)
            layout = replace(Layout.channels_last(local.rank), batch_grouped=is_gradient)
        return local, replace(layout, batch_grouped=layout.batch_grouped and local.groups > 1)

    @cached_property
    def resharded(self) -> dict[int, Placement]:
        """The roles whose tensor moves between devices at the region's border, each with its placement after the move.

        Adding minor axes to a factor moves nothing, since each device then keeps a slice of what it has.
        """
        found = {}
        for role in (INPUT, KERNEL, RESULT):
            outside = self.outside_placements[role]
            border = self.border_placement(role)
            source, target = (border, outside) if role == RESULT else (outside, border)
            if not all(_starts_with(target[name], axes) for name, axes in source.items()):
                found[role] = target
        return found

    def traffic(self) -> float:
        """Estimate how many elements each device receives, for resharding, for sums and for halos."""
        total = sum(math.prod(self.shard_shape(role, target)) for role, target in self.resharded.items())
        if self.summed_axes:
            # An all-reduce moves about twice as much as a reduce-scatter.
            is_all_scattered = sum(map(len, self.scattered_axes.values())) == len(self.summed_axes)
            result_size = math.prod(self.shard_shape(RESULT, self.local_placement(RESULT)))
            total += result_size if is_all_scattered else 2 * result_size
        input_shape = self.shard_shape(INPUT, self.local_placement(INPUT))
        input_sizes = dict(zip(self.tensors[INPUT].factors, input_shape, strict=True))
        # A shard of 8 rows that reads 10 receives a quarter of its own size.
        halo_fractions = (max(0, self.input_range(dim).size / input_sizes[dim] - 1) for dim in self.halo_dims)
        return total + sum(math.prod(input_shape) * fraction for fraction in halo_fractions)


def choose_plan(conv: Convolution, layout: Layout, shardings: Sequence[Sequence[Axes]]) -> PartitionPlan:
    """Return the plan that moves the least data. `shardings` has the mesh axes on each dimension of each role's tensor.

    The three tensors may disagree about which factor an axis shards. So one plan is made for each order of priority
    among them.
    """
    placements = [tensor.placement(axes) for tensor, axes in zip(factor_tensors(conv, layout), shardings, strict=True)]
    all_axes = [axis for placement in placements for axes in placement.values() for axis in axes]
    outside = tuple({name: _split_axes(axes, all_axes) for name, axes in each.items()} for each in placements)
    priorities = itertools.permutations((RESULT, INPUT, KERNEL))
    return min((_plan_by_priority(conv, layout, outside, order) for order in priorities), key=PartitionPlan.traffic)


def _split_axes(axes: Axes, others: Sequence[Axis]) -> Axes:
    """Split `axes` wherever one of `others` starts or ends, so that sub-axes can be compared by equality.

    If another tensor uses `"a":(1)2`, then an axis "a" of size 8 becomes `"a":(1)2, "a":(2)4`. In this notation of
    Shardy's, `(pre_size)size` is the part of an axis that comes after major parts whose sizes multiply to `pre_size`.
    """
    parts = []
    for axis in axes:
        boundaries = set()
        for other in others:
            if other.name == axis.name:
                boundaries |= {other.pre_size, other.pre_size * other.size}
        rest = axis
        for boundary in sorted(boundaries):
            # A boundary counts only if it is strictly inside `rest`, and cuts it into two whole sub-axes.
            major_size, remainder = divmod(boundary, rest.pre_size)
            if not remainder and 1 < major_size < rest.size and rest.size % major_size == 0:
                major, rest = rest.split(major_size)
                parts.append(major)
        parts.append(rest)
    return tuple(parts)


def _plan_by_priority(
    conv: Convolution, layout: Layout, outside: tuple[Placement, ...], order: Sequence[int]
) -> PartitionPlan:
    """Make the plan in which each role, in this `order`, claims the still free axes of its `outside` placement."""
    chosen: Placement = {}
    shards_taps: dict[int, bool] = {}
    for role in order:
        for name, axes in outside[role].items():
            # A factor's axes stay a prefix of one tensor's: XLA aborts on some reshardings into a mixture.
            before = chosen.get(name, ())
            if not _starts_with(axes, before):
                continue
            used = [axis for taken in chosen.values() for axis in taken]
            free = _free_prefix(axes[len(before) :], used)
            if not free:
                continue
            # A factor whose name is an integer is a spatial dimension.
            if isinstance(name, int) and not (window := conv.windows[name]).parallel():
                # A sharded kernel asks for taps to be divided, and a sharded result for outputs. The input goes along
                # with either, and on its own picks the longer. The first role to ask decides.
                input_wants_taps = shards_taps.get(name, window.taps > window.output)
                wants_taps = input_wants_taps if role == INPUT else role == KERNEL
                if shards_taps.setdefault(name, wants_taps) != wants_taps:
                    continue
            chosen[name] = before + free
    tap_sharded_dims = frozenset(dim for dim, is_taps in shards_taps.items() if is_taps)
    return PartitionPlan(conv, layout, chosen, tap_sharded_dims, outside)


def _free_prefix(axes: Axes, used: Sequence[Axis]) -> Axes:
    """Return `axes` up to the first that overlaps one of those in `used`."""
    return tuple(itertools.takewhile(lambda axis: all(map(axis.is_independent_of, used)), axes))


def _starts_with(axes: Axes, prefix: Axes) -> bool:
    """Return whether the major axes of `axes` are `prefix`."""
    return axes[: len(prefix)] == prefix
