"""The elementwise ops after a value that a kernel could apply as it stores that value."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import has_static_shape, is_op
from hlopass.dialect_utils.ir.reshapes import only_changes_unit_axes
from hlopass.passes.lib.cpu.codegen.expression import FUNCTIONS
from hlopass.passes.lib.cpu.fusion.expression import Expression, Extent, read_expression
from hlopass.passes.lib.cpu.fusion.spelling import MASK, computed_in, number_of, spelling
from hlopass.passes.lib.cpu.runtime.description import is_kernel

_MOST_VALUES = 64


def endings_of(root: ir.Value, words: Collection[str], constants: Constants) -> Iterator[tuple[ir.Value, Expression]]:
    """The values that are worth storing and are elementwise in `root`, each with its expression. Leaf 0 is `root`.

    First come those that are kept anyway, and then those that XLA would compute at some cost for another kind of op.
    """
    reached, kept, read, block = [root], [], [], root.owner.operation.block
    number = computed_in(number_of(root))
    for value in reached:
        # A kernel has one result, so what lies beyond a kept value is out of its reach.
        if value != root and is_kept(value, constants):
            kept.append(value)
            continue
        for op in (use.owner for use in value.uses):
            if (
                len(reached) >= _MOST_VALUES
                or op.operation.block != block
                or not _may_join(op, number, words, constants)
            ):
                read += [value] * (value != root and value not in read)
            elif op.results[0] not in reached:
                reached.append(op.results[0])

    def may_enter(value: ir.Value, depth: int) -> bool:
        # A value with no other use is one such as the norm of a residual's shortcut.
        is_free = (
            number_of(value) == MASK or only_changes_unit_axes(value.owner, constants) or len(list(value.uses)) == 1
        )
        return value != root and (value in reached or is_free)

    # Reading what XLA's own ops have stored, as after a batch norm, made a MobileNet's step 4% slower.
    extent = Extent(words, may_enter, lambda value: value == root or is_buffer(value))
    for value in (*kept, *read):
        is_alike = computed_in(number_of(value)) == number
        expression = read_expression(value, extent, constants, [root]) if is_alike else None
        if expression and (value in kept or FUNCTIONS.keys() & expression.program):
            yield value, expression


def is_kept(value: ir.Value, constants: Constants) -> bool:
    """Whether it is an argument or a result, of its function or of a kernel."""
    return is_buffer(value) or any(
        is_kernel(op)
        or is_op(op, func.ReturnOp, stablehlo.ReturnOp)
        or (only_changes_unit_axes(op, constants) and is_kept(op.results[0], constants))
        for op in (use.owner for use in value.uses)
    )


def _may_join(op: ir.OpView, number: str, words: Collection[str], constants: Constants) -> bool:
    return [has_static_shape(result) for result in op.results] == [True] and (
        is_op(op, func.CallOp) or spelling(op, number, words) is not None or only_changes_unit_axes(op, constants)
    )


def is_buffer(value: ir.Value) -> bool:
    return isinstance(value.owner, ir.Block) or is_kernel(value.owner)
