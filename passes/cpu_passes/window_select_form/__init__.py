from __future__ import annotations

import functools
import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import copy_frontend_attributes, find_ops, is_unused, replace_op
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.windows.build import PLANNED
from hlopass.dialect_utils.windows.read import Windowed, read
from hlopass.dialect_utils.windows.reducers import computed_in
from hlopass.passes.cpu_passes.window_select_form import slide
from hlopass.passes.cpu_passes.window_select_form.choice import Forms, WindowForm, local_forms, sharded_forms
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import TOO_SMALL, Cost, Profitability, Proposal
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets import target_of
from hlopass.passes.lib.targets.cpu import op_costs

# The counts of a longer axis would be a large constant.
_MOST_COUNTS = 100_000


@register_pass("window-select-form", needs=["stablehlo.reduce_window", "stablehlo.select_and_scatter"])
def select_form(module: ir.Module, run: Run) -> None:
    """Give pooling, its gradient, sliding windows and running sums a faster form on CPU.

        reduce_window           ->  a generated kernel; a large window as short ones, one dimension at a time
        reduce_window of ones   ->  a product of one count for each dimension
        a running sum           ->  a generated kernel
        select_and_scatter      ->  generated kernels, or masks of the chosen tap

    The reducer is +, *, max or min, and a pad of its identity before the op is planned as part of it. Ties and NaNs go
    where XLA sends them. Narrow floats are computed in float32. An op that is sharded only where it has no window runs
    on each shard. [windows.md](windows.md) describes the forms.

    Left alone: every op on GPU and TPU; any other reducer or initial value; an op that is too small to gain, or that
    XLA fuses with the ops before it; one that is sharded unevenly, or along a window, which is for `space-partition`;
    dynamic shapes.
    """
    if not target_of(run).rewrites_windows:
        return
    ops = find_ops(module, stablehlo.ReduceWindowOp, stablehlo.SelectAndScatterOp)
    if not (ops := [op for op in ops if PLANNED not in op.attributes]):
        return
    shardings, gate, choices = shared_shardings(module, run), Profitability(module, run), []
    for op in ops:
        sites = shardings.at_call_sites(op)
        is_local = bool(sites) and all(site.is_local for site in sites)
        if isinstance(found := read(op, gate.constants, absorb=is_local), str):
            run.left_alone(op, found)
        elif not found.windows:
            run.left_alone(op, TOO_SMALL)
        elif _counts_ones(found, gate):
            form = WindowForm("a product of counts", functools.partial(_counts, found))
            choices.append(
                [
                    Proposal(
                        op,
                        form.words,
                        Cost(op_costs.stock_slide(found.windows, found.reducer, found.dtype.name)),
                        Cost(0),
                        functools.partial(_replace, found, form, run),
                        0,
                    )
                ]
            )
        elif _is_in_library(found) and gate.storage.is_convolved_at_once(op.operands[0]):
            # The convolution was left to XLA for the sake of this fusion, which makes it faster.
            run.left_alone(op, "XLA fuses it with the convolution before it")
        elif isinstance(
            forms := local_forms(found, run) if is_local else sharded_forms(found, sites, shardings, module, run), str
        ):
            run.left_alone(op, forms)
        elif not forms.forms:
            run.left_alone(op, "no form is expected to be clearly faster")
        else:
            choices.append([_offer(found, form, forms, gate, run) for form in forms.forms])
    gate.decide(choices)


def _counts_ones(found: Windowed, gate: Profitability) -> bool:
    is_short = max(w.output for w in found.windows) < _MOST_COUNTS
    return found.reducer == "add" and is_short and gate.constants.uniform(found.source) == 1


def _is_in_library(found: Windowed) -> bool:
    is_pool = isinstance(found.ops[0], stablehlo.ReduceWindowOp)
    return is_pool and op_costs.is_in_library(found.windows, found.reducer, found.dtype.name)


def _counts(found: Windowed, ones: Tensor) -> Tensor:
    return slide.counts(found.windows, ones.element_type)


def _offer(found: Windowed, form: WindowForm, forms: Forms, gate: Profitability, run: Run) -> Proposal:
    op, element_type = found.ops[0], found.source.type.element_type
    stored = [found.source, *list(op.operands)[1:-1], found.ops[-1].result]
    stock = Cost(forms.stock_seconds, stored)
    if _is_in_library(found):
        stock = Cost(forms.stock_seconds, gate.storage.read_by_library(op.operands[0]))
    is_copied = _operand_type(element_type, form, run) != element_type
    copied = sum(math.prod(value.type.shape) for value in stored) // forms.shards * is_copied
    scratch = (form.scratch + copied) * computed_in(element_type).bytes
    ours = Cost(form.seconds + 2 * copied * op_costs.ELEMENT_SECONDS, stored, scratch)
    code = op.operation.name, found.reducer, found.windows, element_type
    build = functools.partial(_replace, found, form, run)
    return Proposal(op, form.words, stock, ours, build, form.kernels, code, forms.shards)


def _operand_type(element_type: ir.Type, form: WindowForm, run: Run) -> ir.Type:
    """Kernels read and write narrow floats as they are."""
    # Only float16 is worth loading LLVM for, to ask about the CPU.
    name = str(element_type) if form.kernels else ""
    is_direct = name == "bf16" or (name == "f16" and Machine.for_width(run._context.vector_bits).can_load(name))
    return element_type if is_direct else computed_in(element_type).to_ir()


def _replace(found: Windowed, form: WindowForm, run: Run) -> None:
    op, *after = found.ops
    operands, element_type = [found.source, *list(op.operands)[1:-1]], op.result.type.element_type
    with ir.InsertionPoint(op), op.location:
        given = (Tensor(operand).convert(_operand_type(element_type, form, run)) for operand in operands)
        y = form.build(*given).convert(element_type)
        copy_frontend_attributes(op, y.value, operands)
    replace_op(found.ops[-1], y.value)
    for dead in [*[op] * len(after), found.pad]:
        if dead and is_unused(dead):
            dead.erase()
