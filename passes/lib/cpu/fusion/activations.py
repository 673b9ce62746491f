"""Inlining the small functions between a network's layers, such as `relu` and `jnp.var`.

`norm-generate-kernel` rewrites connected ops within one IR block, so it calls this first.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from hlopass.dialect_utils.ir.call_graph import CallGraph
from hlopass.dialect_utils.ir.calls import walk_with_callees
from hlopass.dialect_utils.ir.inlining import inline_transitively
from hlopass.dialect_utils.ir.ops import ELEMENTWISE, flood_fill, has_static_shape, short_name
from hlopass.passes.lib.cpu.fusion.tensor_types import element_count
from hlopass.passes.lib.manager.run import Run

# The ops whose result at an index depends only on their operands at that index.
POINTWISE = frozenset({*ELEMENTWISE, "bitcast_convert", "chlo.erf", "chlo.erfc", "fma"})
# The ops through which the search for calls goes on.
_TRAVERSED_OPS = POINTWISE | {"broadcast_in_dim", "reduce", "reshape"}
# A function is small if it and its callees have no other ops than these.
_SMALL_FUNCTION_OPS = _TRAVERSED_OPS | {"constant", "return", "func.call", "func.func", "func.return"}


def inline_activations(module: ir.Module, starts: Sequence[ir.Value], run: Run) -> None:
    """Inline the calls of small functions that are connected to any of `starts`, as producers or as users.

    The search passes through `_TRAVERSED_OPS` and calls of small functions. It follows only tensors that have as many
    elements as one of `starts`. Other calls stay, as inlining can change what XLA fuses.
    """
    functions = CallGraph(module).functions
    full_sizes = {element_count(value) for value in starts}
    calls: list[ir.OpView] = []

    @functools.cache
    def is_small(function_name: str) -> bool:
        return all(short_name(op) in _SMALL_FUNCTION_OPS for op in walk_with_callees(functions[function_name]))

    def visit(op: ir.OpView) -> list[ir.Value]:
        values = [*op.operands, *op.results]
        is_call = isinstance(op, func.CallOp)
        is_traversed = is_small(op.callee.value) if is_call else short_name(op) in _TRAVERSED_OPS
        if not is_traversed or not all(map(has_static_shape, values)):
            return []
        if is_call:
            calls.append(op)
        return [value for value in values if element_count(value) in full_sizes]

    flood_fill(starts, visit)
    if calls:
        inline_transitively(calls, keep_locations=True)
        # The cached analysis of the shardings does not know the inlined ops.
        run._shardings.clear()
