"""Finding the zeros of a constant kernel, so that a form can skip them.

The result is part of a `Task`. `ShiftedSum` uses it to leave out taps, and `Patches` to replace a one-hot kernel by
copies.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.conv.op import Layout

# No form writes out more terms than this, so a longer list would only slow down the planner's cache.
_MAX_TERMS = 1024


@dataclass(frozen=True)
class Sparsity:
    """Where a constant kernel is not zero.

    A *term* is an input feature of a group and a tap, `(c, w0, w1, ...)`. The 1-D kernel [1, 0, -1] has the terms
    (0, 0) and (0, 2). A kernel is *one-hot* if each output feature has a weight of 1 for one term, and 0 for the rest.
    """

    terms: tuple[tuple[int, ...], ...]
    """The terms whose weight is not zero for some output feature."""
    picks: tuple[tuple[int, ...], ...] | None
    """For a kernel that is one-hot and the same in every group, the term that each output feature copies. Otherwise
    None.
    """


def sparsity_of(kernel: np.ndarray | None, conv: Convolution, layout: Layout) -> Sparsity | None:
    """Return the sparsity of a kernel, whose elements are given in the op's layout.

    Return None if the kernel is not constant (`kernel` is None). Also return None if it uses every term, or more than
    `_MAX_TERMS` of them, unless it is one-hot and the same in every group.
    """
    if kernel is None:
        return None
    reversed_dims = tuple(d for d, window in enumerate(conv.windows) if window.reversed)
    # The axes become (*taps, input feature, output feature), with the taps in the order in which they meet the input.
    kernel = np.flip(kernel.transpose(layout.kernel), reversed_dims)
    # The axes become (input feature, *taps, group, output feature), so that the leading ones index a term.
    weights = np.moveaxis(kernel, -2, 0).reshape(conv.inputs, *kernel.shape[:-2], conv.groups, conv.outputs)
    is_used = (weights != 0).any((-2, -1))
    picks = _one_hot_picks(weights, conv.outputs)
    if not picks and (is_used.all() or is_used.sum() > _MAX_TERMS):
        return None
    return Sparsity(tuple(map(tuple, np.argwhere(is_used).tolist())), picks)


def _one_hot_picks(weights: np.ndarray, outputs: int) -> tuple[tuple[int, ...], ...] | None:
    """Return the term that each output feature copies, or None unless all groups have the same one-hot kernel.

    The axes of `weights` are (*term, group, output feature), and a group has `outputs` output features.
    """
    first_group = np.moveaxis(weights[..., 0, :], -1, 0)
    # Each row is (output feature, *term). The rows are sorted, so with one weight for each output feature, the first
    # column counts 0, 1, 2 and so on.
    non_zeros = np.argwhere(first_group)
    is_one_hot = non_zeros[:, 0].tolist() == list(range(outputs)) and np.isin(first_group, (0, 1)).all()
    if not is_one_hot or not (weights == weights[..., :1, :]).all():
        return None
    return tuple(map(tuple, non_zeros[:, 1:].tolist()))
