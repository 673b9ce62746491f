"""Building what differs between the shards of one program, from each shard's index."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import index_type
from hlopass.dialect_utils.sharding.manual_region import Devices
from hlopass.dialect_utils.sharding.mesh import Axes, count_shards
from hlopass.dialect_utils.tensor.control import compare, select
from hlopass.dialect_utils.tensor.sizes import rounded
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import RequiredRange, TileRange


class CurrentShard:
    def __init__(self, devices: Devices, index: Callable[[Axes], Tensor]) -> None:
        """`index` gives the device's place along some axes, as a scalar of 32 bits."""
        self.devices, self.index = devices, index

    def lookup(self, axes: Axes, table: np.ndarray) -> Tensor:
        """This shard's entry. Integers have 32 bits."""
        table = table if table.dtype == bool else table.astype(np.int32)
        return dynamic_slice(Tensor.constant(table), 0, self.index(axes), 1).reshape(table.shape[1:])

    def choose(self, axes: Axes, shards: Collection[int], chosen: Tensor, other: Tensor) -> Tensor:
        index, count = self.index(axes), count_shards(axes)
        if len(shards) == 1:
            condition = compare("EQ", index, _number(min(shards), index))
        else:
            condition = self.lookup(axes, np.isin(np.arange(count), list(shards))).value
        return select(condition, chosen, other)

    def start(self, span: TileRange) -> Tensor:
        """This shard's first cell."""
        index = self.index(span.axes).convert(index_type(abs(span.low) + span.step * span.shards + span.size))
        return index * _number(span.step, index) + _number(span.low, index)

    def cells(self, span: TileRange, shape: Sequence[int], axis: int) -> Tensor:
        """Which cell lies at each place along `axis`."""
        start = self.start(span)
        cells = Tensor.iota(shape, axis, start.element_type) + start.broadcast(shape, ())
        if not span.period:
            return cells
        turns = _number(rounded(abs(span.low), span.period), cells)
        return Tensor(stablehlo.remainder((cells + turns).value, _number(span.period, cells).value))

    def share(self, x: Tensor, axis: int, span: TileRange) -> Tensor:
        """Of a tensor that each shard has whole along `axis`."""
        if span.period:
            return take(x, axis, self.cells(span, [span.size], 0))
        x = x.pad({axis: (0, max(span.size - x.shape[axis], 0), 0)})
        length, start = x.shape[axis], self.start(span)
        meeting = span.holders(range(length)) or range(1)
        before, after = max(0, -span.cells(meeting[0]).start), max(0, span.cells(meeting[-1]).stop - length)
        part = dynamic_slice(x, axis, start, span.size)
        if not before and not after:
            return part
        # A share that sticks out has been moved inside, and is moved back. To pad `x` instead may copy all of it.
        inside = Tensor(stablehlo.clamp(_number(0, start).value, start.value, _number(length - span.size, start).value))
        return dynamic_slice(
            part.pad({axis: (before, after, 0)}), axis, start - inside + _number(before, start), span.size
        )

    def filled(self, x: Tensor, axis: int, want: RequiredRange, fill: Tensor) -> Tensor:
        """It selects, as a cell that does not count may hold a NaN."""
        span, conditions = want.span, []
        cells = functools.cache(lambda: self.cells(span, [span.size], 0))
        if want.live.start > span.low:
            conditions.append(compare("GE", cells(), _number(want.live.start, cells())))
        if want.live.stop < span.cells(span.shards - 1).stop:
            conditions.append(compare("LT", cells(), _number(want.live.stop, cells())))
        if want.is_once and span.size > span.step:
            owned = self.lookup(span.axes, np.array([len(span.owned(shard)) for shard in range(span.shards)]))
            places = Tensor.iota([span.size], 0, owned.element_type)
            conditions.append(compare("LT", places, owned.broadcast(places.shape, ())))
        if not conditions:
            return x
        counts = Tensor(functools.reduce(stablehlo.and_, conditions)).broadcast(x.shape, [axis])
        return select(counts.value, x, fill.broadcast(x.shape, ()))

    def total(self, x: Tensor, axes: Axes, reducer: str) -> Tensor:
        """An all-reduce. XLA's own may drop a NaN from a maximum or a minimum."""
        if str(x.element_type) == "i1":
            extreme = "minimum" if reducer in ("and", "minimum", "multiply") else "maximum"
            return self.total(x.convert(ir.IntegerType.get_signless(32)), axes, extreme).convert(x.element_type)
        if reducer not in ("maximum", "minimum") or not isinstance(x.element_type, ir.FloatType):
            return self.devices.all_reduce(x, axes, f"{reducer}_" if reducer in ("and", "or") else reducer)
        row = x.reshape([1, *x.shape])
        zero, flag, nan = (_number(number, row) for number in (0, 1 if reducer == "maximum" else -1, np.nan))
        flags = select(compare("NE", row, row), flag, zero)
        both = self.devices.all_reduce(Tensor.concatenate([row, flags], 0), axes, reducer)
        row, flags = both.slice({0: range(1)}), both.slice({0: range(1, 2)})
        return select(compare("EQ", flags, flag), nan, row).reshape(x.shape)


def take(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    others, sizes = [other for other in range(x.rank) if other != axis], [*x.shape[:axis], 1, *x.shape[axis + 1 :]]
    numbers = stablehlo.GatherDimensionNumbers.get(others, [axis], [], [], [axis], 1)
    return Tensor(stablehlo.gather(x.value, indices.with_axis(1).value, numbers, sizes))


def dynamic_slice(x: Tensor, axis: int, start: Tensor, size: int) -> Tensor:
    zero = _number(0, start)
    starts = [(start if other == axis else zero).value for other in range(x.rank)]
    return Tensor(stablehlo.dynamic_slice(x.value, starts, [*x.shape[:axis], size, *x.shape[axis + 1 :]]))


def _number(number: float, like: Tensor) -> Tensor:
    return Tensor.full(like.shape, number, like.element_type)
