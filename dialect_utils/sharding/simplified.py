"""What XLA simplifies before it propagates shardings, as far as that changes what propagation finds.

jaxlib does not register StableHLO's simplification passes. The patterns that every platform applies are repeated here,
on the clone that Shardy propagates on. `doubts.py` says where the rest of them could matter.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy, stablehlo

from hlopass.dialect_utils.indexing.bounds import IntervalEvaluator
from hlopass.dialect_utils.indexing.dimension_numbers import GatherScatterDims
from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.cursor import Cursor
from hlopass.dialect_utils.ir.evaluator import UnknownValueError
from hlopass.dialect_utils.ir.ops import find_ops, has_static_shape, is_op, ops_between
from hlopass.dialect_utils.sharding.flatten_calls import STANDS_FOR
from hlopass.dialect_utils.tensor.tensor import Tensor

# No program of a user's has shard groups with numbers this high.
_FIRST_GROUP = 1 << 30


def simplify(clone: ir.OpView) -> None:
    """Reads a slice at constant starts as a static one, and two reshapes in a row as one.

    Each op stays in the clone, so that it can still be found, and a shard group gives it its replacement's sharding.
    """
    evaluator = IntervalEvaluator(constants := Constants(CallGraph(clone)))

    def numbers(value: ir.Value) -> list[int] | None:
        try:
            found = evaluator.evaluate(Cursor(constants.graph, value))
        except UnknownValueError:
            return None
        # XLA:CPU simplifies before it inlines, so it sees no constant through a call.
        if not found.is_exact or any(STANDS_FOR in op.attributes for op in ops_between(value, ())):
            return None
        return [int(number) for number in found.value.flat]

    ops = find_ops(clone, stablehlo.DynamicSliceOp, stablehlo.GatherOp, stablehlo.ReshapeOp)
    ops = [op for op in ops if all(map(has_static_shape, (*op.operands, *op.results))) and all(op.result.type.shape)]
    # The evaluator reads each value once, so nothing changes until it is done.
    windows = {op: window for op in ops if (window := _constant_window(op, numbers)) is not None}
    groups = itertools.count(_FIRST_GROUP)
    for op in ops:
        source = op.operands[0]
        if is_op(op, stablehlo.ReshapeOp) and is_op(source.owner, stablehlo.ReshapeOp):
            source = source.owner.operand
        elif op not in windows:
            continue
        with ir.InsertionPoint(op), op.location:
            new = stablehlo.reshape(op.result.type, Tensor(source).slice(windows.get(op, {})).value)
        op.result.replace_all_uses_with(new)
        with ir.InsertionPoint.after(op), op.location:
            group = next(groups)
            for value in (new, op.result):
                sdy.ShardingGroupOp(value, group)


def _constant_window(op: ir.OpView, numbers: Callable[[ir.Value], list[int] | None]) -> dict[int, range] | None:
    """Returns the one window that a dynamic slice or a gather reads, if it starts at constants."""
    shape = op.operands[0].type.shape
    if is_op(op, stablehlo.DynamicSliceOp):
        found = list(map(numbers, op.start_indices))
        starts = None if None in found else dict(enumerate(each[0] for each in filter(None, found)))
        sizes = op.result.type.shape
    elif is_op(op, stablehlo.GatherOp) and not (indexing := GatherScatterDims.from_op(op)).batch:
        components, sizes = numbers(op.start_indices), indexing.sizes
        starts = None if components is None else dict(zip(indexing.indexed, itertools.cycle(components)))
    else:
        return None
    if starts is None:
        return None
    clamped = (min(max(starts.get(axis, 0), 0), shape[axis] - size) for axis, size in enumerate(sizes))
    return {axis: range(start, start + sizes[axis]) for axis, start in enumerate(clamped)}
