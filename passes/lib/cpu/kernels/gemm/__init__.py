"""Kernels for wide dense layers, whose operands fit no near cache: matrix products of packed panels.

    for each task:                      a chunk of tiles, and a group of panels
      for each block of the sum:
        for each panel:                 pack it, while the tiles before have fetched its source
          for each tile:                6 rows of sums, in registers
            sums += rows * panel        after the last block, they go to the result

The sums wait on the stack in float32, so a result in bfloat16 is rounded once. The last panel of ragged features
overlaps the one before, so no load or store needs a mask.
`layer.py` and `layer_task.py` have a layer's output and its input's gradient, `gradient.py` its kernel's gradient, and
`product.py` what they share. `skipping.py` has the tile for an input with many zeros. `blocking.py` chooses the sizes.
"""
