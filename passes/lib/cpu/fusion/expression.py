"""Reading one value as an expression: an elementwise graph with that value, the *root*, as its only output.

Epilogues and column sums are read this way. The caller says which ops to enter and at which tensors to stop. This file
adds the rules that both kinds of kernel share, and hands the work to the `ElementwiseReader`.

The reader (`reader.py`) works backwards from the root. To *enter* an op is to put it into the graph, and a value at
which the reader stops is a *leaf*, which the kernel loads. A tensor is *full-size* if it has as many elements as the
root, and a *mask* if they are booleans. A broadcast leaf has a *pattern* (`broadcasts.py`): for each run of adjacent
axes of the root along which it varies, a *range* `(stride, stride * size)`, counted in the root's elements.
"""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import has_static_shape, is_op, is_safe_to_replace
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes
from hlopass.passes.lib.cpu.elementwise import IDENTITY, ConstantNode, ElementwiseGraph, Opcode
from hlopass.passes.lib.cpu.fusion.broadcasts import SmallTensor, match_broadcast
from hlopass.passes.lib.cpu.fusion.decompose import decompose
from hlopass.passes.lib.cpu.fusion.reader import (
    BroadcastSource,
    ElementwiseReader,
    Leaf,
    ReadPolicy,
    UnreadableValueError,
    resolve_call_arguments,
)
from hlopass.passes.lib.cpu.fusion.tensor_types import MASK_DTYPE, compute_dtype_for, dtype_of, element_count


class Expression(NamedTuple):
    """A value of the module, as an elementwise function of other values."""

    graph: ElementwiseGraph
    leaves: list[Leaf]
    """The tensor behind each input of the graph. The pattern of a broadcast one has at most one range."""
    ops: list[ir.OpView]
    """The ops of the root's function that the graph computes, each after those whose results it uses."""


def read_expression(
    root: ir.Value,
    opcodes: Set[Opcode],
    constants: Constants,
    *,
    may_enter: Callable[[ir.Value, int], bool],
    may_stop: Callable[[ir.Value], bool],
    first_leaf: ir.Value | None = None,
) -> Expression | None:
    """Read `root` as an expression that uses only `opcodes`, or return None if the two predicates allow none.

    Both predicates are asked only about full-size tensors in the root's function. `may_enter(value, depth)` says
    whether the op that makes `value`, `depth` ops below the root, may be part of the expression. That is tried first.
    Otherwise, `may_stop(value)` says whether `value` may be a leaf. `first_leaf`, if given, becomes input 0.

    All floats in the expression are computed in the same type as the root.
    """
    if not has_static_shape(root):
        return None
    compute_dtype = compute_dtype_for(dtype_of(root))
    policy = _ExpressionPolicy(element_count(root), compute_dtype, opcodes, constants, may_enter, may_stop)
    reader = ElementwiseReader(policy, [] if first_leaf is None else [Leaf(first_leaf)])
    try:
        output = reader.read(Cursor(constants.graph, root))
    except UnreadableValueError:
        return None
    return Expression(reader.builder.build(output), reader.leaves, reader.ops)


def repeats_of(leaf: Leaf) -> int:
    """Return how many consecutive elements of an expression use the same element of one of its leaves.

    Element `i` of the root uses element `i // repeats % element_count(leaf.value)`. For a root of shape (2, 8, 5), a
    leaf with one value for each index of the middle axis has 5 repeats, and one for the last axis has 1.
    """
    if not leaf.pattern:
        # The leaf is full-size, or a scalar.
        return 1
    stride, _ = leaf.pattern[0]
    return stride


@dataclass
class _ExpressionPolicy(ReadPolicy):
    """The rules for all expressions, around the two predicates that `read_expression` is given."""

    full_size: int
    """The number of elements of the root."""
    compute_dtype: str
    opcodes: Set[Opcode]
    constants: Constants
    caller_may_enter: Callable[[ir.Value, int], bool]
    caller_may_stop: Callable[[ir.Value], bool]

    # These limit the graph's `size`, which counts the uses of its nodes, and the reader's backtracking.
    # A batch norm, a residual and the exact GELU have a size of about 80 in bfloat16.
    max_size = 120
    max_visits = 4 * max_size

    def admits(self, value: ir.Value) -> bool:
        """Admit masks, and floats that are computed in the root's type, if their shapes are static."""
        return has_static_shape(value) and compute_dtype_for(dtype_of(value)) in (MASK_DTYPE, self.compute_dtype)

    def broadcast_source(self, cursor: Cursor) -> BroadcastSource | None:
        """Accept a scalar, or a broadcast of a tensor whose axes are adjacent in the result. Masks do not qualify."""
        value = cursor.value
        is_scalar = value.type.rank == 0
        if not (is_scalar or self._is_broadcast(value)) or dtype_of(value) == MASK_DTYPE:
            return None
        if (constant := self.constants.uniform(cursor)) is not None:
            return ConstantNode(constant)
        small = SmallTensor(value, ()) if is_scalar else self._match_adjacent_axes(value)
        if small is None:
            return None
        source = resolve_call_arguments(cursor.at(small.value))
        if source.calls:
            # A callee computes it, so it cannot be an operand of a kernel in the root's function.
            return None
        return Leaf(source.value, None if element_count(source.value) == self.full_size else small.pattern)

    def may_enter(self, cursor: Cursor, depth: int) -> bool:
        """Enter every full-size op inside a call, and ask the caller about the others."""
        if element_count(cursor.value) != self.full_size:
            return False
        return bool(cursor.calls) or self.caller_may_enter(cursor.value, depth)

    def decompose(self, op: ir.OpView) -> ElementwiseGraph | None:
        """Decompose elementwise ops. Look through only those reshapes that add or remove axes of size 1."""
        if not is_safe_to_replace(op):
            return None
        return (
            IDENTITY if only_changes_unit_axes(op, self.constants) else decompose(op, self.compute_dtype, self.opcodes)
        )

    def may_stop(self, cursor: Cursor) -> bool:
        """Stop only at what a kernel can load, a full-size float of the root's function, if the caller agrees."""
        value = cursor.value
        is_loadable = not cursor.calls and element_count(value) == self.full_size and dtype_of(value) != MASK_DTYPE
        return is_loadable and self.caller_may_stop(value)

    def _is_broadcast(self, value: ir.Value) -> bool:
        """Tell whether a value comes from a broadcast that does more than add axes of size 1."""
        op = value.owner
        return (
            is_op(op, stablehlo.BroadcastInDimOp)
            and is_safe_to_replace(op)
            and not only_changes_unit_axes(op, self.constants)
        )

    def _match_adjacent_axes(self, value: ir.Value) -> SmallTensor | None:
        """Return a source of a broadcast whose pattern has at most one range, or None.

        The broadcast's own operand is preferred. Under `vmap` that one has the batch axis too, so the source of the
        whole chain of broadcasts is tried next.
        """
        for may_look_through in (lambda _: False, lambda _: True):
            small = match_broadcast(value, self.constants, may_look_through)
            if small is not None and len(small.pattern) <= 1:
                return small
        return None
