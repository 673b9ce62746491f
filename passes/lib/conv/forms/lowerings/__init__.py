"""Base lowerings: the ops that compute what a form's transforms have left.

base.py       the interface, and `Zeros` for an op that reads no input
toeplitz.py   the index arithmetic of Toeplitz blocks, which turn neighbouring outputs into features
geometry.py   im2col and col2im: the data movement before and after a product
products.py   the lowerings to one product: a library convolution, a matmul, or a multiply and reduce
shifts.py     the lowerings to slices of the input: shifted multiply-adds, and patches
fourier.py    the lowering to FFTs

The lowerings that call generated kernels are in `passes/lib/targets/cpu/`.
"""
