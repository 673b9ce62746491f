"""Unrolling the loop of a stencil, so that several trips share one exchange of a wider, *deep*, halo.

This prepares the module for the option `halo-trips`. With `halo-trips=3`, the end result is:

    loop { u = f(halo(u)) }  ->  loop { u = f(f(f(halo 3 times as wide(u)))) }; a loop for the trips left over

This file only unrolls the loop and marks it. In the body of a marked loop, `plan.py` has each op recompute the halos of
its consumers. So the range that each op must compute widens from the last op to the first, and only the carry is
exchanged.
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.copying import copy_ops
from hlopass.dialect_utils.ir.ops import find_ops, find_ops_by_name, has_effect, is_opted_out, nested_ops, replace_op
from hlopass.dialect_utils.loops.loop import Loop
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.tensor.control import compare
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.space_partition.survey import find_halo_axes

# The attribute that marks an unrolled loop. The loop that is built inside a region does not have it.
DEEP_HALOS = "hlopass.deep_halos"
# The unrolled loop counts its trips in an i32.
_MAX_TRIPS = 2**31 - 1


def unroll_stencil_loops(module: ir.Module, factor: int) -> None:
    """Unroll, `factor` times, each innermost loop that needs halos and has a known trip count and no side effects."""
    shardings = ModuleShardings(module)
    loops: list[Loop] = []
    for op in find_ops(module, stablehlo.WhileOp):
        # The search finds `op` itself too.
        is_innermost = len(find_ops_by_name(op, ["stablehlo.while"])) == 1
        if not is_innermost or any(map(has_effect, nested_ops(op))) or is_opted_out(op):
            continue
        loop = Loop(op)
        if factor <= (loop.trips or 0) <= _MAX_TRIPS and find_halo_axes(module, shardings, op):
            loops.append(loop)
    for loop in loops:
        with ir.InsertionPoint(loop.op), loop.op.location:
            results = _build_unrolled_loop(loop, factor)
        if (loop.trips or 0) % factor == 0:
            replace_op(loop.op, *results)
            continue
        # The original loop goes on from the unrolled loop's results, its counter included, and so makes the last trips.
        # A carry that the body passes on unchanged keeps its original operand, which has the same value.
        for index, result in enumerate(results):
            carry = loop.carries[index]
            if loop.following(carry) != carry:
                loop.op.operands[index] = result


def _build_unrolled_loop(loop: Loop, factor: int) -> list[ir.Value]:
    """Build a loop whose body is `factor` copies of the body of `loop`, and return the final values of the carries.

    It has a counter of its own, and makes `trips // factor` trips.
    """

    def constant(value: int) -> Tensor:
        return Tensor.full((), value, ir.IntegerType.get_signless(32))

    operands = [constant(0).value, *loop.op.operands]
    types = [operand.type for operand in operands]
    op = stablehlo.WhileOp(types, operands)
    op.attributes[DEEP_HALOS] = ir.UnitAttr.get()
    condition = op.cond.blocks.append(*types)
    with ir.InsertionPoint(condition):
        stablehlo.return_([compare("LT", Tensor(condition.arguments[0]), constant((loop.trips or 0) // factor))])
    body = op.body.blocks.append(*types)
    with ir.InsertionPoint(body):
        counter, *carries = body.arguments
        for _ in range(factor):
            copies = dict(zip(loop.carries, carries, strict=True))
            copy_ops(loop.ops, copies)
            carries = [copies.get(value, value) for value in loop.terminator.operands]
        stablehlo.return_([(Tensor(counter) + constant(1)).value, *carries])
    _counter, *final_carries = op.results
    return final_carries
