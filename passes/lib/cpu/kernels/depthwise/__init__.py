"""Depthwise convolution: kernels for a layer that filters each channel on its own, and has its channels innermost.

Such a layer has only a few products for each byte, so it should go through memory once and in order. A direct
convolution takes a vector of channels through many positions. These kernels take a few positions through many channels.

    for each task:                       a *band* of the output positions, and a *block* of the channels
      for each line of the band:         the outputs that differ only in the last spatial dimension
        for each tile of the line:       about 7 *rows*, which are neighbouring outputs
          for each vector of channels:   the rows' sums are in registers
            for each outer tap:          the taps of the other dimensions that read the input, from a table
              sums += input * weights    unrolled over the last dimension, so that the rows share their loads

If the positions' addresses would collide in the cache, or if there is a prologue, each line of the input is first
*staged*: copied to a *slot* on the stack, which it keeps for as long as output lines read it.

The gradient of the weights has the same loops, with the rows' cotangents in the registers. Sizes are run-time
parameters. The code depends only on the last dimension's window, and on where its tiles meet padding.

    tiling.py     the sizes above, how they are chosen, and the tables of lines and tiles
    task.py       the code of a task
    kernel.py     the two kernels
    estimate.py   the counts of their work, for the cost model
"""
