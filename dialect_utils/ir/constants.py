"""Find the exact elements of a value that is known at compile time.

Passes ask whether a pad fills with zeros, where a reduction starts, or what a constant kernel holds. JAX seldom gives
such an operand as a bare `stablehlo.constant`: it is broadcast, converted, transposed, passed to a function or carried
by a loop. This file runs the walk of `evaluator.py` in exact arithmetic, so it follows no op that could round.

The walk returns *compact* arrays, which may have size 1 along an axis on which the tensor only repeats.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.evaluator import (
    MAX_CONSTANT_ELEMENTS,
    NUMPY_DTYPES,
    Evaluator,
    UnknownValueError,
    apply_layout_op,
    expand_array,
)
from hlopass.dialect_utils.ir.ops import ancestors, has_static_shape, short_name

# One question evaluates at most this many ops, which keeps it cheap and ends any cycle through a recursive function.
_MAX_OPS = 64


class Constants:
    """The compile-time values of one module. No value is cached, so a pass may ask between its rewrites."""

    def __init__(self, graph: CallGraph) -> None:
        self.graph = graph

    def elements(self, value: ir.Value | Cursor) -> np.ndarray | None:
        """Return the elements of `value`, or None if they are not known. Floats that NumPy lacks come as float32."""
        cursor = self._as_cursor(value)
        try:
            compact = _ExactEvaluator().evaluate(cursor)
        except UnknownValueError:
            return None
        return expand_array(compact, cursor.value.type.shape)

    def uniform(self, value: ir.Value | Cursor) -> float | None:
        """Return the number that all the elements of `value` equal, or None if they differ, are NaN or are not known.

        Here 0.0 and -0.0 differ.
        """
        cursor = self._as_cursor(value)
        # A broadcast does not change the answer, and its result may be too large to evaluate.
        while isinstance(cursor.op, stablehlo.BroadcastInDimOp):
            cursor = cursor.at(cursor.op.operand)
        try:
            compact = _ExactEvaluator().evaluate(cursor)
        except UnknownValueError:
            return None
        first = compact.flat[0]
        # Nearly every question is about a scalar, for which comparing arrays would take most of the time.
        is_uniform = not math.isnan(first) if compact.size == 1 else _are_identical(compact, first)
        return first.item() if is_uniform else None

    def _as_cursor(self, value: ir.Value | Cursor) -> Cursor:
        """Wrap a value in a cursor with an empty call stack, unless it is a cursor already."""
        return value if isinstance(value, Cursor) else Cursor(self.graph, value)


def constant_of(value: ir.Value) -> np.ndarray | None:
    """Return the elements of `value` as a NumPy array if they are known at compile time, or else None.

    The value is followed through broadcasts and other layout ops, conversions that change no element, calls, and loops
    that carry it unchanged. Floats that NumPy lacks come as float32. The array may be read-only.
    """
    owner = value.owner
    if isinstance(owner, stablehlo.BroadcastInDimOp) and value.type.has_static_shape:
        # The evaluator's limit on sizes need not apply to a last broadcast, which takes no memory in NumPy.
        source = constant_of(owner.operand)
        return None if source is None else expand_array(apply_layout_op(owner, source), value.type.shape)
    # The owner of a block argument is its block, whose owner is an op.
    op = owner.owner if isinstance(owner, ir.Block) else owner
    *_, module = ancestors(op)
    return Constants(CallGraph(module)).elements(value)


class _ExactEvaluator(Evaluator[np.ndarray]):
    """Exact arithmetic on NumPy arrays. An instance answers one question, within a budget of `_MAX_OPS` ops."""

    _LAYOUT_OPS = frozenset(
        {"broadcast_in_dim", "concatenate", "reshape", "reverse", "transpose", "sdy.sharding_constraint"}
    )
    _MAX_ELEMENTS = MAX_CONSTANT_ELEMENTS

    def __init__(self) -> None:
        self._ops_left = _MAX_OPS

    def _origins(self, cursor: Cursor) -> list[Cursor]:
        """Return the value's definition for each caller, and count those ops against the budget."""
        if not has_static_shape(cursor.value) or math.prod(cursor.value.type.shape) > self._MAX_ELEMENTS:
            raise UnknownValueError
        origins = list(cursor.origins(loops=True))
        self._ops_left -= len(origins)
        if not origins or self._ops_left < 0:
            raise UnknownValueError
        return origins

    def _merge(self, candidates: list[np.ndarray]) -> np.ndarray:
        """Return the elements that all callers pass. If two of them disagree, the value is not a constant."""
        first, *others = candidates
        if not all(_are_identical(first, other) for other in others):
            raise UnknownValueError
        return first

    def _from_constant(self, array: np.ndarray, element_type: ir.Type) -> np.ndarray:
        """Return the array, which is exact as it is."""
        return array

    def _from_iota(self, indices: np.ndarray, element_type: ir.Type) -> np.ndarray:
        """Return the indices in the iota's type, if it holds them all."""
        return _convert_exactly(indices, element_type)

    def _move_elements(self, move: Callable[..., np.ndarray], operands: list[np.ndarray]) -> np.ndarray:
        """Apply `move` to the arrays themselves."""
        return move(*operands)

    def _compute(self, cursor: Cursor, op: ir.OpView) -> np.ndarray:
        """Evaluate a conversion, or a sum or an equality of integers, which is how JAX builds an identity matrix."""
        element_type = cursor.value.type.element_type
        match short_name(op):
            case "convert":
                return _convert_exactly(self.evaluate(cursor.operands[0]), element_type)
            case "add" if isinstance(element_type, ir.IntegerType):
                return np.add(*map(self.evaluate, cursor.operands))
            case "compare" if isinstance(op.lhs.type.element_type, ir.IntegerType):
                if stablehlo.ComparisonDirectionAttr(op.comparison_direction).value == "EQ":
                    return np.equal(*map(self.evaluate, cursor.operands))
        raise UnknownValueError


def _are_identical(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether all elements are equal, after broadcasting. Here 0.0 differs from -0.0, and NaN from itself."""
    return bool(((first == second) & (np.signbit(first) == np.signbit(second))).all())


def _convert_exactly(array: np.ndarray, element_type: ir.Type) -> np.ndarray:
    """Convert the array, or raise `UnknownValueError` if that changes an element.

    Refusing those conversions means that none of XLA's rules for rounding has to be copied here.
    """
    type_name = str(element_type)
    if type_name == "bf16":
        # A bfloat16 is a float32 whose low 16 bits are zero, and is kept as one.
        as_float32 = _convert_exactly(array, ir.F32Type.get(element_type.context))
        if not (as_float32.view(np.uint32) & 0xFFFF).any():
            return as_float32
    if type_name not in NUMPY_DTYPES:
        raise UnknownValueError
    with np.errstate(all="ignore"):
        converted = array.astype(NUMPY_DTYPES[type_name])
    if not np.array_equal(converted, array):
        raise UnknownValueError
    return converted
