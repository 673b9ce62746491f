"""All that hlopass generates for this process's CPU. Each part imports only those listed before it.

machine   the CPU, and compiling for it
codegen   writing LLVM IR
runtime   how a module calls a kernel, and how XLA loads and runs it
kernels   the code of each kind of kernel
endings   the elementwise ops that a kernel could take in
reuse     which operands a kernel may write over
storage   which tensors XLA stores, and which it fuses away
gate      whether a kernel pays
"""
