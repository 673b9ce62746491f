"""Reading elementwise ops as one expression, through calls such as `relu`. `spelling.py` has a program's words."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.calls import walk_with_callees
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import has_effect, has_static_shape, is_op, is_safe_to_replace
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes
from hlopass.passes.lib.cpu.fusion.broadcasts import Small, source_of
from hlopass.passes.lib.cpu.fusion.spelling import MASK, computed_in, number_of, spelling

# A batch norm, a residual and the exact GELU take about 80 in bfloat16.
_MOST_WORDS = 120
_MOST_STEPS = 4 * _MOST_WORDS


class Leaf(NamedTuple):
    """Element `i` of the expression reads element `i // repeats % size` of `value`."""

    value: ir.Value
    repeats: int
    size: int

    @staticmethod
    def whole(value: ir.Value) -> Leaf:
        return Leaf(value, 1, math.prod(value.type.shape))


class Expression(NamedTuple):
    program: list[str]
    leaves: list[Leaf]
    ops: list[ir.OpView]
    """Those of the first function that it stands for. An op comes after all whose results it reads."""


class Extent(NamedTuple):
    """How far an expression reaches. The two tests are of whole tensors in the first function."""

    words: Collection[str]
    may_enter: Callable[[ir.Value, int], bool]
    """Whether the op that makes a value, so many ops below the root, may be a part. That is tried first."""
    may_stop: Callable[[ir.Value], bool]
    """Whether a value may be a leaf."""


def read_expression(
    root: ir.Value, extent: Extent, constants: Constants, leaves: Sequence[ir.Value] = ()
) -> Expression | None:
    """All its numbers are computed in the same type as `root`. The given `leaves` come first."""
    expression = Expression([], list(map(Leaf.whole, leaves)), [])
    try:
        _Reader(root, extent, constants, expression).read(Cursor(constants.graph, root), 0)
    except _Refused:
        return None
    return expression


class _Refused(Exception):
    pass


class _Reader:
    def __init__(self, root: ir.Value, extent: Extent, constants: Constants, into: Expression) -> None:
        self._type, self._extent, self._constants, self._into = root.type, extent, constants, into
        self._number = computed_in(number_of(root))
        self._steps, self._places = 0, dict[Cursor, int]()

    def read(self, cursor: Cursor, depth: int) -> None:
        cursor = _passed(cursor)
        value, self._steps = cursor.value, self._steps + 1
        if len(self._into.program) > _MOST_WORDS or self._steps > _MOST_STEPS or not has_static_shape(value):
            raise _Refused
        is_number = number_of(value) != MASK
        if is_number and computed_in(number_of(value)) != self._number:
            raise _Refused
        is_whole = math.prod(value.type.shape) == math.prod(self._type.shape)
        if cursor in self._places:
            return self._into.program.append(f"@{self._places[cursor]}")
        if is_number and (not value.type.rank or self._is_broadcast(value)) and self._spread(cursor):
            return None
        if not is_whole:
            raise _Refused
        if cursor.calls:
            return self._apply(cursor, depth)
        if self._extent.may_enter(value, depth) and self._try(cursor, depth):
            return None
        if not is_number or not self._extent.may_stop(value):
            raise _Refused
        return self._leaf(Leaf.whole(value))

    def _try(self, cursor: Cursor, depth: int) -> bool:
        """`_apply`, which leaves no trace if it is refused."""
        parts: list[list[Any]] = [self._into.program, self._into.leaves, self._into.ops]
        lengths, places = list(map(len, parts)), dict(self._places)
        try:
            self._apply(cursor, depth)
        except _Refused:
            for part, length in zip(parts, lengths, strict=True):
                del part[length:]
            self._places = places
            return False
        self._into.ops.append(cursor.op)
        return True

    def _apply(self, cursor: Cursor, depth: int) -> None:
        if (op := cursor.op) is None or not is_safe_to_replace(op):
            raise _Refused
        if (returned := cursor.through_call()) is not None:
            # With an effect the call would stay, and so would all that it reads.
            if len(op.results) > 1 or any(map(has_effect, walk_with_callees(cursor.graph.functions[op.callee.value]))):
                raise _Refused
            self.read(returned, depth + 1)
        elif only_changes_unit_axes(op, self._constants):
            self.read(cursor.operands[0], depth)
        else:
            if (steps := spelling(op, self._number, self._extent.words)) is None:
                raise _Refused
            for step in steps:
                if isinstance(step, str):
                    self._into.program.append(step)
                else:
                    self.read(cursor.operands[step], depth + 1)
        self._places[cursor] = len(self._into.program) - 1

    def _is_broadcast(self, value: ir.Value) -> bool:
        op = value.owner
        return (
            is_op(op, stablehlo.BroadcastInDimOp)
            and is_safe_to_replace(op)
            and not only_changes_unit_axes(op, self._constants)
        )

    def _spread(self, cursor: Cursor) -> bool:
        """Reads a scalar, or a broadcast along all but some neighbouring dimensions."""
        if (number := self._constants.uniform(cursor)) is not None:
            self._into.program.append(f"={number!r}")
            return True
        # Under `vmap` the last step has the batch too.
        steps = (source_of(cursor.value, self._constants, may_pass) for may_pass in (lambda _: False, lambda _: True))
        smalls = steps if cursor.value.type.rank else [Small(cursor.value, ())]
        small = next((small for small in smalls if small and len(small.pattern) <= 1), None)
        if small is None or (source := _passed(cursor.at(small.value))).calls:
            return False
        ((low, high),) = small.pattern or [(1, 1)]
        self._leaf(Leaf(source.value, low, high // low))
        return True

    def _leaf(self, leaf: Leaf) -> None:
        self._into.leaves.extend([leaf] * (leaf not in self._into.leaves))
        self._into.program.append(str(self._into.leaves.index(leaf)))


def _passed(cursor: Cursor) -> Cursor:
    """What an argument of a called function stands for."""
    while cursor.calls:
        if (op := cursor.op) is None and (given := cursor.through_call()) is not None:
            cursor = given
        elif isinstance(op, stablehlo.ConvertOp) and op.operand.type == op.result.type:
            cursor = cursor.at(op.operand)
        else:
            break
    return cursor
