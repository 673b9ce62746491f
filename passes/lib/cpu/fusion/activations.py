"""Inlining the small functions between a block's layers, such as `relu` and `jnp.var`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.calls import walk_with_callees
from hlopass.dialect_utils.ir.inlining import inline_transitively
from hlopass.dialect_utils.ir.ops import ELEMENTWISE, flood_fill, has_static_shape, short_name
from hlopass.passes.lib.manager.run import Run

POINTWISE = frozenset({*ELEMENTWISE, "bitcast_convert", "chlo.erf", "chlo.erfc", "fma"})
_PASSED = POINTWISE | {"broadcast_in_dim", "reduce", "reshape"}
_INLINED = _PASSED | {"constant", "return", "func.call", "func.func", "func.return"}


def inline_activations(module: ir.Module, starts: Sequence[ir.Value], run: Run) -> None:
    """Those that elementwise ops join to `starts`. Other calls stay, as inlining can change what XLA fuses."""
    functions, calls = CallGraph(module).functions, list[ir.OpView]()

    @functools.cache
    def is_small(name: str) -> bool:
        return all(short_name(op) in _INLINED for op in walk_with_callees(functions[name]))

    def enter(op: ir.OpView) -> list[ir.Value]:
        values, is_call = [*op.operands, *op.results], isinstance(op, func.CallOp)
        if not (is_small(op.callee.value) if is_call else short_name(op) in _PASSED):
            return []
        if not all(map(has_static_shape, values)):
            return []
        calls.extend([op] * is_call)
        return [value for value in values if math.prod(value.type.shape) in counts]

    counts = {math.prod(value.type.shape) for value in starts}
    flood_fill(starts, enter)
    if calls:
        inline_transitively(calls, keep_locations=True)
        run._shardings.clear()
