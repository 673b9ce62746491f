"""A small library for writing the LLVM IR of a generated kernel. The kernels in `../kernels/` are built with it.

code.py         one function as text: integer arithmetic, loops, branches and the stack
vectors.py      SIMD vectors of floats: loads, stores, masks, shuffles and 16-bit floats
functions.py    exp, tanh, erf and erfc on such vectors
expression.py   elementwise graphs, evaluated with the same results as XLA's ops
footprint.py    which taps of a window read the input, and which read only padding
"""
