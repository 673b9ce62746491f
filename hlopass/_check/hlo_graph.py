"""Read the optimised HLO of a compiled executable.

This is the program after partitioning, so every shape in it is the shape on one device. jaxlib gives the opcode, the
operands and the users of an instruction as values. Some versions give the rest only as text, which is parsed here.

A *label* is a number that `labels.py` gives to a StableHLO op before compiling, and that XLA copies into the metadata
of the instructions that it makes of the op.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from hlopass._check.labels import Labels, parse_labels

# The collectives by their opcode in jaxlib, with the name that HLO text and the reports use.
COLLECTIVE_NAMES = {
    "kAllGather": "all-gather",
    "kAllReduce": "all-reduce",
    "kAllToAll": "all-to-all",
    "kCollectiveBroadcast": "collective-broadcast",
    "kCollectivePermute": "collective-permute",
    "kReduceScatter": "reduce-scatter",
}
CONTROL_FLOW_OPCODES = ("kWhile", "kConditional", "kCall")


class HloArray(NamedTuple):
    """The type of one array in the result of an instruction."""

    dtype: str
    """The name in HLO text: `f32`, `bf16`, `pred`."""
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        """The size in bytes, where an element takes at least one byte."""
        bits = re.search(r"\d+", self.dtype)
        return self.size * (math.ceil(int(bits[0]) / 8) if bits else 1)

    def __str__(self) -> str:
        return "x".join([*map(str, self.shape), self.dtype])


class HloInstruction:
    """One instruction, whose text is parsed on demand."""

    def __init__(self, graph: HloGraph, instruction: Any) -> None:
        self._graph = graph
        self._instruction = instruction
        self.name: str = instruction.name
        # The name of the opcode in jaxlib, such as `kFusion`.
        self.opcode: str = instruction.opcode.name

    @cached_property
    def text(self) -> str:
        """The instruction's line of HLO text."""
        return self._instruction.to_string()

    @cached_property
    def labels(self) -> Labels:
        """The labels of the op that the instruction came from."""
        return parse_labels(self.text)

    @cached_property
    def arrays(self) -> list[HloArray]:
        """The arrays of the result. A tuple has several."""
        # The result type stands between ` = ` and the opcode: `%x = (f32[2,3]{1,0}, s32[]) all-reduce(...)`.
        _, _, definition = self.text.partition(" = ")
        # The split takes away the type's last bracket. If that closed a shape, as in `f32[2]`, it must be put back. A
        # spare one does no harm.
        result_type = re.split(r"[)}\]] [a-z-]+\(", definition)[0] + "]"
        matches = re.findall(r"(pred|[a-z]+\d+\w*)\[([\d,]*)\]", result_type)
        return [HloArray(dtype, tuple(map(int, re.findall(r"\d+", shape)))) for dtype, shape in matches]

    @property
    def largest_size(self) -> int:
        """The number of elements in the largest array of the result."""
        return max((array.size for array in self.arrays), default=0)

    @property
    def operands(self) -> list[HloInstruction]:
        """The instructions whose results this one reads."""
        return [self._graph.wrap(operand) for operand in self._instruction.operands()]

    @property
    def users(self) -> list[HloInstruction]:
        """The instructions that read the result of this one."""
        return [self._graph.wrap(user) for user in self._instruction.users()]

    @property
    def finished_collective(self) -> str | None:
        """The name of the collective whose result this instruction yields, or None.

        An asynchronous collective counts at its `done` instruction, since the result of its `start` holds the
        operands as well.
        """
        return COLLECTIVE_NAMES.get(self.opcode.removesuffix("Done"))

    @property
    def known_trips(self) -> int | None:
        """The trip count of a `while` instruction, or None if XLA has not found it."""
        known = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.text)
        return int(known[1]) if known else None

    @cached_property
    def callees(self) -> list[list[HloInstruction]]:
        """The instructions of each computation that a fusion, a loop, a conditional or a call runs."""
        if self.opcode != "kFusion" and self.opcode not in CONTROL_FLOW_OPCODES:
            return []
        # An attribute names one computation, as in `body=%a`, or several, as in `branch_computations={%a, %b}`.
        attributes = re.findall(r"(?:calls|to_apply|body|condition|_computations?)=(\{[^}]*|%[^\s,]+)", self.text)
        names = [name for attribute in attributes for name in re.findall(r"%([^\s,]+)", attribute)]
        return [self._graph.computation(name) for name in names]

    def walk(self) -> Iterator[HloInstruction]:
        """Yield this instruction, and then all instructions of the computations that it runs, at any depth."""
        yield self
        for callee in self.callees:
            for instruction in callee:
                yield from instruction.walk()


class HloGraph:
    """The instructions of an executable. `entry` lists those of its entry computation."""

    def __init__(self, executable: Any) -> None:
        # jaxlib's instructions point into the module, so it must stay alive.
        self._module = executable.hlo_modules()[0]
        self._computations = {computation.name: computation for computation in self._module.computations()}
        self._wrapped: dict[str, HloInstruction] = {}
        # The computations are listed with callees before their callers, so the entry computation is last.
        self.entry = self.computation(self._module.make_nonfusion_computations()[-1].name)

    def wrap(self, instruction: Any) -> HloInstruction:
        """Return the one `HloInstruction` for an instruction of jaxlib's, so that its text is parsed only once."""
        if instruction.name not in self._wrapped:
            self._wrapped[instruction.name] = HloInstruction(self, instruction)
        return self._wrapped[instruction.name]

    def computation(self, name: str) -> list[HloInstruction]:
        """Return the instructions of a computation.

        An `async-start` is replaced by the instruction that it wraps. Its `async-update` and `async-done` are left out.
        """
        instructions = []
        for instruction in self._computations[name].instructions():
            if instruction.opcode.name == "kAsyncStart":
                instructions.append(self.wrap(instruction.async_wrapped_root()))
            elif instruction.opcode.name not in ("kAsyncUpdate", "kAsyncDone"):
                instructions.append(self.wrap(instruction))
        return instructions

    def unfused_instructions(self) -> list[HloInstruction]:
        """Return every instruction that is not inside a fusion. Only these store their results, and have a time."""
        computations = self._module.make_nonfusion_computations()
        return [self.wrap(instruction) for computation in computations for instruction in computation.instructions()]

    @cached_property
    def callers_by_root(self) -> dict[HloInstruction, HloInstruction]:
        """The loop, conditional or call that runs each computation, by the root instruction of that computation."""
        return {
            instruction: caller
            for caller in self.unfused_instructions()
            if caller.opcode in CONTROL_FLOW_OPCODES
            for callee in caller.callees
            for instruction in callee
            if instruction.name in self._root_names
        }

    @cached_property
    def _root_names(self) -> set[str]:
        """The names of the instructions that yield the result of a computation. Only the module's text marks them."""
        return set(re.findall(r"^\s*ROOT %?(\S+) = ", self._module.to_string(), re.MULTILINE))

    @cached_property
    def results(self) -> list[HloInstruction]:
        """The instruction that yields each result of the program."""
        # The root is missing from `entry` if it is an `async-done`. The last instruction then stands in for it.
        root = next((instruction for instruction in self.entry if instruction.name in self._root_names), self.entry[-1])
        return root.operands if root.opcode == "kTuple" else [root]
