"""Passes for testing the entry points. Importing this module registers them.

Some change the value of a sine on purpose, so that a result shows whether the hook ran, and for which platform. The
others fail in each of the ways in which a pass can.
"""

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

import hlopass
from hlopass.dialect_utils import find_ops, is_opted_out, replace_op


def _swap_sines(module, run, build):
    """Replace each `sin(x)` that is not under `leave_alone` by `build(x)`, with a remark."""
    for sine in find_ops(module, stablehlo.SineOp):
        if is_opted_out(sine):
            run.left_alone(sine, "it is marked")
            continue
        with ir.InsertionPoint(sine), sine.location:
            value = build(sine.operand)
        run.rewrote(sine, "swapped", gain=2.0)
        replace_op(sine, value)


@hlopass.register_pass("sine-to-negate", needs=["stablehlo.sine"])
def sine_to_negate(module, run):
    """Replace sin(x) by -x."""
    _swap_sines(module, run, stablehlo.negate)


@hlopass.register_pass("sine-to-multiple", needs=["stablehlo.sine"])
def sine_to_multiple(module, run, *, times_over: int = 2):
    """Replace sin(x) by a multiple of x."""

    def build(x):
        total = x
        for _ in range(times_over - 1):
            total = stablehlo.add(total, x)
        return total

    _swap_sines(module, run, build)


@hlopass.register_pass("sine-by-platform", needs=["stablehlo.sine"])
def sine_by_platform(module, run):
    """Replace sin(x) by -x on CPU, and by x * x elsewhere."""
    _swap_sines(module, run, stablehlo.negate if run.platform == "cpu" else lambda x: stablehlo.multiply(x, x))


@hlopass.register_pass("fail-half-way")
def fail_half_way(module, run, *, cause="no luck"):
    """Raise after changing the module, which must then not be used."""
    _swap_sines(module, run, stablehlo.negate)
    raise KeyError(cause)


@hlopass.register_pass("break-types")
def break_types(module, run):
    """Leave the module invalid."""
    for sine in find_ops(module, stablehlo.SineOp):
        sine.result.set_type(ir.RankedTensorType.get([7, 7], ir.F32Type.get()))


@hlopass.register_pass("refuse-sines")
def refuse_sines(module, run):
    """Blame the module for its first sine."""
    for sine in find_ops(module, stablehlo.SineOp):
        raise hlopass.PassError(sine, "sines are not welcome")
