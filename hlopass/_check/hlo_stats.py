"""Count what a compiled program consists of: its collectives, its library routines and its kernel launches.

`traffic.py` turns the collectives into the traffic table. The other counts are for `check(compile_for=...)`, where the
program cannot run, and so its structure is all that there is to show.

An instruction's *labels* are numbers that lead back to the StableHLO op that it came from. See `labels.py`.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hlopass._check.hlo_graph import COLLECTIVE_NAMES, HloGraph, HloInstruction
from hlopass._check.labels import Labels
from hlopass._check.large_arrays import LargeArray, large_arrays_of

# The two slow ways in which XLA:GPU runs a convolution. See `_has_long_window` for the first. The second is XLA's own
# loop nest, which it uses where cuDNN does not take the convolution.
LONG_WINDOW = "long window"
LOOP_NEST = "loop nest"

# Each instruction with one of these opcodes launches a kernel.
_LAUNCHING_OPCODES = ("kFusion", "kCustomCall", "kCopy", "kConvolution")
# A window is long if it has more than this many times as many taps as the output has positions.
_LONG_WINDOW_RATIO = 4


class EnclosingLoop(NamedTuple):
    """A `while` instruction around a collective."""

    labels: Labels
    trips: int | None
    """The trip count, or None if it is not known."""


class Transfer(NamedTuple):
    """One collective instruction of a compiled program."""

    kind: str
    """The name of the collective, such as `all-gather`."""
    labels: Labels
    bytes: int
    """The size of its results on one device, each time that it runs."""
    loops: tuple[EnclosingLoop, ...] = ()
    """The loops around it, outermost first."""

    @property
    def times(self) -> int:
        """How often it runs in one run of the program, if each loop of unknown length makes one trip."""
        return math.prod(1 if loop.trips is None else loop.trips for loop in self.loops)


@dataclass(frozen=True)
class CompiledStats:
    """The structure of a compiled program. The counters count each instruction once, even if it is in a loop."""

    memory: int
    """The temporary bytes on one device, without the scratch space of libraries."""
    routines: Counter[str]
    """What the convolutions and matmuls became: cuDNN's routines by name, `matmul`, `LONG_WINDOW` or `LOOP_NEST`."""
    collectives: Counter[str]
    """The collectives outside loops, by name."""
    collectives_in_loops: Counter[str]
    kernels: int
    """The launches in one run. Each trip of a loop counts. Of a conditional, only the branch with the fewest does."""
    transfers: tuple[Transfer, ...] = ()
    large_arrays: tuple[LargeArray, ...] = ()
    """The arrays in which one device may hold all of a tensor that the program shards (see `large_arrays.py`).

    They are collected only for a program on several devices.
    """


def compiled_stats_of(executable: Any, device_count: int) -> CompiledStats:
    """Count the instructions of an executable that was compiled for `device_count` devices."""
    graph = HloGraph(executable)
    routines = Counter[str]()
    outside_loops = Counter[str]()
    inside_loops = Counter[str]()

    def count(instructions: Sequence[HloInstruction], fusion: HloInstruction | None, *, in_loop: bool) -> None:
        for instruction in instructions:
            # An asynchronous collective is a pair of instructions, `...Start` and `...Done`. Only the first counts.
            if collective := COLLECTIVE_NAMES.get(instruction.opcode.removesuffix("Start")):
                counter = inside_loops if in_loop else outside_loops
                counter[collective] += 1
            elif routine := _routine_name(instruction, fusion):
                routines[routine] += 1
            inner_fusion = instruction if instruction.opcode == "kFusion" else fusion
            for callee in instruction.callees:
                count(callee, inner_fusion, in_loop=in_loop or instruction.opcode == "kWhile")

    count(graph.entry, fusion=None, in_loop=False)
    return CompiledStats(
        memory=executable.get_compiled_memory_stats().temp_size_in_bytes,
        routines=routines,
        collectives=outside_loops,
        collectives_in_loops=inside_loops,
        kernels=_count_launches(graph.entry),
        transfers=tuple(_transfers(graph.entry, ())),
        large_arrays=large_arrays_of(executable) if device_count > 1 else (),
    )


def transfers_of(executable: Any) -> tuple[Transfer, ...]:
    """Return the collectives of an executable. In a conditional, only the branch that moves the most counts."""
    return tuple(_transfers(HloGraph(executable).entry, ()))


def _transfers(instructions: Sequence[HloInstruction], loops: tuple[EnclosingLoop, ...]) -> Iterator[Transfer]:
    """Yield the collectives of a computation that runs inside `loops`, and those of the computations that it calls."""
    for instruction in instructions:
        # An asynchronous collective counts at `...Done` here, since the result of `...Start` holds the operands too.
        if kind := instruction.finished_collective:
            yield Transfer(kind, instruction.labels, sum(array.bytes for array in instruction.arrays), loops)
        inner_loops = loops
        if instruction.opcode == "kWhile":
            inner_loops += (EnclosingLoop(instruction.labels, instruction.known_trips),)
        by_callee = [list(_transfers(callee, inner_loops)) for callee in instruction.callees]
        if instruction.opcode == "kConditional":
            by_callee = [max(by_callee, key=lambda branch: sum(each.bytes * each.times for each in branch))]
        for transfers in by_callee:
            yield from transfers


def _count_launches(instructions: Sequence[HloInstruction]) -> int:
    """Count the kernel launches in one run of a computation. A loop of unknown length counts for one trip."""
    total = 0
    for instruction in instructions:
        if instruction.opcode in _LAUNCHING_OPCODES:
            total += 1
            continue
        by_callee = [_count_launches(callee) for callee in instruction.callees]
        if instruction.opcode == "kConditional":
            total += min(by_callee)
        elif instruction.opcode == "kWhile" and instruction.known_trips is not None:
            total += sum(by_callee) * instruction.known_trips
        else:
            total += sum(by_callee)
    return total


def _routine_name(instruction: HloInstruction, fusion: HloInstruction | None) -> str | None:
    """Return how XLA:GPU runs a convolution or a matmul, or None for any other instruction.

    `fusion` is the fusion that contains the instruction, if there is one.
    """
    if instruction.opcode == "kDot":
        return "matmul"
    if instruction.opcode == "kConvolution":
        return "cuDNN fusion" if fusion and "__cudnn$fusion" in fusion.text else LOOP_NEST
    if instruction.opcode != "kCustomCall":
        return None
    target = re.search(r'custom_call_target="__(cudnn|cublas)\$(\w+)', instruction.text)
    if target is None:
        return None
    library, routine = target.groups()
    if library == "cublas":
        return "matmul"
    return LONG_WINDOW if routine.endswith("Forward") and _has_long_window(instruction.text) else routine


def _has_long_window(text: str) -> bool:
    """Return whether a forward convolution is really a kernel gradient: it has few outputs, and each reads an image.

    The gradient of a 3x3 kernel on a 56x56 image has 9 output positions and a window of 3,136 taps.
    """
    windows = re.findall(r"window=\{size=([\dx]+)", text)
    # In `%y = (f32[8,3,3,16]{...}, ...) custom-call(...), dim_labels=b01f_01io->b01f`, find `8,3,3,16` and `b01f`.
    shape, dimension_labels = re.findall(r" = \(?\w+\[([\d,]+)\].*dim_labels=\w+->(\w+)", text)[0]
    # In `dim_labels`, the spatial dimensions are the digits.
    sizes = zip(shape.split(","), dimension_labels, strict=True)
    positions = math.prod(int(size) for size, label in sizes if label.isdigit())
    return bool(windows) and math.prod(map(int, windows[0].split("x"))) > _LONG_WINDOW_RATIO * positions
