"""Finding where the features of each tensor are, from the convolutions outwards, and which nodes can move them last.

The search goes to both producers and users. A value keeps the first span that reaches it. A node that would need
another span for one of its values cannot move, and neither can an op without a rule. Nothing is changed here.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TypeAlias

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import has_static_shape, is_safe_to_replace, short_name
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.passes.cpu_passes.conv_sink_transposes.control_flow import HANDOVER_OPS, handover_node
from hlopass.passes.cpu_passes.conv_sink_transposes.convolutions import MIN_FEATURES
from hlopass.passes.cpu_passes.conv_sink_transposes.nodes import Coupling, LayoutNode, OperandPlace, TensorSlot
from hlopass.passes.cpu_passes.conv_sink_transposes.rules import op_node
from hlopass.passes.cpu_passes.conv_sink_transposes.views import (
    FeatureSpan,
    MovedView,
    follow_view,
    unmoved_view,
    view_of,
)

# Where a value is defined or used: the value itself stands for its definition.
_End: TypeAlias = ir.Value | OperandPlace
# A layer norm or a dense layer may have the features last for a while, and the search goes on behind it. But it follows
# only tensors with so many axes after the batch, and so ends at a network's head, at its weights and at a transformer.
_MIN_AXES_IF_LAST = 3


class LayoutGraph:
    """The nodes that are connected to a module's convolutions and can move, and the values between them."""

    def __init__(self, convolutions: Sequence[LayoutNode], constants: Constants, shardings: ModuleShardings) -> None:
        """Search from the nodes of `convolutions`, which come with their views."""
        self._constants = constants
        self._shardings = shardings
        self._spans: dict[ir.Value, FeatureSpan] = {}
        self._pending: deque[ir.Value] = deque()
        self._slots: dict[_End, tuple[LayoutNode, int]] = {}
        self._read_ops = {node.op for node in convolutions}
        # A loose node only guesses, so it waits until all that is certain is known.
        self._loose: deque[tuple[LayoutNode, int]] = deque()
        self.nodes: list[LayoutNode] = []
        """The nodes that can move."""
        self.end_counts: dict[ir.Value, int] = {}
        """For each value with a span, its number of uses, plus one for its definition."""
        self.movers = defaultdict[ir.Value, list[LayoutNode]](list)
        """For each value with a span, the node at each of those ends that would have the features last if it moved."""

        for node in convolutions:
            self._accept(node, node.views)
        while self._pending or self._loose:
            if self._pending:
                self._visit(self._pending.popleft())
            else:
                self._guess(*self._loose.popleft())
        for node in self.nodes:
            if node.coupling is Coupling.LOOSE:
                node.views = [self._whole_view(slot) or unmoved_view(slot.shape) for slot in node.slots]
            for slot, view in zip(node.slots, node.views, strict=True):
                if view.span:
                    self.movers[slot.value].append(node)
        self.nodes = [node for node in self.nodes if any(view.span for view in node.views)]

    def _visit(self, value: ir.Value) -> None:
        """Hand a value's span on to the nodes that define and use it."""
        ends: list[_End] = [value, *((use.owner, use.operand_number) for use in value.uses)]
        self.end_counts[value] = len(ends)
        span = self._spans[value]
        if span.features < MIN_FEATURES:
            return
        for end in ends:
            if end not in self._slots:
                self._read_node(end)
            if end not in self._slots:
                continue
            node, index = self._slots[end]
            if node.views or (index and node.is_led_by_first):
                continue
            if node.coupling is Coupling.LOOSE:
                self._loose.append((node, index))
            elif views := _coupled_views(node, node.slots[index], span):
                self._accept(node, views)

    def _read_node(self, end: _End) -> None:
        """Make the node that has a slot at `end`, if there is one and its tensors are not sharded."""
        op, index = end if isinstance(end, tuple) else _definition(end)
        if op in self._read_ops:
            return
        node = None
        if short_name(op) in HANDOVER_OPS:
            node = handover_node(op, index, self._constants.graph, is_operand=isinstance(end, tuple))
            if node and not self._is_handed_over_whole(node):
                return
        else:
            self._read_ops.add(op)
            if is_safe_to_replace(op) and all(map(has_static_shape, op.operands)):
                node = op_node(op, self._constants)
            if node and not self._shardings.is_local(op):
                return
        if node and all(0 not in slot.shape for slot in node.slots):
            self._slots.update((slot.use or slot.value, (node, index)) for index, slot in enumerate(node.slots))

    def _is_handed_over_whole(self, node: LayoutNode) -> bool:
        """Tell whether all the values of a call's, a loop's or a branch's node have one static shape, unsharded."""
        if any(slot.shape != node.slots[0].shape for slot in node.slots):
            return False
        # Calls are inlined for the analysis of shardings, which then knows only their values.
        if self._shardings.is_local(node.op):
            return True
        return all(set(self._shardings.shard_counts(slot.value) or ()) == {1} for slot in node.slots)

    def _accept(self, node: LayoutNode, views: list[MovedView]) -> None:
        """Record that a node can move with these views, unless one contradicts the span of its value."""
        spans: dict[ir.Value, FeatureSpan] = {}
        for slot, view in zip(node.slots, views, strict=True):
            if view.span and view.span != spans.setdefault(slot.value, self._spans.get(slot.value, view.span)):
                return
        self._add(node, views)

    def _add(self, node: LayoutNode, views: list[MovedView]) -> None:
        """Give a node its views, and their spans to those of its values that have none."""
        node.views = views
        self.nodes.append(node)
        for slot, view in zip(node.slots, views, strict=True):
            if slot.value in self._spans or not view.features or not view.has_adjacent_features:
                continue
            if view.span or sum(size > 1 for size in slot.shape[1:]) >= _MIN_AXES_IF_LAST:
                self._spans[slot.value] = view.features
                self._pending.append(slot.value)

    def _guess(self, node: LayoutNode, index: int) -> None:
        """Accept a loose node, and let its slots without a span follow that of the slot `index`."""
        known = node.slots[index]
        if node.views or not (known_view := self._whole_view(known)):
            return
        self._add(node, [follow_view(known_view, known.dims, slot.shape, slot.dims) for slot in node.slots])

    def _whole_view(self, slot: TensorSlot) -> MovedView | None:
        """Return the view of a slot for its value's span, or None if there is none or it splits an axis."""
        view = view_of(slot.shape, self._spans[slot.value]) if slot.value in self._spans else None
        return view if view and not view.split_axes else None


def _definition(value: ir.Value) -> tuple[ir.OpView, int]:
    """Return the op that has a value as a result or as a block argument, and the value's index among those."""
    if isinstance(value.owner, ir.Block):
        return value.owner.owner, ir.BlockArgument(value).arg_number
    return value.owner, ir.OpResult(value).result_number


def _coupled_views(node: LayoutNode, known: TensorSlot, span: FeatureSpan) -> list[MovedView] | None:
    """Return the views of a node's slots if `known` has this span, or None if the node cannot move then."""
    if node.coupling is Coupling.BY_ELEMENT:
        # The op is dropped, so any shape will do that all its slots share.
        view = view_of(tuple(span), span)
        return [view] * len(node.slots) if view else None
    view = view_of(known.shape, span)
    if view is None or any(known.dims[axis] in node.whole_axes for axis in view.split_axes):
        return None
    views = [follow_view(view, known.dims, slot.shape, slot.dims) for slot in node.slots]
    return views if all(view.has_adjacent_features for view in views) and node.accepts(*views) else None
