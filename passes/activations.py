"""Inlining the small functions between a block's layers, such as `relu` and `jnp.var`, as XLA will anyway."""

from __future__ import annotations

import functools

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.calls import inline, reached_ops
from hlopass.dialect_utils.ir.ops import ELEMENTWISE, has_static_shape, short_name
from hlopass.passes.manager.run import Run

POINTWISE = frozenset({*ELEMENTWISE, "bitcast_convert", "chlo.erf", "chlo.erfc", "fma"})
_INLINED = POINTWISE | {
    "broadcast_in_dim",
    "constant",
    "reduce",
    "reshape",
    "return",
    "func.call",
    "func.func",
    "func.return",
}


def inline_activations(module: ir.Module, block: ir.Block, run: Run) -> None:
    functions = CallGraph(module).functions

    @functools.cache
    def is_small(name: str) -> bool:
        return all(short_name(op) in _INLINED for op in reached_ops(functions[name]))

    calls = [op.opview for op in block.operations if isinstance(op.opview, func.CallOp)]
    if calls := [call for call in calls if all(map(has_static_shape, call.operands)) and is_small(call.callee.value)]:
        inline(calls, keeps_places=True)
        run._shardings.clear()
