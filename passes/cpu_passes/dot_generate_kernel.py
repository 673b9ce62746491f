"""The pass `dot-generate-kernel`, which gives dense layers the generated kernels of convolutions.

It runs after the convolutions have their forms, and before the passes that fuse activations and norms into kernels.

The *rows* of a product are all the dimensions of its left operand but the last, taken as one. A layer with few features
(*narrow*) can get a direct convolution. `takes_wide` also allows the implicit GEMM, which takes wider layers too.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.dialect_utils.ir.dead_code import replace_values
from hlopass.dialect_utils.ir.dtypes import F32
from hlopass.dialect_utils.ir.ops import (
    FRONTEND_ATTRIBUTES,
    copy_frontend_attributes,
    find_ops,
    has_static_shape,
    is_op,
    is_opted_out,
    is_safe_to_replace,
    only_user,
)
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.fusion.tensor_types import dtype_of
from hlopass.passes.lib.cpu.kernels.convolutions import conv_kernel_calls
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets import target_of
from hlopass.passes.lib.targets.cpu import op_costs
from hlopass.passes.lib.targets.cpu.direct_lowering import direct_lowerings
from hlopass.passes.lib.targets.cpu.gemm_lowering import ImplicitGemm

# Within these bounds a direct convolution was up to 2.5 times as fast as XLA's library. Beyond them the two were level.
_MIN_ROWS = 2048
_MIN_FEATURES = 16
_MAX_NARROW_SIDE = 128
_MAX_WIDE_SIDE = 512
# The implicit GEMM packs the weights first, which pays only from this many rows on.
_MIN_GEMM_ROWS = 32
# The element types of the two operands and the result.
_TYPES = ("f32", "f32", "f32"), ("bf16", "bf16", "bf16"), ("bf16", "bf16", "f32")
_KNOWN_ATTRIBUTES = {"dot_dimension_numbers", "precision_config", FRONTEND_ATTRIBUTES}


class _DenseLayer(NamedTuple):
    """A `dot_general`, read as a 1-D pointwise convolution whose positions are the product's rows."""

    problem: Problem
    operands: list[ir.Value]
    result: ir.Value
    """The result of the product, or of the transpose after it."""


@register_pass("dot-generate-kernel", needs=["stablehlo.dot_general"])
def generate_kernel(module: ir.Module, run: Run) -> None:
    """Run a dense layer on CPU as the pointwise convolution that it is.

        dot(x[..., k], w[k, n]), and its two gradients  ->  a generated kernel

    It takes a float32 product with 2,048 rows or more, if one side of `w` has 16 to 128 features and the other at most
    512. ConvNeXt and small MLPs have such layers, which XLA's library runs at half to three quarters of a core's peak.
    With AVX2, in a program whose convolutions have kernels, it also takes wider layers of 32 rows or more, and those in
    bfloat16. Their activations and norms then join the kernels too.

    Left alone: every op without generated kernels; any other product; one that has batch dimensions, an `algorithm`
    or a transposed operand, or that is still sharded; one that XLA fuses with a sum after it.
    """
    if not target_of(run).is_native:
        return
    # With wider vectors, XLA's library has not been timed against the implicit GEMM.
    takes_wide = bool(conv_kernel_calls(module)) and Machine.for_width(run._context.vector_bits).bits == 256
    found = [
        (op, layer)
        for op in find_ops(module, stablehlo.DotGeneralOp)
        if (layer := _read_dense_layer(op, takes_wide=takes_wide))
    ]
    profitability = Profitability(module, run)
    proposals = [
        proposal for op, layer in found if (proposal := _propose(op, layer, profitability, run, takes_wide=takes_wide))
    ]
    proposals = [
        proposal
        for proposal in proposals
        if not profitability.is_negligible(proposal.op, proposal.stock.seconds - proposal.ours.seconds)
    ]
    profitability.decide([[proposal] for proposal in proposals if shared_shardings(module, run).is_local(proposal.op)])


def _propose(
    op: ir.OpView, layer: _DenseLayer, profitability: Profitability, run: Run, *, takes_wide: bool
) -> Proposal | None:
    """Return the proposal to replace a product by a kernel, or None if no kernel is known to beat XLA on it."""
    problem = layer.problem
    conv = problem.conv
    dtype = dtype_of(layer.operands[0])
    # The rows, the input features and the output features. A weight gradient has the input features as its batch.
    sizes = conv.windows[0].size, conv.batch * conv.inputs, conv.outputs
    gemm = _gemm_lowering(problem, dtype, run) if takes_wide else None
    # XLA's time is known only for the two kinds of product that a kernel was seen to beat.
    stock_seconds = []
    if dtype == "f32" and _is_narrow(*sizes):
        stock_seconds.append(op_costs.stock_matmul(*sizes, is_weight_gradient=conv.is_kernel_gradient))
    if gemm is not None:
        stock_seconds.append(op_costs.stock_wide_matmul(*sizes, dtype))
    if not stock_seconds:
        return None

    def build() -> None:
        lowering = gemm or next(direct_lowerings(problem, Machine.for_width(run._context.vector_bits), F32))
        with ir.InsertionPoint(op), op.location:
            pairs = zip(layer.operands, (problem.input_order, problem.kernel_order), strict=True)
            x, kernel = (NamedTensor(Tensor(value), problem.shape(order)) for value, order in pairs)
            arithmetic = Arithmetic(operand_type=F32, sum_type=F32, precision=None)
            y = lowering.build(problem, x, kernel, arithmetic).arrange(problem.result_order)
            value = y.source.reshape(layer.result.type.shape).convert(layer.result.type.element_type).value
            copy_frontend_attributes(op, value, layer.operands)
        replace_values({layer.result: value})

    stored = [*layer.operands, layer.result]
    # XLA does not store a result that its library reduces as it computes it.
    is_reduced = profitability.storage.is_fused_into_reduction(op.results[0])
    stock = Cost(max(stock_seconds), list(layer.operands) if is_reduced else stored)
    ours = Cost(op_costs.kernel_matmul(*sizes), stored)
    # GEMM kernels take their sizes as parameters, so those of all sizes share their code.
    code = (gemm, conv.is_kernel_gradient, problem.kernel_order) if gemm else problem
    return Proposal(op, "generated kernel of a pointwise convolution", stock, ours, build, code=code)


def _is_narrow(rows: int, *features: int) -> bool:
    """Tell whether a layer has many rows and few features, on which XLA's library stays far from the core's peak."""
    return rows >= _MIN_ROWS and _MIN_FEATURES <= min(features) <= _MAX_NARROW_SIDE and max(features) <= _MAX_WIDE_SIDE


def _gemm_lowering(problem: Problem, dtype: str, run: Run) -> ImplicitGemm | None:
    """Return the implicit GEMM for a problem if it is the best kernel and needs no transposes, or else None."""
    gemm = ImplicitGemm(Machine.for_width(run._context.vector_bits), narrow="" if dtype == "f32" else dtype)
    return gemm if gemm.is_best(problem) and not gemm.rearranges(problem) else None


def _read_dense_layer(op: ir.OpView, *, takes_wide: bool) -> _DenseLayer | None:
    """Read a product as a dense layer or as one of its two gradients, or return None if it is neither or is too small.

    `takes_wide` admits the sizes that only the implicit GEMM gains on.
    """
    # Most products end here, so this is all that they add to lowering.
    x = op.operands[0].type
    shape = x.shape
    rows = math.prod(shape[:-1])
    if rows < _MIN_GEMM_ROWS or (not takes_wide and (rows < _MIN_ROWS or shape[-1] > _MAX_WIDE_SIDE)):
        return None
    operands = list(op.operands)
    result = op.results[0]
    if not all(map(has_static_shape, operands)) or is_opted_out(op):
        return None
    if tuple(map(dtype_of, (*operands, result))) not in _TYPES:
        return None
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    # XLA folds a transpose into its own product, and would have to store it for a kernel.
    is_transposed = any(is_op(operand.owner, stablehlo.TransposeOp) for operand in operands)
    if numbers.lhs_batching_dimensions or is_transposed or not set(op.attributes) <= _KNOWN_ATTRIBUTES:
        return None
    left = list(numbers.lhs_contracting_dimensions)
    right = list(numbers.rhs_contracting_dimensions)
    # A layer's output, or the gradient of its input, contracts the last dimension with a matrix.
    if left == [x.rank - 1] and (other := operands[1].type).rank == 2:
        summed_axis = right[0]
        kept_axis = 1 - summed_axis
        window = Window(size=rows, taps=1)
        conv = Convolution((window,), batch=1, groups=1, inputs=shape[-1], outputs=other.shape[kept_axis])
        # Each tensor gains a leading axis of size 1: the batch of the input and the result, and the kernel's one tap.
        layout = Layout(input=(0, 1, 2), kernel=(0, 1 + summed_axis, 1 + kept_axis), result=(0, 1, 2))
        return _DenseLayer(Problem.from_layout(conv, layout), operands, result)
    # The gradient of the weights contracts all dimensions but the last, on both sides.
    row_axes = list(range(x.rank - 1))
    if left != row_axes or right != row_axes or operands[1].type.rank != x.rank:
        return None
    # JAX writes the gradient of the weights the other way round, and then transposes it.
    user = only_user(result)
    if user and is_op(user, stablehlo.TransposeOp) and is_safe_to_replace(user) and list(user.permutation) == [1, 0]:
        operands.reverse()
        result = user.result
    # One window covers all the rows. With a leading axis of size 1 each, the input is (1, rows, batch), the kernel
    # (1, rows, outputs) and the result (1, batch, outputs).
    window = Window(size=rows, taps=rows)
    conv = Convolution((window,), batch=result.type.shape[0], groups=1, inputs=1, outputs=result.type.shape[1])
    layout = Layout(input=(2, 1, 0), kernel=(1, 0, 2), result=(1, 0, 2))
    return _DenseLayer(Problem.from_layout(conv, layout), operands, result)
