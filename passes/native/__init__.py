"""Kernels that are generated for this CPU, and that XLA calls through its FFI. Nothing here knows an op."""
