"""Several trips of a stencil's loop on one deep halo.

loop { u = f(halo(u)) }  ->  loop { u = f(f(f(deep halo(u)))) }; the trips that are left over
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.calls import copy_ops, has_effect, nested_ops
from hlopass.dialect_utils.ir.ops import find_named, find_ops, is_opted_out, replace_op
from hlopass.dialect_utils.loops.loop import Loop
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.tensor.control import compare
from hlopass.dialect_utils.tensor.tensor import Tensor
from hlopass.passes.space_partition.survey import spatial_axes

# It marks an unrolled loop, until that is in a region.
DEEP = "hlopass.deep_halos"


def unroll_stencils(module: ir.Module, count: int) -> None:
    """The innermost counted loops that exchange halos."""
    shardings, loops = ModuleShardings(module), []
    for op in find_ops(module, stablehlo.WhileOp):
        is_plain = len(find_named(op, ["stablehlo.while"])) == 1 and not any(map(has_effect, nested_ops(op)))
        if is_plain and not is_opted_out(op) and count <= (Loop(op).trips or 0) < 2**31:
            loops += [Loop(op)] * bool(spatial_axes(module, shardings, op))
    for loop in loops:
        with ir.InsertionPoint(loop.op), loop.op.location:
            results = _unrolled(loop, count)
        if (loop.trips or 0) % count:
            for number, result in enumerate(results):
                if loop.following(carry := loop.carries[number]) != carry:
                    loop.op.operands[number] = result
        else:
            replace_op(loop.op, *results)


def _unrolled(loop: Loop, count: int) -> list[ir.Value]:
    def number(value: int) -> Tensor:
        return Tensor.full((), value, ir.IntegerType.get_signless(32))

    operands = [number(0).value, *loop.op.operands]
    op = stablehlo.WhileOp(types := [operand.type for operand in operands], operands)
    op.attributes[DEEP] = ir.UnitAttr.get()
    with ir.InsertionPoint(block := op.cond.blocks.append(*types)):
        stablehlo.return_([compare("LT", Tensor(block.arguments[0]), number((loop.trips or 0) // count))])
    with ir.InsertionPoint(block := op.body.blocks.append(*types)):
        counter, *carries = block.arguments
        for _ in range(count):
            copies = dict(zip(loop.carries, carries, strict=True))
            copy_ops(loop.ops, copies)
            carries = [copies.get(value, value) for value in loop.terminator.operands]
        stablehlo.return_([(Tensor(counter) + number(1)).value, *carries])
    return list(op.results)[1:]
