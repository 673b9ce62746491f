"""Building the IR that depends on which tile is running.

All tiles run one program, so whatever differs between them is computed at run time from the tile's index. The sharding
rules and `windows.py` do that through `CurrentTile`, and so need not know where the index comes from. For shards on
devices, `dialect_utils/halo/shards.py` supplies it. A loop over tiles would supply its counter.

A *tile* is the part of a tensor that one device or one loop step computes. In a `TileRange` (`ranges.py`), tile `i` has
`size` elements from `step * i + low` on. So tiles may overlap, and may extend past the ends of the tensor.
"""

from __future__ import annotations

import abc
import functools
from collections.abc import Collection, Sequence

import numpy as np
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.dtypes import index_type
from hlopass.dialect_utils.sharding.mesh import Axes, count_shards
from hlopass.dialect_utils.tensor.control import compare, select
from hlopass.dialect_utils.tensor.sizes import round_up
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.tiling.ranges import RequiredRange, TileRange


class CurrentTile(abc.ABC):
    """The tile that the code being built will run on. A subclass supplies `index`, and the rest follows from it.

    Each method builds ops at the current insertion point.
    """

    @abc.abstractmethod
    def index(self, axes: Axes) -> Tensor:
        """Return the index of this tile among those that `axes` count, as a scalar of type i32."""

    def lookup(self, axes: Axes, table: np.ndarray) -> Tensor:
        """Build this tile's entry of a constant `table`, which has one entry for each tile. Integers become i32."""
        if table.dtype != bool:
            table = table.astype(np.int32)
        entry = dynamic_slice(Tensor.constant(table), dim=0, start=self.index(axes), size=1)
        return entry.reshape(table.shape[1:])

    def choose(self, axes: Axes, tiles: Collection[int], chosen: Tensor, other: Tensor) -> Tensor:
        """Build a select that gives `chosen` if this tile is one of `tiles`, and `other` if it is not."""
        index = self.index(axes)
        if len(tiles) == 1:
            condition = compare("EQ", index, full_like(index, min(tiles)))
        else:
            condition = self.lookup(axes, np.isin(np.arange(count_shards(axes)), list(tiles))).value
        return select(condition, chosen, other)

    def start(self, tiles: TileRange) -> Tensor:
        """Build the index of this tile's first element, `step * index + low`, in a type that cannot overflow."""
        largest = abs(tiles.low) + tiles.step * tiles.count + tiles.size
        index = self.index(tiles.axes).convert(index_type(largest))
        return index * full_like(index, tiles.step) + full_like(index, tiles.low)

    def element_indices(self, tiles: TileRange, shape: Sequence[int], dim: int) -> Tensor:
        """Build a tensor of `shape` that gives, for each position along `dim`, its index in the whole tensor.

        For tile 2 of tiles of 8, that is 16 to 23. If the tiles wrap around, so do the indices.
        """
        start = self.start(tiles)
        indices = Tensor.iota(shape, dim, start.element_type) + start.broadcast(shape, ())
        if not tiles.period:
            return indices
        # The remainder of a negative index would be negative, so whole periods are added first.
        periods = full_like(indices, round_up(abs(tiles.low), tiles.period))
        return Tensor(stablehlo.remainder((indices + periods).value, full_like(indices, tiles.period).value))

    def extract(self, x: Tensor, dim: int, tiles: TileRange) -> Tensor:
        """Build this tile of `x`, which has all its elements along `dim`.

        Unless the tiles wrap around, a position outside `x` may hold anything.
        """
        if tiles.period:
            return take(x, dim, self.element_indices(tiles, [tiles.size], dim=0))
        # A slice may not be longer than its operand, so pad the end of `x` if it is shorter than a tile.
        x = x.pad({dim: (0, max(tiles.size - x.shape[dim], 0), 0)})
        length = x.shape[dim]
        start = self.start(tiles)
        # Find how far the tiles that have any element of `x` extend past its two ends. If none has, tile 0 will do.
        nonempty = tiles.tiles_holding(range(length)) or range(1)
        before = max(0, -tiles.elements(nonempty[0]).start)
        after = max(0, tiles.elements(nonempty[-1]).stop - length)
        part = dynamic_slice(x, dim, start, tiles.size)
        if not before and not after:
            return part
        # `dynamic_slice` clamps its start, so a tile that extends past an end was shifted inwards. A second slice
        # shifts it back. Padding `x` first would be simpler, but may copy all of it.
        clamped_start = Tensor(
            stablehlo.clamp(full_like(start, 0).value, start.value, full_like(start, length - tiles.size).value)
        )
        padded = part.pad({dim: (before, after, 0)})
        return dynamic_slice(padded, dim, start - clamped_start + full_like(start, before), tiles.size)

    def mask(self, x: Tensor, dim: int, required: RequiredRange, fill: Tensor) -> Tensor:
        """Build a copy of the tile `x` that has the scalar `fill` at each position along `dim` that is not live.

        A position is *live* if its index in the whole tensor is in `required.live`. With `required.owner_only`, an
        element that several tiles have is live only in the last of them, its owner, so that a sum counts it once.

        This is a select and not a multiplication, because a position that is not live may hold a NaN.
        """
        tiles = required.tiles
        conditions = []
        masks_start = required.live.start > tiles.low
        masks_end = required.live.stop < tiles.elements(tiles.count - 1).stop
        if masks_start or masks_end:
            indices = self.element_indices(tiles, [tiles.size], dim=0)
            if masks_start:
                conditions.append(compare("GE", indices, full_like(indices, required.live.start)))
            if masks_end:
                conditions.append(compare("LT", indices, full_like(indices, required.live.stop)))
        if required.owner_only and tiles.size > tiles.step:
            owned_sizes = np.array([len(tiles.owned(tile)) for tile in range(tiles.count)])
            owned_size = self.lookup(tiles.axes, owned_sizes)
            positions = Tensor.iota([tiles.size], 0, owned_size.element_type)
            conditions.append(compare("LT", positions, owned_size.broadcast(positions.shape, ())))
        if not conditions:
            return x
        is_live = Tensor(functools.reduce(stablehlo.and_, conditions)).broadcast(x.shape, [dim])
        return select(is_live.value, x, fill.broadcast(x.shape, ()))


def take(x: Tensor, dim: int, indices: Tensor) -> Tensor:
    """Build `jnp.take(x, indices, dim)` for a vector of `indices`."""
    other_dims = [other for other in range(x.rank) if other != dim]
    slice_sizes = [*x.shape[:dim], 1, *x.shape[dim + 1 :]]
    dimension_numbers = stablehlo.GatherDimensionNumbers.get(
        offset_dims=other_dims,
        collapsed_slice_dims=[dim],
        operand_batching_dims=[],
        start_indices_batching_dims=[],
        start_index_map=[dim],
        index_vector_dim=1,
    )
    return Tensor(stablehlo.gather(x.value, indices.with_axis(1).value, dimension_numbers, slice_sizes))


def dynamic_slice(x: Tensor, dim: int, start: Tensor, size: int) -> Tensor:
    """Build the slice of `size` elements along `dim` that begins at the scalar `start`. StableHLO clamps `start`."""
    zero = full_like(start, 0)
    starts = [(start if other == dim else zero).value for other in range(x.rank)]
    return Tensor(stablehlo.dynamic_slice(x.value, starts, [*x.shape[:dim], size, *x.shape[dim + 1 :]]))


def full_like(like: Tensor, value: float) -> Tensor:
    """Build a constant with the shape and the dtype of `like`."""
    return Tensor.full(like.shape, value, like.element_type)
