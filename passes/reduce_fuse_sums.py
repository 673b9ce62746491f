from __future__ import annotations

import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.ops import copy_frontend_attributes, find_ops, is_opted_out, reducer, replace_op
from hlopass.dialect_utils.loops.trips import Trips
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu.codegen.expression import ARITHMETIC
from hlopass.passes.cpu.kernels.sums import ColumnSums
from hlopass.passes.cpu.machine import host
from hlopass.passes.cpu.runtime import loading
from hlopass.passes.manager.registry import register_pass
from hlopass.passes.manager.run import Destiny, Run, shared_shardings
from hlopass.passes.targets import target_of

# What XLA:CPU took for each element of a batch norm's sums, with the tensors that it stores for them.
_STOCK_SECONDS = 3e-10
_LEAST_ROWS, _LEAST_COLUMNS = 64, 8
# That of a batch norm's sums, which then have at most four operands.
_MOST_DEPTH = 2


@register_pass("reduce-fuse-sums", needs=["stablehlo.reduce"])
def fuse_sums(module: ir.Module, run: Run) -> None:
    """Compute a batch norm's sums on CPU without storing their terms.

        reduce((x - mean) * dy, +) over all but the last dimension  ->  a generated kernel of x, mean and dy

    XLA:CPU hands such a sum to a library that cannot broadcast, so it first stores `x - mean`. The kernel takes in the
    product at the root, and each negation, square, and operation with one value for each feature.

    Left alone: every op without generated kernels; a sum of a tensor as it is, or over other dimensions; one that is
    small or still sharded; types other than float32 and float64.
    """
    if not target_of(run).is_native:
        return
    graph = CallGraph(module)
    constants, trips = Constants(graph), Trips(graph)
    ops = [
        op
        for op in find_ops(module, stablehlo.ReduceOp)
        if _sums_columns(op) and constants.uniform(op.operands[1]) == 0
    ]
    ops = [
        op
        for op in ops
        if Destiny.is_worth(_STOCK_SECONDS * math.prod(op.operands[0].type.shape), run._destiny.runs * trips.of(op))
    ]
    # Shardings are known only for the module as it came.
    for op in [op for op in ops if shared_shardings(module, run).is_local(op)]:
        leaves: list[ir.Value] = []
        program = _program(op.operands[0], leaves, 0)
        if len(program) == 1 or not any(map(_is_whole, leaves)) or not loading.start():
            continue
        run.rewrote(op, "generated kernel that computes the terms as it adds them")
        *rows, columns = op.operands[0].type.shape
        with ir.InsertionPoint(op), op.location:
            operands = [Tensor(leaf) if _is_whole(leaf) else _row(leaf) for leaf in leaves]
            number, is_whole = str(op.result.type.element_type), tuple(map(_is_whole, leaves))
            kernel = ColumnSums(number, host().bits, math.prod(rows), columns, is_whole, tuple(program))
            y = kernel.call(operands, [kernel.tasks, columns]).sum([0])
            copy_frontend_attributes(op, y.value, [own.value for own in operands])
        replace_op(op, y.value)


def _sums_columns(op: stablehlo.ReduceOp) -> bool:
    kind = op.operands[0].type
    if kind.rank < 2 or list(op.dimensions) != list(range(kind.rank - 1)) or not kind.has_static_shape:
        return False
    is_large = math.prod(kind.shape[:-1]) >= _LEAST_ROWS and kind.shape[-1] >= _LEAST_COLUMNS
    is_plain = len(op.results) == 1 and {str(own.element_type) for own in (kind, op.result.type)} in ({"f32"}, {"f64"})
    return is_large and is_plain and reducer(op) == "stablehlo.add" and not is_opted_out(op)


def _program(value: ir.Value, leaves: list[ir.Value], depth: int) -> list[str]:
    """In postfix. It adds the values that the kernel must be given to `leaves`."""
    op = value.owner
    if not isinstance(op, ir.Block) and depth < _MOST_DEPTH and not is_opted_out(op):
        name = op.operation.name.removeprefix("stablehlo.")
        if name in ("negate", "chlo.square"):
            inner = _program(op.operands[0], leaves, depth + 1)
            return [*inner, "negate"] if name == "negate" else [*inner, *inner, "multiply"]
        # Deeper down, two whole operands would be read in place of one.
        if name in ARITHMETIC and (not all(map(_is_whole, op.operands)) or (depth == 0 and name == "multiply")):
            return [*(word for operand in op.operands for word in _program(operand, leaves, depth + 1)), name]
    if value not in leaves:
        leaves.append(value)
    return [str(leaves.index(value))]


def _is_whole(value: ir.Value) -> bool:
    """False for a broadcast of one value, or of one for each column."""
    op = value.owner
    if not isinstance(op, stablehlo.BroadcastInDimOp):
        return True
    pairs = zip(op.operand.type.shape, op.broadcast_dimensions, strict=True)
    return any(size != 1 and axis != value.type.rank - 1 for size, axis in pairs)


def _row(value: ir.Value) -> Tensor:
    source = Tensor(value.owner.operand)
    return source.reshape([math.prod(source.shape)]).broadcast(value.type.shape[-1:], [0])
