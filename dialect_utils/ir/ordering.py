"""Sort ops by their position in a block, and repair a block in which a rewrite has put a use before its definition."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from jax.extend.mlir import ir

from hlopass.dialect_utils.ir.ops import operands_and_captures


def sort_in_block_order(ops: Iterable[ir.OpView]) -> list[ir.OpView]:
    """Return the ops, which must all be in one block, in the order in which the block has them."""

    def compare(one: ir.OpView, other: ir.OpView) -> int:
        return -1 if one.operation.is_before_in_block(other.operation) else 1

    return sorted(ops, key=functools.cmp_to_key(compare))


def sort_block_topologically(block: ir.Block) -> None:
    """Move ops of the block so that each value is defined before its uses. Raise `ValueError` if they form a cycle.

    An op that comes too late moves to just before its first user, with any other late ops that it depends on.
    """
    ops = [op.opview for op in block.operations]
    unplaced = set(ops)
    for op in ops:
        if op not in unplaced:
            continue
        # This is a depth-first search from `op`. Each op on the path uses a result of the next one.
        path = [op]
        while path:
            producers = (value.owner for value in operands_and_captures(path[-1]))
            late_producer = next((producer for producer in producers if producer in unplaced), None)
            if late_producer is None:
                ready = path.pop()
                unplaced.remove(ready)
                if ready is not op:
                    ready.move_before(op)
            elif late_producer in path:
                raise ValueError(f"{late_producer.operation.name} needs its own result")
            else:
                path.append(late_producer)
