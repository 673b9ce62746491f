from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.indexing.band import Band
from hlopass.dialect_utils.ir.calls import replace_values
from hlopass.dialect_utils.ir.ops import copy_frontend_attributes, find_ops, is_op
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.cpu_passes.resize_select_form.read import Resize, nearest, products
from hlopass.passes.lib.cpu.fusion.tensor_types import compute_dtype_for, dtype_of
from hlopass.passes.lib.cpu.kernels.resize import ResizeKernel, reach_of
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import Cost, Profitability, Proposal
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets import target_of
from hlopass.passes.lib.targets.cpu import op_costs
from hlopass.passes.lib.targets.cpu.fences import Fences

# That a form can save for each element.
_MOST_SECONDS = 5e-9


class _Form(NamedTuple):
    words: str
    seconds: float
    step: Callable[[Tensor, int, Band], Tensor]
    kernels: int = 0


@register_pass("resize-select-form", needs=["stablehlo.dot_general", "stablehlo.gather", "stablehlo.scatter"])
def select_form(module: ir.Module, run: Run) -> None:
    """Compute `jax.image.resize` by whole factors, and its gradient, as the stencil that it is, on CPU.

        transpose(dot(dot(x, rows), columns))  ->  a weighted sum of neighbours along each axis, in x's own layout
        gather(x, [0, 0, 1, 1, ...])           ->  reshape(broadcast(x)); the gradient's scatter is a stencil too

    JAX multiplies by a whole matrix for each axis, and transposes. The stencil is a generated kernel, or else shifted
    multiply-adds in plain StableHLO. A NaN then reaches only the cells near it, and not the whole image.

    Left alone: every op on GPU and TPU; a factor that is not whole, or is over 32; Lanczos kernels; a resize that is
    small or sharded, or that XLA makes as fast.
    """
    if not target_of(run).rewrites_windows:
        return
    gate, fences, replaced = Profitability(module, run), Fences(module), dict[ir.Value, ir.Value]()

    def is_large(op: ir.OpView, count: int) -> bool:
        return not gate.is_negligible(op, _MOST_SECONDS * count)

    def build(resize: Resize, form: _Form) -> None:
        with ir.InsertionPoint(op := resize.ops[-1]), op.location:
            y = functools.reduce(lambda x, step: form.step(x, *step), resize.bands, Tensor(resize.source))
            copy_frontend_attributes(op, value := y.transpose(resize.order).value, [resize.source])
            replaced[resize.result] = value if form.kernels else fences.add(value, [resize.source])

    def offer(resize: Resize, form: _Form) -> Proposal:
        stored, code = [resize.source, resize.result], (resize.source.type, resize.result.type)
        moving = op_costs.transposing(math.prod(resize.result.type.shape)) * (resize.order != sorted(resize.order))
        ways = Cost(_stock_seconds(resize), stored), Cost(form.seconds + moving, stored)
        return Proposal(resize.ops[-1], form.words, *ways, functools.partial(build, resize, form), form.kernels, code)

    indexed = (
        nearest(op, gate.constants, is_large) for op in find_ops(module, stablehlo.GatherOp, stablehlo.ScatterOp)
    )
    resizes = [*products(module, gate.constants, is_large), *filter(None, indexed)]
    local = [resize for resize in resizes if all(map(shared_shardings(module, run).is_local, resize.ops))]
    gate.decide([[offer(resize, form) for form in _forms(resize, run)] for resize in local])
    replace_values(replaced)


def _sizes(resize: Resize) -> list[op_costs.Resizing]:
    return [op_costs.Resizing(outer, *band.sizes, inner, reach_of(band)[0]) for outer, band, inner in resize.steps()]


def _stock_seconds(resize: Resize) -> float:
    if is_op(resize.ops[0], stablehlo.GatherOp):
        return op_costs.stock_repeat(*_sizes(resize))
    return sum(
        map(
            op_costs.stock_unrepeat if is_op(resize.ops[0], stablehlo.ScatterOp) else op_costs.stock_resize,
            _sizes(resize),
        )
    )


def _forms(resize: Resize, run: Run) -> list[_Form]:
    """The fastest first."""
    sizes, number = _sizes(resize), dtype_of(resize.source)
    if is_op(resize.ops[0], stablehlo.GatherOp):
        return [_Form("a broadcast", op_costs.broadcast_repeat(*sizes), _repeated)]
    forms = [_Form("shifted multiply-adds", op_costs.shifts_resize(sizes), lambda x, axis, band: band.apply(x, axis))]
    machine = Machine.of(run._context.vector_bits) if target_of(run).is_native else None
    if machine and (number == compute_dtype_for(number) or machine.loads(number)):
        step = functools.partial(_by_kernel, compute_dtype_for(number), machine.bits)
        forms.append(
            _Form("a generated kernel for each axis", sum(map(op_costs.kernel_resize, sizes)), step, len(sizes))
        )
    return sorted(forms, key=lambda form: form.seconds)


def _repeated(x: Tensor, axis: int, band: Band) -> Tensor:
    size, length = band.sizes
    return x.with_axis(axis + 1, length // size).reshape([*x.shape[:axis], length, *x.shape[axis + 1 :]])


def _by_kernel(number: str, bits: int, x: Tensor, axis: int, band: Band) -> Tensor:
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    kernel = ResizeKernel(number, bits, math.prod(before), *band.sizes, math.prod(after), *reach_of(band))
    return kernel.call([x, Tensor.constant(kernel.weights(band))], [*before, band.sizes[1], *after], x.element_type)
