"""The pass `kernel-prepare-calls`, which finishes the calls of generated kernels for XLA's CPU runtime.

It runs after all passes that create or fuse kernels, since it needs their final set.
"""

from __future__ import annotations

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph, is_private_function
from hlopass.dialect_utils.ir.ops import FRONTEND_ATTRIBUTES, replace_op
from hlopass.dialect_utils.loops.run_counts import RunCounter
from hlopass.dialect_utils.tensor.control import build_if_else
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.windows.build import PLANNED
from hlopass.passes.lib.cpu.reuse import reuse_operands
from hlopass.passes.lib.cpu.runtime.description import Call, build_call, description_of, kernel_ops
from hlopass.passes.lib.cpu.runtime.pages import LARGE_BUFFER_BYTES
from hlopass.passes.lib.cpu.storage import size_in_bytes
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run

# Kernels with fewer flops in a run take microseconds, and the op that states them takes 0.02 s to compile.
_MIN_STATED_FLOPS = 10**5


@register_pass("kernel-prepare-calls", needs=["stablehlo.custom_call"])
def prepare_calls(module: ir.Module, run: Run) -> None:
    """Tell XLA the flops of a module's generated kernels, and have the kernels ask for huge pages and reuse buffers.

        kernel(x, k)  ->  kernel(x, k, if false then an op with the flops of all kernels)

    XLA counts a custom call as no work, and runs a program with no work synchronously, which blocks the caller. So one
    kernel gets an extra operand from a branch that has the kernels' flops. The branch is never taken, and the kernel
    does not read the operand.

    With `huge_pages`, a call that has a large buffer is marked to ask for them, as [kernels.md](kernels.md#page-faults)
    describes. A norm's kernel may also write its result over an operand that is dead. The pass changes none of the
    user's ops, and leaves no remark.

    Left alone: a module without generated kernels; the flops of kernels that have fewer than 100,000 in a run.
    """
    calls = {op: Call.read(description_of(op)) for op in kernel_ops(module)}
    if not calls:
        return
    graph = CallGraph(module)
    if run.options.huge_pages:
        _request_huge_pages(calls, graph)
    # The blocks are collected first, since stating the flops replaces one of the ops.
    in_place_blocks = {op.operation.block: None for op, call in calls.items() if _may_overwrite_operand(call)}
    _state_flops(calls, graph)
    reuse_operands(in_place_blocks)


def _may_overwrite_operand(call: Call) -> bool:
    """Return whether the kernel has a result that it may write over one of its operands."""
    _, in_place_results = call.kernel.in_place
    return bool(in_place_results)


def _request_huge_pages(calls: dict[ir.OpView, Call], graph: CallGraph) -> None:
    """Mark each call that has a large buffer, so that the runtime asks for huge pages before it runs the kernel.

    The call also states the size of the program's largest result. Any longer range of memory that kernels write must
    be in XLA's block of temporaries.
    """
    entries = [function for function in graph.functions.values() if not is_private_function(function)]
    result_sizes = [size_in_bytes(result) for function in entries for result in function.type.results]
    request = {"pages": "huge", "result_bytes": str(max([LARGE_BUFFER_BYTES, *result_sizes]))}
    for op, call in calls.items():
        if max(buffer.bytes for buffer in call.buffers) >= LARGE_BUFFER_BYTES:
            config = {name: ir.StringAttr.get(text) for name, text in request.items()}
            op.backend_config = ir.DictAttr.get({"kernel": op.backend_config["kernel"], **config})


def _state_flops(calls: dict[ir.OpView, Call], graph: CallGraph) -> None:
    """Give one of `calls` an extra operand, for which XLA's cost analysis counts the flops of all."""
    runs = RunCounter(graph)
    # XLA's cost analysis counts a loop's body once, and a function once for each call.
    copies = RunCounter(graph, count_trips=False)
    stated_flops = sum(call.kernel.flops * copies.count_runs(op) for op, call in calls.items())
    executed_flops = sum(call.kernel.flops * runs.count_runs(op) for op, call in calls.items())
    # An op with more operands than its description lists got the extra one in an earlier run of this pass.
    is_already_stated = any(len(op.operands) != len(call.operands) for op, call in calls.items())
    if executed_flops < _MIN_STATED_FLOPS or is_already_stated:
        return

    # Choose the op that has the fewest copies, and then runs least often. In a function that is called twice, XLA
    # mostly merges the two branches, but not always.
    chosen = min(calls, key=lambda op: (copies.count_runs(op), runs.count_runs(op)))
    with ir.InsertionPoint(chosen), chosen.location:
        operands = [*chosen.operands, _build_untaken_branch(stated_flops).value]
        config = {item.name: item.attr.value for item in chosen.backend_config}
        new_op = build_call(operands, [result.type for result in chosen.results], config)
    if FRONTEND_ATTRIBUTES in chosen.attributes:
        new_op.attributes[FRONTEND_ATTRIBUTES] = chosen.attributes[FRONTEND_ATTRIBUTES]
    replace_op(chosen, *new_op.results)


def _build_untaken_branch(flops: int) -> Tensor:
    """Build a tensor of one element, from a conditional whose untaken branch has `flops` additions."""
    f32 = ir.F32Type.get()
    false = Tensor.full([], 0, ir.IntegerType.get_signless(1))
    zero = Tensor.full([1], 0, f32)
    # The barrier keeps XLA from proving the branch dead.
    is_taken, x = stablehlo.OptimizationBarrierOp([false.value, zero.value]).results

    def build_additions() -> Tensor:
        """Build a sum over one window of `flops + 1` elements. All but one are padding, which takes no memory."""
        start = Tensor.full([], 0, f32).value
        padding = ir.DenseIntElementsAttr.get(np.array([[flops, 0]], np.int64))
        op = stablehlo.ReduceWindowOp([x.type], [x], [start], [flops + 1], padding=padding)
        body = op.body.blocks.append(start.type, start.type)
        with ir.InsertionPoint(body):
            stablehlo.return_([stablehlo.add(*body.arguments)])
        # A later run of the window passes must not rewrite this op.
        op.attributes[PLANNED] = ir.UnitAttr.get()
        return Tensor(op.results[0])

    return build_if_else(is_taken, x.type, build_additions, lambda: Tensor(x))
