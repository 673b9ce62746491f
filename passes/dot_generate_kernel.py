from __future__ import annotations

import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.dialect_utils.ir.numbers import F32
from hlopass.dialect_utils.ir.ops import (
    FRONTEND_ATTRIBUTES,
    copy_frontend_attributes,
    find_ops,
    is_op,
    is_opted_out,
    replace_op,
)
from hlopass.dialect_utils.tensor.named import Named
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.conv.forms.endings.base import Arithmetic
from hlopass.passes.conv.problem.task import Problem
from hlopass.passes.cpu.gate import Gate, Offer, Way
from hlopass.passes.cpu.machine import Machine
from hlopass.passes.manager.registry import register_pass
from hlopass.passes.manager.run import Run, shared_shardings
from hlopass.passes.targets import target_of
from hlopass.passes.targets.cpu import prices
from hlopass.passes.targets.cpu.kernel_ending import kernel_endings

# Within these bounds a kernel was up to 2.5 times as fast as XLA's library. Beyond them the two were level.
_LEAST_ROWS, _LEAST_FEATURES, _MOST_NARROW, _MOST_WIDE = 2048, 16, 128, 512
_KNOWN_ATTRIBUTES = {"dot_dimension_numbers", "precision_config", FRONTEND_ATTRIBUTES}


@register_pass("dot-generate-kernel", needs=["stablehlo.dot_general"])
def generate_kernel(module: ir.Module, run: Run) -> None:
    """Run a narrow dense layer on CPU as the pointwise convolution that it is.

        dot(x[..., k], w[k, n]), and its two gradients  ->  a generated kernel

    It takes a float32 product with 2,048 rows or more, if one side of `w` has 16 to 128 features and the other at most
    512. ConvNeXt and small MLPs have such layers, which XLA's library runs at half to three quarters of a core's peak.

    Left alone: every op without generated kernels; any other product; one that has batch dimensions, an `algorithm`
    or a transposed operand, or that is still sharded; one that XLA fuses with a sum after it.
    """
    if not target_of(run).is_native:
        return
    found = [(op, problem) for op in find_ops(module, stablehlo.DotGeneralOp) if (problem := _as_convolution(op))]
    gate = Gate(module, run)
    offers = [_offer(op, problem, gate, run) for op, problem in found]
    offers = [offer for offer in offers if not gate.is_negligible(offer.op, offer.stock.seconds - offer.ours.seconds)]
    gate.decide([[offer] for offer in offers if shared_shardings(module, run).is_local(offer.op)])


def _offer(op: ir.OpView, problem: Problem, gate: Gate, run: Run) -> Offer:
    def build() -> None:
        ending = next(kernel_endings(problem, Machine.of(run._destiny.vector_bits), F32))
        with ir.InsertionPoint(op), op.location:
            pairs = zip(op.operands, problem.orders, strict=False)
            x, kernel = (Named(Tensor(value), problem.shape(order)) for value, order in pairs)
            y = ending.build(problem, x, kernel, Arithmetic(F32, F32, None)).arrange(problem.result_order)
            value = y.source.reshape(op.results[0].type.shape).value
            copy_frontend_attributes(op, value, list(op.operands))
        replace_op(op, value)

    conv, stored = problem.conv, [*op.operands, *op.results]
    sizes = conv.windows[0].size, conv.batch * conv.inputs, conv.outputs
    is_fused = gate.storage.is_reduced_at_once(op.results[0])
    stock = Way(prices.stock_product(*sizes, conv.is_kernel_gradient), stored[:2] if is_fused else stored)
    ours = Way(prices.kernel_product(*sizes), stored)
    return Offer(op, "generated kernel of a pointwise convolution", stock, ours, build, code=problem)


def _as_convolution(op: ir.OpView) -> Problem | None:
    # Most products end here, so this is all that they add to lowering.
    shape = (x := op.operands[0].type).shape
    if math.prod(shape[:-1]) < _LEAST_ROWS or shape[-1] > _MOST_WIDE:
        return None
    if not x.has_static_shape or not (other := op.operands[1].type).has_static_shape:
        return None
    if {str(kind.element_type) for kind in (x, other, op.results[0].type)} != {"f32"} or is_opted_out(op):
        return None
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    # XLA folds a transpose into its own product, and would have to store it for a kernel.
    is_transposed = any(is_op(operand.owner, stablehlo.TransposeOp) for operand in op.operands)
    if numbers.lhs_batching_dimensions or is_transposed or not set(op.attributes) <= _KNOWN_ATTRIBUTES:
        return None
    left, right = list(numbers.lhs_contracting_dimensions), list(numbers.rhs_contracting_dimensions)
    rows, features = math.prod(x.shape[:-1]), x.shape[-1]
    if left == [x.rank - 1] and other.rank == 2:
        conv = Convolution((Window(rows, 1),), 1, 1, features, other.shape[1 - right[0]])
        layout = Layout((0, 1, 2), (0, 1 + right[0], 2 - right[0]), (0, 1, 2))
    elif left == right == list(range(x.rank - 1)) and other.rank == x.rank:
        conv = Convolution((Window(rows, rows),), features, 1, 1, other.shape[-1])
        layout = Layout((2, 1, 0), (1, 0, 2), (1, 0, 2))
    else:
        return None
    narrow, wide = sorted((features, conv.outputs))
    suits = rows >= _LEAST_ROWS and _LEAST_FEATURES <= narrow <= _MOST_NARROW and wide <= _MOST_WIDE
    return Problem.of(conv, layout) if suits else None
