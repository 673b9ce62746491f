"""The pass `conv-crop-input`, which works around an out-of-bounds read in the convolutions of XLA:CPU in JAX 0.10.

It moves the padding of the affected dimensions into a `pad` op, whose negative padding crops the input.
"""

from __future__ import annotations

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.op import read_convolution, why_untouchable
from hlopass.dialect_utils.ir.ops import find_ops
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets import target_of

# The first version of JAX that is known not to have the bug.
_FIXED_JAX_VERSION = (0, 12)


@register_pass("conv-crop-input", needs=["stablehlo.convolution"])
def crop_input(module: ir.Module, run: Run, *, only_gains: bool = False) -> None:
    """Take negative padding out of a convolution on CPU, where JAX 0.10 would read past the end of the input.

        conv(x, k, padding = [-2, 1])  ->  conv(pad(x, [-2, 1]), k, padding = [0, 0])

    The bug needs a dimension with negative low padding and positive high padding. With `only-gains`, as in the
    default pipeline, the pass does nothing from JAX 0.12 on.

    Left alone: every op on GPU and TPU; other paddings; a dimension with an input dilation; dynamic shapes, quantized
    types and unknown attributes.
    """
    if not target_of(run).may_misread_crops or (only_gains and jax.__version_info__ >= _FIXED_JAX_VERSION):
        return
    for op in find_ops(module, stablehlo.ConvolutionOp):
        if why_untouchable(op):
            continue
        conv, layout = read_convolution(op)
        # The affected spatial dimensions, each with its window.
        affected = {
            index: window
            for index, window in enumerate(conv.windows)
            if window.low < 0 < window.high and window.input_dilation == 1
        }
        # An empty result reads nothing.
        if not affected or not all(conv.result_shape):
            continue
        run.rewrote(op, "its input is cropped and padded first, as XLA:CPU of JAX 0.10 would read past its end")
        padding = np.array([(window.low, window.high) for window in conv.windows], np.int64)
        # `layout.input` has the axes of (batch, *spatial, feature). A width is (low, high, interior).
        widths = {layout.input[1 + index]: (window.low, window.high, 0) for index, window in affected.items()}
        padding[list(affected)] = 0
        with ir.InsertionPoint(op), op.location:
            op.operands[0] = Tensor(op.lhs).pad(widths).value
        op.attributes["padding"] = ir.DenseIntElementsAttr.get(padding)
