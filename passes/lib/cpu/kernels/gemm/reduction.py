"""Split the terms of a layer's implicit GEMM, which are its taps times its input features, into blocks.

A block has about `GemmBlocking.depth` terms, so that its panels stay in a cache. With few features, a block is
several whole taps: at a depth of 256, 9 taps of 64 features make 3 blocks of 3 taps. With many, it is a slice of one
tap's features: 9 taps of 512 features make 18 blocks of 256. If the weights have their taps innermost, a block is
all taps of a slice of the features, which are adjacent in memory: 16 blocks of 9 taps of 32 features.

A *term* is one product in the sum for an output. A block's *panel* is the packed copy of its weights for a few vectors
of output features. A *word* is one 32-bit lane of that copy, and holds one term, or two in bfloat16. The package's
docstring has the other definitions.
"""

from __future__ import annotations

import math
from typing import NamedTuple, cast

from hlopass.dialect_utils.tensor.sizes import ceil_div, round_up
from hlopass.passes.lib.conv.problem.task import Problem
from hlopass.passes.lib.cpu.codegen.code import Index, delinearize, index_select
from hlopass.passes.lib.cpu.kernels.gemm.microkernel import GemmBlocking


def axis_outside_taps(problem: Problem) -> str:
    """If a layer's weights have all their taps innermost, return the axis next to those: "c" or "f". Otherwise ""."""
    axes = [axis for axis in problem.kernel_order if problem.sizes[axis] > 1]
    tap_axes = sum(axis[0] == "w" for axis in axes)
    has_taps_innermost = 0 < tap_axes < len(axes) and all(axis[0] == "w" for axis in axes[-tap_axes:])
    return axes[-tap_axes - 1] if has_taps_innermost else ""


class ReductionBlock(NamedTuple):
    """One block: a range of taps, counted row-major over the window, and for each the same range of features."""

    first_tap: Index
    end_tap: Index
    first_feature: Index
    feature_count: Index


class ReductionSplit(NamedTuple):
    """The grid of a layer's blocks. Its sizes are Python integers for planning, and parameters in generated code."""

    taps: Index
    tap_blocks: Index
    features: Index
    feature_blocks: Index

    @staticmethod
    def plan(blocking: GemmBlocking) -> ReductionSplit:
        """Return the split for a blocking, in Python integers."""
        conv = blocking.problem.conv
        taps = math.prod(window.taps for window in conv.windows)
        taps_per_block = max(1, blocking.depth // conv.inputs)
        features_per_block = blocking.depth
        if axis_outside_taps(blocking.problem):
            taps_per_block = taps
            features_per_block = round_up(ceil_div(blocking.depth, taps), blocking.lanes)
        # Every block must have at least one vector of words. `blocking.py` refuses a layer with fewer features.
        max_feature_blocks = conv.inputs // blocking.features_per_vector
        feature_blocks = min(ceil_div(conv.inputs, features_per_block), max_feature_blocks)
        return ReductionSplit(taps, ceil_div(taps, taps_per_block), conv.inputs, feature_blocks)

    @staticmethod
    def feature_counts(blocking: GemmBlocking) -> list[int]:
        """Return the number of features in each of the slices that a tap is split into."""
        split = ReductionSplit.plan(blocking)
        blocks = (split.block(index, blocking.features_per_vector) for index in range(cast(int, split.feature_blocks)))
        return [cast(int, block.feature_count) for block in blocks]

    @staticmethod
    def largest_block(blocking: GemmBlocking) -> tuple[int, int]:
        """Return the most words that a block has for one tap, and for all its taps."""
        taps, tap_blocks, *_ = cast(tuple[int, ...], ReductionSplit.plan(blocking))
        words_per_tap = max(ReductionSplit.feature_counts(blocking)) // blocking.terms_per_word
        return words_per_tap, ceil_div(taps, tap_blocks) * words_per_tap

    def blocks_using(self, tap_mask: int) -> list[int]:
        """Return the indices of the blocks that contain any tap of the mask. The sizes must be Python integers.

        Bit `t` of `tap_mask` stands for tap `t`. For an empty mask the answer is block 0, because some block must still
        store the result's zeros.
        """
        indices = []
        for index in range(cast(int, self.tap_blocks * self.feature_blocks)):
            block = self.block(index, multiple=1)  # Only its taps matter here, and they do not depend on `multiple`.
            if any(tap_mask >> tap & 1 for tap in range(cast(int, block.first_tap), cast(int, block.end_tap))):
                indices.append(index)
        return indices or [0]

    def block(self, index: Index, multiple: int) -> ReductionBlock:
        """Return one block. Its features start at a multiple of `multiple`, and a tap's last block takes the rest."""
        tap_block, feature_block = delinearize(
            index, {"taps": self.tap_blocks, "features": self.feature_blocks}
        ).values()

        def feature_boundary(boundary: Index) -> Index:
            """Return where feature block `boundary` starts, if runs of `multiple` features are shared out evenly."""
            return boundary * (self.features // multiple) // self.feature_blocks * multiple

        first_tap = tap_block * self.taps // self.tap_blocks
        end_tap = (tap_block + 1) * self.taps // self.tap_blocks
        first_feature = feature_boundary(feature_block)
        end_feature = feature_boundary(feature_block + 1)
        end_feature = index_select(feature_block < self.feature_blocks - 1, end_feature, self.features)
        return ReductionBlock(first_tap, end_tap, first_feature, end_feature - first_feature)
