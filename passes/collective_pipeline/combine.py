"""Combine: collectives of one kind that have left a loop become one, on their operands laid end to end."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

from jax.extend.mlir import ir

from hlopass.dialect_utils import Tensor, replace_op
from hlopass.dialect_utils._collective import parts, repeat_on, signature, split_and_join
from hlopass.dialect_utils._module_shardings import ModuleShardings
from hlopass.passes.collective_pipeline.sites import size_in_bytes
from hlopass.passes.run import Run

# Combining saves a latency and costs two copies, so it is for small collectives.
_MOST_BYTES = 4 << 20


def combine_collectives(module: ir.Module, moved: list[ir.OpView], run: Run) -> None:
    kinds: dict[Hashable, list[ir.OpView]] = defaultdict(list)
    for op in moved:
        kinds[op.operation.block, signature(op)].append(op)
    limit = min(_MOST_BYTES, run.options.memory_budget(0))
    # Flattening an operand that the partitioner has yet to split would gather it.
    shardings = ModuleShardings(module)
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
    split, join = (None if axis is None else 0 for axis in split_and_join(ops[0]))
    with ir.InsertionPoint(ops[0]), ir.Location.fused([op.location for op in ops]):
        packed = [_pack(op) for op in ops]
        result = repeat_on(ops[0], Tensor.concatenate([rows for rows, _ in packed], 1), split, join)
        values, start = [], 0
        for op, (rows, part) in zip(ops, packed, strict=True):
            values.append(_unpack(op, result.slice({1: range(start, start + rows.shape[1])}), part))
            start += rows.shape[1]
    for op, value in zip(ops, values, strict=True):
        replace_op(op, value.value)


def _pack(op: ir.OpView) -> tuple[Tensor, list[int]]:
    """The operand as rows, and the shape of one row."""
    operand = Tensor(op.operands[0])
    split, _ = split_and_join(op)
    part = list(operand.shape)
    if split is None:
        return operand.reshape((1, math.prod(part))), part
    part[split] //= parts(op)
    dealt = operand.reshape((*part[:split], parts(op), *part[split:]))
    rows = dealt.transpose([split, *range(split), *range(split + 1, dealt.rank)])
    return rows.reshape((parts(op), math.prod(part))), part


def _unpack(op: ir.OpView, rows: Tensor, part: list[int]) -> Tensor:
    _, join = split_and_join(op)
    if join is not None:
        rows = rows.reshape((parts(op), *part)).transpose([*range(1, join + 1), 0, *range(join + 1, len(part) + 1)])
    return rows.reshape(op.results[0].type.shape)
