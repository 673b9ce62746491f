from __future__ import annotations

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.ops import FRONTEND_ATTRIBUTES, replace_op
from hlopass.dialect_utils.loops.trips import Trips
from hlopass.dialect_utils.tensor.control import build_if_else
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.dialect_utils.windows.build import PLANNED
from hlopass.passes.lib.cpu.reuse import reuse_operands
from hlopass.passes.lib.cpu.runtime.description import Call, build_call, description_of, kernel_ops
from hlopass.passes.lib.cpu.runtime.pages import LARGE_BYTES
from hlopass.passes.lib.manager.registry import register_pass
from hlopass.passes.lib.manager.run import Run

# Kernels with fewer take microseconds, and stating them takes 0.02 s to compile.
_LEAST_FLOPS = 10**5


@register_pass("kernel-prepare-calls", needs=["stablehlo.custom_call"])
def prepare_calls(module: ir.Module, run: Run) -> None:
    """Tell XLA the flops of a module's generated kernels, and have the kernels ask for huge pages.

        kernel(x, k)  ->  kernel(x, k, if false then an op with the flops of all kernels)

    XLA counts a custom call as no work, and runs a program with no work inside the caller, which blocks. The branch is
    never taken, and the kernel does not read its result. With `huge_pages`, a call with a large buffer is marked, as
    [kernels.md](kernels.md#page-faults) describes. A norm's kernel may write over an operand that is dead. The pass
    changes no op of the user's, and leaves no remark.

    Left alone: a module without generated kernels; the flops of kernels that have fewer than 100,000 in a run.
    """
    if not (calls := {op: Call.read(description_of(op)) for op in kernel_ops(module)}):
        return
    for op, call in calls.items():
        if run.options.huge_pages and max(buffer.bytes for buffer in call.buffers) >= LARGE_BYTES:
            op.backend_config = ir.DictAttr.get(
                {"kernel": op.backend_config["kernel"], "pages": ir.StringAttr.get("huge")}
            )
    graph = CallGraph(module)
    blocks = {op.operation.block: None for op, call in calls.items() if call.kernel.in_place[1]}
    # XLA counts a loop's body once, and a function once for each call.
    trips, copies = Trips(graph), Trips(graph, loops=False)
    flops = sum(call.kernel.flops * copies.of(op) for op, call in calls.items())
    is_large = sum(call.kernel.flops * trips.of(op) for op, call in calls.items()) >= _LEAST_FLOPS
    if is_large and all(len(op.operands) == len(call.operands) for op, call in calls.items()):
        # In a function that is called twice, XLA mostly merges the two branches, but not always.
        carrier = min(calls, key=lambda op: (copies.of(op), trips.of(op)))
        with ir.InsertionPoint(carrier), carrier.location:
            operands = [*carrier.operands, _never_computed(flops).value]
            config = {item.name: item.attr.value for item in carrier.backend_config}
            call = build_call(operands, [result.type for result in carrier.results], config)
        if FRONTEND_ATTRIBUTES in carrier.attributes:
            call.attributes[FRONTEND_ATTRIBUTES] = carrier.attributes[FRONTEND_ATTRIBUTES]
        replace_op(carrier, *call.results)
    reuse_operands(blocks)


def _never_computed(flops: int) -> Tensor:
    """One element, from a branch that XLA cannot prove dead. A window of padding takes no memory."""
    f32 = ir.F32Type.get()
    given = Tensor.full([], 0, ir.IntegerType.get_signless(1)), Tensor.full([1], 0, f32)
    is_taken, x = stablehlo.OptimizationBarrierOp([tensor.value for tensor in given]).results

    def count() -> Tensor:
        start, padding = Tensor.full([], 0, f32).value, ir.DenseIntElementsAttr.get(np.array([[flops, 0]], np.int64))
        op = stablehlo.ReduceWindowOp([x.type], [x], [start], [flops + 1], padding=padding)
        with ir.InsertionPoint(body := op.body.blocks.append(start.type, start.type)):
            stablehlo.return_([stablehlo.add(*body.arguments)])
        op.attributes[PLANNED] = ir.UnitAttr.get()
        return Tensor(op.results[0])

    return build_if_else(is_taken, x.type, count, lambda: Tensor(x))
