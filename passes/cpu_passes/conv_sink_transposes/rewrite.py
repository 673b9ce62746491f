"""Moving the features of the chosen nodes last, in place.

Each value that a node defines gets its new type. Each use that expects another layout or shape than its value then has
gets a transpose or a reshape. Last, the nodes adjust their ops. A *fence* is a call that XLA:CPU cannot fuse across
(`passes/lib/targets/cpu/fences.py`).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import find_ops, is_op, is_safe_to_replace, is_unused, replace_op
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu_passes.conv_sink_transposes.nodes import LayoutNode, OperandPlace
from hlopass.passes.cpu_passes.conv_sink_transposes.views import FeatureSpan
from hlopass.passes.lib.targets.cpu.fences import Fences


class _Arrangement(NamedTuple):
    """How a tensor is stored."""

    span: FeatureSpan | None
    """The features that are moved last, or None if the elements are in the order as written."""
    shape: list[int]


def move_features_last(module: ir.Module, nodes: Sequence[LayoutNode]) -> None:
    """Rewrite the nodes for their views, and transpose the values at their borders."""
    written: dict[ir.Value, _Arrangement] = {}
    defined: dict[ir.Value, _Arrangement] = {}
    expected: dict[OperandPlace, _Arrangement] = {}
    for node in nodes:
        for slot, view in zip(node.slots, node.views, strict=True):
            written[slot.value] = _Arrangement(None, list(slot.shape))
            if slot.use:
                expected[slot.use] = _Arrangement(view.span, view.shape)
            else:
                defined[slot.value] = _Arrangement(view.span, view.shape)
    # An op's hash depends on its operands and types, so all uses are looked up before the first edit.
    conversions = {}
    for value, as_written in written.items():
        stored = defined.get(value, as_written)
        places = [(use.owner, use.operand_number) for use in value.uses]
        if others := [(place, wanted) for place in places if (wanted := expected.get(place, as_written)) != stored]:
            conversions[value] = stored.span, others
    staying_reshapes = {op.result for op in find_ops(module, stablehlo.ReshapeOp)}.difference(defined)

    for value, stored in defined.items():
        value.set_type(ir.RankedTensorType.get(stored.shape, value.type.element_type))
    fences = Fences(module)
    for value, (span, others) in conversions.items():
        _convert(value, span, others, fences)
    for node in nodes:
        with ir.InsertionPoint(node.op), node.op.location:
            node.adjust(*node.views)
    _fold_reshapes([op for op in find_ops(module, stablehlo.ReshapeOp) if op.result not in staying_reshapes])


def _convert(
    value: ir.Value, span: FeatureSpan | None, uses: list[tuple[OperandPlace, _Arrangement]], fences: Fences
) -> None:
    """Give some uses of a value, which is stored with `span` last, the arrangements that they expect."""
    if isinstance(value.owner, ir.Block):
        point = ir.InsertionPoint.at_block_begin(value.owner)
        (neighbour, _), _ = uses[0]
    else:
        point = ir.InsertionPoint.after(value.owner)
        neighbour = value.owner
    # A value has one span, so it is needed in at most two layouts.
    layouts = {span: Tensor(value)}
    with point, neighbour.location:
        for (op, index), wanted in uses:
            if wanted.span not in layouts:
                sizes = (span.outer, span.inner, span.features) if span else wanted.span
                assert sizes is not None
                layouts[wanted.span] = _swap_last_axes(Tensor(value), sizes, fences)
            op.operands[index] = layouts[wanted.span].reshape(wanted.shape).value


def _swap_last_axes(tensor: Tensor, sizes: Sequence[int], fences: Fences) -> Tensor:
    """View a tensor as three axes of these sizes, and swap the last two, in a pass over memory of its own.

    XLA would otherwise fuse the ops on either side into the transpose, where they are not vectorised. A chain of
    residual sums before it would even be computed again there.
    """
    if not isinstance(tensor.value.owner, ir.Block):
        tensor = Tensor(fences.fenced(tensor.value))
    return Tensor(fences.fenced(tensor.reshape(sizes).transpose([0, 2, 1]).value))


def _fold_reshapes(reshapes: list[ir.OpView]) -> None:
    """Merge the chains among these reshapes, which are in program order, and erase those that then do nothing."""
    remaining = []
    for op in reshapes:
        while is_op(source := op.operand.owner, stablehlo.ReshapeOp) and is_safe_to_replace(source):
            op.operands[0] = source.operand
        if op.operand.type == op.result.type:
            replace_op(op, op.operand)
        else:
            remaining.append(op)
    for op in remaining:
        if is_unused(op):
            op.erase()
