"""The pass `window-select-form`, which gives `reduce_window` and `select_and_scatter` ops a faster form on CPU.

This file reads each op, and proposes its forms to the profitability check, which builds the first that pays. The
others, in reading order:

    choice.py               which forms an op may take, and what they cost
    reduce_window.py        building the forms of pooling and sliding windows
    select_and_scatter.py   building the forms of the gradient of max or min pooling

An op is read as a `WindowedOp` (`dialect_utils/windows/read.py`). Its `ops[0]` is the op itself, and its `ops[-1]`
gives the result: that is the op again, or a slice after it that was absorbed together with a `pad` before it.
"""

from __future__ import annotations

import functools
import math

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import copy_frontend_attributes, find_ops, is_unused, replace_op
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.windows.build import PLANNED
from hlopass.dialect_utils.windows.read import WindowedOp, read_windowed_op
from hlopass.dialect_utils.windows.reducers import accumulation_dtype
from hlopass.passes.cpu_passes.window_select_form import reduce_window
from hlopass.passes.cpu_passes.window_select_form.choice import WindowCandidates, WindowForm, local_forms, sharded_forms
from hlopass.passes.lib.cpu.machine import Machine
from hlopass.passes.lib.cpu.profitability import TOO_SMALL, Cost, Profitability, Proposal
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets import target_of
from hlopass.passes.lib.targets.cpu import op_costs

# The divisor of a mean holds a constant with one count for each output of an axis. From this many, that is too large.
_MAX_COUNTS = 100_000


@register_pass("window-select-form", needs=["stablehlo.reduce_window", "stablehlo.select_and_scatter"])
def select_form(module: ir.Module, run: Run) -> None:
    """Give pooling, its gradient, sliding windows and running sums a faster form on CPU.

        reduce_window           ->  a generated kernel; a large window as short ones, one dimension at a time
        reduce_window of ones   ->  a product of one count for each dimension (the divisor of a mean)
        cumsum and its kin      ->  a generated kernel
        select_and_scatter      ->  generated kernels, or masks of the tap that each window chose

    The reducer must be +, *, max or min. If a `pad` before the op pads with the reducer's identity, it becomes part of
    the form. Ties and NaNs are treated as XLA treats them, and 16-bit floats are computed in float32. An op that is
    sharded only along dimensions without a window runs on each shard. [windows.md](windows.md) describes the forms.

    Left alone: every op on GPU and TPU; any other reducer, or an initial value that is not its identity; an op that is
    too small to gain, or that XLA fuses with the ops before it; an op that is sharded unevenly; one that is sharded
    along a window, which is the job of `space-partition`; dynamic shapes.
    """
    if not target_of(run).rewrites_windows:
        return
    ops = find_ops(module, stablehlo.ReduceWindowOp, stablehlo.SelectAndScatterOp)
    # An op with this mark is itself part of a form that was chosen earlier.
    ops = [op for op in ops if PLANNED not in op.attributes]
    if not ops:
        return
    shardings = shared_shardings(module, run)
    profitability = Profitability(module, run)
    proposals_per_op = []
    for op in ops:
        proposals = _propose_forms(op, module, shardings, profitability, run)
        if isinstance(proposals, str):
            run.left_alone(op, proposals)
        else:
            proposals_per_op.append(proposals)
    profitability.decide(proposals_per_op)


def _propose_forms(
    op: ir.OpView, module: ir.Module, shardings: ModuleShardings, profitability: Profitability, run: Run
) -> list[Proposal] | str:
    """Return a proposal for each form of `op`, best first, or the reason why it is left alone."""
    call_sites = shardings.at_call_sites(op)
    # A local op is sharded at none of the calls of its function, so each device runs it on the shapes in the IR.
    is_local = bool(call_sites) and all(site.is_local for site in call_sites)
    windowed = read_windowed_op(op, profitability.constants, absorb=is_local)
    if isinstance(windowed, str):
        return windowed
    if not windowed.windows:  # It reduces a scalar.
        return TOO_SMALL
    if _is_sum_of_ones(windowed, profitability):
        return [_propose_counts(windowed, run)]
    if _runs_in_xla_library(windowed) and profitability.storage.has_fused_convolution(op.operands[0]):
        # The convolution was left to XLA for the sake of this fusion, which makes it faster.
        return "XLA fuses it with the convolution before it"
    candidates = local_forms(windowed, run) if is_local else sharded_forms(windowed, call_sites, shardings, module, run)
    if isinstance(candidates, str):
        return candidates
    if not candidates.forms:
        return "no form is expected to be clearly faster"
    return [_propose(windowed, form, candidates, profitability, run) for form in candidates.forms]


def _is_sum_of_ones(windowed: WindowedOp, profitability: Profitability) -> bool:
    """Return whether the op only counts the elements in each window, as for a mean, with no axis too long."""
    is_short = max(w.output for w in windowed.windows) < _MAX_COUNTS
    return windowed.reducer == "add" and is_short and profitability.constants.uniform(windowed.source) == 1


def _runs_in_xla_library(windowed: WindowedOp) -> bool:
    """Return whether XLA:CPU hands the op to its library, which is fast and also takes in the arithmetic before it."""
    is_reduce_window = isinstance(windowed.ops[0], stablehlo.ReduceWindowOp)
    return is_reduce_window and op_costs.is_in_library(windowed.windows, windowed.reducer, windowed.dtype.name)


def _propose_counts(windowed: WindowedOp, run: Run) -> Proposal:
    """Propose to replace a sum of ones with a product of constants, which is taken to cost nothing."""

    def build_counts(ones: Tensor) -> Tensor:
        return reduce_window.build_window_counts(windowed.windows, ones.element_type)

    form = WindowForm("a product of counts", build_counts)
    stock = Cost(op_costs.stock_reduce_window(windowed.windows, windowed.reducer, windowed.dtype.name))
    build = functools.partial(_replace_with_form, windowed, form, run)
    return Proposal(windowed.ops[0], form.description, stock, Cost(0), build, form.kernel_calls)


def _propose(
    windowed: WindowedOp, form: WindowForm, candidates: WindowCandidates, profitability: Profitability, run: Run
) -> Proposal:
    """Describe one of the `candidates` to the profitability check: its time and memory, and those of XLA's code."""
    op = windowed.ops[0]
    element_type = windowed.source.type.element_type
    # These values must be in buffers, so XLA cannot fuse them away. Its library needs only the inputs of the arithmetic
    # that it takes in.
    stored = [*_tensor_operands(windowed), windowed.ops[-1].result]
    if _runs_in_xla_library(windowed):
        stock = Cost(candidates.stock_seconds, profitability.storage.reduction_inputs(op.operands[0]))
    else:
        stock = Cost(candidates.stock_seconds, stored)

    # A form that cannot take 16-bit floats needs a float32 copy of each operand and of the result.
    converted_elements = 0
    if _operand_type(element_type, form, run) != element_type:
        converted_elements = sum(math.prod(value.type.shape) for value in stored) // candidates.shards
    scratch_bytes = (form.scratch_elements + converted_elements) * accumulation_dtype(element_type).bytes
    # A conversion reads each element and writes it.
    conversion_seconds = 2 * converted_elements * op_costs.ELEMENT_SECONDS
    ours = Cost(form.seconds + conversion_seconds, stored, scratch_bytes)

    # Ops with the same key share their kernels, which are compiled once.
    kernel_key = op.operation.name, windowed.reducer, windowed.windows, element_type
    build = functools.partial(_replace_with_form, windowed, form, run)
    return Proposal(op, form.description, stock, ours, build, form.kernel_calls, kernel_key, candidates.shards)


def _tensor_operands(windowed: WindowedOp) -> list[ir.Value]:
    """Return what a form is built from: the source, and for a `select_and_scatter` also the gradient."""
    # `source` stands in for the op's first operand, which may be an absorbed pad.
    _operand, *gradient, _initial_value = windowed.ops[0].operands
    return [windowed.source, *gradient]


def _operand_type(element_type: ir.Type, form: WindowForm, run: Run) -> ir.Type:
    """Return the element type in which `form` takes operands of `element_type`.

    Generated kernels read and write bfloat16 as it is, and float16 too if the CPU can convert it. For any other form,
    16-bit floats are converted to float32 first.
    """
    name = str(element_type)
    # Asking about the CPU loads LLVM, so it is done last, and only for float16.
    if form.kernel_calls and (
        name == "bf16" or (name == "f16" and Machine.for_width(run._context.vector_bits).can_load(name))
    ):
        return element_type
    return accumulation_dtype(element_type).to_ir()


def _replace_with_form(windowed: WindowedOp, form: WindowForm, run: Run) -> None:
    """Build `form` in place of the op, and erase the op together with the pad and the slice that it absorbed."""
    op = windowed.ops[0]
    operands = _tensor_operands(windowed)
    element_type = op.result.type.element_type
    with ir.InsertionPoint(op), op.location:
        operand_type = _operand_type(element_type, form, run)
        y = form.build(*(Tensor(operand).convert(operand_type) for operand in operands)).convert(element_type)
        copy_frontend_attributes(op, y.value, operands)
    replace_op(windowed.ops[-1], y.value)
    # If a slice was replaced, the op itself is still there. The pad may have other users.
    for absorbed in (*windowed.ops[:-1], windowed.pad):
        if absorbed and is_unused(absorbed):
            absorbed.erase()
