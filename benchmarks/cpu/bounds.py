"""Comparing each op of a compiled program with its *bound*: the least time that this machine could take for it.

The bound is the longer of two times: the op's products at the measured peak, and its operands and results at the
measured bandwidth. Only products that read no padding count. An op can beat its bound if its tensors are in a near
cache, or if it skips zeros. Functions such as `exp` count as no work, so activations stay above theirs.
"""

from __future__ import annotations

import functools
import math
import timeit
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir

from benchmarks.cpu.roofline import Roofline
from hlopass._check.hlo_graph import HloGraph, HloInstruction
from hlopass._check.profile import record_spans
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.kernels.convolutions import ConvKernel, problem_of
from hlopass.passes.lib.cpu.kernels.loop_fusion import LoopFusionKernel
from hlopass.passes.lib.cpu.runtime.description import TARGET, Call, Kernel

# A layer with fewer features than this on either side has too few products for each byte to run at the peak.
_FEW_FEATURES = 16


class OpTime(NamedTuple):
    """The time of one op, or of several together, beside the bound."""

    kind: str
    name: str
    """For one op, the types of its operands and results."""
    seconds: float
    bound_seconds: float
    flops: float
    """The multiplications and additions of its products. Only convolutions' kernels have any."""


def profile(executable: Any, run: Callable[[], Any], roofline: Roofline, runs: int = 5) -> list[OpTime]:
    """Return the shortest time of each op of a program without loops, in `runs` calls of `run`."""
    timed_run = functools.partial(timeit.timeit, lambda: jax.block_until_ready(run()), number=1)
    spans, _ = record_spans(timed_run, runs)
    return [
        _op_time(instruction, min(stop - start for start, stop in spans[instruction.name]), roofline)
        for instruction in HloGraph(executable.runtime_executable()).entry
        if instruction.name in spans
    ]


def by_kind(ops: Iterable[OpTime]) -> list[OpTime]:
    """Add up the ops of each kind. The kind that loses the most time against its bound comes first."""
    kinds: dict[str, list[OpTime]] = {}
    for op in ops:
        kinds.setdefault(op.kind, []).append(op)
    totals = [total(kind, members) for kind, members in kinds.items()]
    return sorted(totals, key=lambda kind: kind.bound_seconds - kind.seconds)


def total(kind: str, ops: list[OpTime]) -> OpTime:
    """Return the sums of some ops' times, bounds and flops."""
    return OpTime(
        kind,
        name=f"{len(ops)} ops",
        seconds=sum(op.seconds for op in ops),
        bound_seconds=sum(op.bound_seconds for op in ops),
        flops=sum(op.flops for op in ops),
    )


def _op_time(instruction: HloInstruction, seconds: float, roofline: Roofline) -> OpTime:
    """Classify an instruction that took `seconds`, and work out its bound."""
    operands = [array for operand in instruction.operands for array in operand.arrays]
    moved_bytes = sum(array.bytes for array in (*operands, *instruction.arrays))
    kernel = _kernel_of(instruction)
    flops = kernel.flops if isinstance(kernel, ConvKernel) else 0
    name = f"{', '.join(map(str, operands))} -> {', '.join(map(str, instruction.arrays))}"
    bound_seconds = max(flops / roofline.flops, moved_bytes / roofline.bytes)
    return OpTime(_kind_of(kernel), name, seconds, bound_seconds, flops)


def _kernel_of(instruction: HloInstruction) -> Kernel | None:
    """Return the generated kernel that an instruction calls, or None."""
    if f'custom_call_target="{TARGET}"' not in instruction.text:
        return None
    # The configuration of a custom call ends its line, and is an attribute in MLIR's syntax.
    with ir.Context():
        config = ir.Attribute.parse(instruction.text.partition("backend_config=")[2])
        return Call.read(config["kernel"].value_bytes).kernel


def _kind_of(kernel: Kernel | None) -> str:
    """Return the kind under which an op is reported. `kernel` is None for an op of XLA's own."""
    if kernel is None:
        return "XLA's own ops"
    if isinstance(kernel, LoopFusionKernel):
        return "norms and activations"
    if isinstance(kernel, ConvKernel):
        return _kind_of_layer(problem_of(kernel))
    return "pools, pads and resizes"


def _kind_of_layer(problem: Problem) -> str:
    """Return the kind of a convolution. An input gradient counts as a layer."""
    conv = problem.conv
    # In a kernel gradient, the batch is the layer's input features, and the output positions are its taps.
    is_gradient = problem.is_kernel_gradient
    inputs = conv.batch if is_gradient else conv.inputs
    taps = math.prod(window.output if is_gradient else window.taps for window in conv.windows)
    if conv.groups > 1:
        kind = "depthwise" if inputs == 1 else "grouped"
    elif min(inputs, conv.outputs) < _FEW_FEATURES:
        kind = "few-feature"
    else:
        kind = "pointwise" if taps == 1 else "dense"
    return f"{kind} kernel gradients" if is_gradient else f"{kind} layers"
