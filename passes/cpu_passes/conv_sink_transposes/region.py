"""The region of elementwise ops between two kernels' transposes, which could as well run in the kernels' layout.

A transpose here swaps the rows and the columns of a `LoopShape`. Between NCHW layers, the region's tensors are
(N, C, H * W) in the *program's layout*, and (N, H * W, C) in the *kernels' layout*. An *entry* is a transpose into
the program's layout whose result the region uses. An *exit* transposes a result of the region into the kernels' layout.
This file finds a region and counts the transposes that it would save, and `rebuild.py` rewrites it.

A `LoopShape` views a tensor as (outer, rows, columns). A *small tensor* is the source of a broadcast or the result of a
sum. Its *pattern* says along which parts of a full-size tensor it varies, and a *factor* is a part of one of the three
axes along which it varies either throughout or not at all (`passes/lib/cpu/fusion/loop_shapes.py`). A *fence* is a call
that only flattens its operand, to stop XLA's fusion (`passes/lib/targets/cpu/fences.py`).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import flood_fill, is_op, is_safe_to_replace, short_name
from hlopass.passes.lib.cpu.fusion.activations import POINTWISE
from hlopass.passes.lib.cpu.fusion.broadcasts import SmallTensor, is_reshape, match_broadcast, match_sum
from hlopass.passes.lib.cpu.fusion.loop_shapes import AxisFactor, LoopShape
from hlopass.passes.lib.cpu.fusion.tensor_types import element_count
from hlopass.passes.lib.targets.cpu.fences import is_fence


class FactoredSmallTensor(NamedTuple):
    """The source of a broadcast or the result of a sum, with the factors of the region's axes that it has and lacks."""

    value: ir.Value
    factors: list[AxisFactor]


def keeps_order(op: ir.OpView | ir.Block, constants: Constants) -> bool:
    """Tell whether an op hands on its operand's elements in the same order: it is a reshape or a fusion fence."""
    return is_fence(op) or is_reshape(op, constants)


def match_swap(op: ir.OpView | ir.Block) -> LoopShape | None:
    """If `op` is a transpose that swaps two adjacent, final groups of axes, return its operand's shape in those groups.

    Axes of size 1 are ignored. A transpose of (2, 6, 10, 32) from NHWC to NCHW gives `LoopShape(2, 60, 32)`. Any other
    op gives None.
    """
    if not is_op(op, stablehlo.TransposeOp) or not is_safe_to_replace(op):
        return None
    shape = op.operand.type.shape
    permutation = [axis for axis in op.permutation if shape[axis] > 1]
    axes = sorted(permutation)
    for rows_start, columns_start in itertools.combinations(range(len(axes)), 2):
        outer = axes[:rows_start]
        rows = axes[rows_start:columns_start]
        columns = axes[columns_start:]
        if permutation == outer + columns + rows:
            return LoopShape(*(math.prod(shape[axis] for axis in group) for group in (outer, rows, columns)))
    return None


@dataclass
class TransposedRegion:
    """Connected ops on tensors in the program's layout, whose rows and columns are to be swapped.

    The dictionaries are ordered sets, which `grow` fills.
    """

    shape: LoopShape
    """The shape of its tensors in the program's layout."""
    constants: Constants
    ops: dict[ir.OpView, None] = field(default_factory=dict)
    """Its elementwise ops, reshapes and fences."""
    inputs: dict[ir.Value, None] = field(default_factory=dict)
    """The full-size values from outside that its ops use, including broadcasts."""
    users: dict[ir.OpView, None] = field(default_factory=dict)
    """The ops outside that use its results."""

    def grow(self, start: ir.Value, is_local: Callable[[ir.OpView], bool]) -> None:
        """Collect the ops that are connected to `start` in its block, and that `is_local` finds unsharded."""

        def visit(op: ir.OpView) -> list[ir.Value]:
            """Add `op` to the region if it may join, and return the values from which the search goes on."""
            if op.operation.block != start.owner.operation.block or not is_safe_to_replace(op):
                return []
            # A `bitcast_convert` to another width changes the rank, and is not pointwise. A scalar operand is allowed.
            is_pointwise = short_name(op) in POINTWISE and op.operands[-1].type.rank in (0, op.results[0].type.rank)
            may_join = (is_pointwise and self._is_full_size(op.results[0])) or keeps_order(op, self.constants)
            if not may_join or not is_local(op):
                return []
            self.ops[op] = None
            operands = (value for value in op.operands if self._is_full_size(value) and not self.as_broadcast(value))
            return [*op.results, *operands]

        flood_fill([start], visit)
        for op in self.ops:
            outside = (value for value in op.operands if self._is_full_size(value) and value.owner not in self.ops)
            self.inputs.update(dict.fromkeys(outside))
            self.users.update(dict.fromkeys(use.owner for use in op.results[0].uses if use.owner not in self.ops))

    def count_saved_transposes(self) -> int:
        """Return how many transposes fewer the program would have, which may be negative."""
        # An entry goes if only the region uses it, and every exit goes.
        entries = [value for value in self.inputs if self.is_entry(value)]
        removed = sum(all(use.owner in self.ops for use in value.uses) for value in entries)
        removed += sum(map(self.is_exit, self.users))
        # Each other value that crosses the border needs a new transpose, except for broadcasts and sums.
        transposed = {value for value in self.inputs if value not in entries and not self.as_broadcast(value)}
        for user in filter(self.needs_program_layout, self.users):
            transposed.update(value for value in user.operands if value.owner in self.ops)
        return removed - len(transposed)

    def is_entry(self, value: ir.Value) -> bool:
        """Tell whether a value is a transpose from the kernels' layout."""
        return match_swap(value.owner) == LoopShape(self.shape.outer, self.shape.columns, self.shape.rows)

    def is_exit(self, op: ir.OpView) -> bool:
        """Tell whether an op transposes into the kernels' layout."""
        return match_swap(op) == self.shape

    def needs_program_layout(self, user: ir.OpView) -> bool:
        """Tell whether a user outside the region needs its operand transposed back, as it is no exit and no sum."""
        return not self.is_exit(user) and not self.as_sum(user)

    def as_broadcast(self, value: ir.Value) -> FactoredSmallTensor | None:
        """Return the source of a value that is a broadcast, if it can be broadcast in the other layout too."""
        small = match_broadcast(value, self.constants)
        return self._factor(small) if small and not self._is_full_size(small.value) else None

    def as_sum(self, op: ir.OpView) -> FactoredSmallTensor | None:
        """Return the result of an op that is a sum, if it can be computed from the other layout too."""
        total = match_sum(op, self.constants)
        return self._factor(total) if total else None

    def _factor(self, small: SmallTensor) -> FactoredSmallTensor | None:
        """Express a small tensor's pattern in factors of the region's axes, or return None if that is impossible."""
        factors = self.shape.factors(small.pattern)
        return FactoredSmallTensor(small.value, factors) if factors else None

    def _is_full_size(self, value: ir.Value) -> bool:
        """Tell whether a value has as many elements as the region's tensors."""
        return element_count(value) == math.prod(self.shape)
