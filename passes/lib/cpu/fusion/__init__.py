"""Finding the elementwise ops, broadcasts and sums in a module that a generated kernel could compute.

The passes in `cpu_passes/` use this package to decide what to fuse. Only `activations.py` and `partial_sums.py` change
the IR. A *full-size* tensor is one with as many elements as the fused computation runs over. In reading order:

tensor_types  the element type and the element count of a value
broadcasts    patterns, which say along which axes a small tensor is broadcast to a full-size one, or summed from it
decompose     one StableHLO op as a small `ElementwiseGraph`
reader        the reader that joins those into one graph, under a policy of where to stop
expression    the policy that reads backwards from one value, for epilogues and column sums
epilogues     the values after a convolution that its kernel could compute and store
loop_shapes   the three-axis shape over which a loop fusion runs
activations   inlining small functions such as `relu`, for the passes that do not follow calls
partial_sums  adding up what a kernel's tasks return
"""
