"""Bounds on the elements of a tensor that is computed from constants and `iota`s, whichever way XLA rounds."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.origins import Unknown, origin_of
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import has_static_shape, reducer, short_name

_FLOATS: dict[str, Any] = {"bf16": jnp.bfloat16, "f16": np.float16, "f32": np.float32, "f64": np.float64}
# Of a selection between two values, as a share of the largest. The pieces of a cubic meet more closely.
_LEAST_STEP = 0.01
_MOST_DEPTH, _MOST_ELEMENTS = 100, 1 << 22


class Bounds(NamedTuple):
    """In float64. An array has size 1 along an axis that it is broadcast along."""

    low: np.ndarray
    value: np.ndarray
    """With each op rounded on its own. It is NaN where rounding decides between values that lie far apart."""
    high: np.ndarray

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Bounds:
        """`function` moves elements, or never falls."""
        return Bounds(*(np.asarray(function(array), np.float64) for array in self))

    def negated(self) -> Bounds:
        return Bounds(-self.high, -self.value, -self.low)

    @property
    def is_exact(self) -> bool:
        return bool((self.low == self.high).all())


class Evaluator:
    """It reads each value once, so the module must not change while it is in use."""

    def __init__(self, constants: Constants) -> None:
        self._constants, self._depth = constants, 0
        self._known: dict[Cursor, Bounds | None] = {}

    def of(self, cursor: Cursor) -> Bounds:
        """Raises `Unknown`."""
        if cursor not in self._known:
            self._known[cursor] = None
            self._depth += 1
            try:
                origin = origin_of(cursor)
                if self._depth > _MOST_DEPTH or origin.op is None or not has_static_shape(origin.value):
                    raise Unknown
                with np.errstate(all="ignore"):
                    self._known[cursor] = self._compute(origin)
            finally:
                self._depth -= 1
        if (found := self._known[cursor]) is None:
            raise Unknown
        return found

    def integer(self, cursor: Cursor) -> int | None:
        """Returns the value of a scalar integer, or None if it is not known while compiling."""
        try:
            found = self.of(cursor)
        except Unknown:
            return None
        return int(found.value) if found.is_exact else None

    def _compute(self, cursor: Cursor) -> Bounds:
        op, shape = cursor.value.owner, cursor.value.type.shape
        if not all(shape) or len(op.results) != 1:
            raise Unknown
        if (name := short_name(op)) in _ELEMENTWISE:
            operands = [self.of(operand) for operand in cursor.operands]
            if np.broadcast(*(operand.value for operand in operands)).size > _MOST_ELEMENTS:
                raise Unknown
            return _elementwise(op, operands)
        if name in ("constant", "iota"):
            return _typed(Bounds(*[self._elements(op, shape)] * 3), cursor.value.type.element_type)
        if name == "broadcast_in_dim":
            axes = list(op.broadcast_dimensions)
            added = tuple(axis for axis in range(len(shape)) if axis not in axes)
            return self.of(cursor.operands[0]).map(lambda x: np.expand_dims(x.transpose(np.argsort(axes)), added))
        if name == "reshape":
            return self._whole(cursor.operands[0]).map(lambda x: x.reshape(shape))
        if name == "concatenate":
            parts = zip(*map(self._whole, cursor.operands), strict=True)
            return Bounds(*(np.concatenate(arrays, op.dimension.value) for arrays in parts))
        if name == "reduce" and reducer(op) == "stablehlo.add" and self._constants.uniform(cursor.operands[1]) == 0:
            sums = self._terms(cursor.operands[0], op).map(lambda x: x.sum(tuple(op.dimensions)))
            return _rounded(sums, cursor.value.type.element_type, False)
        raise Unknown

    def _terms(self, cursor: Cursor, op: ir.OpView) -> Bounds:
        """Of the sum `op`."""
        return self._whole(cursor)

    def _whole(self, cursor: Cursor) -> Bounds:
        if np.prod(shape := cursor.value.type.shape) > _MOST_ELEMENTS:
            raise Unknown
        return self.of(cursor).map(lambda x: np.broadcast_to(x, shape))

    def _elements(self, op: ir.OpView, shape: list[int]) -> np.ndarray:
        if short_name(op) == "iota":
            if shape[along := op.iota_dimension.value] > _MOST_ELEMENTS:
                raise Unknown
            return np.arange(shape[along]).reshape([-1 if axis == along else 1 for axis in range(len(shape))])
        if (elements := self._constants.of(op.result)) is None:
            raise Unknown
        return elements


_RISING = {"add": np.add, "maximum": np.maximum, "minimum": np.minimum}
_ELEMENTWISE = {*_RISING, "abs", "and", "compare", "convert", "divide", "floor", "multiply", "negate", "or"}
_ELEMENTWISE |= {"remainder", "select", "sign", "subtract", "clamp"}


def _elementwise(op: ir.OpView, operands: list[Bounds]) -> Bounds:
    name, kind, first, last = short_name(op), op.results[0].type.element_type, operands[0], operands[-1]
    is_float, is_exact = isinstance(kind, ir.FloatType), (first.low == first.high) & (last.low == last.high)
    if name in ("and", "or") and str(kind) == "i1":
        name = "minimum" if name == "and" else "maximum"
    if name == "subtract":
        name, last = "add", last.negated()
    match name:
        case "convert":
            return _typed(first if is_float or str(kind) == "i1" else _stepped(first.map(np.trunc)), kind)
        case "floor" | "sign":
            return _stepped(first.map(getattr(np, name)))
        case "negate":
            return _typed(first.negated(), kind)
        case "abs":
            least = np.maximum(np.maximum(first.low, -first.high), 0)
            return _typed(Bounds(least, abs(first.value), np.maximum(-first.low, first.high)), kind)
        case "clamp":
            return Bounds(*(np.minimum(np.maximum(x, low), high) for low, x, high in zip(*operands, strict=True)))
        case "select":
            return _selected(*operands)
        case "compare":
            return _compared(stablehlo.ComparisonDirectionAttr(op.comparison_direction).value, first, last)
        case "add" | "maximum" | "minimum":
            found = Bounds(*map(_RISING[name], first, last))
            return _rounded(found, kind, is_exact) if name == "add" else found
        case "multiply":
            return _rounded(_at_corners(np.multiply, first, last), kind, is_exact)
        case "divide" if is_float:
            low, value, high = _at_corners(np.divide, first, last)
            meets_zero = (last.low <= 0) & (last.high >= 0)
            found = Bounds(np.where(meets_zero, -np.inf, low), value, np.where(meets_zero, np.inf, high))
            # XLA multiplies by the reciprocal of a constant.
            return _rounded(found, kind, is_exact & (abs(np.frexp(last.value)[0]) == 0.5))
        case "divide" | "remainder" if not is_float and is_exact.all() and last.value.all():
            rest = np.fmod(first.value, last.value)
            return _typed(Bounds(*[rest if name == "remainder" else (first.value - rest) / last.value] * 3), kind)
    raise Unknown


def _at_corners(function: np.ufunc, first: Bounds, second: Bounds) -> Bounds:
    corners = [function(a, b) for a in first[::2] for b in second[::2]]
    low, high = (functools.reduce(extreme, corners) for extreme in (np.minimum, np.maximum))
    return Bounds(low, function(first.value, second.value), high)


def _selected(condition: Bounds, first: Bounds, second: Bounds) -> Bounds:
    def either(extreme: np.ufunc, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.where(condition.low, one, np.where(condition.high, extreme(one, other), other))

    is_smooth = abs(first.value - second.value) <= _LEAST_STEP * np.nanmax(abs(np.append(first.value, 0)).clip(max=1))
    value = np.where(condition.low, first.value, np.where((condition.high == 0) | is_smooth, second.value, np.nan))
    return Bounds(either(np.minimum, first.low, second.low), value, either(np.maximum, first.high, second.high))


def _compared(direction: str, first: Bounds, second: Bounds) -> Bounds:
    """A bound that is NaN decides nothing."""
    if direction in ("GT", "LE"):
        first, second = second, first
    if direction in ("EQ", "NE"):
        surely = (first.low == second.high) & (first.high == second.low)
        found = Bounds(surely, first.value == second.value, ~((first.low > second.high) | (first.high < second.low)))
    else:
        found = Bounds(first.high < second.low, first.value < second.value, ~(first.low >= second.high))
    if direction in ("NE", "GE", "LE"):
        found = Bounds(~found.high, ~found.value, ~found.low)
    return _stepped(found.map(np.asarray))


def _stepped(found: Bounds) -> Bounds:
    return found._replace(value=np.where(found.low == found.high, found.value, np.nan))


def _typed(found: Bounds, kind: ir.Type) -> Bounds:
    """Rounded to a type of floats. No integer may wrap."""
    if str(kind) in _FLOATS:
        return found.map(lambda x: x.astype(_FLOATS[str(kind)]))
    if not isinstance(kind, ir.IntegerType):
        raise Unknown
    half = 2 ** min(kind.width - 1, 52)
    least, most = (0, half) if kind.is_unsigned or kind.width == 1 else (-half, half - 1)
    if not ((found.low >= least) & (found.high <= most) & (found.low % 1 == 0)).all():
        raise Unknown
    return found.map(np.asarray)


def _rounded(found: Bounds, kind: ir.Type, of_exact: np.ndarray | bool) -> Bounds:
    """XLA may fuse or reorder arithmetic, which moves a result that is not exact by a few units in its last place."""
    value = _typed(found, kind).value
    if isinstance(kind, ir.IntegerType):
        return found
    is_exact = of_exact & (value == found.value) & (value.astype(np.float32) == value)
    error = np.where(is_exact, 0, 2 * float(jnp.finfo(_FLOATS[str(kind)]).eps))
    return Bounds(found.low - error * abs(found.low), value, found.high + error * abs(found.high))
