"""The pass `resize-select-form`, which computes `jax.image.resize` and its gradient as a stencil on CPU.

`read.py` finds the resizes. This file lists the forms of each, and proposes them to the profitability check, which
builds the first that pays.

A resize has one *step* for each axis that it changes. A step's weights are a *band* (`dialect_utils/indexing/band.py`):
a constant matrix that is zero except near its diagonal. A *fence* (`passes/lib/targets/cpu/fences.py`) is a call that
XLA:CPU cannot fuse across.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.band import BandedMatrix
from hlopass.dialect_utils.ir.dead_code import replace_values
from hlopass.dialect_utils.ir.ops import copy_frontend_attributes, find_ops, is_op
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu_passes.resize_select_form.read import Resize, find_matmul_resizes, read_nearest_resize
from hlopass.passes.lib.cpu.fusion.tensor_types import compute_dtype_for, dtype_of
from hlopass.passes.lib.cpu.kernels.resize import ResizeKernel, band_footprint
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets import target_of
from hlopass.passes.lib.targets.cpu import op_costs
from hlopass.passes.lib.targets.cpu.fences import Fences

# The most seconds that any form can save for each element. An op for which even that is negligible is not analysed.
_MAX_SAVING_PER_ELEMENT = 5e-9


class _ResizeForm(NamedTuple):
    """One way to compute a resize, one axis after the other."""

    description: str
    """What the remark calls this form."""
    seconds: float
    """The estimated time for all axes, without the final transpose."""
    build_step: Callable[[Tensor, int, BandedMatrix], Tensor]
    """Builds the resize of a tensor along one axis, with the weights of a band."""
    kernel_calls: int = 0
    """How many calls to generated kernels it makes."""


@register_pass("resize-select-form", needs=["stablehlo.dot_general", "stablehlo.gather", "stablehlo.scatter"])
def select_form(module: ir.Module, run: Run) -> None:
    """Compute `jax.image.resize` by whole factors, and its gradient, as a stencil on CPU.

        transpose(dot(dot(x, rows), columns))  ->  a weighted sum of neighbours along each axis, in x's own layout
        gather(x, [0, 0, 1, 1, ...])           ->  reshape(broadcast(x)); the gradient's scatter becomes a stencil

    JAX multiplies by a full matrix for each axis, although most of its weights are zero, and then transposes. The
    stencil is a generated kernel, or else shifted multiply-adds in StableHLO. A NaN then reaches only the elements near
    it, and not the whole image.

    Left alone: every op on GPU and TPU; a factor that is not whole, or is over 32; Lanczos resampling; a resize that is
    small or sharded, or for which XLA's own code is as fast.
    """
    if not target_of(run).rewrites_windows:
        return
    profitability = Profitability(module, run)
    fences = Fences(module)
    # One resize may be the source of another, so results are only replaced once all forms have been built.
    replacements: dict[ir.Value, ir.Value] = {}

    def is_large(op: ir.OpView, element_count: int) -> bool:
        return not profitability.is_negligible(op, _MAX_SAVING_PER_ELEMENT * element_count)

    def build(resize: Resize, form: _ResizeForm) -> None:
        """Build `form` before the last op of `resize`, and record its result as the replacement."""
        op = resize.ops[-1]
        with ir.InsertionPoint(op), op.location:
            y = Tensor(resize.source)
            for axis, band in resize.bands:
                y = form.build_step(y, axis, band)
            value = y.transpose(resize.order).value
            copy_frontend_attributes(op, value, [resize.source])
            # XLA would fuse the data movement of a StableHLO form into one slow loop, unless fences keep it apart.
            replacements[resize.result] = value if form.kernel_calls else fences.add(value, [resize.source])

    def propose(resize: Resize, form: _ResizeForm) -> Proposal:
        """Describe `form` to the profitability check, beside XLA's own code."""
        seconds = form.seconds
        if resize.order != sorted(resize.order):
            seconds += op_costs.transposing(math.prod(resize.result.type.shape))
        stored = [resize.source, resize.result]
        stock = Cost(_stock_seconds(resize), stored)
        ours = Cost(seconds, stored)
        # Resizes with the same key share their kernels, which are compiled once.
        kernel_key = resize.source.type, resize.result.type
        build_form = functools.partial(build, resize, form)
        return Proposal(
            resize.ops[-1], form.description, stock, ours, build_form, kernels=form.kernel_calls, code=kernel_key
        )

    resizes = find_matmul_resizes(module, profitability.constants, is_large)
    for op in find_ops(module, stablehlo.GatherOp, stablehlo.ScatterOp):
        if resize := read_nearest_resize(op, profitability.constants, is_large):
            resizes.append(resize)
    local = [resize for resize in resizes if all(map(shared_shardings(module, run).is_local, resize.ops))]
    profitability.decide([[propose(resize, form) for form in _list_forms(resize, run)] for resize in local])
    replace_values(replacements)


def _step_sizes(resize: Resize) -> list[op_costs.AxisResize]:
    """Return the sizes and the tap count of each step of `resize`, as the cost model takes them."""
    sizes = []
    for outer, band, inner in resize.steps():
        input_size, output_size = band.sizes
        taps, _ = band_footprint(band)
        sizes.append(op_costs.AxisResize(outer, input_size, output_size, inner, taps))
    return sizes


def _stock_seconds(resize: Resize) -> float:
    """Estimate the time of XLA's own code for `resize`: a gather, a scatter, or a matrix product for each axis."""
    steps = _step_sizes(resize)
    if is_op(resize.ops[0], stablehlo.GatherOp):
        # A gather repeats along one axis, so there is just one step.
        return op_costs.stock_repeat(*steps)
    if is_op(resize.ops[0], stablehlo.ScatterOp):
        return sum(map(op_costs.stock_repeat_gradient, steps))
    return sum(map(op_costs.stock_resize, steps))


def _list_forms(resize: Resize, run: Run) -> list[_ResizeForm]:
    """Return the forms that can compute `resize`, fastest first."""
    steps = _step_sizes(resize)
    if is_op(resize.ops[0], stablehlo.GatherOp):
        return [_ResizeForm("a broadcast", op_costs.broadcast_repeat(*steps), _build_repeat)]
    forms = [
        _ResizeForm(
            "shifted multiply-adds", op_costs.shifted_sum_resize(steps), lambda x, axis, band: band.apply(x, axis)
        )
    ]

    # A kernel must either compute in the source's type, or be able to convert that type as it loads it.
    dtype = dtype_of(resize.source)
    machine = Machine.for_width(run._context.vector_bits) if target_of(run).is_native else None
    if machine and (dtype == compute_dtype_for(dtype) or machine.can_load(dtype)):
        build_step = functools.partial(_build_kernel_call, compute_dtype_for(dtype), machine.bits)
        seconds = sum(map(op_costs.kernel_resize, steps))
        forms.append(_ResizeForm("a generated kernel for each axis", seconds, build_step, kernel_calls=len(steps)))
    return sorted(forms, key=lambda form: form.seconds)


def _build_repeat(x: Tensor, axis: int, band: BandedMatrix) -> Tensor:
    """Repeat each element of `x` along `axis`, by broadcasting to a new axis after it and merging the two."""
    input_size, output_size = band.sizes
    repeated = x.with_axis(axis + 1, output_size // input_size)
    return repeated.reshape([*x.shape[:axis], output_size, *x.shape[axis + 1 :]])


def _build_kernel_call(dtype: str, bits: int, x: Tensor, axis: int, band: BandedMatrix) -> Tensor:
    """Resize `x` along `axis` with a generated kernel, which computes in `dtype` with vectors of `bits` bits."""
    before = x.shape[:axis]
    after = x.shape[axis + 1 :]
    input_size, output_size = band.sizes
    taps, shift = band_footprint(band)
    kernel = ResizeKernel(dtype, bits, math.prod(before), input_size, output_size, math.prod(after), taps, shift)
    return kernel.call([x, Tensor.constant(kernel.weights(band))], [*before, output_size, *after], x.element_type)
