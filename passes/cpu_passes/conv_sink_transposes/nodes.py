"""`LayoutNode`, the unit that either moves its tensors' features last or stays as it is.

Most nodes are one op. A value that is passed to a function or carried by a loop is a node of its own, with all the
places where it is handed over. Each place where a node defines or uses a tensor is a *slot*.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from jax.extend.mlir import ir

from hlopass.passes.cpu_passes.conv_sink_transposes.views import MovedView

# An op, and the index of one of its operands.
OperandPlace = tuple[ir.OpView, int]


class TensorSlot(NamedTuple):
    """A place where a node defines or uses a tensor."""

    value: ir.Value
    shape: tuple[int, ...]
    """The shape as it is written."""
    dims: tuple[int, ...]
    """A number for each axis. Within a node, axes with equal numbers correspond."""
    use: OperandPlace | None
    """The operand that the value is, or None if the node defines it."""


def defines(value: ir.Value, dims: Iterable[int] | None = None) -> TensorSlot:
    """Return the slot of a result or a block argument. By default its axes are numbered in order."""
    shape = tuple(value.type.shape)
    return TensorSlot(value, shape, tuple(range(len(shape)) if dims is None else dims), None)


def uses(op: ir.OpView, index: int, dims: Iterable[int] | None = None) -> TensorSlot:
    """Return the slot of an operand. By default its axes are numbered in order."""
    return defines(op.operands[index], dims)._replace(use=(op, index))


class Coupling(enum.Enum):
    """How the views of a node's slots depend on each other."""

    BY_AXIS = enum.auto()
    """Axes that correspond are split and moved alike."""
    BY_ELEMENT = enum.auto()
    """All slots have the same elements in the same order, and so the same span, whatever their shapes."""
    LOOSE = enum.auto()
    """Each slot may have any view that splits no axis. Axes that correspond only suggest which."""


@dataclass(eq=False)
class LayoutNode:
    """Slots that move together, and how to adjust their op once they have."""

    op: ir.OpView
    slots: list[TensorSlot]
    adjust: Callable[..., object] = lambda *views: None
    """Updates the op's attributes, or replaces the op. It gets each slot's view, once the types have changed."""
    coupling: Coupling = Coupling.BY_AXIS
    whole_axes: Collection[int] = ()
    """The axes that must not be split, since the op acts along them. They are numbered as in `TensorSlot.dims`."""
    is_led_by_first: bool = False
    """Whether the other slots lack axes of the first one, and so cannot tell where its features are."""
    accepts: Callable[..., bool] = lambda *views: True
    """Tells whether the op computes the same values with these views of its slots."""
    saved_transposes: Callable[..., float] = lambda *views: 0
    """Counts the transposes of the last slot that the op itself is spared with these views. That may be negative."""
    views: list[MovedView] = field(default_factory=list)
    """The view of each slot, once `propagation.py` has found that the node can move."""
