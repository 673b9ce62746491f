"""The pass `reduce-fuse-sums`, which replaces column sums of elementwise terms by a `ColumnSumsKernel`.

The terms are viewed as a matrix: the last dimension holds the columns, and all others the rows. Unlike
`norm-generate-kernel`, this pass starts at a `reduce`, and needs no generated convolution next to it.

The terms are read as an `Expression` (`lib/cpu/fusion/expression.py`), whose *leaves* are the tensors that the kernel
loads. A leaf is *full-size* if it has an element for each term, and its `pattern` is then None. Others are broadcast.
"""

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
from hlopass.passes.lib.cpu.elementwise import ARITHMETIC, Opcode
from hlopass.passes.lib.cpu.fusion.expression import Expression, read_expression, repeats_of
from hlopass.passes.lib.cpu.fusion.partial_sums import add_partial_sums
from hlopass.passes.lib.cpu.fusion.reader import Leaf
from hlopass.passes.lib.cpu.fusion.tensor_types import dtype_of, element_count
from hlopass.passes.lib.cpu.kernels.column_sums import ColumnSumsKernel
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets import target_of
from hlopass.passes.lib.targets.cpu import op_costs

# The smallest matrix of terms that gets a kernel.
_MIN_ROWS = 64
_MIN_COLUMNS = 8
# The most seconds that a kernel can save for each term.
_MAX_SAVING_PER_TERM = 1e-9
# How many levels of ops below the sum are fused. That covers a batch norm's sums, with at most four operands.
_MAX_FUSED_DEPTH = 2
_OPCODES = ARITHMETIC | {Opcode.NEGATE}


@register_pass("reduce-fuse-sums", needs=["stablehlo.reduce"])
def fuse_sums(module: ir.Module, run: Run) -> None:
    """Compute a batch norm's sums on CPU without storing their terms.

        reduce((x - mean) * dy, +) over all but the last dimension  ->  a generated kernel of x, mean and dy

    XLA:CPU hands such a sum to a library that is slow on short rows, and first stores each term that another op uses
    too, such as `x - mean`. The kernel fuses the product just before the sum, and each negation, square, and operation
    with one value for each feature, up to two ops deep.

    Left alone: every op without generated kernels; a sum with no such op before it, or over other dimensions; one for
    which XLA would have to store more; one that is small or still sharded; dynamic shapes; types other than
    float32 and float64.
    """
    if not target_of(run).is_native:
        return
    profitability = Profitability(module, run)
    proposals = []
    for op in filter(_is_column_sum, find_ops(module, stablehlo.ReduceOp)):
        terms, initial = op.operands
        if not terms.type.has_static_shape:
            run.left_alone(op, "it has a dynamic shape")
            continue
        rows = math.prod(terms.type.shape[:-1])
        columns = terms.type.shape[-1]
        if (
            rows < _MIN_ROWS
            or columns < _MIN_COLUMNS
            or profitability.is_negligible(op, _MAX_SAVING_PER_TERM * rows * columns)
        ):
            continue
        if not is_safe_to_replace(op) or profitability.constants.uniform(initial) != 0:
            continue
        expression = read_expression(
            terms, _OPCODES, profitability.constants, may_enter=_is_worth_fusing, may_stop=lambda _: True
        )
        if expression and _suits_kernel(expression, rows, columns) and shared_shardings(module, run).is_local(op):
            proposals.append(_propose(op, expression, rows, columns, profitability, run))
    # `decide` takes a list of alternatives for each op, and a sum has only one.
    profitability.decide([[proposal] for proposal in proposals])


def _is_column_sum(op: stablehlo.ReduceOp) -> bool:
    """Tell whether a reduction adds up float32 or float64, in that type, over all dimensions but the last."""
    terms = op.operands[0]
    rank = terms.type.rank
    if rank < 2 or list(op.dimensions) != list(range(rank - 1)) or len(op.results) != 1:
        return False
    dtype = dtype_of(terms)
    return dtype in ("f32", "f64") and dtype_of(op.result) == dtype and match_reducer(op) == "stablehlo.add"


def _is_worth_fusing(value: ir.Value, depth: int) -> bool:
    """Tell whether the kernel should compute a value, `depth` ops below the terms, rather than load it."""
    op = value.owner
    if isinstance(op, ir.Block) or depth >= _MAX_FUSED_DEPTH:
        return False
    name = short_name(op)
    if name not in ARITHMETIC:
        return name in ("negate", "chlo.square")
    # Apart from the product at the top, an op on two full-size tensors stays out: two would be loaded in place of one.
    return any(map(_is_broadcast_row, op.operands)) or (depth == 0 and name == "multiply")


def _is_broadcast_row(value: ir.Value) -> bool:
    """Tell whether a value is a broadcast of a scalar, or of one element for each column."""
    op = value.owner
    if not isinstance(op, stablehlo.BroadcastInDimOp):
        return False
    sizes_and_axes = zip(op.operand.type.shape, op.broadcast_dimensions, strict=True)
    return all(size == 1 or axis == value.type.rank - 1 for size, axis in sizes_and_axes)


def _suits_kernel(expression: Expression, rows: int, columns: int) -> bool:
    """Tell whether an expression has an op and a full-size leaf, and its other leaves are scalars or rows."""
    # A leaf whose elements repeat does not run along the columns, even if it happens to have `columns` elements.
    if not expression.graph.opcodes or any(repeats_of(leaf) > 1 for leaf in expression.leaves):
        return False
    sizes = {element_count(leaf.value) for leaf in expression.leaves}
    return rows * columns in sizes and sizes <= {1, columns, rows * columns}


def _propose(
    op: stablehlo.ReduceOp, expression: Expression, rows: int, columns: int, profitability: Profitability, run: Run
) -> Proposal:
    """Return the proposal to replace a sum, whose terms are `expression`, by a kernel and a sum of its partial sums."""
    is_full_size = tuple(leaf.pattern is None for leaf in expression.leaves)
    kernel_fields = (rows, columns, is_full_size, expression.graph)

    def operand_for(leaf: Leaf) -> Tensor:
        source = Tensor(leaf.value)
        if leaf.pattern is None:
            return source
        # The kernel takes a scalar as a row too.
        return source.reshape([element_count(leaf.value)]).broadcast([columns], [0])

    def build() -> None:
        kernel = ColumnSumsKernel(dtype_of(op.result), Machine.for_width(run._context.vector_bits).bits, *kernel_fields)
        with ir.InsertionPoint(op), op.location:
            operands = [operand_for(leaf) for leaf in expression.leaves]
            sums = add_partial_sums(kernel.call(operands, [kernel.tasks, columns]), [0])
            copy_frontend_attributes(op, sums.value, [operand.value for operand in operands])
        replace_op(op, sums.value)

    full_size_operands = sum(is_full_size)
    stock_seconds = op_costs.stock_column_sums(rows, columns, full_size_operands, len(expression.leaves))
    stock = Cost(stock_seconds, profitability.storage.reduction_inputs(op.operands[0]))
    ours = Cost(
        op_costs.kernel_column_sums(rows, columns, full_size_operands), [leaf.value for leaf in expression.leaves]
    )
    message = "generated kernel that computes the terms as it adds them"
    return Proposal(op, message, stock, ours, build, code=kernel_fields)
