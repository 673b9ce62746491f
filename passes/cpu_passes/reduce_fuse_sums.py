from __future__ import annotations

import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import (
    copy_frontend_attributes,
    find_ops,
    is_safe_to_replace,
    match_reducer,
    replace_op,
    short_name,
)
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.cpu.codegen.expression import ARITHMETIC
from hlopass.passes.lib.cpu.fusion.expression import Expression, Extent, Leaf, read_expression
from hlopass.passes.lib.cpu.kernels.column_sums import ColumnSumsKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets import target_of
from hlopass.passes.lib.targets.cpu import op_costs

_LEAST_ROWS, _LEAST_COLUMNS = 64, 8
# That a kernel can save for each term.
_MOST_SECONDS = 1e-9
# That of a batch norm's sums, which then have at most four operands.
_MOST_DEPTH = 2


@register_pass("reduce-fuse-sums", needs=["stablehlo.reduce"])
def fuse_sums(module: ir.Module, run: Run) -> None:
    """Compute a batch norm's sums on CPU without storing their terms.

        reduce((x - mean) * dy, +) over all but the last dimension  ->  a generated kernel of x, mean and dy

    XLA:CPU hands such a sum to a library that is slow on short rows, and first stores each term that another op reads
    too, such as `x - mean`. The kernel takes in the product at the root, and each negation, square, and operation
    with one value for each feature.

    Left alone: every op without generated kernels; a sum of a tensor as it is, or over other dimensions; one for
    which XLA would have to store more; one that is small or still sharded; dynamic shapes; types other than
    float32 and float64.
    """
    if not target_of(run).is_native:
        return
    gate, offers = Profitability(module, run), []
    for op in filter(_sums_columns, find_ops(module, stablehlo.ReduceOp)):
        terms = op.operands[0]
        if not terms.type.has_static_shape:
            run.left_alone(op, "it has a dynamic shape")
            continue
        rows, columns = math.prod(terms.type.shape[:-1]), terms.type.shape[-1]
        if rows < _LEAST_ROWS or columns < _LEAST_COLUMNS or gate.is_negligible(op, _MOST_SECONDS * rows * columns):
            continue
        if not is_safe_to_replace(op) or gate.constants.uniform(op.operands[1]) != 0:
            continue
        expression = read_expression(
            terms, Extent({*ARITHMETIC, "negate"}, _is_worth_entering, lambda _: True), gate.constants
        )
        if expression and _suits_kernel(expression, rows, columns) and shared_shardings(module, run).is_local(op):
            offers.append(_offer(op, expression, rows, columns, gate, run))
    gate.decide([[offer] for offer in offers])


def _sums_columns(op: stablehlo.ReduceOp) -> bool:
    kind = op.operands[0].type
    if kind.rank < 2 or list(op.dimensions) != list(range(kind.rank - 1)) or len(op.results) != 1:
        return False
    numbers = {str(kind.element_type), str(op.result.type.element_type)}
    return numbers in ({"f32"}, {"f64"}) and match_reducer(op) == "stablehlo.add"


def _is_worth_entering(value: ir.Value, depth: int) -> bool:
    if isinstance(op := value.owner, ir.Block) or depth >= _MOST_DEPTH:
        return False
    if (name := short_name(op)) not in ARITHMETIC:
        return name in ("negate", "chlo.square")
    # Deeper down, two whole operands would be read in place of one.
    return any(map(_is_one_row, op.operands)) or (depth == 0 and name == "multiply")


def _is_one_row(value: ir.Value) -> bool:
    """Whether it is a broadcast of one value, or of one for each column."""
    if not isinstance(op := value.owner, stablehlo.BroadcastInDimOp):
        return False
    pairs = zip(op.operand.type.shape, op.broadcast_dimensions, strict=True)
    return all(size == 1 or axis == value.type.rank - 1 for size, axis in pairs)


def _suits_kernel(expression: Expression, rows: int, columns: int) -> bool:
    sizes = {leaf.size if leaf.repeats == 1 else 0 for leaf in expression.leaves}
    return len(expression.program) > 1 and rows * columns in sizes and sizes <= {1, columns, rows * columns}


def _offer(
    op: stablehlo.ReduceOp, expression: Expression, rows: int, columns: int, gate: Profitability, run: Run
) -> Proposal:
    is_whole = tuple(leaf.size > columns for leaf in expression.leaves)
    fields = rows, columns, is_whole, tuple(expression.program)

    def operand(leaf: Leaf) -> Tensor:
        source = Tensor(leaf.value)
        return source if leaf.size > columns else source.reshape([leaf.size]).broadcast([columns], [0])

    def build() -> None:
        kernel = ColumnSumsKernel(
            str(op.result.type.element_type), Machine.for_width(run._context.vector_bits).bits, *fields
        )
        with ir.InsertionPoint(op), op.location:
            operands = list(map(operand, expression.leaves))
            y = kernel.call(operands, [kernel.tasks, columns]).sum([0])
            copy_frontend_attributes(op, y.value, [tensor.value for tensor in operands])
        replace_op(op, y.value)

    stock = Cost(
        op_costs.stock_column_sums(rows, columns, sum(is_whole), len(is_whole)),
        gate.storage.reduction_inputs(op.operands[0]),
    )
    ours = Cost(op_costs.kernel_column_sums(rows, columns, sum(is_whole)), [leaf.value for leaf in expression.leaves])
    return Proposal(op, "generated kernel that computes the terms as it adds them", stock, ours, build, code=fields)
