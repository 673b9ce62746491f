"""Recognise the loop that `vmap` makes of a `while_loop` whose batch elements finish at different times.

    while any(predicate(carry)) { carry = select(predicate(carry), step(carry), carry) }

The loop goes on while any batch element does, and the `select` keeps the finished elements as they are. If the batch is
sharded, the `any` is an all-reduce in every trip. But a trip changes nothing on a device whose elements have all
finished, so `space-partition` may let each device leave the loop on its own. Its option `lanes` controls that.
"""

from __future__ import annotations

import functools

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from hlopass.dialect_utils.ir.ops import has_effect, is_op, match_reducer
from hlopass.dialect_utils.loops.affine import Affine, evaluate_constant
from hlopass.dialect_utils.loops.loop import Loop, argument_index, skip_annotations

# Computations that are deeper than this count as different, so that comparing them cannot exhaust Python's stack.
_MAX_DEPTH = 100


def batch_predicate(op: ir.OpView) -> ir.Value | None:
    """Return the tensor `predicate` if the condition of the loop `op` is `any(predicate)`, and None otherwise."""
    *_, terminator = op.cond.blocks[0].operations
    test = skip_annotations(terminator.operands[0]).owner
    if not is_op(test, stablehlo.ReduceOp) or len(test.results) != 1 or match_reducer(test) != "stablehlo.or":
        return None
    predicate, initial_value = test.operands
    starts_from_false = evaluate_constant(initial_value) == Affine(0)
    return predicate if starts_from_false else None


def masking_batch_predicate(op: ir.OpView) -> ir.Value | None:
    """Return the loop's `batch_predicate` if the body masks all its updates with it, and None otherwise.

    Each carry must be unchanged, or keep its old value wherever the predicate is false. The body cannot read the
    condition's values and computes the predicate again, so the two computations are compared op by op.
    """
    loop = Loop(op)
    predicate = batch_predicate(op)
    if predicate is None:
        return None

    @functools.cache
    def is_same_computation(in_condition: ir.Value, in_body: ir.Value, depth: int = 0) -> bool:
        """Return whether a value of the condition and one of the body follow from the carries by the same ops."""
        in_condition = skip_annotations(in_condition)
        in_body = skip_annotations(in_body)
        if in_condition == in_body:
            return True
        if in_condition.type != in_body.type or depth > _MAX_DEPTH:
            return False
        first = in_condition.owner
        second = in_body.owner
        if isinstance(first, ir.Block) or isinstance(second, ir.Block):
            are_carries = (first, second) == (loop.condition, loop.body)
            return are_carries and argument_index(in_condition) == argument_index(in_body)
        key = _equivalence_key(first)
        if key is None or key != _equivalence_key(second):
            return False
        return all(is_same_computation(a, b, depth + 1) for a, b in zip(first.operands, second.operands, strict=True))

    def is_masked(carry: ir.Value) -> bool:
        """Return whether the next value of `carry` is `select(predicate, ..., carry)`."""
        select = skip_annotations(loop.following(carry)).owner
        if not is_op(select, stablehlo.SelectOp) or skip_annotations(select.on_false) != carry:
            return False
        mask = skip_annotations(select.pred)
        # The predicate has one element for each batch element, and is broadcast to the shape of the carry.
        while not is_same_computation(predicate, mask) and is_op(mask.owner, stablehlo.BroadcastInDimOp):
            mask = skip_annotations(mask.owner.operand)
        return is_same_computation(predicate, mask)

    return predicate if all(loop.is_unchanged(carry) or is_masked(carry) for carry in loop.carries) else None


def _equivalence_key(op: ir.OpView) -> tuple[object, ...] | None:
    """Return a key that is equal for two ops that give the same result from the same operands.

    None means that the op cannot be compared: it has effects, several results, or a region that is no simple reducer.
    """
    if has_effect(op) or len(op.results) != 1 or (len(op.regions) and not is_op(op, stablehlo.ReduceOp)):
        return None
    if is_op(op, stablehlo.ConstantOp):
        # The bindings cannot read every constant's attribute, so compare the printed op without its result's name.
        return (op.get_asm(use_local_scope=True).partition("=")[2],)
    # An op with no region has no reducer to compare, and gets "". None means that its reducer is not a simple one.
    reduction = match_reducer(op) if len(op.regions) else ""
    if reduction is None:
        return None
    attributes = {name: op.attributes[name] for name in op.attributes}
    return op.operation.name, len(op.operands), reduction, attributes
