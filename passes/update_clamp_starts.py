"""The pass `update-clamp-starts`, which works around a wrong result of XLA's partitioner."""

from __future__ import annotations

from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.bounds import IntervalEvaluator
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.ops import find_ops, has_static_shape, is_op, is_opted_out
from hlopass.dialect_utils.loops.loop import Loop
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings


class _StartClamp(NamedTuple):
    """One start index of an update that has to be clamped."""

    axis: int
    constant: int | None
    """The start's value, if it is a constant."""
    max_start: int
    """The highest start at which the update still fits."""


@register_pass("update-clamp-starts", needs=["stablehlo.dynamic_update_slice"])
def clamp_starts(module: ir.Module, run: Run) -> None:
    """Clamp the start of an update along a sharded dimension, so that XLA's partitioner cannot lose the update.

        dynamic_update_slice(x, update, i)  ->  dynamic_update_slice(x, update, clamp(0, i, len(x) - len(update)))

    By StableHLO's semantics, an update that would stick out is moved back inside its operand. XLA's partitioner instead
    gives a small update to the shard that holds its start, and no shard holds a start that is outside the tensor
    (openxla/xla, issue 49118).

    Left alone: a dimension that is not sharded, or that the update fills; a start that is known to be in range, such as
    a constant or a loop's counter; dynamic shapes.
    """
    shardings = shared_shardings(module, run)
    if not shardings.is_partitioned:
        return
    constants = Constants(CallGraph(module))
    evaluator = IntervalEvaluator(constants)

    # Both analyses describe the module as it is now, so find every clamp before adding the first.
    plans = []
    for op in find_ops(module, stablehlo.DynamicUpdateSliceOp):
        if not has_static_shape(op.operand) or not has_static_shape(op.update) or is_opted_out(op):
            continue
        starts = list(op.start_indices)
        clamps = []
        for axis in _axes_at_risk(op, shardings):
            max_start = op.operand.type.shape[axis] - op.update.type.shape[axis]
            constant = evaluator.integer(Cursor(constants.graph, starts[axis]))
            bounds = _known_bounds(starts[axis], op, constants) if constant is None else (constant, constant)
            if bounds is None or bounds[0] < 0 or bounds[1] > max_start:
                clamps.append(_StartClamp(axis, constant, max_start))
        if clamps:
            plans.append((op, clamps))

    for op, clamps in plans:
        run.rewrote(op, "its start is clamped, as XLA's partitioner would lose an update that starts outside")
        with ir.InsertionPoint(op), op.location:
            for clamp in clamps:
                # The starts follow the operand and the update.
                op.operands[2 + clamp.axis] = _build_clamp(op.operands[2 + clamp.axis], clamp)


def _axes_at_risk(op: ir.OpView, shardings: ModuleShardings) -> list[int]:
    """Return the axes that the update does not fill, and that are sharded at some call site or may be."""
    sizes = enumerate(zip(op.operand.type.shape, op.update.type.shape, strict=True))
    axes = [axis for axis, (size, update_size) in sizes if 0 < update_size < size]
    if not axes or not shardings.is_known:
        return axes
    found = [sharding for site in shardings.at_call_sites(op) for sharding in (site.operands[0], site.results[0])]
    return [axis for axis in axes if any(sharding is None or sharding.dimensions[axis] for sharding in found)]


def _known_bounds(start: ir.Value, op: ir.OpView, constants: Constants) -> tuple[float, float] | None:
    """Return the lowest and the highest value that a `start` of `op` can have, or None if that is unknown.

    They are known if the start is clamped to constants already, or follows the counter of the loop that `op` is in.
    """
    if is_op(start.owner, stablehlo.ClampOp):
        lowest = constants.uniform(start.owner.min)
        highest = constants.uniform(start.owner.max)
        return None if lowest is None or highest is None else (lowest, highest)
    parent = op.operation.parent.opview
    if is_op(parent, stablehlo.WhileOp):
        loop = Loop(parent)
        index = loop.index(start) if op.operation.block == loop.body else None
        return index.bounds(range(loop.trips)) if index and loop.trips else None
    return None


def _build_clamp(start: ir.Value, clamp: _StartClamp) -> ir.Value:
    """Build the clamped `start`. A constant stays a constant, which the partitioner handles more cheaply."""
    index_type = start.type.element_type
    # The upper bound must fit the start's type, which may be as small as an i8.
    value_bits = index_type.width if index_type.is_unsigned else index_type.width - 1
    max_start = min(clamp.max_start, 2**value_bits - 1)
    if clamp.constant is not None:
        return Tensor.full((), min(max(clamp.constant, 0), max_start), index_type).value
    return stablehlo.clamp(Tensor.full((), 0, index_type).value, start, Tensor.full((), max_start, index_type).value)
