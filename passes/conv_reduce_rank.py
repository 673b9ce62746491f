"""The pass `conv-reduce-rank`, which runs the planner only on ops with more dimensions than the platform takes."""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.passes.lib.conv.rewrite.read import find_conv_sites, spatial_rank
from hlopass.passes.lib.conv.search.choice import choose_form
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets import target_of


@register_pass("conv-reduce-rank", needs=["stablehlo.convolution"])
def reduce_rank(module: ir.Module, run: Run) -> None:
    """Rewrite every convolution of more than three spatial dimensions into ops that have at most three.

        y[a, b, c, d] = sum over s, t, u, v of x[a + s, b + t, c + u, d + v] k[s, t, u, v]
                      = sum over s of conv3d(x[a + s], k[s])[b, c, d]

    That sum is the simplest form. The planner of `conv-select-form` chooses among all of them, so in the default
    pipeline this pass finds work only if that one is skipped. An op that is still sharded keeps its sharded
    dimensions as dimensions of a convolution, so that XLA exchanges halos.

    Left alone: every op on TPU; dynamic shapes, quantized types and unknown attributes.
    """
    target = target_of(run)

    def is_too_high(op: stablehlo.ConvolutionOp) -> bool:
        return spatial_rank(op) > target.library_rank

    for site in find_conv_sites(module, run, target, is_too_high):
        choose_form(site, run).apply(site, run)
