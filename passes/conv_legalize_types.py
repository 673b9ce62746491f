"""The pass `conv-legalize-types`, which runs the planner only on ops that the platform's library refuses."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.op import read_convolution, why_untouchable
from hlopass.passes.lib.conv.rewrite.read import find_conv_sites, task_for
from hlopass.passes.lib.conv.search.choice import choose_form
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets import target_of


@register_pass("conv-legalize-types", needs=["stablehlo.convolution"])
def legalize_types(module: ir.Module, run: Run) -> None:
    """Rewrite the convolutions for which a GPU's library has no algorithm.

        conv(x, k) on integers  ->  im2col and a matmul, or shifted multiply-adds

    Integer and boolean results are exact, and wrap as they do on CPU. Sums are taken in float32 where no sum can
    pass 2**24, and else in integers of 32 or 64 bits. Floats of fewer than 16 bits are computed in float32. Complex
    numbers, and float64 on ROCm, become matmuls. A reversed window gets a reversed kernel, and a tensor of
    2**31 elements or more is computed in tiles. The planner of `conv-select-form` chooses the form, so in the default
    pipeline this pass finds work only if that one is skipped.

    Left alone: every op on CPU and TPU; an 8-bit op that XLA gives to cuDNN; a window that is reversed on both of two
    dimensions; dynamic shapes, quantized types and unknown attributes.
    """
    target = target_of(run)

    def is_refused(op: stablehlo.ConvolutionOp) -> bool:
        return not why_untouchable(op) and target.why_refused(task_for(*read_convolution(op), op, run)) is not None

    for site in find_conv_sites(module, run, target, is_refused):
        # The site's task also knows the op's neighbours, with which the library may take it after all.
        if target.why_refused(site.task):
            choose_form(site, run).apply(site, run)
