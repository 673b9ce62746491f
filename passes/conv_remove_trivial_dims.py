"""The pass `conv-remove-trivial-dims`, which applies the planner's `DropDimension` transform with no cost model.

What is left is an ordinary convolution in the op's own layout, which `conv-select-form` may go on to plan. A *site*
is a convolution op together with what the planner has read of it (`lib/conv/rewrite/site.py`). In an order of axes, `n`
is the batch and `g` the groups.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.conv.op import build_convolution, read_convolution, why_untouchable
from hlopass.dialect_utils.conv.roles import keep_role
from hlopass.dialect_utils.tensor.named import NamedTensor
from hlopass.passes.lib.conv.forms.form import Form
from hlopass.passes.lib.conv.forms.lowerings.base import Zeros, precision_config
from hlopass.passes.lib.conv.forms.lowerings.products import crop_input
from hlopass.passes.lib.conv.forms.transforms.base import apply_transforms
from hlopass.passes.lib.conv.forms.transforms.drop import is_all_zeros, trivial_dimensions
from hlopass.passes.lib.conv.problem.task import Problem, op_axes
from hlopass.passes.lib.conv.rewrite.read import find_conv_sites
from hlopass.passes.lib.conv.rewrite.site import ConvSite
from hlopass.passes.lib.conv.search.choice import is_unplanned
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run
from hlopass.passes.lib.targets import target_of


@register_pass("conv-remove-trivial-dims", needs=["stablehlo.convolution"])
def remove_trivial_dims(module: ir.Module, run: Run, *, only_gains: bool = False) -> None:
    """Remove the spatial dimensions that do no work, at any rank and in any layout.

        size 1, no padding   the dimension is reshaped away
        size 1, padded       the taps that meet the input are sliced out, and join the output features
        window 1             the dimension joins the batch
        output size 1        the dimension joins the input features
        parallel             the dimension joins the groups

    The other dimensions keep their order and their windows. A convolution that reads only padding becomes zeros.

    With `only-gains`, as in the default pipeline, the pass acts only where XLA is known to be slow: on an op with
    more than three spatial dimensions, and on CPU and CUDA on one with a parallel dimension.

    Left alone: an op that is still sharded; dynamic shapes, quantized types and unknown attributes.
    """
    target = target_of(run)

    def is_slow(op: stablehlo.ConvolutionOp) -> bool:
        if not is_unplanned(op) or why_untouchable(op):
            return False
        conv, _ = read_convolution(op)
        return target.is_slow_with_trivial_dimensions(conv)

    for site in find_conv_sites(module, run, target, is_slow if only_gains else is_unplanned, absorb=False):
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
            site.replace(
                apply_transforms(drops, problem, functools.partial(_build_reduced_op, site), site.task.result_type)
            )


def _build_reduced_op(site: ConvSite, problem: Problem, x: NamedTensor, kernel: NamedTensor) -> NamedTensor:
    """Build the convolution that is left once the trivial dimensions are gone, with the original op's result dtype."""
    if site.target.wants_batch_groups(problem.conv):
        # Move the groups to just before the batch, which `Problem.layout` reads as batch groups.
        order = [name for name in problem.input_order if name != "g"]
        order.insert(order.index("n"), "g")
        problem = replace(problem, input_order=tuple(order))
    windows = problem.conv.windows
    layout = problem.layout()
    x_axes, kernel_axes, _ = op_axes(layout)
    # XLA:CPU can read out of bounds with negative padding, so `crop_input` turns that into a slice of the input.
    cropped_windows = tuple(cropped for _, cropped in (window.cropped() for window in windows))
    y = build_convolution(
        replace(problem.conv, windows=cropped_windows),
        layout,
        crop_input(x, dict(enumerate(windows))).flatten(x_axes),
        kernel.flatten(kernel_axes),
        site.op.result.type.element_type,
        precision_config(site.target.precision(site.task)),
    )
    keep_role(site.op, y.value.owner)
    return NamedTensor(y, problem.shape(problem.result_order))
