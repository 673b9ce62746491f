"""The nodes of tensors that are only handed on: to and from functions, around loops, and out of branches.

Each such tensor is a node of its own, so a loop may carry some tensors with their features last and others as they are
written. A function is rewritten once for all its calls, and nothing is inlined.
"""

from __future__ import annotations

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from hlopass.dialect_utils.ir.call_graph import CallGraph, is_private_function
from hlopass.dialect_utils.ir.ops import is_opted_out, short_name, terminator_operands
from hlopass.passes.cpu_passes.conv_sink_transposes.nodes import LayoutNode, defines, uses
from hlopass.passes.lib.targets.cpu.fences import is_fence

# The ops whose operand, block argument or result `i` is just one of those of another op or block.
HANDOVER_OPS = frozenset(
    {"while", "case", "if", "optimization_barrier", "return", "func.call", "func.func", "func.return"}
)


def handover_node(op: ir.OpView, index: int, graph: CallGraph, *, is_operand: bool) -> LayoutNode | None:
    """Return the node of one tensor of an op in `HANDOVER_OPS`, or None if its type must stay.

    With `is_operand`, that is the op's operand `index`. Otherwise it is its result or block argument of that index.
    """
    name = short_name(op)
    if name == "func.call":
        return _function_node(graph.functions[op.callee.value], index, graph, is_argument=is_operand)
    if name == "func.func":
        return _function_node(op, index, graph, is_argument=True)
    if name == "func.return":
        return _function_node(op.operation.parent.opview, index, graph, is_argument=False)
    if name == "return":
        op = op.operation.parent.opview
        name = short_name(op)
    if name not in HANDOVER_OPS or not _is_plain(op):
        return None
    slots = [defines(op.results[index])]
    blocks = [region.blocks[0] for region in op.regions]
    if name in ("while", "optimization_barrier"):
        slots.append(uses(op, index))
    if name == "while":
        slots += [defines(block.arguments[index]) for block in blocks]
        # The first block returns the loop's condition.
        blocks = blocks[1:]
    return LayoutNode(op, [*slots, *(uses(_terminator(block), index) for block in blocks)])


def _function_node(function: ir.OpView, index: int, graph: CallGraph, *, is_argument: bool) -> LayoutNode | None:
    """Return the node of an argument or a result of a function that only plain calls in this module run."""
    calls = graph.callers(function)
    # With no call, it may be the computation of a custom call.
    if not calls or not is_private_function(function) or len(function.regions[0].blocks) != 1:
        return None
    # A fence's function is named after its type, and later fences share it.
    if not all(isinstance(call, func.CallOp) and _is_plain(call) and not is_fence(call) for call in calls):
        return None
    # An attribute such as a sharding or a layout is about the axes as they are written.
    list_name = "arg_attrs" if is_argument else "res_attrs"
    if list_name in function.attributes:
        attributes = ir.DictAttr(function.attributes[list_name][index])
        if not all(attribute.name.startswith("jax.") for attribute in attributes):
            return None
    block = function.regions[0].blocks[0]
    if is_argument:
        slots = [defines(block.arguments[index]), *(uses(call, index) for call in calls)]
    else:
        slots = [uses(_terminator(block), index), *(defines(call.results[index]) for call in calls)]

    def adjust(*_: object) -> None:
        types = ([value.type for value in values] for values in (block.arguments, terminator_operands(block)))
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*types))

    return LayoutNode(function, slots, adjust)


def _is_plain(op: ir.OpView) -> bool:
    """Tell whether an op states no sharding, and is not opted out."""
    return not is_opted_out(op) and not any(name.endswith(".sharding") for name in op.attributes)


def _terminator(block: ir.Block) -> ir.OpView:
    """Return the last op of a block."""
    return block.operations[len(block.operations) - 1]
