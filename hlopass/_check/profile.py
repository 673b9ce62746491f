"""Which ops take a program's time, by the lines and the layers that they come from."""

from __future__ import annotations

import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from hlopass._check.execute import LoadedProgram
from hlopass._check.hlo_stats import labels_of
from hlopass._diagnostics import source_frames
from hlopass._locations import layer_of, source_of
from hlopass._report import Table
from hlopass.dialect_utils.conv.words import role_of
from hlopass.dialect_utils.ir.calls import nested_ops
from hlopass.dialect_utils.ir.modules import copy_module
from hlopass.dialect_utils.ir.ops import find_ops, is_op, name_of

_ROWS = 5
_ROLE_MARK = " as "
# Their time is that of the ops inside them.
_HOLDERS = "kWhile", "kConditional", "kCall"


class Spot(NamedTuple):
    source: str
    layer: str
    op: str


def with_roles(original: ir.Module) -> ir.Module:
    """A copy in which a layer's two gradients have different names, which the ops that replace them inherit."""
    module = copy_module(original)
    with module.context:
        for op in find_ops(module, stablehlo.ConvolutionOp, stablehlo.DotGeneralOp):
            if role := role_of(op) if is_op(op, stablehlo.ConvolutionOp) else _role_of_product(op):
                op.operation.location = ir.Location.name(f"{name_of(op.location)}{_ROLE_MARK}{role}", op.location)
    return module


def _role_of_product(op: ir.OpView) -> str | None:
    """If it is a gradient of a dense layer."""
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    if numbers.lhs_batching_dimensions:
        return None
    return "input gradient" if op.operands[0].type.rank - 1 in numbers.lhs_contracting_dimensions else "kernel gradient"


class Labelled:
    """A copy of a module in which each op is named by a number, which XLA hands on to what it makes of the op."""

    def __init__(self, original: ir.Module) -> None:
        self.module, self._locations = copy_module(original), list[ir.Location]()
        with self.module.context:
            for op in nested_ops(self.module)[:-1]:
                if not isinstance(op, func.FuncOp):
                    label = ir.Location.name(f"hlopass_{len(self._locations)}_", op.location)
                    self._locations.append(op.location)
                    op.operation.location = label

    def spot(self, labels: Sequence[str]) -> Spot:
        return _spot([self._locations[int(label)] for label in labels])

    def time_spent(self, loaded: LoadedProgram) -> Mapping[Spot, float]:
        """Seconds, on all devices together. Empty if the profiler is in use, or has nothing to say."""
        labels = {
            instruction.name: _labels(instruction)
            for instruction in loaded.instructions()
            if instruction.opcode.name not in _HOLDERS
        }
        spent: dict[Spot, float] = defaultdict(float)
        for name, seconds in _profile(loaded).items():
            if name in labels:
                spent[self.spot(labels[name])] += seconds
        return spent


def _labels(instruction: Any) -> list[str]:
    found = labels_of(instruction)
    # When XLA lays a convolution out anew, the transpose after it keeps the name.
    if not found and instruction.opcode.name in ("kConvolution", "kBitcast") and instruction.users():
        return _labels(instruction.users()[0])
    return found


def _spot(locations: Sequence[ir.Location]) -> Spot:
    """`locations` are those of the calls that lead to an op, and then its own."""
    if not locations:
        return Spot("", "", "added by XLA")
    name = "/".join(map(name_of, locations))
    # The ops inside one of JAX's own functions have no line.
    place = next((location for location in reversed(locations) if any(source_frames(location))), locations[-1])
    op, _, role = name.rpartition("/")[2].partition(_ROLE_MARK)
    direction = role if role.endswith("gradient") else "backward"
    return Spot(source_of(place), layer_of(name), op + f", {direction}" * ("transpose(" in name))


def _profile(loaded: LoadedProgram) -> Mapping[str, float]:
    runs: dict[str, list[tuple[float, float]]] = defaultdict(list)
    ends: dict[str, list[float]] = defaultdict(list)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            with jax.profiler.trace(folder, profiler_options=options):
                loaded.run()
        except RuntimeError:
            return {}
        for file in Path(folder).rglob("*.xplane.pb"):
            data = jax.profiler.ProfileData.from_file(str(file))
            for event in (event for plane in data.planes for line in plane.lines for event in line.events):
                if name := dict(event.stats).get("hlo_op"):
                    runs[name].append((event.start_ns, event.start_ns + event.duration_ns))
                elif event.name.startswith("end: "):
                    ends[event.name.removeprefix("end: ")].append(event.start_ns)
    seconds = {}
    for name, spans in runs.items():
        starts, stops = zip(*spans, strict=True)
        # An op that hands its work to other threads returns at once, and its end is an event of its own.
        seconds[name] = 1e-9 * (sum(ends[name] if len(ends[name]) == len(spans) else stops) - sum(starts))
    return seconds


@dataclass(frozen=True, repr=False)
class HotSpots(Table):
    """Each row has a spot, and its seconds in stock and with hlopass."""

    rows: tuple[tuple[Spot, float, float], ...]

    _HEADER = ("source", "layer", "op", "stock", "hlopass")

    def _cells(self) -> list[Sequence[str]]:
        return [
            (*spot, *(f"{taken * 1e3:.3f} ms" if taken else "" for taken in seconds)) for spot, *seconds in self.rows
        ]

    def _summary(self) -> str:
        return (
            "These ops take most of one profiled run, and may overlap. What XLA fuses counts for the fusion's last op."
        )


def hot_spots(stock: Mapping[Spot, float], rewritten: Mapping[Spot, float]) -> HotSpots | None:
    """The largest of each side, stock's first."""
    spots = dict.fromkeys(spot for side in (stock, rewritten) for spot, _ in Counter(side).most_common(_ROWS))
    return HotSpots(tuple((spot, stock.get(spot, 0), rewritten.get(spot, 0)) for spot in spots)) if spots else None
