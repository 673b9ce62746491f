"""Implicit GEMM: kernels that compute an ungrouped convolution as a blocked matrix product, as a BLAS library would.

They are for layers with at least a few vectors of features. The product is "implicit" because the im2col matrix is
never built: tables say where each of its rows is in the input. The sizes are run-time parameters, so most layers share
one compiled function. `targets/cpu/gemm_lowering.py` plans and calls these kernels.

The *columns* of the product are the output features. Its *rows* are the output positions of all examples, and its
*terms*, over which it sums, are the taps times the input features. (`gradient.py` has other rows and terms.)

    for each task:                      a *chunk* of tiles, and a *group* of panels
      for each block of the terms:      pack the group's weights, which the block before has prefetched
        for each tile:                  about 6 rows; here a prologue is applied to their inputs
          for each panel:               a few vectors of columns
            sums += rows * panel        in registers; after the last block, they go to the result or the epilogue

A kernel that skips zeros, and that of the weights' gradient, have the loop over the panels outside that over the tiles.
Between blocks the sums wait on the stack in float32, so a bfloat16 result is rounded only once. If the columns do not
divide into panels, the last panel overlaps the one before, so no load or store needs a mask.

    microkernel.py     `GemmBlocking`, which holds the sizes above, and the multiply-add loop of one tile
    positions.py       the tables of a layer's rows, grouped into tiles and chunks
    reduction.py       how a layer's terms are split into blocks
    packing.py         packing a layer's weights from the layout that they come in
    layer_task.py      what the tasks of a layer's output, or of its input's gradient, share
    dense_task.py      the loops of such a task
    skipping.py        another multiply-add loop, which skips the zeros that a ReLU leaves in the input
    skipping_task.py   the loops of a task that uses it
    layer.py           the kernel that has those tasks
    gradient.py        the kernel of the weights' gradient
    estimate.py        the counts of their work, for the cost model
    blocking.py        which convolutions these kernels take, and with which sizes
"""
