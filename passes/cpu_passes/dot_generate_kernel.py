from __future__ import annotations

import math
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.convolution import Convolution, Window
from hlopass.dialect_utils.conv.op import Layout
from hlopass.dialect_utils.ir.calls import replace_values
from hlopass.dialect_utils.ir.dtypes import F32
from hlopass.dialect_utils.ir.ops import (
    FRONTEND_ATTRIBUTES,
    copy_frontend_attributes,
    find_ops,
    has_static_shape,
    is_op,
    is_opted_out,
    is_plain,
    only_user,
)
from hlopass.dialect_utils.tensor.named import Named
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.conv.forms.lowerings.base import Arithmetic
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.fusion.tensor_types import dtype_of
from hlopass.passes.lib.cpu.kernels.layers import layer_calls
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets import target_of
from hlopass.passes.lib.targets.cpu import op_costs
from hlopass.passes.lib.targets.cpu.direct_lowering import kernel_endings
from hlopass.passes.lib.targets.cpu.gemm_lowering import PackedPanels

# Within these bounds a nest was up to 2.5 times as fast as XLA's library. Beyond them the two were level.
_LEAST_ROWS, _LEAST_FEATURES, _MOST_NARROW, _MOST_WIDE = 2048, 16, 128, 512
_LEAST_PANEL_ROWS = 32
_TYPES = ("f32", "f32", "f32"), ("bf16", "bf16", "bf16"), ("bf16", "bf16", "f32")
_KNOWN_ATTRIBUTES = {"dot_dimension_numbers", "precision_config", FRONTEND_ATTRIBUTES}


class _Layer(NamedTuple):
    problem: Problem
    operands: list[ir.Value]
    result: ir.Value
    """Of the product, or of the transpose after it."""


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
    # With wider vectors, XLA's library has not been timed against packed panels.
    takes_wide = bool(layer_calls(module)) and Machine.of(run._context.vector_bits).bits == 256
    found = [(op, layer) for op in find_ops(module, stablehlo.DotGeneralOp) if (layer := _read(op, takes_wide))]
    gate = Profitability(module, run)
    offers = [offer for op, layer in found if (offer := _offer(op, layer, takes_wide, gate, run))]
    offers = [offer for offer in offers if not gate.is_negligible(offer.op, offer.stock.seconds - offer.ours.seconds)]
    gate.decide([[offer] for offer in offers if shared_shardings(module, run).is_local(offer.op)])


def _offer(op: ir.OpView, layer: _Layer, takes_wide: bool, gate: Profitability, run: Run) -> Proposal | None:
    problem, conv, number = layer.problem, layer.problem.conv, dtype_of(layer.operands[0])
    sizes = conv.windows[0].size, conv.batch * conv.inputs, conv.outputs
    panels = _panels(problem, number, run) if takes_wide else None
    stock_seconds = [op_costs.stock_product(*sizes, conv.is_kernel_gradient)] * (number == "f32" and _is_narrow(*sizes))
    stock_seconds += [op_costs.stock_wide_product(*sizes, number)] * (panels is not None)
    if not stock_seconds:
        return None

    def build() -> None:
        ending = panels or next(kernel_endings(problem, Machine.of(run._context.vector_bits), F32))
        with ir.InsertionPoint(op), op.location:
            pairs = zip(layer.operands, problem.orders, strict=False)
            x, kernel = (Named(Tensor(value), problem.shape(order)) for value, order in pairs)
            y = ending.build(problem, x, kernel, Arithmetic(F32, F32, None)).arrange(problem.result_order)
            value = y.source.reshape(layer.result.type.shape).convert(layer.result.type.element_type).value
            copy_frontend_attributes(op, value, layer.operands)
        replace_values({layer.result: value})

    stored = [*layer.operands, layer.result]
    stock = Cost(max(stock_seconds), stored[:2] if gate.storage.is_reduced_at_once(op.results[0]) else stored)
    ours = Cost(op_costs.kernel_product(*sizes), stored)
    # Panels of all sizes share their code.
    code = (panels, conv.is_kernel_gradient, problem.kernel_order) if panels else problem
    return Proposal(op, "generated kernel of a pointwise convolution", stock, ours, build, code=code)


def _is_narrow(rows: int, *features: int) -> bool:
    return rows >= _LEAST_ROWS and _LEAST_FEATURES <= min(features) <= _MOST_NARROW and max(features) <= _MOST_WIDE


def _panels(problem: Problem, number: str, run: Run) -> PackedPanels | None:
    panels = PackedPanels(Machine.of(run._context.vector_bits), "" if number == "f32" else number)
    return panels if panels.is_best(problem) and not panels.rearranges(problem) else None


def _read(op: ir.OpView, takes_wide: bool) -> _Layer | None:
    # Most products end here, so this is all that they add to lowering.
    shape = (x := op.operands[0].type).shape
    rows = math.prod(shape[:-1])
    if rows < _LEAST_PANEL_ROWS or (not takes_wide and (rows < _LEAST_ROWS or shape[-1] > _MOST_WIDE)):
        return None
    operands, result = list(op.operands), op.results[0]
    if not all(map(has_static_shape, operands)) or is_opted_out(op):
        return None
    if tuple(map(dtype_of, (*operands, result))) not in _TYPES:
        return None
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    # XLA folds a transpose into its own product, and would have to store it for a kernel.
    is_transposed = any(is_op(operand.owner, stablehlo.TransposeOp) for operand in operands)
    if numbers.lhs_batching_dimensions or is_transposed or not set(op.attributes) <= _KNOWN_ATTRIBUTES:
        return None
    left, right = list(numbers.lhs_contracting_dimensions), list(numbers.rhs_contracting_dimensions)
    if left == [x.rank - 1] and (other := operands[1].type).rank == 2:
        conv = Convolution((Window(rows, 1),), 1, 1, shape[-1], other.shape[1 - right[0]])
        return _Layer(Problem.of(conv, Layout((0, 1, 2), (0, 1 + right[0], 2 - right[0]), (0, 1, 2))), operands, result)
    if not left == right == list(range(x.rank - 1)) or operands[1].type.rank != x.rank:
        return None
    # JAX writes the gradient of the weights the other way round, and then transposes it.
    user = only_user(result)
    if user and is_op(user, stablehlo.TransposeOp) and is_plain(user) and list(user.permutation) == [1, 0]:
        operands, result = operands[::-1], user.result
    conv = Convolution((Window(rows, rows),), result.type.shape[0], 1, 1, result.type.shape[1])
    return _Layer(Problem.of(conv, Layout((2, 1, 0), (1, 0, 2), (1, 0, 2))), operands, result)
