"""What a program consists of, once XLA has compiled it for an accelerator."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

LONG_WINDOW, LOOP_NEST = "long window", "loop nest"
_COLLECTIVES = {
    "kAllGather": "all-gather",
    "kAllReduce": "all-reduce",
    "kAllToAll": "all-to-all",
    "kCollectiveBroadcast": "collective-broadcast",
    "kCollectivePermute": "collective-permute",
    "kReduceScatter": "reduce-scatter",
}
_LAUNCHED = "kFusion", "kCustomCall", "kCopy", "kConvolution"


class Transfer(NamedTuple):
    """A collective of a compiled program."""

    kind: str
    labels: list[str]
    bytes: int
    """Of its results on one device, each time."""
    times: int
    """In one run. A loop of unknown length counts once."""


@dataclass(frozen=True)
class CompiledStats:
    """The counters count each op once, wherever it stands."""

    memory: int
    """Temporary bytes on one device, without a library's scratch space."""
    routines: Counter[str]
    """What the products became: cuDNN's routines by name, `matmul`, `LONG_WINDOW` or `LOOP_NEST`."""
    collectives: Counter[str]
    collectives_in_loops: Counter[str]
    kernels: int
    """The launches of one run: each trip of a loop counts, and of a conditional the shortest branch."""
    transfers: tuple[Transfer, ...] = ()


def compiled_stats_of(executable: Any, platform: str) -> CompiledStats:
    module = _Module(executable.hlo_modules()[0])
    routines, outside, inside = Counter[str](), Counter[str](), Counter[str]()
    for op, in_loop, fusion in module.walk(module.entry):
        if collective := _COLLECTIVES.get(op.opcode.name.removesuffix("Start")):
            (inside if in_loop else outside)[collective] += 1
        elif routine := _routine(op, fusion):
            routines[routine] += 1
    memory = executable.get_compiled_memory_stats().temp_size_in_bytes
    transfers = tuple(module.transfers(module.entry, 1))
    return CompiledStats(memory, routines, outside, inside, module.kernels(module.entry), transfers)


def transfers_of(executable: Any) -> tuple[Transfer, ...]:
    """Of a conditional, those of the branch that moves the most."""
    module = _Module(executable.hlo_modules()[0])
    return tuple(module.transfers(module.entry, 1))


def labels_of(op: Any) -> list[str]:
    """The numbers that `Labelled` gave the calls that lead to an op, and then the op."""
    name = op.to_string().partition("op_name=")[2].partition(" ")[0].partition(";")[0]
    return re.findall(r"hlopass_(\d+)_", name)


class _Module:
    """jaxlib gives an instruction's opcode as a value, and the rest, in some versions, only as text."""

    def __init__(self, module: Any) -> None:
        self._computations = {computation.name: computation for computation in module.computations()}
        self.entry = module.make_nonfusion_computations()[-1]

    def walk(self, computation: Any, in_loop: bool = False, fusion: Any = None) -> Iterator[tuple[Any, bool, Any]]:
        """Each instruction, whether it is in a loop, and the fusion that holds it."""
        for op in self._instructions(computation):
            yield op, in_loop, fusion
            for callee in self._callees(op):
                kind = op.opcode.name
                yield from self.walk(callee, in_loop or kind == "kWhile", op if kind == "kFusion" else fusion)

    def kernels(self, computation: Any) -> int:
        total = 0
        for op in self._instructions(computation):
            if op.opcode.name in _LAUNCHED:
                total += 1
            elif counts := [self.kernels(callee) for callee in self._callees(op)]:
                total += min(counts) if op.opcode.name == "kConditional" else sum(counts) * _trips(op)
        return total

    def transfers(self, computation: Any, times: int) -> Iterator[Transfer]:
        for op in self._instructions(computation):
            # The start of a collective has its operands among its results, and its end does not.
            if kind := _COLLECTIVES.get(op.opcode.name.removesuffix("Done")):
                yield Transfer(kind, labels_of(op), _result_bytes(op), times)
            inner = [list(self.transfers(callee, times * _trips(op))) for callee in self._callees(op)]
            if op.opcode.name == "kConditional":
                inner = [max(inner, key=lambda branch: sum(each.bytes * each.times for each in branch))]
            yield from (transfer for transfers in inner for transfer in transfers)

    def _instructions(self, computation: Any) -> Iterator[Any]:
        for op in computation.instructions():
            if op.opcode.name == "kAsyncStart":
                yield op.async_wrapped_root()
            elif op.opcode.name not in ("kAsyncUpdate", "kAsyncDone"):
                yield op

    def _callees(self, op: Any) -> list[Any]:
        if op.opcode.name not in ("kFusion", "kWhile", "kConditional", "kCall"):
            return []
        found = re.findall(r"(?:calls|to_apply|body|condition|_computations?)=(\{[^}]*|%[^\s,]+)", op.to_string())
        return [self._computations[name] for names in found for name in re.findall(r"%([^\s,]+)", names)]


def _result_bytes(op: Any) -> int:
    result = re.split(r"[)}\]] [a-z-]+\(", op.to_string().partition(" = ")[2])[0] + "]"
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", result)
    return sum(math.ceil(int(bits or 8) / 8) * math.prod(map(int, re.findall(r"\d+", shape))) for bits, shape in arrays)


def _trips(op: Any) -> int:
    if op.opcode.name != "kWhile":
        return 1
    known = re.search(r'"known_trip_count":\{"n":"(\d+)"', op.to_string())
    return int(known[1]) if known else 1


def _routine(op: Any, fusion: Any) -> str | None:
    if op.opcode.name == "kDot":
        return "matmul"
    if op.opcode.name == "kConvolution":
        return "cuDNN fusion" if fusion and "__cudnn$fusion" in fusion.to_string() else LOOP_NEST
    if op.opcode.name != "kCustomCall":
        return None
    target = re.search(r'custom_call_target="__(cudnn|cublas)\$(\w+)', text := op.to_string())
    if not target or target[1] == "cublas":
        return target and "matmul"
    return LONG_WINDOW if target[2].endswith("Forward") and _has_long_window(text) else target[2]


def _has_long_window(text: str) -> bool:
    """Whether it is a kernel gradient that runs as a forward convolution: few outputs, each of which walks an image."""
    taps = re.findall(r"window=\{size=([\dx]+)", text)
    shape, labels = re.findall(r" = \(?\w+\[([\d,]+)\].*dim_labels=\w+->(\w+)", text)[0]
    outputs = math.prod(int(size) for size, label in zip(shape.split(","), labels, strict=True) if label.isdigit())
    return bool(taps) and math.prod(map(int, taps[0].split("x"))) > 4 * outputs
