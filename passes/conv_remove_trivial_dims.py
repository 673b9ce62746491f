from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils._convolution_op import build_convolution, read_convolution, why_untouchable
from hlopass.dialect_utils._named import Named
from hlopass.passes.forms.choice import is_unplanned
from hlopass.passes.forms.drop import Drop, is_all_zeros, trivial_dimensions
from hlopass.passes.forms.ending import Zeros
from hlopass.passes.forms.form import Form
from hlopass.passes.forms.platforms import LIBRARY_RANK, is_measured
from hlopass.passes.forms.problem import Convolve, Problem, op_axes
from hlopass.passes.forms.products import crop
from hlopass.passes.forms.site import Site, sites
from hlopass.passes.registry import register_pass
from hlopass.passes.run import Run


@register_pass("conv-remove-trivial-dims", needs=["stablehlo.convolution"])
def remove_trivial_dims(module: ir.Module, run: Run, *, only_gains: bool = False) -> None:
    """Remove the spatial dimensions that do no work, at any rank and in any layout.

        size 1, no padding   the dimension is reshaped away
        size 1, padded       the taps that meet the input are sliced out, and join the output features
        window 1             the dimension joins the batch
        output size 1        the dimension joins the input features
        parallel             the dimension joins the groups

    The other dimensions keep their order and their windows. A convolution that reads only padding becomes zeros.

    With `only-gains`, as in the default pipeline, the pass acts only where XLA is known to be slow: on CPU and GPU,
    on an op with more than three spatial dimensions or with a parallel one.

    Left alone: an op that is still sharded; dynamic shapes, quantized types and unknown attributes.
    """
    if only_gains and not is_measured(run.platform):
        return
    for site in sites(module, run, _is_slow_in_xla if only_gains else is_unplanned, absorb=False):
        problem = site.task.problem
        drops = trivial_dimensions(problem)
        if not drops:
            continue
        if site.task.sharded:
            run.left_alone(site.op, "it is sharded, and merging dimensions could make the partitioner gather it")
        elif is_all_zeros(problem):
            run.rewrote(site.op, str(Zeros()))
            site.rewrite(Form((), Zeros()))
        else:
            run.rewrote(site.op, "; ".join(map(str, drops)))
            site.replace(_after_drops(site, problem, drops))


def _is_slow_in_xla(op: stablehlo.ConvolutionOp) -> bool:
    if not is_unplanned(op) or why_untouchable(op):
        return False
    conv, _ = read_convolution(op)
    return conv.rank > LIBRARY_RANK or any(window.parallel() for window in conv.windows)


def _after_drops(site: Site, problem: Problem, drops: Sequence[Drop]) -> Convolve:
    def build(x: Named, kernel: Named) -> Named:
        if drops:
            return drops[0].build(problem, x, kernel, _after_drops(site, drops[0].inner(problem), drops[1:]))
        windows, layout = problem.conv.windows, problem.layout()
        x_axes, kernel_axes, _ = op_axes(layout)
        y = build_convolution(
            replace(problem.conv, windows=tuple(window.cropped()[1] for window in windows)),
            layout,
            crop(x, dict(enumerate(windows))).flatten(x_axes),
            kernel.flatten(kernel_axes),
            site.op.result.type.element_type,
            site.op.precision_config,
        )
        return Named(y, problem.shape(problem.result_order))

    return Convolve(build, site.task.result_type)
