"""Ops that have no rule along an axis that is cut, spelt in ops that have one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.band import Bands
from hlopass.dialect_utils.indexing.bounds import Evaluator
from hlopass.dialect_utils.indexing.numbers import Indexing
from hlopass.dialect_utils.indexing.origins import Unknown
from hlopass.dialect_utils.indexing.taking import Taking, among
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.dtypes import DType
from hlopass.dialect_utils.ir.ops import reducer, short_name
from hlopass.dialect_utils.tensor.control import select
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.windows.cumulative import Cumulative
from hlopass.dialect_utils.windows.reducers import REDUCERS, combine, identity
from hlopass.passes.lib.sharding_rules.rule import NoRuleError, RuleContext

_NOT_KNOWN = "its indices along a sharded dimension are not constants of a regular pattern"


class Speller:
    OPS = frozenset(
        {"chlo.scan", "concatenate", "dot_general", "dynamic_slice", "dynamic_update_slice", "gather", "pad", "scatter"}
    )

    def __init__(self, facts: RuleContext, evaluator: Evaluator, bands: Bands) -> None:
        self._facts, self._evaluator, self._bands = facts, evaluator, bands
        self.boxes: dict[ir.OpView, dict[int, range]] = {}
        """For each update that has been spelt, the cells outside which its result equals its first operand."""

    def spell(self, op: ir.OpView, wanted: Callable[[int], bool]) -> Tensor | None:
        """Builds its first result, if `op` needs that. `wanted` says whether XLA would cut that along an axis."""
        match short_name(op):
            case "concatenate":
                axis = op.dimension.value
                is_cut = wanted(axis) or any(self._facts.is_cut(operand, axis) for operand in op.operands)
                return _concatenated(op) if is_cut else None
            case "pad":
                return self._dilated(op, wanted)
            case "dynamic_slice" | "dynamic_update_slice":
                return self._at_constants(op, wanted)
            case "gather" | "scatter" if len(op.results) == 1:
                return self._indexed(op, wanted)
            case "dot_general" if any(map(self._facts.is_cut, op.operands)):
                found = self._bands.product(op)
                if found and self._facts.is_cut(found.source, found.axis):
                    return found.band.apply(Tensor(found.source), found.axis).transpose(found.order)
            case "chlo.scan":
                return self._running(op)
        return None

    def _dilated(self, op: ir.OpView, wanted: Callable[[int], bool]) -> Tensor | None:
        x, value = map(Tensor, op.operands)
        widths = dict(enumerate(zip(op.edge_padding_low, op.edge_padding_high, op.interior_padding, strict=True)))
        axes = [axis for axis, (*_, holes) in widths.items() if holes and (self._is_cut(axis, x) or wanted(axis))]
        for axis in axes:
            (low, high, holes), (before, after) = widths[axis], (x.shape[: axis + 1], x.shape[axis + 1 :])
            x = x.with_axis(axis + 1).pad({axis + 1: (0, holes, 0)}, value)
            x, widths[axis] = x.reshape([*before[:-1], before[-1] * (holes + 1), *after]), (low, high - holes, 0)
        return x.pad(widths, value) if axes else None

    def _at_constants(self, op: ir.OpView, wanted: Callable[[int], bool]) -> Tensor | None:
        x, is_update = Tensor(op.operand), short_name(op) == "dynamic_update_slice"
        part, starts = Tensor(op.update if is_update else op.result), list(op.start_indices)
        axes = [axis for axis in range(x.rank) if part.shape[axis] < x.shape[axis]]
        cut = [
            a
            for a in axes
            if self._is_cut(a, x) or (is_update and part.shape[a] > 1 and (self._is_cut(a, part) or wanted(a)))
        ]
        if not cut:
            return None
        ranges = {}
        for axis in axes if is_update else cut:
            start = min(max(self._number(starts[axis]), 0), x.shape[axis] - part.shape[axis])
            ranges[axis] = range(start, start + part.shape[axis])
        if is_update:
            self.boxes[op] = ranges
            return _overlaid(x, part, ranges)
        x = x.slice(ranges)
        return x if x.shape == part.shape else Tensor(stablehlo.dynamic_slice(x.value, starts, list(part.shape)))

    def _is_cut(self, axis: int, *tensors: Tensor) -> bool:
        return any(self._facts.is_cut(tensor.value, axis) for tensor in tensors)

    def _number(self, value: ir.Value) -> int:
        if (found := self._evaluator.integer(Cursor(self._facts.constants.graph, value))) is None:
            raise NoRuleError(_NOT_KNOWN)
        return found

    def _indexed(self, op: ir.OpView, wanted: Callable[[int], bool]) -> Tensor | None:
        found, x, is_gather = Indexing.of(op), Tensor(op.operands[0]), short_name(op) == "gather"
        free = {*found.whole_windows.values(), *found.paired.values()}
        is_cut = any(self._is_cut(a, x) or (not is_gather and wanted(a)) for a in range(x.rank) if a not in free)
        if not is_gather and not is_cut:
            places = (*found.batch, *(place for place in found.windows if place not in found.whole_windows))
            is_cut = not found.paired and any(self._facts.is_cut(op.operands[2], place) for place in places)
        if not is_cut:
            return None
        try:
            taking = Taking.of(op, self._evaluator, Cursor(self._facts.constants.graph, op.operands[1]))
            if is_gather:
                return taking.gather(x, op.result.type.shape)
            updates, name = Tensor(op.operands[2]), _combiner(op)
            self.boxes[op] = taking.box
            if name == "add":
                spread = taking.scatter(updates)
                return spread if self._facts.is_zero(x.value) else x + spread
            is_written = taking.written()
        except Unknown:
            raise NoRuleError(_NOT_KNOWN) from None
        spread = taking.scatter(updates)
        return select(is_written, spread if name == "set" else combine(name, x, spread), x)

    def _running(self, op: ir.OpView) -> Tensor | None:
        """As JAX spells it for a CPU."""
        if len(op.operands) != 2 or len(op.results) != 2 or any(True for _ in op.results[1].uses):
            return None
        (x, start), block = op.operands, op.regions[0].blocks[0]
        step, *_, end = block.operations
        is_plain = set(step.operands) == set(block.arguments) and set(end.operands) == set(step.results)
        name, number = short_name(step), x.type.element_type
        if not self._facts.is_cut(x) or not is_plain or name not in REDUCERS or isinstance(number, ir.ComplexType):
            return None
        if self._facts.constants.uniform(start) != identity(name, DType.of(number)):
            return None
        is_backwards = "is_reverse" in op.attributes and bool(op.attributes["is_reverse"])
        return Cumulative(op.attributes["dimension"].value, is_backwards).as_cumsum(Tensor(x), name)


def _combiner(op: ir.OpView) -> str:
    block = op.regions[0].blocks[0]
    if op.operands[0].type != op.results[0].type:
        raise NoRuleError("it combines in another type")
    if len(block.operations) == 1 and block.operations[0].operands[0] == block.arguments[1]:
        return "set"
    if (name := (reducer(op) or "").removeprefix("stablehlo.")) not in REDUCERS:
        raise NoRuleError("it does not set, add, multiply or take an extreme")
    return name


def _overlaid(x: Tensor, part: Tensor, ranges: dict[int, range]) -> Tensor:
    widths = {axis: (cells.start, x.shape[axis] - cells.stop, 0) for axis, cells in ranges.items()}
    return select(among(x.shape, {axis: [cells] for axis, cells in ranges.items()}), part.pad(widths), x)


def _concatenated(op: ir.OpView) -> Tensor:
    axis, parts = op.dimension.value, [Tensor(operand) for operand in op.operands if all(operand.type.shape)]
    edges: Sequence[int] = np.cumsum([0, *(part.shape[axis] for part in parts)]).tolist()

    def laid(x: Tensor, number: int) -> Tensor:
        return _overlaid(x, parts[number], {axis: range(edges[number], edges[number + 1])})

    return functools.reduce(laid, range(1, len(parts)), parts[0].pad({axis: (0, edges[-1] - edges[1], 0)}))
