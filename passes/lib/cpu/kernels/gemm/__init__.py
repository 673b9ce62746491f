"""Implicit GEMM: kernels that compute an ungrouped convolution as a blocked matrix product, as a BLAS library would.

They are for layers with many features, whose operands do not fit the L1 cache. The product is "implicit" because the
im2col matrix is never built: tables say where each of its rows is in the input. The sizes are run-time parameters, so
most layers share one compiled function. `targets/cpu/gemm_lowering.py` plans and calls these kernels.

The *columns* of the product are the output features. Its *rows* are the output positions of all examples, and its
*terms*, over which it sums, are the taps times the input features. (`gradient.py` has other rows and terms.)

    for each task:                      a *chunk* of tiles, and a *group* of panels
      for each block of the terms:
        for each panel:                 a few vectors of columns; pack its weights, which earlier tiles prefetched
          for each tile:                6 rows of accumulators, in registers
            sums += rows * panel        after the last block, the sums go to the result

Between blocks the sums wait on the stack in float32, so a bfloat16 result is rounded only once. If the columns do not
divide into panels, the last panel overlaps the one before, so no load or store needs a mask.

    microkernel.py   `GemmBlocking`, which holds the sizes above, and the multiply-add loop of one tile
    positions.py     the tables of a layer's rows, grouped into tiles and chunks
    reduction.py     how a layer's terms are split into blocks
    layer_task.py    the code of one task of a layer's output, or of its input's gradient
    layer.py         the kernel that has those tasks
    gradient.py      the kernel of the weights' gradient
    skipping.py      another multiply-add loop, which skips the zeros that a ReLU leaves in the input
    blocking.py      which convolutions these kernels take, with which sizes, and at what cost
"""
