"""Which letters and tiles of `Geometry` are worth trying on a problem."""

from __future__ import annotations

import itertools
import math

from hlopass.dialect_utils._convolution import Window
from hlopass.passes.forms.band import period
from hlopass.passes.forms.platforms import is_gpu
from hlopass.passes.forms.problem import Problem, Task

# Taps out writes one slice for each tap.
_MOST_TAPS_OUT = 32

Pattern = tuple[str, tuple[int, ...]]


def patterns(task: Task, problem: Problem, kept: int) -> list[Pattern]:
    """Letters and tiles that keep `kept` dimensions, and split the others between the input and the kernel."""
    conv, windows = problem.conv, problem.conv.windows
    free, found = conv.rank - kept, []
    for outs, outs_first in itertools.product(range(free + 1), (False, True)):
        sides = ["o"] * outs + ["i"] * (free - outs) if outs_first else ["i"] * (free - outs) + ["o"] * outs
        found.append(list(map(_letter_and_tile, windows, sides + ["k"] * kept)))
        if free and conv.outputs <= 16:
            # The same, with the last free dimension moved to the end and cut into tiles.
            before = list(map(_letter_and_tile, windows, sides[:-1] + ["k"] * kept))
            found += [[*before, ("i", tile)] for tile in _long_tiles(task, windows[-1], conv.outputs)]
    # With the dilation's holes left in, there are no zeros in the kernel.
    if not kept:
        found += [[(side, 0)] * free for side in "io"]
    usable = (
        pattern
        for pattern in found
        if all(
            letter != "o" or w.taps <= _MOST_TAPS_OUT * (tile or 1)
            for w, (letter, tile) in zip(windows, pattern, strict=True)
        )
    )
    return list(dict.fromkeys(("".join(letter for letter, _ in p), tuple(tile for _, tile in p)) for p in usable))


def _letter_and_tile(window: Window, side: str) -> tuple[str, int]:
    if window.taps > window.output and side == "o":
        # The shifted copies of a kernel gradient run over its few outputs, not over its taps.
        return "i", window.output
    return side, phase_tile(window)


def phase_tile(window: Window) -> int:
    return period(window) if window.input_dilation > 1 else 0


def _long_tiles(task: Task, window: Window, outputs: int) -> list[int]:
    if window.taps > window.output:
        tiles = [round(math.sqrt(window.output))] if window.output >= 8 else []
    else:
        wanted = feature_counts(task) if window.taps <= 64 else (32, 128)
        tiles = [features // outputs for features in wanted] + [window.output] * (window.output <= 64)
    unit = period(window)
    return sorted({min(-(-tile // unit) * unit, window.output) for tile in tiles if tile > 1})


def feature_counts(task: Task) -> tuple[int, ...]:
    """How many features a band or a merge of groups aims at."""
    return (32,) if is_gpu(task.platform) else (8, 16, 32)
