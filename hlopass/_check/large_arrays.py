"""Find the places in a compiled program at which an array on one device becomes large.

A device can come to hold a whole field in four ways: by an all-gather, by an all-reduce (which XLA also uses to
broadcast the result of a callback), by computing it from much smaller operands, or as a constant. This module lists all
such arrays with their consumers. It knows nothing of the original program, and returns plain data, so it can run in the
child process that compiles. `whole_fields.py` then decides which of the arrays are fields.

An instruction's *labels* are the numbers of the StableHLO op that it came from, and of the calls that lead to that op.
See `labels.py`.
"""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

from hlopass._check.hlo_graph import CONTROL_FLOW_OPCODES, HloArray, HloGraph, HloInstruction
from hlopass._check.labels import Labels

# The values of `LargeArray.made_by`, beside the names of the two collectives.
COMPUTED = "computed"
CONSTANT = "constant"

# These opcodes only pass on arrays that exist already.
_FORWARDING_OPCODES = ("kParameter", "kTuple", "kGetTupleElement", "kBitcast", "kConstant", *CONTROL_FLOW_OPCODES)
# The search for the consumers of one array stops after this many instructions.
_MAX_CONSUMERS = 32
# XLA broadcasts a callback's result by `conditional`, `get-tuple-element`, `select` and then `all-reduce`.
_MAX_PRODUCER_DEPTH = 4


class LargeArray(NamedTuple):
    """An array that a device receives, or creates from little or nothing."""

    array: HloArray
    made_by: str
    """`all-gather`, `all-reduce`, `COMPUTED` or `CONSTANT`."""
    labels: Labels
    """The labels of the instruction that makes it. Those of an all-gather name the producer of the shards."""
    shard_count: int = 1
    """For an all-gather, how many shards it joins."""
    consumers: tuple[Labels, ...] = ()
    """The labels of the ops that read it, or read an array of about its size that follows from it, nearest first."""
    result_index: int | None = None
    """The result of the program that it ends up in, at about the same size, or None."""
    producers: tuple[Labels, ...] = ()
    """For an all-reduce, the labels of the last few ops that lead up to it."""


def large_arrays_of(executable: Any) -> tuple[LargeArray, ...]:
    """List the arrays of an executable that may be whole fields. All branches of a conditional count."""
    graph = HloGraph(executable)
    result_indices = {instruction: index for index, instruction in enumerate(graph.results)}
    found = []
    for instruction in graph.unfused_instructions():
        # A large constant may have been fused into its consumer.
        for part in instruction.walk() if instruction.opcode == "kFusion" else [instruction]:
            if part.opcode == "kConstant" and part.largest_size > 1:
                found.append(LargeArray(part.arrays[0], CONSTANT, part.labels or instruction.labels))
        made_by = _how_it_grows(instruction)
        if made_by is None:
            continue
        for index, array in enumerate(instruction.arrays):
            sources = _instructions_yielding(instruction, index)
            consumers, result_index = _follow_users(graph, sources, array.size, result_indices)
            producers = _producers(instruction, array.size) if made_by == "all-reduce" else ()
            shard_count = _shard_count(instruction, index) if made_by == "all-gather" else 1
            found.append(
                LargeArray(array, made_by, instruction.labels, shard_count, consumers, result_index, producers)
            )
    return tuple(found)


def _how_it_grows(instruction: HloInstruction) -> str | None:
    """Return the `made_by` of the instruction's results, or None if they cannot be the first copy of a whole field."""
    if instruction.finished_collective in ("all-gather", "all-reduce"):
        return instruction.finished_collective
    # The result of an asynchronous op's `start` holds its operands too, so such an op is judged at its `done`.
    if instruction.opcode in _FORWARDING_OPCODES or instruction.opcode.endswith("Start"):
        return None
    # If an operand is at least half as large as the result, the array became large earlier.
    largest_operand = max((operand.largest_size for operand in instruction.operands), default=0)
    return COMPUTED if 2 * largest_operand < instruction.largest_size else None


def _shard_count(all_gather: HloInstruction, index: int) -> int:
    """Return how many shards are joined in result `index` of an all-gather."""
    # The shards of an asynchronous all-gather are the operands of its `start`, which is the operand of its `done`.
    start = all_gather.operands[0] if all_gather.opcode.endswith("Done") else all_gather
    shard_size = start.operands[index].largest_size
    return all_gather.arrays[index].size // max(shard_size, 1)


def _instructions_yielding(instruction: HloInstruction, index: int) -> list[HloInstruction]:
    """Return the instructions whose result is array `index` of `instruction`: itself, or those that unpack a tuple."""
    if len(instruction.arrays) == 1:
        return [instruction]
    unpacking = [user for user in instruction.users if user.opcode == "kGetTupleElement"]

    def unpacks_array(user: HloInstruction) -> bool:
        # The text is like `get-tuple-element(%t), index=1, metadata=...`, or ends after the index.
        _, _, after_key = user.text.partition("index=")
        written_index, _, _ = after_key.partition(",")
        return written_index == str(index)

    return [user for user in unpacking if unpacks_array(user)]


def _producers(instruction: HloInstruction, size: int) -> tuple[Labels, ...]:
    """Return the labels of the nearest ops before `instruction` whose results have `size` elements."""
    labels = []
    operands = [instruction]
    for _ in range(_MAX_PRODUCER_DEPTH):
        operands = [operand for user in operands for operand in user.operands if operand.largest_size == size]
        labels += [operand.labels for operand in operands if operand.labels]
    return tuple(dict.fromkeys(labels))


def _follow_users(
    graph: HloGraph, sources: list[HloInstruction], size: int, result_indices: dict[HloInstruction, int]
) -> tuple[tuple[Labels, ...], int | None]:
    """Follow an array of `size` elements through its users, breadth first, while it keeps over half that size.

    Return the `consumers` and the `result_index` of a `LargeArray`. All ops inside a fusion, a loop or a conditional
    that takes or returns the array count as its consumers.
    """
    consumers: dict[Labels, None] = {}
    result_index = None
    pending = deque(sources)
    seen = set(sources)
    while pending and len(seen) < _MAX_CONSUMERS:
        instruction = pending.popleft()
        if result_index is None:
            result_index = result_indices.get(instruction)
        # The root of a loop's body or of a branch has no users. Its value goes on as the result of the op around it.
        caller = graph.callers_by_root.get(instruction)
        for user in instruction.users if caller is None else [caller]:
            if user in seen:
                continue
            seen.add(user)
            consumers.update(dict.fromkeys(part.labels for part in user.walk() if part.labels))
            if 2 * user.largest_size > size:
                pending.append(user)
    return tuple(consumers), result_index
