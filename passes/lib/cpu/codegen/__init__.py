"""Writing the LLVM IR of a kernel."""
