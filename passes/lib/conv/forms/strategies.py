"""Which mixes of im2col, col2im and Toeplitz blocks are worth trying on a problem.

A product lowering computes a convolution with one product, such as a matmul. It gives each spatial dimension a
*strategy*: "i" for im2col, "o" for col2im, or "k" to keep it as a dimension of a convolution. It also gives each a
*block size*: how many neighbouring outputs one *Toeplitz block* computes at once, as extra output features, or 0 for no
blocks. `lowerings/geometry.py` has the details. With an input dilation, the taps meet the holes in a way that repeats
every few outputs, and each place in that cycle is a *phase*.

There are too many combinations to cost, so this module lists a few for `candidates.py` to make forms of.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from hlopass.dialect_utils.conv.convolution import Window
from hlopass.dialect_utils.tensor.sizes import round_up
from hlopass.passes.lib.conv.forms.lowerings.toeplitz import phase_count
from hlopass.passes.lib.conv.problem.task import Problem

# Col2im emits one slice for each tap, so it is tried only on windows of up to this many.
_MAX_COL2IM_TAPS = 32
# Toeplitz blocks supply more output features, so they are tried only on ops with up to this many.
_MAX_TOEPLITZ_FEATURES = 16

# The strategy code and the Toeplitz block size of each spatial dimension, such as ("iok", (16, 0, 0)).
StrategyChoice = tuple[str, tuple[int, ...]]


def strategy_choices(problem: Problem, kept: int, features: Sequence[int]) -> list[StrategyChoice]:
    """Return choices that keep `kept` dimensions for a convolution, and lower the others by im2col or col2im.

    The col2im dimensions come all before the im2col ones, or all after. With three dimensions of which one is kept,
    that gives "iik", "iok", "oik" and "ook". If the op has few output features, each choice also has variants with
    Toeplitz blocks on the last dimension, such as "iki". A block multiplies the product's output features by its size,
    and `features` lists the counts of them to aim at.
    """
    conv = problem.conv
    windows = conv.windows
    lowered = conv.rank - kept
    # Each entry has one (strategy, block size) for each dimension.
    found = []
    for col2im_count, col2im_first in itertools.product(range(lowered + 1), (False, True)):
        im2col = "i" * (lowered - col2im_count)
        col2im = "o" * col2im_count
        strategies = col2im + im2col if col2im_first else im2col + col2im
        found.append(list(map(_adapt_strategy, windows, strategies + "k" * kept)))
        if lowered and conv.outputs <= _MAX_TOEPLITZ_FEATURES:
            # The same, but the last dimension takes the place of the last lowered one, and gets Toeplitz blocks.
            leading = list(map(_adapt_strategy, windows, strategies[:-1] + "k" * kept))
            found += [[*leading, ("i", size)] for size in _block_sizes(windows[-1], conv.outputs, features)]
    if not kept:
        # These leave the holes of an input dilation in, so the kernel gets no zeros, and they need no NaN guard.
        found += [[(strategy, 0)] * lowered for strategy in "io"]

    choices = []
    for pairs in found:
        if not any(_has_too_many_slices(window, *pair) for window, pair in zip(windows, pairs, strict=True)):
            choices.append(("".join(strategy for strategy, _ in pairs), tuple(size for _, size in pairs)))
    return list(dict.fromkeys(choices))


def phase_block_size(window: Window) -> int:
    """Return the block size that skips the holes of a dilated input, or 0, for no blocks, if it is not dilated."""
    return phase_count(window) if window.input_dilation > 1 else 0


def _adapt_strategy(window: Window, strategy: str) -> tuple[str, int]:
    """Return the strategy and the block size that carry out `strategy` on this window."""
    if window.taps > window.output and strategy == "o":
        # A kernel gradient has too many taps for col2im. One block of all its few outputs shifts the kernel instead.
        return "i", window.output
    return strategy, phase_block_size(window)


def _has_too_many_slices(window: Window, strategy: str, block_size: int) -> bool:
    """Return whether col2im would emit too many slices. Blocks of phases divide the taps among them."""
    return strategy == "o" and window.taps > _MAX_COL2IM_TAPS * (block_size or 1)


def _block_sizes(window: Window, outputs: int, features: Sequence[int]) -> list[int]:
    """Return the Toeplitz block sizes to try on a window, for an op with `outputs` output features.

    With 2 output features, a block of 16 gives the product 32. The thresholds here only bound the search.
    """
    if window.taps > window.output:
        # In a kernel gradient, the square root balances the shifted copies of the input with those of the kernel.
        sizes = [round(math.sqrt(window.output))] if window.output >= 8 else []
    else:
        # Under a long window, even a large block is mostly real taps.
        wanted = features if window.taps <= 64 else (32, 128)
        sizes = [count // outputs for count in wanted]
        if window.output <= 64:
            sizes.append(window.output)
    # A block is a whole number of cycles of phases, but no longer than the output.
    phases = phase_count(window)
    return sorted({min(round_up(size, phases), window.output) for size in sizes if size > 1})
