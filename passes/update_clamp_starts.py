from __future__ import annotations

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


@register_pass("update-clamp-starts", needs=["stablehlo.dynamic_update_slice"])
def clamp_starts(module: ir.Module, run: Run) -> None:
    """Clamp the start of an update along a sharded dimension, so that XLA's partitioner cannot lose the update.

        dynamic_update_slice(x, part, i)  ->  dynamic_update_slice(x, part, clamp(0, i, size of x - size of part))

    StableHLO moves an update that would stick out back inside its operand. The partitioner instead gives a small
    update to the shard that holds its start, and a start outside the tensor lies on none (openxla/xla, issue 49118).

    Left alone: a dimension that is not sharded, or that the update fills; a start that is known to lie inside, such
    as a constant or a loop's counter; dynamic shapes.
    """
    shardings = shared_shardings(module, run)
    if not shardings.is_partitioned:
        return
    constants = Constants(CallGraph(module))
    evaluator, plans = IntervalEvaluator(constants), []
    for op in find_ops(module, stablehlo.DynamicUpdateSliceOp):
        if not has_static_shape(op.operand) or not has_static_shape(op.update) or is_opted_out(op):
            continue
        starts, clamped = list(op.start_indices), dict[int, tuple[int | None, int]]()
        for axis in _sharded_axes(op, shardings):
            last = op.operand.type.shape[axis] - op.update.type.shape[axis]
            constant = evaluator.integer(Cursor(constants.graph, starts[axis]))
            bounds = _bounds(starts[axis], op, constants) if constant is None else (constant, constant)
            if bounds is None or bounds[0] < 0 or bounds[1] > last:
                clamped[axis] = constant, last
        if clamped:
            plans.append((op, clamped))
    for op, clamped in plans:
        run.rewrote(op, "its start is clamped, as XLA's partitioner would lose an update that starts outside")
        with ir.InsertionPoint(op), op.location:
            for axis, (constant, last) in clamped.items():
                # The starts follow the operand and the update.
                op.operands[2 + axis] = _clamped(op.operands[2 + axis], constant, last)


def _sharded_axes(op: ir.OpView, shardings: ModuleShardings) -> list[int]:
    """Returns the axes that the update does not fill, and that may be sharded."""
    sizes = enumerate(zip(op.operand.type.shape, op.update.type.shape, strict=True))
    axes = [axis for axis, (size, part) in sizes if 0 < part < size]
    if not axes or not shardings.is_known:
        return axes
    found = [sharding for site in shardings.at_call_sites(op) for sharding in (site.operands[0], site.results[0])]
    return [axis for axis in axes if any(sharding is None or sharding.dimensions[axis] for sharding in found)]


def _bounds(start: ir.Value, op: ir.OpView, constants: Constants) -> tuple[float, float] | None:
    """Returns the least and the greatest value of a start that is clamped already, or that counts a loop's trips."""
    if is_op(start.owner, stablehlo.ClampOp):
        least, most = constants.uniform(start.owner.min), constants.uniform(start.owner.max)
        return None if least is None or most is None else (least, most)
    if is_op(holder := op.operation.parent.opview, stablehlo.WhileOp):
        loop = Loop(holder)
        index = loop.index(start) if op.operation.block == loop.body else None
        return index.bounds(range(loop.trips)) if index and loop.trips else None
    return None


def _clamped(start: ir.Value, constant: int | None, last: int) -> ir.Value:
    """A constant stays one, as the partitioner has a cheaper way for it."""
    kind = start.type.element_type
    last = min(last, 2 ** (kind.width - (not kind.is_unsigned)) - 1)
    if constant is not None:
        return Tensor.full((), min(max(constant, 0), last), kind).value
    return stablehlo.clamp(Tensor.full((), 0, kind).value, start, Tensor.full((), last, kind).value)
