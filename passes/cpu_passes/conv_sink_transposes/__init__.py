"""The pass `conv-sink-transposes`, which removes the transposes between the layers of a channels-first network.

`conv-select-form` puts transposes around a kernel that needs its features last. This pass starts at each transpose
after such a kernel, and moves the elementwise ops that follow into the kernel's layout:

region   finds those ops, and counts the transposes that moving them would save
rebuild  copies them in the kernels' layout

A *region* here is such a group of ops, and not a manual region. A *swap* is a transpose that exchanges the last two
groups of axes, as from N(HW)(C) to N(C)(HW). See `match_swap`.
"""

from __future__ import annotations

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.constants import Constants
from hlopass.dialect_utils.ir.dead_code import replace_values
from hlopass.dialect_utils.ir.ops import only_user
from hlopass.passes.cpu_passes.conv_sink_transposes.rebuild import RegionRebuilder
from hlopass.passes.cpu_passes.conv_sink_transposes.region import TransposedRegion, keeps_order, match_swap
from hlopass.passes.lib.cpu.fusion.activations import inline_activations
from hlopass.passes.lib.cpu.fusion.loop_shapes import LoopShape
from hlopass.passes.lib.cpu.kernels.convolutions import conv_kernel_calls, problem_of
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run, shared_shardings
from hlopass.passes.lib.targets.cpu.fences import Fences


@register_pass("conv-sink-transposes", needs=["stablehlo.custom_call"])
def sink_transposes(module: ir.Module, run: Run) -> None:
    """Keep a channels-first network's tensors in its generated kernels' layout from one layer to the next.

        transpose(f(transpose(kernel(x, k))))  ->  f(kernel(x, k))

    `f` is any elementwise ops, broadcasts and sums, such as a norm, an activation and their gradients. Equinox and
    ports from PyTorch have their features first, while the kernel of a wide layer has them last. Small functions, such
    as `relu`, are inlined first.

    Left alone: every op without generated kernels; ops that would need as many transposes as they save; sharded ops.
    """
    constants = Constants(CallGraph(module))
    fences = Fences(module)
    calls = [call for call, kernel in conv_kernel_calls(module) if not problem_of(kernel).is_kernel_gradient]
    calls = [call for call in calls if _transposed_result(call, constants)]
    inline_activations(module, [_transposed_result(call, constants) for call in calls], run)

    # Inlining has changed the call graph. All regions are then chosen before any is rebuilt.
    constants = Constants(CallGraph(module))
    is_local = shared_shardings(module, run).is_local
    rebuilders = []
    # A transpose that is an input of an earlier region would only lead to that region again.
    region_inputs: set[ir.Value] = set()
    for call in calls:
        start = _transposed_result(call, constants)
        if start is None or start in region_inputs:
            continue
        kernel_layout = match_swap(start.owner)
        assert kernel_layout is not None
        # The ops after the swap see the kernel's rows and columns exchanged.
        program_layout = LoopShape(kernel_layout.outer, rows=kernel_layout.columns, columns=kernel_layout.rows)
        region = TransposedRegion(program_layout, constants)
        region.grow(start, is_local)
        region_inputs.update(region.inputs)
        if (saved := region.count_saved_transposes()) > 0:
            run.rewrote(call, f"the ops after it run in its layout, which saves {saved} of their transposes")
            rebuilders.append(RegionRebuilder(region, call.result.type.shape, fences))

    replacements: dict[ir.Value, ir.Value] = {}
    for rebuilder in rebuilders:
        replacements.update(rebuilder.build())
    replace_values(replacements)


def _transposed_result(call: ir.OpView, constants: Constants) -> ir.Value | None:
    """Return the result of the swap that alone uses a kernel's result, past reshapes and fusion fences, or None."""
    value = call.result
    while user := only_user(value):
        if not keeps_order(user, constants):
            return user.results[0] if match_swap(user) else None
        value = user.results[0]
    return None
