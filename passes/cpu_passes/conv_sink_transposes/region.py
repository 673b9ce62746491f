"""The elementwise ops between two kernels' transposes, which could as well run in the kernels' layout."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import flood_fill, is_op, is_safe_to_replace, short_name
from hlopass.passes.cpu_passes.norm_generate_kernel.shapes import LoopShape, Piece
from hlopass.passes.lib.cpu.fusion.activations import POINTWISE
from hlopass.passes.lib.cpu.fusion.broadcasts import Small, is_reshape, source_of, total_of
from hlopass.passes.lib.targets.cpu.fences import is_fence


def keeps_order(op: ir.OpView | ir.Block, constants: Constants) -> bool:
    return is_fence(op) or is_reshape(op, constants)


def swap_of(op: ir.OpView | ir.Block) -> LoopShape | None:
    """Of a transpose that swaps the rows and the columns of its operand."""
    if not is_op(op, stablehlo.TransposeOp) or not is_safe_to_replace(op):
        return None
    shape = op.operand.type.shape
    order = [axis for axis in op.permutation if shape[axis] > 1]
    axes = sorted(order)
    for first, second in itertools.combinations(range(len(axes)), 2):
        if order == axes[:first] + axes[second:] + axes[first:second]:
            parts = axes[:first], axes[first:second], axes[second:]
            return LoopShape(*(math.prod(shape[axis] for axis in part) for part in parts))
    return None


@dataclass
class Region:
    """Its tensors lie as `cut` says, and are to have their rows and columns swapped."""

    cut: LoopShape
    constants: Constants
    ops: dict[ir.OpView, None] = field(default_factory=dict)
    inputs: dict[ir.Value, None] = field(default_factory=dict)
    readers: dict[ir.OpView, None] = field(default_factory=dict)
    """The other ops that read its results."""

    def grow(self, start: ir.Value, is_local: Callable[[ir.OpView], bool]) -> None:
        def enter(op: ir.OpView) -> list[ir.Value]:
            if op.operation.block != start.owner.operation.block or not is_safe_to_replace(op):
                return []
            is_pointwise = short_name(op) in POINTWISE and op.operands[-1].type.rank in (0, op.results[0].type.rank)
            joins = (is_pointwise and self._is_whole(op.results[0])) or keeps_order(op, self.constants)
            if not joins or not is_local(op):
                return []
            self.ops[op] = None
            return [*op.results, *(value for value in op.operands if self._is_whole(value) and not self.spreads(value))]

        flood_fill([start], enter)
        for op in self.ops:
            outside = (value for value in op.operands if self._is_whole(value) and value.owner not in self.ops)
            self.inputs.update(dict.fromkeys(outside))
            self.readers.update(dict.fromkeys(use.owner for use in op.results[0].uses if use.owner not in self.ops))

    @property
    def saved(self) -> int:
        """How many transposes fewer the program would have."""
        entries = [value for value in self.inputs if self.is_entry(value)]
        gone = sum(all(use.owner in self.ops for use in value.uses) for value in entries)
        added = {value for value in self.inputs if value not in entries and not self.spreads(value)}
        for op in self.readers:
            if not self.is_exit(op) and not self.sums(op):
                added.update(value for value in op.operands if value.owner in self.ops)
        return gone + sum(map(self.is_exit, self.readers)) - len(added)

    def is_entry(self, value: ir.Value) -> bool:
        return swap_of(value.owner) == (self.cut.outer, self.cut.columns, self.cut.rows)

    def is_exit(self, op: ir.OpView) -> bool:
        return swap_of(op) == self.cut

    def spreads(self, value: ir.Value) -> tuple[ir.Value, list[Piece]] | None:
        """Of a broadcast."""
        small = source_of(value, self.constants)
        return self._in_pieces(small) if small and not self._is_whole(small.value) else None

    def sums(self, op: ir.OpView) -> tuple[ir.Value, list[Piece]] | None:
        return self._in_pieces(total) if (total := total_of(op, self.constants)) else None

    def _in_pieces(self, small: Small) -> tuple[ir.Value, list[Piece]] | None:
        return (small.value, pieces) if (pieces := self.cut.pieces(small.pattern)) else None

    def _is_whole(self, value: ir.Value) -> bool:
        return math.prod(value.type.shape) == math.prod(self.cut)
