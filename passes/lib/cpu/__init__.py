"""The library behind the CPU passes: generating machine code for this process's CPU, and deciding whether that pays.

A *generated kernel* is a `stablehlo.custom_call` whose attribute describes what to compute. LLVM compiles it when XLA
loads the module. In reading order:

    elementwise.py    the typed graph of elementwise ops that a kernel can apply
    machine.py        the CPU's vectors, and compiling LLVM IR for it
    codegen/          helpers that write LLVM IR
    runtime/          how a module calls a kernel, and how XLA loads and runs it through its FFI
    kernels/          the code of each kind of kernel
    fusion/           reading StableHLO into such a graph
    reuse.py          which operands a kernel may overwrite
    storage.py        which tensors XLA stores, and which it fuses away
    profitability.py  whether a kernel pays
"""
