"""Direct convolution: kernels that read their operands in place, with a loop nest generated for one exact shape.

They handle any convolution, in any layout. `targets/cpu/direct_lowering.py` asks for a schedule and calls the kernel.

Choosing the loop nest:
    schedule.py   the loop nest as a value; it defines the terms of this folder, so read it first
    search.py     the schedules that are worth considering, and the choice among them
    estimate.py   the counts of work for the cost model

Writing its code:
    kernel.py     the kernel, and the loops around a tile
    panel.py      where a tile reads the weights, and packing them
    tile.py       the multiply-adds of one tile
    store.py      writing a tile's sums to the result
    epilogue.py   the elementwise ops that are applied to the sums as they are stored
    prefetch.py   prefetching the next chunk
"""
