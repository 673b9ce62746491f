from __future__ import annotations

import math
from collections.abc import Iterator

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.op import read_convolution, why_untouchable
from hlopass.dialect_utils.ir.calls import inline
from hlopass.dialect_utils.ir.ops import find_ops
from hlopass.passes.cpu.runtime import loading
from hlopass.passes.layout.move import move_features_last
from hlopass.passes.layout.web import Web, Webs
from hlopass.passes.manager.registry import register_pass
from hlopass.passes.manager.run import USUAL_RUNS, Run, shared_shardings
from hlopass.passes.targets import target_of

_LEAST_FEATURES, _LEAST_ELEMENTS = 16, 1 << 12
# Channels last saved 0.15 ns for each element that a convolution touches. XLA took up to 1.5 ns to transpose one.
_LEAST_RATIO = 10


@register_pass("conv-move-features", needs=["stablehlo.convolution"])
def move_features(module: ir.Module, run: Run) -> None:
    """Keep a channels-first network's activations channels-last on CPU, where generated kernels are fastest.

        conv(relu(conv(x, k1) + b), k2), all NCHW  ->  the same ops, with the tensors between the convolutions NHWC

    Elementwise ops, pooling, sums, broadcasts, transposes, slices, pads and concatenations follow the new order, and
    calls of them are inlined. A transpose stands wherever another op meets such a tensor, so arguments and results
    keep their shapes.

    Left alone: every op without generated kernels; a module for several devices; tensors with fewer than 16 features;
    tensors for which the transposes would cost more than the order gains, as around a group norm.
    """
    if not target_of(run).is_native or run._destiny.runs < USUAL_RUNS or shared_shardings(module, run).is_partitioned:
        return
    webs, seen, chosen, calls = Webs(module), set[object](), [], dict[ir.OpView, None]()
    for op, end, axis in _channels_first(module):
        if (_end(op, end), ()) not in seen:
            web = webs.around(_end(op, end), axis)
            seen.update(web.axes)
            if _is_worth_moving(web) and loading.start():
                chosen.append((op, end, axis))
                calls |= web.calls
    inline(calls)
    webs = Webs(module)
    for op, end, _ in chosen:
        layout = read_convolution(op)[1]
        web = webs.around(_end(op, end), (layout.input, layout.result)[end][-1])
        run.rewrote(
            op, f"its {('input', 'result')[end]} has the features last, as have the tensors up to the next layers"
        )
        move_features_last(web, webs.constants)


def _channels_first(module: ir.Module) -> Iterator[tuple[stablehlo.ConvolutionOp, int, int]]:
    """For each such input, 0, or result, 1: the op, that number, and the axis of the features."""
    for op in find_ops(module, stablehlo.ConvolutionOp):
        numbers = stablehlo.ConvDimensionNumbers(op.dimension_numbers)
        for end, axis in enumerate((numbers.input_feature_dimension, numbers.output_feature_dimension)):
            kind = _end(op, end).type
            if axis < kind.rank - 1 and not why_untouchable(op) and str(kind.element_type) in ("f32", "f64"):
                is_large = kind.shape[axis] >= _LEAST_FEATURES and math.prod(kind.shape) >= _LEAST_ELEMENTS
                if (
                    is_large
                    and math.prod(kind.shape[axis + 1 :]) > 1
                    and not read_convolution(op)[0].is_kernel_gradient
                ):
                    yield op, end, axis


def _end(op: stablehlo.ConvolutionOp, end: int) -> ir.Value:
    return op.result if end else op.lhs


def _is_worth_moving(web: Web) -> bool:
    return web.is_consistent and web.convolved >= _LEAST_RATIO * web.transposed
