"""Where a constant kernel is zero."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hlopass.dialect_utils.conv.convolution import Convolution
from hlopass.dialect_utils.conv.op import Layout

# No form writes out more terms than this, so a longer list would only slow down the planner's cache.
_MOST_TERMS = 1024


@dataclass(frozen=True)
class Sparsity:
    """What a constant kernel holds. A *term* is an input feature and a tap: (c, w0, w1, ...)."""

    terms: tuple[tuple[int, ...], ...]
    """The terms whose weight is not zero for some output."""
    picks: tuple[tuple[int, ...], ...] | None
    """The one term of each output feature, if its weight is 1 in every group and there is no other."""


def sparsity_of(kernel: np.ndarray | None, conv: Convolution, layout: Layout) -> Sparsity | None:
    if kernel is None:
        return None
    kernel = np.flip(kernel.transpose(layout.kernel), tuple(d for d, w in enumerate(conv.windows) if w.reversed))
    weights = np.moveaxis(kernel, -2, 0).reshape(conv.inputs, *kernel.shape[:-2], conv.groups, conv.outputs)
    used = (weights != 0).any((-2, -1))
    first = np.moveaxis(weights[..., 0, :], -1, 0)
    picked = np.argwhere(first)
    one_hot = picked[:, 0].tolist() == list(range(conv.outputs)) and np.isin(first, (0, 1)).all()
    picks = tuple(map(tuple, picked[:, 1:].tolist())) if one_hot and (weights == weights[..., :1, :]).all() else None
    if not picks and (used.all() or used.sum() > _MOST_TERMS):
        return None
    return Sparsity(tuple(map(tuple, np.argwhere(used).tolist())), picks)
