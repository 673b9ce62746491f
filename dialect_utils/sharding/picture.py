"""Drawing which device holds which tile of each value, for `hlopass-opt --print-shardings`."""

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
from hlopass.dialect_utils.sharding.tiles import ShardingError, format_numbers
from hlopass.dialect_utils.sharding.value import Sharding

_MAX_DRAWN_DEVICES = 512
# What is printed in place of a grid for the kinds of sharding that have no tiles.
_UNTILED = {
    "replicated": "every device holds all of it",
    "manual": "each device holds a value of its own",
    "unreduced": "each device holds a part of a sum",
}


def draw_tiles(sharding: Sharding, shape: Sequence[int]) -> list[str]:
    """Return the lines of a grid with the devices of each tile of a tensor of `shape`, or else one that says why not.

    The last sharded dimension runs across, and the others run down.
    """
    if sharding.kind == "maximal":
        return [f"device {sharding.unique_device} holds all of it"]
    if sharding._tiles is None:
        return [_UNTILED[sharding.kind]] if sharding.kind in _UNTILED else []
    if faults := sharding.faults(shape):
        return faults
    if sharding._tiles.size > _MAX_DRAWN_DEVICES:
        return [f"{sharding._tiles.size} devices are too many to draw"]
    counts = sharding.tile_counts
    tiled_axes = [axis for axis, count in enumerate(counts) if count > 1]

    def label(axis: int, index: int) -> str:
        """Name one tile along one axis by its range, such as "d0 3:6", or by its index if the size is dynamic."""
        if shape[axis] < 0:
            return f"d{axis} tile {index}"
        size = math.ceil(shape[axis] / counts[axis])
        return f"d{axis} {min(index * size, shape[axis])}:{min((index + 1) * size, shape[axis])}"

    def labels(axes: list[int]) -> list[str]:
        """Name each combination of tiles along `axes`, in row-major order."""
        indices = itertools.product(*(range(counts[axis]) for axis in axes))
        return [", ".join(map(label, axes, index)) for index in indices]

    columns = labels(tiled_axes[-1:])
    rows = labels(tiled_axes[:-1])
    # The last dimension of the grid holds the devices that share a tile.
    grid = sharding.devices.reshape(len(rows), len(columns), -1)
    texts = [[format_numbers(np.sort(devices)) for devices in row] for row in grid]
    width = max(map(len, itertools.chain(columns, *texts)))
    margin = max(map(len, rows))
    indent = " " * margin
    cell_border = "-" * (width + 2) + "+"
    rule = f"{indent} +{cell_border * len(columns)}"
    lines = [f"{indent}  " + "".join(f" {column:^{width}}  " for column in columns), rule]
    for name, row in zip(rows, texts, strict=True):
        lines += [f"{name:>{margin}} |" + "".join(f" {text:^{width}} |" for text in row), rule]
    return [line.rstrip() for line in lines]


def draw_shardings(module: ir.Module) -> str:
    """Return MLIR comments that draw the shardings of all tensors in `module`, scalars aside.

    The values of a function that have the same type and sharding are listed together, above one picture.
    """
    shardings = ModuleShardings(module)
    lines = []
    for function in find_ops(module, func.FuncOp):
        state = ir.AsmState(function.operation)
        names: dict[tuple[Sharding | str, ir.Type], list[str]] = defaultdict(list)
        # `nested_ops` ends with the function itself. It is moved to the front, so that its arguments are listed first.
        for op in [function, *nested_ops(function)[:-1]]:
            for value in defined_values(op):
                if not shape_of(value.type):
                    continue
                try:
                    found = shardings.sharding(value) or "unknown, or different between call sites"
                except ShardingError as error:
                    found = f"invalid: {error}"
                names[found, value.type].append(value.get_name(state))
        for (sharding, value_type), values in names.items():
            lines.append(f"@{function.sym_name.value} {', '.join(values)} : {value_type} {sharding}")
            if isinstance(sharding, Sharding):
                lines += [f"  {line}" for line in draw_tiles(sharding, shape_of(value_type))]
    return "".join(f"// {line}\n" for line in lines)
