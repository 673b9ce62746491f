"""The elementwise ops after a value that a kernel could apply as it stores that value."""

from __future__ import annotations

from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.expression import Expression, Extent, read_expression
from hlopass.dialect_utils.ir.ops import has_static_shape, is_op, short_name
from hlopass.dialect_utils.ir.reshapes import keeps_elements
from hlopass.passes.cpu.codegen.expression import WORDS
from hlopass.passes.cpu.runtime.description import is_kernel

_MOST_VALUES = 32


def endings_of(root: ir.Value, constants: Constants) -> Iterator[tuple[ir.Value, Expression]]:
    """The values that are kept anyway and are elementwise in `root`, each with its expression. Leaf 0 is `root`."""
    reached, kept, block = [root], [], root.owner.operation.block
    for value in reached:
        # A kernel has one result, so what lies beyond a kept value is out of its reach.
        if value != root and is_kept(value, constants):
            kept.append(value)
            continue
        for op in (use.owner for use in value.uses):
            if len(reached) < _MOST_VALUES and op.operation.block == block and _may_join(op, constants):
                reached += [op.results[0]] * (op.results[0] not in reached)

    def may_enter(value: ir.Value, depth: int) -> bool:
        is_mask = str(value.type.element_type) == "i1"
        return value != root and (value in reached or is_mask or keeps_elements(value.owner, constants))

    # Reading what XLA's own ops have stored, as after a batch norm, made a MobileNet's step 4% slower.
    extent = Extent(WORDS, may_enter, lambda value: value == root or _is_buffer(value))
    for value in kept:
        is_alike = value.type.element_type == root.type.element_type
        if is_alike and (expression := read_expression(value, extent, constants, [root])):
            yield value, expression


def is_kept(value: ir.Value, constants: Constants) -> bool:
    """Whether it is an argument or a result, of its function or of a kernel."""
    return _is_buffer(value) or any(
        is_kernel(op)
        or is_op(op, func.ReturnOp, stablehlo.ReturnOp)
        or (keeps_elements(op, constants) and is_kept(op.results[0], constants))
        for op in (use.owner for use in value.uses)
    )


def _may_join(op: ir.OpView, constants: Constants) -> bool:
    return [has_static_shape(result) for result in op.results] == [True] and (
        is_op(op, func.CallOp, stablehlo.CompareOp, stablehlo.ClampOp)
        or short_name(op) in WORDS
        or keeps_elements(op, constants)
    )


def _is_buffer(value: ir.Value) -> bool:
    return isinstance(value.owner, ir.Block) or is_kernel(value.owner)
