"""Combine: collectives of one kind that have left a loop become one, on their operands laid end to end.

    a = collective(x); b = collective(y)  ->  a, b = split(collective(concatenate(x, y)))

This is the last step of the pass. It takes only the collectives that accumulating and sinking have put after a loop.
`accumulate.py` moves a collective out of a loop that sums its results, and `sink.py` out of one that stacks them.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

from jax.extend.mlir import ir

from hlopass.dialect_utils import Tensor, replace_op
from hlopass.dialect_utils.loops.collective import collective_kind, exchange_parts, join_parts, split_into_parts
from hlopass.passes.collective_pipeline.sites import size_in_bytes
from hlopass.passes.lib.manager.run import Run, shared_shardings

# The limit on the operands and results of a combined collective. Combining saves a latency and costs two copies, so it
# is for small collectives.
_MAX_COMBINED_BYTES = 4 << 20


def combine_collectives(module: ir.Module, moved: list[ir.OpView], run: Run) -> None:
    """Merge those of `moved` that share a block, an element type, a kind of collective and a set of devices.

    `moved` must be in program order.
    """
    groups: dict[Hashable, list[ir.OpView]] = defaultdict(list)
    for op in moved:
        groups[op.operation.block, collective_kind(op), op.operands[0].type.element_type].append(op)
    max_bytes = min(_MAX_COMBINED_BYTES, run.options.memory_budget(own_bytes=0))
    shardings = shared_shardings(module, run)
    batches = []
    for ops in groups.values():
        if len(ops) > 1:
            # Flattening an operand that the partitioner has yet to shard would gather it.
            local_ops = [op for op in ops if shardings.is_local(op)]
            batches += [batch for batch in _split_into_batches(local_ops, max_bytes) if len(batch) > 1]
    for batch in batches:
        run.rewrote(batch[0], f"{len(batch)} collectives that left the loop are combined into one")
        _combine(batch)


def _split_into_batches(ops: list[ir.OpView], max_bytes: int) -> Iterator[list[ir.OpView]]:
    """Divide `ops` greedily into batches that fit in `max_bytes`, and whose operands all exist at their first op."""
    while ops:
        first, *others = ops
        batch = [first]
        batch_bytes = _operand_and_result_bytes(first)
        left_over = []
        for op in others:
            op_bytes = _operand_and_result_bytes(op)
            if _is_available_at(op.operands[0], first) and batch_bytes + op_bytes <= max_bytes:
                batch.append(op)
                batch_bytes += op_bytes
            else:
                left_over.append(op)
        yield batch
        ops = left_over


def _is_available_at(value: ir.Value, op: ir.OpView) -> bool:
    """Return whether `op` could read `value`, given that a later op of the same block does."""
    source = value.owner
    if isinstance(source, ir.Block) or source.operation.block != op.operation.block:
        return True
    return bool(source.is_before_in_block(op))


def _operand_and_result_bytes(op: ir.OpView) -> int:
    """Return the memory that combining the collective `op` copies."""
    return size_in_bytes(op.operands[0]) + size_in_bytes(op.results[0])


def _combine(ops: list[ir.OpView]) -> None:
    """Replace `ops` by one collective, where the first of them is.

    Each operand is flattened to a matrix with one row for each part that it is split into, and the matrices are put
    side by side. Reduce-scatters of an (8, 3) and a (4, 5) among 4 devices give a (4, 6) and a (4, 5), and so one
    reduce-scatter of a (4, 11). Its result is sliced at column 6.
    """
    with ir.InsertionPoint(ops[0]), ir.Location.fused([op.location for op in ops]):
        matrices = []
        for op in ops:
            parts = split_into_parts(op)
            matrices.append(parts.reshape((parts.shape[0], math.prod(parts.shape[1:]))))
        received = exchange_parts(ops[0], Tensor.concatenate(matrices, 1))
        results = []
        start = 0
        for op, matrix in zip(ops, matrices, strict=True):
            columns = range(start, start + matrix.shape[1])
            results.append(join_parts(op, received.slice({1: columns})))
            start = columns.stop
    for op, result in zip(ops, results, strict=True):
        replace_op(op, result.value)
