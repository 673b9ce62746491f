"""The tensors between some convolutions, which are joined by ops that work in any order of axes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.conv.op import read_convolution, why_untouchable
from hlopass.dialect_utils.ir.call_graph import CallGraph, Calls
from hlopass.dialect_utils.ir.calls import is_inlinable, reached_ops
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import ELEMENTWISE, has_static_shape, is_op, is_opted_out, short_name
from hlopass.dialect_utils.ir.reshapes import keeps_elements

WINDOWS = {"reduce_window", "select_and_scatter"}
# All tensors of these ops that are not scalars have the same axes.
_ALIKE = {*ELEMENTWISE, *WINDOWS, "chlo.erf", "chlo.erfc", "concatenate", "pad", "reverse", "slice"}


class Member(NamedTuple):
    value: ir.Value
    calls: Calls
    """Those that lead to it."""
    axis: int
    """That of its features."""


@dataclass
class Web:
    axes: dict[tuple[ir.Value, Calls], int] = field(default_factory=dict)
    ops: dict[ir.OpView, None] = field(default_factory=dict)
    """Those that can take its tensors, or make them, with the features last."""
    convolved: int = 0
    """The elements that convolutions and windows read and write."""
    transposed: int = 0
    """The elements that other ops make or read."""
    is_consistent: bool = True
    """False if a tensor would need two orders, or an op can take one of its tensors and not another."""

    @property
    def calls(self) -> dict[ir.OpView, None]:
        return dict.fromkeys(calls[0] for _, calls in self.axes if calls)


class Webs:
    def __init__(self, module: ir.Module) -> None:
        self._graph = CallGraph(module)
        self.constants = Constants(self._graph)
        self._bodies: dict[str, ir.Block | None] = {}

    def around(self, value: ir.Value, axis: int) -> Web:
        web, pending, refused = Web(), [Member(value, (), axis)], set[ir.OpView | None]()
        while pending:
            member = pending.pop()
            if member[:2] in web.axes:
                web.is_consistent &= web.axes[member[:2]] == member.axis
                continue
            web.axes[member[:2]], count = member.axis, math.prod(member.value.type.shape)
            made, *read = self._neighbours(member)
            if member.axis != member.value.type.rank - 1:
                web.transposed += count * ((made[1] is None) + any(joined is None for _, joined in read))
            refused.update(op for op, joined in (made, *read) if joined is None)
            for op, joined in (own for own in (made, *read) if own[1] is not None):
                pending += joined or ()
                if op is not None:
                    web.ops[op] = None
                    web.convolved += count * (short_name(op) in ("convolution", *WINDOWS))
        web.is_consistent &= refused.isdisjoint(web.ops)
        return web

    def _neighbours(self, member: Member) -> Iterator[tuple[ir.OpView | None, list[Member] | None]]:
        """The op that makes it and those that read it, each with the tensors that it joins it to, or with None."""
        value, calls, axis = member
        if isinstance(op := value.owner, ir.Block):
            number = ir.BlockArgument(value).arg_number
            is_passed = bool(calls) and isinstance(op.owner, func.FuncOp)
            yield None, [Member(calls[-1].operands[number], calls[:-1], axis)] if is_passed else None
        elif body := self._body(op, calls):
            *_, terminator = body.operations
            yield None, [Member(terminator.operands[ir.OpResult(value).result_number], (*calls, op), axis)]
        else:
            yield op, self._joined(op, member, is_made=True)
        for use in value.uses:
            if body := self._body(op := use.owner, calls):
                yield None, [Member(body.arguments[use.operand_number], (*calls, op), axis)]
            elif calls and isinstance(op, func.ReturnOp):
                yield None, [Member(calls[-1].results[use.operand_number], calls[:-1], axis)]
            else:
                yield op, self._joined(op, member, is_made=False)

    def _body(self, op: ir.OpView, calls: Calls) -> ir.Block | None:
        """Of a call that may be inlined. One with a convolution is not, as that would lose the layer's name."""
        if not isinstance(op, func.CallOp) or op in calls or len(op.attributes) > 1:
            return None
        if (name := op.callee.value) not in self._bodies:
            function = self._graph.functions[name]
            is_plain = is_inlinable(op, function) and not any(
                is_op(own, stablehlo.ConvolutionOp) for own in reached_ops(function)
            )
            self._bodies[name] = function.entry_block if is_plain else None
        return self._bodies[name]

    def _joined(self, op: ir.OpView, member: Member, is_made: bool) -> list[Member] | None:
        value, calls, axis = member
        name, tensors = short_name(op), [*op.operands, *op.results]
        if not all(map(has_static_shape, tensors)) or is_opted_out(op):
            return None
        if any(own.endswith(".sharding") or "layout" in own for own in op.attributes):
            return None
        if name in WINDOWS and op.window_dimensions is not None and op.window_dimensions[axis] > 1:
            return None  # The order within a window decides its ties.
        if name in _ALIKE:
            return [Member(own, calls, axis) for own in tensors if own.type.rank]
        if name == "convolution":
            return None if why_untouchable(op) else _grouped_with(op, member)
        if keeps_elements(op, self.constants) and value.type.shape[axis] != 1:
            other = op.operands[0] if is_made else op.results[0]
            return [Member(other, calls, _long_axes(other)[_long_axes(value).index(axis)])]
        if name == "transpose":
            order = list(op.permutation)
            return [Member(op.operand, calls, order[axis]) if is_made else Member(op.result, calls, order.index(axis))]
        if name == "broadcast_in_dim" and is_made:
            long = [op.broadcast_dimensions[own] for own in _long_axes(op.operand)]
            return [] if axis not in long or axis == max(long) else None
        if name == "reduce" and not is_made and len(op.results) == 1:
            reduced = list(op.dimensions)
            return [] if axis in reduced or all(own in reduced for own in range(axis + 1, value.type.rank)) else None
        return None


def _grouped_with(op: stablehlo.ConvolutionOp, member: Member) -> list[Member]:
    """A kernel for groups needs its input and its result in one layout."""
    conv, layout = read_convolution(op)
    ends = [Member(op.lhs, member.calls, layout.input[-1]), Member(op.result, member.calls, layout.result[-1])]
    return ends if conv.groups > 1 and not conv.is_kernel_gradient and member in ends else []


def _long_axes(value: ir.Value) -> list[int]:
    return [axis for axis, size in enumerate(value.type.shape) if size != 1]
