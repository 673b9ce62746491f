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

# The first version of JAX that is known not to have the fault.
_MENDED_JAX = 0, 12


@register_pass("conv-crop-input", needs=["stablehlo.convolution"])
def crop_input(module: ir.Module, run: Run, *, only_gains: bool = False) -> None:
    """Take negative padding out of a convolution on CPU, where JAX 0.10 would read past the end of the input.

        conv(x, k, padding = [-2, 1])  ->  conv(pad(x, [-2, 1]), k, padding = [0, 0])

    The fault needs a dimension with negative low padding and positive high padding. With `only-gains`, as in the
    default pipeline, the pass does nothing from JAX 0.12 on.

    Left alone: every op on GPU and TPU; other paddings; a dimension with an input dilation; dynamic shapes, quantized
    types and unknown attributes.
    """
    if not target_of(run).may_misread_crops or (only_gains and jax.__version_info__ >= _MENDED_JAX):
        return
    for op in find_ops(module, stablehlo.ConvolutionOp):
        if why_untouchable(op):
            continue
        conv, layout = read_convolution(op)
        faulty = [index for index, w in enumerate(conv.windows) if w.low < 0 < w.high and w.input_dilation == 1]
        if not faulty or not all(conv.result_shape):
            continue
        run.rewrote(op, "its input is cropped and padded first, as XLA:CPU of JAX 0.10 would read past its end")
        padding = np.array([(window.low, window.high) for window in conv.windows], np.int64)
        # The input's axes are listed with the batch first, so spatial dimension 0 comes second.
        widths = {layout.input[1 + index]: (conv.windows[index].low, conv.windows[index].high, 0) for index in faulty}
        padding[faulty] = 0
        with ir.InsertionPoint(op), op.location:
            op.operands[0] = Tensor(op.lhs).pad(widths).value
        op.attributes["padding"] = ir.DenseIntElementsAttr.get(padding)
