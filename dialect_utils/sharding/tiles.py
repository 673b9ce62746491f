"""An array of device ids, kept as a few strides whenever it is a transposed iota."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

MAX_DEVICES = 2**31 - 1  # A partition id has 32 bits.
MAX_LISTED_DEVICES = 2**20
MAX_RANK = 256

# (size, stride): one step along this digit of the row-major position adds `stride` to the device id.
Digit = tuple[int, int]


class ShardingError(ValueError):
    """A sharding is malformed, or does not fit its tensor or its devices."""


def format_numbers(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


@dataclass(frozen=True, eq=False)
class TileAssignment:
    """Exactly one of `digits` and `listed` is set. Two arrays are equal when they hold the same devices."""

    shape: tuple[int, ...]
    digits: tuple[Digit, ...] | None = None
    listed: tuple[int, ...] | None = None

    @staticmethod
    def of_iota(shape: Sequence[int], reshape: Sequence[int], order: Sequence[int]) -> TileAssignment:
        """`arange(n).reshape(reshape).transpose(order).reshape(shape)`."""
        if (count := _count(shape)) != _count(reshape):
            raise ShardingError(
                f"[{format_numbers(shape)}] has {count} tiles, but the iota [{format_numbers(reshape)}] has not as many"
            )
        if sorted(order) != list(range(len(reshape))):
            raise ShardingError(
                f"T({format_numbers(order)}) is not a permutation of the dimensions of [{format_numbers(reshape)}]"
            )
        return TileAssignment.of_digits(shape, [(reshape[axis], math.prod(reshape[axis + 1 :])) for axis in order])

    @staticmethod
    def of_digits(shape: Sequence[int], digits: Iterable[Digit]) -> TileAssignment:
        merged: list[Digit] = []
        for size, stride in digits:
            if merged and merged[-1][1] == size * stride:
                merged[-1] = merged[-1][0] * size, stride
            elif size > 1:
                merged.append((size, stride))
        return TileAssignment(tuple(shape), digits=tuple(merged))

    @staticmethod
    def of_list(shape: Sequence[int], devices: Iterable[int]) -> TileAssignment:
        listed = tuple(map(int, devices))
        if (count := _count(shape)) != len(listed):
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
        return math.prod(self.shape)

    @property
    def last_device(self) -> int:
        return self.size - 1 if self.listed is None else max(self.listed)

    def array(self) -> np.ndarray:
        if self.digits is None:
            return np.array(self.listed, np.int64).reshape(self.shape)
        _check_listable(self.size)
        devices = np.zeros(1, np.int64)
        for size, stride in self.digits:
            devices = np.add.outer(devices, stride * np.arange(size)).ravel()
        return devices.reshape(self.shape)

    def device_at(self, index: Sequence[int]) -> int:
        position = _ravel(index, self.shape)
        if self.digits is None:
            return (self.listed or ())[position]
        steps = _unravel(position, [size for size, _ in self.digits])
        return sum(step * stride for step, (_, stride) in zip(steps, self.digits, strict=True))

    def index_of(self, device: int) -> tuple[int, ...] | None:
        if self.digits is None:
            return _unravel(self._positions[device], self.shape) if device in self._positions else None
        if not 0 <= device < self.size:
            return None
        steps = [device // stride % size for size, stride in self.digits]
        return _unravel(_ravel(steps, [size for size, _ in self.digits]), self.shape)

    def reshape(self, shape: Sequence[int]) -> TileAssignment:
        return TileAssignment(tuple(shape), self.digits, self.listed)

    def transpose(self, order: Sequence[int]) -> TileAssignment:
        shape = [self.shape[axis] for axis in order]
        # Dimensions that stay neighbours move as a block, inside which no digit needs to be cut.
        moved = [axis for axis in order if self.shape[axis] > 1]
        rank = {axis: index for index, axis in enumerate(sorted(moved))}
        blocks: list[list[int]] = []
        for axis in moved:
            if blocks and rank[blocks[-1][-1]] + 1 == rank[axis]:
                blocks[-1].append(axis)
            else:
                blocks.append([axis])
        before = sorted(blocks)
        sizes = [math.prod(self.shape[axis] for axis in block) for block in before]
        places = [before.index(block) for block in blocks]
        if self.digits is not None and (parts := split_digits(self.digits, sizes)) is not None:
            return TileAssignment.of_digits(shape, (digit for place in places for digit in parts[place]))
        return TileAssignment.of_list(shape, self.reshape(sizes).array().transpose(places).ravel())

    def sort_last(self) -> TileAssignment:
        """The devices in ascending order along the last dimension."""
        sizes = self.size // self.shape[-1], self.shape[-1]
        if self.digits is not None and (parts := split_digits(self.digits, sizes)) is not None:
            return TileAssignment.of_digits(self.shape, parts[0] + sorted(parts[1], key=lambda digit: -digit[1]))
        return TileAssignment.of_list(self.shape, np.sort(self.reshape(sizes).array()).ravel())

    @cached_property
    def as_digits(self) -> tuple[Digit, ...] | None:
        """The digits of an iota, even if its devices were listed."""
        if self.listed is None:
            return self.digits
        digits: list[Digit] = []
        rest = np.array(self.listed)
        while len(rest) > 1:
            stride = int(rest[1])
            breaks = np.flatnonzero(rest != stride * np.arange(len(rest)))
            size = int(breaks[0]) if len(breaks) else len(rest)
            if size < 2 or len(rest) % size:
                return None
            digits.insert(0, (size, stride))
            rest = rest[::size]
        iota = TileAssignment((self.size,), tuple(digits))
        return iota.digits if self.last_device < self.size and np.array_equal(iota.array(), self.listed) else None

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {device: position for position, device in enumerate(self.listed or ())}

    def _key(self) -> tuple[object, ...]:
        return self.shape, self.as_digits, self.listed if self.as_digits is None else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TileAssignment) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        if self.digits is None:
            return f"[{format_numbers(self.shape)}]{format_numbers(self.listed or ())}"
        return f"[{format_numbers(self.shape)}]<={self.spell_iota()}"

    def spell_iota(self) -> str:
        digits = self.digits or ((1, 1),)
        major_first = sorted(digits, key=lambda digit: -digit[1])
        order = f"T({format_numbers(map(major_first.index, digits))})" if len(digits) > 1 else ""
        return f"[{format_numbers(size for size, _ in major_first)}]{order}"


def split_digits(digits: Iterable[Digit], sizes: Iterable[int]) -> list[list[Digit]] | None:
    """The digits of each dimension of an array, or None if a dimension ends inside a digit that it does not divide."""
    pending = list(digits)[::-1]
    parts: list[list[Digit]] = []
    for left in sizes:
        parts.append([])
        while left > 1:
            size, stride = pending.pop()
            taken = min(size, left)
            if max(size, left) % taken:
                return None
            if taken < size:
                pending.append((size // taken, stride))
            parts[-1].append((taken, stride * (size // taken)))
            left //= taken
    return parts


def check_device(device: int) -> None:
    if not 0 <= device < MAX_DEVICES:
        raise ShardingError(f"device {device} is not between 0 and {MAX_DEVICES - 1}")


def _count(shape: Sequence[int]) -> int:
    if not 0 < len(shape) <= MAX_RANK:
        raise ShardingError(f"an array of devices has from 1 to {MAX_RANK} dimensions, not {len(shape)}")
    if min(shape) < 1:
        raise ShardingError(f"[{format_numbers(shape)}] has a dimension with no tiles")
    if math.prod(shape) > MAX_DEVICES:
        raise ShardingError(f"[{format_numbers(shape)}] is past the limit of {MAX_DEVICES} devices")
    return math.prod(shape)


def _check_listable(count: int) -> None:
    if count > MAX_LISTED_DEVICES:
        raise ShardingError(f"{count} devices are past the limit of {MAX_LISTED_DEVICES} that can be listed one by one")


def _ravel(index: Sequence[int], shape: Sequence[int]) -> int:
    position = 0
    for step, size in zip(index, shape, strict=True):
        position = position * size + step
    return position


def _unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
