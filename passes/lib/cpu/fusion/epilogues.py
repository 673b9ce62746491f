"""Finding the epilogues of a value: the elementwise ops after it that its kernel could apply before it stores.

`conv-fuse-elementwise` asks for those of each generated convolution. The search goes forwards from the convolution's
result, the *root*, to the values that are worth storing in its place. It then reads each backwards as an expression.

That reading *enters* an op to make it part of the expression, or *stops* at a value, which becomes a *leaf*: an input
of the expression. `reader.py` has the rest. A *mask* is a tensor of booleans.
"""

from __future__ import annotations

from collections.abc import Iterator, Set
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import has_static_shape, is_op
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes
from hlopass.passes.lib.cpu.elementwise import Opcode
from hlopass.passes.lib.cpu.fusion.decompose import decompose
from hlopass.passes.lib.cpu.fusion.expression import Expression, read_expression
from hlopass.passes.lib.cpu.fusion.tensor_types import MASK_DTYPE, compute_dtype_for, dtype_of
from hlopass.passes.lib.cpu.runtime.description import is_kernel

# The forward search visits at most this many values.
_MAX_VALUES = 64


class _Descendants(NamedTuple):
    """The values that the forward search reaches from a root, in breadth-first order."""

    reached: list[ir.Value]
    """All of them, starting with the root."""
    stored: list[ir.Value]
    """Those that are stored in any case."""
    exits: list[ir.Value]
    """Those others that have a user at which the search ended."""


def find_epilogues(root: ir.Value, opcodes: Set[Opcode], constants: Constants) -> Iterator[tuple[ir.Value, Expression]]:
    """Yield each value that the kernel of `root` could usefully store instead, with its expression. Leaf 0 is `root`.

    The values that are stored in any case come first. Then come those with a user at which the search ended, if they
    need a transcendental function. XLA would fuse cheaper ones into that user at no cost.
    """
    compute_dtype = compute_dtype_for(dtype_of(root))
    descendants = _search_forwards(root, compute_dtype, opcodes, constants)

    def may_enter(value: ir.Value, depth: int) -> bool:
        if value == root:
            return False
        # An op that does not depend on the root is entered too, if it costs little or is computed nowhere else. An
        # example of a value with one use is the norm of a residual's shortcut.
        is_cheap = dtype_of(value) == MASK_DTYPE or only_changes_unit_axes(value.owner, constants)
        return is_cheap or len(list(value.uses)) == 1 or value in descendants.reached

    def may_stop(value: ir.Value) -> bool:
        # Apart from the root, a leaf must be in a buffer already. Also loading what XLA's own ops have stored, as after
        # a batch norm, made a MobileNet's step 4% slower.
        return value == root or is_buffer(value)

    for value in (*descendants.stored, *descendants.exits):
        if compute_dtype_for(dtype_of(value)) != compute_dtype:
            continue
        expression = read_expression(value, opcodes, constants, may_enter=may_enter, may_stop=may_stop, first_leaf=root)
        if expression and (value in descendants.stored or expression.graph.has_transcendentals):
            yield value, expression


def is_buffer(value: ir.Value) -> bool:
    """Tell whether a value comes in a buffer: it is an argument of its block, or a result of a generated kernel."""
    return isinstance(value.owner, ir.Block) or is_kernel(value.owner)


def is_stored_anyway(value: ir.Value, constants: Constants) -> bool:
    """Tell whether a value needs a buffer whatever is fused.

    It does if it comes in one, or if it goes to a generated kernel or a `return`, perhaps through ops that only add or
    remove axes of size 1.
    """
    if is_buffer(value):
        return True
    for use in value.uses:
        user = use.owner
        if is_kernel(user) or is_op(user, func.ReturnOp, stablehlo.ReturnOp):
            return True
        if only_changes_unit_axes(user, constants) and is_stored_anyway(user.results[0], constants):
            return True
    return False


def _search_forwards(root: ir.Value, compute_dtype: str, opcodes: Set[Opcode], constants: Constants) -> _Descendants:
    """Follow the users of `root` through all ops of its block that could be part of an epilogue."""
    reached = [root]
    stored: list[ir.Value] = []
    exits: list[ir.Value] = []
    block = root.owner.operation.block
    for value in reached:  # The list grows during the loop, and so serves as the queue.
        # A kernel has one result, so it cannot both store a value and go on beyond it.
        if value != root and is_stored_anyway(value, constants):
            stored.append(value)
            continue
        for use in value.uses:
            user = use.owner
            is_in_range = len(reached) < _MAX_VALUES and user.operation.block == block
            if is_in_range and _may_be_in_epilogue(user, compute_dtype, opcodes, constants):
                if user.results[0] not in reached:
                    reached.append(user.results[0])
            elif value != root and value not in exits:
                exits.append(value)
    return _Descendants(reached, stored, exits)


def _may_be_in_epilogue(op: ir.OpView, compute_dtype: str, opcodes: Set[Opcode], constants: Constants) -> bool:
    """Tell whether the forward search should pass an op. It passes any call, whose body the reader examines later."""
    if len(op.results) != 1 or not has_static_shape(op.results[0]):
        return False
    return (
        is_op(op, func.CallOp)
        or decompose(op, compute_dtype, opcodes) is not None
        or only_changes_unit_axes(op, constants)
    )
