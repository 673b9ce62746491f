"""Transforms: each turns a convolution into a simpler one, with some data movement before and after it.

base.py              the interface, and how transforms are chained
reverse_kernel.py    replaces a reversed window by a reversed kernel
drop.py              removes a spatial dimension that does no work
groups.py            merges small groups under a block-diagonal kernel
phases.py            removes a stride or a kernel dilation (space-to-depth, space-to-batch)
swap.py              exchanges the input and the kernel
tile_loop.py         computes one tile of an axis at a time, in a loop
toeplitz_blocks.py   folds a spatial dimension into the features without a gather, for TPUs
"""
