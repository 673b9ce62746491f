"""The pass `conv-select-form`, which runs the planner of `passes/lib/conv/` on every convolution."""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.passes.lib.conv.rewrite.read import find_conv_sites
from hlopass.passes.lib.conv.search.choice import choose_form, force_form, is_unplanned
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets import target_of


@register_pass("conv-select-form", needs=["stablehlo.convolution"])
def select_form(module: ir.Module, run: Run, *, form: str | None = None) -> None:
    """Give each convolution the fastest equivalent form that the platform can run.

        conv(x, k)  ->  data movement around a library convolution, a matmul or shifted multiply-adds;
                        on this process's CPU, a generated kernel

    The forms are described in [convolutions.md](convolutions.md). A cost model for the platform chooses among them,
    within `memory_limit`. With `tune=True` the best few, and the op itself, are timed on the device. An interior pad
    before the op, or a strided slice after it, is planned as part of it.

    With `form`, as in `form="shifted multiply-adds"`, every op gets the best form whose name contains that text,
    whether or not it is expected to gain. Both the name in remarks and the name in tuning files count. A test can so be
    independent of a cost model's weights.

    Left alone: an op that is already fast, or that no form is expected to beat clearly; on GPU, kinds of op for which
    no gain has been measured; on TPU, every op unless `tune=True` times a faster form; a sharded op that the platform
    can run; dynamic shapes, quantized types and unknown attributes.
    """
    for site in find_conv_sites(module, run, target_of(run), is_unplanned):
        choice = choose_form(site, run) if form is None else force_form(site, form)
        choice.apply(site, run)
