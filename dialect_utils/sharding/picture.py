"""Drawing which device holds which tile."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from hlopass.dialect_utils.ir.ops import find_ops, nested_ops
from hlopass.dialect_utils.sharding.annotations import defined_values, shape_of
from hlopass.dialect_utils.sharding.module_shardings import ModuleShardings
from hlopass.dialect_utils.sharding.tiles import ShardingError, spell
from hlopass.dialect_utils.sharding.value import Sharding

_MAX_DRAWN_DEVICES = 512
_UNTILED = {
    "replicated": "every device holds all of it",
    "manual": "each device holds a value of its own",
    "unreduced": "each device holds a part of a sum",
}


def draw_tiles(sharding: Sharding, shape: Sequence[int]) -> list[str]:
    """A grid with the devices of each tile. The last cut dimension runs across, and the others run down."""
    if sharding.kind == "maximal":
        return [f"device {sharding.unique_device} holds all of it"]
    if sharding._tiles is None:
        return [_UNTILED[sharding.kind]] if sharding.kind in _UNTILED else []
    if faults := sharding.faults(shape):
        return faults
    if sharding._tiles.size > _MAX_DRAWN_DEVICES:
        return [f"{sharding._tiles.size} devices are too many to draw"]
    counts, devices = sharding.tile_counts, sharding.devices
    cut = [axis for axis, count in enumerate(counts) if count > 1]

    def label(axis: int, index: int) -> str:
        if shape[axis] < 0:
            return f"d{axis} tile {index}"
        size = math.ceil(shape[axis] / counts[axis])
        return f"d{axis} {min(index * size, shape[axis])}:{min((index + 1) * size, shape[axis])}"

    def labels(axes: list[int]) -> list[str]:
        indices = itertools.product(*(range(counts[axis]) for axis in axes))
        return [", ".join(map(label, axes, index)) for index in indices]

    columns, rows = labels(cut[-1:]), labels(cut[:-1])
    cells = [[spell(np.sort(cell)) for cell in row] for row in devices.reshape(len(rows), len(columns), -1)]
    width, margin = max(map(len, itertools.chain(columns, *cells))), max(map(len, rows))
    rule = f"{'':{margin}} +" + f"{'-' * (width + 2)}+" * len(columns)
    lines = [f"{'':{margin}}  " + "".join(f" {column:^{width}}  " for column in columns), rule]
    for name, row in zip(rows, cells, strict=True):
        lines += [f"{name:>{margin}} |" + "".join(f" {cell:^{width}} |" for cell in row), rule]
    return [line.rstrip() for line in lines]


def draw_shardings(module: ir.Module) -> str:
    """MLIR comments with one picture for each type and sharding in a function, under the values that have them."""
    shardings = ModuleShardings(module)
    lines = []
    for function in find_ops(module, func.FuncOp):
        state = ir.AsmState(function.operation)
        names: dict[tuple[Sharding | str, ir.Type], list[str]] = defaultdict(list)
        for op in [function, *nested_ops(function)[:-1]]:
            for value in filter(lambda value: shape_of(value.type), defined_values(op)):
                try:
                    found = shardings.sharding(value) or "unknown, or different between call sites"
                except ShardingError as error:
                    found = f"invalid: {error}"
                names[found, value.type].append(value.get_name(state))
        for (sharding, kind), values in names.items():
            lines.append(f"@{function.sym_name.value} {', '.join(values)} : {kind} {sharding}")
            if isinstance(sharding, Sharding):
                lines += [f"  {line}" for line in draw_tiles(sharding, shape_of(kind))]
    return "".join(f"// {line}\n" for line in lines)
