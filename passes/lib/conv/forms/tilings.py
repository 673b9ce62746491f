"""Which letters and tiles of `Geometry` are worth trying on a problem."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.sizes import round_up
from hlopass.passes.lib.conv.forms.lowerings.band import period
from hlopass.passes.lib.conv.problem.task import Problem

# Taps out writes one slice for each tap.
_MOST_TAPS_OUT = 32

Tiling = tuple[str, tuple[int, ...]]


def tilings(problem: Problem, kept: int, features: Sequence[int]) -> list[Tiling]:
    """Letters and tiles that keep `kept` dimensions, and split the others between the input and the kernel.

    A band aims at each of these counts of `features`.
    """
    conv, windows = problem.conv, problem.conv.windows
    free, found = conv.rank - kept, []
    for outs, outs_first in itertools.product(range(free + 1), (False, True)):
        sides = ["o"] * outs + ["i"] * (free - outs) if outs_first else ["i"] * (free - outs) + ["o"] * outs
        found.append(list(map(_letter_and_tile, windows, sides + ["k"] * kept)))
        if free and conv.outputs <= 16:
            # The same, with the last free dimension moved to the end and cut into tiles.
            before = list(map(_letter_and_tile, windows, sides[:-1] + ["k"] * kept))
            found += [[*before, ("i", tile)] for tile in _long_tiles(windows[-1], conv.outputs, features)]
    # With the dilation's holes left in, there are no zeros in the kernel.
    if not kept:
        found += [[(side, 0)] * free for side in "io"]
    usable = (
        tiling
        for tiling in found
        if all(
            letter != "o" or w.taps <= _MOST_TAPS_OUT * (tile or 1)
            for w, (letter, tile) in zip(windows, tiling, strict=True)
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


def _long_tiles(window: Window, outputs: int, features: Sequence[int]) -> list[int]:
    if window.taps > window.output:
        tiles = [round(math.sqrt(window.output))] if window.output >= 8 else []
    else:
        wanted = features if window.taps <= 64 else (32, 128)
        tiles = [count // outputs for count in wanted] + [window.output] * (window.output <= 64)
    unit = period(window)
    return sorted({min(round_up(tile, unit), window.output) for tile in tiles if tile > 1})
