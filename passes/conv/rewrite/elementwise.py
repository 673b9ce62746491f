"""Reading the elementwise ops after a kernel as one expression, through calls such as `relu`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph, Calls
from hlopass.dialect_utils.ir.calls import has_effect, reached_ops
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import has_static_shape, is_op, is_opted_out, short_name
from hlopass.dialect_utils.ir.reshapes import keeps_elements
from hlopass.passes.cpu.codegen.expression import WORDS
from hlopass.passes.cpu.runtime.description import description_of

# A batch norm, a residual and `relu6` take 14.
_MOST_WORDS, _MOST_VALUES = 40, 32


class Leaf(NamedTuple):
    """Element `i` of the expression reads element `i // repeats % count` of `value`."""

    value: ir.Value
    repeats: int
    count: int  # type: ignore[assignment]


class Expression(NamedTuple):
    program: list[str]
    """In postfix. Operand 0 is the root, and the others are the leaves."""
    leaves: list[Leaf]
    ops: list[ir.OpView]
    """Those of the root's function that it stands for. An op comes after all whose results it reads."""


class _Refused(Exception):
    pass


class Elementwise:
    def __init__(self, module: ir.Module) -> None:
        self._graph = CallGraph(module)
        self.constants = Constants(self._graph)

    def after(self, root: ir.Value) -> Iterator[tuple[ir.Value, Expression]]:
        """The values that are stored anyway and are elementwise in `root`, each with its expression."""
        reached, block = [root], root.owner.operation.block
        for value in reached:
            for op in (use.owner for use in value.uses):
                if len(reached) < _MOST_VALUES and op.operation.block == block and self._may_join(op):
                    reached += [op.results[0]] * (op.results[0] not in reached)
        for value in reached[1:]:
            if value.type.element_type == root.type.element_type and self.is_stored(value):
                expression = Expression([], [], [])
                try:
                    _Reader(self, self._graph, reached, expression).read(value, ())
                except _Refused:
                    continue
                yield value, expression

    def is_stored(self, value: ir.Value) -> bool:
        """Whether XLA keeps all of it in a buffer, whatever it fuses."""
        return _is_buffer(value) or any(
            description_of(op)
            or is_op(op, func.ReturnOp, stablehlo.ReturnOp)
            or (keeps_elements(op, self.constants) and self.is_stored(op.results[0]))
            for op in (use.owner for use in value.uses)
        )

    def _may_join(self, op: ir.OpView) -> bool:
        return [has_static_shape(own) for own in op.results] == [True] and (
            is_op(op, func.CallOp, stablehlo.CompareOp, stablehlo.ClampOp)
            or short_name(op) in WORDS
            or keeps_elements(op, self.constants)
        )


class _Reader:
    def __init__(self, owner: Elementwise, graph: CallGraph, reached: list[ir.Value], into: Expression) -> None:
        self._owner, self._graph, self._reached, self._into = owner, graph, reached, into
        self._type, self._steps = reached[0].type, 0

    def read(self, value: ir.Value, calls: Calls) -> None:
        value, calls = self._passed(value, calls)
        op, self._steps = value.owner, self._steps + 1
        kind, is_mask = value.type, str(getattr(value.type, "element_type", "")) == "i1"
        if len(self._into.program) > _MOST_WORDS or self._steps > 4 * _MOST_WORDS or not has_static_shape(value):
            raise _Refused
        if not is_mask and kind.element_type != self._type.element_type:
            raise _Refused
        if value == self._reached[0]:
            return self._into.program.append("0")
        is_broadcast = is_op(op, stablehlo.BroadcastInDimOp) and not keeps_elements(op, self._owner.constants)
        if not is_mask and (is_broadcast or not kind.rank):
            return self._spread(value, calls)
        if math.prod(kind.shape) != math.prod(self._type.shape):
            raise _Refused
        if not calls and not is_mask and value not in self._reached:
            # Reading what XLA's own ops have stored, as after a batch norm, made a MobileNet's step 4% slower.
            if _is_buffer(value):
                return self._leaf(Leaf(value, 1, math.prod(kind.shape)))
            if not keeps_elements(op, self._owner.constants):
                raise _Refused
        self._apply(value, calls)
        if not calls and op not in self._into.ops:
            self._into.ops.append(op)

    def _apply(self, value: ir.Value, calls: Calls) -> None:
        op = value.owner
        if isinstance(op, ir.Block) or is_opted_out(op) or any(name.endswith(".sharding") for name in op.attributes):
            raise _Refused
        name = short_name(op)
        if name == "func.call":
            return self.read(self._returned(op), (*calls, op))
        if keeps_elements(op, self._owner.constants):
            return self.read(op.operands[0], calls)
        if name == "clamp":
            for operand, word in zip(op.operands, ([], ["maximum"], ["minimum"]), strict=True):
                self.read(operand, calls)
                self._into.program.extend(word)
            return None
        if name == "compare" and "TOTALORDER" not in str(op.compare_type):
            name = stablehlo.ComparisonDirectionAttr(op.comparison_direction).value
        takes_masks = str(op.operands[-1].type.element_type) == "i1" if len(op.operands) else False
        if name not in WORDS or takes_masks != (name in ("and", "or")):
            raise _Refused
        for operand in op.operands:
            self.read(operand, calls)
        return self._into.program.append(name)

    def _returned(self, call: func.CallOp) -> ir.Value:
        callee = self._graph.functions.get(call.callee.value)
        # With an effect the call would stay, and so would the convolution that it reads.
        if callee is None or len(call.results) > 1 or any(map(has_effect, reached_ops(callee))):
            raise _Refused
        *_, terminator = callee.entry_block.operations
        return terminator.operands[0]

    def _passed(self, value: ir.Value, calls: Calls) -> tuple[ir.Value, Calls]:
        """What a function's argument stands for."""
        while True:
            if calls and isinstance(value.owner, ir.Block):
                value, calls = calls[-1].operands[ir.BlockArgument(value).arg_number], calls[:-1]
            elif calls and is_op(value.owner, stablehlo.ConvertOp) and value.owner.operands[0].type == value.type:
                value = value.owner.operands[0]
            else:
                return value, calls

    def _spread(self, value: ir.Value, calls: Calls) -> None:
        """Of a scalar, or of a broadcast along all but some neighbouring dimensions."""
        shape, axes = value.type.shape, list[int]()
        if value.type.rank:
            op = value.owner
            axes = [axis for axis, size in zip(op.broadcast_dimensions, op.operand.type.shape, strict=True) if size > 1]
            value, calls = self._passed(op.operand, calls)
        if (number := self._owner.constants.uniform(value)) is not None:
            return self._into.program.append(f"={number!r}")
        count = math.prod(value.type.shape)
        if calls or axes != sorted(axes) or (axes and count != math.prod(shape[axes[0] : axes[-1] + 1])):
            raise _Refused
        return self._leaf(Leaf(value, math.prod(shape[axes[-1] + 1 :]) if axes else 1, count))

    def _leaf(self, leaf: Leaf) -> None:
        self._into.leaves.extend([leaf] * (leaf not in self._into.leaves))
        self._into.program.append(str(1 + self._into.leaves.index(leaf)))


def _is_buffer(value: ir.Value) -> bool:
    return isinstance(value.owner, ir.Block) or description_of(value.owner) is not None
