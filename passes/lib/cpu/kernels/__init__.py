"""The generated kernels. Each is a frozen dataclass that describes one computation, and can write its LLVM IR.

A pass builds a kernel and calls it from the module (see `runtime/description.py`). When XLA compiles the module, the
kernel's `generate` writes the code of one *task*, and XLA's threads run that code once for each of its `tasks`.

    common.py         what the kernels other than convolutions share: vector widths and the split into tasks
    resize.py         resizing one axis; the simplest kernel, and a good one to read first
    pad.py            padding by wrapping, reflecting or repeating the edge, and the gradient of that
    transpose.py      permuting the axes
    cumulative.py     running sums, products, maxima and minima
    pool.py           `reduce_window`, and the two halves of `select_and_scatter`
    column_sums.py    the column sums of an elementwise graph
    loop_fusion.py    elementwise ops and sums in one pass over memory, for norms
    fused_ops.py      the prologue and the epilogue: elementwise ops and sums that a convolution's kernel takes in
    fused_rows.py     their code, as a subroutine of an implicit GEMM or a depthwise kernel
    direct/           direct convolution, for any shape and layout
    gemm/             implicit GEMM, for ungrouped convolutions with many features
    depthwise/        depthwise convolution, with the channels innermost
    cost_weights.py   the weights of the cost model that those three families share
    convolutions.py   what the passes ask of a kernel of any of the families
    winograd.py       the transforms around the matrix products of Winograd's algorithm
"""
