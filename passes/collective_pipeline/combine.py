"""Combine: collectives of one kind that have left a loop become one, on their operands laid end to end."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

from jax.extend.mlir import ir

from hlopass.dialect_utils import Tensor, replace_op
from hlopass.dialect_utils.loops.collective import collect, deal, exchange, signature
from hlopass.passes.collective_pipeline.sites import size_in_bytes
from hlopass.passes.lib.manager.run import Run, shared_shardings

# Combining saves a latency and costs two copies, so it is for small collectives.
_MOST_BYTES = 4 << 20


def combine_collectives(module: ir.Module, moved: list[ir.OpView], run: Run) -> None:
    kinds: dict[Hashable, list[ir.OpView]] = defaultdict(list)
    for op in moved:
        kinds[op.operation.block, signature(op)].append(op)
    limit = min(_MOST_BYTES, run.options.memory_budget(0))
    # Flattening an operand that the partitioner has yet to split would gather it.
    shardings = shared_shardings(module, run)
    local = [[op for op in ops if shardings.is_local(op)] for ops in kinds.values() if len(ops) > 1]
    for batch in [batch for ops in local for batch in _batches(ops, limit) if len(batch) > 1]:
        run.rewrote(batch[0], f"{len(batch)} collectives that left the loop are combined into one")
        _apply(batch)


def _batches(ops: list[ir.OpView], limit: int) -> Iterator[list[ir.OpView]]:
    """Each batch can run where its first op stands: all its operands exist there."""
    while ops:
        batch, rest, total = [ops[0]], [], _bytes(ops[0])
        for op in ops[1:]:
            source = op.operands[0].owner
            is_late = not isinstance(source, ir.Block) and source.operation.block == op.operation.block
            if (is_late and not source.is_before_in_block(batch[0])) or total + _bytes(op) > limit:
                rest.append(op)
            else:
                batch.append(op)
                total += _bytes(op)
        yield batch
        ops = rest


def _bytes(op: ir.OpView) -> int:
    return size_in_bytes(op.operands[0]) + size_in_bytes(op.results[0])


def _apply(ops: list[ir.OpView]) -> None:
    """The combined operand has one row for each part that is dealt out, and the result one for each that is joined."""
    with ir.InsertionPoint(ops[0]), ir.Location.fused([op.location for op in ops]):
        rows = [dealt.reshape((dealt.shape[0], math.prod(dealt.shape[1:]))) for dealt in map(deal, ops)]
        received = exchange(ops[0], Tensor.concatenate(rows, 1))
        values, start = [], 0
        for op, row in zip(ops, rows, strict=True):
            values.append(collect(op, received.slice({1: range(start, start + row.shape[1])})))
            start += row.shape[1]
    for op, value in zip(ops, values, strict=True):
        replace_op(op, value.value)
