"""`TileAssignment`, the array of device ids in a tiled sharding, and `ShardingError`. `Sharding` is built on both.

Almost every such array is a transposed iota, which XLA writes as `[2,4]<=[4,2]T(1,0)`:

    arange(8).reshape(4, 2).transpose(1, 0).reshape(2, 4)  ==  [[0, 2, 4, 6], [1, 3, 5, 7]]

Such an array is stored as a few *digits*, so it takes no memory however many devices it has. Count through the
flattened array as with the digits of a mixed-radix number. Each digit has a size and a stride, and a step of that digit
adds its stride to the device id. The array above has the digits `(2, 1), (4, 2)`. Position 6 reads as the digit values
1 and 2, so it holds device `1 * 1 + 2 * 2 = 5`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

# A partition id is a 32-bit integer.
MAX_DEVICES = 2**31 - 1
# The most devices that are ever listed one by one, which bounds the memory that a sharding can take.
MAX_LISTED_DEVICES = 2**20
# The most dimensions that an array of devices may have.
MAX_RANK = 256

# The (size, stride) of one digit, as the module's docstring describes.
Digit = tuple[int, int]


class ShardingError(ValueError):
    """Raised when a sharding is malformed, does not fit its tensor or its devices, or cannot be converted.

    It is a `ValueError`. `Sharding` also raises it for a question that does not apply, such as the tiles of a tuple.
    """


def format_numbers(numbers: Iterable[int]) -> str:
    """Join integers with commas and no spaces, as XLA prints them."""
    return ",".join(map(str, numbers))


@dataclass(frozen=True, eq=False)
class TileAssignment:
    """An array of distinct device ids, like XLA's class of this name.

    Exactly one of `digits` and `listed` is set. Two arrays with the same shape and devices are equal, however they are
    stored.
    """

    shape: tuple[int, ...]
    digits: tuple[Digit, ...] | None = None
    """The digits of a transposed iota, major first. They describe the flattened array, and need not line up with
    `shape`.
    """
    listed: tuple[int, ...] | None = None
    """The device ids in row-major order."""

    @staticmethod
    def from_iota(shape: Sequence[int], reshape: Sequence[int], order: Sequence[int]) -> TileAssignment:
        """Return `arange(n).reshape(reshape).transpose(order).reshape(shape)`, or raise if the arguments do not fit."""
        count = _checked_size(shape)
        iota_count = _checked_size(reshape)
        if count != iota_count:
            raise ShardingError(
                f"[{format_numbers(shape)}] has {count} tiles, "
                f"but the iota [{format_numbers(reshape)}] has {iota_count}"
            )
        if sorted(order) != list(range(len(reshape))):
            raise ShardingError(
                f"T({format_numbers(order)}) is not a permutation of the dimensions of [{format_numbers(reshape)}]"
            )
        return TileAssignment.from_digits(shape, [(reshape[axis], math.prod(reshape[axis + 1 :])) for axis in order])

    @staticmethod
    def from_digits(shape: Sequence[int], digits: Iterable[Digit]) -> TileAssignment:
        """Return the array with these digits, simplified so that equal arrays have equal digits.

        Digits of size 1 are dropped, and neighbours that count as one are merged: `(2, 4), (4, 1)` becomes `(8, 1)`.
        """
        merged: list[Digit] = []
        for size, stride in digits:
            if merged:
                major_size, major_stride = merged[-1]
                if major_stride == size * stride:
                    merged[-1] = major_size * size, stride
                    continue
            if size > 1:
                merged.append((size, stride))
        return TileAssignment(tuple(shape), digits=tuple(merged))

    @staticmethod
    def from_list(shape: Sequence[int], devices: Iterable[int]) -> TileAssignment:
        """Return the array of these devices, row-major. Raise unless they are valid, distinct and fill `shape`."""
        listed = tuple(map(int, devices))
        if (count := _checked_size(shape)) != len(listed):
            raise ShardingError(f"[{format_numbers(shape)}] has {count} tiles, but {len(listed)} devices are listed")
        _check_listable(count)
        seen = set()
        for device in listed:
            check_device(device)
            if device in seen:
                raise ShardingError(f"device {device} holds more than one tile")
            seen.add(device)
        return TileAssignment(tuple(shape), listed=listed)

    @property
    def size(self) -> int:
        """The number of devices."""
        return math.prod(self.shape)

    @property
    def max_device(self) -> int:
        """The highest device id."""
        return self.size - 1 if self.listed is None else max(self.listed)

    def array(self) -> np.ndarray:
        """Return the devices as a NumPy array. Raise if there are more than `MAX_LISTED_DEVICES`."""
        if self.digits is None:
            return np.array(self.listed, np.int64).reshape(self.shape)
        _check_listable(self.size)
        devices = np.zeros(1, np.int64)
        for size, stride in self.digits:
            devices = np.add.outer(devices, stride * np.arange(size)).ravel()
        return devices.reshape(self.shape)

    def device_at(self, index: Sequence[int]) -> int:
        """Return `array()[index]`, without making the array."""
        position = _ravel(index, self.shape)
        if self.digits is None:
            return (self.listed or ())[position]
        digit_values = _unravel(position, [size for size, _ in self.digits])
        return sum(value * stride for value, (_, stride) in zip(digit_values, self.digits, strict=True))

    def index_of(self, device: int) -> tuple[int, ...] | None:
        """Return the index at which the array holds `device`, or None if it does not."""
        if self.digits is None:
            return _unravel(self._positions[device], self.shape) if device in self._positions else None
        if not 0 <= device < self.size:
            return None
        digit_values = [device // stride % size for size, stride in self.digits]
        return _unravel(_ravel(digit_values, [size for size, _ in self.digits]), self.shape)

    def reshape(self, shape: Sequence[int]) -> TileAssignment:
        """Return the same devices in another shape of the same size."""
        return TileAssignment(tuple(shape), self.digits, self.listed)

    def transpose(self, order: Sequence[int]) -> TileAssignment:
        """Return the transposed array. An iota remains an iota if its digits can be split between the dimensions."""
        shape = [self.shape[axis] for axis in order]
        # Dimensions that stay neighbours move as one block, so no digit needs to be split between them. The order
        # (2, 0, 1) has the blocks [2] and [0, 1]. Dimensions of size 1 do not matter.
        nontrivial = [axis for axis in order if self.shape[axis] > 1]
        position_before = {axis: index for index, axis in enumerate(sorted(nontrivial))}
        blocks: list[list[int]] = []
        for axis in nontrivial:
            if blocks and position_before[blocks[-1][-1]] + 1 == position_before[axis]:
                blocks[-1].append(axis)
            else:
                blocks.append([axis])
        # View the array with one dimension for each block, in their original order, and transpose that view.
        blocks_before = sorted(blocks)
        sizes = [math.prod(self.shape[axis] for axis in block) for block in blocks_before]
        block_order = [blocks_before.index(block) for block in blocks]
        if self.digits is not None and (parts := split_digits(self.digits, sizes)) is not None:
            return TileAssignment.from_digits(shape, (digit for place in block_order for digit in parts[place]))
        return TileAssignment.from_list(shape, self.reshape(sizes).array().transpose(block_order).ravel())

    def sort_last_dimension(self) -> TileAssignment:
        """Return the array with the devices in ascending order along its last dimension, as XLA keeps replicas."""
        sizes = self.size // self.shape[-1], self.shape[-1]
        if self.digits is not None and (parts := split_digits(self.digits, sizes)) is not None:
            outer, last = parts
            return TileAssignment.from_digits(self.shape, outer + _largest_stride_first(last))
        return TileAssignment.from_list(self.shape, np.sort(self.reshape(sizes).array()).ravel())

    @cached_property
    def as_digits(self) -> tuple[Digit, ...] | None:
        """The digits of the array, even if its devices were listed, or None if it is not a transposed iota."""
        if self.listed is None:
            return self.digits
        digits: list[Digit] = []
        rest = np.array(self.listed)
        # Peel off the minor digit, which is the run 0, stride, 2 * stride, ... at the start. In 0,2,4,6,1,3,5,7 that is
        # (4, 2). Every fourth device is then left: 0,1, which is the digit (2, 1).
        while len(rest) > 1:
            stride = int(rest[1])
            breaks = np.flatnonzero(rest != stride * np.arange(len(rest)))
            size = int(breaks[0]) if len(breaks) else len(rest)
            if size < 2 or len(rest) % size:
                return None
            digits.insert(0, (size, stride))
            rest = rest[::size]
        # Only the first run of each digit was looked at, so check the guess against the whole list.
        iota = TileAssignment((self.size,), tuple(digits))
        return iota.digits if self.max_device < self.size and np.array_equal(iota.array(), self.listed) else None

    @cached_property
    def _positions(self) -> dict[int, int]:
        """The position of each listed device in the flattened array."""
        return {device: position for position, device in enumerate(self.listed or ())}

    def _key(self) -> tuple[object, ...]:
        """Return what equality and the hash go by, which is the same for an iota and for its list of devices."""
        return self.shape, self.as_digits, self.listed if self.as_digits is None else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TileAssignment) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        """Print the array as it follows `devices=`: `[2,2]0,3,2,1` or `[2,4]<=[4,2]T(1,0)`."""
        if self.digits is None:
            return f"[{format_numbers(self.shape)}]{format_numbers(self.listed or ())}"
        return f"[{format_numbers(self.shape)}]<={self._format_iota()}"

    def _format_iota(self) -> str:
        """Print the digits as a reshape and a transpose: `(2, 1), (4, 2)` becomes `[4,2]T(1,0)`."""
        digits = self.digits or ((1, 1),)
        major_first = _largest_stride_first(digits)
        order = f"T({format_numbers(map(major_first.index, digits))})" if len(digits) > 1 else ""
        return f"[{format_numbers(size for size, _ in major_first)}]{order}"


def split_digits(digits: Iterable[Digit], sizes: Iterable[int]) -> list[list[Digit]] | None:
    """Distribute the digits of a flattened array over dimensions of these `sizes`, and return the digits of each.

    The digit `(8, 1)` over the sizes 2 and 4 gives `[(2, 4)]` and `[(4, 1)]`. Return None if a dimension ends inside a
    digit that it does not divide, as with digits of the sizes 3 and 2 over the sizes 2 and 3.
    """
    # This is a stack with the major digit on top.
    pending = list(digits)[::-1]
    parts: list[list[Digit]] = []
    for remaining in sizes:
        parts.append([])
        while remaining > 1:
            size, stride = pending.pop()
            taken = min(size, remaining)
            if max(size, remaining) % taken:
                return None
            # The dimension takes the major part of the digit. Any minor part keeps the stride, and goes to the next.
            if taken < size:
                pending.append((size // taken, stride))
            parts[-1].append((taken, stride * (size // taken)))
            remaining //= taken
    return parts


def check_device(device: int) -> None:
    """Raise unless `device` is a valid device id."""
    if not 0 <= device < MAX_DEVICES:
        raise ShardingError(f"device {device} is not between 0 and {MAX_DEVICES - 1}")


def _largest_stride_first(digits: Iterable[Digit]) -> list[Digit]:
    """Sort digits into the order in which they count through ascending device ids."""
    return sorted(digits, key=lambda digit: -digit[1])


def _checked_size(shape: Sequence[int]) -> int:
    """Return the number of devices in an array of this shape, after checking the shape against the limits."""
    if not 0 < len(shape) <= MAX_RANK:
        raise ShardingError(f"an array of devices has from 1 to {MAX_RANK} dimensions, not {len(shape)}")
    if min(shape) < 1:
        raise ShardingError(f"[{format_numbers(shape)}] has a dimension with no tiles")
    if math.prod(shape) > MAX_DEVICES:
        raise ShardingError(f"[{format_numbers(shape)}] is past the limit of {MAX_DEVICES} devices")
    return math.prod(shape)


def _check_listable(count: int) -> None:
    """Raise if `count` devices are too many to list one by one."""
    if count > MAX_LISTED_DEVICES:
        raise ShardingError(f"{count} devices are past the limit of {MAX_LISTED_DEVICES} that can be listed one by one")


def _ravel(index: Sequence[int], shape: Sequence[int]) -> int:
    """Return the position of `index` in a flattened row-major array of this shape."""
    position = 0
    for coordinate, size in zip(index, shape, strict=True):
        position = position * size + coordinate
    return position


def _unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the index of a flat `position` in a row-major array of this shape."""
    return tuple(position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
