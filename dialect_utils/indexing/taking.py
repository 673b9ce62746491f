"""A gather or a scatter at constant indices, as slices, repeats and pads along one axis after the other."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.bounds import Bounds, Evaluator
from hlopass.dialect_utils.indexing.numbers import Indexing
from hlopass.dialect_utils.indexing.origins import Unknown, origin_of
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.dtypes import index_type
from hlopass.dialect_utils.ir.ops import is_op
from hlopass.dialect_utils.tensor.control import compare
from hlopass.dialect_utils.tensor.tensor import Tensor

_MOST_RUNS = 16


@dataclass(frozen=True)
class _Runs:
    """Indices that rise or fall evenly, by pieces."""

    runs: list[range]

    def take(self, x: Tensor, axis: int) -> Tensor:
        parts = [x.slice({axis: _rising(run)}).reverse([axis] * (run.step < 0)) for run in self.runs]
        return Tensor.concatenate(parts, axis)

    def spread(self, x: Tensor, axis: int, size: int) -> Tensor:
        parts, start = [], 0
        for run in self.runs:
            part, cells = x.slice({axis: range(start, start := start + len(run))}), _rising(run)
            parts.append(
                part.reverse([axis] * (run.step < 0)).pad({axis: (cells[0], size - 1 - cells[-1], cells.step - 1)})
            )
        return functools.reduce(operator.add, parts)


@dataclass(frozen=True)
class _Repeats:
    """Each of `cells`, `count` times. Of all those, `kept` are taken."""

    cells: range
    count: int
    kept: range

    def take(self, x: Tensor, axis: int) -> Tensor:
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        x = x.slice({axis: self.cells}).with_axis(axis + 1, self.count)
        return x.reshape([*before, len(self.cells) * self.count, *after]).slice({axis: self.kept})

    def spread(self, x: Tensor, axis: int, size: int) -> Tensor:
        x = x.pad({axis: (self.kept.start, len(self.cells) * self.count - self.kept.stop, 0)})
        x = x.reshape([*x.shape[:axis], len(self.cells), self.count, *x.shape[axis + 1 :]]).sum([axis + 1])
        return x.pad({axis: (self.cells.start, size - self.cells.stop, 0)})


# The indices along one axis. Most are a range, which takes no memory however long the axis is.
Indices = np.ndarray | range


def _rising(run: range) -> range:
    return run if run.step > 0 else run[::-1]


def _pattern(indices: Indices) -> _Runs | _Repeats:
    if isinstance(indices, range):
        return _Runs([indices])
    first, last, steps = int(indices[0]), int(indices[-1]), np.diff(indices)
    if len(steps) and steps[0] and (steps == steps[0]).all():
        return _Runs([range(first, last + int(steps[0]), int(steps[0]))])
    if last > first and ((steps == 0) | (steps == 1)).all():
        counts = np.bincount(indices - first).tolist()
        if set(counts[1:-1]) <= {count := max(counts)}:
            return _Repeats(range(first, last + 1), count, range(count - counts[0], count - counts[0] + len(indices)))
    runs, start = list[range](), 0
    while start < len(indices) and len(runs) < _MOST_RUNS:
        step = -1 if steps[start : start + 1].tolist() == [-1] else 1
        length = 1 + int(np.argmax(np.append(steps[start:], 0) != step))
        runs.append(range(int(indices[start]), int(indices[start]) + step * length, step))
        start += length
    if start < len(indices):
        raise Unknown
    return _Runs(runs)


@dataclass(frozen=True)
class Taking:
    """Each step may raise `Unknown`, if the indices have no pattern."""

    shape: list[int]
    """Of the operand."""
    indices: dict[int, Indices]
    """By axis of the operand."""
    axes: list[int]
    """Those of the operand, as the part has them."""
    doubt: tuple[int, np.ndarray, Tensor] | None = None
    """If rounding decides between two indices, as when a resize halves a grid: the axis, the lower ones, and all."""

    @staticmethod
    def of(op: ir.OpView, evaluator: Evaluator, cursor: Cursor) -> Taking:
        """`cursor` is at the op's indices."""
        found, doubt = Indexing.of(op), None
        indices: dict[int, Indices] = dict(enumerate(map(range, found.sizes)))
        order, places = dict(found.windows), {place: axis for axis, place in found.batch.items()}
        for axis, bounds in zip(found.indexed, _components(cursor, found.component_axis, evaluator), strict=True):
            along = [p for p in places if any(np.ptp(x, p).any() for x in bounds[::2])]
            if len(along) > 1 or (along and (found.sizes[axis] > 1 or places[along[0]] in order)):
                raise Unknown
            line = tuple(slice(None) if p in along else 0 for p in range(bounds.low.ndim))
            low, high = (np.atleast_1d(x[line]).astype(np.int64) for x in bounds[::2])
            # A gather clamps its indices, and a scatter drops them.
            last = found.shape[axis] - found.sizes[axis]
            if is_op(op, stablehlo.GatherOp) and bounds.is_exact:
                low = high = high.clip(0, last)
            if low.min() < 0 or high.max() > last:
                raise Unknown
            indices[axis] = high if along else range(int(high[0]), int(high[0]) + found.sizes[axis])
            order |= {places[place]: axis for place in along}
            if not bounds.is_exact:
                if len(found.indexed) > 1 or not along or (high - low).max() > 1:
                    raise Unknown
                doubt = axis, low, Tensor(cursor.value).reshape(low.shape)
        if found.paired or any(cursor.value.type.shape[p] > 1 and a not in order for a, p in found.batch.items()):
            raise Unknown
        axes = [order[place] for place in sorted(order) if len(indices[order[place]]) > 1]
        axes = list(dict.fromkeys(axes))
        return Taking(found.shape, indices, _completed(axes, len(found.shape)), doubt)

    def gather(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        for axis, indices in self.indices.items():
            taken = _pattern(indices).take(x, axis)
            if self.doubt and self.doubt[0] == axis:
                lower = _pattern(self.doubt[1]).take(x, axis)
                taken = Tensor(stablehlo.select(self._is_higher(taken.shape), taken.value, lower.value))
            x = taken
        return x.transpose(self.axes).reshape(shape)

    def scatter(self, updates: Tensor) -> Tensor:
        """The sum of the updates for each cell."""
        x = updates.reshape([len(self.indices[axis]) for axis in self.axes]).transpose(np.argsort(self.axes).tolist())
        for axis, indices in self.indices.items():
            if self.doubt and self.doubt[0] == axis:
                is_higher, zeros = self._is_higher(x.shape), Tensor.full(x.shape, 0, x.element_type).value
                higher, lower = (
                    Tensor(stablehlo.select(is_higher, *pair)) for pair in ((x.value, zeros), (zeros, x.value))
                )
                x = _pattern(indices).spread(higher, axis, self.shape[axis])
                x += _pattern(self.doubt[1]).spread(lower, axis, self.shape[axis])
            else:
                x = _pattern(indices).spread(x, axis, self.shape[axis])
        return x

    def written(self) -> ir.Value:
        """Whether each cell has an update. None may have two."""
        runs = {}
        for axis, indices in self.indices.items():
            if self.doubt or (not isinstance(indices, range) and len(np.unique(indices)) < len(indices)):
                raise Unknown
            pattern = _pattern(indices)
            assert isinstance(pattern, _Runs), "no index is repeated"
            runs[axis] = list(map(_rising, pattern.runs))
        return among(self.shape, runs)

    @property
    def box(self) -> dict[int, range]:
        """For each axis, the range from its least index to its greatest."""
        ends = {axis: (x[0], x[-1]) if isinstance(x, range) else (x.min(), x.max()) for axis, x in self.indices.items()}
        return {axis: range(max(int(low) - bool(self.doubt), 0), int(high) + 1) for axis, (low, high) in ends.items()}

    def _is_higher(self, shape: Sequence[int]) -> ir.Value:
        assert self.doubt
        axis, _, computed = self.doubt
        higher = _pattern(self.indices[axis]).take(Tensor.iota([self.shape[axis]], 0, computed.element_type), 0)
        is_equal = stablehlo.compare(computed.value, higher.value, stablehlo.ComparisonDirectionAttr.get("EQ"))
        return Tensor(is_equal).broadcast(shape, [axis]).value


def _completed(axes: list[int], rank: int) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def _components(cursor: Cursor, axis: int, evaluator: Evaluator) -> list[Bounds]:
    """Each on its own, as together they may have an element for each cell of a grid."""
    origin, shape = origin_of(cursor), cursor.value.type.shape
    if axis == len(shape):
        return [evaluator.of(origin)]
    if origin.op and is_op(origin.op, stablehlo.ConcatenateOp) and origin.op.dimension.value == axis:
        return [part for operand in origin.operands for part in _components(operand, axis, evaluator)]
    whole = evaluator.of(origin)
    return [whole.map(functools.partial(np.take, indices=[n], axis=axis, mode="clip")) for n in range(shape[axis])]


def among(shape: Sequence[int], runs: Mapping[int, Sequence[range]]) -> ir.Value:
    """Builds whether each cell lies, along each of those axes, in one of its rising runs.

    It compares `iota`s, of which each shard computes its own part. A constant would be whole on every device.
    """
    masks = [
        Tensor(functools.reduce(stablehlo.or_, [_is_in(run, shape[axis]) for run in of_axis])).broadcast(shape, [axis])
        for axis, of_axis in runs.items()
        if sum(map(len, of_axis)) < shape[axis]
    ]
    everywhere = Tensor.full(shape, 1, ir.IntegerType.get_signless(1))
    return functools.reduce(stablehlo.and_, [mask.value for mask in masks or [everywhere]])


def _is_in(run: range, size: int) -> ir.Value:
    cells = Tensor.iota([size], 0, index_type(size))

    def number(value: int) -> Tensor:
        return Tensor.full([size], value, cells.element_type)

    tests = [compare("GE", cells, number(run[0])), compare("LE", cells, number(run[-1]))]
    if run.step > 1 and len(run) > 1:
        phases = Tensor(stablehlo.remainder(cells.value, number(run.step).value))
        tests.append(compare("EQ", phases, number(run[0] % run.step)))
    return functools.reduce(stablehlo.and_, tests)
